//! Files that claim absurd sizes, and seeded mutations of sound ones.

use std::fs;
use std::io::Write;
use std::os::unix::process::CommandExt;

use rand::{RngExt, SeedableRng};
use serde_json::json;
use stepwatch::config::{Section, Settings};
use stepwatch::eval::Subject;
use stepwatch::job::ModelPart;
use stepwatch::record::AnyPath;
use stepwatch::text::corpus::{Corpus, Sink};

use crate::support::*;

/// Runs with 512 MiB of memory and 20 s of CPU.
fn capped(scene: &Scene, line: &str) -> Finished {
    let cap = || {
        for (resource, most) in [(libc::RLIMIT_DATA, 512 << 20), (libc::RLIMIT_CPU, 20)] {
            unsafe { libc::setrlimit(resource, &libc::rlimit { rlim_cur: most, rlim_max: most }) };
        }
        Ok(())
    };
    let mut command = scene.command(&format!("{line} --threads 1 --device cpu"));
    Finished::of(unsafe { command.pre_exec(cap) })
}

fn torch_file(pickle: &[u8]) -> Vec<u8> {
    let mut zip = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    for (name, bytes) in [("a/data.pkl", pickle), ("a/data/0", &[0; 8])] {
        zip.start_file(
            name,
            zip::write::SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored),
        )
        .unwrap();
        zip.write_all(bytes).unwrap();
    }
    zip.finish().unwrap().into_inner()
}

#[test]
fn absurd_sizes_and_nesting_are_refused_under_a_memory_cap() {
    let header = |json: String| [&(json.len() as u64).to_le_bytes()[..], json.as_bytes()].concat();
    let config = |key: &str, value: serde_json::Value| {
        let mut config = read_json(fixture("hf-llama/config.json"));
        config[key] = value;
        config.to_string().into_bytes()
    };
    // One stored value, repeated by a stride of zero into 2⁶⁰ of them.
    let vast = b"\x80\x02}U\x01wctorch._utils\n_rebuild_tensor_v2\n((U\x07storagectorch\nFloatStorage\nU\x010U\x03cpuK\x02tQK\x00J\0\0\0\x40J\0\0\0\x40\x86K\0K\0\x86tRs.";
    let mut many_entries = torch_file(b"\x80\x02}.");
    let end = many_entries.len() - 22;
    many_entries[end + 8..end + 20].fill(0xfe);
    let template = "model/chat_template.jinja";
    let cases: Vec<(&str, Vec<u8>, &str)> = vec![
        ("model/model.safetensors", u64::MAX.to_le_bytes().into(), "claims a header"),
        (
            "model/model.safetensors",
            header(
                json!({"w": {"dtype": "F32", "shape": [1u64 << 40, 1u64 << 40], "data_offsets": [0, 4]}}).to_string(),
            ),
            "damaged header",
        ),
        (
            "model/model.safetensors",
            header(json!({"w": {"dtype": "F32", "shape": [1u64 << 40], "data_offsets": [0, 4u64 << 40]}}).to_string()),
            "cut short",
        ),
        ("model/model.safetensors", header(format!("{{\"w\": {}", "[".repeat(100_000))), "damaged header"),
        ("model/config.json", "[".repeat(1_000_000).into(), "recursion limit"),
        ("model/config.json", config("num_hidden_layers", json!(1 << 27)), "layers.2."),
        ("model/config.json", config("vocab_size", json!(u64::MAX)), "vocab_size"),
        ("model/config.json", config("head_dim", json!(1 << 27)), "q_proj"),
        ("model/tokenizer.json", "{\"model\":".repeat(200_000).into(), "tokenizer.json"),
        ("ckpt.pt", torch_file(b"\x80\x02X\xff\xff\xff\xffabc."), "ends early"),
        ("ckpt.pt", torch_file(&[&b"\x80\x02N"[..], &[0x85; 3_000_000], b"."].concat()), "no state dict"),
        ("ckpt.pt", torch_file(&[&b"\x80\x02N"[..], &[b'2'; 9_000_000], b"."].concat()), "opcodes"),
        ("ckpt.pt", torch_file(vast), "cannot fill"),
        ("ckpt.pt", many_entries, "ckpt.pt"),
        (template, b"{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}".into(), "fuel"),
        (template, b"{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}".into(), "recursion"),
        (template, format!("{{{{ {}1 }}}}", "(".repeat(100_000)).into(), "chat template"),
        (
            template,
            b"{% set s = namespace(t='x') %}{% for a in range(60) %}{% set s.t = s.t ~ s.t %}{% endfor %}".into(),
            "chat template",
        ),
        ("chat.jsonl", vec![b'['; 70 << 20], "chat.jsonl"),
        ("chat.jsonl", [&b"{"[..], &vec![b' '; 70 << 20]].concat(), "64 MiB"),
    ];
    for (name, bytes, part) in cases {
        let scene = Scene::new();
        copy(fixture("hf-llama"), scene.path("model"));
        scene.write("chat.jsonl", json!({"question": "a", "answer": "b"}).to_string());
        scene.write(name, bytes);
        capped(
            &scene,
            &format!("eval {} --val chat.jsonl --prompts none", if name == "ckpt.pt" { name } else { "model" }),
        )
        .refused(1, &[part]);
    }

    let scene = Scene::new();
    let laughs: String =
        (1..30).map(|level| format!("- &l{level} {{runs: [*l{0}, *l{0}, *l{0}]}}\n", level - 1)).collect();
    scene.write("laughs.yaml", format!("runs:\n- &l0 {{dir: out}}\n{laughs}"));
    capped(&scene, "watch --config laughs.yaml").refused(2, &["laughs.yaml", "limit"]);
}

/// Every reader gives a value or an error for a damaged file; none panics. `STEPWATCH_FUZZ_ROUNDS` makes the run longer.
#[test]
fn mutated_files_never_panic() {
    let rounds = std::env::var("STEPWATCH_FUZZ_ROUNDS").map_or(150, |rounds| rounds.parse().unwrap());
    let scene = Scene::new();
    for name in ["nanogpt-char", "nanochat-head", "lightning", "torch-dcp", "hf-qwen3-moe", "deepspeed"] {
        copy(fixture(name), scene.path(name));
    }
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        copy(fixture("hf-qwen3").join(name), scene.path("deepspeed").join(name));
    }
    copy(example(220).join("trainer_state.json"), scene.path("trainer_state.json"));
    scene.write("log.csv", "run\nstep;loss;val_loss\n1;2,5;\n2;\"2.0\";nan\n1;3;3\n");
    scene.write("a.csv", "id,text\n1,\"a \"\"b\"\"\nc\"\n2,é\n");
    scene.write(
        "a.json",
        json!([{"messages": [{"role": "user", "content": [{"text": "a"}]}]}, {"input_ids": [1, 2]}]).to_string(),
    );

    let model = |path: &'static str, config: Option<&'static str>| -> Box<dyn Fn() -> anyhow::Result<()>> {
        let (path, model_config) = (scene.path(path), config.map(|config| AnyPath(scene.path(config))));
        Box::new(move || {
            let settings = Settings::new(&Section { model_config: model_config.clone(), ..Section::default() })?;
            let subject = Subject::open(&path, &path, &settings, ModelPart::Whole)?;
            stepwatch::weights::content_hash(&subject.own_tensors()?)?;
            subject.spec()?;
            subject.tokenizer(&settings)?.encode("The baker 12").map(drop)
        })
    };
    let data = |path: &'static str| -> Box<dyn Fn() -> anyhow::Result<()>> {
        let path = scene.path(path);
        Box::new(move || {
            Corpus::open(&path, None, 512)?.read(&mut Sink { piece_bytes: 100, take: &mut |_| Ok(true) }).map(drop)
        })
    };
    let log = |path: &'static str| -> Box<dyn Fn() -> anyhow::Result<()>> {
        let path = scene.path(path);
        Box::new(move || stepwatch::layout::read_log(&path).map(drop))
    };
    let (ckpt, parquet) =
        ("lightning/checkpoints/epoch=0-step=300.ckpt", "nanochat-head/base_data_climbmix/shard_00001.parquet");
    let nanochat = "nanochat-head/base_checkpoints/d4/model_000200.pt";
    let targets = [
        ("nanogpt-char/ckpt.pt", model("nanogpt-char/ckpt.pt", None)),
        ("nanogpt-char/data/meta.pkl", model("nanogpt-char/ckpt.pt", None)),
        (nanochat, model(nanochat, None)),
        ("nanochat-head/tokenizer/tokenizer.pkl", model(nanochat, None)),
        ("nanochat-head/base_checkpoints/d4/meta_000200.json", model(nanochat, None)),
        (ckpt, model(ckpt, Some("lightning/hf"))),
        ("torch-dcp/step-300/.metadata", model("torch-dcp/step-300", Some("torch-dcp/hf"))),
        ("deepspeed/stage-3/global_step2/zero_pp_rank_0_mp_rank_00_model_states.pt", model("deepspeed/stage-3", None)),
        ("deepspeed/stage-3/global_step2/zero_pp_rank_0_mp_rank_00_optim_states.pt", model("deepspeed/stage-3", None)),
        ("hf-qwen3-moe/model.safetensors", model("hf-qwen3-moe", None)),
        ("hf-qwen3-moe/config.json", model("hf-qwen3-moe", None)),
        ("val.jsonl", data("val.jsonl")),
        ("a.csv", data("a.csv")),
        ("a.json", data("a.json")),
        (parquet, data(parquet)),
        ("trainer_state.json", log("trainer_state.json")),
        ("log.csv", log("log.csv")),
    ];
    let mut panics = Vec::new();
    for (name, read) in targets {
        read().unwrap();
        let (sound, mut refused) = (fs::read(scene.path(name)).unwrap(), 0);
        for seed in 0..rounds {
            let (mut bytes, mut random) = (sound.clone(), rand_pcg::Pcg64::seed_from_u64(seed));
            for _ in 0..random.random_range(1..4) {
                // Structure lies at the start and the end of a file; the middle is mostly weights.
                let depth =
                    random.random_range(0..bytes.len().min(if name.ends_with("metadata") { usize::MAX } else { 6000 }));
                let at = if random.random_bool(0.8) { depth } else { bytes.len() - 1 - depth };
                bytes[at] =
                    [0, 0xff, b'9', b'0', bytes[at].wrapping_add(1), random.random()][random.random_range(0..6)];
            }
            scene.write(name, bytes);
            match std::panic::catch_unwind(std::panic::AssertUnwindSafe(&read)) {
                Ok(outcome) => refused += usize::from(outcome.is_err()),
                Err(_) => panics.push((name, seed)),
            }
        }
        assert!(refused > 0, "no mutation of {name} was noticed");
        scene.write(name, sound);
    }
    assert_eq!(panics, []);
}
