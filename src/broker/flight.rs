//! Copies that await their confirms on one channel.
//!
//! lapin gives a returned message to whichever confirm comes next: that of the copy itself, or of one that was in
//! flight with it. So a return counts against each copy in flight on its route, and no copy is trusted before all the
//! replies that came ahead of its own have been read.

use std::borrow::Borrow;
use std::collections::{HashSet, VecDeque};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, MaybeDone, maybe_done};
use tokio::time::Instant;

use super::{Channel, Envelope, Refusal, Reply};

/// Proof that the broker confirmed a copy and did not return it. Only a [`Flight`] makes one.
#[derive(Debug)]
pub(crate) struct Confirmed(());

/// Each landing looks at all that is in flight, so that should not be more than this.
pub(crate) const MAX_IN_FLIGHT: usize = 4096;

type Landed<T> = Vec<(T, Result<Confirmed, Refusal>)>;

/// A channel takes one flight at a time.
pub(crate) struct Flight<'c, T> {
    channel: &'c dyn Channel,
    copies: VecDeque<Sent<T>>,
    /// One for each copy, unless a `send` was cut short.
    replies: VecDeque<MaybeDone<BoxFuture<'static, Reply>>>,
}

struct Sent<T> {
    copy: T,
    at: Instant,
    returned: bool,
}

impl<'c, T: Borrow<Envelope>> Flight<'c, T> {
    pub fn new(channel: &'c dyn Channel) -> Self {
        Self { channel, copies: VecDeque::new(), replies: VecDeque::new() }
    }

    /// When the oldest copy in flight was sent.
    pub fn since(&self) -> Option<Instant> {
        Some(self.copies.front()?.at)
    }

    pub fn room(&self) -> usize {
        MAX_IN_FLIGHT.saturating_sub(self.copies.len())
    }

    /// Sends copies behind those in flight. If this is cut short, only `give_up` may follow.
    pub async fn send(&mut self, batch: impl IntoIterator<Item = T>) {
        let (earlier, at) = (self.copies.len(), Instant::now());
        self.copies.extend(batch.into_iter().map(|copy| Sent { copy, at, returned: false }));
        let batch: Vec<_> = self.copies.range(earlier..).map(|sent| sent.copy.borrow()).collect();
        if !batch.is_empty() {
            self.replies.extend(self.channel.transmit(&batch).await.into_iter().map(maybe_done));
        }
    }

    /// Waits for the oldest copy's reply. Returns that copy, and those right behind it that have theirs.
    pub async fn land(&mut self) -> Landed<T> {
        if let Some(oldest) = self.replies.front_mut() {
            oldest.await;
        }
        let answered = self.replies.iter_mut().map_while(FutureExt::now_or_never).count();
        // A second pass, since one of the later replies may have come while the first went on.
        self.note_returns();
        let replies = self.replies.drain(..answered);
        let landed = self.copies.drain(..answered).zip(replies).map(|(sent, reply)| match reply {
            MaybeDone::Done(Reply::Lost(error)) => (sent.copy, Err(Refusal::Lost(error))),
            _ if sent.returned => (sent.copy, Err(Refusal::Returned)),
            MaybeDone::Done(Reply::Confirm { acked: true, .. }) => (sent.copy, Ok(Confirmed(()))),
            _ => (sent.copy, Err(Refusal::Nacked)),
        });
        landed.collect()
    }

    fn note_returns(&mut self) {
        let mut routes = HashSet::new();
        for reply in &mut self.replies {
            reply.now_or_never();
            if let MaybeDone::Done(Reply::Confirm { returned, .. }) = reply {
                routes.extend(returned.take());
            }
        }
        if !routes.is_empty() {
            for Sent { copy, returned, .. } in &mut self.copies {
                let Envelope { exchange, routing_key, .. } = T::borrow(copy);
                *returned |= routes.contains(&(exchange.clone(), routing_key.clone()));
            }
        }
    }

    /// Stops waiting. The channel must take no other flight, since it may still hear of these copies.
    pub fn give_up(&mut self) -> Landed<T> {
        self.replies.clear();
        self.copies.drain(..).map(|sent| (sent.copy, Err(Refusal::Unanswered))).collect()
    }
}

impl dyn Channel {
    /// Publishes a batch with all its confirms in flight at once, and tells what became of each copy.
    pub async fn publish(&self, batch: &[Envelope]) -> Vec<Result<Confirmed, Refusal>> {
        let mut flight = Flight::new(self);
        flight.send(batch).await;
        let mut verdicts = Vec::with_capacity(batch.len());
        while verdicts.len() < batch.len() {
            verdicts.extend(flight.land().await.into_iter().map(|(_, verdict)| verdict));
        }
        verdicts
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot;
    use tokio::task::unconstrained;

    use super::*;
    use crate::Endpoint;
    use crate::testing::FakeBroker;

    /// Plays the broker and lapin: replies come in any order, and each takes the oldest return that has no owner yet.
    #[tokio::test]
    async fn a_returned_copy_is_never_confirmed_whichever_reply_carries_its_return() {
        let channel = Endpoint::from(&FakeBroker::new()).connect().await.unwrap().channel().await.unwrap();
        let routes = ["sound", "flaky", "shaky"].map(|key| Envelope { routing_key: key.into(), ..Default::default() });
        let sound = &routes[0];
        for seed in 0..300 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut flight = Flight::new(&*channel);
            let (mut sent, mut unanswered, mut landed) = (Vec::new(), Vec::new(), Vec::new());
            let mut returns = VecDeque::new();
            while landed.len() < 30 {
                match rng.u8(..3) {
                    0 if sent.len() < 30 => {
                        let (copy, (answer, reply)) = (rng.choice(&routes).unwrap(), oneshot::channel());
                        flight.copies.push_back(Sent { copy, at: Instant::now(), returned: false });
                        flight.replies.push_back(maybe_done(unconstrained(reply).map(Result::unwrap).boxed()));
                        let comes_back = copy != sound && rng.u8(..4) == 0;
                        returns.extend(comes_back.then(|| (copy.exchange.clone(), copy.routing_key.clone())));
                        sent.push((copy, comes_back));
                        unanswered.push(answer);
                    }
                    1 if !unanswered.is_empty() => {
                        let answer = unanswered.swap_remove(rng.usize(..unanswered.len()));
                        answer.send(Reply::Confirm { acked: true, returned: returns.pop_front() }).unwrap();
                    }
                    _ => landed.extend(flight.land().now_or_never().into_iter().flatten()),
                }
            }
            for (n, ((copy, came_back), (same, verdict))) in sent.into_iter().zip(landed).enumerate() {
                assert_eq!(copy, same, "seed {seed}: copy {n} landed out of turn");
                assert!(!came_back || matches!(verdict, Err(Refusal::Returned)), "seed {seed}: copy {n} was trusted");
                assert!(copy != sound || verdict.is_ok(), "seed {seed}: copy {n} was blamed for another route");
            }
        }
    }
}
