//! What a production service meets, on a real broker: pauses, batches, expiries, senders and operators' policies.

mod batches;
mod control;
mod messages;
mod policies;
#[path = "../support/mod.rs"]
mod support;

use std::io;
use std::sync::{Arc, Mutex};

use lapin_poison_guard::{Marked, Message, PoisonGuard, ResultExt};
use support::{MATRIX, Mode, Rig, wait_until};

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

/// Runs `case` through `wrap` and `consume`, on a quorum and on a classic queue.
async fn everywhere(case: impl AsyncFn(Rig, Mode)) {
    let case = &case;
    futures_util::future::join_all(MATRIX.map(|(mode, kind)| async move { case(Rig::new(kind).await, mode).await }))
        .await;
}

/// What the guards of this thread log, for as long as it lives.
struct Log(
    Arc<Mutex<Vec<u8>>>,
    #[expect(dead_code, reason = "it acts when dropped")] tracing::subscriber::DefaultGuard,
);

impl Log {
    fn capture() -> Self {
        struct Writer(Arc<Mutex<Vec<u8>>>);
        impl io::Write for Writer {
            fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
                self.0.lock().unwrap().write(bytes)
            }
            fn flush(&mut self) -> io::Result<()> {
                Ok(())
            }
        }
        let lines = Arc::<Mutex<Vec<u8>>>::default();
        let shared = lines.clone();
        let subscriber =
            tracing_subscriber::fmt().with_ansi(false).with_writer(move || Writer(shared.clone())).finish();
        Self(lines, tracing::subscriber::set_default(subscriber))
    }

    /// Waits for an error with all these words.
    async fn error(&self, words: &[&str]) {
        let found = |line: &str| line.contains("ERROR") && words.iter().all(|word| line.contains(word));
        wait_until(&format!("the log has {words:?}"), async || {
            String::from_utf8_lossy(&self.0.lock().unwrap()).lines().any(found)
        })
        .await;
    }
}
