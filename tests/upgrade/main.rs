//! A guard on what an earlier release stored.

#[path = "../support/log.rs"]
mod log;
#[path = "../support/mod.rs"]
mod support;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use lapin::options::{ExchangeDeclareOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, ExchangeKind};
use lapin_poison_guard::dlq::{Dlq, Filter, Replay};
use lapin_poison_guard::{Message, OnPoison, PoisonGuard, Quarantine, RetryPolicy};
use serde_json::Value;
use support::{Mode, Rig, Tenant, header, table, text, wait_until};

/// Declares and publishes what a file of format-1/ describes.
async fn restore(rig: &Rig, file: &str) {
    let mut requeues = Vec::new();
    for line in file.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
        let name = |value: &Value| value.as_str().unwrap().into();
        if let Some(exchange) = line.get("exchange") {
            let kind = if line["type"] == "direct" { ExchangeKind::Direct } else { ExchangeKind::Fanout };
            let durable = ExchangeDeclareOptions { durable: true, ..Default::default() };
            rig.channel.exchange_declare(name(exchange), kind, durable, table([])).await.unwrap();
        } else if let Some(queue) = line.get("queue") {
            rig.channel.queue_declare(name(queue), QueueDeclareOptions::durable(), arguments(&line)).await.unwrap();
        } else if let Some(binding) = line.get("binding") {
            let [exchange, queue, key] = [0, 1, 2].map(|at| name(&binding[at]));
            rig.channel.queue_bind(queue, exchange, key, Default::default(), table([])).await.unwrap();
        } else {
            let field = |name: &str| line["message"][name].as_str().unwrap();
            let mut properties = line["message"]["properties"].clone();
            // The broker writes these, so they are brought about below.
            if let Some(headers) = properties.get_mut("headers").and_then(Value::as_object_mut) {
                headers.remove("x-acquired-count");
                requeues.extend(headers.remove("x-delivery-count").map(|_| field("queue").to_owned()));
            }
            let properties: BasicProperties = serde_json::from_value(properties).unwrap();
            rig.publish_to(field("exchange"), field("routing_key"), field("body"), properties).await;
        }
    }
    let channel = rig.connection.create_channel().await.unwrap();
    for queue in requeues {
        channel.basic_get(queue.into(), Default::default()).await.unwrap().unwrap();
    }
    channel.close(200, "OK".into()).await.unwrap();
}

fn arguments(queue: &Value) -> FieldTable {
    let value = |value: &Value| match value {
        Value::Bool(flag) => AMQPValue::from(*flag),
        Value::String(string) => text(string),
        number => number.as_i64().unwrap().into(),
    };
    table(queue["arguments"].as_object().unwrap().iter().map(|(name, it)| (name.as_str(), value(it))))
}

/// Runs a guard on the stored data until it has handled `before` messages, replays the dead letter, and goes on until
/// it has handled `after`. Returns each body with its attempt.
async fn upgrade(file: &str, mode: Mode, ordered: bool, [before, after]: [usize; 2]) -> Vec<(String, u32)> {
    log::record();
    let tenant = Tenant::new([".*"; 3]).await;
    let rig = Rig::at(&tenant.admin_url, "orders").await;
    restore(&rig, file).await;

    let handled = Arc::new(Mutex::new(Vec::new()));
    let record = handled.clone();
    let mut guard = PoisonGuard::new(move |message: Message| async move {
        record.lock().unwrap().push((String::from_utf8(message.body().into())?, message.attempt()));
        anyhow::Ok(())
    });
    if ordered {
        guard = guard.ordered_by(|message: &Message| Some(char::from(message.body()[0]).into()), OnPoison::Park);
    }
    let running = rig.start(mode, guard.retry(RetryPolicy::new().max_attempts(3).delays([Duration::from_secs(3)])));
    wait_until("all that can run has", async || handled.lock().unwrap().len() >= before).await;

    let (dlq, mut reasons) = (Dlq::connect(&rig.url, "orders.dlq").await.unwrap(), Vec::new());
    let read = |entry: lapin_poison_guard::dlq::Entry| reasons.push(header(entry.properties(), "dlq-failure-reason"));
    dlq.browse(&Filter::default(), read).await.unwrap();
    assert_eq!((reasons, handled.lock().unwrap().len()), (vec![Some("there is no such product".into())], before));
    dlq.replay(dlq.plan(Filter::default()).await.unwrap(), &Replay::default(), "it is fixed").await.unwrap();
    wait_until("the rest has run", async || handled.lock().unwrap().len() >= after).await;

    assert_eq!(running.stop().await.quarantined, 0);
    for queue in ["orders", "orders.dlq", "orders.suspects", "orders.retry.3s"] {
        assert_eq!(rig.depth(queue).await, 0, "{queue}");
    }
    // 0.1.0 can still declare its queues, so it can run beside this release, and be rolled back to.
    let topology: Vec<_> = file.lines().filter(|line| !line.starts_with(r#"{"message""#)).collect();
    restore(&rig, &topology.join("\n")).await;
    Quarantine::new().bind(&rig.connection, "orders").await.unwrap();
    drop(rig);
    tenant.remove().await;
    handled.lock().unwrap().clone()
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn dead_letters_retries_and_suspects_of_format_1_all_run_needs_ctl() {
    for mode in [Mode::Consume, Mode::Wrap] {
        let mut handled = upgrade(include_str!("format-1/plain.jsonl"), mode, false, [7, 8]).await;
        handled.sort();
        let bodies: Vec<_> = handled.iter().map(|(body, _)| body).collect();
        let all = ["a good 4", "a invalid 1", "b flaky 1", "d good 2", "d good 3", "d slow 1", "e good 1", "f good 1"];
        assert_eq!((bodies, handled[2].1), (all.map(String::from).iter().collect(), 2));
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn parked_keys_of_format_1_stay_parked_and_then_run_in_order_and_the_guard_warns_once_needs_ctl() {
    let handled = upgrade(include_str!("format-1/ordered.jsonl"), Mode::Consume, true, [7, 11]).await;
    for (key, numbers) in [('a', "1234"), ('b', "12"), ('d', "123"), ('e', "1"), ('f', "1")] {
        let of_key = handled.iter().filter(|(body, _)| body.starts_with(key));
        assert_eq!(String::from_iter(of_key.filter_map(|(body, _)| body.chars().last())), numbers, "{handled:?}");
    }
    let warnings =
        log::lines(&["WARN", r#"["orders.dlq", "orders.suspects", "orders.parked"]"#, "poison-guard topology"]);
    assert_eq!(warnings.len(), 1);
}
