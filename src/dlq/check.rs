//! How a guard's queues are doing, as far as AMQP shows. The management API shows more.

use std::cmp::Reverse;

use serde::Serialize;

use super::{Dlq, Error, Layout, names};
use crate::Endpoint;
use crate::broker::Object;
use crate::topology::{self, DeadLetters, Destination};

/// How one queue or exchange is doing, or one thing that is wrong with it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// What it is about.
    pub kind: FindingKind,
    /// Its name.
    pub name: String,
    /// The verdict.
    pub health: Health,
    /// The messages that wait in a queue.
    pub ready: Option<u32>,
    /// A queue's consumers.
    pub consumers: Option<u32>,
    /// What is wrong, or worth knowing, or could not be checked.
    pub note: Option<String>,
    /// What to do about it.
    pub fix: Option<String>,
}

/// What a [`Finding`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum FindingKind {
    /// A queue.
    Queue,
    /// An exchange.
    Exchange,
    /// The policies of the queue that it names.
    Policy,
    /// A binding of that queue.
    Binding,
}

/// A verdict, from best to worst. As a number it is the exit code that monitors expect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    /// All is well.
    Ok,
    /// Someone should look.
    Warning,
    /// The guard cannot work, or a message can be lost.
    Critical,
}

/// One guarded queue, or one DLQ that no guard has. A count that is not known, or does not apply, is `None`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Overview {
    /// The work queue, if there is just one.
    pub queue: Option<String>,
    /// The dead-letter queue.
    pub dlq: Option<String>,
    /// Whether the queues are a guard's.
    pub guarded: bool,
    /// The worst of the findings.
    pub health: Health,
    /// The work queue's consumers.
    pub consumers: Option<u64>,
    /// The messages that wait in the work queue.
    pub backlog: Option<u64>,
    /// Those that wait for a retry.
    pub retries: Option<u64>,
    /// Those that are suspected of a crash.
    pub suspects: Option<u64>,
    /// Those that wait behind a failed message of their key, and the guard's records of such keys.
    pub parked: Option<u64>,
    /// The dead letters.
    pub dead: Option<u64>,
    /// The findings that have a note, worst first.
    pub findings: Vec<Finding>,
}

/// Sorts by health, then by dead letters, then by all that waits.
#[cfg(any(feature = "management", feature = "ui"))]
pub(crate) fn worst_first(rows: &mut [Overview]) {
    rows.sort_by_cached_key(|row| {
        let waiting: u64 = [row.backlog, row.retries, row.suspects, row.parked].into_iter().flatten().sum();
        (Reverse((row.health, row.dead.unwrap_or(0), waiting)), row.queue.clone(), row.dlq.clone())
    });
}

/// What one of a guard's queues is for, or `None` for an exchange.
pub(super) type Purpose = Option<Destination>;

impl Finding {
    pub(crate) fn new(kind: FindingKind, name: &str) -> Self {
        Self { kind, name: name.into(), health: Health::Ok, ready: None, consumers: None, note: None, fix: None }
    }

    pub(crate) fn noted(self, health: Health, note: impl Into<String>) -> Self {
        Self { health, note: Some(note.into()), ..self }
    }

    pub(super) fn fixed_by(self, fix: impl Into<String>) -> Self {
        Self { fix: Some(fix.into()), ..self }
    }

    pub(super) fn missing(self) -> Self {
        self.noted(Health::Critical, "missing").fixed_by("start the guard, or run the script that `topology` prints")
    }

    /// A queue, judged by what it holds.
    pub(super) fn of_queue(name: &str, to: Destination, counts: [Option<u32>; 2], max_dead: u32) -> Self {
        let [ready, consumers] = counts;
        let finding = Self { ready, consumers, ..Self::new(FindingKind::Queue, name) };
        let note = match to {
            Destination::DeadLetters if ready > Some(max_dead) => "holds dead letters",
            Destination::Suspects if ready > Some(0) => "holds messages that were running when a consumer died",
            Destination::Work if ready > Some(0) && consumers == Some(0) => "has messages and no consumer",
            _ => return finding,
        };
        finding.noted(Health::Warning, note)
    }
}

impl Overview {
    pub(super) fn new(queue: Option<&str>, dlq: Option<&str>, guarded: bool, mut findings: Vec<Finding>) -> Self {
        let queues = || findings.iter().filter(|finding| finding.kind == FindingKind::Queue);
        let named = |name: Option<&str>| queues().find(|finding| Some(finding.name.as_str()) == name);
        let sum = |wanted: fn(Destination) -> bool| {
            let is_wanted = |finding: &&Finding| names::parse_queue(&finding.name).is_some_and(|(_, to)| wanted(to));
            let own = queues().filter(|finding| guarded && Some(finding.name.as_str()) != queue).filter(is_wanted);
            own.filter_map(|finding| finding.ready.map(u64::from)).reduce(|sum, count| sum + count)
        };
        let row = Self {
            queue: queue.map(Into::into),
            dlq: dlq.map(Into::into),
            guarded,
            health: findings.iter().map(|finding| finding.health).max().unwrap_or(Health::Ok),
            consumers: named(queue).and_then(|work| work.consumers).map(Into::into),
            backlog: named(queue).and_then(|work| work.ready).map(Into::into),
            retries: sum(|to| matches!(to, Destination::Delay(_))),
            suspects: sum(|to| to == Destination::Suspects),
            parked: sum(|to| to == Destination::Parked),
            dead: named(dlq).and_then(|dlq| dlq.ready).map(Into::into),
            findings: Vec::new(),
        };
        findings.retain(|finding| finding.note.is_some());
        findings.sort_by_key(|finding| Reverse(finding.health));
        Self { findings, ..row }
    }
}

impl Layout {
    /// Checks that each queue and exchange exists with the guard's settings. It looks at no message.
    ///
    /// More than `max_dead` messages in the DLQ is a warning. AMQP shows neither bindings nor policies, as the last
    /// finding says. `Management::check`, behind the feature `management`, judges those too.
    pub async fn check(&self, endpoint: impl Into<Endpoint>, max_dead: u32) -> Result<Vec<Finding>, Error> {
        self.0.validate()?;
        let broker = Dlq::connect(endpoint, &self.0.queue).await?;
        let findings =
            async { broker.refuse_as_work_queue(&self.0.queue).await.and(broker.check(self, max_dead).await) };
        let findings = findings.await;
        broker.close().await;
        findings
    }

    /// All that must exist, with the work queue first.
    pub(super) fn expected(&self) -> Vec<(Object, Purpose)> {
        let purpose = |object: &Object| match object {
            Object::Queue { name, .. } => names::parse_queue(name).map(|(_, to)| to),
            _ => None,
        };
        let mut objects = vec![(self.0.work_queue(), Some(Destination::Work))];
        objects.extend(self.0.objects().into_iter().map(|object| (object.clone(), purpose(&object))));
        if let DeadLetters::Exchange { name, .. } = &self.0.dead_letters
            && !name.is_empty()
        {
            objects.push((Object::Exchange { name: name.clone(), kind: Default::default() }, None));
        }
        objects
    }
}

impl Dlq {
    /// The state of this DLQ, and of the guard's other queues if it has the name that a guard would give it.
    ///
    /// It takes no look, and uses AMQP alone, which lists no queues. So it knows only the default delays.
    pub async fn overview(&self) -> Result<Overview, Error> {
        self.refuse_work_queue(&self.name).await?;
        let exists = async |queue: String| self.state(&queue).await.is_ok_and(|state| state.is_some());
        if let Some(queue) = names::prefix_of_dlq(&self.name)
            && self.has_guard(queue).await
            && exists(queue.into()).await
        {
            let mut layout = Layout::new(queue);
            layout.0.ordered = exists(layout.0.queue_of(Destination::Parked)).await;
            for delay in std::mem::take(&mut layout.0.delays) {
                let found = exists(layout.0.queue_of(Destination::Delay(delay))).await;
                layout.0.delays.extend(found.then_some(delay));
            }
            return Ok(Overview::new(Some(queue), Some(&self.name), true, self.check(&layout, 0).await?));
        }
        let state = self.state(&self.name).await?.ok_or_else(|| Error::NoQueue(self.name.clone()))?;
        let finding =
            Finding::of_queue(&self.name, Destination::DeadLetters, [state.ready, state.consumers].map(Some), 0);
        Ok(Overview::new(None, Some(&self.name), false, vec![finding]))
    }

    async fn check(&self, layout: &Layout, max_dead: u32) -> Result<Vec<Finding>, Error> {
        let (mut findings, declared) = (Vec::new(), layout.0.objects());
        for (object, purpose) in layout.expected() {
            let (kind, name) = match &object {
                Object::Queue { name, .. } => (FindingKind::Queue, name),
                Object::Exchange { name, .. } => (FindingKind::Exchange, name),
                Object::Binding { .. } => continue,
            };
            let found = match purpose {
                Some(to) => self.state(name).await.map(|state| {
                    state.map(|state| Finding::of_queue(name, to, [state.ready, state.consumers].map(Some), max_dead))
                }),
                None => self.has_exchange(name).await.map(|found| found.then(|| Finding::new(kind, name))),
            };
            findings.push(match found {
                Ok(Some(finding)) if declared.contains(&object) => self.compare(&object, finding).await?,
                Ok(found) => found.unwrap_or_else(|| Finding::new(kind, name).missing()),
                Err(Error::Denied(_)) => {
                    Finding::new(kind, name).noted(Health::Ok, "not checked: the user has no permission on it")
                }
                Err(error) => return Err(error),
            });
        }
        let unchecked = Finding::new(FindingKind::Policy, &layout.0.queue)
            .noted(Health::Ok, "policies and bindings went unchecked");
        findings.push(unchecked.fixed_by("give the management API's URL: a policy can destroy messages"));
        Ok(findings)
    }

    /// Adds to a finding whether the object has the settings that the guard gives it.
    async fn compare(&self, object: &Object, finding: Finding) -> Result<Finding, Error> {
        let note = match (self.declare(object).await?, topology::format_1(object)) {
            (Some(true), _) => return Ok(finding),
            (None, _) => "settings not checked: that takes configure permission",
            (Some(false), Some(older)) if self.declare(&older).await? == Some(true) => {
                "has the arguments of format 1, and needs the policy of `protect` or `topology`"
            }
            (Some(false), _) => return Ok(finding.noted(Health::Warning, "its settings differ from the guard's")),
        };
        Ok(if finding.note.is_some() { finding } else { finding.noted(Health::Ok, note) })
    }
}
