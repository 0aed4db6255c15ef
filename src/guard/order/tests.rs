use super::record::Found;
use super::*;
use crate::guard::job::tests::{bodies, job};
use crate::{Failure, header};

/// An order and its parked queue. The key of a message is the first letter of its body.
struct Rig {
    order: Order<()>,
    now: Instant,
    queue: Vec<(Record, Key, String)>,
    running: VecDeque<Job>,
    lost: usize,
}

impl Rig {
    fn new(on_poison: OnPoison) -> Self {
        Self { order: Order::new(Some(on_poison)), now: Instant::now(), queue: vec![], running: [].into(), lost: 0 }
    }

    /// The next consumer of the same queues.
    fn restart(&mut self) {
        (self.order, self.running) = (Order::new(self.order.on_poison), [].into());
    }

    fn deliver(&mut self, bodies: &[&str]) -> String {
        bodies.iter().for_each(|body| self.running.extend(self.order.admit(job(body, &[], self.now))));
        self.settle()
    }

    fn replay(&mut self, body: &str, header: &str, number: u64) -> String {
        let replayed = job(body, &[(header::ORDER_KEY, &body[..1]), (header, &number.to_string())], self.now);
        self.running.extend(self.order.admit(replayed));
        self.settle()
    }

    /// Carries out all actions, and returns what then runs.
    fn settle(&mut self) -> String {
        let mut void = HashSet::new();
        loop {
            self.now += Duration::from_secs(1);
            let (idle, max_wait) = (self.running.is_empty(), Duration::from_secs(3600));
            let conditions = Conditions {
                ending: false,
                idle,
                crowded: false,
                may_call: true,
                moved: true,
                last_chance_before: u64::MAX,
                max_wait,
            };
            let Some(action) = self.order.poll(self.now, conditions) else { return bodies(&self.running) };
            match action {
                Action::Run(job) | Action::Condemn(job) => self.running.push_back(job),
                Action::FindKey(job) => {
                    let key = bodies([&job])[..1].to_owned();
                    self.running.extend(self.order.keyed(job, Some(&key)));
                }
                Action::Unpark { key, position, envelope, strikes } => {
                    let job = job(str::from_utf8(&envelope.body).unwrap(), &[], self.now);
                    self.running.extend(self.order.unparked(Job {
                        source: Source::Parked(position),
                        turn: Some(key),
                        strikes,
                        ..job
                    }));
                }
                Action::Park(job, Republish::Park { key, batch, position, .. }) => {
                    self.queue.push((Record::Message(position), key, bodies([&job])));
                    self.order.parked(batch, job, ()).into_iter().for_each(|(job, ())| _ = self.order.finish(job));
                }
                Action::Store(key, record) => {
                    self.queue.push((record, key, String::new()));
                    self.order.stored(record);
                }
                Action::Scan(search) => self.scan(search),
                Action::Ack(receipt) => _ = void.insert(receipt.0),
                Action::Park(..) | Action::CloseReader => {}
            }
            self.queue.retain(|(record, ..)| !void.contains(&receipt(*record).0));
            void.clear();
        }
    }

    fn scan(&mut self, search: Search) {
        let found = self.queue.iter().map(|(record, key, body)| {
            let wanted = matches!(record, Record::Message(position) if search.wanted.contains(position));
            let envelope = wanted.then(|| Envelope { body: body.clone().into(), ..Envelope::default() }.into());
            Found { record: *record, key: key.clone(), size: 1, last: None, receipt: receipt(*record), envelope }
        });
        let (early, lost) =
            self.order.scanned(Scan { found: found.collect(), complete: true, exhaustive: true }, self.now, 100);
        self.lost += lost;
        early.into_iter().for_each(|job| self.running.extend(self.order.admit(job)));
    }

    fn succeed(&mut self) -> String {
        let job = self.running.pop_front().unwrap();
        self.queue.extend(self.order.take_owed(&job).map(|(key, record)| (record, key, String::new())));
        self.order.finish(job);
        self.settle()
    }

    /// Quarantines the oldest running message, and returns the token of its copy.
    fn quarantine(&mut self) -> Option<u64> {
        let claim =
            self.order.claim(&self.running[0], &Republish::Quarantine(Failure::of_timeout(Duration::ZERO).into()));
        self.succeed();
        claim.map(|(_, token)| token)
    }

    fn check(&mut self) -> String {
        self.order.expect_depth();
        self.order.check_depth(self.queue.len() as u32);
        self.settle()
    }
}

fn receipt(record: Record) -> Receipt {
    Receipt(match record {
        Record::Release(number) => 3 * number,
        Record::Marker(number) => 3 * number + 1,
        Record::Message(number) => 3 * number + 2,
    })
}

#[test]
fn with_no_ordering_each_message_passes_straight_through() {
    let mut order = Order::<()>::new(None);
    assert!(order.admit(job("a", &[], Instant::now())).is_some() && order.is_active() && order.is_idle());
}

#[test]
fn one_message_of_each_key_runs_at_a_time() {
    for (on_poison, runs) in [(OnPoison::Park, ["a1b1", "b1a2"]), (OnPoison::Block, ["a1", "a2"])] {
        let mut rig = Rig::new(on_poison);
        assert_eq!([rig.deliver(&["a1", "a2", "b1"]), rig.succeed()], runs);
    }
}

#[test]
fn under_skip_a_key_goes_on_without_its_quarantined_message() {
    let mut rig = Rig::new(OnPoison::Skip);
    rig.deliver(&["a1", "a2"]);
    assert_eq!((rig.quarantine(), rig.settle(), rig.queue.len()), (None, "a2".into(), 0));
}

#[test]
fn a_parked_key_outlasts_a_restart_and_goes_on_only_for_its_own_token() {
    let mut rig = Rig::new(OnPoison::Park);
    rig.deliver(&["a1", "a2", "a3"]);
    let token = rig.quarantine().unwrap();
    rig.restart();
    assert_eq!((rig.replay("a9", header::ORDER_TOKEN, token + 50), rig.order.waiting()), ("".into(), (1, 3)));
    let runs =
        [rig.replay("a1", header::ORDER_TOKEN, token), rig.succeed(), rig.succeed(), rig.succeed(), rig.succeed()];
    assert_eq!(runs, ["a1", "a2", "a3", "a9", ""]);
    assert!(rig.queue.is_empty() && rig.order.is_idle());
}

#[test]
fn the_first_parked_message_of_a_key_that_was_running_is_a_suspect_after_a_restart() {
    let mut rig = Rig::new(OnPoison::Park);
    rig.queue = vec![(Record::Message(1), "a".into(), "a1".into()), (Record::Message(2), "a".into(), "a2".into())];
    assert_eq!((rig.deliver(&["a3"]), rig.running[0].strikes), ("a1".into(), Strikes::TAINTED));
    assert_eq!((rig.succeed(), rig.running[0].strikes), ("a2".into(), Strikes::default()));
}

#[test]
fn a_key_waits_for_parked_messages_that_the_broker_dead_lettered_in_whatever_order_they_are_replayed() {
    let mut rig = Rig::new(OnPoison::Park);
    rig.deliver(&["a1", "a2", "a3"]);
    let token = rig.quarantine().unwrap();
    rig.queue.clear();
    rig.deliver(&["a4"]);
    assert_eq!([(); 3].map(|()| (rig.check(), rig.lost).1), [0, 2, 2]);
    assert!(rig.queue.iter().any(|(record, ..)| *record == Record::Marker(token)));

    assert_eq!([rig.replay("a1", header::ORDER_TOKEN, token), rig.succeed()], ["a1", ""]);
    assert_eq!(rig.replay("a3", header::ORDER_POSITION, token + 2), "");
    assert_eq!([rig.replay("a2", header::ORDER_POSITION, token + 1), rig.succeed(), rig.succeed()], ["a2", "a3", "a4"]);
}

#[test]
fn what_is_parked_while_the_depth_is_on_its_way_causes_no_reading() {
    let mut rig = Rig::new(OnPoison::Park);
    rig.deliver(&["a1", "a2"]);
    rig.quarantine();
    let depth = rig.queue.len() as u32;
    rig.order.expect_depth();
    rig.deliver(&["a3"]);
    rig.order.check_depth(depth);
    assert!(rig.order.is_idle());
    rig.order.check_depth(depth - 1);
    assert!(!rig.order.is_idle());
}

#[test]
fn a_parked_message_that_another_reader_hid_once_is_not_lost() {
    let mut rig = Rig::new(OnPoison::Park);
    rig.deliver(&["a1", "a2"]);
    let token = rig.quarantine().unwrap();
    let hidden = rig.queue.pop().unwrap();
    rig.check();
    rig.queue.push(hidden);
    (0..2).for_each(|_| _ = rig.check());
    assert_eq!((rig.replay("a1", header::ORDER_TOKEN, token), rig.succeed(), rig.lost), ("a1".into(), "a2".into(), 0));
}

#[test]
fn after_a_death_in_the_key_function_redeliveries_are_parked_before_it_is_called() {
    let mut rig = Rig::new(OnPoison::Park);
    rig.queue.push((Record::Marker(7), format!("{UNKNOWN} all").into(), String::new()));
    for body in ["a1", "b1"] {
        rig.order.admit(Job { strikes: Strikes::TAINTED, ..job(body, &[], rig.now) });
    }
    assert_eq!(rig.deliver(&["c1"]), "a1b1c1");
    let parked = rig.running.iter().map(|job| matches!(job.source, Source::Parked(_)) && job.strikes.must_be_copied());
    assert_eq!(Vec::from_iter(parked), [true, true, false]);
    assert_eq!(rig.running[2].turn.as_deref(), Some("c"));
}

#[test]
fn under_skip_a_key_goes_on_without_parked_messages_that_are_lost() {
    let mut rig = Rig::new(OnPoison::Skip);
    rig.queue = vec![(Record::Marker(1), "a".into(), String::new()), (Record::Message(2), "a".into(), "a2".into())];
    rig.deliver(&["a3"]);
    rig.queue.remove(1);
    (0..2).for_each(|_| _ = rig.check());
    assert_eq!([rig.replay("a1", header::ORDER_TOKEN, 1), rig.succeed()], ["a1", "a3"]);
}

#[test]
fn a_key_that_waits_for_a_lost_message_still_does_after_a_restart() {
    let mut rig = Rig::new(OnPoison::Park);
    rig.deliver(&["a1", "a2"]);
    let token = rig.quarantine().unwrap();
    rig.queue.pop();
    (0..2).for_each(|_| _ = rig.check());
    rig.replay("a1", header::ORDER_TOKEN, token);
    rig.succeed();
    rig.restart();
    assert_eq!([rig.deliver(&["a3"]), rig.replay("a2", header::ORDER_POSITION, token + 1)], ["", "a2"]);
}

#[test]
fn a_message_that_waits_too_long_behind_a_parked_one_is_parked_too_but_not_behind_a_delivery() {
    let mut rig = Rig::new(OnPoison::Park);
    rig.queue = vec![(Record::Message(1), "a".into(), "a1".into())];
    assert_eq!(rig.deliver(&["b1", "b2", "a2"]), "b1a1");
    rig.order.park_overdue(Some(rig.now));
    rig.settle();
    assert_eq!(Vec::from_iter(rig.queue.iter().map(|(.., body)| body)), ["a1", "a2"]);
}

#[test]
fn a_redelivery_does_not_wait_in_memory_behind_a_parked_message() {
    let mut rig = Rig::new(OnPoison::Park);
    rig.queue = vec![(Record::Message(1), "a".into(), "a1".into())];
    rig.order.admit(Job { strikes: Strikes::TAINTED, ..job("a2", &[], rig.now) });
    assert_eq!(rig.settle(), "a1");
    assert!(rig.queue.iter().any(|(.., body)| body == "a2"));
    assert_eq!(rig.succeed(), "a2");
    rig.order.admit(Job { strikes: Strikes::TAINTED, ..job("a3", &[], rig.now) });
    assert!(rig.settle() == "a2" && rig.queue.iter().any(|(.., body)| body == "a3"));
}

#[test]
fn a_parked_message_that_finishes_after_its_reader_was_closed_is_removed_and_not_run_again() {
    let mut rig = Rig::new(OnPoison::Park);
    rig.queue = vec![(Record::Message(1), "a".into(), "a1".into())];
    rig.deliver(&["a2"]);
    rig.order.reader_closed();
    let job = rig.running.pop_front().unwrap();
    rig.order.finish(job);
    assert!(!rig.order.actions.iter().any(|action| matches!(action, Action::Ack(_))));
    assert_eq!((rig.settle(), rig.succeed(), rig.queue.len()), ("a2".into(), "".into(), 0));
}

#[test]
fn a_suspect_that_its_key_does_not_wait_for_needs_no_turn() {
    let mut rig = Rig::new(OnPoison::Park);
    rig.deliver(&["a1"]);
    for headers in [&[][..], &[(header::ORDER_KEY, "a"), (header::ORDER_TOKEN, "5")]] {
        let suspect = Job { source: Source::Suspects(Receipt(1)), ..job("a0", headers, rig.now) };
        assert!(rig.order.admit(suspect).is_some_and(|job| job.turn.is_none()));
    }
}

#[test]
fn new_tokens_are_above_the_clock_and_above_all_that_is_parked() {
    for (position, token) in [(1, 101), (500, 501)] {
        let mut rig = Rig::new(OnPoison::Park);
        rig.queue = vec![(Record::Message(position), "a".into(), "a1".into())];
        rig.deliver(&["b1"]);
        assert_eq!(rig.quarantine(), Some(token));
    }
}

#[test]
fn a_reading_voids_released_markers_duplicates_and_what_follows_a_gap() {
    use Record::*;
    let found = [
        (Release(1), None),
        (Marker(1), None),
        (Release(2), None),
        (Message(3), None),
        (Message(3), None),
        (Message(6), Some(7)),
    ];
    for (complete, void) in [(true, vec![2, 1, 4, 5]), (false, vec![1, 4])] {
        let found = (0..).zip(found).map(|(tag, (record, last))| Found {
            record,
            key: "a".into(),
            size: 1,
            last,
            receipt: Receipt(tag),
            envelope: None,
        });
        let findings =
            Parked::default().absorb(Scan { found: found.collect(), complete, exhaustive: false }, Instant::now());
        assert_eq!(Vec::from_iter(findings.void.iter().map(|receipt| receipt.0)), void);
        assert_eq!((findings.markers.len(), findings.messages.len()), (0, 1));
    }
}

#[test]
fn what_is_read_back_at_once_is_bounded_and_shared_among_the_keys() {
    let (mut queues, mut parked) = (KeyQueues::new(OnPoison::Park), Parked::default());
    for position in 1..=8 {
        queues.adopt_parked(if position <= 4 { "a" } else { "b" }.into(), position, 10);
    }
    parked.stored([1, 2, 3, 4, 5, 7]);
    assert_eq!(queues.wanted(40, &parked), [1, 2, 5].into());
}

#[test]
fn a_redelivery_is_not_parked_for_its_key_unless_the_key_function_is_suspected_and_a_fresh_message_never() {
    let mut rig = Rig::new(OnPoison::Park);
    rig.order.admit(Job { strikes: Strikes::TAINTED, ..job("a1", &[], rig.now) });
    assert!(rig.settle() == "a1" && matches!(rig.running[0].source, Source::Work(_)));

    let mut rig = Rig::new(OnPoison::Park);
    rig.queue.push((Record::Marker(7), format!("{UNKNOWN} all").into(), String::new()));
    assert!(rig.deliver(&["a1"]) == "a1" && rig.running[0].turn.as_deref() == Some("a") && rig.queue.is_empty());
}

#[test]
fn a_note_with_no_token_frees_its_key_and_under_block_whatever_key_it_names() {
    for (on_poison, key) in [(OnPoison::Park, "a"), (OnPoison::Block, "any")] {
        let mut rig = Rig::new(on_poison);
        rig.deliver(&["a1", "a2"]);
        rig.quarantine();
        rig.order.admit(job("", &[(header::ORDER_KEY, key), (header::ORDER_RELEASE, "")], rig.now));
        assert_eq!([rig.settle(), rig.succeed()], ["", "a2"]);
    }
}

#[test]
fn a_note_for_a_key_that_does_not_wait_changes_nothing() {
    let mut rig = Rig::new(OnPoison::Park);
    rig.order.admit(job("", &[(header::ORDER_KEY, "a"), (header::ORDER_RELEASE, "")], rig.now));
    rig.settle();
    assert!(rig.running[0].turn.is_none());
}

#[test]
fn a_second_suspect_with_the_same_token_runs_as_a_duplicate_with_no_turn() {
    let mut rig = Rig::new(OnPoison::Park);
    rig.deliver(&["a1"]);
    let token = rig.quarantine().unwrap().to_string();
    for _ in 0..2 {
        let suspect = job("a1", &[(header::ORDER_KEY, "a"), (header::ORDER_TOKEN, &token)], rig.now);
        rig.order.admit(Job { source: Source::Suspects(Receipt(1)), ..suspect });
    }
    assert_eq!((rig.settle(), rig.succeed(), rig.running[0].turn.clone()), ("a1".into(), "a1".into(), None));
}

#[test]
fn the_marker_for_a_lost_message_is_stored_at_once_and_a_lost_one_with_no_key_holds_up_nothing() {
    for (key, marked) in [("a", true), (UNKNOWN, false)] {
        let (mut queues, mut parked) = (KeyQueues::new(OnPoison::Park), Parked::default());
        queues.adopt_parked(key.into(), 1, 1);
        parked.stored([1]);
        for _ in 0..2 {
            parked.start_reading(Instant::now(), true);
            parked.absorb(Scan { found: Vec::new(), complete: true, exhaustive: true }, Instant::now());
        }
        queues.advance(&key.into(), &mut parked);
        assert_eq!((matches!(queues.next_step(), Some(Step::Mark(_, 1))), queues.has(key)), (marked, marked));
    }
}

#[test]
fn a_copy_whose_batch_is_not_confirmed_stays_so_when_a_reading_finds_it() {
    let mut parked = Parked::default();
    parked.sent(1);
    let found =
        Found { record: Record::Message(1), key: "a".into(), size: 1, last: None, receipt: Receipt(1), envelope: None };
    parked.absorb(Scan { found: vec![found], complete: true, exhaustive: true }, Instant::now());
    assert_eq!(parked.state(1), Some(parked::Position::Sent));
}

#[test]
fn a_marker_that_no_key_waits_for_is_removed_and_not_taken_over_by_a_later_reading() {
    let mut rig = Rig::new(OnPoison::Park);
    rig.deliver(&["a1"]);
    rig.queue.push((Record::Marker(7), "b".into(), String::new()));
    rig.order.verify = true;
    assert!(!rig.order.is_idle());
    assert_eq!((rig.settle(), rig.queue.len(), rig.deliver(&["b1"])), ("a1".into(), 0, "a1b1".into()));
}
