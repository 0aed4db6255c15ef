//! The selected messages, a page at a time, and what can be done to them.

use std::num::NonZeroUsize;

use maud::{Markup, html};

use super::Visit;
use super::parts::{self, brief, counted, number, time};
use crate::dlq::Entry;
use crate::dlq::snapshot::Snapshot;
use crate::ui::params::Params;
use crate::ui::problem::Problem;

const PAGE_SIZE: usize = 50;

/// One page of a list that is shown from its end, and the links to the others.
pub fn paginate<'a, T>(
    items: &'a [T],
    params: &Params,
    link: impl Fn(usize) -> String,
) -> Result<(impl Iterator<Item = &'a T>, Markup), Problem> {
    let pages = items.len().div_ceil(PAGE_SIZE).max(1);
    let page = params.parsed::<NonZeroUsize>("page", "1 or more")?.map_or(1, usize::from).min(pages);
    let links = html! {
        @if pages > 1 {
            nav.row aria-label="Pages" {
                span.grow.muted.small { "Page " (number(page as u64)) " of " (number(pages as u64)) }
                @if page > 1 { a.button.slim href=(link(page - 1)) rel="prev" { "Newer" } }
                @if page < pages {
                    a.button.slim href=(link(page + 1)) rel="next" { "Older" }
                    a.button.slim href=(link(pages)) { "Oldest" }
                }
            }
        }
    };
    Ok((items.iter().rev().skip((page - 1) * PAGE_SIZE).take(PAGE_SIZE), links))
}

pub fn card(visit: &Visit, selection: &Params, snapshot: &Snapshot, selected: &[usize]) -> Result<Markup, Problem> {
    let link = |page| selection.with("page", page).link("failures") + "#messages";
    let (shown, links) = paginate(selected, &visit.params, link)?;
    let count = counted(selected.len() as u64, "message");
    let scope = if selected.len() == snapshot.messages().len() { count } else { format!("{count} found") };
    let preview = |action| selection.with("action", action).link("preview");
    Ok(html! {
        form.card #messages method="post" {
            header.row.toolbar {
                h2.grow data-scope=(scope) aria-live="polite" { (scope) }
                @if visit.may_change() {
                    button formaction=(preview("replay")) { "Replay…" }
                    button formaction=(selection.link("edit")) { "Edit…" }
                    button formaction=(preview("discard")) { "Discard…" }
                }
                button formaction=(selection.link("export")) { "Export" }
            }
            table.list {
                thead { tr {
                    th.fit { input type="checkbox" data-pick-all aria-label="Select all on this page" hidden; }
                    th { "Failed" } th { "Reason" } th { "Routing key" } th.number { "Attempts" }
                } }
                tbody { @for position in shown { (row(selection.text("dlq"), &snapshot.messages()[*position].entry)) } }
            }
            (links)
        }
    })
}

pub fn message_link(dlq: &str, entry: &Entry) -> String {
    Params::of(dlq).with("id", entry.id).link("message")
}

/// The reason, or failing that whatever tells the message from others.
pub fn headline(entry: &Entry) -> String {
    let reason = entry.reason.as_deref().filter(|reason| !reason.trim().is_empty());
    reason.map_or_else(|| entry.id.to_string(), |reason| brief(reason).into())
}

fn row(dlq: &str, entry: &Entry) -> Markup {
    html! {
        tr {
            td.fit.pick { input type="checkbox" name="pick" value=(entry.id) aria-label={ "Select " (entry.id) }; }
            td.fit.small { (time(entry.failed_at)) }
            td.main {
                a.clamp href=(message_link(dlq, entry)) { (headline(entry)) }
                div.muted.small.clamp {
                    (parts::class(entry.error_name.as_deref()))
                    @if entry.replays > 0 { " · replayed " (counted(entry.replays, "time")) }
                    @if let Some(key) = &entry.parked_key { " " span.tag.warn { "holds up " (brief(key)) } }
                }
            }
            td.fit.small.muted { span.cut { (brief(&entry.routing_key)) } }
            td.fit.small.number data-label="Attempts" { (entry.attempts.map_or("–".into(), number)) }
        }
    }
}
