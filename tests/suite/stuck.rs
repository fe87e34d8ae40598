//! A mount or a download that does not answer holds up its own run, and nothing else.

use std::net::TcpListener;
use std::os::unix::net::UnixDatagram;
use std::process::{Child, Command};
use std::time::Duration;

use serde_json::json;

use crate::support::*;

/// `mount`, served from `server` by a process that can be frozen.
struct Share<'a> {
    scene: &'a Scene,
    server: Child,
}

impl<'a> Share<'a> {
    fn new(scene: &'a Scene) -> Self {
        scene.shell("mkdir -p server mount && touch server/here");
        let no_caches = "attr_timeout=0,entry_timeout=0,negative_timeout=0";
        let server =
            Command::new("bindfs").args(["-f", "-o", no_caches, "server", "mount"]).current_dir(scene.path("")).spawn();
        let share = Self { scene, server: server.unwrap() };
        wait_for("the mount", || scene.path("mount/here").exists().then_some(()));
        share
    }

    fn freeze(&self, is_frozen: bool) {
        kill(self.server.id(), if is_frozen { libc::SIGSTOP } else { libc::SIGCONT });
    }
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        let _ = self.server.kill().and_then(|()| self.server.wait());
        let _ = Command::new("umount").arg("--lazy").arg(self.scene.path("mount")).status();
    }
}

fn wait_for_step(daemon: &Daemon, run: &str, step: f64) {
    wait_for(&format!("step {step} of {run}"), || {
        daemon.metric(&format!(r#"evaluated_step{{run="{run}"}}"#)).filter(|&found| found == step)
    });
}

fn wait_until_stuck(daemon: &Daemon, run: &str, is_stuck: bool) {
    let series = format!(r#"run_stuck{{run="{run}"}}"#);
    wait_for(&series, || daemon.metric(&series).filter(|&found| found == f64::from(is_stuck)));
}

#[test]
#[ignore = "needs root and bindfs"]
fn a_mount_that_is_stuck_from_the_start_or_later_stalls_one_run_of_a_glob() {
    let scene = Scene::new();
    let share = Share::new(&scene);
    scene.save_in("server/far", 22, 22);
    scene.save_other_experiment("runs/near", 22, 10);
    scene.shell("ln -s ../mount/far runs/far");
    share.freeze(true);
    let mut daemon = scene.watch("runs/* --val val.jsonl --prompts none");
    wait_for_step(&daemon, "near", 10.0);
    wait_until_stuck(&daemon, "far", true);
    share.freeze(false);
    wait_for_step(&daemon, "far", 22.0);

    share.freeze(true);
    scene.save_other_experiment("runs/near", 44, 20);
    wait_for_step(&daemon, "near", 20.0);
    wait_for("the word", || scene.run("status").ok().stdout.contains("far: too_early (stuck)").then_some(()));
    assert_eq!(daemon.stop().code(), Some(0));
}

#[test]
#[ignore = "needs root and bindfs"]
fn data_on_a_stuck_mount_stalls_only_the_run_that_needs_it() {
    let scene = Scene::with_steps(&[22]);
    let share = Share::new(&scene);
    scene.save_other_experiment("far", 22, 10);
    copy(scene.path("val.jsonl"), scene.path("server/val.jsonl"));
    scene.write("watch.yaml", "{prompts: none, runs: [{dir: far, val: mount/val.jsonl}, {dir: out, val: val.jsonl}]}");
    share.freeze(true);
    let daemon = scene.watch("--config watch.yaml");
    wait_for_step(&daemon, "out", 22.0);
    wait_until_stuck(&daemon, "far", true);
    share.freeze(false);
    wait_for_step(&daemon, "far", 10.0);
    wait_until_stuck(&daemon, "far", false);
}

/// A hub that takes connections and never answers.
fn silent_hub(scene: &Scene, command: &mut Command) -> TcpListener {
    let hub = TcpListener::bind("127.0.0.1:0").unwrap();
    command.env("HF_ENDPOINT", format!("http://{}", hub.local_addr().unwrap())).env_remove("HF_HUB_OFFLINE");
    command.env("HF_HOME", scene.path("hub")).env("XDG_CACHE_HOME", scene.path("cache")).env("NO_PROXY", "127.0.0.1");
    hub
}

#[test]
fn downloads_that_never_end_hold_up_neither_the_start_nor_the_only_worker() {
    let scene = Scene::new();
    scene.save_other_experiment("tasked", 22, 10);
    scene.save_in("tokenless", 44, 44);
    scene.shell("rm tokenless/*/tokenizer*");
    let runs =
        json!([{"dir": "tasked", "tasks": ["piqa"]}, {"dir": "tokenless", "tokenizer": "some/name"}, {"dir": "out"}]);
    scene.write("watch.yaml", json!({"val": "val.jsonl", "prompts": "none", "runs": runs}).to_string());
    let mut command = scene.command("watch --config watch.yaml --listen 127.0.0.1:0");
    let _hub = silent_hub(&scene, &mut command);
    let mut daemon = scene.start(&mut command);
    wait_for("the worker that will wait", || daemon.workers().pop());
    scene.save(88, 88);
    wait_for_step(&daemon, "out", 88.0);
    ["tasked", "tokenless"].into_iter().for_each(|run| wait_until_stuck(&daemon, run, true));
    assert_eq!(daemon.stop().code(), Some(0));
}

#[test]
fn the_watchdog_is_not_fed_while_every_run_is_stuck() {
    let scene = Scene::with_steps(&[22]);
    let socket = UnixDatagram::bind(scene.path("notify")).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    let mut command = Command::new("sh");
    let line = "WATCHDOG_PID=$$ exec \"$0\" watch out --task piqa --listen 127.0.0.1:0 --state state";
    command
        .args(["-c", line, BINARY])
        .current_dir(scene.path(""))
        .env("NOTIFY_SOCKET", scene.path("notify"))
        .env("WATCHDOG_USEC", "200000");
    let _hub = silent_hub(&scene, &mut command);
    let _daemon = scene.start(&mut command);
    let receive = || {
        let mut message = [0; 512];
        let length = socket.recv(&mut message).unwrap();
        String::from_utf8_lossy(&message[..length]).into_owned()
    };
    assert_has(receive(), "READY=1");
    let first = wait_for("the status", || Some(receive()).filter(|message| message.contains("STATUS=out: stuck")));
    assert!([first, receive(), receive()].iter().all(|message| !message.contains("WATCHDOG")));
}
