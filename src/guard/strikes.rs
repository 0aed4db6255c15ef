//! Counts the deliveries of a message that were never settled.
//!
//! The broker's own count cannot be trusted: a classic queue has none, a look raises it, and RabbitMQ 4.3 sometimes
//! does not. So a redelivery adds one strike, which is stored in a header of a fresh copy before the message runs.

use lapin::BasicProperties;

use crate::header::{self, Lookup};

/// With this many strikes a message waits among the suspects.
pub(super) const SUSPECT: u32 = 2;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Strikes {
    pub count: u32,
    pub state: State,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum State {
    /// If the process died now, the next delivery would show one more strike.
    #[default]
    Stored,
    /// It would not, so the message must be copied before it runs.
    Unstored,
    /// This copy was made to run with nothing beside it, and has not been delivered before.
    LastChance,
    /// Such a copy was redelivered.
    LastChanceLost,
}

impl Strikes {
    /// For a message that may have been running when an earlier consumer ended.
    pub const TAINTED: Self = Self { count: SUSPECT, state: State::Unstored };

    /// Of a delivery from the work queue. A copy cannot go to the end of an `ordered` one.
    pub fn of_work(properties: &BasicProperties, redelivered: bool, ordered: bool) -> Self {
        let Some(headers) = properties.headers().as_ref().filter(|headers| !headers.inner().is_empty()) else {
            return if redelivered { Self::unstored(1, ordered) } else { Self::default() };
        };
        let carried = stored(headers).unwrap_or(0);
        let counted = headers.count(header::DELIVERY_COUNT).max(headers.count(header::ACQUIRED_COUNT));
        match (redelivered, counted) {
            // On a classic queue, a count of 1 that was published would make each redelivery look like the first.
            (false, Some(1)) => Self::unstored(carried, ordered),
            (false, _) if carried < SUSPECT => Self { count: carried, state: State::Stored },
            (false, _) => Self::unstored(carried, ordered),
            // A quorum queue will count the next redelivery too.
            (true, Some(1)) if carried == 0 => Self { count: 1, state: State::Stored },
            (true, Some(2..)) => Self::unstored(carried.saturating_add(1).max(SUSPECT), ordered),
            (true, _) => Self::unstored(carried.saturating_add(1), ordered),
        }
    }

    /// Of a delivery from the suspects' queue. Format 1 has no header there.
    pub fn of_suspect(properties: &BasicProperties, redelivered: bool) -> Self {
        let count = stored(properties).unwrap_or(0).max(SUSPECT).saturating_add(redelivered.into());
        let state = match (properties.value(header::LAST_CHANCE).is_some(), redelivered) {
            (false, false) => State::Stored,
            (false, true) => State::Unstored,
            (true, false) => State::LastChance,
            (true, true) => State::LastChanceLost,
        };
        Self { count, state }
    }

    fn unstored(count: u32, ordered: bool) -> Self {
        Self { count: if ordered { count.max(SUSPECT) } else { count }, state: State::Unstored }
    }

    pub fn must_be_copied(self) -> bool {
        matches!(self.state, State::Unstored | State::LastChanceLost)
    }
}

fn stored(headers: &impl Lookup) -> Option<u32> {
    Some(headers.count(header::STRIKES)?.try_into().unwrap_or(u32::MAX))
}

#[cfg(test)]
mod tests {
    use super::State::*;
    use super::*;
    use crate::header::{ACQUIRED_COUNT, DELIVERY_COUNT, LAST_CHANCE, STRIKES};
    use crate::support::table;

    fn with(headers: &[(&str, i64)]) -> BasicProperties {
        BasicProperties::default().with_headers(table(headers.iter().map(|(name, count)| (*name, (*count).into()))))
    }

    #[test]
    fn a_redelivery_adds_a_strike_that_must_be_stored_unless_a_quorum_queue_holds_it() {
        let cases: [(&[(&str, i64)], _, _); 12] = [
            (&[], false, (0, Stored)),
            (&[], true, (1, Unstored)),
            (&[("other", 1)], true, (1, Unstored)),
            (&[(STRIKES, 1)], false, (1, Stored)),
            (&[(STRIKES, 1)], true, (2, Unstored)),
            (&[(STRIKES, 2)], false, (2, Unstored)),
            (&[(DELIVERY_COUNT, 1)], true, (1, Stored)),
            (&[(ACQUIRED_COUNT, 1)], true, (1, Stored)),
            (&[(DELIVERY_COUNT, 1), (ACQUIRED_COUNT, 2)], true, (2, Unstored)),
            (&[(DELIVERY_COUNT, 1), (STRIKES, 1)], true, (2, Unstored)),
            (&[(DELIVERY_COUNT, 19)], true, (2, Unstored)),
            (&[(DELIVERY_COUNT, 1)], false, (0, Unstored)),
        ];
        for (headers, redelivered, (count, state)) in cases {
            assert_eq!(Strikes::of_work(&with(headers), redelivered, false), Strikes { count, state }, "{headers:?}");
        }
        assert_eq!(Strikes::of_work(&with(&[]), true, true), Strikes::TAINTED);
    }

    #[test]
    fn among_the_suspects_any_number_of_looks_is_one_strike_and_only_a_lost_last_chance_condemns() {
        let cases: [(&[(&str, i64)], _, _); 5] = [
            (&[], false, (2, Stored)),
            (&[(DELIVERY_COUNT, 10)], true, (3, Unstored)),
            (&[(STRIKES, 90), (DELIVERY_COUNT, 10)], true, (91, Unstored)),
            (&[(STRIKES, 4), (LAST_CHANCE, 1)], false, (4, LastChance)),
            (&[(STRIKES, 4), (LAST_CHANCE, 1)], true, (5, LastChanceLost)),
        ];
        for (headers, redelivered, (count, state)) in cases {
            assert_eq!(Strikes::of_suspect(&with(headers), redelivered), Strikes { count, state }, "{headers:?}");
        }
    }
}
