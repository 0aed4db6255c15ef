//! Classifiers, `Display` impls, decoders, key functions and hooks can panic or hang too.

use std::fmt::{self, Debug};
use std::time::Duration;

use lapin_poison_guard::{Cause, Class, Event, Message, OnPoison, Outcome, PoisonGuard, decode};

use crate::{AppError, run};

async fn handle(message: Message) -> Result<(), AppError> {
    if message.body() == b"good" { Ok(()) } else { Err(AppError::Closed) }
}

async fn assert_contained<E: Debug + Send + 'static>(guard: PoisonGuard<E>, reason: &str) {
    let report = run(guard, &["bad", "good"]).await;
    let last = &report.quarantined[0];
    assert_eq!((last.cause, &*last.failure.reason, report.handled.len()), (Some(Cause::Panic), reason, 1));
}

#[tokio::test]
async fn a_panic_in_any_code_that_judges_a_message_quarantines_that_message_alone() {
    #[derive(Debug)]
    struct Unspeakable;
    impl fmt::Display for Unspeakable {
        fn fmt(&self, _: &mut fmt::Formatter<'_>) -> fmt::Result {
            panic!("display")
        }
    }
    impl std::error::Error for Unspeakable {}
    fn check(body: &[u8], place: &str) -> String {
        assert!(body == b"good", "{place}");
        place.into()
    }

    let guard = || PoisonGuard::new(handle);
    assert_contained(guard().classifier(|_: &AppError| -> Class { panic!("classifier") }), "classifier").await;
    let unspeakable = async |message| handle(message).await.map_err(|_| Unspeakable);
    assert_contained(PoisonGuard::new(unspeakable), "display").await;
    let decoding = decode(|body| anyhow::Ok(check(body, "decoder")), |_, message| handle(message));
    assert_contained(PoisonGuard::new(decoding), "decoder").await;
    let key = |message: &Message| Some(check(message.body(), "key"));
    assert_contained(guard().ordered_by(key, OnPoison::Skip), "key").await;
    let odd = async |message| handle(message).await.inspect_err(|_| std::panic::panic_any(7));
    assert_contained(PoisonGuard::new(odd), "a panic with no message").await;
}

#[tokio::test]
async fn the_hook_sees_each_failure_in_order_even_if_it_panics() {
    let (sender, events) = flume::unbounded();
    let guard = PoisonGuard::new(handle).on_event(async move |event: Event| {
        sender.send(event).unwrap();
        panic!("hook");
    });
    let broker = crate::with_messages(&["bad", "good"]);
    broker.run_until_idle(guard, "orders").await.unwrap();

    let events: Vec<_> = events.drain().collect();
    assert_eq!(events.iter().map(|event| event.attempt).collect::<Vec<_>>(), [1, 2, 3, 4, 5]);
    assert!(matches!(events[1].outcome, Outcome::Retried { delay, .. } if delay == Duration::from_secs(5)));
    let Outcome::Quarantined { id, cause: Cause::Exhausted, .. } = &events[4].outcome else { panic!("{events:?}") };
    assert_eq!(broker.messages("orders.dlq")[0].header("dlq-id"), Some(id.as_str()));
    assert_eq!((&*events[4].queue, &*events[4].failure.name), ("orders", "AppError::Closed"));
}

#[tokio::test(start_paused = true)]
async fn a_hook_that_hangs_holds_up_neither_messages_nor_the_shutdown() {
    let began = tokio::time::Instant::now();
    let report = run(PoisonGuard::new(handle).on_event(|_| std::future::pending()), &["bad", "bad", "good"]).await;
    assert_eq!((report.handled.len(), report.quarantined.len()), (1, 2));
    // The clock is paused, so this does not depend on the machine's speed.
    assert!(began.elapsed() < Duration::from_secs(5), "{:?}", began.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_slow_hook_keeps_a_bounded_amount_of_bodies_in_memory() {
    let (broker, (sender, events)) = (lapin_poison_guard::testing::FakeBroker::new(), flume::unbounded());
    (0..6).for_each(|_| broker.publish("orders", vec![0; 16 << 20]));
    let guard = PoisonGuard::new(async |_: Message| anyhow::Ok(())).max_body_size(1).on_event(async move |event| {
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        sender.send(event.message.body().len()).unwrap();
    });
    assert_eq!(broker.run_until_idle(guard, "orders").await.unwrap().quarantined.len(), 6);
    assert_eq!(events.drain().sum::<usize>(), 64 << 20);
}
