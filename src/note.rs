//! Notes: empty messages by which guards and operators tell a guard something. No handler sees one.

use std::time::Duration;

use lapin::BasicProperties;

use crate::broker::PERSISTENT;
use crate::header::{self, Headers};

/// Makes `key` of the ordered `queue` wait for the message with `token`.
pub(crate) fn marker(queue: &str, key: &str, token: u64) -> BasicProperties {
    note(queue, Headers::default().set_text(header::ORDER_KEY, key).set_text(header::ORDER_TOKEN, &token.to_string()))
}

/// Stops `key` from waiting for the message with `token`, or with no token for whichever it waits for. `by` is for
/// a person who finds the note.
pub(crate) fn release_note(queue: &str, key: &str, token: Option<&str>, by: &str) -> BasicProperties {
    let mut headers = Headers::default();
    headers.set_text(header::ORDER_KEY, key).set_text(header::ORDER_RELEASE, by);
    token.map(|token| headers.set_text(header::ORDER_TOKEN, token));
    note(queue, &mut headers)
}

/// Asks nothing of the guard that gets it, but its delivery shows that guard to be the active consumer.
pub(crate) fn wake_up(queue: &str) -> BasicProperties {
    note(queue, Headers::default().set_text(header::ORDER_RELEASE, ""))
}

/// Tells the guard that gets it of the broker's consumer time-out.
pub(crate) fn consumer_timeout(queue: &str, limit: Duration) -> BasicProperties {
    let mut headers = Headers::default();
    note(queue, headers.set_text(header::ORDER_RELEASE, "").set_count(header::CONSUMER_TIMEOUT_MS, limit.as_millis()))
}

fn note(queue: &str, headers: &mut Headers) -> BasicProperties {
    let headers = headers.set_text(header::ORIGINAL_QUEUE, queue).take();
    BasicProperties::default().with_delivery_mode(PERSISTENT).with_headers(headers)
}
