//! Finds out what a queue is, and refuses those that a look or a change would harm.

use super::reader::wait_for_other_readers;
use super::{Dlq, Error, names};
use crate::broker::{PRECONDITION_FAILED, reply_code};
use crate::header::Headers;
use crate::topology;

/// What a look does to a queue.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    /// A DLQ as the guard declares it: a quorum queue with no delivery limit.
    Guards,
    /// Another queue that has no delivery limit.
    Unlimited,
    /// It may have a delivery limit.
    Unknown,
}

/// The broker's types of queue, as far as they matter here.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Type {
    Classic,
    Stream,
    Other,
}

impl Dlq {
    /// Fails unless the queue can be read to its end and put back.
    pub(super) async fn permit_look(&self, queue: &str) -> Result<Kind, Error> {
        match self.permit_taking(queue).await? {
            (_, Some(harm)) if !self.risk_delivery_limit => Err(Error::HarmfulLook { queue: queue.into(), harm }),
            (Kind::Unknown, None) if !self.risk_delivery_limit => Err(Error::UnknownLimit(queue.into())),
            (kind, _) => Ok(kind),
        }
    }

    /// Fails if the queue's messages are not dead, but still to be handled. It also tells how a look is known to harm.
    pub(super) async fn permit_taking(&self, queue: &str) -> Result<(Kind, Option<String>), Error> {
        let judged: Option<Result<Kind, String>> = None;
        // It goes first, as it knows the name of the DLQ that was meant.
        #[cfg(feature = "management")]
        let judged = match &self.management {
            Some(management) if super::check_name(queue).is_ok() => management.judge_look(queue).await?,
            _ => judged,
        };
        self.refuse_work_queue(queue).await?;
        let kind = self.kind(queue).await?;
        if kind != Kind::Guards && !self.risk_delivery_limit {
            let channel = self.connection.channel().await?;
            if wait_for_other_readers(&*channel, queue).await?.consumers > 0 {
                return Err(Error::Consumed(queue.into()));
            }
        }
        Ok(match judged {
            Some(Ok(judged)) if kind == Kind::Unknown => (judged, None),
            judged => (kind, judged.and_then(Result::err)),
        })
    }

    /// Fails for each of a guard's queues but its DLQ.
    pub(super) async fn refuse_work_queue(&self, queue: &str) -> Result<(), Error> {
        self.refuse_waiting(queue).await?;
        if self.has_guard(queue).await {
            return Err(Error::WorkQueue(queue.into()));
        }
        if self.has_exchange(&topology::marker(queue)).await.unwrap_or(false) {
            let prefix = self.marked_prefix(queue).await.unwrap_or("<name_prefix>".into());
            return Err(Error::NotDeadLetters { queue: queue.into(), dlq: names::dlq(&prefix) });
        }
        Ok(())
    }

    /// AMQP shows an exchange's argument only in the refusal of another, and only to a user who may declare it.
    async fn marked_prefix(&self, queue: &str) -> Option<String> {
        let channel = self.connection.channel().await.ok()?;
        let refusal = channel.declare_internal_exchange(&topology::marker(queue), None).await.err()?.to_string();
        let (exchange, _) = refusal.split_once("but current is the value '")?.1.split_once("' of type")?;
        Some(exchange.strip_suffix(&names::exchange(""))?.into())
    }

    /// Fails for a guard's delay queues, its suspects and its parked messages.
    pub(super) async fn refuse_waiting(&self, queue: &str) -> Result<(), Error> {
        let Some(prefix) = names::prefix_of_waiting(queue) else { return Ok(()) };
        match self.has_exchange(&names::exchange(prefix)).await {
            Ok(false) => Ok(()),
            // A user who may not ask goes by the name.
            Ok(true) | Err(Error::Denied(_)) => {
                Err(Error::NotDeadLetters { queue: queue.into(), dlq: names::dlq(prefix) })
            }
            Err(error) => Err(error),
        }
    }

    /// Fails for a guard's other queues, where its work queue is meant.
    pub(super) async fn refuse_as_work_queue(&self, queue: &str) -> Result<(), Error> {
        let Some((prefix, _)) = names::parse_queue(queue) else { return Ok(()) };
        if self.has_guard(prefix).await && !self.has_guard(queue).await {
            return Err(Error::NotWorkQueue { queue: queue.into(), prefix: prefix.into() });
        }
        Ok(())
    }

    /// A user who may not ask for the exchange can still look at another library's DLQ.
    pub(super) async fn has_guard(&self, prefix: &str) -> bool {
        self.has_exchange(&names::exchange(prefix)).await.unwrap_or(false)
    }

    /// AMQP cannot ask for a queue's arguments, but a quorum queue can be declared again only with the same ones.
    pub(super) async fn kind(&self, queue: &str) -> Result<Kind, Error> {
        self.depth(queue).await?;
        let current = topology::dlq(queue);
        for dlq in [Some(current.clone()), topology::format_1(&current)].into_iter().flatten() {
            match self.declare(&dlq).await? {
                Some(true) => return Ok(Kind::Guards),
                Some(false) => {}
                // A user who may not declare goes by the exchange that only the guard's DLQs have.
                None if self.has_exchange(&topology::inlet(queue)).await.unwrap_or(false) => return Ok(Kind::Guards),
                None => break,
            }
        }
        match self.queue_type(queue).await? {
            Type::Classic => Ok(Kind::Unlimited),
            Type::Stream => Err(Error::Refused(format!("{queue:?} is a stream, from which no message can be removed"))),
            Type::Other => Ok(Kind::Unknown),
        }
    }

    /// Asks for what only a stream has, since the refusal names the type, and no message is delivered. Declaring
    /// proves nothing: a broker with relaxed checks lets a quorum queue be declared again as a classic one.
    pub(super) async fn queue_type(&self, queue: &str) -> Result<Type, Error> {
        let channel = self.connection.channel().await?;
        let offset = Headers::default().set_text("x-stream-offset", "next").take();
        let result = channel.consume(queue, 1, offset).await;
        channel.close().await;
        match result {
            Ok(_deliveries) => Ok(Type::Stream),
            Err(error) if reply_code(&error) != Some(PRECONDITION_FAILED) => Err(error.into()),
            Err(error) if error.to_string().ends_with("of queue type rabbit_classic_queue") => Ok(Type::Classic),
            Err(_) => Ok(Type::Other),
        }
    }
}
