//! DLQs that the broker or another library filled.

use lapin::ExchangeKind;
use lapin::options::BasicRejectOptions;
use lapin_poison_guard::dlq::{Entry, Filter, Replay, parse_time};
use lapin_poison_guard::testing::QueueType;
use serde_json::{Value, json};

use crate::world::{EPOCH, World};

on_both! {
    each_library_s_failure_is_read_and_survives_adoption_and_a_replay_starts_afresh,
    a_message_with_no_id_keeps_the_one_it_is_given,
}

fn facts(entry: &Entry) -> Value {
    json!([entry.cause, entry.error_name, entry.reason, entry.queue, entry.failed_at, entry.attempts])
}

async fn each_library_s_failure_is_read_and_survives_adoption_and_a_replay_starts_afresh(world: World) {
    let queue = &world.queue;
    let cases = [
        (
            json!({
                "NServiceBus.ExceptionInfo.ExceptionType": "System.Boom", "NServiceBus.ExceptionInfo.Message": "why",
                "NServiceBus.FailedQ": queue, "NServiceBus.TimeOfFailure": "2026-03-01 00:00:01:123456 Z",
                "x-death": [{ "queue": "nsb.v2.delay-level-03", "reason": "expired", "count": 1 }],
            }),
            json!(["nservicebus", "System.Boom", "why", queue, EPOCH + 1, null]),
        ),
        (
            json!({
                "MT-Fault-ExceptionType": "System.Boom", "MT-Fault-Message": "why", "MT-Fault-RetryCount": 2,
                "MT-Fault-InputAddress": format!("rabbitmq://host/vhost/{queue}?bind=true"), "MT-Redelivery-Count": 1,
                "MT-Fault-Timestamp": "2026-03-01T00:00:02.1234567Z",
            }),
            json!(["masstransit", "System.Boom", "why", queue, EPOCH + 2, 3]),
        ),
        (
            json!({
                "x-exception-stacktrace":
                    "org.springframework.amqp.rabbit.support.ListenerExecutionFailedException: Listener threw\n\tat a.B\n\
                     Caused by: java.lang.Boom: order 7\n\tat a.B.c(B.java:1)\nCaused by: java.io.Root",
                "x-exception-message": "why",
                "x-original-exchange": "shop", "x-original-routingKey": "order.created",
            }),
            json!(["spring", "java.lang.Boom", "why", null, null, null]),
        ),
        (
            json!({ "rbs2-error-details": "why", "rbs2-source-queue": queue }),
            json!(["rebus", null, "why", queue, null, null]),
        ),
        (
            json!({
                "exception-type": "System.Boom", "exception-message": "why", "attempts": "3",
                "original-destination": format!("rabbitmq://queue/{queue}"),
                "failed-at": ((EPOCH + 3) * 1000 + 999).to_string(),
            }),
            json!(["wolverine", "System.Boom", "why", queue, EPOCH + 3, 3]),
        ),
        (
            json!({ "rascal": {
                "error": { "message": "why" }, "originalQueue": queue, "originalExchange": "shop",
                "originalRoutingKey": "order.created",
            }}),
            json!(["rascal", null, "why", queue, null, null]),
        ),
    ];
    for name in [queue, &world.other] {
        world.declare(name, QueueType::Classic).await;
    }
    for (headers, _) in &cases {
        world.publish(&world.other, headers.clone(), "").await;
    }
    let before = world.entries(&world.other).await;
    assert_eq!(Vec::from_iter(before.iter().map(facts)), Vec::from_iter(cases.into_iter().map(|case| case.1)));
    assert_eq!([&before[2].routing_key, &before[5].routing_key], ["order.created"; 2]);

    let dlq = world.open(&world.dlq).await;
    dlq.adopt(&world.other, &Filter::default(), "").await.unwrap();
    assert_eq!(json!(world.entries(&world.dlq).await), json!(before));

    let replay = Replay::default().to(queue.clone());
    assert_eq!(dlq.replay(dlq.plan(Filter::default()).await.unwrap(), &replay, "").await.unwrap().changed, 6);
    for entry in world.entries(queue).await {
        let headers = entry.to_json()["headers"].take();
        let mut names = headers.as_object().unwrap().keys();
        assert!(names.all(|name| name.starts_with("dlq-") || name.starts_with("x-original-")), "{headers}");
    }
}

async fn a_message_with_no_id_keeps_the_one_it_is_given(world: World) {
    world.declare(&world.other, QueueType::Quorum).await;
    for body in ["twin", "twin", "single"] {
        world.publish(&world.other, json!({}), body).await;
    }
    let (dlq, mut ids) = (world.open(&world.other).await.risk_delivery_limit(true), Vec::new());
    for _look in 0..2 {
        dlq.browse(&Filter::default(), |entry| ids.push(entry.id)).await.unwrap();
    }
    assert!(ids[..3] == ids[3..] && ids[0] != ids[2], "{ids:?}");
    let one_twin = dlq.plan(Filter::id(ids[0]).limit(1)).await.unwrap();
    assert_eq!(dlq.discard(one_twin, "").await.unwrap().changed, 1);
    dlq.edit(&dlq.find(ids[2]).await.unwrap(), b"edited".into(), "").await.unwrap();
    assert_eq!(dlq.find(ids[2]).await.unwrap().body(), b"edited");
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn what_the_broker_dead_lettered_goes_back_to_its_queue_and_to_no_other_subscriber() {
    let world = World::real().await;
    let (channel, shop) = (world.channel(), || format!("{}.shop", world.queue).into());
    world
        .declare_with(&world.queue, json!({ "x-dead-letter-exchange": "", "x-dead-letter-routing-key": world.dlq }))
        .await;
    world.declare(&world.dlq, QueueType::Classic).await;
    world.declare(&world.other, QueueType::Classic).await;
    channel.exchange_declare(shop(), ExchangeKind::Fanout, Default::default(), Default::default()).await.unwrap();
    for queue in [&world.queue, &world.other] {
        channel
            .queue_bind(queue.as_str().into(), shop(), "".into(), Default::default(), Default::default())
            .await
            .unwrap();
    }
    // Left by the guard of a queue upstream.
    let stale = crate::world::table(&json!({ "dlq-original-queue": world.other, "dlq-original-routing-key": "old" }));
    let properties = lapin::BasicProperties::default().with_headers(stale);
    channel
        .basic_publish(shop(), "order.created".into(), Default::default(), b"x", properties)
        .await
        .unwrap()
        .await
        .unwrap();

    let dlq = world.open(&world.dlq).await;
    for replays in 0..2 {
        let delivery = channel.basic_get(world.queue.as_str().into(), Default::default()).await.unwrap().unwrap();
        delivery.reject(BasicRejectOptions { requeue: false }).await.unwrap();
        world.wait_for(&world.dlq, |depth| depth == 1).await;
        let entry = world.entries(&world.dlq).await.remove(0);
        assert_eq!(json!([entry.cause, entry.queue, entry.attempts]), json!(["rejected", world.queue, 1]));
        assert_eq!((entry.routing_key.as_str(), entry.replays), ("order.created", replays));
        assert!(entry.failed_at.is_some() && entry.exchange.ends_with(".shop"));
        dlq.replay(dlq.plan(Filter::default()).await.unwrap(), &Replay::default(), "").await.unwrap();
    }
    assert_eq!((world.depth(&world.queue).await, world.depth(&world.other).await), (1, 1));
}

#[test]
fn times_are_read_in_their_usual_spellings_and_never_guessed() {
    for text in ["2026-03-01", "2026-03-01 00:00", "2026-03-01T01:30+01:30", "2026-02-28 19:00:00.5 -0500"] {
        assert_eq!(parse_time(text), Some(EPOCH), "{text}");
    }
    for text in
        ["", "03/01/2026", "2026-02-30", "2026-03-01 00:00 CET", "2026-03-01T00:00:0é", "1970-01-01 00:00+01:00"]
    {
        assert_eq!(parse_time(text), None, "{text}");
    }
}
