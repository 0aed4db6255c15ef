//! A batch consumer with poison among its messages.

use std::sync::{Arc, Mutex};

use lapin_poison_guard::{Message, PoisonGuard, batch};

use crate::everywhere;
use crate::support::{header, wait_until};

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_batch_consumer_stores_each_healthy_message_once_and_quarantines_the_others() {
    everywhere(async |rig, mode| {
        for number in 0..300 {
            rig.publish(if number % 100 == 7 { "junk".into() } else { number.to_string() }).await;
        }
        let stored = Arc::new(Mutex::new(Vec::new()));
        let table = stored.clone();
        let insert = move |messages: Vec<Message>| async move {
            table.lock().unwrap().push(messages.iter().map(Message::json).collect::<Result<Vec<u32>, _>>()?);
            anyhow::Ok(())
        };
        let running = rig.start(mode, PoisonGuard::new(batch(insert).size(50)));
        rig.wait_for_depth(&rig.dlq(), 3).await;
        wait_until("all are stored", async || stored.lock().unwrap().concat().len() >= 297).await;
        running.stop().await;

        let mut rows = stored.lock().unwrap().concat();
        rows.sort_unstable();
        assert_eq!(rows, Vec::from_iter((0..300).filter(|number| number % 100 != 7)));
        assert!(stored.lock().unwrap().iter().any(|rows| rows.len() > 20));
        for copy in rig.drain(&rig.dlq()).await {
            assert_eq!((&copy.data[..], header(&copy.properties, "dlq-attempts").unwrap()), (&b"junk"[..], "1".into()));
        }
    })
    .await;
}
