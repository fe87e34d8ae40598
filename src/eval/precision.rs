//! `precision: auto`: losses in bf16, where that is faster and a trial shows that it changes them little.

use anyhow::Result;

use super::builtin::predict;
use super::{Detail, Progress, total_nats};
use crate::model::{Model, Prediction};
use crate::stats::Ratio;
use crate::text::windows::Window;

/// The share of the loss by which bf16 may differ from f32.
const TOLERANCE: f64 = 1e-3;

/// With fewer tokens the trial would cost what bf16 saves, and in a narrower model multiplying is not what takes the time.
const LEAST_TOKENS: usize = 3000;
const LEAST_WIDTH: usize = 128;

/// The trial takes a share of the work, within these bounds, as the openings of windows spread over all of it.
const TRIAL_SHARE: usize = 32;
const TRIAL_TOKENS: [usize; 2] = [384, 4096];
const OPENING_TOKENS: usize = 128;

/// None if f32 is to be used.
pub fn in_bf16(model: &Model, windows: &[Window], progress: Progress) -> Result<Option<Vec<Vec<Prediction>>>> {
    let tokens: usize = windows.iter().map(|window| window.input.len()).sum();
    if tokens < LEAST_TOKENS || model.spec.hidden < LEAST_WIDTH {
        return Ok(None);
    }
    let trial = openings(windows, (tokens / TRIAL_SHARE).clamp(TRIAL_TOKENS[0], TRIAL_TOKENS[1]));
    let tried = || predict(model, &trial, Detail::Loss, &mut |_, _| ()).map(|predictions| predictions.concat());
    let Some(rounded) = model.in_bf16(tried).transpose()? else { return Ok(None) };
    if !agree(&rounded, &tried()?) {
        return Ok(None);
    }
    let all = model.in_bf16(|| predict(model, windows, Detail::Loss, progress)).transpose()?;
    // A loss that is not finite is believed only in f32.
    Ok(all.filter(|all| all.iter().all(|window| total_nats(window).is_finite())))
}

fn openings(windows: &[Window], tokens: usize) -> Vec<Window> {
    let opening = |window: &Window| {
        let count = window.rows.len().min(OPENING_TOKENS);
        let (rows, targets) = (window.rows[..count].to_vec(), window.targets[..count].to_vec());
        Window { input: window.input[..=rows[count - 1]].to_vec(), rows, targets }
    };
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
