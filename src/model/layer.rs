//! One decoder layer, on all the passes of a round: mixers, then a feed-forward, each added to the stream.

use anyhow::Result;
use burn::tensor::Tensor;

use super::backend::{Angles, stacked};
use super::embedding::Carried;
use super::feed_forward::{Mixture, unrouted};
use super::mixer::{self, Block, State, States};
use super::params::Weights;
use super::{Model, Pass};
use crate::family::Rope;
use crate::family::spec::Layer;

/// A pass on its way through the layers.
pub struct Flow<'a> {
    pub pass: &'a Pass,
    /// After the last layer's mixers it has only the wanted rows: the rest were needed as context alone.
    pub x: Tensor<2>,
    pub angles: Vec<(&'a Rope, Angles)>,
    pub carried: Option<Carried>,
    pub backout: Option<Tensor<2>>,
    /// One for each layer.
    pub states: Vec<State>,
    /// Whether a later pass will go on from the states.
    pub keeps_states: bool,
}

pub struct LoadedLayer<'a> {
    pub model: &'a Model,
    pub index: usize,
    pub weights: Weights<'a>,
}

impl LoadedLayer<'_> {
    fn spec(&self) -> &Layer {
        &self.model.spec.layers[self.index]
    }

    pub fn forward(&self, flows: &mut [Flow], tick: &mut dyn FnMut()) -> Result<()> {
        let Some(experts) = &self.spec().feed_forward.experts else {
            for flow in flows {
                self.mix(flow)?;
                self.finish(flow, None);
                tick();
            }
            return Ok(());
        };
        for flow in flows.iter_mut() {
            self.mix(flow)?;
        }
        let mixture = Mixture { model: self.model, layer: self.index, spec: experts, weights: self.weights };
        let routed = mixture.forward(stacked(flows.iter().map(|flow| flow.x.clone()).collect()))?;
        let mut top = 0;
        for flow in flows {
            let [rows, _] = flow.x.dims();
            self.finish(flow, Some(routed.clone().narrow(0, top, rows)));
            top += rows;
            tick();
        }
        Ok(())
    }

    /// The rows that go on past the mixers, if not all.
    fn keep<'a>(&self, pass: &'a Pass) -> Option<&'a [usize]> {
        (self.index + 1 == self.model.spec.layers.len()).then_some(&pass.wanted)
    }

    fn mix(&self, flow: &mut Flow) -> Result<()> {
        let (spec, weights, keep) = (self.spec(), self.weights, self.keep(flow.pass));
        if let Some((carried, blend)) = flow.carried.as_ref().zip(spec.reentry.before) {
            flow.x.inplace(|x| carried.blend(x, blend));
        }
        let mixed = self.mixers(flow)?;
        flow.x.inplace(|x| weights.backend().rows(x, keep));
        let beside = if spec.parallel { self.feed_forward(flow.x.clone(), None) } else { None };
        if let Some(mixed) = mixed {
            self.add(flow, weights.norm(spec.mixer_norms.after, weights.backend().rows(mixed, keep)));
        }
        if let Some(fed) = beside {
            self.add(flow, fed);
        }
        Ok(())
    }

    fn mixers(&self, flow: &mut Flow) -> Result<Option<Tensor<2>>> {
        let spec = self.spec();
        let block = Block { model: self.model, weights: self.weights, batch: &flow.pass.batch, angles: &flow.angles };
        let (earlier, later) = flow.states.split_at_mut(self.index);
        let mut states = States { own: &mut later[0], earlier, are_kept: flow.keeps_states };
        let input = self.weights.norm(spec.mixer_norms.before, flow.x.clone());
        let mut outputs = Vec::new();
        for one in &spec.mixers {
            outputs.push(mixer::of(one).forward(&block, input.clone(), &mut states)?);
        }
        if !flow.keeps_states && !self.model.spec.lends_keys(self.index) {
            *states.own = State::default();
        }
        Ok(outputs.into_iter().reduce(|sum, output| sum + output))
    }

    /// `routed` is the experts' output.
    fn finish(&self, flow: &mut Flow, routed: Option<Tensor<2>>) {
        let (spec, weights, keep) = (self.spec(), self.weights, self.keep(flow.pass));
        if !spec.parallel
            && let Some(fed) = self.feed_forward(flow.x.clone(), routed)
        {
            self.add(flow, fed);
        }
        if let Some((carried, input)) = flow.carried.as_ref().zip(spec.reentry.after) {
            flow.x.inplace(|x| carried.layer_input(weights, &input, x.clone(), keep) + x);
        }
        if let Some(gain) = spec.gain {
            flow.x.inplace(|x| x * weights.values(gain)[0]);
        }
        if let Some((layer, weight)) = self.model.spec.output.backout
            && layer == self.index
        {
            flow.backout = Some(weights.backend().rows(flow.x.clone(), Some(&flow.pass.wanted)) * weight);
        }
    }

    fn feed_forward(&self, x: Tensor<2>, routed: Option<Tensor<2>>) -> Option<Tensor<2>> {
        let spec = self.spec();
        let unrouted = unrouted(self.weights, spec, x);
        let sum = routed.into_iter().chain(unrouted).reduce(|sum, output| sum + output)?;
        Some(self.weights.norm(spec.feed_forward_norms.after, sum))
    }

    fn add(&self, flow: &mut Flow, mut output: Tensor<2>) {
        if let Some(scale) = self.spec().residual_scale {
            output = output * scale;
        }
        flow.x.inplace(|x| x + output);
    }
}
