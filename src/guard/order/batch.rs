//! Parks a key's waiting messages, many at a time, so that a crash leaves no gap among them.
//!
//! The broker may refuse one copy and store the next, which would then pass the refused one's original. So a batch's
//! last message is sent only when all the others are confirmed, and no original is acked before that one is. Those
//! between the first and the last name the last. A reader that finds one of them with neither that message nor the one
//! just ahead of it knows that it is spare.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use crate::guard::job::{Job, Key};
use crate::guard::republish::Republish;

/// `P` is the proof that a copy is stored.
pub(super) struct Batch<P> {
    key: Key,
    positions: RangeInclusive<u64>,
    stored: Vec<(Job, P)>,
    last: Option<Job>,
}

impl<P> Batch<P> {
    /// Returns the copies to send now. The messages take the positions from `first` on.
    pub fn start(key: Key, mut jobs: VecDeque<Job>, first: u64) -> (Self, Vec<(Job, Republish)>) {
        let last = first + jobs.len() as u64 - 1;
        let held_back = if first < last { jobs.pop_back() } else { None };
        let batch = Self { key, positions: first..=last, stored: Vec::new(), last: held_back };
        // All that is ahead of the first is confirmed.
        let copy = |(job, position)| (job, batch.copy(position, (position > first).then_some(last)));
        let copies = jobs.into_iter().zip(first..).map(copy).collect();
        (batch, copies)
    }

    /// Takes the confirm of a copy, and returns the last one if that may now be sent.
    pub fn confirmed(&mut self, job: Job, proof: P) -> Option<(Job, Republish)> {
        self.stored.push((job, proof));
        let only_last_is_left = self.stored.len() + 1 == self.len();
        Some((self.last.take_if(|_| only_last_is_left)?, self.copy(*self.positions.end(), None)))
    }

    pub fn is_stored(&self) -> bool {
        self.stored.len() == self.len()
    }

    pub fn finish(self) -> (Key, RangeInclusive<u64>, Vec<(Job, P)>) {
        (self.key, self.positions, self.stored)
    }

    fn len(&self) -> usize {
        (self.positions.end() - self.positions.start() + 1) as usize
    }

    fn copy(&self, position: u64, last: Option<u64>) -> Republish {
        Republish::Park { key: self.key.clone(), batch: *self.positions.start(), position, last }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;
    use crate::guard::job::tests::job;

    fn place(copy: &Republish) -> (u64, Option<u64>) {
        let Republish::Park { position, last, .. } = copy else { panic!("{copy:?}") };
        (*position, *last)
    }

    #[test]
    fn the_last_copy_waits_for_the_confirms_of_all_the_others() {
        let jobs = ["a", "b", "c"].map(|body| job(body, &[], Instant::now()));
        let (mut batch, copies) = Batch::start("key".into(), jobs.into(), 7);
        assert_eq!(Vec::from_iter(copies.iter().map(|(_, copy)| place(copy))), [(7, None), (8, Some(9))]);
        let mut next: Vec<_> = copies.into_iter().rev().map(|(job, _)| batch.confirmed(job, ())).collect();
        let (last, copy) = next.pop().unwrap().unwrap();
        assert!(next[0].is_none() && place(&copy) == (9, None) && !batch.is_stored());
        assert!(batch.confirmed(last, ()).is_none() && batch.is_stored());
    }
}
