//! Applies a filter to a whole queue, and tells what is wrong with one that selects nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Serialize;

use super::filter::{FIELDS, header_text, starts_id};
use super::{Entry, Error, Filter, Uuid};
use crate::header::Lookup;

/// How many other values an answer names.
const MOST_VALUES: usize = 12;

/// A value in a filter that no message has.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Unmatched {
    /// What it was compared with, such as `cause`.
    pub field: String,
    /// The value.
    pub wanted: String,
    /// The first values that messages do have.
    pub existing: BTreeSet<String>,
    /// Whether there are more of those.
    pub more: bool,
    /// Another field in which a message has the value.
    pub found_as: Option<&'static str>,
}

impl Unmatched {
    fn see(&mut self, value: &str) {
        if self.existing.len() < MOST_VALUES {
            self.existing.insert(value[..value.floor_char_boundary(200)].into());
        } else {
            self.more |= !self.existing.contains(value);
        }
    }
}

impl fmt::Display for Unmatched {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "no message has the {} {:?}", self.field, self.wanted)?;
        if let Some(field) = self.found_as {
            write!(f, ", which is a {field}")?;
        }
        let existing: Vec<_> = self.existing.iter().map(|value| format!("{value:?}")).collect();
        match existing.is_empty() {
            true => write!(f, "; none has any"),
            false => write!(f, "; they have {}{}", existing.join(", "), if self.more { " and others" } else { "" }),
        }
    }
}

/// A [`Filter`] at work on the messages of one queue, in their order.
#[derive(Debug)]
pub(super) struct Selector<'a> {
    filter: &'a Filter,
    selected: u64,
    seen: bool,
    /// For each of [`FIELDS`], and each header of the filter, until a message has the value.
    fields: [Option<Unmatched>; FIELDS.len()],
    headers: Vec<Option<Unmatched>>,
    /// The first ids that start with each prefix.
    ids: BTreeMap<&'a str, BTreeSet<Uuid>>,
}

impl<'a> Selector<'a> {
    /// Starts at the head of the queue.
    pub(super) fn new(filter: &'a Filter) -> Self {
        let missing = |field, wanted: &str| Unmatched { field, wanted: wanted.into(), ..Unmatched::default() };
        let fields = FIELDS.map(|field| Some(missing(field.name.into(), (field.wanted)(filter)?)));
        let headers = filter.headers.iter().map(|(name, value)| match value {
            Some(value) => Some(missing(format!("header {name:?} with the value"), value)),
            None => Some(missing("header".into(), name)),
        });
        Self { filter, selected: 0, seen: false, fields, headers: headers.collect(), ids: BTreeMap::new() }
    }

    /// Whether the next message is selected.
    pub(super) fn takes(&mut self, entry: &Entry) -> bool {
        self.takes_id(entry.id);
        if self.selected == 0 {
            self.compare(entry);
        }
        let taken = self.filter.takes(entry, self.selected);
        self.selected += u64::from(taken);
        taken
    }

    pub(super) fn takes_id(&mut self, id: Uuid) -> bool {
        for prefix in self.filter.id_prefixes.iter().filter(|prefix| starts_id(prefix, id)) {
            let ids = self.ids.entry(prefix).or_default();
            ids.extend((ids.len() < 5).then_some(id));
        }
        self.filter.has_id(id)
    }

    fn compare(&mut self, entry: &Entry) {
        self.seen = true;
        for (field, slot) in FIELDS.iter().zip(&mut self.fields) {
            let value = (field.actual)(entry);
            slot.take_if(|missing| value.unwrap_or_default() == missing.wanted);
            let Some(missing) = slot else { continue };
            value.inspect(|value| missing.see(value));
            let has_it = FIELDS.iter().find(|other| (other.actual)(entry) == Some(&missing.wanted));
            missing.found_as = missing.found_as.or(has_it.map(|other| other.name));
        }
        for (header, slot) in self.filter.headers.iter().zip(&mut self.headers) {
            slot.take_if(|_| entry.has_header(header));
            let Some(missing) = slot else { continue };
            if header.1.is_some() {
                entry.properties().value(&header.0).inspect(|value| missing.see(&header_text(value)));
            } else {
                let names = entry.properties().headers().iter().flatten().map(|(name, _)| name.as_str());
                // The guard's many headers would crowd out the user's.
                let same_kind = |name: &&str| name.starts_with("dlq-") == header.0.starts_with("dlq-");
                names.filter(same_kind).for_each(|name| missing.see(name));
            }
        }
    }

    /// If nothing was selected, the values that no message has. It fails if a prefix starts more than one id.
    pub(super) fn finish(self) -> Result<Vec<Unmatched>, Error> {
        if let Some((prefix, ids)) = self.ids.into_iter().find(|(_, ids)| ids.len() > 1) {
            return Err(Error::Ambiguous { prefix: prefix.into(), ids: ids.into_iter().collect() });
        }
        let unmatched = self.fields.into_iter().chain(self.headers).flatten();
        Ok(unmatched.filter(|_| self.seen && self.selected == 0).collect())
    }
}
