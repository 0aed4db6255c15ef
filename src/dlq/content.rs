//! A message's body as people read and edit it.

use std::borrow::Cow;

use lapin::BasicProperties;
use lapin::types::ShortString;
use serde::de::IgnoredAny;

use super::{Entry, printable_lines, record};
use crate::body;
use crate::header::Headers;

const LARGEST_CONTENT: usize = 64 << 20;

impl Entry {
    /// The body as its properties declare it: decompressed, and text in UTF-8. If that fails, or would take more than
    /// 64 MiB, it is the body as it is.
    pub fn content(&self) -> Cow<'_, [u8]> {
        let (bytes, properties) = (self.body(), self.properties());
        // Binary data may start like a byte-order mark by chance.
        let is_text =
            properties.content_encoding().is_some() || ["json", "text", "xml"].iter().any(|it| self.is_labelled(it));
        let read = if is_text { body::to_utf8 } else { body::decompress };
        read(bytes, properties, LARGEST_CONTENT).unwrap_or(bytes.into())
    }

    /// The message with this in place of its [`content`](Self::content). It is stored plain, and declared so.
    pub(super) fn with_content(&self, content: Vec<u8>) -> Self {
        let (mut entry, properties) = (self.clone(), self.properties());
        let relabel = match str::from_utf8(&content) {
            Ok(_) => self.content() != self.body() || body::unknown_encoding(properties).is_none(),
            // Whoever has compressed it again wants the declaration kept.
            Err(_) => {
                self.content() != self.body()
                    && !matches!(body::decompress(&content, properties, LARGEST_CONTENT), Ok(Cow::Owned(_)))
            }
        };
        if relabel {
            entry.envelope.properties = declared_plain(properties, str::from_utf8(&content).is_ok());
        }
        entry.envelope.body = content.into();
        entry
    }

    /// Whether the content is meant to be JSON, however broken it is.
    pub fn is_json(&self) -> bool {
        let (properties, content) = (self.properties(), self.content());
        let readable = content != self.body()
            || (body::unknown_encoding(properties).is_none() && body::declared_compression(properties).is_none());
        let text = || str::from_utf8(&content).unwrap_or_default().trim_start_matches('\u{feff}').trim_start();
        readable
            && if properties.content_type().is_some() {
                self.is_labelled("json")
            } else {
                text().starts_with(['{', '['])
            }
    }

    fn is_labelled(&self, word: &str) -> bool {
        self.properties().content_type().as_ref().is_some_and(|kind| kind.as_str().contains(word))
    }

    /// What is wrong with a new body for this message: that it "is empty", or "is not JSON" where the old one is
    /// meant to be.
    pub fn flaw(&self, body: &[u8]) -> Option<String> {
        match str::from_utf8(body) {
            Ok("") => Some("is empty".into()),
            _ if !self.is_json() => None,
            Ok(text) => serde_json::from_str::<IgnoredAny>(text).err().map(|error| format!("is not JSON: {error}")),
            Err(error) => Some(format!("is not UTF-8: {error}")),
        }
    }

    /// The lines in which `new` differs from this message, headers first, as a unified diff that is safe to print.
    #[cfg(feature = "diff")]
    pub fn diff(&self, new: &Self) -> String {
        const LONGEST_BODY: usize = 1 << 20;
        let text = |entry: &Self| {
            let headers = record::lasting_headers(entry.properties());
            let headers: String = headers.iter().map(|(name, value)| format!("{name}: {value}\n")).collect();
            format!("{}\n\n{}\n", printable_lines(&headers), format_body(&entry.content(), LONGEST_BODY))
        };
        let (before, after) = (text(self), text(new));
        if before == after && self.body() != new.body() {
            return "The bodies differ only in white space, or past their first MiB.\n".into();
        }
        let mut differ = similar::TextDiff::configure();
        let diff = differ.timeout(std::time::Duration::from_secs(1)).diff_lines(&before, &after);
        diff.unified_diff().context_radius(2).to_string()
    }
}

/// The properties without what declares a compression, another charset than UTF-8 or an AMQP 1.0 value.
fn declared_plain(old: &BasicProperties, is_text: bool) -> BasicProperties {
    let mut headers = Headers::of(old);
    if body::declared_compression(old).is_some() {
        headers.remove("compression");
        headers.remove("springAutoDecompress");
    }
    let wrapped = old.kind().as_ref().is_some_and(|kind| kind.as_str() == "amqp-1.0");
    let mut new = if wrapped { record::without_type(old) } else { old.clone() }.with_headers(headers.take());
    let plain = |name: &str| ["utf-8", "utf8", "binary", "identity"].iter().any(|it| name.eq_ignore_ascii_case(it));
    if old.content_encoding().as_ref().is_some_and(|name| !plain(name.as_str())) {
        new = new.with_content_encoding(if is_text { "utf-8" } else { "binary" }.into());
    }
    if let Some(kind) = old.content_type() {
        let other_charset = |part: &&str| {
            let (name, value) = part.split_once('=').unwrap_or_default();
            name.trim().eq_ignore_ascii_case("charset") && !plain(value.trim().trim_matches('"'))
        };
        let parts = kind.as_str().split(';').map(|part| if other_charset(&part) { " charset=utf-8" } else { part });
        new = new.with_content_type(ShortString::truncated(parts.collect::<Vec<_>>().join(";")));
    }
    new
}

/// The first `limit` bytes of a body as pretty JSON, text or hex, safe to print.
pub fn format_body(bytes: &[u8], limit: usize) -> String {
    let start = |text: &'_ str| text.floor_char_boundary(limit);
    match str::from_utf8(bytes) {
        Ok(text) if serde_json::from_str::<IgnoredAny>(text).is_ok() => printable_lines(&indent(&text[..start(text)])),
        Ok(text) if !text.contains('\0') => printable_lines(&text[..start(text)]),
        _ => {
            let rows = bytes[..bytes.len().min(limit)].chunks(16).enumerate();
            rows.map(|(row, bytes)| hex(row * 16, bytes)).collect::<Vec<_>>().join("\n")
        }
    }
}

fn hex(offset: usize, bytes: &[u8]) -> String {
    let digits: String = bytes.iter().map(|byte| format!("{byte:02x} ")).collect();
    let text: String = bytes.iter().map(|byte| if byte.is_ascii_graphic() { *byte as char } else { '.' }).collect();
    format!("{offset:08x}  {digits:48} {text}")
}

/// Lays out valid JSON. Parsing it would round numbers, sort keys and drop repeated ones, which may be the very fault.
fn indent(json: &str) -> String {
    let (mut out, mut depth, mut quoted, mut escaped, mut last) = (String::new(), 0usize, false, false, ' ');
    for c in json.chars() {
        if quoted {
            (quoted, escaped) = (escaped || c != '"', !escaped && c == '\\');
        } else if c.is_ascii_whitespace() {
            continue;
        } else {
            let (opened, closes) = (matches!(last, '{' | '['), matches!(c, '}' | ']'));
            depth = depth + usize::from(opened) - usize::from(closes);
            if opened != closes || last == ',' {
                out.push('\n');
                out.push_str(&"  ".repeat(depth.min(32)));
            } else if last == ':' {
                out.push(' ');
            }
            (quoted, last) = (c == '"', c);
        }
        out.push(c);
    }
    out
}
