//! What the parked queue holds, and how it is read without being changed.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{SelectAll, StreamExt};
use lapin::BasicProperties;
use lapin::types::FieldTable;

use crate::broker::{Channel, Connection, Delivery, Envelope, Receipt};
use crate::guard::job::Key;
use crate::header::{self, Lookup};
use crate::topology::{Destination, Topology};
use crate::{Error, note};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(in crate::guard) enum Record {
    /// Voids the marker with this token. The marker itself can be acked only by reading up to it.
    Release(u64),
    /// The key waits for the message with this token.
    Marker(u64),
    /// A parked message, at this position.
    Message(u64),
}

/// An empty message of the guard's own.
pub(super) fn note(topology: &Topology, destination: Destination, record: Option<(&str, Record)>) -> Envelope {
    let properties = match record {
        Some((key, Record::Marker(token))) => note::marker(&topology.queue, key, token),
        Some((key, Record::Release(token))) => note::release_note(&topology.queue, key, Some(&token.to_string()), ""),
        _ => note::wake_up(&topology.queue),
    };
    let (exchange, routing_key) = topology.route(destination, "");
    Envelope { exchange, routing_key, properties, ..Envelope::default() }
}

/// About the memory that a message takes.
pub(super) fn footprint(envelope: &Envelope) -> usize {
    1024 + envelope.body.len() + 128 * envelope.properties.headers().as_ref().map_or(0, |table| table.inner().len())
}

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

/// One reading of the parked queue. All that it found stays unacked on `channel`, and returns when that closes.
pub(in crate::guard) struct Scan {
    pub(super) channel: Arc<dyn Channel>,
    pub(super) found: Vec<Found>,
    /// It did not stop early.
    pub(super) complete: bool,
}

/// What to read.
pub(super) struct Search {
    /// Positions whose messages are needed.
    pub wanted: HashSet<u64>,
    /// Read to the end, even if all that is wanted comes sooner.
    pub all: bool,
    /// Nothing is known yet, so missing a record would break an order.
    pub first: bool,
}

pub(super) async fn scan(connection: &dyn Connection, queue: &str, mut search: Search) -> Result<Scan, Error> {
    let channel = connection.channel().await?;
    // What an earlier reader still holds cannot be seen, and it counts as a consumer until that is back.
    let mut pause = Duration::from_millis(1);
    let mut unread = loop {
        match channel.inspect(queue).await? {
            state if state.consumers == 0 => break state.ready as usize,
            _ if pause > Duration::from_secs(4) => tracing::warn!(queue, "waiting for another reader to let go"),
            _ => pause *= 2,
        }
        tokio::time::sleep(pause).await;
    };

    let unsure = search.first || unread == 0;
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
    // Nothing is acked while reading, so each consumer brings one prefetch of messages and no more.
    let mut consumers = SelectAll::new();
    let mut prefetch = 256;
    while unread > 0 && (search.all || !search.wanted.is_empty()) {
        prefetch = unread.min(prefetch * 2).min(16_384);
        consumers.push(channel.consume(queue, prefetch as u16, FieldTable::default()).await?);
        for _ in 0..prefetch {
            let next = tokio::time::timeout(Duration::from_secs(60), consumers.next()).await;
            take(next.ok().flatten().ok_or_else(|| missing(queue))??, &mut search.wanted);
        }
        unread -= prefetch;
    }
    channel.cancel().await?;
    // A depth can be out of date, or 0 while the queue has no leader. A get cannot.
    while (unsure || !search.wanted.is_empty())
        && let Some(delivery) = channel.get(queue).await?
    {
        take(delivery, &mut search.wanted);
    }
    if !search.wanted.is_empty() {
        return Err(missing(queue));
    }
    Ok(Scan { channel, found, complete: unread == 0 })
}

/// Closes a reading's channel, without losing its acks.
///
/// The broker's channel holds acks back while a quorum queue is busy, and drops them if it is closed meanwhile. A get
/// is answered only when the queue has caught up, which sets them free.
pub(in crate::guard) async fn let_go(channel: &dyn Channel, queue: &str) {
    let _returns_on_close = channel.get(queue).await;
    channel.close().await;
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

/// Ends the session, so that the next one starts from what the queue really holds.
fn missing(queue: &str) -> Error {
    let text = format!("messages are missing from {queue:?}; something else has read or purged it");
    lapin::Error::from(std::io::Error::other(text)).into()
}
