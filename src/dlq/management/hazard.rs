//! Which settings of a queue can lose its messages, or hold them up.

use std::time::Duration;

use super::vhost::{Settings, Source};
use crate::dlq::Health;
use crate::topology::Destination;

/// A shorter TTL gives nobody time to look, so it is not taken for retention.
const LEAST_RETENTION: i64 = 24 * 60 * 60 * 1000;

/// What a queue is for.
#[derive(Clone, Copy)]
pub(super) struct Role {
    pub to: Destination,
    pub guarded: bool,
    pub ordered: bool,
    /// The guard was told to drop what it cannot handle, so it has nowhere to dead-letter to.
    pub drops: bool,
    /// The queue's policy is for DLQs alone, so a TTL in it is meant for them.
    pub own_policy: bool,
}

#[derive(Debug)]
pub(super) struct Hazard<'a> {
    /// The setting that it is about.
    pub key: &'static str,
    pub health: Health,
    pub note: String,
    pub source: Source<'a>,
}

/// Why a look would harm a queue, if it would.
pub(super) fn of_a_look(settings: &Settings<'_>) -> Option<String> {
    let limit = settings.delivery_limit().map(|(limit, source)| {
        format!(
            "{source} gives it a delivery limit of {limit}; each look uses up one, and the last removes the messages"
        )
    });
    limit.or_else(|| {
        hides(settings).map(|source| format!("{source} sets `delayed-retry`, which hides the messages after each look"))
    })
}

/// The retention of a DLQ: a TTL that is long, and meant for it.
pub(super) fn retention<'a>(settings: &Settings<'a>, role: Role) -> Option<(i64, Source<'a>)> {
    let meant =
        |source: &Source<'_>| *source == Source::Argument || (role.own_policy && matches!(source, Source::Policy(_)));
    let ttl = settings.limit("message-ttl").filter(|(ttl, source)| *ttl >= LEAST_RETENTION && meant(source));
    ttl.filter(|_| role.to == Destination::DeadLetters)
}

pub(super) fn of_queue<'a>(settings: &Settings<'a>, role: Role) -> Vec<Hazard<'a>> {
    let mut hazards = Vec::new();
    let mut add = |key, health, source, note: String| hazards.push(Hazard { key, health, note, source });
    let (is_dlq, is_work) = (role.to == Destination::DeadLetters, role.to == Destination::Work);
    let unsafe_dlx = unsafe_dlx(settings, role);
    // What becomes of a message that the broker takes out of this queue.
    let (health, fate) = match &unsafe_dlx {
        Some(problem) => (Health::Critical, format!("and {problem}")),
        None if is_work && !role.ordered => (Health::Ok, "which are dead-lettered".into()),
        None if is_work => (Health::Warning, "which are dead-lettered, and passed by later ones of their key".into()),
        None => (Health::Warning, "which are dead-lettered early".into()),
    };

    if let Some((time, source)) = settings.limit("expires") {
        add(
            "expires",
            Health::Critical,
            source,
            format!("{source} deletes it, with its messages, after {} with no consumer", span(time)),
        );
    }
    match (settings.limit("message-ttl"), retention(settings, role), role.to) {
        (_, Some((ttl, source)), _) => {
            add("message-ttl", Health::Ok, source, format!("retention: {source} keeps dead letters for {}", span(ttl)))
        }
        (Some((_, Source::Argument)), _, Destination::Delay(_)) => {
            if let Some(problem) = &unsafe_dlx {
                let source = settings.text("overflow").map_or(Source::Default, |(_, source)| source);
                add("overflow", health, source, format!("retries can be lost on their way back, as {problem}"));
            }
        }
        (Some((ttl, source)), ..) => {
            add("message-ttl", health, source, format!("{source} removes messages after {}, {fate}", span(ttl)))
        }
        (None, ..) => {}
    }
    let overflow = settings.text("overflow");
    for (key, unit) in [("max-length", "messages"), ("max-length-bytes", "bytes")] {
        match (settings.limit(key), overflow) {
            (Some((most, source)), Some(("reject-publish" | "reject-publish-dlx", _))) => {
                let full =
                    unit == "messages" && settings.queue.messages_ready.is_some_and(|ready| i64::from(ready) >= most);
                let (health, state) =
                    if full { (Health::Warning, "is full, and refuses more") } else { (Health::Ok, "refuses more") };
                add(key, health, source, format!("{source} limits it to {most} {unit}; then it {state}"));
            }
            (Some((most, limit)), _) => {
                let source = overflow.map_or(Source::Default, |(_, source)| source);
                add(key, health, source, format!("{limit} removes the oldest messages past {most} {unit}, {fate}"));
            }
            (None, _) => {}
        }
    }
    match settings.delivery_limit() {
        // This is the backstop.
        Some(_) if health == Health::Ok => {}
        // Nothing is lost there until someone looks, and the CLI refuses to.
        Some((_, source)) if !role.guarded => {
            add("delivery-limit", Health::Warning, source, of_a_look(settings).unwrap_or_default())
        }
        Some((limit, source)) => add(
            "delivery-limit",
            health,
            source,
            format!("{source} removes messages that were put back {limit} times, {fate}"),
        ),
        None => {}
    }
    if let Some(source) =
        hides(settings).filter(|_| !matches!(role.to, Destination::Delay(_)) && (!is_work || role.ordered))
    {
        let health = if is_dlq { Health::Warning } else { Health::Critical };
        add(
            "delayed-retry",
            health,
            source,
            format!("{source} sets `delayed-retry`, which hides what a reader has put back"),
        );
    }
    let lacks = overflow.is_none() || (!is_dlq && !role.drops && settings.text("dead-letter-exchange").is_none());
    if lacks && role.guarded && !is_work && hazards.iter().all(|hazard| hazard.health != Health::Critical) {
        let note = "has no protection from a length limit or a TTL, as queues of format 1 do not";
        hazards.push(Hazard { key: "format", health: Health::Warning, note: note.into(), source: Source::Default });
    }
    hazards
}

/// Why a message that the broker dead-letters from this queue may be lost.
fn unsafe_dlx(settings: &Settings<'_>, role: Role) -> Option<String> {
    let Some((exchange, _)) = settings.text("dead-letter-exchange") else {
        return Some("it has no dead-letter exchange, so they are discarded".into());
    };
    if settings.dead_letters_to().is_empty() {
        return Some(format!("its dead-letter exchange {exchange:?} leads to no other queue"));
    }
    if role.to == Destination::Work && cycles(settings) {
        return Some(format!(
            "its dead-letter exchange {exchange:?} leads back to it, a cycle that the broker discards"
        ));
    }
    // A classic queue has no safer way.
    let confirmed = settings.is("dead-letter-strategy", "at-least-once") && settings.is("overflow", "reject-publish");
    (settings.queue.is_quorum() && !confirmed).then(|| {
        "it dead-letters with no confirm unless it has both `at-least-once` and `overflow: reject-publish`".into()
    })
}

/// Whether all that the queue dead-letters only waits, and then comes back.
pub(super) fn cycles(settings: &Settings<'_>) -> bool {
    settings.dead_letters_to().into_iter().all(|name| {
        let other = settings.vhost.queues.get(name).map(|queue| settings.vhost.settings(queue));
        other.is_some_and(|other| other.delays() && other.dead_letters_to().contains(settings.queue.name.as_str()))
    })
}

fn hides<'a>(settings: &Settings<'a>) -> Option<Source<'a>> {
    // A look closes its channel, which counts as a failure.
    let (_, source) = settings.text("delayed-retry-type").filter(|(kind, _)| matches!(*kind, "all" | "failed"))?;
    settings.limit("delayed-retry-min").filter(|(delay, _)| *delay > 0 && settings.queue.is_quorum()).map(|_| source)
}

fn span(millis: i64) -> String {
    const DAY: i64 = 24 * 60 * 60 * 1000;
    // Months and years have odd lengths.
    if millis >= DAY && millis % DAY == 0 {
        return format!("{}d", millis / DAY);
    }
    humantime::format_duration(Duration::from_millis(millis.unsigned_abs())).to_string()
}
