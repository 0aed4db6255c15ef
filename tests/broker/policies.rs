//! Under an operator's broad policy, which matches the guard's own queues too.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use futures_util::future::join_all;
use lapin::{BasicProperties, Confirmation};
use lapin_poison_guard::dlq::{Dlq, Filter, Replay};
use lapin_poison_guard::{Message, OnPoison, PoisonGuard, ResultExt};

use crate::log;
use crate::script::Script;
use crate::support::{Kind, MATRIX, Mode, Rig, Tenant, ctl, unique, wait_until};

/// A vhost in which a policy limits the length of the queues that `pattern` matches.
pub async fn limited(pattern: &str, length: u32) -> Tenant {
    let (tenant, policy) = (Tenant::new([".*"; 3]).await, format!(r#"{{"max-length": {length}}}"#));
    ctl(&["set_policy", "-p", &tenant.name, "--apply-to", "queues", "limit", pattern, &policy]).await;
    tenant
}

/// Whether the work queue took the message.
async fn offer(rig: &Rig, body: &str) -> bool {
    let (key, properties) = (rig.queue.as_str().into(), BasicProperties::default());
    let sent = rig.channel.basic_publish("".into(), key, Default::default(), body.as_bytes(), properties).await;
    matches!(sent.unwrap().await.unwrap(), Confirmation::Ack(None))
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_full_dlq_discards_nothing_and_the_guard_holds_the_rest_and_says_so_needs_ctl() {
    log::record();
    let tenant = limited(r"\.", 5).await;
    let case = async |(mode, kind): (Mode, Kind)| {
        let rig = Rig::at(&tenant.admin_url, &unique("full")).await;
        rig.declare(&rig.queue, kind, []).await;
        let running = rig.start(mode, Script::default().guard().retry(rig.quick_retries(2)));
        let mut sent: Vec<_> = (0..20).map(|n| format!("invalid {n}").into_bytes()).collect();
        // One at a time, since a quorum queue takes a whole burst before it says that it is full.
        for (n, body) in (1..).zip(&sent) {
            rig.publish(body).await;
            rig.wait_for_depth(&rig.dlq(), n.min(5)).await;
        }
        wait_until("it says so", async || !log::lines(&[&rig.dlq(), "full"]).is_empty()).await;

        let mut found = Vec::new();
        wait_until("all have reached the DLQ", async || {
            found.extend(rig.drain(&rig.dlq()).await.into_iter().map(|copy| copy.data));
            sent.retain(|body| !found.contains(body));
            sent.is_empty()
        })
        .await;
        running.stop().await;
    };
    join_all(MATRIX.map(case)).await;
    tenant.remove().await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn an_ordered_consumer_under_a_length_limit_on_all_queues_handles_each_accepted_message_in_order_needs_ctl() {
    let tenant = limited(".*", 10).await;
    let rig = Rig::at(&tenant.admin_url, "ledger").await;
    let (fixed, handled) = (Arc::new(AtomicBool::new(false)), Arc::new(Mutex::new(Vec::new())));
    let (is_fixed, record) = (fixed.clone(), handled.clone());
    // A body is its key and its number. The first of key 0 is poison, and the first of key 1 fails once.
    let guard = PoisonGuard::new(move |message: Message| async move {
        let body = String::from_utf8(message.body().into())?;
        if body == "0 0" && !is_fixed.load(Relaxed) {
            Err(anyhow::anyhow!("poison")).non_retryable()?;
        }
        anyhow::ensure!(body != "1 1" || message.attempt() > 1);
        record.lock().unwrap().push(body);
        Ok(())
    });
    let key = |message: &Message| Some(message.body()[0].to_string());
    let running = rig.start(Mode::Consume, guard.ordered_by(key, OnPoison::Park).retry(rig.quick_retries(5)));
    rig.wait_for_consumers(1).await;

    // The parked queue fills up, then the guard's prefetch, then the work queue.
    let (mut accepted, mut refusals) = (Vec::new(), 0);
    for n in 0..2000 {
        let body = format!("{} {n}", n % 3);
        if offer(&rig, &body).await {
            accepted.push(body);
        } else if refusals == 10 {
            break;
        } else {
            refusals += 1;
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
    }
    assert!(refusals == 10 && accepted.len() > 40, "{accepted:?}");
    rig.wait_for_depth("ledger.parked", 10).await;

    fixed.store(true, Relaxed);
    ctl(&["clear_policy", "-p", &tenant.name, "limit"]).await;
    rig.wait_for_depth(&rig.dlq(), 1).await;
    wait_until("the work queue has room", async || rig.depth(&rig.queue).await == 0).await;
    let dlq = Dlq::connect(&rig.url, &rig.dlq()).await.unwrap();
    dlq.replay(dlq.plan(Filter::default()).await.unwrap(), &Replay::default(), "it is fixed").await.unwrap();
    wait_until("all are handled", async || accepted.iter().all(|body| handled.lock().unwrap().contains(body))).await;
    running.stop().await;

    for key in ['0', '1', '2'] {
        let of_key = |all: &[String]| Vec::from_iter(all.iter().filter(|body| body.starts_with(key)).cloned());
        let mut seen = of_key(&handled.lock().unwrap());
        seen.dedup();
        assert_eq!(seen, of_key(&accepted));
    }
    drop(rig);
    tenant.remove().await;
}
