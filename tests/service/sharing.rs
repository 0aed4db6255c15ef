//! Guards that share their connections.

use lapin_poison_guard::{Control, Endpoint, State, Status};

use crate::Calls;
use crate::support::{Rig, Running, Tenant, ctl, listed, wait_until};

struct Service {
    rig: Rig,
    calls: Calls,
    control: Control,
    running: Running,
}

/// The queues are the test user's, so that only the guards' connections are the tenant's.
async fn start(tenant: &Tenant, endpoint: &Endpoint, queue: &'static str) -> Service {
    let (rig, calls, endpoint) = (Rig::at(&tenant.admin_url, queue).await, Calls::default(), endpoint.clone());
    let guard = calls.guard().retry(rig.quick_retries(2));
    let control = guard.control();
    let running = Running::spawn(guard, move |guard| guard.consume(endpoint, queue));
    assert!(control.wait_for(Status::is_ready).await.is_ready());
    Service { rig, calls, control, running }
}

async fn expect_connections(tenant: &Tenant, count: usize) {
    listed(&["list_connections", "user"], &tenant.name, count).await;
}

impl Service {
    async fn retries_and_quarantines(&self) {
        let (flaky, dead) = (self.calls.of("flaky").len(), self.rig.depth(&self.rig.dlq()).await);
        self.rig.publish("flaky").await;
        self.rig.publish("bad").await;
        self.calls.reach("flaky", flaky + 2).await;
        self.rig.wait_for_depth(&self.rig.dlq(), dead + 1).await;
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_guard_that_pauses_stops_or_is_dropped_lets_go_of_its_messages_and_disturbs_no_other_needs_ctl() {
    let tenant = Tenant::new([".*"; 3]).await;
    let endpoint = Endpoint::new(&tenant.url).guards_per_connection(4);
    let start = |queue| start(&tenant, &endpoint, queue);
    let (paused, stopped, dropped, other) = tokio::join!(start("a"), start("b"), start("c"), start("d"));
    expect_connections(&tenant, 2).await;
    let fifth = start("e").await;
    expect_connections(&tenant, 4).await;
    fifth.running.stop().await;
    expect_connections(&tenant, 2).await;

    for service in [&paused, &stopped, &dropped, &other] {
        service.retries_and_quarantines().await;
    }
    paused.control.pause();
    paused.control.wait_for(|status| status.state == State::Paused).await;
    assert_eq!(stopped.running.stop().await.handled, 1);
    for _ in 0..3 {
        dropped.rig.publish("hang").await;
    }
    dropped.calls.reach("hang", 1).await;
    dropped.running.abort();
    wait_until("they are back", async || dropped.rig.inspect("c").await == Some((3, 0))).await;
    assert_eq!([paused.rig.depth_once_left().await, stopped.rig.depth_once_left().await], [0, 0]);

    paused.control.resume();
    for service in [paused, other] {
        service.retries_and_quarantines().await;
        let summary = service.running.stop().await;
        assert_eq!((summary.handled, summary.quarantined, summary.reconnects), (2, 2, 0));
    }
    expect_connections(&tenant, 0).await;
    tenant.remove().await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn guards_that_lose_their_connections_share_the_next_ones_needs_ctl() {
    let tenant = Tenant::new([".*"; 3]).await;
    let endpoint = Endpoint::new(&tenant.url).guards_per_connection(100);
    let services = futures_util::future::join_all(["a", "b", "c"].map(|queue| start(&tenant, &endpoint, queue))).await;
    ctl(&["close_all_user_connections", &tenant.name, "a test"]).await;
    for service in &services {
        service.control.wait_for(|status| status.is_ready() && status.summary.reconnects > 0).await;
        service.retries_and_quarantines().await;
    }
    expect_connections(&tenant, 2).await;
    for service in services {
        service.running.stop().await;
    }
    tenant.remove().await;
}
