//! The form for an edit: of one message's body and headers, or of the headers of many.

use maud::{Markup, html};

use super::frame::Page;
use super::message::fields;
use super::parts::{self, brief, counted, field, prose};
use super::{Answer, Visit, blocking};
use crate::dlq::snapshot::Snapshot;
use crate::dlq::{Edit, Entry};
use crate::header::Lookup;
use crate::ui::params::Params;
use crate::ui::problem::Problem;

pub const LARGEST_BODY: usize = 1 << 20;

pub async fn show(mut visit: Visit) -> Answer {
    visit.require_changes()?;
    if let Some(id) = visit.params.get("draft") {
        visit.params = visit.app.changes.find(id)?.request.clone();
    }
    let (snapshot, _) = visit.queue().await?.snapshot().await?;
    blocking(move || Ok(page(&visit, &snapshot, None)?.respond(&visit))).await
}

/// The form, with what the request has already typed into it.
pub fn page(visit: &Visit, snapshot: &Snapshot, problem: Option<&Problem>) -> Result<Page, Problem> {
    let (params, selection) = (&visit.params, visit.params.selection());
    let (selected, _) = snapshot.select(&selection.filter()?)?;
    let one = if let [position] = selected[..] { Some(snapshot.load(position)?) } else { None };
    // The filter may select another message by the time that the form is sent.
    let selection = one.as_ref().map_or(selection, |entry| Params::of(params.text("dlq")).with("id", entry.id));
    let title = format!("Edit {}", counted(selected.len() as u64, "message"));
    let typed: Vec<_> = params.all("header-name").zip(params.all("header-value")).collect();
    let own = one.as_ref().map(own_headers).unwrap_or_default();
    let is_own = |name: &str| own.iter().any(|(own, _, is_text)| own == name && *is_text);
    let added = typed.iter().copied().filter(|(name, _)| !name.is_empty() && !is_own(name)).chain([("", ""); 2]);
    let content = html! {
        div {
            h1 { (title) }
            p.muted {
                "in " (brief(params.text("dlq")))
                ". An edited message keeps its id, and is not replayed until you say so."
            }
        }
        @if let Some(problem) = problem { (parts::problem(problem)) }
        form.stack method="post" action=(selection.with("action", "edit").link("preview")) {
            section.card {
                header { h2 { "Body" } }
                @match one.as_ref().map(editable_text) {
                    Some(Some(text)) => div.stack {
                        // HTML drops a first line break.
                        textarea name="new-body" rows="14" aria-label="Body" spellcheck="false" autocomplete="off" {
                            "\n" (params.all("new-body").next().unwrap_or(&text))
                        }
                        @if one.as_ref().is_some_and(Entry::is_json) {
                            label.small {
                                input type="checkbox" name="raw" checked[params.get("raw").is_some()];
                                " Take it even if it is not valid JSON"
                            }
                        }
                    },
                    Some(None) => p.muted {
                        (prose("This body is over 1 MiB, or is not text that a browser would keep intact. Use \
                                `poison-guard edit --file`."))
                    },
                    None => p.muted {
                        (prose("Select one message to edit its body here. `poison-guard edit --exec` mends many."))
                    },
                }
            }
            section.card {
                header { h2 { "Headers" } }
                table.pairs { tbody {
                    @for (name, value, is_text) in &own { (header_row(params, &typed, name, value, *is_text)) }
                    @for (name, value) in added {
                        tr {
                            th {
                                input.mono name="header-name" value=(name) placeholder="Header to set"
                                    aria-label="Header to set";
                            }
                            td {
                                input.mono name="header-value" value=(value) placeholder="Its value"
                                    aria-label="Its value";
                            }
                        }
                    }
                } }
                @if one.is_none() {
                    div.fields {
                        @for name in params.filled("remove").chain([""]) {
                            (field("Header to remove", "remove", name, ""))
                        }
                    }
                }
            }
            div.row {
                button.primary { "Preview the edit" }
                a.button href=(selection.link(if one.is_some() { "message" } else { "failures" })) { "Cancel" }
            }
        }
    };
    Ok(Page::new(title, content).status(problem))
}

fn header_row(params: &Params, typed: &[(&str, &str)], name: &str, value: &str, is_text: bool) -> Markup {
    let value = typed.iter().find(|(typed, _)| is_text && *typed == name).map_or(value, |(_, typed)| typed);
    html! {
        tr {
            th.mono scope="row" { (brief(name)) }
            td { div.row {
                @if is_text {
                    input type="hidden" name="header-name" value=(name);
                    input.mono.grow name="header-value" value=(value) aria-label=(brief(name));
                } @else {
                    code.grow { (brief(value)) }
                }
                label.small {
                    input type="checkbox" name="remove" value=(name)
                        checked[params.all("remove").any(|other| other == name)]; " Remove"
                }
            } }
        }
    }
}

/// The headers that an edit may touch, and whether each is a text that a form keeps intact.
fn own_headers(entry: &Entry) -> Vec<(String, String, bool)> {
    let plain = |text: &str| !text.contains(['\r', '\n', '\0']);
    let allowed = |name: &str| plain(name) && Edit::default().remove_header(name).check().is_ok();
    let headers = fields(entry, "headers").into_iter().filter(|(name, _)| allowed(name));
    let is_text = |name: &str, value: &str| plain(value) && entry.properties().text(name) == Some(value);
    headers.map(|(name, value)| (name.clone(), value.clone(), is_text(&name, &value))).collect()
}

/// The body, unless a form would alter it: a browser replaces NUL, and sends each line break as CRLF.
fn editable_text(entry: &Entry) -> Option<String> {
    let content = entry.content();
    let text = str::from_utf8(&content).ok().filter(|text| text.len() <= LARGEST_BODY && !text.contains('\0'))?;
    let as_sent = text.replace("\r\n", "\n").replace('\r', "\n").replace('\n', "\r\n");
    (with_line_breaks_of(text, &as_sent) == text).then(|| text.into())
}

fn with_line_breaks_of(old: &str, sent: &str) -> String {
    if old.contains("\r\n") { sent.into() } else { sent.replace("\r\n", "\n") }
}

/// The edit that a form asks for. `one` is the message, if there is only one.
pub fn read(params: &Params, one: Option<&Entry>) -> Result<Edit, Problem> {
    let (mut edit, own) = (Edit::default().raw(params.get("raw").is_some()), one.map(own_headers).unwrap_or_default());
    for (name, value) in params.all("header-name").zip(params.all("header-value")) {
        let unchanged = own.iter().any(|(own, text, _)| own == name && text == value);
        if name.is_empty() && !value.is_empty() {
            return Err(Problem::bad_input(format!("The header with the value {value:?} needs a name.")));
        } else if !name.is_empty() && !unchanged && params.all("remove").all(|removed| removed != name) {
            edit = edit.set_header(name, value);
        }
    }
    edit = params.filled("remove").fold(edit, Edit::remove_header);
    if let Some(sent) = params.all("new-body").next() {
        let old = one.and_then(editable_text).ok_or_else(|| Problem::bad_input("This body cannot be edited here."))?;
        let new = with_line_breaks_of(&old, sent);
        if new != old {
            edit = edit.replace_body(old.into(), new.into());
        }
    }
    edit.check()?;
    Ok(edit)
}
