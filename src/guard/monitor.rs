//! Asks the broker now and then for what no delivery would show: suspects that another process left, and queues or
//! bindings that have gone.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::settings::Context;
use crate::Error;
use crate::broker::{Channel, Connection, Object};
use crate::topology::{DeadLetters, Destination};

/// How often the delay queues and their way back are checked while this guard sends nothing there.
const DELAYS_INTERVAL: Duration = Duration::from_secs(60);

/// Says when to ask.
pub(super) struct Monitor {
    asking: bool,
    retried: u64,
    delays_checked_at: Instant,
    /// Suspects that this guard has stored and not yet fetched.
    suspects_stored: u64,
    /// As many as were then stored, if the last answer showed none.
    suspects_unseen: u64,
}

/// The messages that are ready in each queue.
#[derive(Clone, Copy, Default)]
pub(super) struct QueueDepths {
    pub suspects: u32,
    pub parked: u32,
    /// Asked only if messages are suspected or parked.
    pub work: Option<u32>,
    pub consumers: u32,
}

impl Monitor {
    pub fn new(now: Instant) -> Self {
        Self { asking: false, retried: 0, delays_checked_at: now, suspects_stored: 0, suspects_unseen: 0 }
    }

    /// Unless a survey is under way, says whether the next one must cover the delay queues.
    pub fn start(&mut self, now: Instant, retried: u64) -> Option<bool> {
        if std::mem::replace(&mut self.asking, true) {
            return None;
        }
        let retrying = std::mem::replace(&mut self.retried, retried) != retried;
        let with_delays = retrying || self.delays_checked_at + DELAYS_INTERVAL <= now;
        if with_delays {
            self.delays_checked_at = now;
        }
        Some(with_delays)
    }

    pub fn is_asking(&self) -> bool {
        self.asking
    }

    pub fn suspect_stored(&mut self) {
        self.suspects_stored += 1;
    }

    pub fn suspect_fetched(&mut self) {
        self.suspects_stored = self.suspects_stored.saturating_sub(1);
        self.suspects_unseen = self.suspects_unseen.saturating_sub(1);
    }

    pub fn expects_suspects(&self) -> bool {
        self.suspects_stored > 0
    }

    /// Returns how many suspects have left their queue with no other guard there to take them.
    pub fn finish(&mut self, depths: Option<QueueDepths>) -> u64 {
        self.asking = false;
        let Some(depths) = depths.filter(|depths| depths.suspects == 0) else { return 0 };
        // A depth can be older than a confirm, so it takes two answers in a row.
        let gone = self.suspects_unseen;
        self.suspects_stored = if depths.consumers > 1 { 0 } else { self.suspects_stored - gone };
        self.suspects_unseen = self.suspects_stored;
        if depths.consumers > 1 { 0 } else { gone }
    }
}

pub(super) struct Survey {
    pub depths: Option<QueueDepths>,
    /// Queues that were missing, and are declared again.
    pub lost: Vec<String>,
    /// To use again.
    pub channel: Arc<dyn Channel>,
}

pub(super) struct Question {
    pub with_delays: bool,
    pub with_work: bool,
}

pub(super) async fn survey(
    context: &Context,
    connection: &dyn Connection,
    channel: Option<Arc<dyn Channel>>,
    question: Question,
) -> Result<Survey, Error> {
    let channel = connection.reuse(channel).await?;
    if let Ok(depths) = ask(context, &*channel, question).await {
        return Ok(Survey { depths: Some(depths), lost: Vec::new(), channel });
    }
    let restored = context.topology.restore(connection, &context.topology.objects()).await?;
    Ok(Survey { depths: None, lost: restored.lost, channel: restored.channel })
}

async fn ask(context: &Context, channel: &dyn Channel, question: Question) -> lapin::Result<QueueDepths> {
    let topology = &context.topology;
    let depth =
        async |destination| Ok::<_, lapin::Error>(channel.inspect(&topology.queue_of(destination)).await?.ready);
    let suspects = depth(Destination::Suspects).await?;
    let parked = if topology.ordered { depth(Destination::Parked).await? } else { 0 };
    let mut depths = QueueDepths { suspects, parked, ..QueueDepths::default() };
    if question.with_work || suspects > 0 || parked > 0 {
        let work = channel.inspect(&topology.queue).await?;
        (depths.work, depths.consumers) = (Some(work.ready), work.consumers);
    }
    if topology.dead_letters == DeadLetters::Own {
        context.meters.dlq_depth(depth(Destination::DeadLetters).await?);
    }
    if question.with_delays {
        for delay in &topology.delays {
            depth(Destination::Delay(*delay)).await?;
        }
        // Retries return through this binding, and no publish of the guard's would show that it is gone.
        for object in topology.objects_for(Destination::Work) {
            match object {
                Object::Exchange { name, .. } if topology.provisioned => channel.find_exchange(&name).await?,
                _ if topology.provisioned => {}
                object => channel.declare(&object).await?,
            }
        }
    }
    Ok(depths)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delay_queues_are_checked_after_retries_and_once_a_minute() {
        let now = Instant::now();
        let mut monitor = Monitor::new(now);
        assert_eq!((monitor.start(now, 0), monitor.start(now, 0)), (Some(false), None));
        for (time, retried, with_delays) in [
            (now, 1, true),
            (now, 1, false),
            (now + DELAYS_INTERVAL / 2, 1, false),
            (now + DELAYS_INTERVAL, 1, true),
            (now + DELAYS_INTERVAL, 1, false),
        ] {
            monitor.finish(None);
            assert_eq!(monitor.start(time, retried), Some(with_delays));
        }
    }

    #[test]
    fn suspects_are_missing_if_two_answers_show_none_and_no_other_guard_could_have_them() {
        for (suspects, consumers, missing) in [(0, 1, [0, 2, 0]), (0, 2, [0; 3]), (2, 1, [0; 3])] {
            let mut monitor = Monitor::new(Instant::now());
            (0..3).for_each(|_| monitor.suspect_stored());
            monitor.suspect_fetched();
            let depths = QueueDepths { suspects, consumers, ..QueueDepths::default() };
            assert_eq!([(); 3].map(|()| monitor.finish(Some(depths))), missing);
        }
    }

    #[test]
    fn a_suspect_that_is_fetched_between_two_answers_is_not_missing() {
        let mut monitor = Monitor::new(Instant::now());
        monitor.suspect_stored();
        monitor.finish(Some(QueueDepths::default()));
        monitor.suspect_fetched();
        assert_eq!(monitor.finish(Some(QueueDepths::default())), 0);
    }
}
