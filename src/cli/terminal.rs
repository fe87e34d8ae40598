//! What reaches the terminal: results on stdout, and the log and a progress bar on stderr.

use std::io::{BufWriter, Write};
use std::sync::Mutex;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;
use tracing::Level;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::util::SubscriberInitExt;

use crate::escape::printable;

/// indicatif draws nothing unless stderr is a terminal.
static BAR: Mutex<Option<ProgressBar>> = Mutex::new(None);

pub struct Output {
    pub json: bool,
}

impl Output {
    /// Prints `document` as JSON, or else what `text` makes.
    pub fn print(&self, document: &impl Serialize, text: impl FnOnce() -> String) -> Result<()> {
        show_progress(None);
        let mut out = BufWriter::with_capacity(1 << 16, std::io::stdout().lock());
        if self.json {
            serde_json::to_writer(&mut out, document).map_err(std::io::Error::from)?;
        } else {
            out.write_all(text().trim_end().as_bytes())?;
        }
        out.write_all(b"\n")?;
        Ok(out.flush()?)
    }
}

pub fn show_progress(progress: Option<(String, u64, u64)>) {
    let mut bar = BAR.lock().expect("no holder panics");
    let Some((message, done, total)) = progress else {
        return bar.take().iter().for_each(ProgressBar::finish_and_clear);
    };
    let style = || ProgressStyle::with_template("{msg} {wide_bar} {percent:>3}%").expect("a valid template");
    let bar = bar.get_or_insert_with(|| ProgressBar::new(total).with_style(style()));
    bar.set_length(total);
    bar.set_message(printable(&message));
    bar.set_position(done);
}

/// One line on stderr, above the progress bar. A daemon whose terminal has gone carries on.
pub fn say(line: &str) {
    let write = || _ = std::io::stderr().write_all(format!("{line}\n").as_bytes());
    match &*BAR.lock().expect("no holder panics") {
        Some(bar) => bar.suspend(write),
        None => write(),
    }
}

pub fn start_logging() {
    let ours = tracing_subscriber::filter::Targets::new().with_target("stepwatch", Level::INFO);
    tracing_subscriber::registry()
        .with(tracing_subscriber::fmt::layer().event_format(Line).with_writer(std::io::sink))
        .with(ours)
        .init();
}

struct Line;

impl<S: tracing::Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static> FormatEvent<S, N>
    for Line
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        _: Writer<'_>,
        event: &tracing::Event<'_>,
    ) -> std::fmt::Result {
        let mut message = String::new();
        context.format_fields(Writer::new(&mut message), event)?;
        let level = match *event.metadata().level() {
            Level::ERROR => "error: ",
            Level::WARN => "warning: ",
            _ => "",
        };
        say(&format!("{} {level}{}", chrono::Local::now().format("%F %T"), printable(&message)));
        Ok(())
    }
}

/// The terminal's width in columns; `$COLUMNS` or 120 when output goes elsewhere.
pub fn width() -> usize {
    // SAFETY: the struct is plain data that the call fills.
    let columns = unsafe {
        let mut size: libc::winsize = std::mem::zeroed();
        libc::ioctl(libc::STDOUT_FILENO, libc::TIOCGWINSZ, &mut size);
        usize::from(size.ws_col)
    };
    Some(columns).filter(|&columns| columns > 0).or_else(|| std::env::var("COLUMNS").ok()?.parse().ok()).unwrap_or(120)
}
