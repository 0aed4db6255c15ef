//! Who may see the pages and change things, and what a browser may do with an answer.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;

/// Who has logged in. Your login's middleware adds one to each request's extensions.
///
/// A request without one is refused, so that pages that were mounted outside the login show nothing.
#[derive(Clone, Debug)]
pub struct User {
    pub(super) name: String,
    pub(super) read_only: bool,
}

impl User {
    /// A user whom the audit trail lists under this name.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), read_only: false }
    }

    /// Keeps this user from changing anything, even under [`Ui::allow_changes`](super::Ui::allow_changes).
    pub fn read_only(mut self, read_only: bool) -> Self {
        self.read_only = read_only;
        self
    }
}

const RESPONSE_HEADERS: [(&str, &str); 5] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
         form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    ),
    // Keeps bodies out of the browser's cache on disk.
    ("cache-control", "no-store"),
    // The token is in the address. Under `no-referrer`, a form would send `Origin: null`.
    ("referrer-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
    ("cross-origin-resource-policy", "same-origin"),
];

/// Wraps each route.
pub(super) async fn protect(request: Request, next: Next) -> Response {
    let mut response = if request.extensions().get::<User>().is_none() {
        refuse("Nobody is logged in. The service must add a `ui::User` to each request.")
    } else if !request.method().is_safe() && !is_same_origin(request.headers()) {
        refuse("This request did not come from the page itself, so nothing was done.")
    } else {
        next.run(request).await
    };
    for (name, value) in RESPONSE_HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

/// Browsers send `Sec-Fetch-Site` only over HTTPS and to loopback. It also holds behind a proxy that rewrites `Host`.
fn is_same_origin(headers: &HeaderMap) -> bool {
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
    match (text("sec-fetch-site"), text("origin").and_then(|origin| origin.split_once("://"))) {
        (Some(site), _) => site == "same-origin",
        (None, Some((_scheme, origin))) => text("host").is_some_and(|host| host.eq_ignore_ascii_case(origin)),
        (None, None) => false,
    }
}

/// Stands in for a login where the pages are served alone.
///
/// The token is the first step of each path. A cookie would also go to every other port of the same host.
pub(super) struct TokenLogin {
    pub token: String,
    pub hosts: Vec<String>,
    pub user: User,
}

impl TokenLogin {
    pub async fn check(State(login): State<Arc<Self>>, mut request: Request, next: Next) -> Response {
        let host = request.headers().get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
        if !host.is_some_and(|host| login.serves(host.host())) {
            return refuse("This page is not served under that host name. Start it with --allow-host to add one.");
        }
        let token = request.uri().path().split('/').nth(1).unwrap_or_default();
        if !bool::from(token.as_bytes().ct_eq(login.token.as_bytes())) {
            return refuse("Open the whole link that was printed at start-up. Each start makes a new one.");
        }
        request.extensions_mut().insert(login.user.clone());
        next.run(request).await
    }

    /// Another site can point a name of its own at this machine, but it cannot be served from our IP address.
    fn serves(&self, host: &str) -> bool {
        let mut names = self.hosts.iter().map(String::as_str).chain(["localhost"]);
        host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok() || names.any(|name| name.eq_ignore_ascii_case(host))
    }
}

fn refuse(why: &'static str) -> Response {
    (StatusCode::FORBIDDEN, why).into_response()
}
