//! The read-only HTTP server: `/metrics`, the page and its JSON.

mod metrics;

use std::net::TcpListener;

use anyhow::Result;
use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;

use crate::fault::fault;
use crate::status::Board;

pub fn bind(address: &str) -> Result<TcpListener> {
    let listener = TcpListener::bind(address).map_err(|error| match error.kind() {
        std::io::ErrorKind::InvalidInput => {
            fault!(Usage, "cannot listen on {address}: {error}; give an address such as 127.0.0.1:8417")
        }
        _ => fault!(Other, "cannot listen on {address}: {error}; give another address with --listen"),
    })?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

pub async fn serve(listener: TcpListener, board: Board, _state: std::path::PathBuf) -> Result<()> {
    let routes = Router::new().route("/metrics", get(scrape)).with_state(board);
    Ok(axum::serve(tokio::net::TcpListener::from_std(listener)?, routes).await?)
}

async fn scrape(State(board): State<Board>) -> Result<impl IntoResponse, StatusCode> {
    let text = metrics::render(&board.watched()).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    Ok(([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], text))
}
