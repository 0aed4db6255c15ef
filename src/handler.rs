//! What the guard can call: async functions of a message, or of a decoded body and a message.

use std::error::Error;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use serde::de::DeserializeOwned;
use serde_json::error::Category;

use crate::{DecodeError, Message};

/// An `async fn(Message) -> Result<(), E>`, a closure like it, or what [`json`] and [`decode`] return.
///
/// A closure is cloned for each message, so it can move what it captured into its future. Capture what is cheap to
/// clone, such as a pool or an `Arc`.
///
/// ```
/// # use lapin_poison_guard::{Message, PoisonGuard};
/// # #[derive(Clone)] struct Pool;
/// # impl Pool { async fn save(&self, _: &[u8]) -> std::io::Result<()> { Ok(()) } }
/// # let pool = Pool;
/// let guard = PoisonGuard::new(move |message: Message| async move { pool.save(message.body()).await });
/// ```
///
/// A closure that uses `?` must name its error type, as in `Ok::<_, AppError>(())` or `anyhow::Ok(())`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a handler",
    note = "a handler is an `async fn(Message) -> Result<(), E>` whose future is `Send`",
    note = "wrap an `async fn(T, Message)` in `json(..)`",
    note = "a closure needs its parameter annotated, as in `|message: Message|`, and must capture only `Clone` values"
)]
pub trait Handler: Send + Sync + 'static {
    /// What the handler fails with.
    type Error;

    #[doc(hidden)]
    fn start(&self, message: Message) -> Result<BoxFuture<'static, Result<(), Self::Error>>, DecodeError>;

    #[doc(hidden)]
    fn as_batch(&self) -> Option<&dyn BatchHandler<Self::Error>> {
        None
    }
}

#[doc(hidden)]
pub trait BatchHandler<E>: Send + Sync {
    /// The most messages in a batch, and the longest wait for it to fill.
    fn limits(&self) -> (usize, Duration);

    /// Gives the messages that failed, by their index, or an error of the whole batch.
    fn start(&self, messages: Vec<Message>) -> BoxFuture<'static, Result<Vec<(usize, E)>, E>>;
}

impl<F, Fut, E> Handler for F
where
    F: FnOnce(Message) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output = Result<(), E>> + Send + 'static,
{
    type Error = E;

    fn start(&self, message: Message) -> Result<BoxFuture<'static, Result<(), E>>, DecodeError> {
        Ok(Box::pin(self.clone()(message)))
    }
}

type Decoder<T> = Arc<dyn Fn(&Message) -> Result<T, DecodeError> + Send + Sync>;

/// A handler of decoded bodies, made by [`json`] or [`decode`].
pub struct Decoding<T, F> {
    decoder: Decoder<T>,
    handler: F,
}

/// Decodes each body as JSON before `handler` runs. A body that does not decode is quarantined on attempt 1, with
/// the field and position in the reason. A byte-order mark is ignored.
pub fn json<T, F, Fut, E>(handler: F) -> Decoding<T, F>
where
    T: DeserializeOwned + 'static,
    // These repeat the bounds of `Handler`, because only here does the compiler point at what is not `Send`.
    F: FnOnce(T, Message) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output = Result<(), E>> + Send + 'static,
{
    Decoding { decoder: Arc::new(from_json), handler }
}

/// Like [`json`], with another codec.
///
/// ```
/// # use lapin_poison_guard::{Message, PoisonGuard, decode};
/// async fn handle(text: String, _: Message) -> anyhow::Result<()> { Ok(()) }
///
/// let guard = PoisonGuard::new(decode(|body| String::from_utf8(body.to_vec()), handle));
/// ```
pub fn decode<T, D, F, Fut, E>(
    decoder: impl Fn(&[u8]) -> Result<T, D> + Send + Sync + 'static,
    handler: F,
) -> Decoding<T, F>
where
    D: Into<Box<dyn Error + Send + Sync>>,
    F: FnOnce(T, Message) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output = Result<(), E>> + Send + 'static,
{
    let decoder = move |message: &Message| {
        decoder(message.body())
            .map_err(|error| failed(message, "Decode::Codec", "the body does not decode", error.into()))
    };
    Decoding { decoder: Arc::new(decoder), handler }
}

impl<T: 'static, F> Decoding<T, F> {
    /// Checks each decoded value before the handler runs. An error quarantines the message, like a decode error.
    ///
    /// ```
    /// # use lapin_poison_guard::{Message, json};
    /// # async fn handle(_: u32, _: Message) -> anyhow::Result<()> { Ok(()) }
    /// let handler = json(handle).validate(|quantity| if *quantity > 0 { Ok(()) } else { Err("quantity is 0") });
    /// ```
    pub fn validate<V>(self, check: impl Fn(&T) -> Result<(), V> + Send + Sync + 'static) -> Self
    where
        V: Into<Box<dyn Error + Send + Sync>>,
    {
        let decoder = move |message: &Message| {
            let value = (self.decoder)(message)?;
            let summary = || "the body is not valid".into();
            check(&value).map_err(|error| DecodeError {
                name: "Decode::Invalid",
                summary: summary(),
                position: None,
                source: error.into(),
            })?;
            Ok(value)
        };
        Self { decoder: Arc::new(decoder), handler: self.handler }
    }
}

impl<T: 'static, F, Fut, E> Handler for Decoding<T, F>
where
    F: FnOnce(T, Message) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output = Result<(), E>> + Send + 'static,
{
    type Error = E;

    fn start(&self, message: Message) -> Result<BoxFuture<'static, Result<(), E>>, DecodeError> {
        Ok(Box::pin(self.handler.clone()((self.decoder)(&message)?, message)))
    }
}

impl<T, F> fmt::Debug for Decoding<T, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Decoding<{}>", std::any::type_name::<T>())
    }
}

fn from_json<T: DeserializeOwned>(message: &Message) -> Result<T, DecodeError> {
    let body = message.body().strip_prefix("\u{feff}".as_bytes()).unwrap_or(message.body());
    serde_json::from_slice(body).map_err(|error| {
        let position = Some((error.line(), error.column()));
        if error.classify() != Category::Data {
            return DecodeError { position, ..failed(message, "Decode::Syntax", "the body is not JSON", error.into()) };
        }
        // Tracking the path is slow, so only a failure pays for it. A path may hold a map's keys, which are
        // the body's own text, so it stays out of the summary.
        let tracked = serde_path_to_error::deserialize::<_, T>(&mut serde_json::Deserializer::from_slice(body));
        let source = tracked.err().map_or_else(|| error.into(), Into::into);
        DecodeError { position, ..failed(message, "Decode::Schema", "the body does not fit the schema", source) }
    })
}

/// A compressed body fails in a way that would puzzle, so its encoding is named.
fn failed(message: &Message, name: &'static str, summary: &str, source: Box<dyn Error + Send + Sync>) -> DecodeError {
    let plain =
        |encoding: &&str| ["", "identity", "utf-8", "utf8"].iter().any(|name| encoding.eq_ignore_ascii_case(name));
    let declared = message.properties().content_encoding().as_ref().map(|encoding| encoding.as_str());
    match declared.filter(|encoding| !plain(encoding)) {
        Some(encoding) => {
            let summary = format!("{summary} (its content encoding is {encoding:?})");
            DecodeError { name: "Decode::Encoding", summary, position: None, source }
        }
        None => DecodeError { name, summary: summary.into(), position: None, source },
    }
}
