//! The seam, on the fake.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use async_trait::async_trait;
use futures_util::future::{self, BoxFuture};
use futures_util::{FutureExt, StreamExt};
use lapin::types::FieldTable;
use lapin::{BasicProperties, ChannelState, ErrorKind, ExchangeKind, Result};

use super::Fault;
use super::process::{Client, Shared};
use super::state::{ChannelId, State, USER, missing};
use crate::broker::{Channel, Connection, Deliveries, Delivery, Envelope, Object, QueueState, Receipt, Reply};
use crate::endpoint::Fake;

/// Opens a connection of this process.
impl Fake for Client {
    fn dial(self: Arc<Self>) -> BoxFuture<'static, Result<Arc<dyn Connection>>> {
        let Some(id) = self.connect() else { return future::pending().boxed() };
        future::ok(Arc::new(FakeConnection { id, broker: self.broker.clone(), client: self }) as _).boxed()
    }
}

struct FakeConnection {
    broker: Arc<Shared>,
    client: Arc<Client>,
    id: u64,
}

fn closed() -> lapin::Error {
    ErrorKind::InvalidChannelState(ChannelState::Closed, "the fake broker").into()
}

impl FakeConnection {
    fn end(&self) {
        self.broker.with(|state| state.disconnect(|connection, _| connection == self.id));
    }
}

#[async_trait]
impl Connection for FakeConnection {
    async fn channel(&self) -> Result<Arc<dyn Channel>> {
        self.is_open().then_some(()).ok_or_else(closed)?;
        let id = self.broker.with(|state| state.open_channel(self.id));
        Ok(Arc::new(FakeChannel { broker: self.broker.clone(), client: self.client.clone(), id }))
    }

    fn frame_max(&self) -> usize {
        131_072
    }

    fn is_open(&self) -> bool {
        self.broker.with(|state| state.connections.contains_key(&self.id))
    }

    fn is_blocked(&self) -> bool {
        self.broker.blocked.load(Relaxed)
    }

    async fn close(&self) {
        self.end();
    }
}

impl Drop for FakeConnection {
    fn drop(&mut self) {
        self.end();
    }
}

struct FakeChannel {
    broker: Arc<Shared>,
    client: Arc<Client>,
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
        let queues = state.admit(envelope)?;
        match fault {
            Some(Fault::Nack) => return Ok(Reply::Confirm { acked: false, returned: None }),
            Some(Fault::LosePublish) => {
                self.client.disconnect(state);
                return Err(closed());
            }
            _ if queues.is_empty() || fault == Some(Fault::Return) => {
                let returned = Some((envelope.exchange.clone(), envelope.routing_key.clone()));
                return Ok(Reply::Confirm { acked: true, returned });
            }
            _ => {}
        }
        let refused = queues.iter().filter(|queue| !state.enqueue(queue, envelope.clone(), false)).count();
        if fault == Some(Fault::LoseConfirm) {
            self.client.disconnect(state);
            return Err(closed());
        }
        Ok(Reply::Confirm { acked: refused == 0, returned: None })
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

    async fn declare_internal_exchange(&self, name: &str, _alternate: Option<&str>) -> Result<()> {
        self.call(|state| {
            let new = !state.exchanges.contains_key(name);
            state.declare(&Object::Exchange { name: name.into(), kind: ExchangeKind::Fanout })?;
            state.exchanges.entry(name.into()).and_modify(|exchange| exchange.internal |= new);
            Ok(())
        })
    }

    async fn may_publish(&self, _exchange: &str, _readable: &str) -> Result<()> {
        self.barrier().await
    }

    async fn try_publish(&self, exchange: &str, user_id: Option<&str>) -> Result<()> {
        let properties = user_id.map(|user| BasicProperties::default().with_user_id(user.into())).unwrap_or_default();
        self.call(|state| {
            state.admit(&Envelope { exchange: exchange.into(), properties, ..Envelope::default() }).map(drop)
        })
    }

    fn login(&self) -> String {
        USER.into()
    }

    async fn consume_as(
        &self,
        _tag: Option<&str>,
        queue: &str,
        prefetch: u16,
        arguments: FieldTable,
    ) -> Result<Deliveries> {
        self.call(|state| Ok(state.consume(self.id, queue, prefetch, &arguments)?.into_stream().boxed()))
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
                self.client.disconnect(state);
                Ok(())
            }
            None => state.ack(self.id, receipt.0, multiple),
        });
    }

    async fn barrier(&self) -> Result<()> {
        self.call(|_| Ok(()))
    }

    async fn transmit(&self, batch: &[&Envelope]) -> Vec<BoxFuture<'static, Reply>> {
        while let unblocked = self.broker.unblocked.notified()
            && self.broker.blocked.load(Relaxed)
        {
            unblocked.await;
        }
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
