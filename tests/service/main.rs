//! What a production service meets, on a real broker: pauses, batches, expiries, senders and operators' policies.

mod batches;
mod control;
#[path = "../support/log.rs"]
mod log;
mod messages;
mod policies;
mod sharing;
#[path = "../support/mod.rs"]
mod support;

use std::io;
use std::sync::{Arc, Mutex};

use lapin_poison_guard::{Marked, Message, PoisonGuard, ResultExt};
use support::{everywhere, wait_until};

/// Remembers each call of a handler, which does as the body's first word says.
#[derive(Clone, Default)]
struct Calls(Arc<Mutex<Vec<Message>>>);

impl Calls {
    fn guard(&self) -> PoisonGuard<Marked> {
        let calls = self.clone();
        PoisonGuard::new(move |message| calls.handle(message))
    }

    async fn handle(self, message: Message) -> Result<(), Marked> {
        self.0.lock().unwrap().push(message.clone());
        let (failure, body) = (Err(io::Error::other("it failed")), body(&message));
        match body.split(' ').next().unwrap() {
            "bad" => return failure.non_retryable(),
            "flaky" if message.attempt() == 1 => return failure.transient(),
            "early" if self.of(&body).len() < 4 => return failure.snooze(std::time::Duration::from_millis(100)),
            "later" if self.of(&body).len() == 1 => return failure.snooze(std::time::Duration::from_secs(2)),
            "slow" => tokio::time::sleep(std::time::Duration::from_millis(20)).await,
            "hang" => std::future::pending().await,
            _ => {}
        }
        Ok(())
    }

    fn all(&self) -> Vec<Message> {
        self.0.lock().unwrap().clone()
    }

    fn of(&self, start: &str) -> Vec<Message> {
        self.all().into_iter().filter(|message| message.body().starts_with(start.as_bytes())).collect()
    }

    fn bodies(&self) -> Vec<String> {
        self.all().iter().map(body).collect()
    }

    async fn reach(&self, start: &str, count: usize) -> Vec<Message> {
        wait_until(&format!("{start:?} has had {count} calls"), async || self.of(start).len() >= count).await;
        self.of(start)
    }
}

fn body(message: &Message) -> String {
    String::from_utf8_lossy(message.body()).trim_end().into()
}
