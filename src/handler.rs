//! What the guard can call: async functions of a message, or of a decoded body and a message.

use std::borrow::Cow;
use std::error::Error;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use serde::de::DeserializeOwned;
use serde_json::error::Category;

use crate::{DecodeError, Message, body};

/// An `async fn(Message) -> Result<(), E>`, a closure like it, or what [`json`], [`decode`] and
/// [`batch`](crate::batch()) return. It is sealed.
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

    // No other crate can name this type, which seals the trait and leaves the compiler's errors as they are.
    #[doc(hidden)]
    fn as_batch(&self) -> Option<&dyn BatchHandler<Self::Error>>;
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

    fn as_batch(&self) -> Option<&dyn BatchHandler<E>> {
        None
    }
}

type Decoder<T> = Arc<dyn Fn(&Message) -> Result<T, DecodeError> + Send + Sync>;

/// A handler of decoded bodies, made by [`json`] or [`decode`].
#[must_use]
pub struct Decoding<T, F> {
    decoder: Decoder<T>,
    handler: F,
}

/// Decodes each body as JSON before `handler` runs. A body that does not decode is quarantined on attempt 1, with
/// the field and position in the reason. It reads a body as [`Message::json`] does.
pub fn json<T, F, Fut, E>(handler: F) -> Decoding<T, F>
where
    T: DeserializeOwned + 'static,
    // These repeat the bounds of `Handler`, because only here does the compiler point at what is not `Send`.
    F: FnOnce(T, Message) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output = Result<(), E>> + Send + 'static,
{
    Decoding { decoder: Arc::new(Message::json), handler }
}

/// Like [`json`], with another codec. That gets the bytes as they came: see [`decode_message`] for compressed ones.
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
    decode_message(move |message| decoder(message.body()), handler)
}

/// Like [`decode`], for a codec that needs the message's properties, or its body decompressed.
///
/// ```
/// # use lapin_poison_guard::{Message, PoisonGuard, decode_message};
/// fn read(message: &Message) -> Result<Vec<u32>, Box<dyn std::error::Error + Send + Sync>> {
///     match message.properties().content_type().as_ref().map(|name| name.as_str()) {
///         Some("application/msgpack") => Ok(rmp_serde::from_slice(&message.decompressed_body()?)?),
///         _ => Ok(message.json()?),
///     }
/// }
/// # async fn handle(_: Vec<u32>, _: Message) -> anyhow::Result<()> { Ok(()) }
///
/// let guard = PoisonGuard::new(decode_message(read, handle));
/// ```
pub fn decode_message<T, D, F, Fut, E>(
    decoder: impl Fn(&Message) -> Result<T, D> + Send + Sync + 'static,
    handler: F,
) -> Decoding<T, F>
where
    D: Into<Box<dyn Error + Send + Sync>>,
    F: FnOnce(T, Message) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output = Result<(), E>> + Send + 'static,
{
    let decoder = move |message: &Message| decoder(message).map_err(|error| codec_failed(message, error.into()));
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
            check(&value)
                .map_err(|error| DecodeError::new("Decode::Invalid", "the body is not valid".into(), error))?;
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

    fn as_batch(&self) -> Option<&dyn BatchHandler<E>> {
        None
    }
}

impl<T, F> fmt::Debug for Decoding<T, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Decoding<{}>", std::any::type_name::<T>())
    }
}

impl Message {
    /// Decodes the body as JSON, for a queue with several kinds of message. Returned from a handler, the error
    /// quarantines the message at once, with the field and position in the reason.
    ///
    /// It undoes a declared compression and charset first, as far as
    /// [`max_body_size`](crate::PoisonGuard::max_body_size) allows.
    ///
    /// ```
    /// # use lapin_poison_guard::{Message, ResultExt};
    /// # async fn create(_: Vec<String>) -> anyhow::Result<()> { Ok(()) }
    /// # async fn cancel(_: u64) -> anyhow::Result<()> { Ok(()) }
    /// async fn handle(message: Message) -> anyhow::Result<()> {
    ///     match message.routing_key() {
    ///         "order.created" => create(message.json()?).await,
    ///         "order.cancelled" => cancel(message.json()?).await,
    ///         other => Ok(Err(anyhow::anyhow!("no handler for {other:?}")).non_retryable()?),
    ///     }
    /// }
    /// ```
    pub fn json<T: DeserializeOwned>(&self) -> Result<T, DecodeError> {
        let body = body::to_utf8(self.body(), self.properties(), self.max_body_size())?;
        serde_json::from_slice(&body).map_err(|error| {
            let position = Some((error.line(), error.column()));
            let failure = if error.classify() == Category::Data {
                // Tracking the path is slow, so only a failure pays for it. A path may hold a map's keys, which are
                // the body's own text, so it stays out of the summary.
                let tracked =
                    serde_path_to_error::deserialize::<_, T>(&mut serde_json::Deserializer::from_slice(&body));
                let source: Box<dyn Error + Send + Sync> = tracked.err().map_or_else(|| error.into(), Into::into);
                DecodeError::new("Decode::Schema", "the body does not fit the schema".into(), source)
            } else if let Some(name) = body::unknown_encoding(self.properties()) {
                DecodeError::encoding(format!("the body is not JSON, and has the unknown encoding {name:?}"), error)
            } else {
                DecodeError::new("Decode::Syntax", "the body is not JSON".into(), error)
            };
            DecodeError { position, ..failure }
        })
    }

    /// The body with its declared compression undone, as far as [`max_body_size`](crate::PoisonGuard::max_body_size)
    /// allows. For codecs other than JSON, as in [`decode_message`].
    pub fn decompressed_body(&self) -> Result<Cow<'_, [u8]>, DecodeError> {
        body::decompress(self.body(), self.properties(), self.max_body_size())
    }
}

/// A compressed body fails in a way that would puzzle, so its encoding is named.
fn codec_failed(message: &Message, source: Box<dyn Error + Send + Sync>) -> DecodeError {
    let source = match source.downcast() {
        Ok(error) => return *error,
        Err(source) => source,
    };
    let summary = "the body does not decode";
    match body::declared_compression(message.properties()).or(body::unknown_encoding(message.properties())) {
        Some(name) => DecodeError::encoding(format!("{summary} (its content encoding is {name:?})"), source),
        None => DecodeError::new("Decode::Codec", summary.into(), source),
    }
}
