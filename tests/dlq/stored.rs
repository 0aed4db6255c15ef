//! What another release stored opens whole.

use std::collections::BTreeSet;
use std::io::Cursor;

use lapin::BasicProperties;
use lapin_poison_guard::dlq::{ActionKind, DeadLetterCause, Edit, Filter};
use lapin_poison_guard::{Cause::TooLarge, Class};
use serde_json::{Value, json};

use crate::world::{World, id, table};

on_both! {
    an_export_of_format_1_is_imported_and_exported_unchanged,
    a_cause_that_this_release_does_not_know_is_shown_and_selected,
}

fn lines(file: &str) -> Vec<Value> {
    file.lines().map(|line| line.parse().unwrap()).collect()
}

async fn an_export_of_format_1_is_imported_and_exported_unchanged(world: World) {
    let (file, dlq, mut again) = (include_str!("format-1/export.jsonl"), world.open(&world.dlq).await, Vec::new());
    assert_eq!(dlq.import(&Filter::default(), Cursor::new(file), "").await.unwrap().changed, 3);
    dlq.export(&Filter::default(), &mut again).await.unwrap();
    // RabbitMQ 4.3 orders them by priority.
    assert_eq!(BTreeSet::from_iter(str::from_utf8(&again).unwrap().lines()), file.lines().collect());
    assert_eq!(dlq.find(id(1)).await.unwrap().parked_key.unwrap(), "account-7");
}

async fn a_cause_that_this_release_does_not_know_is_shown_and_selected(world: World) {
    let line = |cause| json!({ "headers": { "dlq-cause": cause, "dlq-classification": "transient" }, "body": cause });
    let dlq = world.with(["later", "too-large"].map(line)).await;
    for (filter, name) in
        [(Filter::default().cause("later"), "later"), (Filter::default().cause(TooLarge), "too-large")]
    {
        let entry = dlq.first(&filter.classification(Class::Transient)).await.unwrap().unwrap();
        assert_eq!((entry.body(), &json!(entry)["cause"]), (name.as_bytes(), &json!(name)));
        assert_eq!(entry.cause == Some(DeadLetterCause::Guard(TooLarge)), name == "too-large");
    }
}

#[test]
fn an_action_that_this_release_does_not_know_keeps_its_name() {
    let kinds: [ActionKind; 2] = serde_json::from_str(r#"["adopt", "later"]"#).unwrap();
    assert_eq!(kinds, [ActionKind::Adopt, ActionKind::Other("later".into())]);
    assert_eq!(kinds.map(|kind| kind.to_string()), ["adopt", "later"]);
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_trail_of_format_1_reads_as_it_did_and_takes_new_actions() {
    let world = World::real().await;
    let stream = format!("{}.audit", world.dlq);
    world.declare_with(&stream, json!({ "x-queue-type": "stream" })).await;
    let user = world.user();
    for record in lines(include_str!("format-1/trail.jsonl")) {
        let headers = table(&json!({ "dlq-audit": record["dlq-audit"] }));
        let mut properties = BasicProperties::default().with_headers(headers).with_user_id(user.as_str().into());
        if let Some(kind) = record["type"].as_str() {
            properties = properties.with_type(kind.into());
        }
        world.publish_with(&stream, properties, record["body"].as_str().unwrap().as_bytes()).await;
    }
    let dlq = world.with_failures(1).await;
    let edit = Edit::default().set_header("mended", "yes");
    dlq.edit_all(dlq.plan_all().await.unwrap(), &edit, "").await.unwrap();

    let actions = dlq.audit(&Filter::default()).await.unwrap();
    let mut expected = lines(include_str!("format-1/actions.jsonl"));
    for action in &mut expected {
        (action["user"], action["unconfirmed"], action["result"]) = (json!(user), json!([]), json!("not recorded"));
    }
    assert_eq!(json!(actions[..6]), json!(expected));
    assert_eq!(json!([actions[7].action, actions[7].messages, actions[7].result]), json!(["edit", [id(0)], "done"]));
    assert_eq!(dlq.original_body(id(0)).await.unwrap().unwrap(), br#"{"n":0}"#);
}
