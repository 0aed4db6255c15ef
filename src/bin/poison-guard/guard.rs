//! The commands about guards' queues as a whole. None of them touches a message.

use std::io::Write;

use lapin_poison_guard::dlq::{Finding, Health, Layout, Management, printable, printable_lines};

use crate::args::{Consent, Guard};
use crate::print::{self, lowercase, or_dash};
use crate::{Exit, Result, Session};

impl Session {
    pub async fn overview(&self) -> Result {
        let rows = self.needs_management()?.overview().await?;
        let head = ["STATE", "QUEUE", "CONSUMERS", "BACKLOG", "RETRIES", "SUSPECTS", "PARKED", "DEAD", "DLQ", "NOTE"];
        self.report(&rows, head, |row| {
            let counts = [row.consumers, row.backlog, row.retries, row.suspects, row.parked, row.dead];
            let [consumers, backlog, retries, suspects, parked, dead] = counts.map(|count| or_dash(&count));
            let worst = row.findings.first().map(|finding| format!("{}: {}", finding.name, or_dash(&finding.note)));
            let note = print::brief(&worst.unwrap_or_default(), 160);
            [
                lowercase(row.health),
                or_dash(&row.queue),
                consumers,
                backlog,
                retries,
                suspects,
                parked,
                dead,
                or_dash(&row.dlq),
                note,
            ]
        })?;
        if rows.is_empty() {
            self.tell("The vhost has no guarded queue and no DLQ. Its name comes from --url or AMQP_URL.");
        }
        Ok(Exit::Done)
    }

    pub async fn check(&self, guard: &Guard, max_depth: u32) -> Result {
        let findings = match self.management()? {
            Some(management) => management.check(&guard.queue, |layout| guard.adjust(layout), max_depth).await?,
            None => guard.adjust(Layout::new(&guard.queue)).check(self.endpoint()?, max_depth).await?,
        };
        // A monitor that reads only the first line must still get the verdict.
        let _closed = self.report(&findings, ["STATE", "KIND", "NAME", "READY", "CONSUMERS", "NOTE"], |finding| {
            let (ready, consumers) = (or_dash(&finding.ready), or_dash(&finding.consumers));
            [
                lowercase(finding.health),
                lowercase(finding.kind),
                finding.name.clone(),
                ready,
                consumers,
                advise(finding),
            ]
        });
        Ok(match findings.iter().map(|finding| finding.health).max() {
            Some(Health::Critical) => {
                if self.management()?.is_none() {
                    self.tell("If the guard has other settings, give --delays and the like, or --management-url.");
                }
                Exit::Usage
            }
            Some(Health::Warning) => Exit::Failed,
            _ => Exit::Done,
        })
    }

    pub async fn protect(&self, guard: &Guard, consent: &Consent) -> Result {
        let management = self.needs_management()?;
        let protection = management.protection(&guard.queue, |layout| guard.adjust(layout)).await?;
        let (policies, bindings) = (protection.policies.len(), protection.bindings.len());
        for finding in &protection.mended {
            self.tell(&format!("To mend: {:?}: {}", finding.name, or_dash(&finding.note)));
        }
        for policy in &protection.policies {
            let displaced = policy.displaces.as_ref().map(|name| format!(", in place of {name:?}")).unwrap_or_default();
            let (name, pattern, priority, keys) = (&policy.name, &policy.pattern, policy.priority, &policy.definition);
            self.tell(&format!("Policy {name:?} on {pattern} at priority {priority}{displaced}: {keys}"));
        }
        for finding in &protection.remaining {
            self.tell(&format!("Cannot be mended here: {:?}: {}", finding.name, advise(finding)));
        }
        let exit = if protection.remaining.is_empty() { Exit::Done } else { Exit::Partial };
        let what = match (policies, bindings) {
            (1, 0) => "1 policy".into(),
            (_, 0) => format!("{policies} policies"),
            (0, _) => "the missing bindings".into(),
            _ => "the policies and the missing bindings".into(),
        };
        if policies + bindings == 0 {
            self.result("There is nothing that a policy can mend.", &protection);
        } else if consent.dry_run {
            self.result(&format!("Would set {what}."), &protection);
        } else if let Some(declined) = self.ask(&format!("set {what}"), 1, true, consent)? {
            return Ok(declined);
        } else {
            management.protect(&protection).await?;
            self.result(&format!("Set {what}."), &protection);
        }
        Ok(exit)
    }

    fn needs_management(&self) -> Result<Management> {
        Ok(self.management()?.ok_or("name the management API with --management-url or RABBITMQ_MANAGEMENT_URL")?)
    }

    pub fn topology(&self, guard: &Guard, vhost: &str) -> Result {
        let (layout, mut out) = (guard.adjust(Layout::new(&guard.queue)).audit_in(self.global.audit_in), self.out());
        if let Some(queue) = guard.queue.strip_suffix(".dlq") {
            self.tell(&format!("warning: this takes {:?} for a work queue; did you mean {queue:?}?", guard.queue));
        }
        let definitions = layout.definitions(vhost)?;
        if self.global.json {
            writeln!(out, "{}", print::json(&definitions))?;
            return Ok(Exit::Done);
        }
        let ctl = |command: &str, words: &[&str]| {
            let words = shell_words::join(["-p", vhost].iter().chain(words));
            format!("rabbitmqctl {command} {}", printable(&words))
        };
        writeln!(out, "#!/bin/sh\nset -e\n\n# The queues, exchanges and bindings. Those that exist stay as they are.")?;
        // On RabbitMQ 3.13, an import from standard input hangs.
        writeln!(out, "file=$(mktemp)\ncat >\"$file\" <<'END'\n{}\nEND", printable_lines(&format!("{definitions:#}")))?;
        writeln!(out, "chmod a+r \"$file\"\nrabbitmqctl import_definitions \"$file\"\nrm \"$file\"")?;
        for policy in layout.policies() {
            let (name, definition) = (&policy.name, policy.definition.to_string());
            let priority = policy.priority.to_string();
            let words = ["--apply-to", policy.apply_to, "--priority", &priority, name, &policy.pattern, &definition];
            writeln!(out, "\n# {}\n{}", policy.purpose, ctl("set_policy", &words))?;
        }
        writeln!(out, "\n# The least permissions. Add these users first, or put in the names of yours.")?;
        for role in layout.roles() {
            let user = format!("{}-{}", guard.queue, role.name);
            writeln!(out, "{}", ctl("set_permissions", &[&user, "^$", &role.write, &role.read]))?;
        }
        Ok(Exit::Done)
    }
}

/// The note, and then the fix.
fn advise(finding: &Finding) -> String {
    let fix = finding.fix.as_ref().map(|fix| format!(". Fix: {fix}")).unwrap_or_default();
    finding.note.clone().unwrap_or_default() + &fix
}
