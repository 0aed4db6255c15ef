//! Plans a change from the look, and draws what it will touch.

use std::sync::Arc;

use axum::response::{IntoResponse, Redirect, Response};
use maud::{Markup, html};
use tokio::runtime::Handle;

use super::list::{headline, message_link};
use super::parts::{ago, brief, counted, lines, number, time};
use super::{Answer, Visit, blocking, edit, filter, groups};
use crate::dlq::snapshot::Snapshot;
use crate::dlq::{Edit, Error, Plan, format_time};
use crate::ui::change::Work;
use crate::ui::params::Params;
use crate::ui::problem::Problem;
use crate::ui::queue::Queue;

const LISTED: usize = 5;
const DIFFS: usize = 3;
/// How many messages are tried in search of those that an edit changes.
const TRIED: usize = 200;
const DIFF_BYTES: usize = 128 << 10;

pub async fn create(visit: Visit) -> Answer {
    visit.require_changes()?;
    let queue = visit.queue().await?;
    if visit.params.text("action") == "release" {
        return Ok(offer(&visit, queue, release(&visit.params)?));
    }
    let (snapshot, at) = queue.snapshot().await?;
    if snapshot.view.vanished {
        return Err(Error::Vanished(queue.name.clone()).into());
    }
    blocking(move || match plan(&visit.params, &snapshot, at) {
        Ok(planned) => Ok(offer(&visit, queue, planned)),
        // What was typed must not be lost.
        Err(problem) if visit.params.text("action") == "edit" => {
            Ok(edit::page(&visit, &snapshot, Some(&problem))?.respond(&visit))
        }
        Err(problem) => Err(problem),
    })
    .await
}

fn offer(visit: &Visit, queue: Arc<Queue>, (work, preview): (Work, Markup)) -> Response {
    let id = visit.app.changes.add(queue, work, visit.params.clone(), preview);
    Redirect::to(&Params::default().with("id", id).link("change")).into_response()
}

/// `at` is the time of the look.
fn plan(params: &Params, snapshot: &Snapshot, at: u64) -> Result<(Work, Markup), Problem> {
    let mut selection = params.selection();
    let filter = selection.filter()?;
    // An age would select other messages by the time that someone follows the link to the export.
    for (name, time) in [("since", filter.since), ("until", filter.until)] {
        if let Some(time) = time.and_then(format_time) {
            selection = selection.with(name, time);
        }
    }
    let (selected, _) = snapshot.select(&filter)?;
    if selected.is_empty() {
        return Err(Problem::not_found("No message of the latest look is selected, so there is nothing to change."));
    }
    let plan = snapshot.plan(filter, &selected);
    let scope = scope(&selection, snapshot, at, &plan, &selected);
    let (effect, work) = match params.text("action") {
        "replay" => (targets(&plan), Work::Replay(plan)),
        "discard" => (loss(&selection, &plan), Work::Discard(plan)),
        "edit" => diffs(params, snapshot, &selected).map(|(edit, diffs)| (diffs, Work::Edit(plan, edit)))?,
        _ => return Err(Problem::bad_input("“action” must be replay, discard, edit or release.")),
    };
    Ok((work, html! { (effect) (scope) }))
}

fn release(params: &Params) -> Result<(Work, Markup), Problem> {
    let named = params.get("queue").zip(params.get("key"));
    let (queue, key) = named.ok_or_else(|| Problem::bad_input("Name the work queue and the key."))?;
    let preview = html! {
        p.notice.warn {
            "The key " b { (brief(key)) } " of " b { (brief(queue)) } " goes on without the message that it waits for."
        }
    };
    Ok((Work::Release { queue: queue.into(), key: key.into() }, preview))
}

fn targets(plan: &Plan) -> Markup {
    html! {
        div.notice.info {
            @for (queue, count) in plan.queues().take(20) {
                p {
                    @match queue {
                        Some(queue) => { "Back to " b { (brief(queue)) } " alone, with fresh attempts: " }
                        None => "With no record of their queue, so you must name one: ",
                    }
                    (counted(count, "message")) "."
                }
            }
        }
    }
}

fn loss(selection: &Params, plan: &Plan) -> Markup {
    html! {
        div.notice.bad {
            p {
                strong {
                    "Discarding cannot be undone."
                }
                " " a href=(selection.link("export")) { "Export a copy first" } "."
            }
            @let keys = plan.parked_keys().count() as u64;
            @if keys > 0 { p { "This frees " (counted(keys, "parked key")) ", whose later messages then run." } }
        }
    }
}

fn scope(selection: &Params, snapshot: &Snapshot, at: u64, plan: &Plan, selected: &[usize]) -> Markup {
    html! {
        section.card #scope {
            header.stack {
                h2 {
                    (number(plan.stats.view.selected)) " of the " (counted(snapshot.view.seen, "dead letter")) " seen "
                    (ago(Some(at)))
                }
                div.row.small {
                    @for (_, _, text) in filter::conditions(selection).filter(|(name, ..)| *name != "id") {
                        span.chip { (text) }
                    }
                    span.muted { "What arrived after that look is left alone." }
                }
            }
            (groups::summary(&plan.stats))
            div.small {
                @for entry in selected.iter().take(LISTED).map(|position| &snapshot.messages()[*position].entry) {
                    div.clamp {
                        span.muted {
                            (time(entry.failed_at))
                        }
                        " " a href=(message_link(selection.text("dlq"), entry)) { (headline(entry)) }
                    }
                }
                @if selected.len() > LISTED { span.muted { "and " (number((selected.len() - LISTED) as u64)) " more" } }
            }
        }
    }
}

fn diffs(params: &Params, snapshot: &Snapshot, selected: &[usize]) -> Result<(Edit, Markup), Problem> {
    let one = if let [position] = selected { Some(snapshot.load(*position)?) } else { None };
    let (edit, mut diffs) = (edit::read(params, one.as_ref())?, Vec::new());
    for position in selected.iter().take(TRIED) {
        let old = snapshot.load(*position)?;
        let new = Handle::current().block_on(edit.apply(&old)).map_err(Problem::bad_input)?;
        diffs.extend(new.map(|new| (old.id, old.diff(&new))));
        if diffs.len() == DIFFS {
            break;
        }
    }
    if diffs.is_empty() && selected.len() <= TRIED {
        return Err(Problem::bad_input("This edit would change nothing."));
    }
    let markup = html! {
        @if diffs.is_empty() { p.notice.warn { "It changes none of the first " (TRIED) " messages." } }
        @for (id, diff) in diffs {
            section.card {
                header.title { h2 { "What changes" } span.mono.muted { (id) } }
                pre.code.diff tabindex="0" {
                    @for line in diff[..diff.floor_char_boundary(DIFF_BYTES)].lines().map(lines) {
                        @match line.chars().next() {
                            Some('+') => ins { (line) },
                            Some('-') => del { (line) },
                            _ => span.muted { (line) },
                        }
                    }
                    @if diff.len() > DIFF_BYTES { span { "The rest is too long to show." } }
                }
            }
        }
    };
    Ok((edit, markup))
}
