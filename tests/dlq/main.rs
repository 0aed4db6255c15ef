//! The `dlq` module and the `poison-guard` CLI. Most scenarios run on the fake and on RabbitMQ alike.

/// Makes two tests of each scenario.
macro_rules! on_both {
    ($($scenario:ident,)*) => {
        mod fake {
            $(#[tokio::test(start_paused = true)]
            async fn $scenario() {
                super::$scenario(crate::world::World::fake()).await;
            })*
        }

        mod rabbitmq {
            $(#[tokio::test]
            #[ignore = "needs RabbitMQ: run scripts/test"]
            async fn $scenario() {
                super::$scenario(crate::world::World::real().await).await;
            })*
        }
    };
}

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
