//! The seam, on the fake.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use futures_util::future::{self, BoxFuture};
use futures_util::{FutureExt, StreamExt};
use lapin::types::FieldTable;
use lapin::{ChannelState, ErrorKind, Result};
use tokio::sync::watch;

use super::Fault;
use super::state::{ChannelId, Consumer, State, missing};
use crate::broker::{
    Channel, Connection, Deliveries, Delivery, Dialer, Envelope, Object, Process, QueueState, Receipt, Reply,
};

#[derive(Default)]
pub(super) struct Shared {
    state: Mutex<State>,
    /// Stands in for the process, so that tests that run side by side do not wait for each other.
    process: Process,
    /// While set, confirms do not arrive.
    pub blocked: watch::Sender<bool>,
    /// While set, delays pass as soon as the guard rests. It is taken when none is left.
    pub on_idle: Mutex<Option<tokio::sync::oneshot::Sender<()>>>,
}

impl Shared {
    /// Changes the state, then lets consumers have what has become ready.
    pub fn with<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock().unwrap();
        let result = change(&mut state);
        state.pump();
        result
    }
}

#[async_trait]
impl Dialer for Arc<Shared> {
    async fn dial(&self) -> Result<Arc<dyn Connection>> {
        Ok(Arc::new(FakeConnection { id: self.with(State::next_id), broker: self.clone(), closed: false.into() }))
    }
}

struct FakeConnection {
    broker: Arc<Shared>,
    id: u64,
    closed: AtomicBool,
}

fn closed() -> lapin::Error {
    ErrorKind::InvalidChannelState(ChannelState::Closed, "the fake broker").into()
}

impl FakeConnection {
    fn end(&self) {
        self.closed.store(true, Relaxed);
        self.broker.with(|state| state.disconnect(|connection| connection == self.id));
    }
}

#[async_trait]
impl Connection for FakeConnection {
    async fn channel(&self) -> Result<Arc<dyn Channel>> {
        self.is_open().then_some(()).ok_or_else(closed)?;
        let id = self.broker.with(|state| {
            let id = state.next_id();
            state.channels.entry(id).or_default().connection = self.id;
            id
        });
        Ok(Arc::new(FakeChannel { broker: self.broker.clone(), id }))
    }

    fn frame_max(&self) -> usize {
        131_072
    }

    fn is_open(&self) -> bool {
        !self.closed.load(Relaxed) && self.broker.with(|state| state.dropped_up_to < self.id)
    }

    fn is_blocked(&self) -> bool {
        *self.broker.blocked.borrow()
    }

    async fn close(&self) {
        self.end();
    }

    fn process(&self) -> Process {
        self.broker.process.clone()
    }

    fn rest(&self) {
        let open = self.is_open();
        let mut on_idle = self.broker.on_idle.lock().unwrap();
        self.broker.with(|state| {
            while open && on_idle.is_some() && state.channels.values().all(|channel| channel.unacked.is_empty()) {
                match state.next_due() {
                    Some(wait) => state.skipped += wait,
                    None => drop(on_idle.take()),
                }
                state.pump();
            }
        });
    }
}

impl Drop for FakeConnection {
    fn drop(&mut self) {
        self.end();
    }
}

struct FakeChannel {
    broker: Arc<Shared>,
    id: ChannelId,
}

impl FakeChannel {
    /// Runs one AMQP method. An error closes the channel.
    fn call<T>(&self, method: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        self.broker.with(|state| {
            state.channels.get(&self.id).ok_or_else(closed)?;
            method(state).inspect_err(|error| state.close(self.id, Some(error)))
        })
    }

    fn transmit_one(&self, state: &mut State, envelope: &Envelope) -> Result<Reply> {
        let fault = state.take_fault(|fault| !matches!(fault, Fault::LoseAck | Fault::Ignore));
        let queues = state.route(envelope)?;
        match fault {
            Some(Fault::Nack) => return Ok(Reply::Confirm { acked: false, returned: None }),
            Some(Fault::LosePublish) => {
                state.drop_connections();
                return Err(closed());
            }
            _ if queues.is_empty() || fault == Some(Fault::Return) => {
                let returned = Some((envelope.exchange.clone(), envelope.routing_key.clone()));
                return Ok(Reply::Confirm { acked: true, returned });
            }
            _ => {}
        }
        for queue in queues {
            if let Some(ttl) = state.enqueue(&queue, envelope.clone()) {
                let broker = Arc::downgrade(&self.broker);
                tokio::spawn(async move {
                    tokio::time::sleep(ttl).await;
                    broker.upgrade().inspect(|broker| broker.with(|_| ()));
                });
            }
        }
        if fault == Some(Fault::LoseConfirm) {
            state.drop_connections();
            return Err(closed());
        }
        Ok(Reply::Confirm { acked: true, returned: None })
    }
}

#[async_trait]
impl Channel for FakeChannel {
    async fn declare(&self, object: &Object) -> Result<()> {
        self.call(|state| state.declare(object))
    }

    async fn inspect(&self, queue: &str) -> Result<QueueState> {
        self.call(|state| state.inspect(queue))
    }

    async fn find_exchange(&self, name: &str) -> Result<()> {
        self.call(|state| state.exchanges.get(name).map(drop).ok_or_else(|| missing("exchange", name)))
    }

    async fn declare_internal_exchange(&self, name: &str) -> Result<()> {
        self.declare(&Object::Exchange { name: name.into(), kind: lapin::ExchangeKind::Fanout }).await
    }

    async fn may_publish(&self, _exchange: &str, _readable: &str) -> Result<()> {
        self.barrier().await
    }

    async fn try_publish(&self, exchange: &str, _user_id: Option<&str>) -> Result<()> {
        self.call(|state| state.route(&Envelope { exchange: exchange.into(), ..Envelope::default() }).map(drop))
    }

    fn login(&self) -> String {
        "guest".into()
    }

    async fn consume(&self, queue: &str, prefetch: u16, arguments: FieldTable) -> Result<Deliveries> {
        let (sender, receiver) = flume::unbounded();
        let credit = if prefetch == 0 { usize::MAX } else { prefetch.into() };
        self.call(|state| {
            state.queue(queue)?.check_consumer(queue, &arguments)?;
            let consumer = Consumer { id: state.next_id(), channel: self.id, credit, offset: 0, sender };
            state.queue(queue)?.consumers.push_back(consumer);
            Ok(receiver.into_stream().boxed())
        })
    }

    async fn cancel(&self) -> Result<()> {
        self.call(|state| {
            state.cancel(self.id, None);
            Ok(())
        })
    }

    async fn get(&self, queue: &str) -> Result<Option<Delivery>> {
        self.call(|state| state.get(self.id, queue))
    }

    fn ack(&self, receipt: Receipt, multiple: bool) {
        let _closed = self.call(|state| match state.take_fault(|fault| fault == Fault::LoseAck) {
            Some(_) => {
                state.drop_connections();
                Ok(())
            }
            None => state.ack(self.id, receipt.0, multiple),
        });
    }

    async fn barrier(&self) -> Result<()> {
        self.call(|_| Ok(()))
    }

    async fn transmit(&self, batch: &[&Envelope]) -> Vec<BoxFuture<'static, Reply>> {
        let _never_closed = self.broker.blocked.subscribe().wait_for(|blocked| !blocked).await.is_ok();
        if self.broker.with(|state| state.take_fault(|fault| fault == Fault::Ignore)).is_some() {
            return batch.iter().map(|_| future::pending().boxed()).collect();
        }
        let transmit = |envelope| self.call(|state| self.transmit_one(state, envelope)).unwrap_or_else(Reply::Lost);
        // Other tasks get a turn between a publish and its confirm, as they do over a network.
        let arrive = |reply| tokio::task::yield_now().map(|()| reply).boxed();
        batch.iter().copied().map(transmit).map(arrive).collect()
    }

    fn is_open(&self) -> bool {
        self.call(|_| Ok(())).is_ok()
    }

    async fn close(&self) {
        self.broker.with(|state| state.close(self.id, None));
    }
}

impl Drop for FakeChannel {
    fn drop(&mut self) {
        self.broker.with(|state| state.close(self.id, None));
    }
}
