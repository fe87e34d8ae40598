//! Our loss against the trainer's own: the guard against a model or tokenizer that only looks standard.

use crate::record::{Figures, Logged, Objective, Preference, Quantity, TRAIN};

/// The share of a loss that packing, a prefix token, masks and the trainer's own small sample can explain.
const PROTOCOL_SHARE: f64 = 0.25;
const PROTOCOL_NATS: f64 = 0.1;

/// A loss within this share of a uniform guess has learned nothing; one under `LEARNED` of it has learned much.
const CHANCE: f64 = 0.95;
const LEARNED: f64 = 0.75;

const CAUSES: &str = "likely causes are other turns than it scores, a wrong tokenizer, edited model code or other data";

/// A warning, if the two are of one quantity and cannot both be right about the same model and text.
pub fn cross_check(
    set: &str,
    ours: &Figures,
    quantity: Quantity,
    trainer: &Logged,
    objective: &Objective,
    chance_loss: f64,
) -> Option<String> {
    match ours.preference {
        _ if !objective.logs(quantity) => None,
        Some(preference) => check_preference(set, preference, trainer).filter(|_| set != TRAIN && ours.share == 1.0),
        None => check_cross_entropy(set, ours, trainer, chance_loss),
    }
}

fn check_preference(set: &str, ours: Preference, trainer: &Logged) -> Option<String> {
    let (step, theirs) = (trainer.step, trainer.val_loss?);
    let allowed = 2.0 * ours.loss_margin.unwrap_or(0.0) + PROTOCOL_NATS;
    ((ours.loss - theirs).abs() > allowed).then(|| {
        format!("Check the setup: at step {step} the preference loss on {set} is {:.3}, and the trainer's own {theirs:.3}; likely causes are another reference model, another beta or other data.", ours.loss)
    })
}

fn check_cross_entropy(set: &str, ours: &Figures, trainer: &Logged, chance_loss: f64) -> Option<String> {
    let nats_per_bit = ours.loss / ours.bpb;
    let their_val = trainer.val_loss.or(trainer.val_bpb.map(|bpb| bpb * nats_per_bit));
    let step = trainer.step;
    // Only a validation figure shows learning that holds on other text: an overfitted model can be worse than chance there.
    let claimed = their_val.or(trainer.train_loss)?;
    if ours.loss > CHANCE * chance_loss && claimed < LEARNED * chance_loss {
        return Some(format!(
            "Check the setup: at step {step} the loss on {set}, {:.3}, is no better than chance ({chance_loss:.3}), yet the trainer logged {claimed:.3}; {CAUSES}.",
            ours.loss
        ));
    }
    let theirs = their_val.filter(|_| set != TRAIN && ours.share == 1.0)?;
    let allowed = 2.0 * ours.loss_margin.unwrap_or(0.0) + PROTOCOL_SHARE * theirs + PROTOCOL_NATS;
    let (shown, unit, scale) =
        if trainer.val_loss.is_some() { (ours.loss, "nats", 1.0) } else { (ours.bpb, "bits per byte", nats_per_bit) };
    ((ours.loss - theirs).abs() > allowed).then(|| {
        format!("Check the setup: at step {step} {set} scores {shown:.3} {unit}, and the trainer's own validation {:.3}, too far apart for sampling or protocol to explain; {CAUSES}.", theirs / scale)
    })
}
