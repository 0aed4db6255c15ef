//! What set-up finds on a real broker.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;

use super::{DeadLetters, Destination, Start, Topology, format_1};
use crate::Endpoint;
use crate::broker::{Connection, authenticated_user};
use crate::support::{Rig, unique, url};

async fn scene() -> (Rig, Topology, Arc<dyn Connection>) {
    let rig = Rig::at(&url(), &unique("topology")).await;
    let topology = Topology { delays: vec![Duration::from_secs(1)], ..Topology::new(&rig.queue) };
    (rig, topology, Endpoint::from(&url()).connect().await.unwrap())
}

async fn lost(topology: &Topology, connection: &dyn Connection) -> Vec<String> {
    topology.start(connection, Start::Consume { publisher: connection }).await.unwrap().lost
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_deleted_queue_is_reported_once_and_a_new_one_never() {
    let (rig, mut topology, connection) = scene().await;
    assert!(join_all([(); 3].map(|()| lost(&topology, &*connection))).await.iter().all(Vec::is_empty));
    topology.delays.push(Duration::from_secs(5));
    topology.ordered = true;
    assert_eq!(lost(&topology, &*connection).await, [""; 0]);

    let deleted = [rig.dlq(), rig.name("retry.5s")];
    for running in [false, true] {
        for queue in &deleted {
            rig.channel.queue_delete(queue.as_str().into(), Default::default()).await.unwrap();
        }
        let found = match running {
            true => topology.restore(&*connection, &topology.objects()).await.unwrap().lost,
            false => lost(&topology, &*connection).await,
        };
        assert_eq!(found, deleted);
        assert_eq!(lost(&topology, &*connection).await, [""; 0]);
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn queues_of_format_1_are_accepted_by_each_kind_of_set_up() {
    let (rig, topology, connection) = scene().await;
    let channel = connection.channel().await.unwrap();
    for object in [topology.work_queue()].into_iter().chain(topology.objects()) {
        channel.declare(&format_1(&object).unwrap_or(object)).await.unwrap();
    }
    rig.publish_to("", &rig.dlq(), "kept", Default::default()).await;
    let restored = topology.restore(&*connection, &topology.objects_for(Destination::Suspects)).await.unwrap();
    assert!(restored.lost.is_empty() && restored.channel.is_open());
    for start in [Start::Quarantine, Start::Wrap, Start::Again] {
        assert_eq!(topology.start(&*connection, start).await.unwrap().lost, [""; 0]);
    }
    assert_eq!(rig.depth(&rig.dlq()).await, 1);
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn the_users_name_is_confirmed_by_the_broker_or_read_from_its_refusal() {
    let (_rig, topology, connection) = scene().await;
    lost(&topology, &*connection).await;
    let user = Some(url().parse::<lapin::uri::AMQPUri>().unwrap().authority.userinfo.username);
    assert_eq!(topology.user_id(&*connection).await, user);
    for wrong in ["", "it's a token"] {
        let refusal = connection.channel().await.unwrap().try_publish(&topology.guard_exchange(), Some(wrong)).await;
        assert_eq!(authenticated_user(&refusal.unwrap_err()), user);
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn the_quarantine_setting_can_change_between_starts() {
    let (rig, mut topology, connection) = scene().await;
    let users = |key: &str| DeadLetters::Exchange { name: "amq.fanout".into(), routing_key: Some(key.into()) };
    for first in [DeadLetters::Dropped, DeadLetters::Own, users("a")] {
        for setting in [first, DeadLetters::Own, users("b"), DeadLetters::Dropped] {
            topology.dead_letters = setting;
            assert_eq!(lost(&topology, &*connection).await, [""; 0]);
        }
        rig.channel.queue_delete(rig.name("suspects").into(), Default::default()).await.unwrap();
        rig.channel.exchange_delete(rig.name("suspects").into(), Default::default()).await.unwrap();
    }
}
