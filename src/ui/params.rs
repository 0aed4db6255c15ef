//! The fields of an address or a form, and the [`Filter`] that they spell. Their names are the CLI's options.

use std::fmt::Display;
use std::str::FromStr;

use super::problem::Problem;
use crate::dlq::{Filter, parse_moment};

/// Each field of a filter: its name, its label, and an example.
pub const FILTER_FIELDS: [(&str, &str, &str); 18] = [
    ("reason", "Reason contains", ""),
    ("body", "Body contains", ""),
    ("class", "Class", ""),
    ("cause", "Cause", ""),
    ("consumer-version", "Consumer version", ""),
    ("since", "Failed since", "2h, or 2026-03-01 14:30"),
    ("until", "Failed before", "2h, or 2026-03-01 14:30"),
    ("from-queue", "Failed in queue", ""),
    ("routing-key", "Routing key", ""),
    ("header", "Header", "name, or name=value"),
    ("id", "Id", "whole, or its start"),
    ("message-id", "Message id", ""),
    ("correlation-id", "Correlation id", ""),
    ("type", "Type", ""),
    ("classification", "Classification", ""),
    ("max-replays", "Replayed fewer than", "times"),
    ("limit", "Only the first", "messages"),
    // `without=class` names the group that has no class. An empty field means no condition, as forms send those.
    ("without", "Without a", ""),
];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Params(Vec<(String, String)>);

impl Params {
    pub fn parse(encoded: &[u8]) -> Self {
        Self(form_urlencoded::parse(encoded).into_owned().collect())
    }

    /// The start of any link to a page of this DLQ.
    pub fn of(dlq: &str) -> Self {
        Self::default().with("dlq", dlq)
    }

    pub fn and(mut self, more: Self) -> Self {
        self.0.extend(more.0);
        self
    }

    /// Each value of a field, the empty ones too.
    pub fn all<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a str> {
        self.0.iter().filter(move |(field, _)| field == name).map(|(_, value)| value.as_str())
    }

    pub fn filled<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a str> {
        self.all(name).filter(|value| !value.is_empty())
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.filled(name).last()
    }

    pub fn text(&self, name: &str) -> &str {
        self.get(name).unwrap_or_default()
    }

    /// A field's value, or an error that names the field and what is `expected`.
    pub fn read<T>(&self, name: &str, expected: &str, parse: fn(&str) -> Option<T>) -> Result<Option<T>, Problem> {
        let bad = |value| Problem::bad_input(format!("“{name}” is {value:?}, but must be {expected}."));
        self.get(name).map(|value| parse(value.trim()).ok_or_else(|| bad(value))).transpose()
    }

    pub fn parsed<T: FromStr>(&self, name: &str, expected: &str) -> Result<Option<T>, Problem> {
        self.read(name, expected, |text| text.parse().ok())
    }

    pub fn with(&self, name: &str, value: impl Display) -> Self {
        self.retain(|field, _| field != name).and(Self(vec![(name.into(), value.to_string())]))
    }

    pub fn retain(&self, keep: impl Fn(&str, &str) -> bool) -> Self {
        Self(self.0.iter().filter(|(name, value)| keep(name, value)).cloned().collect())
    }

    /// A link to `page` with these fields.
    pub fn link(&self, page: &str) -> String {
        format!("{page}?{}", form_urlencoded::Serializer::new(String::new()).extend_pairs(&self.0).finish())
    }

    /// Only the DLQ and the filter. Ticked messages take the place of the filter.
    pub fn selection(&self) -> Self {
        let picked: Vec<_> = self.filled("pick").map(|id| ("id".into(), id.into())).collect();
        let is_filter = |name: &str| picked.is_empty() && FILTER_FIELDS.iter().any(|(field, ..)| *field == name);
        self.retain(|name, value| !value.is_empty() && (name == "dlq" || is_filter(name))).and(Self(picked))
    }

    /// Narrows the filter to the messages with this value in a field, or with none.
    pub fn narrowed(&self, field: &str, value: Option<&str>) -> Self {
        let others = self.retain(|name, value| name != field && (name, value) != ("without", field));
        match value.filter(|value| !value.is_empty()) {
            Some(value) => others.with(field, value),
            None => others.and(Self(vec![("without".into(), field.into())])),
        }
    }

    pub fn filter(&self) -> Result<Filter, Problem> {
        let lacks = |name| self.all("without").any(|field| field == name).then_some("");
        let text = |name| self.get(name).or(lacks(name)).map(String::from);
        let time = |name| self.read(name, "an age such as 2h, or a time such as 2026-03-01 14:30", parse_moment);
        let header = |text: &str| match text.split_once('=') {
            Some((name, value)) => (name.into(), Some(value.into())),
            None => (text.into(), None),
        };
        let mut filter = Filter {
            error_name: text("class"),
            cause: text("cause").as_deref().map(Into::into),
            consumer_version: text("consumer-version"),
            since: time("since")?,
            until: time("until")?,
            queue: text("from-queue"),
            routing_key: text("routing-key"),
            correlation_id: text("correlation-id"),
            message_id: text("message-id"),
            message_type: text("type"),
            classification: self.parsed("classification", "transient, non-retryable or unknown")?,
            max_replays: self.parsed("max-replays", "a whole number")?,
            headers: self.filled("header").map(header).collect(),
            reason: text("reason"),
            body: text("body"),
            limit: self.parsed("limit", "a whole number")?,
            ..Filter::default()
        };
        for id in self.filled("id").flat_map(|ids| ids.split(',')) {
            filter.add_id(id)?;
        }
        Ok(filter)
    }
}
