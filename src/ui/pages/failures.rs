//! A DLQ's main page: the filter, the chart, the groups and the messages.

use maud::{Markup, html};

use super::frame::look_page;
use super::parts::{self, empty};
use super::{Answer, Visit, blocking, chart, filter, groups, list};
use crate::dlq::snapshot::Snapshot;
use crate::ui::params::Params;
use crate::ui::problem::Problem;

pub async fn show(visit: Visit) -> Answer {
    let queue = visit.queue().await?;
    let look = queue.look().await;
    blocking(move || {
        let selection = visit.params.selection();
        let (content, problem) = match look.value.as_deref().map(|snapshot| results(&visit, &selection, snapshot)) {
            Some(Ok(content)) => (content, None),
            Some(Err(problem)) => (html! { (filter::form(&selection, &[])) (parts::problem(&problem)) }, Some(problem)),
            None => (html! {}, None),
        };
        Ok(look_page(&visit, &queue, &look, "failures", content).status(problem.as_ref()).respond(&visit))
    })
    .await
}

fn results(visit: &Visit, selection: &Params, snapshot: &Snapshot) -> Result<Markup, Problem> {
    let (selected, unmatched) = snapshot.select(&selection.filter()?)?;
    if snapshot.messages().is_empty() {
        return Ok(empty(
            "No dead letters",
            html! { "The queue was empty at this look. What a consumer gives up on appears here." },
        ));
    }
    let stats = snapshot.stats(&selected);
    Ok(html! {
        (filter::form(selection, &stats.groups()))
        @if selected.is_empty() {
            (empty("No message matches", html! {
                @for value in &unmatched { (parts::lines(&value.to_string())) br; }
                "Text is compared as it is, and case matters. "
                a href=(Params::of(selection.text("dlq")).link("failures")) { "Show all" }
            }))
        } @else {
            (chart::arrivals(&stats, selection))
            (groups::card(&stats, selection, visit.may_change()))
            (list::card(visit, selection, snapshot, &selected)?)
        }
    })
}
