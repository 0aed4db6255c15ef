//! The fake's state as its processes share it, and the clock and random numbers that it gives each.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use tokio::sync::{Notify, RwLock, oneshot};
use tokio::task::JoinHandle;
use tokio::time::Instant;
use uuid::Uuid;

use super::report::Report;
use super::state::State;
use crate::process::{Process, ThisProcess};
use crate::{Failure, Message, Outcome};

/// All that could differ between two runs.
#[derive(Default)]
pub(super) struct Entropy {
    random: fastrand::Rng,
    /// A time on the broker's clock, and the same in Unix milliseconds.
    epoch: Option<(Instant, u64)>,
}

impl Entropy {
    pub fn seeded(seed: u64, now: Instant) -> Self {
        Self { random: fastrand::Rng::with_seed(seed), epoch: Some((now, 1_800_000_000_000)) }
    }
}

#[derive(Default)]
pub(super) struct Shared {
    state: Mutex<State>,
    /// The task that wakes the broker when something next expires or times out.
    timer: Mutex<Option<(Instant, JoinHandle<()>)>>,
    /// While set, confirms do not arrive.
    pub blocked: AtomicBool,
    /// Unlike a `watch`, it wakes its waiters in the same order each time.
    pub unblocked: Notify,
    pub entropy: Mutex<Entropy>,
}

impl Shared {
    /// Changes the state, then lets consumers have what has become ready.
    pub fn with<T>(self: &Arc<Self>, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock().unwrap();
        let result = change(&mut state);
        state.pump();
        let due = state.next_due().map(|due| due - state.skipped);
        // A runtime that is shutting down drops tasks, and their channels, within `spawn`.
        drop(state);
        due.into_iter().for_each(|due| self.wake_at(due));
        result
    }

    fn wake_at(self: &Arc<Self>, due: Instant) {
        let mut timer = self.timer.lock().unwrap();
        let early_enough = timer.as_ref().is_some_and(|(at, task)| *at <= due && !task.is_finished());
        if !early_enough && let Ok(runtime) = tokio::runtime::Handle::try_current() {
            let broker = Arc::downgrade(self);
            let task = runtime.spawn(async move {
                tokio::time::sleep_until(due).await;
                if let Some(broker) = broker.upgrade() {
                    broker.timer.lock().unwrap().take();
                    broker.with(|_| ());
                }
            });
            timer.replace((due, task)).inspect(|(_, later)| later.abort());
        }
    }
}

/// One process's side of the broker.
#[derive(Default)]
pub(super) struct Client {
    pub broker: Arc<Shared>,
    pub killed: AtomicBool,
    /// While set, attempts are added to it.
    pub report: Mutex<Option<Report>>,
    /// While set, delays pass as soon as the guard is idle. It is taken when none is left.
    pub on_idle: Mutex<Option<oneshot::Sender<()>>>,
    id: u64,
    handlers: Arc<RwLock<()>>,
}

impl Client {
    pub fn new(broker: Arc<Shared>) -> Self {
        Self { id: broker.with(State::next_id), broker, ..Self::default() }
    }

    /// The id of a new connection, unless the process is dead.
    pub fn connect(&self) -> Option<u64> {
        let open = |state: &mut State| {
            let id = state.next_id();
            state.connections.insert(id, self.id);
            id
        };
        (!self.killed.load(Relaxed)).then(|| self.broker.with(open))
    }

    pub fn disconnect(&self, state: &mut State) {
        state.disconnect(|_, process| process == self.id);
    }
}

impl Process for Client {
    fn unix_millis(&self) -> u64 {
        let now = self.broker.state.lock().unwrap().now();
        let (then, millis) =
            *self.broker.entropy.lock().unwrap().epoch.get_or_insert_with(|| (now, ThisProcess.unix_millis()));
        millis + (now - then).as_millis() as u64
    }

    fn random(&self) -> f64 {
        self.broker.entropy.lock().unwrap().random.f64()
    }

    fn new_id(&self) -> Uuid {
        let (millis, mut random) = (self.unix_millis(), [0; 10]);
        self.broker.entropy.lock().unwrap().random.fill(&mut random);
        uuid::Builder::from_unix_timestamp_millis(millis, &random).into_uuid()
    }

    fn handlers(&self) -> &Arc<RwLock<()>> {
        &self.handlers
    }

    fn settled(&self, message: &Message, failure: Option<(&Failure, &Outcome)>) {
        if let Some(report) = self.report.lock().unwrap().as_mut() {
            report.add(message.clone(), failure)
        }
    }

    fn idle(&self) {
        let mut on_idle = self.on_idle.lock().unwrap();
        if on_idle.is_none() {
            return;
        }
        self.broker.with(|state| {
            // A guard that has lost its connections is idle only until it hears of that.
            let connected = state.connections.values().any(|process| *process == self.id);
            while connected && on_idle.is_some() && state.channels.values().all(|channel| channel.unacked.is_empty()) {
                match state.next_retry() {
                    Some(due) => state.skipped += due.saturating_duration_since(state.now()),
                    None => drop(on_idle.take()),
                }
                state.pump();
            }
        });
    }
}
