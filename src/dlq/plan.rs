//! What a change will touch.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::route::{Origin, origin};
use super::{Dlq, Entry, Error, Filter, Stats, Uuid};

const SAMPLES: usize = 3;

/// The messages that a change will touch. It holds none of them, and may be kept for any time.
#[derive(Debug, Default)]
pub struct Plan {
    /// What was selected.
    pub stats: Stats,
    pub(super) filter: Filter,
    /// How many messages have each id. One that fails again gets a new id, so a replay cannot loop.
    ids: HashMap<Uuid, u32>,
    /// It knows no ids, and takes what the filter selects.
    pub(super) unseen: bool,
    pub(super) origins: BTreeMap<Origin, u64>,
    /// The keys that wait for one of the messages, in each origin.
    pub(super) parked: BTreeMap<Origin, BTreeSet<String>>,
    samples: Vec<Entry>,
    /// The weight of each message in the queue.
    pub(super) sizes: Vec<u32>,
}

impl Plan {
    pub(super) fn new(filter: Filter) -> Self {
        Self { filter, ..Self::default() }
    }

    /// A plan for the first `count` messages that the filter selects, whichever they are.
    pub(super) fn unseen(filter: Filter, count: u64) -> Self {
        let mut plan = Self { unseen: true, ..Self::new(filter) };
        plan.stats.view.selected = count;
        plan
    }

    /// A plan for one message that has been read.
    pub fn of(entry: &Entry) -> Self {
        let mut plan = Self::new(Filter::id(entry.id));
        plan.add(entry);
        (plan.stats.view.seen, plan.stats.view.selected, plan.stats.view.complete) = (1, 1, true);
        plan
    }

    /// The queues that the messages failed in, and how many failed in each.
    pub fn queues(&self) -> impl Iterator<Item = (Option<&str>, u64)> {
        self.origins.iter().map(|((queue, _), count)| (queue.as_deref(), *count))
    }

    /// The keys of ordered queues that wait for one of the messages, and that a discard would let go on.
    pub fn parked_keys(&self) -> impl Iterator<Item = &str> {
        self.parked.values().flatten().map(String::as_str)
    }

    /// The first few of the messages, for a preview.
    pub fn samples(&self) -> &[Entry] {
        &self.samples
    }

    pub(super) fn add(&mut self, entry: &Entry) {
        *self.ids.entry(entry.id).or_default() += 1;
        self.stats.add(entry);
        if entry.is_note() {
            return;
        }
        *self.origins.entry(origin(entry)).or_default() += 1;
        if let Some(key) = &entry.parked_key {
            self.parked.entry(origin(entry)).or_default().insert(key.clone());
        }
        if self.samples.len() < SAMPLES {
            self.samples.push(entry.clone());
        }
    }

    pub(super) fn has(&self, entry: &Entry) -> bool {
        (self.unseen || self.ids.get(&entry.id).is_some_and(|left| *left > 0)) && self.filter.takes(entry, 0)
    }

    /// Whether the plan still has a message that it [`has`](Self::has), which it then no longer does.
    pub(super) fn take(&mut self, entry: &Entry) -> bool {
        self.unseen || self.ids.get_mut(&entry.id).filter(|left| **left > 0).map(|left| *left -= 1).is_some()
    }
}

impl Dlq {
    /// Looks at the queue, and notes the selected messages for a change.
    pub async fn plan(&self, filter: Filter) -> Result<Plan, Error> {
        let (mut plan, mut sizes) = (Plan::new(filter.clone()), Vec::new());
        plan.stats.view = self.scan(&self.name, &filter, |entry| plan.add(&entry), |size| sizes.push(size)).await?;
        if plan.stats.view.vanished {
            return Err(Error::Vanished(self.name.clone()));
        }
        Ok(Plan { sizes, ..plan })
    }

    /// A plan for as many messages as the queue has now, made with no look, so that the change reads the queue once.
    ///
    /// It has a count, and no groups. A message that cannot be changed is found only on the way: it stays, and is
    /// listed in [`Outcome::failed`](super::Outcome::failed).
    pub async fn plan_all(&self) -> Result<Plan, Error> {
        self.permit_look(&self.name).await?;
        let state = super::reader::measure(self, &*self.connection.channel().await?, &self.name).await?;
        let mut plan = Plan::unseen(Filter::default(), state.ready.into());
        (plan.stats.view.seen, plan.stats.view.complete) = (state.ready.into(), state.consumers == 0);
        Ok(plan)
    }

    /// The plan with its ids, which a change needs if it reads the queue more than once.
    pub(super) async fn with_ids(&self, plan: Plan) -> Result<Plan, Error> {
        if plan.unseen {
            self.plan(Filter { limit: Some(plan.stats.view.selected), ..plan.filter }).await
        } else {
            Ok(plan)
        }
    }
}
