//! What can happen to the daemon and its workers.

use std::time::Duration;

use rand::{RngExt, SeedableRng};

use crate::support::*;

#[test]
fn two_hundred_kills_lose_nothing_and_repeat_nothing() {
    const STEPS: u64 = 100;
    let (scene, mut random) = (Scene::new(), rand_pcg::Pcg64::seed_from_u64(9));
    scene.write("watch.yaml", "workers: 2");
    let arguments = "out --config watch.yaml --val val.jsonl --prompts @prompts.txt --max-new-tokens 8 --threads 1";
    let from = |step: u64| 22 * (1 + step % 10);
    let (mut daemon, mut saved, mut recorded, mut kills) = (scene.watch(arguments), 0, 0, 0);
    while kills < 200 {
        // There is always work left to interrupt.
        while saved < STEPS.min(kills / 2 + 3) {
            saved += 1;
            scene.save(from(saved), saved);
        }
        std::thread::sleep(Duration::from_micros(random.random_range(0..80_000)));
        let workers = daemon.workers();
        if let Some(&worker) = workers.first().filter(|_| random.random_bool(0.6)) {
            kill(worker, libc::SIGKILL);
        } else {
            drop(daemon);
            wait_for("its workers to end", || workers.iter().all(|&worker| !is_alive(worker)).then_some(()));
            daemon = scene.watch(arguments);
        }
        let now = scene.count("losses");
        assert!(now >= recorded);
        (recorded, kills) = (now, kills + 1);
    }
    drop(daemon);
    let _daemon = scene.watch(arguments);
    scene.assert_settles(&(1..=STEPS).map(|step| (step, from(step))).collect::<Vec<_>>(), 0);
    wait_for("every sheet", || (scene.count("sheet") == 6 * STEPS as i64).then_some(()));
    assert_eq!(
        scene.count("(SELECT DISTINCT step % 10, prompt, text FROM sheet)"),
        60,
        "the same weights wrote the same text"
    );
}

/// A daemon whose first worker stays busy until it is dealt with.
fn with_a_stuck_worker(config: &str) -> (Scene, Daemon, u32) {
    let scene = Scene::with_steps(&[22]);
    scene.write("watch.yaml", config);
    // The first worker reports that it has started, and then does nothing.
    scene.write("launch.sh", "if mkdir first 2>/dev/null; then echo '\"Started\"'; exec sleep 600; fi; exec \"$@\"");
    let daemon = scene.watch(&format!("{SCORING} --config watch.yaml --device cpu"));
    let worker = wait_for("a worker", || daemon.workers().pop().filter(|_| scene.path("first").exists()));
    (scene, daemon, worker)
}

#[test]
fn a_hung_worker_is_ended_and_its_checkpoint_tried_again() {
    let (scene, daemon, worker) = with_a_stuck_worker("launcher: [sh, launch.sh]\ntimeout_seconds: 5");
    kill(worker, libc::SIGSTOP);
    scene.assert_settles(&[(22, 22)], 0);
    assert!(daemon.metric(r#"evaluation_failures_total{run="out",reason="timeout"}"#) >= Some(1.0));
    assert!(!is_alive(worker));
}

#[test]
fn a_worker_killed_for_memory_costs_one_attempt() {
    let (scene, daemon, worker) = with_a_stuck_worker("launcher: [sh, launch.sh]");
    kill(worker, libc::SIGKILL);
    scene.assert_settles(&[(22, 22)], 0);
    assert_eq!(daemon.metric(r#"evaluation_failures_total{run="out",reason="oom"}"#), Some(1.0));
    wait_for("the streak to end", || {
        daemon.metric(r#"evaluation_failure_streak{run="out"}"#).filter(|&streak| streak == 0.0)
    });
}

#[test]
fn a_scorer_does_not_outlive_the_daemon() {
    let scene = Scene::with_steps(&[22]);
    scene.write("watch.yaml", "scorer: [sh, -c, 'echo $$ > pid.tmp; mv pid.tmp pid; exec sleep 600']");
    let daemon = scene.watch(&format!("{SCORING} --config watch.yaml"));
    let scorer = wait_for("the scorer", || std::fs::read_to_string(scene.path("pid")).ok()?.trim().parse().ok());
    drop(daemon);
    wait_for("the scorer to end", || (!is_alive(scorer)).then_some(()));
}

#[test]
fn retries_back_off_and_a_refusal_is_not_retried() {
    let scene = Scene::with_steps(&[22]);
    scene.save_in("odd", 22, 22);
    edit_json(scene.path("odd/checkpoint-22/config.json"), |config| config["model_type"] = "mamba".into());
    scene.write("watch.yaml", "runs: [{dir: out, scorer: ['false']}, {dir: odd}]");
    let daemon = scene.watch("--config watch.yaml");
    daemon.wait_for_log("trying again in 60 s");
    let log = daemon.log();
    assert_eq!(
        log.split("trying again in ").skip(1).map(|rest| rest.split(' ').next().unwrap()).collect::<Vec<_>>(),
        ["2", "10", "60"]
    );
    wait_for("the streak", || daemon.metric(r#"evaluation_failure_streak{run="out"}"#).filter(|&streak| streak == 3.0));
    for (series, value) in [
        (r#"unsupported{run="odd"}"#, 1.0),
        (r#"evaluations_total{run="odd"}"#, 1.0),
        (r#"unsupported{run="out"}"#, 0.0),
    ] {
        assert_eq!(daemon.metric(series), Some(value), "{series}");
    }
}

#[test]
fn a_second_daemon_and_a_taken_port_are_refused_by_name() {
    let scene = Scene::with_steps(&[22]);
    let daemon = scene.watch(SCORING);
    scene
        .run("watch out --listen 127.0.0.1:0")
        .refused(1, &["another stepwatch", &daemon.child.id().to_string(), "state"]);
    scene
        .run(&format!("watch out --state other --listen {}", daemon.address))
        .refused(1, &[&daemon.address, "--listen"]);
    scene.assert_settles(&[(22, 22)], 0);
}

#[test]
fn workers_run_side_by_side_and_waiting_in_a_queue_is_not_a_hang() {
    let scene = Scene::with_steps(&[22, 44, 66]);
    scene.write(
        "watch.yaml",
        r#"{workers: 3, timeout_seconds: 5, launcher: [sh, -c, 'until [ -e go ]; do sleep 0.1; done; exec "$@"', sh]}"#,
    );
    let daemon = scene.watch(&format!("{SCORING} --config watch.yaml"));
    let mut queued = wait_for("three workers", || Some(daemon.workers()).filter(|workers| workers.len() == 3));
    std::thread::sleep(Duration::from_secs(6));
    queued.retain(|&worker| is_alive(worker));
    assert_eq!(queued.len(), 3);
    scene.write("go", "");
    scene.assert_settles(&[(22, 22), (44, 44), (66, 66)], 0);
}

#[test]
fn a_launcher_still_finds_the_binary_after_an_upgrade_and_one_that_cannot_work_says_so() {
    let scene = Scene::with_steps(&[22]);
    scene.write("watch.yaml", "launcher: [env]");
    let install = || scene.shell(&format!("cp {BINARY} new && mv new stepwatch"));
    install();
    let mut command = std::process::Command::new(scene.path("stepwatch"));
    command.args(format!("watch {SCORING} --config watch.yaml --state state --listen 127.0.0.1:0").split(' '));
    let daemon = scene.start(command.current_dir(scene.path("")));
    scene.assert_settles(&[(22, 22)], 0);
    install();
    scene.save(44, 44);
    scene.assert_settles(&[(22, 22), (44, 44)], 0);
    assert!(!daemon.log().contains("failed"));

    let mut worker = std::process::Command::new("sh");
    let answer = Finished::of(worker.args(["-c", r#"echo '{"format": 1}' | "$0" worker"#, BINARY])).stdout;
    assert_has(answer, "restart the daemon");
}
