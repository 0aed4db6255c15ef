//! One message: why it failed, then its body, its headers and its history.

use std::time::Duration;

use maud::{Markup, html};
use serde_json::Value;

use super::frame::look_page;
use super::parts::{self, ago, brief, counted, empty, lines, number, post, size, time};
use super::{Answer, Visit, audit, blocking};
use crate::dlq::snapshot::Snapshot;
use crate::dlq::{Action, Entry, Uuid, format_body};
use crate::header::{self, Lookup};
use crate::ui::params::Params;
use crate::ui::problem::Problem;

/// A browser lays out more than this slowly, and nobody reads it.
const SHOWN_BYTES: usize = 64 << 10;
/// Where this crate and other libraries put a backtrace.
const BACKTRACES: [&str; 6] = [
    header::FAILURE_DETAIL,
    "NServiceBus.ExceptionInfo.StackTrace",
    "MT-Fault-StackTrace",
    "x-exception-stacktrace",
    "exception-stack",
    "rbs2-error-details",
];

fn id(params: &Params) -> Result<Uuid, Problem> {
    params.parsed("id", "a message's id")?.ok_or_else(|| Problem::bad_input("“id” is missing."))
}

/// The whole message that the field `id` names.
pub fn find(snapshot: &Snapshot, params: &Params) -> Result<Entry, Problem> {
    let id = id(params)?;
    let position = snapshot.messages().iter().position(|stored| stored.entry.id == id);
    let missing = || Problem::not_found("This message is not in the queue, as it was last seen.");
    Ok(snapshot.load(position.ok_or_else(missing)?)?)
}

pub async fn show(visit: Visit) -> Answer {
    let queue = visit.queue().await?;
    let (look, trail) = tokio::join!(queue.look(), queue.audit(Duration::MAX));
    blocking(move || {
        let id = id(&visit.params)?;
        let actions = trail.value.iter().flat_map(|actions| actions.iter());
        let actions: Vec<_> = actions.filter(|action| action.messages.contains(&id)).collect();
        let found = look.value.as_deref().map(|snapshot| find(snapshot, &visit.params));
        let content = html! {
            @match &found {
                Some(Ok(entry)) => {
                    (failure(&visit, entry))
                    (body(&visit, entry))
                    div.pair {
                        (table("Headers", fields(entry, "headers")))
                        div.stack {
                            (table("Properties", fields(entry, "properties")))
                            (history(Some(entry), &actions, trail.problem.as_ref()))
                        }
                    }
                }
                Some(Err(problem)) => {
                    (empty(&problem.text, html! { "It was replayed or discarded, or it arrived after this look. A \
                        message that fails again gets a new id." }))
                    @if !actions.is_empty() { (history(None, &actions, None)) }
                }
                None => {}
            }
        };
        let page = look_page(&visit, &queue, &look, "message", content).live(trail.loading);
        Ok(page.status(found.and_then(Result::err).as_ref()).respond(&visit))
    })
    .await
}

fn failure(visit: &Visit, entry: &Entry) -> Markup {
    let dlq = Params::of(visit.params.text("dlq"));
    let this = dlq.with("id", entry.id);
    let backtrace = BACKTRACES.into_iter().find_map(|name| entry.properties().text(name));
    let facts = [
        ("Queue", entry.queue.as_deref(), Some("from-queue")),
        ("Exchange", Some(entry.exchange.as_str()), None),
        ("Routing key", Some(entry.routing_key.as_str()), Some("routing-key")),
        ("Consumer version", entry.consumer_version.as_deref(), Some("consumer-version")),
        ("Host", entry.properties().text(header::CONSUMER_HOST), None),
    ];
    html! {
        section.card #failure {
            header.row.toolbar {
                h2.grow {
                    a href=(dlq.narrowed("class", entry.error_name.as_deref()).link("failures")) {
                        (parts::class(entry.error_name.as_deref()))
                    }
                    " " (parts::cause(&entry.cause))
                }
                @if visit.may_change() {
                    (post(&this.with("action", "replay").link("preview"), "Replay…", ""))
                    a.button href=(this.link("edit")) { "Edit…" }
                    (post(&this.with("action", "discard").link("preview"), "Discard…", ""))
                }
                a.button href=(this.link("export")) { "Export" }
            }
            div.stack {
                p.reason { (lines(entry.reason.as_deref().unwrap_or("No reason was recorded."))) }
                @if let Some(key) = &entry.parked_key {
                    p.notice.warn {
                        "Later messages of the key " b { (brief(key)) } " wait until this one succeeds or is discarded."
                    }
                }
                @if let Some(backtrace) = backtrace.filter(|text| Some(*text) != entry.reason.as_deref()) {
                    details open {
                        summary.small { "Detail and backtrace" } pre.code tabindex="0" { (lines(backtrace)) }
                    }
                }
                dl.facts {
                    div { dt { "Failed" } dd { (time(entry.failed_at)) } }
                    @if let Some(attempts) = entry.attempts { div { dt { "Attempts" } dd { (number(attempts)) } } }
                    @for (label, value, field) in facts {
                        @if let Some(value) = value.filter(|value| !value.is_empty()) {
                            div { dt { (label) } dd {
                                @match field {
                                    Some(field) => a href=(dlq.with(field, value).link("failures")) { (brief(value)) },
                                    None => (brief(value)),
                                }
                            } }
                        }
                    }
                    div { dt { "Id" } dd.mono { (entry.id) } }
                }
            }
        }
    }
}

fn body(visit: &Visit, entry: &Entry) -> Markup {
    let content = entry.content();
    let text = format_body(&content, SHOWN_BYTES);
    html! {
        section.card #body {
            header.row {
                h2 { "Body" }
                span.grow.muted.small {
                    (size(content.len()))
                    @if *content != *entry.body() { ", decoded from " (size(entry.body().len())) }
                    @if content.len() > SHOWN_BYTES { ", of which the first " (size(SHOWN_BYTES)) " are shown" }
                }
                a.button.slim href=(Params::of(visit.params.text("dlq")).with("id", entry.id).link("body")) {
                    "Download"
                }
            }
            @if !text.is_empty() { pre.code.hex[text.starts_with("00000000  ")] tabindex="0" { (text) } }
        }
    }
}

/// The properties and the headers, each as a name and a text.
pub fn fields(entry: &Entry, section: &str) -> Vec<(String, String)> {
    let Value::Object(fields) = entry.head_to_json()[section].take() else { return Vec::new() };
    let text = |value| if let Value::String(text) = value { text } else { value.to_string() };
    fields.into_iter().map(|(name, value)| (name, text(value))).collect()
}

fn table(title: &str, mut fields: Vec<(String, String)>) -> Markup {
    // The publisher's own come first.
    fields.sort_by_key(|(name, _)| name.starts_with("dlq-"));
    html! {
        section.card {
            header { h2 { (title) } }
            table.pairs { tbody {
                @for (name, value) in &fields {
                    tr { th.mono scope="row" { (brief(name)) } td { pre { (lines(value)) } } }
                }
            } }
            @if fields.is_empty() { div.muted { "None" } }
        }
    }
}

fn history(entry: Option<&Entry>, actions: &[&Action], problem: Option<&Problem>) -> Markup {
    let mut events = entry.map(recorded_events).unwrap_or_default();
    events.extend(actions.iter().map(|action| (Some(action.at), audit::sentence(action))));
    events.sort_by_key(|(at, _)| at.unwrap_or(u64::MAX));
    html! {
        section.card #history {
            header { h2 { "History" } }
            ol.history {
                @for (at, what) in events {
                    li { (what) @if at.is_some() { div.muted.small { (time(at)) ", " (ago(at)) } } }
                }
            }
            @if let Some(problem) = problem { p.muted { "The audit trail cannot be read: " (lines(&problem.text)) } }
        }
    }
}

/// What the message's own headers tell.
fn recorded_events(entry: &Entry) -> Vec<(Option<u64>, Markup)> {
    let (properties, mut events) = (entry.properties(), Vec::new());
    events.extend(properties.timestamp().map(|at| (Some(at), html! { "Published" })));
    let first = properties.count(header::FIRST_FAILURE_AT).filter(|first| Some(*first) != entry.failed_at);
    events.extend(first.map(|at| (Some(at), html! { "Failed for the first time" })));
    for death in properties.tables(header::ORIGINAL_DEATHS).chain(properties.tables(header::DEATH)) {
        let [queue, reason] = ["queue", "reason"].map(|name| brief(death.text(name).unwrap_or_default()));
        let times = counted(death.count("count").unwrap_or(1), "time");
        events.push((
            death.count("time"),
            html! { "The broker moved it out of " b { (queue) } " (" (reason) ", " (times) ")" },
        ));
    }
    let last = html! {
        "Became a dead letter"
        @if let Some(attempts) = entry.attempts { " after " (counted(attempts, "attempt")) }
        @if entry.replays > 0 { ", having been replayed " (counted(entry.replays, "time")) }
    };
    events.push((entry.failed_at, last));
    events
}
