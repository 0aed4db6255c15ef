//! Parks a key's waiting messages, many at a time, so that a crash leaves no gap among them.
//!
//! The broker may refuse one copy and store the next, which would then pass the refused one's original. So a batch's
//! last message is sent only when all the others are confirmed, and no original is acked before that one is. Those
//! between the first and the last name the last. A reader that finds one of them with neither that message nor the one
//! just ahead of it knows that it is spare.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use crate::broker::Confirmed;
use crate::guard::job::{Job, Key};
use crate::guard::session::Session;
use crate::guard::settle::{Proof, Purpose};
use crate::header;
use crate::topology::Destination;

/// A key has one batch at a time.
pub(super) struct Batch {
    positions: RangeInclusive<u64>,
    stored: Vec<(Job, Confirmed)>,
    last: Option<Job>,
}

impl Session<'_> {
    pub(super) fn park(&mut self, key: Key, mut jobs: VecDeque<Job>, positions: RangeInclusive<u64>) {
        let Some(order) = &mut self.order else { return };
        let (first, last) = (*positions.start(), *positions.end());
        let held_back = if first < last { jobs.pop_back() } else { None };
        order.batches.insert(key.clone(), Batch { positions, stored: Vec::new(), last: held_back });
        for (job, position) in jobs.into_iter().zip(first..) {
            // All that is ahead of the first is confirmed.
            self.send_parked(&key, job, position, (position > first).then_some(last));
        }
    }

    fn send_parked(&mut self, key: &Key, job: Job, position: u64, last: Option<u64>) {
        let copy = self.unrun_copy(&job, Destination::Parked, |headers| {
            headers.set_text(header::ORDER_KEY, key).set_count(header::ORDER_POSITION, position);
            if let Some(last) = last {
                headers.set_count(header::ORDER_LAST, last);
            }
        });
        self.send(Destination::Parked, copy, Some(job), Purpose::Park(key.clone()));
    }

    /// Takes the confirm of one of a batch's copies.
    pub fn parked(&mut self, key: &Key, job: Job, proof: Confirmed) {
        let Some(order) = &mut self.order else { return };
        let Some(batch) = order.batches.get_mut(key) else { return };
        batch.stored.push((job, proof));
        let (next, last) = (batch.positions.start() + batch.stored.len() as u64, *batch.positions.end());
        if let Some(job) = batch.last.take_if(|_| next == last) {
            self.send_parked(key, job, last, None);
        } else if next > last
            && let Some(Batch { positions, stored, .. }) = order.batches.remove(key)
        {
            order.lines.positions.extend(positions.map(|position| (position, true)));
            order.lines.advance(key);
            stored.into_iter().for_each(|(job, proof)| self.conclude(job, Proof::Copied(proof)));
        }
    }
}
