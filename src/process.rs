//! What a guard takes from the program that it runs in, beside its connections. An [`Endpoint`](crate::Endpoint)
//! provides both, so that on the fake broker a test controls the clock and can run several processes.

use std::sync::{Arc, LazyLock};
use std::time::UNIX_EPOCH;

use tokio::sync::RwLock;
use uuid::Uuid;

use crate::{Failure, Message, Outcome};

pub(crate) trait Process: Send + Sync {
    fn unix_millis(&self) -> u64;

    /// From 0 to 1.
    fn random(&self) -> f64;

    /// A UUID v7.
    fn new_id(&self) -> Uuid;

    /// Each running handler of each guard shares this lock, and a suspect's last chance takes it from them.
    fn handlers(&self) -> &Arc<RwLock<()>>;

    /// An attempt has succeeded, or the outcome of its failure is safe on the broker.
    fn settled(&self, _message: &Message, _failure: Option<(&Failure, &Outcome)>) {}

    /// The guard has nothing to do until the broker sends it something.
    fn idle(&self) {}
}

pub(crate) struct ThisProcess;

impl Process for ThisProcess {
    fn unix_millis(&self) -> u64 {
        UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
    }

    fn random(&self) -> f64 {
        fastrand::f64()
    }

    fn new_id(&self) -> Uuid {
        Uuid::now_v7()
    }

    fn handlers(&self) -> &Arc<RwLock<()>> {
        static HANDLERS: LazyLock<Arc<RwLock<()>>> = LazyLock::new(Arc::default);
        &HANDLERS
    }
}
