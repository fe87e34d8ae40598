//! The daemon as a service: its server, its signals, systemd, and the tools that people watch it with.

use std::os::unix::net::UnixDatagram;
use std::process::Command;
use std::time::Duration;

use serde_json::json;

use crate::support::*;

#[test]
fn the_server_is_read_only_and_refuses_a_foreign_host() {
    let scene = Scene::new();
    scene.write("watch.yaml", "allow_hosts: [lab.example]\ndir: out");
    let daemon = scene.watch("--config watch.yaml");
    let status = |line: &str, host: &str| daemon.request(line, host)[9..12].to_owned();
    for host in ["localhost:9000", "127.0.0.1", "[::1]:8417", "LAB.example"] {
        assert_eq!(status("GET /", host), "200", "{host}");
    }
    for (path, host) in
        [("/", "rebound.example"), ("/metrics", "127.0.0.1.rebound.example"), ("/api/runs", "localhost.example:80")]
    {
        assert_eq!(status(&format!("GET {path}"), host), "403", "{host}");
    }
    assert_eq!(status("POST /api/runs", "localhost"), "405");
    assert_eq!(status("GET /api/run?name=absent", "localhost"), "404");
}

#[test]
fn systemd_is_told_of_readiness_and_its_watchdog_is_fed() {
    let scene = Scene::with_steps(&[22]);
    let (path, socket) = (scene.path("notify"), UnixDatagram::bind(scene.path("notify")).unwrap());
    socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    // systemd sets WATCHDOG_PID between fork and exec, as this shell does.
    let mut command = Command::new("sh");
    command
        .args(["-c", "WATCHDOG_PID=$$ exec \"$0\" watch out --listen 127.0.0.1:0 --state state", BINARY])
        .current_dir(scene.path(""));
    let _daemon = scene.start(command.env("NOTIFY_SOCKET", path).env("WATCHDOG_USEC", "100000"));
    let receive = || {
        let mut message = [0; 512];
        let length = socket.recv(&mut message).unwrap();
        String::from_utf8_lossy(&message[..length]).into_owned()
    };
    assert_has(receive(), "READY=1");
    let beat = wait_for("a status with the verdict", || {
        Some(receive()).filter(|message| message.contains("STATUS=out: too_early at step 22"))
    });
    assert_has(beat, "WATCHDOG=1");
}

#[test]
fn sighup_replays_what_was_added_and_keeps_the_old_config_if_the_new_is_wrong() {
    let scene = Scene::with_steps(&[22, 44]);
    scene.write("p.txt", "The baker\n");
    scene.write("watch.yaml", "dir: out\nprompts: p.txt\nval: {val: val.jsonl}");
    let mut daemon = scene.watch("--config watch.yaml");
    wait_for("the sheet", || (scene.count("generations") == 2).then_some(()));

    scene.write("watch.yaml", "dir: out\nvla: val.jsonl");
    daemon.signal(libc::SIGHUP);
    daemon.wait_for_log("keeping the config as it was");
    scene.save(66, 66);
    assert_scored_as(&scene.wait_for_steps(&[22, 44, 66]), 66, 66);
    wait_for("the sheet", || (scene.count("generations") == 3).then_some(()));
    // While a copy of step 44 is left, it would be replayed from that.
    wait_for("the former best to go", || (crate::keeping::kept_steps(&scene.status()) == [66]).then_some(()));

    std::fs::remove_dir_all(scene.path("out/checkpoint-44")).unwrap();
    scene.write("p.txt", "If the kettle is\nThe baker\n");
    scene.write("watch.yaml", "dir: out\nprompts: p.txt\nval: {val: val.jsonl, seen: train.jsonl}");
    daemon.signal(libc::SIGHUP);
    wait_for("the replay", || daemon.metric(r#"generations_total{run="out"}"#).filter(|&count| count == 5.0));
    let run = scene.status();
    for step in [22, 66] {
        assert_close(&at(&run, step)["splits"]["seen"]["loss"], expected(step, "train_loss"));
    }
    assert_scored_as(&run, 44, 44);
    assert_eq!((scene.count("generations"), scene.count("losses")), (5, 5));
    assert_eq!(daemon.stop().code(), Some(0));
}

#[test]
fn sigterm_does_not_wait_for_a_worker() {
    let scene = Scene::with_steps(&[22]);
    let mut daemon = scene.watch("out --max-new-tokens 4096 --ignore-eos");
    let worker = wait_for("a worker", || daemon.workers().pop());
    kill(worker, libc::SIGSTOP);
    assert_eq!(daemon.stop().code(), Some(0));
    wait_for("the worker to end", || (!is_alive(worker)).then_some(()));
}

#[test]
fn init_writes_a_config_that_works() {
    let scene = Scene::new();
    scene.save_in("runs/a: #b", 88, 88);
    Finished::of(scene.command("init").arg("runs/a: #b")).ok();
    let run = scene.once("--config watch.yaml --prompts none");
    assert_scored_as(&run, 88, 88);
    assert_close(&at(&run, 88)["splits"]["train"]["loss"], expected(88, "train_loss"));
    scene.run("init runs").refused(1, &["watch.yaml", "exists"]);

    scene.run("init @nanogpt-char --out own.yaml").ok();
    assert_eq!(
        scene.json("check --config own.yaml")["runs"][0]["sets"][0]["path"],
        json!(fixture("nanogpt-char/data/val.bin").canonicalize().unwrap())
    );
}

#[test]
fn completions_work_in_bash() {
    let scene = Scene::new();
    scene.write("completion.bash", scene.run("completions bash").ok().stdout);
    let ask = "source completion.bash; COMP_WORDS=(stepwatch w); COMP_CWORD=1; _stepwatch stepwatch w stepwatch; echo \"${COMPREPLY[@]}\"";
    assert_eq!(Finished::of(Command::new("bash").args(["-c", ask]).current_dir(scene.path(""))).ok().stdout, "watch\n");
}

#[test]
#[ignore = "needs systemd-analyze"]
fn the_units_verify() {
    let scene = Scene::new();
    // It checks that the program exists, so the units are pointed at this build.
    for (unit, installed) in [
        ("stepwatch@.service", "/usr/local/bin/stepwatch"),
        ("user/stepwatch.service", "%h/.cargo/bin/stepwatch"),
        ("stepwatch.slice", "\0"),
    ] {
        scene.write(unit, std::fs::read_to_string(repo("systemd").join(unit)).unwrap().replace(installed, BINARY));
    }
    for arguments in [&["./stepwatch@.service", "./stepwatch.slice"][..], &["--user", "user/stepwatch.service"]] {
        let mut command = Command::new("systemd-analyze");
        let verified = Finished::of(
            command.arg("verify").args(arguments).current_dir(scene.path("")).env("XDG_RUNTIME_DIR", scene.path("")),
        )
        .ok();
        assert_eq!(verified.stdout + &verified.stderr, "");
    }
}

fn node(file: &str) {
    Finished::of(Command::new("node").arg("--test").arg(repo("tests/node").join(file)).env("STEPWATCH", BINARY)).ok();
}

#[test]
#[ignore = "needs Chromium and `npm ci`"]
fn chromium_drives_the_page_and_the_report() {
    node("page.test.js");
}

#[test]
#[ignore = "needs Prometheus, Alertmanager and `npm ci`"]
fn prometheus_scrapes_and_alertmanager_notifies() {
    node("alerts.test.js");
}
