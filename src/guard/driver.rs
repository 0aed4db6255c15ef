//! The loop, for the life of one consumer. It passes events to the components, and carries out their actions.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::stream::{self, SelectAll, StreamExt};
use tokio::time::{Instant, sleep_until, timeout};

use super::acks::{Acks, Outlook};
use super::backlog::Demand;
use super::decide::{Action, Decide, crash};
use super::isolation::Request;
use super::job::{Intake, Job, Source};
use super::link::{Consumer, Link, Reply, task_failed};
use super::monitor::{Monitor, Question, QueueDepths};
use super::order::{self, Order, Record};
use super::outbox::{Outbox, PendingCopy, Report};
use super::pool::Pool;
use super::republish::{Copier, Republish};
use super::run::Run;
use super::scheduler::{self, Scheduler};
use super::settings::{Context, FOREVER};
use super::shutdown::{self, Shutdown, Work};
use super::worker::{self, Batch, Finished, Handled};
use crate::broker::{Confirmed, Deliveries, Delivery, Envelope};
use crate::observe::Levels;
use crate::topology::Destination;
use crate::{Error, Outcome, State, header, note};

/// The most that the loop takes in between two looks at its acks and timers.
const CHUNK: usize = 256;
const TICK: Duration = Duration::from_secs(5);
/// How often the loop looks at what sends it no event: the suspects' channel, and another guard's last chance.
const POLL: Duration = Duration::from_millis(100);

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
    scheduler: Scheduler,
    order: Order<Confirmed>,
    monitor: Monitor,
    shutdown: Shutdown,
    /// The time at the start of this pass of the loop.
    now: Instant,
    next_tick: Instant,
}

impl<'r> Driver<'r> {
    /// Consumes until the guard is told to stop or pause, or something breaks.
    pub async fn run(run: &'r mut Run, consumer: Consumer, deliveries: Deliveries) -> Result<(), Error> {
        let (context, now) = (run.context.clone(), Instant::now());
        let (mut stop, mut pause) = (pin!(run.stop.clone().cancelled_owned().fuse()), pin!(run.pausing().fuse()));
        let (pool, mut finished) = Pool::new(context.clone(), run.worker.clone());
        let (outbox, mut reports) = Outbox::new(context.clone(), consumer.publisher.clone());
        let settings = &context.settings;
        // Ahead of the driver, so that they outlast its link.
        let chunks = |deliveries: Deliveries| deliveries.map(Some).chain(stream::iter([None])).ready_chunks(CHUNK);
        let mut consumers = SelectAll::from_iter([chunks(deliveries)]);
        let mut driver = Self {
            acks: Acks::new(consumer.prefetch),
            link: Link::new(context.clone(), consumer),
            scheduler: Scheduler::new(settings, run.memory, now),
            order: Order::new(settings.on_poison()),
            monitor: Monitor::new(now),
            context: context.clone(),
            shutdown: Shutdown::new(context.topology.ordered),
            next_tick: now,
            run,
            pool,
            outbox,
            now,
        };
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
                () = &mut stop => driver.stop(settings.shutdown_grace),
                () = &mut pause => driver.stop(FOREVER),
                _ = reports.recv_many(&mut confirms, CHUNK) => {}
                _ = finished.recv_many(&mut results, CHUNK) => {}
                Some(next) = driver.link.next() => reply = Some(next),
                Some(chunk) = consumers.next(), if driver.shutdown.is_receiving() => items = chunk,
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
                    self.scheduler.isolation().saw_redelivery(self.now);
                }
                let mut job = self.job(envelope, redelivered, Source::Work(receipt));
                if job.strikes.must_be_copied() {
                    self.scheduler.wait_for(&mut job, self.now);
                }
                self.admit(job);
            }
            Some(Err(error)) => self.fail(error.into()),
            None if self.shutdown.consumer_ended() => {}
            // The queue is gone or down, or RabbitMQ 4.3's consumer time-out has passed.
            None => self.fail(Error::Cancelled { queue: self.context.topology.queue.clone() }),
        }
    }

    fn on_finished(&mut self, finished: Finished) {
        self.pool.count(&finished);
        let Finished { mut job, verdict, .. } = finished;
        self.scheduler.ran(&mut job, &verdict, self.now);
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
        match copy {
            Republish::Park { batch, .. } => {
                let originals = self.order.parked(batch, job, proof);
                return originals.into_iter().for_each(|(job, proof)| self.ack(job, Proof::Copied(proof)));
            }
            Republish::Suspect { .. } => {
                self.monitor.suspect_stored();
                (!job.is_suspect()).then(|| self.scheduler.isolation().expect());
            }
            _ => {}
        }
        self.run.report_copy(&job, copy, &pending.copy);
        self.ack(job, Proof::Copied(proof));
    }

    /// Returns the deliveries of a further consumer.
    fn on_reply(&mut self, reply: Reply) -> Option<Deliveries> {
        match reply {
            Reply::Fetched(delivery) => self.on_fetched(delivery.map(|delivery| *delivery)),
            Reply::BarrierPassed => self.scheduler.moves().barrier_passed(self.now),
            Reply::Locked => self.scheduler.isolation().locked(),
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
        self.scheduler.isolation().fetched(job.as_mut());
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
            self.scheduler.moves().progress(self.now);
            self.next_tick = self.now;
        }
        early.into_iter().for_each(|job| self.admit(job));
    }

    fn on_depths(&mut self, depths: Option<QueueDepths>) {
        let lost = self.monitor.finish(depths);
        self.run.observer.messages_lost(lost, &self.context.topology.queue_of(Destination::Suspects));
        let Some(depths) = depths.filter(|_| !self.shutdown.has_begun()) else { return };
        self.context.meters.suspects(depths.suspects);
        if self.order.is_active() {
            self.order.check_depth(depths.parked);
            (depths.suspects > 0).then(|| self.scheduler.isolation().expect());
        } else if depths.work == Some(0) && self.outbox.load() == 0 {
            // A consumer learns that it is the active one only from a delivery, and messages wait for that.
            self.send_note(Destination::Work, note::wake_up(&self.context.topology.queue), OnConfirm::Nothing);
        }
    }

    fn job(&self, envelope: Envelope, redelivered: bool, source: Source) -> Job {
        Intake { context: &self.context, signer: self.run.signer(), now: self.now }.job(envelope, redelivered, source)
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
        if !matches!(job.source, Source::Parked(_)) {
            self.shutdown.was_holding(job.arrived);
        }
        let process = &*self.context.process;
        match action {
            Action::Run => self.scheduler.admit(job, self.now, process),
            Action::Ack(proof) => {
                process.settled(&job.message, None);
                self.run.observer.handled();
                self.ack(job, Proof::Handled(proof));
            }
            Action::AckNote => self.ack(job, Proof::Note),
            Action::Drop(failure) => {
                let outcome = Outcome::Dropped { cause: failure.cause };
                self.run.report(&job.message, *failure, outcome);
                self.ack(job, Proof::Dropped);
            }
            Action::Republish(copy) => self.republish(job, copy),
            Action::Leave => {}
        }
    }

    fn republish(&mut self, mut job: Job, why: Republish) {
        // The broker has taken the original back, so a copy would only be a duplicate.
        if (self.shutdown.has_begun() && !self.can_ack()) || (job.is_suspect() && !self.link.holds_suspects()) {
            return;
        }
        if matches!(why, Republish::Suspect { .. }) {
            self.scheduler.wait_for(&mut job, self.now);
        }
        let (claim, frame_max) = (self.order.claim(&job, &why), self.link.consumer().publisher.frame_max());
        let (destination, copy) =
            Copier { context: &self.context, frame_max, signer: self.run.signer() }.copy(&job, &why, claim);
        // The work queue takes what the others refuse for long, unless that would break an order.
        let deadline = (destination != Destination::Work && !self.context.topology.ordered)
            .then(|| job.arrived + self.run.max_wait());
        self.outbox.send(PendingCopy { destination, copy, on_confirm: OnConfirm::Settle(job, why), deadline });
    }

    fn send_record(&mut self, key: &str, record: Record, on_confirm: OnConfirm) {
        self.send_note(Destination::Parked, record.note(&self.context.topology.queue, key), on_confirm);
    }

    fn send_note(&mut self, destination: Destination, properties: lapin::BasicProperties, on_confirm: OnConfirm) {
        // Another consumer may be the active one by now.
        if !self.shutdown.has_begun() || self.can_ack() {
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
        self.scheduler.acked(&job, self.now);
        if matches!(job.source, Source::Parked(_)) && !self.link.holds_parked() {
            self.order.reader_closed();
        }
        match self.order.finish(job) {
            Some(Source::Work(receipt)) => self.acks.settle(receipt),
            Some(Source::Suspects(receipt)) => self.link.ack_suspect(receipt),
            _ => {}
        }
    }

    /// Does all that has become possible. Returns when to do so again, unless the session is over.
    fn advance(&mut self) -> Option<Instant> {
        if self.next_tick <= self.now {
            self.tick();
        }
        // If the work channel is closed too, its consumer will tell the cause.
        if self.scheduler.isolation().holds_deliveries() && !self.link.holds_suspects() && self.can_ack() {
            let closed = lapin::ErrorKind::InvalidChannelState(lapin::ChannelState::Closed, "the suspects' channel");
            self.fail(Error::Disconnected(closed.into()));
        }
        while self.keep_order() | self.schedule() {}
        // No client can store these, so they stay unacked. A further consumer of an ordered queue would be a standby.
        let crowded = self.outbox.is_crowded(self.link.consumer().prefetch, self.shutdown.consumers().max(1));
        if crowded && !self.shutdown.has_begun() && !self.context.topology.ordered {
            self.shutdown.add_consumer();
            self.link.consume_more();
        }
        let acks_at = self.send_acks(false);
        self.show();
        let polling =
            (self.scheduler.isolation().holds_deliveries() || self.order.awaits_keys()).then(|| self.now + POLL);
        let ending_at = if self.shutdown.has_begun() { Some(self.wind_down()?) } else { None };
        let times = [acks_at, polling, ending_at, self.scheduler.wake_at(self.now), self.order.wake_at(self.now)];
        Some(times.into_iter().flatten().fold(self.next_tick, Instant::min))
    }

    fn tick(&mut self) {
        self.next_tick = self.now + TICK.min(self.run.max_wait() / 4);
        if let Some(error) = self.pool.failure().or_else(|| self.outbox.failure()) {
            return self.fail(task_failed(error));
        }
        if self.shutdown.has_begun() {
            return;
        }
        if !self.link.consumer().publisher.is_open() {
            let closed = lapin::ErrorKind::InvalidConnectionState(lapin::ConnectionState::Closed);
            return self.fail(Error::Disconnected(closed.into()));
        }
        let summary = self.run.observer.summary();
        if let Some(with_delays) = self.monitor.start(self.now, summary.retried + summary.snoozed) {
            self.order.expect_depth();
            self.link.survey(Question { with_delays, with_work: self.monitor.expects_suspects() });
        }
        // What has waited so long might pass the broker's consumer time-out.
        let overdue = self.now.checked_sub(self.run.max_wait());
        self.order.park_overdue(overdue);
        if !self.scheduler.breaker_is_open() {
            self.scheduler.put_back(self.pool.recall());
        }
        let overdue = overdue.map(|time| self.scheduler.take_overdue(time));
        overdue.into_iter().flatten().for_each(|job| self.republish(job, Republish::HandBack));
    }

    /// Returns whether it did anything.
    fn keep_order(&mut self) -> bool {
        let mut acted = false;
        while self.context.topology.ordered {
            let (process, running) = (&self.context.process, self.scheduler.waiting() + self.pool.load());
            let conditions = order::Conditions {
                ending: self.shutdown.has_begun(),
                idle: running + self.outbox.load() == 0 && !self.scheduler.isolation().is_running(),
                crowded: running > self.link.consumer().prefetch.into(),
                moved: self.scheduler.moves().holds_until(self.now).is_none(),
                may_call: process.handlers().try_read().is_ok(),
                last_chance_before: self
                    .scheduler
                    .isolation()
                    .last_chance_before(self.now, process.unix_millis())
                    .saturating_mul(1000),
                max_wait: self.run.max_wait(),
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
    fn schedule(&mut self) -> bool {
        let mut acted = false;
        loop {
            let in_flight = self.pool.load() + self.outbox.load();
            let nothing_coming = in_flight == 0 && self.acks.prefetch_is_full() && self.acks.is_empty();
            let demand = Demand { idle_worker: self.pool.has_idle_worker(), nothing_coming };
            let Some(action) = self.scheduler.poll(self.now, self.pool.load(), demand) else { return acted };
            acted = true;
            match action {
                scheduler::Action::Run(jobs) => {
                    // Its crash should not repeat what has succeeded.
                    jobs[0].is_suspect().then(|| self.send_acks(true));
                    self.pool.push(Batch { consumer_timeout: self.run.consumer_timeout.limit_for(&jobs), jobs });
                }
                scheduler::Action::Recall => self.scheduler.put_back(self.pool.recall()),
                scheduler::Action::Barrier => {
                    self.send_acks(true);
                    self.link.barrier();
                }
                scheduler::Action::Isolate(Request::Fetch) => {
                    self.link.fetch(self.scheduler.isolation().holds_deliveries())
                }
                scheduler::Action::Isolate(Request::Lock) => self.link.lock(),
                scheduler::Action::Isolate(Request::Unlock) => self.link.unlock(),
                scheduler::Action::Isolate(Request::Requeue { job, last_chance }) => {
                    let strikes = job.strikes.count;
                    self.act(job, Action::Republish(Republish::Suspect { strikes, last_chance }));
                }
            }
        }
    }

    /// Sends the acks that are due, or `all`. Returns when more are due.
    fn send_acks(&mut self, all: bool) -> Option<Instant> {
        if self.shutdown.holds_acks() {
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
        let in_flight = self.scheduler.waiting() + self.pool.load() + self.outbox.load();
        let (parked_keys, parked_messages) = self.order.waiting();
        let (stalled, breaker_open) = (self.outbox.stalled(), self.scheduler.breaker_is_open());
        if self.scheduler.isolation().is_idle() {
            self.run.observer.isolating(false);
        }
        let state = match stalled {
            _ if self.shutdown.has_failed() => State::Reconnecting,
            0 => State::Running,
            _ => State::Blocked,
        };
        self.run.observer.show(state, Levels { in_flight, breaker_open, parked_keys, parked_messages, stalled });
        let quiet = || self.scheduler.is_idle() && self.order.is_idle() && !self.monitor.is_asking();
        if in_flight == 0 && !self.shutdown.has_begun() && quiet() {
            self.context.process.idle();
        }
    }

    fn can_ack(&self) -> bool {
        self.link.consumer().channel.is_open() && !self.shutdown.was_cancelled()
    }

    fn stop(&mut self, grace: Duration) {
        self.shutdown.request(Instant::now(), grace, self.pool.load() + self.scheduler.waiting() > 0);
        self.outbox.end();
        self.scheduler.stop();
    }

    fn fail(&mut self, error: Error) {
        if !self.shutdown.has_failed() {
            self.run.observer.broker_error(format_args!("{error:?}"));
            self.shutdown.fail(self.now, self.context.settings.shutdown_grace, error);
            self.stop(FOREVER);
        }
    }

    /// Takes the next step towards the end. Returns when to take another, if there is one.
    fn wind_down(&mut self) -> Option<Instant> {
        // A copy that is handed back before the cancel would come straight back.
        while !self.shutdown.is_receiving()
            && let Some(job) = self.scheduler.take_unrun()
        {
            let action = self.decide(|decide| decide.unrun(&job));
            self.act(job, action);
        }
        let work = Work {
            prefetch_is_full: self.acks.prefetch_is_full(),
            handlers_running: self.pool.load() > 0,
            settling: self.outbox.load() > 0
                || (self.scheduler.isolation().is_settling() && !self.shutdown.has_failed()),
            can_ack: self.can_ack(),
        };
        match self.shutdown.poll(self.now, work)? {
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
        let Self { run, link, scheduler, pool, outbox, shutdown, .. } = self;
        drop((pool, outbox));
        run.memory = scheduler.into_memory(shutdown.has_failed());
        run.observer.clear_levels();
        let Some(failure) = shutdown.into_failure() else { return link.close().await };
        link.examine(&failure.error, failure.oldest, &mut run.consumer_timeout).await;
        let _already_failed = link.close().await;
        Err(failure.error)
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
