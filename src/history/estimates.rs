//! What a part-scored loss is shown as.
//!
//! The mean over a small share of the sample is further from the whole mean than any rise is large, so it is never set
//! beside a deeper one. It is compared with a deeper result on the text that they share, and shown as that result moved
//! by the same proportion. Near the best, where decisions are made, that result is the best. Further off it is the
//! nearest, since a large change is not the same on all text: a model that memorises gains most on openings.
//!
//! A preference loss may be near zero on a few pairs, so it is moved by the same difference instead, and always by the best.

use std::collections::BTreeMap;

use super::Loss;
use crate::record::{CheckpointId, Figures, Preference, Protocol, Stage};
use crate::stats;

/// Within this share of the best, a loss is placed by the best.
const NEAR_THE_BEST: f64 = 0.05;

/// The share of a move that may be the text's doing.
const UNSURE_MOVE: f64 = 0.5;

/// Rounding moves a preference loss by less than this.
const SAME_ON_EVERY_PAIR: f64 = 1e-4;

/// A loss that shallower ones can be placed by, with what it is shown as.
struct Reference<'a> {
    stage_losses: &'a [f64],
    stage_preferences: &'a [Preference],
    figures: Figures,
    is_superseded: bool,
}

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
        let has_whole = stages[Stage::WHOLE.0].iter().any(|(_, loss)| loss.figures.loss.is_finite());
        let mut deeper = Vec::<Reference>::new();
        for (stage, at_this_stage) in stages.iter().enumerate().rev().filter(|(_, all)| !all.is_empty()) {
            deeper.sort_by(|a, b| a.stage_losses[stage].total_cmp(&b.stage_losses[stage]));
            let best = deeper
                .iter()
                .min_by(|a, b| a.is_superseded.cmp(&b.is_superseded).then(a.figures.loss.total_cmp(&b.figures.loss)));
            let mut references = Vec::new();
            for &(id, loss) in at_this_stage {
                let figures = match (loss.part.as_deref(), best) {
                    (None, _) => Some(loss.figures.clone()),
                    (Some(own), _) if !own.loss.is_finite() => Some(own.clone()),
                    (Some(own), Some(best)) => Some(Figures {
                        preference: place_preference(own, stage, &deeper),
                        ..place(own, stage, best, &deeper)
                    }),
                    (Some(own), None) => (!has_whole).then(|| own.clone()),
                };
                if loss.part.is_some() {
                    shown.push((id, figures.clone()));
                }
                if let Some(figures) = figures.filter(|_| can_be_compared_with(loss)) {
                    references.push(Reference {
                        stage_losses: &loss.stage_losses,
                        stage_preferences: &loss.stage_preferences,
                        figures,
                        is_superseded: is_superseded(id),
                    });
                }
            }
            deeper.extend(references);
        }
    }
    shown
}

/// `deeper` are in the order of their losses at this stage. No way by a third result puts it on the wrong side of the best.
fn place(own: &Figures, stage: usize, best: &Reference, deeper: &[Reference]) -> Figures {
    let by = |reference: &Reference| moved(&reference.figures, reference.stage_losses[stage], own);
    let distance = |reference: &Reference| (own.loss / reference.stage_losses[stage]).ln().abs();
    let above = deeper.partition_point(|reference| reference.stage_losses[stage] < own.loss);
    let neighbours = deeper.iter().skip(above.saturating_sub(1)).take(2);
    let nearest = neighbours.min_by(|a, b| distance(a).total_cmp(&distance(b))).unwrap_or(best);
    let (by_best, by_nearest) = (by(best), by(nearest));
    let are_on_one_side = (by_best.loss > best.figures.loss) == (by_nearest.loss > best.figures.loss);
    if distance(best) > NEAR_THE_BEST && are_on_one_side { by_nearest } else { by_best }
}

fn place_preference(figures: &Figures, stage: usize, deeper: &[Reference]) -> Option<Preference> {
    let own = figures.preference?;
    let sound = deeper.iter().filter(|reference| reference.figures.deciding_loss().is_finite());
    let best = sound.min_by(|a, b| {
        a.is_superseded.cmp(&b.is_superseded).then(a.figures.deciding_loss().total_cmp(&b.figures.deciding_loss()))
    });
    // The reference itself has one loss on every pair, so a few of them give it exactly.
    let is_exact = own.loss_margin.is_some_and(|margin| margin < SAME_ON_EVERY_PAIR)
        && own.reward_margin.abs() < SAME_ON_EVERY_PAIR;
    let Some(best) = best.filter(|_| own.loss.is_finite() && !is_exact) else { return Some(own) };
    let (shown, shared) = (best.figures.preference?, best.stage_preferences[stage]);
    let unscored = own.loss_margin.map(|margin| margin * (1.0 - figures.share).sqrt());
    // A difference on a few pairs must not take it below zero, where most of these losses cannot go.
    let floor = if own.loss.min(shown.loss) < 0.0 { f64::NEG_INFINITY } else { 0.0 };
    Some(Preference {
        loss: (shown.loss + own.loss - shared.loss).max(floor),
        accuracy: (shown.accuracy + own.accuracy - shared.accuracy).clamp(0.0, 1.0),
        reward_margin: shown.reward_margin + own.reward_margin - shared.reward_margin,
        loss_margin: shown.loss_margin.zip(unscored).map(|(theirs, unscored)| theirs.hypot(unscored)),
    })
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
    let margin = |figure: fn(&Figures) -> (f64, Option<f64>)| {
        let ((theirs, their_margin), (_, own_margin)) = (figure(deeper), figure(own));
        let unscored = own_margin?.hypot(UNSURE_MOVE * (scale - 1.0) * theirs) * (1.0 - own.share).sqrt();
        Some((their_margin? * scale.max(1.0)).hypot(unscored))
    };
    let (loss, loss_margin) = (deeper.loss * scale, margin(|figures| (figures.loss, figures.loss_margin)));
    Figures {
        loss,
        perplexity: loss.exp(),
        bpb: deeper.bpb * scale,
        bpc: deeper.bpc * scale,
        loss_margin,
        perplexity_margin: loss_margin.map(|margin| stats::perplexity_margin(loss, margin)),
        bpb_margin: margin(|figures| (figures.bpb, figures.bpb_margin)),
        bpc_margin: margin(|figures| (figures.bpc, figures.bpc_margin)),
        ..own.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::Unit;

    /// With its loss on the shortest stage, and on the whole sample if it has got that far.
    fn loss(on_openings: f64, whole: Option<f64>) -> Loss {
        let unit = |offset: f64| Unit {
            nats: whole.unwrap_or(on_openings) + offset,
            tokens: 1,
            bytes: 1,
            characters: 1,
            document: 0,
        };
        let figures = Figures { share: whole.map_or(0.01, |_| 1.0), ..stats::figures(&[unit(-0.001), unit(0.001)]) };
        Loss {
            protocol: Protocol::default(),
            part: whole.is_none().then(|| figures.clone().into()),
            figures,
            stage_losses: vec![on_openings; whole.map_or(1, |_| Stage::WHOLE.0 + 1)],
            stage_preferences: Vec::new(),
            device: String::new(),
            precision: String::new(),
        }
    }

    fn shown(losses: Vec<Loss>) -> Figures {
        let losses = (0..).map(CheckpointId).zip(losses).collect();
        estimate(&losses, &|_| false).remove(0).1.unwrap()
    }

    #[test]
    fn a_loss_far_from_the_best_is_placed_by_the_nearest_or_else_has_a_margin_to_match() {
        // A run that memorises its openings. The first of these is 3.78 when whole.
        let (part, memorised, near) = (loss(3.3, None), loss(1.4, Some(2.8)), loss(3.5, Some(3.98)));
        let alone = shown(vec![part.clone(), memorised.clone()]);
        assert!((alone.loss - 3.78).abs() < 1.5 * alone.loss_margin.unwrap(), "{alone:?}");
        let beside = shown(vec![part, memorised, near]);
        assert!((beside.loss - 3.78).abs() < beside.loss_margin.unwrap().min(0.05), "{beside:?}");
    }

    #[test]
    fn a_preference_loss_is_moved_by_its_difference_from_the_best_on_shared_pairs() {
        let with = |mut loss: Loss, on_first_pairs: f64, so_far: f64| {
            let of = |loss: f64| Preference { loss, accuracy: 1.0 - loss, reward_margin: -loss, loss_margin: None };
            loss.stage_preferences = vec![of(on_first_pairs); loss.stage_losses.len()];
            loss.figures.preference = Some(of(so_far));
            loss.part = loss.part.map(|_| loss.figures.clone().into());
            loss
        };
        // The first pairs are easy, and the cross-entropy is lowest where the preference loss is not.
        let (best, other) = (with(loss(3.0, Some(3.0)), 0.01, 0.4), with(loss(2.0, Some(2.0)), 0.5, 0.6));
        let mut start = with(loss(2.0, None), 0.69, 0.69);
        let exact = Preference { loss: 0.69, accuracy: 0.0, reward_margin: 0.0, loss_margin: Some(0.0) };
        start.part.as_mut().unwrap().preference = Some(exact);
        assert_eq!(shown(vec![start, best.clone()]).preference, Some(exact));
        let found = shown(vec![with(loss(2.0, None), 0.03, 0.03), best, other]).preference.unwrap();
        for (found, expected) in [(found.loss, 0.42), (found.accuracy, 0.58), (found.reward_margin, -0.42)] {
            assert!((found - expected).abs() < 1e-9, "{found} is not {expected}");
        }
    }

    #[test]
    fn no_third_result_makes_a_loss_the_best_that_is_worse_on_shared_text() {
        for (own, expected) in [(2.06, 3.09), (2.12, 3.18)] {
            let found = shown(vec![loss(own, None), loss(2.0, Some(3.0)), loss(2.16, Some(3.01))]);
            assert!((found.loss - expected).abs() < 1e-9, "{found:?}");
        }
    }
}
