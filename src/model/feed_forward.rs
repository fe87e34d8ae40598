//! MLPs, and experts, each of which runs once on all the tokens that are routed to it.

use anyhow::Result;
use burn::tensor::{IndexingUpdateOp, Tensor};

use super::backend::{Backend, stacked, to_host};
use super::cpu::{Rows, rowwise};
use super::params::Weights;
use super::routing::{Assignment, Routing};
use super::{Model, runs_within};
use crate::family::spec::{Activation, Experts, Gating, Layer, Mlp};

fn mlp(weights: Weights, mlp: Mlp, x: Tensor<2>) -> Tensor<2> {
    match mlp {
        Mlp::Plain { up, activation, down } => weights.dense(down, weights.activated(up, x, activation)),
        Mlp::Gated { gate, up, gating, down } => {
            let inner = {
                let mut projections = weights.projections(x);
                weights.backend().gated(projections.get(gate), projections.get(up), gating)
            };
            weights.dense(down, inner)
        }
    }
}

/// The output of a layer's MLP, if it has one.
pub fn unrouted(weights: Weights, layer: &Layer, stream: Tensor<2>) -> Option<Tensor<2>> {
    let (spec, own) = (&layer.feed_forward, layer.feed_forward.mlp?);
    let x = weights.norm(layer.feed_forward_norms.before, stream);
    let mut output = mlp(weights, own, x.clone());
    if let Some(gate) = spec.mlp_gate {
        output = weights.backend().gated(weights.dense(gate, x), output, Gating::By(Activation::Sigmoid));
    }
    Some(weights.norm(spec.mlp_norm, output))
}

/// The experts of one layer.
pub struct Mixture<'a> {
    pub model: &'a Model,
    pub layer: usize,
    pub spec: &'a Experts,
    /// The layer's own.
    pub weights: Weights<'a>,
}

impl Mixture<'_> {
    /// The weighted sum of the experts' outputs, for each row of the stream.
    pub fn forward(&self, stream: Tensor<2>) -> Result<Tensor<2>> {
        let (spec, weights) = (self.spec, self.weights);
        let before = spec.norms.before.or(self.model.spec.layers[self.layer].feed_forward_norms.before);
        let mut input = weights.norm(before, stream.clone());
        let assignments = self.route(match spec.router.norm {
            Some(norm) => weights.norm(Some(norm), stream),
            None => input.clone(),
        });
        if let Some([narrow, _]) = spec.latent {
            input = weights.dense(narrow, input);
        }
        let mut output = self.weighted_sum(input, &assignments)?;
        if let Some([_, widen]) = spec.latent {
            output = weights.dense(widen, output);
        }
        Ok(weights.norm(spec.norms.after, output))
    }

    fn route(&self, x: Tensor<2>) -> Vec<Assignment> {
        let router = &self.spec.router;
        let routing = Routing {
            choice: router.choice,
            experts: self.spec.each.len(),
            choice_bias: router.choice_bias.map(|id| self.weights.values(id)),
            expert_scales: router.expert_scales.map(|id| self.weights.values(id)),
        };
        // Rounding here would send tokens to other experts.
        routing.assign(&to_host(self.weights.exact().dense(router.dense, x)))
    }

    /// Experts that are in memory run side by side, up to a pass's worth of rows. The others are read one at a time.
    fn weighted_sum(&self, x: Tensor<2>, assignments: &[Assignment]) -> Result<Tensor<2>> {
        let (model, limit) = (self.model, self.model.plan.pass_tokens);
        let first_part = model.spec.first_expert_part(self.layer);
        let busy: Vec<_> = assignments.iter().enumerate().filter(|(_, own)| !own.tokens.is_empty()).collect();
        let sizes =
            busy.iter().map(|(expert, own)| if model.holds(first_part + expert) { own.tokens.len() } else { limit });
        let mut sum = Sum::zeros_like(&model.backend, &x);
        for run in runs_within(sizes, limit) {
            let outputs = model.backend.each(&busy[run.clone()], |&(expert, own)| {
                let spec = &self.spec.each[expert];
                let params = model.params(first_part + expert, &spec.part)?;
                let some = |tokens| {
                    mlp(params.at(self.weights.precision), spec.mlp, model.backend.rows(x.clone(), Some(tokens)))
                };
                Ok(stacked(own.tokens.chunks(limit).map(some).collect()))
            })?;
            sum.add(&model.backend, busy[run].iter().map(|(_, own)| *own).zip(outputs));
        }
        Ok(match sum {
            Sum::Host(values) => model.backend.matrix(values, x.dims()[1]),
            Sum::Device(sum) => *sum,
        })
    }
}

enum Sum {
    Host(Vec<f32>),
    Device(Box<Tensor<2>>),
}

impl Sum {
    fn zeros_like(backend: &Backend, x: &Tensor<2>) -> Self {
        let [rows, width] = x.dims();
        if backend.is_cpu() { Self::Host(vec![0.0; rows * width]) } else { Self::Device(Box::new(x.zeros_like())) }
    }

    fn add<'a>(&mut self, backend: &Backend, outputs: impl Iterator<Item = (&'a Assignment, Tensor<2>)>) {
        match self {
            Self::Host(sum) => {
                let outputs: Vec<_> = outputs.map(|(own, output)| (own, Rows::of(output))).collect();
                rowwise::add_weighted(sum, &outputs);
            }
            Self::Device(sum) => {
                for (own, output) in outputs {
                    let weighted = output * backend.matrix(own.weights.clone(), 1);
                    let tokens = backend.indices(own.tokens.iter().copied());
                    sum.inplace(|sum| sum.select_assign(0, tokens, weighted, IndexingUpdateOp::Add));
                }
            }
        }
    }
}
