//! `precision: auto`: losses in bf16, where that is faster and a trial shows that it changes them little.

use anyhow::Result;

use super::Detail;
use super::builtin::predict;
use crate::family::Spec;
use crate::model::{Backend, Model, Precision, Prediction};
use crate::stats::Ratio;
use crate::text::windows::Window;

/// The share of the loss by which bf16 may differ from f32.
const TOLERANCE: f64 = 1e-3;

/// With fewer tokens the trial would cost what bf16 saves, and in a narrower model multiplying is not what takes the time.
pub const LEAST_TOKENS: usize = 3000;
const LEAST_WIDTH: usize = 128;

/// The trial takes a share of the work, within these bounds, as the openings of windows spread over all of it.
const TRIAL_SHARE: usize = 32;
const TRIAL_TOKENS: [usize; 2] = [384, 4096];
const OPENING_TOKENS: usize = 128;

pub fn suits_bf16(spec: &Spec, backend: &Backend) -> bool {
    spec.hidden >= LEAST_WIDTH && backend.faster_precision().is_some()
}

pub fn trial(windows: &[Window]) -> Vec<Window> {
    let tokens: usize = windows.iter().map(|window| window.input.len()).sum();
    openings(windows, (tokens / TRIAL_SHARE).clamp(TRIAL_TOKENS[0], TRIAL_TOKENS[1]))
}

pub fn passes_trial(model: &Model, windows: &[Window]) -> Result<bool> {
    let trial = trial(windows);
    let Some(faster) = model.backend.faster_precision() else { return Ok(false) };
    let tried = |precision| predict(model, &trial, Detail::Loss, precision, &mut |_, _| ()).map(|all| all.concat());
    Ok(agree(&tried(faster)?, &tried(Precision::F32)?))
}

fn openings(windows: &[Window], tokens: usize) -> Vec<Window> {
    let opening = |window: &Window| window.opening(window.rows.len().min(OPENING_TOKENS));
    // A window that starts with context alone costs more for each token scored.
    let lead = crate::stats::median(windows.iter().map(|window| window.rows[0] as f64).collect()).unwrap_or(0.0);
    let all: Vec<_> = windows.iter().filter(|window| window.rows[0] as f64 <= lead).map(opening).collect();
    let stride = all.iter().map(|window| window.targets.len()).sum::<usize>() / tokens;
    all.into_iter().step_by(stride.max(1)).collect()
}

/// The difference must be within the tolerance by its own standard error, so that luck does not pass it.
fn agree(rounded: &[Prediction], exact: &[Prediction]) -> bool {
    let change = Ratio::of(rounded.iter().zip(exact).map(|(a, b)| (f64::from(a.nats - b.nats), f64::from(b.nats))));
    change.standard_error.is_some_and(|error| change.value.abs() + error <= TOLERANCE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bias_a_wide_scatter_or_a_lost_value_fails_the_trial() {
        let losses = |of: fn(f32) -> f32| -> Vec<_> {
            (0..400).map(|index| Prediction { nats: of([-1.0, 1.0][index % 2]), ..Prediction::default() }).collect()
        };
        let exact = losses(|_| 3.0);
        assert!(agree(&losses(|sign| 3.001 + 0.02 * sign), &exact));
        for wrong in [|_| 3.004, |sign| 3.0 + 0.1 * sign, |_| f32::NAN] as [fn(f32) -> f32; 3] {
            assert!(!agree(&losses(wrong), &exact));
        }
    }
}
