//! What a consumer process does. Each message tells its handler how to behave, and the handler keeps a ledger.

use std::fs::{self, File};
use std::hint::black_box;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use lapin::tcp::OwnedTLSConfig;
use lapin::{Connection, ConnectionProperties};
use lapin_poison_guard::{
    Endpoint, Error, Marked, Message, OnPoison, PoisonGuard, ResultExt, RetryPolicy, Summary, json,
};
use serde::{Deserialize, Serialize};
use tokio::signal::unix::{SignalKind, signal};

/// Holds the [`Plan`] of a consumer process.
pub const PLAN: &str = "SURVIVAL_PLAN";

/// A message's body.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Task {
    pub id: u32,
    /// How long the handler works before it acts.
    pub millis: u64,
    pub act: Act,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Act {
    Succeed,
    Reject,
    /// Fails on attempt 1.
    Flake,
    /// Fails while the file `outage` exists.
    Depend,
    Abort,
    /// Aborts in the key function.
    AbortInKey,
    OverflowStack,
    ExhaustMemory,
}

impl Act {
    pub fn is_poison(self) -> bool {
        !matches!(self, Self::Succeed | Self::Flake | Self::Depend)
    }

    /// This for each `n`th id, and success for the others.
    pub fn every(self, n: u32) -> impl Fn(u32) -> Self {
        move |id| if id % n == n / 2 { self } else { Self::Succeed }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Entry {
    #[default]
    Consume,
    Wrap,
    WrapWithRecovery,
}

/// A consumer's settings. What is not set keeps the guard's default.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Plan {
    pub directory: PathBuf,
    pub urls: Vec<String>,
    pub authority: Option<PathBuf>,
    /// One guard for each.
    pub queues: Vec<String>,
    pub entry: Entry,
    pub concurrency: Option<usize>,
    pub prefetch: Option<u16>,
    /// Keeps order among the ids that leave the same remainder by this, under `OnPoison::Skip`.
    pub keys: Option<u32>,
    pub attempts: Option<u32>,
    pub delay_millis: Option<u64>,
    pub grace_millis: Option<u64>,
    pub consumer_timeout_millis: Option<u64>,
    pub breaker: Option<u32>,
    pub dlx: Option<String>,
}

/// A line of the ledger.
#[derive(Debug, Serialize, Deserialize)]
pub enum Line {
    Began { id: u32, attempt: u32 },
    Succeeded { id: u32 },
    Stopped { reconnects: u64, handed_back: u64 },
    Failed(String),
}

/// Runs the guards until SIGTERM or an error, and ends the process.
pub fn run(plan: Plan) -> ! {
    tracing_subscriber::fmt().with_ansi(false).with_writer(io::stderr).init();
    let ledger = Arc::new(File::options().append(true).open(plan.directory.join("ledger")).unwrap());
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
    let guards = plan.queues.iter().map(|queue| guard(&plan, queue, ledger.clone()));
    // The test holds the other end of stdin, so no consumer outlives it.
    std::thread::spawn(|| {
        let _closed = io::copy(&mut io::stdin(), &mut io::sink());
        std::process::exit(2)
    });
    match runtime.block_on(futures_util::future::try_join_all(guards)) {
        Ok(summaries) => {
            for Summary { reconnects, handed_back, .. } in summaries {
                record(&ledger, Line::Stopped { reconnects, handed_back });
            }
            std::process::exit(0)
        }
        Err(error) => {
            eprintln!("{error:?}");
            record(&ledger, Line::Failed(error.to_string()));
            std::process::exit(1)
        }
    }
}

async fn guard(plan: &Plan, queue: &str, ledger: Arc<File>) -> Result<Summary, Error> {
    let mut sigterm = signal(SignalKind::terminate()).unwrap();
    let outage = plan.directory.join("outage");
    let handler = json(move |task: Task, message: Message| async move {
        record(&ledger, Line::Began { id: task.id, attempt: message.attempt() });
        if task.millis > 0 {
            tokio::time::sleep(Duration::from_millis(task.millis)).await;
        }
        match task.act {
            Act::Reject => Err(io::Error::other("rejected")).non_retryable()?,
            Act::Flake if message.attempt() == 1 => Err(io::Error::other("flaked")).transient()?,
            Act::Depend if outage.exists() => Err(io::Error::other("the dependency is down")).transient()?,
            Act::Abort => std::process::abort(),
            Act::OverflowStack => _ = recurse(0),
            Act::ExhaustMemory => _ = black_box((0..1024).map(|_| vec![0u8; 16 << 20]).collect::<Vec<_>>()),
            Act::Succeed | Act::Flake | Act::Depend | Act::AbortInKey => {}
        }
        record(&ledger, Line::Succeeded { id: task.id });
        Ok::<_, Marked>(())
    });

    let millis = Duration::from_millis;
    let mut guard = PoisonGuard::new(handler).shutdown_on(async move { _ = sigterm.recv().await });
    guard = set(guard, plan.concurrency, PoisonGuard::concurrency);
    guard = set(guard, plan.prefetch, PoisonGuard::prefetch);
    let retry = set(RetryPolicy::new(), plan.delay_millis.map(|delay| [millis(delay)]), RetryPolicy::delays);
    guard = guard.retry(set(retry, plan.attempts, RetryPolicy::max_attempts));
    guard = set(guard, plan.keys, |guard, keys| {
        let key = move |message: &Message| match message.json::<Task>().unwrap() {
            Task { act: Act::AbortInKey, .. } => std::process::abort(),
            task => Some((task.id % keys).to_string()),
        };
        guard.ordered_by(key, OnPoison::Skip)
    });
    guard = set(guard, plan.grace_millis.map(millis), PoisonGuard::shutdown_grace);
    guard = set(guard, plan.consumer_timeout_millis.map(millis), PoisonGuard::consumer_timeout);
    guard = set(guard, plan.breaker, PoisonGuard::breaker);
    let quarantine = plan.dlx.as_ref().map(|dlx| lapin_poison_guard::Quarantine::new().exchange(dlx));
    guard = set(guard, quarantine, PoisonGuard::quarantine);

    let properties = match plan.entry {
        Entry::Consume => {
            let cert_chain = plan.authority.as_ref().map(|path| fs::read_to_string(path).unwrap());
            let nodes = plan.urls.iter().fold(Endpoint::default(), Endpoint::node);
            return guard.consume(nodes.tls(OwnedTLSConfig { cert_chain, ..Default::default() }), queue).await;
        }
        Entry::Wrap => ConnectionProperties::default(),
        Entry::WrapWithRecovery => ConnectionProperties::default().enable_auto_recover(),
    };
    let connection = Connection::connect(&plan.urls[0], properties).await?;
    let channel = connection.create_channel().await?;
    channel.basic_qos(plan.prefetch.unwrap_or(32), Default::default()).await?;
    let consumer = channel.basic_consume(queue.into(), "".into(), Default::default(), Default::default()).await?;
    guard.wrap(&connection, &channel, consumer).await
}

fn set<G, T>(guard: G, value: Option<T>, setter: impl FnOnce(G, T) -> G) -> G {
    match value {
        Some(value) => setter(guard, value),
        None => guard,
    }
}

/// One unbuffered append, so that the line outlives a crash and mixes with no other process's.
fn record(mut ledger: &File, line: Line) {
    ledger.write_all(format!("{}\n", serde_json::to_string(&line).unwrap()).as_bytes()).unwrap();
}

fn recurse(depth: u64) -> u64 {
    let frame = black_box([depth; 128]);
    if depth == u64::MAX { 0 } else { recurse(depth + 1) + black_box(frame)[0] }
}
