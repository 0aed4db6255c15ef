//! What all requests share.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};

use super::Ui;
use super::cached::{Cached, State};
use super::change::Changes;
use super::problem::Problem;
use super::queue::Queue;
use crate::dlq::{Error, Finding, FindingKind, Health, Overview, worst_first};

pub const OVERVIEW_AGE: Duration = Duration::from_secs(5);

pub struct App {
    pub ui: Arc<Ui>,
    pub changes: Changes,
    queues: Mutex<HashMap<String, Arc<Queue>>>,
    listing: Cached<Listing>,
}

/// The queues of the first page.
#[derive(Default)]
pub struct Listing {
    /// Worst first.
    pub rows: Vec<Overview>,
    /// Why some of the named queues could not be checked.
    pub unchecked: Vec<Problem>,
}

impl App {
    pub fn new(ui: Ui) -> Self {
        Self { ui: ui.into(), changes: Changes::default(), queues: Mutex::default(), listing: Cached::default() }
    }

    /// It takes no look, and so is renewed while someone watches.
    pub async fn listing(&self) -> State<Listing> {
        let list = list(self.ui.clone(), self.queues.lock().unwrap().values().cloned().collect());
        self.listing.get(|state| state.is_missing() || state.is_older_than(OVERVIEW_AGE), list).await
    }

    /// The DLQ of this name, if it is one that the pages show.
    pub async fn queue(&self, name: &str) -> Result<Arc<Queue>, Problem> {
        if let Some(queue) = self.queues.lock().unwrap().get(name) {
            return Ok(queue.clone());
        }
        if !self.shows(name).await? {
            return Err(Problem::not_found(format!(
                "{name:?} is not one of the dead-letter queues that are shown here."
            )));
        }
        let new = || Arc::new(Queue::new(self.ui.clone(), name));
        Ok(self.queues.lock().unwrap().entry(name.into()).or_insert_with(new).clone())
    }

    async fn shows(&self, name: &str) -> Result<bool, Problem> {
        if !self.ui.queues.is_empty() {
            return Ok(self.ui.queues.contains(name));
        }
        let lists = |listing: &State<Listing>| {
            listing.value.iter().flat_map(|listing| &listing.rows).any(|row| row.dlq.as_deref() == Some(name))
        };
        if lists(&self.listing().await) {
            return Ok(true);
        }
        let latest = self.listing.loaded().await;
        if lists(&latest) { Ok(true) } else { latest.problem.map_or(Ok(false), Err) }
    }
}

async fn list(ui: Arc<Ui>, open: Vec<Arc<Queue>>) -> Result<Listing, Problem> {
    let being_read = || open.iter().filter(|queue| queue.is_being_read()).map(|queue| &queue.name);
    let mut held: HashSet<_> = being_read().collect();
    let (mut listing, mut unlisted) = (Listing::default(), ui.queues.clone());
    #[cfg(feature = "management")]
    if let Some(management) = &ui.management {
        listing.rows = management.overview().await?;
        if !ui.queues.is_empty() {
            listing.rows.retain(|row| row.dlq.as_ref().is_some_and(|dlq| ui.queues.contains(dlq)));
        }
    }
    unlisted.retain(|name| listing.rows.iter().all(|row| row.dlq.as_ref() != Some(name)));
    let check = async |name: String| {
        let dlq = ui.connect(&name).await?;
        let result = dlq.overview().await;
        dlq.close().await;
        Ok::<_, Error>(result.map_err(Problem::from))
    };
    let results: Vec<_> = stream::iter(unlisted).map(check).buffered(4).try_collect().await?;
    for result in results {
        match result {
            Ok(row) => listing.rows.push(row),
            Err(unchecked) => listing.unchecked.push(unchecked),
        }
    }
    held.extend(being_read());
    for row in &mut listing.rows {
        // Its count would be too low, and a full queue could pass for a healthy one.
        let Some(name) = row.dlq.clone().filter(|dlq| held.contains(dlq)) else { continue };
        let health = Health::Warning;
        row.findings
            .push(Finding::new(FindingKind::Queue, &name).noted(health, "is being read, so it cannot be counted"));
        (row.dead, row.health) = (None, row.health.max(health));
    }
    worst_first(&mut listing.rows);
    Ok(listing)
}
