//! The audit trail, newest first.

use std::time::Duration;

use maud::{Markup, html};

use super::frame::{Page, heading};
use super::list::paginate;
use super::parts::{self, ago, brief, counted, empty, lines, number, time};
use super::{Answer, Visit, change};
use crate::dlq::{Action, ActionKind};
use crate::ui::params::Params;
use crate::ui::problem::Problem;

pub async fn show(visit: Visit) -> Answer {
    let queue = visit.queue().await?;
    let trail = queue.audit(Duration::from_secs(10)).await;
    let aside = html! { @if trail.value.is_some() { span.muted { "Read " (ago(Some(trail.at))) } } };
    let content = html! {
        (heading(&visit, &queue, "audit", aside))
        (parts::load_problem(trail.problem.as_ref()))
        @match trail.value.as_deref() {
            Some(actions) if actions.is_empty() => (empty("Nothing has been changed", html! {
                "Each replay, edit and discard is recorded here with its reason, whether it came from this page or \
                 the CLI."
            })),
            Some(actions) => (table(&visit, &Params::of(&queue.name), actions)?),
            None if trail.problem.is_none() => div.notice.info { label { "Reading the audit trail" progress {} } },
            None => {}
        }
    };
    let page = Page::new(format!("Audit trail of {}", queue.name), content);
    let page = page.status(trail.problem.as_ref().filter(|_| trail.value.is_none()));
    Ok(page.live(trail.is_pending() || change::any_running(&visit, Some(&queue))).respond(&visit))
}

fn table(visit: &Visit, dlq: &Params, actions: &[Action]) -> Result<Markup, Problem> {
    let (shown, links) = paginate(actions, &visit.params, |page| dlq.with("page", page).link("audit"))?;
    Ok(html! {
        section.card {
            table.list {
                thead { tr { th { "When" } th { "Action" } th.number { "Messages" } th { "Why" } th { "Who" } } }
                tbody {
                    @for action in shown {
                        tr {
                            td.fit.small { (time(Some(action.at))) }
                            td.fit { span.tag.bad[action.action == ActionKind::Discard].cut { (brief(&action.action.to_string())) } }
                            td.fit.number data-label="Messages" {
                                @match action.messages[..] {
                                    [id] => a href=(dlq.with("id", id).link("message")) { "1" },
                                    _ => (number(action.messages.len() as u64)),
                                }
                            }
                            td.main {
                                @if action.why.is_empty() {
                                    span.muted { "No reason was given" }
                                } @else { (lines(&action.why)) }
                                div.muted.small {
                                    code { (brief(&action.selection)) } " · "
                                    (brief(action.result.as_deref().unwrap_or("no result recorded")))
                                    @if !action.unconfirmed.is_empty() {
                                        " · " (counted(action.unconfirmed.len() as u64, "more message"))
                                        " may have been changed"
                                    }
                                }
                            }
                            td.fit.small {
                                span.cut title=(brief(&action.operator)) { (brief(&action.operator)) }
                                @if let Some(user) = &action.user { div.muted { "as " span.cut { (brief(user)) } } }
                            }
                        }
                    }
                }
            }
            (links)
        }
    })
}

/// An action, as a line of a message's history.
pub fn sentence(action: &Action) -> Markup {
    html! {
        span.tag { (brief(&action.action.to_string())) } " by " b { (brief(&action.operator)) }
        @if !action.why.is_empty() { ": " (lines(&action.why)) }
    }
}
