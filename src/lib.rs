//! Makes a RabbitMQ consumer safe from poison messages.
//!
//! 1. **Nothing is lost.** A delivery is acked only after its handler succeeded, or the broker confirmed a copy and
//!    did not return it, or you chose to drop. Delivery is at least once.
//! 2. **Nothing loops.** Each message ends after a bounded number of attempts, even one that kills the process.
//! 3. **No healthy message is blamed** for a neighbour's crash or for a deploy.
//! 4. **A quarantined message explains itself**, and its body is the original bytes.
//!
//! ```no_run
//! use lapin_poison_guard::{Message, PoisonGuard, Quarantine, ResultExt, RetryPolicy, json};
//! use std::time::Duration;
//!
//! async fn handle(path: String, _: Message) -> anyhow::Result<()> {
//!     tokio::fs::remove_file(path).await.transient()?;
//!     Ok(())
//! }
//!
//! # async fn run() -> Result<(), lapin_poison_guard::Error> {
//! let summary = PoisonGuard::new(json(handle))
//!     .retry(RetryPolicy::new().max_attempts(3).delays([Duration::from_secs(5)]))
//!     .quarantine(Quarantine::new().consumer_version(env!("CARGO_PKG_VERSION")))
//!     .concurrency(8)
//!     .shutdown_on(async { _ = tokio::signal::ctrl_c().await })
//!     .consume("amqp://localhost", "clean-ups")
//!     .await?;
//! # Ok(()) }
//! ```
//!
//! **The [`manual`] goes task by task.** Start with [adopting the guard](manual::adopting).
//!
//! [`PoisonGuard`] runs a [`Handler`], of single messages or of a [`batch()`]. A [`Classifier`] judges each error, a
//! [`RetryPolicy`] counts attempts and delays retries, and a [`Quarantine`] takes what is left. A [`Control`] tells
//! the guard's status and pauses it. [`testing`] has a fake broker for your unit tests, and [`dlq`] inspects and
//! replays what was quarantined.
//!
//! # Features
//! None is on by default.
//!
//! | Feature | Adds |
//! |---|---|
//! | `metrics` | counters, gauges and histograms, through the `metrics` facade |
//! | `ui` | a web page for dead letters, as an axum `Router` |
//! | `management` | `dlq::Management`: the overview of a vhost, and checks of its policies |
//! | `diff` | `dlq::Entry::diff`, for previews of edits |
//! | `cli` | the `poison-guard` command |
//! | `rustls--ring`, `rustls-native-certs`, `native-tls` and lapin's other TLS features | `amqps://` |

mod batch;
mod body;
mod broker;
mod copy;
pub mod dlq;
mod endpoint;
mod error;
mod failure;
mod guard;
mod handler;
mod header;
#[cfg(doc)]
pub mod manual;
mod message;
mod note;
mod observe;
mod policy;
mod process;
mod quarantine;
mod repair;
mod sealed;
pub mod testing;
mod topology;
#[cfg(feature = "ui")]
pub mod ui;

pub use lapin;

pub use batch::{Batch, BatchOutput, batch};
pub use endpoint::Endpoint;
pub use error::Error;
pub use failure::{
    Cause, Class, Classifier, DecodeError, Failure, HandlerError, IntoClassifier, Marked, ResultExt, Rules,
};
pub use guard::{OnPoison, PoisonGuard};
pub use handler::{Decoding, Handler, decode, decode_message, json};
pub use message::Message;
pub use observe::{Control, Event, Outcome, State, Status, Summary};
pub use policy::RetryPolicy;
pub use quarantine::{BoundQuarantine, Quarantine};

// The unit tests share the integration tests' helpers, which name this crate as its users do.
#[cfg(test)]
extern crate self as lapin_poison_guard;
#[cfg(test)]
#[path = "../tests/support/mod.rs"]
mod support;
