//! Reads the messages of a file: JSON Lines or arrays, as `export` or the management API writes them.

use std::io::{BufRead, Read};

use serde::Deserialize;
use serde_json::value::RawValue;

use super::{Entry, Error, record};
use crate::header::{self, Lookup};

/// Enough for the largest body that RabbitMQ 3.13 takes by default, in base64.
const LONGEST_MESSAGE: u64 = 256 << 20;

/// The messages of an import, one at a time.
pub(super) struct Messages<R> {
    input: R,
    line: u64,
    in_array: bool,
    frame_max: usize,
}

impl<R: BufRead> Messages<R> {
    pub fn new(input: R, frame_max: usize) -> Self {
        Self { input, line: 1, in_array: false, frame_max }
    }

    pub fn next(&mut self) -> Result<Option<Entry>, Error> {
        if !self.find_object()? {
            return Ok(None);
        }
        let start = self.line;
        let bad = |problem: String| Error::Line { line: start, problem };
        let mut input = self.input.by_ref().take(LONGEST_MESSAGE);
        let json = Box::<RawValue>::deserialize(&mut serde_json::Deserializer::from_reader(&mut input));
        let json = json.map_err(|error| match error {
            _ if input.limit() == 0 => bad("longer than 256 MiB".into()),
            _ if error.is_io() => Error::Io(error.into()),
            _ if error.to_string().starts_with("invalid unicode") => bad("not UTF-8".into()),
            _ => bad(format!("not one whole JSON object: {}", record::locate(&error))),
        })?;
        let json = json.get();
        self.line += memchr::memchr_iter(b'\n', json.as_bytes()).count() as u64;
        let entry = record::parse(json).map_err(bad)?;
        // Headers that merely leave the broker no room are cut, as in any copy. These were never in a queue.
        let note = |frame_max| entry.filed(frame_max, false, |_| {}).text(header::TRUNCATED).map(str::to_owned);
        if json.len() > self.frame_max / 8 && note(self.frame_max + 8192) != note(0) {
            return Err(bad(format!("the headers do not fit a frame of {} bytes", self.frame_max)));
        }
        Ok(Some(entry))
    }

    /// Skips what stands between messages. Returns false at the end of the input.
    fn find_object(&mut self) -> Result<bool, Error> {
        loop {
            let bad = |problem: &str| Err(Error::Line { line: self.line, problem: problem.into() });
            match (self.input.fill_buf()?.first(), self.in_array) {
                (Some(b'{'), _) => return Ok(true),
                (None, false) => return Ok(false),
                (None, true) => return bad("the file ends inside an array, so it was cut short"),
                (Some(b'\n'), _) => self.line += 1,
                // Joined files have a byte-order mark, which is the last three, at the start of each.
                (Some(b' ' | b'\t' | b'\r' | 0xef | 0xbb | 0xbf), _) | (Some(b','), true) => {}
                (Some(b'['), false) | (Some(b']'), true) => self.in_array = !self.in_array,
                _ => return bad("expected one JSON object for each message, as `export` writes them"),
            }
            self.input.consume(1);
        }
    }
}
