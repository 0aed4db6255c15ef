//! What a guard needs on the broker, for those who provision it by hand.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Map, Value, json};

use super::{AuditStorage, Error, record};
use crate::broker::Object;
use crate::topology::{self, DeadLetters, Destination, Topology};
use crate::{PoisonGuard, Quarantine, RetryPolicy};

/// High enough to keep most other policies off the guard's queues.
pub(super) const GUARD_PRIORITY: i32 = 100;

/// The queues and exchanges around a work queue, to provision or to check.
///
/// ```
/// use lapin_poison_guard::{Message, PoisonGuard, Quarantine, dlq::Layout};
///
/// let guard = PoisonGuard::new(async |_: Message| anyhow::Ok(())).quarantine(Quarantine::drop_and_count());
/// let definitions = Layout::of(&guard, "metrics")?.definitions("/")?;
/// assert!(!definitions.to_string().contains("metrics.dlq"));
/// # anyhow::Ok(())
/// ```
///
/// The setters are for a tool that has no guard at hand.
#[derive(Clone, Debug)]
#[must_use]
pub struct Layout(pub(super) Topology, pub(super) AuditStorage);

/// A RabbitMQ policy.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Policy {
    /// Its name.
    pub name: String,
    /// What it is for.
    pub purpose: &'static str,
    /// The queues that it matches.
    pub pattern: String,
    /// The type of those queues: `quorum_queues` or `classic_queues`.
    pub apply_to: &'static str,
    /// A queue obeys only the matching policy with the highest priority.
    pub priority: i32,
    /// What it sets.
    pub definition: Value,
    /// The policy that it takes the place of, if that is known.
    pub displaces: Option<String>,
}

/// The least permissions for one kind of user, on a broker that is provisioned by hand.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Role {
    /// `consumer`, `inspector` or `operator`.
    pub name: &'static str,
    /// The pattern for write permission. None of them needs configure permission.
    pub write: String,
    /// The pattern for read permission.
    pub read: String,
}

impl Layout {
    /// What `guard` needs to consume `queue`. It fails on a setting that would keep the guard from starting.
    pub fn of<E>(guard: &PoisonGuard<E>, queue: &str) -> Result<Self, Error> {
        Ok(Self(guard.topology(queue)?, AuditStorage::default()))
    }

    /// The layout of a guard with default settings.
    pub fn new(queue: &str) -> Self {
        Self(Topology::new(queue), AuditStorage::default()).retry(&RetryPolicy::default())
    }

    /// Has a queue for each of this policy's delays.
    pub fn retry(mut self, policy: &RetryPolicy) -> Self {
        self.0.delays = policy.queues();
        self
    }

    /// Uses `prefix` in place of the queue's name in the other names.
    pub fn name_prefix(mut self, prefix: &str) -> Self {
        self.0.prefix = prefix.into();
        self
    }

    /// Has what ordering needs.
    pub fn ordered(mut self, ordered: bool) -> Self {
        self.0.ordered = ordered;
        self
    }

    /// Has the guard's own DLQ only if this quarantine does. It fails if the quarantine's settings conflict.
    pub fn quarantine(mut self, quarantine: &Quarantine) -> Result<Self, Error> {
        self.0.dead_letters = quarantine.dead_letters()?;
        Ok(self)
    }

    /// Keeps the audit trail in this type of queue.
    pub fn audit_in(mut self, storage: AuditStorage) -> Self {
        self.1 = storage;
        self
    }

    /// The name of the guard's DLQ.
    pub fn dlq(&self) -> String {
        self.0.queue_of(Destination::DeadLetters)
    }

    fn has_dlq(&self) -> bool {
        self.0.dead_letters == DeadLetters::Own
    }

    /// All queues, exchanges and bindings, for `rabbitmqctl import_definitions`.
    pub fn definitions(&self, vhost: &str) -> Result<Value, Error> {
        self.0.validate()?;
        let mut objects = [vec![self.0.work_queue()], self.0.objects()].concat();
        if self.has_dlq() {
            objects.extend(topology::inlet_objects(&self.dlq()));
            objects.extend(self.1.objects(&self.dlq()));
        }
        let mut lists = BTreeMap::<_, Vec<_>>::new();
        for object in objects {
            let (list, mut item) = match object {
                Object::Exchange { name, kind } => {
                    let kind = format!("{kind:?}").to_lowercase();
                    ("exchanges", json!({ "name": name, "type": kind, "internal": false }))
                }
                Object::Queue { name, arguments } => {
                    let arguments =
                        arguments.into_iter().map(|(name, value)| (name.to_string(), record::encode(value)));
                    ("queues", json!({ "name": name, "arguments": arguments.collect::<Map<_, _>>() }))
                }
                Object::Binding { queue, exchange, key } => (
                    "bindings",
                    json!({ "source": exchange, "destination": queue, "destination_type": "queue", "routing_key": key }),
                ),
            };
            item["vhost"] = vhost.into();
            if list != "bindings" {
                (item["durable"], item["auto_delete"]) = (true.into(), false.into());
            }
            if list != "queues" {
                item["arguments"] = json!({});
            }
            lists.entry(list).or_default().push(item);
        }
        Ok(json!(lists))
    }

    /// The backstop for a work queue that exists already, and the policies that keep broader ones off the guard's own
    /// queues. These also give queues of format 1 what format 2 has as arguments.
    pub fn policies(&self) -> Vec<Policy> {
        let policy = |suffix: &str, purpose, priority, queues: Vec<String>, to| Policy {
            name: format!("{}-{suffix}", self.0.prefix),
            purpose,
            pattern: pattern(queues),
            apply_to: "quorum_queues",
            priority,
            definition: self.policy_keys(to).into(),
            displaces: None,
        };
        let delays = self.0.delays.iter().map(|delay| self.0.queue_of(Destination::Delay(*delay)));
        // The DLQ must not have the DLX, which would lead back to it.
        let kept = [self.dlq(), topology::audit(&self.dlq())].into_iter().chain(delays).collect();
        let waiting = [Destination::Suspects, Destination::Parked].map(|to| self.0.queue_of(to)).into();
        let backstop = "The backstop for an existing work queue. If another policy matches it, add these keys there.";
        let shield = "Keeps broader policies, with their limits and TTLs, off the DLQ and the delay queues.";
        let expiry =
            "The same for suspects and parked messages. If an operator policy expires them, they reach the DLQ.";
        vec![
            // It must not displace a policy that the queue has.
            policy("backstop", backstop, -1, vec![self.0.queue.clone()], Destination::Work),
            policy("guard", shield, GUARD_PRIORITY, kept, Destination::LastResort),
            policy("waiting", expiry, GUARD_PRIORITY, waiting, Destination::Suspects),
        ]
    }

    /// The arguments that the guard gives one of its queues, as the keys of a policy.
    pub(super) fn policy_keys(&self, to: Destination) -> Map<String, Value> {
        let objects = if to == Destination::Work { vec![self.0.work_queue()] } else { self.0.objects_for(to) };
        objects.iter().flat_map(policy_keys).collect()
    }

    /// The least permissions for the guard in no-declare mode, and for those who look at and change its DLQ.
    pub fn roles(&self) -> Vec<Role> {
        let (topology, dlq) = (&self.0, self.dlq());
        let (dlx, _) = topology.route(Destination::DeadLetters, "");
        let dlx = if dlx.is_empty() { "amq.default".into() } else { dlx.into() };
        let dlx = Some(dlx).filter(|_| topology.dead_letters != DeadLetters::Dropped);
        let consumed = [Destination::Work, Destination::Suspects].into_iter();
        let consumed = consumed.chain(topology.ordered.then_some(Destination::Parked)).map(|to| topology.queue_of(to));
        // Since RabbitMQ 4.2.7, asking whether a name exists takes some permission on it. These are the harmless ones:
        // write on a queue and read on an exchange allow only a binding.
        let delays = topology.delays.iter().map(|delay| topology.queue_of(Destination::Delay(*delay)));
        let read = [dlq.clone(), topology::audit(&dlq)];
        let published = [topology.guard_exchange()].into_iter().chain(dlx).chain(self.has_dlq().then(|| dlq.clone()));
        let changed = [topology.guard_exchange(), topology::inlet(&dlq), topology::audit(&dlq), topology.queue.clone()];
        let mut roles = vec![
            Role { name: "consumer", write: pattern(published.chain(delays.clone())), read: pattern(consumed) },
            Role {
                name: "inspector",
                write: "^$".into(),
                read: pattern(read.iter().cloned().chain([topology::inlet(&dlq)])),
            },
            Role { name: "operator", write: pattern(changed.into_iter().chain(delays)), read: pattern(read) },
        ];
        roles.truncate(if self.has_dlq() { 3 } else { 1 });
        roles
    }
}

/// A queue's arguments as the keys of a policy, but for those that a policy cannot or must not set.
pub(super) fn policy_keys(queue: &Object) -> Map<String, Value> {
    let Object::Queue { arguments, .. } = queue else { return Map::new() };
    let keys = arguments.into_iter().filter_map(|(name, value)| Some((name.as_str().strip_prefix("x-")?, value)));
    let keys = keys.filter(|(key, _)| matches!(*key, "delivery-limit" | "overflow") || key.starts_with("dead-letter-"));
    keys.map(|(key, value)| (key.to_owned(), record::encode(value))).collect()
}

/// A regular expression that matches these names and no other.
pub(super) fn pattern(names: impl IntoIterator<Item = String>) -> String {
    let escape = |c: char| [r"\.+*?()|[]{}^$".contains(c).then_some('\\'), Some(c)].into_iter().flatten();
    let names: Vec<String> = names.into_iter().map(|name| name.chars().flat_map(escape).collect()).collect();
    format!("^({})$", names.join("|"))
}
