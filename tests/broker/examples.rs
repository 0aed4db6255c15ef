//! The examples, run as a user runs them.

use std::process::Stdio;

use futures_util::future::join_all;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::{TcpListener, TcpStream};
use tokio::process::{Child, ChildStdout, Command};
use tokio::time::timeout;

use crate::script::{dlq, with_body};
use crate::support::{Kind, PATIENCE, Rig, example, header, url, wait_until};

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
    signal(&child, "-TERM").await;
    timeout(PATIENCE, output.read_to_string(&mut shown)).await.unwrap().unwrap();
    assert!(child.wait().await.unwrap().success(), "{shown}");

    let done = shown.matches(": done").count();
    assert!(done > 0 && shown.matches("attempt 1").count() == done, "{shown}");
    assert!(shown.contains(&format!("{done} handled, 1 quarantined")), "{shown}");
    let left = rig.drain(&rig.queue).await;
    assert_eq!((left.len(), rig.depth(&rig.dlq()).await), (100 - done, 1));
    assert!(left.iter().all(|order| !order.redelivered && header(&order.properties, "x-retry-count").is_none()));
}

async fn signal(child: &Child, name: &str) {
    assert!(Command::new("kill").args([name, &child.id().unwrap().to_string()]).status().await.unwrap().success());
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn the_batch_example_stores_each_good_row_once_and_quarantines_only_the_bad_ones() {
    let rig = Rig::new(Kind::Quorum).await;
    let reading = |id: u32, percent: u32| format!(r#"{{"id": {id}, "percent": {percent}}}"#);
    let bad = [reading(1000, 101), "no reading".into()];
    let mut bodies = Vec::from_iter((0..600).chain([7]).map(|id| reading(id, id % 100)));
    bodies.insert(550, bad[1].clone());
    bodies.insert(123, bad[0].clone());
    join_all(bodies.iter().map(|body| rig.publish(body))).await;

    let path = std::env::temp_dir().join(format!("{}.db", rig.queue));
    let mut command = example("batch").await;
    command.env("QUEUE", &rig.queue).env("DATABASE", &path).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = command.spawn().unwrap();
    let (mut lines, mut stored) = (BufReader::new(child.stdout.take().unwrap()).lines(), Vec::new());
    while stored.iter().sum::<u32>() < 601 {
        let line = timeout(PATIENCE, lines.next_line()).await.unwrap().unwrap().unwrap();
        stored.push(line.strip_prefix("stored ").unwrap().parse().unwrap());
    }
    rig.wait_for_depth(&rig.dlq(), 2).await;
    signal(&child, "-INT").await;
    assert!(timeout(PATIENCE, child.wait()).await.unwrap().unwrap().success());

    let database = rusqlite::Connection::open(&path).unwrap();
    let rows: u32 = database.query_row("SELECT count(*) FROM readings", [], |row| row.get(0)).unwrap();
    std::fs::remove_file(path).unwrap();
    assert!(rows == 600 && stored.len() < 300, "{rows} rows, in transactions of {stored:?}");
    let copies = rig.drain(&rig.dlq()).await;
    assert_eq!((copies.len(), rig.depth(&rig.queue).await), (2, 0));
    assert!(dlq(with_body(&copies, &bad[0]), ["failure-reason"])[0].contains("CHECK constraint failed"));
    assert_eq!(dlq(with_body(&copies, &bad[1]), ["exception-class", "attempts"]), ["Decode::Syntax", "1"]);
}

/// The probes example on two queues, and the address that it serves.
async fn start_probes(url: &str, queues: [&str; 2]) -> (Child, Lines<BufReader<ChildStdout>>, String) {
    let mut command = example("probes").await;
    command.args(queues).env("AMQP_URL", url).env("LISTEN", "127.0.0.1:0");
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let address = lines.next_line().await.unwrap().unwrap().replace("probes on ", "");
    (child, lines, address)
}

async fn get(address: &str, path: &str) -> String {
    let (mut socket, mut response) = (TcpStream::connect(address).await.unwrap(), String::new());
    socket.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await.unwrap();
    socket.read_to_string(&mut response).await.unwrap();
    response
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn the_probes_example_is_ready_once_both_guards_consume_and_one_sigterm_stops_both() {
    let rigs = [Rig::new(Kind::Quorum).await, Rig::new(Kind::Classic).await];
    let (mut child, mut lines, address) = start_probes(&url(), [&rigs[0].queue, &rigs[1].queue]).await;
    wait_until("it is ready", async || get(&address, "/ready").await.contains("200 OK")).await;
    assert_eq!(get(&address, "/live").await.matches(r#""state":"running""#).count(), 2);
    for rig in &rigs {
        rig.publish("order").await;
        assert!(timeout(PATIENCE, lines.next_line()).await.unwrap().unwrap().unwrap().ends_with(&rig.queue));
    }
    signal(&child, "-TERM").await;
    assert_eq!(timeout(PATIENCE, lines.next_line()).await.unwrap().unwrap().unwrap(), "1 and 1 handled");
    assert!(child.wait().await.unwrap().success());
}

#[tokio::test]
async fn the_probes_example_is_live_but_not_ready_while_the_broker_does_not_answer() {
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (_child, _lines, address) = start_probes(&format!("amqp://{}", silent.local_addr().unwrap()), ["a", "b"]).await;
    assert!(get(&address, "/live").await.contains("200 OK"));
    assert!(get(&address, "/ready").await.contains("503 Service Unavailable"));
}
