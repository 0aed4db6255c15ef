//! The command line.

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use clap::builder::NonEmptyStringValueParser as Text;
use clap::{Args, Parser, Subcommand};
use humantime::parse_duration;
use lapin_poison_guard::dlq::{AuditStorage, Error, Filter, Layout, parse_moment};
use lapin_poison_guard::{Class, Quarantine, RetryPolicy};

/// Looks into RabbitMQ dead-letter queues, and replays, edits or discards their messages.
#[derive(Parser)]
#[command(
    name = "poison-guard",
    version,
    after_help = "Exit codes: 0 done, 1 failed or declined, 2 bad usage, 3 done in part.\n\
                  For `check`: 0 ok, 1 warning, 2 critical, 3 unknown."
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub global: Global,
}

#[derive(Args)]
#[command(next_help_heading = "General")]
pub struct Global {
    /// The broker, as `amqp://user:password@host:port/vhost` or with amqps
    #[arg(long, global = true, env = "AMQP_URL", hide_env_values = true)]
    pub url: Option<String>,
    /// Its management API, as `http://user:password@host:15672` or with https; with no user, that of --url
    #[arg(long, global = true, value_name = "URL", env = "RABBITMQ_MANAGEMENT_URL", hide_env_values = true)]
    pub management_url: Option<String>,
    /// A PEM file of certificate authorities to trust, beside the system's
    #[arg(long, global = true, value_name = "FILE")]
    pub ca_file: Option<PathBuf>,
    /// Print JSON Lines
    #[arg(long, global = true)]
    pub json: bool,
    /// Look at a queue although each look may use up one delivery of its delivery limit
    #[arg(long, global = true)]
    pub risk_delivery_limit: bool,
    /// What to declare a new audit trail as
    #[arg(long, global = true, value_name = "TYPE", env = "POISON_GUARD_AUDIT_IN", default_value = "stream")]
    pub audit_in: AuditStorage,
}

#[derive(Subcommand)]
pub enum Command {
    /// List each guarded queue and each dead-letter queue of the vhost, worst first
    Overview,
    /// Group the messages by class, cause and version, and chart their arrival
    Stats(Look),
    /// List the messages, one on each line
    List(Look),
    /// Show one message whole
    Show {
        /// The dead-letter queue
        dlq: String,
        /// The message's id, as `list` shows it, or its start
        id: String,
    },
    /// Send messages back to the queue that they failed in, with fresh attempts
    Replay(ReplayArgs),
    /// Change bodies and headers: many with --exec or --set-header, or one body in $VISUAL or $EDITOR
    Edit(EditArgs),
    /// Remove messages for good
    Discard {
        /// The dead-letter queue
        dlq: String,
        /// Select what failed longer ago than this, such as 30d
        #[arg(long, value_name = "AGE", value_parser = ago, conflicts_with_all = ["until", "all"])]
        older_than: Option<u64>,
        #[command(flatten)]
        selection: Selection,
        #[command(flatten)]
        consent: Consent,
    },
    /// Write messages as JSON Lines
    Export {
        #[command(flatten)]
        look: Look,
        /// A new file to write [default: standard output]
        #[arg(help_heading = None::<&str>)]
        file: Option<PathBuf>,
    },
    /// Add the messages of an export, or of the management API's "get messages", to a dead-letter queue
    Import {
        /// The dead-letter queue, which is declared if it is missing
        dlq: String,
        /// The export, or - for standard input
        #[arg(default_value = "-")]
        file: PathBuf,
        #[command(flatten)]
        selection: Selection,
        #[command(flatten)]
        consent: Consent,
    },
    /// Move the messages of another dead-letter queue into one of the guard's, where looking is harmless
    Adopt {
        /// The queue to empty
        queue: String,
        /// The guard's dead-letter queue, which is declared if it is missing [default: QUEUE.dlq]
        #[arg(long, value_name = "DLQ")]
        into: Option<String>,
        #[command(flatten)]
        selection: Selection,
        #[command(flatten)]
        consent: Consent,
    },
    /// Show who changed what, when and why
    Audit {
        /// Print the body that this message had before its first edit; with --json, all of the message
        #[arg(long, value_name = "ID", conflicts_with = "Filters")]
        original: Option<String>,
        #[command(flatten)]
        look: Look,
    },
    /// List the keys of an ordered queue that wait for a message in this dead-letter queue
    Parked(Look),
    /// Let a parked key go on when the message that it waits for is gone
    Release {
        /// The work queue
        queue: String,
        /// The key, or * for a blocked queue
        #[arg(long)]
        key: String,
        /// The guard's `name_prefix`
        #[arg(long, value_name = "PREFIX")]
        name_prefix: Option<String>,
        #[command(flatten)]
        consent: Consent,
    },
    /// Verify the guard's queues and report depths; with --management-url, its policies and bindings too
    Check {
        /// Warn if the dead-letter queue has more messages than this
        #[arg(long, value_name = "N", default_value_t = 0)]
        max_depth: u32,
        #[command(flatten)]
        guard: Guard,
    },
    /// Set the policies that keep a guard's queues, or a dead-letter queue, from losing messages
    Protect {
        #[command(flatten)]
        guard: Guard,
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
        /// Show what would be done, and change nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// Serve a web page for dead letters, and print its link
    Ui(crate::ui::Args),
    /// Print a script that completes this command's arguments in a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Print a script that provisions the guard's queues, policies and permissions; with --json, the definitions
    Topology {
        /// The virtual host
        #[arg(long, default_value = "/")]
        vhost: String,
        #[command(flatten)]
        guard: Guard,
    },
}

#[derive(Args)]
pub struct Look {
    /// The dead-letter queue
    pub dlq: String,
    #[command(flatten)]
    pub filters: Filters,
}

#[derive(Args)]
pub struct ReplayArgs {
    /// The dead-letter queue
    pub dlq: String,
    /// Send at most this many messages a second
    #[arg(long, value_name = "N")]
    pub rate: Option<NonZeroU32>,
    /// Send this many first, and stop if they come back
    #[arg(long, value_name = "N")]
    pub canary: Option<NonZeroU32>,
    /// How long to watch the canaries; allow for the consumer's retries
    #[arg(long, value_name = "TIME", default_value = "15s", value_parser = parse_duration, requires = "canary")]
    pub watch: Duration,
    /// Send to this queue, as is needed for messages that do not name theirs
    #[arg(long, value_name = "QUEUE", value_parser = Text::new())]
    pub to: Option<String>,
    #[command(flatten)]
    pub selection: Selection,
    #[command(flatten)]
    pub consent: Consent,
}

#[derive(Args)]
pub struct EditArgs {
    /// The dead-letter queue
    pub dlq: String,
    /// One message's id, as `list` shows it, or its start
    #[arg(conflicts_with_all = ["all", "Filters"])]
    pub id: Option<String>,
    /// Take that message's new body from this file, or - for standard input
    #[arg(long, requires = "id", conflicts_with = "exec")]
    pub file: Option<PathBuf>,
    /// Run this shell command for each message, with the body on its standard input and the new one on its output
    #[arg(long, value_name = "COMMAND", value_parser = Text::new())]
    pub exec: Option<String>,
    /// How long the command may take for one message
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = parse_duration, requires = "exec")]
    pub timeout: Duration,
    /// Set a header; a number or a boolean keeps its type
    #[arg(long, value_name = "NAME=VALUE", value_parser = assignment)]
    pub set_header: Vec<(String, String)>,
    /// Remove a header
    #[arg(long, value_name = "NAME")]
    pub remove_header: Vec<String>,
    /// Take the bytes as they are, even if they are empty, or not JSON as the old body was
    #[arg(long)]
    pub raw: bool,
    #[command(flatten)]
    pub selection: Selection,
    #[command(flatten)]
    pub consent: Consent,
}

#[derive(Args)]
#[command(next_help_heading = "Changes")]
pub struct Consent {
    /// Do not ask
    #[arg(long, short)]
    pub yes: bool,
    /// Show what would be done, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// The reason, for the audit trail
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    pub why: String,
}

#[derive(Args)]
pub struct Selection {
    /// Select every message
    #[arg(long, conflicts_with = "Filters")]
    pub all: bool,
    #[command(flatten)]
    pub filters: Filters,
}

// An empty text is refused: it is what an unset shell variable leaves, and would select everything.
#[derive(Args)]
#[command(next_help_heading = "Filters (a message must meet all)")]
pub struct Filters {
    /// Any of these ids; the start of one will do
    #[arg(long = "id", value_name = "ID", value_delimiter = ',', value_parser = Text::new())]
    pub ids: Vec<String>,
    /// This name of an error, as in the header dlq-exception-class
    #[arg(long, value_parser = Text::new())]
    class: Option<String>,
    /// This cause, such as exhausted, non-retryable, panic or crash
    #[arg(long, value_parser = Text::new())]
    cause: Option<String>,
    /// This classification: transient, non-retryable or unknown
    #[arg(long)]
    classification: Option<Class>,
    /// Failed in this version of the consumer
    #[arg(long, value_name = "VERSION", value_parser = Text::new())]
    consumer_version: Option<String>,
    /// Failed at this time or later: an age (2h), a UTC time (2026-03-01 14:30) or RFC 3339
    #[arg(long, value_name = "TIME", value_parser = moment)]
    since: Option<u64>,
    /// Failed before this time
    #[arg(long, value_name = "TIME", value_parser = moment)]
    until: Option<u64>,
    /// Failed in this queue
    #[arg(long, value_name = "QUEUE", value_parser = Text::new())]
    from_queue: Option<String>,
    /// First published with this routing key
    #[arg(long, value_name = "KEY")]
    routing_key: Option<String>,
    /// This correlation id
    #[arg(long, value_name = "ID", value_parser = Text::new())]
    correlation_id: Option<String>,
    /// This message id, as the publisher set it
    #[arg(long, value_name = "ID", value_parser = Text::new())]
    message_id: Option<String>,
    /// This `type` property
    #[arg(long = "type", value_name = "TYPE", value_parser = Text::new())]
    message_type: Option<String>,
    /// Was replayed fewer than N times, so that no message is replayed more than N times in all
    #[arg(long, value_name = "N")]
    max_replays: Option<u64>,
    /// Was never edited
    #[arg(long)]
    unedited: bool,
    /// Has this header
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = Text::new())]
    header: Vec<String>,
    /// Has this text in the failure's reason
    #[arg(long, value_name = "TEXT", value_parser = Text::new())]
    reason: Option<String>,
    /// Has this text in the body
    #[arg(long, value_name = "TEXT", value_parser = Text::new())]
    body: Option<String>,
    /// Only the first N that match
    #[arg(long, value_name = "N")]
    limit: Option<u64>,
}

impl Filters {
    pub fn filter(self) -> Result<Filter, Error> {
        let header = |text: &String| match text.split_once('=') {
            Some((name, value)) => (name.into(), Some(value.into())),
            None => (text.clone(), None),
        };
        let mut filter = Filter::default().unedited(self.unedited);
        filter.error_name = self.class;
        filter.classification = self.classification;
        filter.cause = self.cause.as_deref().map(Into::into);
        filter.consumer_version = self.consumer_version;
        (filter.since, filter.until) = (self.since, self.until);
        (filter.queue, filter.routing_key) = (self.from_queue, self.routing_key);
        (filter.correlation_id, filter.message_id) = (self.correlation_id, self.message_id);
        filter.message_type = self.message_type;
        filter.headers = self.header.iter().map(header).collect();
        (filter.reason, filter.body) = (self.reason, self.body);
        (filter.max_replays, filter.limit) = (self.max_replays, self.limit);
        self.ids.iter().try_for_each(|id| filter.add_id(id))?;
        Ok(filter)
    }
}

#[derive(Args)]
pub struct Guard {
    /// The work queue
    pub queue: String,
    /// The guard's retry delays, or 0s for none [default: 1s,5s,1m,10m]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_duration)]
    delays: Option<Vec<Duration>>,
    /// The guard's `name_prefix`
    #[arg(long, value_name = "PREFIX")]
    name_prefix: Option<String>,
    /// The guard keeps order
    #[arg(long)]
    ordered: bool,
    /// The guard quarantines to this exchange of yours
    #[arg(long, value_name = "EXCHANGE")]
    dlx: Option<String>,
    /// The routing key for --dlx
    #[arg(long, value_name = "KEY", requires = "dlx")]
    dlx_routing_key: Option<String>,
    /// The guard drops and counts, and has no dead-letter queue
    #[arg(long, conflicts_with = "dlx")]
    drop_and_count: bool,
}

impl Guard {
    /// The layout, with the settings that were given.
    pub fn adjust(&self, mut layout: Layout) -> Layout {
        if let Some(prefix) = &self.name_prefix {
            layout = layout.name_prefix(prefix);
        }
        if self.ordered {
            layout = layout.ordered(true);
        }
        if let Some(delays) = self.delays.clone() {
            layout = layout.retry(&RetryPolicy::new().delays(delays));
        }
        let quarantine = match &self.dlx {
            Some(exchange) => {
                self.dlx_routing_key.iter().fold(Quarantine::new().exchange(exchange), Quarantine::routing_key)
            }
            None if self.drop_and_count => Quarantine::drop_and_count(),
            None => return layout,
        };
        layout.quarantine(&quarantine).expect("clap refuses the options that conflict")
    }
}

fn ago(text: &str) -> Result<u64, humantime::DurationError> {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    Ok(now.saturating_sub(parse_duration(text)?).as_secs())
}

fn moment(text: &str) -> Result<u64, &'static str> {
    parse_moment(text).ok_or("expected an age such as 2h, or a time such as 2026-03-01 14:30")
}

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("expected NAME=VALUE")
}
