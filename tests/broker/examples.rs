//! The examples, run as a user runs them.

use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::Command;
use tokio::time::timeout;

use crate::support::{Kind, PATIENCE, Rig, example, header, url};

async fn assert_quickstart_shows_each_order(command: &mut Command) {
    let output = timeout(PATIENCE, command.output()).await.unwrap().unwrap();
    let shown = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{shown}{}", String::from_utf8_lossy(&output.stderr));
    for text in [
        "order 1: attempt 1\norder 1: done",
        "order 2: attempt 3\norder 2: done",
        "quantity: invalid type: string \"two\"",
        "dlq-failure-reason   attempt to divide by zero",
        "dlq-exception-class  ShopError::NoSuchItem",
        "dlq-cause            exhausted\n  dlq-attempts         3",
        "2 handled, 4 retries, 4 quarantined",
    ] {
        assert_eq!(shown.matches(text).count(), 1, "{text:?} in {shown}");
    }
}

#[tokio::test]
async fn the_quickstart_runs_with_no_broker() {
    assert_quickstart_shows_each_order(example("quickstart").await.env_remove("AMQP_URL")).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn the_quickstart_runs_on_rabbitmq_and_then_again() {
    let mut quickstart = example("quickstart").await;
    let rig = Rig::at(&url(), "quickstart.orders").await;
    let delay = rig.name("retry.200ms");
    for _ in 0..2 {
        assert_quickstart_shows_each_order(&mut quickstart).await;
        assert_eq!(rig.depth(&delay).await, 0);
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn the_quickstart_runs_under_a_length_limit_on_all_queues_needs_ctl() {
    let tenant = crate::policies::limited(".*", 6).await;
    assert_quickstart_shows_each_order(example("quickstart").await.env("AMQP_URL", &tenant.url)).await;
    tenant.remove().await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn on_sigterm_the_wrap_example_finishes_its_order_and_hands_back_the_rest() {
    let rig = Rig::new(Kind::Quorum).await;
    rig.publish("not an order").await;
    for id in 1..=100 {
        rig.publish(format!(r#"{{"id": {id}}}"#)).await;
    }
    let mut child = example("wrap").await.arg(&rig.queue).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let (mut output, mut shown) = (BufReader::new(child.stdout.take().unwrap()), String::new());
    timeout(PATIENCE, output.read_line(&mut shown)).await.unwrap().unwrap();
    assert!(Command::new("kill").arg(child.id().unwrap().to_string()).status().await.unwrap().success());
    timeout(PATIENCE, output.read_to_string(&mut shown)).await.unwrap().unwrap();
    assert!(child.wait().await.unwrap().success(), "{shown}");

    let done = shown.matches(": done").count();
    assert!(done > 0 && shown.matches("attempt 1").count() == done, "{shown}");
    assert!(shown.contains(&format!("{done} handled, 1 quarantined")), "{shown}");
    let left = rig.drain(&rig.queue).await;
    assert_eq!((left.len(), rig.depth(&rig.dlq()).await), (100 - done, 1));
    assert!(left.iter().all(|order| !order.redelivered && header(&order.properties, "x-retry-count").is_none()));
}
