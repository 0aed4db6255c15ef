//! The loop, for the life of one consumer. It passes events to the components, and carries out their actions.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, SelectAll, StreamExt};
use tokio::time::{Instant, sleep_until, timeout};

use super::acks::{Acks, Outlook};
use super::backlog::{Backlog, Demand};
use super::consumer_timeout::ConsumerTimeout;
use super::decide::{Action, Decide, crash};
use super::isolation::{self, Isolation, Moves};
use super::job::{Intake, Job, Source};
use super::link::{CLOSING, Consumer, Link, Reply, task_failed};
use super::monitor::{Monitor, Question, QueueDepths};
use super::order::{self, Order, Record};
use super::outbox::{Outbox, PendingCopy, Report};
use super::pool::Pool;
use super::republish::{self, Copier, Republish};
use super::run::Run;
use super::settings::{Context, FOREVER};
use super::shutdown::{self, Shutdown, Work};
use super::strikes::State as StrikeState;
use super::worker::{self, Batch, Finished, Handled, Verdict};
use crate::broker::{Confirmed, Deliveries, Delivery, Envelope};
use crate::observe::Levels;
use crate::topology::Destination;
use crate::{Cause, Error, Failure, Outcome, State, header, note};

/// The most that the loop takes in between two looks at its acks and timers.
const CHUNK: usize = 256;
const TICK: Duration = Duration::from_secs(5);
/// How often the loop looks at what sends it no event: the suspects' channel, and another guard's last chance.
const POLL: Duration = Duration::from_millis(100);
/// The most memory for copies that are too large for the broker, beyond the prefetch.
const TOO_LARGE_BYTES: usize = 256 << 20;

/// The only reasons to ack. A failure has none but a confirm, or the user's choice to drop.
enum Proof {
    Handled(Handled),
    Copied(Confirmed),
    Dropped,
    Note,
}

enum OnConfirm {
    /// Report the copy, and ack its original.
    Settle(Job, Republish),
    /// The record that this message's ack waited for.
    Ack(Job),
    Stored(Record),
    Nothing,
}

/// A delivery, or `None` at the end of a consumer.
type Item = Option<lapin::Result<Delivery>>;

pub(super) struct Driver<'r> {
    run: &'r mut Run,
    context: Arc<Context>,
    link: Link,
    pool: Pool,
    outbox: Outbox<OnConfirm>,
    acks: Acks,
    backlog: Backlog,
    moves: Moves,
    isolation: Isolation,
    order: Order<Confirmed>,
    monitor: Monitor,
    shutdown: Option<Shutdown>,
    /// What broke the session, and when.
    failure: Option<(Error, Instant)>,
    /// How long the oldest delivery had been held by then.
    oldest: Duration,
    consumers: usize,
    /// The time at the start of this pass of the loop.
    now: Instant,
    next_tick: Instant,
}

impl<'r> Driver<'r> {
    /// Consumes until the guard is told to stop or pause, or something breaks.
    pub async fn run(run: &'r mut Run, consumer: Consumer, deliveries: Deliveries) -> Result<(), Error> {
        let (context, now, stop, mut paused) =
            (run.context.clone(), Instant::now(), run.stop.clone(), run.paused.clone());
        let (pool, mut finished) = Pool::new(context.clone(), run.worker.clone());
        let (outbox, mut reports) = Outbox::new(context.clone(), consumer.publisher.clone());
        let settings = &context.settings;
        let mut driver = Self {
            acks: Acks::new(consumer.prefetch),
            link: Link::new(context.clone(), consumer),
            backlog: Backlog::new(settings.batch),
            moves: Moves::default(),
            isolation: Isolation::new(settings.capacity(), settings.batch.0, run.history, now),
            order: Order::new(settings.on_poison()),
            monitor: Monitor::new(now),
            context: context.clone(),
            shutdown: None,
            failure: None,
            oldest: Duration::ZERO,
            consumers: 1,
            next_tick: now,
            run,
            pool,
            outbox,
            now,
        };
        let chunks = |deliveries: Deliveries| deliveries.map(Some).chain(stream::iter([None])).ready_chunks(CHUNK);
        let mut consumers = SelectAll::from_iter([chunks(deliveries)]);
        let (mut stop, mut stopped) = (pin!(stop.cancelled()), false);
        let mut pause = pin!(async {
            if paused.wait_for(|paused| *paused).await.is_err() {
                // Nobody has a `Control`.
                std::future::pending().await
            }
        });
        let mut timer = pin!(sleep_until(now));
        let (mut results, mut confirms) = (Vec::with_capacity(CHUNK), Vec::new());
        while let Some(wake_at) = driver.advance() {
            // Waking early is harmless, and moving a timer is not free.
            if wake_at < timer.deadline() || timer.is_elapsed() {
                timer.as_mut().reset(wake_at);
            }
            let (mut items, mut reply) = (Vec::new(), None);
            tokio::select! {
                biased;
                () = &mut stop, if !stopped => {
                    stopped = true;
                    driver.stop(context.settings.shutdown_grace);
                }
                () = &mut pause, if driver.shutdown.is_none() => driver.stop(FOREVER),
                _ = reports.recv_many(&mut confirms, CHUNK) => {}
                _ = finished.recv_many(&mut results, CHUNK) => {}
                Some(next) = driver.link.next() => reply = Some(next),
                Some(chunk) = consumers.next(), if driver.shutdown.as_ref().is_none_or(Shutdown::is_receiving) => items = chunk,
                () = &mut timer => {}
            }
            if driver.run.signer.is_none() && has_sender(&items, reply.as_ref()) {
                let user_id = context.topology.user_id(&*driver.link.consumer().publisher);
                driver.run.signer = timeout(TICK, user_id).await.ok();
            }
            driver.now = Instant::now();
            confirms.drain(..).for_each(|report| driver.on_report(report));
            results.drain(..).for_each(|finished| driver.on_finished(finished));
            items.into_iter().for_each(|item| driver.on_item(item));
            consumers.extend(reply.and_then(|reply| driver.on_reply(reply)).map(chunks));
        }
        driver.close().await
    }

    fn on_item(&mut self, item: Item) {
        match item {
            Some(Ok(Delivery { receipt, redelivered, envelope })) => {
                self.acks.delivered();
                if redelivered {
                    self.isolation.saw_redelivery(self.now);
                }
                let mut job = self.job(envelope, redelivered, Source::Work(receipt));
                if job.strikes.must_be_copied() {
                    self.start_move(&mut job);
                }
                self.admit(job);
            }
            Some(Err(error)) => self.fail(error.into()),
            None if self.failure.is_some() => {}
            None if self.consumers > 1 && self.shutdown.is_some() => self.consumers -= 1,
            None if self.shutdown.as_mut().is_some_and(Shutdown::consumer_ended) => {}
            // The queue is gone or down, or RabbitMQ 4.3's consumer time-out has passed.
            None => self.fail(Error::Cancelled { queue: self.context.topology.queue.clone() }),
        }
    }

    fn on_finished(&mut self, finished: Finished) {
        self.pool.count(&finished);
        let Finished { mut job, verdict, .. } = finished;
        if job.is_suspect() {
            self.isolation.ran(&job);
        }
        if job.strikes.state == StrikeState::LastChance {
            self.start_move(&mut job);
        }
        match &verdict {
            Verdict::Handled(_) => self.run.breaker.succeeded(),
            Verdict::Failed(failure) if failure.cause == Cause::Exhausted && failure.snooze.is_none() => {
                self.run.breaker.failed(job.message.counters().retries)
            }
            _ => {}
        }
        let action = self.decide(|decide| decide.after(&job, verdict, || self.context.process.random()));
        self.act(job, action);
    }

    fn on_report(&mut self, report: Report<OnConfirm>) {
        self.outbox.count(&report);
        match report {
            Report::Confirmed(copies) => copies.into_iter().for_each(|(copy, proof)| self.on_confirm(copy, proof)),
            Report::Refused(refused) => {
                if let (OnConfirm::Settle(job, copy), Some(_)) = (refused.on_confirm, refused.deadline) {
                    self.act(job, self.decide(|decide| decide.refused(copy)));
                }
            }
            Report::Stalled(_, stall) => stall.map_or((), |stall| self.run.observer.broker_error(&stall.reason)),
            Report::Lost(queues) => self.run.report_lost(queues),
            Report::User(name) => self.run.signer = Some(Some(name)),
            Report::Broken(error) => self.fail(error),
        }
    }

    fn on_confirm(&mut self, pending: PendingCopy<OnConfirm>, proof: Confirmed) {
        let (job, copy) = match pending.on_confirm {
            OnConfirm::Settle(job, copy) => (job, copy),
            OnConfirm::Ack(job) => return self.ack(job, Proof::Copied(proof)),
            OnConfirm::Stored(record) => return self.order.stored(record),
            OnConfirm::Nothing => return,
        };
        let summary = self.run.observer.summary();
        match copy {
            Republish::Park { batch, .. } => {
                let originals = self.order.parked(batch, job, proof);
                return originals.into_iter().for_each(|(job, proof)| self.ack(job, Proof::Copied(proof)));
            }
            Republish::HandBack | Republish::Pending(_) => summary.handed_back += 1,
            Republish::Strike => summary.isolated += 1,
            Republish::Suspect { .. } => {
                self.monitor.suspect_stored();
                if !job.is_suspect() {
                    summary.isolated += 1;
                    self.isolation.expect();
                }
            }
            Republish::Snooze { .. } => self.run.observer.snoozed(),
            Republish::Forward(Destination::LastResort) => self.run.report_dlx_loop(),
            _ => republish::report(copy, &pending.copy)
                .map_or((), |(failure, outcome)| self.report(&job, failure, outcome)),
        }
        self.ack(job, Proof::Copied(proof));
    }

    /// Returns the deliveries of a further consumer.
    fn on_reply(&mut self, reply: Reply) -> Option<Deliveries> {
        match reply {
            Reply::Fetched(delivery) => self.on_fetched(delivery.map(|delivery| *delivery)),
            Reply::BarrierPassed => self.moves.barrier_passed(self.now),
            Reply::Locked => self.isolation.locked(),
            Reply::Scanned(scan) => self.on_scanned(scan),
            Reply::Surveyed(depths, lost) => {
                self.run.report_lost(lost);
                self.on_depths(depths);
            }
            Reply::Consuming(deliveries) => return Some(deliveries),
            Reply::Failed(error) => self.fail(error),
        }
        None
    }

    fn on_fetched(&mut self, delivery: Option<Delivery>) {
        let mut job = delivery.map(|it| self.job(it.envelope, it.redelivered, Source::Suspects(it.receipt)));
        self.isolation.fetched(job.as_mut());
        let Some(job) = job else { return };
        self.monitor.suspect_fetched();
        match job.own_count(header::CONSUMER_TIMEOUT_MS).filter(|_| job.is_note()) {
            Some(millis) => self.run.consumer_timeout.guess(Duration::from_millis(millis).min(FOREVER)),
            None => self.run.observer.isolating(true),
        }
        self.admit(job);
    }

    fn on_scanned(&mut self, scan: order::Scan) {
        let first = !self.order.is_active();
        let (early, lost) = self.order.scanned(scan, self.now, self.context.process.unix_millis() * 1000);
        self.run.observer.messages_lost(lost as u64, &self.context.topology.queue_of(Destination::Parked));
        if first {
            self.run.observer.took_over(self.order.waiting());
            self.moves.progress(self.now);
            self.next_tick = self.now;
        }
        early.into_iter().for_each(|job| self.admit(job));
    }

    fn on_depths(&mut self, depths: Option<QueueDepths>) {
        let lost = self.monitor.finish(depths);
        self.run.observer.messages_lost(lost, &self.context.topology.queue_of(Destination::Suspects));
        let Some(depths) = depths.filter(|_| self.shutdown.is_none()) else { return };
        self.context.meters.suspects(depths.suspects);
        if self.order.is_active() {
            self.order.check_depth(depths.parked);
            (depths.suspects > 0).then(|| self.isolation.expect());
        } else if depths.work == Some(0) && self.outbox.load() == 0 {
            // A consumer learns that it is the active one only from a delivery, and messages wait for that.
            self.send_note(Destination::Work, note::wake_up(&self.context.topology.queue), OnConfirm::Nothing);
        }
    }

    fn job(&self, envelope: Envelope, redelivered: bool, source: Source) -> Job {
        Intake { context: &self.context, signer: self.signer(), now: self.now }.job(envelope, redelivered, source)
    }

    fn signer(&self) -> Option<&str> {
        self.run.signer.as_ref()?.as_deref()
    }

    fn decide(&self, decide: impl FnOnce(&Decide) -> Action) -> Action {
        let Context { topology, settings, process, .. } = &*self.context;
        decide(&Decide { topology, retry: &settings.retry, now: &|| process.unix_millis() })
    }

    fn admit(&mut self, job: Job) {
        if let Some(job) = self.order.admit(job) {
            self.start(job)
        }
    }

    /// For a message whose turn it is.
    fn start(&mut self, job: Job) {
        let action = self.decide(|decide| decide.before(&job));
        self.act(job, action);
    }

    fn act(&mut self, job: Job, action: Action) {
        if let Some((_, failed_at)) = self.failure.as_ref().filter(|_| !matches!(job.source, Source::Parked(_))) {
            self.oldest = self.oldest.max(failed_at.saturating_duration_since(job.arrived));
        }
        let process = &self.context.process;
        match action {
            Action::Run if job.is_suspect() => {
                self.isolation.admit(job, self.now, process.unix_millis(), || process.new_id())
            }
            Action::Run => self.backlog.push(job),
            Action::Ack(proof) => {
                process.settled(&job.message, None);
                self.run.observer.handled();
                self.ack(job, Proof::Handled(proof));
            }
            Action::AckNote => self.ack(job, Proof::Note),
            Action::Drop(failure) => {
                let outcome = Outcome::Dropped { cause: failure.cause };
                self.report(&job, *failure, outcome);
                self.ack(job, Proof::Dropped);
            }
            Action::Republish(copy) => self.republish(job, copy),
            Action::Leave => {}
        }
    }

    fn republish(&mut self, mut job: Job, why: Republish) {
        // The broker has taken the original back, so a copy would only be a duplicate.
        if (self.shutdown.is_some() && !self.can_ack()) || (job.is_suspect() && !self.link.holds_suspects()) {
            return;
        }
        if matches!(why, Republish::Suspect { .. }) {
            self.start_move(&mut job);
        }
        let (claim, frame_max) = (self.order.claim(&job, &why), self.link.consumer().publisher.frame_max());
        let (destination, copy) =
            Copier { context: &self.context, frame_max, signer: self.signer() }.copy(&job, &why, claim);
        // The work queue takes what the others refuse for long, unless that would break an order.
        let deadline =
            (destination != Destination::Work && !self.context.topology.ordered).then(|| job.arrived + self.max_wait());
        self.outbox.send(PendingCopy { destination, copy, on_confirm: OnConfirm::Settle(job, why), deadline });
    }

    fn send_record(&mut self, key: &str, record: Record, on_confirm: OnConfirm) {
        self.send_note(Destination::Parked, record.note(&self.context.topology.queue, key), on_confirm);
    }

    fn send_note(&mut self, destination: Destination, properties: lapin::BasicProperties, on_confirm: OnConfirm) {
        // Another consumer may be the active one by now.
        if self.shutdown.is_none() || self.can_ack() {
            let (exchange, routing_key) = self.context.topology.route(destination, "");
            let copy = Envelope { exchange, routing_key, properties, ..Envelope::default() };
            self.outbox.send(PendingCopy { destination, copy, on_confirm, deadline: None });
        }
    }

    /// The one place where a delivery is acked.
    fn ack(&mut self, job: Job, _: Proof) {
        if let Some((key, record)) = self.order.take_owed(&job) {
            return self.send_record(&key, record, OnConfirm::Ack(job));
        }
        if job.moving {
            self.moves.finish(self.now);
        }
        if matches!(job.source, Source::Parked(_)) && !self.link.holds_parked() {
            self.order.reader_closed();
        }
        match self.order.finish(job) {
            Some(Source::Work(receipt)) => self.acks.settle(receipt),
            Some(Source::Suspects(receipt)) => {
                self.link.ack_suspect(receipt);
                self.isolation.acked();
            }
            _ => {}
        }
    }

    fn report(&mut self, job: &Job, failure: Failure, outcome: Outcome) {
        self.context.process.settled(&job.message, Some((&failure, &outcome)));
        self.run.observer.failed(&job.message, failure, outcome);
    }

    fn start_move(&mut self, job: &mut Job) {
        if !std::mem::replace(&mut job.moving, true) {
            self.moves.start(self.now);
        }
    }

    /// Does all that has become possible. Returns when to do so again, unless the session is over.
    fn advance(&mut self) -> Option<Instant> {
        if self.next_tick <= self.now {
            self.tick();
        }
        // If the work channel is closed too, its consumer will tell the cause.
        if self.isolation.holds_deliveries() && !self.link.holds_suspects() && self.can_ack() {
            let closed = lapin::ErrorKind::InvalidChannelState(lapin::ChannelState::Closed, "the suspects' channel");
            self.fail(Error::Disconnected(closed.into()));
        }
        while self.keep_order() | self.isolate() {}
        self.feed();
        let acks_at = self.send_acks(false);
        self.show();
        let now = self.now;
        let polling = (self.isolation.holds_deliveries() || self.order.awaits_keys()).then(|| now + POLL);
        let times =
            [acks_at, polling, self.moves.holds_until(now), self.isolation.wake_at(now), self.order.wake_at(now)];
        let times = times.into_iter().chain([self.backlog.due_at(), self.run.breaker.next_probe()]).flatten();
        let wake_at = times.filter(|time| now < *time).fold(self.next_tick, Instant::min);
        if self.shutdown.is_some() { Some(wake_at.min(self.wind_down()?)) } else { Some(wake_at) }
    }

    fn tick(&mut self) {
        self.next_tick = self.now + TICK.min(self.max_wait() / 4);
        if let Some(error) = self.pool.failure().or_else(|| self.outbox.failure()) {
            return self.fail(task_failed(error));
        }
        if self.shutdown.is_some() {
            return;
        }
        if !self.link.consumer().publisher.is_open() {
            let closed = lapin::ErrorKind::InvalidConnectionState(lapin::ConnectionState::Closed);
            return self.fail(Error::Disconnected(closed.into()));
        }
        let summary = self.run.observer.summary();
        if let Some(with_delays) = self.monitor.start(self.now, summary.retried + summary.snoozed) {
            self.link.survey(Question { with_delays, with_work: self.monitor.expects_suspects() });
        }
        // What has waited so long might pass the broker's consumer time-out.
        let overdue = self.now.checked_sub(self.max_wait());
        self.order.park_overdue(overdue);
        if !self.run.breaker.is_open() {
            self.backlog.put_back(self.pool.recall());
        }
        let overdue = overdue.map(|time| self.backlog.take_overdue(time)).unwrap_or_default();
        overdue.into_iter().for_each(|job| self.republish(job, Republish::HandBack));
    }

    /// Returns whether it did anything.
    fn keep_order(&mut self) -> bool {
        let mut acted = false;
        while self.context.topology.ordered {
            let (process, running) = (&self.context.process, self.backlog.len() + self.pool.load());
            let conditions = order::Conditions {
                ending: self.shutdown.is_some(),
                idle: running + self.outbox.load() == 0 && !self.isolation.is_running(),
                crowded: running > self.link.consumer().prefetch.into(),
                moved: self.moves.holds_until(self.now).is_none(),
                may_call: process.handlers().try_read().is_ok(),
                last_chance_before: self
                    .isolation
                    .last_chance_before(self.now, process.unix_millis())
                    .saturating_mul(1000),
                max_wait: self.max_wait(),
            };
            let Some(action) = self.order.poll(self.now, conditions) else { break };
            acted = true;
            match action {
                order::Action::Run(job) => self.start(job),
                order::Action::FindKey(job) => match worker::key(&job.message, &self.context) {
                    Ok(key) => self.order.keyed(job, key.as_deref()).map_or((), |job| self.start(job)),
                    Err(panic) => self.act(job, self.decide(|decide| decide.give_up(*panic))),
                },
                order::Action::Condemn(job) => {
                    self.act(job, self.decide(|it| it.give_up(crash(2, "the key function"))))
                }
                order::Action::Unpark { key, position, envelope, strikes } => {
                    let job = Job { strikes, turn: Some(key), ..self.job(*envelope, false, Source::Parked(position)) };
                    if let Some(job) = self.order.unparked(job) {
                        self.start(job)
                    }
                }
                order::Action::Park(job, copy) => self.republish(job, copy),
                order::Action::Store(key, record) => self.send_record(&key, record, OnConfirm::Stored(record)),
                order::Action::Scan(search) => self.link.read_parked(Some(search)),
                order::Action::CloseReader => self.link.read_parked(None),
                order::Action::Ack(receipt) => self.link.ack_parked(receipt),
            }
        }
        acted
    }

    /// Returns whether it did anything.
    fn isolate(&mut self) -> bool {
        if self.moves.take_barrier() {
            self.send_acks(true);
            self.link.barrier();
        }
        let moved = self.moves.holds_until(self.now).is_none();
        if !moved || self.isolation.holds_back() || self.run.breaker.just_opened() {
            self.backlog.put_back(self.pool.recall());
        }
        let may_start = self.pool.has_idle_worker() && self.run.breaker.allows(self.now);
        let conditions = isolation::Conditions { running: self.pool.load(), may_start, moved };
        let Some(action) = self.isolation.poll(self.now, conditions) else { return false };
        match action {
            isolation::Action::Fetch => self.link.fetch(self.isolation.holds_deliveries()),
            isolation::Action::Lock => self.link.lock(),
            isolation::Action::Unlock => self.link.unlock(),
            isolation::Action::Run(jobs) => {
                self.send_acks(true);
                self.run_batch(jobs);
            }
            isolation::Action::Requeue { job, last_chance } => {
                let strikes = job.strikes.count;
                self.act(job, Action::Republish(Republish::Suspect { strikes, last_chance }));
            }
        }
        true
    }

    /// Moves messages from the backlog to the pool, as far as isolation and the breaker allow.
    fn feed(&mut self) {
        if self.shutdown.is_some() || self.isolation.holds_back() || self.moves.holds_until(self.now).is_some() {
            return;
        }
        if self.run.breaker.is_open() {
            let probe = self.pool.has_idle_worker() && self.run.breaker.allows(self.now);
            if let Some(job) = probe.then(|| self.backlog.pop()).flatten() {
                self.run_batch(vec![job])
            }
            return;
        }
        // No client can store these, so they stay unacked, and must not use up the prefetch.
        let (held, bytes) = self.outbox.too_large();
        let prefetch = usize::from(self.link.consumer().prefetch);
        if prefetch > 0
            && held * 2 >= prefetch * (2 * self.consumers - 1)
            && bytes < TOO_LARGE_BYTES
            && !self.context.topology.ordered
        {
            self.consumers += 1;
            self.link.consume_more();
        }
        loop {
            let nothing_coming =
                self.acks.prefetch_is_full() && self.acks.is_empty() && self.pool.load() + self.outbox.load() == 0;
            let demand = Demand { idle_worker: self.pool.has_idle_worker(), nothing_coming };
            let Some(jobs) = self.backlog.next_batch(self.now, demand) else { return };
            self.run_batch(jobs);
        }
    }

    fn run_batch(&mut self, jobs: Vec<Job>) {
        self.run.breaker.started(self.now);
        // The parked queue's reader is replaced in time, whatever runs.
        let mut held = jobs.iter().filter(|job| !matches!(job.source, Source::Parked(_)));
        let failed_before = |job: &Job| job.strikes.count > 0 || job.message.attempt() > 1;
        let consumer_timeout =
            held.clone().next().and_then(|_| self.run.consumer_timeout.limit(held.any(failed_before)));
        self.pool.push(Batch { jobs, consumer_timeout });
    }

    /// Sends the acks that are due, or `all`. Returns when more are due.
    fn send_acks(&mut self, all: bool) -> Option<Instant> {
        if self.shutdown.as_ref().is_some_and(|shutdown| shutdown.holds_acks() || self.was_cancelled()) {
            return None;
        }
        let ack = |receipt, multiple| self.link.ack_work(receipt, multiple);
        if all {
            self.acks.flush(self.now, ack);
            return None;
        }
        let (handlers_running, copies_in_flight) = (self.pool.load() > 0, self.outbox.load() > 0);
        self.acks.poll(
            self.now,
            Outlook { handlers_running, idle_worker: self.pool.has_idle_worker(), copies_in_flight },
            ack,
        )
    }

    fn show(&mut self) {
        let in_flight = self.backlog.len() + self.pool.load() + self.outbox.load();
        let (parked_keys, parked_messages) = self.order.waiting();
        let (stalled, breaker_open) = (self.outbox.stalled(), self.run.breaker.is_open());
        if self.isolation.is_idle() {
            self.run.observer.isolating(false);
        }
        let state = match self.failure {
            Some(_) => State::Reconnecting,
            None if stalled > 0 => State::Blocked,
            None => State::Running,
        };
        self.run.observer.show(state, Levels { in_flight, breaker_open, parked_keys, parked_messages, stalled });
        let quiet =
            || self.isolation.is_idle() && self.moves.is_idle() && self.order.is_idle() && !self.monitor.is_asking();
        if in_flight == 0 && self.shutdown.is_none() && quiet() {
            self.context.process.idle();
        }
    }

    fn max_wait(&self) -> Duration {
        self.run.consumer_timeout.max_wait(self.context.settings.timeout)
    }

    /// On RabbitMQ 4.3, an ack after a time-out removes nothing, and makes the broker deliver to the ended consumer.
    fn was_cancelled(&self) -> bool {
        matches!(self.failure, Some((Error::Cancelled { .. }, _)))
    }

    fn can_ack(&self) -> bool {
        self.link.consumer().channel.is_open() && !self.was_cancelled()
    }

    /// Starts to end on request.
    fn stop(&mut self, grace: Duration) {
        self.now = Instant::now();
        // A cancel would activate an ordered queue's standby while handlers still run here.
        let shutdown = match self.context.topology.ordered {
            true => Shutdown::closing(self.now, grace),
            false => Shutdown::cancelling(self.now, grace, self.pool.load() + self.backlog.len() > 0),
        };
        self.end(shutdown, grace);
    }

    fn fail(&mut self, error: Error) {
        if self.failure.is_none() {
            self.run.observer.broker_error(format_args!("{error:?}"));
            self.failure = Some((error, self.now));
            // The standby of an ordered queue may already be running these keys.
            let grace =
                if self.context.topology.ordered { Duration::ZERO } else { self.context.settings.shutdown_grace };
            self.end(Shutdown::closing(self.now, grace), grace);
            self.shutdown.as_mut().map(Shutdown::consumer_ended);
        }
    }

    fn end(&mut self, shutdown: Shutdown, grace: Duration) {
        self.shutdown.get_or_insert(shutdown).shorten_grace(self.now + grace);
        self.outbox.end();
        self.isolation.stop();
        self.backlog.put_back(self.pool.recall());
    }

    /// Takes the next step towards the end. Returns when to take another, if there is one.
    fn wind_down(&mut self) -> Option<Instant> {
        // A copy that is handed back before the cancel would come straight back.
        while !self.shutdown.as_ref()?.is_receiving()
            && let Some(job) = self.backlog.pop()
        {
            let action = self.decide(|decide| decide.unrun(&job));
            self.act(job, action);
        }
        let work = Work {
            prefetch_is_full: self.acks.prefetch_is_full(),
            handlers_running: self.pool.load() > 0,
            settling: self.outbox.load() > 0 || (self.isolation.is_settling() && self.failure.is_none()),
            can_ack: self.can_ack(),
        };
        match self.shutdown.as_mut()?.poll(self.now, work) {
            shutdown::Action::Cancel => {
                self.link.cancel();
                self.send_acks(true);
                self.wind_down()
            }
            shutdown::Action::Wait { until, cut } => {
                cut.then(|| self.pool.cut());
                Some(until)
            }
            shutdown::Action::Close => None,
        }
    }

    async fn close(mut self) -> Result<(), Error> {
        self.send_acks(true);
        let Self { run, link, isolation, pool, outbox, failure, oldest, .. } = self;
        drop((pool, outbox));
        run.history = isolation.into_history(failure.is_some());
        run.observer.clear_levels();
        let Some((error, _)) = failure else { return link.close().await };
        let named = if let Error::Disconnected(source) = &error { ConsumerTimeout::named_in(source) } else { None };
        match named {
            Some(limit) => run.consumer_timeout = ConsumerTimeout::Known(limit),
            None if timeout(CLOSING, link.was_timed_out(&error)).await == Ok(true) => {
                run.consumer_timeout.guess(oldest)
            }
            None => {}
        }
        let _already_failed = link.close().await;
        Err(error)
    }
}

/// Whether a message with a `user_id` has arrived.
fn has_sender(items: &[Item], reply: Option<&Reply>) -> bool {
    let has_sender = |delivery: &Delivery| delivery.envelope.properties.user_id().is_some();
    match reply {
        Some(Reply::Fetched(delivery)) => delivery.as_deref().is_some_and(has_sender),
        Some(Reply::Scanned(scan)) => scan.has_sender(),
        _ => items.iter().flatten().flatten().any(has_sender),
    }
}
