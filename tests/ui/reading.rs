//! What the pages show, and what showing it costs.

use lapin_poison_guard::dlq::Filter;
use lapin_poison_guard::testing::QueueType;
use lapin_poison_guard::ui::Ui;
use serde_json::json;

use crate::proxy::Proxy;
use crate::site::{Site, send};
use crate::support::url;
use crate::world::{EPOCH, World, id};

on_both! {
    one_look_serves_all_pages_until_someone_asks_for_another,
    a_queue_that_a_look_could_harm_is_refused_with_the_way_out,
    an_export_is_that_of_the_library,
}

async fn one_look_serves_all_pages_until_someone_asks_for_another(world: World) {
    world.with_failures(30).await;
    let (site, first) = (Site::of(&world).await, id(0).to_string());
    futures_util::future::join_all((0..8).map(|_| site.get("failures", &[]))).await;
    world.publish(&world.dlq, json!({}), "late").await;
    world.wait_for(&world.dlq, |depth| depth == 31).await;
    for page in ["failures", "message", "parked"] {
        site.get(page, &[("id", &first)]).await.says(200, "30 dead letters, as seen");
    }
    site.get("queues", &[]).await.says(200, &world.dlq).says(200, " 31 ");
    site.preview("replay", &[]).await.says(200, "Replay 30 messages?");
    assert_eq!(world.depth(&world.dlq).await, 31, "nothing is held while a person thinks");
    let entry = world.entries(&world.dlq).await.remove(0);
    assert_eq!(crate::support::header(entry.properties(), "x-delivery-count").unwrap(), "1", "there was one look");
    site.look_again().await.says(200, "31 dead letters, as seen");
}

async fn a_queue_that_a_look_could_harm_is_refused_with_the_way_out(world: World) {
    world.declare(&world.other, QueueType::Quorum).await;
    world.publish(&world.other, json!({}), "fragile").await;
    let ui = Ui::new(world.endpoint()).queue(&world.other).queue(&world.dlq);
    let site = Site::serve(ui.clone(), &world.other).await;
    site.get("failures", &[]).await.says(409, "delivery limit").says(409, "poison-guard adopt");
    site.get("export", &[]).await.says(409, "--risk-delivery-limit");
    Site::at(&site.link, &world.dlq).get("failures", &[]).await.says(409, "is no queue");

    world.publish(&world.other, json!({}), "other").await;
    let site = Site::serve(ui.risk_delivery_limit(true).allow_changes(true), &world.other).await;
    site.confirm(&site.preview("discard", &[("body", "other")]).await, &[]).await.says(200, "Discarded 1 message");
    site.get("failures", &[]).await.says(200, "2 dead letters").says(200, "was changed after this look");
}

async fn an_export_is_that_of_the_library(world: World) {
    let large = |number| {
        let mut line = world.failure(number);
        line["headers"]["dlq-failure-detail"] = format!("{number} at frame\n").repeat(400).into();
        line["body"] = format!("{number}é").repeat(200_000).into();
        line
    };
    let mut expected = Vec::new();
    world.with((0..12).map(large)).await.export(&crate::world::class("Odd"), &mut expected).await.unwrap();
    let site = Site::of(&world).await;
    assert_eq!(site.get("export", &[]).await.html.lines().count(), 12, "it waits for the first look");
    let detail = format!("dlq-failure-detail={}", "3 at frame\n".repeat(400));
    assert_eq!(site.get("failures", &[("header", &detail)]).await.listed(), [id(3).to_string()]);
    let export = site.get("export", &[("class", "Odd")]).await;
    assert!(export.html.as_bytes() == expected && export.html.lines().count() == 6);
    assert!(export.headers["content-disposition"].to_str().unwrap().starts_with("attachment"));
}

#[tokio::test]
async fn groups_tell_the_version_that_they_began_in_and_lead_to_their_messages() {
    let world = World::fake();
    let classless = json!({ "headers": { "dlq-cause": "panic" }, "body": "" });
    world.with((4..20).rev().map(|number| world.failure(number)).chain([classless])).await;
    let site = Site::of(&world).await;
    let page = site.get("failures", &[]).await;
    let page = page.says(200, "8 Even panic order 6 failed 2026-03-01T00:04:00Z in version 1.0 2026-03-01T00:18:00Z");
    let sizes = async |links: Vec<String>| {
        let mut sizes = Vec::new();
        for link in links.iter().filter(|link| link.contains("/failures")) {
            sizes.push(send(site.client.get(link)).await.listed().len());
        }
        sizes
    };
    assert_eq!(sizes(page.links("cause=")).await, [8, 8, 1]);
    assert_eq!(sizes(page.links("until=")).await, [1; 16], "each bar of the chart");
    assert_eq!(sizes(site.get("failures", &[("limit", "3")]).await.links("cause=")).await.iter().sum::<usize>(), 3);
}

#[tokio::test]
async fn random_filters_select_what_the_library_selects() {
    let world = World::fake();
    let (dlq, site) = (world.with_failures(40).await, Site::of(&world).await);
    site.get("failures", &[]).await;
    let mut random = fastrand::Rng::with_seed(15);
    for _ in 0..100 {
        let (mut filter, mut fields) = (Filter::default(), Vec::new());
        for _ in 0..random.u8(1..4) {
            let number = random.u64(..12);
            let set = |field: &mut Option<String>, value: String| field.insert(value).clone();
            let time = |field: &mut Option<u64>| {
                format!("2026-03-01 00:{:02}", (*field.insert(EPOCH + number * 180) - EPOCH) / 60)
            };
            fields.push(match random.u8(..12) {
                0 => ("class", set(&mut filter.error_name, ["Even", "Odd"][number as usize % 2].into())),
                1 => ("cause", filter.cause.insert("panic".into()).to_string()),
                2 => ("consumer-version", set(&mut filter.consumer_version, format!("1.{}", number % 2))),
                3 => ("routing-key", set(&mut filter.routing_key, format!("order.{}", number % 3))),
                4 => ("correlation-id", set(&mut filter.correlation_id, format!("c{number}"))),
                5 => ("reason", set(&mut filter.reason, format!("{number} failed"))),
                6 => ("body", set(&mut filter.body, number.to_string())),
                7 => ("since", time(&mut filter.since)),
                8 => ("until", time(&mut filter.until)),
                9 => ("limit", filter.limit.insert(number).to_string()),
                10 => {
                    filter.ids.insert(id(number));
                    ("id", id(number).to_string())
                }
                _ => {
                    filter.headers.push(("tenant".into(), Some((number % 5).to_string())));
                    ("header", format!("tenant={}", number % 5))
                }
            });
        }
        let mut expected = Vec::new();
        dlq.browse(&filter, |entry| expected.insert(0, entry.id.to_string())).await.unwrap();
        let fields: Vec<_> = fields.iter().map(|(name, value)| (*name, value.as_str())).collect();
        assert_eq!(site.get("failures", &fields).await.listed(), expected, "{fields:?}");
    }
}

#[tokio::test]
async fn a_filter_that_is_wrong_or_matches_nothing_says_why() {
    let world = World::fake();
    world.with_failures(120).await;
    let site = Site::of(&world).await;
    site.get("failures", &[("since", "yesterday")]).await.says(400, "an age such as 2h");
    site.preview("discard", &[("limit", "-1")]).await.says(400, "a whole number");
    site.preview("discard", &[("id", "no id")]).await.says(400, "is not an id");
    site.get("failures", &[("cause", "panik")]).await.says(200, "No message matches").says(200, "exhausted");
    site.get("message", &[("id", &id(999).to_string())]).await.says(404, "not in the queue");
    assert_eq!(site.get("failures", &[("page", "99")]).await.says(200, "Page 3 of 3").listed().len(), 20);
}

#[tokio::test]
async fn a_message_shows_its_reason_then_its_body_its_headers_and_its_history() {
    let world = World::fake();
    let mut lines: Vec<_> = (0..3).map(|number| world.failure(number)).collect();
    lines[0]["body"] = r#"{"b":1.10,"a":[]}"#.into();
    lines[0]["headers"]["dlq-failure-detail"] = "0: shop::charge\n".repeat(50).into();
    lines[1]["body"] = "\0\u{1}A".into();
    lines[2]["body"] = "x".repeat(3 << 20).into();
    world.with(lines).await;
    let site = Site::of(&world).await;
    let show = async |page, number| site.get(page, &[("id", &id(number).to_string())]).await;
    let text = show("message", 0).await.text();
    let parts = [
        "order 0 failed",
        "0: shop::charge",
        r#"{ "b": 1.10, "a": [] }"#,
        "tenant",
        "Became a dead letter",
        "import by",
    ];
    let places = parts.map(|part| text.find(part).unwrap_or_else(|| panic!("no {part:?} in {text}")));
    assert!(places.is_sorted(), "{text}");
    show("message", 1).await.says(200, "00000000 00 01 41");
    assert!(show("message", 2).await.says(200, "3.0 MiB, of which the first 64 KiB").html.len() < 100_000);
    assert_eq!(show("body", 2).await.html.len(), 3 << 20);
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_lost_broker_is_told_without_its_credentials_and_the_pages_recover() {
    let world = World::real().await;
    world.with_failures(3).await;
    let proxy = Proxy::to(&url()).await;
    let site = Site::serve(Ui::new(&proxy.url).queue(&world.dlq).allow_changes(true), &world.dlq).await;
    let login = url().parse::<lapin::uri::AMQPUri>().unwrap().authority.userinfo;
    let until = async |page, text: &str| site.until(&site.url(page, &[]), |page| page.text().contains(text)).await;
    proxy.shut();
    for page in ["queues", "failures", "audit"] {
        until(page, "Cannot reach the broker").await.says(503, "recovers by itself").lacks(&login.password);
    }
    proxy.cut();
    until("queues", &world.dlq).await.lacks("Cannot reach");
    until("failures", "3 dead letters").await.lacks("Cannot reach");

    let preview = site.preview("replay", &[]).await;
    proxy.shut();
    site.confirm(&preview, &[]).await.says(200, "Cannot reach the broker").says(200, "Replay 3 messages?");
    site.post(&site.url("look", &[]), &[]).await;
    until("failures", "Cannot reach the broker").await.says(200, "order 2 failed");
    proxy.cut();
    site.confirm(&preview, &[]).await.says(200, "Replayed 3 messages");
    until("failures", "No dead letters").await;
}
