//! Links the span of each attempt to the producer's trace.

use std::collections::HashMap;

use lapin_poison_guard::Message;
use opentelemetry::Context;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::TraceContextExt;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tracing_opentelemetry::OpenTelemetrySpanExt;

/// Call this first in the handler.
pub fn link_to_producer(message: &Message) {
    let header = |name: &str| Some((name.to_owned(), message.header(name)?.to_owned()));
    let headers: HashMap<_, _> = ["traceparent", "tracestate"].into_iter().filter_map(header).collect();
    let producer = TraceContextPropagator::new().extract_with_context(&Context::new(), &headers);
    tracing::Span::current().add_link(producer.span().span_context().clone());
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use lapin_poison_guard::PoisonGuard;
    use lapin_poison_guard::lapin::BasicProperties;
    use lapin_poison_guard::lapin::types::{AMQPValue, FieldTable};
    use lapin_poison_guard::testing::FakeBroker;
    use opentelemetry::KeyValue;
    use opentelemetry::trace::{SpanKind, Status, TracerProvider};
    use opentelemetry_sdk::error::OTelSdkResult;
    use opentelemetry_sdk::trace::{SdkTracerProvider, SpanData, SpanExporter};
    use tracing_subscriber::layer::SubscriberExt;

    use super::*;

    #[derive(Debug)]
    struct Exporter(mpsc::Sender<SpanData>);

    impl SpanExporter for Exporter {
        async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
            batch.into_iter().for_each(|span| _ = self.0.send(span));
            Ok(())
        }
    }

    #[tokio::test]
    async fn each_attempt_is_exported_as_a_consumer_span_that_links_to_the_producer() {
        const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
        let (sender, spans) = mpsc::channel();
        let provider = SdkTracerProvider::builder().with_simple_exporter(Exporter(sender)).build();
        let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("test"));
        let _installed = tracing::subscriber::set_default(tracing_subscriber::registry().with(layer));
        let mut headers = FieldTable::default();
        headers.insert("traceparent".into(), AMQPValue::LongString(format!("00-{TRACE}-00f067aa0ba902b7-01").into()));
        let broker = FakeBroker::new();
        broker.publish_with("orders", "order.created", BasicProperties::default().with_headers(headers), "hello");
        let handler = async |message: Message| {
            link_to_producer(&message);
            if message.attempt() == 1 { Err(std::io::Error::from(std::io::ErrorKind::TimedOut)) } else { Ok(()) }
        };

        broker.run_until_idle(PoisonGuard::new(handler), "orders").await.unwrap();

        let spans: Vec<_> = spans.try_iter().filter(|span| span.name == "process orders").collect();
        let [failed, handled] = &spans[..] else { panic!("{spans:#?}") };
        assert_eq!([&failed.status, &handled.status], [&Status::error(""), &Status::Unset]);
        assert!(failed.attributes.contains(&KeyValue::new("error.type", "io::TimedOut")));
        for span in &spans {
            assert_eq!(span.span_kind, SpanKind::Consumer);
            assert_eq!(span.links[0].span_context.trace_id().to_string(), TRACE);
            for attribute in [
                KeyValue::new("messaging.destination.name", "order.created:orders"),
                KeyValue::new("messaging.destination.template", "orders"),
                KeyValue::new("messaging.message.body.size", 5),
            ] {
                assert!(span.attributes.contains(&attribute), "{attribute:?} is not in {:?}", span.attributes);
            }
        }
    }
}
