//! Changes the bodies and headers of messages, which stay in the DLQ.

use std::fmt;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, ready};
use lapin::types::{AMQPValue, is_sendable_short_string};

use super::change::{Change, Fate, Work};
use super::route::Route;
use super::trail::Trail;
use super::{ActionKind, Dlq, EDIT_ID, EDITS, Entry, Error, Outcome, Plan, record};
use crate::header::{self, Headers, Lookup};

type Rewrite = dyn Fn(Vec<u8>) -> BoxFuture<'static, Result<Vec<u8>, String>> + Send + Sync;

/// What to change in each message.
///
/// ```
/// use lapin_poison_guard::dlq::Edit;
///
/// let edit = Edit::default().set_header("schema", "2").body(async |old: Vec<u8>| {
///     let text = String::from_utf8(old).map_err(|error| error.to_string())?;
///     Ok(text.replace("\"CHF \"", "\"CHF\"").into_bytes())
/// });
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Edit {
    /// `None` removes the header.
    headers: Vec<(String, Option<String>)>,
    body: Option<Arc<Rewrite>>,
    raw: bool,
}

impl Edit {
    /// Sets a header. One that is a number or a boolean keeps its type if `value` is one too. Any other becomes text.
    pub fn set_header(mut self, name: &str, value: &str) -> Self {
        self.headers.push((name.into(), Some(value.into())));
        self
    }

    /// Removes a header, from the messages that have it.
    pub fn remove_header(mut self, name: &str) -> Self {
        self.headers.push((name.into(), None));
        self
    }

    /// Makes each new body from the old [content](Entry::content). An error leaves that message as it was.
    ///
    /// Messages are held while this runs, so it should end within seconds.
    pub fn body<F>(mut self, rewrite: impl Fn(Vec<u8>) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Vec<u8>, String>> + Send + 'static,
    {
        self.body = Some(Arc::new(move |old| rewrite(old).boxed()));
        self
    }

    /// Gives the body `new` to messages whose [content](Entry::content) is still `old`.
    pub fn replace_body(self, old: Vec<u8>, new: Vec<u8>) -> Self {
        self.body(move |now| ready(if now == old { Ok(new.clone()) } else { Err("its body has changed since".into()) }))
    }

    /// Takes any new body, even one with a [flaw](Entry::flaw).
    pub fn raw(mut self, raw: bool) -> Self {
        self.raw = raw;
        self
    }

    /// Refuses headers that cannot be sent, and those that ids, keys, senders and routes depend on.
    pub fn check(&self) -> Result<(), Error> {
        for (name, _) in &self.headers {
            let problem = match name {
                _ if name.is_empty() || !is_sendable_short_string(name) => "must have 1 to 255 bytes and no NUL",
                _ if name.starts_with("dlq-") => "is the guard's own, and cannot be edited",
                _ if header::is_brokers(name) => "is the broker's own, and cannot be edited",
                _ if self.headers.iter().filter(|(other, _)| other == name).count() > 1 => "is given twice",
                _ => continue,
            };
            return Err(crate::Error::Setting(format!("the header name {name:?} {problem}")).into());
        }
        Ok(())
    }

    /// What the edit makes of a message, or `None` if it changes nothing. The queue is not touched.
    pub async fn apply(&self, entry: &Entry) -> Result<Option<Entry>, String> {
        if entry.is_note() {
            return Ok(None);
        }
        let (mut edited, mut changed) = (entry.clone(), false);
        if let Some(rewrite) = &self.body {
            let old = entry.content();
            let new = rewrite(old.to_vec()).await?;
            // Editors and most commands add a final line break by themselves.
            let same = new == *old || (!self.raw && entry.is_json() && new.trim_ascii_end() == old.trim_ascii_end());
            if !same {
                if let Some(flaw) = entry.flaw(&new).filter(|_| !self.raw) {
                    return Err(format!("the new body {flaw}"));
                }
                (edited, changed) = (entry.with_content(new), true);
            }
        }
        let mut headers = Headers::of(edited.properties());
        for (name, text) in &self.headers {
            let old = headers.remove(name);
            let new = text.as_ref().map(|text| typed(text, old.as_ref()));
            changed |= old != new;
            new.map(|value| headers.set(name, value));
        }
        edited.envelope.properties = edited.envelope.properties.with_headers(headers.take());
        Ok(changed.then_some(edited))
    }

    /// For the audit trail. Values are left out, as they may be private.
    fn describe(&self) -> String {
        let verb = |value: &Option<String>| if value.is_some() { "set" } else { "remove" };
        let headers = self.headers.iter().map(|(name, value)| format!(" {}={name:?}", verb(value)));
        headers.chain(self.body.is_some().then(|| " body".into())).collect()
    }
}

/// `text` as a value of the type that `old` has, so that a consumer that reads a number still finds one.
fn typed(text: &str, old: Option<&AMQPValue>) -> AMQPValue {
    old.and_then(|old| record::retype(old, text)).unwrap_or_else(|| AMQPValue::LongString(text.into()))
}

impl fmt::Debug for Edit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Edit({})", self.describe().trim_start())
    }
}

struct Editing<'a> {
    edit: &'a Edit,
    inlet: Route,
    frame_max: usize,
}

impl Work for Editing<'_> {
    async fn decide(&mut self, entry: &Entry, trail: &mut Trail) -> Result<Fate, Error> {
        let edited = match self.edit.apply(entry).await {
            Ok(Some(edited)) => edited,
            Ok(None) => return Ok(Fate::Unchanged),
            Err(problem) => return Ok(Fate::Failed(problem)),
        };
        let edits = entry.properties().count(EDITS).unwrap_or(0).saturating_add(1);
        let signed = trail.may_sign(entry).await?;
        let properties = edited.filed(self.frame_max, signed, |headers| {
            _ = headers.set_count(EDITS, edits).set_text(EDIT_ID, &trail.id.to_string())
        });
        let sets = self.edit.headers.iter().any(|(_, value)| value.is_some());
        if sets && properties.text(header::TRUNCATED) != entry.properties().text(header::TRUNCATED) {
            return Ok(Fate::Failed(format!("its headers would not fit a frame of {} bytes", self.frame_max)));
        }
        Ok(Fate::Replace(self.inlet.carry(&edited, properties)))
    }
}

impl Dlq {
    /// Edits each planned message. Each keeps its id, and a key that waits for it goes on waiting. They move to the
    /// end of the queue, in their order.
    ///
    /// The originals go to the audit trail first: see [`original`](Self::original). If this is cut short nothing is
    /// lost, but up to 1,024 messages may be here both edited and as they were.
    pub async fn edit_all(&self, mut plan: Plan, edit: &Edit, why: &str) -> Result<Outcome, Error> {
        edit.check()?;
        if edit.body.is_some() {
            // It may be slow, and need several passes.
            plan = self.with_ids(plan).await?;
        }
        if plan.stats.view.selected == 0 {
            return Ok(Outcome::default());
        }
        let kind = self.permit_look(&self.name).await?;
        let mut work = Editing { edit, inlet: self.inlet(kind).await?, frame_max: self.connection.frame_max() };
        let trail = self.begin(ActionKind::Edit, &(plan.filter.describe() + &edit.describe()), why).await?;
        Change::new(self, (&self.name, kind), plan, trail).complete(&mut work).await
    }

    /// Gives one message a new body, as [`edit_all`](Self::edit_all) does.
    ///
    /// If someone else has edited the message since `entry` was read, this fails with [`Error::NoMessage`].
    pub async fn edit(&self, entry: &Entry, body: Vec<u8>, why: &str) -> Result<(), Error> {
        let edit = Edit::default().raw(true).replace_body(entry.content().into(), body);
        match self.edit_all(Plan::of(entry), &edit, why).await? {
            Outcome { changed: 0, unchanged: 0, .. } => Err(Error::NoMessage(entry.id)),
            _ => Ok(()),
        }
    }
}
