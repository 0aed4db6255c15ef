//! Finds the guards of a vhost, and other libraries' DLQs.

use std::collections::{BTreeMap, BTreeSet};

use super::vhost::Vhost;
use crate::broker::Object;
use crate::dlq::{Error, Layout, names};
use crate::topology::{self, DeadLetters, Destination, Topology};

/// What a check is about.
pub(super) enum Subject {
    Guard(Layout),
    /// A DLQ that no guard has.
    Dlq(String),
}

impl Subject {
    /// The guard that `queue` is one of the queues of, or else the DLQ that it is, or else the guard that it lacks.
    pub fn named(vhost: &Vhost, queue: &str, adjust: impl FnOnce(Layout) -> Layout) -> Result<Self, Error> {
        let (guards, prefix) = (guards(vhost), names::parse_queue(queue).map(|(prefix, _)| prefix));
        let guard = guards.iter().find(|guard| guard.0.queue == queue);
        let layout = match guard.or_else(|| guards.iter().find(|guard| Some(guard.0.prefix.as_str()) == prefix)) {
            Some(layout) => adjust(layout.clone()),
            None if dlqs(vhost, &guards).contains_key(queue) => return Ok(Self::Dlq(queue.into())),
            None => adjust(Layout::new(queue)),
        };
        layout.0.validate()?;
        Ok(Self::Guard(layout))
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Guard(layout) => &layout.0.queue,
            Self::Dlq(name) => name,
        }
    }

    pub fn protect_command(&self) -> String {
        // In single quotes, a shell takes any name as it is.
        let plain = self.name().chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
        let name = if plain { self.name().into() } else { format!("'{}'", self.name().replace('\'', r"'\''")) };
        format!("`poison-guard protect {name}`")
    }

    /// Its queues that exist, and what each is for. A trail in a queue is kept as dead letters are.
    pub fn queues(&self, vhost: &Vhost) -> Vec<(String, Destination)> {
        let mut queues = Vec::new();
        if let Self::Guard(layout) = self {
            for expected in layout.expected() {
                if let (Object::Queue { name, .. }, Some(to)) = expected {
                    queues.push((name, to));
                }
            }
        }
        let dlq = self.dlq(vhost);
        let trail = dlq
            .as_deref()
            .map(topology::audit)
            .filter(|name| vhost.queues.get(name).is_some_and(|trail| trail.is_quorum()));
        for name in dlq.into_iter().chain(trail) {
            if queues.iter().all(|(known, _)| *known != name) {
                queues.push((name, Destination::DeadLetters));
            }
        }
        queues.retain(|(name, _)| vhost.queues.contains_key(name));
        queues
    }

    /// Its DLQ, if it has just one.
    pub fn dlq(&self, vhost: &Vhost) -> Option<String> {
        match self {
            Self::Dlq(name) => Some(name.clone()),
            Self::Guard(layout) => match &layout.0.dead_letters {
                DeadLetters::Own => Some(layout.dlq()),
                DeadLetters::Exchange { name, routing_key } => {
                    let mut reached = vhost.reached(name, routing_key.as_deref());
                    reached.retain(|name| vhost.queues.get(*name).is_some_and(|queue| !vhost.settings(queue).delays()));
                    reached.first().filter(|_| reached.len() == 1).map(ToString::to_string)
                }
                DeadLetters::Dropped => None,
            },
        }
    }
}

/// Each guard, with the settings that its queues show.
pub(super) fn guards(vhost: &Vhost) -> Vec<Layout> {
    // A guard declares an exchange of each queue's name, which shows a queue that has since been deleted.
    let mut parts = BTreeMap::<&str, Vec<Destination>>::new();
    for (prefix, to) in vhost.queues.keys().chain(vhost.exchanges.keys()).filter_map(|name| names::parse_queue(name)) {
        let known = parts.entry(prefix).or_default();
        known.extend((!known.contains(&to)).then_some(to));
    }
    for prefix in vhost.exchanges.keys().filter_map(|name| names::prefix_of_exchange(name)) {
        parts.entry(prefix).or_default();
    }
    let mut guards = Vec::new();
    for (prefix, parts) in parts {
        let mut topology = Topology::new(prefix);
        let exchange = topology.guard_exchange();
        let signs = [vhost.exchanges.contains_key(&exchange), parts.contains(&Destination::Suspects)];
        // One name could be a coincidence, and a `.dlq` with a `.dlx` is anybody's.
        if signs != [true; 2] && !(signs.contains(&true) && vhost.exchanges.contains_key(&topology.dlx())) {
            continue;
        }
        topology.ordered = parts.contains(&Destination::Parked);
        topology.delays = parts
            .iter()
            .filter_map(|to| if let Destination::Delay(delay) = to { Some(*delay) } else { None })
            .collect();
        topology.delays.sort();
        for queue in work_queues(vhost, &topology) {
            let mut topology = Topology { queue, ..topology.clone() };
            topology.dead_letters = dead_letters(vhost, &topology);
            guards.push(Layout(topology, Default::default()));
        }
    }
    guards
}

fn work_queues(vhost: &Vhost, topology: &Topology) -> BTreeSet<String> {
    let bound = vhost.bindings_of(&topology.guard_exchange()).iter().filter(|it| it.destination == it.routing_key);
    let bound = bound.map(|binding| binding.destination.as_str());
    let delays =
        topology.delays.iter().filter_map(|delay| vhost.queues.get(&topology.queue_of(Destination::Delay(*delay))));
    let returned_to = delays.filter_map(|queue| queue.arguments["x-dead-letter-routing-key"].as_str());
    let own = |name: &&str| names::prefix_of_waiting(name) == Some(&topology.prefix);
    let queues: BTreeSet<_> = bound.filter(|name| !own(name)).chain(returned_to).map(String::from).collect();
    if queues.is_empty() { [topology.prefix.clone()].into() } else { queues }
}

/// Format 2 gives the suspects' queue the route of the quarantine. Before it, the work queue's is the best guess.
fn dead_letters(vhost: &Vhost, topology: &Topology) -> DeadLetters {
    let route = |queue: &str| {
        let settings = vhost.settings(vhost.queues.get(queue)?);
        let (name, source) = settings.text("dead-letter-exchange")?;
        let routing_key = settings.text("dead-letter-routing-key").map(|(key, _)| key.into());
        let own = name == topology.dlx();
        Some((if own { DeadLetters::Own } else { DeadLetters::Exchange { name: name.into(), routing_key } }, source))
    };
    match route(&topology.queue_of(Destination::Suspects)) {
        Some((route, super::vhost::Source::Argument)) => route,
        _ if vhost.exchanges.contains_key(&topology.dlx()) => DeadLetters::Own,
        _ => route(&topology.queue).map_or(DeadLetters::Dropped, |(route, _)| route),
    }
}

/// Each queue that looks like a DLQ, by its name or by what leads to it, with the queues that dead-letter into it.
pub(super) fn dlqs<'a>(vhost: &'a Vhost, guards: &[Layout]) -> BTreeMap<&'a str, Vec<&'a str>> {
    let mut dlqs = BTreeMap::<_, Vec<_>>::new();
    for queue in vhost.queues.values() {
        let settings = vhost.settings(queue);
        // An exchange that ends in `.in` shows a DLQ that `adopt` or `import` declared.
        if is_named_as_dlq(&queue.name) || vhost.exchanges.contains_key(&topology::inlet(&queue.name)) {
            dlqs.entry(queue.name.as_str()).or_default();
        }
        // What a delay queue leads to is a work queue.
        if !settings.delays() && names::prefix_of_waiting(&queue.name).is_none() {
            let targets = settings.dead_letters_to().into_iter().filter_map(|name| vhost.queues.get(name));
            for target in targets.filter(|target| !vhost.settings(target).delays()) {
                dlqs.entry(target.name.as_str()).or_default().push(queue.name.as_str());
            }
        }
    }
    for guard in guards {
        dlqs.remove(guard.0.queue.as_str());
    }
    dlqs.retain(|name, _| vhost.queues[*name].kind != "stream");
    dlqs
}

/// The names that MassTransit, NServiceBus, Rebus, Wolverine, dramatiq, Spring Cloud Stream and most people use.
pub(super) fn is_named_as_dlq(name: &str) -> bool {
    let name = name.to_lowercase();
    let words: Vec<_> = name.split(|c: char| !c.is_alphanumeric()).collect();
    let last =
        matches!(words.last(), Some(&("error" | "errors" | "skipped" | "xq" | "dead" | "failed" | "parkinglot")));
    let whole = words.concat();
    words.last() != Some(&"audit") && (last || words.contains(&"dlq") || whole.contains("deadletter"))
}

/// The queue whose errors MassTransit, dramatiq and others keep under this name.
pub(super) fn named_after<'a>(vhost: &Vhost, dlq: &'a str) -> Option<&'a str> {
    dlq.rsplit_once(['.', '_', '-']).map(|(queue, _)| queue).filter(|queue| vhost.queues.contains_key(*queue))
}
