use std::collections::BTreeSet;
use std::num::NonZeroU32;
use std::time::Duration;

use lapin_poison_guard::dlq::{Entry, Error, Filter, Halt, Replay};
use lapin_poison_guard::testing::{Fault, QueueType};
use serde_json::json;
use tokio::time::Instant;

use crate::support::header;
use crate::world::{World, body, class, id, numbers};

on_both! {
    a_replay_moves_the_selected_messages_in_order_with_their_route_and_no_diagnostics,
    a_change_touches_only_what_its_plan_saw,
    two_operators_at_once_replay_each_message_once,
    a_rate_spreads_a_replay_out,
    canaries_that_nobody_takes_stop_the_replay,
    a_message_with_no_queue_to_go_to_stops_a_replay_before_it_starts,
    an_edit_keeps_the_id_and_the_first_body_stays_recoverable,
    the_audit_trail_tells_who_did_what_and_why,
    discarding_a_message_that_holds_up_a_key_tells_its_queue,
    adopting_moves_messages_without_a_look,
    a_change_of_all_reads_the_queue_once_and_leaves_what_has_no_route,
}

async fn a_replay_moves_the_selected_messages_in_order_with_their_route_and_no_diagnostics(world: World) {
    let spent = |number| {
        let mut line = world.failure(number);
        for name in ["x-retry-count", "dlq-wait-ms", "dlq-pending", "dlq-repaired", "dlq-replays"] {
            line["headers"][name] = 2.into();
        }
        line
    };
    let dlq = world.with((0..3000).map(spent)).await;
    let outcome = dlq.replay(dlq.plan(class("Odd")).await.unwrap(), &Replay::default(), "").await.unwrap();
    assert_eq!((outcome.changed, outcome.skipped), (1500, 0));
    assert_eq!(world.bodies(&world.dlq).await, numbers((0..3000).step_by(2)));
    let replayed = world.entries(&world.queue).await;
    assert_eq!(replayed.iter().map(body).collect::<Vec<_>>(), numbers((1..3000).step_by(2)));
    let action = dlq.audit(&Filter::default()).await.unwrap().pop().unwrap();
    let headers = json!({
        "dlq-original-queue": world.queue, "dlq-original-exchange": "shop", "dlq-original-routing-key": "order.1",
        "dlq-replays": 3, "dlq-replay-id": action.id, "tenant": { "$i32": 1 },
    });
    assert_eq!(replayed[0].to_json()["headers"], headers);
    assert_eq!(action.messages.len(), 1500);
}

async fn a_change_touches_only_what_its_plan_saw(world: World) {
    let dlq = world.with_failures(4).await;
    let plan = dlq.plan(Filter::default()).await.unwrap();
    assert_eq!(world.depth(&world.dlq).await, 4, "a plan holds nothing");
    world.with([world.failure(4)]).await;
    dlq.discard(dlq.plan(Filter::id(id(0))).await.unwrap(), "").await.unwrap();
    let outcome = dlq.discard(plan, "").await.unwrap();
    assert_eq!((outcome.changed, outcome.skipped), (3, 1));
    assert_eq!(world.bodies(&world.dlq).await, ["4"]);
}

async fn two_operators_at_once_replay_each_message_once(world: World) {
    let (first, second) = (world.with_failures(1000).await, world.open(&world.dlq).await);
    let plans = (first.plan(Filter::default()).await.unwrap(), second.plan(Filter::default()).await.unwrap());
    let replay = Replay::default();
    // A task shows that the future is `Send`.
    let task = tokio::spawn(async move { second.replay(plans.1, &Replay::default(), "").await });
    let (one, other) = (first.replay(plans.0, &replay, "").await.unwrap(), task.await.unwrap().unwrap());
    assert_eq!(one.changed + other.changed, 1000);
    let bodies = world.bodies(&world.queue).await;
    assert_eq!((bodies.len(), BTreeSet::from_iter(&bodies).len()), (1000, 1000));
    assert_eq!(world.depth(&world.dlq).await, 0);
}

async fn a_rate_spreads_a_replay_out(world: World) {
    let dlq = world.with_failures(22).await;
    let (plan, start) = (dlq.plan(Filter::default()).await.unwrap(), Instant::now());
    dlq.replay(plan, &Replay::default().rate(NonZeroU32::new(20).unwrap()), "").await.unwrap();
    assert!(start.elapsed() >= Duration::from_secs(1));
    assert_eq!(world.bodies(&world.queue).await, numbers(0..22));
}

#[tokio::test(start_paused = true)]
async fn a_slow_replay_lets_go_of_the_queue_now_and_then_and_still_ends() {
    let world = World::fake();
    let dlq = world.with_failures(600).await;
    let (plan, start) = (dlq.plan(class("Odd")).await.unwrap(), Instant::now());
    let outcome = dlq.replay(plan, &Replay::default().rate(NonZeroU32::new(1).unwrap()), "").await.unwrap();
    assert!(outcome.changed == 300 && start.elapsed() >= Duration::from_secs(299));
    let kept = world.entries(&world.dlq).await.remove(0);
    let looks = kept.properties().headers().as_ref().unwrap().inner()["x-delivery-count"].as_long_long_int();
    assert_eq!(looks, Some(4), "the plan, and three passes");
}

pub fn canary(count: u32, watch: Duration) -> Replay {
    Replay::default().canary(NonZeroU32::new(count).unwrap(), watch)
}

async fn canaries_that_nobody_takes_stop_the_replay(world: World) {
    let dlq = world.with_failures(10).await;
    let plan = dlq.plan(Filter::default()).await.unwrap();
    let outcome = dlq.replay(plan, &canary(2, Duration::from_millis(100)), "").await.unwrap();
    assert_eq!((outcome.changed, outcome.skipped, outcome.halt), (2, 8, Some(Halt::NotTaken(world.queue.clone()))));
    assert_eq!(world.bodies(&world.dlq).await, numbers(2..10));
}

async fn a_message_with_no_queue_to_go_to_stops_a_replay_before_it_starts(world: World) {
    let dlq = world.with([world.failure(0), json!({ "body": "bare" })]).await;
    let to = |queue: &str| Replay::default().to(queue);
    for replay in [Replay::default(), to(&world.other), to(&world.dlq)] {
        let result = dlq.replay(dlq.plan(Filter::default()).await.unwrap(), &replay, "").await;
        assert!(matches!(result, Err(Error::NoRoute(_))), "{result:?}");
        assert_eq!(world.bodies(&world.dlq).await, ["0", "bare"]);
    }
    dlq.replay(dlq.plan(Filter::default()).await.unwrap(), &to(&world.queue), "").await.unwrap();
    assert_eq!(world.bodies(&world.queue).await, ["0", "bare"]);
}

#[tokio::test(start_paused = true)]
async fn no_fault_at_any_point_of_a_replay_loses_a_message_or_sends_one_unaudited() {
    for fault in [Fault::Nack, Fault::Return, Fault::LosePublish, Fault::LoseConfirm, Fault::LoseAck] {
        for step in 0..4 {
            let world = World::fake();
            let dlq = world.with_failures(6).await;
            let plan = dlq.plan(Filter::default()).await.unwrap();
            let slowly = Replay::default().rate(NonZeroU32::new(20).unwrap());
            let strike = async {
                tokio::time::sleep(Duration::from_millis(step * 100).saturating_sub(Duration::from_millis(50))).await;
                world.fake.fail_next(fault);
            };
            let ((), result) = tokio::join!(biased; strike, dlq.replay(plan, &slowly, ""));
            assert_eq!(result.is_ok(), step == 3, "{fault:?} at {step}");
            drop(dlq);
            let [sent, kept] = [&world.queue, &world.dlq].map(|queue| world.fake.messages(queue));
            let bodies: BTreeSet<_> = sent.iter().chain(&kept).map(|message| message.body()).collect();
            assert_eq!(bodies.len(), 6, "{fault:?} at {step}");
            if step == 3 {
                // The fault came too late, and would strike the reading of the trail.
                continue;
            }
            // The trail claims no message that was not sent, and names each that was.
            let action = world.open(&world.dlq).await.audit(&Filter::default()).await.unwrap().pop().unwrap();
            let sent: Vec<_> =
                world.entries(&world.queue).await.iter().map(|it| id(body(it).parse().unwrap())).collect();
            let named = [&action.messages[..], &action.unconfirmed].concat();
            if action.action.to_string() == "replay" {
                assert!(action.messages.iter().all(|id| sent.contains(id)), "{fault:?} at {step}: {action:?}");
                assert!(sent.iter().all(|id| named.contains(id)), "{fault:?} at {step}: {action:?}");
                assert_ne!(action.result.as_deref(), Some("done"), "{fault:?} at {step}");
            } else {
                assert!(sent.is_empty(), "{fault:?} at {step}");
            }
        }
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn what_a_full_work_queue_refuses_stays_in_the_dlq_in_order() {
    let world = World::real().await;
    let dlq = world.with_failures(600).await;
    world.declare_with(&world.other, json!({ "x-max-length": 5, "x-overflow": "reject-publish" })).await;
    let replay = Replay::default().to(world.other.clone());
    let error = dlq.replay(dlq.plan(Filter::default()).await.unwrap(), &replay, "").await.unwrap_err();
    assert!(matches!(error, Error::Interrupted { changed: 5, .. }), "{error:?}");
    assert_eq!((world.depth(&world.other).await, world.bodies(&world.dlq).await), (5, numbers(5..600)));
}

async fn an_edit_keeps_the_id_and_the_first_body_stays_recoverable(world: World) {
    let dlq = world.with_failures(3).await;
    let first = dlq.find(id(1)).await.unwrap();
    dlq.edit(&first, b"second".into(), "").await.unwrap();
    assert!(matches!(dlq.edit(&first, b"stale".into(), "").await, Err(Error::NoMessage(_))));
    dlq.edit(&dlq.find(id(1)).await.unwrap(), b"third".into(), "").await.unwrap();
    assert_eq!(world.bodies(&world.dlq).await, ["0", "2", "third"]);

    let mut expected = first.to_json();
    (expected["body"], expected["headers"]["dlq-edits"]) = ("third".into(), 2.into());
    expected["headers"]["dlq-edit-id"] = json!(dlq.audit(&Filter::default()).await.unwrap().pop().unwrap().id);
    assert_eq!(dlq.find(id(1)).await.unwrap().to_json(), expected);
    dlq.discard(dlq.plan(Filter::default()).await.unwrap(), "").await.unwrap();
    assert_eq!(dlq.original_body(id(1)).await.unwrap().unwrap(), b"1");
    assert_eq!(dlq.original_body(id(2)).await.unwrap(), None);
}

async fn the_audit_trail_tells_who_did_what_and_why(world: World) {
    let dlq = world.with_failures(4).await.operator("on-call");
    dlq.discard(dlq.plan(class("Odd")).await.unwrap(), "test orders").await.unwrap();
    dlq.replay(dlq.plan(Filter::default()).await.unwrap(), &Replay::default(), "fixed").await.unwrap();
    for _reread in 0..2 {
        let actions = dlq.audit(&Filter::default()).await.unwrap();
        let told: Vec<_> =
            actions[1..].iter().map(|it| json!([it.action, it.selection, it.why, it.messages])).collect();
        let discard = json!(["discard", "class=\"Odd\"", "test orders", [id(1), id(3)]]);
        assert_eq!(told, [discard, json!(["replay", "all", "fixed", [id(0), id(2)]])]);
        assert_eq!(actions[1].operator, "on-call");
    }
    let actions = dlq.audit(&Filter::id(id(3))).await.unwrap();
    assert_eq!(actions.iter().map(|action| action.action.to_string()).collect::<Vec<_>>(), ["import", "discard"]);
}

async fn discarding_a_message_that_holds_up_a_key_tells_its_queue(world: World) {
    let mut head = world.failure(0);
    (head["headers"]["dlq-order-key"], head["headers"]["dlq-order-token"]) = ("account-7".into(), "t".into());
    let dlq = world.with([head, world.failure(1)]).await;
    world.declare(&world.other, QueueType::Classic).await;
    let elsewhere = Replay::default().to(world.other.clone());
    let result = dlq.replay(dlq.plan(Filter::default()).await.unwrap(), &elsewhere, "").await;
    assert!(matches!(result, Err(Error::NoRoute(_))));

    assert_eq!(dlq.discard(dlq.plan(Filter::default()).await.unwrap(), "").await.unwrap().changed, 2);
    let notes: Vec<_> = world.entries(&world.queue).await.iter().map(|note| note.to_json()["headers"].take()).collect();
    let note = json!({
        "dlq-original-queue": world.queue, "dlq-order-key": "account-7", "dlq-order-token": "t",
        "dlq-order-release": id(0),
    });
    assert_eq!(notes, [note]);
}

async fn adopting_moves_messages_without_a_look(world: World) {
    world.declare(&world.other, QueueType::Quorum).await;
    for number in numbers(0..40) {
        world.publish(&world.other, json!({ "rbs2-error-details": "boom", "rbs2-source-queue": "q" }), &number).await;
    }
    let dlq = world.open(&world.dlq).await;
    assert!(matches!(dlq.adopt(&world.other, &class("A"), "").await, Err(Error::UnknownLimit(_))));
    // Had these read the rest, RabbitMQ 4's limit of 20 would have destroyed it.
    for _ in 0..22 {
        dlq.adopt(&world.other, &Filter::default().limit(1), "").await.unwrap();
    }
    let mut untouched = 0;
    let source = world.open(&world.other).await.risk_delivery_limit(true);
    let count = |entry: Entry| untouched += u32::from(header(entry.properties(), "x-delivery-count").is_none());
    source.browse(&Filter::default(), count).await.unwrap();
    assert_eq!(untouched, 18);
    assert_eq!(dlq.adopt(&world.other, &Filter::default(), "").await.unwrap().changed, 18);
    assert_eq!((world.depth(&world.other).await, world.bodies(&world.dlq).await), (0, numbers(0..40)));
    let unsafe_target = world.open(&world.other).await.adopt(&world.dlq, &Filter::default(), "").await;
    assert!(matches!(unsafe_target, Err(Error::Refused(_))));
}

async fn a_change_of_all_reads_the_queue_once_and_leaves_what_has_no_route(world: World) {
    let bare = json!({ "id": id(9000), "body": "bare" });
    let dlq = world.with([bare].into_iter().chain((0..3000).map(|number| world.failure(number)))).await;
    let plan = dlq.plan_all().await.unwrap();
    world.publish(&world.dlq, json!({ "dlq-original-queue": world.queue }), "late").await;
    let outcome = dlq.replay(plan, &Replay::default(), "").await.unwrap();
    assert_eq!((outcome.changed, outcome.skipped, outcome.failed.len(), outcome.failed[0].id), (3000, 0, 1, id(9000)));
    assert_eq!(world.bodies(&world.queue).await, numbers(0..3000));
    let left = world.entries(&world.dlq).await;
    assert_eq!(Vec::from_iter(left.iter().map(body)), ["bare", "late"]);
    assert_eq!(header(left[0].properties(), "x-delivery-count").unwrap(), "1");
}
