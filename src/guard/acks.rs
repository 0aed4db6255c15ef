//! Decides when settled deliveries are acked. A frame costs the broker about as much as a message does, so in a
//! stream of messages acks wait for each other. A lone one does not.

use std::time::Duration;

use tokio::time::Instant;

use crate::broker::Receipt;
use crate::broker::acks::AckWindow;

/// Acks this close together are a stream.
const STREAM: Duration = Duration::from_micros(500);
/// How long an ack may wait for others to join it.
const LINGER: Duration = Duration::from_millis(1);
/// A message whose copy awaits its confirm leaves a gap, behind which each ack takes a frame of its own. So this many
/// acks or more wait for the gap to close, for `LINGER_AT_GAP` at most.
const MANY: usize = 8;
const LINGER_AT_GAP: Duration = Duration::from_millis(6);

#[derive(Default)]
pub(super) struct Acks {
    window: AckWindow,
    /// 0 if there is no limit.
    prefetch: usize,
    /// Deliveries whose ack has not been sent.
    unacked: usize,
    waiting_since: Option<Instant>,
    last_sent: Option<Instant>,
}

/// What may soon bring more acks.
#[derive(Clone, Copy, Default)]
pub(super) struct Outlook {
    pub handlers_running: bool,
    pub idle_worker: bool,
    pub copies_in_flight: bool,
}

impl Acks {
    pub fn new(prefetch: u16) -> Self {
        Self { prefetch: prefetch.into(), ..Self::default() }
    }

    pub fn delivered(&mut self) {
        self.unacked += 1;
    }

    pub fn settle(&mut self, receipt: Receipt) {
        self.window.settle(receipt);
    }

    /// Whether the broker sends nothing more until it has an ack.
    pub fn prefetch_is_full(&self) -> bool {
        self.prefetch > 0 && self.unacked >= self.prefetch
    }

    pub fn is_empty(&self) -> bool {
        self.window.pending() == 0
    }

    /// Calls `ack` for each frame that is due, and returns when to ask again.
    pub fn poll(&mut self, now: Instant, outlook: Outlook, ack: impl FnMut(Receipt, bool)) -> Option<Instant> {
        let pending = self.window.pending();
        if pending == 0 {
            return None;
        }
        let since = *self.waiting_since.get_or_insert(now);
        let more_coming = outlook.handlers_running || self.last_sent.is_some_and(|sent| now < sent + STREAM);
        let starved = self.prefetch_is_full() && outlook.idle_worker;
        if more_coming && !starved && pending < self.prefetch / 4 && now < since + LINGER {
            Some(since + LINGER)
        } else if outlook.copies_in_flight && pending >= MANY && now < since + LINGER_AT_GAP {
            self.window.flush_run(ack);
            self.sent(now, pending);
            Some(since + LINGER_AT_GAP)
        } else {
            self.flush(now, ack);
            None
        }
    }

    /// Calls `ack` for all that is settled.
    pub fn flush(&mut self, now: Instant, ack: impl FnMut(Receipt, bool)) {
        let pending = self.window.pending();
        self.window.flush(ack);
        self.sent(now, pending);
    }

    fn sent(&mut self, now: Instant, pending_before: usize) {
        if self.window.pending() < pending_before {
            self.unacked -= pending_before - self.window.pending();
            (self.waiting_since, self.last_sent) = (None, Some(now));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BUSY: Outlook = Outlook { handlers_running: true, idle_worker: false, copies_in_flight: false };

    fn settled(delivered: usize, tags: impl IntoIterator<Item = u64>) -> Acks {
        let mut acks = Acks::new(40);
        (0..delivered).for_each(|_| acks.delivered());
        tags.into_iter().for_each(|tag| acks.settle(Receipt(tag)));
        acks
    }

    fn frames(acks: &mut Acks, now: Instant, outlook: Outlook) -> (Vec<u64>, Option<Duration>) {
        let mut sent = Vec::new();
        let again = acks.poll(now, outlook, |receipt, _| sent.push(receipt.0));
        (sent, again.map(|time| time - now))
    }

    #[test]
    fn a_lone_ack_goes_at_once_and_those_of_a_stream_wait_for_each_other() {
        let (mut acks, now) = (settled(3, [1]), Instant::now());
        assert_eq!(frames(&mut acks, now, Outlook::default()), (vec![1], None));
        acks.settle(Receipt(2));
        assert_eq!(frames(&mut acks, now, Outlook::default()), (vec![], Some(LINGER)));
        acks.settle(Receipt(3));
        assert_eq!(frames(&mut acks, now + LINGER, BUSY), (vec![3], None));
    }

    #[test]
    fn acks_do_not_wait_if_they_are_many_or_a_worker_needs_the_next_message() {
        let (now, idle) = (Instant::now(), Outlook { idle_worker: true, ..BUSY });
        assert_eq!(frames(&mut settled(39, 1..=9), now, idle), (vec![], Some(LINGER)));
        assert_eq!(frames(&mut settled(39, 1..=10), now, BUSY), (vec![10], None));
        let mut full = settled(40, [1]);
        assert!(full.prefetch_is_full());
        assert_eq!(frames(&mut full, now, idle), (vec![1], None));
        assert!(!full.prefetch_is_full() && full.is_empty());
    }

    #[test]
    fn many_acks_behind_an_unconfirmed_copy_wait_a_little_for_it() {
        let (now, copying) = (Instant::now(), Outlook { copies_in_flight: true, ..Outlook::default() });
        let mut acks = settled(20, 2..=9);
        assert_eq!(frames(&mut acks, now, copying), (vec![], Some(LINGER_AT_GAP)));
        assert_eq!(frames(&mut acks, now + LINGER_AT_GAP, copying), ((2..=9).collect(), None));
    }

    #[test]
    fn a_run_ahead_of_an_unconfirmed_copy_is_acked_at_once_and_so_are_a_few_behind_it() {
        let (now, copying) = (Instant::now(), Outlook { copies_in_flight: true, ..Outlook::default() });
        let mut full = settled(40, (1..=3).chain(5..=12));
        assert_eq!((frames(&mut full, now, copying).0, full.prefetch_is_full()), (vec![3], false));
        assert_eq!(frames(&mut settled(20, 2..=3), now, copying), (vec![2, 3], None));
    }

    #[test]
    fn a_full_prefetch_hurries_no_ack_while_all_workers_are_busy_and_no_prefetch_is_never_full() {
        let now = Instant::now();
        assert_eq!(frames(&mut settled(40, [1]), now, BUSY), (vec![], Some(LINGER)));
        assert_eq!(frames(&mut settled(1, []), now, BUSY), (vec![], None));
        assert!(!Acks::new(0).prefetch_is_full());
    }
}
