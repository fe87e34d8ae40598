//! Lightning's `.ckpt`.

use super::{Checkpoint, Format};
use crate::pickle::{Archive, Value};
use crate::record::Logged;

pub(super) fn inspect(archive: &Archive) -> Checkpoint {
    let root = archive.pickle.root();
    let mut found = Checkpoint::new(&archive.path, Format::Lightning, vec![archive.path.clone()]);
    found.step = root.get("global_step").and_then(Value::count).or(found.step);
    found.config = root.get("hyper_parameters").and_then(pickled_config).unwrap_or_default();
    // Lightning does not record when it will stop, but a module or its schedule may.
    let schedules = root.get("lr_schedulers").into_iter().flat_map(Value::items);
    let planned = root.get("hyper_parameters").and_then(|settings| settings.get("max_steps")?.count());
    let mut scheduled = schedules.filter(|schedule| schedule.get("last_epoch").and_then(Value::count) == found.step);
    let scheduled = scheduled.find_map(|schedule| schedule.get("total_steps")?.count());
    found.facts.last_step = planned.or(scheduled).filter(|&last| last > 0 && found.step <= Some(last));

    let callbacks = root.get("callbacks").into_iter().flat_map(Value::entries);
    let savers: Vec<_> =
        callbacks.filter(|(name, _)| name.str().is_some_and(|name| name.starts_with("ModelCheckpoint"))).collect();
    let mut ranks_all = !savers.is_empty();
    for (_, state) in savers {
        let monitor = state.get("monitor").and_then(Value::str);
        let saves_last = state.get("last_model_path").and_then(Value::str).is_some_and(|path| !path.is_empty());
        // With `save_top_k=-1` no checkpoint is ever the worst one kept, yet the field is set all the same,
        // so only a score above the best shows that worse checkpoints are saved too.
        let score = |key: &str| archive.scalar(state.get(key)?);
        let saved_worse = score("current_score").zip(score("best_model_score")).is_some_and(|(now, best)| now != best);
        ranks_all &= monitor.is_some() && !saves_last && !saved_worse;
        if monitor.is_some_and(|name| name.starts_with("val") && name.contains("loss")) {
            let val_loss = score("current_score");
            found.logged = Vec::from_iter(found.step.map(|step| Logged { step, val_loss, ..Logged::default() }));
        }
    }
    if ranks_all {
        found.facts.hides_overfitting = Some(
            "Lightning's top-k saves only when its metric improves; set save_top_k=-1 unless it already is".into(),
        );
    }
    found
}

/// A transformers config among the hyperparameters. Version 5 pickles no `model_type`, but the module names it.
fn pickled_config(hyper_parameters: Value) -> Option<serde_json::Value> {
    hyper_parameters.entries().find_map(|(_, value)| {
        let family = value.class()?.strip_prefix("transformers.models.")?.split('.').next()?;
        let mut config = value.json();
        config.as_object_mut()?.entry("model_type").or_insert(family.into());
        Some(config)
    })
}
