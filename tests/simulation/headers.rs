//! Any publisher can set the headers that the guard reads, to anything.

use std::time::Duration;

use fastrand::Rng;
use lapin_poison_guard::lapin::BasicProperties;
use lapin_poison_guard::lapin::types::{AMQPValue, DecimalValue, FieldTable};
use lapin_poison_guard::testing::{FakeBroker, QueueType};
use lapin_poison_guard::{Cause, Message, OnPoison, PoisonGuard, Quarantine, ResultExt, RetryPolicy};

use crate::world::{QUEUE, seeds};

const NAMES: &str = "x-delivery-count x-retry-count x-death x-idempotency-key dlq-original-exchange \
    dlq-original-routing-key dlq-original-queue dlq-original-deaths dlq-guard-exchange dlq-truncated \
    dlq-first-failure-at dlq-id dlq-cause dlq-classification dlq-exception-class dlq-failure-reason \
    dlq-failure-detail dlq-attempts dlq-wait-ms dlq-pending dlq-order-key dlq-order-token dlq-order-position \
    dlq-order-last dlq-order-release dlq-repaired";
const WORDS: [&str; 14] =
    ["", "0", "1", " 2 ", "-1", "1e999", "NaN", "*", "a\0b", "crash", "rejected", "theirs", "orders.guard", QUEUE];
const MESSAGES: usize = 12;

fn text(text: &str) -> AMQPValue {
    AMQPValue::LongString(text.into())
}

fn value(rng: &mut Rng) -> AMQPValue {
    let any = rng.i64(..);
    let number = rng.choice([0, 1, 2, -1, u32::MAX.into(), i64::MIN, i64::MAX, any]).unwrap();
    match rng.u8(..16) {
        0..3 => number.into(),
        3 => rng.choice([(number as i8).into(), (number as u16).into(), (number as u32).into()]).unwrap(),
        4 => AMQPValue::Timestamp(number as u64),
        5 => rng.choice([f64::from_bits(number as u64).into(), f64::MAX.into(), f32::INFINITY.into()]).unwrap(),
        6 => AMQPValue::DecimalValue(DecimalValue { scale: rng.u8(..), value: number as u32 }),
        7..11 => text(rng.choice(WORDS).unwrap()),
        11 => text(&"é語".repeat(rng.choice([51, 52, 470, 470, 12_000]).unwrap())),
        12 => AMQPValue::ByteArray(number.to_be_bytes()[..].into()),
        13 => rng.choice([AMQPValue::Void, true.into(), AMQPValue::LongString(vec![0xff].into())]).unwrap(),
        _ => AMQPValue::FieldArray((0..rng.usize(..3)).map(|_| death(rng)).collect::<Vec<_>>().into()),
    }
}

/// An entry of `x-death`, with some of its fields spoiled.
fn death(rng: &mut Rng) -> AMQPValue {
    let keys = AMQPValue::FieldArray(vec![text(QUEUE)].into());
    let fields = [("queue", QUEUE), ("reason", "rejected"), ("exchange", "theirs"), ("count", "3")];
    let mut death = FieldTable::default();
    for (name, sound) in fields.map(|(name, word)| (name, text(word))).into_iter().chain([("routing-keys", keys)]) {
        death.insert(name.into(), if rng.u8(..4) == 0 { value(rng) } else { sound });
    }
    death.into()
}

fn properties(rng: &mut Rng) -> BasicProperties {
    let (mut headers, rarity) = (FieldTable::default(), rng.u8(1..8));
    for name in NAMES.split(' ') {
        if rng.u8(..rarity) == 0 {
            headers.insert(name.into(), value(rng));
        }
    }
    // Without this, the guard would take the rest for another queue's.
    if rng.u8(..4) > 0 {
        headers.insert("dlq-original-queue".into(), text(QUEUE));
    }
    BasicProperties::default().with_headers(headers)
}

/// Reads all that a handler can. Of each three messages, one succeeds, one fails for good and one fails each time.
async fn handle(message: Message) -> Result<(), lapin_poison_guard::Marked> {
    assert!(message.attempt() > 0 && message.idempotency_key() != Some(""));
    let failure = Err(std::io::Error::other(format!("{message:?}")));
    match message.body().first().map_or(0, |id| id % 3) {
        0 => Ok(()),
        1 => failure.non_retryable(),
        _ => failure.transient(),
    }
}

async fn run(seed: u64, on_poison: Option<OnPoison>) {
    let (mut rng, broker) = (Rng::with_seed(seed), FakeBroker::new());
    broker.declare(QUEUE, if rng.bool() { QueueType::Quorum } else { QueueType::Classic });
    for id in 0..MESSAGES as u8 {
        broker.publish_with(QUEUE, QUEUE, properties(&mut rng), [id]);
        if rng.u8(..4) == 0 {
            broker.publish_with(QUEUE, QUEUE, properties(&mut rng), []);
        }
    }
    // A forged wait is cut to 30 days, which these delays pass in a few hops.
    let delays = [Duration::from_secs(1), Duration::from_secs(10 * 24 * 3600)];
    let mut guard = PoisonGuard::new(handle).retry(RetryPolicy::new().max_attempts(3).delays(delays));
    if rng.bool() {
        broker.bind("theirs", "their.dlq");
        guard = guard.quarantine(Quarantine::new().exchange("theirs"));
    }
    if let Some(on_poison) = on_poison {
        guard = guard.ordered_by(|message: &Message| message.idempotency_key().map(Into::into), on_poison);
    }

    let run = broker.run_until_idle(guard.concurrency(rng.usize(1..4)), QUEUE);
    let report = tokio::time::timeout(Duration::from_secs(3600), run).await;
    let report = report.unwrap_or_else(|_| panic!("seed {seed}: the guard is stuck: {broker:?}")).unwrap();

    assert!(report.quarantined.iter().all(|failed| failed.cause != Some(Cause::Panic)), "seed {seed}: {report:?}");
    let mut ended = [broker.messages("orders.dlq"), broker.messages("their.dlq")].concat();
    if !ended.is_empty() && on_poison != Some(OnPoison::Skip) {
        ended.extend(broker.messages("orders.parked"));
    }
    let mut ids: Vec<_> = ended.iter().chain(&report.handled).flat_map(Message::body).copied().collect();
    ids.sort_unstable();
    assert_eq!(ids, (0..MESSAGES as u8).collect::<Vec<_>>(), "seed {seed}: {broker:?}");
    for id in ids {
        let retries = report.retried.iter().filter(|failed| failed.message.body() == [id]).count();
        assert!(retries < 3, "seed {seed}: message {id} was retried {retries} times");
    }
}

#[tokio::test(start_paused = true)]
async fn whatever_its_headers_say_a_message_is_handled_or_quarantined_once() {
    for seed in seeds(100) {
        run(seed, None).await;
    }
}

#[tokio::test(start_paused = true)]
async fn whatever_its_headers_say_an_ordered_message_is_handled_quarantined_or_parked_once() {
    for seed in seeds(150) {
        run(seed, Some([OnPoison::Skip, OnPoison::Park, OnPoison::Block][seed as usize % 3])).await;
    }
}
