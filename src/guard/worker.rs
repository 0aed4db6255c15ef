//! Runs the user's code: the handler, the classifier, the key function and the redaction.

use std::collections::VecDeque;
use std::error::Error;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::job::Job;
use super::settings::{Context, FOREVER};
use super::split::split;
use super::strikes::State;
use crate::broker::Envelope;
use crate::{Class, Failure, Handler, Message, observe};

/// A worker lets other tasks run this often, so that handlers that never wait cannot starve the acks.
const YIELD_INTERVAL: Duration = Duration::from_micros(250);

/// Proof that the handler succeeded. Only a worker makes one.
#[derive(Clone, Debug)]
pub(super) struct Handled(());

#[derive(Clone, Debug)]
pub(super) enum Verdict {
    Handled(Handled),
    Failed(Box<Failure>),
    /// Stopped by the guard, through no fault of the message.
    CutShort,
    /// Stopped ahead of the broker's consumer time-out, much of which had passed before it started.
    OutOfTime,
}

/// The messages for one call of the handler. A handler of single messages gets batches of one.
pub(super) struct Batch {
    pub jobs: Vec<Job>,
    /// The broker's consumer time-out, if the handler must be stopped ahead of it.
    pub consumer_timeout: Option<Duration>,
}

pub(super) struct Finished {
    pub job: Job,
    pub verdict: Verdict,
    /// Its worker is free again.
    pub ends_batch: bool,
}

type Classify<E> = Box<dyn Fn(Option<&E>, &(dyn Error + 'static)) -> Class + Send + Sync>;

/// The parts of a guard that know the handler's error type.
pub(super) struct TypedHandler<E> {
    pub handler: Box<dyn Handler<Error = E>>,
    pub as_error: fn(&E) -> &(dyn Error + 'static),
    pub classify: Classify<E>,
}

/// A [`TypedHandler`] without its type parameter.
pub(super) trait Worker: Send + Sync {
    fn work(self: Arc<Self>, shared: Shared) -> BoxFuture<'static, ()>;
}

/// What the workers of a pool share.
#[derive(Clone)]
pub(super) struct Shared {
    pub context: Arc<Context>,
    pub batches: flume::Receiver<Batch>,
    pub finished: mpsc::UnboundedSender<Finished>,
    pub cut: CancellationToken,
}

/// One verdict for all the messages of a call, but for those that the handler named, by their index.
type Verdicts = (Verdict, Vec<(usize, Box<Failure>)>);

impl<E: fmt::Debug + Send + 'static> Worker for TypedHandler<E> {
    fn work(self: Arc<Self>, shared: Shared) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            let (mut busy, mut parts) = (Duration::ZERO, VecDeque::new());
            while let Ok(Batch { jobs, consumer_timeout }) = shared.batches.recv_async().await {
                parts.push_back(jobs);
                while let Some(jobs) = parts.pop_front() {
                    let (verdicts, took) = self.run(&jobs, consumer_timeout, &shared).await;
                    report(jobs, verdicts, &mut parts, &shared);
                    busy += took;
                    if busy > YIELD_INTERVAL {
                        busy = Duration::ZERO;
                        tokio::task::yield_now().await;
                    }
                }
            }
        })
    }
}

/// Sends the verdicts to the driver, and adds what must run again to `parts`.
fn report(mut jobs: Vec<Job>, (verdict, mut named): Verdicts, parts: &mut VecDeque<Vec<Job>>, shared: &Shared) {
    if let Verdict::Failed(failure) = &verdict {
        let (failed, again) = split(jobs, failure, shared.context.settings.retry.max_attempts);
        jobs = failed;
        // In delivery order, so that one ack covers each part. The broker searches its list for any other ack.
        again.into_iter().rev().for_each(|part| parts.push_front(part));
    }
    named.sort_by_key(|(index, _)| *index);
    named.dedup_by_key(|(index, _)| *index);
    let (count, mut named) = (jobs.len(), named.into_iter().peekable());
    for (index, (job, verdict)) in jobs.into_iter().zip(std::iter::repeat_n(verdict, count)).enumerate() {
        let verdict = named.next_if(|named| named.0 == index).map_or(verdict, |named| Verdict::Failed(named.1));
        let _session_over =
            shared.finished.send(Finished { job, verdict, ends_batch: index + 1 == count && parts.is_empty() });
    }
}

impl<E: fmt::Debug + Send + 'static> TypedHandler<E> {
    /// One attempt, and how long it took.
    async fn run(&self, jobs: &[Job], consumer_timeout: Option<Duration>, shared: &Shared) -> (Verdicts, Duration) {
        let (context, all) = (&*shared.context, |verdict| (verdict, Vec::new()));
        let arrived = jobs.iter().fold(jobs[0].arrived, |first, job| first.min(job.arrived));
        // A tenth is left for the copy.
        let deadline = arrived + consumer_timeout.map_or(FOREVER, |limit| limit - limit / 10);
        // For a last chance the driver holds this lock, so that no other handler of the process runs.
        let running = match context.process.handlers().try_read() {
            Err(_) if jobs[0].strikes.state != State::LastChance => tokio::select! {
                biased;
                () = shared.cut.cancelled() => return (all(Verdict::CutShort), Duration::ZERO),
                () = sleep_until(deadline) => return (all(Verdict::OutOfTime), Duration::ZERO),
                running = context.process.handlers().read() => Some(running),
            },
            running => running.ok(),
        };
        let started = Instant::now();
        if deadline <= started || shared.cut.is_cancelled() {
            return (all(if deadline <= started { Verdict::OutOfTime } else { Verdict::CutShort }), Duration::ZERO);
        }
        // Most handlers finish on their first poll, and then no timer is ever made.
        let interrupt = async {
            let timeout = context.settings.timeout;
            let expiry = shared.cut.run_until_cancelled(sleep_until(deadline.min(started + timeout))).await;
            match consumer_timeout.filter(|_| deadline < started + timeout) {
                _ if expiry.is_none() => Verdict::CutShort,
                Some(limit) if started - arrived > limit / 8 => Verdict::OutOfTime,
                Some(limit) => Verdict::Failed(of_consumer_timeout(limit).into()),
                None => Verdict::Failed(Failure::of_timeout(timeout).into()),
            }
        };
        let attempt = async {
            tokio::select! {
                biased;
                verdicts = self.attempt(jobs, context) => verdicts,
                verdict = interrupt => all(verdict),
            }
        };
        let span = observe::span(&context.topology.queue, &jobs[0].message, jobs.len());
        // The classifier and the error's `Display` and `Drop` are the user's code too.
        let caught = AssertUnwindSafe(attempt).catch_unwind().instrument(span.clone()).await;
        let (mut verdict, mut named) =
            caught.unwrap_or_else(|panic| all(Verdict::Failed(Failure::of_panic(&*panic).into())));
        if let Verdict::Failed(failure) = &mut verdict {
            redact(failure, context);
            span.record("otel.status_code", "error").record("error.type", &failure.name);
        }
        named.iter_mut().for_each(|(_, failure)| redact(failure, context));
        drop((span, running));
        let took = started.elapsed();
        context.meters.handler_time(took);
        ((verdict, named), took)
    }

    async fn attempt(&self, jobs: &[Job], context: &Context) -> Verdicts {
        let policy = &context.settings.retry;
        let mut quick_tries = policy.quick_tries;
        loop {
            let verdicts = self.call(jobs).await;
            let Verdict::Failed(failure) = &verdicts.0 else { return verdicts };
            // A batch with an unknown error is split instead.
            let may_pass = failure.class == Class::Transient || (failure.class == Class::Unknown && jobs.len() == 1);
            if quick_tries == 0 || !may_pass || failure.requested_wait.or(failure.snooze).is_some() {
                return verdicts;
            }
            quick_tries -= 1;
            sleep(policy.quick_pause).await;
        }
    }

    async fn call(&self, jobs: &[Job]) -> Verdicts {
        let alone = jobs.first().filter(|_| jobs.len() == 1);
        let of_handler = |error: E, job| self.describe(Some(&error), (self.as_error)(&error), &error, job);
        let failures = match self.handler.as_batch() {
            Some(batch) => batch.start(jobs.iter().map(|job| job.message.clone()).collect()).await,
            None => match self.handler.start(jobs[0].message.clone()) {
                // `run` would catch it too, but unwinding costs time for each frame on the way.
                Ok(running) => match AssertUnwindSafe(running).catch_unwind().await {
                    Ok(result) => result.map(|()| Vec::new()),
                    Err(panic) => return (Verdict::Failed(Failure::of_panic(&*panic).into()), Vec::new()),
                },
                Err(error) => return (Verdict::Failed(self.describe(None, &error, &error, alone)), Vec::new()),
            },
        };
        let named = |(index, error)| {
            assert!(index < jobs.len(), "the handler named message {index} of a batch of {}", jobs.len());
            (index, of_handler(error, jobs.get(index)))
        };
        match failures {
            Ok(failures) => (Verdict::Handled(Handled(())), failures.into_iter().map(named).collect()),
            Err(error) => (Verdict::Failed(of_handler(error, alone)), Vec::new()),
        }
    }

    /// `job` is the one message that the error is known to be about.
    fn describe(
        &self,
        own: Option<&E>,
        error: &(dyn Error + 'static),
        debug: &dyn fmt::Debug,
        job: Option<&Job>,
    ) -> Box<Failure> {
        let mut failure = Failure::of_error(error, std::any::type_name::<E>(), (self.classify)(own, error));
        let may_be_last = |job: &Job| job.message.is_last_attempt() || job.expires_at.is_some();
        if job.is_some_and(|job| failure.class == Class::NonRetryable || may_be_last(job)) {
            failure.add_detail(debug);
        }
        failure.into()
    }
}

fn of_consumer_timeout(limit: Duration) -> Failure {
    let mut failure = Failure::of_timeout(limit);
    failure.name = "ConsumerTimeout".into();
    failure.reason =
        format!("the handler was stopped, since it would outlast the broker's consumer time-out of {limit:.1?}");
    failure
}

/// The key of a message of an ordered queue.
pub(super) fn key(message: &Message, context: &Context) -> Result<Option<String>, Box<Failure>> {
    let Some((key, _)) = &context.settings.ordering else { return Ok(None) };
    let call = |message: &Message| catch_unwind(AssertUnwindSafe(|| key.0(message)));
    if message.body().len() > message.max_body_size() {
        // The function might parse the body.
        let envelope = Envelope { body: Default::default(), ..message.envelope().clone() };
        return Ok(
            call(&Message::new(envelope, message.counters(), Some(context.messages.clone()))).unwrap_or_default()
        );
    }
    call(message).map_err(|panic| {
        let mut failure = Failure::of_panic(&*panic);
        redact(&mut failure, context);
        failure.into()
    })
}

fn redact(failure: &mut Failure, context: &Context) {
    if let Some(redact) = &context.settings.redact {
        let withheld = |_| "the text is withheld, since the redaction panicked".into();
        failure.rewrite(|text| catch_unwind(AssertUnwindSafe(|| redact.0(text))).unwrap_or_else(withheld));
    }
}
