//! `on_verdict` while scoring is behind, and while the daemon is being stopped.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::support::*;

/// It notes the step, the best step, and whether the best's path has the weights of step 88 at that moment.
fn config(more: Value) -> String {
    let note = format!(
        r#"cmp -s "$STEPWATCH_BEST_PATH/model.safetensors" {}/model.safetensors && is=right
           echo "$STEPWATCH_STEP $STEPWATCH_BEST_STEP ${{STEPWATCH_BEST_PATH##*/state/}} $is" >> fired"#,
        example(88).display()
    );
    let mut config =
        json!({"dir": "out", "val": "val.jsonl", "prompts": "none", "on_verdict": {"command": ["sh", "-c", note]}});
    config.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    config.to_string()
}

fn fired(scene: &Scene) -> String {
    fs::read_to_string(scene.path("fired")).unwrap_or_default()
}

#[test]
fn it_fires_once_when_scoring_is_always_a_checkpoint_behind() {
    let scene = Scene::with_steps(&[22]);
    let one_at_a_time = ["sh", "-c", r#"touch queued; until rm go 2>/dev/null; do sleep 0.02; done; exec "$@""#, "sh"];
    scene.write("watch.yaml", config(json!({"launcher": one_at_a_time})));
    let daemon = scene.watch("--config watch.yaml");
    for step in (44..=198).step_by(22) {
        wait_for("a worker", || fs::remove_file(scene.path("queued")).ok());
        scene.save(step, step);
        wait_for("the save to be seen", || at(&scene.status(), step).is_object().then_some(()));
        scene.write("go", "");
        wait_for("the result", || (at(&scene.status(), step - 22)["state"] == "evaluated").then_some(()));
        if step - 22 == 132 {
            wait_for("the hook", || (!fired(&scene).is_empty()).then_some(()));
        }
    }
    assert_eq!(daemon.log().matches("on_verdict fires").count(), 1);
    assert_eq!(fired(&scene), "132 88 kept/out/best right\n");
}

#[test]
fn on_a_backlog_it_waits_for_the_true_best_and_for_its_copy() {
    let scene = Scene::with_steps(&[22, 44, 66, 88, 110, 132, 154, 176]);
    scene.write("watch.yaml", config(json!({"workers": 2})));
    let _daemon = scene.watch("--config watch.yaml");
    assert_eq!(
        wait_for("the hook", || Some(fired(&scene)).filter(|said| !said.is_empty())),
        "176 88 kept/out/best right\n"
    );
}

#[test]
fn a_change_of_settings_does_not_fire_it_again_and_a_resume_that_overfits_again_does() {
    let scene = Scene::new();
    scene.write("watch.yaml", config(json!({})));
    scene.replay("out", "--config watch.yaml", 132);
    scene.save(154, 154);
    scene.once("--config watch.yaml --sample-bytes 4KiB");
    assert_eq!(fired(&scene), "132 88 kept/out/best right\n");

    // From the kept best, with another learning rate.
    scene.shell("rm -r out/* && cp -r state/kept/out/best out/checkpoint-88");
    for (from, step) in [(176, 110), (198, 132)] {
        scene.save(from, step);
        edit_json(scene.path(format!("out/checkpoint-{step}/trainer_state.json")), |state| {
            state["log_history"][8]["loss"] = json!(0.3)
        });
        scene.once("--config watch.yaml");
    }
    assert_eq!(fired(&scene), "132 88 kept/out/best right\n110 88 kept/out/best right\n");
    assert_eq!(scene.names(), ["out"]);
}

#[test]
fn a_rerun_that_saves_the_same_weights_is_stopped_again_and_a_restore_is_not() {
    let scene = Scene::new();
    scene.write("watch.yaml", config(json!({})));
    let save_all = |first_minute: u64, minutes_apart: u64| {
        scene.shell("rm -rf out");
        for (number, step) in (22..=154).step_by(22).enumerate() {
            scene.save(step, step);
            let time = 1_700_000_000 + 60 * (first_minute + minutes_apart * number as u64);
            scene.shell(&format!("touch -d @{time} out/checkpoint-{step}/*"));
        }
        scene.once("--config watch.yaml");
        fired(&scene).lines().count()
    };
    assert_eq!([save_all(0, 10), save_all(100, 1), save_all(0, 10), save_all(200, 10)], [1, 1, 1, 2]);
    assert_eq!(scene.names(), ["out"]);
}

#[test]
fn a_backup_of_a_stopped_run_stops_nothing_until_a_job_saves_in_it() {
    let scene = Scene::new();
    scene.write("watch.yaml", config(json!({"dir": "out*"})));
    scene.replay("out", "--config watch.yaml", 154);
    scene.save_in("out-bak", 88, 88);
    scene.shell("cp -r out/* out-bak");
    let runs = scene.json("watch --once --config watch.yaml")["runs"].take();
    assert_eq!((&runs[1]["verdict"], fired(&scene).lines().count()), (&json!("overfitting"), 1));
    assert_has(runs[1]["notes"].to_string(), "on_verdict waits for the next save");
    scene.save_in("out-bak", 176, 176);
    scene.json("watch --once --config watch.yaml");
    assert_eq!(fired(&scene).lines().last(), Some("176 88 kept/out-bak/best right"));
}

/// A webhook's address, and the bodies that it has taken. It answers 503 to each try for which `refuses` says so.
fn webhook(refuses: impl Fn(usize) -> bool + Send + 'static) -> (String, Arc<Mutex<Vec<Value>>>) {
    let (server, taken) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Mutex::new(Vec::new())));
    let (address, bodies) = (format!("http://{}/", server.local_addr().unwrap()), taken.clone());
    std::thread::spawn(move || {
        for (number, stream) in server.incoming().enumerate() {
            let mut stream = BufReader::new(stream.unwrap());
            let head: Vec<_> =
                stream.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let length =
                head.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
            let mut body = vec![0; length.unwrap_or(0)];
            let is_taken = stream.read_exact(&mut body).is_ok() && !refuses(number);
            if is_taken {
                bodies.lock().unwrap().extend(serde_json::from_slice::<Value>(&body));
            }
            let _ = write!(
                stream.get_mut(),
                "HTTP/1.1 {} -\r\ncontent-length: 0\r\n\r\n",
                if is_taken { 200 } else { 503 }
            );
        }
    });
    (address, taken)
}

fn stopped_by_its_own_command(address: &str, signal: &str) -> Scene {
    let scene = Scene::with_steps(&[66, 88, 110, 132]);
    let command = ["sh", "-c", &format!("echo once >> fired; kill -{signal} $PPID")];
    scene.write("watch.yaml", config(json!({"on_verdict": {"command": command, "webhook": address}})));
    Finished::of(&mut scene.command("watch --config watch.yaml --listen 127.0.0.1:0"));
    scene
}

#[test]
fn a_webhook_that_fails_at_first_is_delivered_before_the_command_stops_the_daemon() {
    let (address, taken) = webhook(|number| number == 0);
    let scene = stopped_by_its_own_command(&address, "TERM");
    scene.once("--config watch.yaml");
    let taken = taken.lock().unwrap();
    assert_eq!((taken.len(), &taken[0]["best_step"], fired(&scene)), (1, &json!(88), "once\n".into()));
}

#[test]
fn a_webhook_that_is_down_does_not_hold_back_the_command_and_is_delivered_after_a_restart() {
    let is_down = Arc::new(Mutex::new(true));
    let (address, taken) = webhook({
        let is_down = is_down.clone();
        move |_| *is_down.lock().unwrap()
    });
    let scene = stopped_by_its_own_command(&address, "KILL");
    assert!(taken.lock().unwrap().is_empty());
    *is_down.lock().unwrap() = false;
    scene.once("--config watch.yaml");
    scene.once("--config watch.yaml");
    let taken = taken.lock().unwrap();
    assert_eq!((taken.len(), fired(&scene)), (1, "once\n".into()));
    assert_has(taken[0]["text"].to_string(), "Go back to step 88, at /");
}

#[test]
#[ignore = "needs trl, torch and the Hugging Face hub"]
fn a_trl_fine_tune_is_stopped_and_its_kept_best_loads_in_transformers() {
    let scene = Scene::new();
    let hook = json!({"command": ["sh", "-c", "echo $STEPWATCH_BEST_PATH > fired; kill $(cat trainer.pid)"]});
    scene.write("watch.yaml", config(json!({"on_verdict": hook, "context": 64})));
    let daemon = scene.watch("--config watch.yaml");
    let mut trainer = std::process::Command::new("python");
    let trained = Finished::of(
        trainer
            .args(["-B", "-W", "ignore"])
            .arg(repo("tests/python/stopped.py"))
            .arg("train")
            .current_dir(scene.path("")),
    );
    assert_eq!(trained.code, None, "the trainer was not stopped by a signal: {}", trained.stderr);

    // The rest takes as long as other tests keep the cores busy, so it is left to a command that has no deadline.
    drop(daemon);
    scene.json("watch --once --config watch.yaml");
    let run = scene.status();
    let best = run["best_step"].as_u64().unwrap();
    assert_eq!((&run["verdict"], run["best_path"].as_str()), (&json!("overfitting"), Some(fired(&scene).trim())));
    assert!(!scene.path(format!("out/checkpoint-{best}")).exists(), "{run}");
    let loaded = python("stopped.py", &["load".as_ref(), fired(&scene).trim().as_ref()]);
    // Our figure may have been computed in bf16, to within 0.1%.
    let (ours, theirs) = (at(&run, best)["splits"]["val"]["loss"].as_f64().unwrap(), loaded[0].as_f64().unwrap());
    assert!((ours / theirs - 1.0).abs() < 1e-3, "{ours} is not {theirs}");
}
