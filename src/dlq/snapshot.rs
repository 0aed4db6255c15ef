//! One look at a queue, kept so that it can be filtered, read and planned from many times without another.
//!
//! Bodies and long header values go to a file that has no name, so that none outlives the process, however it ends.

use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::sync::Mutex;

use bytes::Bytes;
use lapin::types::{AMQPValue, ShortString};
use tempfile::SpooledTempFile;

use super::{Dlq, Entry, Error, Filter, Plan, Selector, Stats, Unmatched, View};

/// Each takes about 4 KB of memory.
const MOST_MESSAGES: u64 = 250_000;
/// Longer header values, which are mostly backtraces, go to the file.
const LONGEST_HEADER: usize = 512;
/// Below this, no file is needed.
const SPOOL_IN_MEMORY: usize = 4 << 20;

pub(crate) struct Snapshot {
    /// `selected` is how many of the messages were kept.
    pub view: View,
    messages: Vec<Stored>,
    spool: Mutex<SpooledTempFile>,
}

pub(crate) struct Stored {
    /// Its long headers are void, and its body tells only whether there is one. [`Snapshot::load`] has them whole.
    pub entry: Entry,
    weight: u32,
    body: Span,
    long_headers: Vec<(ShortString, Span)>,
}

#[derive(Clone, Copy)]
struct Span {
    start: u64,
    length: usize,
}

struct Writer {
    file: BufWriter<SpooledTempFile>,
    end: u64,
}

impl Writer {
    fn append(&mut self, bytes: &[u8]) -> io::Result<Span> {
        self.file.write_all(bytes)?;
        let start = self.end;
        self.end += bytes.len() as u64;
        Ok(Span { start, length: bytes.len() })
    }

    fn store(&mut self, mut entry: Entry) -> io::Result<Stored> {
        let (weight, mut long_headers) = (entry.weight(), Vec::new());
        let body = self.append(entry.body())?;
        entry.envelope.body = Bytes::from_static(if body.length == 0 { b"" } else { b" " });
        for (name, value) in entry.properties().headers().iter().flatten() {
            if let Some(text) = value.as_long_string().filter(|text| text.as_bytes().len() > LONGEST_HEADER) {
                long_headers.push((name.clone(), self.append(text.as_bytes())?));
            }
        }
        replace_headers(&mut entry, long_headers.iter().map(|(name, _)| (name.clone(), AMQPValue::Void)).collect());
        Ok(Stored { entry, weight, body, long_headers })
    }
}

fn replace_headers(entry: &mut Entry, values: Vec<(ShortString, AMQPValue)>) {
    if values.is_empty() {
        return;
    }
    let mut headers = entry.properties().headers().clone().unwrap_or_default();
    values.into_iter().for_each(|(name, value)| _ = headers.insert(name, value));
    entry.envelope.properties = std::mem::take(&mut entry.envelope.properties).with_headers(headers);
}

impl Entry {
    /// Like [`to_json`](Self::to_json), without the cost of encoding the body.
    pub(crate) fn head_to_json(&self) -> serde_json::Value {
        self.without_body().to_json()
    }
}

impl Snapshot {
    pub async fn take(dlq: &Dlq) -> Result<Self, Error> {
        let mut writer = Writer { file: BufWriter::new(SpooledTempFile::new(SPOOL_IN_MEMORY)), end: 0 };
        let (mut messages, mut written) = (Vec::new(), Ok(()));
        let store = |entry| {
            if written.is_ok() {
                written = writer.store(entry).map(|stored| messages.push(stored));
            }
        };
        let view = dlq.browse(&Filter { limit: Some(MOST_MESSAGES), ..Filter::default() }, store).await?;
        let spool = written.and_then(|()| Ok(writer.file.into_inner()?))?;
        Ok(Self { view, messages, spool: spool.into() })
    }

    /// All that were kept, in the order of the queue.
    pub fn messages(&self) -> &[Stored] {
        &self.messages
    }

    /// The positions of the selected messages, and the values that none has. A search of bodies reads the file.
    pub fn select(&self, filter: &Filter) -> Result<(Vec<usize>, Vec<Unmatched>), Error> {
        let compares = |name: &ShortString| {
            filter.headers.iter().any(|(wanted, value)| value.is_some() && wanted == name.as_str())
        };
        let (mut selector, mut selected) = (Selector::new(filter), Vec::new());
        for (position, stored) in self.messages.iter().enumerate() {
            let needs_file = filter.body.is_some() || stored.long_headers.iter().any(|(name, _)| compares(name));
            let whole = needs_file.then(|| self.load(position)).transpose()?;
            if selector.takes(whole.as_ref().unwrap_or(&stored.entry)) {
                selected.push(position);
            }
        }
        Ok((selected, selector.finish()?))
    }

    /// The whole message at a position.
    pub fn load(&self, position: usize) -> io::Result<Entry> {
        let stored = &self.messages[position];
        let mut entry = stored.entry.clone();
        entry.envelope.body = self.read(stored.body)?.into();
        let header =
            |(name, span): &(ShortString, Span)| Ok((name.clone(), AMQPValue::LongString(self.read(*span)?.into())));
        replace_headers(&mut entry, stored.long_headers.iter().map(header).collect::<io::Result<_>>()?);
        Ok(entry)
    }

    pub fn stats(&self, selected: &[usize]) -> Stats {
        let mut stats = Stats::default();
        stats.view = View { selected: selected.len() as u64, ..self.view };
        selected.iter().for_each(|position| stats.add(&self.messages[*position].entry));
        stats
    }

    /// What [`Dlq::plan`] would have returned at the time of the look. `filter` is what gave `selected`.
    pub fn plan(&self, filter: Filter, selected: &[usize]) -> Plan {
        let mut plan = Plan::new(filter);
        selected.iter().for_each(|position| plan.add(&self.messages[*position].entry));
        plan.stats.view = View { selected: selected.len() as u64, ..self.view };
        plan.sizes = self.messages.iter().map(|stored| stored.weight).collect();

        plan
    }

    fn read(&self, span: Span) -> io::Result<Vec<u8>> {
        let (mut spool, mut bytes) = (self.spool.lock().unwrap(), vec![0; span.length]);
        spool.seek(SeekFrom::Start(span.start))?;
        spool.read_exact(&mut bytes)?;
        Ok(bytes)
    }
}
