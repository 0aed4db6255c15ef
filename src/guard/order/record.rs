//! What the parked queue holds, and how it is read without being changed.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::stream::{SelectAll, StreamExt};
use lapin::BasicProperties;
use lapin::types::FieldTable;

use crate::broker::{Channel, Connection, Delivery, Envelope, Receipt};
use crate::guard::job::Key;
use crate::header::{self, Lookup};
use crate::{Error, note};

/// A message that was counted and does not come in this time has expired.
const COUNTED: Duration = Duration::from_secs(5);
/// So many at the end of the queue are left to gets, since a consumer would wait for one that was counted in error.
const FEW: usize = 8;
/// The longest wait for the answer to one request. Keys wait for a reading, so one that hangs must end the session.
pub(in crate::guard) const ANSWER: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(in crate::guard) enum Record {
    /// Voids the marker with this token. The marker itself can be acked only by reading up to it.
    Release(u64),
    /// The key waits for the message with this token.
    Marker(u64),
    /// A parked message, at this position.
    Message(u64),
}

impl Record {
    /// The note that stores a marker or a release.
    pub(in crate::guard) fn note(self, queue: &str, key: &str) -> BasicProperties {
        match self {
            Self::Release(token) => note::release_note(queue, key, Some(&token.to_string()), ""),
            Self::Marker(token) | Self::Message(token) => note::marker(queue, key, token),
        }
    }
}

/// About the memory that a message takes.
pub(super) fn footprint(envelope: &Envelope) -> usize {
    1024 + envelope.body.len() + 128 * envelope.properties.headers().as_ref().map_or(0, |table| table.inner().len())
}

#[derive(Debug)]
pub(super) struct Found {
    pub record: Record,
    pub key: Key,
    pub size: usize,
    /// The position of its batch's last message, if it depends on that.
    pub last: Option<u64>,
    pub receipt: Receipt,
    /// Kept only if it was wanted.
    pub envelope: Option<Box<Envelope>>,
}

/// One reading of the parked queue.
pub(in crate::guard) struct Scan {
    pub(super) found: Vec<Found>,
    /// It did not stop early.
    pub(super) complete: bool,
    /// It went on until the queue itself said that it had no more, so what it lacks is not there.
    pub(super) exhaustive: bool,
}

impl Scan {
    /// Whether a message that was read back has a `user_id`.
    pub(in crate::guard) fn has_sender(&self) -> bool {
        self.found.iter().flat_map(|found| &found.envelope).any(|envelope| envelope.properties.user_id().is_some())
    }
}

/// What to read.
#[derive(Debug)]
pub(in crate::guard) struct Search {
    /// Positions whose messages are needed.
    pub(super) wanted: HashSet<u64>,
    /// Read to the end, even if all that is wanted comes sooner.
    pub(super) all: bool,
    /// Missing a record would break an order.
    pub(super) exhaustive: bool,
}

/// All that is found stays unacked on the returned channel, and goes back when that closes.
pub(in crate::guard) async fn scan(
    connection: &dyn Connection,
    queue: &str,
    search: Search,
) -> Result<(Arc<dyn Channel>, Scan), Error> {
    let channel = answer(connection.channel()).await?;
    // What an earlier reader still holds cannot be seen, and it counts as a consumer until that is back.
    let mut pause = Duration::from_millis(1);
    let unread = loop {
        match answer(channel.inspect(queue)).await? {
            state if state.consumers == 0 => break state.ready as usize,
            _ if pause > Duration::from_secs(4) => tracing::warn!(queue, "waiting for another reader to let go"),
            _ => pause *= 2,
        }
        tokio::time::sleep(pause).await;
    };

    let scan = read(&*channel, queue, unread, search).await?;
    Ok((channel, scan))
}

/// `unread` is the depth that the broker has reported.
async fn read(channel: &dyn Channel, queue: &str, mut unread: usize, mut search: Search) -> lapin::Result<Scan> {
    let mut unsure = search.exhaustive || unread == 0;
    let mut found = Vec::new();
    let mut keys = HashSet::<Key>::new();
    let mut take = |Delivery { receipt, envelope, .. }, wanted: &mut HashSet<u64>| {
        let Some((key, record)) = parse(&envelope.properties) else { return };
        let key = keys.get(key).cloned().unwrap_or_else(|| key.into());
        keys.insert(key.clone());
        let keep = matches!(record, Record::Message(position) if wanted.remove(&position));
        let (size, last) = (footprint(&envelope), envelope.properties.count(header::ORDER_LAST));
        found.push(Found { record, key, size, last, receipt, envelope: keep.then(|| envelope.into()) });
    };
    let mut prefetch = 256;
    let exhaustive = loop {
        // Nothing is acked while reading, so each consumer brings one prefetch of messages and no more.
        let (mut consumers, mut late) = (SelectAll::new(), false);
        while unread > 0 && !late && (search.all || unsure || !search.wanted.is_empty()) {
            prefetch = unread.min(prefetch * 2).min(16_384);
            consumers.push(answer(channel.consume(queue, prefetch as u16, FieldTable::default())).await?);
            for _ in 0..prefetch {
                let Ok(Some(delivery)) = tokio::time::timeout(COUNTED, consumers.next()).await else {
                    late = true;
                    break;
                };
                take(delivery?, &mut search.wanted);
            }
            unread -= prefetch;
        }
        answer(channel.cancel()).await?;
        while late && let Some(delivery) = answer(consumers.next().map(Ok)).await? {
            take(delivery?, &mut search.wanted);
        }
        unsure |= late;
        if !unsure && search.wanted.is_empty() {
            break false;
        }

        // A depth can be out of date, or 0 while the queue has no leader. A get cannot.
        let Some(delivery) = answer(channel.get(queue)).await? else { break true };
        take(delivery, &mut search.wanted);
        // A quorum queue keeps a consumer for each get that is not acked, and slows to a crawl under thousands.
        unread = (answer(channel.inspect(queue)).await?.ready as usize).saturating_sub(FEW);
        prefetch = 256;
    };
    Ok(Scan { found, complete: exhaustive || unread == 0, exhaustive })
}

async fn answer<T>(request: impl Future<Output = lapin::Result<T>>) -> lapin::Result<T> {
    let silent = |_| std::io::Error::new(std::io::ErrorKind::TimedOut, "no answer while reading the parked messages");
    tokio::time::timeout(ANSWER, request).await.map_err(silent)?
}

fn parse(properties: &BasicProperties) -> Option<(&str, Record)> {
    let token = || properties.count(header::ORDER_TOKEN);
    let record = match properties.count(header::ORDER_POSITION) {
        Some(position) => Record::Message(position),
        None if properties.value(header::ORDER_RELEASE).is_some() => Record::Release(token()?),
        None => Record::Marker(token()?),
    };
    Some((properties.text(header::ORDER_KEY)?, record))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::support::{Kind, Rig};

    #[tokio::test]
    #[ignore = "needs RabbitMQ: run scripts/test"]
    async fn what_the_depth_did_not_show_is_read_by_a_few_consumers_and_not_by_a_get_each() {
        let rig = Rig::new(Kind::Quorum).await;
        let channel = Connection::channel(&rig.connection).await.unwrap();
        let marker = |token| Envelope {
            routing_key: rig.queue.as_str().into(),
            properties: Record::Marker(token).note("q", "key"),
            ..Envelope::default()
        };
        assert!(channel.publish(&Vec::from_iter((0..1000).map(marker))).await.iter().all(Result::is_ok));

        let search = Search { wanted: HashSet::new(), all: true, exhaustive: true };
        let scan = read(&*channel, &rig.queue, 10, search).await.unwrap();
        assert!(scan.exhaustive && scan.found.iter().map(|found| found.record).eq((0..1000).map(Record::Marker)));
        assert!(channel.inspect(&rig.queue).await.unwrap().consumers < 20);
    }
}
