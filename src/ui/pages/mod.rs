//! The routes. All are one step deep, so that a relative link means the same on each page.

mod audit;
mod change;
mod chart;
mod edit;
mod export;
mod failures;
mod filter;
mod frame;
mod groups;
mod list;
mod message;
mod parked;
mod parts;
mod preview;
mod queues;

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, FromRequest, OriginalUri, Request};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::{get, post};
use axum::{Router, middleware};

use super::params::Params;
use super::problem::Problem;
use super::queue::Queue;
use super::{App, User, access};

/// An edited body, of which each byte may take three in a form, and a line break six.
const LARGEST_FORM: usize = 8 * edit::LARGEST_BODY;

type Answer = Result<Response, Problem>;

pub fn router(app: Arc<App>) -> Router {
    let asset =
        |kind: &'static str, text: &'static str| get(move || async move { ([(header::CONTENT_TYPE, kind)], text) });
    Router::new()
        .route("/", get(enter))
        .route("/queues", get(queues::show))
        .route("/failures", get(failures::show))
        .route("/look", post(look_again))
        .route("/message", get(message::show))
        .route("/parked", get(parked::show))
        .route("/audit", get(audit::show))
        .route("/export", get(export::messages).post(export::messages))
        .route("/body", get(export::body))
        .route("/edit", get(edit::show).post(edit::show))
        .route("/preview", post(preview::create))
        .route("/change", get(change::show).post(change::confirm))
        .route("/stop", post(change::stop))
        .route("/style.css", asset("text/css; charset=utf-8", include_str!("../assets/style.css")))
        .route("/script.js", asset("text/javascript; charset=utf-8", include_str!("../assets/script.js")))
        .route("/icon.svg", asset("image/svg+xml", include_str!("../assets/icon.svg")))
        .fallback(async || Problem::not_found("There is no such page."))
        .layer(DefaultBodyLimit::max(LARGEST_FORM))
        .layer(middleware::from_fn(access::protect))
        .with_state(app)
}

/// A request: who makes it, and the fields of its address and its form.
struct Visit {
    app: Arc<App>,
    user: User,
    params: Params,
}

impl FromRequest<Arc<App>> for Visit {
    type Rejection = Problem;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self, Problem> {
        let user = request.extensions().get::<User>().expect("`protect` lets no other request through").clone();
        let query = Params::parse(request.uri().query().unwrap_or_default().as_bytes());
        let form = Bytes::from_request(request, app).await;
        let form = form.map_err(|error| Problem::new(error.status(), format!("The form cannot be read: {error}")))?;
        Ok(Self { app: app.clone(), user, params: query.and(Params::parse(&form)) })
    }
}

impl Visit {
    fn may_change(&self) -> bool {
        self.app.ui.allow_changes && !self.user.read_only
    }

    fn require_changes(&self) -> Result<(), Problem> {
        let way_out = (!self.user.read_only).then_some("Start it with `--allow-changes` to replay, edit and discard.");
        let refusal = Problem { way_out, ..Problem::new(StatusCode::FORBIDDEN, "This page is read-only.") };
        if self.may_change() { Ok(()) } else { Err(refusal) }
    }

    async fn queue(&self) -> Result<Arc<Queue>, Problem> {
        self.app.queue(self.params.text("dlq")).await
    }
}

/// Relative links need an address that is below the mount point, also when that was typed with no final slash.
async fn enter(OriginalUri(uri): OriginalUri) -> Redirect {
    match uri.path().rsplit('/').next().unwrap_or_default() {
        "" => Redirect::to("queues"),
        mount => Redirect::to(&format!("./{mount}/queues")),
    }
}

async fn look_again(visit: Visit) -> Answer {
    visit.queue().await?.look_again().await;
    let page = ["message", "parked"].into_iter().find(|page| visit.params.get("from") == Some(page));
    let params = visit.params.retain(|name, _| name != "from");
    Ok(Redirect::to(&params.link(page.unwrap_or("failures"))).into_response())
}

/// Runs what reads a whole look, or its file, off the threads that serve requests.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T, Problem> + Send + 'static) -> Result<T, Problem> {
    tokio::task::spawn_blocking(work).await?
}
