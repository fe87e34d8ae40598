//! The daemon's hands and eyes: threads, files, workers and signals. `control` makes its decisions, and no model is ever
//! loaded here.

mod driver;
mod errand;
mod finder;
mod hook;
mod keeper;
mod lookout;
mod preparation;
pub mod process;
mod publisher;
mod scanner;
mod tensorboard;
mod wake;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};

pub use finder::folders_of;
pub use preparation::{prepare, require_folder};
pub use tensorboard::{events_folder, remove_events};

use crate::config::WatchConfig;
use crate::control::Mode;
use crate::escape::printable;
use crate::record::RunId;
use crate::serve::{self, Site};
use crate::status::Board;
use crate::store::Store;
use driver::{Driver, Health, Message};
use preparation::Entries;

/// Told what is being done and how far it has got, or that nothing is.
pub type ShowProgress = Box<dyn FnMut(Option<(String, u64, u64)>) + Send>;

type Load = Arc<dyn Fn() -> Result<WatchConfig> + Send + Sync>;

/// How long the first looks may hold up the first answers, which would otherwise be empty.
const READY_WAIT: Duration = Duration::from_millis(1500);

/// How long the driver gets to stop. It may be stuck on the state folder's disk, and all it has recorded is safe.
const STOP_WAIT: Duration = Duration::from_millis(1700);

/// How often systemd's status line is refreshed when there is no watchdog to feed.
const STATUS_INTERVAL: Duration = Duration::from_secs(10);

/// The driver turns at least once a second, unless it is waiting for the database.
const LONGEST_TURN: Duration = Duration::from_secs(10);

/// The runs that were watched, and where they are recorded; nowhere if the daemon was stopped before it had begun.
#[derive(Default)]
pub struct Ending {
    pub state: Option<PathBuf>,
    pub runs: Vec<RunId>,
    /// What went wrong with an entry of the config that has no run to say it on.
    pub failure: Option<anyhow::Error>,
}

/// Evaluates what is complete now.
pub fn once(config: WatchConfig, show_progress: ShowProgress) -> Result<Ending> {
    let (bell, messages) = mpsc::channel();
    let entries = Entries::new(config, Mode::Once, &bell)?;
    let (state, board) = (entries.config.state.clone(), Board::default());
    let mut driver = Driver::new(Store::own(&state)?, entries, Mode::Once, board.clone(), bell, show_progress)?;
    driver.run(&messages)?;
    Ok(Ending { state: Some(state), runs: watched(&board), failure: driver.require_folders().err() })
}

/// Forgets these runs, when no daemon is there to do it.
pub fn forget(state: &Path, runs: &[RunId]) -> Result<()> {
    let (bell, messages) = mpsc::channel();
    let store = Store::own(state)?;
    Store::ask_to_forget(state, runs)?;
    let entries = Entries::new(WatchConfig::without_runs(state), Mode::Once, &bell)?;
    Driver::new(store, entries, Mode::Once, Board::default(), bell, Box::new(|_| ()))?.run(&messages)
}

/// Watches until a signal says to stop. `load` reads the config: now, and again on SIGHUP.
pub fn watch(
    load: impl Fn() -> Result<WatchConfig> + Send + Sync + 'static,
    show_progress: ShowProgress,
) -> Result<Ending> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let ending = runtime.block_on(serve_and_supervise(Arc::new(load), show_progress));
    runtime.shutdown_background();
    ending
}

fn watched(board: &Board) -> Vec<RunId> {
    board.entries().iter().map(|entry| entry.run.summary.id).collect()
}

/// A daemon whose driver is running.
struct Started {
    config: WatchConfig,
    listener: std::net::TcpListener,
    bell: mpsc::Sender<Message>,
    health: Arc<Mutex<Health>>,
    ended: tokio::sync::oneshot::Receiver<Result<()>>,
}

fn start(load: &Load, board: Board, show_progress: ShowProgress) -> Result<Started> {
    let (bell, messages) = mpsc::channel();
    let entries = Entries::new(load()?, Mode::Watch, &bell)?;
    let config = entries.config.clone();
    let (store, listener) = (Store::own(&config.state)?, serve::bind(&config.listen)?);
    let path = store.path.clone();
    let mut driver = Driver::new(store, entries, Mode::Watch, board, bell.clone(), show_progress)?;
    tracing::info!(
        "serving the page at http://{0}/ and metrics at http://{0}/metrics; results are in {1}",
        listener.local_addr()?,
        path.display()
    );
    let (health, (report_end, ended)) = (driver.health.clone(), tokio::sync::oneshot::channel());
    std::thread::spawn(move || {
        let outcome = driver.run(&messages);
        // Its workers and its database are closed before the process may end.
        drop(driver);
        report_end.send(outcome)
    });
    let deadline = Instant::now() + READY_WAIT;
    while !health.lock().expect("no holder panics").is_ready && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(2));
    }
    Ok(Started { config, listener, bell, health, ended })
}

/// The main loop. It reads no disk, so it can always answer a scrape and a signal.
async fn serve_and_supervise(load: Load, show_progress: ShowProgress) -> Result<Ending> {
    let [mut hangup, mut terminate, mut interrupt] =
        [signal(SignalKind::hangup())?, signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?];
    let board = Board::default();
    let starting = tokio::task::spawn_blocking({
        let (load, board) = (load.clone(), board.clone());
        move || start(&load, board, show_progress)
    });
    let Started { config, listener, bell, health, mut ended } = tokio::select! {
        _ = terminate.recv() => return Ok(Ending::default()),
        _ = interrupt.recv() => return Ok(Ending::default()),
        started = starting => started??,
    };
    let site = Site {
        board: board.clone(),
        state: config.state.clone(),
        allow_hosts: config.allow_hosts.clone(),
        unwatched: Default::default(),
    };
    let mut server = std::pin::pin!(serve::serve(listener, site));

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
            served = &mut server => break served?,
            outcome = &mut ended => break outcome.context("the driver stopped")??,
            _ = beat.tick() => report_to_systemd(&board, &health),
            _ = hangup.recv() => {
                let (load, bell, at_start) = (load.clone(), bell.clone(), config.clone());
                std::thread::spawn(move || reload(&load, &bell, &at_start));
            }
        }
    }
    let _ = sd_notify::notify(&[NotifyState::Stopping]);
    if bell.send(Message::Stop).is_ok() {
        let _ = tokio::time::timeout(STOP_WAIT, ended).await;
    }
    Ok(Ending { state: Some(config.state), runs: watched(&board), failure: None })
}

fn reload(load: &Load, bell: &mpsc::Sender<Message>, at_start: &WatchConfig) {
    match load().and_then(|config| Entries::new(config, Mode::Watch, bell)) {
        Ok(entries) => {
            let fixed =
                |config: &WatchConfig| (config.state.clone(), config.listen.clone(), config.allow_hosts.clone());
            let is_whole = fixed(&entries.config) == fixed(at_start);
            tracing::info!(
                "reloaded the config{}",
                if is_whole { "" } else { "; a new listen, allow_hosts or state takes a restart" }
            );
            let _ = bell.send(Message::Reload(entries.into()));
        }
        Err(error) => tracing::error!("{error:#}; keeping the config as it was"),
    }
}

/// The watchdog is fed while any run can go on. A restart for one that is stuck would only interrupt the others.
fn report_to_systemd(board: &Board, health: &Mutex<Health>) {
    let runs = board.entries();
    let are_all_stuck = !runs.is_empty() && runs.iter().all(|entry| entry.run.summary.stuck.is_some());
    let is_turning = health.lock().expect("no holder panics").turned_at.elapsed() < LONGEST_TURN;
    let status = if is_turning { status_line(board) } else { "stuck: the database is not answering".into() };
    let _ = match is_turning && !are_all_stuck {
        true => sd_notify::notify(&[NotifyState::Watchdog, NotifyState::Status(&status)]),
        false => sd_notify::notify(&[NotifyState::Status(&status)]),
    };
}

fn status_line(board: &Board) -> String {
    let mut runs = board.entries();
    runs.sort_by_key(|entry| entry.run.summary.stuck.is_none());
    let each = runs.iter().take(5).map(|entry| {
        let summary = &entry.run.summary;
        let standing = match (&summary.stuck, entry.run.latest()) {
            (Some(what), _) => format!("stuck, since {what}"),
            (None, Some(latest)) => format!("{} at step {}", summary.verdict.name(), latest.step),
            (None, None) => summary.verdict.name().to_owned(),
        };
        printable(&format!("{}: {standing}", summary.name))
    });
    let backlog: usize = runs.iter().map(|entry| entry.run.summary.backlog).sum();
    each.chain([format!("{} runs, {backlog} checkpoints waiting", runs.len())]).collect::<Vec<_>>().join("; ")
}
