//! The four promises under crashes, deploys and broken brokers, with real processes on a real RabbitMQ.

#![cfg(unix)]

#[path = "../support/mod.rs"]
mod support;
#[path = "../support/unparsable.rs"]
mod unparsable;

mod consumer;
mod nodes;
mod proxy;
mod scene;

mod broken_broker;
mod broken_path;
mod chaos;
mod connections;
mod crashes;
mod deploys;
mod isolation;
mod outages;
mod unparsable_messages;
