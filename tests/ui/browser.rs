//! The program, in real Chromium, against RabbitMQ.

use serde_json::json;

use crate::chromium::{Chromium, ENTER};
use crate::program::start;
use crate::world::{World, body, id, numbers};

#[tokio::test]
#[ignore = "needs RabbitMQ and Chromium: run scripts/test"]
async fn needs_chromium_a_person_finds_mends_and_replays_messages() {
    let world = World::real().await;
    world.with_failures(300).await;
    let ((_program, site), browser) = tokio::join!(start(&world, &["--allow-changes"]), Chromium::start());
    browser.open(&site.link).await;
    browser.press(&world.dlq).await;
    browser.shows("300 dead letters").await;
    browser.shows("05:30:00").await;

    // Search by keyboard alone. The filter is in the address, and Back undoes it.
    browser.keys(&format!("/order 7 f{ENTER}")).await;
    browser.shows("1 message found").await;
    assert_eq!(browser.eval("location.href").await, site.url("failures", &[("reason", "order 7 f")]));
    browser.call("/back", json!({})).await;
    browser.shows("300 messages").await;

    // A typed time is in the reader's zone too.
    browser.press("More filters").await;
    browser.fill("reason", "").await;
    browser.fill("until", &format!("2026-03-01 05:33{ENTER}")).await;
    browser.shows("3 messages found").await;

    browser.click("//input[@data-pick-all]").await;
    browser.click(&format!("//input[@value='{}']", id(0))).await;
    browser.shows("2 selected").await;
    browser.press("Discard…").await;
    browser.fill("why", "test data").await;
    browser.eval("[1, 2].map(() => document.querySelector('button.primary').click())").await;
    browser.shows("Discarded 2 messages").await;

    browser.open(&site.url("message", &[("id", &id(0).to_string())])).await;
    browser.shows("298 dead letters").await;
    browser.press("Edit…").await;
    browser.fill("new-body", "\nmended\né").await;
    browser.press("Preview the edit").await;
    browser.shows("+mended").await;
    browser.press("Edit further").await;
    browser.press("Preview the edit").await;
    browser.fill("why", &format!("a typo{ENTER}")).await;
    browser.press("Open the message").await;
    browser.shows("a typo").await;
    browser.shows("mended").await;
    let entries = world.entries(&world.dlq).await;
    assert_eq!(body(entries.last().unwrap()), "\nmended\né");

    // The replay goes on while its page is closed, and another page leads back to it.
    browser.press("Failures").await;
    browser.shows("298 messages").await;
    browser.press("Replay…").await;
    browser.fill("why", "it is fixed").await;
    browser.fill("rate", &format!("3{ENTER}")).await;
    browser.shows("Replaying 298 messages").await;
    browser.open("about:blank").await;
    let before = world.depth(&world.queue).await;
    world.wait_for(&world.queue, |depth| depth > before + 1).await;
    browser.open(&site.url("failures", &[])).await;
    browser.keys("/half-typed").await;
    let progress = async || browser.eval("document.querySelector('progress').value").await;
    let first = progress().await;
    crate::support::wait_until("the progress moves", async || progress().await != first).await;
    assert_eq!(browser.eval("document.activeElement.value").await, "half-typed");
    browser.press("Replaying 298 messages").await;
    browser.press("Stop").await;
    browser.shows("Stopped").await;
    let mut left = world.bodies(&world.dlq).await;
    left.pop();
    assert_eq!(left, numbers(3 + world.depth(&world.queue).await as u64..300));

    browser.press("Audit trail").await;
    browser.shows("it is fixed").await;
    browser.finish().await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ and Chromium: run scripts/test"]
async fn needs_chromium_a_messages_text_stays_text_and_fits_a_phone() {
    let world = World::real().await;
    let markup = format!("\"'></textarea></title><marquee id=\"made\">\u{202e}{}", "W".repeat(180));
    let mut line = world.failure(0);
    for name in [
        "exception-class",
        "failure-reason",
        "failure-detail",
        "cause",
        "consumer-version",
        "original-routing-key",
        "order-key",
        "order-token",
    ] {
        line["headers"][format!("dlq-{name}")] = markup.as_str().into();
    }
    line["headers"][&markup] = markup.as_str().into();
    line["properties"]["content_type"] = "text/html".into();
    line["body"] = markup.repeat(1000).into();
    world.with([line]).await;
    let ((_program, site), browser) = tokio::join!(start(&world, &["--allow-changes"]), Chromium::start());
    let phone = json!({ "width": 360, "height": 740, "deviceScaleFactor": 1, "mobile": false });
    browser.call("/goog/cdp/execute", json!({ "cmd": "Emulation.setDeviceMetricsOverride", "params": phone })).await;

    let first = id(0).to_string();
    let edit = site.preview("edit", &[("header-name", "a"), ("header-value", &markup)]).await.url.to_string();
    site.confirm(&site.preview("release", &[("queue", &markup), ("key", &markup)]).await, &[]).await;
    let pages =
        ["failures", "message", "parked", "edit"].map(|page| site.url(page, &[("id", &first), ("reason", &markup)]));
    for url in pages.iter().chain([&edit]) {
        browser.open(url).await;
        browser.shows("<marquee").await;
        let faults = "[document.querySelectorAll('marquee').length, document.body.innerText.includes('\\u202e'), \
                      document.documentElement.scrollWidth > innerWidth]";
        assert_eq!(browser.eval(faults).await, json!([0, false, false]), "{url}");
    }
    browser.finish().await;
}
