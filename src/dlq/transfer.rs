//! Moves messages between a DLQ and a file, or another queue.

use std::collections::HashMap;
use std::io::{BufRead, Seek, Write};

use super::change::{BATCH, Change, Fate, Work};
use super::file::Messages;
use super::kind::Kind;
use super::route::Route;
use super::trail::{Trail, refused};
use super::{ActionKind, Dlq, Entry, Error, Filter, Halt, Outcome, Phase, Plan, Selector, Stats, Uuid, View};
use crate::broker::{Envelope, Refusal};
use crate::topology;

const BATCH_BYTES: usize = 16 << 20;

/// Copies messages into a DLQ as they are.
struct Filing {
    inlet: Route,
    frame_max: usize,
}

impl Filing {
    async fn copy(&self, entry: &Entry, trail: &mut Trail) -> Result<Envelope, Error> {
        Ok(self.inlet.carry(entry, entry.filed(self.frame_max, trail.may_sign(entry).await?, |_| {})))
    }
}

impl Work for Filing {
    async fn decide(&mut self, entry: &Entry, trail: &mut Trail) -> Result<Fate, Error> {
        self.copy(entry, trail).await.map(Fate::Move)
    }
}

impl Dlq {
    /// Writes the selected messages as JSON Lines, and leaves the queue as it was.
    pub async fn export(&self, filter: &Filter, mut output: impl Write) -> Result<View, Error> {
        let mut written = Ok(());
        let write = |entry: Entry| {
            if written.is_ok() {
                written = writeln!(output, "{}", entry.to_line());
            }
        };
        let view = self.browse(filter, write).await?;
        written.and_then(|()| output.flush())?;
        Ok(view)
    }

    /// Reads an import to its end, and tells what is selected in it, or which line is bad. It changes nothing.
    pub fn check_import(&self, filter: &Filter, input: impl BufRead) -> Result<Stats, Error> {
        let mut messages = Messages::new(input, self.connection.frame_max());
        let (mut stats, mut selector) = (Stats::default(), Selector::new(filter));
        stats.view.complete = true;
        while let Some(entry) = messages.next()? {
            stats.view.seen += 1;
            if selector.takes(&entry) {
                stats.view.selected += 1;
                stats.add(&entry);
            }
        }
        selector.finish()?.iter().for_each(&*self.unmatched);
        Ok(stats)
    }

    /// Adds the selected messages of a file to this queue, which is declared if it is missing.
    ///
    /// It reads an export, a JSON array of the same objects, and the management API's answer to "get messages". The
    /// whole input is checked before anything is published. A message whose id is in the queue already is skipped, so
    /// an import that was cut short can be run again.
    pub async fn import(&self, filter: &Filter, mut input: impl BufRead + Seek, why: &str) -> Result<Outcome, Error> {
        input.rewind()?;
        let total = self.check_import(filter, &mut input)?.view.selected;
        if total == 0 {
            return Ok(Outcome::default());
        }
        input.rewind()?;
        let filing = self.create().await?;
        let mut present = HashMap::<Uuid, u32>::new();
        if !self.browse(&Filter::default(), |entry| *present.entry(entry.id).or_default() += 1).await?.complete {
            return Err(Error::Refused(
                "another reader holds messages, which would be imported twice; try again".into(),
            ));
        }
        let mut trail = self.begin(ActionKind::Import, &filter.describe(), why).await?;

        let (mut messages, mut selector) = (Messages::new(input, filing.frame_max), Selector::new(filter));
        let mut next_batch = || {
            let (mut batch, mut bytes) = (Vec::new(), 0);
            while batch.len() < 2 * BATCH && bytes < BATCH_BYTES {
                let Some(entry) = messages.next()? else { break };
                if !selector.takes(&entry) {
                    continue;
                }
                if let Some(left) = present.get_mut(&entry.id).filter(|left| **left > 0) {
                    *left -= 1;
                    continue;
                }
                bytes += entry.body().len();
                batch.push(entry);
            }
            Ok::<_, Error>(batch)
        };
        let mut outcome = Outcome::default();
        let import = async {
            loop {
                let batch = next_batch()?;
                if batch.is_empty() || self.stop.is_cancelled() {
                    return Ok((!batch.is_empty()).then_some(Halt::Stopped));
                }
                self.add(&batch, &filing, &mut trail, &mut outcome).await?;
                self.report(Phase::Changing, outcome.changed, total);
            }
        };
        let result = import.await;
        trail.end(Outcome { skipped: total.saturating_sub(outcome.changed), ..outcome }, result).await
    }

    async fn add(
        &self,
        batch: &[Entry],
        filing: &Filing,
        trail: &mut Trail,
        outcome: &mut Outcome,
    ) -> Result<(), Error> {
        let mut copies = Vec::new();
        for entry in batch {
            copies.push(filing.copy(entry, trail).await?);
        }
        trail.intend(batch.iter().map(|entry| entry.id).collect(), &[]).await?;
        let verdicts = self.connection.channel().await?.publish(&copies).await;
        let (mut result, mut added, mut left_out) = (Ok(()), Vec::new(), Vec::new());
        for ((entry, copy), verdict) in batch.iter().zip(&copies).zip(verdicts) {
            match verdict {
                Ok(_confirmed) => {
                    added.push(entry.id);
                    outcome.changed += 1;
                    outcome.unsigned += u64::from(entry.loses_user_id(copy));
                }
                Err(refusal) => {
                    left_out.extend(matches!(refusal, Refusal::Nacked).then_some(entry.id));
                    result = result.and(Err(refused(refusal, copy)));
                }
            }
        }
        result.and(trail.confirm(added, left_out).await)
    }

    /// Moves the selected messages of the queue `source` into this one, which is declared if it is missing.
    ///
    /// With no filter, or only a limit, it reads just what it moves, so the source's delivery limit does not
    /// matter. Any other filter takes a look at the source, which must then be harmless or allowed.
    pub async fn adopt(&self, source: &str, filter: &Filter, why: &str) -> Result<Outcome, Error> {
        let total = self.check_adoption(source, filter).await?.selected;
        if total == 0 {
            return Ok(Outcome::default());
        }
        let (kind, mut filing) = (self.kind(source).await?, self.create().await?);
        let trail = self.begin(ActionKind::Adopt, &format!("from={source:?} {}", filter.describe()), why).await?;
        let mut change = Change::new(self, (source, kind), Plan::unseen(filter.clone(), total), trail);
        change.blind = filter.only_limits();
        change.complete(&mut filing).await
    }

    /// Tells how many messages [`adopt`](Self::adopt) would move. It changes nothing.
    pub async fn check_adoption(&self, source: &str, filter: &Filter) -> Result<View, Error> {
        if source == self.name {
            return Err(crate::Error::Setting("a queue cannot adopt its own messages".into()).into());
        }
        self.refuse_work_queue(&self.name).await?;
        if self.state(&self.name).await?.is_some() && self.kind(&self.name).await? != Kind::Guards {
            return Err(Error::Refused(format!("{:?} is not one of the guard's DLQs; pick another name", self.name)));
        }
        if !filter.only_limits() {
            let view = self.scan(source, filter, drop, drop).await?;
            return if view.vanished { Err(Error::Vanished(source.into())) } else { Ok(view) };
        }
        self.permit_taking(source).await?;
        let state = self.state(source).await?.ok_or_else(|| Error::NoQueue(source.into()))?;
        let selected = filter.limit.unwrap_or(u64::MAX).min(state.ready.into());
        Ok(View { selected, complete: state.consumers == 0, ..View::default() })
    }

    /// Declares the queue as the guard would, if it is missing, and returns the way into it.
    async fn create(&self) -> Result<Filing, Error> {
        self.refuse_work_queue(&self.name).await?;
        if self.state(&self.name).await?.is_none() {
            self.connection.channel().await?.declare(&topology::dlq(&self.name)).await?;
        }
        let inlet = self.inlet(self.permit_look(&self.name).await?).await?;
        Ok(Filing { inlet, frame_max: self.connection.frame_max() })
    }
}
