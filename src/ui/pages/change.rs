//! A change's own page, which shows its preview, then its progress, then its outcome.

use std::time::Duration;

use axum::response::{IntoResponse, Redirect, Response};
use maud::{Markup, html};

use super::frame::Page;
use super::parts::{self, ago, brief, counted, field, lines, number, post};
use super::{Answer, Visit};
use crate::dlq::{Canary, Halt, Outcome, Replay};
use crate::header::unix_time;
use crate::ui::change::{Change, Consent, Kind, Stage};
use crate::ui::params::Params;
use crate::ui::problem::Problem;
use crate::ui::queue::Queue;

const WATCH: Duration = Duration::from_secs(15);
/// For how many seconds other pages tell how the last change ended.
const NOTICE_SECONDS: u64 = 600;
/// In characters. The audit trail takes 2,000 bytes.
const LONGEST_REASON: usize = 500;

pub async fn show(visit: Visit) -> Answer {
    let change = visit.app.changes.find(visit.params.text("id"))?;
    Ok(page(&visit, &change, None).respond(&visit))
}

pub async fn confirm(visit: Visit) -> Answer {
    visit.require_changes()?;
    let change = visit.app.changes.find(visit.params.text("id"))?;
    match consent(&visit) {
        Ok(consent) => visit.app.changes.confirm(change.clone(), consent),
        Err(problem) => return Ok(page(&visit, &change, Some(&problem)).respond(&visit)),
    }
    Ok(back_to(&change))
}

pub async fn stop(visit: Visit) -> Answer {
    visit.require_changes()?;
    let change = visit.app.changes.find(visit.params.text("id"))?;
    if change.is_running() {
        change.stop.cancel();
    }
    Ok(back_to(&change))
}

fn back_to(change: &Change) -> Response {
    Redirect::to(&link(change, "change")).into_response()
}

fn link(change: &Change, page: &str) -> String {
    Params::default().with("id", change.id).link(page)
}

fn consent(Visit { params, user, .. }: &Visit) -> Result<Consent, Problem> {
    let why = params.text("why").trim();
    if !(1..=LONGEST_REASON).contains(&why.chars().count()) {
        return Err(Problem::bad_input(format!(
            "Give a reason for the audit trail, of at most {LONGEST_REASON} characters."
        )));
    }
    let watch = params.read("watch", "a time such as 15s or 2m", |text| humantime::parse_duration(text).ok())?;
    let canary = params.parsed("canary", "1 or more")?.map(|count| Canary { count, watch: watch.unwrap_or(WATCH) });
    let replay = Replay { rate: params.parsed("rate", "1 or more")?, canary, to: params.get("to").map(Into::into) };
    Ok(Consent { user: user.name.clone(), why: why.into(), replay, form: params.clone() })
}

/// "Replay 3 messages", in the tense of 0 (to do), 1 (doing) or 2 (done).
fn phrase(change: &Change, tense: usize, count: u64) -> String {
    let (verbs, noun) = match change.kind {
        Kind::Replay => (["Replay", "Replaying", "Replayed"], "message"),
        Kind::Discard => (["Discard", "Discarding", "Discarded"], "message"),
        Kind::Edit => (["Edit", "Editing", "Edited"], "message"),
        Kind::Release => (["Free", "Freeing", "Freed"], "key"),
    };
    format!("{} {}", verbs[tense], counted(count, noun))
}

/// Where a change stands, and the tone to say it in.
fn headline(change: &Change, stage: &Stage) -> (String, &'static str) {
    match stage {
        Stage::Previewed(_) => (phrase(change, 0, change.count) + "?", "info"),
        Stage::Running => (phrase(change, 1, change.count), "info"),
        Stage::Ended { result: Err(_), .. } => (phrase(change, 1, change.count) + " failed", "bad"),
        Stage::Ended { result: Ok(outcome), .. }
            if outcome.halt.is_none() && outcome.skipped == 0 && outcome.failed.is_empty() =>
        {
            (phrase(change, 2, outcome.changed), "good")
        }
        Stage::Ended { result: Ok(outcome), .. } => {
            (format!("{} of {}", phrase(change, 2, outcome.changed), number(change.count)), "warn")
        }
    }
}

/// `mistake` is what is wrong with the form that was just sent.
fn page(visit: &Visit, change: &Change, mistake: Option<&Problem>) -> Page {
    let (stage, consent) = change.status();
    let ((title, tone), dlq) = (headline(change, &stage), Params::of(&change.queue.name));
    let content = html! {
        div { h1 { (title) } p.muted { "in " a href=(dlq.link("failures")) { (brief(&change.queue.name)) } } }
        @match &stage {
            Stage::Previewed(refusal) => {
                @if let Some(problem) = mistake.or(refusal.as_ref()) { (parts::problem(problem)) }
                div.pair {
                    div.stack { (change.preview) }
                    @if visit.may_change() {
                        (form(change, if mistake.is_some() { &visit.params } else { &consent.form }))
                    }
                }
            }
            Stage::Running => {
                div.notice.info { (parts::progress(&change.progress)) }
                div.row {
                    @if change.stop.is_cancelled() {
                        button disabled { "Stopping…" }
                    } @else if visit.may_change() {
                        (post(&link(change, "stop"), "Stop", "primary bad"))
                    }
                    span.muted { "It goes on if you close this tab." }
                }
                (record(&consent))
            }
            Stage::Ended { at, result } => {
                @match result {
                    Ok(outcome) => div class={ "notice " (tone) } role="status" { (report(change, outcome, *at)) },
                    Err(problem) => (parts::problem(problem)),
                }
                (record(&consent))
                div.row {
                    @if let (Kind::Edit, 1, Some(_)) = (change.kind, change.count, change.request.get("id")) {
                        a.button href=(change.request.selection().link("message")) { "Open the message" }
                    }
                    a.button href=(dlq.link("failures")) { "Back to the queue" }
                    a.button href=(dlq.link("audit")) { "Audit trail" }
                }
            }
        }
    };
    Page::new(title, content).live(matches!(stage, Stage::Running)).status(mistake)
}

fn form(change: &Change, typed: &Params) -> Markup {
    html! {
        form.card method="post" action=(link(change, "change")) { div.stack {
            label.field {
                span { "Why?" }
                input name="why" value=(typed.text("why")) required maxlength=(LONGEST_REASON)
                    placeholder="For the audit trail" autocomplete="off";
            }
            @if change.kind == Kind::Replay {
                div.fields {
                    @if change.count > 1 {
                        (field("Canaries", "canary", typed.text("canary"), "none"))
                        (field("Watch them for", "watch", typed.text("watch"), &format!("{WATCH:?}")))
                        (field("Messages a second", "rate", typed.text("rate"), "no limit"))
                    }
                    (field("Other queue", "to", typed.text("to"), "none"))
                }
                @if change.count > 1 {
                    p.muted.small {
                        "Canaries go first. If one fails again, the rest stay here. Allow time for the consumer's \
                         retries."
                    }
                }
            }
            div.row {
                button.primary.bad[change.kind == Kind::Discard] { (phrase(change, 0, change.count)) }
                @if change.kind == Kind::Edit {
                    a.button href=(Params::default().with("draft", change.id).link("edit")) { "Edit further" }
                }
                a.button href=(change.request.selection().retain(|name, _| name != "id").link("failures")) { "Cancel" }
            }
        } }
    }
}

fn record(Consent { user, why, replay, .. }: &Consent) -> Markup {
    html! {
        section.card { dl.facts {
            div { dt { "By" } dd { (brief(user)) } }
            div { dt { "Why" } dd { (lines(why)) } }
            @if let Some(canary) = replay.canary {
                div {
                    dt { "Canaries" } dd { (canary.count) ", watched for " (humantime::format_duration(canary.watch)) }
                }
            }
            @if let Some(rate) = replay.rate { div { dt { "Rate" } dd { (rate) " a second" } } }
            @if let Some(to) = &replay.to { div { dt { "Sent to" } dd { (brief(to)) } } }
        } }
    }
}

fn report(change: &Change, outcome: &Outcome, at: u64) -> Markup {
    let left = counted(outcome.skipped, "message");
    html! {
        p {
            @match &outcome.halt {
                Some(Halt::Stopped) => { strong { "Stopped" } " " (ago(Some(at))) ". Left in the queue: " (left) "." }
                Some(halt) => { strong { "Halted: " (lines(&halt.to_string())) } " Left in the queue: " (left) "." }
                None => {
                    strong { "Finished" } " " (ago(Some(at))) "."
                    @if outcome.skipped > 0 { " Someone else took or holds the other " (left) "." }
                }
            }
        }
        @if outcome.unchanged > 0 { p { (counted(outcome.unchanged, "message")) " needed no change." } }
        @if outcome.released > 0 { p { "This freed " (counted(outcome.released, "parked key")) "." } }
        @if outcome.unsigned > 0 {
            p { (counted(outcome.unsigned, "message")) " lost the broker's proof of who sent them." }
        }
        @for failed in outcome.failed.iter().take(10) {
            p {
                a href=(Params::of(&change.queue.name).with("id", failed.id).link("message")) {
                    (failed.id)
                }
                " was left as it was: " (brief(&failed.problem))
            }
        }
    }
}

fn concerns(change: &Change, queue: Option<&Queue>) -> bool {
    queue.is_none_or(|queue| queue.name == change.queue.name)
}

pub fn any_running(visit: &Visit, queue: Option<&Queue>) -> bool {
    visit.app.changes.begun().iter().any(|change| change.is_running() && concerns(change, queue))
}

/// The changes that run, and the last one that ended, for the top of other pages.
pub fn notices(visit: &Visit, queue: Option<&Queue>) -> Markup {
    let changes = visit.app.changes.begun().into_iter().filter(|change| concerns(change, queue));
    let (running, ended): (Vec<_>, Vec<_>) = changes.partition(|change| change.is_running());
    let ended_at = |change: &Change| if let (Stage::Ended { at, .. }, _) = change.status() { Some(at) } else { None };
    let last = ended.iter().rev().max_by_key(|change| ended_at(change));
    let recent = last.filter(|last| ended_at(last) > unix_time().checked_sub(NOTICE_SECONDS));
    html! {
        @for change in running.iter().chain(recent) {
            @let (stage, consent) = change.status();
            @let (title, tone) = headline(change, &stage);
            div class={ "notice " (tone) } {
                p {
                    a href=(link(change, "change")) { (title) }
                    @if queue.is_none() { " in " (brief(&change.queue.name)) }
                    ", by " (brief(&consent.user))
                    @if let Stage::Ended { at, .. } = stage { ", " (ago(Some(at))) }
                }
                @if let Stage::Running = stage { (parts::progress(&change.progress)) }
            }
        }
    }
}
