use std::collections::BTreeSet;

use lapin::types::{AMQPValue, ShortString};
use serde::Serialize;
use serde_json::Value;

use super::{DeadLetterCause, EDITS, Entry, Error, Uuid, cause, record};
use crate::Class;
use crate::header::Lookup;

/// Selects the messages that meet every condition that is set. The default selects all.
///
/// Text is compared as it is: case matters, and no character is special. Where a whole value is compared, an empty
/// one selects the messages that have none.
///
/// ```
/// use lapin_poison_guard::{Cause, dlq::Filter};
///
/// let redrive = Filter::default().cause(Cause::Exhausted).max_replays(3).limit(1000);
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
#[must_use]
pub struct Filter {
    /// Any one of these ids.
    pub ids: BTreeSet<Uuid>,
    /// Or any id that starts with one of these. Each may start only one.
    pub id_prefixes: Vec<String>,
    /// This [`Entry::error_name`].
    #[serde(rename = "class")]
    pub error_name: Option<String>,
    /// This [`Entry::classification`].
    pub classification: Option<Class>,
    /// This [`Entry::cause`].
    pub cause: Option<DeadLetterCause>,
    /// This [`Entry::consumer_version`].
    pub consumer_version: Option<String>,
    /// Failed at this Unix time or later. A message that does not tell when it failed is not selected.
    pub since: Option<u64>,
    /// Failed before this Unix time. A message that does not tell when it failed is not selected.
    pub until: Option<u64>,
    /// This [`Entry::queue`].
    pub queue: Option<String>,
    /// This [`Entry::routing_key`].
    pub routing_key: Option<String>,
    /// This correlation id.
    pub correlation_id: Option<String>,
    /// This message id, as the publisher set it.
    pub message_id: Option<String>,
    /// This `type` property.
    pub message_type: Option<String>,
    /// Was replayed fewer times than this, so that replaying what is selected never takes a message past it.
    pub max_replays: Option<u64>,
    /// Was never edited.
    pub unedited: bool,
    /// Has each of these headers, with the value if one is given.
    pub headers: Vec<(String, Option<String>)>,
    /// Has this text in its [`Entry::reason`].
    pub reason: Option<String>,
    /// Has this text in its [content](Entry::content).
    pub body: Option<String>,
    /// Only the first so many that match, in the order of the queue.
    pub limit: Option<u64>,
}

/// A text that a filter can ask for as a whole.
pub(super) struct Field {
    pub name: &'static str,
    pub wanted: fn(&Filter) -> Option<&str>,
    pub actual: fn(&Entry) -> Option<&str>,
}

pub(super) const FIELDS: [Field; 9] = [
    Field { name: "class", wanted: |it| it.error_name.as_deref(), actual: |it| it.error_name.as_deref() },
    Field { name: "cause", wanted: |it| cause::name(&it.cause), actual: |it| cause::name(&it.cause) },
    Field {
        name: "classification",
        wanted: |it| it.classification.map(Class::as_str),
        actual: |it| it.classification.map(Class::as_str),
    },
    Field {
        name: "consumer version",
        wanted: |it| it.consumer_version.as_deref(),
        actual: |it| it.consumer_version.as_deref(),
    },
    Field { name: "queue", wanted: |it| it.queue.as_deref(), actual: |it| it.queue.as_deref() },
    Field { name: "routing key", wanted: |it| it.routing_key.as_deref(), actual: |it| Some(&it.routing_key) },
    Field {
        name: "correlation id",
        wanted: |it| it.correlation_id.as_deref(),
        actual: |it| text(it.properties().correlation_id()),
    },
    Field {
        name: "message id",
        wanted: |it| it.message_id.as_deref(),
        actual: |it| text(it.properties().message_id()),
    },
    Field { name: "type", wanted: |it| it.message_type.as_deref(), actual: |it| text(it.properties().kind()) },
];

fn text(property: &Option<ShortString>) -> Option<&str> {
    property.as_ref().map(ShortString::as_str)
}

macro_rules! setters {
    ($($name:ident: $type:ty),*) => {$(
        #[doc = concat!("Sets [`", stringify!($name), "`](field@Self::", stringify!($name), ").")]
        pub fn $name(self, $name: $type) -> Self {
            Self { $name: Some($name.into()), ..self }
        }
    )*};
}

impl Filter {
    setters! {
        error_name: impl Into<String>, classification: Class, cause: impl Into<DeadLetterCause>,
        consumer_version: impl Into<String>, since: u64, until: u64, queue: impl Into<String>,
        routing_key: impl Into<String>, correlation_id: impl Into<String>, message_id: impl Into<String>,
        message_type: impl Into<String>, max_replays: u64, reason: impl Into<String>, body: impl Into<String>,
        limit: u64
    }

    /// Adds to the [`ids`](field@Self::ids).
    pub fn ids(mut self, ids: impl IntoIterator<Item = Uuid>) -> Self {
        self.ids.extend(ids);
        self
    }

    /// Sets [`unedited`](field@Self::unedited).
    pub fn unedited(self, unedited: bool) -> Self {
        Self { unedited, ..self }
    }

    /// Adds to the [`headers`](field@Self::headers).
    pub fn header(mut self, name: &str, value: Option<&str>) -> Self {
        self.headers.push((name.into(), value.map(Into::into)));
        self
    }

    /// Selects by one id.
    pub fn id(id: Uuid) -> Self {
        Self::default().ids([id])
    }

    /// Also selects an id as a person gives it: whole, or its start.
    pub fn add_id(&mut self, text: &str) -> Result<(), Error> {
        let text = text.trim();
        match text.parse() {
            Ok(id) => _ = self.ids.insert(id),
            Err(_) if (1..36).contains(&text.len()) && text.chars().all(|c| c.is_ascii_hexdigit() || c == '-') => {
                self.id_prefixes.push(text.into());
            }
            Err(_) => {
                let problem = "is not an id as `list` shows them, or the start of one; is it a message id?";
                return Err(crate::Error::Setting(format!("{text:?} {problem}")).into());
            }
        }
        Ok(())
    }

    /// Whether a message is selected, when `selected` others have been.
    pub(super) fn takes(&self, entry: &Entry, selected: u64) -> bool {
        let is = |field: &Field| {
            (field.wanted)(self).is_none_or(|wanted| wanted == (field.actual)(entry).unwrap_or_default())
        };
        self.limit.is_none_or(|limit| selected < limit)
            && (!self.names_ids() || self.has_id(entry.id))
            && FIELDS.iter().all(is)
            && self.covers(entry.failed_at)
            && self.max_replays.is_none_or(|most| entry.replays < most)
            && !(self.unedited && entry.properties().value(EDITS).is_some())
            && self.headers.iter().all(|header| entry.has_header(header))
            && self.reason.as_ref().is_none_or(|text| entry.reason.as_ref().is_some_and(|all| all.contains(text)))
            && self.body.as_ref().is_none_or(|text| memchr::memmem::find(&entry.content(), text.as_bytes()).is_some())
    }

    pub(super) fn names_ids(&self) -> bool {
        !self.ids.is_empty() || !self.id_prefixes.is_empty()
    }

    pub(super) fn has_id(&self, id: Uuid) -> bool {
        self.ids.contains(&id) || self.id_prefixes.iter().any(|prefix| starts_id(prefix, id))
    }

    /// Whether it selects without regard to what is in a message.
    pub(super) fn only_limits(&self) -> bool {
        *self == Self { limit: self.limit, ..Self::default() }
    }

    pub(super) fn covers(&self, time: Option<u64>) -> bool {
        self.since.is_none_or(|since| time.is_some_and(|time| time >= since))
            && self.until.is_none_or(|until| time.is_some_and(|time| time < until))
    }

    /// The conditions that are set, for the audit trail, which lists the ids by itself.
    pub(super) fn describe(&self) -> String {
        let Ok(Value::Object(fields)) = serde_json::to_value(self) else { return String::new() };
        let unset = [Value::Null, Value::Bool(false), Value::Array(Vec::new())];
        let set = |(name, value): &(String, Value)| name != "ids" && name != "id_prefixes" && !unset.contains(value);
        let conditions = fields.into_iter().filter(set).map(|(name, value)| format!("{name}={value}"));
        let ids = self.names_ids().then(|| "by id".to_owned());
        let conditions: Vec<_> = ids.into_iter().chain(conditions).collect();
        if conditions.is_empty() { "all".into() } else { conditions.join(" ") }
    }
}

pub(super) fn starts_id(prefix: &str, id: Uuid) -> bool {
    let mut buffer = Uuid::encode_buffer();
    let start = id.hyphenated().encode_lower(&mut buffer).get(..prefix.len());
    !prefix.is_empty() && start.is_some_and(|start| start.eq_ignore_ascii_case(prefix))
}

impl Entry {
    /// Whether it has the header, with the value if one is given, whatever its type.
    pub(super) fn has_header(&self, (name, wanted): &(String, Option<String>)) -> bool {
        let spells = |value: &AMQPValue, text: &str| match untyped(value) {
            Value::String(actual) => actual == text,
            other => text.parse::<Value>().is_ok_and(|wanted| wanted == other),
        };
        self.properties().value(name).is_some_and(|value| wanted.as_ref().is_none_or(|wanted| spells(value, wanted)))
    }
}

/// A header's value as a filter would give it.
pub(super) fn header_text(value: &AMQPValue) -> String {
    match untyped(value) {
        Value::String(text) => text,
        other => other.to_string(),
    }
}

fn untyped(value: &AMQPValue) -> Value {
    if let Some(text) = value.as_byte_array().and_then(|bytes| str::from_utf8(bytes.as_slice()).ok()) {
        return text.into();
    }
    match record::encode(value) {
        Value::Object(typed) if value.as_field_table().is_none() => typed.into_values().next().unwrap_or_default(),
        json => json,
    }
}
