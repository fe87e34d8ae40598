//! What `adapter_config.json` says of each module, and which of its settings are not implemented.

use anyhow::Result;
use regex::Regex;
use serde_json::Value;

use super::names;
use crate::family::config::Config;
use crate::family::names::renamed;
use crate::fault::{fault, refuse};

/// Settings that change the maths, each with whether PEFT can merge such an adapter into a model of the same config.
const VARIANTS: [(&str, bool); 8] = [
    ("alora_invocation_tokens", false),
    ("arrow_config", false),
    ("kasa_config", true),
    ("layer_replication", false),
    ("megatron_config", false),
    ("monteclora_config", true),
    ("use_bdlora", true),
    ("use_qalora", false),
];

/// Other kinds of adapter that PEFT can merge.
const MERGEABLE: [&str; 12] =
    ["ADALORA", "BOFT", "FOURIERFT", "HRA", "IA3", "LN_TUNING", "LOHA", "LOKR", "MISS", "OFT", "VBLORA", "VERA"];

/// Initialisations that leave the base weights as they were.
const PLAIN_STARTS: [&str; 5] = ["eva", "gaussian", "mica", "nora", "orthogonal"];

/// PEFT adds this pattern after the user's own, when it fuses `gate_proj` and `up_proj`. Saving then sorts it first.
const FUSED_PATTERN: &str = r".*\.gate_up_proj";

pub(super) struct Settings {
    pub config: Config,
    ranks: Patterns,
    alphas: Patterns,
}

/// A setting that is not implemented.
pub(super) struct Unimplemented {
    pub what: String,
    pub can_merge: bool,
}

impl Settings {
    pub fn new(config: Value) -> Result<Self> {
        let config = Config(config);
        let (ranks, alphas) = (Patterns::read(&config, "rank_pattern")?, Patterns::read(&config, "alpha_pattern")?);
        Ok(Self { config, ranks, alphas })
    }

    pub fn unimplemented(&self) -> Option<Unimplemented> {
        let config = &self.config.0;
        let kind = &config["peft_type"];
        if kind != "LORA" {
            let what = format!("peft_type is {kind}, which is not implemented");
            return Some(Unimplemented { what, can_merge: MERGEABLE.iter().any(|mergeable| kind == mergeable) });
        }
        let is_set =
            |value: &Value| !(value.is_null() || *value == false || value.as_array().is_some_and(Vec::is_empty));
        if let Some(&(key, can_merge)) = VARIANTS.iter().find(|(key, _)| is_set(&config[key])) {
            return Some(Unimplemented { what: format!("{key} is not implemented"), can_merge });
        }
        let start = config["init_lora_weights"].as_str()?.to_lowercase();
        (!PLAIN_STARTS.contains(&start.as_str())).then(|| Unimplemented {
            what: format!("init_lora_weights is {start}, which alters the base weights"),
            can_merge: start != "loftq",
        })
    }

    /// `target` is the path of a module or of a parameter.
    pub fn rank(&self, target: &str) -> Result<usize> {
        match self.ranks.first_match(target) {
            Some(pattern) => self.ranks.values.size(pattern),
            None => self.config.size("r"),
        }
    }

    pub fn scale(&self, target: &str) -> Result<f32> {
        let alpha: f64 = match self.alphas.first_match(target) {
            Some(pattern) => self.alphas.values.get(pattern)?,
            None => self.config.get("lora_alpha")?,
        };
        let rank = self.rank(target)? as f64;
        let divisor = if self.config.flag("use_rslora")? { rank.sqrt() } else { rank };
        Ok((alpha / divisor) as f32)
    }

    /// Whether `target_modules` has this module by its last name alone, with nothing to narrow that.
    pub fn targets_in_every_layer(&self, module: &str) -> bool {
        let config = &self.config.0;
        let last_name = module.rsplit('.').next().unwrap_or(module);
        let is_listed = config["target_modules"].as_array().is_some_and(|all| all.iter().any(|one| one == last_name));
        is_listed && config["layers_to_transform"].is_null() && config["exclude_modules"].is_null()
    }

    pub fn targets_parameter(&self, path: &str) -> bool {
        let targets = self.config.0["target_parameters"].as_array().into_iter().flatten();
        let dotted = format!(".{path}");
        targets.filter_map(Value::as_str).any(|target| dotted.ends_with(&format!(".{target}")))
    }

    pub fn rename(&mut self, pairs: &[(&str, &str)]) {
        if let Some(Value::Object(lists)) = self.config.0.get_mut("trainable_token_indices") {
            *lists = std::mem::take(lists).into_iter().map(|(module, list)| (renamed(&module, pairs), list)).collect();
        }
    }

    /// The rows of a module that `trainable_token_indices` names: it is a list, or a list for each module.
    pub fn trainable_tokens(&self, module: &str, rows: usize) -> Result<Vec<usize>> {
        let listed = &self.config.0["trainable_token_indices"];
        // A tied head need not have a list of its own.
        let by_module = listed.as_object().and_then(|lists| {
            let own = lists.iter().find(|(key, _)| names::in_decoder(key) == module);
            own.or(lists.iter().next().filter(|_| lists.len() == 1)).map(|(_, list)| list)
        });
        match serde_json::from_value::<Vec<usize>>(by_module.unwrap_or(listed).clone()) {
            Ok(tokens) if tokens.iter().all(|&token| token < rows) => Ok(tokens),
            _ => refuse!(
                Unsupported,
                "adapter key trainable_token_indices does not give rows of {module}, which has {rows}",
                advice = "if tokens were added, save the adapter with save_embedding_layers=True"
            ),
        }
    }

    /// The release of PEFT that saved it. Those before 0.18 do not say.
    pub fn version(&self) -> Option<Version> {
        let text = self.config.0["peft_version"].as_str()?;
        let mut numbers = text.split(|letter: char| !letter.is_ascii_digit()).map(|digits| digits.parse().ok());
        let release = [numbers.next()??, numbers.next()??, numbers.next()??];
        Some(Version { release, is_final: !text.contains("dev") })
    }
}

#[derive(Clone, Copy)]
pub(super) struct Version {
    pub release: [u32; 3],
    /// If not, it is some commit on the way to that release.
    pub is_final: bool,
}

/// Values for the modules whose path ends in a match of a regular expression.
struct Patterns {
    values: Config,
    matchers: Vec<(String, Regex)>,
}

impl Patterns {
    fn read(config: &Config, key: &str) -> Result<Self> {
        let values = Config(config.0[key].clone());
        let mut matchers = Vec::new();
        for pattern in values.0.as_object().into_iter().flat_map(|patterns| patterns.keys()) {
            let matcher = Regex::new(&format!(r"^(.*\.)?({pattern})$")).map_err(|_| {
                fault!(Unsupported, "adapter key {key} has the pattern {pattern}, which cannot be read")
            })?;
            matchers.push((pattern.clone(), matcher));
        }
        matchers.sort_by_key(|(pattern, _)| pattern == FUSED_PATTERN);
        Ok(Self { values, matchers })
    }

    fn first_match(&self, path: &str) -> Option<&str> {
        self.matchers.iter().find(|(_, matcher)| matcher.is_match(path)).map(|(pattern, _)| pattern.as_str())
    }
}
