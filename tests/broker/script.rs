//! A handler that does what the body says, and remembers each call.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use lapin::message::Delivery;
use lapin_poison_guard::{Message, PoisonGuard, ResultExt, json};

use crate::support::{Mode, Rig, header, wait_until};

#[derive(Debug, thiserror::Error)]
pub enum ShopError {
    #[error("there is no product {0}")]
    NoSuchProduct(u32),
}

#[derive(Clone, Default)]
pub struct Script(Arc<Mutex<Vec<(String, Message, Instant)>>>);

impl Script {
    /// The body is the instruction.
    pub fn guard(&self) -> PoisonGuard<anyhow::Error> {
        let script = self.clone();
        PoisonGuard::new(move |message: Message| script.act(String::from_utf8_lossy(message.body()).into(), message))
    }

    /// The body is the instruction as a JSON string.
    pub fn json_guard(&self) -> PoisonGuard<anyhow::Error> {
        let script = self.clone();
        PoisonGuard::new(json(move |instruction, message| script.act(instruction, message)))
    }

    fn act(self, instruction: String, message: Message) -> impl Future<Output = anyhow::Result<()>> {
        self.0.lock().unwrap().push((instruction.clone(), message.clone(), Instant::now()));
        assert!(instruction != "panic-early", "before the future");
        async move {
            let refused = || Err::<(), _>(io::Error::from(io::ErrorKind::ConnectionRefused));
            let (verb, rest) = instruction.split_once(' ').unwrap_or((&instruction, ""));
            match verb {
                "good" => {}
                "flaky" if message.attempt() > 2 => {}
                "flaky" | "transient" => refused().context("cannot reach the warehouse")?,
                "busy" if message.attempt() > 1 => {}
                "busy" => refused().retry_after(Duration::from_millis(rest.parse()?))?,
                "unknown" => bail!("something odd {rest}"),
                "hang" => std::future::pending().await,
                "panic" => panic!("before an await"),
                "panic-late" => {
                    tokio::task::yield_now().await;
                    panic!("after an await")
                }
                _ => Err(ShopError::NoSuchProduct(7)).non_retryable()?,
            }
            Ok(())
        }
    }

    fn select<T>(&self, instruction: &str, pick: impl Fn(&Message, Instant) -> T) -> Vec<T> {
        let calls = self.0.lock().unwrap();
        calls.iter().filter(|call| call.0 == instruction).map(|(_, message, at)| pick(message, *at)).collect()
    }

    pub fn calls(&self, instruction: &str) -> Vec<Message> {
        self.select(instruction, |message, _| message.clone())
    }

    pub fn attempts(&self, instruction: &str) -> Vec<u32> {
        self.select(instruction, |message, _| message.attempt())
    }

    /// The time between each call and the next.
    pub fn gaps(&self, instruction: &str) -> Vec<Duration> {
        self.select(instruction, |_, at| at).windows(2).map(|pair| pair[1] - pair[0]).collect()
    }

    pub async fn wait_for(&self, instruction: &str, calls: usize) {
        wait_until(&format!("{instruction} has had {calls} calls"), async || self.calls(instruction).len() >= calls)
            .await;
    }
}

/// Runs `guard` until the DLQ has `count` messages, and returns them. They must be all, and the work queue empty.
pub async fn quarantined(rig: &Rig, mode: Mode, guard: PoisonGuard<anyhow::Error>, count: u32) -> Vec<Delivery> {
    let running = rig.start(mode, guard);
    rig.wait_for_depth(&rig.dlq(), count).await;
    assert_eq!(running.stop().await.quarantined, u64::from(count), "{mode:?}");
    assert_eq!(rig.depth(&rig.queue).await, 0, "{mode:?}");
    let copies = rig.drain(&rig.dlq()).await;
    assert_eq!(copies.len(), count as usize, "{mode:?}");
    copies
}

pub fn with_body(copies: &[Delivery], body: impl AsRef<[u8]>) -> &Delivery {
    let body = body.as_ref();
    let found = copies.iter().find(|copy| copy.data == body);
    found.unwrap_or_else(|| panic!("no copy has the body {:.60}", String::from_utf8_lossy(body)))
}

/// The values of the headers `dlq-<name>`. A missing one reads as `-`.
pub fn dlq<const N: usize>(copy: &Delivery, names: [&str; N]) -> [String; N] {
    names.map(|name| header(&copy.properties, &format!("dlq-{name}")).unwrap_or("-".into()))
}
