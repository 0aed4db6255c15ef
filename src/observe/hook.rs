//! Runs the user's hook where it cannot hold up a message.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::Event;

const BACKLOG: usize = 10_000;
/// An event keeps its message's body in memory.
const BACKLOG_BYTES: usize = 64 << 20;
const CALL_LIMIT: Duration = Duration::from_secs(30);
const FINISH_LIMIT: Duration = Duration::from_secs(1);

pub(crate) type HookFn = Box<dyn Fn(Event) -> BoxFuture<'static, ()> + Send + Sync>;

pub(super) struct Hook {
    events: mpsc::Sender<(Event, OwnedSemaphorePermit)>,
    bytes: Arc<Semaphore>,
    task: AbortOnDropHandle<()>,
    missed: u64,
}

impl Hook {
    pub fn start(call: HookFn) -> Self {
        let (events, mut inbox) = mpsc::channel::<(Event, _)>(BACKLOG);
        let task = tokio::spawn(async move {
            while let Some((event, _bytes)) = inbox.recv().await {
                match timeout(CALL_LIMIT, AssertUnwindSafe(async { call(event).await }).catch_unwind()).await {
                    Ok(Ok(())) => {}
                    Ok(Err(_)) => tracing::error!("the event hook panicked"),
                    Err(_) => tracing::error!("the event hook ran for over {CALL_LIMIT:?}, and was stopped"),
                }
            }
        });
        Self { events, bytes: Arc::new(Semaphore::new(BACKLOG_BYTES)), task: AbortOnDropHandle::new(task), missed: 0 }
    }

    pub fn send(&mut self, event: Event) {
        let bytes = self.bytes.clone().try_acquire_many_owned(event.message.body().len().min(BACKLOG_BYTES) as u32);
        if !bytes.is_ok_and(|bytes| self.events.try_send((event, bytes)).is_ok()) {
            self.missed += 1;
            if self.missed.is_power_of_two() {
                tracing::error!(missed = self.missed, "the event hook is too slow, and misses events");
            }
        }
    }

    pub async fn finish(self) {
        drop(self.events);
        if timeout(FINISH_LIMIT, self.task).await.is_err() {
            tracing::warn!("the guard has ended before the event hook saw each event");
        }
    }
}
