//! The span of each attempt, and what the logs say and leave out.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::sync::Once;
use std::time::Duration;

use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable};
use lapin_poison_guard::testing::FakeBroker;
use lapin_poison_guard::{Endpoint, Message, PoisonGuard, RetryPolicy, json};
use tracing_subscriber::fmt::format::FmtSpan;

use crate::settling::{guard, nack};
use crate::{AppError, failing, run, with_messages};

thread_local!(static LOG: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });

struct ThisThread;

impl io::Write for ThisThread {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LOG.with_borrow_mut(|log| log.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// What `work` logs at any level. The subscriber is global, since tracing caches who listens across threads.
async fn logs_of(work: impl Future) -> String {
    static SUBSCRIBER: Once = Once::new();
    SUBSCRIBER.call_once(|| {
        let all = tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE).with_span_events(FmtSpan::CLOSE);
        all.with_ansi(false).with_writer(|| ThisThread).init();
    });
    LOG.take();
    work.await;
    String::from_utf8(LOG.take()).unwrap()
}

fn lines_with<'a>(log: &'a str, text: &str) -> Vec<&'a str> {
    log.lines().filter(|line| line.contains(text)).collect()
}

#[tokio::test]
async fn each_attempt_runs_in_a_span_with_the_messaging_fields() {
    let (broker, mut headers) = (FakeBroker::new(), FieldTable::default());
    headers.insert("traceparent".into(), AMQPValue::LongString("00-abc-def-01".into()));
    let properties = BasicProperties::default().with_message_id("m1".into()).with_correlation_id("c1".into());
    broker.publish_with("orders", "order.created", properties.with_headers(headers), "12345");
    let guard = PoisonGuard::new(async |message: Message| {
        tracing::info!("in the handler");
        if message.attempt() == 1 { Err(AppError::Closed) } else { Ok(()) }
    });
    let log = logs_of(broker.run_until_idle(guard, "orders")).await;

    let [_, second] = lines_with(&log, "in the handler")[..] else { panic!("{log}") };
    for field in [
        "process{otel.name=process orders otel.kind=\"consumer\"",
        "messaging.system=\"rabbitmq\"",
        "messaging.destination.name=\"order.created:orders\"",
        "messaging.destination.template=\"orders\"",
        "messaging.rabbitmq.destination.routing_key=\"order.created\"",
        "messaging.message.id=\"m1\"",
        "messaging.message.conversation_id=\"c1\"",
        "messaging.message.body.size=5",
        "traceparent=\"00-abc-def-01\"",
        "attempt=2",
    ] {
        assert!(second.contains(field), "{field} is not in {second}");
    }
    let [failed] = lines_with(&log, "otel.status_code=\"error\" error.type=\"AppError::Closed\"")[..] else {
        panic!("{log}")
    };
    assert!(failed.contains("attempt=1"), "{failed}");
    assert_eq!(lines_with(&log, "poison messages go to queue \"orders.dlq\"").len(), 1);
}

#[tokio::test]
async fn logs_quote_nothing_of_a_body_that_does_not_decode() {
    type Stock = HashMap<String, u32>;
    let check = |stock: &Stock| Err(format!("{stock:?} is too little"));
    let decoding = PoisonGuard::new(json(async |_: Stock, _: Message| anyhow::Ok(())).validate(check));
    let by_hand = PoisonGuard::new(async |message: Message| {
        tracing::info!(?message, "received");
        anyhow::Context::context(serde_json::from_slice::<Stock>(message.body()).map(drop), "reading the stock")
    });
    let bodies = [r#"{"secret": "secret"}"#, r#"{"secret": 1}"#, "secret"];
    for (guard, bodies) in [(decoding, &bodies[..]), (by_hand, &bodies[..1])] {
        let log = logs_of(async {
            let report = run(guard, bodies).await;
            assert!(report.quarantined[0].failure.reason.contains("secret"), "the DLQ has the whole reason");
        })
        .await;
        assert_eq!(lines_with(&log, "message quarantined").len(), bodies.len(), "{log}");
        assert!(log.contains("line 1 column 19") && !log.contains("secret"), "{log}");
    }
}

#[tokio::test(start_paused = true)]
async fn no_log_error_or_debug_form_shows_a_password() {
    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    for (uri, says) in [
        (format!("amqp://app:hunter2@{closed}/shop"), "check that the broker is running"),
        ("amqp://app:hunter2@[/shop".into(), "percent-encoded"),
        ("hunter2:hunter2".into(), "percent-encoded"),
    ] {
        let log = logs_of(async {
            let error = failing(|| AppError::Closed).consume(&uri, "orders").await.unwrap_err();
            tracing::info!("{error} {error:?} {:?}", Endpoint::new(&uri));
        })
        .await;
        assert!(log.contains(says) && !log.contains("hunter2"), "{log}");
    }
}

#[tokio::test(start_paused = true)]
async fn repeats_of_one_failure_are_sampled_and_counted_and_hide_no_other() {
    let guard = PoisonGuard::new(json(async |pause: u64, _: Message| {
        tokio::time::sleep(Duration::from_secs(pause)).await;
        Err(if pause == 1 { AppError::OutOfStock(1) } else { AppError::Closed })
    }));
    let bodies: Vec<_> = std::iter::repeat_n("0", 500).chain(["1", "60"]).collect();
    let log = logs_of(run(guard.retry(RetryPolicy::new().max_attempts(1)), &bodies)).await;

    let [first, other, later] = lines_with(&log, "message quarantined")[..] else { panic!("{log}") };
    assert!(first.contains("AppError::Closed") && first.contains("repeats=0"), "{first}");
    assert!(other.contains("AppError::OutOfStock"), "{other}");
    assert!(later.contains("AppError::Closed") && later.contains("repeats=499"), "{later}");
}

#[tokio::test]
async fn text_from_a_message_cannot_forge_a_log_line_or_reach_the_terminal() {
    let (broker, forged) = (FakeBroker::new(), "x\nFORGED \x1b[2J");
    broker.publish_with("orders", forged, BasicProperties::default().with_message_id(forged.into()), forged);
    let guard = PoisonGuard::new(async |message: Message| anyhow::bail!("{}", str::from_utf8(message.body())?));
    let log = logs_of(broker.run_until_idle(guard, "orders")).await;
    assert!(log.contains("FORGED") && !log.contains("\nFORGED") && !log.contains('\x1b'), "{log}");
}

#[tokio::test(start_paused = true)]
async fn the_breaker_says_when_it_opens_and_closes_and_counts_no_bad_input() {
    for (body, lines) in [("flaky", 1), ("bad", 0)] {
        let log = logs_of(run(guard().breaker(2), &[body; 3])).await;
        let said = ["slowing to one a second", "back to full speed"].map(|text| lines_with(&log, text).len());
        assert_eq!(said, [lines; 2], "{log}");
    }
}

#[tokio::test(start_paused = true)]
async fn each_refusal_of_a_copy_is_logged_with_its_destination() {
    let broker = with_messages(&["bad"]);
    nack(&broker, 3);
    let log = logs_of(broker.run_until_idle(guard(), "orders")).await;
    assert_eq!(lines_with(&log, r#"a copy for queue "orders.dlq" was not stored"#).len(), 3, "{log}");
}

#[tokio::test(start_paused = true)]
async fn a_redaction_comes_before_headers_logs_and_events_and_withholds_all_if_it_panics() {
    let (broker, (sender, events)) = (with_messages(&["error", "panic", "key", "worse"]), flume::unbounded());
    let leaky = PoisonGuard::new(async |message: Message| match message.body() {
        b"panic" => panic!("card 4111"),
        b"worse" => anyhow::bail!("card 4111 is stolen"),
        _ => Err::<(), _>(anyhow::anyhow!("card 4111").context("cannot charge")),
    });
    let key = |message: &Message| (message.body() == b"key").then(|| panic!("card 4111"));
    let guard = leaky.ordered_by(key, lapin_poison_guard::OnPoison::Skip).retry(RetryPolicy::new().max_attempts(2));
    let guard =
        guard.on_event(async move |event| sender.send(format!("{:?}", event.failure)).unwrap()).redact(|text| {
            assert!(!text.contains("stolen"));
            text.replace("4111", "####")
        });
    let log = logs_of(broker.run_until_idle(guard, "orders")).await;

    let headers = broker.messages("orders.dlq").into_iter().map(|copy| {
        ["dlq-failure-reason", "dlq-failure-detail"]
            .map(|name| copy.header(name).unwrap().lines().take(5).collect::<String>())
            .concat()
    });
    let texts: Vec<_> =
        headers.chain(events.drain()).chain(lines_with(&log, "reason=").into_iter().map(Into::into)).collect();
    assert!(texts.len() > 10, "{texts:?}");
    for text in texts {
        assert!(!text.contains("card 4111") && (text.contains("card ####") || text.contains("withheld")), "{text}");
    }
}

#[tokio::test(start_paused = true)]
async fn isolation_says_once_that_it_starts_and_once_that_it_has_ended() {
    let broker = with_messages(&["good", "good"]);
    (0..2).for_each(|_| broker.look("orders", lapin_poison_guard::testing::Requeue::Close));
    let log = logs_of(broker.run_until_idle(guard(), "orders")).await;
    let [start, end] = lines_with(&log, "isolati")[..] else { panic!("{log}") };
    assert!(start.contains("WARN") && start.contains("isolating") && end.contains("isolation has ended"), "{log}");
}
