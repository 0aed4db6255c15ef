//! Times the `poison-guard` CLI beside the loops that one would write by hand, and measures its memory.
//!
//!     scripts/bench cli [--messages 100000] [--body 256] [--loop 5000] [--runs 3]
//!     scripts/bench cli --only replay|discard [--messages 100000]
//!     scripts/bench cli --only overview [--queues 1000]
//!
//! A time is that of the whole process, and of `stats` the median of `--runs`. The loops take only the first `--loop`
//! messages of the same queue. Peak memory is sampled from /proc, so it needs Linux.
//!
//! `--only replay` and `--only discard` compare with a bare pipelined loop on a DLQ that is filled the same way. That
//! loop changes no header, writes no audit trail, and is timed without its start-up.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use futures_util::{StreamExt, TryStreamExt, stream};
use lapin::options::{BasicAckOptions, BasicPublishOptions, ExchangeDeclareOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Connection, ExchangeKind};
use lapin_poison_guard::dlq::{Layout, Uuid};

/// The CLI's own, so that the loops do not lose by theirs.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// What the pipelined loops keep in flight.
const PREFETCH: u16 = 4096;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Only {
    /// `replay --all --yes`, its loop, and a header edit
    Replay,
    /// `discard --all --yes` and its loop
    Discard,
    /// `overview` of many guards
    Overview,
}

#[derive(Parser)]
struct Settings {
    #[arg(long, env = "AMQP_URL", hide_env_values = true)]
    url: String,
    /// Messages in the large DLQ
    #[arg(long, default_value_t = 100_000)]
    messages: u32,
    /// Bytes in each body
    #[arg(long, default_value_t = 256)]
    body: usize,
    /// Messages that each hand-written loop takes
    #[arg(long = "loop", default_value_t = 5000)]
    looped: u32,
    /// Runs of `stats`
    #[arg(long, default_value_t = 3)]
    runs: usize,
    /// Only `stats`, `replay` and their loops
    #[arg(long)]
    quick: bool,
    /// One comparison, in place of all commands
    #[arg(long)]
    only: Option<Only>,
    /// Queues for `--only overview`
    #[arg(long, default_value_t = 1000)]
    queues: usize,
    #[arg(long, hide = true)]
    bench: bool,
}

struct Bench {
    settings: Settings,
    connection: Connection,
    channel: Channel,
    queue: String,
    dlq: String,
}

#[tokio::main]
async fn main() -> Result<()> {
    let settings = Settings::parse();
    let connection = Connection::connect(&settings.url, Default::default()).await?;
    let channel = connection.create_channel().await?;
    channel.confirm_select(Default::default()).await?;
    let queue = format!("bench-cli-{}", std::process::id());
    let bench = Bench { settings, connection, channel, dlq: format!("{queue}.dlq"), queue };
    let count = bench.settings.messages;
    let result = match bench.settings.only {
        Some(Only::Replay) => bench.replay(count).await,
        Some(Only::Discard) => bench.discard(count).await,
        Some(Only::Overview) => bench.overview().await,
        None => async { bench.run(10).await.and(bench.clean().await).and(bench.run(count).await) }.await,
    };
    bench.clean().await.and(result)?;
    Ok(bench.connection.close(200, "OK".into()).await?)
}

impl Bench {
    async fn run(&self, count: u32) -> Result<()> {
        let (dlq, queue, large) = (self.dlq.as_str(), self.queue.as_str(), count > 10);
        let id = self.fill(count).await?.to_string();
        println!("\n{count} messages of {} bytes\n{:28}{:>10}{:>14}", self.settings.body, "", "seconds", "peak MiB");
        let mut runs = (0..self.settings.runs).map(|_| self.cli("stats", &[dlq])).collect::<Result<Vec<_>>>()?;
        runs.sort();
        let stats = f64::from(count) / runs.get(runs.len() / 2).context("--runs is 0")?.as_secs_f64();
        let looped = self.settings.looped.min(count / 2);
        let get = if large { self.get_loop(looped).await? } else { 0.0 };

        if !self.settings.quick {
            let folder = tempfile::tempdir()?;
            let [export, body] = ["export", "body"].map(|name| folder.path().join(name).display().to_string());
            std::fs::write(&body, "{}")?;
            self.cli("list", &[dlq])?;
            self.cli("show", &[dlq, &id])?;
            self.cli("parked", &[dlq])?;
            self.cli("edit", &[dlq, &id, "--file", &body, "--yes"])?;
            self.cli("export", &[dlq, &export])?;
            self.cli("discard", &[dlq, "--all", "--yes"])?;
            self.expect(dlq, 0).await?;
            let other = format!("{queue}.other");
            self.cli("import", &[&other, &export, "--yes"])?;
            self.cli("adopt", &[&other, "--into", dlq, "--all", "--yes"])?;
            self.expect(dlq, count).await?;
            self.cli("audit", &[dlq])?;
            self.cli("release", &[queue, "--key", "k", "--yes"])?;
            self.channel.queue_purge(queue.into(), Default::default()).await?;
            self.cli("check", &[queue, "--delays", "0s", "--max-depth", &count.to_string()])?;
            self.cli("topology", &[queue])?;
        }

        let (moved, rest) = if large { (self.move_loop(looped).await?, count - looped) } else { (0.0, count) };
        let replay = f64::from(rest) / self.cli("replay", &[dlq, "--all", "--yes"])?.as_secs_f64();
        self.expect(dlq, 0).await?;
        self.expect(queue, count).await?;
        if large {
            println!("\nstats:  {stats:.0} a second, {:.1} times a basic.get loop ({get:.0})", stats / get);
            let ratio = replay / moved;
            println!("replay: {replay:.0} a second, {ratio:.1} times a get-publish-confirm-ack loop ({moved:.0})");
        }
        Ok(())
    }

    async fn replay(&self, count: u32) -> Result<()> {
        self.fill(count).await?;
        let bare = self.pipeline(count, true).await?;
        self.expect(&self.queue, count).await?;
        self.clean().await?;
        self.fill(count).await?;
        let replay = self.cli("replay", &[&self.dlq, "--all", "--yes"])?.as_secs_f64();
        self.expect(&self.queue, count).await?;
        self.clean().await?;
        self.fill(count).await?;
        let edit = self.cli("edit", &[&self.dlq, "--all", "--yes", "--set-header", "schema=2"])?.as_secs_f64();
        self.expect(&self.dlq, count).await?;
        println!("replay: {replay:.2} s, {:.2} of the speed of a bare pipelined loop ({bare:.2} s)", bare / replay);
        println!("edit:   {edit:.2} s, {:.2} times the replay", edit / replay);
        Ok(())
    }

    async fn discard(&self, count: u32) -> Result<()> {
        self.fill(count).await?;
        let bare = self.pipeline(count, false).await?;
        self.clean().await?;
        self.fill(count).await?;
        let discard = self.cli("discard", &[&self.dlq, "--all", "--yes"])?.as_secs_f64();
        self.expect(&self.dlq, 0).await?;
        println!("discard: {discard:.2} s, {:.2} of the speed of a bare pipelined loop ({bare:.2} s)", bare / discard);
        Ok(())
    }

    /// Acks each message, after the confirm of its copy if it is to `copy` them. Returns the seconds until the DLQ
    /// has taken the last ack.
    async fn pipeline(&self, count: u32, copy: bool) -> Result<f64> {
        let (start, reader) = (Instant::now(), self.connection.create_channel().await?);
        reader.basic_qos(PREFETCH, Default::default()).await?;
        let consumer =
            reader.basic_consume(self.dlq.as_str().into(), "".into(), Default::default(), Default::default());
        let exchange = format!("{}.guard", self.queue);
        let publish = async |delivery: lapin::Result<lapin::message::Delivery>| {
            let lapin::message::Delivery { delivery_tag, data, properties, .. } = delivery?;
            if copy {
                let options = BasicPublishOptions { mandatory: true, immediate: false };
                let (exchange, key) = (exchange.as_str().into(), self.queue.as_str().into());
                ensure!(self.channel.basic_publish(exchange, key, options, &data, properties).await?.await?.is_ack());
            }
            Ok(delivery_tag)
        };
        let mut confirmed = std::pin::pin!(consumer.await?.take(count as usize).map(publish).buffered(PREFETCH.into()));
        while let Some(tag) = confirmed.try_next().await? {
            if tag.is_multiple_of(256) || tag == u64::from(count) {
                reader.basic_ack(tag, BasicAckOptions { multiple: true }).await?;
            }
        }
        // It is answered only once the queue has caught up with the acks.
        ensure!(reader.basic_get(self.dlq.as_str().into(), Default::default()).await?.is_none());
        reader.close(200, "OK".into()).await?;
        Ok(start.elapsed().as_secs_f64())
    }

    /// Declares guards with default settings, each of 7 quorum queues, and times the overview of them.
    async fn overview(&self) -> Result<()> {
        let guards = (0..self.settings.queues.div_ceil(7)).map(|n| Layout::new(&format!("{}-{n}", self.queue)));
        let guards = guards.map(|layout| layout.definitions("/")).collect::<Result<Vec<_>, _>>()?;
        let each = async |declare| {
            let all = stream::iter(&guards).map(|definitions| self.provide(definitions, declare));
            all.buffer_unordered(8).try_collect::<()>().await
        };
        let measure = async {
            each(true).await?;
            // Until then the broker has no statistics of the last ones.
            tokio::time::sleep(Duration::from_secs(6)).await;
            let mut runs = (0..self.settings.runs).map(|_| self.cli("overview", &[])).collect::<Result<Vec<_>>>()?;
            runs.sort();
            let median = runs.get(runs.len() / 2).context("--runs is 0")?.as_secs_f64();
            println!("overview: {median:.2} s for {} guards with {} queues", guards.len(), guards.len() * 7);
            Ok(())
        };
        let result = measure.await;
        each(false).await.and(result)
    }

    /// Declares or deletes what the definitions have, but for the audit trail.
    async fn provide(&self, definitions: &serde_json::Value, declare: bool) -> Result<()> {
        let channel = self.connection.create_channel().await?;
        let text = |item: &serde_json::Value, name: &str| item[name].as_str().unwrap_or_default().into();
        for list in ["exchanges", "queues", "bindings"] {
            let items = definitions[list].as_array().into_iter().flatten();
            for item in items.filter(|item| !item.to_string().contains(".audit")) {
                let (name, mut arguments) = (text(item, "name"), FieldTable::default());
                for (key, value) in item["arguments"].as_object().into_iter().flatten() {
                    let text = || AMQPValue::LongString(value.as_str().unwrap_or_default().into());
                    arguments.insert(key.as_str().into(), value.as_i64().map_or_else(text, Into::into));
                }
                let kind = if item["type"] == "direct" { ExchangeKind::Direct } else { ExchangeKind::Fanout };
                let durable = ExchangeDeclareOptions { durable: true, ..Default::default() };
                match (list, declare) {
                    ("exchanges", true) => channel.exchange_declare(name, kind, durable, arguments).await?,
                    ("exchanges", false) => channel.exchange_delete(name, Default::default()).await?,
                    ("queues", true) => {
                        _ = channel.queue_declare(name, QueueDeclareOptions::durable(), arguments).await?
                    }
                    ("queues", false) => _ = channel.queue_delete(name, Default::default()).await?,
                    (_, true) => {
                        let [queue, exchange, key] = ["destination", "source", "routing_key"].map(|it| text(item, it));
                        channel.queue_bind(queue, exchange, key, Default::default(), arguments).await?;
                    }
                    (_, false) => {}
                }
            }
        }
        Ok(channel.close(200, "OK".into()).await?)
    }

    /// Runs a command, and prints its time and peak memory.
    fn cli(&self, name: &str, args: &[&str]) -> Result<Duration> {
        let mut command = Command::new(env!("CARGO_BIN_EXE_poison-guard"));
        command.arg(name).args(args).env("AMQP_URL", &self.settings.url).stdout(Stdio::null()).stderr(Stdio::piped());
        if name != "overview" {
            command.env_remove("RABBITMQ_MANAGEMENT_URL");
        }
        let (start, child) = (Instant::now(), command.spawn()?);
        let status = format!("/proc/{}/status", child.id());
        let peak = move || {
            let status = std::fs::read_to_string(&status).ok()?;
            status.split("VmHWM:").nth(1)?.split_whitespace().next()?.parse::<f64>().ok()
        };
        let samples = std::iter::from_fn(peak).inspect(|_| std::thread::sleep(Duration::from_millis(5)));
        let sampler = std::thread::spawn(|| samples.last());
        let (output, time) = (child.wait_with_output()?, start.elapsed());
        ensure!(output.status.success(), "{name}: {}: {}", output.status, String::from_utf8_lossy(&output.stderr));
        let peak = sampler.join().ok().flatten().map_or("-".into(), |kib| format!("{:.0}", kib / 1024.0));
        println!("{name:28}{:>10.3}{peak:>14}", time.as_secs_f64());
        Ok(time)
    }

    /// Looks at messages one by one. Putting them back is not timed.
    async fn get_loop(&self, count: u32) -> Result<f64> {
        let (depth, channel) = (self.depth(&self.dlq).await?, self.connection.create_channel().await?);
        let start = Instant::now();
        for _ in 0..count {
            channel.basic_get(self.dlq.as_str().into(), Default::default()).await?.context("the DLQ ran dry")?;
        }
        let rate = f64::from(count) / start.elapsed().as_secs_f64();
        channel.close(200, "OK".into()).await?;
        self.expect(&self.dlq, depth).await.map(|()| rate)
    }

    async fn move_loop(&self, count: u32) -> Result<f64> {
        let (start, channel) = (Instant::now(), &self.channel);
        for _ in 0..count {
            let got = channel.basic_get(self.dlq.as_str().into(), Default::default()).await?.context("it ran dry")?;
            let options = BasicPublishOptions { mandatory: true, immediate: false };
            let (key, properties) = (self.queue.as_str().into(), got.properties.clone());
            ensure!(channel.basic_publish("".into(), key, options, &got.data, properties).await?.await?.is_ack());
            got.ack(Default::default()).await?;
        }
        Ok(f64::from(count) / start.elapsed().as_secs_f64())
    }

    /// Declares what a guard would, fills the DLQ as it would, and returns the last id.
    async fn fill(&self, count: u32) -> Result<Uuid> {
        let (queue, channel, none) = (self.queue.as_str(), &self.channel, FieldTable::default);
        let text = |text: &str| AMQPValue::LongString(text.into());
        let table = |entries: &[(&str, AMQPValue)]| {
            let entries = entries.iter().map(|(name, value)| ((*name).into(), value.clone()));
            FieldTable::from(entries.collect::<std::collections::BTreeMap<_, _>>())
        };
        let quorum = table(&[("x-queue-type", text("quorum")), ("x-delivery-limit", i64::from(i32::MAX).into())]);
        for name in [queue, &self.dlq, &format!("{queue}.suspects")] {
            channel.queue_declare(name.into(), QueueDeclareOptions::durable(), quorum.clone()).await?;
        }
        let durable = ExchangeDeclareOptions { durable: true, ..Default::default() };
        for (suffix, kind, bound) in [("guard", ExchangeKind::Direct, queue), ("dlx", ExchangeKind::Fanout, &self.dlq)]
        {
            let exchange = || format!("{queue}.{suffix}").into();
            channel.exchange_declare(exchange(), kind, durable, none()).await?;
            channel.queue_bind(bound.into(), exchange(), bound.into(), Default::default(), none()).await?;
        }
        let body = format!("{{\"note\":\"{}\"}}", "x".repeat(self.settings.body.saturating_sub(11)));
        let (mut id, mut confirms) = (Uuid::nil(), Vec::new());
        for number in 0..count {
            id = Uuid::now_v7();
            let (class, time) = (format!("OrderError::Kind{}", number % 7), i64::from(1_800_000_000 + number / 50));
            let headers = table(&[
                ("dlq-id", text(&id.to_string())),
                ("dlq-original-queue", text(queue)),
                ("dlq-original-exchange", text("shop")),
                ("dlq-original-routing-key", text("order.created")),
                ("dlq-exception-class", text(&class)),
                ("dlq-failure-reason", text(&format!("cannot charge order {number}: the gateway timed out"))),
                ("dlq-failure-detail", text(&format!("Gateway {{ order: {number}, source: TimedOut }}"))),
                ("dlq-attempts", 5i64.into()),
                ("dlq-first-failure-at", time.into()),
                ("dlq-last-failure-at", time.into()),
                ("dlq-consumer-version", text("1.4.2")),
                ("dlq-consumer-host", text("billing-7d9f")),
                ("dlq-cause", text("exhausted")),
                ("dlq-classification", text("transient")),
            ]);
            let properties = BasicProperties::default().with_delivery_mode(2).with_headers(headers);
            let (dlx, key) = (format!("{queue}.dlx").into(), "order.created".into());
            confirms.push(channel.basic_publish(dlx, key, Default::default(), body.as_bytes(), properties).await?);
            if confirms.len() >= 2000 || confirms.len() * body.len() > 32 << 20 || number + 1 == count {
                for confirm in confirms.drain(..) {
                    ensure!(confirm.await?.is_ack(), "the broker refused a message");
                }
            }
        }
        Ok(id)
    }

    async fn depth(&self, queue: &str) -> Result<u32> {
        let passive = QueueDeclareOptions { passive: true, ..Default::default() };
        Ok(self.channel.queue_declare(queue.into(), passive, FieldTable::default()).await?.message_count())
    }

    async fn expect(&self, queue: &str, depth: u32) -> Result<()> {
        let start = Instant::now();
        while self.depth(queue).await? != depth {
            ensure!(start.elapsed().as_secs() < 120, "{queue} has {}, not {depth}", self.depth(queue).await?);
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(())
    }

    async fn clean(&self) -> Result<()> {
        let channel = self.connection.create_channel().await?;
        for suffix in ["", ".guard", ".dlx", ".suspects", ".dlq", ".dlq.in", ".dlq.audit"].into_iter().chain([
            ".other",
            ".other.in",
            ".other.audit",
        ]) {
            let name = || format!("{}{suffix}", self.queue).into();
            channel.queue_delete(name(), Default::default()).await?;
            channel.exchange_delete(name(), Default::default()).await?;
        }
        Ok(())
    }
}
