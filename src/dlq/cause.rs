//! Why a message is in a dead-letter queue, whoever put it there.

use std::fmt;

use serde::{Serialize, Serializer};

use crate::Cause;

/// Why a message is a dead letter. It converts from a [`Cause`] or from text, and serialises as text.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeadLetterCause {
    /// A guard gave up on it.
    Guard(Cause),
    /// The broker's reason (`rejected`), the library that wrote it (`masstransit`), or a later release's cause.
    #[non_exhaustive]
    Other(String),
}

impl DeadLetterCause {
    /// The name that the CLI shows and selects by.
    pub fn as_str(&self) -> &str {
        match self {
            Self::Guard(cause) => cause.as_str(),
            Self::Other(name) => name,
        }
    }
}

impl From<Cause> for DeadLetterCause {
    fn from(cause: Cause) -> Self {
        Self::Guard(cause)
    }
}

impl From<&str> for DeadLetterCause {
    fn from(name: &str) -> Self {
        Cause::named(name).map_or_else(|| Self::Other(name.into()), Self::Guard)
    }
}

impl fmt::Display for DeadLetterCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl Serialize for DeadLetterCause {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

pub(crate) fn name(cause: &Option<DeadLetterCause>) -> Option<&str> {
    cause.as_ref().map(DeadLetterCause::as_str)
}
