//! Bodies as other clients publish them.

use std::io::Write;

use lapin::BasicProperties;
use lapin_poison_guard::testing::FakeBroker;
use lapin_poison_guard::{Cause, Message, PoisonGuard, decode_message, json};

use crate::script::{Script, dlq, quarantined};
use crate::support::{Kind, Mode, Rig, bodies};

fn gzip(text: &[u8]) -> (BasicProperties, Vec<u8>) {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(text).unwrap();
    (BasicProperties::default().with_content_encoding("gzip".into()), encoder.finish().unwrap())
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn json_reads_each_declared_encoding_on_each_attempt_and_the_dlq_keeps_the_original_bytes() {
    let (rig, script, samples) = (Rig::new(Kind::Quorum).await, Script::default(), bodies::published());
    let (compressed, flaky) = gzip(br#""flaky""#);
    let bomb = gzip(&[b' '; 1 << 16]).1.repeat(50);
    for (_, properties, body) in &samples {
        rig.publish_to("", &rig.queue, body, properties.clone()).await;
    }
    rig.publish_to("", &rig.queue, &flaky, compressed.clone()).await;
    rig.publish_to("", &rig.queue, &bomb, compressed).await;

    let guard = script.json_guard().retry(rig.quick_retries(2)).max_body_size(1 << 20);
    let copies = quarantined(&rig, Mode::Consume, guard, 2).await;

    assert_eq!((script.calls("good café").len(), script.attempts("flaky")), (samples.len(), vec![1, 2]));
    assert_eq!(dlq(crate::script::with_body(&copies, bomb), ["cause", "attempts"]), ["too-large", "1"]);
    assert_eq!(dlq(crate::script::with_body(&copies, flaky), ["cause"]), ["exhausted"]);
}

#[tokio::test]
async fn a_body_fails_alike_in_json_in_a_handler_and_in_a_codec_that_calls_json() {
    async fn accept(_: Vec<u8>, _: Message) -> anyhow::Result<()> {
        Ok(())
    }
    let unknown = (BasicProperties::default().with_content_encoding("snappy".into()), vec![1]);
    let mut reports = Vec::new();
    for guard in [
        PoisonGuard::new(json(accept)),
        PoisonGuard::new(async |message: Message| accept(message.json()?, message).await),
        PoisonGuard::new(decode_message(Message::json, accept)),
    ] {
        let broker = FakeBroker::new();
        for (properties, body) in [gzip(b"[1]"), gzip(b"[300]"), gzip(b"[1"), gzip(&[b' '; 999]), unknown.clone()] {
            broker.publish_with("orders", "orders", properties, body);
        }
        let report = broker.run_until_idle(guard.max_body_size(100), "orders").await.unwrap();
        assert_eq!((report.handled.len(), report.retried.len()), (1, 0));
        let ends = report.quarantined.into_iter().map(|end| (end.failure.name, end.cause, end.failure.reason));
        reports.push(ends.collect::<Vec<_>>());
    }
    let names: Vec<_> = reports[0].iter().map(|end| end.0.as_str()).collect();
    assert_eq!(names, ["Decode::Schema", "Decode::Syntax", "TooLarge", "Decode::Encoding"]);
    assert_eq!(reports[0][2].1, Some(Cause::TooLarge));
    assert!(reports[0][3].2.contains("\"snappy\""));
    assert!(reports.iter().all(|report| *report == reports[0]), "{reports:#?}");
}
