//! Previews, and the changes that follow them.

use std::collections::BTreeSet;

use lapin_poison_guard::dlq::Filter;
use lapin_poison_guard::ui::Ui;
use lapin_poison_guard::{Message, OnPoison, PoisonGuard, ResultExt};
use serde_json::json;

use crate::proxy::Proxy;
use crate::site::Site;
use crate::support::{Running, bodies, header, url, wait_until};
use crate::world::{World, body, id, numbers};

on_both! {
    a_change_touches_only_what_its_preview_showed_and_only_once,
    a_slow_replay_shows_its_progress_and_can_be_stopped,
    an_edit_shows_its_diff_and_changes_nothing_else,
    a_parked_key_is_shown_and_freed,
}

async fn a_change_touches_only_what_its_preview_showed_and_only_once(world: World) {
    let dlq = world.with_failures(10).await;
    let site = Site::of(&world).await;
    let preview = site.preview("replay", &[("class", "Even")]).await.says(200, "Replay 5 messages?");
    world.with([world.failure(10)]).await;
    site.look_again().await.says(200, "11 dead letters");
    site.post(preview.url.as_str(), &[("why", " ")]).await.says(400, "Give a reason");
    site.post(preview.url.as_str(), &[("why", "x"), ("rate", "0")]).await.says(400, "1 or more");
    futures_util::future::join_all((0..4).map(|_| site.confirm(&preview, &[]))).await;
    site.confirm(&preview, &[]).await.says(200, "Replayed 5 messages");
    assert_eq!(world.bodies(&world.queue).await, numbers([0, 2, 4, 6, 8]));
    let actions = dlq.audit(&Filter::default()).await.unwrap();
    assert_eq!(actions.iter().filter(|action| action.action.to_string() == "replay").count(), 1);
    site.get("audit", &[]).await.says(200, r#"replay 5 a test class="Even""#).says(200, "on-call");
    site.get("message", &[("id", &id(2).to_string())]).await.says(404, "replay by on-call : a test");

    // Ticked messages take the place of the filter.
    let preview =
        site.preview("discard", &[("limit", "1"), ("pick", &id(3).to_string()), ("pick", &id(9).to_string())]).await;
    site.confirm(&preview.says(200, "cannot be undone"), &[]).await.says(200, "Discarded 2 messages");
    site.get("failures", &[]).await.says(200, "4 dead letters");
    assert_eq!(world.bodies(&world.dlq).await, numbers([1, 5, 7, 10]));
}

async fn a_slow_replay_shows_its_progress_and_can_be_stopped(world: World) {
    world.with_failures(400).await;
    let site = Site::of(&world).await;
    let (preview, next) = (site.preview("replay", &[]).await, site.preview("discard", &[]).await);
    site.post(preview.url.as_str(), &[("why", "slowly"), ("rate", "5")]).await;
    // No page is open meanwhile.
    world.wait_for(&world.queue, |depth| depth >= 2).await;
    site.until(&site.url("queues", &[]), |page| {
        page.text().contains("of 400 done") && page.text().contains("is being read")
    })
    .await;

    site.post(next.url.as_str(), &[("why", "too soon")]).await;
    let waiting = site.until(next.url.as_str(), |page| page.text().contains("Waiting for another change")).await;
    site.post(&waiting.links("stop?")[0], &[]).await;
    site.ended(&next).await.says(200, "Discarded 0 messages of 400");

    site.post(&preview.url.as_str().replace("/change?", "/stop?"), &[]).await;
    let ended = site.ended(&preview).await;
    let sent = world.depth(&world.queue).await as u64;
    ended.says(200, &format!("Replayed {sent} messages of 400")).says(200, "Stopped");
    assert_eq!(world.bodies(&world.dlq).await, numbers(sent..400));
}

async fn an_edit_shows_its_diff_and_changes_nothing_else(world: World) {
    let mut lines: Vec<_> = (0..3).map(|number| world.failure(number)).collect();
    lines[0]["body"] = "{\n  \"quantity\": \"2\"\n}".into();
    lines[0]["headers"]["app"] = "ios".into();
    lines[1]["body"] = "mixed\r\nline\nbreaks".into();
    let dlq = world.with(lines).await;
    let (site, first) = (Site::of(&world).await, id(0).to_string());
    let edit = async |body| {
        let fields = [("id", &*first), ("new-body", body), ("header-name", "app"), ("header-value", "ios")];
        site.preview("edit", &fields).await
    };
    edit("{\r\n  \"quantity\": \"2\"\r\n}").await.says(400, "would change nothing");
    edit("{ \"typed at length").await.says(400, "not JSON").says(400, "typed at length");
    site.preview("edit", &[("remove", "dlq-id")]).await.says(400, "dlq-id");
    site.get("edit", &[("id", &id(1).to_string())]).await.says(200, "Use poison-guard edit --file");
    site.preview("edit", &[("new-body", "for all")]).await.says(400, "cannot be edited here");

    let (preview, rival) = (edit("{\r\n  \"quantity\": 2\r\n}").await, edit("{}").await);
    assert!(preview.html.contains("<ins>+  &quot;quantity&quot;: 2</ins>"), "{}", preview.html);
    site.confirm(&preview, &[]).await.says(200, "Edited 1 message");
    site.confirm(&rival, &[]).await.says(200, "Edited 0 messages of 1");
    assert_eq!(body(&dlq.find(id(0)).await.unwrap()), "{\n  \"quantity\": 2\n}");

    let fields = [("class", "Even"), ("header-name", "region"), ("header-value", "eu"), ("remove", "tenant")];
    site.confirm(&site.preview("edit", &fields).await.says(200, "region"), &[]).await.says(200, "Edited 2 messages");
    for entry in world.entries(&world.dlq).await {
        let (edited, header) = (entry.id != id(1), |name| header(entry.properties(), name));
        assert_eq!((header("region").is_some(), header("tenant").is_none()), (edited, edited));
        assert!(!entry.body().is_empty());
    }
}

async fn a_parked_key_is_shown_and_freed(world: World) {
    let (sender, handled) = tokio::sync::watch::channel(Vec::new());
    let handle = move |message: Message| {
        let result = str::from_utf8(message.body()).unwrap().parse::<u8>().non_retryable();
        std::future::ready(result.map(|number| sender.send_modify(|handled| handled.push(number))))
    };
    let guard =
        PoisonGuard::new(handle).ordered_by(|message: &Message| message.header("key").map(Into::into), OnPoison::Park);
    let (endpoint, queue) = (world.endpoint(), world.queue.clone());
    let running = Running::spawn(guard, async move |guard| guard.consume(endpoint, &queue).await);
    let dlq = world.open(&world.dlq).await;
    wait_until("the guard has started", async || {
        dlq.depth(&format!("{}.parked", world.queue)).await.is_ok() && dlq.depth(&world.queue).await.is_ok()
    })
    .await;
    for (key, body) in [("account-a", "bad"), ("account-a", "1"), ("account-b", "worse"), ("account-b", "2")] {
        world.publish(&world.queue, json!({ "key": key }), body).await;
    }
    world.wait_for(&world.dlq, |depth| depth == 2).await;
    let site = Site::of(&world).await;
    site.get("parked", &[]).await.says(200, "account-a").says(200, "account-b");
    site.confirm(&site.preview("discard", &[("body", "bad")]).await.says(200, "frees 1 parked key"), &[]).await;
    wait_until("the first key goes on", async || *handled.borrow() == [1]).await;
    site.get("parked", &[]).await.lacks("account-a");
    let preview = site.preview("release", &[("queue", &world.queue), ("key", "account-b")]).await;
    site.confirm(&preview, &[]).await.says(200, "Freed 1 key");
    wait_until("the second key goes on", async || *handled.borrow() == [1, 2]).await;
    running.stop().await;
}

#[tokio::test]
async fn a_replay_that_cannot_go_well_keeps_its_messages() {
    let world = World::fake();
    world.with([world.failure(0), json!({ "body": "from nowhere" }), world.failure(2)]).await;
    let site = Site::of(&world).await;
    let preview = site.preview("replay", &[]).await.says(200, "you must name one");
    site.confirm(&preview, &[]).await.says(200, "do not name the queue").says(200, "Replay 3 messages?");
    let ended = site.confirm(&preview, &[("to", &world.queue), ("canary", "1"), ("watch", "10ms")]).await;
    ended.says(200, "Replayed 1 message of 3").says(200, "is its consumer running?");
    assert_eq!(world.bodies(&world.dlq).await, ["from nowhere", "2"]);
}

#[tokio::test]
async fn a_compressed_body_is_searched_shown_and_edited_as_its_text() {
    let world = World::fake();
    let dlq = world.with_failures(1).await;
    let (_, properties, compressed) =
        bodies::published().into_iter().find(|(.., body)| body.starts_with(b"\x1f\x8b")).unwrap();
    world.fake.publish_with(&world.dlq, "", properties, compressed);
    let site = Site::of(&world).await;
    let found = site.get("failures", &[("body", "good café")]).await.listed().remove(0);
    site.get("message", &[("id", &found)]).await.says(200, "decoded from").says(200, "good café");
    let preview = site.preview("edit", &[("id", &found), ("new-body", "\"good tea\"")]).await;
    site.confirm(&preview.says(200, "-\"good café\""), &[]).await.says(200, "Edited 1 message");
    assert_eq!(*dlq.find(found.parse().unwrap()).await.unwrap().content(), *b"\"good tea\"");
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_change_that_loses_the_broker_says_so_and_loses_nothing() {
    let world = World::real().await;
    world.with_failures(400).await;
    let proxy = Proxy::to(&url()).await;
    let site = Site::serve(Ui::new(&proxy.url).queue(&world.dlq).allow_changes(true), &world.dlq).await;
    let preview = site.preview("replay", &[]).await;
    site.post(preview.url.as_str(), &[("why", "slowly"), ("rate", "5")]).await;
    world.wait_for(&world.queue, |depth| depth >= 2).await;
    proxy.cut();
    site.ended(&preview).await.says(200, "Replaying 400 messages failed").says(200, "Stopped after");
    world.wait_for(&world.dlq, |depth| depth > 0).await;
    let all: BTreeSet<_> =
        [world.bodies(&world.queue).await, world.bodies(&world.dlq).await].concat().into_iter().collect();
    assert_eq!(all, numbers(0..400).into_iter().collect());
    site.get("failures", &[]).await.says(200, &format!("{} dead letters", world.bodies(&world.dlq).await.len()));
}
