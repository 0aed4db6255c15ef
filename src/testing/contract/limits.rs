//! Where the broker steps in: counters, time-outs, expiry, length limits and refusals.

use super::*;

contract! {
    async fn a_look_keeps_the_order_and_raises_the_counters_of_its_version(world) {
        let queue = world.queue("seen", "quorum", &[]).await;
        world.fill(&queue, "abc").await;
        for requeue in [Requeue::Nack, Requeue::Close, Requeue::Nack] {
            world.look(&queue, 3, requeue).await;
            world.expect(&queue, 3, 0).await;
        }
        let mut reader = world.read(&queue, 3).await;
        let first = reader.next().await;
        assert_eq!((first.redelivered, counters(&first)), (true, world.counters(3, 1)));
        assert_eq!(reader.bodies(2).await, "bc");
    }

    async fn a_quorum_queue_has_a_default_delivery_limit_of_20_since_version_4(world) {
        let queue = world.queue("limited", "quorum", &[]).await;
        world.fill(&queue, "a").await;
        for look in 1..=21 {
            world.look(&queue, 1, Requeue::Close).await;
            world.expect(&queue, (look < 21 || world.version == Version::V3_13).into(), 0).await;
        }
    }

    async fn a_consumer_time_out_closes_the_channel_or_on_4_3_cancels_and_takes_one_message_back(world) {
        let queue = world.queue("slow", "quorum", &[("x-consumer-timeout", 1000.into())]).await;
        world.fill(&queue, "a").await;
        let mut slow = world.read(&queue, 1).await;
        let held = slow.next().await;
        match slow.item().await {
            None => assert!(world.version == Version::V4_3 && slow.channel.is_open()),
            Some(end) => {
                assert!(end.unwrap_err().to_string().contains("Timeout value used: 1000 ms"));
                assert!(world.version != Version::V4_3 && !slow.channel.is_open());
            }
        }
        let mut other = world.read(&queue, 1).await;
        let again = other.next().await;
        assert_eq!((again.redelivered, counters(&again)), (true, world.counters(1, 0)));
        other.channel.close().await;
        if world.version == Version::V4_3 {
            // A late ack does not remove the message, and revives the consumer, whose deliveries lapin never shows.
            world.expect(&queue, 1, 1).await;
            slow.channel.ack(held.receipt, false);
            world.expect(&queue, 0, 1).await;
            slow.channel.barrier().await.unwrap();
            world.close(slow, &queue, 1).await;
        }
    }

    async fn a_standby_takes_over_from_a_consumer_that_timed_out(world) {
        let arguments = [("x-consumer-timeout", 1000.into()), ("x-single-active-consumer", true.into())];
        let queue = world.queue("slow", "quorum", &arguments).await;
        let (mut active, mut standby) = (world.read(&queue, 1).await, world.read(&queue, 2).await);
        world.fill(&queue, "ab").await;
        assert_eq!(active.bodies(1).await, "a");
        assert_eq!(standby.bodies(2).await, "ab");
    }

    async fn a_time_out_after_a_get_closes_the_channel(world) {
        let queue = world.queue("slow", "quorum", &[("x-consumer-timeout", 1000.into())]).await;
        world.fill(&queue, "a").await;
        // Only a consumer hears why its channel was closed.
        let mut witness = world.read(&world.queue("empty", "quorum", &[]).await, 1).await;
        witness.channel.get(&queue).await.unwrap().unwrap();
        let error = witness.item().await.unwrap().unwrap_err().to_string();
        let millis = if world.version == Version::V4_3 { -1 } else { 1000 };
        assert!(error.contains(&format!("Timeout value used: {millis} ms")), "{error}");
        assert_eq!(counters(&world.read(&queue, 1).await.next().await), world.counters(1, 0));
    }

    async fn a_time_out_is_for_classic_queues_only_before_4_3_and_a_consumers_own_only_since(world) {
        let (limit, channel) = ([("x-consumer-timeout", AMQPValue::from(1000))], world.channel().await);
        let mut reader = if world.version == Version::V4_3 {
            let classic = world.queue("classic", "classic", &[]).await;
            assert!(world.channel().await.consume(&classic, 1, table(limit.clone())).await.is_err());
            let queue = world.queue("slow", "quorum", &[]).await;
            Reader { deliveries: channel.consume(&queue, 1, table(limit)).await.unwrap(), channel }
        } else {
            let queue = world.queue("slow", "classic", &limit).await;
            let sooner = table([("x-consumer-timeout", 1.into())]);
            Reader { deliveries: channel.consume(&queue, 1, sooner).await.unwrap(), channel }
        };
        world.fill(&world.name("slow"), "a").await;
        reader.next().await;
        match reader.item().await {
            Some(end) => assert!(end.unwrap_err().to_string().contains("Timeout value used: 1000 ms")),
            None => assert_eq!(world.version, Version::V4_3),
        }
    }

    async fn a_messages_own_expiration_holds_on_any_queue_but_only_at_its_head(world) {
        for kind in KINDS {
            let dead = world.bound_queue(&format!("dead-{kind}")).await;
            let queue = world.queue(kind, kind, &dead_letters_to(&dead, ("", 0.into()))[..2]).await;
            let brief = BasicProperties::default().with_expiration("100".into()).with_app_id("shop".into());
            let brief = |body| Envelope { properties: brief.clone(), ..envelope("", &queue, body) };
            world.send(&[brief(b'a'), envelope("", &queue, b'b'), brief(b'c')]).await;
            let mut reader = world.read(&dead, 2).await;
            let properties = reader.next().await.envelope.properties;
            assert_eq!(properties.tables(DEATH).next().unwrap().text("original-expiration"), Some("100"));
            assert_eq!((properties.expiration(), properties.app_id()), (&None, &Some("shop".into())));
            assert_eq!(properties.text("x-first-death-queue"), Some(&*queue));
            tokio::time::sleep(Duration::from_millis(200)).await;
            world.expect(&queue, 2, 0).await;
            assert_eq!(world.read(&queue, 2).await.bodies(1).await, "b");
            assert_eq!(reader.bodies(1).await, "c", "{kind}");
        }
    }

    async fn a_full_queue_dead_letters_its_oldest_message_or_refuses_the_newest(world) {
        for (kind, room) in [("quorum", 3), ("classic", 2)] {
            let (dead, limit) = (world.bound_queue(&format!("dead-{kind}")).await, ("x-max-length", AMQPValue::from(2)));
            let [exchange, key, _, reject, limit] = dead_letters_to(&dead, limit);
            let queue = world.queue(&format!("dropping-{kind}"), kind, &[exchange, key, limit.clone()]).await;
            world.fill(&queue, "abc").await;
            assert_eq!(deaths(&world.read(&dead, 1).await.next().await), [(&*queue, "maxlen", 1)]);
            assert_eq!(world.read(&queue, 2).await.bodies(2).await, "bc");

            let (queue, channel) = (world.queue(kind, kind, &[reject, limit]).await, world.channel().await);
            for _ in 0..room {
                world.fill(&queue, "a").await;
            }
            let refused = async || matches!(channel.publish(&[envelope("", &queue, b'b')]).await[0], Err(Refusal::Nacked));
            assert!(refused().await, "{kind}");
            assert!(channel.is_open());
        }
    }

    async fn a_published_x_death_makes_only_3_13_see_a_cycle(world) {
        let back = world.bound_queue("back").await;
        let [exchange, key, _, _, ttl] = dead_letters_to(&back, ("x-message-ttl", 50.into()));
        let delay = world.queue("delay", "classic", &[exchange, key, ttl]).await;
        let death = table([("queue", text(&back)), ("reason", text("expired")), ("count", 1_i64.into()),
            ("exchange", text("")), ("time", AMQPValue::Timestamp(1)),
            ("routing-keys", AMQPValue::FieldArray(vec![text("in")].into()))]);
        let headers = table([(DEATH, AMQPValue::FieldArray(vec![AMQPValue::FieldTable(death)].into()))]);
        let properties = BasicProperties::default().with_headers(headers);
        world.send(&[Envelope { properties, ..envelope("", &delay, b'a') }, envelope("", &delay, b'b')]).await;
        let first = world.read(&back, 1).await.bodies(1).await;
        assert_eq!(first, if world.version == Version::V3_13 { "b" } else { "a" });
    }

    async fn a_trial_publish_stores_nothing_and_fails_on_an_internal_exchange_or_another_users_id(world) {
        let (name, internal) = (world.bound_queue("bound").await, world.name("internal"));
        let channel = world.channel().await;
        channel.declare(&Object::Binding { queue: name.clone(), exchange: name.clone(), key: "".into() }).await.unwrap();
        channel.declare_internal_exchange(&internal, None).await.unwrap();
        channel.try_publish(&name, Some(&channel.login())).await.unwrap();
        assert_eq!(reply_code(&world.channel().await.try_publish(&internal, None).await.unwrap_err()), Some(403));
        let refusal = world.channel().await.try_publish(&name, Some("another")).await.unwrap_err();
        assert_eq!(authenticated_user(&refusal), Some(channel.login()));
        world.fill(&name, "a").await;
        world.expect(&name, 1, 0).await;
    }

    async fn only_a_stream_takes_an_offset_and_it_takes_no_consumer_without_one(world) {
        for kind in ["quorum", "classic", "stream"] {
            let queue = world.queue(kind, kind, &[]).await;
            for offset in [Some(("x-stream-offset", text("next"))), None] {
                let fits = offset.is_some() == (kind == "stream");
                match world.channel().await.consume(&queue, 1, table(offset)).await {
                    Ok(_) => assert!(fits, "{kind}"),
                    Err(error) => assert!(!fits && error.to_string().contains(&format!("rabbit_{kind}_queue")), "{error}"),
                }
            }
        }
    }
}
