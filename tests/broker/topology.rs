//! What the guard declares, and what it leaves alone.

use lapin::{BasicProperties, ExchangeKind};
use lapin_poison_guard::{Quarantine, RetryPolicy};

use crate::script::{Script, dlq, quarantined};
use crate::support::{Kind, Mode, Rig, Tenant, everywhere, start, text, unique, url};

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn consume_declares_a_missing_queue_whose_dead_letters_reach_the_dlq() {
    let rig = Rig::at(&url(), &unique("missing")).await;
    let running = rig.start(Mode::Consume, Script::default().guard());
    rig.wait_for_consumers(1).await;
    running.stop().await;
    for suffix in ["dlq", "suspects", "retry.1s", "retry.5s", "retry.1m", "retry.10m"] {
        assert_eq!(rig.depth(&rig.name(suffix)).await, 0);
    }

    rig.publish("rejected by another program").await;
    let message = rig.channel.basic_get(rig.queue.as_str().into(), Default::default()).await.unwrap().unwrap();
    message.reject(Default::default()).await.unwrap();
    rig.wait_for_depth(&rig.dlq(), 1).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn the_users_own_dlx_and_dlq_are_used_as_they_are() {
    for (mode, kind) in crate::support::MATRIX {
        let rig = Rig::at(&url(), &unique("own")).await;
        // The very names that the guard would pick, with other settings.
        let (dlx, own_dlq) = (rig.name("dlx"), rig.dlq());
        rig.declare(&own_dlq, Kind::Classic, [("x-max-length", 1000.into())]).await;
        rig.bind(&own_dlq, (&dlx, ExchangeKind::Topic), "order.failed").await;
        rig.declare(&rig.queue, kind, [("x-dead-letter-exchange", text(&dlx))]).await;
        rig.publish("transient").await;

        let quarantine = Quarantine::new().exchange(&dlx).routing_key("order.failed");
        let guard = Script::default().guard().retry(rig.quick_retries(2)).quarantine(quarantine);
        let copy = quarantined(&rig, mode, guard, 1).await.remove(0);

        assert_eq!((copy.exchange.as_str(), copy.routing_key.as_str()), (dlx.as_str(), "order.failed"));
        assert_eq!(dlq(&copy, ["original-routing-key", "attempts"]), [&rig.queue, "2"]);
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_dlx_with_no_key_of_its_own_gets_the_original_one_and_the_guard_declares_no_dlq() {
    everywhere(async |rig, mode| {
        let (events, dlx, failures) = (rig.name("events"), rig.name("dead"), rig.name("failures"));
        rig.declare(&failures, Kind::Quorum, []).await;
        rig.bind(&failures, (&dlx, ExchangeKind::Direct), "order.created").await;
        rig.bind(&rig.queue, (&events, ExchangeKind::Topic), "#").await;
        rig.publish_to(&events, "order.created", "transient", BasicProperties::default()).await;

        let guard = Script::default().guard().retry(rig.quick_retries(2)).quarantine(Quarantine::new().exchange(dlx));
        let running = rig.start(mode, guard);
        rig.wait_for_depth(&failures, 1).await;
        running.stop().await;
        assert_eq!(rig.inspect(&rig.dlq()).await, None);
    })
    .await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_name_prefix_moves_the_guards_objects_out_of_the_way() {
    everywhere(async |rig, mode| {
        rig.declare(&rig.dlq(), Kind::Classic, []).await;
        let [moved, ..] = ["dlq", "dlx", "guard", "suspects", "retry.100ms"].map(|end| rig.name(&format!("v2.{end}")));
        rig.publish("transient").await;
        let running =
            rig.start(mode, Script::default().guard().retry(rig.quick_retries(2)).name_prefix(rig.name("v2")));
        rig.wait_for_depth(&moved, 1).await;
        assert_eq!(running.stop().await.retried, 1);
        assert_eq!(rig.depth(&rig.dlq()).await, 0);
    })
    .await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_user_limited_to_the_queues_name_needs_no_more_rights_needs_ctl() {
    let limited = r"^orders(\..*)?$";
    let tenant = Tenant::new([limited; 3]).await;
    for (mode, kind) in crate::support::MATRIX {
        let rig = Rig::at(&tenant.admin_url, "orders").await;
        rig.declare("orders", kind, []).await;
        // Another user's id would close the channel of a copy that kept it.
        let stamped = BasicProperties::default().with_user_id(tenant.admin.as_str().into());
        for body in ["flaky", "invalid"] {
            rig.publish_to("", "orders", body, stamped.clone()).await;
        }
        let script = Script::default();
        let running = start(&tenant.url, "orders", mode, script.guard().retry(rig.quick_retries(3)));
        script.wait_for("flaky", 3).await;
        let summary = running.stop().await;
        assert_eq!((summary.handled, summary.retried, rig.depth("orders.dlq").await), (1, 2, 1));
    }

    let rig = Rig::at(&tenant.admin_url, "invoices").await;
    let error = start(&tenant.url, "invoices", Mode::Consume, Script::default().guard()).ended().await.unwrap_err();
    crate::start_up::assert_says(&error, &["\"invoices", "configure, write and read permission", "declare(false)"]);

    let dlx = rig.name("dlx");
    rig.declare("orders", Kind::Classic, []).await;
    rig.bind("orders", (&dlx, ExchangeKind::Direct), "unused").await;
    for mode in [Mode::Wrap, Mode::Consume] {
        let guard = Script::default().guard().quarantine(Quarantine::new().exchange(&dlx));
        let error = start(&tenant.url, "orders", mode, guard).ended().await.unwrap_err();
        crate::start_up::assert_says(&error, &["exchange \"invoices.dlx\"", "write permission"]);
    }
    drop(rig);
    tenant.remove().await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn with_no_declaring_a_user_needs_no_right_to_configure_needs_ctl() {
    let tenant = Tenant::new(["^$", r"^orders\.(guard|dlx)$", r"^orders(\..*)?$"]).await;
    let rig = Rig::at(&tenant.admin_url, "orders").await;
    let provisioning = rig.start(Mode::Consume, Script::default().guard().retry(rig.quick_retries(3)));
    rig.wait_for_consumers(1).await;
    provisioning.stop().await;

    for mode in [Mode::Wrap, Mode::Consume] {
        rig.publish("transient").await;
        let guard = Script::default().guard().retry(rig.quick_retries(3)).declare(false);
        let running = start(&tenant.url, "orders", mode, guard);
        rig.wait_for_depth("orders.dlq", 1).await;
        assert_eq!((running.stop().await.retried, rig.drain("orders.dlq").await.len()), (2, 1));
    }
    drop(rig);
    tenant.remove().await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn with_no_declaring_the_operators_objects_are_used_and_a_missing_one_is_named() {
    everywhere(async |rig, mode| {
        let guard = || Script::default().guard().retry(RetryPolicy::new().max_attempts(1)).declare(false);
        let (exchange, suspects) = (rig.name("guard"), rig.name("suspects"));
        rig.declare(&rig.dlq(), Kind::Classic, []).await;
        rig.bind(&rig.dlq(), (&rig.name("dlx"), ExchangeKind::Topic), "#").await;
        rig.bind(&rig.queue, (&exchange, ExchangeKind::Direct), &rig.queue).await;

        let error = rig.start(mode, guard()).ended().await.unwrap_err();
        crate::start_up::assert_says(&error, &[&format!("queue {suspects:?}"), "does not exist", "topology"]);
        assert_eq!(rig.inspect(&suspects).await, None);

        rig.declare(&suspects, Kind::Quorum, []).await;
        rig.bind(&suspects, (&exchange, ExchangeKind::Direct), &suspects).await;
        rig.publish("invalid").await;
        quarantined(&rig, mode, guard(), 1).await;
    })
    .await;
}
