//! Times each page of `poison-guard ui` on a large DLQ, and measures the program's memory.
//!
//!     scripts/bench ui [--messages 100000] [--body 256] [--runs 9]
//!
//! A time is that of a whole HTTP answer over loopback. Peak memory is read from /proc, so it needs Linux.

use std::io::{BufWriter, Write};
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use lapin::Connection;
use lapin::options::QueueDeclareOptions;
use lapin_poison_guard::dlq::{Dlq, Filter, Uuid};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

#[derive(Parser)]
struct Settings {
    #[arg(long, env = "AMQP_URL", hide_env_values = true)]
    url: String,
    /// Messages in the DLQ
    #[arg(long, default_value_t = 100_000)]
    messages: u64,
    /// Bytes in each body
    #[arg(long, default_value_t = 256)]
    body: usize,
    /// Requests for each page
    #[arg(long, default_value_t = 9, value_parser = clap::value_parser!(u8).range(1..))]
    runs: u8,
    #[arg(long, hide = true)]
    bench: bool,
}

#[tokio::main]
async fn main() -> Result<()> {
    let (settings, queue) = (Settings::parse(), format!("bench-ui-{}", std::process::id()));
    let connection = Connection::connect(&settings.url, Default::default()).await?;
    let channel = connection.create_channel().await?;
    channel.queue_declare(queue.as_str().into(), QueueDeclareOptions::durable(), Default::default()).await?;
    let result = async {
        fill(&settings, &queue).await?;
        measure(&settings, &format!("{queue}.dlq")).await
    };
    let result = result.await;
    for name in ["", ".dlq", ".dlq.in", ".dlq.audit"].map(|suffix| format!("{queue}{suffix}")) {
        channel.queue_delete(name.as_str().into(), Default::default()).await?;
        channel.exchange_delete(name.into(), Default::default()).await?;
    }
    connection.close(200, "OK".into()).await?;
    result
}

/// Imports dead letters with the headers that a guard writes.
async fn fill(settings: &Settings, queue: &str) -> Result<()> {
    let body = format!("{{\"note\":\"{}\"}}", "x".repeat(settings.body.saturating_sub(11)));
    let mut file = BufWriter::new(tempfile::tempfile()?);
    for number in 0..settings.messages {
        let headers = json!({
            "dlq-id": Uuid::from_u64_pair(1, number),
            "dlq-original-queue": queue,
            "dlq-original-exchange": "shop",
            "dlq-original-routing-key": "order.created",
            "dlq-exception-class": format!("OrderError::Kind{}", number % 7),
            "dlq-failure-reason": format!("cannot charge order {number}: the gateway timed out"),
            "dlq-failure-detail": format!("Gateway {{ order: {number}, source: TimedOut }}"),
            "dlq-attempts": 5,
            "dlq-first-failure-at": 1_790_000_000 + number / 5,
            "dlq-last-failure-at": 1_790_000_666 + number / 5,
            "dlq-consumer-version": "1.4.2",
            "dlq-consumer-host": "billing-7d9f",
            "dlq-cause": "exhausted",
            "dlq-classification": "transient",
        });
        serde_json::to_writer(&mut file, &json!({ "routing_key": "order.created", "headers": headers, "body": body }))?;
        writeln!(file)?;
    }
    let dlq = Dlq::connect(&settings.url, &format!("{queue}.dlq")).await?;
    dlq.import(&Filter::default(), std::io::BufReader::new(file.into_inner()?), "a benchmark").await?;
    dlq.close().await;
    Ok(())
}

async fn measure(settings: &Settings, dlq: &str) -> Result<()> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_poison-guard"));
    command.args(["ui", dlq, "--allow-changes"]).env("AMQP_URL", &settings.url).kill_on_drop(true);
    let mut program = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let link =
        BufReader::new(program.stdout.take().context("no pipe")?).lines().next_line().await?.context("no link")?;
    #[allow(deprecated, reason = "reqwest needs a provider even for plain HTTP, and the crate has this one")]
    let _installed_already = rustls::crypto::ring::default_provider().install_default();
    let client = reqwest::Client::builder().no_proxy().build()?;
    let fetch = async |path: &str| {
        let url = format!("{link}{path}&dlq={dlq}");
        let posts = path.starts_with("preview") || path.starts_with("look");
        let request = if posts { client.post(url).header("sec-fetch-site", "same-origin") } else { client.get(url) };
        let (mut response, mut live) = (request.send().await?.error_for_status()?, false);
        while let Some(chunk) = response.chunk().await? {
            live |= memchr::memmem::find(&chunk, br#"data-poll="500""#).is_some();
        }
        anyhow::Ok(live)
    };
    let settle = async |path| {
        let start = Instant::now();
        while fetch(path).await? {
            ensure!(start.elapsed().as_secs() < 300, "{path} never settled");
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Ok(start.elapsed().as_secs_f64())
    };
    let peak = || {
        let status = std::fs::read_to_string(format!("/proc/{}/status", program.id()?)).ok()?;
        Some(status.split("VmHWM:").nth(1)?.split_whitespace().next()?.parse::<u64>().ok()? / 1024)
    };

    println!("{} messages of {} bytes", settings.messages, settings.body);
    println!("the look: {:.1} s, peak {} MiB", settle("failures?").await?, peak().context("no /proc")?);
    settle("audit?").await?;
    println!("\n{:28}{:>12}{:>12}", "page", "median ms", "worst ms");
    let last = Uuid::from_u64_pair(1, settings.messages.saturating_sub(1));
    let pages = [
        ("all queues", "queues?".into()),
        ("a DLQ", "failures?".into()),
        ("its last page", "failures?page=99999".into()),
        ("one group", "failures?class=OrderError::Kind0".into()),
        ("a search of reasons", "failures?reason=gateway".into()),
        ("a filter by header", "failures?header=dlq-attempts%3D5".into()),
        ("one message", format!("message?id={last}")),
        ("its edit form", format!("edit?id={last}")),
        ("parked keys", "parked?".into()),
        ("the audit trail", "audit?".into()),
        ("a preview of all", "preview?action=replay".into()),
        ("a search of bodies", "failures?body=absent".into()),
    ];
    for (name, path) in pages {
        let mut times = Vec::new();
        for _ in 0..settings.runs {
            let start = Instant::now();
            fetch(&path).await?;
            times.push(start.elapsed().as_millis());
        }
        times.sort_unstable();
        println!("{name:28}{:>12}{:>12}", times[times.len() / 2], times[times.len() - 1]);
    }
    let start = Instant::now();
    fetch("export?").await?;
    println!("\nan export of all: {:.1} s, peak {} MiB", start.elapsed().as_secs_f64(), peak().context("no /proc")?);
    fetch("look?").await?;
    println!("a second look: {:.1} s, peak {} MiB", settle("parked?").await?, peak().context("no /proc")?);
    Ok(())
}
