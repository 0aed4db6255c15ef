//! The script that `topology` prints, run on a broker.

use futures_util::StreamExt;
use lapin::uri::AMQPUri;
use lapin_poison_guard::{Message, OnPoison, PoisonGuard, RetryPolicy};
use serde_json::json;
use tokio::process::Command;

use crate::management::Vhost;
use crate::program::{feed, run};
use crate::support::{self, Mode, Rig, ctl, unique, url};

async fn apply(script: &str) {
    let script = format!("rabbitmqctl() {{ \"$RABBITMQCTL\" \"$@\"; }}\n{script}");
    let applied = Command::new("sh").args(["-c", &script]).output().await.unwrap();
    assert!(applied.status.success(), "{applied:?}");
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn the_printed_policies_protect_queues_of_format_1_needs_ctl_needs_management() {
    let vhost = Vhost::new().await;
    vhost.declare_format_1().await;
    vhost.policy("policies", "broad", ".*", json!({ "max-length": 1, "expires": 600_000 })).await;
    let script = run(&format!("topology q --ordered --delays 0s --vhost {}", vhost.world.vhost())).await.out;
    apply(script.split("# The least permissions").next().unwrap()).await;
    vhost.assert_protected().await;
    vhost.remove().await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn the_printed_topology_serves_a_guard_an_inspector_and_an_operator_with_no_configure_permission_needs_ctl() {
    // The shell and the patterns must take this name as it is.
    let (vhost, stem) = (unique("provisioned"), unique("orders"));
    let (queue, quoted) = (format!("{stem} ($x)"), format!("'{stem} ($x)'"));
    let users = ["consumer", "inspector", "operator"].map(|role| format!("{queue}-{role}"));
    let admin = url().parse::<AMQPUri>().unwrap().authority;
    let login = |user: &str, password: &str| {
        format!("amqp://{}:{password}@{}:{}/{vhost}", user.replace(" ($x)", "%20%28%24x%29"), admin.host, admin.port)
    };
    ctl(&["add_vhost", &vhost]).await;
    ctl(&["set_permissions", "-p", &vhost, &admin.userinfo.username, ".*", ".*", ".*"]).await;
    for user in &users {
        ctl(&["add_user", user, "pw"]).await;
    }
    let [consumer, inspector, operator] = users.each_ref().map(|user| login(user, "pw"));
    let admin = login(&admin.userinfo.username, &admin.userinfo.password);
    let check = format!("check {quoted} --delays 10ms --ordered --url");
    run(&format!("{check} {admin}")).await.says(2, "missing");

    let script =
        run(&format!("topology {quoted} --delays 10ms --ordered --vhost {vhost}")).await.says(0, "set_policy").out;
    apply(&script).await;
    let policies = ctl(&["list_queues", "-p", &vhost, "name", "policy"]).await;
    assert!(policies.contains(&format!("{queue}\t{queue}-backstop\n")), "{policies}");
    assert!(policies.contains(&format!("{queue}.dlq\t{queue}-guard\n")), "{policies}");
    run(&format!("{check} {admin}")).await.says(0, "ok");

    let rig = Rig::at(&admin, &queue).await;
    let retry = RetryPolicy::new().max_attempts(2).delays([std::time::Duration::from_millis(10)]);
    let guard = PoisonGuard::new(async |_: Message| Err(anyhow::anyhow!("broken"))).retry(retry).declare(false);
    let guard = guard.ordered_by(|_| Some("k".into()), OnPoison::Park);
    let guard = support::start(&consumer, &queue, Mode::Consume, guard);
    rig.publish("order").await;
    rig.wait_for_depth(&rig.dlq(), 1).await;

    let dlq = format!("{quoted}.dlq");
    let listed = run(&format!("list {dlq} --json --url {inspector}")).await.says(0, "broken").json().remove(0);
    for user in [&inspector, &operator] {
        for look in ["stats", "list", "parked", "export", "discard --all --dry-run"] {
            run(&format!("{look} {dlq} --url {user}")).await.says(0, "");
        }
        run(&format!("{check} {user}")).await.says(1, "holds dead letters");
        run(&format!("list {quoted}.parked --url {user}")).await.says(1, "has yet to handle");
    }
    for change in ["replay", "discard", "edit --set-header a=b"] {
        run(&format!("{change} {dlq} --all -y --url {inspector}")).await.says(1, "lacks a permission");
    }
    let edit = format!("edit {dlq} {} --file - -y --url {operator}", listed["id"]);
    feed(&edit, "mended").await.says(0, "Edited");
    run(&format!("replay {dlq} --all -y --url {operator}")).await.says(0, "Replayed 1 message.");
    rig.wait_for_depth(&rig.dlq(), 1).await;
    let file = run(&format!("export {dlq} --url {operator}")).await.out;
    // The guard parks this one, and reads it back once the discard has freed its key.
    rig.publish("later").await;
    rig.wait_for_depth(&rig.name("parked"), 2).await;
    run(&format!("discard {dlq} --all -y --url {operator}")).await.says(0, "Parked keys no longer wait for 1");
    rig.wait_for_depth(&rig.dlq(), 1).await;
    feed(&format!("import {dlq} -y --url {operator}"), file).await.says(0, "Imported 1 message.");
    guard.stop().await;
    run(&format!("release {quoted} --key k -y --url {operator}")).await.says(0, "Released");
    let mut notes = rig
        .channel
        .basic_consume(queue.as_str().into(), "".into(), Default::default(), Default::default())
        .await
        .unwrap();
    // The guard may have left a note of its own, which has no key.
    let note = loop {
        let note = notes.next().await.unwrap().unwrap().properties;
        if let Some(key) = support::header(&note, "dlq-order-key") {
            break (key, support::header(&note, "dlq-order-token"));
        }
    };
    assert_eq!(note, ("k".into(), None));
    let actions = run(&format!("audit {dlq} --json --url {inspector}")).await.json();
    assert_eq!(run(&format!("audit {dlq} --json --url {operator}")).await.json(), actions);
    let expected = ["edit", "replay", "discard", "import", "release"].map(|action| json!([action, users[2]]));
    assert_eq!(Vec::from_iter(actions.iter().map(|action| json!([action["action"], action["user"]]))), expected);

    drop(rig);
    ctl(&["delete_vhost", &vhost]).await;
    for user in &users {
        ctl(&["delete_user", user]).await;
    }
}
