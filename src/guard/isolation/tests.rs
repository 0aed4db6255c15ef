use super::*;
use crate::broker::Receipt;
use crate::guard::job::Source;
use crate::guard::job::tests::{bodies, job};
use crate::guard::strikes::Strikes;
use crate::header;

/// The wall clock, in Unix milliseconds.
const CLOCK: u64 = 1_800_000_000_000;

/// An isolation, with the suspects' queue and the pool that it acts on.
struct Rig {
    isolation: Isolation,
    now: Instant,
    clock: u64,
    queue: VecDeque<Job>,
    running: Vec<Job>,
    locked: bool,
    moved: bool,
    fetches: usize,
}

fn suspect(name: char, count: u32, state: State) -> Job {
    let id = uuid::Builder::from_unix_timestamp_millis(CLOCK, &[name as u8; 10]).into_uuid().to_string();
    let job = job(&name.to_string(), &[(header::SUSPECT_ID, &id)], Instant::now());
    Job { source: Source::Suspects(Receipt(1)), strikes: Strikes { count, state }, ..job }
}

impl Rig {
    fn new(capacity: usize, batch_size: usize, history: History, suspects: &[(&str, u32)]) -> Self {
        let now = Instant::now();
        let queue =
            suspects.iter().flat_map(|(names, count)| names.chars().map(|name| suspect(name, *count, State::Stored)));
        let mut isolation = Isolation::new(capacity, batch_size, history, now);
        isolation.expect();
        Self {
            isolation,
            now: now + QUIET,
            clock: CLOCK,
            queue: queue.collect(),
            running: vec![],
            locked: false,
            moved: true,
            fetches: 0,
        }
    }

    fn with(capacity: usize, suspects: &[(&str, u32)]) -> Self {
        Self::new(capacity, 1, History::default(), suspects)
    }

    /// Carries out one action, if there is one.
    fn step(&mut self) -> bool {
        let conditions = Conditions { running: self.running.len(), may_start: true, moved: self.moved };
        let Some(action) = self.isolation.poll(self.now, conditions) else { return false };
        match action {
            Action::Request(Request::Fetch) => {
                self.fetches += 1;
                assert!(self.fetches < 200, "it fetches for ever");
                let mut job = self.queue.pop_front();
                self.isolation.fetched(job.as_mut());
                match job {
                    Some(job) if job.strikes.state == State::Unstored => self.requeue(job, None),
                    Some(job) => self.isolation.admit(job, self.now, self.clock, Uuid::nil),
                    None => {}
                }
            }
            Action::Request(Request::Lock) => {
                self.locked = true;
                self.isolation.locked();
            }
            Action::Request(Request::Unlock) => self.locked = false,
            Action::Run(jobs) => self.running.extend(jobs),
            Action::Request(Request::Requeue { job, last_chance }) => self.requeue(job, last_chance),
        }
        true
    }

    fn requeue(&mut self, mut job: Job, last_chance: Option<Uuid>) {
        job.strikes.state = if last_chance.is_some() { State::LastChance } else { State::Stored };
        self.queue.push_back(job);
        self.isolation.acked();
    }

    /// What runs, once nothing more can start.
    fn settle(&mut self) -> String {
        while self.step() {}
        bodies(&self.running)
    }

    fn finish_one(&mut self) -> String {
        self.isolation.ran(&self.running.remove(0));
        self.isolation.acked();
        self.settle()
    }

    fn until_marked(&mut self) {
        self.now += STABLE;
        while !self.queue.iter().any(|job| job.strikes.state == State::LastChance) {
            assert!(self.step());
        }
    }
}

#[test]
fn each_strike_divides_the_group_by_eight() {
    let isolation = Rig::with(1000, &[]).isolation;
    assert_eq!([2, 3, 4, 5, 6, u32::MAX].map(|strikes| isolation.group_size(strikes)), [1000, 125, 16, 2, 1, 1]);
}

#[test]
fn suspects_are_fetched_only_as_their_group_has_room() {
    let mut rig = Rig::with(16, &[("abc", 3), ("def", 2)]);
    assert_eq!((rig.settle(), rig.queue.len(), rig.isolation.holds_back()), ("ab".into(), 4, true));
    assert_eq!([(); 3].map(|()| rig.finish_one()), ["bc", "cd", "def"]);
    assert!(!rig.isolation.holds_back() && !rig.isolation.is_idle() && rig.isolation.is_running());
    (0..3).for_each(|_| _ = rig.finish_one());
    assert!(rig.isolation.is_idle() && !rig.isolation.holds_deliveries());
}

#[test]
fn a_suspect_of_a_smaller_group_waits_for_the_others_and_holds_back_the_work_queue() {
    let mut rig = Rig::with(8, &[("ab", 2), ("c", 3)]);
    assert_eq!([rig.settle(), rig.finish_one(), rig.finish_one()], ["ab", "b", "c"]);
    assert!(rig.isolation.holds_back());
}

#[test]
fn suspects_start_in_batches() {
    let mut rig = Rig::new(3, 3, History::default(), &[("abcd", 2)]);
    while rig.running.is_empty() && rig.step() {}
    assert_eq!(bodies(&rig.running), "abc");
}

#[test]
fn no_suspect_starts_soon_after_a_redelivery_or_before_those_are_moved() {
    let mut rig = Rig::with(8, &[("a", 2)]);
    rig.isolation.saw_redelivery(rig.now);
    assert_eq!((rig.settle(), rig.fetches, rig.isolation.wake_at(rig.now)), ("".into(), 0, Some(rig.now + QUIET)));
    (rig.now, rig.moved) = (rig.now + QUIET, false);
    assert_eq!(rig.settle(), "");
    rig.moved = true;
    assert_eq!(rig.settle(), "a");
}

#[test]
fn a_last_chance_waits_for_a_stable_connection_while_the_others_flow() {
    for (lost_connection, wait) in [(false, STABLE), (true, STABLE_AGAIN)] {
        let mut rig = Rig::new(8, 1, History { lost_connection, interrupted: None }, &[("xy", 4), ("a", 2)]);
        assert_eq!([rig.settle(), rig.finish_one()], ["a", ""]);
        assert!(!rig.isolation.holds_back() && !rig.locked && !rig.isolation.is_idle());
        assert_eq!(rig.isolation.wake_at(rig.now), Some(rig.now - QUIET + wait));

        rig.now += wait - QUIET;
        assert_eq!((rig.settle().len(), rig.running[0].strikes.state, rig.locked), (1, State::LastChance, true));
        rig.moved = false;
        assert_eq!((rig.finish_one(), rig.locked, rig.isolation.holds_back()), ("".into(), true, true));
        rig.moved = true;
        assert_eq!((rig.settle().len(), rig.finish_one(), rig.locked), (1, "".into(), false));
        assert!(rig.isolation.is_idle());
    }
}

#[test]
fn a_suspect_that_has_waited_long_gets_its_last_chance_on_a_young_connection() {
    for (waited, runs) in [(LONGEST_WAIT, ""), (LONGEST_WAIT + Duration::from_secs(1), "x")] {
        let mut rig = Rig::with(1, &[("x", 3)]);
        rig.clock += waited.as_millis() as u64;
        assert_eq!(rig.settle(), runs);
    }
}

#[test]
fn a_marked_copy_that_someone_looked_at_before_it_ran_is_marked_again() {
    let mut rig = Rig::with(1, &[("x", 3)]);
    rig.until_marked();
    rig.queue[0].strikes.state = State::LastChanceLost;
    assert_eq!((rig.settle(), rig.running[0].strikes.state), ("x".into(), State::LastChance));
}

#[test]
fn a_guard_that_stops_or_finds_another_guards_mark_takes_it_off() {
    let mut rig = Rig::with(1, &[("xy", 3)]);
    rig.until_marked();
    rig.isolation.stop();
    assert!(rig.isolation.is_settling());
    let mut other = Rig::with(1, &[]);
    other.queue.push_back(suspect('x', 3, State::LastChance));
    for rig in [&mut rig, &mut other] {
        assert_eq!((rig.settle(), rig.locked, rig.isolation.is_settling()), ("".into(), false, false));
        assert!(rig.queue.iter().all(|job| job.strikes.state == State::Stored));
    }
}

#[test]
fn the_lock_is_released_if_another_guard_takes_the_marked_copy() {
    for names in ["x", "xy"] {
        let mut rig = Rig::with(1, &[(names, 3)]);
        rig.until_marked();
        rig.queue.pop_back();
        while rig.locked {
            assert!(rig.step());
        }
    }
}

#[test]
fn a_last_chance_that_the_guard_outlived_is_given_again_three_times() {
    let mut history = History::default();
    for pardoned in [true, true, true, false] {
        let mut rig = Rig::new(1, 1, history, &[("x", 3)]);
        rig.now += STABLE_AGAIN;
        assert_eq!(rig.settle(), "x");
        history = rig.isolation.into_history(true);
        for (name, pardoned) in [('x', pardoned), ('y', false)] {
            let mut job = suspect(name, 4, State::LastChanceLost);
            Isolation::new(1, 1, history, rig.now).fetched(Some(&mut job));
            assert_eq!(job.strikes.state == State::Unstored, pardoned);
        }
    }
}

#[test]
fn a_guard_remembers_that_it_has_lost_a_connection() {
    let history = Rig::with(1, &[]).isolation.into_history(true);
    assert!(Rig::new(1, 1, history, &[]).isolation.into_history(false).lost_connection);
}

#[test]
fn a_suspect_that_is_stored_during_a_fetch_that_finds_none_is_still_fetched() {
    let mut rig = Rig::with(1, &[]);
    let conditions = Conditions { running: 0, may_start: true, moved: true };
    assert!(rig.isolation.poll(rig.now, Conditions { may_start: false, ..conditions }).is_none());
    assert!(
        matches!(rig.isolation.poll(rig.now, conditions), Some(Action::Request(Request::Fetch)))
            && rig.isolation.is_settling()
    );
    rig.isolation.expect();
    assert!(rig.isolation.poll(rig.now, conditions).is_none());
    rig.isolation.fetched(None);
    rig.queue.push_back(suspect('a', 2, State::Stored));
    assert_eq!(rig.settle(), "a");
}

#[test]
fn a_last_chance_waits_for_the_suspects_behind_it_and_for_the_guards_own_handlers() {
    let mut rig = Rig::with(8, &[("x", 4), ("a", 2)]);
    rig.now += STABLE;
    assert_eq!((rig.settle(), rig.locked), ("a".into(), false));
    rig.isolation.expect();
    assert_eq!((rig.finish_one(), rig.locked), ("x".into(), true));
}

#[test]
fn only_the_copy_that_this_guard_marked_is_a_last_chance_and_only_for_a_suspect_that_is_due() {
    let mut rig = Rig::with(1, &[("x", 3)]);
    rig.now += STABLE;
    while !rig.locked {
        rig.step();
    }
    rig.queue.push_front(suspect('a', 2, State::Stored));
    rig.until_marked();
    let duplicates = (0..3).map(|_| suspect('x', 3, State::Stored));
    duplicates.chain([suspect('y', 3, State::LastChance)]).for_each(|job| rig.queue.push_front(job));
    assert_eq!((rig.settle(), rig.running[0].strikes.state), ("x".into(), State::LastChance));
    assert!(rig.queue.iter().all(|job| job.strikes.state == State::Stored));
}

#[test]
fn a_guard_that_stops_before_a_last_chance_has_started_gives_up_the_lock_and_runs_nothing() {
    for steps in 0..14 {
        let mut rig = Rig::with(1, &[("x", 3)]);
        (rig.now, rig.moved) = (rig.now + STABLE, false);
        (0..steps).for_each(|_| _ = rig.step());
        rig.isolation.stop();
        rig.moved = true;
        assert_eq!(
            (rig.settle(), rig.locked, rig.queue[0].strikes.state),
            ("".into(), false, State::Stored),
            "{steps}"
        );
    }
}

#[test]
fn a_suspect_that_is_fetched_during_a_shutdown_is_put_back() {
    let (mut rig, mut job) = (Rig::with(8, &[]), suspect('a', 2, State::Stored));
    rig.isolation.stop();
    rig.isolation.fetched(Some(&mut job));
    rig.isolation.admit(job, rig.now, CLOCK, Uuid::nil);
    assert_eq!((rig.settle(), rig.queue.len()), ("".into(), 1));
}

#[test]
fn suspects_whose_copies_are_stuck_stop_the_fetching_and_not_the_work_queue() {
    let mut isolation = Rig::with(8, &[]).isolation;
    (0..MAX_SETTLING - 1).for_each(|_| isolation.fetched(Some(&mut suspect('a', 3, State::Unstored))));
    assert!(isolation.holds_back());
    isolation.fetched(Some(&mut suspect('a', 3, State::Unstored)));
    assert!(!isolation.holds_back());
}

#[test]
fn nothing_is_fetched_or_unlocked_while_a_last_chance_runs() {
    let mut rig = Rig::with(1, &[("x", 3)]);
    rig.now += STABLE;
    assert_eq!(rig.settle(), "x");
    rig.isolation.expect();
    assert_eq!((rig.settle(), rig.locked, rig.isolation.is_settling()), ("x".into(), true, false));
    rig.moved = false;
    assert_eq!((rig.finish_one(), rig.locked), ("".into(), true));
}

#[test]
fn the_lock_is_kept_while_the_marked_copy_is_not_stored_yet() {
    let mut rig = Rig::with(1, &[("x", 3)]);
    rig.until_marked();
    let marked = rig.queue.pop_back().unwrap();
    rig.moved = false;
    assert_eq!((rig.settle(), rig.locked, rig.isolation.is_idle()), ("".into(), true, false));
    rig.queue.push_back(marked);
    rig.isolation.expect();
    assert!(rig.settle().is_empty() && rig.isolation.is_running());
    rig.moved = true;
    assert_eq!(rig.settle(), "x");
}

#[test]
fn a_marked_copy_never_runs_in_a_group_even_if_it_is_not_due_at_this_concurrency() {
    let mut rig = Rig::with(64, &[]);
    rig.queue.push_back(suspect('x', 3, State::LastChance));
    assert_eq!((rig.settle(), rig.running[0].strikes.state), ("x".into(), State::Stored));
}
