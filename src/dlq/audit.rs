//! Reads the trail of operators' actions.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout};

use super::kind::{Kind, Type};
use super::reader::Reader;
use super::{Dlq, Entry, Error, Filter, Selector, Uuid, record, trail};
use crate::broker::Envelope;
use crate::header::{self, Headers, Lookup};
use crate::topology;

/// Format 1 recorded only the intent, under the type that now lists what changed.
const FORMAT: u8 = 2;
/// How long a stream must be silent, before and after a round trip, for that to be its end.
const SILENCE: Duration = Duration::from_millis(150);
/// The broker counts a stream's records every 5 seconds, so only after this does a count of 0 mean that it is empty.
const COUNT_AGE: Duration = Duration::from_secs(7);
/// How long a stream may take to answer, or to deliver a record that it has counted.
const PATIENCE: Duration = Duration::from_secs(20);

/// Something that an operator did, or at least began.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Action {
    /// A replayed message carries this as `dlq-replay-id`.
    pub id: Uuid,
    /// When it began, in Unix seconds.
    pub at: u64,
    /// What was done.
    pub action: ActionKind,
    /// The broker's user, if the broker vouched for it.
    pub user: Option<String>,
    /// Who the program said it acted for. See [`Dlq::operator`].
    pub operator: String,
    /// The reason that was given.
    pub why: String,
    /// How the messages were selected.
    pub selection: String,
    /// The messages that it changed.
    pub messages: Vec<Uuid>,
    /// Messages that it was about to change when it was cut short. Each may or may not have changed.
    #[serde(default)]
    pub unconfirmed: Vec<Uuid>,
    /// `done`, or why it was not. `None` while it runs, and if it was killed. It is `not recorded` for an action in
    /// format 1, whose `messages` are those that it set out to change.
    #[serde(default)]
    pub result: Option<String>,
}

/// The kind of an [`Action`].
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ActionKind {
    /// [`Dlq::replay`]
    Replay,
    /// [`Dlq::discard`]
    Discard,
    /// [`Dlq::edit_all`]
    Edit,
    /// [`Dlq::import`]
    Import,
    /// [`Dlq::adopt`]
    Adopt,
    /// [`Dlq::release`]
    Release,
    /// One that a later release recorded.
    #[serde(untagged)]
    Other(String),
}

/// Its name in the trail, which is that of the CLI's command.
impl fmt::Display for ActionKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Serialize, Deserialize)]
struct Header {
    #[serde(flatten)]
    action: Action,
    format: Option<u8>,
}

impl Action {
    pub(super) fn begin(action: ActionKind, operator: &str, selection: &str, why: &str) -> Self {
        let [operator, selection, why] = [operator, selection, why].map(Into::into);
        let (id, at, messages, unconfirmed) = (Uuid::now_v7(), header::unix_time(), Vec::new(), Vec::new());
        Self { id, at, action, user: None, operator, why, selection, messages, unconfirmed, result: None }
    }

    pub(super) fn to_header(&self) -> String {
        serde_json::to_string(&Header { action: self.clone(), format: Some(FORMAT) }).expect("all keys are text")
    }
}

/// One record of the trail.
struct Record<'a> {
    action: Action,
    first_format: bool,
    kind: &'a str,
    envelope: &'a Envelope,
}

impl<'a> Record<'a> {
    fn read(envelope: &'a Envelope) -> Option<Self> {
        let Header { mut action, format } = serde_json::from_str(envelope.properties.text(trail::ACTION)?).ok()?;
        action.user = envelope.properties.user_id().as_ref().map(ToString::to_string);
        action.result = format.is_none().then(|| "not recorded".into());
        let kind = envelope.properties.kind().as_ref().map_or("", |kind| kind.as_str());
        Some(Self { action, first_format: format.is_none(), kind, envelope })
    }

    fn lines(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        str::from_utf8(&self.envelope.body).unwrap_or_default().lines()
    }

    fn ids(&self) -> impl Iterator<Item = Uuid> + use<'a> {
        self.lines().filter_map(|line| line.parse().ok())
    }
}

impl Dlq {
    /// The recorded actions, oldest first. Of the filter, the ids, the times and the limit apply.
    pub async fn audit(&self, filter: &Filter) -> Result<Vec<Action>, Error> {
        let Filter { ids, id_prefixes, since, until, limit, .. } = filter.clone();
        if *filter != (Filter { ids, id_prefixes, since, until, limit, ..Filter::default() }) {
            return Err(crate::Error::Setting("actions can be selected only by id, time and limit".into()).into());
        }
        // With each action, the messages that it surely left alone.
        let (mut actions, mut index) = (Vec::<(Action, Vec<Uuid>)>::new(), HashMap::new());
        self.read_trail(|record| {
            let at = *index.entry(record.action.id).or_insert_with(|| {
                actions.push((record.action.clone(), Vec::new()));
                actions.len() - 1
            });
            let (action, kept) = &mut actions[at];
            match record.kind {
                trail::INTENT => action.unconfirmed.extend(record.ids()),
                trail::CHANGED => action.messages.extend(record.ids()),
                trail::KEPT => kept.extend(record.ids()),
                trail::RESULT => action.result = Some(String::from_utf8_lossy(&record.envelope.body).into()),
                _ => {}
            }
        })
        .await?;

        let (mut selector, mut selected) = (Selector::new(filter), Vec::new());
        for (mut action, kept) in actions {
            let mut settled = HashMap::<Uuid, u32>::new();
            action.messages.iter().chain(&kept).for_each(|id| *settled.entry(*id).or_default() += 1);
            action.unconfirmed.retain(|id| settled.get_mut(id).filter(|n| **n > 0).map(|n| *n -= 1).is_none());
            let named = action.messages.iter().chain(&action.unconfirmed).filter(|id| selector.takes_id(**id)).count();
            if filter.covers(Some(action.at)) && (named > 0 || !filter.names_ids()) {
                selected.push(action);
            }
        }
        selector.finish()?;
        selected.truncate(limit.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX));
        Ok(selected)
    }

    /// The body that a message had before its first edit, even if the message has since left the queue.
    pub async fn original_body(&self, id: Uuid) -> Result<Option<Vec<u8>>, Error> {
        Ok(self.original(&Filter::id(id)).await?.map(|entry| entry.body().into()))
    }

    /// The message that the filter's id names, as it was before its first edit. Format 1 kept only its body.
    pub async fn original(&self, filter: &Filter) -> Result<Option<Entry>, Error> {
        // A trail in a queue may have lost its order, so each edit is collected, by its time.
        let mut edits = BTreeMap::<Uuid, (Option<Entry>, Option<Bytes>)>::new();
        let mut selector = Selector::new(filter);
        self.read_trail(|record| {
            let (action, body) = (&record.action, &record.envelope.body);
            let mut named = |id: Option<&str>| id?.parse().ok().filter(|id| selector.takes_id(*id));
            match record.kind {
                "" if record.first_format && action.action == ActionKind::Edit => {
                    if let Some(id) = named(Some(&action.selection)) {
                        let mut entry = Entry::read(Envelope { body: body.clone(), ..Envelope::default() });
                        entry.id = id;
                        edits.entry(action.id).or_default().0 = Some(entry);
                    }
                }
                trail::ORIGINALS => {
                    if let Some(line) = record.lines().filter(|line| named(record::id_of(line)).is_some()).last() {
                        edits.entry(action.id).or_default().0 = record::parse(line).ok();
                    }
                }
                trail::BODY
                    if named(record.envelope.properties.message_id().as_ref().map(|id| id.as_str())).is_some() =>
                {
                    edits.entry(action.id).or_default().1 = Some(body.clone());
                }
                _ => {}
            }
        })
        .await?;
        selector.finish()?;
        Ok(edits.into_values().find_map(|(entry, large)| {
            let mut entry = entry?;
            entry.envelope.body = large.unwrap_or(entry.envelope.body);
            Some(entry)
        }))
    }

    async fn read_trail(&self, mut visit: impl FnMut(Record<'_>)) -> Result<(), Error> {
        let name = topology::audit(&self.name);
        if super::check_name(&name).is_err() || self.state(&name).await?.is_none() {
            // With no trail, the name may be that of a work queue, or of none.
            return self.refuse_work_queue(&self.name).await.and(self.depth(&self.name).await.map(drop));
        }
        let mut visit = |envelope: &Envelope| Record::read(envelope).map(&mut visit).unwrap_or_default();
        if slow(&name, self.queue_type(&name)).await? == Type::Stream {
            return self.read_stream(&name, visit).await;
        }
        let mut reader = Reader::open(self, (&name, Kind::Guards), None, Vec::new()).await?;
        while reader.advance().await? {
            while let Some((_held, entry)) = reader.next().await? {
                visit(&entry.envelope);
            }
        }
        match reader.close().await? {
            view if view.vanished => Err(Error::Vanished(name)),
            view if !view.complete => {
                Err(Error::Refused(format!("another reader holds a part of {name:?}; try again")))
            }
            _ => Ok(()),
        }
    }

    /// A stream does not tell where it ends, and the count of its records is some seconds old.
    async fn read_stream(&self, stream: &str, mut visit: impl FnMut(&Envelope)) -> Result<(), Error> {
        let channel = self.connection.channel().await?;
        let from_first = Headers::default().set_text("x-stream-offset", "first").take();
        let mut records = slow(stream, async { Ok(channel.consume(stream, 32, from_first).await?) }).await?;
        let (mut read, mut last, mut counted) = (0, Instant::now(), None);
        loop {
            if let Ok(delivery) = timeout(SILENCE, records.next()).await {
                let delivery = delivery.ok_or_else(|| Error::NoQueue(stream.into()))??;
                visit(&delivery.envelope);
                channel.ack(delivery.receipt, false);
                (read, last, counted) = (read + 1, Instant::now(), None);
                continue;
            }
            match counted {
                Some(counted) if read >= counted && (read > 0 || last.elapsed() > COUNT_AGE) => return Ok(()),
                _ if last.elapsed() > PATIENCE => return Err(Error::SlowTrail(stream.into())),
                // On this channel, the answer comes behind all that the acks have earned.
                _ => counted = Some(slow(stream, async { Ok(channel.inspect(stream).await?) }).await?.ready),
            }
        }
    }
}

async fn slow<T>(stream: &str, request: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    timeout(PATIENCE, request).await.unwrap_or_else(|_| Err(Error::SlowTrail(stream.into())))
}
