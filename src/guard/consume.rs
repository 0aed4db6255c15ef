//! A guard on connections of its own, which it restores when they drop.

use std::io::ErrorKind::{InvalidData, Unsupported};
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::driver::Driver;
use super::link::{CLOSING, Consumer};
use super::run::Run;
use crate::broker::{ACCESS_REFUSED, Deliveries, NOT_ALLOWED, reply_code};
use crate::policy::Backoff;
use crate::topology::{Start, is_absent};
use crate::{Endpoint, Error, State};

/// A session that lasted this long was no failed reconnection.
const STABLE: Duration = Duration::from_secs(10);
/// How long a broker may refuse a login that it once took. A node that is starting, or its LDAP server, may do so.
const REFUSED_LOGIN: Duration = Duration::from_secs(60);

pub(super) async fn sessions(run: &mut Run, mut endpoint: Endpoint) -> Result<(), Error> {
    let (context, stop) = (run.context.clone(), run.stop.clone());
    let queue = &context.topology.queue;
    let mut backoff = Backoff::default();
    let (mut started, mut lost) = (false, false);
    let (mut first_try, mut refused_since) = (None, None);
    while run.resumed().await {
        let give_up_at = *first_try.get_or_insert_with(Instant::now) + context.settings.startup_timeout;
        let opened = open(run, &endpoint, started).await;
        let refused = opened.as_ref().is_err_and(is_refused_login);
        refused_since = refused.then(|| refused_since.unwrap_or_else(Instant::now));
        let error = match opened {
            Ok(None) => return Ok(()),
            Ok(Some((consumer, deliveries))) => {
                started = true;
                run.observer.summary().reconnects += u64::from(std::mem::take(&mut lost));
                run.announce();
                let (began, handled) = (Instant::now(), run.observer.summary().handled);
                let result = Driver::run(run, consumer.clone(), deliveries).await;
                let closing = async { tokio::join!(consumer.publisher.close(), consumer.connection.close()) };
                let _blocked = timeout(CLOSING, closing).await;
                if began.elapsed() > STABLE || run.observer.summary().handled > handled {
                    backoff = Backoff::default();
                }
                let Err(error) = result else { continue };
                lost = true;
                error
            }
            Err(error) if !started && (!may_pass(&error) || give_up_at <= Instant::now()) => return Err(error),
            Err(error) if refused_since.is_some_and(|time| time.elapsed() >= REFUSED_LOGIN) => return Err(error),
            Err(Error::Topology { object, source, .. })
                if is_absent(&source) && object == context.topology.work_queue().to_string() =>
            {
                return Err(Error::Cancelled { queue: queue.clone() });
            }
            Err(error) => error,
        };
        run.observer.broker_error(format_args!("{error:?}"));
        run.observer.enter(if started { State::Reconnecting } else { State::Starting });
        let pause = backoff.next(context.process.random());
        tracing::warn!(queue, error = &error as &dyn std::error::Error, ?pause, "connecting again");
        endpoint.rotate();
        stop.run_until_cancelled(sleep(pause)).await;
    }
    Ok(())
}

/// `None` if the guard was told to stop first.
async fn open(run: &mut Run, endpoint: &Endpoint, again: bool) -> Result<Option<(Consumer, Deliveries)>, Error> {
    let context = run.context.clone();
    let set_up = async {
        let host = context.settings.quarantine.host();
        let [connection, publisher] = endpoint.connect_guard(&context.topology.queue, host).await?;
        let start = if again { Start::Again } else { Start::Consume { publisher: &*publisher } };
        let set_up = context.topology.start(&*connection, start).await?;
        let consumer =
            Consumer { connection, publisher, channel: set_up.channel, prefetch: context.settings.prefetch() };
        Ok::<_, Error>((consumer, set_up.lost))
    };
    let Some((consumer, lost)) = run.stop.run_until_cancelled(set_up).await.transpose()? else { return Ok(None) };
    run.report_lost(lost);
    // Once this is sent, messages arrive that must be handed back, so a stop interrupts it only if it hangs.
    tokio::select! {
        biased;
        deliveries = consumer.start(&context) => Ok(Some((consumer.clone(), deliveries?))),
        () = async { run.stop.cancelled().await; sleep(CLOSING).await } => Ok(None),
    }
}

/// Whether waiting can help. What the broker itself refuses at start-up will not change.
fn may_pass(error: &Error) -> bool {
    match error {
        // TLS reports a certificate that it does not trust as invalid data, and its own absence as unsupported.
        Error::Connect { source, .. } => {
            matches!(source.kind(), lapin::ErrorKind::IOError(error) if !matches!(error.kind(), InvalidData | Unsupported))
        }
        error => matches!(error, Error::Disconnected(_)),
    }
}

fn is_refused_login(error: &Error) -> bool {
    matches!(error, Error::Connect { source, .. } if matches!(reply_code(source), Some(ACCESS_REFUSED | NOT_ALLOWED)))
}
