//! Tells an RPC caller that its request has failed for good, so that it need not wait for its time-out.

use lapin_poison_guard::lapin::BasicProperties;
use lapin_poison_guard::{Event, Outcome};

use super::publish::Publisher;

/// For `.on_event(move |event| answer_failure(publisher, event))`.
///
/// The hook runs at most once, so the caller still needs a time-out of its own.
pub async fn answer_failure(publisher: Publisher, event: Event) {
    let request = event.message.properties();
    let (Outcome::Quarantined { .. }, Some(reply_to)) = (&event.outcome, request.reply_to()) else { return };
    let mut reply = BasicProperties::default().with_type("error".into());
    if let Some(id) = request.correlation_id() {
        reply = reply.with_correlation_id(id.clone());
    }
    // The name, since the reason may say more than a caller should see.
    if let Err(error) = publisher.publish("", reply_to.as_str(), event.failure.name.as_bytes(), reply).await {
        tracing::warn!(%error, "the caller of a quarantined request was not told");
    }
}
