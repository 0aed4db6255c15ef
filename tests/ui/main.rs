//! The web page: over HTTP on the fake and on RabbitMQ, as a program, and in Chromium.

#![cfg(all(feature = "cli", unix))]

#[macro_use]
#[path = "../support/on_both.rs"]
mod on_both;

mod access;
mod browser;
mod changing;
mod chromium;
mod program;
#[allow(dead_code, reason = "these tests use a part")]
#[path = "../survival/proxy.rs"]
mod proxy;
mod reading;
mod site;
#[path = "../support/mod.rs"]
mod support;
#[path = "../dlq/world.rs"]
mod world;

/// These tests wait for sockets, and a paused clock would skip ahead meanwhile.
const PAUSED: bool = false;
