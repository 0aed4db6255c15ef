//! The status and the pause switch.

use std::time::Duration;

use lapin_poison_guard::testing::{FakeBroker, Requeue};
use lapin_poison_guard::{Error, Message, PoisonGuard, State};
use tokio::time::{Instant, sleep};

use crate::settling::guard;
use crate::with_messages;

const HOUR: Duration = Duration::from_secs(3600);

#[tokio::test(start_paused = true)]
async fn the_status_follows_a_guard_through_each_state() {
    let broker = with_messages(&["slow"]);
    (0..2).for_each(|_| broker.look("orders", Requeue::Close));
    let guard = guard().shutdown_on(sleep(HOUR));
    let (control, mut watcher) = (guard.control(), guard.control());
    let mut states = vec![control.status().state];
    let watch = async {
        while let Some(status) = watcher.changed().await {
            states.push(status.state);
        }
    };
    let disturb = async {
        let steps: [&dyn Fn(); 5] = [
            &|| broker.drop_connections(),
            &|| (broker.set_alarm(true), broker.publish("orders", "bad")).1,
            &|| broker.set_alarm(false),
            &|| control.pause(),
            &|| control.resume(),
        ];
        for step in steps {
            sleep(HOUR / 60).await;
            step();
        }
    };
    let (summary, (), ()) = tokio::join!(guard.consume(&broker, "orders"), watch, disturb);
    states.dedup();
    states.retain(|state| *state != State::Starting);
    use State::*;
    assert_eq!(
        states,
        [Running, Isolating, Running, Reconnecting, Running, Blocked, Running, Paused, Running, Stopped]
    );

    let (status, summary) = (control.status(), summary.unwrap());
    assert_eq!((&status.summary, summary.quarantined, summary.reconnects), (&summary, 2, 1));
    let json = serde_json::to_value(&status).unwrap();
    assert_eq!((&json["state"], &json["summary"]["quarantined"]), (&"stopped".into(), &2.into()));
    assert!(json["last_error"].as_str().unwrap().contains("alarm") && json["since"].as_str().unwrap().ends_with('Z'));
}

#[tokio::test(start_paused = true)]
async fn a_pause_lets_a_long_handler_finish_and_leaves_the_rest_for_hours_at_no_cost() {
    let broker = with_messages(&["1", "2", "3"]);
    broker.set_consumer_timeout(HOUR / 2);
    let slow = PoisonGuard::new(async |message: Message| {
        sleep(HOUR / 12).await;
        anyhow::ensure!(message.attempt() == 1);
        Ok(())
    });
    let guard = slow.shutdown_on(sleep(HOUR * 12));
    let control = guard.control();
    let operator = async {
        sleep(HOUR / 60).await;
        control.pause();
        sleep(HOUR * 10).await;
        assert_eq!((control.status().summary.handled, broker.messages("orders").len(), broker.unacked()), (1, 2, 0));
        control.resume();
    };
    let summary = tokio::join!(guard.consume(&broker, "orders"), operator).0.unwrap();
    assert_eq!((summary.handled, summary.retried), (3, 0));
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_ends_a_guard_that_is_paused_or_still_pausing_within_the_grace_period() {
    for pause_at in [Duration::ZERO, Duration::from_secs(1)] {
        let (broker, began) = (with_messages(&["1"]), Instant::now());
        let guard =
            PoisonGuard::new(|_: Message| std::future::pending::<anyhow::Result<()>>()).shutdown_on(sleep(HOUR / 60));
        let control = guard.control();
        let pause = async move {
            sleep(pause_at).await;
            control.pause();
        };
        tokio::join!(pause, guard.consume(&broker, "orders")).1.unwrap();
        assert_eq!((began.elapsed().as_secs() / 90, broker.messages("orders").len()), (0, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_guard_that_never_starts_is_stopped() {
    let refused = guard().concurrency(0);
    let control = refused.control();
    assert!(refused.consume(&FakeBroker::new(), "orders").await.is_err());
    assert_eq!(control.wait_for(|status| status.is_ready()).await.state, State::Stopped);
}

#[tokio::test]
async fn the_wait_for_a_broker_at_start_up_can_be_set() {
    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let url = format!("amqp://{closed}");
    let result =
        guard().startup_timeout(Duration::ZERO).shutdown_on(sleep(Duration::from_secs(8))).consume(&url, "q").await;
    assert!(matches!(result, Err(Error::Connect { .. })), "{result:?}");
}
