//! Finding work, ordering it and supervising the workers that do it. No model is ever loaded here.

mod attempt;
mod history;
mod hook;
mod keeper;
mod order;
mod orders;
pub mod process;
mod run;
mod scheduler;
mod shelf;
mod tensorboard;
mod wake;

use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, Result};
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};

pub use orders::Orders;
pub use run::Wanted;

use crate::escape::printable;
use crate::serve::{self, Site};
use crate::status::Board;
use crate::store::Store;
use scheduler::{Message, Scheduler};

/// Told what is being done and how far it has got, or that nothing is.
pub type ShowProgress = Box<dyn FnMut(Option<(String, u64, u64)>) + Send>;

/// How long the scheduler gets to stop. It may be stuck reading a dead mount, and all it has recorded is safe.
const STOP_WAIT: Duration = Duration::from_millis(1500);

/// How often systemd's status line is refreshed when there is no watchdog to feed.
const STATUS_INTERVAL: Duration = Duration::from_secs(10);

/// Evaluates what is complete now.
pub fn once(orders: Orders, show_progress: ShowProgress) -> Result<Board> {
    let (board, (sender, messages)) = (Board::default(), mpsc::channel());
    Scheduler::new(Store::own(&orders.state)?, board.clone(), orders, true, sender, show_progress)?.run(&messages)?;
    Ok(board)
}

/// Watches until a signal says to stop. `load` reads the config: now, and again on SIGHUP.
pub fn watch(load: impl Fn() -> Result<Orders> + Send + Sync + 'static, show_progress: ShowProgress) -> Result<Board> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let watched = runtime.block_on(serve_and_supervise(Arc::new(load), show_progress));
    runtime.shutdown_background();
    watched
}

/// The main loop. It never reads a checkpoint, so it can always answer a scrape, a signal and the watchdog.
async fn serve_and_supervise(
    load: Arc<dyn Fn() -> Result<Orders> + Send + Sync>,
    show_progress: ShowProgress,
) -> Result<Board> {
    let [mut hangup, mut terminate, mut interrupt] =
        [signal(SignalKind::hangup())?, signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?];
    let orders = load()?;
    let fixed = |orders: &Orders| (orders.state.clone(), orders.listen.clone(), orders.allow_hosts.clone());
    let at_start = fixed(&orders);
    let (state, listen, allow_hosts) = at_start.clone();
    let (store, listener) = (Store::own(&state)?, serve::bind(&listen)?);
    tracing::info!(
        "serving the page at http://{0}/ and metrics at http://{0}/metrics; results are in {1}",
        listener.local_addr()?,
        store.path.display()
    );

    let (board, (sender, messages)) = (Board::default(), mpsc::channel());
    let scheduler = Scheduler::new(store, board.clone(), orders, false, sender.clone(), show_progress)?;
    let (report_end, mut ended) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || report_end.send(scheduler.run(&messages)));
    let mut server = std::pin::pin!(serve::serve(listener, Site { board: board.clone(), state, allow_hosts }));

    // Outside systemd there is no socket, and these calls do nothing.
    let _ = sd_notify::notify(&[NotifyState::Ready, NotifyState::Status(&status_line(&board))]);
    let mut beat = tokio::time::interval(
        sd_notify::watchdog_enabled()
            .map_or(STATUS_INTERVAL, |limit| (limit / 2).clamp(Duration::from_millis(1), STATUS_INTERVAL)),
    );
    loop {
        tokio::select! {
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
            served = &mut server => return served.map(|()| board),
            outcome = &mut ended => return outcome.context("the scheduler stopped")?.map(|()| board),
            _ = beat.tick() => drop(sd_notify::notify(&[NotifyState::Watchdog, NotifyState::Status(&status_line(&board))])),
            _ = hangup.recv() => {
                let (load, sender, at_start) = (load.clone(), sender.clone(), at_start.clone());
                std::thread::spawn(move || match load() {
                    Ok(orders) => {
                        let restart = if fixed(&orders) == at_start { "" } else { "; a new listen, allow_hosts or state takes a restart" };
                        tracing::info!("reloaded the config{restart}");
                        let _ = sender.send(Message::Reload(orders));
                    }
                    Err(error) => tracing::error!("{error:#}; keeping the config as it was"),
                });
            }
        }
    }
    let _ = sd_notify::notify(&[NotifyState::Stopping]);
    let _ = sender.send(Message::Stop);
    let _ = tokio::time::timeout(STOP_WAIT, ended).await;
    Ok(board)
}

fn status_line(board: &Board) -> String {
    let runs = board.watched();
    let each = runs.iter().take(5).map(|entry| {
        let (summary, step) = (
            &entry.run.summary,
            entry.run.latest().map_or(String::new(), |latest| format!(" at step {}", latest.step)),
        );
        format!("{}: {}{step}", printable(&summary.name), summary.verdict.name())
    });
    let backlog: usize = runs.iter().map(|entry| entry.run.summary.backlog).sum();
    each.chain([format!("{} runs, {backlog} checkpoints waiting", runs.len())]).collect::<Vec<_>>().join("; ")
}
