//! The commands that change something. Each shows what it will do, and asks, while it holds no message.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, Write};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use lapin_poison_guard::dlq::{Dlq, Filter, Outcome, Plan, Replay, Stats, printable_lines};
use serde_json::json;

use crate::args::{Consent, ReplayArgs, Selection};
use crate::print::{self, messages};
use crate::{Exit, Result, Session};

/// How many keys, or messages that failed, are named.
const MOST_NAMED: usize = 20;

impl Selection {
    pub fn filter(self, until: Option<u64>) -> Result<Filter> {
        let mut filter = self.filters.filter()?;
        filter.until = filter.until.or(until);
        if filter == Filter::default() && !self.all {
            return Err("say which messages: give a filter, such as --class or --id, or --all".into());
        }
        Ok(filter)
    }
}

impl Session {
    pub async fn replay(&self, args: ReplayArgs) -> Result {
        let blind = args.selection.all && args.rate.is_none() && args.canary.is_none();
        let filter = args.selection.filter(None)?;
        let mut replay =
            args.canary.into_iter().fold(Replay::default(), |replay, count| replay.canary(count, args.watch));
        (replay.rate, replay.to) = (args.rate, args.to);
        let dlq = self.connect(&args.dlq).await?;
        let plan = self.plan(dlq, filter, blind, &args.consent).await?;
        dlq.check_routes(&plan, &replay).await?;
        let queues = plan.queues().filter_map(|(queue, _)| replay.to.as_deref().or(queue));
        let queues: std::collections::BTreeSet<_> = queues.map(|queue| format!("{queue:?}")).collect();
        let (count, view) = (self.preview(&plan.stats), plan.stats.view);
        let mut what = format!("replay {}", messages(count));
        what.extend((!queues.is_empty()).then(|| format!(" to {}", Vec::from_iter(queues).join(", "))));
        what.extend(args.rate.map(|rate| format!(", at most {rate} a second")));
        let watch = humantime::format_duration(args.watch);
        what.extend(args.canary.map(|count| format!(", and watch the first {count} for {watch}")));
        if let Some(exit) = self.ask(&what, count, view.complete, &args.consent)? {
            return Ok(exit);
        }
        self.conclude("Replayed", &dlq.replay(plan, &replay, &args.consent.why).await?, view.complete)
    }

    pub async fn discard(&self, name: &str, until: Option<u64>, selection: Selection, consent: &Consent) -> Result {
        let blind = selection.all;
        let filter = selection.filter(until)?;
        let dlq = self.connect(name).await?;
        let plan = self.plan(dlq, filter, blind, consent).await?;
        let (count, view) = (self.preview(&plan.stats), plan.stats.view);
        let mut what = format!("discard {count} of the {} in {name:?} for good", messages(view.seen));
        let keys: Vec<_> = plan.parked_keys().map(|key| format!("{key:?}")).collect();
        if !keys.is_empty() {
            let more =
                if keys.len() > MOST_NAMED { format!(" and {} more", keys.len() - MOST_NAMED) } else { String::new() };
            let named = keys[..keys.len().min(MOST_NAMED)].join(", ");
            what += &format!(", and free parked keys, whose later messages then run without them: {named}{more}");
        }
        if let Some(exit) = self.ask(&what, count, view.complete, consent)? {
            return Ok(exit);
        }
        self.conclude("Discarded", &dlq.discard(plan, &consent.why).await?, view.complete)
    }

    pub async fn import(&self, name: &str, path: &Path, selection: Selection, consent: &Consent) -> Result {
        // A private copy can be read twice, and cannot change between the check and the import.
        let mut file = tempfile::tempfile()?;
        io::copy(&mut as_utf8(open(path)?), &mut file).map_err(|error| format!("cannot read {path:?}: {error}"))?;
        file.rewind()?;
        let (dlq, filter, mut file) = (self.connect(name).await?, selection.filters.filter()?, BufReader::new(file));
        let count = self.preview(&dlq.check_import(&filter, &mut file)?);
        if let Some(exit) = self.ask(&format!("import {} into {name:?}", messages(count)), count, true, consent)? {
            return Ok(exit);
        }
        let mut outcome = dlq.import(&filter, file, &consent.why).await?;
        if outcome.skipped > 0 && outcome.halt.is_none() && !self.global.json {
            self.tell(&format!("Skipped {} that the queue has already.", messages(outcome.skipped)));
            outcome.skipped = 0;
        }
        self.conclude("Imported", &outcome, true).map(|exit| if outcome.halt.is_some() { exit } else { Exit::Done })
    }

    pub async fn adopt(&self, source: &str, name: &str, selection: Selection, consent: &Consent) -> Result {
        let filter = selection.filter(None)?;
        let dlq = self.connect(name).await?;
        let view = dlq.check_adoption(source, &filter).await?;
        let what = format!("move {} from {source:?} to {name:?}", messages(view.selected));
        if let Some(exit) = self.ask(&what, view.selected, view.complete, consent)? {
            return Ok(exit);
        }
        self.conclude("Moved", &dlq.adopt(source, &filter, &consent.why).await?, view.complete)
    }

    pub async fn release(&self, queue: &str, prefix: &str, key: &str, consent: &Consent) -> Result {
        let dlq = self.connect(&format!("{prefix}.dlq")).await?;
        let what = format!("let the key {key:?} of {queue:?} go on without the message that it waits for");
        if let Some(exit) = self.ask(&what, 1, true, consent)? {
            return Ok(exit);
        }
        dlq.release(queue, key, &consent.why).await?;
        self.result(&format!("Released {key:?}."), &json!({ "released": key }));
        Ok(Exit::Done)
    }

    /// Where nobody waits for a preview of all messages, the queue need not be read for one.
    pub async fn plan(&self, dlq: &Dlq, filter: Filter, all: bool, consent: &Consent) -> Result<Plan> {
        Ok(if all && consent.yes && !consent.dry_run { dlq.plan_all().await? } else { dlq.plan(filter).await? })
    }

    pub fn preview(&self, stats: &Stats) -> u64 {
        if !stats.groups().is_empty() {
            self.tell(&print::groups(stats, 20));
        }
        stats.view.selected
    }

    /// `None` to go ahead, or else how to end.
    pub fn ask(&self, what: &str, count: u64, complete: bool, consent: &Consent) -> Result<Option<Exit>> {
        let ended = Some(self.judge(complete));
        if count == 0 {
            self.result("No message is selected.", &Outcome::default());
            return Ok(ended);
        }
        if consent.dry_run {
            self.result(&format!("Would {what}."), &json!({ "dry_run": true, "selected": count }));
            return Ok(ended);
        }
        self.tell(&format!("This will {what}."));
        if !consent.yes && !self.confirm()? {
            self.tell("Nothing was changed.");
            return Ok(Some(Exit::Failed));
        }
        self.stop_on_ctrl_c();
        Ok(None)
    }

    fn confirm(&self) -> Result<bool> {
        // A failure here must not pass for a closed pipe, which ends with success.
        write!(io::stderr(), "Go on? [y/N] ").map_err(|error| format!("cannot ask: {error}"))?;
        let mut answer = String::new();
        if io::stdin().read_line(&mut answer)? == 0 {
            return Err("there was no answer, so nothing was changed; pass --yes to go on without asking".into());
        }
        Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
    }

    /// The first Ctrl-C lets the batch in flight finish, so that no message is left in two places.
    fn stop_on_ctrl_c(&self) {
        let stop = self.stop.clone();
        tokio::spawn(async move {
            while tokio::signal::ctrl_c().await.is_ok() {
                if stop.is_cancelled() {
                    std::process::exit(Exit::Partial as i32);
                }
                let _closed = writeln!(io::stderr(), "Stopping after this batch. Ctrl-C again ends it at once.");
                stop.cancel();
            }
        });
    }

    pub fn conclude(&self, verb: &str, outcome: &Outcome, complete: bool) -> Result {
        let Outcome { skipped, unchanged, unsigned, released, notes, failed, .. } = outcome;
        for failure in failed.iter().take(MOST_NAMED).filter(|_| !self.global.json) {
            self.tell(&format!("{} stays as it was: {}", failure.id, print::brief(&failure.problem, 500)));
        }
        let rest = match &outcome.halt {
            Some(halt) => format!("Stopped with {skipped} left: {halt}."),
            None => format!("Someone else took or holds the other {skipped}."),
        };
        let lost =
            "lost their `user_id`, so handlers see no sender; only its own user or an `impersonator` may send it";
        let remarks = [
            (*unchanged, format!("{unchanged} needed no change.")),
            (failed.len() as u64, format!("{} failed, and stay as they were; --json lists all.", failed.len())),
            (*released, format!("Parked keys no longer wait for {released} of them.")),
            (*notes, format!("Removed {notes} of the guard's own notes.")),
            (*unsigned, format!("{unsigned} {lost}.")),
            (*skipped, rest),
        ];
        let remarks: String =
            remarks.iter().filter(|(count, _)| *count > 0).map(|(_, text)| format!(" {text}")).collect();
        self.result(&format!("{verb} {}.{remarks}", messages(outcome.changed)), outcome);
        Ok(if complete && *skipped == 0 && failed.is_empty() { Exit::Done } else { Exit::Partial })
    }

    /// The exit code tells the result too, so a closed pipe does not matter.
    pub fn result(&self, text: &str, value: &impl serde::Serialize) {
        let _closed =
            writeln!(self.out(), "{}", if self.global.json { print::json(value) } else { printable_lines(text) });
    }
}

pub fn open(path: &Path) -> Result<Box<dyn Read>> {
    if path.as_os_str() == "-" {
        return Ok(Box::new(io::stdin()));
    }
    Ok(Box::new(File::open(path).map_err(|error| format!("cannot read {path:?}: {error}"))?))
}

/// Windows saves text with a byte-order mark, and often as UTF-16.
pub fn as_utf8(input: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(input)
}
