//! A shop on the fake broker, some hours into a bad day. Its guards are real, and go on running.
//!
//! Version 2.4.0 of the orders' consumer lost the Swiss franc, and still rejects it. The payment gateway was down for
//! a while, so a replay of those orders succeeds. A mobile app sends quantities as text, which an edit mends.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use lapin_poison_guard::lapin::BasicProperties;
use lapin_poison_guard::lapin::types::{AMQPValue, FieldTable};
use lapin_poison_guard::testing::{FakeBroker, QueueType};
use lapin_poison_guard::ui::Ui;
use lapin_poison_guard::{Class, Error, Message, OnPoison, PoisonGuard, Quarantine, json};
use serde::Deserialize;
use serde_json::json;

const HOUR: u64 = 3600;
/// In seconds before the start.
const DEPLOY: u64 = 47 * 60;
const OUTAGE: std::ops::Range<u64> = 112 * 60..124 * 60;

#[derive(Debug, thiserror::Error)]
enum ShopError {
    #[error("order {order}: no exchange rate for {currency}")]
    UnknownCurrency { order: u64, currency: String },
    #[error("order {order}: the payment gateway did not answer within 10 s")]
    GatewayTimeout { order: u64 },
    #[error("order {order}: {sku} is no longer sold")]
    Discontinued { order: u64, sku: String },
    #[error("entry {entry} would overdraw {account}")]
    Overdrawn { entry: u64, account: String },
}

#[derive(Deserialize)]
struct Order {
    id: u64,
    currency: String,
    sku: String,
    quantity: u64,
    cents: u64,
}

#[derive(Deserialize)]
struct Posting {
    entry: u64,
    account: String,
    cents: i64,
}

fn classify(error: &ShopError) -> Class {
    if matches!(error, ShopError::GatewayTimeout { .. }) { Class::Transient } else { Class::NonRetryable }
}

fn quarantine(version: &str, host: &str) -> Quarantine {
    Quarantine::new().consumer_version(version).consumer_host(host)
}

/// The orders' consumer, as it was so many seconds before the start.
fn orders(age: u64) -> PoisonGuard<ShopError> {
    let deployed = age < DEPLOY;
    let handle = move |Order { id: order, currency, sku, quantity, cents }, _: Message| async move {
        match () {
            () if deployed && currency == "CHF" => Err(ShopError::UnknownCurrency { order, currency }),
            () if sku == "KETTLE-09" => Err(ShopError::Discontinued { order, sku }),
            () if OUTAGE.contains(&age) => Err(ShopError::GatewayTimeout { order }),
            // A quantity of 0 panics.
            () => Ok(_ = std::hint::black_box(cents / quantity)),
        }
    };
    let version = if deployed { "2.4.0" } else { "2.3.1" };
    PoisonGuard::new(json(handle)).classifier(classify).quarantine(quarantine(version, "orders-7d9f6"))
}

fn ledger() -> PoisonGuard<ShopError> {
    let handle = async |Posting { entry, account, cents }, _: Message| {
        if cents < -50_000 { Err(ShopError::Overdrawn { entry, account }) } else { Ok(()) }
    };
    let guard = PoisonGuard::new(json(handle)).classifier(classify).quarantine(quarantine("1.9.3", "ledger-0"));
    guard.ordered_by(|message: &Message| message.header("account").map(String::from), OnPoison::Park)
}

fn emails() -> PoisonGuard<ShopError> {
    PoisonGuard::new(async |_: Message| Ok::<_, ShopError>(()))
}

fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

fn properties<const N: usize>(headers: [(&str, &str); N]) -> BasicProperties {
    let mut table = FieldTable::default();
    headers.into_iter().for_each(|(name, text)| _ = table.insert(name.into(), AMQPValue::LongString(text.into())));
    BasicProperties::default().with_content_type("application/json".into()).with_headers(table)
}

/// The same order for the same time, so that each start shows the same incident.
fn place_order(broker: &FakeBroker, start: u64, second: u64) {
    let (id, mut random) = (480_000 + second, fastrand::Rng::with_seed(second));
    let currency = ["EUR", "EUR", "EUR", "USD", "GBP", "CHF"][random.usize(..6)];
    let sku = if random.u8(..90) == 0 { "KETTLE-09" } else { ["TEA-12", "MUG-03", "FILTER-40"][random.usize(..3)] };
    let (app, quantity) = match random.u16(..400) {
        0 => ("web", json!(0)),
        1..12 => ("ios-5.1", json!("2")),
        _ => ("web", json!(random.u8(1..4))),
    };
    let body = json!({
        "id": id, "sku": sku, "quantity": quantity, "cents": random.u32(400..9000), "currency": currency,
        "customer": { "id": format!("c-{}", random.u32(1000..9999)), "newsletter": random.bool() },
    });
    let properties =
        properties([("app", app)]).with_message_id(format!("order-{id}").into()).with_timestamp(start + second);
    broker.publish_with("orders", "order.placed", properties, body.to_string());
}

/// Runs three hours of orders through their guard on another broker, and files the dead letters at their times.
async fn past_orders(broker: &FakeBroker, start: u64) -> Result<(), Error> {
    for minute in (0..3 * HOUR).step_by(60) {
        let past = FakeBroker::new();
        (minute..minute + 60).step_by(5).for_each(|second| place_order(&past, start, second));
        past.run_until_idle(orders(3 * HOUR - minute), "orders").await?;
        for letter in past.messages("orders.dlq") {
            let mut headers = letter.properties().headers().clone().unwrap_or_default();
            let first = letter.properties().timestamp().unwrap_or_default() + 1;
            let retried = if letter.header("dlq-cause") == Some("exhausted") { 666 } else { 0 };
            for (name, time) in [("dlq-first-failure-at", first), ("dlq-last-failure-at", first + retried)] {
                headers.insert(name.into(), AMQPValue::LongLongInt(time as i64));
            }
            let properties = letter.properties().clone().with_headers(headers);
            broker.publish_with("orders.dlq", letter.routing_key(), properties, letter.body());
        }
    }
    Ok(())
}

/// A neighbouring team's MassTransit service has dead letters too.
fn past_invoices(broker: &FakeBroker) {
    ["invoices", "invoices_error"].into_iter().for_each(|queue| broker.declare(queue, QueueType::Classic));
    for invoice in 1..=7 {
        let failed =
            humantime::format_rfc3339_seconds(SystemTime::now() - Duration::from_secs((8 - invoice) * 5 * HOUR));
        let properties = properties([
            ("MT-Fault-ExceptionType", "System.NullReferenceException"),
            ("MT-Fault-Message", "Object reference not set to an instance of an object."),
            (
                "MT-Fault-StackTrace",
                "at Billing.InvoiceConsumer.Consume(ConsumeContext`1 context) in InvoiceConsumer.cs:line 41",
            ),
            ("MT-Fault-InputAddress", "rabbitmq://localhost/invoices"),
            ("MT-Fault-Timestamp", &failed.to_string()),
        ]);
        let body = json!({ "message": { "invoice": 90_200 + invoice, "address": null } });
        broker.publish_with("invoices_error", "", properties, body.to_string());
    }
}

pub async fn start() -> Result<Ui, Error> {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if panic.location().is_none_or(|location| location.file() != file!()) {
            report(panic);
        }
    }));
    let (broker, start) = (FakeBroker::new(), now() - 3 * HOUR);
    for entry in 1..=40 {
        let (account, cents) = (format!("account-{}", 1041 + entry % 6), if entry % 14 == 0 { -82_000 } else { 1250 });
        let body = json!({ "entry": entry, "account": account, "cents": cents }).to_string();
        broker.publish_with("ledger", "entry.posted", properties([("account", &account)]), body);
    }
    // Each guard declares its queues before the past is filed in them.
    let guards = || [("orders", orders(0)), ("ledger", ledger()), ("emails", emails())];
    for (queue, guard) in guards() {
        broker.run_until_idle(guard, queue).await?;
    }
    past_orders(&broker, start).await?;
    past_invoices(&broker);
    for (queue, guard) in guards() {
        let broker = broker.clone();
        tokio::spawn(async move { guard.consume(&broker, queue).await });
    }
    let ui = ["orders.dlq", "ledger.dlq", "emails.dlq", "invoices_error"].into_iter().fold(Ui::new(&broker), Ui::queue);
    tokio::spawn(async move {
        for second in (3 * HOUR..).step_by(5) {
            place_order(&broker, start, second);
            tokio::time::sleep(Duration::from_secs(5)).await;
        }
    });
    Ok(ui.allow_changes(true))
}
