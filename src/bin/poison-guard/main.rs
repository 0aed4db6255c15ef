//! The `poison-guard` command: a thin layer over [`lapin_poison_guard::dlq`].

mod args;
mod change;
mod edit;
mod exec;
mod guard;
mod look;
mod print;
mod ui;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use lapin_poison_guard::Endpoint;
use lapin_poison_guard::dlq::{self, Dlq, Error, Management, printable_lines, without_passwords};
use lapin_poison_guard::lapin::tcp::OwnedTLSConfig;
use tokio_util::sync::CancellationToken;

use args::{Cli, Command, Global};

/// lapin allocates each header on one thread, and it is freed on another, which system allocators are slow at.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

type Result<T = Exit> = std::result::Result<T, Box<dyn std::error::Error>>;

#[derive(Clone, Copy)]
enum Exit {
    Done = 0,
    Failed = 1,
    Usage = 2,
    Partial = 3,
}

/// What every command shares.
struct Session {
    global: Global,
    /// Draws only on a terminal.
    bar: ProgressBar,
    dlq: std::cell::OnceCell<Dlq>,
    /// Ends a change early.
    stop: CancellationToken,
}

// A worker keeps the connection alive while this thread waits for a person.
#[tokio::main(worker_threads = 1)]
async fn main() -> ExitCode {
    let Cli { command, global } = Cli::try_parse().unwrap_or_else(|error| {
        // clap quotes what it does not expect, which may be a URL in the wrong place.
        if error.use_stderr() {
            let _closed = write!(io::stderr(), "{}", without_passwords(&error.to_string()));
            std::process::exit(Exit::Usage as i32);
        }
        error.exit()
    });
    let style = ProgressStyle::with_template("{msg} {wide_bar} {human_pos}/{human_len}").expect("it is well formed");
    let bar = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
    let mut session = Session { global, bar, dlq: Default::default(), stop: CancellationToken::new() };
    // To a monitor, 3 is "unknown".
    let failed = if matches!(command, Command::Check { .. }) { Exit::Partial } else { Exit::Failed };
    let exit = match session.run(command).await {
        Ok(exit) => exit,
        Err(error) if error.downcast_ref().is_some_and(|e: &io::Error| e.kind() == io::ErrorKind::BrokenPipe) => {
            Exit::Done
        }
        Err(error) => {
            session.tell(&without_passwords(&format!("error: {}", explain(&*error))));
            failed
        }
    };
    if let Some(dlq) = session.dlq.take() {
        dlq.close().await;
    }
    ExitCode::from(exit as u8)
}

impl Session {
    async fn run(&self, command: Command) -> Result {
        match command {
            Command::Stats(look) => self.stats(look).await,
            Command::List(look) => self.list(look).await,
            Command::Show { dlq, id } => self.show(&dlq, &id).await,
            Command::Export { look, file } => self.export(look, file).await,
            Command::Audit { look, original: None } => self.audit(look).await,
            Command::Audit { look, original: Some(id) } => self.original(&look.dlq, &id).await,
            Command::Parked(look) => self.parked(look).await,
            Command::Check { guard, max_depth } => self.check(&guard, max_depth).await,
            Command::Ui(args) => self.ui(args).await,
            Command::Overview => self.overview().await,
            Command::Protect { guard, yes, dry_run } => {
                self.protect(&guard, &args::Consent { yes, dry_run, why: String::new() }).await
            }
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "poison-guard", &mut script);
                Ok(self.out().write_all(&script).map(|()| Exit::Done)?)
            }
            Command::Topology { guard, vhost } => self.topology(&guard, &vhost),
            Command::Replay(args) => self.replay(args).await,
            Command::Edit(args) => self.edit(args).await,
            Command::Discard { dlq, older_than, selection, consent } => {
                self.discard(&dlq, older_than, selection, &consent).await
            }
            Command::Import { dlq, file, selection, consent } => self.import(&dlq, &file, selection, &consent).await,
            Command::Adopt { queue, into, selection, consent } => {
                self.adopt(&queue, &into.unwrap_or_else(|| format!("{queue}.dlq")), selection, &consent).await
            }
            Command::Release { queue, key, name_prefix, consent } => {
                self.release(&queue, name_prefix.as_ref().unwrap_or(&queue), &key, &consent).await
            }
        }
    }

    fn endpoint(&self) -> Result<Endpoint> {
        let url = self.global.url.as_ref().ok_or("name the broker with --url or AMQP_URL")?;
        Ok(Endpoint::new(url).tls(OwnedTLSConfig { identity: None, cert_chain: self.authorities()? }))
    }

    fn management(&self) -> Result<Option<Management>> {
        let Some(url) = self.global.management_url.as_ref().filter(|url| !url.is_empty()) else { return Ok(None) };
        Ok(Some(Management::new(url, self.global.url.as_deref(), self.authorities()?.as_deref())?))
    }

    fn authorities(&self) -> Result<Option<String>> {
        let read = |path| std::fs::read_to_string(path).map_err(|error| format!("cannot read {path:?}: {error}"));
        Ok(self.global.ca_file.as_ref().map(read).transpose()?)
    }

    async fn connect(&self, name: &str) -> Result<&Dlq> {
        let management = self.management()?;
        let mut dlq = Dlq::connect(self.endpoint()?, name).await?.operator(operator()).stop_on(self.stop.clone());
        dlq = dlq.risk_delivery_limit(self.global.risk_delivery_limit).audit_in(self.global.audit_in);
        dlq = management.into_iter().fold(dlq, Dlq::management);
        let bar = self.bar.clone();
        dlq = dlq.on_unmatched(move |unmatched| {
            bar.finish_and_clear();
            let _closed = writeln!(io::stderr(), "note: {}", dlq::printable(&unmatched.to_string()));
        });
        let bar = self.bar.clone();
        dlq = dlq.on_progress(move |work, done, total| {
            if bar.is_finished() {
                bar.reset();
            }
            bar.update(|state| {
                state.set_len(total);
                state.set_pos(done);
            });
            bar.set_message(print::lowercase(work));
        });
        Ok(self.dlq.get_or_init(|| dlq))
    }

    /// Where results go.
    fn out(&self) -> io::Stdout {
        self.bar.finish_and_clear();
        io::stdout()
    }

    /// Says something to the person, apart from the results.
    fn tell(&self, text: &str) {
        self.bar.finish_and_clear();
        let _closed = writeln!(io::stderr(), "{}", printable_lines(text));
    }
}

/// Who runs this, for the audit trail.
fn operator() -> String {
    let login = ["USER", "USERNAME"].into_iter().find_map(|name| std::env::var(name).ok());
    format!("{}{}", login.map(|login| login + "@").unwrap_or_default(), gethostname::gethostname().display())
}

/// The error, its sources, and what to do about it.
fn explain(error: &(dyn std::error::Error + 'static)) -> String {
    let text = dlq::explain(error);
    match error.downcast_ref().and_then(fix) {
        Some(fix) => format!("{text}\n{fix}"),
        None => text,
    }
}

fn fix(error: &Error) -> Option<&'static str> {
    Some(match error {
        Error::UnknownLimit(_) => {
            "Move them to a safe queue with `poison-guard adopt <queue> --all`, or pass --risk-delivery-limit."
        }
        Error::HarmfulLook { .. } => {
            "Lift that with `poison-guard protect <queue>`, move them with `adopt <queue> --all`, or pass --risk-delivery-limit."
        }
        Error::Vanished(_) => "With --management-url, `poison-guard check` names the policy, and `protect` lifts it.",
        Error::Consumed(_) => "If it is a DLQ with a consumer of its own, pass --risk-delivery-limit.",
        Error::NoTrail(_) => "If this host does not support streams, pass --audit-in queue.",
        Error::Denied(_) => "`poison-guard topology <queue>` prints the permissions that each kind of user needs.",
        Error::NoRoute(_) => "To replay, name a queue with --to, or leave such messages out with --from-queue.",
        Error::Line { .. } => "Nothing was imported. Mend or delete that line.",
        Error::Broker(_) => "Nothing was lost. Run the command again when the cause is gone.",
        Error::Interrupted { source, .. } => return fix(source),
        _ => return None,
    })
}
