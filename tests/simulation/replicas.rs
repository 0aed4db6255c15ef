//! Several processes on one broker, through kills, cuts, looks, deploys, refusals and consumer time-outs.
//!
//! A seed decides everything. `SEED=n` runs one and prints its trace.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use lapin_poison_guard::testing::{FakeBroker, FakeProcess, Fault, QueueType, Requeue, Version};
use lapin_poison_guard::{Endpoint, Marked, Message, OnPoison, PoisonGuard, ResultExt, RetryPolicy, batch};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::world::{Entry, Kind, QUEUE, seeds};

const ATTEMPTS: u32 = 3;
const SUSPECTS: &str = "orders.suspects";
const CONSUMER_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug)]
struct Plan {
    version: Version,
    /// With none, the guard declares the queue.
    queue: Option<QueueType>,
    on_poison: Option<OnPoison>,
    replicas: usize,
    concurrency: usize,
    prefetch: u16,
    batch: usize,
    /// The broker has one, and the guard is not told.
    consumer_timeout: bool,
}

#[derive(Default)]
struct Log {
    trace: Vec<String>,
    calls: BTreeMap<usize, usize>,
    /// Ids, in the order that they succeeded or an operator discarded them.
    resolved: Vec<usize>,
    /// Messages whose last chance was interrupted from outside.
    excused: BTreeSet<usize>,
    processes: BTreeMap<usize, Arc<Process>>,
}

struct Process {
    fake: FakeProcess,
    dead: CancellationToken,
    stop: CancellationToken,
    /// The message that last had its last chance here, and whether it is still running.
    last_chance: Mutex<Option<(usize, Option<Instant>)>>,
}

struct World {
    plan: Plan,
    broker: FakeBroker,
    began: Instant,
    log: Mutex<Log>,
    over: AtomicBool,
}

impl World {
    fn trace(&self, line: std::fmt::Arguments) {
        self.log.lock().unwrap().trace.push(format!("{:>9.3?} {line}", self.began.elapsed()));
    }

    fn guard(self: &Arc<Self>, process: &Arc<Process>) -> PoisonGuard<Marked> {
        let (world, of) = (self.clone(), process.clone());
        let handler = batch(move |messages| async move { world.handle(&of, messages).await });
        let delays = [Duration::from_millis(30), Duration::from_millis(200)];
        let guard = PoisonGuard::new(handler.size(self.plan.batch).wait(Duration::from_millis(5)))
            .retry(RetryPolicy::new().max_attempts(ATTEMPTS).delays(delays))
            .timeout(if self.plan.consumer_timeout { 2 * CONSUMER_TIMEOUT } else { Duration::from_secs(4) })
            .concurrency(self.plan.concurrency)
            .prefetch(self.plan.prefetch)
            .shutdown_on(process.stop.clone().cancelled_owned());
        let (world, process) = (self.clone(), process.clone());
        let key = move |message: &Message| {
            let entry = Entry::of(message);
            if entry.kind == Kind::KeyKiller {
                world.kill(&process, entry.id);
            }
            Some(entry.key.to_string())
        };
        match self.plan.on_poison {
            Some(on_poison) => guard.ordered_by(key, on_poison),
            None => guard,
        }
    }

    async fn handle(&self, process: &Process, messages: Vec<Message>) -> Result<(), Marked> {
        let entries: Vec<_> = messages.iter().map(Entry::of).collect();
        let (mut flaked, last_chance) = (false, messages[0].header("dlq-last-chance").is_some());
        for (entry, message) in entries.iter().zip(&messages).filter(|_| !process.dead.is_cancelled()) {
            let strikes = message.header("dlq-strikes");
            self.trace(format_args!(
                "run {entry:?}, attempt {}, {strikes:?} strikes, {last_chance}",
                message.attempt()
            ));
            let mut log = self.log.lock().unwrap();
            let calls = log.calls.entry(entry.id).or_default();
            *calls += 1;
            flaked |= entry.kind == Kind::Flaky && *calls == 1 && !message.is_last_attempt();
        }
        if last_chance {
            *process.last_chance.lock().unwrap() = Some((entries[0].id, None));
        }
        sleep(Duration::from_millis(entries.iter().map(|entry| entry.millis).max().unwrap())).await;
        let find = |kind| entries.iter().find(|entry| entry.kind == kind);
        find(Kind::Killer).inspect(|killer| self.kill(process, killer.id));
        if process.dead.is_cancelled() || find(Kind::Hanging).is_some() {
            return std::future::pending().await;
        }
        if last_chance {
            *process.last_chance.lock().unwrap() = Some((entries[0].id, Some(Instant::now())));
        }
        let failure = Err(std::io::Error::other("it failed"));
        if find(Kind::Invalid).is_some() {
            return failure.non_retryable();
        } else if flaked || find(Kind::Failing).is_some() {
            return failure.transient();
        }
        self.log.lock().unwrap().resolved.extend(entries.iter().map(|entry| entry.id));
        Ok(())
    }

    fn kill(&self, process: &Process, by: usize) {
        if !process.dead.is_cancelled() {
            self.trace(format_args!("{by} kills"));
            process.fake.kill();
            process.dead.cancel();
        }
    }

    /// Starts the process again whenever it ends.
    async fn supervise(self: Arc<Self>, replica: usize, mut rng: fastrand::Rng) {
        while !self.over.load(Relaxed) {
            let (dead, stop, last_chance) = Default::default();
            let process = Arc::new(Process { fake: self.broker.process(), dead, stop, last_chance });
            self.log.lock().unwrap().processes.insert(replica, process.clone());
            let running = self.guard(&process).consume(Endpoint::from(&process.fake), QUEUE);
            process.dead.run_until_cancelled(running).await.transpose().unwrap();
            sleep(Duration::from_millis(rng.u64(1..300))).await;
        }
    }

    /// One thing goes wrong.
    async fn disturb(&self, rng: &mut fastrand::Rng) {
        let replica = rng.usize(..self.plan.replicas);
        let process = self.log.lock().unwrap().processes[&replica].clone();
        let what =
            rng.choice(["kill", "kill", "cut", "cut", "look", "look", "deploy", "deploy", "refusal", "alarm"]).unwrap();
        self.trace(format_args!("{what} at {replica}"));
        if matches!(what, "kill" | "cut") {
            // A last chance lasts from the marking of its copy to its ack, which a refusal or an alarm can delay.
            let unsettled =
                |(_, ended): &(_, Option<Instant>)| ended.is_none_or(|time| time.elapsed() < Duration::from_secs(1));
            let running = process.last_chance.lock().unwrap().filter(unsettled).map(|(id, _)| id);
            let marked =
                self.broker.messages(SUSPECTS).into_iter().filter(|copy| copy.header("dlq-last-chance").is_some());
            self.log.lock().unwrap().excused.extend(marked.map(|copy| Entry::of(&copy).id).chain(running));
        }
        match what {
            "kill" => self.kill(&process, usize::MAX),
            "cut" => process.fake.drop_connections(),
            "look" => (0..rng.u8(1..4))
                .for_each(|_| self.broker.look(SUSPECTS, rng.choice([Requeue::Close, Requeue::Nack]).unwrap())),
            "deploy" => process.stop.cancel(),
            "refusal" => self.broker.fail_next(rng.choice([Fault::Nack, Fault::Return]).unwrap()),
            _ => {
                self.broker.set_alarm(true);
                sleep(Duration::from_millis(rng.u64(..800))).await;
                self.broker.set_alarm(false);
            }
        }
    }

    /// Takes what is in the DLQ, and frees the keys that wait for it, as a discard does.
    fn discard(&self, quarantined: &mut Vec<Message>) {
        let copies = self.broker.messages("orders.dlq");
        for copy in &copies[quarantined.len()..] {
            let id = Entry::of(copy).id;
            self.trace(format_args!("{id} is quarantined: {:?} {:?}", copy.header("dlq-cause"), copy.header("dlq-id")));
            self.log.lock().unwrap().resolved.push(id);
            if copy.header("dlq-order-key").is_some() {
                let mut headers = copy.properties().headers().clone().unwrap();
                headers.insert("dlq-order-release".into(), 1.into());
                self.broker.publish_with(QUEUE, QUEUE, copy.properties().clone().with_headers(headers), "");
            }
        }
        *quarantined = copies;
    }

    fn is_drained(&self) -> bool {
        let queues = [QUEUE, SUSPECTS, "orders.parked", "orders.retry.30ms", "orders.retry.200ms"];
        let is_empty = |queue| self.broker.messages(queue).iter().all(|message| message.body().is_empty());
        self.broker.unacked() == 0 && queues.into_iter().all(is_empty)
    }
}

fn plan(rng: &mut fastrand::Rng) -> (Plan, Vec<Entry>) {
    let queue = rng.choice([None, Some(QueueType::Quorum), Some(QueueType::Classic)]).unwrap();
    let on_poison =
        rng.choice([None, None, None, Some(OnPoison::Skip), Some(OnPoison::Park), Some(OnPoison::Block)]).unwrap();
    let plan = Plan {
        version: rng.choice([Version::V3_13, Version::V4_2, Version::V4_3]).unwrap(),
        // Only the queue that the guard declares has a single active consumer.
        replicas: if on_poison.is_some() && queue.is_some() { 1 } else { rng.usize(1..=3) },
        concurrency: rng.usize(1..12),
        prefetch: rng.u16(1..30),
        batch: rng.choice([1, 1, 1, 4]).unwrap(),
        consumer_timeout: rng.u8(..8) == 0,
        queue,
        on_poison,
    };
    let mut bad = vec![Kind::Flaky, Kind::Failing, Kind::Invalid, Kind::Hanging, Kind::Killer];
    bad.extend(matches!(on_poison, Some(OnPoison::Skip | OnPoison::Park)).then_some(Kind::KeyKiller));
    let (keys, slowest, one_in) = (rng.usize(1..6), rng.choice([0, 40, 3000]).unwrap(), rng.u8(3..20));
    let entry = |id| {
        let kind = if rng.u8(..one_in) == 0 { *rng.choice(&bad).unwrap() } else { Kind::Healthy };
        Entry { id, key: rng.usize(..keys), kind, millis: rng.u64(0..=slowest) }
    };
    (plan, (0..16).map(entry).collect())
}

/// Returns the trace, and the first promise that was broken.
async fn simulate(seed: u64) -> (Vec<String>, Result<usize, String>) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let (plan, entries) = plan(&mut rng);
    let (broker, log, over) = (FakeBroker::with_version(plan.version), Mutex::default(), AtomicBool::new(false));
    let world = Arc::new(World { plan, broker, began: Instant::now(), log, over });
    world.trace(format_args!("{plan:?}"));
    world.broker.seed(seed);
    plan.consumer_timeout.then(|| world.broker.set_consumer_timeout(CONSUMER_TIMEOUT));
    plan.queue.into_iter().for_each(|kind| world.broker.declare(QUEUE, kind));
    let supervisors: Vec<_> =
        (0..plan.replicas).map(|n| tokio::spawn(world.clone().supervise(n, rng.fork()))).collect();
    sleep(Duration::from_millis(1)).await;
    entries.iter().for_each(|entry| world.broker.publish(QUEUE, entry.body()));

    let (mut quarantined, longest_pause) = (Vec::new(), rng.choice([50, 1000, 15_000]).unwrap());
    for _ in 0..rng.u8(..14) {
        sleep(Duration::from_millis(rng.u64(..longest_pause))).await;
        world.disturb(&mut rng).await;
        world.discard(&mut quarantined);
    }
    loop {
        world.discard(&mut quarantined);
        if world.is_drained() || world.began.elapsed() > Duration::from_secs(3 * 3600) {
            break;
        }
        sleep(Duration::from_secs(1) + world.began.elapsed() / 20).await;
    }
    world.over.store(true, Relaxed);
    let verdict = match supervisors.iter().any(|task| task.is_finished()) {
        true => Err("a guard failed".into()),
        false => judge(&world, &entries, &quarantined),
    };
    (std::mem::take(&mut world.log.lock().unwrap().trace), verdict)
}

/// Returns how many messages were blamed for a last chance that was interrupted from outside.
fn judge(world: &World, entries: &[Entry], quarantined: &[Message]) -> Result<usize, String> {
    let ensure = |holds: bool, what: std::fmt::Arguments| if holds { Ok(()) } else { Err(what.to_string()) };
    ensure(world.is_drained(), format_args!("it never ends: {:?}, {} unacked", world.broker, world.broker.unacked()))?;
    let (log, mut blamed) = (world.log.lock().unwrap(), 0);
    let resolved_at = |entry: &Entry| log.resolved.iter().position(|id| *id == entry.id);
    let copies = |id| quarantined.iter().filter(move |copy| Entry::of(copy).id == id);
    for entry in entries {
        ensure(resolved_at(entry).is_some(), format_args!("{entry:?} is lost"))?;
        ensure(log.calls.get(&entry.id) < Some(&150), format_args!("{entry:?} loops"))?;
        for copy in copies(entry.id) {
            let (cause, reason) = (copy.header("dlq-cause").unwrap_or("none"), copy.header("dlq-failure-reason"));
            ensure(
                copy.body() == entry.body() && reason > Some(""),
                format_args!("{entry:?} does not explain itself"),
            )?;
            let right = match entry.kind {
                Kind::Killer | Kind::KeyKiller => cause == "crash",
                Kind::Invalid => cause == "non-retryable",
                // A replica that gets a last chance back cannot know that the time-out took it from another.
                Kind::Hanging if world.plan.consumer_timeout && cause == "crash" => {
                    reason.is_some_and(|it| it.contains("consumer time-out"))
                }
                Kind::Failing | Kind::Hanging => cause == "exhausted",
                Kind::Healthy | Kind::Flaky => false,
            };
            let excused = cause == "crash" && log.excused.contains(&entry.id);
            ensure(right || excused, format_args!("{entry:?} is quarantined as {cause}: {reason:?}"))?;
            blamed += usize::from(!right);
        }
        // A quarantined message is seen late, and one with no key or under `Skip` holds nothing up.
        let holds_up = |ahead: &&Entry| match world.plan.on_poison {
            None => false,
            Some(OnPoison::Block) => true,
            Some(OnPoison::Park) => ahead.key == entry.key && ahead.kind != Kind::KeyKiller,
            Some(_skip) => ahead.key == entry.key && copies(ahead.id).next().is_none(),
        };
        for ahead in entries[..entry.id].iter().filter(holds_up).filter(|_| copies(entry.id).next().is_none()) {
            ensure(resolved_at(ahead) < resolved_at(entry), format_args!("{entry:?} passed {ahead:?}"))?;
        }
    }
    Ok(blamed)
}

fn run(seed: u64) -> (Vec<String>, Result<usize, String>) {
    tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap()
        .block_on(simulate(seed))
}

#[test]
fn the_four_promises_and_the_order_of_keys_hold_among_replicas() {
    if let Ok(seed) = std::env::var("SEED") {
        let (trace, verdict) = run(seed.parse().unwrap());
        return assert!(verdict.inspect(|_| println!("{}", trace.join("\n"))).is_ok(), "{}", trace.join("\n"));
    }
    let (mut blamed, mut broken) = (0, Vec::new());
    for seed in seeds(400) {
        match run(seed).1 {
            Ok(count) => blamed += count,
            Err(promise) => broken.push(format!("seed {seed}: {promise}")),
        }
        assert!(broken.len() < 10, "{}", broken.join("\n"));
    }
    println!("{blamed} messages were blamed for a last chance that was interrupted from outside");
    assert!(broken.is_empty(), "{}", broken.join("\n"));
}

#[test]
fn a_seed_replays_exactly() {
    (0..40).for_each(|seed| assert_eq!(run(seed), run(seed), "seed {seed}"));
}
