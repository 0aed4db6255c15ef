//! The one function that prepares a copy of a message, for a retry, the quarantine or a replay.

use lapin::BasicProperties;
use lapin::types::{AMQPValue, MAX_FIELD_NESTING, ShortString, is_sendable_short_string};

use crate::broker::PERSISTENT;
use crate::header::{self, Headers, Lookup};

/// Room for the frame's own fields, all the other properties at their longest, and the note of what was cut.
const RESERVED: usize = 64 + 10 * 256 + 512;
/// Room for the `x-death` headers that the broker adds later. Some of them quote names of up to 255 bytes.
const BROKER_ROOM: usize = 3072;
const LONGEST_NOTE: usize = 480;

/// The properties of a lasting copy of a message, with its headers changed by `edit`.
///
/// What the broker would act on again is taken off, and kept under `dlq-original-` names where an operator would
/// want it. What lapin could not send is mended, and what would not fit `frame_max` is cut: [`header::TRUNCATED`]
/// names both.
pub(crate) fn prepare(
    original: &BasicProperties,
    frame_max: usize,
    edit: impl FnOnce(&mut Headers),
) -> BasicProperties {
    let mut headers = Headers::of(original);
    disarm(original, &mut headers);
    edit(&mut headers);

    let mut changed = Vec::new();
    let (copy, slack) = plain(original, &mut changed);
    let unsendable = |(name, value): (&ShortString, &AMQPValue)| size_of_entry(name, value, 1).is_none();
    if headers.0.iter().any(unsendable) {
        changed.extend(headers.0.iter().filter(|entry| unsendable(*entry)).map(|(name, _)| name.to_string()));
        headers.0 = headers.0.iter().map(|(name, value)| (sendable(name), mend(value, 1))).collect();
    }
    // A `frame_max` of 0 means no limit.
    let frame_max = if frame_max == 0 { usize::MAX / 2 } else { frame_max };
    fit(&mut headers, (frame_max + slack).saturating_sub(RESERVED + BROKER_ROOM.min(frame_max / 4)), &mut changed);
    if !changed.is_empty() {
        let earlier = headers.text(header::TRUNCATED).map(str::to_owned);
        let note = earlier.into_iter().chain(changed).collect::<Vec<_>>().join(", ").replace('\0', "\u{fffd}");
        headers.set_text(header::TRUNCATED, &note[..note.floor_char_boundary(LONGEST_NOTE)]);
    }
    copy.with_delivery_mode(PERSISTENT).with_headers(headers.take())
}

/// The properties of one of the guard's own copies, with what the guard had to change put back.
///
/// The broker vouches only for the `user_id` that a message was published with. So the header that names the first
/// sender is believed on a copy that `signer`, the guard's user, published, and on no other.
pub(crate) fn restore(mut copy: BasicProperties, signer: Option<&str>) -> BasicProperties {
    let short = |copy: &BasicProperties, name| copy.text(name).map(ShortString::truncated);
    if let Some(priority) = copy.count(header::ORIGINAL_PRIORITY).and_then(|priority| priority.try_into().ok()) {
        copy = copy.with_priority(priority);
    }
    let handed_back = copy.expiration().is_some() && copy.value(header::EXPIRES_AT).is_some();
    if let Some(expiration) = short(&copy, header::ORIGINAL_EXPIRATION).filter(|_| handed_back) {
        copy = copy.with_expiration(expiration);
    }
    match copy.user_id().as_ref().zip(short(&copy, header::ORIGINAL_USER_ID)) {
        None => copy,
        Some((publisher, sender)) if Some(publisher.as_str()) == signer => copy.with_user_id(sender),
        // Another replica's or an operator's name would pass for the sender's. lapin cannot unset a property.
        Some(_) => {
            let unsigned = plain(&copy, &mut Vec::new()).0.with_headers(copy.headers().clone().unwrap_or_default());
            let unsigned = copy.delivery_mode().iter().fold(unsigned, |all, mode| all.with_delivery_mode(*mode));
            copy.expiration().iter().cloned().fold(unsigned, BasicProperties::with_expiration)
        }
    }
}

/// The properties that the broker does not act on, and the bytes by which they fall short of their longest. Those that
/// lapin could not send are mended, and added to `changed`.
fn plain(original: &BasicProperties, changed: &mut Vec<String>) -> (BasicProperties, usize) {
    type Setter = fn(BasicProperties, ShortString) -> BasicProperties;
    let texts: [(&str, &Option<ShortString>, Setter); 8] = [
        ("content_type", original.content_type(), BasicProperties::with_content_type),
        ("content_encoding", original.content_encoding(), BasicProperties::with_content_encoding),
        ("correlation_id", original.correlation_id(), BasicProperties::with_correlation_id),
        ("reply_to", original.reply_to(), BasicProperties::with_reply_to),
        ("message_id", original.message_id(), BasicProperties::with_message_id),
        ("type", original.kind(), BasicProperties::with_type),
        ("app_id", original.app_id(), BasicProperties::with_app_id),
        ("cluster_id", original.cluster_id(), BasicProperties::with_cluster_id),
    ];
    let mut copy = BasicProperties::default();
    let mut slack = 10 * 256;
    for (name, text, set) in texts {
        let Some(text) = text else { continue };
        if !is_sendable_short_string(text.as_str()) {
            changed.push(name.to_owned());
        }
        let text = sendable(text);
        slack -= 1 + text.len();
        copy = set(copy, text);
    }
    if let Some(priority) = *original.priority() {
        copy = copy.with_priority(priority);
    }
    if let Some(timestamp) = *original.timestamp() {
        copy = copy.with_timestamp(timestamp);
    }
    (copy, slack)
}

/// Takes off what would expire the copy, route it elsewhere, close the channel or look like a dead-letter cycle.
fn disarm(original: &BasicProperties, headers: &mut Headers) {
    for (name, text) in
        [(header::ORIGINAL_EXPIRATION, original.expiration()), (header::ORIGINAL_USER_ID, original.user_id())]
    {
        if let Some(text) = text {
            headers.set_text(name, text.as_str());
        }
    }
    if let Some(keys) = headers.remove("CC") {
        headers.set(header::ORIGINAL_CC, keys);
    }
    // Leaving one of the guard's delay queues is no news to an operator.
    let waited = |death: &lapin::types::FieldTable| {
        death.text("reason") == Some("expired") && death.text("exchange").is_some_and(|name| name.ends_with(".guard"))
    };
    let deaths = original.tables(header::DEATH).filter(|death| !waited(death));
    let deaths: Vec<_> = deaths.cloned().map(AMQPValue::FieldTable).collect();
    if !deaths.is_empty() {
        headers.set(header::ORIGINAL_DEATHS, AMQPValue::FieldArray(deaths.into()));
    }
    headers.0.retain(|name, _| !header::is_brokers(name.as_str()));
}

/// Cuts the failure's detail, then the largest headers, and the guard's own last.
fn fit(headers: &mut Headers, room: usize, changed: &mut Vec<String>) {
    let size = |(name, value): (&ShortString, &AMQPValue)| size_of_entry(name, value, 1).unwrap_or(0);
    let mut excess = headers.0.iter().map(size).sum::<usize>().saturating_sub(room);
    if excess == 0 {
        return;
    }
    let mut victims: Vec<_> = headers.0.iter().map(|entry| (entry.0.clone(), size(entry))).collect();
    victims.sort_by_key(|(name, size)| {
        let name = name.as_str();
        let vital = *size < 2400 && (name.starts_with("dlq-") || matches!(name, header::RETRY_COUNT | "traceparent"));
        (name != header::FAILURE_DETAIL, vital, std::cmp::Reverse(*size))
    });
    for (name, size) in victims {
        if let Some(shorter) = shorten(headers, name.as_str(), excess) {
            headers.set(name.as_str(), shorter);
            excess = 0;
        } else {
            headers.remove(name.as_str());
            excess = excess.saturating_sub(size);
        }
        changed.push(name.into());
        if excess == 0 {
            break;
        }
    }
}

/// A header's text or bytes without the last `excess` bytes, if it has more than that.
fn shorten(headers: &Headers, name: &str, excess: usize) -> Option<AMQPValue> {
    if let AMQPValue::ByteArray(bytes) = headers.value(name)? {
        return Some(AMQPValue::ByteArray(bytes.as_slice()[..bytes.len().checked_sub(excess)?].into()));
    }
    let text = headers.text(name)?;
    Some(AMQPValue::LongString(text[..text.floor_char_boundary(text.len().checked_sub(excess)?)].into()))
}

/// The bytes that a table entry takes on the wire, or `None` if lapin cannot send it.
fn size_of_entry(name: &ShortString, value: &AMQPValue, depth: usize) -> Option<usize> {
    Some(is_sendable_short_string(name.as_str()).then_some(1 + name.len())? + size_of_value(value, depth)?)
}

fn size_of_value(value: &AMQPValue, depth: usize) -> Option<usize> {
    let content = match value {
        AMQPValue::ShortString(_) => return None,
        AMQPValue::FieldTable(_) | AMQPValue::FieldArray(_) if depth >= MAX_FIELD_NESTING => return None,
        AMQPValue::FieldTable(table) => {
            4 + table.into_iter().map(|(name, value)| size_of_entry(name, value, depth + 1)).sum::<Option<usize>>()?
        }
        AMQPValue::FieldArray(array) => {
            4 + array.into_iter().map(|value| size_of_value(value, depth + 1)).sum::<Option<usize>>()?
        }
        AMQPValue::LongString(text) => 4 + text.len(),
        AMQPValue::ByteArray(bytes) => 4 + bytes.len(),
        AMQPValue::Void => 0,
        AMQPValue::Boolean(_) | AMQPValue::ShortShortInt(_) | AMQPValue::ShortShortUInt(_) => 1,
        AMQPValue::ShortInt(_) | AMQPValue::ShortUInt(_) => 2,
        AMQPValue::LongInt(_) | AMQPValue::LongUInt(_) | AMQPValue::Float(_) => 4,
        AMQPValue::DecimalValue(_) => 5,
        AMQPValue::LongLongInt(_) | AMQPValue::Double(_) | AMQPValue::Timestamp(_) => 8,
    };
    Some(1 + content)
}

fn mend(value: &AMQPValue, depth: usize) -> AMQPValue {
    match value {
        AMQPValue::ShortString(text) => AMQPValue::LongString(text.as_str().into()),
        AMQPValue::FieldTable(_) | AMQPValue::FieldArray(_) if depth >= MAX_FIELD_NESTING => AMQPValue::Void,
        AMQPValue::FieldTable(table) => {
            let entries = table.into_iter().map(|(name, value)| (sendable(name), mend(value, depth + 1)));
            AMQPValue::FieldTable(Headers(entries.collect()).take())
        }
        AMQPValue::FieldArray(array) => {
            AMQPValue::FieldArray(array.into_iter().map(|value| mend(value, depth + 1)).collect::<Vec<_>>().into())
        }
        other => other.clone(),
    }
}

/// lapin reads a NUL in a short string, but refuses to write one.
fn sendable(text: &ShortString) -> ShortString {
    ShortString::truncated(text.as_str().replace('\0', "\u{fffd}"))
}

#[cfg(test)]
mod tests;
