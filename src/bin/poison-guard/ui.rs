//! `poison-guard ui`: serves the web page.

mod demo;

use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr};

use lapin_poison_guard::ui::{Server, Ui, User};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::{Exit, Result, Session};

#[derive(clap::Args)]
pub struct Args {
    /// The dead-letter queues to show [default: all that the management API shows]
    #[arg(value_name = "DLQ")]
    queues: Vec<String>,
    /// An address and port, or a port on loopback [default: a free port on loopback]
    #[arg(long, value_name = "ADDRESS", value_parser = address)]
    listen: Option<SocketAddr>,
    /// Let whoever has the link replay, edit and discard
    #[arg(long)]
    allow_changes: bool,
    /// Also answer under this host name, beside localhost and IP addresses
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,
    /// Show a made-up incident on a broker in memory, with changes allowed
    #[arg(long, conflicts_with = "queues")]
    demo: bool,
}

fn address(text: &str) -> std::result::Result<SocketAddr, &'static str> {
    let port = text.strip_prefix("localhost:").unwrap_or(text).parse();
    let address = port.map(|port: u16| (Ipv4Addr::LOCALHOST, port).into()).or_else(|_| text.parse());
    address.map_err(|_| "expected an IP address and a port, such as 127.0.0.1:8080, or only a port")
}

impl Session {
    pub async fn ui(&self, args: Args) -> Result {
        let ui = if args.demo { demo::start().await? } else { self.pages(&args)? };
        let address = args.listen.unwrap_or((Ipv4Addr::LOCALHOST, 0).into());
        let listener =
            TcpListener::bind(address).await.map_err(|error| format!("cannot listen on {address}: {error}"))?;
        let user = User::new(if args.demo { "demo".into() } else { crate::operator() });
        let server = Server::new(ui, listener, user)?;
        let server = args.allow_host.iter().fold(server, Server::allow_host);
        let (first, interrupted) = (interrupt()?, CancellationToken::new());
        writeln!(self.out(), "{}", server.link())?;
        self.tell(match (args.demo, args.allow_changes) {
            (true, _) => "This is a demo on a broker in memory. Change what you like. Ctrl-C ends it.",
            (_, true) => "Whoever has this link can read, replay, edit and discard. Ctrl-C ends it.",
            _ => {
                "Whoever has this link can read the messages. It is read-only without --allow-changes. Ctrl-C ends it."
            }
        });
        if !address.ip().is_loopback() {
            self.tell("warning: the link and the messages cross the network unencrypted; prefer an SSH tunnel");
        }
        // A change cannot stop while the broker is silent, so a second signal does not wait for it.
        let second = async {
            first.await;
            let second = interrupt()?;
            interrupted.cancel();
            second.await;
            Err("ended before a change had stopped; nothing is lost, and the audit trail tells how far it got".into())
        };
        tokio::select! {
            result = server.run(interrupted.cancelled()) => Ok(result.map(|()| Exit::Done)?),
            result = second => result,
        }
    }

    fn pages(&self, args: &Args) -> Result<Ui> {
        let ui = Ui::new(self.endpoint()?).allow_changes(args.allow_changes).audit_in(self.global.audit_in);
        let ui = args.queues.iter().fold(ui.risk_delivery_limit(self.global.risk_delivery_limit), Ui::queue);
        match self.management()? {
            Some(management) => Ok(ui.management(management)),
            None if args.queues.is_empty() => {
                Err("name the dead-letter queues to show, or give --management-url to show all".into())
            }
            None => Ok(ui),
        }
    }
}

/// Listens from now on, so that a signal that follows the link at once is not missed.
#[cfg(unix)]
fn interrupt() -> std::io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

#[cfg(not(unix))]
fn interrupt() -> std::io::Result<impl Future<Output = ()>> {
    Ok(async { _ = tokio::signal::ctrl_c().await })
}
