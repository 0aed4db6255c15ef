//! Failures by class and cause, with the consumer version in which each kind began.

use std::collections::HashMap;

use maud::{Markup, html};

use super::parts::{self, ago, brief, counted, number, post, time};
use crate::dlq::{Group, Stats, cause};
use crate::ui::params::Params;

const SHOWN: usize = 8;
const MOST: usize = 200;

/// The library's groups differ by version too. This joins them, and keeps the version that failed first.
fn across_versions(stats: &Stats) -> Vec<Group> {
    let (mut joined, mut index) = (Vec::<Group>::new(), HashMap::new());
    let mut groups = stats.groups();
    groups.sort_by_key(|group| group.first_seen.unwrap_or(u64::MAX));
    for group in groups {
        let at = *index.entry((&group.error_name, &group.cause)).or_insert(joined.len());
        match joined.get_mut(at) {
            Some(first) => {
                (first.count, first.last_seen) = (first.count + group.count, first.last_seen.max(group.last_seen))
            }
            None => joined.push(group.clone()),
        }
    }
    joined.sort_by_key(|group| std::cmp::Reverse(group.count));
    joined
}

pub fn card(stats: &Stats, selection: &Params, may_change: bool) -> Markup {
    let groups = across_versions(stats);
    let (shown, more) = groups[..groups.len().min(MOST)].split_at(groups.len().min(SHOWN));
    html! {
        section.card #groups {
            (table(shown, selection, may_change))
        }
        @if !more.is_empty() {
            details.stack {
                summary { (counted((groups.len() - SHOWN) as u64, "smaller group")) }
                div.card { (table(more, selection, may_change)) }
                @if groups.len() > MOST {
                    p.muted { "Only the largest " (MOST) " are listed. Filter to see the others." }
                }
            }
        }
    }
}

fn table(groups: &[Group], selection: &Params, may_change: bool) -> Markup {
    html! {
        table.list {
            thead { tr {
                th.number { "Count" } th { "Failure" } th { "Began" } th { "Latest" }
                @if may_change { th { span.unseen { "Actions" } } }
            } }
            tbody {
                @for group in groups {
                    @let only = selection.narrowed("class", group.error_name.as_deref());
                    @let only = only.narrowed("cause", cause::name(&group.cause));
                    // A limit would be counted anew within the group, and reach other messages.
                    @let only = if only.get("limit").is_some() { only.with("limit", group.count) } else { only };
                    tr {
                        td.number.count.fit data-label="Count" { (number(group.count)) }
                        td.main {
                            a.name href=(only.link("failures")) { (parts::class(group.error_name.as_deref())) }
                            " " (parts::cause(&group.cause))
                            div.muted.small.clamp { (brief(group.sample_reason.as_deref().unwrap_or_default())) }
                        }
                        td.fit.small data-label="Began" {
                            (time(group.first_seen))
                            @if let Some(version) = &group.consumer_version {
                                div.muted { "in version " b.cut { (brief(version)) } }
                            }
                        }
                        td.fit.small data-label="Latest" { (ago(group.last_seen)) }
                        @if may_change {
                            td.fit.actions { div.row {
                                (post(&only.with("action", "replay").link("preview"), "Replay…", "slim"))
                                (post(&only.with("action", "discard").link("preview"), "Discard…", "slim"))
                            } }
                        }
                    }
                }
            }
        }
    }
}

/// The groups of a preview, which lead nowhere.
pub fn summary(stats: &Stats) -> Markup {
    let groups = across_versions(stats);
    html! {
        table {
            tbody {
                @for group in groups.iter().take(20) {
                    tr {
                        td.number.count.fit { (number(group.count)) }
                        td {
                            span.name {
                                (parts::class(group.error_name.as_deref()))
                            }
                            " " (parts::cause(&group.cause))
                            div.muted.small.clamp { (brief(group.sample_reason.as_deref().unwrap_or_default())) }
                        }
                    }
                }
            }
        }
        @if groups.len() > 20 { div.muted { "and " (counted(groups.len() as u64 - 20, "smaller group")) } }
    }
}
