use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use serde::Serialize;

use super::{DeadLetterCause, Entry, View, cause};

/// The selected messages, grouped by how they failed.
#[derive(Clone, Debug, Default)]
pub struct Stats {
    /// How much of the queue this covers.
    pub view: View,
    groups: HashMap<Key, Group>,
    /// How many failed in each second.
    seconds: BTreeMap<u64, u64>,
}

/// The error's name, the cause and the version.
type Key = (Option<String>, Option<DeadLetterCause>, Option<String>);

/// Messages with the same error name, cause and consumer version.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Group {
    /// How many there are.
    pub count: u64,
    /// Their [`Entry::error_name`].
    #[serde(rename = "class")]
    pub error_name: Option<String>,
    /// Their [`Entry::cause`].
    pub cause: Option<DeadLetterCause>,
    /// Their [`Entry::consumer_version`].
    pub consumer_version: Option<String>,
    /// The earliest failure, in Unix seconds.
    pub first_seen: Option<u64>,
    /// The latest failure, in Unix seconds.
    pub last_seen: Option<u64>,
    /// The start of the first one's reason.
    pub sample_reason: Option<String>,
}

/// Failures in equal spans of time.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Arrivals {
    /// When the first span starts, in Unix seconds.
    pub start: u64,
    /// The length of each span, in seconds.
    pub step: u64,
    /// How many messages failed in each.
    pub counts: Vec<u64>,
}

impl Stats {
    pub(super) fn add(&mut self, entry: &Entry) {
        let Entry { error_name, cause, consumer_version, reason, .. } = entry;
        let failed_at = entry.failed_at;
        let group = self
            .groups
            .entry((error_name.clone(), cause.clone(), consumer_version.clone()))
            .or_insert_with_key(|key| {
                let (error_name, cause, consumer_version) = key.clone();
                let sample_reason = reason.as_ref().map(|reason| reason.chars().take(500).collect());
                Group { error_name, cause, consumer_version, sample_reason, ..Group::default() }
            });
        group.count += 1;
        if let Some(time) = failed_at {
            group.first_seen = Some(group.first_seen.map_or(time, |first| first.min(time)));
            group.last_seen = group.last_seen.max(failed_at);
            *self.seconds.entry(time).or_default() += 1;
        }
    }

    /// The groups, largest first.
    pub fn groups(&self) -> Vec<&Group> {
        let mut groups: Vec<_> = self.groups.values().collect();
        groups.sort_unstable_by_key(|it| {
            (Reverse(it.count), &it.error_name, cause::name(&it.cause), &it.consumer_version)
        });
        groups
    }

    /// The failures over time, in at most `spans` spans. `None` if no message tells when it failed.
    pub fn arrivals(&self, spans: u16) -> Option<Arrivals> {
        let (start, end) = (*self.seconds.first_key_value()?.0, *self.seconds.last_key_value()?.0);
        let least = (end - start) / u64::from(spans.max(1)) + 1;
        let round = [1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21_600, 43_200];
        let step = round.into_iter().find(|step| *step >= least).unwrap_or(least.next_multiple_of(86_400));
        let mut counts = vec![0; ((end - start) / step + 1) as usize];
        for (time, count) in &self.seconds {
            counts[((time - start) / step) as usize] += count;
        }
        Some(Arrivals { start, step, counts })
    }
}
