//! The web page: over HTTP on the fake and on RabbitMQ, as a program, and in Chromium.

#![cfg(all(feature = "cli", unix))]

/// Makes two tests of each scenario.
macro_rules! on_both {
    ($($scenario:ident,)*) => {
        mod fake {
            $(#[tokio::test]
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
