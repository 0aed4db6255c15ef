//! A change, from its preview to its outcome. It runs in a task of its own, so it needs no open tab.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use maud::Markup;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::params::Params;
use super::problem::Problem;
use super::queue::{Progress, Queue};
use crate::dlq::{Dlq, Edit, Error, Outcome, Plan, Replay, Uuid};
use crate::header::unix_time;

/// How many previews are kept, and how many changes that have ended.
const KEPT: usize = 32;

/// What a change will do. It is not `Clone`, so it can be done only once.
pub enum Work {
    Replay(Plan),
    Discard(Plan),
    Edit(Plan, Edit),
    Release { queue: String, key: String },
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Replay,
    Discard,
    Edit,
    Release,
}

/// What the person said on confirming.
#[derive(Clone, Default)]
pub struct Consent {
    pub user: String,
    pub why: String,
    pub replay: Replay,
    /// The form as it was filled in, to show again if the change is refused.
    pub form: Params,
}

#[derive(Clone)]
pub enum Stage {
    /// With the reason, if it was confirmed and then could not begin.
    Previewed(Option<Problem>),
    Running,
    Ended {
        at: u64,
        result: Result<Outcome, Problem>,
    },
}

pub struct Change {
    pub id: Uuid,
    pub queue: Arc<Queue>,
    pub kind: Kind,
    pub count: u64,
    /// The request that it was previewed by.
    pub request: Params,
    /// What it touches, as the person saw it.
    pub preview: Markup,
    pub progress: Progress,
    pub stop: CancellationToken,
    state: Mutex<State>,
}

struct State {
    work: Option<Work>,
    stage: Stage,
    consent: Consent,
}

impl Change {
    pub fn status(&self) -> (Stage, Consent) {
        let state = self.state.lock().unwrap();
        (state.stage.clone(), state.consent.clone())
    }

    pub fn is_running(&self) -> bool {
        matches!(self.state.lock().unwrap().stage, Stage::Running)
    }

    fn is_preview(&self) -> bool {
        matches!(self.state.lock().unwrap().stage, Stage::Previewed(_))
    }

    /// What fails before anything is touched leads back to the preview, to be confirmed again.
    async fn run(&self, work: Work, consent: Consent) -> (Stage, Option<Work>) {
        let (dlq, _reading) = match self.stop.run_until_cancelled(self.queue.open(&self.progress)).await {
            Some(Ok(opened)) => opened,
            Some(Err(problem)) => return (Stage::Previewed(Some(problem)), Some(work)),
            None => {
                let stopped =
                    Outcome { skipped: self.count, halt: Some(crate::dlq::Halt::Stopped), ..Outcome::default() };
                return (Stage::Ended { at: unix_time(), result: Ok(stopped) }, None);
            }
        };
        let dlq = dlq.operator(&consent.user).stop_on(self.stop.clone());
        if let Work::Replay(plan) = &work
            && let Err(error) = dlq.check_routes(plan, &consent.replay).await
        {
            dlq.close().await;
            return (Stage::Previewed(Some(error.into())), Some(work));
        }
        let result = work.perform(&dlq, &consent).await.map_err(Problem::from);
        dlq.close().await;
        self.queue.record_change(self.kind != Kind::Release);
        (Stage::Ended { at: unix_time(), result }, None)
    }
}

impl Work {
    async fn perform(self, dlq: &Dlq, Consent { why, replay, .. }: &Consent) -> Result<Outcome, Error> {
        match self {
            Self::Replay(plan) => dlq.replay(plan, replay, why).await,
            Self::Discard(plan) => dlq.discard(plan, why).await,
            Self::Edit(plan, edit) => dlq.edit_all(plan, &edit, why).await,
            Self::Release { queue, key } => {
                dlq.release(&queue, &key, why).await.map(|()| Outcome { changed: 1, ..Outcome::default() })
            }
        }
    }
}

/// The recent changes, oldest first.
#[derive(Default)]
pub struct Changes {
    list: Mutex<VecDeque<Arc<Change>>>,
    tasks: TaskTracker,
    stop: CancellationToken,
}

impl Changes {
    pub fn add(&self, queue: Arc<Queue>, work: Work, request: Params, preview: Markup) -> Uuid {
        let (kind, count) = match &work {
            Work::Replay(plan) => (Kind::Replay, plan.stats.view.selected),
            Work::Discard(plan) => (Kind::Discard, plan.stats.view.selected),
            Work::Edit(plan, _) => (Kind::Edit, plan.stats.view.selected),
            Work::Release { .. } => (Kind::Release, 1),
        };
        let state = State { work: Some(work), stage: Stage::Previewed(None), consent: Consent::default() }.into();
        let (id, stop, progress) = (Uuid::now_v7(), self.stop.child_token(), Progress::default());
        let mut list = self.list.lock().unwrap();
        list.push_back(Change { id, queue, kind, count, request, preview, progress, stop, state }.into());
        for previews in [true, false] {
            let alike = |change: &Arc<Change>| !change.is_running() && change.is_preview() == previews;
            if list.iter().filter(|change| alike(change)).count() > KEPT {
                list.iter().position(alike).map(|oldest| list.remove(oldest));
            }
        }
        id
    }

    pub fn find(&self, id: &str) -> Result<Arc<Change>, Problem> {
        let found = self.list.lock().unwrap().iter().find(|change| id.parse() == Ok(change.id)).cloned();
        let gone = "This preview is no longer kept. If it was ever confirmed, the audit trail has it.";
        found.ok_or_else(|| Problem::not_found(gone))
    }

    /// Those that were confirmed, newest first.
    pub fn begun(&self) -> Vec<Arc<Change>> {
        self.list.lock().unwrap().iter().rev().filter(|change| !change.is_preview()).cloned().collect()
    }

    /// Starts the change, unless it has been started before.
    pub fn confirm(&self, change: Arc<Change>, consent: Consent) {
        let mut state = change.state.lock().unwrap();
        let Some(work) = state.work.take() else { return };
        (state.stage, state.consent) = (Stage::Running, consent.clone());
        drop(state);
        let running = change.clone();
        let task = tokio::spawn(async move { running.run(work, consent).await });
        self.tasks.spawn(async move {
            let panicked = |panic| (Stage::Ended { at: unix_time(), result: Err(Problem::from(panic)) }, None);
            let (stage, work) = task.await.unwrap_or_else(panicked);
            let mut state = change.state.lock().unwrap();
            (state.stage, state.work) = (stage, work);
        });
    }

    pub async fn stop_all(&self) {
        self.stop.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }
}
