//! The audit trail: what it claims, and where it is kept.

use std::num::NonZeroU32;

use lapin_poison_guard::dlq::{AuditStorage, Error, Filter, Halt, Phase, Replay};
use lapin_poison_guard::testing::QueueType;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use crate::support::ctl;
use crate::world::{World, class, id, numbers};

on_both! {
    a_replay_that_is_stopped_and_run_again_is_counted_once,
    a_trail_in_a_queue_is_written_and_read_as_one_in_a_stream,
    a_dlq_whose_name_leaves_no_room_for_a_trail_is_refused_before_any_change,
}

async fn a_replay_that_is_stopped_and_run_again_is_counted_once(world: World) {
    let (dlq, stop) = (world.with_failures(200).await, CancellationToken::new());
    let stopper = stop.clone();
    let stopping = dlq.clone().stop_on(stop).on_progress(move |work, done, _| {
        if work == Phase::Changing && done >= 30 {
            stopper.cancel();
        }
    });
    let slowly = Replay::default().rate(NonZeroU32::new(100).unwrap());
    let outcome = stopping.replay(dlq.plan_all().await.unwrap(), &slowly, "").await.unwrap();
    assert_eq!((outcome.changed, outcome.skipped, outcome.halt), (30, 170, Some(Halt::Stopped)));
    assert_eq!(world.bodies(&world.dlq).await, numbers(30..200));
    dlq.replay(dlq.plan_all().await.unwrap(), &Replay::default(), "").await.unwrap();

    let actions = dlq.audit(&Filter::default()).await.unwrap();
    let told = actions.iter().map(|it| json!([it.action, it.messages.len(), it.unconfirmed, it.result]));
    let expected =
        json!([["import", 200, [], "done"], ["replay", 30, [], "halted: it was stopped"], ["replay", 170, [], "done"]]);
    assert_eq!(json!(Vec::from_iter(told)), expected);
}

async fn a_trail_in_a_queue_is_written_and_read_as_one_in_a_stream(world: World) {
    let dlq = world.open(&world.dlq).await.audit_in(AuditStorage::Queue);
    let file = format!("{}\n{}", world.failure(0), world.failure(1));
    dlq.import(&Filter::default(), std::io::Cursor::new(file), "").await.unwrap();
    // Whoever comes later needs no setting.
    let dlq = world.open(&world.dlq).await;
    dlq.edit(&dlq.find(id(0)).await.unwrap(), b"edited".into(), "").await.unwrap();
    dlq.discard(dlq.plan(class("Odd")).await.unwrap(), "").await.unwrap();
    // More often than RabbitMQ 4's default delivery limit allows.
    for _reread in 0..22 {
        let actions = dlq.audit(&Filter::default()).await.unwrap();
        let told = Vec::from_iter(actions.iter().map(|it| json!([it.action, it.messages])));
        assert_eq!(json!(told), json!([["import", [id(0), id(1)]], ["edit", [id(0)]], ["discard", [id(1)]]]));
    }
    assert_eq!(dlq.original_body(id(0)).await.unwrap().unwrap(), b"0");
    let trail = world.open(&format!("{}.audit", world.dlq)).await;
    assert!(trail.browse(&Filter::default(), drop).await.unwrap().seen > 3, "a stream would be refused");
}

async fn a_dlq_whose_name_leaves_no_room_for_a_trail_is_refused_before_any_change(world: World) {
    let long = format!("{:x<250}", world.other);
    world.declare(&long, QueueType::Classic).await;
    world.publish(&long, json!({}), "kept").await;
    let dlq = world.open(&long).await.risk_delivery_limit(true);
    let result = dlq.discard(dlq.plan_all().await.unwrap(), "").await;
    let moved = world.open(&world.dlq).await.adopt(&long, &Filter::default(), "").await;
    world.delete(&long).await;
    assert!(matches!(&result, Err(Error::Refused(text)) if text.contains("adopt")), "{result:?}");
    assert_eq!(moved.unwrap().changed, 1);
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_slow_stream_is_waited_for_and_an_empty_one_is_empty_needs_ctl() {
    let world = World::real().await;
    let stream = format!("{}.audit", world.dlq);
    world.declare_with(&stream, json!({ "x-queue-type": "stream" })).await;
    assert!(world.open(&world.dlq).await.audit(&Filter::default()).await.unwrap().is_empty());

    let dlq = world.with_failures(1).await;
    // The stream's process runs again when the one that suspended it ends.
    let suspend = format!(
        r#"{{ok, Q}} = rabbit_amqqueue:lookup(rabbit_misc:r(<<{:?}>>, queue, <<{stream:?}>>)),
        spawn(fun() -> erlang:suspend_process(amqqueue:get_pid(Q)), timer:sleep(8000) end)."#,
        world.vhost()
    );
    ctl(&["eval", &suspend]).await;
    assert_eq!(dlq.audit(&Filter::default()).await.unwrap().len(), 1);
}
