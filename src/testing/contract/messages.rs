//! Publishing, delivering, acking and requeueing.

use super::*;

contract! {
    async fn a_quorum_queue_counts_redeliveries_and_a_classic_one_only_flags_them(world) {
        // A count that was published is delivered as it is, until a quorum queue has one of its own.
        for (kind, published, counts) in [
            ("quorum", None, [None, Some(1), Some(2)]),
            ("classic", None, [None; 3]),
            ("quorum", Some(7_i64), [Some(7), Some(1), Some(2)]),
            ("classic", Some(7), [Some(7); 3]),
        ] {
            let queue = world.queue(&format!("{kind}{published:?}"), kind, &[]).await;
            let headers = table(published.map(|count| (DELIVERY_COUNT, count.into())));
            let properties = BasicProperties::default().with_headers(headers);
            world.send(&[Envelope { properties, ..envelope("", &queue, b'a') }]).await;
            for (round, count) in counts.into_iter().enumerate() {
                let mut reader = world.read(&queue, 1).await;
                let Delivery { redelivered, envelope, .. } = reader.next().await;
                assert_eq!((redelivered, envelope.properties.count(DELIVERY_COUNT)), (round > 0, count), "{queue}");
                world.close(reader, &queue, 1).await;
            }
        }
    }

    async fn closing_a_channel_requeues_its_prefetch_in_order_and_ahead_of_the_rest(world) {
        for kind in KINDS {
            // Over 32, past which an Erlang map keeps no order.
            let (queue, bodies) = (world.queue(kind, kind, &[]).await, String::from_iter(('0'..).take(70)));
            world.fill(&queue, &bodies).await;
            let mut reader = world.read(&queue, 64).await;
            assert_eq!(reader.bodies(64).await, bodies[..64]);
            world.expect(&queue, 6, 1).await;
            world.close(reader, &queue, 70).await;
            assert_eq!(world.read(&queue, 70).await.bodies(70).await, bodies, "{kind}");
        }
    }

    async fn a_quorum_queue_puts_a_requeue_behind_earlier_ones_and_a_classic_queue_in_its_place(world) {
        for (kind, order) in [("quorum", "cabde"), ("classic", "abcde")] {
            let queue = world.queue(kind, kind, &[]).await;
            world.fill(&queue, "abcde").await;
            for prefetch in [3, 2] {
                let mut reader = world.read(&queue, prefetch).await;
                reader.bodies(prefetch.into()).await;
                world.close(reader, &queue, 5).await;
            }
            assert_eq!(world.read(&queue, 5).await.bodies(5).await, order);
        }
    }

    async fn a_delivery_limit_allows_one_more_delivery_and_then_dead_letters_or_discards(world) {
        let (dead, limit) = (world.bound_queue("dead").await, ("x-delivery-limit", AMQPValue::from(2)));
        let with_dlx = world.queue("with", "quorum", &dead_letters_to(&dead, limit.clone())).await;
        for queue in [&with_dlx, &world.queue("without", "quorum", &[limit]).await] {
            world.fill(queue, "a").await;
            for left in [1, 1, 0] {
                let mut reader = world.read(queue, 1).await;
                reader.next().await;
                world.close(reader, queue, left).await;
            }
        }
        assert_eq!(deaths(&world.read(&dead, 1).await.next().await), [(&*with_dlx, "delivery_limit", 1)]);
    }

    async fn an_expired_message_arrives_by_the_dead_letter_route_and_without_its_expiration(world) {
        let back = world.bound_queue("back").await;
        for (suffix, ttl, own) in [("short", 200, None), ("long", 600_000, Some("200"))] {
            let delay = world.queue(suffix, "quorum", &dead_letters_to(&back, ("x-message-ttl", ttl.into()))).await;
            let (mut message, sent) = (envelope("", &delay, b'a'), Instant::now());
            message.properties = own.into_iter().fold(message.properties, |all, own| all.with_expiration(own.into()));
            world.send(&[message]).await;

            let mut reader = world.read(&back, 1).await;
            let delivery = reader.next().await;
            let Envelope { exchange, routing_key, properties, .. } = &delivery.envelope;
            assert!(sent.elapsed() >= Duration::from_millis(195) && !delivery.redelivered);
            assert_eq!((exchange.as_str(), routing_key.as_str(), properties.expiration()), (&*back, "in", &None));
            assert_eq!(deaths(&delivery), [(&*delay, "expired", 1)]);
            reader.channel.ack(delivery.receipt, false);
            world.close(reader, &back, 0).await;
        }
    }

    async fn an_unroutable_message_is_returned_and_its_neighbours_are_confirmed(world) {
        let (name, channel) = (world.bound_queue("bound").await, world.channel().await);
        let batch: Vec<_> = (0..60).map(|n| envelope(&name, if n % 3 == 1 { "nowhere" } else { "in" }, n)).collect();
        for (n, verdict) in channel.publish(&batch).await.into_iter().enumerate() {
            assert!(matches!((n % 3, &verdict), (1, Err(Refusal::Returned)) | (0 | 2, Ok(_))), "{n}: {verdict:?}");
        }
        world.expect(&name, 40, 0).await;
        assert!(channel.is_open());
    }

    async fn a_publish_to_a_missing_exchange_closes_the_channel_and_not_the_connection(world) {
        let channel = world.channel().await;
        let verdicts = channel.publish(&[envelope(&world.name("missing"), "in", b'a')]).await;
        assert!(matches!(&verdicts[..], [Err(Refusal::Lost(error))] if is_absent(error)), "{verdicts:?}");
        assert!(!channel.is_open() && world.connection.is_open());
    }

    async fn a_missing_object_and_one_with_other_settings_are_told_apart_and_close_the_channel(world) {
        let (name, missing) = (world.bound_queue("taken").await, world.name("missing"));
        world.bound_queue("taken").await;
        for (object, code) in [
            (Object::Queue { name: name.clone(), arguments: table([("x-queue-type", text("classic"))]) }, 406),
            (Object::Exchange { name: name.clone(), kind: ExchangeKind::Fanout }, 406),
            (Object::Binding { queue: missing.clone(), exchange: name.clone(), key: "in".into() }, 404),
            (Object::Binding { queue: name, exchange: missing.clone(), key: "in".into() }, 404),
        ] {
            let channel = world.channel().await;
            assert_eq!(reply_code(&channel.declare(&object).await.unwrap_err()), Some(code), "{object}");
            assert!(!channel.is_open());
        }
        assert!(is_absent(&world.channel().await.inspect(&missing).await.unwrap_err()));
        assert!(is_absent(&world.channel().await.find_exchange(&missing).await.unwrap_err()));
    }

    async fn a_multiple_ack_covers_the_lower_tags_and_may_pass_over_acked_ones(world) {
        for kind in KINDS {
            let queue = world.queue(kind, kind, &[]).await;
            world.fill(&queue, "abcdef").await;
            let mut reader = world.read(&queue, 6).await;
            reader.bodies(6).await;
            for (tag, multiple) in [(2, false), (5, false), (3, true)] {
                reader.channel.ack(Receipt(tag), multiple);
            }
            reader.channel.barrier().await.unwrap();
            world.close(reader, &queue, 2).await;
            assert_eq!(world.read(&queue, 6).await.bodies(2).await, "df");
        }
    }

    async fn a_second_ack_of_one_tag_closes_the_channel_and_requeues_the_rest(world) {
        for (kind, multiple) in [("quorum", false), ("classic", true)] {
            let queue = world.queue(kind, kind, &[]).await;
            world.fill(&queue, "abc").await;
            let mut reader = world.read(&queue, 3).await;
            reader.bodies(3).await;
            reader.channel.ack(Receipt(1), false);
            reader.channel.ack(Receipt(1), multiple);
            let error = reader.item().await.unwrap().unwrap_err();
            assert!(reply_code(&error) == Some(406) && error.to_string().contains("unknown delivery tag"), "{error}");
            world.expect(&queue, 2, 0).await;
        }
    }

    async fn a_cancel_ends_the_stream_and_requeues_nothing(world) {
        for kind in KINDS {
            let queue = world.queue(kind, kind, &[]).await;
            world.fill(&queue, "abc").await;
            let mut reader = world.read(&queue, 2).await;
            reader.bodies(2).await;
            reader.channel.cancel().await.unwrap();
            assert!(reader.item().await.is_none());
            assert_eq!(reader.channel.inspect(&queue).await.unwrap().ready, 1);
            reader.channel.ack(Receipt(2), true);
            reader.channel.barrier().await.unwrap();
            world.close(reader, &queue, 1).await;
        }
    }

    async fn deleting_a_queue_ends_its_consumer_like_a_cancel(world) {
        for kind in KINDS {
            let queue = world.queue(kind, kind, &[]).await;
            let mut reader = world.read(&queue, 1).await;
            match &world.broker {
                Broker::Fake(fake) => fake.delete(&queue),
                Broker::Real(rig) => _ = rig.channel.queue_delete(queue.into(), Default::default()).await.unwrap(),
            }
            assert!(reader.item().await.is_none() && reader.channel.is_open(), "{kind}");
        }
    }

    async fn a_standby_gets_nothing_until_the_single_active_consumer_closes_and_then_all_in_order(world) {
        // A quorum queue does not count a standby among its consumers.
        for (kind, consumers) in [("quorum", 1), ("classic", 2)] {
            let queue = world.queue(kind, kind, &[("x-single-active-consumer", true.into())]).await;
            let (mut active, mut standby) = (world.read(&queue, 2).await, world.read(&queue, 9).await);
            world.fill(&queue, "abcd").await;
            assert_eq!(active.bodies(2).await, "ab");
            let state = active.channel.inspect(&queue).await.unwrap();
            assert_eq!((state.ready, state.consumers), (2, consumers), "{kind}");
            active.channel.close().await;
            assert_eq!(standby.bodies(4).await, "abcd", "{kind}");
        }
    }

    async fn a_cancelled_consumer_that_holds_a_quorum_message_still_counts_as_a_consumer(world) {
        let queue = world.queue("held", "quorum", &[]).await;
        world.fill(&queue, "a").await;
        let mut reader = world.read(&queue, 1).await;
        let delivery = reader.next().await;
        reader.channel.cancel().await.unwrap();
        assert_eq!(world.channel().await.inspect(&queue).await.unwrap().consumers, 1);
        reader.channel.ack(delivery.receipt, false);
        world.expect(&queue, 0, 0).await;
    }

    async fn a_get_that_holds_a_quorum_message_counts_as_a_consumer_and_as_a_delivery(world) {
        let (queue, channel) = (world.queue("held", "quorum", &[]).await, world.channel().await);
        assert!(channel.get(&queue).await.unwrap().is_none());
        world.fill(&queue, "a").await;
        channel.get(&queue).await.unwrap().unwrap();
        assert_eq!(world.channel().await.inspect(&queue).await.unwrap().consumers, 1);
        channel.close().await;
        world.expect(&queue, 1, 0).await;
        let again = world.channel().await.get(&queue).await.unwrap().unwrap();
        assert_eq!((again.redelivered, again.envelope.properties.count(DELIVERY_COUNT)), (true, Some(1)));
    }
}
