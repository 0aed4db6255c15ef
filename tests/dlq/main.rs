//! The `dlq` module and the `poison-guard` CLI. Most scenarios run on the fake and on RabbitMQ alike.

#[macro_use]
#[path = "../support/on_both.rs"]
mod on_both;

mod changing;
#[cfg(all(feature = "cli", unix))]
mod cli;
mod editing;
mod expired;
mod files;
mod foreign;
mod guarded;
mod looking;
#[cfg(all(feature = "cli", unix))]
mod management;
#[cfg(all(feature = "cli", unix))]
mod program;
#[cfg(all(feature = "cli", unix))]
mod provisioned;
mod refusing;
mod senders;
mod stored;
#[path = "../support/mod.rs"]
mod support;
mod trail;
#[path = "../support/unparsable.rs"]
mod unparsable;
mod world;

const PAUSED: bool = true;
