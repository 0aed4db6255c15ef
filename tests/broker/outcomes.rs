//! Where each kind of message ends, and what its copy says.

use std::time::{Duration, SystemTime};

use lapin::{BasicProperties, ExchangeKind};
use lapin_poison_guard::Quarantine;

use crate::script::{Script, dlq, quarantined, with_body};
use crate::support::{Kind, everywhere, header, table, text};

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn healthy_flaky_and_poison_messages_each_end_in_the_right_place() {
    everywhere(async |rig, mode| {
        let (events, bystander) = (rig.name("events"), rig.name("bystander"));
        rig.declare(&bystander, Kind::Classic, []).await;
        for queue in [&rig.queue, &bystander] {
            rig.bind(queue, (&events, ExchangeKind::Topic), "order.*").await;
        }
        let verbs = ["good", "flaky", "transient", "unknown", "hang", "invalid", "panic-early", "panic", "panic-late"];
        for body in verbs.iter().map(|verb| format!("{verb:?}")).chain(["{malformed".into()]) {
            rig.publish_to(&events, "order.created", body, BasicProperties::default()).await;
        }

        let script = Script::default();
        let running =
            rig.start(mode, script.json_guard().retry(rig.quick_retries(3)).timeout(Duration::from_millis(200)));
        rig.wait_for_depth(&rig.dlq(), 8).await;
        script.wait_for("flaky", 3).await;
        let summary = running.stop().await;

        assert_eq!((summary.handled, summary.retried, summary.quarantined), (2, 8, 8), "{mode:?}");
        assert_eq!(script.attempts("good"), [1]);
        assert_eq!(script.attempts("flaky"), [1, 2, 3]);
        let copies = rig.drain(&rig.dlq()).await;
        assert_eq!(copies.len(), 8);
        let verdict = |body: &str| dlq(with_body(&copies, body), ["cause", "classification", "attempts"]);
        for (verb, attempts, cause, class) in [
            ("transient", 3, "exhausted", "transient"),
            ("unknown", 3, "exhausted", "unknown"),
            ("hang", 3, "exhausted", "transient"),
            ("invalid", 1, "non-retryable", "non-retryable"),
            ("panic-early", 1, "panic", "non-retryable"),
            ("panic", 1, "panic", "non-retryable"),
            ("panic-late", 1, "panic", "non-retryable"),
        ] {
            assert_eq!(script.attempts(verb), Vec::from_iter(1..=attempts), "{verb}");
            assert_eq!(verdict(&format!("{verb:?}")), [cause, class, &attempts.to_string()], "{verb}");
        }
        assert_eq!(verdict("{malformed"), ["non-retryable", "non-retryable", "1"]);
        assert_eq!(dlq(with_body(&copies, "\"panic-late\""), ["failure-reason"]), ["after an await"]);
        assert_eq!(dlq(with_body(&copies, "\"hang\""), ["exception-class"]), ["HandlerTimeout"]);

        for call in script.calls("flaky") {
            assert_eq!((call.exchange(), call.routing_key()), (events.as_str(), "order.created"));
        }
        assert_eq!(rig.depth(&bystander).await, 10, "another queue on the exchange sees no retry");
        for queue in [rig.queue.clone(), rig.name("retry.100ms"), rig.name("suspects")] {
            assert_eq!(rig.depth(&queue).await, 0, "{queue}");
        }
    })
    .await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_quarantined_copy_explains_itself_and_keeps_the_body_the_properties_and_the_trace() {
    const TRACE: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    everywhere(async |rig, mode| {
        let (events, began) = (rig.name("events"), now());
        rig.bind(&rig.queue, (&events, ExchangeKind::Fanout), "").await;
        let sent = BasicProperties::default()
            .with_content_type("text/plain".into())
            .with_content_encoding("identity".into())
            .with_correlation_id("conversation".into())
            .with_reply_to("answers".into())
            .with_message_id("order-1".into())
            .with_type("order".into())
            .with_app_id("shop".into())
            .with_priority(3)
            .with_timestamp(1_700_000_000)
            .with_delivery_mode(2)
            .with_headers(table([("traceparent", text(TRACE)), ("tenant", 42.into())]));
        let body = b"transient \xff\x00\xfe";
        rig.publish_to(&events, "order.created", body, sent.clone()).await;

        let script = Script::default();
        let guard = script
            .guard()
            .retry(rig.quick_retries(2).delays([Duration::from_secs(1)]))
            .quarantine(Quarantine::new().consumer_version("1.2.3").consumer_host("worker-7"));
        let copy = quarantined(&rig, mode, guard, 1).await.remove(0);

        assert_eq!((copy.data.as_slice(), copy.routing_key.as_str()), (&body[..], "order.created"));
        assert_eq!(copy.properties.clone().with_headers(sent.headers().clone().unwrap()), sent);
        assert_eq!(
            dlq(&copy, ["original-exchange", "original-routing-key", "original-queue"]),
            [&events, "order.created", &rig.queue]
        );
        assert_eq!(
            dlq(&copy, ["exception-class", "failure-reason", "attempts", "consumer-version", "consumer-host"]),
            ["io::ConnectionRefused", "cannot reach the warehouse: connection refused", "2", "1.2.3", "worker-7"]
        );
        let [detail, id] = dlq(&copy, ["failure-detail", "id"]);
        assert!(detail.contains("Caused by:"), "{detail}");
        assert_eq!(id.parse::<uuid::Uuid>().unwrap().get_version_num(), 7);
        let [first, last] = dlq(&copy, ["first-failure-at", "last-failure-at"]).map(|at| at.parse::<u64>().unwrap());
        assert!(began <= first && first < last && last <= now(), "{began} {first} {last}");

        let others = copy.properties.headers().as_ref().unwrap().inner().keys().map(|name| name.as_str());
        // RabbitMQ 3.13 adds a count of 0 to a message that is fetched.
        let others: Vec<_> = others.filter(|name| !name.starts_with("dlq-") && *name != "x-delivery-count").collect();
        assert_eq!(others, ["tenant", "traceparent"]);
        assert_eq!(dlq(&copy, ["truncated", "original-deaths", "original-expiration"]), ["-", "-", "-"]);
        assert_eq!(header(&copy.properties, "traceparent").unwrap(), TRACE);
        let calls = script.calls(&String::from_utf8_lossy(body));
        let seen: Vec<_> = calls.iter().map(|call| (call.header("traceparent"), call.idempotency_key())).collect();
        assert_eq!(seen, [(Some(TRACE), Some("order-1")); 2]);
    })
    .await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn drop_and_count_acks_what_has_no_attempt_left_and_declares_no_dlq() {
    everywhere(async |rig, mode| {
        for body in ["invalid", "invalid", "transient", "good"] {
            rig.publish(body).await;
        }
        let script = Script::default();
        let guard = script.guard().retry(rig.quick_retries(2)).quarantine(Quarantine::drop_and_count());
        let running = rig.start(mode, guard);
        script.wait_for("transient", 2).await;
        let summary = running.stop().await;

        assert_eq!((summary.handled, summary.retried, summary.dropped, summary.quarantined), (1, 1, 3, 0));
        let by_error = [("ShopError::NoSuchProduct".into(), 2), ("io::ConnectionRefused".into(), 1)];
        assert_eq!(summary.dropped_by_error, by_error.into());
        assert_eq!(rig.depth(&rig.queue).await, 0);
        assert_eq!(rig.inspect(&rig.dlq()).await, None);
    })
    .await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_backlog_of_good_and_bad_messages_is_settled_exactly_once_under_concurrency() {
    everywhere(async |rig, mode| {
        let bodies = (0..600).map(|n| format!("{} {n}", ["good", "good", "flaky", "invalid"][n % 4]));
        futures_util::future::join_all(bodies.clone().map(|body| rig.publish(body))).await;
        let script = Script::default();
        let running = rig.start(mode, script.guard().retry(rig.quick_retries(3)).concurrency(8));
        let attempts = |body: &str| if body.starts_with("flaky") { 3 } else { 1 };
        for body in bodies.clone() {
            script.wait_for(&body, attempts(&body)).await;
        }
        let summary = running.stop().await;

        assert_eq!((summary.handled, summary.retried, summary.quarantined), (450, 300, 150));
        for body in bodies {
            assert_eq!(script.attempts(&body), Vec::from_iter(1..=attempts(&body) as u32), "{body}");
        }
        assert_eq!((rig.depth(&rig.queue).await, rig.depth(&rig.dlq()).await), (0, 150));
    })
    .await;
}
