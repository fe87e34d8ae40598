//! Choosing the device and the memory plan for a job.

use anyhow::{Context, Result};

use super::worker::emit;
use super::{Limits, resources, stall};
use crate::config::DeviceChoice;
use crate::family::Spec;
use crate::fault::refuse;
use crate::job::{Event, Job, Purpose, Setup};
use crate::model::device::{self, Chosen};
use crate::model::{Demand, Model, Plan};
use crate::text::Tokenizer;
use crate::text::windows::Window;

/// The size of what the model will be given.
pub struct Sizes {
    /// The length of each window of the losses.
    pub windows: Vec<usize>,
    /// The length of each prompt with its continuation.
    pub generated: Vec<usize>,
    /// For other work: the longest sequence, and the tokens that generation holds at once.
    pub others: Vec<(usize, usize)>,
}

/// Also writes what was chosen into `setup`.
pub fn settle(job: &Job, spec: &Spec, sizes: &Sizes, setup: &mut Setup) -> Result<(Chosen, Plan)> {
    let (beside_trainer, slot, _) = seat(job);
    if job.settings.device != DeviceChoice::Cpu {
        emit(Event::Touching(Some("the Vulkan driver".into())));
    }
    let chosen = device::choose(job.settings.device, beside_trainer, slot)?;
    emit(Event::Touching(chosen.adapter.clone()));
    if chosen.adapter.is_some() {
        stall::expect_waits();
    }

    let plan = plan(job, spec, sizes, &chosen).with_context(|| job.model.path.display().to_string())?;
    setup.model = format!("{}, {} parameters in {} layers", spec.family, count(spec.parameters()), spec.layers.len());
    setup.device = if chosen.adapter.is_some() { "gpu" } else { "cpu" }.into();
    (setup.adapter, setup.device_reason, setup.precision) =
        (chosen.adapter.clone(), chosen.reason.clone(), "f32".into());
    (setup.streamed, setup.memory_bytes) = (plan.streamed, Some(plan.bytes as u64));
    setup.gpu_is_taken = chosen.gpu_is_taken;
    Ok((chosen, plan))
}

/// On the device that was chosen for the model under test, and within the same memory.
pub fn load_reference(
    job: &Job,
    spec: Spec,
    windows: &[&Window],
    tokenizer: &Tokenizer,
    chosen: &Chosen,
) -> Result<Model> {
    let limits = Limits { positions: spec.position_limit().unwrap_or(usize::MAX), vocabulary: spec.vocabulary };
    limits.admit_windows(windows.iter().copied(), tokenizer)?;
    let lengths: Vec<_> = windows.iter().map(|window| window.input.len()).collect();
    if lengths.iter().any(|&length| length > limits.positions) {
        refuse!(Usage, "it has positions for only {} tokens", limits.positions, advice = "lower --context");
    }
    let plan = plan(job, &spec, &Sizes { windows: lengths, generated: Vec::new(), others: Vec::new() }, chosen)?;
    Model::load(spec, chosen.backend.clone(), plan)
}

/// Whether it is beside a trainer, which worker it is, and how many share the machine.
fn seat(job: &Job) -> (bool, usize, u64) {
    match job.purpose {
        Purpose::Watch { slot, sharing, .. } => (true, slot, sharing as u64),
        Purpose::Check => (true, 0, 1),
        Purpose::Eval => (false, 0, 1),
    }
}

fn plan(job: &Job, spec: &Spec, sizes: &Sizes, chosen: &Chosen) -> Result<Plan> {
    let Sizes { windows, generated, others } = sizes;
    let (beside_trainer, _, sharing) = seat(job);
    // Beside a trainer, half of what is free is left for it to grow into.
    let free = chosen.free_bytes.unwrap_or_else(resources::free_memory);
    let own_budget = if beside_trainer { free / 2 / sharing } else { free / 10 * 9 };
    let held = |length: &usize| *length.min(&spec.position_limit().unwrap_or(usize::MAX));
    let demand = Demand {
        longest_sequence: windows
            .iter()
            .chain(generated)
            .chain(others.iter().map(|other| &other.0))
            .map(held)
            .max()
            .unwrap_or(1),
        generated_tokens: others.iter().map(|other| other.1).fold(generated.iter().map(held).sum(), usize::max),
        generated_sequences: others
            .iter()
            .map(|&(longest, tokens)| tokens.div_ceil(longest.max(1)))
            .fold(generated.len(), usize::max),
        budget: job.settings.memory_limit.map_or(own_budget, |limit| limit.0),
    };
    Plan::new(spec, chosen.adapter.is_none(), demand)
}

fn count(number: usize) -> String {
    let (unit, suffix) =
        [(1e9, "B"), (1e6, "M")].into_iter().find(|(unit, _)| number as f64 >= *unit).unwrap_or((1e3, "k"));
    format!("{:.*}{suffix}", if suffix == "B" { 2 } else { 1 }, number as f64 / unit)
}
