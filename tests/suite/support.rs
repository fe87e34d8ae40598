use std::ffi::OsStr;
use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::TempDir;

pub const BINARY: &str = env!("CARGO_BIN_EXE_stepwatch");

pub fn repo(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub fn fixture(path: &str) -> PathBuf {
    repo("tests/fixtures").join(path)
}

pub fn read_json(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

pub fn edit_json(path: impl AsRef<Path>, edit: impl FnOnce(&mut Value)) {
    let mut value = read_json(&path);
    edit(&mut value);
    fs::write(path, value.to_string()).unwrap();
}

/// The example run's checkpoint at this step.
pub fn example(step: u64) -> PathBuf {
    repo(&format!("examples/overfit/run/checkpoint-{step}"))
}

/// PyTorch's `val_loss`, `train_loss` or `val_bpb` for that checkpoint.
pub fn expected(step: u64, key: &str) -> f64 {
    let all = read_json(fixture("overfit.expected.json"));
    all["checkpoints"].as_array().unwrap().iter().find(|one| one["step"] == step).unwrap()[key].as_f64().unwrap()
}

#[track_caller]
pub fn assert_close(found: &Value, expected: f64) {
    assert!(found.as_f64().is_some_and(|found| (found - expected).abs() < 1e-4), "{found} is not {expected}");
}

#[track_caller]
pub fn assert_has(text: impl AsRef<str>, part: &str) {
    assert!(text.as_ref().contains(part), "{part:?} is not in:\n{}", text.as_ref());
}

/// Copies a file or a folder. Names sort so that `trainer_state.json` comes after the weights, as in a real save.
pub fn copy(from: impl AsRef<Path>, to: impl AsRef<Path>) {
    let (from, to) = (from.as_ref(), to.as_ref());
    fs::create_dir_all(if from.is_dir() { to } else { to.parent().unwrap() }).unwrap();
    if from.is_dir() {
        stepwatch::files::children(from).iter().for_each(|path| copy(path, to.join(path.file_name().unwrap())));
    } else {
        fs::write(to, fs::read(from).unwrap()).unwrap();
    }
}

#[track_caller]
pub fn wait_for<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(120);
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(40));
    }
}

pub struct Finished {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self { code: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        assert_eq!(self.code, Some(0), "{}{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {}{}", self.stdout, self.stderr))
    }

    /// Checks that it failed with this code and one line that has each of `parts`.
    #[track_caller]
    pub fn refused(&self, code: i32, parts: &[&str]) {
        assert_eq!((self.code, self.stderr.lines().count()), (Some(code), 1), "{}", self.stderr);
        parts.iter().for_each(|part| assert_has(&self.stderr, part));
    }
}

/// A scratch folder to work in. It has the example's `val.jsonl` and `train.jsonl`, and results go to its `state`.
pub struct Scene(TempDir);

impl Scene {
    pub fn new() -> Self {
        let scene = Self(tempfile::tempdir().unwrap());
        ["val.jsonl", "train.jsonl"]
            .iter()
            .for_each(|name| copy(repo("examples/overfit").join(name), scene.path(name)));
        scene
    }

    /// With these of the example's checkpoints in `out`.
    pub fn with_steps(steps: &[u64]) -> Self {
        let scene = Self::new();
        steps.iter().for_each(|&step| scene.save(step, step));
        scene
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    /// Saves the example's checkpoint `from` as `out/checkpoint-STEP`.
    pub fn save(&self, from: u64, step: u64) {
        self.save_in("out", from, step);
    }

    pub fn save_in(&self, run: &str, from: u64, step: u64) {
        let folder = self.path(format!("{run}/checkpoint-{step}"));
        let mut state = read_json(example(from).join("trainer_state.json"));
        state["global_step"] = step.into();
        let _ = fs::remove_file(folder.join("trainer_state.json"));
        for file in
            stepwatch::files::children(&example(from)).iter().filter(|file| !file.ends_with("trainer_state.json"))
        {
            copy(file, folder.join(file.file_name().unwrap()));
        }
        fs::write(folder.join("trainer_state.json"), state.to_string()).unwrap();
    }

    /// As a checkpoint of an experiment with a log of its own, which has an entry every ten steps.
    pub fn save_other_experiment(&self, run: &str, from: u64, step: u64) {
        let draft = format!("draft-of-{}", run.replace('/', "-"));
        self.save_in(&draft, from, step);
        let name = format!("checkpoint-{step}");
        edit_json(self.path(&draft).join(&name).join("trainer_state.json"), |state| {
            let steps = (10..step).step_by(10).chain([step]);
            state["log_history"] =
                steps.map(|step| serde_json::json!({"step": step, "loss": 50.0 / step as f64})).collect();
            state["max_steps"] = 1000.into();
        });
        copy(self.path(&draft).join(&name), self.path(run).join(name));
        fs::remove_dir_all(self.path(draft)).unwrap();
    }

    /// Saves the example up to this step as a trainer with `save_total_limit=2` would, with `watch --once` after each save.
    pub fn replay(&self, run: &str, arguments: &str, last_step: u64) {
        for step in (22..=last_step).step_by(22) {
            self.save_in(run, step, step);
            let _ = fs::remove_dir_all(self.path(format!("{run}/checkpoint-{}", step.saturating_sub(44))));
            self.once(arguments);
        }
    }

    #[track_caller]
    pub fn shell(&self, line: &str) {
        Finished::of(Command::new("sh").args(["-c", line]).current_dir(self.0.path())).ok();
    }

    /// `line` is split at spaces. `@` stands for the fixtures' folder.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(BINARY);
        let word = |word: &str| word.strip_prefix('@').map_or(PathBuf::from(word), fixture);
        command.args(line.split_whitespace().map(word)).current_dir(self.0.path());
        command
            .env("STEPWATCH_STATE", self.path("state"))
            .env("NANOCHAT_BASE_DIR", self.path("nothing"))
            .env("COLUMNS", "120");
        command
    }

    pub fn run(&self, line: &str) -> Finished {
        Finished::of(&mut self.command(line))
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        self.run(&format!("{line} --json")).ok().json()
    }

    /// The first run's status after `watch --once`.
    #[track_caller]
    pub fn once(&self, arguments: &str) -> Value {
        self.json(&format!("watch --once {arguments}"))["runs"][0].take()
    }

    /// The first run's status, or null before there is one.
    pub fn status(&self) -> Value {
        serde_json::from_str::<Value>(&self.run("status --json").stdout).unwrap_or_default()["runs"][0].clone()
    }

    /// Those of all runs, in order.
    pub fn names(&self) -> Vec<String> {
        let runs = self.json("status")["runs"].take();
        runs.as_array().unwrap().iter().map(|run| run["name"].as_str().unwrap().to_owned()).collect()
    }

    /// Waits until exactly these steps are on the curve, all with whole results.
    #[track_caller]
    pub fn wait_for_steps(&self, steps: &[u64]) -> Value {
        wait_for(&format!("steps {steps:?}"), || self.with_results_at(steps).filter(|run| run["part_scored"] == 0))
    }

    #[track_caller]
    pub fn wait_for_first_stages(&self, steps: &[u64]) -> Value {
        wait_for(&format!("first stages of {steps:?}"), || self.with_results_at(steps))
    }

    fn with_results_at(&self, steps: &[u64]) -> Option<Value> {
        let evaluated: Vec<_> = steps.iter().map(|&step| (step, "evaluated".into())).collect();
        Some(self.status()).filter(|run| states(run) == evaluated)
    }

    pub fn database(&self) -> rusqlite::Connection {
        rusqlite::Connection::open(self.path("state/stepwatch.db")).unwrap()
    }

    pub fn count(&self, from: &str) -> i64 {
        self.database().query_row(&format!("SELECT count(*) FROM {from}"), [], |row| row.get(0)).unwrap()
    }

    pub fn watch(&self, arguments: &str) -> Daemon {
        self.watch_with(arguments, &[])
    }

    /// It claims no busy cores, or other tests that run meanwhile would decide whether it scores in stages.
    pub fn watch_with(&self, arguments: &str, environment: &[(&str, &OsStr)]) -> Daemon {
        let arguments = format!("--cpu-share 0 {arguments}");
        self.start(self.command(&format!("watch --listen 127.0.0.1:0 {arguments}")).envs(environment.iter().copied()))
    }

    /// Returns once it is listening.
    pub fn start(&self, command: &mut Command) -> Daemon {
        let log = self.path("daemon.log");
        let child = command.stdout(Stdio::null()).stderr(fs::File::create(&log).unwrap()).spawn().unwrap();
        let mut daemon = Daemon { child, log, address: String::new() };
        daemon.address = wait_for("the daemon to listen", || {
            assert!(daemon.child.try_wait().unwrap().is_none(), "{}", daemon.log());
            Some(daemon.log().split_once("http://")?.1.split_once('/')?.0.to_owned())
        });
        daemon
    }
}

pub fn states(run: &Value) -> Vec<(u64, String)> {
    let each = run["checkpoints"].as_array().into_iter().flatten();
    each.map(|one| (one["step"].as_u64().unwrap(), one["state"].as_str().unwrap().to_owned())).collect()
}

/// The checkpoint at this step in a run's status.
pub fn at(run: &Value, step: u64) -> &Value {
    run["checkpoints"].as_array().into_iter().flatten().find(|one| one["step"] == step).unwrap_or(&Value::Null)
}

/// Checks that the result at `step` is PyTorch's for the example's checkpoint `from`.
#[track_caller]
pub fn assert_scored_as(run: &Value, step: u64, from: u64) {
    assert_close(&at(run, step)["splits"]["val"]["loss"], expected(from, "val_loss"));
}

pub struct Daemon {
    pub child: Child,
    log: PathBuf,
    pub address: String,
}

impl Daemon {
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap()).into_owned()
    }

    #[track_caller]
    pub fn wait_for_log(&self, part: &str) {
        wait_for(part, || self.log().contains(part).then_some(()));
    }

    /// The whole response, head and body.
    pub fn request(&self, line: &str, host: &str) -> String {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        write!(stream, "{line} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n").unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).unwrap();
        response
    }

    pub fn get(&self, path: &str) -> String {
        self.request(&format!("GET {path}"), &self.address).split_once("\r\n\r\n").unwrap().1.to_owned()
    }

    /// The value of one series, written as in the exposition without the common prefix.
    pub fn metric(&self, series: &str) -> Option<f64> {
        self.get("/metrics")
            .lines()
            .find_map(|line| line.strip_prefix("stepwatch_")?.strip_prefix(series)?.trim().parse().ok())
    }

    pub fn signal(&self, signal: i32) {
        kill(self.child.id(), signal);
    }

    pub fn stop(&mut self) -> ExitStatus {
        self.signal(libc::SIGTERM);
        self.child.wait().unwrap()
    }

    /// The process ids of its workers.
    pub fn workers(&self) -> Vec<u32> {
        let parent = self.child.id().to_string();
        let processes = stepwatch::files::children(Path::new("/proc"))
            .into_iter()
            .filter_map(|path| stepwatch::files::name(&path).parse().ok());
        processes.filter(|&pid| process_field(pid, 1).as_ref() == Some(&parent) && is_alive(pid)).collect()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the daemon's log:\n{}", self.log());
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub fn kill(pid: u32, signal: i32) {
    unsafe { libc::kill(pid as i32, signal) };
}

/// A field of `/proc/PID/stat`, counted from the state.
pub fn process_field(pid: u32, index: usize) -> Option<String> {
    Some(fs::read_to_string(format!("/proc/{pid}/stat")).ok()?.rsplit_once(") ")?.1.split(' ').nth(index)?.to_owned())
}

pub fn is_alive(pid: u32) -> bool {
    process_field(pid, 0).is_some_and(|state| state != "Z")
}

/// Rewrites the tensors of a safetensors file, each as its name, type, shape and bytes.
pub fn edit_tensors(
    path: impl AsRef<Path>,
    edit: impl FnOnce(&mut Vec<(String, safetensors::Dtype, Vec<usize>, Vec<u8>)>),
) {
    let bytes = fs::read(&path).unwrap();
    let parts = |(name, view): (String, safetensors::tensor::TensorView)| {
        (name, view.dtype(), view.shape().to_vec(), view.data().to_vec())
    };
    let mut tensors: Vec<_> =
        safetensors::SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().map(parts).collect();
    tensors.sort_by(|a, b| a.0.cmp(&b.0));
    edit(&mut tensors);
    let views = tensors.iter().map(|(name, dtype, shape, data)| {
        (name, safetensors::tensor::TensorView::new(*dtype, shape.clone(), data).unwrap())
    });
    fs::write(path, safetensors::serialize(views, None).unwrap()).unwrap();
}

/// Runs a script of `tests/python`, and returns the JSON on each line that it prints.
pub fn python(script: &str, arguments: &[&OsStr]) -> Vec<Value> {
    let mut command = Command::new("python");
    command.args(["-B", "-W", "ignore"]).arg(repo("tests/python").join(script)).args(arguments);
    Finished::of(&mut command).ok().stdout.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}

/// Every name below a folder, with its size and its time of last change.
pub fn snapshot(path: &Path) -> Vec<(PathBuf, u64, std::time::SystemTime)> {
    let about = path.symlink_metadata().unwrap();
    let below = if about.is_dir() { stepwatch::files::children(path) } else { Vec::new() };
    [(path.to_owned(), about.len(), about.modified().unwrap())]
        .into_iter()
        .chain(below.iter().flat_map(|child| snapshot(child)))
        .collect()
}

impl Scene {
    /// What must hold after any fault, once the test has stopped writing to `out`: each of these steps gets exactly one
    /// result, PyTorch's for the example's checkpoint beside it; `earlier` other results are still stored; `out` is untouched.
    #[track_caller]
    pub fn assert_settles(&self, steps: &[(u64, u64)], earlier: usize) {
        let before = snapshot(&self.path("out"));
        let is_right = |run: &Value, (step, from): (u64, u64)| {
            at(run, step)["splits"]["val"]["loss"]
                .as_f64()
                .is_some_and(|loss| (loss - expected(from, "val_loss")).abs() < 1e-4)
        };
        let run = wait_for(&format!("the results {steps:?}"), || {
            Some(self.status()).filter(|run| steps.iter().all(|&pair| is_right(run, pair)) && run["backlog"] == 0)
        });
        assert_eq!(
            (self.count("curve WHERE run = 'out'"), self.count("losses")),
            (steps.len() as i64, (steps.len() + earlier) as i64),
            "{run}"
        );
        assert_eq!(
            self.database().query_row("PRAGMA integrity_check", [], |row| row.get::<_, String>(0)).unwrap(),
            "ok"
        );
        assert_eq!(snapshot(&self.path("out")), before);
    }
}

/// The flags of a daemon that scores `out` and generates nothing.
pub const SCORING: &str = "out --val val.jsonl --prompts none --threads 1";
