//! A work queue, the processes that consume it, and the account of each message.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use lapin::BasicProperties;
use lapin::message::Delivery;

use crate::consumer::{self, Act, Entry, Line, PLAN, Plan, Task};
use crate::support::{Kind, PATIENCE, Rig, env, header, unique, url, wait_until};

pub const MATRIX: [(Entry, Kind); 4] = [
    (Entry::Consume, Kind::Quorum),
    (Entry::Consume, Kind::Classic),
    (Entry::Wrap, Kind::Quorum),
    (Entry::Wrap, Kind::Classic),
];

/// Plays `scenario` for each case, all at once.
pub async fn for_each<T, F: Future<Output = ()>>(cases: impl IntoIterator<Item = T>, scenario: impl Fn(T) -> F) {
    futures_util::future::join_all(cases.into_iter().map(scenario)).await;
}

/// A consumer process is this binary, running the test that started it. So this is each test's first step.
pub fn become_consumer_if_asked() {
    if let Ok(plan) = std::env::var(PLAN) {
        _ = std::thread::spawn(move || consumer::run(serde_json::from_str(&plan).unwrap())).join();
        std::process::exit(3);
    }
}

struct Process {
    child: Child,
    plan: Plan,
}

impl Process {
    fn start(plan: Plan) -> Self {
        let log = File::options().append(true).open(plan.directory.join("log")).unwrap();
        let child = Command::new("sh")
            // No core dumps, and 512 MiB of memory.
            .args(["-c", r#"ulimit -c 0 && ulimit -d 524288 && exec "$@""#, "sh"])
            .arg(std::env::current_exe().unwrap())
            .args(["--exact", std::thread::current().name().unwrap(), "--include-ignored", "--nocapture"])
            .env(PLAN, serde_json::to_string(&plan).unwrap())
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(log)
            .spawn();
        Self { child: child.unwrap(), plan }
    }

    fn signal(&self, name: &str) {
        let kill = Command::new("sh").arg("-c").arg(format!("kill -{name} {}", self.child.id())).status();
        assert!(kill.unwrap().success());
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _already_ended = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// What the consumers have written down.
#[derive(Default)]
pub struct Ledger {
    /// For each id, the attempt that each call of the handler saw.
    pub calls: BTreeMap<u32, Vec<u32>>,
    /// For each id, how often the handler succeeded.
    pub successes: BTreeMap<u32, u32>,
    /// The ids, in the order of their first success.
    pub first_successes: Vec<u32>,
    pub reconnects: u64,
    pub handed_back: u64,
    /// What the guards returned.
    pub errors: Vec<String>,
}

pub struct Scene {
    processes: Vec<Process>,
    pub rig: Rig,
    /// For the processes that start from now on.
    pub plan: Plan,
    /// Where quarantined messages are collected from.
    pub dlq: String,
    /// Indexed by id.
    pub sent: Vec<Act>,
    /// Spaces to add to each body that is sent.
    pub padding: usize,
    pub ledger: Ledger,
    pub quarantined: BTreeMap<u32, Vec<Delivery>>,
    /// Processes that a signal ended, other than SIGTERM.
    pub deaths: u32,
    /// How long a wait may last with no word from a consumer.
    pub patience: Duration,
    pub deadline: Instant,
    reader: BufReader<File>,
    partial_line: String,
}

impl Scene {
    /// With a work queue that has no arguments, and so no DLX.
    pub async fn new(entry: Entry, kind: Kind) -> Self {
        Self::on(&url(), entry, kind).await
    }

    pub async fn on(url: &str, entry: Entry, kind: Kind) -> Self {
        let scene = Self::without_queue(url, entry).await;
        scene.rig.declare(&scene.rig.queue, kind, []).await;
        scene
    }

    pub async fn without_queue(url: &str, entry: Entry) -> Self {
        become_consumer_if_asked();
        let rig = Rig::at(url, &unique("survival")).await;
        rig.name("retry.100ms");
        let directory = std::env::temp_dir().join(&rig.queue);
        fs::create_dir(&directory).unwrap();
        for name in ["ledger", "log"] {
            File::create(directory.join(name)).unwrap();
        }
        let (urls, queues) = (vec![url.into()], vec![rig.queue.clone()]);
        Self {
            reader: BufReader::new(File::open(directory.join("ledger")).unwrap()),
            plan: Plan { directory, urls, queues, entry, delay_millis: Some(100), ..Plan::default() },
            dlq: rig.dlq(),
            rig,
            processes: Vec::new(),
            sent: Vec::new(),
            padding: 0,
            ledger: Ledger::default(),
            quarantined: BTreeMap::new(),
            deaths: 0,
            patience: PATIENCE,
            deadline: Instant::now() + 5 * PATIENCE,
            partial_line: String::new(),
        }
    }

    /// Concurrency 8 and prefetch 64.
    pub fn busy(mut self) -> Self {
        (self.plan.concurrency, self.plan.prefetch) = (Some(8), Some(64));
        self
    }

    /// Publishes `count` more messages, whose handler works for `millis` and then does what `act` says for the id.
    pub async fn send(&mut self, count: u32, millis: u64, act: impl Fn(u32) -> Act) {
        self.send_to(&self.rig.queue.clone(), count, millis, act).await;
    }

    pub async fn send_to(&mut self, queue: &str, count: u32, millis: u64, act: impl Fn(u32) -> Act) {
        let first = self.sent.len() as u32;
        let tasks: Vec<_> = (first..first + count).map(|id| Task { id, millis, act: act(id) }).collect();
        self.sent.extend(tasks.iter().map(|task| task.act));
        let body = |task: &Task| serde_json::to_string(task).unwrap() + &" ".repeat(self.padding);
        let persistent = || BasicProperties::default().with_delivery_mode(2);
        for tasks in tasks.chunks(500) {
            for_each(tasks, |task| self.rig.publish_to("", queue, body(task), persistent())).await;
        }
    }

    /// Starts one more consumer process.
    pub fn start(&mut self) {
        self.processes.push(Process::start(self.plan.clone()));
    }

    /// Starts one, and waits until it consumes.
    pub async fn start_consuming(&mut self) {
        let before = self.logged("consuming;");
        self.start();
        self.until("it consumes", async |scene| scene.logged("consuming;") > before).await;
    }

    pub fn signal(&self, process: usize, name: &str) {
        self.processes[process].signal(name);
    }

    pub fn signal_all(&self, name: &str) {
        self.processes.iter().for_each(|process| process.signal(name));
    }

    /// Sends SIGTERM to the oldest process, and waits for its end.
    pub async fn terminate(&mut self) -> ExitStatus {
        self.signal(0, "TERM");
        self.ended().await
    }

    /// Waits for the oldest process to end, and does not replace it.
    pub async fn ended(&mut self) -> ExitStatus {
        let mut process = self.processes.remove(0);
        wait_until("the consumer ends", async || process.child.try_wait().unwrap().is_some()).await;
        self.read_ledger();
        let status = process.child.wait().unwrap();
        self.deaths += u32::from(status.signal().is_some_and(|signal| signal != 15));
        status
    }

    /// Waits for `condition`, and meanwhile replaces each process that ends, as a supervisor would.
    pub async fn until(&mut self, what: &str, condition: impl AsyncFn(&mut Self) -> bool) {
        let mut heard = Instant::now();
        loop {
            for process in &mut self.processes {
                if let Some(status) = process.child.try_wait().unwrap() {
                    self.deaths += u32::from(status.signal().is_some());
                    *process = Process::start(process.plan.clone());
                }
            }
            if self.read_ledger() {
                heard = Instant::now();
            }
            if condition(self).await {
                return;
            }
            let open = || self.unaccounted().take(9).map(|id| (id, self.ledger.calls.get(&id))).collect::<Vec<_>>();
            let in_time = heard.elapsed() < self.patience && Instant::now() < self.deadline;
            assert!(in_time, "gave up waiting until {what}; not accounted for: {:?}", open());
            tokio::time::sleep(Duration::from_millis(30)).await;
        }
    }

    pub async fn until_successes(&mut self, count: usize) {
        self.until(&format!("{count} have succeeded"), async |scene| scene.ledger.successes.len() >= count).await;
    }

    pub async fn until_logged(&mut self, text: &str, times: usize) {
        self.until(&format!("the log says {text:?}"), async |scene| scene.logged(text) >= times).await;
    }

    /// Runs until each message has succeeded or is quarantined, and stops the processes with nothing left in a queue.
    pub async fn finish(&mut self) {
        loop {
            self.until("each message is accounted for", async |scene| {
                scene.collect().await;
                scene.unaccounted().next().is_none() && scene.waiting().await == 0
            })
            .await;
            while !self.processes.is_empty() {
                self.terminate().await;
            }
            // A duplicate may have been in a consumer's hands.
            if self.waiting().await == 0 {
                return self.collect().await;
            }
            self.start();
        }
    }

    /// Takes what is in the DLQ.
    pub async fn collect(&mut self) {
        if self.rig.inspect(&self.dlq).await.is_some_and(|(ready, _)| ready > 0) {
            for delivery in self.rig.drain(&self.dlq).await {
                let task: Task = serde_json::from_slice(&delivery.data).expect("the body is intact");
                self.quarantined.entry(task.id).or_default().push(delivery);
            }
        }
    }

    async fn waiting(&self) -> u32 {
        let mut waiting = 0;
        for queue in &self.plan.queues {
            waiting += self.rig.inspect(queue).await.map_or(0, |(ready, _)| ready);
            // A channel that holds a suspect counts as a consumer.
            waiting +=
                self.rig.inspect(&format!("{queue}.suspects")).await.map_or(0, |(ready, holders)| ready + holders);
        }
        waiting
    }

    pub fn unaccounted(&self) -> impl Iterator<Item = u32> {
        let open = |id: &u32| !self.ledger.successes.contains_key(id) && !self.quarantined.contains_key(id);
        (0..self.sent.len() as u32).rev().filter(open)
    }

    /// Asserts that the messages which cannot succeed are quarantined with this cause, and no others.
    #[track_caller]
    pub fn assert_only_poison_is_quarantined(&self, cause: &str) {
        let poison: BTreeSet<_> = (0..).zip(&self.sent).filter(|(_, act)| act.is_poison()).map(|(id, _)| id).collect();
        assert_eq!(self.quarantined.keys().copied().collect::<BTreeSet<_>>(), poison);
        for copy in self.quarantined.values().flatten() {
            assert_eq!(header(&copy.properties, "dlq-cause").as_deref(), Some(cause));
        }
    }

    /// Asserts that no attempt was run twice or skipped, and that no message was quarantined twice.
    #[track_caller]
    pub fn assert_no_repeats(&self) {
        for (id, act) in (0..).zip(&self.sent) {
            let attempts: &[u32] = if *act == Act::Flake { &[1, 2] } else { &[1] };
            assert_eq!(self.ledger.calls[&id], attempts, "the attempts of message {id}");
            assert!(self.quarantined.get(&id).is_none_or(|copies| copies.len() == 1), "{id} was quarantined twice");
        }
    }

    /// With ordering, asserts that the messages of each key first succeeded in order.
    #[track_caller]
    pub fn assert_keys_kept_order(&self) {
        let Some(keys) = self.plan.keys else { return };
        let mut last = BTreeMap::new();
        for id in &self.ledger.first_successes {
            let ahead = last.insert(id % keys, id);
            assert!(ahead < Some(id), "{ahead:?} passed {id}");
        }
    }

    /// How often the consumers have logged `text`.
    pub fn logged(&self, text: &str) -> usize {
        self.log().matches(text).count()
    }

    fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.plan.directory.join("log")).unwrap()).into()
    }

    /// Returns whether there was anything new.
    fn read_ledger(&mut self) -> bool {
        let mut news = false;
        while self.reader.read_line(&mut self.partial_line).unwrap() > 0 && self.partial_line.ends_with('\n') {
            let ledger = &mut self.ledger;
            match serde_json::from_str(&std::mem::take(&mut self.partial_line)).unwrap() {
                Line::Began { id, attempt } => ledger.calls.entry(id).or_default().push(attempt),
                Line::Succeeded { id } => {
                    ledger.first_successes.extend((!ledger.successes.contains_key(&id)).then_some(id));
                    *ledger.successes.entry(id).or_default() += 1;
                }
                Line::Stopped { reconnects, handed_back } => {
                    ledger.reconnects += reconnects;
                    ledger.handed_back += handed_back;
                }
                Line::Failed(error) => ledger.errors.push(error),
            }
            news = true;
        }
        news
    }
}

impl Drop for Scene {
    fn drop(&mut self) {
        self.processes.clear();
        if std::thread::panicking() {
            let log = self.log();
            let tail = &log[log.floor_char_boundary(log.len().saturating_sub(4000))..];
            eprintln!("--- {:?} on {}, after {} deaths:\n{tail}", self.plan.entry, self.rig.queue, self.deaths);
        }
        let _in_use = fs::remove_dir_all(&self.plan.directory);
    }
}

impl Kind {
    /// RabbitMQ 4.3 has none for classic queues.
    pub fn has_consumer_timeout(self) -> bool {
        self == Self::Quorum || *env("RABBITMQ_VERSION") < *"4.3"
    }
}
