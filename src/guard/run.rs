//! A guard from its start to its end, across the sessions that pauses and lost connections divide it into.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, select_all};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::consumer_timeout::ConsumerTimeout;
use super::job::Job;
use super::link::task_failed;
use super::republish::{self, Republish};
use super::scheduler::Memory;
use super::settings::Context;
use super::worker::Worker;
use crate::broker::Envelope;
use crate::observe::Observer;
use crate::topology::{DeadLetters, Destination};
use crate::{Error, Failure, Message, Outcome, State, Summary};

/// What outlasts a session.
pub(super) struct Run {
    pub context: Arc<Context>,
    pub worker: Arc<dyn Worker>,
    pub observer: Observer,
    pub stop: CancellationToken,
    paused: watch::Receiver<bool>,
    pub consumer_timeout: ConsumerTimeout,
    pub memory: Memory,
    /// The `user_id` of the guard's copies. It is asked for when the first message with a sender arrives.
    pub signer: Option<Option<String>>,
}

impl Run {
    pub fn new(context: Context, worker: Arc<dyn Worker>, observer: Observer, paused: watch::Receiver<bool>) -> Self {
        Self {
            memory: Memory::new(&context.settings),
            consumer_timeout: context
                .settings
                .consumer_timeout
                .map_or(ConsumerTimeout::Assumed, ConsumerTimeout::Known),
            context: Arc::new(context),
            worker,
            observer,
            stop: CancellationToken::new(),
            paused,
            signer: None,
        }
    }

    /// Runs `sessions` as a task, which keeps the driver and its workers on one thread while the load is light.
    pub async fn spawn<F>(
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
            biased;
            joined = &mut task => joined,
            _ = async { select_all(signals).await }, if !signals.is_empty() => {
                stop.cancel();
                task.await
            }
        };
        let (mut run, result) = joined.map_err(task_failed)?;
        if let Some(error) = result.as_ref().err() {
            run.observer.broker_error(format_args!("{error:?}"))
        }
        let summary = run.observer.finish().await;
        result.map(|()| summary)
    }

    /// Completes once the guard is told to pause.
    pub fn pausing(&self) -> impl Future<Output = ()> + use<> {
        let mut paused = self.paused.clone();
        async move {
            if paused.wait_for(|paused| *paused).await.is_err() {
                // Nobody has a `Control`.
                std::future::pending().await
            }
        }
    }

    /// Waits for as long as the guard is paused. Returns whether it is to go on.
    pub async fn resumed(&mut self) -> bool {
        if *self.paused.borrow() && !self.stop.is_cancelled() {
            tracing::info!(queue = self.context.topology.queue, "paused");
            self.observer.enter(State::Paused);
            let resumed = async { self.paused.wait_for(|paused| !paused).await.is_ok() };
            if self.stop.run_until_cancelled(resumed).await == Some(false) {
                // Nobody has a `Control` to resume it with.
                self.stop.cancelled().await;
            }
            self.observer.enter(State::Starting);
        }
        !self.stop.is_cancelled()
    }

    /// How long a delivery may wait to start.
    pub fn max_wait(&self) -> Duration {
        self.consumer_timeout.max_wait(self.context.settings.timeout)
    }

    pub fn signer(&self) -> Option<&str> {
        self.signer.as_ref()?.as_deref()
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

    /// Reports a failure whose outcome is safe on the broker.
    pub fn report(&mut self, message: &Message, failure: Failure, outcome: Outcome) {
        self.context.process.settled(message, Some((&failure, &outcome)));
        self.observer.failed(message, failure, outcome);
    }

    /// Counts and reports a copy of `job` that the broker has confirmed.
    pub fn report_copy(&mut self, job: &Job, why: Republish, copy: &Envelope) {
        let summary = self.observer.summary();
        match why {
            Republish::HandBack | Republish::Pending(_) => summary.handed_back += 1,
            Republish::Strike | Republish::Suspect { .. } => summary.isolated += u64::from(!job.is_suspect()),
            Republish::Snooze { .. } => self.observer.snoozed(),
            Republish::Forward(Destination::LastResort) => self.report_dlx_loop(),
            _ => republish::report(why, copy)
                .map_or((), |(failure, outcome)| self.report(&job.message, failure, outcome)),
        }
    }

    fn report_dlx_loop(&self) {
        let topology = &self.context.topology;
        let [to, instead] = [Destination::DeadLetters, Destination::LastResort].map(|to| topology.describe(to));
        tracing::error!(
            queue = topology.queue,
            "{to} leads back to the work queue, in a loop; this message went to {instead}"
        );
    }

    pub fn report_lost(&mut self, queues: Vec<String>) {
        queues.iter().for_each(|name| self.observer.queue_lost(name));
    }
}
