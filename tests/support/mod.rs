//! What the tests against a real broker share. `scripts/test` sets the variables that it reads.

#![allow(dead_code, reason = "each test binary uses its own part")]

pub mod bodies;

use std::fmt::Debug;
use std::sync::Mutex;
use std::time::Duration;

use lapin::message::Delivery;
use lapin::options::{BasicPublishOptions, ExchangeDeclareOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Confirmation, Connection, ConnectionProperties, ExchangeKind};
use lapin_poison_guard::{Error, PoisonGuard, RetryPolicy, Summary};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

/// How long a test waits for anything. It is generous, since it only matters when the test fails.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// The type of a work queue.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Quorum,
    Classic,
}

/// How a guard is started.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Wrap,
    Consume,
}

/// Each pairing of the two.
pub const MATRIX: [(Mode, Kind); 4] = [
    (Mode::Wrap, Kind::Quorum),
    (Mode::Wrap, Kind::Classic),
    (Mode::Consume, Kind::Quorum),
    (Mode::Consume, Kind::Classic),
];

/// Runs `case` through `wrap` and `consume`, on a quorum and on a classic queue.
pub async fn everywhere(case: impl AsyncFn(Rig, Mode)) {
    let case = &case;
    futures_util::future::join_all(MATRIX.map(|(mode, kind)| async move { case(Rig::new(kind).await, mode).await }))
        .await;
}

pub fn env(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set; run scripts/test"))
}

pub fn url() -> String {
    env("AMQP_URL")
}

pub async fn connect(url: &str) -> Connection {
    Connection::connect(url, ConnectionProperties::default()).await.expect("the broker is running")
}

/// A name that no other test or run uses.
pub fn unique(stem: &str) -> String {
    format!("{stem}-{:012x}", fastrand::u64(..1 << 48))
}

/// Runs `rabbitmqctl`, and returns what it printed. A test that calls this has `needs_ctl` in its name.
pub async fn ctl(arguments: &[&str]) -> String {
    let output = tokio::process::Command::new(env("RABBITMQCTL")).arg("-q").args(arguments).output().await.unwrap();
    assert!(output.status.success(), "rabbitmqctl {arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into()
}

/// The lines of a `rabbitmqctl` listing that contain `text`, once there are `count`. One listing may leave some out.
pub async fn listed(arguments: &[&str], text: &str, count: usize) -> Vec<String> {
    let mut lines = Vec::new();
    wait_until(&format!("{arguments:?} lists {text:?} {count} times"), async || {
        lines = ctl(arguments).await.lines().filter(|line| line.contains(text)).map(String::from).collect();
        lines.len() == count
    })
    .await;
    lines
}

/// Builds an example, since `cargo test --test` does not, and returns the command that runs it.
pub async fn example(name: &str) -> tokio::process::Command {
    // With the features of this build, so that the library is not compiled again.
    let features = [("metrics", cfg!(feature = "metrics")), ("cli", cfg!(feature = "cli"))];
    let features: Vec<_> = features.into_iter().filter_map(|(name, on)| on.then_some(name)).collect();
    let mut cargo = tokio::process::Command::new(env!("CARGO"));
    cargo.args(["build", "--message-format=json", "--example", name, "--features", &features.join(",")]);
    // Build scripts watch the variables that cargo sets for a test, and would run again.
    let set_for_test = |name: &String| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
    std::env::vars().map(|(name, _)| name).filter(set_for_test).for_each(|name| _ = cargo.env_remove(name));
    let built = cargo.output().await.unwrap();
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    let mut messages = serde_json::Deserializer::from_slice(&built.stdout).into_iter::<serde_json::Value>();
    let path = messages.find_map(|message| Some(message.ok()?["executable"].as_str()?.to_owned()));
    let mut command = tokio::process::Command::new(path.expect("cargo names the executable"));
    command.kill_on_drop(true);
    command
}

/// A vhost, and a user with limited rights in it. Both have the same name.
pub struct Tenant {
    pub name: String,
    pub url: String,
    /// The user of `AMQP_URL`, who has all rights here.
    pub admin: String,
    pub admin_url: String,
}

impl Tenant {
    /// With the user's patterns for configure, write and read.
    pub async fn new([configure, write, read]: [&str; 3]) -> Self {
        let (name, to) = (unique("tenant"), url().parse::<lapin::uri::AMQPUri>().unwrap().authority);
        let (admin, password) = (to.userinfo.username, to.userinfo.password);
        // One call, since each takes a second to start.
        let script = format!(
            r#"N = <<{name:?}>>, rabbit_vhost:add(N, N), rabbit_auth_backend_internal:add_user(N, N, N),
            rabbit_auth_backend_internal:set_permissions(N, N, <<{configure:?}>>, <<{write:?}>>, <<{read:?}>>, N),
            rabbit_auth_backend_internal:set_permissions(<<{admin:?}>>, N, <<".*">>, <<".*">>, <<".*">>, N)."#
        );
        ctl(&["eval", &script]).await;
        let url = |user, password| format!("amqp://{user}:{password}@{}:{}/{name}", to.host, to.port);
        Self { url: url(&name, &name), admin_url: url(&admin, &password), admin, name }
    }

    pub async fn remove(self) {
        let delete = "rabbit_vhost:delete(N, N), rabbit_auth_backend_internal:delete_user(N, N).";
        ctl(&["eval", &format!("N = <<{:?}>>, {delete}", self.name)]).await;
    }
}

/// Returns once `condition` holds, and fails the test if it does not within [`PATIENCE`].
pub async fn wait_until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let poll = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    tokio::time::timeout(PATIENCE, poll).await.unwrap_or_else(|_| panic!("gave up waiting until {what}"));
}

pub fn table<'a>(entries: impl IntoIterator<Item = (&'a str, AMQPValue)>) -> FieldTable {
    let mut table = FieldTable::default();
    entries.into_iter().for_each(|(name, value)| _ = table.insert(name.into(), value));
    table
}

pub fn text(value: &str) -> AMQPValue {
    AMQPValue::LongString(value.into())
}

/// A header as text, with an integer in decimal.
pub fn header(properties: &BasicProperties, name: &str) -> Option<String> {
    Some(match properties.headers().as_ref()?.inner().get(name)? {
        AMQPValue::LongString(text) => text.to_string(),
        AMQPValue::LongLongInt(number) => number.to_string(),
        AMQPValue::LongInt(number) => number.to_string(),
        other => format!("{other:?}"),
    })
}

/// A work queue's name, and a connection to set the scene with. Dropping it deletes what was declared around the name.
pub struct Rig {
    pub url: String,
    pub queue: String,
    pub connection: Connection,
    /// In confirm mode.
    pub channel: Channel,
    suffixes: Mutex<Vec<String>>,
}

impl Rig {
    /// With a work queue of this kind.
    pub async fn new(kind: Kind) -> Self {
        let rig = Self::at(&url(), &unique("test")).await;
        rig.declare(&rig.queue, kind, []).await;
        rig
    }

    /// With nothing declared.
    pub async fn at(url: &str, queue: &str) -> Self {
        let connection = connect(url).await;
        let channel = connection.create_channel().await.unwrap();
        channel.confirm_select(Default::default()).await.unwrap();
        let own = ["guard", "dlx", "dlq", "dlq.in", "dlq.audit", "suspects", "parked"];
        let delays = ["retry.1s", "retry.5s", "retry.1m", "retry.10m"];
        let suffixes = Mutex::new(own.into_iter().chain(delays).map(String::from).collect());
        Self { url: url.into(), queue: queue.into(), connection, channel, suffixes }
    }

    /// `<queue>.<suffix>`. A queue or exchange of that name is deleted at the end.
    pub fn name(&self, suffix: &str) -> String {
        let mut suffixes = self.suffixes.lock().unwrap();
        if !suffixes.iter().any(|known| known == suffix) {
            suffixes.push(suffix.into());
        }
        format!("{}.{suffix}", self.queue)
    }

    pub fn dlq(&self) -> String {
        self.name("dlq")
    }

    /// So many attempts, 100 ms apart.
    pub fn quick_retries(&self, attempts: u32) -> RetryPolicy {
        self.name("retry.100ms");
        RetryPolicy::new().max_attempts(attempts).delays([Duration::from_millis(100)])
    }

    pub async fn declare<const N: usize>(&self, queue: &str, kind: Kind, arguments: [(&str, AMQPValue); N]) {
        let kind = ("x-queue-type", text(if kind == Kind::Quorum { "quorum" } else { "classic" }));
        let arguments = table(arguments.into_iter().chain([kind]));
        self.channel.queue_declare(queue.into(), QueueDeclareOptions::durable(), arguments).await.unwrap();
    }

    /// Declares `exchange`, and binds `queue` to it.
    pub async fn bind(&self, queue: &str, (exchange, kind): (&str, ExchangeKind), key: &str) {
        let (durable, none) = (ExchangeDeclareOptions { durable: true, ..Default::default() }, FieldTable::default());
        self.channel.exchange_declare(exchange.into(), kind, durable, none.clone()).await.unwrap();
        self.channel.queue_bind(queue.into(), exchange.into(), key.into(), Default::default(), none).await.unwrap();
    }

    /// Publishes to the work queue, and waits for the confirm.
    pub async fn publish(&self, body: impl AsRef<[u8]>) {
        self.publish_to("", &self.queue, body, BasicProperties::default().with_delivery_mode(2)).await;
    }

    pub async fn publish_to(&self, exchange: &str, key: &str, body: impl AsRef<[u8]>, properties: BasicProperties) {
        let options = BasicPublishOptions { mandatory: true, immediate: false };
        let sent = self.channel.basic_publish(exchange.into(), key.into(), options, body.as_ref(), properties).await;
        let confirmation = sent.unwrap().await.unwrap();
        assert!(matches!(confirmation, Confirmation::Ack(None)), "{exchange:?} did not take a message for {key:?}");
    }

    /// The queue's ready messages and its consumers, or `None` if there is no such queue.
    pub async fn inspect(&self, queue: &str) -> Option<(u32, u32)> {
        let channel = self.connection.create_channel().await.unwrap();
        let passive = QueueDeclareOptions { passive: true, ..Default::default() };
        let found = channel.queue_declare(queue.into(), passive, FieldTable::default()).await.ok()?;
        channel.close(200, "OK".into()).await.unwrap();
        Some((found.message_count(), found.consumer_count()))
    }

    /// The ready messages of a queue that exists. Those that a consumer holds do not count.
    pub async fn depth(&self, queue: &str) -> u32 {
        self.inspect(queue).await.unwrap_or_else(|| panic!("there is no queue {queue:?}")).0
    }

    /// Waits until `queue` exists and has at least `depth` ready messages.
    pub async fn wait_for_depth(&self, queue: &str, depth: u32) {
        let reached = async || self.inspect(queue).await.is_some_and(|(ready, _)| ready >= depth);
        wait_until(&format!("{queue} holds {depth}"), reached).await;
    }

    pub async fn wait_for_consumers(&self, count: u32) {
        let reached = async || self.inspect(&self.queue).await.is_some_and(|(_, consumers)| consumers >= count);
        wait_until(&format!("{} has {count} consumers", self.queue), reached).await;
    }

    /// Waits until the work queue has no consumer, and returns its depth. A quorum queue counts a cancelled consumer
    /// until it has applied that one's last ack.
    pub async fn depth_once_left(&self) -> u32 {
        let left = async || self.inspect(&self.queue).await.is_some_and(|(_, consumers)| consumers == 0);
        wait_until(&format!("{} has no consumer", self.queue), left).await;
        self.depth(&self.queue).await
    }

    /// Waits for a message, and fetches it on a new channel. Closing that requeues it.
    pub async fn hold(&self, queue: &str) -> (Channel, Delivery) {
        self.wait_for_depth(queue, 1).await;
        let channel = self.connection.create_channel().await.unwrap();
        let message = channel.basic_get(queue.into(), Default::default()).await.unwrap().unwrap();
        (channel, message.delivery)
    }

    /// Takes all that is ready out of `queue`.
    pub async fn drain(&self, queue: &str) -> Vec<Delivery> {
        let mut taken = Vec::new();
        while let Some(message) = self.channel.basic_get(queue.into(), Default::default()).await.unwrap() {
            message.ack(Default::default()).await.unwrap();
            taken.push(message.delivery);
        }
        taken
    }

    /// Starts `guard` on the work queue, in a task.
    pub fn start<E: Debug + Send + 'static>(&self, mode: Mode, guard: PoisonGuard<E>) -> Running {
        start(&self.url, &self.queue, mode, guard)
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        let suffixes = self.suffixes.get_mut().unwrap().iter();
        let names: Vec<_> = suffixes.map(|end| format!("{}.{end}", self.queue)).chain([self.queue.clone()]).collect();
        let delete = async {
            let connection = Connection::connect(&self.url, ConnectionProperties::default()).await?;
            let channel = connection.create_channel().await?;
            for name in names.iter().filter(|name| name.len() < 256) {
                channel.queue_delete(name.as_str().into(), Default::default()).await?;
                channel.exchange_delete(name.as_str().into(), Default::default()).await?;
            }
            connection.close(200, "OK".into()).await
        };
        // A runtime of its own, since `drop` cannot await and the test's runtime may have only this thread.
        let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| drop(runtime().block_on(async { tokio::time::timeout(PATIENCE, delete).await })));
        });
    }
}

/// Starts `guard` in a task. For `wrap`, it opens a connection with a prefetch of 64, and closes it afterwards.
pub fn start<E: Debug + Send + 'static>(url: &str, queue: &str, mode: Mode, guard: PoisonGuard<E>) -> Running {
    let (url, queue) = (url.to_owned(), queue.to_owned());
    Running::spawn(guard, async move |guard| {
        if mode == Mode::Consume {
            return guard.consume(&url, &queue).await;
        }
        let connection = connect(&url).await;
        let channel = connection.create_channel().await?;
        channel.basic_qos(64, Default::default()).await?;
        let consumer = channel.basic_consume(queue.into(), "".into(), Default::default(), Default::default()).await?;
        let result = guard.wrap(&connection, &channel, consumer).await;
        let _already_closed = connection.close(200, "OK".into()).await;
        result
    })
}

/// A guard at work.
pub struct Running {
    stop: CancellationToken,
    task: JoinHandle<Result<Summary, Error>>,
}

impl Running {
    /// Gives `guard` a shutdown signal, and spawns what `run` makes of it.
    pub fn spawn<E: Debug + Send + 'static, F>(guard: PoisonGuard<E>, run: impl FnOnce(PoisonGuard<E>) -> F) -> Self
    where
        F: Future<Output = Result<Summary, Error>> + Send + 'static,
    {
        let stop = CancellationToken::new();
        Self { task: tokio::spawn(run(guard.shutdown_on(stop.clone().cancelled_owned()))), stop }
    }

    /// Drops the guard's future.
    pub fn abort(&self) {
        self.task.abort();
    }

    pub fn has_ended(&self) -> bool {
        self.task.is_finished()
    }

    /// Waits for the guard to end by itself.
    pub async fn ended(self) -> Result<Summary, Error> {
        tokio::time::timeout(PATIENCE, self.task).await.expect("the guard ends").expect("the guard does not panic")
    }

    /// Shuts the guard down, which must succeed.
    pub async fn stop(self) -> Summary {
        self.stop.cancel();
        self.ended().await.expect("the guard shuts down cleanly")
    }
}
