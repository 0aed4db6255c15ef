//! The recipes of docs/recipes that publish, or that shape a whole run.

#[path = "../../docs/recipes/publish.rs"]
mod publish;
#[path = "../../docs/recipes/rate_limit.rs"]
mod rate_limit;
#[path = "../../docs/recipes/rpc.rs"]
mod rpc;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use lapin::{BasicProperties, ExchangeKind};
use lapin_poison_guard::testing::FakeBroker;
use lapin_poison_guard::{Message, PoisonGuard};
use tokio::time::Instant;

use crate::script::{Script, dlq, quarantined};
use crate::support::{Kind, Mode, Rig};

#[tokio::test(start_paused = true)]
async fn a_rate_limit_spaces_concurrent_handlers_also_after_a_quiet_spell() {
    let (broker, limit) = (FakeBroker::new(), rate_limit::RateLimit::per_second(10));
    (0..20).for_each(|_| broker.publish("orders", ""));
    tokio::time::sleep(Duration::from_secs(5)).await;
    let calls = Arc::new(Mutex::new(Vec::new()));
    let seen = calls.clone();
    let guard = PoisonGuard::new(move |_: Message| async move {
        limit.wait().await;
        seen.lock().unwrap().push(Instant::now());
        anyhow::Ok(())
    });
    broker.run_until_idle(guard.concurrency(8), "orders").await.unwrap();
    let gaps: Vec<_> = calls.lock().unwrap().windows(2).map(|pair| pair[1] - pair[0]).collect();
    assert_eq!(gaps, [Duration::from_millis(100); 19]);
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_message_is_handled_only_if_a_queue_took_what_its_handler_published() {
    let rig = Rig::new(Kind::Quorum).await;
    let (events, publisher) = (rig.name("events"), publish::Publisher::new(&rig.url));
    rig.declare(&events, Kind::Quorum, []).await;
    rig.bind(&events, (&events, ExchangeKind::Direct), "shipped").await;
    for key in ["unbound", "shipped"] {
        rig.publish_to("", &rig.queue, key, BasicProperties::default().with_message_id("7".into())).await;
    }
    let exchange = events.clone();
    let guard = PoisonGuard::new(move |message: Message| async move {
        publisher.follow_up(&message, &exchange, str::from_utf8(message.body())?, b"").await
    });
    let copy = quarantined(&rig, Mode::Consume, guard.retry(rig.quick_retries(2)), 1).await.remove(0);
    assert_eq!((&copy.data[..], dlq(&copy, ["classification"])), (&b"unbound"[..], ["transient".into()]));
    let ids: Vec<_> = rig.drain(&events).await.iter().map(|event| event.properties.message_id().clone()).collect();
    assert_eq!(ids, [Some("7/shipped".into())]);
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_caller_is_answered_once_when_its_request_is_quarantined_and_not_on_a_retry() {
    let rig = Rig::new(Kind::Quorum).await;
    let (replies, publisher) = (rig.name("replies"), publish::Publisher::new(&rig.url));
    rig.declare(&replies, Kind::Classic, []).await;
    let request = BasicProperties::default().with_reply_to(replies.as_str().into()).with_correlation_id("7".into());
    rig.publish_to("", &rig.queue, "transient", request).await;
    let guard = Script::default().guard().retry(rig.quick_retries(3));
    let running = rig.start(Mode::Consume, guard.on_event(move |event| rpc::answer_failure(publisher, event)));
    rig.wait_for_depth(&rig.dlq(), 1).await;
    rig.wait_for_depth(&replies, 1).await;
    running.stop().await;
    let [reply] = &rig.drain(&replies).await[..] else { panic!("there is more than one reply") };
    assert_eq!(
        (reply.properties.correlation_id(), &reply.data[..]),
        (&Some("7".into()), &b"io::ConnectionRefused"[..])
    );
}
