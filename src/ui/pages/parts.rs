//! Small pieces that several pages share. maud escapes all text; these also defuse marks that would reorder it.

use std::borrow::Cow;

use maud::{Markup, html};

use crate::Cause;
use crate::dlq::{DeadLetterCause, Phase, format_time, printable};
use crate::ui::problem::Problem;
use crate::ui::queue::{Progress, Step};

/// Keeps line breaks and tabs.
pub fn lines(text: &str) -> String {
    let line = |line: &str| line.split('\t').map(printable).collect::<Vec<_>>().join("\t");
    text.lines().map(line).collect::<Vec<_>>().join("\n")
}

/// The start of a text, on one line.
pub fn brief(text: &str) -> Cow<'_, str> {
    let line = text.trim_start().lines().next().unwrap_or_default();
    let start = &line[..line.floor_char_boundary(300)];
    if start.len() < text.trim().len() { format!("{}…", printable(start)).into() } else { printable(start) }
}

pub fn number(number: u64) -> String {
    let digits = number.to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

pub fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", number(count), if count == 1 { "" } else { "s" })
}

pub fn size(bytes: usize) -> String {
    match bytes {
        0..10_000 => counted(bytes as u64, "byte"),
        10_000..0x10_0000 => format!("{} KiB", bytes >> 10),
        _ => format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20)),
    }
}

/// In UTC, until the script puts it in the reader's zone.
pub fn time(seconds: Option<u64>) -> Markup {
    time_as(seconds, None)
}

/// The script makes it "5 minutes ago", and keeps that current.
pub fn ago(seconds: Option<u64>) -> Markup {
    time_as(seconds, Some("ago"))
}

fn time_as(seconds: Option<u64>, class: Option<&str>) -> Markup {
    match seconds.and_then(format_time) {
        Some(time) => html! { time class=[class] datetime=(time) title=(time) { (time) } },
        None => html! { span.muted { "unknown" } },
    }
}

/// The class of a failure, which other libraries may not have recorded.
pub fn class(class: Option<&str>) -> Cow<'_, str> {
    class.filter(|class| !class.trim().is_empty()).map_or("No class".into(), brief)
}

pub fn cause(cause: &Option<DeadLetterCause>) -> Markup {
    let bad = matches!(cause, Some(DeadLetterCause::Guard(Cause::Panic | Cause::Crash)));
    html! { @if let Some(cause) = cause { span.tag.bad[bad] { (brief(cause.as_str())) } } }
}

/// Our own text, with commands between backticks.
pub fn prose(text: &str) -> Markup {
    html! {
        @for (index, part) in text.split('`').enumerate() {
            @if index % 2 == 1 { code { (printable(part)) } } @else { (printable(part)) }
        }
    }
}

pub fn problem(problem: &Problem) -> Markup {
    let text = lines(&problem.text[..problem.text.floor_char_boundary(4000)]);
    let (first, rest) = text.split_at(text.ceil_char_boundary(1));
    html! {
        div.notice.bad role="alert" {
            p { strong { (first.to_uppercase()) (rest) } }
            @if let Some(way_out) = problem.way_out { p { (prose(way_out)) } }
        }
    }
}

/// The same, for what is tried again unasked.
pub fn load_problem(failed: Option<&Problem>) -> Markup {
    let retried = |failed: &Problem| failed.unreachable.then_some("This page keeps trying, and recovers by itself.");
    html! {
        @if let Some(failed) = failed {
            (problem(&Problem { way_out: retried(failed).or(failed.way_out), ..failed.clone() }))
        }
    }
}

pub fn progress(progress: &Progress) -> Markup {
    let (work, done, total) = progress.get();
    let of = format!("{} of {}", number(done), number(total));
    let text = match work {
        Step::Queued => "Waiting for another change or look at this queue to end".into(),
        Step::Working(Phase::Reading) => format!("Reading the queue: {of}"),
        Step::Working(Phase::Watching) => format!("Watching whether the canaries come back: {of} seconds"),
        Step::Working(Phase::Changing) => format!("{of} done"),
        Step::Connecting => "Connecting to the broker".into(),
    };
    html! { label { (text) progress value=[(total > 0).then_some(done)] max=(total.max(1)) {} } }
}

pub fn empty(title: &str, advice: Markup) -> Markup {
    html! { section.card { div.empty.stack { h2 { (title) } p { (advice) } } } }
}

/// A button that posts to `link`.
pub fn post(link: &str, label: &str, class: &str) -> Markup {
    html! { form method="post" action=(link) { button class=(class) { (label) } } }
}

pub fn field(label: &str, name: &str, value: &str, example: &str) -> Markup {
    html! {
        label.field { span { (label) } input name=(name) value=(value) placeholder=(example) autocomplete="off"; }
    }
}
