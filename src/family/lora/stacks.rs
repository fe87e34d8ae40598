//! LoRA on stacked experts, where one pair of tensors holds the factors of every expert of a layer.
//!
//! The file does not name the parameter that a pair belongs to, and writers differ on what its axes mean. A reading is
//! taken only if the shapes or the config leave no other.

use anyhow::Result;
use serde_json::Value;

use super::names::{self, WRAPPED};
use super::settings::{Settings, Version};
use super::{Lora, Pair};
use crate::family::spec::{Adapter, Factor, Steps};
use crate::fault::refuse;

/// One matrix of every expert of a layer, as transformers holds them.
#[derive(Clone, Copy)]
pub struct Stack {
    pub parameter: &'static str,
    pub count: usize,
    pub inputs: usize,
    pub outputs: usize,
    /// Whether it is `[expert, inputs, outputs]`.
    pub transposed: bool,
}

/// The update to a [`Stack`].
pub struct StackAdapter {
    all: Adapter,
    count: usize,
    /// Whether A has the outputs, and B the inputs.
    swapped: bool,
    /// Whether an expert's columns of B are neighbours. PEFT deals them out to the experts in turn.
    grouped: bool,
}

impl StackAdapter {
    pub fn of_expert(&self, expert: usize) -> Adapter {
        let rank = self.all.down.shape()[0] / self.count;
        let block = Steps::from(expert * rank..(expert + 1) * rank);
        let columns = if self.grouped { block } else { Steps { first: expert, stride: self.count, count: rank } };
        let own = Adapter::new(self.all.down.rows(block), self.all.up.columns(columns), self.all.scale);
        if self.swapped { own.transposed() } else { own }
    }
}

/// A stack that the config names.
#[derive(Clone)]
struct Target {
    place: usize,
    stack: Stack,
    path: String,
    rank: usize,
}

impl Target {
    fn fits(&self, pair: &Pair, swapped: bool) -> bool {
        let Stack { count, inputs, outputs, .. } = self.stack;
        let (of_a, of_b) = if swapped { (outputs, inputs) } else { (inputs, outputs) };
        pair.a.shape == [count * self.rank, of_a] && pair.b.shape == [of_b, count * self.rank]
    }
}

impl Lora {
    /// The updates to the two stacks of `module`, given in the order in which transformers defines them.
    pub(in crate::family) fn stacks(&mut self, module: &str, stacks: [Stack; 2]) -> Result<[Option<StackAdapter>; 2]> {
        // The innermost is the one that was adapted first.
        let mut pairs = Vec::new();
        for wrapper in [format!("{module}.{WRAPPED}"), module.to_owned()] {
            pairs.extend(self.pair(&wrapper, "lora_A.weight", "lora_B.weight")?);
        }
        let mut adapters = [None, None];
        let Some(first) = pairs.first() else { return Ok(adapters) };
        let module = names::module_of(&first.name);
        let mut targets = self.targets(&module, stacks)?;
        if targets.len() != pairs.len() {
            refuse!(Unsupported, "adapter key target_parameters does not say which matrices of {module} are adapted");
        }

        let fitting = |targets: &[Target]| {
            let fits = |&swapped: &bool| targets.iter().zip(&pairs).all(|(target, pair)| target.fits(pair, swapped));
            [false, true].into_iter().filter(fits).collect::<Vec<_>>()
        };
        // PEFT adapts quantised stacks in the order of their names, which is the reverse.
        let reversed: Vec<_> = targets.iter().rev().cloned().collect();
        let (in_order, in_reverse) = (fitting(&targets), if pairs.len() > 1 { fitting(&reversed) } else { Vec::new() });
        let swapped = match (&in_order[..], &in_reverse[..]) {
            ([], []) => refuse!(
                Unsupported,
                "tensor {} is {:?}, which does not fit the experts and the rank that the configs give",
                first.name,
                first.a.shape
            ),
            (&[swapped], []) => swapped,
            ([], &[swapped]) => {
                targets = reversed;
                swapped
            }
            _ => match swaps(self.settings.version(), stacks[0]).filter(|swapped| in_order.contains(swapped)) {
                Some(swapped) => swapped,
                None => refuse!(
                    Unsupported,
                    "the adapter on {module} can be read in two ways, and its key peft_version does not say which",
                    advice = "set that key in adapter_config.json to the release of PEFT that trained it"
                ),
            },
        };

        for (target, Pair { a, b, .. }) in targets.into_iter().zip(pairs) {
            let up = Factor::shared(b, self.recent[target.place].clone());
            adapters[target.place] = Some(StackAdapter {
                all: Adapter::new(Factor::whole(a), up, self.settings.scale(&target.path)?),
                count: target.stack.count,
                swapped,
                grouped: is_grouped(&self.settings, target.stack.parameter)?,
            });
        }
        Ok(adapters)
    }

    fn targets(&self, module: &str, stacks: [Stack; 2]) -> Result<Vec<Target>> {
        let mut targets = Vec::new();
        for (place, stack) in stacks.into_iter().enumerate() {
            let path = format!("{module}.{}", stack.parameter);
            if self.settings.targets_parameter(&format!("{path}_bias")) {
                refuse!(Unsupported, "adapter key target_parameters names {path}_bias, which is not implemented");
            }
            if self.settings.targets_parameter(&path) {
                targets.push(Target { place, stack, rank: self.settings.rank(&path)?, path });
            }
        }
        Ok(targets)
    }
}

/// Whether this release of PEFT gives A the outputs, if that is known. Up to 0.18, A had a stack's middle axis, whatever
/// that was. 0.19.0 gave it the outputs, and later releases give it the inputs.
fn swaps(version: Option<Version>, stack: Stack) -> Option<bool> {
    let Some(Version { release, is_final }) = version else {
        // Either 0.17 or another library, and those agree only here.
        return stack.transposed.then_some(false);
    };
    match release {
        _ if !is_final && ([0, 18, 2]..=[0, 19, 1]).contains(&release) => None,
        _ if release < [0, 19, 0] => Some(!stack.transposed),
        [0, 19, 0] => Some(true),
        _ => Some(false),
    }
}

/// Unsloth has trained B in both orders. Its later releases record which, at the top of the config or in `auto_mapping`.
fn is_grouped(settings: &Settings, parameter: &str) -> Result<bool> {
    const KEY: &str = "lora_B_layout";
    let config = &settings.config.0;
    let places = [config, &config["auto_mapping"]];
    let recorded = places.map(|place| [&place["unsloth_fused_expert_lora"]["parameters"][parameter][KEY], &place[KEY]]);
    match recorded.into_iter().flatten().find_map(Value::as_str) {
        Some("grouped_by_expert") => Ok(true),
        Some("rank_major") => Ok(false),
        Some(other) => refuse!(Unsupported, "adapter key {KEY} is {other}, which is not implemented"),
        None if config["auto_mapping"]["unsloth_fixed"] == true => refuse!(
            Unsupported,
            "Unsloth saved this adapter on experts without the key {KEY}, so it can be read in two ways",
            advice = "set that key in adapter_config.json: to grouped_by_expert if Unsloth's own expert kernels trained \
                      it with unsloth_zoo 2026.9.5 or older, and else to rank_major"
        ),
        None => Ok(false),
    }
}
