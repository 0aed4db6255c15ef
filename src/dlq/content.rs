//! A message's body as people read and edit it.

use std::borrow::Cow;

use serde::de::IgnoredAny;

use super::{Entry, printable_lines};

impl Entry {
    /// The body, decompressed if the message says that it is compressed, and that works.
    pub fn content(&self) -> Cow<'_, [u8]> {
        self.body().into()
    }

    /// The message with this in place of its [`content`](Self::content).
    pub(super) fn with_content(&self, content: Vec<u8>) -> Self {
        let mut entry = self.clone();
        entry.envelope.body = content.into();
        entry
    }

    /// Whether the content is meant to be JSON, however broken it is.
    pub fn is_json(&self) -> bool {
        let (properties, content) = (self.properties(), self.content());
        let encoding = properties.content_encoding().as_ref().map(|name| name.as_str().to_lowercase());
        let plain = encoding.is_none_or(|name| matches!(name.as_str(), "" | "utf-8" | "utf8" | "identity"));
        let text = || str::from_utf8(&content).unwrap_or_default().trim_start_matches('\u{feff}').trim_start();
        let labelled = properties.content_type().as_ref().map(|kind| kind.as_str().contains("json"));
        (plain || matches!(content, Cow::Owned(_))) && labelled.unwrap_or_else(|| text().starts_with(['{', '[']))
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
            let headers = super::record::lasting_headers(entry.properties());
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
