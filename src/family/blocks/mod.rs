//! One reader for each building block. A family fills in a plan, and the plan claims its tensors.

mod adapted_experts;
mod attention;
mod experts;
mod latent;
mod mlp;
mod recurrent;

pub(super) use attention::{AttentionPlan, GatePlan, KeyPlan, QkNorm, slides, sliding_window};
pub(super) use experts::{ExpertPlan, Stacking, sigmoid_router, softmax_router};
pub(super) use latent::latent_attention;
pub(super) use mlp::{MlpLayout, MlpPlan};
pub(super) use recurrent::{
    DeltaLayout, MambaPlan, NormPlace, delta_rule, grouped, layer_type, recurs, short_convolution,
};
