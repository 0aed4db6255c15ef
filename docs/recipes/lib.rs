//! Recipes to copy, each with its test, here or in tests/broker/recipes.rs.
//! docs/recipes.md and docs/monitoring.md introduce them.

pub mod database;
pub mod http;
pub mod publish;
pub mod rate_limit;
pub mod rpc;
pub mod trace;
