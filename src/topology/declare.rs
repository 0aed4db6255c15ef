//! Puts the guard's objects on the broker, and finds out what is wrong with those that are there.

use std::sync::Arc;
use std::time::Duration;

use lapin::ExchangeKind;
use lapin::types::{FieldTable, is_sendable_short_string};

use super::{DeadLetters, Destination, Topology, format_1, inlet_objects, is_absent, marker};
use crate::Error;
use crate::broker::{Channel, Connection, Object, authenticated_user};
use crate::header::Headers;

/// Who sets the topology up.
#[derive(Clone, Copy)]
pub(crate) enum Start<'a> {
    /// A guard that has a second connection to publish on. It declares a missing work queue.
    Consume { publisher: &'a dyn Connection },
    /// A guard around a consumer that has started already.
    Wrap,
    /// A quarantine with no guard.
    Quarantine,
    /// A guard that has started before, and lost its connection.
    Again,
}

pub(crate) struct SetUp {
    /// Free for other uses.
    pub channel: Arc<dyn Channel>,
    /// Queues that a guard had declared, and that were gone with whatever they held. They exist again.
    pub lost: Vec<String>,
}

impl Topology {
    /// Provides everything that a guard needs, and refuses what it cannot work with.
    pub async fn start(&self, connection: &dyn Connection, start: Start<'_>) -> Result<SetUp, Error> {
        tracing::info!(
            queue = self.queue,
            "checking the guard's queues; the broker says that one is new, or has older arguments, by closing a \
             channel, so a \"Channel closed\" error from lapin is expected and harmless here"
        );
        let first = !matches!(start, Start::Again);
        let mut declarer = Declarer::new(self, connection).await?;
        declarer.compare = first;
        declarer.new = first && !self.provisioned && !declarer.has_exchange(&self.guard_exchange()).await?;
        if let Some(dlx) = self.users_dlx().filter(|name| !name.is_empty()) {
            let found = declarer.channel().await?.find_exchange(dlx).await;
            found.map_err(|source| self.explain(&exchange(dlx), source))?;
        }
        let mut objects = match start {
            // The way back to the work queue is for replays.
            Start::Quarantine => [Destination::DeadLetters, Destination::Work].map(|to| self.objects_for(to)).concat(),
            _ => self.objects(),
        };
        if self.dead_letters == DeadLetters::Own && !self.provisioned {
            objects.extend(inlet_objects(&self.queue_of(Destination::DeadLetters)));
        }
        let (dead_letters, rest) = objects.split_at(self.objects_for(Destination::DeadLetters).len());

        let state = match declarer.channel().await?.inspect(&self.queue).await {
            Ok(state) => Some(state),
            Err(error) if is_absent(&error) && !self.provisioned && matches!(start, Start::Consume { .. }) => None,
            Err(source) => return Err(self.explain(&self.work_queue(), source)),
        };
        // A stream counts no consumers, not even the one that has started.
        if matches!(start, Start::Wrap) && state.is_some_and(|state| state.consumers == 0) {
            declarer.refuse_stream().await?;
        }
        // Before any queue gets the DLX among its arguments, which cannot be changed.
        if first {
            // A publish during an alarm blocks the connection with its acks, and so would keep a backlog from draining.
            let idle = state.is_none_or(|state| state.ready == 0);
            let publisher = if let Start::Consume { publisher } = start { Some(publisher) } else { None };
            declarer.check_routes(publisher.or(idle.then_some(connection))).await?;
        }
        declarer.provide(dead_letters).await?;
        if state.is_none() {
            if !declarer.new {
                declarer.report_lost(&self.queue);
            }
            declarer.declare(&self.work_queue()).await?;
        }
        declarer.provide(rest).await?;
        if first && self.prefix != self.queue && !self.provisioned {
            declarer.mark(&marker(&self.queue), Some(&self.guard_exchange())).await?;
        }
        declarer.finish().await
    }

    /// Declares those of `objects` that have gone, or checks that they exist if operators provide them.
    pub async fn restore(&self, connection: &dyn Connection, objects: &[Object]) -> Result<SetUp, Error> {
        let mut declarer = Declarer::new(self, connection).await?;
        declarer.provide(objects).await?;
        declarer.finish().await
    }

    /// The name that the broker accepts as the `user_id` of what `publisher` sends.
    ///
    /// Asking is a publish, which blocks the connection during an alarm. The name that it logged in with is then
    /// taken on trust.
    pub async fn user_id(&self, publisher: &dyn Connection) -> Option<String> {
        let channel = publisher.channel().await.ok()?;
        let login = channel.login();
        tracing::info!(
            queue = self.queue,
            "asking the broker for this user's name; under a token or a certificate it answers by closing a channel, \
             so a \"Channel closed\" error from lapin is expected and harmless here"
        );
        match unless_blocked(publisher, channel.try_publish(&self.guard_exchange(), Some(&login))).await {
            Ok(()) => Some(login).filter(|name| !name.is_empty()),
            Err(error) => authenticated_user(&error),
        }
    }
}

/// One pass over the topology. Each "no" from the broker closes the channel, so this opens them as it goes.
struct Declarer<'a> {
    topology: &'a Topology,
    connection: &'a dyn Connection,
    channel: Arc<dyn Channel>,
    /// No guard has run here, so nothing can have been lost.
    new: bool,
    /// Whether to check the arguments of queues that exist.
    compare: bool,
    lost: Vec<String>,
    of_format_1: Vec<String>,
}

impl<'a> Declarer<'a> {
    async fn new(topology: &'a Topology, connection: &'a dyn Connection) -> Result<Self, Error> {
        let channel = connection.channel().await?;
        Ok(Self { topology, connection, channel, new: false, compare: false, lost: vec![], of_format_1: vec![] })
    }

    async fn channel(&mut self) -> Result<Arc<dyn Channel>, Error> {
        self.channel = self.connection.reuse(Some(self.channel.clone())).await?;
        Ok(self.channel.clone())
    }

    async fn finish(mut self) -> Result<SetUp, Error> {
        if self.compare && !self.of_format_1.is_empty() {
            let queue = &self.topology.queue;
            tracing::warn!(
                queue,
                "{:?} have the arguments of format 1, so a policy that sets a length limit or a TTL on them would \
                 discard messages; `poison-guard topology {queue}` prints the policy that protects them",
                self.of_format_1
            );
        }
        Ok(SetUp { channel: self.channel().await?, lost: self.lost })
    }

    async fn provide(&mut self, objects: &[Object]) -> Result<(), Error> {
        for object in objects {
            let result = match (object, self.topology.provisioned) {
                (Object::Queue { name, .. }, false) => Ok(self.provide_queue(name, object).await?),
                (_, false) => self.channel().await?.declare(object).await,
                (Object::Exchange { name, .. }, true) => self.channel().await?.find_exchange(name).await,
                (Object::Queue { name, .. }, true) => self.channel().await?.inspect(name).await.map(drop),
                (Object::Binding { .. }, true) => Ok(()),
            };
            result.map_err(|source| self.topology.explain(object, source))?;
        }
        Ok(())
    }

    /// An exchange of the queue's name records that it was declared, since no policy deletes an exchange. It is
    /// declared after the queue and looked for before it, so that replicas that start together see no loss.
    async fn provide_queue(&mut self, name: &str, queue: &Object) -> Result<(), Error> {
        let marked = !self.new && self.has_exchange(name).await?;
        if marked {
            match self.channel().await?.inspect(name).await {
                Ok(_) if self.compare => {}
                Ok(_) => return Ok(()),
                Err(error) if is_absent(&error) => self.report_lost(name),
                Err(source) => return Err(self.topology.explain(queue, source)),
            }
        }
        if let Err(source) = self.channel().await?.declare(queue).await {
            let differs_in = |argument| source.to_string().contains(&format!("inequivalent arg '{argument}"));
            match format_1(queue).filter(|_| differs_in("")) {
                Some(older) if self.channel().await?.declare(&older).await.is_ok() => {
                    self.of_format_1.push(name.into())
                }
                Some(_) if marked && differs_in("x-dead-letter-") && self.topology.dead_letters_to_quarantine(name) => {
                    tracing::warn!(
                        queue = self.topology.queue,
                        "{name:?} was declared under another `Quarantine` setting, which still decides where its \
                         expired messages go; to change that, delete it and the exchange of its name when it is empty"
                    );
                }
                _ => return Err(self.topology.explain(queue, source)),
            }
        }
        if marked { Ok(()) } else { self.mark(name, None).await }
    }

    /// It logs at once. When the queue has been declared again, a crash would leave no trace of the loss.
    fn report_lost(&mut self, name: &str) {
        let Topology { queue, prefix, .. } = self.topology;
        tracing::error!(
            queue,
            "the queue {name:?} was missing, and what it held is lost; it is declared again. An `expires` policy \
             deletes a queue so: the policy \"{prefix}-guard\", which `poison-guard topology {queue}` prints, protects it"
        );
        self.lost.push(name.into());
    }

    async fn declare(&mut self, object: &Object) -> Result<(), Error> {
        self.channel().await?.declare(object).await.map_err(|source| self.topology.explain(object, source))
    }

    /// The guard works without the mark, so it does without one whose name is taken, too long or not permitted.
    async fn mark(&mut self, name: &str, alternate: Option<&str>) -> Result<(), Error> {
        if is_sendable_short_string(name) {
            let _refused = self.channel().await?.declare_internal_exchange(name, alternate).await;
        }
        Ok(())
    }

    async fn has_exchange(&mut self, name: &str) -> Result<bool, Error> {
        match self.channel().await?.find_exchange(name).await {
            Err(error) if is_absent(&error) => Ok(false),
            found => found.map(|()| true).map_err(|source| self.topology.explain(&exchange(name), source)),
        }
    }

    async fn refuse_stream(&mut self) -> Result<(), Error> {
        let (topology, channel) = (self.topology, self.channel().await?);
        // Any other queue refuses an offset before it delivers anything.
        let offset = Headers::default().set_text("x-stream-offset", "next").take();
        if let Ok(_deliveries) = channel.consume(&topology.queue, 1, offset).await {
            let refusal = channel.consume(&topology.queue, 1, FieldTable::default()).await;
            drop(refusal.map_err(|source| topology.explain(&topology.work_queue(), source))?);
            channel.close().await;
        }
        Ok(())
    }

    /// Checks that the exchanges that others declared take this user's copies. Only a publish shows an internal one.
    async fn check_routes(&mut self, publisher: Option<&dyn Connection>) -> Result<(), Error> {
        let topology = self.topology;
        let mut names = Vec::from_iter(topology.users_dlx().map(String::from));
        if topology.provisioned {
            names.push(topology.guard_exchange());
            names.extend((topology.dead_letters == DeadLetters::Own).then(|| topology.dlx()));
        }
        for name in names {
            let result = match publisher {
                Some(publisher) => unless_blocked(publisher, publisher.channel().await?.try_publish(&name, None)).await,
                None if name.is_empty() => Ok(()),
                None => self.channel().await?.may_publish(&name, &topology.queue).await,
            };
            result.map_err(|source| topology.explain_publish(&exchange(&name), source))?;
        }
        Ok(())
    }
}

/// Names an exchange in an error.
fn exchange(name: &str) -> Object {
    Object::Exchange { name: name.into(), kind: ExchangeKind::Direct }
}

/// A blocked connection gets no answer until the alarm ends, which may need this guard to consume.
async fn unless_blocked(
    connection: &dyn Connection,
    ask: impl Future<Output = lapin::Result<()>>,
) -> lapin::Result<()> {
    let blocked = async {
        while !connection.is_blocked() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    tokio::select! {
        biased;
        answer = ask => answer,
        () = blocked => Ok(()),
    }
}
