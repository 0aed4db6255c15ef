//! A broker, a consumer process that dies and is restarted, and a record of what its handler saw.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use lapin_poison_guard::testing::{FakeBroker, Fault};
use lapin_poison_guard::{Marked, Message, PoisonGuard, ResultExt, RetryPolicy, json};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

pub const QUEUE: &str = "orders";
pub const ATTEMPTS: u32 = 5;
pub const FAULTS: [Fault; 5] = [Fault::Nack, Fault::Return, Fault::LosePublish, Fault::LoseConfirm, Fault::LoseAck];

pub fn seeds(default: u64) -> Range<u64> {
    let number = |name, default| std::env::var(name).map_or(default, |number| number.parse().unwrap());
    number("FIRST_SEED", 0)..number("FIRST_SEED", 0) + number("SEEDS", default)
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum Kind {
    Healthy,
    /// Fails the first time that it runs.
    Flaky,
    Failing,
    Invalid,
    Hanging,
    Killer,
    /// Kills the process in the key function.
    KeyKiller,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Entry {
    pub id: usize,
    pub key: usize,
    pub kind: Kind,
    pub millis: u64,
}

impl Entry {
    pub fn of(message: &Message) -> Self {
        serde_json::from_slice(message.body()).unwrap()
    }

    pub fn body(&self) -> Vec<u8> {
        serde_json::to_vec(self).unwrap()
    }

    pub fn is_poison(&self) -> bool {
        !matches!(self.kind, Kind::Healthy | Kind::Flaky)
    }
}

#[derive(Default)]
pub struct Log {
    /// Id and attempt of each call.
    pub calls: Vec<(usize, u32)>,
    /// Ids, in the order that they succeeded.
    pub applied: Vec<usize>,
    /// Poison messages that a fix has made harmless.
    pub fixed: Vec<usize>,
    pub deaths: usize,
    dead: bool,
}

#[derive(Clone, Default)]
pub struct World {
    pub broker: FakeBroker,
    pub log: Arc<Mutex<Log>>,
    killed: Arc<Notify>,
}

/// How one life of the process ends.
#[derive(Clone, Copy, Debug)]
pub enum Fate {
    Deploy,
    Kill,
}

impl World {
    pub fn guard(&self) -> PoisonGuard<Marked> {
        let world = self.clone();
        let delays = [Duration::from_millis(30), Duration::from_millis(200)];
        PoisonGuard::new(json(move |entry: Entry, message: Message| async move { world.handle(entry, message).await }))
            .retry(RetryPolicy::new().max_attempts(ATTEMPTS).delays(delays))
            .timeout(Duration::from_secs(1))
    }

    async fn handle(&self, entry: Entry, message: Message) -> Result<(), Marked> {
        let (first, fixed) = {
            let mut log = self.log.lock().unwrap();
            log.calls.push((entry.id, message.attempt()));
            (log.calls.iter().filter(|call| call.0 == entry.id).count() == 1, log.fixed.contains(&entry.id))
        };
        if entry.millis > 0 {
            sleep(Duration::from_millis(entry.millis)).await;
        }
        let failure = Err(std::io::Error::other("it failed"));
        match entry.kind {
            _ if self.log.lock().unwrap().dead => std::future::pending().await,
            _ if fixed => {}
            Kind::Flaky if first => return failure.transient(),
            Kind::Healthy | Kind::Flaky => {}
            Kind::Failing => return failure.transient(),
            Kind::Invalid => return failure.non_retryable(),
            Kind::Hanging => std::future::pending().await,
            Kind::Killer | Kind::KeyKiller => {
                self.die();
                std::future::pending().await
            }
        }
        self.log.lock().unwrap().applied.push(entry.id);
        Ok(())
    }

    /// From here on, nothing that the process does reaches the broker.
    fn die(&self) {
        let mut log = self.log.lock().unwrap();
        log.deaths += 1;
        log.dead = true;
        self.broker.drop_connections();
        self.killed.notify_waiters();
    }

    /// One life of the process: until a killer strikes, or until `fate` does after `time`.
    pub async fn live(&self, guard: PoisonGuard<Marked>, time: Duration, fate: Fate) {
        self.log.lock().unwrap().dead = false;
        let stop = CancellationToken::new();
        let outside = async {
            sleep(time).await;
            match fate {
                Fate::Deploy => stop.cancel(),
                Fate::Kill => self.die(),
            }
            std::future::pending().await
        };
        tokio::select! {
            biased;
            () = self.killed.notified() => {}
            result = guard.shutdown_on(stop.clone().cancelled_owned()).consume(&self.broker, QUEUE) => drop(result.unwrap()),
            never = outside => never,
        }
        sleep(Duration::from_millis(1)).await;
    }

    /// Restarts the process until it has nothing left to do.
    pub async fn finish(&self, guard: impl Fn() -> PoisonGuard<Marked>) {
        for _ in 0..500 {
            self.log.lock().unwrap().dead = false;
            tokio::select! {
                biased;
                () = self.killed.notified() => sleep(Duration::from_millis(1)).await,
                report = self.broker.run_until_idle(guard(), QUEUE) => return drop(report.unwrap()),
                () = sleep(Duration::from_secs(3600)) => panic!("the guard is stuck: {:?}", self.broker),
            }
        }
        panic!("the process never stops dying: {:?}", self.broker);
    }

    pub fn quarantined(&self) -> Vec<Message> {
        self.broker.messages("orders.dlq")
    }

    pub fn assert_drained(&self, seed: u64) {
        for queue in [QUEUE, "orders.suspects", "orders.retry.30ms", "orders.retry.200ms"] {
            // A shutdown can leave the note that a starting consumer sends to itself.
            let left = self.broker.messages(queue).into_iter().filter(|message| !message.body().is_empty()).count();
            assert_eq!(left, 0, "seed {seed}: {queue} is not empty");
        }
        assert_eq!(self.broker.unacked(), 0, "seed {seed}");
    }
}

pub fn entries(rng: &mut fastrand::Rng, count: usize, keys: usize, bad: &[Kind]) -> Vec<Entry> {
    let slowest = rng.choice([0, 3, 40]).unwrap();
    let entry = |id| {
        let kind = if rng.u8(..5) == 0 { *rng.choice(bad).unwrap() } else { Kind::Healthy };
        Entry { id, key: rng.usize(..keys), kind, millis: rng.u64(0..=slowest) }
    };
    (0..count).map(entry).collect()
}
