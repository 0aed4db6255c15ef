//! `overview`, `check`, `protect` and looks, with the management API. Each test has a vhost of its own.

use std::time::Duration;

use lapin_poison_guard::dlq::{Error, Filter, Health, Layout, Management};
use lapin_poison_guard::testing::QueueType;
use lapin_poison_guard::{Message, OnPoison, PoisonGuard, Quarantine, RetryPolicy};
use reqwest::Method;
use serde_json::{Value, json};

use crate::program::run;
use crate::support::{env, unique, url, wait_until};
use crate::world::World;

const DAY: u64 = 86_400_000;

pub struct Vhost {
    pub world: World,
    name: String,
    /// The API, as a user with the tag `monitoring` and no right to any queue.
    monitor: String,
}

async fn request(method: Method, path: &str, body: Value) -> String {
    // It installs the TLS provider that the client needs.
    Management::new(&env("RABBITMQ_MANAGEMENT_URL"), None, None).unwrap();
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
    let request = client.request(method, format!("{}/api/{path}", env("RABBITMQ_MANAGEMENT_URL")));
    let response = if body.is_null() { request } else { request.json(&body) }.send().await.unwrap();
    let (status, text) = (response.status(), response.text().await.unwrap());
    assert!(status.is_success(), "{path}: {text}");
    text
}

impl Vhost {
    pub async fn new() -> Self {
        let (name, amqp) = (unique("vhost"), url().parse::<lapin::uri::AMQPUri>().unwrap().authority);
        request(Method::PUT, &format!("vhosts/{name}"), json!({})).await;
        request(Method::PUT, &format!("users/{name}"), json!({ "password": "p@ss/hunter2", "tags": "monitoring" }))
            .await;
        for (user, rights) in [(&amqp.userinfo.username, ".*"), (&name, "^$")] {
            let rights = json!({ "configure": rights, "write": rights, "read": rights });
            request(Method::PUT, &format!("permissions/{name}/{user}"), rights).await;
        }
        let api = env("RABBITMQ_MANAGEMENT_URL");
        let monitor = format!("http://{name}:p%40ss%2Fhunter2@{}", api.rsplit('@').next().unwrap());
        let login = format!("{}:{}", amqp.userinfo.username, amqp.userinfo.password);
        let mut world = World::at(&format!("amqp://{login}@{}:{}/{name}", amqp.host, amqp.port)).await;
        (world.queue, world.dlq, world.other) = ("q".into(), "q.dlq".into(), "other".into());
        Self { world, name, monitor }
    }

    pub async fn policy(&self, kind: &str, name: &str, pattern: &str, definition: Value) {
        let policy = json!({ "pattern": pattern, "definition": definition, "apply-to": "queues", "priority": 7 });
        request(Method::PUT, &format!("{kind}/{}/{name}", self.name), policy).await;
    }

    fn monitor(&self) -> Management {
        Management::new(&self.monitor, Some(&self.world.url), None).unwrap()
    }

    /// The flags for the CLI, as the monitoring user or as the administrator.
    fn flags(&self, admin: bool) -> String {
        let api = if admin { env("RABBITMQ_MANAGEMENT_URL") } else { self.monitor.clone() };
        format!("--url {} --management-url {api}", self.world.url)
    }

    /// Waits until the findings of `check` that are not ok are these: health, name and a part of the note.
    async fn expect(&self, queue: &str, expected: &[(Health, &str, &str)]) {
        let (management, start) = (self.monitor(), std::time::Instant::now());
        wait_until("check finds what is expected", async || {
            let mut found = management.check(queue, |layout| layout, u32::MAX).await.unwrap();
            found.retain(|finding| finding.health != Health::Ok);
            let has = |(health, name, note): &(Health, &str, &str)| {
                found
                    .iter()
                    .any(|it| it.health == *health && it.name == *name && it.note.as_ref().unwrap().contains(note))
            };
            let same = found.len() == expected.len() && expected.iter().all(has);
            assert!(same || start.elapsed().as_secs() < 30, "{found:?}");
            same
        })
        .await;
    }

    async fn definition(&self, policy: &str) -> Value {
        let policy = request(Method::GET, &format!("policies/{}/{policy}", self.name), Value::Null).await;
        policy.parse::<Value>().unwrap()["definition"].take()
    }

    /// What a guard of format 1 with ordering declared.
    pub async fn declare_format_1(&self) {
        let kept = json!({ "x-queue-type": "quorum", "x-delivery-limit": i32::MAX });
        self.world.declare_with("q", json!({ "x-queue-type": "classic", "x-single-active-consumer": true })).await;
        for queue in ["q.dlq", "q.suspects", "q.parked"] {
            self.world.declare_with(queue, kept.clone()).await;
        }
        self.exchange("q.dlx", "fanout", &["q.dlq"]).await;
        self.exchange("q.guard", "direct", &["q", "q.suspects", "q.parked"]).await;
    }

    async fn exchange(&self, name: &str, kind: &str, queues: &[&str]) {
        request(Method::PUT, &format!("exchanges/{}/{name}", self.name), json!({ "type": kind, "durable": true }))
            .await;
        for queue in queues {
            let key = if kind == "direct" { queue } else { "" };
            request(Method::POST, &format!("bindings/{}/e/{name}/q/{queue}", self.name), json!({ "routing_key": key }))
                .await;
        }
    }

    /// Shows that an operator's length limit and TTL, which no policy can lift, discard nothing.
    pub async fn assert_protected(&self) {
        self.policy("operator-policies", "cap", r"^q\.dlq$", json!({ "max-length": 3 })).await;
        self.policy("operator-policies", "ttl", r"^q\.(parked|suspects)$", json!({ "message-ttl": 1 })).await;
        for queue in ["q.parked", "q.suspects"] {
            let depth = self.world.depth("q.dlq").await;
            // A policy takes effect a moment after it is set, and a TTL only on later messages.
            wait_until("a message expires", async || {
                self.world.channel().queue_purge(queue.into(), Default::default()).await.unwrap();
                self.world.publish(queue, json!({}), "expired").await;
                tokio::time::sleep(Duration::from_millis(200)).await;
                self.world.depth("q.dlq").await > depth
            })
            .await;
        }
        let mut confirmed = Vec::new();
        for _ in 0..10 {
            let sent = self.world.channel().basic_publish(
                "".into(),
                "q.dlq".into(),
                Default::default(),
                b"new",
                Default::default(),
            );
            confirmed.push(sent.await.unwrap().await.unwrap().is_ack());
        }
        assert!(confirmed.contains(&false), "a full DLQ refuses");
        assert_eq!(self.world.bodies("q.dlq").await[..2], ["expired"; 2]);
    }

    pub async fn remove(self) {
        drop(self.world);
        for what in ["vhosts", "users"] {
            request(Method::DELETE, &format!("{what}/{}", self.name), Value::Null).await;
        }
    }
}

fn guard() -> PoisonGuard<anyhow::Error> {
    PoisonGuard::new(async |_: Message| anyhow::Ok(())).retry(RetryPolicy::new().delays([Duration::from_secs(7200)]))
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn what_can_lose_a_message_is_critical_and_protect_mends_it_and_keeps_harmless_keys_needs_management() {
    use Health::{Critical, Warning};
    let vhost = Vhost::new().await;
    vhost.world.set_up(guard()).await;
    vhost.expect("q", &[]).await;
    let broad = json!({
        "message-ttl": 3_600_000, "expires": DAY, "max-length": 1000, "overflow": "drop-head", "delivery-limit": 5,
        "queue-leader-locator": "balanced",
    });
    vhost.policy("policies", "broad", r"^q\.(dlq|suspects)", broad).await;
    let unbind = vhost.world.channel().queue_unbind("q".into(), "q.guard".into(), "q".into(), Default::default());
    unbind.await.unwrap();
    let notes = ["deletes it", "removes messages after 1h", "removes the oldest", "put back 5 times"];
    let mut expected =
        Vec::from_iter(["q.dlq", "q.suspects"].iter().flat_map(|queue| notes.map(|note| (Critical, *queue, note))));
    expected.push((Critical, "q", "is not bound to \"q.guard\""));
    // Any of the guard's queues names it.
    vhost.expect("q.dlq", &expected).await;
    let (monitor, admin) = (vhost.flags(false), vhost.flags(true));
    run(&format!("check q {monitor}")).await.says(2, "the policy \"broad\"").says(2, "Fix: `poison-guard protect");
    run(&format!("list q.dlq {monitor}")).await.says(1, "delivery limit of 5");

    run(&format!("protect q --dry-run {monitor}")).await.says(0, "in place of \"broad\"").says(0, "Would set");
    run(&format!("protect q {admin}")).await.says(1, "pass --yes");
    run(&format!("protect q --yes {monitor}")).await.says(1, "`policymaker`");
    vhost.expect("q", &expected).await;
    run(&format!("protect q --yes {admin}")).await.says(0, "Set the policies and the missing bindings");
    vhost.expect("q", &[]).await;
    let kept = json!({
        "max-length": 1000, "queue-leader-locator": "balanced", "overflow": "reject-publish", "delivery-limit": i32::MAX,
    });
    assert_eq!(vhost.definition("q.dlq-protection").await, kept);
    run(&format!("protect q --yes {admin}")).await.says(0, "nothing");
    run(&format!("list q.dlq {monitor}")).await.says(0, "FAILED AT");

    vhost.policy("operator-policies", "host", r"^q\.", json!({ "message-ttl": 60_000 })).await;
    let early = "dead-lettered early";
    vhost
        .expect("q", &[(Critical, "q.dlq", "after 1m"), (Warning, "q.suspects", early), (Warning, "q.retry.2h", early)])
        .await;
    run(&format!("protect q --yes {admin}")).await.says(3, "no policy can overrule the operator policy \"host\"");
    vhost.remove().await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn protect_gives_queues_of_format_1_their_protection_and_keeps_retention_needs_management() {
    let vhost = Vhost::new().await;
    vhost.declare_format_1().await;
    vhost.policy("policies", "retention", r"\.dlq$", json!({ "message-ttl": 30 * DAY })).await;
    vhost.expect("q", &["q.dlq", "q.suspects", "q.parked"].map(|queue| (Health::Warning, queue, "format 1"))).await;
    run(&format!("check q --ordered --delays 0s --url {}", vhost.world.url))
        .await
        .says(0, "format 1")
        .says(0, "went unchecked");
    run(&format!("protect q --yes {}", vhost.flags(true))).await.says(0, "Set 3 policies");
    vhost.expect("q", &[]).await;
    run(&format!("check q {}", vhost.flags(false))).await.says(0, "keeps dead letters for 30d");
    vhost.assert_protected().await;
    vhost.remove().await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_guard_that_drops_and_counts_is_healthy_with_no_dlq_needs_management() {
    let vhost = Vhost::new().await;
    let dropping = || guard().quarantine(Quarantine::drop_and_count());
    vhost.world.set_up(dropping()).await;
    vhost.expect("q", &[]).await;

    let layout = Layout::of(&dropping(), "q").unwrap();
    let findings = layout.check(vhost.world.endpoint(), 0).await.unwrap();
    assert!(findings.iter().all(|finding| finding.health == Health::Ok), "{findings:?}");
    let printed = run("topology q --delays 2h --drop-and-count --json").await.json().remove(0);
    assert_eq!(printed, layout.definitions("/").unwrap());
    assert!(!json!([printed, layout.roles()]).to_string().contains(".dl"));
    vhost.remove().await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn check_reads_the_guard_s_settings_and_judges_the_work_queue_needs_management() {
    use Health::{Critical, Warning};
    let vhost = Vhost::new().await;
    let world = &vhost.world;
    world.declare_with("q", json!({ "x-queue-type": "quorum", "x-delivery-limit": 50 })).await;
    world.declare("failures", QueueType::Classic).await;
    vhost.exchange("mine", "fanout", &["failures"]).await;
    let guard = guard().name_prefix("p").quarantine(Quarantine::new().exchange("mine"));
    world.set_up(guard.ordered_by(|_| Some("k".into()), OnPoison::Park)).await;
    world.channel().queue_purge("q".into(), Default::default()).await.unwrap();
    let single = (Warning, "q", "no single active consumer");
    vhost.expect("q", &[(Critical, "q", "it has no dead-letter exchange"), single]).await;
    run(&format!("list q {}", vhost.flags(false))).await.says(1, "\"p.dlq\"");

    run(&format!("protect q --yes {}", vhost.flags(true))).await.says(3, "no policy can overrule that argument");
    let passed = (Warning, "q", "passed by later ones");
    vhost.expect("q", &[passed, single]).await;
    assert_eq!(vhost.definition("q-protection").await["dead-letter-exchange"], "mine");
    world.publish("p.suspects", json!({}), "suspect").await;
    world.delete("p.retry.2h").await;
    let gone = (Critical, "p.retry.2h", "was deleted");
    vhost.expect("q", &[passed, single, gone, (Warning, "p.suspects", "when a consumer died")]).await;
    vhost.remove().await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn the_overview_has_each_guard_and_each_dlq_past_the_first_page_worst_first_needs_management() {
    let vhost = Vhost::new().await;
    let world = &vhost.world;
    world.set_up(guard()).await;
    let dlx = |queue: &str| json!({ "x-dead-letter-exchange": "", "x-dead-letter-routing-key": queue });
    let mut delay = dlx("mail");
    delay["x-message-ttl"] = 1000.into();
    let others = [("mail", dlx("morgue")), ("mail.wait", delay), ("morgue", json!({})), ("pay", json!({}))];
    for (queue, arguments) in others.into_iter().chain([("pay_error", json!({ "x-max-length": 9 }))]) {
        world.declare_with(queue, arguments).await;
    }
    let filler = Vec::from_iter(
        (0..500).map(|n| json!({ "name": format!("a{n}"), "durable": true, "auto_delete": false, "arguments": {} })),
    );
    request(Method::POST, &format!("definitions/{}", vhost.name), json!({ "queues": filler })).await;
    for (queue, count) in [("q", 1), ("q.retry.2h", 2), ("q.suspects", 3), ("q.dlq", 4), ("morgue", 5)] {
        for _ in 0..count {
            world.publish(queue, json!({}), "x").await;
        }
    }
    let expected = json!([
        ["critical", "pay", "pay_error", 0, null, null, 0],
        ["warning", "mail", "morgue", 0, null, null, 5],
        ["warning", "q", "q.dlq", 1, 2, 3, 4],
    ]);
    let start = std::time::Instant::now();
    wait_until("the statistics are in", async || {
        let rows = run(&format!("overview --json {}", vhost.flags(false))).await.says(0, "").json();
        let columns = ["health", "queue", "dlq", "backlog", "retries", "suspects", "dead"];
        let rows: Value = rows.iter().map(|row| json!(columns.map(|name| &row[name]))).collect();
        assert!(rows == expected || start.elapsed().as_secs() < 40, "{rows}");
        rows == expected
    })
    .await;
    assert!(
        world.entries("q.dlq").await[0].properties().headers().iter().flatten().next().is_none(),
        "it took no look"
    );
    vhost.remove().await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_look_goes_by_the_limit_that_the_api_shows_needs_management() {
    let vhost = Vhost::new().await;
    vhost.world.declare("pay_error", QueueType::Quorum).await;
    vhost.world.publish("pay_error", json!({}), "x").await;
    vhost.policy("policies", "limit", ".*", json!({ "delivery-limit": 3 })).await;
    let dlq = vhost.world.open("pay_error").await.management(vhost.monitor());
    let error = dlq.browse(&Filter::default(), drop).await.unwrap_err();
    assert!(matches!(&error, Error::HarmfulLook { harm, .. } if harm.contains("\"limit\"")), "{error}");
    run(&format!("protect pay_error --yes {}", vhost.flags(true))).await.says(0, "Set 1 policy");
    for _ in 0..22 {
        assert_eq!(dlq.browse(&Filter::default(), drop).await.unwrap().seen, 1);
    }
    if env("RABBITMQ_VERSION").starts_with("4.3") {
        vhost.world.declare("ship_error", QueueType::Quorum).await;
        let keys = json!({ "delivery-limit": -1, "delayed-retry-type": "all", "delayed-retry-min": 60_000 });
        vhost.policy("policies", "limit", ".*", keys).await;
        run(&format!("list ship_error {}", vhost.flags(false))).await.says(1, "\"limit\" sets `delayed-retry`");
    }
    // What the API's "get messages" returns can be imported.
    let get = json!({ "count": 9, "ackmode": "ack_requeue_true", "encoding": "base64" });
    let got = request(Method::POST, &format!("queues/{}/pay_error/get", vhost.name), get).await;
    vhost.world.open("q.dlq").await.import(&Filter::default(), std::io::Cursor::new(got), "").await.unwrap();
    assert_eq!(vhost.world.bodies("q.dlq").await, ["x"]);
    vhost.remove().await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn the_api_honours_the_ca_file_and_no_error_shows_a_password_needs_management_needs_tls() {
    let vhost = Vhost::new().await;
    let (amqp, tls, monitor) = (&vhost.world.url, env("RABBITMQ_MANAGEMENT_TLS_URL"), &vhost.monitor);
    let overview = async |amqp: &str, api: &str| {
        let ran = run(&format!("overview --url {amqp} --management-url {api}")).await;
        assert!(!format!("{ran:?}").contains("hunter2"), "{ran:?}");
        ran
    };
    overview(amqp, &tls).await.says(1, "certificate");
    overview(amqp, &format!("{tls} --ca-file '{}'", env("AMQPS_CA"))).await.says(0, "no guarded queue");
    let host = monitor.rsplit('@').next().unwrap();
    for api in [format!("{monitor}/api/"), format!("'{monitor}/#/queues'"), format!("http://{host}")] {
        overview(amqp, &api).await.says(0, "STATE");
    }
    overview(amqp, &format!("{monitor}/elsewhere")).await.says(1, "check the URL's path");
    overview(&url(), monitor).await.says(1, "permission in");
    overview(amqp, &monitor.replace("p%40", "")).await.says(1, "check the password");
    for api in [monitor.replace("%2F", "/"), monitor.replace("p%40ss%2F", "1/"), monitor.replace("http://", "")] {
        overview(amqp, &api).await.says(1, "is not of the form");
    }
    overview(&amqp.replace("amqp:", "amqps:"), &format!("http://{host}")).await.says(1, "is not sent over http");
    assert!(!format!("{:?}", vhost.monitor()).contains("hunter2"));
    vhost.remove().await;
}
