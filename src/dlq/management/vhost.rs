//! A vhost as the management API shows it, and the broker's rules for settings and routes.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;

use serde::Deserialize;
use serde_json::Value;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Queue {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub arguments: Value,
    pub policy: Option<String>,
    pub operator_policy: Option<String>,
    /// Only its presence counts: without it, the names of the policies may be missing too.
    pub effective_policy_definition: Option<Value>,
    /// The broker was asked for its policy, which is then known even if there are no statistics.
    #[serde(skip)]
    pub refreshed: bool,
    pub messages: Option<u32>,
    pub messages_ready: Option<u32>,
    pub consumers: Option<u32>,
}

impl Queue {
    /// Takes the policies from an answer that was not made from statistics.
    pub fn update(&mut self, now: Self) {
        (self.policy, self.refreshed) = (now.policy, true);
        if now.effective_policy_definition.is_some() {
            (self.operator_policy, self.effective_policy_definition) =
                (now.operator_policy, now.effective_policy_definition);
        }
    }

    pub fn is_quorum(&self) -> bool {
        self.kind == "quorum"
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Exchange {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub internal: bool,
    pub arguments: Value,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Binding {
    pub source: String,
    pub destination: String,
    pub destination_type: String,
    pub routing_key: String,
    /// A guard needs it, and the broker lacks it.
    #[serde(skip)]
    pub missing: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct StoredPolicy {
    pub name: String,
    pub priority: i32,
    pub definition: Value,
}

#[derive(Debug, Default)]
pub(super) struct Vhost {
    pub queues: BTreeMap<String, Queue>,
    pub exchanges: BTreeMap<String, Exchange>,
    /// By source.
    bindings: HashMap<String, Vec<Binding>>,
    policies: HashMap<String, StoredPolicy>,
    operator_policies: HashMap<String, StoredPolicy>,
    /// Before RabbitMQ 4, a quorum queue has no delivery limit unless it is given one.
    before_4: bool,
}

impl Vhost {
    pub fn new(policies: Vec<StoredPolicy>, operator_policies: Vec<StoredPolicy>, version: &str) -> Self {
        let by_name = |list: Vec<StoredPolicy>| list.into_iter().map(|policy| (policy.name.clone(), policy)).collect();
        let (policies, operator_policies) = (by_name(policies), by_name(operator_policies));
        Self { policies, operator_policies, before_4: version.starts_with("3."), ..Self::default() }
    }

    pub fn add(&mut self, queues: Vec<Queue>, exchanges: Vec<Exchange>, bindings: Vec<Binding>) {
        self.queues.extend(queues.into_iter().map(|queue| (queue.name.clone(), queue)));
        self.exchanges.extend(exchanges.into_iter().map(|exchange| (exchange.name.clone(), exchange)));
        for binding in bindings {
            self.bindings.entry(binding.source.clone()).or_default().push(binding);
        }
    }

    pub fn bindings(&self) -> impl Iterator<Item = &Binding> {
        self.bindings.values().flatten()
    }

    pub fn bindings_of(&self, exchange: &str) -> &[Binding] {
        self.bindings.get(exchange).map_or(&[], Vec::as_slice)
    }

    pub fn settings<'a>(&'a self, queue: &'a Queue) -> Settings<'a> {
        let policy = queue.policy.as_ref().and_then(|name| self.policies.get(name));
        let operator = queue.operator_policy.as_ref().and_then(|name| self.operator_policies.get(name));
        Settings { vhost: self, queue, policy, operator }
    }

    /// The queues that a publish may reach. With no key, or through an exchange that is not direct, each binding counts.
    pub fn reached(&self, exchange: &str, key: Option<&str>) -> BTreeSet<&str> {
        if exchange.is_empty() {
            return key.and_then(|key| self.queues.get(key)).map(|queue| queue.name.as_str()).into_iter().collect();
        }
        let (mut queues, mut visited, mut next) = (BTreeSet::new(), BTreeSet::new(), vec![exchange]);
        while let Some(name) = next.pop() {
            let Some(exchange) = self.exchanges.get(name).filter(|_| visited.insert(name)) else { continue };
            let matches =
                |binding: &&Binding| exchange.kind != "direct" || key.is_none_or(|key| key == binding.routing_key);
            let mut matching = self.bindings_of(name).iter().filter(matches).peekable();
            if matching.peek().is_none() {
                next.extend(exchange.arguments["alternate-exchange"].as_str());
            }
            for binding in matching {
                match binding.destination_type.as_str() {
                    "queue" => _ = queues.insert(binding.destination.as_str()),
                    _ => next.push(&binding.destination),
                }
            }
        }
        queues
    }
}

/// Where a setting comes from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Source<'a> {
    Default,
    Argument,
    Policy(&'a str),
    OperatorPolicy(&'a str),
}

impl fmt::Display for Source<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => write!(f, "the broker's default"),
            Self::Argument => write!(f, "its argument"),
            Self::Policy(name) => write!(f, "the policy {name:?}"),
            Self::OperatorPolicy(name) => write!(f, "the operator policy {name:?}"),
        }
    }
}

/// What a queue's arguments, its policy and its operator policy come to.
#[derive(Clone, Copy)]
pub(super) struct Settings<'a> {
    pub vhost: &'a Vhost,
    pub queue: &'a Queue,
    pub policy: Option<&'a StoredPolicy>,
    operator: Option<&'a StoredPolicy>,
}

impl<'a> Settings<'a> {
    /// False if a policy may apply that the statistics do not show yet.
    pub fn are_known(&self) -> bool {
        self.queue.effective_policy_definition.is_some()
            || (self.vhost.operator_policies.is_empty() && (self.queue.refreshed || self.vhost.policies.is_empty()))
    }

    /// The settings that the queue would have under another policy.
    pub fn under(self, policy: &'a StoredPolicy) -> Self {
        Self { policy: Some(policy), ..self }
    }

    /// Each value that is set for a policy's key: the argument's, the operator policy's, and then the policy's.
    fn values(&self, key: &str) -> impl Iterator<Item = (&'a Value, Source<'a>)> + use<'a> {
        let argument = self.queue.arguments.get(format!("x-{key}")).map(|value| (value, Source::Argument));
        let of = |policy: Option<&'a StoredPolicy>, source: fn(&'a str) -> Source<'a>| {
            policy.and_then(|policy| Some((policy.definition.get(key)?, source(&policy.name))))
        };
        [argument, of(self.operator, Source::OperatorPolicy), of(self.policy, Source::Policy)].into_iter().flatten()
    }

    /// A limit, of which the lowest wins.
    pub fn limit(&self, key: &str) -> Option<(i64, Source<'a>)> {
        self.values(key).filter_map(|(value, source)| Some((value.as_i64()?, source))).min_by_key(|(limit, _)| *limit)
    }

    /// A text. The argument wins, but for two keys of quorum queues.
    pub fn text(&self, key: &str) -> Option<(&'a str, Source<'a>)> {
        let policy_wins = self.queue.is_quorum() && matches!(key, "overflow" | "delayed-retry-type");
        let texts = self.values(key).filter_map(|(value, source)| Some((value.as_str()?, source)));
        texts.min_by_key(|(_, source)| policy_wins && *source == Source::Argument)
    }

    pub fn is(&self, key: &str, wanted: &str) -> bool {
        self.text(key).is_some_and(|(text, _)| text == wanted)
    }

    /// How often a message may be put back, if that is limited.
    pub fn delivery_limit(&self) -> Option<(i64, Source<'a>)> {
        let limits = self.values("delivery-limit").filter_map(|(value, source)| Some((value.as_i64()?, source)));
        // On RabbitMQ 4 a negative limit is none, and gives way to any other. On 3.13 it discards at once.
        let none = i64::from(i32::MAX);
        let limits =
            limits.map(|(limit, source)| (if limit < 0 && !self.vhost.before_4 { none } else { limit.max(0) }, source));
        let limit = limits.min_by_key(|(limit, _)| *limit).or((!self.vhost.before_4).then_some((20, Source::Default)));
        limit.filter(|(limit, _)| self.queue.is_quorum() && *limit < none)
    }

    /// The other queues that its dead letters may reach.
    pub fn dead_letters_to(&self) -> BTreeSet<&'a str> {
        let Some((exchange, _)) = self.text("dead-letter-exchange") else { return BTreeSet::new() };
        let mut queues = self.vhost.reached(exchange, self.text("dead-letter-routing-key").map(|(key, _)| key));
        queues.remove(self.queue.name.as_str());
        queues
    }

    /// Whether it only keeps messages for a while, and then passes them on.
    pub fn delays(&self) -> bool {
        self.limit("message-ttl").is_some()
            && self.text("dead-letter-exchange").is_some()
            && self.queue.consumers.unwrap_or(0) == 0
    }
}
