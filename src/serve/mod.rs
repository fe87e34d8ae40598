//! The read-only HTTP server: `/metrics`, the page and its JSON.

pub mod answers;
mod listing;
mod metrics;
pub mod page;

use std::net::{IpAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::extract::{Query, Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use serde::Deserialize;

use crate::fault::fault;
use crate::history::RunRecord;
use crate::record::{CheckpointId, now};
use crate::status::{Board, Run, compare};
use crate::store::Store;
pub use listing::Unwatched;

pub struct Site {
    pub board: Board,
    pub state: PathBuf,
    /// Names besides the loopback ones under which a reverse proxy may reach it.
    pub allow_hosts: Vec<String>,
    pub unwatched: Unwatched,
}

pub fn bind(address: &str) -> Result<TcpListener> {
    let listener = TcpListener::bind(address).map_err(|error| match error.kind() {
        std::io::ErrorKind::InvalidInput => {
            fault!(Usage, "cannot listen on {address}: {error}", advice = "give an address such as 127.0.0.1:8417")
        }
        _ => fault!(Other, "cannot listen on {address}: {error}", advice = "give another address with --listen"),
    })?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

pub async fn serve(listener: TcpListener, site: Site) -> Result<()> {
    let (site, private) = (Arc::new(site), listener.local_addr()?.ip().to_canonical().is_loopback());
    let routes = Router::new()
        .route("/", get(async || Html(page::document(&serde_json::Value::Null))))
        .route("/metrics", get(scrape))
        .route("/api/runs", get(runs))
        .route("/api/run", get(run))
        .route("/api/generations", get(generations))
        .route("/api/compare", get(comparison))
        .layer(middleware::from_fn_with_state((site.clone(), private), guard))
        .with_state(site);
    Ok(axum::serve(tokio::net::TcpListener::from_std(listener)?, routes).await?)
}

/// A web page can point its own name at 127.0.0.1 and then read from us, but its requests still carry that name.
async fn guard(State((site, private)): State<(Arc<Site>, bool)>, request: Request, next: Next) -> Response {
    let authority = request.headers().get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let known = authority.is_some_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        let named = site
            .allow_hosts
            .iter()
            .map(String::as_str)
            .chain(["localhost"])
            .any(|name| name.eq_ignore_ascii_case(host));
        named || host.parse::<IpAddr>().is_ok_and(|address| address.to_canonical().is_loopback())
    });
    if private && !known {
        return (
            StatusCode::FORBIDDEN,
            "This Host is not a name of this machine. Behind a proxy, list it under allow_hosts.\n",
        )
            .into_response();
    }
    let mut response = next.run(request).await;
    for (name, value) in [(header::X_CONTENT_TYPE_OPTIONS, "nosniff"), (header::CACHE_CONTROL, "no-store")] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

async fn scrape(State(site): State<Arc<Site>>) -> Result<impl IntoResponse, StatusCode> {
    let text = metrics::render(&site.board.entries()).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    Ok(([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], text))
}

#[derive(Deserialize)]
struct Asked {
    name: String,
    #[serde(default)]
    checkpoint: CheckpointId,
}

#[derive(Deserialize)]
struct Sides {
    a: String,
    b: String,
}

async fn runs(State(site): State<Arc<Site>>) -> Response {
    from_store(site, |site, store| {
        Ok(Json(answers::runs(site.unwatched.with(&site.board, store)?.into_iter())).into_response())
    })
    .await
}

async fn run(State(site): State<Arc<Site>>, Query(asked): Query<Asked>) -> Response {
    from_store(site, move |site, store| {
        let record = named(store, &asked.name)?;
        // Taken first, so that what is sent is never older than it claims to be.
        let revision = listing::revision(&site.board, &record);
        let history = store.history(record.id)?;
        let mut run = Run::whole(&history, &site.state);
        run.summary = run.summary.as_of(now());
        Ok(Json(answers::run(store, &history, &run, revision)?).into_response())
    })
    .await
}

async fn generations(State(site): State<Arc<Site>>, Query(asked): Query<Asked>) -> Response {
    from_store(site, move |_, store| {
        let prompts = store.prompts(named(store, &asked.name)?.id)?;
        Ok(Json(answers::generations(store, &prompts, asked.checkpoint)?).into_response())
    })
    .await
}

async fn comparison(State(site): State<Arc<Site>>, Query(Sides { a, b }): Query<Sides>) -> Response {
    from_store(site, move |_, store| {
        let runs = compare::load_sides(store, [&a, &b])?;
        Ok(match compare::compare(store, &runs.iter().collect::<Vec<_>>(), [&a, &b], None, &[]) {
            Ok(found) => Json(found).into_response(),
            Err(refusal) => Json(serde_json::json!({"error": format!("{refusal:#}")})).into_response(),
        })
    })
    .await
}

/// Reads on another thread, so that a slow disk holds up neither the metrics nor the watchdog.
async fn from_store(
    site: Arc<Site>,
    answer: impl FnOnce(&Site, &Store) -> Result<Response> + Send + 'static,
) -> Response {
    let read =
        tokio::task::spawn_blocking(move || answer(&site, &Store::read(&site.state)?.context("the database is gone")?));
    read.await
        .unwrap_or_else(|error| Err(error.into()))
        .unwrap_or_else(|error| (StatusCode::NOT_FOUND, format!("{error:#}")).into_response())
}

fn named(store: &Store, name: &str) -> Result<RunRecord> {
    store.runs()?.into_iter().find(|run| run.name == name).context("there is no such run")
}
