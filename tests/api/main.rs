//! The library as a user meets it, on the fake broker.

mod batches;
mod classes;
mod control;
mod crashes;
mod decoding;
mod fake;
mod logs;
mod names;
mod settling;
mod shapes;
mod user_code;
mod waiting;

use std::fmt::Debug;
use std::io;

use lapin_poison_guard::testing::{Failed, FakeBroker, Report};
use lapin_poison_guard::{HandlerError, Marked, Message, PoisonGuard};

#[derive(Debug, thiserror::Error)]
enum AppError {
    #[error("product {0} is sold out")]
    OutOfStock(u32),
    #[error("customer {id} is unknown")]
    NoCustomer { id: u32 },
    #[error("the shop is closed")]
    Closed,
    #[error("the database failed")]
    Database(#[source] io::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Marked(#[from] Marked),
}

fn refused() -> io::Error {
    io::ErrorKind::ConnectionRefused.into()
}

fn with_messages(bodies: &[&str]) -> FakeBroker {
    let broker = FakeBroker::new();
    bodies.iter().for_each(|body| broker.publish("orders", *body));
    broker
}

async fn run<E: Debug + Send + 'static>(guard: PoisonGuard<E>, bodies: &[&str]) -> Report {
    with_messages(bodies).run_until_idle(guard, "orders").await.unwrap()
}

/// A guard whose handler always fails with what `error` makes.
fn failing<Kind, E: HandlerError<Kind>>(error: fn() -> E) -> PoisonGuard<E> {
    PoisonGuard::new(async move |_: Message| Err(error()))
}

/// The last attempt of a message that `guard` quarantines.
async fn last_attempt<E: Debug + Send + 'static>(guard: PoisonGuard<E>) -> Failed {
    run(guard, &["{}"]).await.quarantined.remove(0)
}
