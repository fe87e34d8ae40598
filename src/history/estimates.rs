//! What a part-scored loss is shown as.
//!
//! The mean over a small share of the sample is further from the whole mean than any rise is large, so it is never set
//! beside a deeper one. It is compared with the best deeper result on the text that they share, and shown as that
//! result moved by the same proportion. Any two that are shown then differ as they do on text that both were scored on,
//! if they are at one stage or one of them is that best.

use std::collections::BTreeMap;

use super::Loss;
use crate::record::{CheckpointId, Figures, Protocol, Stage};
use crate::stats;

/// The figures to show for each part-scored loss; none for one that has nothing in common with the whole ones.
pub fn estimate(
    losses: &BTreeMap<CheckpointId, Loss>,
    is_superseded: &dyn Fn(CheckpointId) -> bool,
) -> Vec<(CheckpointId, Option<Figures>)> {
    let mut by_stage = BTreeMap::<Protocol, [Vec<(CheckpointId, &Loss)>; Stage::WHOLE.0 + 1]>::new();
    for (&id, loss) in losses {
        by_stage.entry(loss.protocol).or_default()[loss.stage().0].push((id, loss));
    }
    let mut shown = Vec::new();
    for stages in by_stage.values() {
        let mut reference = None::<(CheckpointId, &Loss, Figures)>;
        let has_whole = stages[Stage::WHOLE.0].iter().any(|(_, loss)| loss.figures.loss.is_finite());
        for at_this_stage in stages.iter().rev() {
            let deeper = reference.clone();
            for &(id, loss) in at_this_stage {
                let estimated = loss.part.as_deref().map(|own| match &deeper {
                    _ if !own.loss.is_finite() => Some(own.clone()),
                    Some((_, deeper, figures)) => Some(moved(figures, deeper.stage_losses[loss.stage().0], own)),
                    None => (!has_whole).then(|| own.clone()),
                });
                let figures = estimated.as_ref().map_or(Some(&loss.figures), Option::as_ref);
                if let Some(figures) = figures.filter(|_| can_be_compared_with(loss)) {
                    let rank = |id: CheckpointId, figures: &Figures| (is_superseded(id), figures.loss);
                    if reference.as_ref().is_none_or(|(other, _, theirs)| rank(id, figures) < rank(*other, theirs)) {
                        reference = Some((id, loss, figures.clone()));
                    }
                }
                shown.extend(estimated.map(|estimated| (id, estimated)));
            }
        }
    }
    shown
}

/// A loss from before there were stages has none.
fn can_be_compared_with(loss: &Loss) -> bool {
    !loss.stage_losses.is_empty() && loss.stage_losses.iter().all(|loss| loss.is_finite() && *loss > 0.0)
}

/// `deeper` in the proportion of `own` to `on_shared_text`, its loss on the text of `own`. A proportion, unlike a
/// difference, cannot take a loss that has collapsed below zero.
fn moved(deeper: &Figures, on_shared_text: f64, own: &Figures) -> Figures {
    let scale = own.loss / on_shared_text;
    // It is as unsure as the deeper result is, and more so for the text that it has not been scored on.
    let margin = |theirs: Option<f64>, own_margin: Option<f64>| {
        Some((theirs? * scale.max(1.0)).hypot(own_margin? * (1.0 - own.share).sqrt()))
    };
    let (loss, loss_margin) = (deeper.loss * scale, margin(deeper.loss_margin, own.loss_margin));
    Figures {
        loss,
        perplexity: loss.exp(),
        bpb: deeper.bpb * scale,
        bpc: deeper.bpc * scale,
        loss_margin,
        perplexity_margin: loss_margin.map(|margin| stats::perplexity_margin(loss, margin)),
        bpb_margin: margin(deeper.bpb_margin, own.bpb_margin),
        bpc_margin: margin(deeper.bpc_margin, own.bpc_margin),
        ..own.clone()
    }
}
