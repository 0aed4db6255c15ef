//! A value that is slow to get from the broker. It is loaded in the background, once for all who ask meanwhile.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::problem::Problem;
use crate::header::unix_time;

/// How long a page that has nothing else to show waits for the first value.
const FIRST_WAIT: Duration = Duration::from_millis(150);
/// The pause before an unreachable broker is tried again.
const RETRY_PAUSE: Duration = Duration::from_secs(2);

pub struct Cached<T>(watch::Sender<State<T>>);

pub struct State<T> {
    /// The last value that was loaded. It outlasts a failed load.
    pub value: Option<Arc<T>>,
    /// When it was loaded, in Unix seconds.
    pub at: u64,
    /// Why the last load failed.
    pub problem: Option<Problem>,
    pub loading: bool,
    /// Something has changed since the last load began.
    pub outdated: bool,
    ended: Option<Instant>,
}

impl<T> Clone for State<T> {
    fn clone(&self) -> Self {
        Self { value: self.value.clone(), problem: self.problem.clone(), ..*self }
    }
}

impl<T> State<T> {
    /// Whether nothing was tried yet, or the last try did not even reach the broker and is due again.
    pub fn is_missing(&self) -> bool {
        self.ended.is_none() || (self.is_unreachable() && self.is_older_than(RETRY_PAUSE))
    }

    pub fn is_older_than(&self, age: Duration) -> bool {
        self.ended.is_none_or(|ended| ended.elapsed() >= age)
    }

    /// Whether it will change with no one's help, so that a page should ask again.
    pub fn is_pending(&self) -> bool {
        self.loading || self.is_unreachable()
    }

    fn is_unreachable(&self) -> bool {
        self.problem.as_ref().is_some_and(|problem| problem.unreachable)
    }
}

impl<T> Default for Cached<T> {
    fn default() -> Self {
        let state = State { value: None, at: 0, problem: None, loading: false, outdated: false, ended: None };
        Self(watch::Sender::new(state))
    }
}

impl<T: Send + Sync + 'static> Cached<T> {
    /// The current state. If `due` says so and no load runs, it starts `load`, which outlives the request.
    pub async fn get(
        &self,
        due: impl FnOnce(&State<T>) -> bool,
        load: impl Future<Output = Result<T, Problem>> + Send + 'static,
    ) -> State<T> {
        let starts = self.0.send_if_modified(|state| {
            let starts = !state.loading && due(state);
            if starts {
                (state.loading, state.outdated) = (true, false);
            }
            starts
        });
        if starts {
            tokio::spawn(Self::store(self.0.clone(), tokio::spawn(load)));
        }
        let mut states = self.0.subscribe();
        _ = timeout(FIRST_WAIT, states.wait_for(|state| state.value.is_some() || !state.loading)).await;
        self.0.borrow().clone()
    }

    /// The state once no load runs.
    pub async fn loaded(&self) -> State<T> {
        self.0.subscribe().wait_for(|state| !state.loading).await.expect("`self` is the sender").clone()
    }

    pub fn set_outdated(&self, outdated: bool) {
        self.0.send_modify(|state| state.outdated = outdated);
    }

    async fn store(states: watch::Sender<State<T>>, load: tokio::task::JoinHandle<Result<T, Problem>>) {
        let (result, mut old) = (load.await.unwrap_or_else(|panic| Err(panic.into())), None);
        states.send_modify(|state| {
            (state.loading, state.ended) = (false, Some(Instant::now()));
            match result {
                Ok(value) => (old, state.at, state.problem) = (state.value.replace(value.into()), unix_time(), None),
                Err(problem) => state.problem = Some(problem),
            }
        });
        // Freeing a large look takes long enough to hold up other requests.
        tokio::task::spawn_blocking(|| drop(old));
    }
}
