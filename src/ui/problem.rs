//! An error as a page tells it.

use axum::http::StatusCode;

use crate::dlq::{Error, explain, without_passwords};

#[derive(Clone, Debug)]
pub struct Problem {
    pub status: StatusCode,
    pub text: String,
    /// What to do about it. Commands stand between backticks.
    pub way_out: Option<&'static str>,
    /// The broker or its management API did not answer. No message was touched, so trying again is harmless.
    pub unreachable: bool,
}

impl Problem {
    pub fn new(status: StatusCode, text: impl Into<String>) -> Self {
        Self { status, text: text.into(), way_out: None, unreachable: false }
    }

    pub fn bad_input(text: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, text)
    }

    pub fn not_found(text: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_FOUND, text)
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        // Its own text names the broker's user.
        if let Error::Guard(crate::Error::Connect { advice, source, .. }) = &error {
            let text = without_passwords(&format!("Cannot reach the broker: {advice} ({source})"));
            return Self { unreachable: true, ..Self::new(StatusCode::SERVICE_UNAVAILABLE, text) };
        }
        let status = match error {
            Error::Guard(crate::Error::Setting(_)) | Error::Ambiguous { .. } => StatusCode::BAD_REQUEST,
            _ => StatusCode::CONFLICT,
        };
        let unreachable = matches!(error, Error::Management { .. });
        Self { way_out: way_out(&error), unreachable, ..Self::new(status, without_passwords(&explain(&error))) }
    }
}

impl From<std::io::Error> for Problem {
    fn from(error: std::io::Error) -> Self {
        Error::Io(error).into()
    }
}

impl From<tokio::task::JoinError> for Problem {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, format!("This is a bug in poison-guard: {error}"))
    }
}

fn way_out(error: &Error) -> Option<&'static str> {
    Some(match error {
        Error::UnknownLimit(_) => {
            "Move them to a safe queue with `poison-guard adopt <queue> --all` and open that one, or start this page \
             with `--risk-delivery-limit`."
        }
        Error::HarmfulLook { .. } => {
            "Lift that with `poison-guard protect <queue>`, move them to a safe queue with `poison-guard adopt <queue> \
             --all`, or start this page with `--risk-delivery-limit`."
        }
        Error::Consumed(_) => {
            "If it is a DLQ with a consumer of its own, start this page with `--risk-delivery-limit`."
        }
        Error::Vanished(_) => "With `--management-url`, `poison-guard check` names the policy, and `protect` lifts it.",
        Error::NoTrail(_) => "If this host does not support streams, start this page with `--audit-in queue`.",
        Error::Denied(_) => "`poison-guard topology <queue>` prints the permissions that each kind of user needs.",
        Error::NoRoute(_) => "Name a queue to send them to, or leave them out with the filter “Failed in queue”.",
        Error::Broker(_) => "Nothing was lost. Try again when the broker is back.",
        Error::Io(_) => "A look keeps bodies in the temporary folder. Free some space there, or set `TMPDIR`.",
        Error::Interrupted { source, .. } => return way_out(source),
        _ => return None,
    })
}
