//! Finds the message on which the key function kills the process.
//!
//! A suspect needs its key before it can be moved, so its strikes cannot show that. Instead a marker is stored before
//! the function is called on redeliveries, and released right after. A consumer that finds such a marker parks its
//! redeliveries with no key, where no delivery limit applies, and then stores a marker for each call. A message with
//! two markers that were never released is the killer.

use std::collections::VecDeque;

use super::queues::UNKNOWN;
use super::record::Record;
use crate::guard::job::{Job, Key, Source};

const MARKERS_TO_CONDEMN: usize = 2;

#[derive(Debug)]
pub(super) enum Step {
    Call(Job),
    Store(Key, Record),
    Condemn(Job),
}

#[derive(Clone, Copy)]
pub(super) struct Allowed {
    pub calls: bool,
    /// Calls on parked messages. The redeliveries behind them must be parked first, or each crash raises their count.
    pub parked: bool,
    /// A marker whose token is below this may be followed by a last chance.
    pub last_chance_before: u64,
}

struct Marker {
    /// Of the parked message that it is for. With none, it is for all redeliveries that wait.
    position: Option<u64>,
    token: u64,
    state: State,
}

#[derive(PartialEq)]
enum State {
    Sent,
    Stored,
    /// A crash in the next call must not count against this marker's message.
    Releasing,
}

#[derive(Default)]
pub(super) struct KeyCheck {
    waiting: VecDeque<Job>,
    marker: Option<Marker>,
    /// Position and token of the markers that earlier consumers left.
    unreleased: Vec<(Option<u64>, u64)>,
}

impl KeyCheck {
    /// `None` if `key` is not one of a marker of this kind.
    pub fn position_in(key: &str) -> Option<Option<u64>> {
        Some(key.strip_prefix(UNKNOWN)?.strip_prefix(' ')?.parse().ok())
    }

    pub fn adopt(&mut self, position: Option<u64>, token: u64) {
        self.unreleased.push((position, token));
    }

    pub fn is_using(&self, token: u64) -> bool {
        self.marker.as_ref().is_some_and(|marker| marker.token == token)
    }

    /// Whether the key function may have killed an earlier consumer.
    pub fn is_suspected(&self) -> bool {
        !self.unreleased.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub fn push(&mut self, job: Job) {
        self.waiting.push_back(job);
    }

    pub fn stored(&mut self, record: Record) {
        match (&mut self.marker, record) {
            (Some(marker), Record::Marker(token)) if marker.token == token => marker.state = State::Stored,
            (Some(marker), Record::Release(token)) if marker.token == token => self.marker = None,
            _ => {}
        }
    }

    pub fn poll(&mut self, allowed: Allowed, new_token: impl FnOnce() -> u64) -> Option<Step> {
        let position = |job: &Job| if let Source::Parked(position) = job.source { Some(position) } else { None };
        let next = self.waiting.front().map(position).filter(|_| allowed.calls);
        match &mut self.marker {
            Some(marker) if marker.state != State::Stored => return None,
            Some(marker) if next == Some(marker.position) => return self.waiting.pop_front().map(Step::Call),
            Some(marker) => {
                marker.state = State::Releasing;
                return Some(Step::Store(key(marker.position), Record::Release(marker.token)));
            }
            None => {}
        }
        let position = next.filter(|position| position.is_none() || allowed.parked)?;
        if position.is_none() && !self.waiting[0].strikes.must_be_copied() {
            return self.waiting.pop_front().map(Step::Call);
        }
        let mut earlier = self.unreleased.iter().filter(|(other, _)| position.is_some() && *other == position);
        if earlier.clone().count() >= MARKERS_TO_CONDEMN {
            return self.waiting.pop_front().map(Step::Condemn);
        }
        if earlier.next().is_some_and(|(_, token)| *token >= allowed.last_chance_before) {
            return None;
        }
        let token = new_token();
        self.marker = Some(Marker { position, token, state: State::Sent });
        Some(Step::Store(key(position), Record::Marker(token)))
    }
}

fn key(position: Option<u64>) -> Key {
    position.map_or(format!("{UNKNOWN} all"), |position| format!("{UNKNOWN} {position}")).into()
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;
    use crate::guard::job::tests::job;
    use crate::guard::strikes::Strikes;

    fn steps(check: &mut KeyCheck, fair: bool) -> Vec<String> {
        let describe = |step| match step {
            Step::Call(_) => "call".into(),
            Step::Condemn(_) => "condemn".into(),
            Step::Store(key, record) => format!("{record:?} {:?}", KeyCheck::position_in(&key).unwrap()),
        };
        std::iter::from_fn(|| {
            check.poll(Allowed { calls: true, parked: true, last_chance_before: 1 + u64::from(fair) }, || 9)
        })
        .map(describe)
        .collect()
    }

    #[test]
    fn one_marker_covers_the_calls_on_all_redeliveries_and_a_fresh_message_needs_none() {
        let mut check = KeyCheck::default();
        for strikes in [Strikes::default(), Strikes::TAINTED, Strikes::TAINTED, Strikes::default()] {
            check.push(Job { strikes, ..job("a", &[], Instant::now()) });
        }
        assert_eq!(steps(&mut check, true), ["call", "Marker(9) None"]);
        check.stored(Record::Marker(8));
        assert!(steps(&mut check, true).is_empty() && check.is_using(9));
        check.stored(Record::Marker(9));
        assert_eq!(steps(&mut check, true), ["call", "call", "call", "Release(9) None"]);
        check.push(job("a", &[], Instant::now()));
        check.stored(Record::Release(8));
        assert!(steps(&mut check, true).is_empty());
        check.stored(Record::Release(9));
        assert_eq!(steps(&mut check, true), ["call"]);
    }

    #[test]
    fn a_parked_message_is_condemned_by_two_markers_of_its_own_and_the_second_waits_until_it_is_fair() {
        let cases: [(&[_], _, &[&str]); 4] = [
            (&[None, Some(4), Some(4)], false, &["Marker(9) Some(5)"]),
            (&[Some(5)], false, &[]),
            (&[Some(5)], true, &["Marker(9) Some(5)"]),
            (&[Some(5), Some(5)], false, &["condemn"]),
        ];
        for (markers, fair, expected) in cases {
            let mut check = KeyCheck::default();
            markers.iter().for_each(|position| check.adopt(*position, 1));
            check.push(Job { source: Source::Parked(5), ..job("a", &[], Instant::now()) });
            assert_eq!(steps(&mut check, fair), expected, "{markers:?}");
        }
    }
}
