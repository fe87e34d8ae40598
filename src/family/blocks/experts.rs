//! Reading routers, and experts that are stacked in one tensor or saved apart.

use anyhow::Result;

use super::{MlpLayout, MlpPlan};
use crate::family::builder::Builder;
use crate::family::spec::{Choice, Dense, Expert, Experts, Groups, Norms, Part, Router, Scores};
use crate::fault::refuse;

pub struct ExpertPlan {
    pub count: usize,
    /// As each is when they are saved apart.
    pub mlp: MlpPlan,
    pub stacking: Stacking,
}

/// The axes of stacked experts, after the first.
#[derive(Clone, Copy, PartialEq)]
pub enum Stacking {
    OutputsFirst,
    /// Such experts are never apart.
    InputsFirst,
    /// Inputs first on disk if the shape says so, though never in memory.
    Either,
}

impl ExpertPlan {
    pub fn new(model: &Builder, count: usize, width: usize) -> Result<Self> {
        Ok(Self { count, mlp: MlpPlan::of_width(model, width)?, stacking: Stacking::OutputsFirst })
    }

    /// `at` is the module that holds them.
    pub fn read(&self, model: &mut Builder, at: &str, router: Router) -> Result<Experts> {
        self.arrange_for_adapter(model, at)?;
        let stacked = self.stacking == Stacking::InputsFirst
            || model.claims.shape_of(&model.at(&format!("{at}.down_proj"))).is_some();
        let mut mlp = self.mlp;
        let mut denses = Vec::new();
        if stacked {
            if mlp.layout == MlpLayout::Separate {
                mlp.layout = MlpLayout::Fused;
            }
            for (name, inputs, outputs) in mlp.matrices() {
                let stack = self.read_stack(model, &format!("{at}.{name}"), inputs, outputs)?;
                denses.resize(self.count, Vec::new());
                for (own, dense) in denses.iter_mut().zip(stack) {
                    own.push(dense);
                }
            }
        } else {
            for index in 0..self.count {
                denses.push(mlp.read_denses(model, &format!("{at}.{index}"))?);
            }
        }
        self.adapt(model, at, &mut denses)?;
        let expert = |denses| {
            let mut part = Part::default();
            Expert { mlp: mlp.assemble(denses, &mut part), part }
        };
        Ok(Experts { router, each: denses.into_iter().map(expert).collect(), norms: Norms::default(), latent: None })
    }

    /// One matrix of each expert.
    fn read_stack(&self, model: &mut Builder, name: &str, inputs: usize, outputs: usize) -> Result<Vec<Dense>> {
        let name = model.at(name);
        let inputs_first = [self.count, inputs, outputs];
        let transposed = match self.stacking {
            Stacking::OutputsFirst => false,
            Stacking::InputsFirst => true,
            Stacking::Either => inputs != outputs && model.claims.shape_of(&name) == Some(&inputs_first),
        };
        let weights =
            model.claims.take(&name, &if transposed { inputs_first } else { [self.count, outputs, inputs] })?;
        let biases = self.mlp.bias.then(|| model.claims.take(&format!("{name}_bias"), &[self.count, outputs]));
        let biases = biases.transpose()?;
        let dense = |index| Dense {
            transposed,
            bias: biases.as_ref().map(|biases| biases.entry(index)),
            ..Dense::new(weights.entry(index))
        };
        Ok((0..self.count).map(dense).collect())
    }
}

/// The chosen weights sum to one. `chosen_key` says how many there are.
pub fn softmax_router(model: &mut Builder, at: &str, count: usize, chosen_key: &str, bias: bool) -> Result<Router> {
    let chosen = model.config.size(chosen_key)?;
    if chosen > count {
        refuse!(Unsupported, "config key {chosen_key} is {chosen}, but there are {count} experts");
    }
    Ok(Router {
        dense: model.dense(at, model.hidden, count, bias)?,
        norm: None,
        choice: Choice { scores: Scores::Softmax, chosen, groups: None, renormalise: Some(0.0), scale: 1.0 },
        choice_bias: None,
        expert_scales: None,
    })
}

/// By DeepSeek's names and keys.
pub fn sigmoid_router(model: &mut Builder, at: &str, count: usize) -> Result<Router> {
    let mut router = softmax_router(model, at, count, "num_experts_per_tok", false)?;
    router.choice_bias = Some(model.vector(&format!("{at}.e_score_correction_bias"), &[count])?);
    let config = &model.config;
    let groups = Groups { count: config.size("n_group")?, eligible: config.size("topk_group")? };
    let group_size = count / groups.count;
    if !count.is_multiple_of(groups.count) || group_size < 2 {
        refuse!(Unsupported, "config key n_group is {}, which does not fit {count} experts", groups.count);
    }
    if groups.eligible > groups.count || groups.eligible * group_size < router.choice.chosen {
        refuse!(Unsupported, "config key topk_group is {}, which does not fit the other sizes", groups.eligible);
    }
    router.choice.scores = Scores::Sigmoid;
    router.choice.groups = Some(groups).filter(|groups| groups.eligible < groups.count);
    router.choice.renormalise = config.flag("norm_topk_prob")?.then_some(1e-20);
    router.choice.scale = config.get("routed_scaling_factor")?;
    Ok(router)
}
