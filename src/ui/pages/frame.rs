//! What surrounds each page, and the heading that the pages of one DLQ share.

use std::time::Duration;

use axum::http::StatusCode;
use axum::response::{Html, IntoResponse, Response};
use maud::{DOCTYPE, Markup, html};

use super::parts::{self, ago, brief, counted, number, post};
use super::{Visit, change};
use crate::dlq::Error;
use crate::dlq::snapshot::Snapshot;
use crate::ui::cached::State;
use crate::ui::params::Params;
use crate::ui::problem::Problem;
use crate::ui::queue::Queue;

/// How often a page that waits for something asks again.
pub const POLL: Duration = Duration::from_millis(500);

pub struct Page {
    pub title: String,
    pub status: StatusCode,
    pub poll: Option<Duration>,
    /// A live update replaces each top-level element that has changed, so keep controls apart from progress.
    pub content: Markup,
}

impl Page {
    pub fn new(title: impl Into<String>, content: Markup) -> Self {
        Self { title: title.into(), status: StatusCode::OK, poll: None, content }
    }

    pub fn live(self, live: bool) -> Self {
        Self { poll: live.then_some(POLL).or(self.poll), ..self }
    }

    pub fn status(self, problem: Option<&Problem>) -> Self {
        Self { status: problem.map_or(self.status, |problem| problem.status), ..self }
    }

    pub fn respond(self, visit: &Visit) -> Response {
        self.framed(html! {
            @if !visit.may_change() { span.tag { "Read-only" } }
            span.user.muted.small { (brief(&visit.user.name)) }
        })
    }

    fn framed(self, user: Markup) -> Response {
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    title { (brief(&self.title)) " · Poison Guard" }
                    link rel="stylesheet" href="style.css";
                    link rel="icon" href="icon.svg";
                    script src="script.js" defer {}
                    @if self.poll.is_some() { noscript { meta http-equiv="refresh" content="5"; } }
                }
                body {
                    a.skip href="#main" { "Skip to the content" }
                    p #offline.notice.warn role="alert" hidden { "This page has lost its server, and keeps trying." }
                    header.top { div.row {
                        a.brand href="queues" { img src="icon.svg" alt="" width="22" height="22"; "Poison Guard" }
                        nav.grow { a href="queues" { "Queues" } }
                        (user)
                    } }
                    main #main tabindex="-1" data-poll=(self.poll.unwrap_or_default().as_millis()) { (self.content) }
                    footer.muted.small { "Times are in " span data-zone { "UTC" } "." }
                }
            }
        };
        (self.status, Html(page.into_string())).into_response()
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let title = self.status.canonical_reason().unwrap_or_default();
        let content = html! { h1 { (title) } (parts::problem(&self)) p { a href="queues" { "All queues" } } };
        Page::new(title, content).status(Some(&self)).framed(html! {})
    }
}

/// The name of a DLQ, its tabs, and its recent changes. `aside` goes beside the name.
pub fn heading(visit: &Visit, queue: &Queue, current: &str, aside: Markup) -> Markup {
    let tabs = [("failures", "Failures"), ("parked", "Parked keys"), ("audit", "Audit trail")];
    html! {
        div.title { h1 { (brief(&queue.name)) } div.row { (aside) } }
        nav.tabs aria-label="This queue" {
            @for (page, label) in tabs {
                a href=(Params::of(&queue.name).link(page)) aria-current=[(page == current).then_some("page")] {
                    (label)
                }
            }
        }
        (change::notices(visit, Some(queue)))
    }
}

/// A page that is drawn from the look. `content` is empty while there is none.
pub fn look_page(visit: &Visit, queue: &Queue, look: &State<Snapshot>, page: &str, content: Markup) -> Page {
    let again = visit.params.retain(|name, _| name != "page").with("from", page).link("look");
    let aside = html! {
        @if let Some(snapshot) = &look.value {
            span.muted { (counted(snapshot.view.seen, "dead letter")) ", as seen " (ago(Some(look.at))) }
        }
        (post(&again, "Look again", ""))
    };
    let content = html! {
        (heading(visit, queue, if page == "message" { "failures" } else { page }, aside))
        (parts::load_problem(look.problem.as_ref()))
        @if look.loading && !look.problem.as_ref().is_some_and(|problem| problem.unreachable) {
            div.notice.info { (parts::progress(&queue.progress)) }
        } @else if look.outdated {
            p.notice.warn {
                "The queue was changed after this look. Another look may use up a delivery of each message."
            }
        }
        @if let Some(view) = look.value.as_ref().map(|snapshot| snapshot.view) {
            @if view.vanished {
                (parts::problem(&Error::Vanished(queue.name.clone()).into()))
            } @else if !view.complete {
                p.notice.warn {
                    "Another reader held messages during this look, so some may be missing. Look again later."
                }
            }
            @if view.selected < view.seen {
                p.notice.warn { "Only the oldest " (number(view.selected)) " are shown. The CLI reaches them all." }
            }
        }
        (content)
    };
    let live = look.is_pending() || change::any_running(visit, Some(queue));
    Page::new(&queue.name, content).live(live).status(look.problem.as_ref().filter(|_| look.value.is_none()))
}
