//! For `check`: a predictor that computes nothing, and adds up the time that the model would have taken.

use std::cell::Cell;

use anyhow::Result;

use super::builtin::is_quick;
use super::{Detail, Predictor, Progress, Request, packing, precision};
use crate::family::Spec;
use crate::model::estimate::Pace;
use crate::model::{Backend, Plan, Prediction, runs_within};
use crate::record::Decoding;
use crate::text::windows::Window;

pub struct Forecast<'a> {
    pub pace: Pace,
    plan: Plan,
    parameters: usize,
    cache_limit: usize,
    suits_bf16: bool,
    seconds: &'a Cell<f64>,
}

impl<'a> Forecast<'a> {
    pub fn new(spec: Spec, backend: Backend, plan: Plan, seconds: &'a Cell<f64>) -> Result<Self> {
        Ok(Self {
            plan,
            parameters: spec.parameters(),
            cache_limit: spec.cache_limit(),
            suits_bf16: precision::suits_bf16(&spec, &backend),
            seconds,
            pace: Pace::measure(spec, backend, plan)?,
        })
    }

    fn spend(&self, seconds: f64) {
        self.seconds.update(|before| before + seconds);
    }
}

impl Predictor for Forecast<'_> {
    fn predict(&mut self, windows: &[Window], _: Detail, progress: Progress) -> Result<Vec<Vec<Prediction>>> {
        self.losses(windows, false, progress)
    }

    fn losses(&mut self, windows: &[Window], in_bf16: bool, _: Progress) -> Result<Vec<Vec<Prediction>>> {
        let packs = packing::pack(windows, self.plan, self.cache_limit);
        for &(index, shared) in packs.iter().flat_map(|pack| &pack.members) {
            let window = &windows[index];
            self.spend(self.pace.scoring(shared, window.input.len(), window.targets.len(), in_bf16));
        }
        for round in runs_within(packs.iter().map(|pack| pack.tokens), self.plan.round_tokens) {
            self.spend(self.pace.round(packs[round].iter().map(|pack| pack.tokens).sum()));
        }
        Ok(windows.iter().map(|window| vec![Prediction::default(); window.targets.len()]).collect())
    }

    fn gains_by_bf16(&self, tokens: usize) -> bool {
        self.suits_bf16 && tokens >= precision::LEAST_TOKENS
    }

    fn passes_bf16_trial(&mut self, windows: &[Window]) -> Result<bool> {
        for in_bf16 in [true, false] {
            self.losses(&precision::trial(windows), in_bf16, &mut |_, _| ())?;
        }
        Ok(true)
    }

    fn tokens_a_read(&self) -> Option<usize> {
        self.plan.tokens_a_read()
    }

    fn is_quick(&self, tokens: usize) -> bool {
        is_quick(self.parameters, tokens)
    }

    /// As if every reply took all the tokens that it may.
    fn generate(
        &mut self,
        requests: &[Request],
        decoding: Decoding,
        _: usize,
        _: Progress,
    ) -> Result<Vec<Option<Vec<u32>>>> {
        let steps = decoding.max_new_tokens;
        for request in requests {
            self.spend(self.pace.scoring(0, request.input.len() + 1, 1, false));
        }
        for group in self.plan.generated_together(requests.iter().map(|request| request.input.len() + steps)) {
            self.spend(steps as f64 * self.pace.step(group.len()));
        }
        Ok(vec![Some(Vec::new()); requests.len()])
    }
}
