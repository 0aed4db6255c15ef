//! Judges whether another attempt can help.

use std::error::Error;
use std::fmt;
use std::io;
use std::str::FromStr;

use serde::Serialize;

use super::mark::Mark;
use super::{DecodeError, chain};
use crate::Error::Setting;
use crate::sealed::Sealed;

/// Whether another attempt can help after an error. There will be no further classes.
///
/// It is the `dlq-classification` header. What the error is called is [`Failure::name`](crate::Failure::name).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Class {
    /// The message is at fault. It is quarantined at once.
    NonRetryable,
    /// Something else is at fault, and will recover. The message is retried.
    Transient,
    /// Nobody knows. The message is retried.
    Unknown,
}

impl Class {
    /// The name used in headers, logs and metrics.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::NonRetryable => "non-retryable",
            Self::Transient => "transient",
            Self::Unknown => "unknown",
        }
    }
}

impl fmt::Display for Class {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl FromStr for Class {
    type Err = crate::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let found = [Self::NonRetryable, Self::Transient, Self::Unknown].into_iter().find(|it| it.as_str() == text);
        found.ok_or_else(|| Setting(format!("{text:?} is not non-retryable, transient or unknown")))
    }
}

/// Judges a handler's error.
///
/// The default is [`Rules::new`]. A closure is a classifier too, over `&(dyn Error + 'static)` or over the handler's
/// own error type. Where a classifier says [`Class::Unknown`], a [mark](crate::ResultExt) on the error still holds,
/// and a [`DecodeError`] is still non-retryable.
pub trait Classifier {
    /// The class of `error`.
    fn classify(&self, error: &(dyn Error + 'static)) -> Class;
}

impl<F: Fn(&(dyn Error + 'static)) -> Class> Classifier for F {
    fn classify(&self, error: &(dyn Error + 'static)) -> Class {
        self(error)
    }
}

type Rule = Box<dyn Fn(&(dyn Error + 'static)) -> Option<Class> + Send + Sync>;

/// The default classifier, to which you can add rules.
///
/// It looks at an error and all its sources. The first of these decides:
/// 1. A [mark](crate::ResultExt) that the handler put on it.
/// 2. Your rules, in the order that you added them.
/// 3. A [`DecodeError`] is non-retryable. Other JSON errors are not: they may come from a dependency's reply.
/// 4. Time-outs and connection failures of `std::io`, tokio and lapin are transient.
/// 5. Anything else is unknown.
///
/// ```
/// use lapin_poison_guard::{Class, Classifier, Rules};
/// use std::io;
///
/// let rules = Rules::new()
///     .on::<std::num::ParseIntError>(Class::NonRetryable)
///     .when(|error: &io::Error| error.kind() == io::ErrorKind::StorageFull, Class::Transient);
///
/// assert_eq!(rules.classify(&"x".parse::<u8>().unwrap_err()), Class::NonRetryable);
/// ```
#[derive(Default)]
#[must_use]
pub struct Rules(Vec<Rule>);

impl Rules {
    /// The default classifier.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives `class` to each error of type `E`.
    pub fn on<E: Error + 'static>(self, class: Class) -> Self {
        self.when(|_: &E| true, class)
    }

    /// Gives `class` to each error of type `E` for which `test` holds.
    pub fn when<E: Error + 'static>(mut self, test: impl Fn(&E) -> bool + Send + Sync + 'static, class: Class) -> Self {
        self.0.push(Box::new(move |error| error.downcast_ref().is_some_and(&test).then_some(class)));
        self
    }
}

impl Classifier for Rules {
    fn classify(&self, error: &(dyn Error + 'static)) -> Class {
        marked(error)
            .or_else(|| self.0.iter().find_map(|rule| chain(error).find_map(rule)))
            .or_else(|| undecodable(error))
            .or_else(|| chain(error).any(is_outage).then_some(Class::Transient))
            .unwrap_or(Class::Unknown)
    }
}

impl fmt::Debug for Rules {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rules").field("added", &self.0.len()).finish()
    }
}

/// What is known of an error without a classifier.
pub(super) fn evident(error: &(dyn Error + 'static)) -> Class {
    marked(error).or_else(|| undecodable(error)).unwrap_or(Class::Unknown)
}

fn marked(error: &(dyn Error + 'static)) -> Option<Class> {
    chain(error).find_map(|link| link.downcast_ref::<Mark>()).map(|mark| mark.class)
}

fn undecodable(error: &(dyn Error + 'static)) -> Option<Class> {
    chain(error).any(|link| link.is::<DecodeError>()).then_some(Class::NonRetryable)
}

fn is_outage(error: &(dyn Error + 'static)) -> bool {
    use io::ErrorKind::*;
    use lapin::ErrorKind::{IOError, InvalidChannelState, InvalidConnectionState, MissingHeartbeatError};
    let io = error.downcast_ref::<io::Error>().map(io::Error::kind);
    let lapin = error.downcast_ref::<lapin::Error>().map(lapin::Error::kind);
    error.is::<tokio::time::error::Elapsed>()
        || matches!(io, Some(TimedOut | ConnectionRefused | ConnectionReset | ConnectionAborted | NotConnected))
        || matches!(io, Some(BrokenPipe | HostUnreachable | NetworkUnreachable | NetworkDown))
        || matches!(
            lapin,
            Some(IOError(_) | InvalidChannelState(..) | InvalidConnectionState(_) | MissingHeartbeatError)
        )
}

/// What [`PoisonGuard::classifier`](crate::PoisonGuard::classifier) takes: a [`Classifier`], or a closure over the
/// handler's own error type `E`.
///
/// It is sealed. `Kind` only keeps the two implementations apart, and is always inferred.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot classify errors of type `{E}`",
    note = "use `Rules`, a type that implements `Classifier`, or a closure whose parameter is annotated: \
            `|error: &{E}| -> Class` or `|error: &(dyn Error + 'static)| -> Class`",
    note = "to judge an error that `{E}` wraps, use `Rules::new().when(|error: &Inner| .., class)`"
)]
pub trait IntoClassifier<E, Kind>: Sealed<Kind> + Send + Sync + 'static {
    /// `own` is absent if the body did not decode, so that the handler never ran.
    #[doc(hidden)]
    fn judge(&self, own: Option<&E>, error: &(dyn Error + 'static)) -> Class;
}

#[doc(hidden)]
#[derive(Debug)]
pub enum OfAnyError {}

#[doc(hidden)]
#[derive(Debug)]
pub enum OfOwnError {}

impl<C> Sealed<OfAnyError> for C {}
impl<F> Sealed<OfOwnError> for F {}

impl<E, C: Classifier + Send + Sync + 'static> IntoClassifier<E, OfAnyError> for C {
    fn judge(&self, _: Option<&E>, error: &(dyn Error + 'static)) -> Class {
        self.classify(error)
    }
}

impl<E, F: Fn(&E) -> Class + Send + Sync + 'static> IntoClassifier<E, OfOwnError> for F {
    fn judge(&self, own: Option<&E>, _: &(dyn Error + 'static)) -> Class {
        own.map_or(Class::Unknown, self)
    }
}
