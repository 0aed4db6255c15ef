//! What went wrong with one attempt: its class, its name and its words.

mod classify;
mod decode_error;
mod describe;
mod mark;

use std::any::Any;
use std::error::Error;
use std::time::Duration;
use std::{fmt, io, iter};

use serde::Serialize;

pub(crate) use classify::OfAnyError;
pub use classify::{Class, Classifier, IntoClassifier, Rules};
pub use decode_error::DecodeError;
pub use mark::{HandlerError, Marked, ResultExt};

use crate::header::{self, Lookup};
use describe::{DETAIL_CHARS, REASON_CHARS, bounded};

/// Why a message was given up on. It is the `dlq-cause` header.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Cause {
    /// Its error was of the class [`Class::NonRetryable`].
    NonRetryable,
    /// It failed on its last attempt.
    Exhausted,
    /// The handler, or other code of yours, panicked on it.
    Panic,
    /// The process died on its last chance, a run with no other handler beside it.
    Crash,
    /// Its body is over the size limit, as it came or once decompressed.
    TooLarge,
    /// lapin could not parse its properties or its route.
    Undecodable,
    /// Its `expiration` would pass before its next attempt.
    Expired,
}

impl Cause {
    pub(crate) const ALL: [Self; 7] = [
        Self::NonRetryable,
        Self::Exhausted,
        Self::Panic,
        Self::Crash,
        Self::TooLarge,
        Self::Undecodable,
        Self::Expired,
    ];

    pub(crate) fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|cause| cause.as_str() == name)
    }

    /// The name used in headers, logs and metrics.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::NonRetryable => "non-retryable",
            Self::Exhausted => "exhausted",
            Self::Panic => "panic",
            Self::Crash => "crash",
            Self::TooLarge => "too-large",
            Self::Undecodable => "undecodable",
            Self::Expired => "expired",
        }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// One failed attempt.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Failure {
    /// The classifier's verdict.
    pub class: Class,
    /// A short, stable name to group by, such as `AppError::OutOfStock`. It is the `dlq-exception-class` header.
    pub name: String,
    /// The error and its sources, or the panic's message, in at most 500 characters. It may quote the body.
    pub reason: String,
    /// The cause, should this attempt be the last.
    pub(crate) cause: Cause,
    /// The text that the name was made from, if the error has no type to go by.
    named_from: Option<String>,
    /// Stands in for a reason that may quote the body.
    safe_reason: Option<String>,
    pub(crate) detail: Option<String>,
    pub(crate) requested_wait: Option<Duration>,
    /// The handler asked to wait this long at no cost in attempts.
    pub(crate) snooze: Option<Duration>,
}

impl Failure {
    /// A failure that no error stands behind.
    pub(crate) fn new(cause: Cause, name: &str, reason: fmt::Arguments<'_>) -> Self {
        Self {
            class: if matches!(cause, Cause::Exhausted | Cause::Expired) {
                Class::Unknown
            } else {
                Class::NonRetryable
            },
            name: name.into(),
            reason: bounded(REASON_CHARS, reason),
            cause,
            named_from: None,
            safe_reason: None,
            detail: None,
            requested_wait: None,
            snooze: None,
        }
    }

    /// `class` is a classifier's verdict on `error`, whose type has the name `type_name`.
    pub(crate) fn of_error(error: &(dyn Error + 'static), type_name: &'static str, class: Class) -> Self {
        let class = if class == Class::Unknown { classify::evident(error) } else { class };
        let name = describe::name(error, type_name);
        let named_from = name.is_none().then(|| describe::root_text(error));
        let too_large = chain(error).any(|link| link.downcast_ref().is_some_and(DecodeError::is_too_large));
        let mark = chain(error).find_map(|link| link.downcast_ref::<mark::Mark>());
        Self {
            class,
            name: name.unwrap_or_else(|| describe::name_of_text(named_from.as_deref().unwrap_or_default())),
            named_from,
            reason: describe::reason(error),
            cause: match class {
                Class::NonRetryable if too_large => Cause::TooLarge,
                Class::NonRetryable => Cause::NonRetryable,
                _ => Cause::Exhausted,
            },
            safe_reason: chain(error).find_map(describe::without_values),
            detail: None,
            requested_wait: chain(error).find_map(|link| link.downcast_ref::<mark::Mark>()?.wait),
            snooze: mark.filter(|mark| mark.snooze && class != Class::NonRetryable).and_then(|mark| mark.wait),
        }
    }

    /// Reads back what a quarantined copy says.
    pub(crate) fn of_headers(headers: &impl Lookup) -> Self {
        let text = |name| headers.text(name).unwrap_or_default();
        let cause = Cause::named(text(header::CAUSE));
        let reason = text(header::FAILURE_REASON);
        let reason = format_args!("{reason}");
        let mut failure = Self::new(cause.unwrap_or(Cause::Exhausted), text(header::EXCEPTION_CLASS), reason);
        if text(header::CLASSIFICATION) == Class::Transient.as_str() {
            failure.class = Class::Transient;
        }
        failure.safe_reason = Some("see its dlq-failure-reason header".into());
        failure
    }

    pub(crate) fn of_panic(payload: &(dyn Any + Send)) -> Self {
        let text = payload.downcast_ref::<&str>().copied().or(payload.downcast_ref::<String>().map(String::as_str));
        Self::new(Cause::Panic, "Panic", format_args!("{}", text.unwrap_or("a panic with no message")))
    }

    pub(crate) fn of_timeout(limit: Duration) -> Self {
        let failure = Self::new(Cause::Exhausted, "HandlerTimeout", format_args!("the handler ran for over {limit:?}"));
        Self { class: Class::Transient, ..failure }
    }

    /// Adds the error's `Debug` form. Resolving a backtrace is slow, so only a last attempt does this.
    pub(crate) fn add_detail(&mut self, error: &dyn fmt::Debug) {
        self.detail = Some(bounded(DETAIL_CHARS, format_args!("{error:?}")));
    }

    /// Passes each text that came from the error through `redact`.
    pub(crate) fn rewrite(&mut self, redact: impl Fn(&str) -> String) {
        let rewritten = |limit, text: &str| bounded(limit, format_args!("{}", redact(text)));
        if let Some(text) = self.named_from.take() {
            self.name = describe::name_of_text(&redact(&text));
        }
        self.reason = rewritten(REASON_CHARS, &self.reason);
        self.safe_reason = self.safe_reason.as_deref().map(|text| rewritten(REASON_CHARS, text));
        self.detail = self.detail.as_deref().map(|text| rewritten(DETAIL_CHARS, text));
    }

    /// The reason, without what a decoder quoted from the body.
    pub(crate) fn loggable_reason(&self) -> &str {
        self.safe_reason.as_deref().unwrap_or(&self.reason)
    }
}

/// An error and its sources. A chain may be circular, so it is cut short.
fn chain<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    let next = |link: &&'a (dyn Error + 'static)| match link.downcast_ref::<io::Error>() {
        // Its `source` skips the error that it wraps.
        Some(io) => io.get_ref().map(|inner| inner as _),
        None => (*link).source(),
    };
    iter::successors(Some(error), next).take(64)
}
