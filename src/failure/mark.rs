//! How a handler says what kind of error it has met.

use std::error::Error;
use std::fmt;
use std::ops::Deref;
use std::time::Duration;

use super::Class;
use crate::sealed::Sealed;

/// An error that a handler may return: any [`Error`], or `anyhow::Error`, `eyre::Report` or
/// `Box<dyn Error + Send + Sync>`.
///
/// It is sealed. `Kind` only keeps the two implementations apart, and is always inferred.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a handler's error",
    note = "use a type that implements `std::error::Error + Send + Sync`, `anyhow::Error`, `eyre::Report` or \
            `Box<dyn Error + Send + Sync>`"
)]
pub trait HandlerError<Kind>: Sealed<Kind> + fmt::Debug + Send + Sync + 'static {
    /// The error itself, where downcasts can see it.
    fn as_error(&self) -> &(dyn Error + 'static);
}

#[doc(hidden)]
#[derive(Debug)]
pub enum Plain {}

#[doc(hidden)]
#[derive(Debug)]
pub enum Boxed {}

impl<E> Sealed<Plain> for E {}
impl<E> Sealed<Boxed> for E {}

impl<E: Error + Send + Sync + 'static> HandlerError<Plain> for E {
    fn as_error(&self) -> &(dyn Error + 'static) {
        self
    }
}

impl<E> HandlerError<Boxed> for E
where
    E: Deref<Target = dyn Error + Send + Sync> + fmt::Debug + Send + Sync + 'static,
{
    fn as_error(&self) -> &(dyn Error + 'static) {
        &**self
    }
}

/// Marks the error of a `Result`, so that no classifier has to guess. It is sealed.
///
/// ```
/// use lapin_poison_guard::{Message, ResultExt};
///
/// async fn handle(message: Message) -> anyhow::Result<()> {
///     let path = str::from_utf8(message.body()).non_retryable()?;
///     std::fs::metadata(path).transient()?;
///     Ok(())
/// }
/// ```
pub trait ResultExt<T, Kind>: Sealed<Marks> {
    /// Another attempt cannot help: quarantine the message now.
    fn non_retryable(self) -> Result<T, Marked>;

    /// The fault is elsewhere and will pass: retry.
    fn transient(self) -> Result<T, Marked>;

    /// Transient, and the next attempt must wait at least this long, as after an HTTP `Retry-After`.
    /// More than 24 hours counts as 24.
    fn retry_after(self, wait: Duration) -> Result<T, Marked>;

    /// Not yet: run the message again after this long, at no cost in attempts. For a rate limit, or a row that is not
    /// there yet. [`RetryPolicy`](crate::RetryPolicy) limits the total wait. See also [`Marked::snooze`].
    fn snooze(self, wait: Duration) -> Result<T, Marked>;
}

#[derive(Debug)]
pub enum Marks {}

impl<T, E> Sealed<Marks> for Result<T, E> {}

impl<T, Kind: 'static, E: HandlerError<Kind>> ResultExt<T, Kind> for Result<T, E> {
    fn non_retryable(self) -> Result<T, Marked> {
        self.map_err(|error| Marked::new(error, Class::NonRetryable, None))
    }

    fn transient(self) -> Result<T, Marked> {
        self.map_err(|error| Marked::new(error, Class::Transient, None))
    }

    fn retry_after(self, wait: Duration) -> Result<T, Marked> {
        self.map_err(|error| Marked::new(error, Class::Transient, Some(wait)))
    }

    fn snooze(self, wait: Duration) -> Result<T, Marked> {
        self.retry_after(wait).map_err(|marked| Marked(Mark { snooze: true, ..marked.0 }))
    }
}

/// An error with a class, made by [`ResultExt`]. It keeps its class under context and inside other errors.
pub struct Marked(Mark);

/// The first source of a [`Marked`], since `#[error(transparent)]` hides the `Marked` itself from the chain.
pub(super) struct Mark {
    pub class: Class,
    pub wait: Option<Duration>,
    /// The wait costs no attempt.
    pub snooze: bool,
    pub type_name: &'static str,
    error: Box<dyn HandlerError<Erased>>,
}

enum Erased {}

struct Holder<E>(E, fn(&E) -> &(dyn Error + 'static));

impl<E> Sealed<Erased> for Holder<E> {}

impl<E: fmt::Debug + Send + Sync + 'static> HandlerError<Erased> for Holder<E> {
    fn as_error(&self) -> &(dyn Error + 'static) {
        self.1(&self.0)
    }
}

impl<E: fmt::Debug> fmt::Debug for Holder<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the handler is not ready for this message")]
struct Snoozed;

impl Marked {
    /// Like [`ResultExt::snooze`], where there is no error to mark.
    ///
    /// ```
    /// use lapin_poison_guard::{Marked, Message};
    /// use std::time::Duration;
    ///
    /// # fn is_paid(_: &Message) -> bool { true }
    /// async fn ship(message: Message) -> anyhow::Result<()> {
    ///     if !is_paid(&message) {
    ///         return Err(Marked::snooze(Duration::from_secs(30)).into());
    ///     }
    ///     Ok(())
    /// }
    /// ```
    pub fn snooze(wait: Duration) -> Self {
        Self(Mark { snooze: true, ..Self::new(Snoozed, Class::Transient, Some(wait)).0 })
    }

    fn new<Kind, E: HandlerError<Kind>>(error: E, class: Class, wait: Option<Duration>) -> Self {
        Self(Mark {
            class,
            wait,
            snooze: false,
            type_name: std::any::type_name::<E>(),
            error: Box::new(Holder(error, E::as_error)),
        })
    }
}

impl fmt::Display for Marked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt((*self.0.error).as_error(), f)
    }
}

impl fmt::Debug for Marked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.error.fmt(f)
    }
}

impl Error for Marked {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&self.0)
    }
}

impl fmt::Display for Mark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "marked as {}", self.class)
    }
}

impl fmt::Debug for Mark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Error for Mark {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some((*self.error).as_error())
    }
}
