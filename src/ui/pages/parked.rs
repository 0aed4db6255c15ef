//! The keys of an ordered queue that wait for a dead letter.

use maud::{Markup, html};

use super::frame::look_page;
use super::list::{headline, message_link, paginate};
use super::parts::{self, ago, brief, empty, post};
use super::{Answer, Visit, blocking};
use crate::dlq::snapshot::Snapshot;
use crate::ui::params::Params;
use crate::ui::problem::Problem;

pub async fn show(visit: Visit) -> Answer {
    let queue = visit.queue().await?;
    let look = queue.look().await;
    blocking(move || {
        let content = look.value.as_deref().map(|snapshot| keys(&visit, &queue.name, snapshot)).transpose()?;
        Ok(look_page(&visit, &queue, &look, "parked", content.unwrap_or_default()).respond(&visit))
    })
    .await
}

fn keys(visit: &Visit, name: &str, snapshot: &Snapshot) -> Result<Markup, Problem> {
    let entries = snapshot.messages().iter().map(|stored| &stored.entry);
    let parked: Vec<_> = entries.filter_map(|entry| Some((entry.parked_key.as_deref()?, entry))).collect();
    let dlq = Params::of(name);
    let (shown, links) = paginate(&parked, &visit.params, |page| dlq.with("page", page).link("parked"))?;
    Ok(html! {
        @if parked.is_empty() {
            (empty("No key waits for a message here", html! {
                "When a message of an ordered queue fails for good, the later messages of its key wait for it. Such \
                 keys appear here."
            }))
        } @else {
            p.muted {
                "Each key's later messages wait. Replay its dead letter to try that again first, or discard it to go \
                 on without it."
            }
            section.card {
                table.list {
                    thead { tr {
                        th { "Key" } th { "Waits for" } th { "Since" }
                        @if visit.may_change() { th { span.unseen { "Actions" } } }
                    } }
                    tbody {
                        @for (key, entry) in shown {
                            @let preview = |action| dlq.with("id", entry.id).with("action", action).link("preview");
                            tr {
                                td.main.name { (brief(key)) }
                                td.main {
                                    a.clamp href=(message_link(name, entry)) { (headline(entry)) }
                                    div.muted.small { (parts::class(entry.error_name.as_deref())) }
                                }
                                td.fit.small data-label="Since" { (ago(entry.failed_at)) }
                                @if visit.may_change() {
                                    td.fit.actions {
                                        div.row {
                                            (post(&preview("replay"), "Replay…", "slim"))
                                            (post(&preview("discard"), "Discard…", "slim"))
                                        }
                                    }
                                }
                            }
                        }
                    }
                }
                (links)
            }
        }
        @if visit.may_change() {
            details {
                summary { "Free a key whose dead letter is gone" }
                form.fields method="post" action=(dlq.with("action", "release").link("preview")) {
                    label.field { span { "Work queue" } input name="queue" value=[name.strip_suffix(".dlq")] required; }
                    label.field { span { "Key, or * if it is blocked" } input name="key" required; }
                    div.end { button { "Free…" } }
                }
            }
        }
    })
}
