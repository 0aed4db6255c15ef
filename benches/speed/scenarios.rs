//! What is run, who runs it, and what is read off.

use std::time::Duration;

use crate::report::Measure::{self, *};
use crate::work::Contender::{self, *};
use crate::work::{Handler, Load, Poison};

const MS: Duration = Duration::from_millis(1);

/// A backlog of persistent 256-byte JSON messages in a classic queue, at prefetch 256, unless changed.
pub struct Scenario {
    pub name: &'static str,
    /// The first is compared with the others.
    pub contenders: &'static [Contender],
    pub measures: &'static [Measure],
    pub load: Load,
    pub body: usize,
    pub headers: usize,
    pub quorum: bool,
    /// Each message has a `user_id`, an `expiration` and a priority, which a copy cannot simply keep.
    pub stamped: bool,
    /// Messages arrive this far apart, instead of waiting as a backlog.
    pub gap: Option<Duration>,
    /// Confirms are held back this long.
    pub stall: Option<Duration>,
}

#[rustfmt::skip]
pub fn headline() -> Vec<Scenario> {
    const ALL: &[Contender] = &[Guard, Shove, Shove16, ShoveBatch, Serial, Tasks, Pipeline, RareAcks, NoAcks];
    const ACKING: &[Contender] = &[Guard, Shove, ShoveQuorum, Shove16, Serial, Tasks, Pipeline];
    vec![
        run("healthy", 200_000, ALL).read(&[Rate, Cpu]),
        run("tenth-failing", 100_000, ACKING).fail_every(10),
        run("all-failing", 60_000, ACKING).fail_every(1),
    ]
}

/// What acks cost the broker, whoever sends them.
pub fn acks() -> Vec<Scenario> {
    vec![run("ack-cost", 200_000, &[NoAcks, Guard, RareAcks])]
}

#[rustfmt::skip]
pub fn latency() -> Vec<Scenario> {
    vec![
        run("lone", 600, &[Guard, Serial]).gap(4 * MS).read(&[Latency]),
        run("steady", 2_000, &[Guard]).gap(MS).read(&[HealthyP99]),
        run("steady-tenth-failing", 2_000, &[Guard]).gap(MS).fail_every(10).read(&[HealthyP99]),
    ]
}

#[rustfmt::skip]
pub fn defaults() -> Vec<Scenario> {
    vec![
        run("defaults-classic", 80_000, &[Guard, Pipeline]).prefetch(32),
        run("defaults-quorum", 50_000, &[Guard, Pipeline]).prefetch(32).quorum(),
    ]
}

#[rustfmt::skip]
pub fn poison() -> Vec<Scenario> {
    vec![
        run("all-panicking", 40_000, &[Guard, Pipeline]).poison(1, Poison::Panic),
        run("all-malformed", 40_000, &[Guard, Pipeline]).poison(1, Poison::Malformed),
    ]
}

#[rustfmt::skip]
pub fn batches() -> Vec<Scenario> {
    let sink = |name, contenders| run(name, 100_000, contenders).handler(Handler::Sink(2 * MS)).batch(500);
    let sized = |name, size| run(name, 100_000, &[GuardBatch, ShoveBatch]).batch(size);
    vec![
        sink("sink-healthy", &[GuardBatch, ShoveBatch]),
        sink("sink-poison", &[GuardBatch, Guard]).poison(1000, Poison::Refused),
        run("batch-1", 50_000, &[GuardBatch, ShoveBatch]).batch(1),
        sized("batch-100", 100),
        sized("batch-10000", 10_000).read(&[Rate, Memory]),
        run("batch-10000-poison", 100_000, &[GuardBatch]).batch(10_000).poison(1000, Poison::Refused),
    ]
}

#[rustfmt::skip]
pub fn features() -> Vec<Scenario> {
    vec![
        run("wrap", 100_000, &[Guard, Wrap]),
        run("observed", 60_000, &[Guard, Observed]).fail_every(10).read(&[Rate, Cpu]),
        run("stamped", 60_000, &[Guard, Pipeline]).fail_every(10).stamped(),
        run("gzip-256", 60_000, &[Guard, Pipeline]).gzip(),
        run("gzip-64k", 10_000, &[Guard, Pipeline]).body(64 << 10).gzip(),
        run("retry-one", 1, &[Guard]).retry_after(100 * MS).read(&[Seconds]),
        run("retry-all", 20_000, &[Guard]).retry_after(100 * MS),
        run("snooze-all", 20_000, &[Guard]).retry_after(100 * MS).snooze(),
        run("keys-1", 100_000, &[Guard]).concurrency(256).keys(1),
        run("keys-100k", 100_000, &[Guard]).concurrency(256).keys(100_000),
        run("parked-1x", 10_000, &[Guard]).park().read(&[Parking, Release, Memory]),
        run("parked-10x", 100_000, &[Guard]).park().read(&[Parking, Release, Memory]),
    ]
}

#[rustfmt::skip]
pub fn wide() -> Vec<Scenario> {
    const PEERS: &[Contender] = &[Guard, Shove, Tasks];
    const SIZE: &[Measure] = &[Seconds, Memory];
    vec![
        run("quorum", 60_000, PEERS).quorum(),
        run("quorum-tenth-failing", 40_000, PEERS).quorum().fail_every(10),
        run("body-16", 60_000, PEERS).body(16),
        run("body-64k", 2_000, PEERS).body(64 << 10),
        run("body-8m", 24, PEERS).body(8 << 20).prefetch(4).read(&[Rate, Memory]),
        run("headers-100", 10_000, PEERS).headers(100),
        run("sleep-1", 100, PEERS).handler(Handler::Sleep(5 * MS)).concurrency(1),
        run("sleep-32", 3_000, PEERS).handler(Handler::Sleep(5 * MS)).concurrency(32),
        run("sleep-1000", 40_000, PEERS).handler(Handler::Sleep(5 * MS)).concurrency(1000),
        run("burn-1", 600, PEERS).handler(Handler::Burn(MS)).concurrency(1),
        run("burn-32", 1_200, PEERS).handler(Handler::Burn(MS)).concurrency(32),
        run("straggler", 10_000, PEERS).handler(Handler::Straggle(500 * MS)).concurrency(256).read(&[Seconds]),
        run("backlog-1x", 20_000, &[Guard]).read(SIZE),
        run("backlog-10x", 200_000, &[Guard]).read(SIZE),
        run("stalled-1x", 4_000, &[Guard]).stall(1000 * MS).read(SIZE),
        run("stalled-10x", 40_000, &[Guard]).stall(1000 * MS).read(SIZE),
    ]
}

fn run(name: &'static str, messages: u64, contenders: &'static [Contender]) -> Scenario {
    Scenario {
        name,
        contenders,
        measures: &[Rate],
        load: Load { messages, prefetch: 256, batch: 256, concurrency: 1, ..Load::default() },
        body: 256,
        headers: 0,
        quorum: false,
        stamped: false,
        gap: None,
        stall: None,
    }
}

#[rustfmt::skip]
impl Scenario {
    fn read(self, measures: &'static [Measure]) -> Self { Self { measures, ..self } }
    fn body(self, body: usize) -> Self { Self { body, ..self } }
    fn headers(self, headers: usize) -> Self { Self { headers, ..self } }
    fn quorum(self) -> Self { Self { quorum: true, ..self } }
    fn stamped(self) -> Self { Self { stamped: true, ..self } }
    fn gzip(mut self) -> Self { self.load.gzip = true; self }
    fn snooze(mut self) -> Self { self.load.snooze = true; self }
    fn gap(self, gap: Duration) -> Self { Self { gap: Some(gap), ..self } }
    fn stall(self, time: Duration) -> Self { Self { stall: Some(time), ..self }.fail_every(1) }
    fn handler(mut self, handler: Handler) -> Self { self.load.handler = handler; self }
    fn fail_every(mut self, n: u64) -> Self { self.load.fail_every = Some(n); self }
    fn retry_after(mut self, delay: Duration) -> Self { self.load.retry_after = Some(delay); self.fail_every(1) }
    fn poison(mut self, n: u64, poison: Poison) -> Self { self.load.poison = Some((n, poison)); self }
    fn batch(mut self, size: u16) -> Self { self.load.batch = size; self }
    fn keys(mut self, n: u64) -> Self { self.load.keys = Some(n); self }
    fn park(mut self) -> Self { self.load.park = true; self.keys(1) }
    fn prefetch(mut self, n: u16) -> Self { self.load.prefetch = n; self }
    /// The peers run all that is prefetched, so the prefetch is the same number.
    fn concurrency(mut self, n: u16) -> Self { self.load.concurrency = n.into(); self.prefetch(n) }
}

impl Scenario {
    /// A contender that is many times slower gets fewer messages, so that its runs take seconds too.
    pub fn load_for(&self, contender: Contender) -> Load {
        let all_fail = self.load.fail_every == Some(1);
        let slower = match contender {
            Guard if matches!(self.load.handler, Handler::Sink(_)) => 100,
            ShoveBatch if self.load.batch == 1 => 10,
            Shove | ShoveQuorum | Serial if all_fail => 12,
            Shove16 if all_fail => 3,
            Shove | ShoveQuorum | Serial if self.load.messages >= 40_000 => 4,
            _ => 1,
        };
        Load { messages: self.load.messages.div_ceil(slower), ..self.load }
    }
}

impl Contender {
    pub fn is_guard(self) -> bool {
        matches!(self, Guard | GuardBatch | Wrap | Observed)
    }

    pub fn is_shove(self) -> bool {
        matches!(self, Shove | ShoveQuorum | Shove16 | ShoveBatch)
    }

    pub fn label(self) -> &'static str {
        match self {
            Guard => "guard",
            GuardBatch => "guard, batches",
            Wrap => "guard, wrap",
            Observed => "guard, observed",
            Shove => "shove",
            ShoveQuorum => "shove, quorum delay queue",
            Shove16 => "shove, 16 consumers",
            ShoveBatch => "shove, batches",
            Serial => "lapin, serial",
            Tasks => "lapin, a task each",
            Pipeline => "lapin, bare pipeline",
            RareAcks => "lapin, one ack in 128",
            NoAcks => "lapin, no acks",
        }
    }
}
