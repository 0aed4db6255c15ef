//! The filter's form, and its conditions in words.

use std::collections::BTreeSet;

use maud::{Markup, html};

use super::parts::{brief, field, time};
use crate::dlq::{Group, cause, parse_time};
use crate::ui::params::{FILTER_FIELDS, Params};

/// `groups` gives the values to suggest.
pub fn form(selection: &Params, groups: &[&Group]) -> Markup {
    let suggestions = |name| -> BTreeSet<_> {
        let values = groups.iter().take(100).filter_map(|group| match name {
            "class" => group.error_name.as_deref(),
            "cause" => cause::name(&group.cause),
            _ => group.consumer_version.as_deref(),
        });
        values.filter(|value| value.len() < 300).collect()
    };
    html! {
        form.stack role="search" action="failures" {
            input type="hidden" name="dlq" value=(selection.text("dlq"));
            div.search {
                @for (name, label, _) in &FILTER_FIELDS[..2] {
                    input type="search" name=(name) value=(selection.text(name)) placeholder={ (label) "…" }
                        aria-label=(label);
                }
                button { "Search" }
            }
            details {
                summary.small { "More filters" }
                div.fields {
                    @for (name, label, example) in &FILTER_FIELDS[2..] {
                        @match *name {
                            "without" => @for value in selection.filled(name) {
                                input type="hidden" name=(name) value=(value);
                            },
                            "id" => (field(label, name, &Vec::from_iter(selection.filled(name)).join(","), example)),
                            "header" => @for value in selection.filled(name).chain([""]) {
                                (field(label, name, value, example))
                            },
                            "class" | "cause" | "consumer-version" => label.field {
                                span { (label) }
                                input name=(name) value=(selection.text(name)) list=(name) autocomplete="off";
                            },
                            _ => (field(label, name, selection.text(name), example)),
                        }
                    }
                }
            }
        }
        // Apart from the form, which a new look then leaves as it is.
        @for name in ["class", "cause", "consumer-version"] {
            datalist id=(name) { @for value in suggestions(name) { option value=(value); } }
        }
        @if selection.retain(|name, _| name != "dlq") != Params::default() {
            div.row.small {
                @for (name, value, text) in conditions(selection) {
                    a.chip href=(selection.retain(|field, other| (field, other) != (name, value)).link("failures"))
                        title="Remove this condition" { (text) " ×" }
                }
                a href=(Params::of(selection.text("dlq")).link("failures")) { "Clear all" }
            }
        }
    }
}

/// Each condition's field, value and wording.
pub fn conditions(selection: &Params) -> impl Iterator<Item = (&'static str, &str, Markup)> {
    FILTER_FIELDS.into_iter().flat_map(|(name, label, _)| {
        selection.filled(name).map(move |value| {
            let moment = parse_time(value).filter(|_| matches!(name, "since" | "until"));
            (name, value, html! { (label) " " b { @if moment.is_some() { (time(moment)) } @else { (brief(value)) } } })
        })
    })
}
