//! What each consumer's process has in common: the job, the handler and the clock.
//!
//! The clock starts when the handler is first called, so connecting and declaring are not counted. It stops at the
//! last settlement: when each handler has returned, each copy is confirmed and each ack is handed to lapin. A peer has
//! got there when its graceful stop returns; the guard's hook tells when it has. CPU time is the whole process's, over
//! the same span. After each run, the queues show that all was settled.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{LazyLock, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use cpu_time::ProcessTime;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

/// Longer than any run, so that copies stay in their delay queue to be counted.
pub const LONG_DELAY: Duration = Duration::from_secs(600);

/// The environment variable that hands a consumer's process its [`Job`], as JSON.
pub const JOB_VARIABLE: &str = "BENCH_JOB";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Contender {
    Guard,
    GuardBatch,
    Wrap,
    Observed,
    Shove,
    ShoveQuorum,
    Shove16,
    ShoveBatch,
    Serial,
    Tasks,
    Pipeline,
    RareAcks,
    NoAcks,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub enum Handler {
    #[default]
    Nothing,
    Sleep(Duration),
    Burn(Duration),
    /// Only the first message sleeps.
    Straggle(Duration),
    /// Each call takes this long, for one message or a whole batch, as a round trip to a database does.
    Sink(Duration),
}

/// Why a message is quarantined.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Poison {
    Refused,
    Panic,
    Malformed,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Load {
    pub messages: u64,
    pub handler: Handler,
    /// Each message whose number is a multiple of this fails its first attempt.
    pub fail_every: Option<u64>,
    /// Failures come back after this delay, and succeed. Otherwise they stay away.
    pub retry_after: Option<Duration>,
    /// Those failures are snoozes.
    pub snooze: bool,
    /// Bodies are compressed.
    pub gzip: bool,
    /// Each message whose number is a multiple of this is quarantined.
    pub poison: Option<(u64, Poison)>,
    /// The size of a batch consumer's batches. It sets its own prefetch.
    pub batch: u16,
    pub prefetch: u16,
    /// The guard's. The concurrent peers have no such setting: they run all that is prefetched.
    pub concurrency: usize,
    /// The guard keeps order within this many keys.
    pub keys: Option<u64>,
    /// The first message is quarantined, and is replayed once all the others are parked behind it.
    pub park: bool,
}

impl Load {
    /// Long enough for a batch to fill.
    pub fn batch_wait(&self) -> Duration {
        Duration::from_millis(if self.batch > 500 { 2000 } else { 10 })
    }

    pub fn fails(&self, id: u64) -> bool {
        self.fail_every.is_some_and(|n| id.is_multiple_of(n))
    }

    pub fn failures(&self) -> u64 {
        self.fail_every.map_or(0, |n| self.messages.div_ceil(n))
    }

    pub fn poison_of(&self, id: u64) -> Option<Poison> {
        self.poison.filter(|(n, _)| id.is_multiple_of(*n)).map(|(_, poison)| poison)
    }

    pub fn poisoned(&self) -> u64 {
        self.poison.map_or(0, |(n, _)| self.messages.div_ceil(n))
    }

    /// How often a handler gets through a message that is not poison.
    pub fn calls(&self) -> u64 {
        self.messages - self.poisoned() + self.retry_after.map_or(0, |_| self.failures()) + u64::from(self.park)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Job {
    pub contender: Contender,
    pub url: String,
    pub queue: String,
    pub load: Load,
}

#[derive(Serialize, Deserialize)]
pub struct Usage {
    pub wall: Duration,
    /// The part of `wall` until all was parked.
    pub parking: Duration,
    pub cpu: Duration,
    pub peak_kib: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Order {
    pub id: u64,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub note: String,
}

pub static JOB: LazyLock<Job> = LazyLock::new(|| {
    let job = std::env::var(JOB_VARIABLE).expect("scripts/bench starts this program");
    serde_json::from_str(&job).expect("the job is valid")
});

/// Cancelled when the last handler returns.
pub static DONE: LazyLock<CancellationToken> = LazyLock::new(CancellationToken::new);

static STARTED: OnceLock<(Instant, ProcessTime)> = OnceLock::new();
static STOPPED: OnceLock<(Duration, Duration)> = OnceLock::new();
static CALLS: AtomicU64 = AtomicU64::new(0);

pub fn start_clock() {
    STARTED.get_or_init(|| (Instant::now(), ProcessTime::now()));
}

/// The handler. Returns whether it succeeded.
pub async fn handle(order: Order, attempt: u32) -> bool {
    let orders = [order];
    handle_batch(&orders).await && (attempt > 1 || !JOB.load.fails(orders[0].id))
}

/// The handler of a batch, which fails as a whole.
pub async fn handle_batch(orders: &[Order]) -> bool {
    let load = &JOB.load;
    start_clock();
    match load.handler {
        Handler::Sleep(time) => tokio::time::sleep(time).await,
        Handler::Straggle(time) if orders[0].id == 0 => tokio::time::sleep(time).await,
        // tokio's timer would add up to a millisecond.
        Handler::Sink(time) => {
            tokio::task::spawn_blocking(move || std::thread::sleep(time)).await.expect("it only sleeps")
        }
        Handler::Burn(time) => {
            let start = cpu_time::ThreadTime::now();
            while start.elapsed() < time {}
        }
        _ => {}
    }
    if let Some(poison) = std::hint::black_box(orders).iter().find_map(|order| load.poison_of(order.id)) {
        assert!(poison != Poison::Panic, "the order is poison");
        return false;
    }
    let count = orders.len() as u64;
    if CALLS.fetch_add(count, Relaxed) + count == load.calls() {
        DONE.cancel();
    }
    true
}

/// Stops the clock, if it still runs, and returns the wall time and the CPU time.
pub fn stop_clock() -> Result<(Duration, Duration)> {
    let (start, cpu) = STARTED.get().context("the handler was never called")?;
    Ok(*STOPPED.get_or_init(|| (start.elapsed(), cpu.elapsed())))
}

/// Stops the clock and prints the [`Usage`].
pub fn finish(parked_at: Option<Instant>) -> Result<()> {
    let (wall, cpu) = stop_clock()?;
    let parking = parked_at.zip(STARTED.get()).map_or(Duration::ZERO, |(time, start)| time - start.0);
    let (calls, due) = (CALLS.load(Relaxed), JOB.load.calls());
    ensure!(calls == due, "the handler ran {calls} times, not {due}");

    // getrusage would count the parent's peak too.
    let status = std::fs::read_to_string("/proc/self/status").context("peak memory needs Linux")?;
    let mut words = status.split_whitespace();
    words.find(|word| *word == "VmHWM:");
    let peak_kib = words.next().context("no VmHWM")?.parse()?;
    let usage = Usage { wall, parking, cpu, peak_kib };
    println!("{}", serde_json::to_string(&usage)?);
    Ok(())
}
