//! A message as one line of JSON. docs/cli.md describes the format.

use std::str::FromStr;

use base64::prelude::{BASE64_STANDARD, Engine};
use lapin::BasicProperties;
use lapin::types::{AMQPValue, DecimalValue, FieldTable, MAX_FIELD_NESTING, ShortString};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{Entry, Uuid};
use crate::broker::Envelope;
use crate::header::{self, Headers, Lookup};
use crate::repair;

/// These change with each look.
const VOLATILE: [&str; 2] = [header::DELIVERY_COUNT, header::ACQUIRED_COUNT];

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a JSON object, as `export` writes them")]
pub(super) struct Record {
    id: Option<Uuid>,
    exchange: ShortString,
    routing_key: ShortString,
    properties: Properties,
    headers: Map<String, Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    body: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    body_base64: Option<String>,
}

macro_rules! properties {
    ($($(#[$attribute:meta])* $name:ident: $type:ty, $set:ident;)*) => {
        #[derive(Default, Serialize, Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Properties {
            $($(#[$attribute])* #[serde(skip_serializing_if = "Option::is_none")] $name: Option<$type>,)*
        }

        impl Properties {
            fn read(from: &BasicProperties) -> Self {
                Self { $($name: from.$name().to_owned(),)* }
            }

            fn write(self, mut to: BasicProperties) -> BasicProperties {
                $(if let Some(value) = self.$name {
                    to = to.$set(value);
                })*
                to
            }
        }
    };
}

properties! {
    content_type: ShortString, with_content_type;
    content_encoding: ShortString, with_content_encoding;
    delivery_mode: u8, with_delivery_mode;
    priority: u8, with_priority;
    correlation_id: ShortString, with_correlation_id;
    reply_to: ShortString, with_reply_to;
    expiration: ShortString, with_expiration;
    message_id: ShortString, with_message_id;
    timestamp: u64, with_timestamp;
    #[serde(rename = "type")] kind: ShortString, with_type;
    user_id: ShortString, with_user_id;
    app_id: ShortString, with_app_id;
    cluster_id: ShortString, with_cluster_id;
}

impl From<&Entry> for Record {
    fn from(entry: &Entry) -> Self {
        let text = str::from_utf8(entry.body()).ok();
        Self {
            id: Some(entry.id),
            exchange: ShortString::truncated(&entry.exchange),
            routing_key: entry.envelope.routing_key.clone(),
            properties: Properties::read(entry.properties()),
            headers: lasting_headers(entry.properties()),
            body: text.map(Into::into),
            body_base64: text.is_none().then(|| BASE64_STANDARD.encode(entry.body())),
        }
    }
}

pub(super) fn lasting_headers(properties: &BasicProperties) -> Map<String, Value> {
    let lasting = properties.headers().iter().flatten().filter(|(name, _)| !VOLATILE.contains(&name.as_str()));
    lasting.map(|(name, value)| (name.to_string(), encode(value))).collect()
}

/// The properties with no `type` and no headers. lapin's own cannot have one unset.
pub(super) fn without_type(properties: &BasicProperties) -> BasicProperties {
    Properties { kind: None, ..Properties::read(properties) }.write(BasicProperties::default())
}

/// An id for a message that has none. It is the same at each look.
pub(super) fn fingerprint(envelope: &Envelope) -> Uuid {
    let mut headers = lasting_headers(&envelope.properties);
    // It quotes whole frames, with their counters.
    headers.remove(repair::BAD_BYTES);
    let head = serde_json::to_vec(&(&envelope.routing_key, Properties::read(&envelope.properties), headers));
    Uuid::new_v5(&Uuid::new_v5(&Uuid::nil(), &head.expect("all keys are text")), &envelope.body)
}

/// The id in a line of an export, which comes first.
pub(super) fn id_of(line: &str) -> Option<&str> {
    line.strip_prefix(r#"{"id":""#)?.split('"').next()
}

/// A message as the management API's "get messages" returns it.
#[derive(Deserialize)]
struct Fetched {
    #[serde(default)]
    exchange: ShortString,
    #[serde(default)]
    routing_key: ShortString,
    #[serde(default)]
    properties: Value,
    payload: String,
    payload_encoding: String,
    payload_bytes: Option<usize>,
}

impl Fetched {
    fn into_record(self) -> Result<Record, String> {
        // The API writes an empty table as an empty array.
        let table = |value: Value| match value {
            Value::Object(table) => Ok(table),
            _ if value.is_null() || value == json!([]) => Ok(Map::new()),
            _ => Err("properties: expected an object"),
        };
        let mut properties = table(self.properties)?;
        let headers = table(properties.remove("headers").unwrap_or_default())?;
        let (body, body_base64) = match self.payload_encoding.as_str() {
            "string" => (Some(self.payload), None),
            // Older brokers break it into lines.
            "base64" => (None, Some(self.payload.replace(['\r', '\n'], ""))),
            other => return Err(format!("payload_encoding: expected `string` or `base64`, not {other:?}")),
        };
        Ok(Record {
            id: None,
            exchange: self.exchange,
            routing_key: self.routing_key,
            properties: serde_path_to_error::deserialize(Value::Object(properties))
                .map_err(|error| format!("properties.{error}"))?,
            headers: headers.into_iter().map(|(name, value)| (name, Self::header(value))).collect(),
            body,
            body_base64,
        })
    }

    /// A header's value as an export writes it.
    fn header(value: Value) -> Value {
        match value {
            Value::String(text) => match text.strip_prefix("Not UTF-8, base64 is: ") {
                Some(encoded) => json!({ "$string": encoded }),
                None => text.into(),
            },
            Value::Array(values) => values.into_iter().map(Self::header).collect(),
            Value::Object(table) => {
                escape(table.into_iter().map(|(name, value)| (name, Self::header(value))).collect())
            }
            other => other,
        }
    }
}

/// The error, with its place counted within the message.
pub(super) fn locate(error: &serde_json::Error) -> String {
    error.to_string().replace(" at line 1 column ", " at column ").replace(" at line ", " at its line ")
}

fn read<T: DeserializeOwned>(json: &str) -> Result<T, String> {
    let read = serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(json));
    read.map_err(|error| format!("{}: {}", error.path(), locate(error.inner())).trim_start_matches(".: ").into())
}

/// Reads one JSON object, or says what is wrong with it.
pub(super) fn parse(json: &str) -> Result<Entry, String> {
    let (record, size) = match read::<Record>(json) {
        Err(_) if json.contains(r#""payload_encoding""#) => {
            let fetched = read::<Fetched>(json)?;
            let size = fetched.payload_bytes;
            (fetched.into_record()?, size)
        }
        record => (record?, None),
    };
    let body = match (record.body, record.body_base64) {
        (Some(text), None) => text.into_bytes(),
        (None, Some(encoded)) => BASE64_STANDARD.decode(encoded).map_err(|error| format!("body_base64: {error}"))?,
        _ => return Err("expected either `body` or `body_base64`".into()),
    };
    if let Some(size) = size.filter(|size| *size > body.len()) {
        let advice = "get the message again without `truncate`, or correct `payload_bytes` if you edited it";
        return Err(format!("the payload has {} of its {size} bytes; {advice}", body.len()));
    }
    let headers = decode_table(record.headers, 1).map_err(|problem| format!("headers.{problem}"))?;
    let stamped = headers.text(header::ID).and_then(|id| id.parse::<Uuid>().ok());
    let properties = record.properties.write(BasicProperties::default().with_headers(headers));
    let (exchange, routing_key) = (record.exchange, record.routing_key);
    let mut entry = Entry::read(Envelope { exchange, routing_key, properties, body: body.into() });
    match (record.id, stamped) {
        (Some(id), Some(stamped)) if id != stamped => return Err("`id` differs from the header dlq-id".into()),
        (id, _) => entry.id = id.unwrap_or(entry.id),
    }
    Ok(entry)
}

/// A value that JSON has no type for becomes `{"$type": value}`.
pub(super) fn encode(value: &AMQPValue) -> Value {
    match value {
        AMQPValue::Void => Value::Null,
        AMQPValue::Boolean(value) => json!(value),
        AMQPValue::LongLongInt(number) => json!(number),
        AMQPValue::ShortString(text) => json!(text),
        AMQPValue::LongString(text) => match str::from_utf8(text.as_bytes()) {
            Ok(text) => json!(text),
            Err(_) => json!({ "$string": BASE64_STANDARD.encode(text.as_bytes()) }),
        },
        AMQPValue::ByteArray(bytes) => json!({ "$bytes": BASE64_STANDARD.encode(bytes.as_slice()) }),
        AMQPValue::ShortShortInt(number) => json!({ "$i8": number }),
        AMQPValue::ShortShortUInt(number) => json!({ "$u8": number }),
        AMQPValue::ShortInt(number) => json!({ "$i16": number }),
        AMQPValue::ShortUInt(number) => json!({ "$u16": number }),
        AMQPValue::LongInt(number) => json!({ "$i32": number }),
        AMQPValue::LongUInt(number) => json!({ "$u32": number }),
        AMQPValue::Timestamp(number) => json!({ "$timestamp": number }),
        // As text, since JSON has no NaN and its readers round.
        AMQPValue::Float(number) => json!({ "$f32": format!("{number:?}") }),
        AMQPValue::Double(number) => json!({ "$f64": format!("{number:?}") }),
        AMQPValue::DecimalValue(decimal) => json!({ "$decimal": decimal }),
        AMQPValue::FieldArray(values) => values.into_iter().map(encode).collect(),
        AMQPValue::FieldTable(table) => {
            escape(table.into_iter().map(|(name, value)| (name.to_string(), encode(value))).collect())
        }
    }
}

/// Writes a table as a pair if its own key would be taken for a type.
fn escape(table: Map<String, Value>) -> Value {
    if is_typed(&table) { json!({ "$table": table.into_iter().next() }) } else { table.into() }
}

/// `text` as a value of the type that `old` has, if that is a number, a boolean or bytes, and `text` fits it.
pub(super) fn retype(old: &AMQPValue, text: &str) -> Option<AMQPValue> {
    let new = text.parse::<Value>().ok();
    match (old, encode(old)) {
        (AMQPValue::ByteArray(_), _) => Some(AMQPValue::ByteArray(text.as_bytes().into())),
        (AMQPValue::Boolean(_), _) => Some(new?.as_bool()?.into()),
        (AMQPValue::LongLongInt(_), _) => Some(new?.as_i64()?.into()),
        (AMQPValue::FieldTable(_) | AMQPValue::LongString(_), _) => None,
        (_, Value::Object(typed)) => decode_typed(typed.keys().next()?, new.filter(Value::is_number)?, 1).ok(),
        _ => None,
    }
}

fn is_typed(object: &Map<String, Value>) -> bool {
    object.len() == 1 && object.keys().all(|key| key.starts_with('$'))
}

fn decode_table(table: impl IntoIterator<Item = (String, Value)>, depth: usize) -> Result<FieldTable, String> {
    let entry = |(name, value): (String, Value)| {
        let name = ShortString::try_new(name).map_err(|_| "(name): longer than 255 bytes")?;
        let value = decode(value, depth).map_err(|problem| format!("{name}: {problem}"))?;
        Ok((name, value))
    };
    Ok(Headers(table.into_iter().map(entry).collect::<Result<_, String>>()?).take())
}

fn decode(value: Value, depth: usize) -> Result<AMQPValue, String> {
    if depth > MAX_FIELD_NESTING {
        return Err(format!("nested more than {MAX_FIELD_NESTING} deep"));
    }
    Ok(match value {
        Value::Null => AMQPValue::Void,
        Value::Bool(value) => AMQPValue::Boolean(value),
        Value::String(text) => AMQPValue::LongString(text.into()),
        Value::Number(number) => match (number.as_i64(), number.as_f64()) {
            (Some(number), _) => AMQPValue::LongLongInt(number),
            (_, Some(number)) if number.abs() < i64::MAX as f64 => AMQPValue::Double(number),
            _ => return Err("too large for a 64-bit integer; write it as text, or as {\"$f64\": \"...\"}".into()),
        },
        Value::Array(values) => {
            let values = values.into_iter().map(|value| decode(value, depth + 1));
            AMQPValue::FieldArray(values.collect::<Result<Vec<_>, _>>()?.into())
        }
        Value::Object(object) if is_typed(&object) => {
            let (kind, value) = object.into_iter().next().expect("it has one key");
            decode_typed(&kind, value, depth)?
        }
        Value::Object(table) => AMQPValue::FieldTable(decode_table(table, depth + 1)?),
    })
}

fn decode_typed(kind: &str, value: Value, depth: usize) -> Result<AMQPValue, String> {
    fn read<T: DeserializeOwned>(value: Value) -> Result<T, String> {
        serde_json::from_value(value).map_err(|error| error.to_string())
    }
    fn real<T: FromStr>(value: Value) -> Result<T, String> {
        value.as_str().map_or_else(|| value.to_string().parse(), str::parse).map_err(|_| "not a number".into())
    }
    let bytes = |value| BASE64_STANDARD.decode(read::<String>(value)?).map_err(|error| format!("not base64: {error}"));
    Ok(match kind {
        "$string" => AMQPValue::LongString(bytes(value)?.into()),
        "$bytes" => AMQPValue::ByteArray(bytes(value)?.into()),
        "$i8" => AMQPValue::ShortShortInt(read(value)?),
        "$u8" => AMQPValue::ShortShortUInt(read(value)?),
        "$i16" => AMQPValue::ShortInt(read(value)?),
        "$u16" => AMQPValue::ShortUInt(read(value)?),
        "$i32" => AMQPValue::LongInt(read(value)?),
        "$u32" => AMQPValue::LongUInt(read(value)?),
        "$timestamp" => AMQPValue::Timestamp(read(value)?),
        "$f32" => AMQPValue::Float(real(value)?),
        "$f64" => AMQPValue::Double(real(value)?),
        "$decimal" => AMQPValue::DecimalValue(read::<DecimalValue>(value)?),
        "$table" => AMQPValue::FieldTable(decode_table([read(value)?], depth + 1)?),
        _ => return Err(format!("unknown type {kind:?}")),
    })
}
