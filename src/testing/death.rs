//! What RabbitMQ writes on a message that it dead-letters.

use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable};

use super::Version;
use super::queue::Stored;
use crate::header::{Headers, Lookup};

/// Adds to the message's `x-death`, and takes its expiration off. `time` is in Unix seconds.
pub(super) fn record(message: &mut Stored, queue: &str, reason: &str, time: u64, version: Version) {
    let envelope = &mut message.envelope;
    let properties = &envelope.properties;
    // Since 4.0 the broker pays no heed to an `x-death` that a client has published.
    let earlier = properties.tables("x-death").filter(|_| message.dead_lettered || version == Version::V3_13);
    let same = |death: &&FieldTable| death.text("queue") == Some(queue) && death.text("reason") == Some(reason);
    let (again, others): (Vec<_>, Vec<_>) = earlier.partition(same);

    let mut death = Headers::default();
    let keys = vec![AMQPValue::LongString(envelope.routing_key.as_str().into())];
    death.set_text("queue", queue).set_text("reason", reason).set("time", AMQPValue::Timestamp(time));
    death.set_count("count", again.first().and_then(|death| death.count("count")).unwrap_or(0).saturating_add(1));
    death.set_text("exchange", envelope.exchange.as_str()).set("routing-keys", AMQPValue::FieldArray(keys.into()));
    if let Some(expiration) = properties.expiration() {
        death.set_text("original-expiration", expiration.as_str());
    }

    let mut headers = Headers::of(properties);
    let first = (again.is_empty() && others.is_empty()).then_some("first");
    for which in first.into_iter().chain(["last"]) {
        for (field, value) in [("queue", queue), ("reason", reason), ("exchange", envelope.exchange.as_str())] {
            headers.set_text(&format!("x-{which}-death-{field}"), value);
        }
    }
    let deaths = [death.take()].into_iter().chain(others.into_iter().cloned()).map(AMQPValue::FieldTable);
    headers.set("x-death", AMQPValue::FieldArray(Vec::from_iter(deaths).into()));
    envelope.properties = without_expiration(properties).with_headers(headers.take());
    message.dead_lettered = true;
}

/// Whether the message has died in `queue` before, with no client's reject since. The broker does not send it back.
pub(super) fn is_cycle(message: &Stored, queue: &str) -> bool {
    let deaths = message.envelope.properties.tables("x-death");
    deaths.take_while(|death| death.text("reason") != Some("rejected")).any(|death| death.text("queue") == Some(queue))
}

/// lapin cannot unset a property, but its serde form can.
fn without_expiration(properties: &BasicProperties) -> BasicProperties {
    let mut fields = serde_json::json!(properties.clone().with_headers(FieldTable::default()));
    fields["expiration"].take();
    serde_json::from_value(fields).expect("the properties were just serialised")
}
