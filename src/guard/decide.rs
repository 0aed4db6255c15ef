//! What becomes of a message: before it runs, after it has run, and when the broker refuses its copy.

use std::time::Duration;

use lapin::types::FieldTable;

use super::job::{Job, Source};
use super::republish::Republish;
use super::strikes::{SUSPECT, State};
use super::worker::{Handled, Verdict};
use crate::broker::Envelope;
use crate::header::{self, Lookup};
use crate::topology::{DeadLetters, Destination, Topology};
use crate::{Cause, Failure, Message, RetryPolicy, repair};

#[derive(Debug)]
pub(super) enum Action {
    Run,
    Ack(Handled),
    /// Ack it, as it is no message of the user's.
    AckNote,
    /// Ack it and count it, as the user chose to.
    Drop(Box<Failure>),
    /// Publish a copy, and ack the original once that is confirmed.
    Republish(Republish),
    /// Leave it unacked, so that closing the channel puts it back in its place.
    Leave,
}

pub(super) struct Decide<'a> {
    pub topology: &'a Topology,
    pub retry: &'a RetryPolicy,
    /// In Unix milliseconds. Most messages have no expiry, and so need no clock.
    pub now: &'a dyn Fn() -> u64,
}

impl Decide<'_> {
    pub fn before(&self, job: &Job) -> Action {
        let (message, strikes) = (&job.message, job.strikes);
        let (size, limit) = (message.body().len(), message.max_body_size());
        if job.is_note() {
            Action::AckNote
        } else if self.came_back_from_dlx(message) {
            Action::Republish(Republish::Forward(Destination::LastResort))
        } else if job.own_count(header::PENDING).is_some() {
            match self.topology.dead_letters {
                DeadLetters::Dropped => Action::Drop(Failure::of_headers(message.properties()).into()),
                _ => Action::Republish(Republish::Forward(Destination::DeadLetters)),
            }
        } else if let Some(flaw) = message.properties().text(repair::REPAIRED) {
            self.give_up(Failure::new(Cause::Undecodable, "Undecodable", format_args!("{flaw}")))
        } else if size > limit {
            let reason = format_args!("the body has {size} bytes, over the limit of {limit}");
            self.give_up(Failure::new(Cause::TooLarge, "TooLarge", reason))
        } else if strikes.state == State::LastChanceLost {
            self.give_up(crash(strikes.count, "its handler"))
        } else if job.own_count(header::EXPIRES_AT).is_some_and(|time| time <= (self.now)()) {
            self.give_up(expired_while_waiting(message))
        } else if let Some(millis) = job.own_count(header::WAIT_MS) {
            Action::Republish(Republish::Wait(Duration::from_millis(millis)))
        } else if strikes.state == State::Unstored && strikes.count < SUSPECT {
            Action::Republish(Republish::Strike)
        } else if strikes.state == State::Unstored {
            Action::Republish(Republish::Suspect { strikes: strikes.count, last_chance: None })
        } else {
            Action::Run
        }
    }

    /// `luck` gives a random number from 0 to 1.
    pub fn after(&self, job: &Job, verdict: Verdict, luck: impl FnOnce() -> f64) -> Action {
        let mut failure = match verdict {
            Verdict::Handled(proof) => return Action::Ack(proof),
            Verdict::Failed(failure) => failure,
            Verdict::CutShort => return self.unrun(job),
            // A suspect is fetched only to start at once, and in ever smaller batches, so it gets the whole time.
            Verdict::OutOfTime => {
                let strikes = job.strikes.count.saturating_add(1).max(SUSPECT);
                return Action::Republish(Republish::Suspect { strikes, last_chance: None });
            }
        };
        let snoozed = Duration::from_millis(job.own_count(header::SNOOZED_MS).unwrap_or(0));
        let snooze = failure.snooze.and_then(|wait| Some((wait, self.retry.snooze(snoozed, wait)?)));
        let requested = failure.requested_wait.or(failure.snooze);
        let retry = || self.retry.decide(job.message.attempt(), failure.class, requested, luck());
        let Some(wait) = snooze.map(|(wait, _)| wait).or_else(retry) else { return self.give_up(*failure) };
        if job.expires_at.is_some_and(|time| u128::from(time) <= u128::from((self.now)()) + wait.as_millis()) {
            failure.cause = Cause::Expired;
            return self.give_up(*failure);
        }
        Action::Republish(match snooze {
            Some((wait, total)) => Republish::Snooze { wait, total },
            None => Republish::Retry { wait, failure },
        })
    }

    /// For a message that this guard will not run, since it is stopping.
    pub fn unrun(&self, job: &Job) -> Action {
        match job.source {
            Source::Suspects(_) => {
                Action::Republish(Republish::Suspect { strikes: job.strikes.count, last_chance: None })
            }
            Source::Work(_) if !self.topology.ordered => Action::Republish(Republish::HandBack),
            _ => Action::Leave,
        }
    }

    /// For a message whose copy is still refused when its original cannot be held much longer. It waits in the work
    /// queue instead.
    pub fn refused(&self, copy: Republish) -> Action {
        Action::Republish(match copy {
            Republish::Quarantine(failure) => Republish::Pending(Some(failure)),
            Republish::Forward(_) => Republish::Pending(None),
            Republish::Retry { failure, .. } => Republish::Retry { wait: Duration::ZERO, failure },
            _ => Republish::HandBack,
        })
    }

    pub fn give_up(&self, failure: Failure) -> Action {
        match self.topology.dead_letters {
            DeadLetters::Dropped => Action::Drop(failure.into()),
            _ => Action::Republish(Republish::Quarantine(failure.into())),
        }
    }

    /// Whether a quarantined copy has returned from the user's DLX, at once or through a queue with a TTL.
    fn came_back_from_dlx(&self, message: &Message) -> bool {
        let DeadLetters::Exchange { name, routing_key } = &self.topology.dead_letters else { return false };
        let sent_there =
            |exchange: &str, key: &str| exchange == name && routing_key.as_ref().is_none_or(|ours| ours == key);
        let died_there = |death: &FieldTable| {
            let keys =
                death.value("routing-keys").and_then(|keys| keys.as_array()?.as_slice().first()?.as_long_string());
            death.text("exchange").zip(keys).is_some_and(|(exchange, key)| sent_there(exchange, &key.to_string()))
        };
        let Envelope { exchange, routing_key: key, properties, .. } = message.envelope();
        message.own_header(header::ID).is_some()
            && (sent_there(exchange.as_str(), key.as_str()) || properties.tables(header::DEATH).any(died_there))
    }
}

/// The guard sees only that deliveries were not settled, so the reason claims no more than that.
pub(super) fn crash(deliveries: u32, code: &str) -> Failure {
    let reason = format_args!(
        "{deliveries} deliveries in a row were never settled, and on the last one {code} ran with nothing beside it: \
         the process died, or else its connection was lost or the broker's consumer time-out passed"
    );
    Failure::new(Cause::Crash, "Crash", reason)
}

fn expired_while_waiting(message: &Message) -> Failure {
    let mut failure = match message.properties().text(header::EXCEPTION_CLASS) {
        Some(_) => Failure::of_headers(message.properties()),
        None => Failure::new(Cause::Expired, "Expired", format_args!("its expiration passed while it waited to run")),
    };
    failure.cause = Cause::Expired;
    failure
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::super::job::tests::job;
    use super::super::strikes::Strikes;
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// At 10 s past the epoch, with the default policy.
    fn decided(decide: impl FnOnce(&Decide) -> Action) -> String {
        format!("{:?}", decide(&Decide { topology: &Topology::new("q"), retry: &RetryPolicy::new(), now: &|| 10_000 }))
    }

    fn after(job: &Job, edit: impl FnOnce(&mut Failure)) -> String {
        let mut failure = Failure::of_timeout(SECOND);
        edit(&mut failure);
        decided(|decide| decide.after(job, Verdict::Failed(failure.into()), || 0.0))
    }

    #[test]
    fn a_message_runs_only_once_its_strikes_are_stored() {
        for (count, state, action) in [
            (1, State::Stored, "Run"),
            (1, State::Unstored, "Republish(Strike)"),
            (2, State::Unstored, "Suspect { strikes: 2, last_chance: None }"),
            (9, State::LastChance, "Run"),
            (5, State::LastChanceLost, "cause: Crash"),
        ] {
            let job = Job { strikes: Strikes { count, state }, ..job("a", &[], Instant::now()) };
            assert!(decided(|decide| decide.before(&job)).contains(action), "{count} {state:?}");
        }
    }

    #[test]
    fn a_message_is_quarantined_as_expired_when_its_time_is_up_or_will_be_by_its_retry() {
        for (time, action) in [("10000", "cause: Expired"), ("10001", "Run")] {
            let job = job("a", &[(header::EXPIRES_AT, time)], Instant::now());
            assert!(decided(|decide| decide.before(&job)).contains(action), "{time}");
        }
        for (time, action) in [(11_000, "cause: Expired"), (11_001, "Retry { wait: 1s")] {
            let job = Job { expires_at: Some(time), ..job("a", &[], Instant::now()) };
            assert!(after(&job, |_| ()).contains(action), "{time}");
        }
    }

    #[test]
    fn a_snooze_is_free_even_on_the_last_attempt_until_the_total_is_spent() {
        for (retries, snoozed, action) in [
            ("4", "86370000", "Snooze { wait: 30s, total: 86400s }"),
            ("0", "86370001", "Retry { wait: 30s"),
            ("4", "86370001", "Quarantine"),
        ] {
            let job = job("a", &[(header::RETRY_COUNT, retries), (header::SNOOZED_MS, snoozed)], Instant::now());
            assert!(after(&job, |failure| failure.snooze = Some(30 * SECOND)).contains(action), "{action}");
        }
    }

    #[test]
    fn a_message_that_ran_out_of_time_by_waiting_becomes_a_suspect_and_spends_no_attempt() {
        for (count, action) in [(0, "Suspect { strikes: 2"), (2, "Suspect { strikes: 3")] {
            let job = Job { strikes: Strikes { count, state: State::Stored }, ..job("a", &[], Instant::now()) };
            assert!(decided(|decide| decide.after(&job, Verdict::OutOfTime, || 0.0)).contains(action));
        }
    }

    #[test]
    fn a_note_is_acked_and_a_body_over_the_limit_is_quarantined_unrun() {
        let note = job("", &[(header::ORDER_RELEASE, "")], Instant::now());
        assert_eq!(decided(|decide| decide.before(&note)), "AckNote");
        let large = job(&" ".repeat((16 << 20) + 1), &[], Instant::now());
        assert!(decided(|decide| decide.before(&large)).contains("cause: TooLarge"));
    }
}
