//! Operates a dead-letter queue: look, replay, edit, discard. The `poison-guard` CLI is a thin layer over this.
//!
//! A change takes two steps. [`Dlq::plan`] looks and lets go, so that nothing is held while a person decides. The
//! change then touches only the messages that the plan saw, writes to the audit trail first, and removes a
//! message only after the broker has confirmed its copy.
//!
//! ```
//! use lapin_poison_guard::dlq::{Dlq, Error, Filter, Replay};
//!
//! async fn replay_timeouts(uri: &str) -> Result<u64, Error> {
//!     let dlq = Dlq::connect(uri, "orders.dlq").await?;
//!     let plan = dlq.plan(Filter::default().error_name("Timeout")).await?;
//!     let outcome = dlq.replay(plan, &Replay::default(), "the database is back").await?;
//!     Ok(outcome.changed)
//! }
//! ```

mod audit;
pub(crate) mod cause;
mod change;
mod check;
mod content;
mod discard;
mod edit;
mod entry;
mod error;
mod file;
mod filter;
mod kind;
mod layout;
#[cfg(feature = "management")]
mod management;
mod names;
mod plan;
mod reader;
mod record;
mod replay;
mod route;
mod select;
#[cfg(feature = "ui")]
pub(crate) mod snapshot;
mod stats;
mod text;
mod trail;
mod transfer;
mod writers;

use std::fmt;
use std::sync::Arc;

use lapin::types::is_sendable_short_string;
use serde::Serialize;
use tokio_util::sync::CancellationToken;
pub use uuid::Uuid;

pub use audit::{Action, ActionKind};
pub use cause::DeadLetterCause;
pub use change::{Outcome, Skipped};
#[cfg(any(feature = "management", feature = "ui"))]
pub(crate) use check::worst_first;
pub use check::{Finding, FindingKind, Health, Overview};
pub use edit::Edit;
pub use entry::Entry;
pub use error::Error;
pub use filter::Filter;
pub use layout::{Layout, Policy, Role};
#[cfg(feature = "management")]
pub use management::{Management, Protection};
pub use plan::Plan;
pub use replay::{Canary, Halt, Replay};
pub use select::Unmatched;
pub use stats::{Arrivals, Group, Stats};
pub use text::{parse_time, printable};
pub use trail::AuditStorage;
// For the CLI, which is a crate of its own. They are no part of the API.
#[doc(hidden)]
pub use {
    content::format_body,
    text::{explain, format_time, parse_moment, printable_lines, without_passwords},
};

use crate::Endpoint;
use crate::broker::{ACCESS_REFUSED, Connection, Object, PRECONDITION_FAILED, QueueState, reply_code};
use crate::topology::is_absent;
use reader::Reader;
use select::Selector;

/// How often the message was replayed.
const REPLAYS: &str = "dlq-replays";
/// The [`Action::id`] of its last replay.
const REPLAY_ID: &str = "dlq-replay-id";
/// How often it was edited.
const EDITS: &str = "dlq-edits";
/// The [`Action::id`] of its last edit.
const EDIT_ID: &str = "dlq-edit-id";

type Progress = dyn Fn(Phase, u64, u64) + Send + Sync;

/// The work that [`Dlq::on_progress`] tells of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Phase {
    /// Messages are read.
    Reading,
    /// Messages are replayed, edited, discarded or added.
    Changing,
    /// A replay waits for its canaries to come back. It counts seconds.
    Watching,
}

/// A dead-letter queue, and a connection to its broker. Clones share the connection.
#[derive(Clone)]
pub struct Dlq {
    connection: Arc<dyn Connection>,
    name: String,
    user: Option<String>,
    operator: String,
    risk_delivery_limit: bool,
    #[cfg(feature = "management")]
    management: Option<Management>,
    audit_storage: AuditStorage,
    stop: CancellationToken,
    progress: Arc<Progress>,
    unmatched: Arc<dyn Fn(&Unmatched) + Send + Sync>,
}

/// How much of a queue a look covered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct View {
    /// The messages that were read.
    pub seen: u64,
    /// Those that the filter selected.
    pub selected: u64,
    /// False if another reader may have held messages, which are then missing from the result.
    pub complete: bool,
    /// True if the messages were not back in the queue after the look. See [`Error::Vanished`].
    pub vanished: bool,
}

impl Dlq {
    /// Connects to the broker that has the queue `name`. It takes a URI, an [`Endpoint`] or a `&FakeBroker`.
    pub async fn connect(endpoint: impl Into<Endpoint>, name: &str) -> Result<Self, Error> {
        check_name(name)?;
        let endpoint = endpoint.into();
        Ok(Self {
            connection: endpoint.connect().await?,
            name: name.into(),
            user: endpoint.user(),
            operator: gethostname::gethostname().to_string_lossy().into(),
            risk_delivery_limit: false,
            #[cfg(feature = "management")]
            management: None,
            audit_storage: AuditStorage::default(),
            stop: CancellationToken::new(),
            progress: Arc::new(|_, _, _| {}),
            unmatched: Arc::new(|_| {}),
        })
    }

    /// Names who acts, for the audit trail, beside the broker's user. The default is the host's name.
    pub fn operator(mut self, name: impl Into<String>) -> Self {
        self.operator = name.into();
        self
    }

    /// Allows looking at a queue that may have a delivery limit, or has a consumer. See [`Error::UnknownLimit`] and
    /// [`Error::Consumed`].
    pub fn risk_delivery_limit(mut self, risk: bool) -> Self {
        self.risk_delivery_limit = risk;
        self
    }

    /// Calls `progress` now and then with the work at hand, how much of it is done, and how much there is.
    pub fn on_progress(mut self, progress: impl Fn(Phase, u64, u64) + Send + Sync + 'static) -> Self {
        self.progress = Arc::new(progress);
        self
    }

    /// Calls `unmatched` when a filter has selected nothing, with each of its values that no message has.
    pub fn on_unmatched(mut self, unmatched: impl Fn(&Unmatched) + Send + Sync + 'static) -> Self {
        self.unmatched = Arc::new(unmatched);
        self
    }

    /// Asks the management API, before each look, for the queue's type, limits and bindings.
    #[cfg(feature = "management")]
    pub fn management(mut self, management: Management) -> Self {
        self.management = Some(management);
        self
    }

    /// Sets what the audit trail is declared as, if it is missing.
    pub fn audit_in(mut self, storage: AuditStorage) -> Self {
        self.audit_storage = storage;
        self
    }

    /// Ends a change early, with [`Halt::Stopped`], once `stop` is cancelled. The queue keeps its order.
    pub fn stop_on(mut self, stop: CancellationToken) -> Self {
        self.stop = stop;
        self
    }

    /// The name of the queue.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Calls `visit` with each selected message, in the order of the queue, and leaves the queue as it was.
    ///
    /// Other readers cannot see the messages meanwhile, so `visit` should not wait.
    pub async fn browse(&self, filter: &Filter, visit: impl FnMut(Entry)) -> Result<View, Error> {
        self.scan(&self.name, filter, visit, |_| {}).await
    }

    /// Groups the selected messages.
    pub async fn stats(&self, filter: &Filter) -> Result<Stats, Error> {
        let mut stats = Stats::default();
        stats.view = self.browse(filter, |entry| stats.add(&entry)).await?;
        Ok(stats)
    }

    /// The message with this id.
    pub async fn find(&self, id: Uuid) -> Result<Entry, Error> {
        self.first(&Filter::id(id)).await?.ok_or(Error::NoMessage(id))
    }

    /// The first message that the filter selects.
    pub async fn first(&self, filter: &Filter) -> Result<Option<Entry>, Error> {
        let mut found = None;
        let view = self.browse(&Filter { limit: Some(1), ..filter.clone() }, |entry| found = Some(entry)).await?;
        // An edit would not find it again, and would blame another reader.
        if view.vanished { Err(Error::Vanished(self.name.clone())) } else { Ok(found) }
    }

    /// How many messages wait in a queue of this broker. It does not look at them.
    pub async fn depth(&self, queue: &str) -> Result<u64, Error> {
        Ok(self.state(queue).await?.ok_or_else(|| Error::NoQueue(queue.into()))?.ready.into())
    }

    /// Closes the connection. Dropping it is as safe, but the broker logs a warning.
    pub async fn close(self) {
        self.connection.close().await;
    }

    async fn scan(
        &self,
        queue: &str,
        filter: &Filter,
        mut visit: impl FnMut(Entry),
        mut weigh: impl FnMut(u32),
    ) -> Result<View, Error> {
        let kind = self.permit_look(queue).await?;
        let mut reader = Reader::open(self, (queue, kind), None, Vec::new()).await?;
        let mut selector = Selector::new(filter);
        while reader.advance().await? {
            while let Some((_held, entry)) = reader.next().await? {
                weigh(entry.weight());
                if selector.takes(&entry) {
                    reader.view.selected += 1;
                    visit(entry);
                }
            }
        }
        let view = reader.close().await?;
        selector.finish()?.iter().for_each(&*self.unmatched);
        Ok(view)
    }

    /// Whether the object now exists with these settings, or `None` if the user may not declare it.
    async fn declare(&self, object: &Object) -> Result<Option<bool>, Error> {
        match self.connection.channel().await?.declare(object).await {
            Ok(()) => Ok(Some(true)),
            Err(error) if reply_code(&error) == Some(PRECONDITION_FAILED) => Ok(Some(false)),
            Err(error) if reply_code(&error) == Some(ACCESS_REFUSED) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// Declares objects. If the user may not, operators must have provided them, which the first publish shows.
    async fn provide(&self, objects: &[Object]) -> Result<(), Error> {
        for object in objects {
            match self.declare(object).await? {
                Some(true) => {}
                Some(false) => return Err(Error::Refused(format!("{object} exists with other settings; rename it"))),
                None => break,
            }
        }
        Ok(())
    }

    async fn state(&self, queue: &str) -> Result<Option<QueueState>, Error> {
        check_name(queue)?;
        present(self.connection.channel().await?.inspect(queue).await)
    }

    async fn has_exchange(&self, name: &str) -> Result<bool, Error> {
        if !is_sendable_short_string(name) {
            return Ok(false);
        }
        Ok(present(self.connection.channel().await?.find_exchange(name).await)?.is_some())
    }

    fn report(&self, work: Phase, done: u64, total: u64) {
        (self.progress)(work, done, total);
    }
}

fn present<T>(result: lapin::Result<T>) -> Result<Option<T>, Error> {
    match result {
        Err(error) if is_absent(&error) => Ok(None),
        other => Ok(Some(other?)),
    }
}

/// The broker takes an empty name for "the last queue declared", and drops line breaks from a declared one.
fn check_name(queue: &str) -> Result<(), Error> {
    if queue.is_empty() || !is_sendable_short_string(queue) || queue.contains(['\r', '\n']) {
        return Err(Error::NoQueue(queue.into()));
    }
    Ok(())
}

impl fmt::Debug for Dlq {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dlq").field("name", &self.name).finish_non_exhaustive()
    }
}
