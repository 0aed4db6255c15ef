//! Keeps other crates from implementing this one's helper traits, so that those can change.

/// No other crate can name this trait, or the `Kind`s that it is implemented for.
pub trait Sealed<Kind> {}

/// Another crate's implementations do not compile.
///
/// ```compile_fail,E0277
/// #[derive(Debug)]
/// struct Own(std::io::Error);
/// impl lapin_poison_guard::HandlerError<Own> for Own {
///     fn as_error(&self) -> &(dyn std::error::Error + 'static) { &self.0 }
/// }
/// ```
/// ```compile_fail,E0277
/// use lapin_poison_guard::{Class, IntoClassifier};
/// struct Own;
/// impl IntoClassifier<(), Own> for Own {
///     fn judge(&self, _: Option<&()>, _: &(dyn std::error::Error + 'static)) -> Class { Class::Unknown }
/// }
/// ```
/// ```compile_fail,E0046
/// use lapin_poison_guard::{DecodeError, Handler, Message};
/// struct Own;
/// impl Handler for Own {
///     type Error = ();
///     fn start(&self, _: Message) -> Result<futures_util::future::BoxFuture<'static, Result<(), ()>>, DecodeError> {
///         Ok(Box::pin(async { Ok(()) }))
///     }
/// }
/// ```
#[cfg(doctest)]
struct Tests;
