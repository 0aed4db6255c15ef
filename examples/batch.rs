//! Inserts readings into SQLite, up to 500 in a transaction. One that breaks the table's constraint, or is no reading
//! at all, is found and quarantined, and the rest of its batch is stored.
//!
//! ```sh
//! AMQP_URL=amqp://localhost QUEUE=readings DATABASE=readings.db cargo run --example batch
//! ```
//!
//! A reading is `{"id": 1, "percent": 40}`.

use std::env;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Context;
use lapin_poison_guard::{Class, Message, PoisonGuard, Rules, batch};
use rusqlite::{Connection, ErrorCode};

const SCHEMA: &str =
    "CREATE TABLE IF NOT EXISTS readings (id INTEGER PRIMARY KEY, percent INTEGER CHECK (percent BETWEEN 0 AND 100))";

#[derive(serde::Deserialize)]
struct Reading {
    id: i64,
    percent: i64,
}

/// A failure rolls the whole call back, so the guard can try its halves.
fn insert(database: &mut Connection, messages: &[Message]) -> anyhow::Result<()> {
    let transaction = database.transaction()?;
    for message in messages {
        let reading: Reading = message.json()?;
        // A message can be delivered twice. `OR IGNORE` would hide a broken constraint too.
        let row = "INSERT INTO readings VALUES (?, ?) ON CONFLICT (id) DO NOTHING";
        transaction.execute(row, (reading.id, reading.percent))?;
    }
    transaction.commit()?;
    println!("stored {}", messages.len());
    Ok(())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let setting = |name| env::var(name).with_context(|| format!("set {name}"));
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();

    let database = Connection::open(setting("DATABASE")?)?;
    database.execute_batch(SCHEMA)?;
    let database = Arc::new(Mutex::new(database));
    let handler = async move |messages: Vec<Message>| {
        let insert = move || insert(&mut database.lock().expect("nothing panics under this lock"), &messages);
        tokio::task::spawn_blocking(insert).await?
    };
    let is = |code| move |error: &rusqlite::Error| error.sqlite_error_code() == Some(code);
    let rules = Rules::new()
        .when(is(ErrorCode::ConstraintViolation), Class::NonRetryable)
        .when(is(ErrorCode::DatabaseBusy), Class::Transient);

    PoisonGuard::new(batch(handler).size(500).wait(Duration::from_millis(50)))
        .classifier(rules)
        .shutdown_on(async { _ = tokio::signal::ctrl_c().await })
        .consume(&setting("AMQP_URL")?, &setting("QUEUE")?)
        .await?;
    Ok(())
}
