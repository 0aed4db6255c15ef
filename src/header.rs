//! The names of the headers, and tolerant readers for their values. docs/format.md describes each.

use std::collections::BTreeMap;

use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable, ShortString};

pub(crate) const DELIVERY_COUNT: &str = "x-delivery-count";
pub(crate) const ACQUIRED_COUNT: &str = "x-acquired-count";
pub(crate) const RETRY_COUNT: &str = "x-retry-count";
pub(crate) const DEATH: &str = "x-death";

pub(crate) const ORIGINAL_EXCHANGE: &str = "dlq-original-exchange";
pub(crate) const ORIGINAL_ROUTING_KEY: &str = "dlq-original-routing-key";
pub(crate) const ORIGINAL_QUEUE: &str = "dlq-original-queue";
pub(crate) const ORIGINAL_EXPIRATION: &str = "dlq-original-expiration";
pub(crate) const ORIGINAL_USER_ID: &str = "dlq-original-user-id";
pub(crate) const ORIGINAL_PRIORITY: &str = "dlq-original-priority";
pub(crate) const ORIGINAL_CC: &str = "dlq-original-cc";
pub(crate) const ORIGINAL_DEATHS: &str = "dlq-original-deaths";
/// Present only if it is not `<original queue>.guard`.
pub(crate) const GUARD_EXCHANGE: &str = "dlq-guard-exchange";
pub(crate) const TRUNCATED: &str = "dlq-truncated";
pub(crate) const FIRST_FAILURE_AT: &str = "dlq-first-failure-at";

pub(crate) const ID: &str = "dlq-id";
pub(crate) const CAUSE: &str = "dlq-cause";
pub(crate) const CLASSIFICATION: &str = "dlq-classification";
pub(crate) const EXCEPTION_CLASS: &str = "dlq-exception-class";
pub(crate) const FAILURE_REASON: &str = "dlq-failure-reason";
pub(crate) const FAILURE_DETAIL: &str = "dlq-failure-detail";
pub(crate) const ATTEMPTS: &str = "dlq-attempts";
pub(crate) const LAST_FAILURE_AT: &str = "dlq-last-failure-at";
pub(crate) const CONSUMER_VERSION: &str = "dlq-consumer-version";
pub(crate) const CONSUMER_HOST: &str = "dlq-consumer-host";

/// What only a quarantined copy carries.
pub(crate) const DIAGNOSTICS: [&str; 10] = [
    ID,
    CAUSE,
    CLASSIFICATION,
    EXCEPTION_CLASS,
    FAILURE_REASON,
    FAILURE_DETAIL,
    ATTEMPTS,
    LAST_FAILURE_AT,
    CONSUMER_VERSION,
    CONSUMER_HOST,
];

/// What remains of a wait that is longer than the longest delay queue.
pub(crate) const WAIT_MS: &str = "dlq-wait-ms";
/// On a condemned message that waits in the work queue because the DLQ would not take it.
pub(crate) const PENDING: &str = "dlq-pending";

/// When the message's `expiration` runs out, in Unix milliseconds.
pub(crate) const EXPIRES_AT: &str = "dlq-expires-at";
/// How long the handler has had the message wait so far.
pub(crate) const SNOOZED_MS: &str = "dlq-snoozed-ms";

/// How many deliveries in a row were never settled.
pub(crate) const STRIKES: &str = "dlq-strikes";
/// A UUID v7 that a suspect keeps from copy to copy. It also tells since when it waits.
pub(crate) const SUSPECT_ID: &str = "dlq-suspect-id";
/// On a suspect that is about to run with nothing beside it. If that copy is redelivered, it is quarantined.
pub(crate) const LAST_CHANCE: &str = "dlq-last-chance";
/// On a note that tells the next guard of the broker's consumer time-out.
pub(crate) const CONSUMER_TIMEOUT_MS: &str = "dlq-consumer-timeout-ms";

/// The key of an ordered message that holds up the later ones.
pub(crate) const ORDER_KEY: &str = "dlq-order-key";
/// Tells the message that its key waits for from a duplicate of it.
pub(crate) const ORDER_TOKEN: &str = "dlq-order-token";
/// Where a parked message stands among the others.
pub(crate) const ORDER_POSITION: &str = "dlq-order-position";
/// On a parked message that may follow a gap: the position of the one that shows its batch to be whole.
pub(crate) const ORDER_LAST: &str = "dlq-order-last";
/// On a note that frees a key, in place of the message that it waits for.
pub(crate) const ORDER_RELEASE: &str = "dlq-order-release";

/// What a copy never inherits from the message that it is made of.
pub(crate) const OF_ONE_COPY: [&str; 15] = [
    ORIGINAL_PRIORITY,
    EXPIRES_AT,
    SNOOZED_MS,
    STRIKES,
    SUSPECT_ID,
    LAST_CHANCE,
    RETRY_COUNT,
    WAIT_MS,
    PENDING,
    GUARD_EXCHANGE,
    ORDER_KEY,
    ORDER_TOKEN,
    ORDER_POSITION,
    ORDER_LAST,
    ORDER_RELEASE,
];

/// Whether the broker writes this header, or acts on it, so that no copy may have it.
pub(crate) fn is_brokers(name: &str) -> bool {
    matches!(name, "CC" | "BCC" | ACQUIRED_COUNT | DEATH | DELIVERY_COUNT)
        || name.starts_with("x-first-death-")
        || name.starts_with("x-last-death-")
}

/// Reads headers by name. A value of the wrong type reads as absent.
pub(crate) trait Lookup {
    fn value(&self, name: &str) -> Option<&AMQPValue>;

    fn text(&self, name: &str) -> Option<&str> {
        match self.value(name)? {
            AMQPValue::LongString(text) => str::from_utf8(text.as_bytes()).ok(),
            AMQPValue::ShortString(text) => Some(text.as_str()),
            AMQPValue::ByteArray(bytes) => str::from_utf8(bytes.as_slice()).ok(),
            _ => None,
        }
    }

    /// A number that is not negative, of any width or as text.
    fn count(&self, name: &str) -> Option<u64> {
        let real = |number: f64| (number.is_finite() && number >= 0.0).then_some(number as u64);
        match *self.value(name)? {
            AMQPValue::ShortShortInt(number) => number.try_into().ok(),
            AMQPValue::ShortInt(number) => number.try_into().ok(),
            AMQPValue::LongInt(number) => number.try_into().ok(),
            AMQPValue::LongLongInt(number) => number.try_into().ok(),
            AMQPValue::ShortShortUInt(number) => Some(number.into()),
            AMQPValue::ShortUInt(number) => Some(number.into()),
            AMQPValue::LongUInt(number) => Some(number.into()),
            AMQPValue::Timestamp(number) => Some(number),
            AMQPValue::Float(number) => real(number.into()),
            AMQPValue::Double(number) => real(number),
            AMQPValue::DecimalValue(decimal) => real(f64::from(decimal.value) / 10f64.powi(decimal.scale.into())),
            _ => real(self.text(name)?.trim().parse().ok()?),
        }
    }

    /// The tables in an array such as `x-death`.
    fn tables(&self, name: &str) -> impl Iterator<Item = &FieldTable> {
        let array = self.value(name).and_then(AMQPValue::as_array);
        array.into_iter().flatten().filter_map(AMQPValue::as_field_table)
    }
}

impl Lookup for FieldTable {
    fn value(&self, name: &str) -> Option<&AMQPValue> {
        self.inner().get(name)
    }
}

impl Lookup for BasicProperties {
    fn value(&self, name: &str) -> Option<&AMQPValue> {
        self.headers().as_ref()?.value(name)
    }
}

/// A table under construction. lapin's own cannot have an entry removed.
#[derive(Clone, Debug, Default)]
pub(crate) struct Headers(pub BTreeMap<ShortString, AMQPValue>);

impl Headers {
    pub fn of(properties: &BasicProperties) -> Self {
        Self(properties.headers().as_ref().map(|table| table.inner().clone()).unwrap_or_default())
    }

    pub fn set(&mut self, name: &str, value: AMQPValue) -> &mut Self {
        self.0.insert(name.into(), value);
        self
    }

    pub fn set_text(&mut self, name: &str, text: &str) -> &mut Self {
        self.set(name, AMQPValue::LongString(text.into()))
    }

    pub fn set_count(&mut self, name: &str, count: impl TryInto<i64>) -> &mut Self {
        self.set(name, AMQPValue::LongLongInt(count.try_into().unwrap_or(i64::MAX)))
    }

    pub fn remove(&mut self, name: &str) -> Option<AMQPValue> {
        self.0.remove(name)
    }

    pub fn take(&mut self) -> FieldTable {
        std::mem::take(&mut self.0).into()
    }
}

impl Lookup for Headers {
    fn value(&self, name: &str) -> Option<&AMQPValue> {
        self.0.get(name)
    }
}

/// Now, as the headers give times.
pub(crate) fn unix_time() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

#[cfg(test)]
mod tests {
    use lapin::types::DecimalValue;

    use super::*;
    use crate::support::{table, text};

    #[test]
    fn a_count_is_read_from_any_form_that_has_one_and_the_rest_read_as_absent() {
        let count = |value| table([("count", value)]).count("count");
        let decimal = |scale, value| AMQPValue::DecimalValue(DecimalValue { scale, value });
        let integers = [7_i8.into(), 7_u8.into(), 7_i16.into(), 7_u16.into(), 7.into(), 7_u32.into(), 7_i64.into()];
        let others = [AMQPValue::Timestamp(7), 7_f32.into(), 7.9_f64.into(), decimal(1, 70), text(" 7\n")];
        for value in integers.into_iter().chain(others).chain([AMQPValue::ByteArray(b"7"[..].into())]) {
            assert_eq!(count(value.clone()), Some(7), "{value:?}");
        }
        let negative = [(-1_i8).into(), (-1_i16).into(), (-1).into(), i64::MIN.into(), (-0.5).into(), text("-1")];
        let junk = [f64::NAN.into(), text("1e999"), text(""), AMQPValue::LongString(vec![0xff].into()), true.into()];
        for value in negative.into_iter().chain(junk) {
            assert_eq!(count(value.clone()), None, "{value:?}");
        }
        assert_eq!([f64::MAX.into(), decimal(u8::MAX, u32::MAX)].map(count), [Some(u64::MAX), Some(0)]);
    }
}
