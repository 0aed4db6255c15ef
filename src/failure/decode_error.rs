//! The error of a body that a handler cannot take.

use std::error::Error;
use std::fmt;

/// A body could not be decoded, or failed validation. It is non-retryable.
#[derive(Debug)]
pub struct DecodeError {
    /// The `dlq-exception-class`.
    pub(crate) name: &'static str,
    /// Quotes nothing of the body, so it may be logged.
    pub(crate) summary: String,
    /// The line and column in JSON, for the log. The source gives them too, but may quote a value.
    pub(crate) position: Option<(usize, usize)>,
    pub(crate) source: Box<dyn Error + Send + Sync>,
}

const TOO_LARGE: &str = "TooLarge";

impl DecodeError {
    pub(crate) fn new(name: &'static str, summary: String, source: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        Self { name, summary, position: None, source: source.into() }
    }

    pub(crate) fn encoding(summary: String, source: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        Self::new("Decode::Encoding", summary, source)
    }

    pub(crate) fn too_large(limit: usize) -> Self {
        let summary = format!("the body expands to over the limit of {limit} bytes");
        Self::new(TOO_LARGE, summary, "`max_body_size` sets that limit")
    }

    pub(crate) fn is_too_large(&self) -> bool {
        self.name == TOO_LARGE
    }
}

impl fmt::Display for DecodeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.summary)
    }
}

impl Error for DecodeError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&*self.source)
    }
}
