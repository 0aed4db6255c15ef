//! A guard from its start to its end, across the sessions that lost connections divide it into.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, select_all};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::Settings;
use super::worker::Worker;
use crate::observe::{Meters, Observer};
use crate::policy::Breaker;
use crate::topology::{DeadLetters, Destination, Topology};
use crate::{Error, Summary};

/// What does not change while a guard runs.
pub(super) struct Context {
    pub settings: Settings,
    pub topology: Topology,
    pub messages: Arc<crate::message::MessageSettings>,
    pub worker: Arc<dyn Worker>,
    pub meters: Arc<Meters>,
}

/// What outlasts a session.
pub(super) struct Run {
    pub context: Arc<Context>,
    pub observer: Observer,
    pub stop: CancellationToken,
    pub breaker: Option<Breaker>,
    pub consumer_timeout: Duration,
    /// Times in a row that a connection was lost under a suspect. They were not its crashes.
    pub pardons: u32,
}

impl Run {
    pub fn new(context: Context, observer: Observer) -> Self {
        Self {
            breaker: context.settings.breaker.map(Breaker::new),
            consumer_timeout: context.settings.consumer_timeout,
            context: Arc::new(context),
            observer,
            stop: CancellationToken::new(),
            pardons: 0,
        }
    }

    /// Runs `sessions` as a task, which keeps the loop and its workers on one thread while the load is light.
    pub async fn drive<F>(
        self,
        signals: Vec<BoxFuture<'static, ()>>,
        sessions: impl FnOnce(Self) -> F,
    ) -> Result<Summary, Error>
    where
        F: Future<Output = (Self, Result<(), Error>)> + Send + 'static,
    {
        let stop = self.stop.clone();
        let mut task = AbortOnDropHandle::new(tokio::spawn(sessions(self).in_current_span()));
        let joined = tokio::select! {
            joined = &mut task => joined,
            _ = async { select_all(signals).await }, if !signals.is_empty() => {
                stop.cancel();
                task.await
            }
        };
        let (mut run, result) = joined.map_err(task_failed)?;
        let summary = run.observer.finish().await;
        result.map(|()| summary)
    }

    pub fn announce(&self) {
        let topology = &self.context.topology;
        match topology.dead_letters {
            DeadLetters::Dropped => tracing::info!(queue = topology.queue, "consuming; poison messages are dropped"),
            _ => {
                let to = topology.describe(Destination::DeadLetters);
                tracing::info!(queue = topology.queue, "consuming; poison messages go to {to}");
            }
        }
    }
}

/// A panic in the guard's own code goes on to its caller. Otherwise the runtime is shutting down.
pub(super) fn task_failed(error: tokio::task::JoinError) -> Error {
    match error.try_into_panic() {
        Ok(panic) => std::panic::resume_unwind(panic),
        Err(error) => lapin::Error::from(std::io::Error::from(error)).into(),
    }
}
