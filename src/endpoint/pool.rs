//! Lets several guards use one connection, each as if it were its own.

use std::sync::{Arc, Mutex, Weak};

use async_trait::async_trait;
use futures_util::future::join_all;
use tokio::sync::OnceCell;

use crate::Error;
use crate::broker::{Channel, Connection};

/// One try at connecting. All who wait for it get its result, so a node that is silent costs one time-out in all.
type Attempt = OnceCell<Result<Arc<dyn Connection>, Error>>;

#[derive(Default)]
pub(super) struct Pool(Mutex<Vec<Weak<Attempt>>>);

impl Pool {
    /// A share of an open connection that has fewer than `limit` users, or else of the one that `connect` opens.
    pub async fn share(
        &self,
        limit: usize,
        connect: impl Future<Output = Result<Arc<dyn Connection>, Error>>,
    ) -> Result<Arc<dyn Connection>, Error> {
        let attempt = self.join(limit);
        let connection = attempt.get_or_init(|| connect).await.clone()?;
        Ok(Arc::new(Share { connection, attempt: Some(attempt).into(), channels: Mutex::default() }))
    }

    fn join(&self, limit: usize) -> Arc<Attempt> {
        let mut attempts = self.0.lock().unwrap();
        let has_failed = |attempt: &Attempt| attempt.get().is_some_and(|it| !it.as_ref().is_ok_and(|it| it.is_open()));
        attempts.retain(|attempt| attempt.upgrade().is_some_and(|attempt| !has_failed(&attempt)));
        attempts.iter().filter(|attempt| attempt.strong_count() < limit).find_map(Weak::upgrade).unwrap_or_else(|| {
            let attempt = Arc::default();
            attempts.push(Arc::downgrade(&attempt));
            attempt
        })
    }
}

/// Closing it closes the channels that were opened through it. The last share to close also closes the connection.
struct Share {
    connection: Arc<dyn Connection>,
    attempt: Mutex<Option<Arc<Attempt>>>,
    /// Weak, since a channel that is dropped must close.
    channels: Mutex<Vec<Weak<dyn Channel>>>,
}

#[async_trait]
impl Connection for Share {
    async fn channel(&self) -> lapin::Result<Arc<dyn Channel>> {
        let channel = self.connection.channel().await?;
        let mut channels = self.channels.lock().unwrap();
        channels.retain(|channel| channel.strong_count() > 0);
        channels.push(Arc::downgrade(&channel));
        Ok(channel)
    }

    fn frame_max(&self) -> usize {
        self.connection.frame_max()
    }

    fn is_open(&self) -> bool {
        self.connection.is_open()
    }

    fn is_blocked(&self) -> bool {
        self.connection.is_blocked()
    }

    async fn close(&self) {
        let channels: Vec<_> = self.channels.lock().unwrap().iter().filter_map(Weak::upgrade).collect();
        join_all(channels.iter().map(|channel| channel.close())).await;
        let last = self.attempt.lock().unwrap().take().and_then(Arc::into_inner).is_some();
        if last {
            self.connection.close().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::time::{Instant, sleep};

    use super::*;
    use crate::Endpoint;
    use crate::testing::FakeBroker;

    const DIAL: Duration = Duration::from_secs(15);

    #[tokio::test(start_paused = true)]
    async fn all_who_wait_share_one_failure_and_the_next_one_tries_again() {
        let (pool, start) = (Pool::default(), Instant::now());
        let fail = || async {
            sleep(DIAL).await;
            Err(Error::Setting("silent".into()))
        };
        let results = join_all((0..50).map(|_| pool.share(50, fail()))).await;
        assert!(results.iter().all(Result::is_err) && start.elapsed() == DIAL);
        assert!(pool.share(50, Endpoint::from(&FakeBroker::new()).connect()).await.is_ok());
    }

    #[tokio::test]
    async fn a_lost_connection_is_not_shared_while_a_slow_guard_still_holds_it() {
        let (pool, endpoint) = (Pool::default(), Endpoint::from(&FakeBroker::new()));
        let lost = endpoint.connect().await.unwrap();
        let slow = pool.share(2, async { Ok(lost.clone()) }).await.unwrap();
        lost.close().await;
        assert!(pool.share(2, endpoint.connect()).await.unwrap().is_open() && !slow.is_open());
    }

    #[tokio::test]
    async fn a_share_closes_its_own_channels_and_the_last_one_the_connection() {
        let (pool, endpoint) = (Pool::default(), Endpoint::from(&FakeBroker::new()));
        let share = async || pool.share(2, endpoint.connect()).await.unwrap();
        let (first, second) = (share().await, share().await);
        let channels = [first.channel().await.unwrap(), second.channel().await.unwrap()];
        first.close().await;
        assert_eq!(channels.each_ref().map(|channel| channel.is_open()), [false, true]);
        second.close().await;
        assert!(!first.is_open() && share().await.is_open());
    }
}
