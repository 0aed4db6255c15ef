//! Status, pauses, and how the guard shows itself to the broker.

use lapin_poison_guard::{Control, Error, OnPoison, State, Status};

use crate::support::{Kind, Mode, PATIENCE, Rig, Tenant, ctl, listed, start, unique, url};
use crate::{Calls, everywhere};

async fn reach(control: &Control, state: State) -> Status {
    let status = tokio::time::timeout(PATIENCE, control.wait_for(|status| status.state == state)).await.unwrap();
    assert_eq!(status.state, state, "{status:?}");
    status
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_paused_guard_holds_nothing_and_resumes_with_no_attempt_spent() {
    everywhere(async |rig, mode| {
        for number in 0..200 {
            rig.publish(format!("slow {number}")).await;
        }
        let calls = Calls::default();
        let guard = calls.guard();
        let (control, running) = (guard.control(), rig.start(mode, guard));
        for _ in 0..2 {
            calls.reach("", calls.all().len() + 3).await;
            control.pause();
            let status = reach(&control, State::Paused).await;
            let ran = calls.all().len() as u32;
            rig.wait_for_depth(&rig.queue, 200 - ran).await;
            assert_eq!((rig.depth_once_left().await, status.summary.handled), (200 - ran, ran.into()));
            control.resume();
        }
        calls.reach("", 200).await;
        let summary = running.stop().await;
        assert_eq!((summary.handled, summary.reconnects, control.status().state), (200, 0, State::Stopped));
        assert!(calls.all().iter().all(|message| message.attempt() == 1));
    })
    .await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn the_standby_of_an_ordered_queue_goes_on_in_order_while_the_active_guard_is_paused() {
    let (rig, calls) = (Rig::at(&url(), &unique("paused")).await, Calls::default());
    let guard = || calls.guard().concurrency(4).ordered_by(|_| Some("key".into()), OnPoison::Park);
    let (mut controls, mut guards) = (Vec::new(), Vec::new());
    for guard in [guard(), guard()] {
        controls.push(guard.control());
        guards.push(rig.start(Mode::Consume, guard));
        reach(controls.last().unwrap(), State::Running).await;
    }
    let bodies: Vec<_> = (0..150).map(|number| format!("slow {number}")).collect();
    for body in &bodies {
        rig.publish(body).await;
    }
    for control in controls.iter().cycle().take(3) {
        control.pause();
        reach(control, State::Paused).await;
        calls.reach("", (calls.all().len() + 3).min(150)).await;
        control.resume();
        reach(control, State::Running).await;
    }
    calls.reach("", 150).await;
    futures_util::future::join_all(guards.into_iter().map(|guard| guard.stop())).await;
    assert_eq!(calls.bodies(), bodies);
    assert!(calls.all().iter().all(|message| message.attempt() == 1));
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn the_broker_shows_the_connections_names_and_the_consumers_tag_and_arguments_needs_ctl() {
    // A vhost in which no other test deletes queues while they are listed.
    let tenant = Tenant::new([".*"; 3]).await;
    let rig = Rig::at(&tenant.url, &unique("named")).await;
    rig.declare(&rig.queue, Kind::Quorum, []).await;
    let running =
        rig.start(Mode::Consume, Calls::default().guard().consumer_tag("billing-1").consumer_argument("x-priority", 7));
    rig.wait_for_consumers(1).await;
    let consumers = ["list_consumers", "-p", &tenant.name, "queue_name", "consumer_tag", "arguments"];
    let ours = listed(&consumers, &rig.queue, 1).await.remove(0);
    assert!(ours.contains("billing-1") && ours.contains("x-priority") && ours.contains(",7}"), "{ours}");
    let connections = listed(&["list_connections", "client_properties"], &rig.queue, 2).await.concat();
    for role in ["consumer", "publisher"] {
        assert!(connections.contains(&format!("poison-guard {} {role} on ", rig.queue)), "{connections}");
    }
    running.stop().await;

    let refused =
        rig.start(Mode::Consume, Calls::default().guard().consumer_argument("x-priority", true)).ended().await;
    assert!(matches!(&refused, Err(Error::Setting(text)) if text.contains("x-priority")), "{refused:?}");
    tenant.remove().await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_changed_password_shows_in_the_status_and_ends_the_guard_after_a_minute_needs_ctl() {
    let (tenant, guard) = (Tenant::new([".*"; 3]).await, Calls::default().guard());
    let (control, running) = (guard.control(), start(&tenant.url, "orders", Mode::Consume, guard));
    reach(&control, State::Running).await;
    ctl(&["change_password", &tenant.name, "another"]).await;
    ctl(&["close_all_user_connections", &tenant.name, "the password has changed"]).await;

    let refused =
        |status: &Status| status.last_error.as_ref().is_some_and(|error| error.contains("user name and password"));
    let status = control.wait_for(refused).await;
    assert_eq!((status.state, status.is_ready()), (State::Reconnecting, false));
    tokio::time::sleep(PATIENCE * 3 / 4).await;
    assert!(!running.has_ended());
    assert!(matches!(running.ended().await, Err(Error::Connect { .. })));
    tenant.remove().await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn the_standby_of_an_ordered_queue_gets_what_an_aborted_guard_held_before_anything_later() {
    let (rig, first, standby) = (Rig::at(&url(), &unique("aborted")).await, Calls::default(), Calls::default());
    let guard = |calls: &Calls| calls.guard().prefetch(4).ordered_by(|_| Some("key".into()), OnPoison::Park);
    let (active, url, queue) = (guard(&first), rig.url.clone(), rig.queue.clone());
    let control = active.control();
    let task = tokio::spawn(async move { active.consume(url, &queue).await });
    reach(&control, State::Running).await;
    let waiting = guard(&standby).shutdown_grace(std::time::Duration::ZERO);
    let (control, running) = (waiting.control(), rig.start(Mode::Consume, waiting));
    reach(&control, State::Running).await;
    for body in ["hang", "2", "3", "4", "5", "6"] {
        rig.publish(body).await;
    }
    first.reach("hang", 1).await;
    task.abort();
    standby.reach("", 1).await;
    assert_eq!(standby.bodies(), ["hang"]);
    running.stop().await;
}
