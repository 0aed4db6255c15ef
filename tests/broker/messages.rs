//! Messages that are odd in themselves.

use lapin::types::{AMQPValue, DecimalValue, FieldTable};
use lapin::{BasicProperties, ExchangeKind};
use lapin_poison_guard::{Message, PoisonGuard, json};

use crate::script::{Script, dlq, quarantined, with_body};
use crate::support::{Kind, Mode, Rig, everywhere, header, table, text, url};
use crate::unparsable::{self, WITH_NUL};

fn with_headers<'a>(headers: impl IntoIterator<Item = (&'a str, AMQPValue)>) -> BasicProperties {
    BasicProperties::default().with_headers(table(headers))
}

fn death(queue: &str, reason: &str, count: i64) -> AMQPValue {
    let entry = table([
        ("queue", text(queue)),
        ("reason", text(reason)),
        ("count", AMQPValue::LongLongInt(count)),
        ("exchange", text("")),
        ("time", AMQPValue::Timestamp(1_700_000_000)),
        ("routing-keys", AMQPValue::FieldArray(vec![text(queue)].into())),
    ]);
    AMQPValue::FieldArray(vec![AMQPValue::FieldTable(entry)].into())
}

/// Has each message fail as transient, with 3 attempts, and checks the attempts that it gets.
async fn expect_attempts(rig: &Rig, mode: Mode, cases: Vec<(BasicProperties, &[u32])>) {
    for (n, (properties, _)) in cases.iter().enumerate() {
        rig.publish_to("", &rig.queue, format!("transient {n}"), properties.clone()).await;
    }
    let script = Script::default();
    quarantined(rig, mode, script.guard().retry(rig.quick_retries(3)), cases.len() as u32).await;
    for (n, (properties, attempts)) in cases.iter().enumerate() {
        assert_eq!(script.attempts(&format!("transient {n}")), *attempts, "{:?}", properties.headers());
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_message_with_no_headers_properties_or_body_is_treated_like_any_other() {
    everywhere(async |rig, mode| {
        for body in ["good", ""] {
            rig.publish_to("", &rig.queue, body, BasicProperties::default()).await;
        }
        let script = Script::default();
        let copies = quarantined(&rig, mode, script.guard(), 1).await;
        assert_eq!((script.attempts("good"), script.attempts("")), (vec![1], vec![1]));
        assert_eq!(dlq(with_body(&copies, ""), ["original-exchange", "cause"]), ["", "non-retryable"]);
    })
    .await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn counters_of_any_type_are_read_where_they_have_a_meaning_and_else_ignored() {
    everywhere(async |rig, mode| {
        let one = [
            AMQPValue::ShortShortInt(1),
            AMQPValue::ShortShortUInt(1),
            AMQPValue::ShortInt(1),
            AMQPValue::ShortUInt(1),
            AMQPValue::LongInt(1),
            AMQPValue::LongUInt(1),
            AMQPValue::Double(1.0),
            AMQPValue::DecimalValue(DecimalValue { scale: 1, value: 10 }),
            text(" 1"),
        ];
        let junk = [(-4).into(), AMQPValue::Void, true.into(), text("many"), FieldTable::default().into()];
        let retries = |value| with_headers([("x-retry-count", value)]);
        let mut cases = Vec::from_iter(one.map(|value| (retries(value), &[2, 3][..])));
        cases.extend(junk.map(|value| (retries(value), &[1, 2, 3][..])));
        cases.push((with_headers([("x-death", death(&rig.queue, "rejected", 1))]), &[2, 3]));
        cases.push((retries(i64::MAX.into()), &[u32::MAX]));
        for value in [text("junk"), AMQPValue::FieldArray(vec![7.into()].into()), AMQPValue::Void] {
            cases.push((with_headers([("x-death", value.clone()), ("x-delivery-count", value)]), &[1, 2, 3]));
        }
        expect_attempts(&rig, mode, cases).await;
    })
    .await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn counters_left_by_another_queue_or_an_earlier_life_cost_no_attempt() {
    everywhere(async |rig, mode| {
        let cases = [
            with_headers([("x-retry-count", 4.into()), ("dlq-original-queue", text("another"))]),
            with_headers([("x-delivery-count", 1_i64.into())]),
            with_headers([("x-delivery-count", 19_i64.into())]),
            with_headers([("x-death", death("another", "rejected", 9))]),
            with_headers([("x-death", death(&rig.queue, "delivery_limit", 1))]),
            // Left in a copy, this would look like a dead-letter cycle to RabbitMQ 3.13.
            with_headers([("x-death", death(&rig.queue, "expired", 1))]),
        ];
        expect_attempts(&rig, mode, cases.map(|properties| (properties, &[1, 2, 3][..])).into()).await;
    })
    .await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_quarantined_copy_that_is_moved_back_gets_all_its_attempts_again() {
    everywhere(async |rig, mode| {
        let script = Script::default();
        rig.publish("transient").await;
        let first = quarantined(&rig, mode, script.guard().retry(rig.quick_retries(2)), 1).await.remove(0);
        rig.publish_to("", &rig.queue, &first.data, first.properties.clone()).await;
        let second = quarantined(&rig, mode, script.guard().retry(rig.quick_retries(2)), 1).await.remove(0);
        assert_eq!(script.attempts("transient"), [1, 2, 1, 2]);
        assert_ne!(dlq(&first, ["id"]), dlq(&second, ["id"]));
    })
    .await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn what_the_broker_would_act_on_again_is_taken_off_a_copy_and_noted() {
    let user = url().parse::<lapin::uri::AMQPUri>().unwrap().authority.userinfo.username;
    everywhere(async |rig, mode| {
        let (events, bystander) = (rig.name("events"), rig.name("bystander"));
        rig.declare(&bystander, Kind::Classic, []).await;
        rig.bind(&rig.queue, (&events, ExchangeKind::Direct), "work").await;
        rig.bind(&bystander, (&events, ExchangeKind::Direct), "also").await;
        // Kept on a retry, the second key would route a further copy straight to the work queue.
        let keys = AMQPValue::FieldArray(vec![text("also"), text(&rig.queue)].into());
        let sent = with_headers([("CC", keys.clone()), ("BCC", keys)])
            .with_expiration("600000".into())
            .with_user_id(user.as_str().into())
            .with_delivery_mode(1);
        rig.publish_to(&events, "work", "transient", sent).await;

        let script = Script::default();
        let copy = quarantined(&rig, mode, script.guard().retry(rig.quick_retries(3)), 1).await.remove(0);

        assert_eq!(script.attempts("transient"), [1, 2, 3]);
        assert_eq!(rig.depth(&bystander).await, 1);
        let properties = &copy.properties;
        assert_eq!(
            (properties.expiration(), properties.user_id(), properties.delivery_mode()),
            (&None, &Some(user.as_str().into()), &Some(2))
        );
        assert_eq!((header(properties, "CC"), header(properties, "BCC")), (None, None));
        assert_eq!(dlq(&copy, ["original-expiration", "original-user-id"]), ["600000", &user]);
        assert_ne!(dlq(&copy, ["original-cc"]), ["-"]);
    })
    .await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn headers_that_nearly_fill_a_frame_and_a_huge_error_are_cut_and_the_connection_lives() {
    everywhere(async |rig, mode| {
        let room = rig.connection.configuration().frame_max() as usize - 200;
        let one_large = with_headers([("large", text(&"é".repeat(room / 2))), ("small", text("kept"))]);
        let names: Vec<_> = (0..room / 1012).map(|n| format!("h{n:05}")).collect();
        let many = with_headers(names.iter().map(|name| (name.as_str(), text(&"x".repeat(1000)))));
        rig.publish_to("", &rig.queue, "transient large", one_large).await;
        rig.publish_to("", &rig.queue, "transient many", many).await;
        let wordy = format!("unknown {}", "語".repeat(100_000));
        rig.publish(&wordy).await;

        let script = Script::default();
        let copies = quarantined(&rig, mode, script.guard().retry(rig.quick_retries(3)), 3).await;

        for body in ["transient large", "transient many", &wordy] {
            assert_eq!(script.attempts(body), [1, 2, 3]);
            assert_eq!(dlq(with_body(&copies, body), ["cause", "original-queue"]), ["exhausted", &rig.queue]);
        }
        let large = with_body(&copies, "transient large");
        assert!(dlq(large, ["truncated"])[0].contains("large"));
        assert!(header(&large.properties, "large").unwrap().starts_with(&"é".repeat(room / 3)));
        assert_eq!(header(&large.properties, "small").unwrap(), "kept");
        assert!(dlq(with_body(&copies, "transient many"), ["truncated"])[0].contains("h00000"));
        let [reason] = dlq(with_body(&copies, &wordy), ["failure-reason"]);
        assert!(reason.chars().count() == 500 && reason.ends_with("語…"), "{reason}");
    })
    .await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn strings_that_lapin_reads_but_cannot_send_are_mended_in_a_copy() {
    everywhere(async |rig, mode| {
        let nested = table([(WITH_NUL, true.into())]).into();
        let sent = with_headers([(WITH_NUL, text("kept")), ("nested", nested)]).with_correlation_id(WITH_NUL.into());
        unparsable::send(&rig.url, &rig.queue, WITH_NUL, sent, b"transient").await.unwrap();

        let script = Script::default();
        let copy = quarantined(&rig, mode, script.guard().retry(rig.quick_retries(2)), 1).await.remove(0);

        let mended = "nul\u{fffd}nul";
        let keys: Vec<_> = script.calls("transient").iter().map(|call| call.routing_key().to_owned()).collect();
        assert_eq!(keys, ["nul\0nul"; 2]);
        assert_eq!((copy.routing_key.as_str(), copy.properties.correlation_id()), (mended, &Some(mended.into())));
        assert_eq!(header(&copy.properties, mended).unwrap(), "kept");
        assert_eq!(dlq(&copy, ["truncated"]), [format!("correlation_id, nested, {mended}")]);
    })
    .await;
}

#[derive(serde::Deserialize)]
#[expect(dead_code, reason = "only decoded")]
struct Order {
    lines: Vec<Line>,
    extra: Option<serde_json::Value>,
}

#[derive(serde::Deserialize)]
#[expect(dead_code, reason = "only decoded")]
struct Line {
    quantity: u32,
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn json_that_cannot_be_used_is_quarantined_at_once_with_the_place_of_the_fault() {
    everywhere(async |rig, mode| {
        let deep = format!(r#"{{"lines":[],"extra":{}{}}}"#, "[".repeat(5000), "]".repeat(5000));
        let large = format!("not even JSON {}", " ".repeat(20_000));
        let cases: [(&[u8], &str, &str); 6] = [
            (b"{\n\"lines\": [}", "non-retryable", "line 2 column 11"),
            (br#"{"lines":[{"quantity":1},{"quantity":"two"}]}"#, "non-retryable", "lines[1].quantity"),
            (br#"{"items":[]}"#, "non-retryable", "missing field `lines`"),
            (deep.as_bytes(), "non-retryable", "recursion limit"),
            (b"\x1f\x8b\x08\x00\x00\x00", "non-retryable", "declared as \"gzip\", but does not decompress"),
            (large.as_bytes(), "too-large", "20014 bytes, over the limit of 20000"),
        ];
        rig.publish("\u{feff}{\"lines\":[]}").await;
        for (body, ..) in cases {
            let encoding = if body[0] == 0x1f { "gzip" } else { "utf-8" };
            rig.publish_to("", &rig.queue, body, BasicProperties::default().with_content_encoding(encoding.into()))
                .await;
        }

        let guard = PoisonGuard::new(json(async |_: Order, _: Message| anyhow::Ok(()))).max_body_size(20_000);
        let running = rig.start(mode, guard);
        rig.wait_for_depth(&rig.dlq(), 6).await;
        let summary = running.stop().await;

        assert_eq!((summary.handled, summary.retried), (1, 0), "a byte-order mark is no fault");
        let copies = rig.drain(&rig.dlq()).await;
        for (body, cause, place) in cases {
            assert_eq!(dlq(with_body(&copies, body), ["cause", "attempts"]), [cause, "1"]);
            let [reason] = dlq(with_body(&copies, body), ["failure-reason"]);
            assert!(reason.contains(place), "{reason}");
        }
    })
    .await;
}
