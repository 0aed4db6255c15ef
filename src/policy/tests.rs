//! Seeded properties of the counters and of the decision.

use fastrand::Rng;
use lapin::BasicProperties;
use lapin::types::AMQPValue;

use super::*;
use crate::support::{table, text};

fn seeds() -> impl Iterator<Item = (u64, Rng)> {
    (0..2000).map(|seed| (seed, Rng::with_seed(seed)))
}

/// A header's value, and the count that it stands for.
fn counter(rng: &mut Rng) -> (AMQPValue, Option<u64>) {
    let small = rng.u8(..100);
    match rng.u8(..9) {
        0 => (AMQPValue::ShortShortUInt(small), Some(small.into())),
        1 => (AMQPValue::LongInt(small.into()), Some(small.into())),
        2 => (AMQPValue::LongLongInt(small.into()), Some(small.into())),
        3 => (text(&small.to_string()), Some(small.into())),
        4 => (AMQPValue::LongLongInt(i64::MAX), Some(u32::MAX.into())),
        5 => (AMQPValue::LongLongInt(rng.i64(..0)), None),
        6 => (AMQPValue::Double(f64::NAN), None),
        7 => (text("inf"), None),
        _ => (AMQPValue::Void, None),
    }
}

fn policy(rng: &mut Rng) -> RetryPolicy {
    let delays: Vec<_> = (0..rng.usize(1..6)).map(|_| Duration::from_millis(rng.u64(..4) * rng.u64(..9000))).collect();
    RetryPolicy::new().max_attempts(rng.u32(2..9)).delays(delays).jitter(rng.f64() * f64::from(rng.bool()))
}

#[test]
fn the_attempt_is_one_plus_the_retries_plus_the_larger_of_deliveries_and_rejections() {
    for (seed, mut rng) in seeds() {
        let [(deliveries, d), (retries, r), (rejections, x)] = [(); 3].map(|()| counter(&mut rng));
        let [origin, died_in] = [(); 2].map(|()| ["orders", "orders", "other"][rng.usize(..3)]);
        let (redelivered, reason) = (rng.bool(), ["rejected", "rejected", "expired"][rng.usize(..3)]);
        let death = |queue, reason, count| {
            AMQPValue::FieldTable(table([("queue", text(queue)), ("reason", text(reason)), ("count", count)]))
        };
        let deaths = vec![death("orders.retry", "rejected", 50.into()), 7.into(), death(died_in, reason, rejections)];
        let properties = BasicProperties::default().with_headers(table([
            ("x-delivery-count", deliveries),
            ("x-retry-count", retries),
            ("x-death", AMQPValue::FieldArray(deaths.into())),
            ("dlq-original-queue", text(origin)),
        ]));

        let d = if redelivered { d.unwrap_or(1) } else { 0 };
        let r = r.filter(|_| origin == "orders").unwrap_or(0);
        let x = x.filter(|_| (died_in, reason) == ("orders", "rejected")).unwrap_or(0);
        let attempt = Counters::read(&properties, redelivered, "orders").attempt();
        assert_eq!(u64::from(attempt), (1 + r + d.max(x)).min(u32::MAX.into()), "seed {seed}");
    }
}

#[test]
fn one_counter_does_not_hide_another() {
    let attempt = |names: &[&str]| {
        let headers = table(names.iter().map(|name| (*name, 2.into())));
        Counters::read(&BasicProperties::default().with_headers(headers), names.contains(&"x-delivery-count"), "orders")
            .attempt()
    };
    let cases: [&[&str]; 4] = [&[], &["x-delivery-count"], &["x-retry-count"], &["x-delivery-count", "x-retry-count"]];
    assert_eq!(cases.map(attempt), [1, 3, 3, 5]);
}

#[test]
fn a_retry_needs_an_attempt_left_and_waits_within_the_jitter_or_as_long_as_was_asked() {
    for (seed, mut rng) in seeds() {
        let policy = policy(&mut rng);
        let attempt = if rng.u8(..20) == 0 { u32::MAX } else { rng.u32(1..10) };
        let class = [Class::NonRetryable, Class::Transient, Class::Unknown][rng.usize(..3)];
        let asked = [None, Some(Duration::from_millis(rng.u64(..50_000))), Some(Duration::MAX)][rng.usize(..3)];

        let wait = policy.decide(attempt, class, asked, rng.f64());

        assert_eq!(wait.is_some(), class != Class::NonRetryable && attempt < policy.max_attempts, "seed {seed}");
        let Some(wait) = wait else { continue };
        let delay = policy.delays[(attempt as usize).min(policy.delays.len()) - 1];
        let asked = asked.unwrap_or_default().min(Duration::from_secs(24 * 3600));
        let bounds = delay.mul_f64(1.0 - policy.jitter).max(asked)..=delay.max(asked);
        assert!(bounds.contains(&wait), "seed {seed}: {wait:?} is not in {bounds:?}");
    }
}

#[test]
fn the_hops_of_a_wait_use_declared_queues_and_add_up_to_it() {
    for (seed, mut rng) in seeds() {
        let (policy, wait) = (policy(&mut rng), Duration::from_millis(rng.u64(..40_000)));
        let (mut left, mut waited, queues) = (wait, Duration::ZERO, policy.queues());
        while !left.is_zero() && !queues.is_empty() {
            let hop = policy.hop(left);
            assert!(queues.contains(&hop.queue) && hop.remaining < left, "seed {seed}: {hop:?}");
            waited += hop.leave_after.unwrap_or(hop.queue).min(hop.queue);
            left = hop.remaining;
        }
        assert!(waited == wait || queues.is_empty(), "seed {seed}: {waited:?} for {wait:?}");
        assert_eq!(policy.hop(Duration::ZERO).queue, Duration::ZERO);
    }
}

#[test]
fn exponential_delays_are_valid_for_any_bounds_up_to_a_week() {
    let bounds = [0, 1, 999, 7 * 24 * 3_600_000].map(Duration::from_millis);
    for (first, longest) in bounds.into_iter().flat_map(|first| bounds.map(|longest| (first, longest))) {
        let policy = RetryPolicy::new().exponential(first, longest);
        assert!(policy.delays.is_sorted() && policy.delays.last() == Some(&longest), "{policy:?}");
        assert!(policy.validate().is_ok(), "{policy:?}");
    }
}

#[test]
fn a_copy_carries_retries_and_rejections_but_no_redeliveries() {
    assert_eq!(Counters { deliveries: 1, retries: 2, rejections: 4, own: true }.carried(), 6);
}

#[test]
fn only_headers_that_name_this_queue_are_its_guards_own() {
    let own = |origin: &[&str]| {
        let headers = table(origin.iter().map(|queue| ("dlq-original-queue", text(queue))));
        Counters::read(&BasicProperties::default().with_headers(headers), false, "orders").own
    };
    assert_eq!([own(&["orders"]), own(&["other"]), own(&[])], [true, false, false]);
}

#[test]
fn jitter_takes_its_share_off_a_wait_and_the_rest_is_rounded_up() {
    let policy = RetryPolicy::new().delays([Duration::from_micros(1_000_001)]).jitter(0.5);
    let waits = [0.0, 0.5, 1.0].map(|luck| policy.decide(1, Class::Transient, None, luck).unwrap().as_millis());
    assert_eq!(waits, [1001, 751, 501]);
}

#[test]
fn a_wait_that_matches_its_queue_needs_no_expiration() {
    let second = Duration::from_secs(1);
    assert_eq!(RetryPolicy::new().hop(second), Hop { queue: second, leave_after: None, remaining: Duration::ZERO });
}

#[test]
fn exponential_delays_double() {
    let policy = RetryPolicy::new().exponential(Duration::from_secs(1), Duration::from_secs(5));
    assert_eq!(policy.delays, [1, 2, 4, 5].map(Duration::from_secs));
}

#[test]
fn only_a_delay_that_can_be_waited_gets_a_queue() {
    let policy = RetryPolicy::new().delays([5, 0, 1, 5].map(Duration::from_secs));
    assert_eq!(policy.queues(), [1, 5].map(Duration::from_secs));
    assert!(policy.max_attempts(1).queues().is_empty());
}

#[test]
fn each_setting_is_accepted_at_its_limit_and_named_beyond_it() {
    let new = RetryPolicy::new;
    let delays = |count| new().delays((1..=count).map(Duration::from_secs));
    let month = Duration::from_secs(2_592_000);
    for (within, beyond, named) in [
        (new().max_attempts(1), new().max_attempts(0), "`max_attempts`"),
        (delays(0).max_attempts(1), delays(0).max_attempts(2), "`delays`"),
        (delays(32), delays(33), "32 different"),
        (new().delays([month]), new().delays([month + Duration::from_nanos(1)]), "30 days"),
        (new().jitter(1.0), new().jitter(1.01), "`jitter`"),
        (new().jitter(0.0), new().jitter(f64::NAN), "`jitter`"),
    ] {
        assert!(within.validate().is_ok(), "{within:?}");
        assert!(beyond.validate().is_err_and(|error| error.to_string().contains(named)), "{beyond:?}");
    }
}

#[test]
fn pauses_double_up_to_ten_seconds_and_luck_takes_off_up_to_half() {
    let mut backoff = Backoff::default();
    let pauses = [0.0, 0.0, 1.0, 0.5, 0.0, 0.0, 0.0, 0.0, 1.0].map(|luck| backoff.next(luck).as_millis());
    assert_eq!(pauses, [100, 200, 200, 600, 1600, 3200, 6400, 10_000, 5000]);
}

#[test]
fn the_breaker_opens_on_a_run_of_first_failures_and_closes_on_a_success() {
    let mut breaker = Breaker::new(Some(2));
    let open = [0, 1, 2, 0, 0].map(|retries| {
        breaker.failed(retries);
        breaker.is_open()
    });
    assert_eq!(open, [false, false, false, true, true]);
    breaker.succeeded();
    breaker.failed(0);
    assert!(!breaker.is_open());
}

#[test]
fn a_loop_of_your_own_can_read_the_attempt() {
    let mut delivery = Delivery::mock(1, "".into(), "orders".into(), true, Vec::new());
    delivery.properties = BasicProperties::default().with_headers(table([("x-retry-count", 2.into())]));
    assert_eq!(RetryPolicy::attempt(&delivery, "orders"), 4);
}
