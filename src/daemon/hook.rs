//! `on_verdict`: a user's command or webhook, once, when the newest checkpoint enters one of its states.

use std::process::{Command, Stdio};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Result, bail};
use serde_json::{Map, Value};

use super::run::Run;
use crate::config::Hook;
use crate::status;

const WEBHOOK_TIMEOUT: Duration = Duration::from_secs(10);
/// Seconds before each try of a webhook.
const WEBHOOK_WAITS: [u64; 3] = [0, 2, 10];

impl Run {
    /// Whether to fire now. That is recorded with the verdict, before it is done, so no restart repeats it.
    pub(super) fn claim_hook(&mut self, view: &status::Run) -> bool {
        let Some((hook, newest)) = self.wanted.config.hook.as_ref().zip(view.checkpoints.last()) else { return false };
        let (Some(state), acted_on) = (newest.verdict, &mut self.row.conditions.acted_on) else { return false };
        // A late result for an earlier step may change this checkpoint's verdict and change it back. Only another checkpoint re-arms.
        acted_on.take_if(|(_, checkpoint)| *checkpoint != newest.id && !hook.states.contains(&state));
        let fires = hook.states.contains(&state)
            && !view.summary.finished
            && acted_on.is_none_or(|(earlier, checkpoint)| earlier != state && checkpoint != newest.id);
        if fires {
            *acted_on = Some((state, newest.id));
        }
        fires
    }
}

/// What a command finds in its environment, as `STEPWATCH_` and the key in capitals, and a webhook in its body.
fn facts(run: &status::Run) -> Map<String, Value> {
    let (summary, newest) = (&run.summary, run.checkpoints.last());
    let loss =
        |checkpoint: Option<&status::Checkpoint>| checkpoint.and_then(|checkpoint| run.deciding_loss(checkpoint));
    let all = serde_json::json!({
        "run": summary.name, "run_dir": summary.path, "verdict": summary.verdict, "reason": summary.reason,
        "step": newest.map(|newest| newest.step), "val_loss": loss(newest),
        "best_step": summary.best_step, "best_loss": loss(run.checkpoint(summary.best_step)), "best_path": summary.best_path,
    });
    all.as_object()
        .into_iter()
        .flatten()
        .filter(|(_, value)| !value.is_null())
        .map(|(key, value)| (key.clone(), value.clone()))
        .collect()
}

/// The command and the webhook each get a thread, so that neither waits for the other.
pub fn fire(hook: &Hook, run: &status::Run) -> Vec<JoinHandle<()>> {
    let (summary, facts) = (&run.summary, facts(run));
    tracing::warn!("{}: {}, so on_verdict fires", summary.name, summary.verdict.name());
    let best = summary.best_step.map_or(String::new(), |step| {
        format!(
            " Go back to step {step}{}.",
            summary.best_path.as_ref().map_or(String::new(), |path| format!(", at {path}"))
        )
    });
    // Slack reads these three as markup, and would otherwise let a run's name mention everyone.
    let text = format!("{}: {}; {}.{best}", summary.name, summary.verdict.name(), summary.reason)
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;");
    let mut body = facts.clone();
    body.insert("text".into(), text.into());

    let mut actions: Vec<Box<dyn FnOnce() -> Result<()> + Send>> = Vec::new();
    if let Some(url) = hook.webhook.clone() {
        actions.push(Box::new(move || post(&url, &Value::Object(body).to_string())));
    }
    if !hook.command.is_empty() {
        let hook = hook.clone();
        actions.push(Box::new(move || execute(&hook, &facts)));
    }
    let start = |action: Box<dyn FnOnce() -> Result<()> + Send>| {
        let name = summary.name.clone();
        std::thread::spawn(move || {
            action().unwrap_or_else(|error| tracing::error!("{name}: on_verdict failed: {error:#}"))
        })
    };
    actions.into_iter().map(start).collect()
}

fn execute(hook: &Hook, facts: &Map<String, Value>) -> Result<()> {
    let variables = facts.iter().map(|(key, value)| {
        (format!("STEPWATCH_{}", key.to_uppercase()), value.as_str().map_or_else(|| value.to_string(), str::to_owned))
    });
    let mut command = Command::new(&hook.command[0]);
    command
        .args(&hook.command[1..])
        .current_dir(&hook.folder)
        .envs(variables)
        .env_remove("NOTIFY_SOCKET")
        .stdin(Stdio::null())
        .stdout(std::io::stderr());
    match command.status() {
        Ok(status) if status.success() => Ok(()),
        Ok(status) => bail!("{} ended with {status}", hook.command[0]),
        Err(error) => bail!("cannot start {}: {error}", hook.command[0]),
    }
}

/// The address is a secret, so no message holds it.
fn post(url: &str, body: &str) -> Result<()> {
    let mut failure = String::new();
    for wait in WEBHOOK_WAITS {
        std::thread::sleep(Duration::from_secs(wait));
        match crate::hub::client(WEBHOOK_TIMEOUT).post(url).header("Content-Type", "application/json").send(body) {
            Ok(_) => return Ok(()),
            Err(error) => failure = error.to_string().replace(url, "its address"),
        }
    }
    bail!("the webhook did not take the message in {} tries: {failure}", WEBHOOK_WAITS.len())
}
