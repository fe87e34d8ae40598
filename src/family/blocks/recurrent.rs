//! Reading the delta rule, Mamba-2 and the short convolution.

use anyhow::Result;
use serde_json::{Value, json};

use crate::family::Config;
use crate::family::builder::Builder;
use crate::family::spec::{
    Activation, Columns, Convolution, Decay, DeltaRule, GatedNorm, Mamba, Mixer, Norm, Recurrence, ShortConvolution,
    Update,
};
use crate::fault::refuse;

/// A layer's entry in `layer_types`, by its present name.
pub fn layer_type(config: &Config, layer: usize) -> Result<Option<String>> {
    Ok(config.for_layer::<String>("layer_types", layer)?.map(|name| match name.as_str() {
        "mamba" => "linear_attention".into(),
        "attention" => "full_attention".into(),
        _ => name,
    }))
}

/// Whether `layer_types` marks a layer as recurrent rather than as attention or, without that key, `by_rule` does.
pub fn recurs(config: &Config, layer: usize, by_rule: bool) -> Result<bool> {
    Ok(match layer_type(config, layer)?.as_deref() {
        None => by_rule,
        Some("linear_attention") => true,
        Some("full_attention") => false,
        Some(other) => refuse!(Unsupported, "config key layer_types has {other}, which is not implemented"),
    })
}

/// How the delta rule's projections are saved.
#[derive(Clone, Copy)]
pub enum DeltaLayout {
    Apart,
    /// In two, where each key head in turn has all that is its own.
    ByKeyHead,
}

/// By Qwen's names and keys.
pub fn delta_rule(model: &mut Builder, at: &str, layout: DeltaLayout) -> Result<Mixer> {
    let (config, hidden) = (&model.config, model.hidden);
    let (key_heads, value_heads) = grouped(config, "linear_num_key_heads", "linear_num_value_heads")?;
    let (key_width, value_width) = (config.size("linear_key_head_dim")?, config.size("linear_value_head_dim")?);
    let recurrence = Recurrence { update: Update::Delta, key_heads, key_width, value_heads, value_width };
    let (taps, activation) = (config.size("linear_conv_kernel_dim")?, Some(model.activation()?));
    let (channels, values) = (recurrence.columns(), recurrence.value_columns());

    let mut project = |module: &str, outputs: usize| {
        anyhow::Ok(Columns::all(model.dense(&format!("{at}.in_proj_{module}"), hidden, outputs, false)?, outputs))
    };
    let (convolved, gates, [rates, steps]) = match layout {
        DeltaLayout::Apart => (
            vec![project("qkv", channels)?],
            project("z", values)?,
            [project("b", value_heads)?, project("a", value_heads)?],
        ),
        DeltaLayout::ByKeyHead => {
            let widths = [key_width, key_width, values / key_heads, values / key_heads];
            let [queries, keys, own_values, gates] =
                Columns::split(project("qkvz", channels + values)?.dense, key_heads, widths);
            let by_head = Columns::split(project("ba", 2 * value_heads)?.dense, key_heads, [recurrence.group(); 2]);
            (vec![queries, keys, own_values], gates, by_head)
        }
    };
    Ok(Mixer::DeltaRule(Box::new(DeltaRule {
        convolved,
        gates,
        rates,
        steps,
        convolution: Convolution { activation, ..convolution(model, &format!("{at}.conv1d"), channels, taps, false)? },
        recurrence,
        decay: decay(model, at, value_heads)?,
        norm: GatedNorm { norm: plain_norm(model, at, value_width)?, span: value_width, before_gate: true },
        output: model.dense(&format!("{at}.out_proj"), values, hidden, false)?,
    })))
}

pub struct MambaPlan {
    pub recurrence: Recurrence,
    pub taps: usize,
    pub activation: Activation,
    pub convolution_bias: bool,
    pub input_bias: bool,
    pub output_bias: bool,
    pub norm: Option<NormPlace>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum NormPlace {
    BeforeGate,
    AfterGate,
}

impl MambaPlan {
    /// By the keys that begin with `mamba_`. `width` is that of all heads, where it is not a multiple of the stream's.
    pub fn new(model: &Builder, width: Option<usize>) -> Result<Self> {
        let config = &model.config.with_defaults(json!({
            "mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256, "mamba_d_head": "auto", "mamba_d_conv": 4,
            "mamba_expand": 2, "mamba_conv_bias": true,
        }));
        let width = match width {
            Some(width) => width,
            None => config.size("mamba_expand")? * model.hidden,
        };
        let (key_heads, value_heads) = grouped(config, "mamba_n_groups", "mamba_n_heads")?;
        let value_width =
            if config.0["mamba_d_head"] == "auto" { width / value_heads } else { config.size("mamba_d_head")? };
        if value_heads * value_width != width {
            refuse!(Unsupported, "config key mamba_n_heads is {value_heads}, which does not fit the other sizes");
        }
        let (key_width, bias) = (config.size("mamba_d_state")?, config.flag("mamba_proj_bias")?);
        Ok(Self {
            recurrence: Recurrence { update: Update::Additive, key_heads, key_width, value_heads, value_width },
            taps: config.size("mamba_d_conv")?,
            activation: model.activation()?,
            convolution_bias: config.flag("mamba_conv_bias")?,
            input_bias: bias,
            output_bias: bias,
            norm: Some(NormPlace::AfterGate),
        })
    }

    pub fn read(&self, model: &mut Builder, at: &str) -> Result<Mamba> {
        let (recurrence, hidden) = (self.recurrence, model.hidden);
        let (channels, values, heads) = (recurrence.columns(), recurrence.value_columns(), recurrence.value_heads);
        let input = model.dense(&format!("{at}.in_proj"), hidden, values + channels + heads, self.input_bias)?;
        let convolution = convolution(model, &format!("{at}.conv1d"), channels, self.taps, self.convolution_bias)?;
        let norm = match self.norm {
            Some(place) => Some(GatedNorm {
                norm: plain_norm(model, at, values)?,
                span: values / recurrence.key_heads,
                before_gate: place == NormPlace::BeforeGate,
            }),
            None => None,
        };
        Ok(Mamba {
            input,
            input_scales: None,
            convolution: Convolution { activation: Some(self.activation), ..convolution },
            recurrence,
            decay: Decay { step_limits: step_limits(&model.config)?, ..decay(model, at, heads)? },
            skips: model.vector(&format!("{at}.D"), &[heads])?,
            norm,
            output: model.dense(&format!("{at}.out_proj"), values, hidden, self.output_bias)?,
        })
    }
}

/// By LFM's names and keys.
pub fn short_convolution(model: &mut Builder, at: &str) -> Result<Mixer> {
    let (hidden, taps, bias) = (model.hidden, model.config.size("conv_L_cache")?, model.config.flag("conv_bias")?);
    Ok(Mixer::Convolution(Box::new(ShortConvolution {
        inputs: Columns::split(model.dense(&format!("{at}.in_proj"), hidden, 3 * hidden, bias)?, 1, [hidden; 3]),
        convolution: convolution(model, &format!("{at}.conv"), hidden, taps, bias)?,
        output: model.dense(&format!("{at}.out_proj"), hidden, hidden, bias)?,
    })))
}

/// The numbers of groups and of heads, where each group has as many.
pub fn grouped(config: &Config, groups_key: &str, heads_key: &str) -> Result<(usize, usize)> {
    let (groups, heads) = (config.size(groups_key)?, config.size(heads_key)?);
    if !heads.is_multiple_of(groups) {
        refuse!(Unsupported, "config key {heads_key} is {heads}, which is not a multiple of {groups_key}, {groups}");
    }
    Ok((groups, heads))
}

fn convolution(model: &mut Builder, at: &str, channels: usize, taps: usize, bias: bool) -> Result<Convolution> {
    Ok(Convolution {
        channels,
        taps,
        weight: model.vector(&format!("{at}.weight"), &[channels, 1, taps])?,
        bias: bias.then(|| model.vector(&format!("{at}.bias"), &[channels])).transpose()?,
        activation: None,
    })
}

fn decay(model: &mut Builder, at: &str, heads: usize) -> Result<Decay> {
    Ok(Decay {
        step_bias: model.vector(&format!("{at}.dt_bias"), &[heads])?,
        log_speed: model.vector(&format!("{at}.A_log"), &[heads])?,
        step_limits: None,
    })
}

/// Its gain is around one, even in a family whose others are around zero.
fn plain_norm(model: &mut Builder, at: &str, width: usize) -> Result<Norm> {
    Ok(Norm { gain_offset: 0.0, ..model.norm(&format!("{at}.norm"), width)? })
}

fn step_limits(config: &Config) -> Result<Option<[f32; 2]>> {
    let Some([least, greatest]) = config.optional::<[Value; 2]>("time_step_limit")? else { return Ok(None) };
    // Version 4 wrote a bare `Infinity`, which is read as "NaN".
    let is_endless = greatest == "NaN" || greatest["__float__"] == "Infinity";
    match (least.as_f64(), greatest.as_f64().or(is_endless.then_some(f32::MAX.into()))) {
        (Some(..=0.0), _) if is_endless => Ok(None),
        (Some(least), Some(greatest)) if greatest >= 0.0 => Ok(Some([least as f32, greatest as f32])),
        _ => refuse!(Unsupported, "config key time_step_limit is [{least}, {greatest}], which is not a range of steps"),
    }
}
