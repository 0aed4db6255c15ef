//! The pure path, and the guard's loop with no network under it. Run it with `scripts/bench micro`.

#[path = "../tests/support/mod.rs"]
mod support;

use std::io;

use divan::{Bencher, black_box};
use lapin::message::Delivery;
use lapin::types::{AMQPValue, FieldTable};
use lapin_poison_guard::testing::FakeBroker;
use lapin_poison_guard::{Class, Classifier, Message, PoisonGuard, RetryPolicy, Rules, json};

fn main() {
    divan::main();
}

/// A redelivered retry, with this many other headers.
#[divan::bench(args = [0, 100])]
fn attempt(bencher: Bencher, others: usize) {
    let mut headers = FieldTable::default();
    let counters = ["x-retry-count", "x-delivery-count"].map(String::from);
    for name in (0..others).map(|n| format!("header-{n}")).chain(counters) {
        headers.insert(name.into(), AMQPValue::LongLongInt(2));
    }
    let mut delivery = Delivery::mock(1, "".into(), "orders".into(), true, Vec::new());
    delivery.properties = delivery.properties.with_headers(headers);
    assert_eq!(RetryPolicy::attempt(&delivery, "orders"), 5);
    bencher.bench(|| RetryPolicy::attempt(black_box(&delivery), "orders"));
}

/// A time-out under this many layers of context, past two rules that do not match.
#[divan::bench(args = [0, 10])]
fn classify(bencher: Bencher, layers: usize) {
    let rules = Rules::new().on::<std::fmt::Error>(Class::Unknown).on::<serde_json::Error>(Class::NonRetryable);
    let root = anyhow::Error::new(io::Error::from(io::ErrorKind::TimedOut));
    let error = (0..layers).fold(root, anyhow::Error::context);
    assert_eq!(rules.classify(error.as_ref()), Class::Transient);
    bencher.bench(|| rules.classify(black_box(error.as_ref())));
}

/// A body of a few bytes, so that this is what each message pays for its decoder.
#[divan::bench(args = ["gzip", "zstd", "bzip2", "lzma", "brotli"])]
fn decompress(bencher: Bencher, compression: &str) {
    let (_, properties, body) =
        support::bodies::published().into_iter().find(|it| it.0.ends_with(compression)).unwrap();
    let broker = FakeBroker::new();
    broker.publish_with("orders", "", properties, body);
    let message = broker.messages("orders").remove(0);
    bencher.bench(|| black_box(&message).json::<String>().unwrap());
}

#[divan::bench(args = [1, 10_000, 100_000], sample_count = 5)]
fn fake_healthy(bencher: Bencher, messages: usize) {
    on_the_fake(bencher, messages, "1", 0);
}

#[divan::bench(args = [1, 10_000, 100_000], sample_count = 5)]
fn fake_malformed(bencher: Bencher, messages: usize) {
    on_the_fake(bencher, messages, "{", messages);
}

fn on_the_fake(bencher: Bencher, messages: usize, body: &str, quarantined: usize) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let filled = || {
        let broker = FakeBroker::new();
        (0..messages).for_each(|_| broker.publish("orders", body));
        broker
    };
    let drain = |broker: &mut FakeBroker| {
        let guard = PoisonGuard::new(json(|_: u64, _: Message| async { anyhow::Ok(()) }));
        runtime.block_on(broker.run_until_idle(guard, "orders")).unwrap();
    };
    let mut broker = filled();
    drain(&mut broker);
    assert_eq!((broker.messages("orders").len(), broker.messages("orders.dlq").len()), (0, quarantined));
    bencher.counter(messages).with_inputs(filled).bench_local_refs(drain);
}
