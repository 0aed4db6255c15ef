//! Seeded runs of the real loop on the fake, with faults at each step between a delivery and its ack.
//!
//! Time is paused, so hours pass at once. `SEEDS=10000 cargo test --test simulation` tries more runs.

mod headers;
mod order;
mod outage;
mod promises;
mod replicas;
mod world;
