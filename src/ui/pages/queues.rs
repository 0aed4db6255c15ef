//! The first page: all queues, worst first.

use std::collections::BTreeMap;

use maud::{Markup, html};

use super::frame::Page;
use super::parts::{self, ago, brief, empty, number, prose};
use super::{Answer, Visit, change};
use crate::dlq::{Health, Overview};
use crate::ui::app::{Listing, OVERVIEW_AGE};
use crate::ui::params::Params;

type Count = fn(&Overview) -> Option<u64>;

const COLUMNS: [(&str, Count); 6] = [
    ("Dead letters", |row| row.dead),
    ("Parked", |row| row.parked),
    ("Suspects", |row| row.suspects),
    ("Retrying", |row| row.retries),
    ("Backlog", |row| row.backlog),
    ("Consumers", |row| row.consumers),
];

pub async fn show(visit: Visit) -> Answer {
    let listing = visit.app.listing().await;
    let content = html! {
        div.title {
            h1 { "Queues" }
            @if listing.value.is_some() { span.muted { "Checked " (ago(Some(listing.at))) } }
        }
        (change::notices(&visit, None))
        (parts::load_problem(listing.problem.as_ref()))
        @match &listing.value {
            Some(listing) => (table(listing)),
            None if listing.problem.is_none() => div.notice.info { label { "Asking the broker" progress {} } },
            None => {}
        }
    };
    let page = Page { poll: Some(OVERVIEW_AGE), ..Page::new("Queues", content) };
    let page = page.status(listing.problem.as_ref().filter(|_| listing.value.is_none()));
    Ok(page.live(listing.is_pending() || change::any_running(&visit, None)).respond(&visit))
}

fn table(listing: &Listing) -> Markup {
    html! {
        @for problem in &listing.unchecked { (parts::problem(problem)) }
        @if !listing.rows.is_empty() {
            section.card { table.list {
                thead { tr { th { "State" } th { "Queue" } @for (label, _) in COLUMNS { th.number { (label) } } } }
                tbody { @for overview in &listing.rows { (row(overview)) } }
            } }
            (remarks(&listing.rows))
        } @else if listing.unchecked.is_empty() {
            (empty("No queues to show", prose(
                "No guard has run in this vhost, and no queue looks like a dead-letter queue. To open one, name it: \
                 `poison-guard ui orders.dlq`."
            )))
        }
    }
}

fn row(row: &Overview) -> Markup {
    let (tone, state) = verdict(row.health);
    html! {
        tr {
            td.fit { span class={ "tag " (tone) } { (state) } }
            td.main {
                @if let Some(dlq) = &row.dlq {
                    a.name href=(Params::of(dlq).link("failures")) { (brief(dlq)) }
                    @if let Some(queue) = &row.queue { span.muted.small { " of " (brief(queue)) } }
                } @else {
                    span.name { (brief(row.queue.as_deref().unwrap_or_default())) }
                    span.muted.small { " has no dead-letter queue of its own" }
                }
                ul.findings.small {
                    @for finding in row.findings.iter().filter(|finding| finding.health != Health::Ok) {
                        li class=(verdict(finding.health).0) {
                            @if Some(&finding.name) != row.dlq.as_ref() { (brief(&finding.name)) ": " }
                            (prose(finding.note.as_deref().unwrap_or_default()))
                            @if let Some(fix) = &finding.fix { div.muted { "Fix: " (prose(fix)) } }
                        }
                    }
                }
            }
            @for (index, (label, count)) in COLUMNS.into_iter().enumerate() {
                @let zero = count(row).unwrap_or(0) == 0;
                td.number.fit.muted[zero].zero[zero && index > 0].count[index == 0 && !zero] data-label=(label) {
                    (count(row).map_or("–".into(), number))
                }
            }
        }
    }
}

/// Findings that are no fault. Most hold for many queues, so each is told once.
fn remarks(rows: &[Overview]) -> Markup {
    let mut remarks = BTreeMap::<_, Vec<_>>::new();
    for finding in rows.iter().flat_map(|row| &row.findings).filter(|finding| finding.health == Health::Ok) {
        remarks.entry((&finding.note, &finding.fix)).or_default().push(brief(&finding.name));
    }
    html! {
        ul.findings.small.muted {
            @for ((note, fix), names) in remarks {
                li {
                    (names[..names.len().min(5)].join(", "))
                    @if names.len() > 5 { " and " (names.len() - 5) " more" }
                    ": " (prose(note.as_deref().unwrap_or_default())) "."
                    @if let Some(fix) = fix { " Fix: " (prose(fix)) "." }
                }
            }
        }
    }
}

fn verdict(health: Health) -> (&'static str, &'static str) {
    match health {
        Health::Ok => ("good", "OK"),
        Health::Warning => ("warn", "Warning"),
        Health::Critical => ("bad", "Critical"),
    }
}
