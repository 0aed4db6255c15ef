//! The guard on a real RabbitMQ.

mod acks;
mod alone;
mod bodies;
mod connection;
#[cfg(unix)]
mod examples;
#[path = "../support/log.rs"]
mod log;
mod messages;
mod outcomes;
mod policies;
mod recipes;
mod script;
mod start_up;
#[path = "../support/mod.rs"]
mod support;
mod topology;
#[path = "../support/unparsable.rs"]
mod unparsable;
mod waits;
