use super::Uuid;
use crate::broker::{ACCESS_REFUSED, reply_code};

/// Why an operation was refused, or stopped. No message is lost to one of these.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting cannot work, or the broker cannot be reached.
    #[error(transparent)]
    Guard(#[from] crate::Error),

    /// The broker ended the channel or the connection.
    #[error("the broker ended the operation: {0}")]
    Broker(lapin::Error),

    /// The broker's user lacks a permission.
    #[error("the user lacks a permission: {0}")]
    Denied(lapin::Error),

    /// The queue does not exist.
    #[error("there is no queue {0:?}; check the name and the vhost")]
    NoQueue(String),

    /// Looking at the queue might destroy its messages. See [`Dlq::adopt`](super::Dlq::adopt).
    #[error(
        "{0:?} is not known to be one of the guard's DLQs; if it has a delivery limit (20 by default on RabbitMQ 4), \
         each look uses up one delivery, and the last one destroys the messages"
    )]
    UnknownLimit(String),

    /// The management API shows that a look would harm the queue.
    #[error("{queue:?} cannot be looked at safely: {harm}")]
    HarmfulLook {
        /// The queue.
        queue: String,
        /// Which setting does what.
        harm: String,
    },

    /// The management API could not be used.
    #[error("cannot use the management API at {api}: {problem}")]
    Management {
        /// Its address, without the user and the password.
        api: String,
        /// What went wrong.
        problem: String,
    },

    /// A guard consumes the queue, and would count a look as a crash of each message.
    #[error("{0:?} is a guard's work queue; name its dead-letter queue, which is \"{0}.dlq\" by default")]
    WorkQueue(String),

    /// The queue is one of a guard's, and its messages are still to be handled.
    #[error("{queue:?} holds messages that a guard has yet to handle; name its dead-letter queue, {dlq:?}")]
    NotDeadLetters {
        /// The queue that was named.
        queue: String,
        /// The one that was probably meant.
        dlq: String,
    },

    /// Another of a guard's queues was named, where its work queue is meant.
    #[error("{queue:?} is not a work queue; name the one that its guard consumes, which is {prefix:?} by default")]
    NotWorkQueue {
        /// The queue that was named.
        queue: String,
        /// The prefix of the guard's names.
        prefix: String,
    },

    /// The queue has a consumer and is not one of the guard's DLQs, so its messages may be healthy.
    #[error(
        "{0:?} has a consumer, so it may be a work queue; name its dead-letter queue (a guard's is \
         \"<name_prefix>.dlq\"), or try again when the other reader has finished"
    )]
    Consumed(String),

    /// A look put the messages back, and they did not appear.
    #[error(
        "the messages of {0:?} were not back after the look: a `delayed-retry` policy hides them for a while, and \
         until then the queue seems empty; or else a `message-ttl` or `delivery-limit` policy has removed them"
    )]
    Vanished(String),

    /// The start of an id fits more than one message.
    #[error("{prefix:?} starts more than one id, such as {ids:?}; give more of it")]
    Ambiguous {
        /// What was given.
        prefix: String,
        /// Some of the ids that it starts.
        ids: Vec<Uuid>,
    },

    /// The audit trail could not be declared. On a host with no streams, see [`Dlq::audit_in`](super::Dlq::audit_in).
    #[error("cannot declare the audit trail, so nothing was changed")]
    NoTrail(#[source] Box<Error>),

    /// The audit trail did not answer in time.
    #[error("the audit trail {0:?} did not answer in time, so it could not be read to its end; try again")]
    SlowTrail(String),

    /// No message has this id.
    #[error("no message with id {0} was found; it was replayed, edited or discarded, or another reader holds it")]
    NoMessage(Uuid),

    /// Selected messages have no queue to go back to.
    #[error("{0}")]
    NoRoute(String),

    /// The broker did not take a copy, so the original stays where it was.
    #[error("{0}")]
    Refused(String),

    /// A part of an import is not a message.
    #[error("line {line}: {problem}")]
    Line {
        /// Where it starts, counted from 1.
        line: u64,
        /// What is wrong with it.
        problem: String,
    },

    /// An export could not be written, or an import read.
    #[error(transparent)]
    Io(#[from] std::io::Error),

    /// A change failed part of the way through.
    #[error("stopped after {changed} messages")]
    Interrupted {
        /// How many messages were changed before.
        changed: u64,
        /// What went wrong.
        source: Box<Error>,
    },
}

impl Error {
    pub(super) fn after(self, changed: u64) -> Self {
        if changed == 0 { self } else { Self::Interrupted { changed, source: self.into() } }
    }
}

impl From<lapin::Error> for Error {
    fn from(error: lapin::Error) -> Self {
        if reply_code(&error) == Some(ACCESS_REFUSED) { Self::Denied(error) } else { Self::Broker(error) }
    }
}
