//! nanoGPT's `ckpt.pt`, which holds the settings of its training script.

use std::path::PathBuf;

use anyhow::Result;

use super::{Checkpoint, Format};
use crate::files;
use crate::pickle::Archive;
use crate::record::{AnyPath, Logged, Start, TrainerSettings};

pub(super) fn inspect(archive: &Archive) -> Result<Checkpoint> {
    let (path, root) = (&archive.path, archive.pickle.root());
    let setting = |key: &str| root.get("config")?.get(key);
    let mut found = Checkpoint::new(path, Format::NanoGpt, vec![path.clone()]);
    found.config = root.get("model_args").map(|arguments| arguments.json()).unwrap_or_default();
    found.step = root.get("iter_num").and_then(|step| step.count());
    found.training_length = setting("block_size").and_then(|size| size.count()).map(|size| size as usize);

    found.start = match setting("init_from").and_then(|from| from.str()) {
        Some("resume") => Start::Resumed,
        Some(_) => Start::Fresh(TrainerSettings::of(&root.get("config").map(|settings| settings.json()))),
        None => Start::Unknown,
    };

    // It saves only when it evaluates, so the last save may come before `max_iters`.
    let count = |key: &str| setting(key)?.count();
    let interval = count("eval_interval").unwrap_or(1).max(1);
    found.facts.last_step = count("max_iters").map(|last| last - last % interval);
    if setting("always_save_checkpoint").and_then(|always| always.bool()) == Some(false) {
        found.facts.hides_overfitting =
            Some("nanoGPT saves only when validation improves; set always_save_checkpoint=True".into());
    }
    // Whichever way it saves, `best_val_loss` has just been set to this step's loss.
    let val_loss = root.get("best_val_loss").and_then(|loss| archive.scalar(loss));
    found.logged.extend(found.step.zip(val_loss).map(|(step, _)| Logged { step, val_loss, ..Logged::default() }));

    // The data is under the trainer's working directory, which is usually above the output folder.
    let dataset = setting("dataset").and_then(|name| name.str());
    let roots = std::path::absolute(path)?
        .ancestors()
        .skip(1)
        .map(PathBuf::from)
        .chain(std::env::current_dir())
        .collect::<Vec<_>>();
    let holds_data = |dir: &PathBuf| ["val.bin", "meta.pkl"].iter().any(|name| dir.join(name).exists());
    let data = dataset.and_then(|name| roots.iter().map(|root| root.join("data").join(name)).find(holds_data));
    let file = |name: &str| data.as_ref()?.join(name).canonicalize().ok().map(AnyPath);
    (found.facts.own_train, found.facts.own_val) = (file("train.bin"), file("val.bin"));
    found.tokenizer_places = [files::parent(path).to_owned()].into_iter().chain(data).collect();
    Ok(found)
}
