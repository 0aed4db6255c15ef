//! Where each library writes why a message failed.

use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable};

use super::parse_time;
use super::text::LATEST;
use crate::header::{self, Headers, Lookup};

/// The header names of one library. An empty name is one that it does not write, and `/` steps into a table.
#[derive(Debug)]
pub(super) struct Writer {
    pub name: &'static str,
    pub class: &'static str,
    pub reason: &'static str,
    pub queue: &'static str,
    pub exchange: &'static str,
    pub routing_key: &'static str,
    pub time: &'static str,
    /// The header, and what to add to it to get attempts: some libraries count only the retries.
    pub attempts: (&'static str, u64),
    /// Other counters, which would deny a replay its fresh attempts.
    counters: &'static [&'static str],
}

const NONE: Writer = Writer {
    name: "",
    class: "",
    reason: "",
    queue: "",
    exchange: "",
    routing_key: "",
    time: "",
    attempts: ("", 0),
    counters: &[],
};

/// The first whose class or reason is present wrote the message.
static WRITERS: [Writer; 7] = [
    Writer {
        name: "guard",
        class: header::EXCEPTION_CLASS,
        reason: header::FAILURE_REASON,
        queue: header::ORIGINAL_QUEUE,
        time: header::LAST_FAILURE_AT,
        attempts: (header::ATTEMPTS, 0),
        ..NONE
    },
    Writer {
        name: "nservicebus",
        class: "NServiceBus.ExceptionInfo.ExceptionType",
        reason: "NServiceBus.ExceptionInfo.Message",
        queue: "NServiceBus.FailedQ",
        time: "NServiceBus.TimeOfFailure",
        // It takes this off before it moves a message to the error queue, so the attempts are not known.
        counters: &["NServiceBus.Retries"],
        ..NONE
    },
    Writer {
        name: "masstransit",
        class: "MT-Fault-ExceptionType",
        reason: "MT-Fault-Message",
        queue: "MT-Fault-InputAddress",
        time: "MT-Fault-Timestamp",
        attempts: ("MT-Fault-RetryCount", 1),
        counters: &["MT-Redelivery-Count"],
        ..NONE
    },
    Writer {
        name: "spring",
        class: "x-exception-stacktrace",
        reason: "x-exception-message",
        exchange: "x-original-exchange",
        routing_key: "x-original-routingKey",
        ..NONE
    },
    Writer { name: "rebus", reason: "rbs2-error-details", queue: "rbs2-source-queue", ..NONE },
    Writer {
        name: "wolverine",
        class: "exception-type",
        reason: "exception-message",
        queue: "original-destination",
        time: "failed-at",
        attempts: ("attempts", 0),
        ..NONE
    },
    Writer {
        name: "rascal",
        reason: "rascal/error/message",
        queue: "rascal/originalQueue",
        exchange: "rascal/originalExchange",
        routing_key: "rascal/originalRoutingKey",
        counters: &["rascal"],
        ..NONE
    },
];

/// The fields of an `x-death` entry.
static BROKER: Writer = Writer {
    name: "rabbitmq",
    reason: "reason",
    queue: "queue",
    exchange: "exchange",
    routing_key: "routing-keys",
    time: "time",
    attempts: ("count", 0),
    ..NONE
};

/// What one writer left in a table.
#[derive(Clone, Copy)]
pub(super) struct Report<'a> {
    pub writer: &'static Writer,
    table: &'a FieldTable,
}

impl<'a> Report<'a> {
    pub fn of_library(properties: &'a BasicProperties) -> Option<Self> {
        let table = properties.headers().as_ref()?;
        let mut reports = WRITERS.iter().map(|writer| Self { writer, table });
        reports.find(|report| report.find(report.writer.class).or_else(|| report.find(report.writer.reason)).is_some())
    }

    /// The latest death, but for expiries if there are others: those are mostly stays in delay queues.
    pub fn of_broker(properties: &'a BasicProperties) -> Option<Self> {
        let deaths = || properties.tables(header::DEATH).chain(properties.tables(header::ORIGINAL_DEATHS));
        let latest = if properties.value(header::DEATH).is_some() { header::DEATH } else { header::ORIGINAL_DEATHS };
        let failure = properties.tables(latest).find(|death| death.text("reason") != Some("expired"));
        Some(Self { writer: &BROKER, table: failure.or_else(|| deaths().next())? })
    }

    /// The table that has the last step of `path`, and that step.
    fn find(&self, path: &'static str) -> Option<(&'a FieldTable, &'static str)> {
        let (mut table, mut name) = (self.table, path);
        while let Some((outer, rest)) = name.split_once('/') {
            (table, name) = (table.value(outer)?.as_field_table()?, rest);
        }
        (!name.is_empty() && table.contains_key(name)).then_some((table, name))
    }

    pub fn text(&self, field: fn(&Writer) -> &'static str) -> Option<&'a str> {
        let (table, name) = self.find(field(self.writer))?;
        match table.value(name)? {
            AMQPValue::FieldArray(keys) => str::from_utf8(keys.as_slice().first()?.as_long_string()?.as_bytes()).ok(),
            _ => table.text(name),
        }
    }

    pub fn class(&self) -> Option<&'a str> {
        let class = self.text(|writer| writer.class)?;
        if self.writer.name != "spring" {
            return Some(class);
        }
        // It is a stack trace. Its first line is nearly always Spring's own wrapper around the listener's exception.
        let wrapped = class.split_once("\nCaused by: ").filter(|_| class.starts_with("org.springframework."));
        wrapped.map_or(class, |(_, cause)| cause).split([':', '\r', '\n']).next()
    }

    pub fn queue(&self) -> Option<&'a str> {
        let address = self.text(|writer| writer.queue)?;
        match self.writer.name {
            "masstransit" => address.split('?').next()?.rsplit('/').next(),
            // The other form names an exchange, which may feed many queues.
            "wolverine" => address.strip_prefix("rabbitmq://queue/"),
            _ => Some(address),
        }
        .filter(|queue| !queue.is_empty())
    }

    pub fn time(&self) -> Option<u64> {
        let (table, name) = self.find(self.writer.time)?;
        let per_second = if self.writer.name == "wolverine" { 1000 } else { 1 };
        let counted = table.count(name).map(|time| time / per_second);
        counted.or_else(|| parse_time(table.text(name)?)).filter(|time| *time <= LATEST)
    }

    pub fn attempts(&self) -> Option<u64> {
        let (table, name) = self.find(self.writer.attempts.0)?;
        Some(table.count(name)?.saturating_add(self.writer.attempts.1))
    }
}

impl Writer {
    /// Takes off the record of the failure, so that the library sees a new message.
    pub fn erase(&self, headers: &mut Headers) {
        let names = [self.class, self.reason, self.queue, self.time, self.attempts.0];
        for name in names.iter().chain(self.counters).filter(|name| !name.is_empty()) {
            headers.remove(name);
        }
    }
}
