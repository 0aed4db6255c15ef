use std::fmt;

/// Why the guard could not start, or had to stop. A handler's errors never appear here.
///
/// No message is lost to one of these: what the guard had not acked stays with the broker.
#[derive(Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting cannot work.
    #[error("invalid setting: {0}")]
    Setting(String),

    /// No connection could be opened.
    #[error("cannot connect to {broker}: {advice}")]
    Connect {
        /// The broker's address, user and vhost, without the password.
        broker: String,
        /// What to check.
        advice: &'static str,
        /// What lapin reported.
        source: lapin::Error,
    },

    /// The broker refused to declare, find or open a queue or an exchange.
    #[error("cannot use {object}: {advice}")]
    Topology {
        /// The queue, exchange or binding.
        object: String,
        /// What to change.
        advice: String,
        /// What the broker said.
        source: Box<lapin::Error>,
    },

    /// The connection or channel was lost. [`consume`](crate::PoisonGuard::consume) recovers from this by itself.
    #[error("the connection or channel was lost; the broker will redeliver what was not acked")]
    Disconnected(#[from] lapin::Error),

    /// The broker ended the consumer.
    #[error("the consumer of {queue:?} was cancelled: the queue was deleted, or the broker or the program ended it")]
    Cancelled {
        /// The work queue.
        queue: String,
    },

    /// lapin could not parse a delivery, and closed the connection.
    #[error(
        "a message in {queue:?} has a property that lapin cannot parse, such as a binary correlation id, and will \
         close the connection each time it is delivered; use `consume` in place of `wrap`, which quarantines it"
    )]
    Unparsable {
        /// The work queue.
        queue: String,
        /// What lapin reported.
        source: lapin::Error,
    },

    /// The broker did not take a copy, so the original was not acked.
    #[error("the copy for {destination} was not stored, so the original was not acked: {reason}")]
    Refused {
        /// Where the copy was going.
        destination: String,
        /// What the broker did.
        reason: String,
    },
}

/// The message and its source, since this is the form that `main` and `unwrap` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // lapin's errors quote their own sources.
        write!(f, "{self}")?;
        std::error::Error::source(self).map_or(Ok(()), |source| write!(f, " ({source})"))
    }
}
