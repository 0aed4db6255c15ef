//! Crash isolation, with one process on the fake. tests/simulation has several.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use lapin_poison_guard::testing::{FakeBroker, FakeProcess, QueueType, Requeue};
use lapin_poison_guard::{Event, Message, OnPoison, PoisonGuard};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

const SECOND: Duration = Duration::from_secs(1);

#[derive(Clone)]
struct Life {
    process: FakeProcess,
    dead: CancellationToken,
    handled: Arc<Mutex<Vec<String>>>,
}

impl Life {
    fn die(&self) {
        self.process.kill();
        self.dead.cancel();
    }

    /// A body is the milliseconds to work, and then "kill" or a name.
    fn guard(&self) -> PoisonGuard<anyhow::Error> {
        let life = self.clone();
        PoisonGuard::new(async move |message: Message| {
            let (millis, name) = str::from_utf8(message.body())?.split_once(' ').unwrap();
            sleep(Duration::from_millis(millis.parse()?)).await;
            if name == "kill" {
                life.die()
            } else {
                life.handled.lock().unwrap().push(name.into())
            }
            Ok(())
        })
    }
}

/// Starts the process until one life has lasted ten minutes. Returns the deaths, and how many messages succeeded.
async fn supervise(broker: &FakeBroker, mut live: impl AsyncFnMut(&Life, usize)) -> (usize, usize) {
    let handled = Arc::default();
    for deaths in 0..200 {
        let life = Life { process: broker.process(), dead: CancellationToken::new(), handled: Arc::clone(&handled) };
        if tokio::time::timeout(600 * SECOND, life.dead.run_until_cancelled(live(&life, deaths))).await.is_err() {
            return (deaths, handled.lock().unwrap().iter().collect::<std::collections::HashSet<_>>().len());
        }
    }
    panic!("it never stops dying: {broker:?}");
}

async fn consume(guard: PoisonGuard<anyhow::Error>, life: &Life, queue: &str) {
    guard.consume(&life.process, queue).await.unwrap();
}

fn backlog(kind: QueueType, bodies: impl IntoIterator<Item = String>) -> FakeBroker {
    let broker = FakeBroker::new();
    broker.seed(0);
    broker.declare("orders", kind);
    bodies.into_iter().for_each(|body| broker.publish("orders", body));
    broker
}

fn quarantined(broker: &FakeBroker, dlq: &str) -> Vec<String> {
    let copies = broker.messages(dlq);
    assert!(copies.iter().all(|copy| copy.header("dlq-cause") == Some("crash")));
    copies.iter().map(|copy| String::from_utf8_lossy(copy.body()).into()).collect()
}

#[tokio::test(start_paused = true)]
async fn one_killer_costs_one_more_death_for_each_eightfold_concurrency_and_its_event_agrees_with_its_copy() {
    for kind in [QueueType::Quorum, QueueType::Classic] {
        for (concurrency, count, deaths) in [(1, 100, 4), (8, 100, 5), (1000, 1500, 8)] {
            let broker = backlog(kind, (0..count).map(|n| if n == 42 { "5 kill".into() } else { format!("10 {n}") }));
            let (sender, events) = flume::unbounded();
            let hook = move |event: Event| async move { sender.send(event).unwrap() };
            let live = async |life: &Life, _| {
                consume(life.guard().concurrency(concurrency).on_event(hook.clone()), life, "orders").await
            };
            assert_eq!(supervise(&broker, live).await, (deaths, count - 1), "{kind:?} {concurrency}");
            assert_eq!(quarantined(&broker, "orders.dlq"), ["5 kill"]);
            let (event, copy) = (events.recv().unwrap(), &broker.messages("orders.dlq")[0]);
            assert_eq!(
                (event.message.body(), Some(&*event.attempt.to_string())),
                (copy.body(), copy.header("dlq-attempts"))
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_crash_loop_from_outside_and_looks_at_the_suspects_blame_nobody() {
    for (kind, ordered) in [(QueueType::Quorum, false), (QueueType::Classic, false), (QueueType::Quorum, true)] {
        let broker = backlog(kind, (0..40).map(|n| format!("{} {n}", n * 50)));
        let live = async |life: &Life, deaths| {
            let guard = life.guard().concurrency(4);
            let guard = if ordered {
                guard.ordered_by(|it| Some((it.body()[0] % 4).to_string()), OnPoison::Park)
            } else {
                guard
            };
            let outside = async {
                for _ in 0..10 {
                    broker.look("orders.suspects", Requeue::Close);
                    sleep(SECOND / if deaths < 20 { 11 } else { 1 }).await;
                }
                (deaths < 20).then(|| life.die());
            };
            tokio::join!(consume(guard, life, "orders"), outside);
        };
        assert_eq!(
            (supervise(&broker, live).await, quarantined(&broker, "orders.dlq")),
            ((20, 40), vec![]),
            "{kind:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_killer_ends_even_if_no_process_lives_for_long() {
    let (broker, began) = (backlog(QueueType::Quorum, ["5 kill".into()]), Instant::now());
    let live = async |life: &Life, _| {
        let outside = async {
            sleep(9 * SECOND).await;
            broker.messages("orders.dlq").is_empty().then(|| life.die());
        };
        tokio::join!(consume(life.guard(), life, "orders"), outside);
    };
    supervise(&broker, live).await;
    // It waits for ten minutes, and the last life takes ten more.
    assert!((1195..1230).contains(&began.elapsed().as_secs()), "{:?}", began.elapsed());
    assert_eq!(quarantined(&broker, "orders.dlq"), ["5 kill"]);
}

#[tokio::test(start_paused = true)]
async fn key_functions_that_kill_lose_nothing_to_the_delivery_limit() {
    let broker = backlog(QueueType::Quorum, (0..50).map(|n| format!("0 {}{n}", if n % 4 == 3 { "key" } else { "" })));
    let live = async |life: &Life, _| {
        let victim = life.clone();
        let key = move |message: &Message| {
            message.body().starts_with(b"0 key").then(|| victim.die());
            Some("same".into())
        };
        consume(life.guard().ordered_by(key, OnPoison::Park), life, "orders").await
    };
    assert_eq!(supervise(&broker, live).await.1, 38);
    assert_eq!(quarantined(&broker, "orders.dlq"), Vec::from_iter((3..50).step_by(4).map(|n| format!("0 key{n}"))));
}

#[tokio::test(start_paused = true)]
async fn a_last_chance_waits_for_the_long_handlers_of_other_guards() {
    let broker = backlog(QueueType::Quorum, ["60000 healthy".into()]);
    let live = async |life: &Life, deaths| {
        // The third death leaves the healthy message with only its last chance.
        (deaths == 3).then(|| broker.publish("reports", "40000 kill"));
        let outside = async {
            sleep(SECOND).await;
            (deaths < 3).then(|| life.die());
        };
        tokio::join!(consume(life.guard(), life, "orders"), consume(life.guard(), life, "reports"), outside);
    };
    assert_eq!(supervise(&broker, live).await.1, 1);
    assert_eq!((quarantined(&broker, "orders.dlq"), quarantined(&broker, "reports.dlq").len()), (vec![], 1));
}
