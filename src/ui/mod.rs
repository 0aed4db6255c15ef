//! A web page for dead letters, as an axum [`Router`]. It is a thin layer over [`dlq`](crate::dlq), and stores nothing.
//!
//! Mount it under any path, behind a login that adds a [`User`] to each request:
//!
//! ```
//! use axum::{Router, extract::Request, http::StatusCode, middleware::map_request};
//! use lapin_poison_guard::ui::{Ui, User};
//!
//! # fn logged_in_as(_: &Request) -> Option<String> { None }
//! async fn login(mut request: Request) -> Result<Request, StatusCode> {
//!     let name = logged_in_as(&request).ok_or(StatusCode::UNAUTHORIZED)?;
//!     request.extensions_mut().insert(User::new(name));
//!     Ok(request)
//! }
//!
//! let pages = Ui::new("amqp://localhost").queue("orders.dlq").allow_changes(true).router();
//! let service: Router = Router::new().nest_service("/admin/dead-letters", pages.layer(map_request(login)));
//! ```
//!
//! [`Server`] serves the pages alone, as `poison-guard ui` does.

mod access;
mod app;
mod cached;
mod change;
mod pages;
mod params;
mod problem;
mod queue;
mod server;

use std::collections::BTreeSet;
use std::sync::Arc;

use axum::Router;

pub use access::User;
pub use server::Server;

use crate::Endpoint;
#[cfg(feature = "management")]
use crate::dlq::Management;
use crate::dlq::{AuditStorage, Dlq, Error};
use app::App;

/// Which dead-letter queues the pages show, and what may be done to them.
#[derive(Clone, Debug)]
#[must_use]
pub struct Ui {
    endpoint: Endpoint,
    queues: BTreeSet<String>,
    allow_changes: bool,
    risk_delivery_limit: bool,
    audit_storage: AuditStorage,
    #[cfg(feature = "management")]
    management: Option<Management>,
}

impl Ui {
    /// Read-only pages for the broker at a URI, an [`Endpoint`] or a `&FakeBroker`. It connects when a page needs to.
    pub fn new(endpoint: impl Into<Endpoint>) -> Self {
        Self {
            endpoint: endpoint.into(),
            queues: BTreeSet::new(),
            allow_changes: false,
            risk_delivery_limit: false,
            audit_storage: AuditStorage::default(),
            #[cfg(feature = "management")]
            management: None,
        }
    }

    /// Shows this dead-letter queue. Once any is named, no other can be opened.
    pub fn queue(mut self, dlq: impl Into<String>) -> Self {
        self.queues.insert(dlq.into());
        self
    }

    /// Lets users replay, edit and discard messages, and free keys.
    pub fn allow_changes(mut self, allow: bool) -> Self {
        self.allow_changes = allow;
        self
    }

    /// See [`Dlq::risk_delivery_limit`]. The pages then never take a second look unasked.
    pub fn risk_delivery_limit(mut self, risk: bool) -> Self {
        self.risk_delivery_limit = risk;
        self
    }

    /// Judges policies and bindings too, and if no queue is named, shows each DLQ of the vhost.
    #[cfg(feature = "management")]
    pub fn management(mut self, management: Management) -> Self {
        self.management = Some(management);
        self
    }

    /// See [`Dlq::audit_in`].
    pub fn audit_in(mut self, storage: AuditStorage) -> Self {
        self.audit_storage = storage;
        self
    }

    /// The pages. Their links are relative, so they work under any path and behind any proxy.
    pub fn router(self) -> Router {
        pages::router(Arc::new(App::new(self)))
    }

    /// Each task has a connection of its own, so a broker that was lost needs no recovery.
    async fn connect(&self, name: &str) -> Result<Dlq, Error> {
        let dlq = Dlq::connect(self.endpoint.clone(), name).await?.audit_in(self.audit_storage);
        #[cfg(feature = "management")]
        let dlq = self.management.iter().cloned().fold(dlq, Dlq::management);
        Ok(dlq.risk_delivery_limit(self.risk_delivery_limit))
    }
}
