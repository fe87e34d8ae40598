//! One decoder layer: attention, then a feed-forward, each added to the stream.

use burn::tensor::{IndexingUpdateOp, Tensor, activation};

use super::attention::LayerCache;
use super::batch::Batch;
use super::nanochat;
use super::ops::{Angles, Engine, to_host};
use super::params::Params;
use crate::family::spec::{DenseId, FeedForward, Layer, Mlp, Norm, Qkv};

/// A layer with what it needs to run on one batch.
pub struct Block<'a> {
    pub engine: &'a Engine,
    pub spec: &'a Layer,
    pub params: &'a Params,
    pub batch: &'a Batch,
    pub angles: Option<Angles>,
    /// nanochat's value embeddings for these tokens.
    pub token_values: Option<Tensor<2>>,
}

impl Block<'_> {
    /// With `keep`, only those rows go on past attention: the rest were needed as context alone.
    pub fn forward(&self, x: Tensor<2>, cache: &mut LayerCache, keep: Option<&[usize]>) -> Tensor<2> {
        let (spec, params) = (self.spec, self.params);
        let mixed = self.attention(params.norm(spec.attention_norms.before, x.clone()), cache);
        let [x, mixed] = [x, mixed].map(|all| self.engine.rows(all, keep));
        let attended = x.clone() + params.norm(spec.attention_norms.after, params.dense(spec.attention.output, mixed));
        let input = params.norm(spec.feed_forward_norms.before, if spec.parallel { x } else { attended.clone() });
        let fed = match &spec.feed_forward {
            FeedForward::Mlp(mlp) => self.mlp(mlp, input),
            FeedForward::Experts { router, experts, chosen, renormalise } => {
                self.experts(input, *router, experts, *chosen, *renormalise)
            }
        };
        attended + params.norm(spec.feed_forward_norms.after, fed)
    }

    fn attention(&self, x: Tensor<2>, cache: &mut LayerCache) -> Tensor<2> {
        let (spec, [rows, _]) = (&self.spec.attention, x.dims());
        let (heads, queries, keys) = (spec.heads, spec.heads.query_width(), spec.heads.key_width());
        let [q, k, mut v] = match spec.qkv {
            Qkv::Separate(ids) => ids.map(|id| self.params.dense(id, x.clone())),
            Qkv::Fused(id) => {
                let all = self.params.dense(id, x.clone());
                [(0, queries), (queries, keys), (queries + keys, keys)]
                    .map(|(start, width)| all.clone().narrow(1, start, width))
            }
            Qkv::PerHead(id) => {
                let all = self.params.dense(id, x.clone()).reshape([rows, heads.query, 3, heads.width]);
                [0, 1, 2].map(|part| all.clone().narrow(2, part, 1).reshape([rows, queries]))
            }
        };
        if let Some(((_, gate), values)) = self.spec.nanochat.value_embedding.zip(self.token_values.clone()) {
            v = v + nanochat::gated(self.params, gate, x, values);
        }
        let (q, k) = (
            self.position(q, spec.qk_norm.map(|norms| norms.query)),
            self.position(k, spec.qk_norm.map(|norms| norms.key)),
        );
        self.engine.attend(spec, &self.batch.spans, [q, k, v], cache)
    }

    /// Normalises and rotates queries or keys, in the family's order.
    fn position(&self, x: Tensor<2>, norm: Option<Norm>) -> Tensor<2> {
        let spec = &self.spec.attention;
        let rotate = |mut x: Tensor<2>| {
            // Queries and keys are put in the same new order, which leaves their products as they were.
            if spec.rope.as_ref().is_some_and(|rope| rope.adjacent) {
                let [rows, width] = x.dims();
                x = x
                    .reshape([rows, width / spec.heads.width, spec.heads.width / 2, 2])
                    .swap_dims(2, 3)
                    .reshape([rows, width]);
            }
            self.angles.iter().fold(x, |x, angles| self.engine.rotate(x, spec.heads.width, angles.clone()))
        };
        let Some((norm, how)) = norm.zip(spec.qk_norm) else { return rotate(x) };
        let span = if how.per_head { spec.heads.width } else { x.dims()[1] };
        let normalise = |x| self.params.norm_spans(&norm, x, span);
        if how.after_rope { normalise(rotate(x)) } else { rotate(normalise(x)) }
    }

    fn mlp(&self, mlp: &Mlp, x: Tensor<2>) -> Tensor<2> {
        let inner = self.params.activated(mlp.first, x.clone(), Some(mlp.activation));
        self.params
            .dense(mlp.down, mlp.gated.into_iter().fold(inner, |inner, up| inner * self.params.dense(up, x.clone())))
    }

    /// Each expert runs once, on the tokens routed to it.
    fn experts(&self, x: Tensor<2>, router: DenseId, experts: &[Mlp], chosen: usize, renormalise: bool) -> Tensor<2> {
        let shares = to_host(activation::softmax(self.params.dense(router, x.clone()), 1));
        let mut routed = vec![(Vec::new(), Vec::new()); experts.len()];
        for (token, shares) in shares.chunks(experts.len()).enumerate() {
            let mut order: Vec<_> = (0..experts.len()).collect();
            order.sort_by(|&a, &b| shares[b].total_cmp(&shares[a]));
            let total = if renormalise { order[..chosen].iter().map(|&expert| shares[expert]).sum() } else { 1.0 };
            for &expert in &order[..chosen] {
                routed[expert].0.push(token);
                routed[expert].1.push(shares[expert] / total);
            }
        }
        let busy = experts.iter().zip(routed).filter(|(_, (tokens, _))| !tokens.is_empty());
        busy.fold(x.zeros_like(), |sum, (mlp, (tokens, weights))| {
            let tokens = self.engine.indices(tokens);
            let output = self.mlp(mlp, x.clone().select(0, tokens.clone())) * self.engine.matrix(weights, 1);
            sum.select_assign(0, tokens, output, IndexingUpdateOp::Add)
        })
    }
}
