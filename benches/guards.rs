//! What many idle guards cost their process and the broker. Run it with `scripts/bench guards`.
//!
//! It needs Linux, and an empty broker on this machine, with `RABBITMQCTL` set. The queues are left behind.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use lapin_poison_guard::{Endpoint, Message, PoisonGuard, RetryPolicy, Status};
use tokio::process::Command;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

/// It spans one check of the delay queues, which is a guard's rarest chore.
const IDLE: Duration = Duration::from_secs(60);

#[derive(Parser)]
struct Settings {
    #[arg(long, default_value_t = 100)]
    guards: usize,
    #[arg(long)]
    guards_per_connection: Option<usize>,
    /// One retry delay, in place of the default four
    #[arg(long)]
    one_delay: bool,
    #[arg(long, hide = true)]
    bench: bool,
}

#[tokio::main]
async fn main() -> Result<()> {
    let settings = Settings::parse();
    let endpoint = Endpoint::new(std::env::var("AMQP_URL").context("no AMQP_URL: run scripts/bench guards")?);
    let endpoint = settings.guards_per_connection.into_iter().fold(endpoint, Endpoint::guards_per_connection);
    let broker = eval("list_to_integer(os:getpid()).").await?.to_string();
    let (broker_cpu, broker_memory) = (idle_cpu([&broker], IDLE / 6).await?[0], eval(MEMORY).await?);
    let memory = status("VmRSS:")?;

    println!("| {} guards | |\n|---|--:|", settings.guards);
    let guards = Guards::start(&endpoint, &settings, "First start").await?;
    guards.stop().await?;
    let guards = Guards::start(&endpoint, &settings, "Later start").await?;
    let [own, brokers] = idle_cpu(["self", &broker], IDLE).await?;
    println!("| Idle CPU of the process | {own:.2}% |");
    println!("| Idle CPU of the broker, beside {broker_cpu:.1}% when empty | {brokers:.1}% |");
    println!("| Added memory of the process | {} MiB |", status("VmRSS:")?.saturating_sub(memory) >> 10);
    println!("| Added memory of the broker | {} MiB |", eval(MEMORY).await?.saturating_sub(broker_memory) >> 20);
    println!("| Threads of the process | {} |", status("Threads:")?);
    println!("| Connections | {} |", eval("length(rabbit_networking:connections()).").await?);
    println!("| Channels | {} |", eval("length(rabbit_channel:list()).").await?);
    println!("| Queues | {} |", eval("rabbit_amqqueue:count().").await?);
    guards.stop().await
}

/// What the broker's processes, tables and binaries take, without their garbage.
const MEMORY: &str = "[garbage_collect(P) || P <- processes()], erlang:memory(total).";

struct Guards {
    tasks: JoinSet<Result<()>>,
    stop: CancellationToken,
}

impl Guards {
    /// Starts all at once, and prints the time until the last is ready.
    async fn start(endpoint: &Endpoint, settings: &Settings, label: &str) -> Result<Self> {
        let (mut tasks, stop, start) = (JoinSet::new(), CancellationToken::new(), Instant::now());
        let mut controls = Vec::new();
        for number in 0..settings.guards {
            let guard = PoisonGuard::new(async |_: Message| anyhow::Ok(())).shutdown_on(stop.clone().cancelled_owned());
            let one_delay = RetryPolicy::new().delays([Duration::from_secs(60)]);
            let guard = if settings.one_delay { guard.retry(one_delay) } else { guard };
            controls.push(guard.control());
            let endpoint = endpoint.clone();
            tasks.spawn(async move { Ok(guard.consume(endpoint, &format!("bench-guard-{number}")).await.map(drop)?) });
        }
        for control in controls {
            let status = control.wait_for(Status::is_ready).await;
            ensure!(status.is_ready(), "a guard did not start: {:?}", status.last_error);
        }
        println!("| {label} | {:.2} s |", start.elapsed().as_secs_f64());
        Ok(Self { tasks, stop })
    }

    async fn stop(self) -> Result<()> {
        self.stop.cancel();
        self.tasks.join_all().await.into_iter().collect()
    }
}

/// The share of one core, in percent, that each process takes over `time`.
async fn idle_cpu<const N: usize>(processes: [&str; N], time: Duration) -> Result<[f64; N]> {
    // In hundredths of a second, in user mode and in the kernel.
    let ticks = |process: &str| -> Result<f64> {
        let stat = std::fs::read_to_string(format!("/proc/{process}/stat"))?;
        let fields = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
        Ok(fields.skip(11).take(2).map(str::parse::<f64>).sum::<Result<_, _>>()?)
    };
    sleep(Duration::from_secs(6)).await;
    let before = processes.map(ticks);
    sleep(time).await;
    let mut shares = [0.0; N];
    for ((share, process), before) in shares.iter_mut().zip(processes).zip(before) {
        *share = (ticks(process)? - before?) / time.as_secs_f64();
    }
    Ok(shares)
}

fn status(field: &str) -> Result<u64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    Ok(status.split_whitespace().skip_while(|word| *word != field).nth(1).context("no such field")?.parse()?)
}

/// The number that an Erlang expression gives on the broker.
async fn eval(expression: &str) -> Result<u64> {
    let ctl = std::env::var("RABBITMQCTL").context("no RABBITMQCTL: run scripts/bench guards")?;
    let output = Command::new(ctl).args(["eval", expression]).output().await?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(str::from_utf8(&output.stdout)?.trim().parse()?)
}
