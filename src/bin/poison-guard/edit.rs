//! The `edit` command: one body by hand, or many by a command, and headers.

use std::fs;
use std::io::Read;
use std::path::Path;
use std::process::Command;

use lapin_poison_guard::dlq::{Edit, Entry, Filter, Outcome, Plan};

use crate::args::{Consent, EditArgs};
use crate::change::{as_utf8, open};
use crate::print::messages;
use crate::{Exit, Result, Session, exec};

/// The most that RabbitMQ can be set to take.
pub const LARGEST_BODY: u64 = 512 << 20;
const LONGEST_DIFF: usize = 40;

impl Session {
    pub async fn edit(&self, mut args: EditArgs) -> Result {
        let mut edit = Edit::default().raw(args.raw);
        edit = args.set_header.iter().fold(edit, |edit, (name, value)| edit.set_header(name, value));
        edit = args.remove_header.iter().fold(edit, |edit, name| edit.remove_header(name));
        edit.check()?;
        let headers = !args.set_header.is_empty() || !args.remove_header.is_empty();
        if args.file.is_some() || (args.exec.is_none() && !headers) {
            let id = args
                .id
                .as_ref()
                .ok_or("name one message by its id, or give --exec, --set-header or --remove-header")?;
            return self.edit_one(&args, id, edit).await;
        }
        let blind = args.exec.is_none() && args.selection.all;
        if let Some(command) = args.exec {
            edit = edit.body(move |body| exec::filter(command.clone(), body, args.timeout));
        }
        args.selection.filters.ids.extend(args.id);
        let filter = args.selection.filter(None)?;
        let plan = self.plan(self.connect(&args.dlq).await?, filter, blind, &args.consent).await?;
        self.preview(&plan.stats);
        self.apply(plan, &edit, &args.consent).await
    }

    async fn edit_one(&self, args: &EditArgs, id: &str, edit: Edit) -> Result {
        let entry = self.find(&args.dlq, id).await?;
        let (path, mut draft) = match &args.file {
            Some(path) => (path.clone(), None),
            None => self.draft(&entry).map(|draft| (draft.to_path_buf(), Some(draft)))?,
        };
        let result = async {
            let (old, mut body) = (entry.content(), read_body(&path, !args.raw && entry.is_json())?);
            // Editors add a final line break by themselves.
            if draft.is_some() && body.trim_ascii_end() == old.trim_ascii_end() {
                body = old.to_vec();
            }
            let edit = edit.replace_body(old.into(), body);
            if edit.apply(&entry).await.map_err(|flaw| format!("{flaw}; mend it, or pass --raw"))?.is_none() {
                self.result("The message is unchanged.", &Outcome::default());
                return Ok(Exit::Done);
            }
            self.apply(Plan::of(&entry), &edit, &args.consent).await
        };
        let result: Result = result.await;
        if let Some(draft) = draft.as_mut().filter(|_| matches!(result, Err(_) | Ok(Exit::Partial))) {
            draft.disable_cleanup(true);
            self.tell(&format!("Your text is kept in {path:?}, for --file."));
        }
        result
    }

    /// Shows what the edit does to the first few, asks, and edits all.
    async fn apply(&self, plan: Plan, edit: &Edit, consent: &Consent) -> Result {
        for entry in plan.samples() {
            self.tell(&match edit.apply(entry).await {
                Ok(Some(edited)) => {
                    let diff = entry.diff(&edited);
                    let mut lines: Vec<_> = diff.lines().map(|line| crate::print::brief(line, 300)).collect();
                    if lines.len() > LONGEST_DIFF {
                        let more = format!("and {} more lines", lines.len() - LONGEST_DIFF);
                        lines.splice(LONGEST_DIFF.., [more]);
                    }
                    format!("{}:\n{}", entry.id, lines.join("\n"))
                }
                Ok(None) => format!("{} stays as it is.", entry.id),
                Err(problem) => format!("{} stays as it is: {problem}", entry.id),
            });
        }
        let view = plan.stats.view;
        if let Some(exit) =
            self.ask(&format!("edit {}", messages(view.selected)), view.selected, view.complete, consent)?
        {
            return Ok(exit);
        }
        let dlq = self.dlq.get().expect("the plan came from it");
        self.conclude("Edited", &dlq.edit_all(plan, edit, &consent.why).await?, view.complete)
    }

    /// The message with this id, or with the one id that starts so.
    pub async fn find(&self, dlq: &str, id: &str) -> Result<Entry> {
        let mut filter = Filter::default();
        filter.add_id(id)?;
        let gone = "it was replayed or discarded, or another reader holds it";
        let found = self.connect(dlq).await?.first(&filter).await?;
        Ok(found.ok_or_else(|| format!("no message with id {id} was found; {gone}"))?)
    }

    /// Lets the person change the body in their editor.
    fn draft(&self, entry: &Entry) -> Result<tempfile::TempPath> {
        let set = |name| std::env::var(name).ok().filter(|editor: &String| !editor.trim().is_empty());
        let editor = set("VISUAL").or_else(|| set("EDITOR")).and_then(|editor| shell_words::split(&editor).ok());
        let editor = editor.unwrap_or_default();
        let (program, arguments) = editor.split_first().ok_or("set EDITOR, or give the new body with --file")?;
        let path = tempfile::NamedTempFile::with_suffix(if entry.is_json() { ".json" } else { "" })?.into_temp_path();
        fs::write(&path, entry.content())?;
        self.bar.finish_and_clear();
        match Command::new(program).args(arguments).arg(&path).status() {
            Ok(status) if status.success() => Ok(path),
            Ok(status) => Err(format!("the editor ended with {status}, so nothing was changed").into()),
            Err(error) => Err(format!("cannot run the editor {program:?}: {error}").into()),
        }
    }
}

fn read_body(path: &Path, json: bool) -> Result<Vec<u8>> {
    let (input, mut body) = (if json { Box::new(as_utf8(open(path)?)) } else { open(path)? }, Vec::new());
    input.take(LARGEST_BODY + 1).read_to_end(&mut body).map_err(|error| format!("cannot read {path:?}: {error}"))?;
    if body.len() as u64 > LARGEST_BODY { Err("the new body is larger than 512 MiB".into()) } else { Ok(body) }
}
