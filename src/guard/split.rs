//! Finds the messages at fault in a batch that failed as a whole.

use super::job::Job;
use crate::{Class, Failure};

/// Returns the messages that `failure` counts against, and the parts that are to run again.
///
/// A transient error is most likely an outage, which splitting would multiply. So it costs each message an attempt,
/// and only those on their last are split, lest one of them take the others to the DLQ.
pub(super) fn split(jobs: Vec<Job>, failure: &Failure, max_attempts: u32) -> (Vec<Job>, Vec<Vec<Job>>) {
    if jobs.len() == 1 || failure.snooze.is_some() {
        return (jobs, Vec::new());
    }
    let may_retry = |job: &Job| failure.class == Class::Transient && job.message.attempt() < max_attempts;
    let (failed, mut first): (Vec<_>, Vec<_>) = jobs.into_iter().partition(may_retry);
    let second = first.split_off(first.len() / 2);
    (failed, [first, second].into_iter().filter(|part| !part.is_empty()).collect())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::time::Instant;

    use super::super::job::tests::{bodies, job};
    use super::*;

    /// Each message's body is the number of its failed attempts, out of 3.
    fn outcome(retries: &str, class: Class) -> (String, Vec<String>) {
        let with = |retries: String| job(&retries, &[("x-retry-count", &retries)], Instant::now());
        let mut failure = Failure::of_timeout(Duration::ZERO);
        failure.class = class;
        let (failed, parts) = split(retries.chars().map(String::from).map(with).collect(), &failure, 3);
        (bodies(&failed), parts.iter().map(bodies).collect())
    }

    #[test]
    fn a_batch_is_halved_until_a_message_stands_alone() {
        for class in [Class::NonRetryable, Class::Unknown] {
            assert_eq!(outcome("01201", class), ("".into(), vec!["01".into(), "201".into()]));
            assert_eq!(outcome("0", class), ("0".into(), vec![]));
        }
    }

    #[test]
    fn a_transient_error_splits_off_only_the_messages_on_their_last_attempt() {
        assert_eq!(outcome("011", Class::Transient), ("011".into(), vec![]));
        assert_eq!(outcome("021", Class::Transient), ("01".into(), vec!["2".into()]));
        assert_eq!(outcome("2022", Class::Transient), ("0".into(), vec!["2".into(), "22".into()]));
    }

    #[test]
    fn a_snooze_splits_nothing_even_on_a_last_attempt() {
        let mut failure = Failure::of_timeout(Duration::ZERO);
        failure.snooze = Some(Duration::ZERO);
        let (snoozed, parts) = split(["a", "b"].map(|body| job(body, &[], Instant::now())).into(), &failure, 1);
        assert_eq!((bodies(&snoozed), parts.len()), ("ab".into(), 0));
    }
}
