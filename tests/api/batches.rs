//! Batches, and how they find their poison.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use lapin_poison_guard::testing::{Failed, Report};
use lapin_poison_guard::{Cause, Marked, Message, OnPoison, PoisonGuard, ResultExt, RetryPolicy, batch};
use tokio::time::{Instant, sleep};

use crate::{refused, run, with_messages};

const WAIT: Duration = Duration::from_secs(60);

type Calls = Arc<Mutex<Vec<String>>>;

/// Each body is a letter. `X` is invalid, `T` transient, `U` unknown, `P` panics, `H` hangs and `S` snoozes once.
fn guard(size: usize) -> (PoisonGuard<anyhow::Error>, Calls) {
    let calls = Calls::default();
    let seen = calls.clone();
    let handle = move |messages: Vec<Message>| async move {
        let letters = letters(&messages);
        seen.lock().unwrap().push(letters.clone());
        assert!(!letters.contains('P'));
        match letters.chars().find(char::is_ascii_uppercase) {
            Some('X') => Err(refused()).non_retryable()?,
            Some('T') => Err(refused()).transient()?,
            Some('U') => anyhow::bail!("odd"),
            Some('H') => std::future::pending().await,
            Some('S') if seen.lock().unwrap().len() == 1 => Err(refused()).snooze(WAIT)?,
            _ => {}
        }
        Ok(())
    };
    (PoisonGuard::new(batch(handle).size(size).wait(WAIT)).retry(RetryPolicy::new().max_attempts(2)), calls)
}

fn letters<'a>(messages: impl IntoIterator<Item = &'a Message>) -> String {
    messages.into_iter().map(|message| char::from(message.body()[0])).collect()
}

fn failed(list: &[Failed]) -> String {
    letters(list.iter().map(|failed| &failed.message))
}

async fn outcome(bodies: &str) -> (String, Report) {
    let (guard, calls) = guard(8);
    let report = run(guard, &Vec::from_iter(bodies.split_terminator("").skip(1))).await;
    let calls = calls.lock().unwrap().join(" ");
    (calls, report)
}

#[tokio::test(start_paused = true)]
async fn a_failing_batch_is_split_and_only_the_message_at_fault_pays() {
    for (letter, cause, retried) in
        [('X', Cause::NonRetryable, ""), ('P', Cause::Panic, ""), ('U', Cause::Exhausted, "U")]
    {
        let (calls, report) = outcome(&format!("ab{letter}defgh")).await;
        let expected = format!("ab?defgh ab?d ab ?d ? d efgh {retried}").replace('?', &letter.to_string());
        assert_eq!((calls.as_str(), failed(&report.retried)), (expected.trim_end(), retried.into()));
        assert_eq!((letters(&report.handled), report.quarantined.len()), ("abdefgh".into(), 1));
        assert_eq!(report.quarantined[0].cause, Some(cause));
    }
}

#[tokio::test(start_paused = true)]
async fn a_transient_error_or_a_time_out_costs_each_message_an_attempt_and_splits_only_on_the_last() {
    for letter in ["T", "H"] {
        let (calls, report) = outcome(&format!("a{letter}cd")).await;
        assert_eq!(calls, "a?cd a?cd a? a ? cd".replace('?', letter));
        assert_eq!(
            (report.retried.len(), failed(&report.quarantined), letters(&report.handled)),
            (4, letter.into(), "acd".into())
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_snooze_is_for_the_whole_batch() {
    let (calls, report) = outcome("aS").await;
    assert_eq!((calls.as_str(), report.summary.snoozed, report.summary.retried), ("aS aS", 2, 0));
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_names_the_failed_messages_is_called_once() {
    let calls = Calls::default();
    let seen = calls.clone();
    let handle = move |messages: Vec<Message>| async move {
        seen.lock().unwrap().push(letters(&messages));
        let invalid = |index| (index, Err::<(), _>(refused()).non_retryable().unwrap_err());
        Ok::<_, Marked>(vec![invalid(3), invalid(1), invalid(3)])
    };
    let report = run(PoisonGuard::new(batch(handle.clone())), &["a", "b", "c", "d"]).await;
    assert_eq!(
        (letters(&report.handled), failed(&report.quarantined), calls.lock().unwrap().len()),
        ("ac".into(), "bd".into(), 1)
    );

    let report = run(PoisonGuard::new(batch(handle)), &["a"]).await;
    assert!(report.handled.is_empty() && report.quarantined[0].failure.reason.contains("message 3 of a batch of 1"));
}

#[tokio::test(start_paused = true)]
async fn the_default_prefetch_fills_batches_and_a_smaller_one_is_not_waited_on() {
    for (prefetch, sizes) in [(None, [500, 500]), (Some(10), [10, 10])] {
        let (guard, calls) = guard(500);
        let guard = prefetch.into_iter().fold(guard, PoisonGuard::prefetch).shutdown_on(sleep(WAIT / 2));
        guard.consume(&with_messages(&["a"; 1200]), "orders").await.unwrap();
        assert_eq!(Vec::from_iter(calls.lock().unwrap().iter().take(2).map(String::len)), sizes);
    }
}

#[tokio::test(start_paused = true)]
async fn a_batch_that_does_not_fill_runs_after_its_wait_or_is_handed_back_at_shutdown() {
    let began = Instant::now();
    assert_eq!((outcome("ab").await.0.as_str(), began.elapsed().as_secs()), ("ab", WAIT.as_secs()));
    let summary = guard(8).0.shutdown_on(sleep(WAIT / 2)).consume(&with_messages(&["a", "b"]), "orders").await.unwrap();
    assert_eq!((summary.handled, summary.handed_back), (0, 2));
}

#[tokio::test(start_paused = true)]
async fn an_ordered_batch_holds_one_message_of_each_key() {
    let (guard, calls) = guard(8);
    let guard = guard.ordered_by(|message| Some(message.body()[1].to_string()), OnPoison::Park);
    run(guard, &["a1", "b1", "X2", "d2", "e3", "f1"]).await;
    assert_eq!(calls.lock().unwrap().join(" "), "aXe a Xe X e b f");
}

#[tokio::test(start_paused = true)]
async fn suspects_run_in_batches_of_at_most_256() {
    let (broker, sizes) = (with_messages(&[]), Arc::new(Mutex::new(Vec::new())));
    let guard = || {
        let sizes = sizes.clone();
        let record = move |messages: Vec<Message>| async move {
            sizes.lock().unwrap().push(messages.len());
            anyhow::Ok(())
        };
        PoisonGuard::new(batch(record).size(10_000))
    };
    broker.run_until_idle(guard(), "orders").await.unwrap();
    (0..600).for_each(|_| broker.publish("orders.suspects", "1"));
    broker.run_until_idle(guard(), "orders").await.unwrap();
    assert_eq!(*sizes.lock().unwrap(), [256, 256, 88]);
}
