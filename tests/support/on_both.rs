/// Makes two tests of each scenario: on the fake, with tokio's clock as `PAUSED` says, and on RabbitMQ.
macro_rules! on_both {
    ($($scenario:ident,)*) => {
        mod fake {
            $(#[tokio::test]
            async fn $scenario() {
                if crate::PAUSED {
                    tokio::time::pause();
                }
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
