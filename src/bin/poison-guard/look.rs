//! The commands that change nothing.

use std::fs::{self, File};
use std::io::{self, BufWriter, IsTerminal, Seek, Write};
use std::path::PathBuf;

use lapin_poison_guard::dlq::{Entry, Error, Filter, View, format_body};
use serde_json::json;
use tempfile::SpooledTempFile;

use crate::args::Look;
use crate::print::{self, messages, or_dash, time};
use crate::{Exit, Result, Session};

/// Output waits here until the queue has been let go, so that a pager holds nothing up.
fn spool() -> BufWriter<SpooledTempFile> {
    BufWriter::new(SpooledTempFile::new(4 << 20))
}

impl Session {
    pub async fn stats(&self, look: Look) -> Result {
        let stats = self.connect(&look.dlq).await?.stats(&look.filters.filter()?).await?;
        let (View { seen, selected, complete, .. }, mut out) = (stats.view, self.out());
        if self.global.json {
            let (groups, arrivals) = (stats.groups(), stats.arrivals(print::CHART_WIDTH));
            let all = json!({
                "seen": seen, "selected": selected, "complete": complete, "groups": groups, "arrivals": arrivals
            });
            writeln!(out, "{}", print::json(&all))?;
        } else {
            let part = if selected == seen { String::new() } else { format!("{selected} of ") };
            writeln!(out, "{part}{} in {:?}", messages(seen), look.dlq)?;
            for text in
                (selected > 0).then(|| print::groups(&stats, usize::MAX)).into_iter().chain(print::chart(&stats))
            {
                writeln!(out, "\n{text}")?;
            }
        }
        Ok(self.judge_view(stats.view))
    }

    pub async fn list(&self, look: Look) -> Result {
        let head = print::row(["ID", "FAILED AT", "CAUSE", "ATTEMPTS", "CLASS", "REASON"]);
        self.rows(
            &look.dlq,
            &look.filters.filter()?,
            head,
            |_| true,
            |entry| {
                let (cause, class, reason) =
                    (or_dash(&entry.cause), or_dash(&entry.error_name), or_dash(&entry.reason));
                let (id, attempts) = (entry.id.to_string(), or_dash(&entry.attempts));
                print::row([&id, &time(entry.failed_at), &cause, &attempts, &class, &reason])
            },
        )
        .await
    }

    pub async fn parked(&self, look: Look) -> Result {
        let mut filter = look.filters.filter()?;
        let mut left = filter.limit.take().unwrap_or(u64::MAX);
        let waited_for =
            |entry: &Entry| entry.parked_key.is_some() && left.checked_sub(1).map(|now| left = now).is_some();
        let row = |id: &str, since: &str, key: &str| format!("{id:36}  {since:20}  {}", print::brief(key, 1000));
        self.rows(&look.dlq, &filter, row("WAITS FOR", "SINCE", "KEY"), waited_for, |entry| {
            row(&entry.id.to_string(), &time(entry.failed_at), &or_dash(&entry.parked_key))
        })
        .await
    }

    async fn rows(
        &self,
        dlq: &str,
        filter: &Filter,
        head: String,
        mut wanted: impl FnMut(&Entry) -> bool,
        row: impl Fn(&Entry) -> String,
    ) -> Result {
        let mut spool = spool();
        let mut written = if self.global.json { Ok(()) } else { writeln!(spool, "{head}") };
        let write = |entry: Entry| {
            if written.is_ok() && wanted(&entry) {
                written = writeln!(spool, "{}", if self.global.json { print::json(&entry) } else { row(&entry) });
            }
        };
        let view = self.connect(dlq).await?.browse(filter, write).await?;
        written?;
        self.pour(spool, view)
    }

    pub async fn show(&self, dlq: &str, id: &str) -> Result {
        let entry = self.find(dlq, id).await?;
        let text = if self.global.json { print::json(&entry.to_json()) } else { print::entry(&entry) };
        writeln!(self.out(), "{text}")?;
        Ok(Exit::Done)
    }

    pub async fn export(&self, look: Look, file: Option<PathBuf>) -> Result {
        let (dlq, filter) = (self.connect(&look.dlq).await?, look.filters.filter()?);
        let Some(path) = file.filter(|path| path.as_os_str() != "-") else {
            let mut spool = spool();
            let view = dlq.export(&filter, &mut spool).await?;
            return self.pour(spool, view);
        };
        // An earlier export may be the only copy of its messages.
        let file = File::create_new(&path).map_err(|error| format!("cannot create {path:?}: {error}"))?;
        let view = dlq.export(&filter, BufWriter::new(&file)).await.inspect_err(|_| _ = fs::remove_file(&path))?;
        file.sync_all()?;
        self.tell(&format!("Exported {} to {path:?}.", messages(view.selected)));
        Ok(self.judge_view(view))
    }

    pub async fn audit(&self, look: Look) -> Result {
        let actions = self.connect(&look.dlq).await?.audit(&look.filters.filter()?).await?;
        let head = ["AT", "ACTION", "MESSAGES", "RESULT", "USER", "OPERATOR", "SELECTION", "WHY"];
        self.report(&actions, head, |action| {
            let name = action.action.to_string();
            let [operator, selection, why] = [&action.operator, &action.selection, &action.why].map(String::clone);
            let mut count = action.messages.len().to_string();
            count.extend(
                (!action.unconfirmed.is_empty()).then(|| format!(" (+{} unconfirmed)", action.unconfirmed.len())),
            );
            let result = print::brief(action.result.as_deref().unwrap_or("unfinished"), 59);
            [time(Some(action.at)), name, count, result, or_dash(&action.user), operator, selection, why]
        })?;
        Ok(Exit::Done)
    }

    pub async fn original(&self, dlq: &str, id: &str) -> Result {
        let mut filter = Filter::default();
        filter.add_id(id)?;
        let entry = self.connect(dlq).await?.original(&filter).await?;
        let (entry, mut out) = (entry.ok_or_else(|| format!("the audit trail has no edit of {id}"))?, self.out());
        match (self.global.json, out.is_terminal()) {
            (true, _) => writeln!(out, "{}", entry.to_line()),
            (false, true) => writeln!(out, "{}", format_body(&entry.content(), usize::MAX)),
            (false, false) => out.write_all(&entry.content()),
        }?;
        out.flush()?;
        Ok(Exit::Done)
    }

    /// Prints items as JSON Lines, or as a table.
    pub fn report<T: serde::Serialize, const N: usize>(
        &self,
        items: &[T],
        head: [&str; N],
        row: impl Fn(&T) -> [String; N],
    ) -> io::Result<()> {
        let mut out = self.out();
        if self.global.json {
            return items.iter().try_for_each(|item| writeln!(out, "{}", print::json(item)));
        }
        writeln!(out, "{}", print::table(head, items.iter().map(row)))
    }

    fn pour(&self, spool: BufWriter<SpooledTempFile>, view: View) -> Result {
        let (mut spool, exit) = (spool.into_inner()?, self.judge_view(view));
        spool.rewind()?;
        io::copy(&mut spool, &mut self.out().lock())?;
        Ok(exit)
    }

    fn judge_view(&self, view: View) -> Exit {
        let Some(dlq) = self.dlq.get().filter(|_| view.vanished) else { return self.judge(view.complete) };
        self.tell(&format!("warning: {}", crate::explain(&Error::Vanished(dlq.name().into()))));
        Exit::Partial
    }

    pub fn judge(&self, complete: bool) -> Exit {
        if complete {
            return Exit::Done;
        }
        self.tell("warning: this view may be incomplete, as another reader may hold messages; try again later");
        Exit::Partial
    }
}
