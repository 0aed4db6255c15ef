//! Edits of many messages.

use std::collections::BTreeSet;
use std::time::Duration;

use lapin_poison_guard::dlq::{Edit, Filter};
use lapin_poison_guard::testing::Fault;
use serde_json::json;

use crate::world::{World, body, class, id, numbers};

on_both! {
    an_edit_of_thousands_keeps_ids_order_parked_keys_and_originals,
    a_body_that_cannot_be_edited_stays_as_it_was_and_is_reported,
    a_header_keeps_its_type_and_the_guard_s_own_cannot_be_edited,
    a_large_original_is_kept_whole,
    filters_and_edits_see_through_compression_and_charsets,
}

fn suffix(text: &'static str) -> Edit {
    Edit::default().body(move |old: Vec<u8>| async move { Ok([&old, text.as_bytes()].concat()) })
}

async fn an_edit_of_thousands_keeps_ids_order_parked_keys_and_originals(world: World) {
    let parked = |number: u64| {
        let mut line = world.failure(number);
        (line["headers"]["dlq-order-key"], line["headers"]["dlq-order-token"]) =
            (json!(format!("k{number}")), json!("1"));
        line
    };
    let dlq = world.with((0..3000).map(parked)).await;
    let before = dlq.find(id(2001)).await.unwrap().to_json();
    let edit = suffix("!").set_header("schema", "2").remove_header("tenant");
    assert_eq!(dlq.edit_all(dlq.plan(class("Odd")).await.unwrap(), &edit, "").await.unwrap().changed, 1500);

    let entries = world.entries(&world.dlq).await;
    let order = (0..3000).step_by(2).chain((1..3000).step_by(2));
    let expected = order.map(|n: u64| (id(n), format!("{n}{}", "!".repeat(n as usize % 2)), Some(format!("k{n}"))));
    assert!(entries.iter().map(|entry| (entry.id, body(entry), entry.parked_key.clone())).eq(expected));
    let headers = entries[2999].to_json()["headers"].take();
    assert_eq!(json!([headers["schema"], headers["tenant"], headers["dlq-edits"]]), json!(["2", null, 1]));
    assert_eq!(world.depth(&world.queue).await, 0, "no key was released");

    let rest = dlq.plan(Filter::default().unedited(true)).await.unwrap();
    assert_eq!(rest.stats.view.selected, 1500);
    dlq.edit_all(dlq.plan_all().await.unwrap(), &Edit::default().set_header("schema", "3"), "").await.unwrap();
    assert_eq!(dlq.original(&Filter::id(id(2001))).await.unwrap().unwrap().to_json(), before);
}

async fn a_body_that_cannot_be_edited_stays_as_it_was_and_is_reported(world: World) {
    let dlq = world.with((0..5).map(|number| json!({ "id": id(number), "body": format!("[{number}]") }))).await;
    let edit = Edit::default().body(async |old: Vec<u8>| match old[1] {
        b'0' => Err("no".into()),
        b'1' => Ok(b"[1,".into()),
        b'2' => Ok(Vec::new()),
        b'3' => Ok(b"[33]".into()),
        _ => Ok(b"[4]\n".into()),
    });
    let outcome = dlq.edit_all(dlq.plan_all().await.unwrap(), &edit, "").await.unwrap();
    assert_eq!((outcome.changed, outcome.unchanged, outcome.skipped), (1, 1, 0));
    let failed = Vec::from_iter(outcome.failed.iter().map(|it| (it.id, it.problem.split(':').next().unwrap())));
    assert_eq!(failed, [(id(0), "no"), (id(1), "the new body is not JSON"), (id(2), "the new body is empty")]);
    assert_eq!(world.bodies(&world.dlq).await, ["[0]", "[1]", "[2]", "[4]", "[33]"]);
    let action = dlq.audit(&Filter::default()).await.unwrap().pop().unwrap();
    assert_eq!(json!([action.messages, action.result]), json!([[id(3)], "done, but 3 failed"]));
}

async fn a_header_keeps_its_type_and_the_guard_s_own_cannot_be_edited(world: World) {
    let headers = json!({ "small": { "$u8": 1 }, "tight": { "$u8": 1 }, "wide": 1, "flag": false, "text": "1" });
    let dlq = world.with([json!({ "id": id(0), "body": "x", "headers": headers })]).await;
    let values = [("small", "2"), ("tight", "256"), ("wide", "-2"), ("flag", "true"), ("text", "2"), ("new", "2")];
    let edit = values.iter().fold(Edit::default(), |edit, (name, value)| edit.set_header(name, value));
    for changed in [1, 0] {
        assert_eq!(dlq.edit_all(dlq.plan_all().await.unwrap(), &edit, "").await.unwrap().changed, changed);
    }
    let headers = dlq.find(id(0)).await.unwrap().to_json()["headers"].take();
    assert_eq!(json!(values.map(|(name, _)| &headers[name])), json!([{ "$u8": 2 }, "256", -2, true, "2", "2"]));

    for name in ["dlq-id", "dlq-order-token", "dlq-original-user-id", "CC", "x-death", "", "a\0", &"n".repeat(256)] {
        for edit in [Edit::default().set_header(name, "x"), Edit::default().remove_header(name)] {
            assert!(dlq.edit_all(dlq.plan_all().await.unwrap(), &edit, "").await.is_err(), "{name}");
        }
    }
    let huge = Edit::default().set_header("text", &"x".repeat(200_000));
    let outcome = dlq.edit_all(dlq.plan_all().await.unwrap(), &huge, "").await.unwrap();
    assert!(outcome.changed == 0 && outcome.failed[0].problem.contains("would not fit"), "{outcome:?}");
}

async fn a_large_original_is_kept_whole(world: World) {
    let dlq = world.with_failures(1).await;
    // As JSON text it would take six times this, which is more than RabbitMQ 4 allows a message.
    let large = "\u{1}".repeat(3 << 20);
    world.publish(&world.dlq, json!({ "dlq-id": id(1), "tenant": "a" }), &large).await;
    dlq.edit_all(dlq.plan_all().await.unwrap(), &suffix("!"), "").await.unwrap();
    let original = dlq.original(&Filter::id(id(1))).await.unwrap().unwrap();
    assert!(original.body() == large.as_bytes() && original.to_json()["headers"]["tenant"] == "a");
    assert_eq!(dlq.original_body(id(0)).await.unwrap().unwrap(), b"0");
}

async fn filters_and_edits_see_through_compression_and_charsets(world: World) {
    let (dlq, samples) = (world.with_failures(1).await, crate::support::bodies::published());
    for (number, (_, properties, bytes)) in samples.iter().enumerate() {
        world.publish_with(&world.dlq, properties.clone().with_message_id(number.to_string().into()), bytes).await;
    }
    let plan = dlq.plan(Filter::default().body("good caf")).await.unwrap();
    let edit = Edit::default().body(async |old| Ok(String::from_utf8(old).unwrap().replace("good", "très bon").into()));
    assert_eq!(dlq.edit_all(plan, &edit, "").await.unwrap().changed, samples.len() as u64);
    for (entry, (writer, _, bytes)) in world.entries(&world.dlq).await[1..].iter().zip(&samples) {
        assert_eq!(serde_json::from_slice::<String>(entry.body()).unwrap(), "très bon café", "{writer}");
        // A consumer in any language would go by these.
        let line = entry.to_json();
        let declared = json!([line["properties"], line["headers"]["compression"]]).to_string().to_lowercase();
        let stale = ["zip", "deflate", "zstd", "bz2", "lzma", "brotli", "amqp-1.0", "8859", "latin", "16", "1252"];
        let declared = declared.replace(&format!("\"message_id\":{}", line["properties"]["message_id"]), "");
        assert!(!stale.iter().any(|word| declared.contains(word)), "{writer}: {declared}");
        if writer == &samples[0].0 {
            assert_eq!(dlq.original_body(entry.id).await.unwrap().unwrap(), *bytes);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_edit_lets_go_of_the_queue_now_and_then_and_edits_each_message_once() {
    let world = World::fake();
    let dlq = world.with_failures(50).await;
    let slow = Edit::default().body(async |old: Vec<u8>| {
        tokio::time::sleep(Duration::from_secs(9)).await;
        Ok([&old, &b"!"[..]].concat())
    });
    assert_eq!(dlq.edit_all(dlq.plan_all().await.unwrap(), &slow, "").await.unwrap().changed, 50);
    let entries = world.entries(&world.dlq).await;
    assert_eq!(
        Vec::from_iter(entries.iter().map(body)),
        Vec::from_iter(numbers(0..50).iter().map(|n| format!("{n}!")))
    );
    assert!(crate::support::header(entries[0].properties(), "x-delivery-count").is_some(), "a later pass saw it");
}

#[tokio::test(start_paused = true)]
async fn no_fault_at_any_point_of_an_edit_loses_a_message_or_its_original() {
    let faults = [Fault::Nack, Fault::Return, Fault::LosePublish, Fault::LoseConfirm, Fault::LoseAck];
    for seed in 0..60 {
        let (world, mut rng) = (World::fake(), fastrand::Rng::with_seed(seed));
        let dlq = world.with_failures(8).await;
        let (fake, fault, at) = (world.fake.clone(), rng.choice(faults).unwrap(), rng.u64(..8).to_string());
        let edit = Edit::default().body(move |old: Vec<u8>| {
            if old == at.as_bytes() {
                fake.fail_next(fault);
            }
            async move {
                tokio::time::sleep(Duration::from_millis(400)).await;
                Ok([&old, &b"!"[..]].concat())
            }
        });
        assert!(dlq.edit_all(dlq.plan_all().await.unwrap(), &edit, "").await.is_err(), "seed {seed}");
        drop(dlq);
        let (entries, dlq) = (world.entries(&world.dlq).await, world.open(&world.dlq).await);
        assert_eq!(BTreeSet::from_iter(entries.iter().map(|entry| entry.id)), (0..8).map(id).collect(), "seed {seed}");
        for entry in entries.iter().filter(|entry| entry.body().ends_with(b"!")) {
            let original = dlq.original_body(entry.id).await.unwrap().unwrap();
            assert_eq!([&original, &b"!"[..]].concat(), entry.body(), "seed {seed}");
        }
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn edited_copies_that_pass_the_rest_by_their_priority_keep_none_from_being_edited() {
    let world = World::real().await;
    world.declare_with(&world.dlq, json!({ "x-max-priority": 9 })).await;
    let line = |number| json!({ "id": id(number), "body": "x", "properties": { "priority": if number < 50 { 9 } else { 0 } } });
    let dlq = world.with((0..100).map(line)).await;
    let outcome = dlq.edit_all(dlq.plan_all().await.unwrap(), &Edit::default().set_header("a", "b"), "").await.unwrap();
    assert_eq!((outcome.changed, outcome.unchanged, outcome.skipped), (100, 0, 0));
}
