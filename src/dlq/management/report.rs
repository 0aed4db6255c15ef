//! Turns what the API shows into findings.

use super::guards::{self, Subject};
use super::hazard::Role;
use super::protect;
use super::vhost::{Binding, Queue, Vhost};
use crate::broker::Object;
use crate::dlq::{Finding, FindingKind, Health, Layout, Overview, worst_first};
use crate::topology::{DeadLetters, Destination};

pub(super) fn overview(mut vhost: Vhost) -> Vec<Overview> {
    let guards = guards::guards(&vhost);
    guards.iter().for_each(|layout| add_missing_bindings(&mut vhost, layout));
    let vhost = &vhost;
    let (mut others, mut rows) = (guards::dlqs(vhost, &guards), Vec::new());
    for subject in guards.into_iter().map(Subject::Guard) {
        let dlq = subject.dlq(vhost);
        others.remove(dlq.as_deref().unwrap_or_default());
        rows.push(Overview::new(Some(subject.name()), dlq.as_deref(), true, check(vhost, &subject, 0)));
    }
    for (dlq, sources) in others {
        let queue = if let [only] = sources[..] { Some(only) } else { guards::named_after(vhost, dlq) };
        let mut findings = check(vhost, &Subject::Dlq(dlq.into()), 0);
        findings.extend(queue.map(|queue| depth(&vhost.queues[queue], Destination::Work, 0)));
        rows.push(Overview::new(queue, Some(dlq), false, findings));
    }
    worst_first(&mut rows);
    rows
}

pub(super) fn check(vhost: &Vhost, subject: &Subject, max_dead: u32) -> Vec<Finding> {
    let mut findings = match subject {
        Subject::Guard(layout) => objects(vhost, layout, max_dead),
        Subject::Dlq(_) => Vec::new(),
    };
    if let Some(dlq) = subject.dlq(vhost).and_then(|name| vhost.queues.get(&name))
        && !findings.iter().any(|finding| finding.kind == FindingKind::Queue && finding.name == dlq.name)
    {
        findings.push(depth(dlq, Destination::DeadLetters, max_dead));
    }
    findings.extend(missing_bindings(vhost, subject).into_iter().map(|(_, finding)| finding));
    for (name, role) in roles(vhost, subject) {
        let judged = protect::judge(&vhost.settings(&vhost.queues[&name]), role, subject);
        findings.extend(judged.findings.into_iter().map(|(finding, _)| finding));
    }
    findings
}

/// The subject's queues that exist, and what each is for.
pub(super) fn roles(vhost: &Vhost, subject: &Subject) -> Vec<(String, Role)> {
    let topology = if let Subject::Guard(layout) = subject { Some(&layout.0) } else { None };
    let role = |name: &str, to| {
        let own = |layout: &crate::topology::Topology| to != Destination::DeadLetters || name == layout.queue_of(to);
        Role {
            to,
            guarded: topology.is_some_and(own),
            ordered: topology.is_some_and(|topology| topology.ordered),
            drops: topology.is_some_and(|topology| topology.dead_letters == DeadLetters::Dropped),
            own_policy: to == Destination::DeadLetters && has_own_policy(vhost, &vhost.queues[name]),
        }
    };
    subject.queues(vhost).into_iter().map(|(name, to)| (name.clone(), role(&name, to))).collect()
}

/// Whether a DLQ shares its policy with none but other DLQs and their trails.
fn has_own_policy(vhost: &Vhost, dlq: &Queue) -> bool {
    let is_dlq = |name: &str| name == dlq.name || guards::is_named_as_dlq(name.strip_suffix(".audit").unwrap_or(name));
    dlq.policy.is_some() && vhost.queues.values().all(|other| other.policy != dlq.policy || is_dlq(&other.name))
}

fn depth(queue: &Queue, to: Destination, max_dead: u32) -> Finding {
    // What a look or the guard holds of its other queues is still in them.
    let waiting = if to == Destination::Work { queue.messages_ready } else { queue.messages };
    Finding::of_queue(&queue.name, to, [waiting, queue.consumers], max_dead)
}

/// A finding for each of the guard's queues and exchanges.
fn objects(vhost: &Vhost, layout: &Layout, max_dead: u32) -> Vec<Finding> {
    let judge = |(object, purpose): (Object, _)| match (&object, purpose) {
        (Object::Queue { name, .. }, Some(to)) => Some(match vhost.queues.get(name) {
            Some(found) => queue(found, to, layout, max_dead),
            None if vhost.exchanges.contains_key(name) && to != Destination::Work => {
                let fix = "start the guard; if you deleted the queue, delete the exchange of the same name too";
                Finding::new(FindingKind::Queue, name)
                    .noted(Health::Critical, "was deleted, with whatever it held")
                    .fixed_by(fix)
            }
            None => Finding::new(FindingKind::Queue, name).missing(),
        }),
        (Object::Exchange { name, .. }, _) => Some(exchange(vhost, name, layout)),
        _ => None,
    };
    layout.expected().into_iter().filter_map(judge).collect()
}

fn queue(queue: &Queue, to: Destination, layout: &Layout, max_dead: u32) -> Finding {
    let finding = depth(queue, to, max_dead);
    let ttl = queue.arguments["x-message-ttl"].as_u64().map(u128::from);
    match to {
        _ if queue.kind == "stream" => finding.noted(Health::Critical, "is a stream, which a guard cannot use"),
        Destination::Work if layout.0.ordered && queue.arguments["x-single-active-consumer"] != true => {
            let health = if queue.consumers > Some(1) { Health::Critical } else { Health::Warning };
            let note = "is ordered and has no single active consumer, so a second consumer breaks the order";
            finding.noted(health, note).fixed_by("declare it anew with `x-single-active-consumer`; no policy sets that")
        }
        Destination::Work => finding,
        Destination::Delay(delay) if ttl != Some(delay.as_millis()) => {
            finding.noted(Health::Critical, "its TTL is not the delay in its name")
        }
        _ if !queue.is_quorum() => {
            finding.noted(Health::Warning, "its settings differ from the guard's: it is no quorum queue")
        }
        _ => finding,
    }
}

fn exchange(vhost: &Vhost, name: &str, layout: &Layout) -> Finding {
    let finding = Finding::new(FindingKind::Exchange, name);
    let Some(exchange) = vhost.exchanges.get(name) else { return finding.missing() };
    let problem = match &layout.0.dead_letters {
        _ if exchange.internal => "is internal, so it takes no copy",
        _ if name == layout.0.guard_exchange() && exchange.kind != "direct" => "is not direct, so copies go astray",
        DeadLetters::Own if name == layout.0.dlx() && exchange.kind != "fanout" => "is not a fanout exchange",
        DeadLetters::Exchange { name: dlx, routing_key }
            if dlx == name && vhost.reached(dlx, routing_key.as_deref()).is_empty() =>
        {
            "leads to no queue, so nothing can be quarantined"
        }
        _ => return finding,
    };
    finding.noted(Health::Critical, problem)
}

/// Adds the guard's bindings that are missing although both their ends exist. Each is then one finding, and is not
/// blamed again for each route that it breaks.
pub(super) fn add_missing_bindings(vhost: &mut Vhost, layout: &Layout) {
    for object in layout.0.objects() {
        if let Object::Binding { queue, exchange, key } = object
            && vhost.queues.contains_key(&queue)
            && vhost.exchanges.contains_key(&exchange)
            && !vhost.reached(&exchange, Some(&key)).contains(queue.as_str())
        {
            let (source, destination, destination_type) = (exchange, queue, "queue".into());
            let binding = Binding { source, destination, destination_type, routing_key: key, missing: true };
            vhost.add(Vec::new(), Vec::new(), vec![binding]);
        }
    }
}

pub(super) fn missing_bindings(vhost: &Vhost, subject: &Subject) -> Vec<([String; 3], Finding)> {
    let Subject::Guard(layout) = subject else { return Vec::new() };
    let bindings = [layout.0.guard_exchange(), layout.0.dlx()].into_iter().flat_map(|name| vhost.bindings_of(&name));
    let finding = |Binding { source, destination, routing_key, .. }: &Binding| {
        let finding = Finding::new(FindingKind::Binding, destination)
            .noted(Health::Critical, format!("is not bound to {source:?}"));
        ([source, destination, routing_key].map(Clone::clone), finding.fixed_by(subject.protect_command()))
    };
    bindings.filter(|binding| binding.missing).map(finding).collect()
}
