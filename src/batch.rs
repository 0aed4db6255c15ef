//! A handler that takes many messages at once.

use std::fmt;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryFutureExt};

use crate::handler::BatchHandler;
use crate::{DecodeError, Handler, Message};

/// A handler of batches, made by [`batch`].
#[must_use]
pub struct Batch<F> {
    handler: F,
    size: usize,
    wait: Duration,
}

/// Calls `handler` with many messages at once, as for a bulk insert.
///
/// A batch that fails is split until the messages at fault stand alone. Only those spend an attempt or are
/// quarantined, and a part that succeeded is not run again. So a call that fails should leave no effect.
///
/// ```
/// use lapin_poison_guard::{Message, PoisonGuard, batch};
/// use std::time::Duration;
///
/// async fn insert(messages: Vec<Message>) -> anyhow::Result<()> {
///     let rows = messages.iter().map(Message::json).collect::<Result<Vec<u32>, _>>()?;
///     // Insert the rows in one transaction.
///     Ok(())
/// }
///
/// let guard = PoisonGuard::new(batch(insert).size(500).wait(Duration::from_millis(50)));
/// ```
///
/// A transient error or a time-out is taken for an outage, which splitting would multiply. It costs each message an
/// attempt, and only the messages on their last attempt are split.
///
/// A handler that knows which messages failed returns their indices with their errors. The others count as handled,
/// and nothing is split:
///
/// ```
/// # use lapin_poison_guard::{Message, PoisonGuard, batch};
/// # async fn send(_: &Message) -> anyhow::Result<()> { Ok(()) }
/// async fn send_all(messages: Vec<Message>) -> anyhow::Result<Vec<(usize, anyhow::Error)>> {
///     let mut failures = Vec::new();
///     for (index, message) in messages.iter().enumerate() {
///         failures.extend(send(message).await.err().map(|error| (index, error)));
///     }
///     Ok(failures)
/// }
///
/// let guard = PoisonGuard::new(batch(send_all));
/// ```
pub fn batch<F, Fut, T, E>(handler: F) -> Batch<F>
where
    F: FnOnce(Vec<Message>) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output = Result<T, E>> + Send + 'static,
    T: BatchOutput<E>,
{
    Batch { handler, size: 100, wait: Duration::from_millis(100) }
}

impl<F> Batch<F> {
    /// Sets the most messages in a batch, up to 65,535. The default is 100.
    pub fn size(mut self, messages: usize) -> Self {
        self.size = messages;
        self
    }

    /// Sets how long a message may wait for its batch to fill. The default is 100 ms.
    pub fn wait(mut self, limit: Duration) -> Self {
        self.wait = limit;
        self
    }
}

/// What a handler of batches returns if the batch did not fail as a whole: `()`, or the failures of single messages
/// as a `Vec<(usize, E)>`. It is sealed.
pub trait BatchOutput<E>: sealed::Failures<E> {}

impl<E> BatchOutput<E> for () {}
impl<E> BatchOutput<E> for Vec<(usize, E)> {}

mod sealed {
    pub trait Failures<E> {
        fn failures(self) -> Vec<(usize, E)>;
    }

    impl<E> Failures<E> for () {
        fn failures(self) -> Vec<(usize, E)> {
            Vec::new()
        }
    }

    impl<E> Failures<E> for Vec<(usize, E)> {
        fn failures(self) -> Self {
            self
        }
    }
}

impl<F, Fut, T, E> BatchHandler<E> for Batch<F>
where
    F: FnOnce(Vec<Message>) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output = Result<T, E>> + Send + 'static,
    T: BatchOutput<E> + 'static,
    E: 'static,
{
    fn limits(&self) -> (usize, Duration) {
        (self.size, self.wait)
    }

    fn start(&self, messages: Vec<Message>) -> BoxFuture<'static, Result<Vec<(usize, E)>, E>> {
        self.handler.clone()(messages).map_ok(T::failures).boxed()
    }
}

impl<F, Fut, T, E> Handler for Batch<F>
where
    F: FnOnce(Vec<Message>) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output = Result<T, E>> + Send + 'static,
    T: BatchOutput<E> + 'static,
    E: 'static,
{
    type Error = E;

    fn start(&self, message: Message) -> Result<BoxFuture<'static, Result<(), E>>, DecodeError> {
        let failures = BatchHandler::start(self, vec![message]);
        Ok(failures.map(|failures| failures?.pop().map_or(Ok(()), |(_, error)| Err(error))).boxed())
    }

    fn as_batch(&self) -> Option<&dyn BatchHandler<E>> {
        Some(self)
    }
}

impl<F> fmt::Debug for Batch<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").field("size", &self.size).field("wait", &self.wait).finish_non_exhaustive()
    }
}
