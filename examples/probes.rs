//! Runs a guard on each of two queues, serves Kubernetes probes for them, and stops both on one SIGTERM.
//!
//! ```sh
//! AMQP_URL=amqp://localhost LISTEN=0.0.0.0:8080 cargo run --example probes -- orders invoices
//! ```
//!
//! Point `readinessProbe` at `/ready` and `livenessProbe` at `/live`. Both answer with each guard's status, whose last
//! error can name the broker and its user, so keep the port inside the cluster.

use std::collections::BTreeMap;
use std::env;

use anyhow::{Context, bail};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::{Router, extract, routing::get};
use lapin_poison_guard::{Control, Message, PoisonGuard, State, Status};
use tokio_util::sync::CancellationToken;

type Controls = [(String, Control); 2];

async fn handle(message: Message) -> anyhow::Result<()> {
    println!("handled {} bytes from {}", message.body().len(), message.routing_key());
    Ok(())
}

async fn ready(extract::State(controls): extract::State<Controls>) -> impl IntoResponse {
    answer(&controls, Status::is_ready)
}

/// A restart does not help while the broker is away, so only a guard that has ended fails this.
async fn live(extract::State(controls): extract::State<Controls>) -> impl IntoResponse {
    answer(&controls, |status| status.state != State::Stopped)
}

fn answer(controls: &Controls, passes: fn(&Status) -> bool) -> impl IntoResponse + use<> {
    let statuses = BTreeMap::from_iter(controls.iter().map(|(queue, control)| (queue, control.status())));
    let code = if statuses.values().all(passes) { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    (code, [(header::CONTENT_TYPE, "application/json")], serde_json::json!(statuses).to_string())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let setting = |name| env::var(name).with_context(|| format!("set {name}"));
    let (url, queues) = (setting("AMQP_URL")?, Vec::from_iter(env::args().skip(1)));
    let [first, second] = &queues[..] else { bail!("name two queues") };
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();

    let stop = CancellationToken::new();
    tokio::spawn(cancel_on_signal(stop.clone())?);
    let guard = || PoisonGuard::new(handle).shutdown_on(stop.clone().cancelled_owned());
    let (one, other) = (guard(), guard());

    let controls = [(first.clone(), one.control()), (second.clone(), other.control())];
    let probes = Router::new().route("/ready", get(ready)).route("/live", get(live)).with_state(controls);
    let listener = tokio::net::TcpListener::bind(setting("LISTEN")?).await?;
    println!("probes on {}", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, probes).into_future());

    // If one guard fails, the other is shut down. `try_join!` would drop it, which the broker sees as a crash.
    let run = async |guard: PoisonGuard<_>, queue| {
        let _stops_the_other = stop.clone().drop_guard();
        guard.consume(&url, queue).await
    };
    let (one, other) = tokio::join!(run(one, first), run(other, second));
    println!("{} and {} handled", one?.handled, other?.handled);
    Ok(())
}

fn cancel_on_signal(stop: CancellationToken) -> std::io::Result<impl Future<Output = ()>> {
    #[cfg(unix)]
    let mut signal = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
    #[cfg(windows)]
    let mut signal = tokio::signal::windows::ctrl_close()?;
    Ok(async move {
        tokio::select! {
            _ = signal.recv() => {}
            _ = tokio::signal::ctrl_c() => {}
        }
        stop.cancel();
    })
}
