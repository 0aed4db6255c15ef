//! The guard: state machines that do no I/O, and one driver that does. docs/architecture.md has the map.
//!
//! `decide` says what becomes of any message. A failing one goes from `driver` to `worker`, `decide`, `republish`
//! and `outbox`, and is then acked by way of `acks`.

mod acks;
mod backlog;
mod builder;
mod consume;
mod consumer_timeout;
mod decide;
mod driver;
mod isolation;
mod job;
mod link;
mod monitor;
mod order;
mod outbox;
mod pool;
mod republish;
mod run;
mod scheduler;
mod settings;
mod shutdown;
mod split;
mod strikes;
mod worker;
mod wrap;

pub use builder::PoisonGuard;
pub use settings::OnPoison;
