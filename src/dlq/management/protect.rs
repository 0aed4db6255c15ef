//! Works out the policies that keep a queue's messages safe.

use serde::Serialize;
use serde_json::{Map, Value};

use super::guards::Subject;
use super::hazard::{self, Hazard, Role};
use super::report;
use super::vhost::{Settings, Source, StoredPolicy, Vhost};
use crate::dlq::layout::{GUARD_PRIORITY, pattern, policy_keys};
use crate::dlq::{Finding, FindingKind, Health, Policy};
use crate::topology::{self, Destination};

/// What would mend a queue's findings, and what would remain.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Protection {
    /// A policy for each queue that needs one. Each keeps the harmless keys of the policy that it displaces.
    pub policies: Vec<Policy>,
    /// The missing bindings: exchange, queue and key.
    pub bindings: Vec<[String; 3]>,
    /// What these mend.
    pub mended: Vec<Finding>,
    /// What they cannot, as when an operator policy or an argument is the cause.
    pub remaining: Vec<Finding>,
}

pub(super) fn plan(vhost: &Vhost, subject: &Subject) -> Protection {
    let mut protection = Protection::default();
    for (binding, finding) in report::missing_bindings(vhost, subject) {
        protection.bindings.push(binding);
        protection.mended.push(finding);
    }
    for (name, role) in report::roles(vhost, subject) {
        let Judgement { policy, findings, lessened } = judge(&vhost.settings(&vhost.queues[&name]), role, subject);
        protection.policies.extend(policy);
        protection.remaining.extend(lessened);
        for (finding, mended) in findings.into_iter().filter(|(finding, _)| finding.health != Health::Ok) {
            if mended { &mut protection.mended } else { &mut protection.remaining }.push(finding);
        }
    }
    protection
}

/// What one queue's settings do, and what a policy can do about that.
#[derive(Default)]
pub(super) struct Judgement {
    /// `None` if no policy is needed, or none helps.
    policy: Option<Policy>,
    /// Each with whether the policy mends it.
    pub findings: Vec<(Finding, bool)>,
    /// What would be left of those that it mends only in part.
    lessened: Vec<Finding>,
}

pub(super) fn judge(settings: &Settings<'_>, role: Role, subject: &Subject) -> Judgement {
    let name = &settings.queue.name;
    if !settings.are_known() {
        let note = "policies not checked: the broker has no statistics of this queue, as in its first seconds";
        let findings = vec![(Finding::new(FindingKind::Policy, name).noted(Health::Warning, note), false)];
        return Judgement { findings, ..Judgement::default() };
    }
    let hazards = hazard::of_queue(settings, role);
    let finding = |hazard: &Hazard<'_>| Finding::new(FindingKind::Policy, name).noted(hazard.health, &hazard.note);
    if hazards.iter().all(|hazard| hazard.health == Health::Ok) {
        let findings = hazards.iter().map(|hazard| (finding(hazard), false)).collect();
        return Judgement { findings, ..Judgement::default() };
    }
    let policy = policy(settings, role, subject);
    let stored = StoredPolicy { name: policy.name.clone(), priority: 0, definition: policy.definition.clone() };
    let after = hazard::of_queue(&settings.under(&stored), Role { own_policy: true, ..role });
    let mut judgement = Judgement::default();
    for hazard in &hazards {
        let left = after.iter().find(|left| left.key == hazard.key && left.health != Health::Ok);
        judgement.findings.push(match left {
            _ if hazard.health == Health::Ok => (finding(hazard), false),
            Some(left) if left.health >= hazard.health => (finding(hazard).fixed_by(advice(left.source)), false),
            _ => {
                judgement.lessened.extend(left.map(|left| finding(left).fixed_by(advice(left.source))));
                (finding(hazard).fixed_by(subject.protect_command()), true)
            }
        });
    }
    judgement.policy = judgement.findings.iter().any(|(_, mended)| *mended).then_some(policy);
    judgement
}

fn advice(source: Source<'_>) -> String {
    match source {
        Source::OperatorPolicy(name) => {
            format!(
                "no policy can overrule the operator policy {name:?}; ask the broker's operator to leave this queue out"
            )
        }
        Source::Argument => "no policy can overrule that argument; it takes a new queue".into(),
        Source::Policy(_) => "take messages out of the queue, or change that policy".into(),
        Source::Default => "give the queue a dead-letter exchange that leads to a DLQ".into(),
    }
}

fn policy(settings: &Settings<'_>, role: Role, subject: &Subject) -> Policy {
    let (queue, is_work) = (settings.queue, role.to == Destination::Work);
    let mut keys = match subject {
        Subject::Guard(layout) if role.to != Destination::DeadLetters => layout.policy_keys(role.to),
        _ => policy_keys(&topology::dlq(&queue.name)),
    };
    if is_work && !settings.dead_letters_to().is_empty() && !hazard::cycles(settings) {
        // Its dead letters go where they went before.
        keys.remove("dead-letter-exchange");
        keys.remove("dead-letter-routing-key");
    }
    if !queue.is_quorum() {
        // With one of these, the broker would not apply the policy at all.
        keys.retain(|key, _| !matches!(key.as_str(), "delivery-limit" | "dead-letter-strategy"));
    }
    let harmless = |key: &str| match key {
        "expires" | "overflow" => false,
        "message-ttl" => is_work || hazard::retention(settings, role).is_some(),
        "dead-letter-routing-key" => !keys.contains_key("dead-letter-exchange"),
        _ => !key.starts_with("delayed-retry-") || (is_work && !role.ordered),
    };
    let displaced = settings.policy.and_then(|policy| policy.definition.as_object()).into_iter().flatten();
    let kept: Map<_, _> =
        displaced.filter(|(key, _)| harmless(key)).map(|(key, value)| (key.clone(), value.clone())).collect();
    if is_work && !role.ordered && !role.drops && kept.contains_key("delivery-limit") {
        keys.remove("delivery-limit");
    }

    let name = format!("{}-protection", queue.name);
    // On the work queue it gives way to any later policy of yours, which `check` then judges.
    let least = if is_work { -1 } else { GUARD_PRIORITY };
    let above = settings.policy.map(|policy| policy.priority.saturating_add((policy.name != name).into()));
    Policy {
        purpose: "Keeps the queue's messages from being discarded.",
        pattern: pattern([queue.name.clone()]),
        apply_to: if queue.is_quorum() { "quorum_queues" } else { "classic_queues" },
        priority: above.unwrap_or(least).max(least),
        definition: Value::Object(kept.into_iter().chain(keys).collect()),
        displaces: settings.policy.map(|policy| policy.name.clone()).filter(|displaced| *displaced != name),
        name,
    }
}
