//! Writes the trail of operators' actions, in `<dlq>.audit`. docs/cli.md describes its records.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use lapin::BasicProperties;
use lapin::types::{ShortString, is_sendable_short_string};

use super::{Action, ActionKind, Dlq, Entry, Error, Halt, Outcome, Uuid, explain};
use crate::broker::{Channel, Connection, Envelope, PERSISTENT, PRECONDITION_FAILED, Refusal, reply_code};
use crate::header::Headers;
use crate::topology;

/// The header that has the action, as JSON, on each of its records.
pub(super) const ACTION: &str = "dlq-audit";
/// The types of the records that follow an action's first.
pub(super) const INTENT: &str = "intent";
pub(super) const CHANGED: &str = "ids";
pub(super) const KEPT: &str = "kept";
pub(super) const ORIGINALS: &str = "originals";
pub(super) const BODY: &str = "body";
pub(super) const RESULT: &str = "result";

/// The most that each text of an action may take, so that a record fits one frame.
const LONGEST_TEXT: usize = 2000;
/// About the size of a record of originals. A larger body has a record of its own, which is then no larger than a
/// message that the broker has already taken.
const RECORD_BYTES: usize = 256 << 10;

/// What a new audit trail is declared as. One that exists is used as it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[non_exhaustive]
pub enum AuditStorage {
    /// A stream, from which no reader can remove a record
    #[default]
    Stream,
    /// A quorum queue, for hosts that do not support streams
    Queue,
}

impl AuditStorage {
    /// The trail, then its exchange and binding.
    pub(super) fn objects(self, dlq: &str) -> Vec<crate::broker::Object> {
        let mut objects = topology::audit_objects(dlq);
        if self == Self::Queue {
            objects[0] = topology::dlq(&topology::audit(dlq));
        }
        objects
    }
}

/// An action that has begun.
pub(super) struct Trail {
    pub id: Uuid,
    connection: Arc<dyn Connection>,
    channel: Arc<dyn Channel>,
    /// Its first record.
    first: Envelope,
    /// Whether the broker takes each `user_id` from this user. `None` stands for all but the user's own.
    user_ids: HashMap<Option<ShortString>, bool>,
}

impl Dlq {
    /// Records the start of an action. Nothing may change unless this succeeds.
    pub(super) async fn begin(&self, action: ActionKind, selection: &str, why: &str) -> Result<Trail, Error> {
        if why.len() > LONGEST_TEXT {
            return Err(crate::Error::Setting(format!("the reason is longer than {LONGEST_TEXT} bytes")).into());
        }
        let name = topology::audit(&self.name);
        if !is_sendable_short_string(&name) {
            let problem = "its name leaves no room for that of an audit trail; adopt its messages into another DLQ";
            return Err(Error::Refused(format!("{:?} cannot be changed: {problem}", self.name)));
        }
        let objects = self.audit_storage.objects(&self.name);
        let exists = self.state(&name).await?.is_some();
        self.provide(&objects[usize::from(exists)..]).await.map_err(|error| Error::NoTrail(error.into()))?;

        let action = Action::begin(action, cut(&self.operator), cut(selection), why);
        let headers = Headers::default().set_text(ACTION, &action.to_header()).take();
        let unsigned = BasicProperties::default().with_delivery_mode(PERSISTENT).with_headers(headers);
        let first = Envelope { exchange: name.into(), properties: unsigned.clone(), ..Envelope::default() };
        let (connection, channel) = (self.connection.clone(), self.connection.channel().await?);
        let mut trail = Trail { id: action.id, connection, channel, first, user_ids: HashMap::new() };
        // The broker checks `user_id`. Under a token or a certificate, the URI does not name the user.
        if let Some(user) = &self.user {
            trail.first.properties = unsigned.clone().with_user_id(ShortString::truncated(user));
            if trail.offer(trail.first.clone()).await? {
                return Ok(trail);
            }
            trail.first.properties = unsigned;
        }
        trail.publish(std::slice::from_ref(&trail.first)).await?;
        Ok(trail)
    }
}

impl Trail {
    /// Records that these messages are about to change, and keeps the originals of edited ones.
    pub async fn intend(&self, ids: Vec<Uuid>, originals: &[Entry]) -> Result<(), Error> {
        let (mut records, mut lines) = (Vec::new(), String::new());
        for (index, entry) in originals.iter().enumerate() {
            if entry.body().len() > RECORD_BYTES {
                let mut body = self.record(BODY, entry.envelope.body.clone());
                body.properties = body.properties.with_message_id(entry.id.to_string().into());
                records.push(body);
                lines += &entry.without_body().to_line();
            } else {
                lines += &entry.to_line();
            }
            lines.push('\n');
            if lines.len() > RECORD_BYTES || index + 1 == originals.len() {
                records.push(self.record(ORIGINALS, std::mem::take(&mut lines).into()));
            }
        }
        records.extend(self.list(INTENT, ids));
        self.publish(&records).await
    }

    /// Records which messages did change, and which surely did not.
    pub async fn confirm(&self, changed: Vec<Uuid>, kept: Vec<Uuid>) -> Result<(), Error> {
        self.publish(&Vec::from_iter(self.list(CHANGED, changed).into_iter().chain(self.list(KEPT, kept)))).await
    }

    /// Records how the action ended, and returns that.
    pub async fn end(self, outcome: Outcome, result: Result<Option<Halt>, Error>) -> Result<Outcome, Error> {
        let text = match (&result, outcome.failed.len()) {
            (Err(error), _) => format!("failed: {}", explain(error)),
            (Ok(Some(halt)), _) => format!("halted: {halt}"),
            (Ok(None), 0) => "done".into(),
            (Ok(None), failed) => format!("done, but {failed} failed"),
        };
        let record = self.record(RESULT, cut(&text).to_owned().into());
        // What ended the action may have closed the channel.
        let written = async { publish(&self.connection.channel().await?, &[record]).await }.await;
        let changed = outcome.changed;
        result.and_then(|halt| written.map(|()| Outcome { halt, ..outcome })).map_err(|error| error.after(changed))
    }

    /// Whether a copy of the message may keep its `user_id`. The broker takes only the user's own, unless the user
    /// has the tag `impersonator`, and closes the channel on any other. So each is tried first.
    pub async fn may_sign(&mut self, entry: &Entry) -> Result<bool, Error> {
        let Some(user) = entry.properties().user_id().as_ref().filter(|user| is_sendable_short_string(user.as_str()))
        else {
            return Ok(false);
        };
        let key = match self.first.properties.user_id() {
            Some(own) if own == user => return Ok(true),
            Some(_) => None,
            None => Some(user.clone()),
        };
        if let Some(known) = self.user_ids.get(&key) {
            return Ok(*known);
        }
        // Readers of the trail skip a record that names no action.
        let properties = BasicProperties::default().with_user_id(user.clone());
        let allowed = self.offer(Envelope { properties, ..self.first.clone() }).await?;
        self.user_ids.insert(key, allowed);
        Ok(allowed)
    }

    /// Publishes a record, unless the broker refuses its `user_id`.
    async fn offer(&self, record: Envelope) -> Result<bool, Error> {
        match publish(&self.connection.channel().await?, &[record]).await {
            Err(Error::Broker(error)) if reply_code(&error) == Some(PRECONDITION_FAILED) => Ok(false),
            result => result.map(|()| true),
        }
    }

    /// Publishes a batch, and fails unless the broker has all of it.
    pub async fn publish(&self, batch: &[Envelope]) -> Result<(), Error> {
        publish(&self.channel, batch).await
    }

    fn list(&self, kind: &str, ids: Vec<Uuid>) -> Option<Envelope> {
        let mut lines = String::with_capacity(ids.len() * 37);
        for id in &ids {
            lines += id.hyphenated().encode_lower(&mut Uuid::encode_buffer());
            lines.push('\n');
        }
        (!ids.is_empty()).then(|| self.record(kind, lines.into()))
    }

    fn record(&self, kind: &str, body: Bytes) -> Envelope {
        Envelope { properties: self.first.properties.clone().with_type(kind.into()), body, ..self.first.clone() }
    }
}

async fn publish(channel: &Arc<dyn Channel>, batch: &[Envelope]) -> Result<(), Error> {
    let mut verdicts = channel.publish(batch).await.into_iter().zip(batch);
    verdicts.try_for_each(|(verdict, copy)| verdict.map(drop).map_err(|refusal| refused(refusal, copy)))
}

pub(super) fn refused(refusal: Refusal, copy: &Envelope) -> Error {
    let (exchange, key) = (copy.exchange.as_str(), copy.routing_key.as_str());
    match refusal {
        Refusal::Lost(error) => error.into(),
        refusal => Error::Refused(format!("exchange {exchange:?} took no copy with key {key:?}: {refusal}")),
    }
}

fn cut(text: &str) -> &str {
    &text[..text.floor_char_boundary(LONGEST_TEXT)]
}
