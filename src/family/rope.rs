//! Rotary position embeddings: each kind of scaling, in the spellings of transformers 4 and 5.

use std::f64::consts::TAU;

use anyhow::Result;
use serde_json::{Value, json};

use super::config::Config;
use crate::fault::refuse;

const ORIGINAL: &str = "original_max_position_embeddings";
const PARTIAL: &str = "partial_rotary_factor";
const KEYS: [&str; 21] = [
    "rope_type",
    "type",
    "rope_theta",
    PARTIAL,
    "factor",
    ORIGINAL,
    "attention_factor",
    "beta_fast",
    "beta_slow",
    "short_factor",
    "long_factor",
    "low_freq_factor",
    "high_freq_factor",
    "mscale",
    "mscale_all_dim",
    "truncate",
    // Ministral 3 scales its queries by this.
    "llama_4_scaling_beta",
    // They give the pairs to time, height and width, which for text are all the position.
    "mrope_section",
    "mrope_interleaved",
    // Found in published configs, and ignored by transformers.
    "finetuned",
    "max_position_embeddings",
];

#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// Radians a position, for each rotated pair `(i, i + len)` of a head.
    frequencies: Vec<f32>,
    beyond: Option<(usize, Beyond)>,
    /// Multiplies both cosine and sine.
    pub amplitude: f32,
    /// Whether the trainer rounds cosine and sine to bf16.
    pub rounded: bool,
    /// Whether the pairs are `(2i, 2i + 1)` instead.
    pub adjacent: bool,
}

/// What replaces the frequencies in a sequence longer than the model first saw.
#[derive(Clone, Debug, PartialEq)]
enum Beyond {
    Fixed(Vec<f32>),
    Dynamic { theta: f64, factor: f64 },
}

/// In f32 and in PyTorch's order, because an error here is multiplied by the position.
fn plain(theta: f64, pairs: usize, width: usize) -> Vec<f32> {
    (0..pairs).map(|pair| 1.0 / (theta as f32).powf((2 * pair) as f32 / width as f32)).collect()
}

fn yarn_gain(weight: f64, stretch: f64) -> f64 {
    1.0 + 0.1 * weight * stretch.max(1.0).ln()
}

impl Rope {
    fn new(frequencies: Vec<f32>) -> Self {
        Self { frequencies, beyond: None, amplitude: 1.0, rounded: false, adjacent: false }
    }

    /// nanochat turns each pair the other way from transformers.
    pub fn reversed(theta: f64, width: usize, rounded: bool) -> Self {
        Self { rounded, ..Self::new(plain(theta, width / 2, width).iter().map(|frequency| -frequency).collect()) }
    }

    pub fn changes_after(&self) -> Option<usize> {
        self.beyond.as_ref().map(|(length, _)| *length)
    }

    /// The frequencies used throughout a sequence of `length` tokens.
    pub fn frequencies(&self, length: usize) -> Vec<f32> {
        match self.beyond.as_ref().filter(|(limit, _)| length > *limit) {
            None => self.frequencies.clone(),
            Some((_, Beyond::Fixed(frequencies))) => frequencies.clone(),
            Some(&(limit, Beyond::Dynamic { theta, factor })) => {
                let (pairs, stretch) = (self.frequencies.len(), factor * length as f64 / limit as f64 - (factor - 1.0));
                plain(theta * stretch.powf(pairs as f64 / (pairs as f64 - 1.0)), pairs, 2 * pairs)
            }
        }
    }

    /// The settings that apply to all layers. Version 5 gathers what version 4 spread over the config.
    pub fn parameters(config: &Config) -> Config {
        let given =
            ["rope_scaling", "rope_parameters"].map(|key| &config.0[key]).into_iter().find(|value| value.is_object());
        let spread = json!({"rope_theta": config.0["rope_theta"], PARTIAL: config.0[PARTIAL]});
        let mut parameters = Config(given.cloned().unwrap_or(Value::Null)).with_defaults(spread);
        if !config.0[ORIGINAL].is_null() {
            parameters.0[ORIGINAL] = config.0[ORIGINAL].clone();
        }
        parameters
    }

    /// For a family whose settings differ by the type of layer. Version 4's `rope_scaling` concerns the full ones.
    pub fn of_full_layers(config: &Config, theta: f64) -> Result<Config> {
        Self::of_layer_type(config, "full_attention", theta, config.0["rope_scaling"].clone())
    }

    pub fn of_sliding_layers(config: &Config, theta: f64) -> Result<Config> {
        Self::of_layer_type(config, "sliding_attention", theta, Value::Null)
    }

    fn of_layer_type(config: &Config, layer_type: &str, theta: f64, scaling: Value) -> Result<Config> {
        // Releases differ on which layers such settings reach.
        let given = &config.0["rope_parameters"];
        if given[layer_type].is_null() && !(given["rope_theta"].is_null() && given["factor"].is_null()) {
            refuse!(
                Unsupported,
                "config key rope_parameters does not say which type of layer it is for",
                advice = "give it as full_attention and sliding_attention, in a config named by --model-config"
            );
        }
        let own = Config(config.0["rope_parameters"][layer_type].clone()).with_defaults(json!({"rope_theta": theta}));
        let mut parameters = Config(scaling).with_defaults(own.0);
        // Version 5 looks for this key one level too high, so a model that it trained never had it.
        if !config.is_from_version_4() {
            parameters.0["truncate"].take();
        }
        Ok(parameters)
    }

    pub fn kind(parameters: &Config) -> Result<String> {
        let named: Option<String> = parameters.optional("rope_type")?.or(parameters.optional("type")?);
        Ok(named.filter(|kind| kind != "mrope").unwrap_or_else(|| "default".into()))
    }

    /// What latent attention multiplies its scores by, under a scaling that has `mscale_all_dim`.
    pub fn score_gain(parameters: &Config) -> Result<f32> {
        let weight = parameters.optional("mscale_all_dim")?.unwrap_or(0.0);
        if Self::kind(parameters)? == "default" || weight == 0.0 {
            return Ok(1.0);
        }
        Ok(yarn_gain(weight, parameters.get("factor")?).powi(2) as f32)
    }

    /// `partial` says whether the family can leave part of each head unrotated.
    pub fn read(parameters: &Config, head_width: usize, max_positions: usize, partial: bool) -> Result<Self> {
        parameters.only(&KEYS)?;
        let (kind, theta) = (Self::kind(parameters)?, parameters.get::<f64>("rope_theta")?);
        let share = parameters.optional::<f64>(PARTIAL)?.unwrap_or(1.0);
        let rotated = (head_width as f64 * share) as usize;
        // Families without partial rotary ignore the key under plain rotary, and fail under any scaling.
        let width = if kind == "proportional" || kind == "default" && !partial { head_width } else { rotated };
        if rotated > head_width || width % 2 != 0 || width != head_width && !partial {
            refuse!(Unsupported, "config key {PARTIAL} is {share}, which does not fit heads {head_width} wide");
        }
        let base = plain(theta, width / 2, width);
        let original = parameters.optional_size(ORIGINAL)?.unwrap_or(max_positions);
        let stretch = parameters.optional::<f64>("factor")?;
        let implied_stretch = stretch.unwrap_or(max_positions as f64 / original as f64);
        // Each pair moves from its own frequency towards the one slowed by `factor`, by `slowed` from 0 to 1.
        let blend = |factor: f64, slowed: &dyn Fn(usize, f64) -> f64| {
            let mixed = base.iter().enumerate().map(|(pair, &frequency)| {
                let slowed = slowed(pair, frequency.into()).clamp(0.0, 1.0) as f32;
                frequency * (1.0 - slowed) + frequency / factor as f32 * slowed
            });
            Self::new(mixed.collect())
        };
        let amplitude =
            |default: f64| Ok::<_, anyhow::Error>(parameters.optional("attention_factor")?.unwrap_or(default) as f32);

        Ok(match kind.as_str() {
            "default" => Self::new(base),
            "linear" => blend(parameters.get("factor")?, &|_, _| 1.0),
            "proportional" => {
                let mut rope = blend(stretch.unwrap_or(1.0), &|_, _| 1.0);
                rope.frequencies.iter_mut().skip(rotated / 2).for_each(|frequency| *frequency = 0.0);
                rope
            }
            "dynamic" => {
                let beyond = Beyond::Dynamic { theta, factor: parameters.get("factor")? };
                Self { beyond: Some((max_positions, beyond)), ..Self::new(base) }
            }
            "llama3" => {
                let (low, high): (f64, f64) = (parameters.get("low_freq_factor")?, parameters.get("high_freq_factor")?);
                blend(parameters.get("factor")?, &|_, frequency| {
                    (high - original as f64 * frequency / TAU) / (high - low)
                })
            }
            "yarn" => {
                let nonzero =
                    |key: &str| Ok::<_, anyhow::Error>(parameters.optional::<f64>(key)?.filter(|&value| value != 0.0));
                let pair_at = |turns: f64| width as f64 * (original as f64 / (turns * TAU)).ln() / (2.0 * theta.ln());
                let mut low = pair_at(nonzero("beta_fast")?.unwrap_or(32.0));
                let mut high = pair_at(nonzero("beta_slow")?.unwrap_or(1.0));
                if parameters.optional("truncate")?.unwrap_or(true) {
                    (low, high) = (low.floor(), high.ceil());
                }
                let (low, high) = (low.max(0.0), high.min(width as f64 - 1.0));
                let ramp = if low == high { 0.001 } else { high - low };
                let gain = |weight: f64| yarn_gain(weight, implied_stretch);
                let default =
                    nonzero("mscale")?.zip(nonzero("mscale_all_dim")?).map_or(gain(1.0), |(a, b)| gain(a) / gain(b));
                Self { amplitude: amplitude(default)?, ..blend(implied_stretch, &|pair, _| (pair as f64 - low) / ramp) }
            }
            "longrope" => {
                let divided = |key: &str| {
                    let factors: Vec<f32> = parameters.get(key)?;
                    if factors.len() != base.len() {
                        refuse!(
                            Unsupported,
                            "config key {key} has {} entries for {} rotated pairs",
                            factors.len(),
                            base.len()
                        );
                    }
                    Ok(base.iter().zip(factors).map(|(frequency, factor)| frequency / factor).collect())
                };
                Self {
                    beyond: Some((original, Beyond::Fixed(divided("long_factor")?))),
                    amplitude: amplitude((1.0 + implied_stretch.max(1.0).ln() / (original as f64).ln()).sqrt())?,
                    ..Self::new(divided("short_factor")?)
                }
            }
            other => refuse!(Unsupported, "config key rope_type is {other}, which is not implemented"),
        })
    }
}
