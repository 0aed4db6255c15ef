//! Reads a queue from end to end, and puts back in order what was not acked.
//!
//! AMQP cannot browse, so the reader holds every delivery unacked until it has seen them all. It takes them in
//! windows, each a consumer on a channel of its own. A window bounds memory, since lapin buffers all that the
//! prefetch allows. And a quorum queue lines up returned messages in the order that they come back, so the
//! reader must read to the end, and close the channels first to last.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use lapin::types::FieldTable;
use tokio::time::{Instant, sleep, timeout};

use super::kind::Kind;
use super::{Dlq, Entry, Error, Phase, View};
use crate::broker::acks::AckWindow;
use crate::broker::{Channel, Deliveries, QueueState, Receipt};

/// Roughly what a window may take in memory.
const WINDOW_BYTES: u64 = 32 << 20;
/// Roughly what a message takes beside its body.
const OVERHEAD: u64 = 4096;
const FIRST_WINDOW: u64 = 16;
/// How long another reader is given to finish.
const COURTESY: Duration = Duration::from_secs(3);
/// How long to wait for a message that the broker counted. It may have expired, or been purged.
const PATIENCE: Duration = Duration::from_secs(20);

pub(super) struct Reader<'a> {
    dlq: &'a Dlq,
    queue: &'a str,
    control: Arc<dyn Channel>,
    windows: Vec<Window>,
    /// The window after the current one, which the broker fills meanwhile.
    spare: Option<Window>,
    /// Whether to keep a spare. A classic queue would deal its messages to both consumers in turn.
    overlap: bool,
    /// No message past `total` may be touched, as it might be on its last delivery.
    limited: bool,
    total: u64,
    /// How many messages are still to be asked for. Those that arrive meanwhile are not read.
    unread: u64,
    /// The sizes of the messages ahead, if an earlier read saw them.
    ahead: std::vec::IntoIter<u32>,
    pub view: View,
}

struct Window {
    channel: Arc<dyn Channel>,
    deliveries: Deliveries,
    wanted: u64,
    received: u64,
    bytes: u64,
    acked: u64,
    acks: AckWindow,
    cancelled: bool,
}

impl Window {
    fn new(channel: Arc<dyn Channel>, deliveries: Deliveries, wanted: u64) -> Self {
        let acks = AckWindow::default();
        Self { channel, deliveries, wanted, received: 0, bytes: 0, acked: 0, acks, cancelled: false }
    }
}

impl Entry {
    /// Roughly its size in memory.
    pub(super) fn weight(&self) -> u32 {
        (self.body().len() as u64 + OVERHEAD).try_into().unwrap_or(u32::MAX)
    }
}

impl<'a> Reader<'a> {
    /// Prepares to read `queue`, or its first `limit` messages.
    pub async fn open(
        dlq: &'a Dlq,
        (queue, kind): (&'a str, Kind),
        limit: Option<u64>,
        sizes: Vec<u32>,
    ) -> Result<Self, Error> {
        let control = dlq.connection.channel().await?;
        let state = measure(dlq, &*control, queue).await?;
        let overlap = kind == Kind::Guards && limit.is_none();
        let unread = u64::from(state.ready).min(limit.unwrap_or(u64::MAX));
        let view = View { complete: state.consumers == 0, ..View::default() };
        dlq.report(Phase::Reading, 0, unread);
        let (windows, ahead, limited, total) = (Vec::new(), sizes.into_iter(), limit.is_some(), unread);
        Ok(Self { dlq, queue, control, windows, spare: None, overlap, limited, total, unread, ahead, view })
    }

    /// Moves on to the next window, unless the queue has been read.
    pub async fn advance(&mut self) -> Result<bool, Error> {
        let window = match self.spare.take() {
            Some(spare) => Some(spare),
            None => self.open_window().await?,
        };
        let Some(window) = window else { return Ok(false) };
        // The size of the first windows says little about the next.
        if self.overlap && self.windows.len() > 1 {
            self.spare = self.open_window().await?;
        }
        self.windows.push(window);
        Ok(true)
    }

    async fn open_window(&mut self) -> Result<Option<Window>, Error> {
        if self.unread == 0 {
            return Ok(None);
        }
        let wanted = self.next_size().clamp(1, self.unread);
        self.unread -= wanted;
        let channel = self.dlq.connection.channel().await?;
        let deliveries = channel.consume(self.queue, wanted as u16, FieldTable::default()).await?;
        Ok(Some(Window::new(channel, deliveries, wanted)))
    }

    fn next_size(&mut self) -> u64 {
        let (mut count, mut bytes) = (0, 0);
        while let Some(size) = (bytes < WINDOW_BYTES).then(|| self.ahead.next()).flatten() {
            (count, bytes) = (count + 1, bytes + u64::from(size));
        }
        match self.windows.last() {
            _ if count > 0 => count,
            Some(last) => (last.received * WINDOW_BYTES / last.bytes.max(1)).min(last.received * 32),
            None => FIRST_WINDOW,
        }
    }

    /// The next message of the window.
    pub async fn next(&mut self) -> Result<Option<(Receipt, Entry)>, Error> {
        let open = self.windows.split_last_mut().filter(|(window, _)| window.received < window.wanted);
        let Some((window, earlier)) = open else { return Ok(None) };
        let mut waited = Duration::ZERO;
        let delivery = loop {
            if let Ok(delivery) = timeout(COURTESY, window.deliveries.next()).await {
                break delivery.ok_or_else(|| Error::NoQueue(self.queue.into()))??;
            }
            waited += COURTESY;
            if waited >= PATIENCE
                || self.control.inspect(self.queue).await?.consumers
                    > consumers(earlier) + 1 + u32::from(self.spare.is_some())
            {
                (window.wanted, self.unread, self.view.complete) = (window.received, 0, false);
                self.seal().await?;
                self.windows.extend(self.spare.take());
                return self.seal().await.map(|()| None);
            }
        };
        let entry = Entry::read(delivery.envelope);
        window.received += 1;
        window.bytes += u64::from(entry.weight());
        self.view.seen += 1;
        if self.view.seen.is_multiple_of(256) {
            self.dlq.report(Phase::Reading, self.view.seen, self.total);
        }
        Ok(Some((delivery.receipt, entry)))
    }

    /// Reads one more message, in place of one that has arrived since the count and passed the others.
    pub fn extend(&mut self) {
        self.unread += u64::from(!self.limited && self.view.complete);
    }

    /// Stops the window's consumer, which an ack would otherwise earn another message.
    pub async fn seal(&mut self) -> Result<(), Error> {
        if let Some(window) = self.windows.last_mut().filter(|window| !window.cancelled) {
            window.cancelled = true;
            window.channel.cancel().await?;
        }
        Ok(())
    }

    /// Removes messages of a sealed window from the queue. It fails if the broker has taken them back.
    pub async fn remove(&mut self, receipts: impl IntoIterator<Item = Receipt>) -> Result<(), Error> {
        let Some(window) = self.windows.last_mut() else { return Ok(()) };
        receipts.into_iter().for_each(|receipt| window.acks.settle(receipt));
        window.acked += window.acks.pending() as u64;
        window.acks.flush(|receipt, multiple| window.channel.ack(receipt, multiple));
        Ok(window.channel.barrier().await?)
    }

    /// Puts back what was not removed, and waits until the next reader would see it.
    pub async fn close(mut self) -> Result<View, Error> {
        if !self.limited && self.windows.iter().any(|window| window.acked > 0) {
            // A channel keeps acks back while a quorum queue is busy, and would drop them on closing. A get returns
            // only when the queue has caught up. It may take a new arrival, which must go back last.
            let mut tail = Window::new(self.dlq.connection.channel().await?, stream::empty().boxed(), 0);
            tail.received = tail.channel.get(self.queue).await?.is_some().into();
            self.windows.push(Window { cancelled: true, ..tail });
        }
        let mut state = self.control.inspect(self.queue).await?;
        self.view.complete &= state.consumers <= consumers(&self.windows);
        let (mut patient, before) = (true, state.ready);
        let returned = self.windows.iter().any(|window| window.received > window.acked);
        for window in self.windows {
            window.channel.close().await;
            let back = u64::from(state.ready) + window.received - window.acked;
            if patient && window.received > window.acked {
                let gone = state.consumers.checked_sub(1).filter(|_| !window.cancelled);
                let done = |now: &QueueState| u64::from(now.ready) >= back || Some(now.consumers) == gone;
                state = poll(&*self.control, self.queue, COURTESY * 2, done).await?;
                patient = done(&state);
            }
        }
        if returned && self.view.complete {
            // Another reader that was waiting may have taken them at once.
            let back = |now: &QueueState| now.ready > before || now.consumers > 0;
            self.view.vanished = !back(&state) && !back(&poll(&*self.control, self.queue, COURTESY, back).await?);
        }
        self.control.close().await;
        Ok(self.view)
    }
}

/// The state of a queue, once other readers have finished or have had their time.
pub(super) async fn wait_for_other_readers(channel: &dyn Channel, queue: &str) -> Result<QueueState, Error> {
    poll(channel, queue, COURTESY, |state| state.consumers == 0).await
}

/// The same, with a depth that can be trusted.
pub(super) async fn measure(dlq: &Dlq, channel: &dyn Channel, queue: &str) -> Result<QueueState, Error> {
    let state = wait_for_other_readers(channel, queue).await?;
    // A quorum queue that is slow to answer is reported as empty. A get waits for it.
    if state.ready == 0 && state.consumers == 0 {
        let probe = dlq.connection.channel().await?;
        let found = matches!(probe.get(queue).await, Ok(Some(_)));
        probe.close().await;
        if found {
            return poll(channel, queue, COURTESY * 2, |state| state.ready > 0 && state.consumers == 0).await;
        }
    }
    Ok(state)
}

/// The most consumers that the broker counts for these windows. A cancelled one may count while it holds messages.
fn consumers(windows: &[Window]) -> u32 {
    windows.iter().filter(|window| !window.cancelled || window.received > window.acked).count() as u32
}

/// The state of a queue, once it is as wanted or the time is up.
async fn poll(
    channel: &dyn Channel,
    queue: &str,
    limit: Duration,
    wanted: impl Fn(&QueueState) -> bool,
) -> Result<QueueState, Error> {
    let start = Instant::now();
    loop {
        let state = channel.inspect(queue).await?;
        if wanted(&state) || start.elapsed() >= limit {
            return Ok(state);
        }
        sleep(Duration::from_millis(1) + start.elapsed() / 16).await;
    }
}
