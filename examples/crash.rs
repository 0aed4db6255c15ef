//! One order of a hundred kills the process. The guard finds it, and blames no other.
//!
//! ```text
//! AMQP_URL=amqp://guest:guest@localhost/%2f cargo run --example crash
//! ```
//!
//! The program is its own supervisor: it starts a consumer process, and starts it again each time it dies.

use std::collections::BTreeSet;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lapin_poison_guard::lapin::options::QueueDeclareOptions;
use lapin_poison_guard::lapin::types::{AMQPValue, FieldTable};
use lapin_poison_guard::lapin::{Connection, ConnectionProperties};
use lapin_poison_guard::{Message, PoisonGuard, State, json};

const ORDERS: u32 = 100;
const KILLER: u32 = 42;
/// Each also has an exchange of its name.
const QUEUES: [&str; 6] = [".dlq", ".suspects", ".retry.1s", ".retry.5s", ".retry.1m", ".retry.10m"];

async fn handle(order: u32, _: Message) -> Result<()> {
    tokio::time::sleep(Duration::from_millis(10)).await;
    if order == KILLER {
        // As a stack overflow or the OOM killer would: no error, no unwinding, no ack.
        std::process::abort();
    }
    println!("{order}");
    Ok(())
}

/// Crash isolation needs no setting. This consumer stops once it has quarantined a message, and has nothing left to do.
async fn consume(url: &str, queue: &str) -> Result<()> {
    let guard = PoisonGuard::new(json(handle)).concurrency(8).prefetch(64);
    let control = guard.control();
    let idle = async move {
        let mut earlier = None;
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let status = control.status();
            if status.summary.quarantined > 0 && status.state == State::Running && earlier == Some(status.clone()) {
                break;
            }
            earlier = Some(status);
        }
    };
    guard.shutdown_on(idle).consume(url, queue).await?;
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let url = std::env::var("AMQP_URL").context("set AMQP_URL to a broker; `scripts/broker start DIR` starts one")?;
    if let Some(queue) = std::env::args().nth(1) {
        return consume(&url, &queue).await;
    }

    let connection = Connection::connect(&url, ConnectionProperties::default()).await?;
    let channel = connection.create_channel().await?;
    let queue = format!("crash-example-{}", std::process::id());
    let mut quorum = FieldTable::default();
    quorum.insert("x-queue-type".into(), AMQPValue::LongString("quorum".into()));
    channel.queue_declare(queue.as_str().into(), QueueDeclareOptions::durable(), quorum).await?;
    channel.confirm_select(Default::default()).await?;
    for order in 1..=ORDERS {
        let (key, body) = (queue.as_str().into(), order.to_string());
        channel.basic_publish("".into(), key, Default::default(), body.as_bytes(), Default::default()).await?;
    }
    channel.wait_for_confirms().await?;

    let mut handled = BTreeSet::new();
    for life in 1.. {
        let consumer = Command::new(std::env::current_exe()?).arg(&queue).stderr(Stdio::inherit()).output()?;
        handled.extend(String::from_utf8(consumer.stdout)?.lines().map(str::to_owned));
        println!("consumer {life} ended ({}); {} of {ORDERS} orders are handled", consumer.status, handled.len());
        ensure!(consumer.status.code() != Some(1), "the consumer could not run");
        if consumer.status.success() {
            break;
        }
    }

    while let Some(message) = channel.basic_get(format!("{queue}.dlq").into(), Default::default()).await? {
        println!("quarantined: order {}", String::from_utf8_lossy(&message.data));
        for (name, value) in message.properties.headers().iter().flatten() {
            if let ("dlq-cause" | "dlq-failure-reason", AMQPValue::LongString(text)) = (name.as_str(), value) {
                println!("  {name}: {text}");
            }
        }
    }

    for suffix in [""].into_iter().chain(QUEUES) {
        channel.queue_delete(format!("{queue}{suffix}").into(), Default::default()).await?;
    }
    for suffix in [".dlx", ".dlq.in", ".guard"].into_iter().chain(QUEUES) {
        channel.exchange_delete(format!("{queue}{suffix}").into(), Default::default()).await?;
    }
    Ok(())
}
