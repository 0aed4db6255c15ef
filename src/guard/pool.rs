//! The workers of one session. They start as they are needed, and share one queue.

use std::sync::Arc;

use tokio::sync::mpsc;
use tokio::task::{JoinError, JoinSet};
use tokio_util::sync::CancellationToken;

use super::job::Job;
use super::settings::Context;
use super::worker::{Batch, Finished, Shared, Worker};

pub(super) struct Pool {
    worker: Arc<dyn Worker>,
    shared: Shared,
    queue: flume::Sender<Batch>,
    tasks: JoinSet<()>,
    /// Queued or running.
    batches: usize,
    messages: usize,
}

impl Pool {
    /// Each message that is pushed comes back by the receiver, unless it is recalled.
    pub fn new(context: Arc<Context>, worker: Arc<dyn Worker>) -> (Self, mpsc::UnboundedReceiver<Finished>) {
        let ((queue, batches), (finished, results)) = (flume::unbounded(), mpsc::unbounded_channel());
        let shared = Shared { context, batches, finished, cut: CancellationToken::new() };
        (Self { worker, shared, queue, tasks: JoinSet::new(), batches: 0, messages: 0 }, results)
    }

    /// The messages that are queued or running.
    pub fn load(&self) -> usize {
        self.messages
    }

    pub fn has_idle_worker(&self) -> bool {
        self.batches < self.shared.context.settings.concurrency
    }

    pub fn push(&mut self, batch: Batch) {
        self.batches += 1;
        self.messages += batch.jobs.len();
        let _never_closed = self.queue.send(batch);
        if self.tasks.len() < self.batches.min(self.shared.context.settings.concurrency) {
            self.tasks.spawn(self.worker.clone().work(self.shared.clone()));
        }
    }

    pub fn count(&mut self, finished: &Finished) {
        self.messages -= 1;
        self.batches -= usize::from(finished.ends_batch);
    }

    /// Takes back the messages that no worker has started, oldest first. Suspects stay: a worker is free for them.
    pub fn recall(&mut self) -> Vec<Job> {
        let mut jobs = Vec::new();
        for batch in self.shared.batches.drain() {
            if batch.jobs[0].is_suspect() {
                let _never_closed = self.queue.send(batch);
            } else {
                self.batches -= 1;
                jobs.extend(batch.jobs);
            }
        }
        self.messages -= jobs.len();
        jobs
    }

    /// Why one of its tasks has ended, which none should.
    pub fn failure(&mut self) -> Option<JoinError> {
        self.tasks.try_join_next()?.err()
    }

    /// Stops the running handlers at their next `await`.
    pub fn cut(&self) {
        self.shared.cut.cancel();
    }
}
