#[path = "../../examples/metrics.rs"]
mod example;

use std::collections::BTreeMap;
use std::{fmt, io};

use lapin::BasicProperties;
use lapin_poison_guard::dlq::{Dlq, Filter};
use lapin_poison_guard::testing::FakeBroker;
use lapin_poison_guard::{Message, OnPoison, PoisonGuard, Quarantine, ResultExt, RetryPolicy};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::child::{self, Child};
use crate::support::{Kind, Rig, Running, wait_until};

/// The samples of a scrape, by name and labels.
#[derive(Debug)]
struct Scrape(BTreeMap<String, f64>);

impl Scrape {
    fn parse(page: &str) -> Self {
        let samples = page.lines().filter(|line| !line.starts_with('#')).filter_map(|line| line.rsplit_once(' '));
        Self(samples.map(|(series, value)| (series.into(), value.parse().unwrap())).collect())
    }

    async fn get(address: &str) -> Self {
        let (mut server, mut reply) = (tokio::net::TcpStream::connect(address).await.unwrap(), String::new());
        server.write_all(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n").await.unwrap();
        server.read_to_string(&mut reply).await.unwrap();
        Self::parse(reply.split_once("\r\n\r\n").unwrap().1)
    }

    /// The series of `poison_guard_<name>` that have these labels.
    fn values(&self, name: &str, labels: &[&str]) -> Vec<f64> {
        let start = format!("poison_guard_{name}{{");
        let wanted = |series: &str| series.starts_with(&start) && labels.iter().all(|label| series.contains(label));
        self.0.iter().filter(|(series, _)| wanted(series)).map(|(_, value)| *value).collect()
    }
}

/// Records what this thread reports, which in a `tokio::test` is all that the guard does.
struct Recorder {
    handle: PrometheusHandle,
    _installed: metrics::LocalRecorderGuard<'static>,
}

impl Recorder {
    fn new() -> Self {
        let recorder = Box::leak(Box::new(PrometheusBuilder::new().build_recorder()));
        Self { handle: recorder.handle(), _installed: metrics::set_default_local_recorder(recorder) }
    }

    fn scrape(&self) -> Scrape {
        Scrape::parse(&self.handle.render())
    }

    async fn wait_for(&self, name: &str, value: f64) {
        wait_until(&format!("{name} is {value}"), async || self.scrape().values(name, &[]) == [value]).await;
    }
}

async fn obey(message: Message) -> anyhow::Result<()> {
    match message.body() {
        b"ok" => Ok(()),
        b"poison" => Ok(Err(anyhow::anyhow!("poison")).non_retryable()?),
        b"outage" => Err(io::Error::from(io::ErrorKind::TimedOut).into()),
        b"panic" => panic!("as told"),
        b"hang" => std::future::pending().await,
        _ => anyhow::bail!("puzzling"),
    }
}

fn start(broker: &FakeBroker, guard: PoisonGuard<anyhow::Error>) -> Running {
    let broker = broker.clone();
    Running::spawn(guard, async move |guard| guard.consume(&broker, "orders").await)
}

#[tokio::test(start_paused = true)]
async fn attempts_are_counted_by_outcome_class_and_cause_in_series_that_start_at_zero() {
    let (recorder, broker) = (Recorder::new(), FakeBroker::new());
    let guard = || PoisonGuard::new(obey).retry(RetryPolicy::new().max_attempts(3)).max_body_size(8);
    broker.run_until_idle(guard(), "orders").await.unwrap();
    let before = recorder.scrape().values("messages_total", &[]);
    assert!(before.iter().all(|count| *count == 0.0));

    for body in ["ok", "ok", "ok", "poison", "poison", "outage", "other", "panic", "far too large"] {
        broker.publish("orders", body);
    }
    broker.run_until_idle(guard(), "orders").await.unwrap();

    let after = recorder.scrape();
    let expected = [
        ("handled", "", "", 3.0),
        ("retried", "transient", "", 2.0),
        ("retried", "unknown", "", 2.0),
        ("quarantined", "non-retryable", "non-retryable", 2.0),
        ("quarantined", "transient", "exhausted", 1.0),
        ("quarantined", "unknown", "exhausted", 1.0),
        ("quarantined", "non-retryable", "panic", 1.0),
        ("quarantined", "non-retryable", "too-large", 1.0),
    ];
    for (outcome, class, cause, count) in expected {
        let labels = format!(r#"queue="orders",outcome="{outcome}",class="{class}",cause="{cause}""#);
        assert_eq!(after.values("messages_total", &[&labels]), [count], "{labels}");
    }
    let all = after.values("messages_total", &[]);
    assert_eq!((all.len(), all.iter().sum()), (before.len(), 13.0));
    assert_eq!(after.values("handler_seconds_count", &[]), [12.0]);
    assert!(after.values("confirm_seconds_count", &[])[0] >= 1.0);
}

#[tokio::test(start_paused = true)]
async fn labels_stay_bounded_when_each_message_has_its_own_route_and_error_name() {
    #[derive(thiserror::Error)]
    #[error("it failed")]
    struct Unique(String);
    impl fmt::Debug for Unique {
        fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str(&self.0)
        }
    }
    let (recorder, broker) = (Recorder::new(), FakeBroker::new());
    (0..500).for_each(|n| broker.publish_with("orders", &format!("Route{n}"), BasicProperties::default(), ""));
    let guard = PoisonGuard::new(async |message: Message| Err(Unique(message.routing_key().into())))
        .retry(RetryPolicy::new().max_attempts(1))
        .quarantine(Quarantine::drop_and_count());

    broker.run_until_idle(guard, "orders").await.unwrap();

    let scrape = recorder.scrape();
    assert_eq!(scrape.values("dropped_total", &[r#"error="other""#]), [400.0]);
    assert_eq!(scrape.values("messages_total", &["dropped", "unknown", "exhausted"]), [500.0]);
    assert_eq!(scrape.0.keys().filter(|series| series.contains("Route")).count(), 100);
}

#[tokio::test(start_paused = true)]
async fn waiting_suspects_and_a_lost_queue_show() {
    let (recorder, broker) = (Recorder::new(), FakeBroker::new());
    (0..3).for_each(|_| broker.publish("orders", ""));
    (0..2).for_each(|_| broker.look("orders", lapin_poison_guard::testing::Requeue::Close));
    let sleep = |seconds| tokio::time::sleep(std::time::Duration::from_secs(seconds));
    let slow = PoisonGuard::new(async move |_: Message| {
        sleep(60).await;
        anyhow::Ok(())
    });
    let operator = async {
        for (seconds, levels) in [(30, [[2.0], [0.0]]), (200, [[0.0], [1.0]])] {
            sleep(seconds).await;
            assert_eq!(["suspects", "queues_lost_total"].map(|name| recorder.scrape().values(name, &[])), levels);
            broker.delete("orders.retry.10m");
        }
    };
    tokio::join!(slow.shutdown_on(sleep(240)).consume(&broker, "orders"), operator).0.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_key_that_waits_for_an_operator_is_told_from_one_that_waits_for_a_retry() {
    let (recorder, broker) = (Recorder::new(), FakeBroker::new());
    let guard = PoisonGuard::new(obey)
        .retry(RetryPolicy::new().delays([std::time::Duration::from_secs(3600)]))
        .ordered_by(|message| Some(message.routing_key().into()), OnPoison::Park);
    let running = start(&broker, guard);
    recorder.wait_for("dlq_depth", 0.0).await;
    let publish = |key, body| broker.publish_with("orders", key, BasicProperties::default(), body);

    publish("a", "outage");
    recorder.wait_for("parked_keys", 1.0).await;
    assert_eq!(recorder.scrape().values("blocked_keys_total", &[]), [0.0]);

    ["poison", "ok", "ok"].into_iter().for_each(|body| publish("b", body));
    for (name, value) in
        [("blocked_keys_total", 1.0), ("parked_keys", 2.0), ("parked_messages", 2.0), ("dlq_depth", 1.0)]
    {
        recorder.wait_for(name, value).await;
    }

    let dlq = Dlq::connect(&broker, "orders.dlq").await.unwrap();
    dlq.discard(dlq.plan(Filter::default()).await.unwrap(), "junk").await.unwrap();
    for (name, value) in [("parked_keys", 1.0), ("parked_messages", 0.0), ("dlq_depth", 0.0)] {
        recorder.wait_for(name, value).await;
    }
    running.stop().await;
    assert_eq!(recorder.scrape().values("parked_keys", &[]), [0.0]);
}

#[tokio::test(start_paused = true)]
async fn gauges_rise_and_fall_with_a_stall_an_outage_and_running_handlers() {
    let (recorder, broker) = (Recorder::new(), FakeBroker::new());
    let running = start(&broker, PoisonGuard::new(obey).retry(RetryPolicy::new().max_attempts(1)).breaker(2));
    recorder.wait_for("dlq_depth", 0.0).await;

    broker.set_alarm(true);
    broker.publish("orders", "poison");
    recorder.wait_for("stalled", 1.0).await;
    broker.set_alarm(false);
    recorder.wait_for("stalled", 0.0).await;

    (0..2).for_each(|_| broker.publish("orders", "outage"));
    recorder.wait_for("breaker_open", 1.0).await;
    broker.publish("orders", "ok");
    recorder.wait_for("breaker_open", 0.0).await;

    (0..3).for_each(|_| broker.publish("orders", "hang"));
    recorder.wait_for("in_flight", 3.0).await;
    running.stop().await;
    assert_eq!(recorder.scrape().values("in_flight", &[]), [0.0]);
}

#[test]
#[ignore = "needs RabbitMQ: run scripts/test"]
fn a_scrape_of_the_example_has_each_series_that_the_alerts_select_before_anything_fails() {
    match child::role() {
        Some(_) => example::main().unwrap(),
        None => scrape_the_example(),
    }
}

#[tokio::main]
async fn scrape_the_example() {
    let rig = Rig::new(Kind::Quorum).await;
    let mut consumer = Child::start("example", &[("QUEUE", &rig.queue), ("PORT", "0")]);
    let address = loop {
        if let Some(address) = consumer.line().await.strip_prefix("metrics at ") {
            break address.to_owned();
        }
    };
    let depth_is = async |depth| Scrape::get(&address).await.values("dlq_depth", &[]) == [depth];
    wait_until("the DLQ shows as empty", async || depth_is(0.0).await).await;

    let scrape = Scrape::get(&address).await;
    let queue = format!("queue={:?}", rig.queue);
    let selectors: Vec<_> = include_str!("../../docs/prometheus/alerts.yml").split("poison_guard_").skip(1).collect();
    assert!(selectors.len() >= 6);
    for selector in selectors {
        let (name, rest) = selector.split_at(selector.find(|c: char| !c.is_ascii_lowercase() && c != '_').unwrap());
        let label = rest.strip_prefix('{').map_or("", |rest| rest.split_once('}').unwrap().0);
        assert_ne!(scrape.values(name, &[&queue, label]), [0.0; 0], "{name} {label} is not in {scrape:#?}");
    }

    rig.publish(r#"{"quantity": 1}"#).await;
    rig.publish("junk").await;
    wait_until("the DLQ shows the junk", async || depth_is(1.0).await).await;
    let counted = async |label| Scrape::get(&address).await.values("messages_total", &[label]).iter().sum::<f64>();
    wait_until("both are counted", async || (counted("handled").await, counted("quarantined").await) == (1.0, 1.0))
        .await;
    consumer.kill().await;
}

#[test]
#[ignore = "needs promtool: run scripts/test"]
fn the_alerts_fire_and_stay_quiet_as_their_rule_tests_say_needs_promtool() {
    let tests = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/prometheus/alerts.test.yml");
    let output = std::process::Command::new("promtool").args(["test", "rules", tests]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
}
