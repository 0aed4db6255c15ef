//! Who gets in, and what they may do.

use axum::Router;
use axum::extract::Request;
use axum::middleware::map_request;
use lapin_poison_guard::dlq::Filter;
use lapin_poison_guard::ui::{Ui, User};

use crate::site::{Site, encode, listener, send};
use crate::world::{World, id};

const PAGES: [&str; 9] = ["", "queues", "failures", "message", "parked", "audit", "export", "body", "script.js"];

#[tokio::test]
async fn each_page_needs_the_token_and_a_known_host() {
    let world = World::fake();
    world.with_failures(1).await;
    let (site, first) = (Site::of(&world).await, id(0).to_string());
    site.get("failures", &[]).await;
    let token = site.link.split('/').nth(3).unwrap();
    assert!(token.len() == 32 && !Site::of(&world).await.link.contains(token));
    for page in PAGES {
        let url = site.url(page, &[("id", &first)]);
        for wrong in ["/", &format!("/{}/", &token[..31]), &format!("/{token}0/"), &format!("/{}/", "0".repeat(32))] {
            send(site.client.get(url.replace(&format!("/{token}/"), wrong)))
                .await
                .says(403, "the whole link")
                .lacks(token);
        }
        for host in ["other.example", "localhost.other.example", "127.0.0.1.other.example:80"] {
            send(site.client.get(&url).header("host", host)).await.says(403, "--allow-host");
        }
        for host in ["localhost:9", "127.0.0.1", "[::1]:8080", "OPS.example:443"] {
            let answer = send(site.client.get(&url).header("host", host)).await;
            assert_eq!(answer.status, 200, "{page} at {host}");
            assert!(answer.headers["content-security-policy"].to_str().unwrap().starts_with("default-src 'none'"));
            assert_eq!(answer.headers["cache-control"], "no-store");
        }
    }
}

#[tokio::test]
async fn a_change_must_come_from_the_page_itself() {
    let world = World::fake();
    world.with_failures(2).await;
    let site = Site::of(&world).await;
    let preview = site.preview("discard", &[]).await;
    let confirm = |headers: &[(&str, &str)]| {
        let request = site.client.post(preview.url.clone()).body("why=test");
        send(headers.iter().fold(request, |request, (name, value)| request.header(*name, *value)))
    };
    let own = preview.url.origin().ascii_serialization();
    for headers in [
        &[][..],
        &[("origin", "null")],
        &[("origin", "http://other.example")],
        &[("origin", "http://127.0.0.1:1")],
        &[("sec-fetch-site", "same-site"), ("origin", &own)],
        &[("sec-fetch-site", "cross-site")],
    ] {
        confirm(headers).await.says(403, "nothing was done");
    }
    send(site.client.get(format!("{}&why=test", preview.url))).await.says(200, "Discard 2 messages?");
    confirm(&[("origin", &own)]).await;
    site.ended(&preview).await.says(200, "Discarded 2 messages");
}

#[tokio::test]
async fn it_is_read_only_by_default_and_opens_only_the_named_queues() {
    let world = World::fake();
    world.with_failures(2).await;
    let site = Site::serve(Ui::new(world.endpoint()).queue(&world.dlq), &world.dlq).await;
    site.get("failures", &[]).await.says(200, "Read-only").lacks("Replay…").lacks("Discard…");
    for page in ["preview", "change", "stop", "edit"] {
        site.post(&site.url(page, &[("action", "discard")]), &[("why", "x")]).await.says(403, "--allow-changes");
    }
    Site::at(&site.link, &world.queue).get("failures", &[]).await.says(404, "not one of the dead-letter queues");
    assert_eq!(world.depth(&world.dlq).await, 2);
}

#[tokio::test]
async fn a_service_mounts_it_under_any_path_behind_its_own_login() {
    let world = World::fake();
    let dlq = world.with_failures(2).await;
    let pages = Ui::new(world.endpoint()).queue(&world.dlq).allow_changes(true).router();
    let as_user = |user: User| {
        pages.clone().layer(map_request(move |mut request: Request| {
            request.extensions_mut().insert(user.clone());
            async { request }
        }))
    };
    let service = Router::new()
        .nest_service("/admin/dead-letters", as_user(User::new("operator-1")))
        .nest("/view", as_user(User::new("viewer-1").read_only(true)))
        .nest_service("/forgot-the-login", pages.clone())
        .fallback_service(as_user(User::new("root")));
    let listener = listener().await;
    let root = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, service).into_future());
    let at = |path: &str| Site::at(&format!("{root}{path}/"), &world.dlq);

    let site = at("/admin/dead-letters");
    for (path, mount) in [
        ("/admin/dead-letters", "/admin/dead-letters"),
        ("/admin/dead-letters/", "/admin/dead-letters"),
        ("/view", "/view"),
        ("/", ""),
    ] {
        let page = site.until(&format!("{root}{path}"), |page| page.text().contains(&world.dlq)).await;
        assert_eq!(page.links("failures"), [format!("{root}{mount}/failures?{}", encode(&[("dlq", &world.dlq)]))]);
        assert_eq!(send(site.client.get(&page.links("style.css")[0])).await.status, 200);
    }
    at("/forgot-the-login").get("failures", &[]).await.says(403, "Nobody is logged in");

    let preview = site.preview("discard", &[]).await;
    let as_viewer = preview.url.as_str().replace("/admin/dead-letters", "/view");
    site.post(&as_viewer, &[("why", "x")]).await.says(403, "read-only");
    site.confirm(&preview, &[]).await.says(200, "Discarded 2 messages");
    let action = dlq.audit(&Filter::default()).await.unwrap().pop().unwrap();
    assert_eq!([action.action.to_string(), action.operator, action.why], ["discard", "operator-1", "a test"]);
}
