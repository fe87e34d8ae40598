//! `on_verdict`: sending its webhook and starting its command.

use std::ffi::CString;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use serde_json::{Map, Value, json};

use crate::config::Hook;
use crate::history::{CopyRole, History, Notice};
use crate::status;

const WEBHOOK_TIMEOUT: Duration = Duration::from_secs(10);

/// In the state folder. It has an empty file for each command that has been started.
const STARTED: &str = "acted";

/// What a command finds in its environment, as `STEPWATCH_` and the key in capitals, and a webhook in its body.
pub struct Facts(Map<String, Value>);

impl Facts {
    pub fn new(notice: &Notice, history: &History, state: &Path) -> Self {
        let path_of = |step: u64| status::path_of_step(history, state, step).map(|path| path.display().to_string());
        let copies = history.run.conditions.keeping.copies.iter();
        let kept =
            copies.filter(|copy| copy.role == CopyRole::Best && copy.checkpoint.is_some()).map(|copy| copy.step).next();
        let all = [
            ("id", json!(notice.id)),
            ("run", json!(history.run.name)),
            ("run_dir", json!(history.run.folder.display().to_string())),
            ("verdict", json!(notice.verdict)),
            ("reason", json!(notice.reason)),
            ("step", json!(notice.step)),
            ("val_loss", json!(notice.val_loss)),
            ("best_step", json!(notice.best_step)),
            ("best_loss", json!(notice.best_loss)),
            ("preference", json!(notice.preference)),
            ("best_preference", json!(notice.best_preference)),
            ("share", json!(notice.share)),
            ("tied_steps", json!((!notice.tied_steps.is_empty()).then_some(&notice.tied_steps))),
            ("best_path", json!(notice.best_step.and_then(path_of))),
            ("kept_step", json!(kept)),
            ("kept_path", json!(kept.and_then(path_of))),
        ];
        Self(
            all.into_iter().filter(|(_, value)| !value.is_null()).map(|(key, value)| (key.to_owned(), value)).collect(),
        )
    }

    fn get(&self, key: &str) -> Option<String> {
        self.0.get(key).map(|value| value.as_str().map_or_else(|| value.to_string(), str::to_owned))
    }

    fn sentence(&self) -> String {
        let [run, verdict, reason] = ["run", "verdict", "reason"].map(|key| self.get(key).unwrap_or_default());
        let advice =
            match (self.get("best_step"), self.get("best_path"), self.get("kept_step").zip(self.get("kept_path"))) {
                (None, ..) => String::new(),
                (Some(step), Some(path), _) => format!(" Go back to step {step}, at {path}."),
                (Some(step), None, Some((kept, path))) => {
                    format!(" Step {step} is gone; the best that is left is step {kept}, at {path}.")
                }
                (Some(step), None, None) => format!(" Step {step} is gone."),
            };
        let ties = self.get("tied_steps").map_or(String::new(), |steps| {
            format!(" The steps {steps} may yet prove better, and then take its place; `stepwatch status` will say.")
        });
        format!("{run}: {verdict}; {reason}.{advice}{ties}")
    }
}

/// The address is a secret, so no message holds it.
pub fn post(hook: &Hook, facts: Facts) -> Result<()> {
    let url = hook.webhook.as_deref().context("there is no webhook")?;
    // Slack reads these three as markup, and would otherwise let a run's name mention everyone.
    let text = facts.sentence().replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    let mut body = facts.0;
    body.insert("text".into(), text.into());
    let request = crate::hub::client(WEBHOOK_TIMEOUT).post(url).header("Content-Type", "application/json");
    match request.send(Value::Object(body).to_string()) {
        Ok(_) => Ok(()),
        Err(error) => Err(anyhow!("{}", error.to_string().replace(url, "its address"))),
    }
}

/// None if it has been started for this notice before.
///
/// The new process itself leaves the mark, just before it becomes the command. So however the daemon ends, the command
/// has either been started and marked, or neither.
pub fn start_command(hook: &Hook, facts: &Facts, state: &Path) -> Result<Option<Child>> {
    let mark = state.join(STARTED).join(facts.get("id").unwrap_or_default());
    if mark.exists() {
        return Ok(None);
    }
    // Without room for the mark, it is better to risk a second start than to have none.
    let _ = std::fs::create_dir(state.join(STARTED));
    let mark = CString::new(mark.into_os_string().into_vec())?;
    let leave_mark = move || {
        // SAFETY: these calls are safe between fork and exec, and the path is a valid C string.
        unsafe { libc::fsync(libc::open(mark.as_ptr(), libc::O_CREAT | libc::O_WRONLY | libc::O_CLOEXEC, 0o600)) };
        Ok(())
    };
    let variables =
        facts.0.keys().map(|key| (format!("STEPWATCH_{}", key.to_uppercase()), facts.get(key).unwrap_or_default()));
    let mut command = Command::new(&hook.command[0]);
    command
        .args(&hook.command[1..])
        .current_dir(&hook.folder)
        .envs(variables)
        .env_remove("NOTIFY_SOCKET")
        .stdin(Stdio::null())
        .stdout(std::io::stderr());
    // SAFETY: as above.
    match unsafe { command.pre_exec(leave_mark) }.spawn() {
        Ok(child) => Ok(Some(child)),
        Err(error) => bail!("cannot start {}: {error}", hook.command[0]),
    }
}
