use lapin_poison_guard::dlq::{Error, Filter};
use lapin_poison_guard::testing::QueueType;
use lapin_poison_guard::{Message, PoisonGuard};
use serde_json::json;

use crate::support::url;
use crate::unparsable::{self, Flaw};
use crate::world::{EPOCH, World, body, class, id, numbers};

on_both! {
    a_hundred_listings_leave_the_same_messages_in_the_same_order,
    a_queue_of_large_bodies_is_read_in_many_windows_and_keeps_its_order,
    each_filter_selects_its_messages,
    stats_group_by_class_cause_and_version_and_count_arrivals,
    a_queue_that_may_have_a_delivery_limit_is_not_looked_at_unless_allowed,
    a_work_queue_named_in_place_of_its_dlq_is_not_looked_at,
}

async fn a_hundred_listings_leave_the_same_messages_in_the_same_order(world: World) {
    // Enough for three windows.
    let dlq = world.with_failures(600).await;
    for look in 0..100 {
        let limit = if look % 2 == 0 { 600 } else { 3 };
        let mut bodies = Vec::new();
        let filter = Filter::default().limit(limit);
        let view = dlq.browse(&filter, |entry| bodies.push(body(&entry))).await.unwrap();
        assert_eq!((view.seen, view.complete), (600, true), "look {look}");
        assert_eq!(bodies, numbers(0..limit), "look {look}");
    }
    assert_eq!(world.depth(&world.dlq).await, 600);
}

async fn a_queue_of_large_bodies_is_read_in_many_windows_and_keeps_its_order(world: World) {
    let dlq = world.with_failures(1).await;
    let padding = " ".repeat(1 << 20);
    for number in 1..120 {
        world.publish(&world.dlq, json!({ "dlq-id": id(number) }), &padding).await;
    }
    for _look in 0..2 {
        let mut ids = Vec::new();
        assert!(dlq.browse(&Filter::default(), |entry| ids.push(entry.id)).await.unwrap().complete);
        assert_eq!(ids, Vec::from_iter((0..120).map(id)));
    }
}

async fn each_filter_selects_its_messages(world: World) {
    let dlq = world.with_failures(12).await;
    let all = Filter::default;
    let cases: [(Filter, &[u64]); 15] = [
        (all().ids([id(3), id(9), id(99)]), &[3, 9]),
        (class("Odd").limit(2), &[1, 3]),
        (class("odd"), &[]),
        (class("Even").cause("exhausted"), &[0, 2]),
        (all().consumer_version("1.1"), &[8, 9, 10, 11]),
        (all().since(EPOCH + 120).until(EPOCH + 240), &[2, 3]),
        (all().routing_key("order.1"), &[1, 4, 7, 10]),
        (all().correlation_id("c1"), &[1]),
        (all().header("tenant", Some("2")), &[2, 7]),
        (all().header("tenant", None).limit(1), &[0]),
        (all().header("absent", None), &[]),
        (all().reason("r 1"), &[1, 10, 11]),
        (all().reason("order .*"), &[]),
        (all().body("0").queue(&world.queue), &[0, 10]),
        (all().queue("another"), &[]),
    ];
    for (filter, expected) in cases {
        let mut bodies = Vec::new();
        dlq.browse(&filter, |entry| bodies.push(body(&entry))).await.unwrap();
        assert_eq!(bodies, numbers(expected.iter().copied()), "{filter:?}");
    }
}

async fn stats_group_by_class_cause_and_version_and_count_arrivals(world: World) {
    let stats = world.with_failures(15).await.stats(&Filter::default()).await.unwrap();
    assert_eq!(stats.groups().iter().map(|group| group.count).collect::<Vec<_>>(), [4, 3, 2, 2, 2, 2]);
    let largest = json!({
        "count": 4, "class": "Even", "cause": "panic", "consumer_version": "1.1",
        "first_seen": EPOCH + 8 * 60, "last_seen": EPOCH + 14 * 60, "sample_reason": "order 8 failed",
    });
    assert_eq!(json!(stats.groups()[0]), largest);
    assert_eq!(json!(stats.arrivals(2)), json!({ "start": EPOCH, "step": 600, "counts": [10, 5] }));
}

async fn a_work_queue_named_in_place_of_its_dlq_is_not_looked_at(world: World) {
    world.declare(&world.queue, QueueType::Classic).await;
    let (started, wait) = tokio::sync::oneshot::channel();
    let guard = PoisonGuard::new(async |_: Message| anyhow::Ok(())).shutdown_on(async { _ = wait.await });
    let once_it_has_run = async {
        world.publish(&world.queue, json!({}), "first").await;
        world.wait_for(&world.queue, |depth| depth == 0).await;
        started.send(()).unwrap();
    };
    tokio::join!(guard.consume(world.endpoint(), &world.queue), once_it_has_run).0.unwrap();

    let error = world.open(&world.queue).await.stats(&Filter::default()).await.unwrap_err();
    assert!(matches!(error, Error::WorkQueue(_)) && error.to_string().contains(&world.dlq), "{error}");
}

async fn a_queue_that_may_have_a_delivery_limit_is_not_looked_at_unless_allowed(world: World) {
    let (all, dlq) = (Filter::default(), world.open(&world.dlq).await);
    assert!(matches!(dlq.stats(&all).await, Err(Error::NoQueue(_))));
    // It has the name of a guard's DLQ, but the broker's default limit.
    world.declare(&world.dlq, QueueType::Quorum).await;
    world.publish(&world.dlq, json!({}), "precious").await;
    for _ in 0..25 {
        assert!(matches!(dlq.stats(&all).await, Err(Error::UnknownLimit(_))));
    }
    let mut counts = Vec::new();
    let dlq = dlq.risk_delivery_limit(true);
    let count = |entry: &lapin_poison_guard::dlq::Entry| {
        entry.properties().headers().as_ref().is_some_and(|headers| headers.contains_key("x-delivery-count"))
    };
    dlq.browse(&all, |entry| counts.push(count(&entry))).await.unwrap();
    assert_eq!(counts, [false], "the refused looks used no delivery");
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_view_says_when_another_reader_holds_messages() {
    let world = World::real().await;
    let dlq = world.with_failures(5).await;
    world.declare(&world.other, QueueType::Classic).await;
    world.publish(&world.other, json!({}), "held").await;
    let channel = world.new_channel().await;
    channel.basic_get(world.dlq.as_str().into(), Default::default()).await.unwrap().unwrap();
    let _consumer =
        channel.basic_consume(world.other.as_str().into(), "".into(), Default::default(), Default::default()).await;
    world.wait_for(&world.other, |depth| depth == 0).await;

    let view = dlq.browse(&Filter::default(), drop).await.unwrap();
    assert_eq!((view.seen, view.complete), (4, false));
    let error = world.open(&world.other).await.browse(&Filter::default(), drop).await.unwrap_err();
    assert!(matches!(error, Error::Consumed(_)), "{error}");
    let view = world.open(&world.other).await.risk_delivery_limit(true).browse(&Filter::default(), drop).await.unwrap();
    assert_eq!((view.seen, view.complete), (0, false));
    channel.close(200, "OK".into()).await.unwrap();
    assert_eq!(world.entries(&world.dlq).await.len(), 5);
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_message_that_lapin_cannot_parse_hides_no_other_and_can_be_discarded_by_id() {
    let world = World::real().await;
    let dlq = world.with_failures(1).await;
    for flaw in Flaw::ALL {
        unparsable::publish(&url(), &world.dlq, flaw, b"flawed").await.unwrap();
    }
    world.publish(&world.dlq, json!({}), "last").await;
    let entries = world.entries(&world.dlq).await;
    assert_eq!(entries.iter().map(body).collect::<Vec<_>>(), ["0", "flawed", "flawed", "flawed", "flawed", "last"]);
    assert!(entries[1].reason.as_ref().unwrap().contains("correlation_id"));

    let plan = dlq.plan(Filter::default().ids(entries[1..5].iter().map(|entry| entry.id)));
    assert_eq!(dlq.discard(plan.await.unwrap(), "").await.unwrap().changed, 4);
    assert_eq!(world.bodies(&world.dlq).await, ["0", "last"]);
}
