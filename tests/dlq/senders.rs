//! A message's `user_id`, and the header that a guard believes only with its own.

use std::io::Cursor;

use lapin_poison_guard::dlq::{Dlq, Edit, Filter, Replay};
use lapin_poison_guard::testing::QueueType;
use serde_json::{Value, json};

use crate::support::{Tenant, ctl};
use crate::world::World;

async fn senders(world: &World, queue: &str) -> Value {
    let lines = world.entries(queue).await.into_iter().map(|entry| entry.to_json());
    lines.map(|line| json!([line["properties"]["user_id"], line["headers"]["dlq-original-user-id"]])).collect()
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_signature_is_kept_where_the_broker_allows_it_and_never_added_needs_ctl() {
    let tenant = Tenant::new([".*"; 3]).await;
    let (world, own) = (World::at(&tenant.url).await, tenant.name.as_str());
    world.declare(&world.queue, QueueType::Classic).await;
    let signed = json!([[own, "alice"], [own, null], [null, "forged"], ["guard", "alice"], ["bob", null]]);
    let line = |(number, pair): (usize, &Value)| {
        let mut line = world.failure(number as u64);
        line["properties"]["user_id"] = pair[0].clone();
        pair[1].as_str().inspect(|sender| line["headers"]["dlq-original-user-id"] = json!(sender));
        format!("{line}\n")
    };
    let file: String = signed.as_array().unwrap().iter().enumerate().map(line).collect();
    // Each kind of copy in turn. It returns how many lost their signature in each.
    let round = async |dlq: &Dlq, other: &Dlq| {
        let all = Filter::default();
        let imported = other.import(&all, Cursor::new(&file), "").await.unwrap();
        let adopted = dlq.adopt(&world.other, &all, "").await.unwrap();
        let edit = Edit::default().set_header("a", "b");
        let edited = dlq.edit_all(dlq.plan_all().await.unwrap(), &edit, "").await.unwrap();
        let replayed = dlq.replay(dlq.plan_all().await.unwrap(), &Replay::default(), "").await.unwrap();
        [imported, adopted, edited, replayed].map(|outcome| outcome.unsigned)
    };
    assert_eq!(round(&world.open(&world.dlq).await, &world.open(&world.other).await).await, [2, 0, 0, 0]);
    let unsigned = json!([[own, "alice"], [own, null], [null, "forged"], [null, "alice"], [null, "bob"]]);
    assert_eq!(senders(&world, &world.queue).await, unsigned);

    world.channel().queue_purge(world.queue.as_str().into(), Default::default()).await.unwrap();
    ctl(&["set_user_tags", own, "impersonator"]).await;
    assert_eq!(round(&world.open(&world.dlq).await, &world.open(&world.other).await).await, [0; 4]);
    assert_eq!(senders(&world, &world.queue).await, signed);

    // Another user can send none of them.
    world.open(&world.dlq).await.adopt(&world.queue, &Filter::default(), "").await.unwrap();
    let admin = Dlq::connect(&tenant.admin_url, &world.dlq).await.unwrap();
    assert_eq!(admin.replay(admin.plan_all().await.unwrap(), &Replay::default(), "").await.unwrap().unsigned, 4);
    let unsigned = json!([[null, "alice"], [null, own], [null, "forged"], [null, "alice"], [null, "bob"]]);
    assert_eq!(senders(&world, &world.queue).await, unsigned);
    assert_eq!(admin.audit(&Filter::default()).await.unwrap().len(), 8, "asking the broker is no action");
    drop(world);
    tenant.remove().await;
}
