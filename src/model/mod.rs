//! The decoder: one forward pass on burn, driven by a [`Spec`].

mod adapter;
mod attend;
mod backend;
mod batch;
mod coded;
mod cpu;
pub mod device;
mod embedding;
pub mod estimate;
mod feed_forward;
mod head;
mod layer;
mod linear;
mod matrix;
mod memory;
mod mixer;
mod occupancy;
mod params;
mod recurrence;
mod routing;
mod table;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use anyhow::Result;
use burn::tensor::Tensor;

pub use backend::{Backend, Precision};
pub use batch::{Batch, runs_within};
pub use cpu::largest;
pub use head::Prediction;
pub use memory::{Demand, Plan};

use crate::family::spec::{Mixer, Part, TableId};
use crate::family::{Rope, Spec};
use layer::{Flow, LoadedLayer};
use mixer::State;
use params::{Params, Weights};
use table::Table;

pub struct Model {
    pub spec: Spec,
    pub plan: Plan,
    pub backend: Backend,
    /// The first of `spec.parts()`.
    held: Vec<Arc<Params>>,
    tables: Vec<Table>,
}

/// What each layer remembers of the sequences being generated.
#[derive(Default)]
pub struct Cache(Vec<State>);

/// A batch, and the rows whose predictions are wanted, in order.
#[derive(Default)]
pub struct Pass {
    pub batch: Batch,
    pub wanted: Vec<usize>,
    /// Tokens to score, each with the index in `wanted` of the row that predicts it.
    pub targets: Vec<(usize, u32)>,
}

impl Model {
    /// Reads all that the plan keeps in memory. If that is everything, the files are not touched again.
    pub fn load(spec: Spec, backend: Backend, plan: Plan) -> Result<Self> {
        let parts: Vec<_> = spec.parts().take(plan.held_parts).collect();
        let mut held = Vec::new();
        // The experts go layer by layer, since an adapter has all of a layer's in one tensor.
        for layer in 0..=spec.layers.len() {
            let run = &parts[held.len()..spec.first_expert_part(layer).min(parts.len())];
            held.extend(backend.each(run, |part| Params::load(&backend, part).map(Arc::new))?);
        }
        let head = held.iter().skip(spec.layers.len() + 2).take(spec.output.head.len()).map(|block| block.packed());
        let mut shared = head.collect::<Option<Vec<_>>>().filter(|_| spec.tied);
        let tables = spec.tables.iter().map(|table| Table::load(table, plan.streamed, shared.take()));
        Ok(Self { tables: tables.collect::<Result<_>>()?, spec, plan, backend, held })
    }

    fn holds(&self, part: usize) -> bool {
        part < self.held.len()
    }

    fn params(&self, index: usize, part: &Part) -> Result<Arc<Params>> {
        self.held.get(index).map_or_else(|| Params::load(&self.backend, part).map(Arc::new), |held| Ok(held.clone()))
    }

    fn lookup(&self, table: TableId, ids: &[u32]) -> Result<Tensor<2>> {
        let stored = &self.spec.tables[table.0].rows;
        Ok(self.backend.matrix(self.tables[table.0].rows(stored, ids)?, stored.shape[1]))
    }

    fn begin<'a>(&'a self, weights: Weights, pass: &'a Pass) -> Result<Flow<'a>> {
        // Layers mostly share their rotary settings, so each table is made once.
        let mut ropes: Vec<&Rope> = Vec::new();
        for rope in self.spec.mixers().filter_map(Mixer::rope) {
            if !ropes.contains(&rope) {
                ropes.push(rope);
            }
        }
        let angles = ropes.into_iter().filter_map(|rope| Some((rope, self.backend.angles(rope, &pass.batch)?)));
        let (x, carried) = embedding::embed(self, weights, &pass.batch)?;
        let states = self.spec.layers.iter().map(|_| State::default()).collect();
        Ok(Flow { pass, x, angles: angles.collect(), carried, backout: None, states, keeps_states: false })
    }

    /// The final hidden state of each pass's wanted rows. All passes go through a layer before the next is read.
    /// With a cache there is only one.
    fn hidden(
        &self,
        passes: &[Pass],
        mut cache: Option<&mut Cache>,
        precision: Precision,
        tick: &mut dyn FnMut(),
    ) -> Result<Vec<Tensor<2>>> {
        let spec = &self.spec;
        let params = self.params(0, &spec.input.part)?;
        let mut flows = passes.iter().map(|pass| self.begin(params.at(precision), pass)).collect::<Result<Vec<_>>>()?;
        if let Some(Cache(states)) = &mut cache {
            states.resize_with(spec.layers.len(), State::default);
            flows[0].states = std::mem::take(states);
            flows[0].keeps_states = true;
        }
        for (index, layer) in spec.layers.iter().enumerate() {
            let params = self.params(1 + index, &layer.part)?;
            LoadedLayer { model: self, index, weights: params.at(precision) }.forward(&mut flows, tick)?;
        }
        if let Some(Cache(states)) = cache {
            *states = std::mem::take(&mut flows[0].states);
        }

        let params = self.params(1 + spec.layers.len(), &spec.output.part)?;
        let finish = |flow: Flow| {
            let x = match flow.backout {
                Some(middle) => flow.x - middle,
                None => flow.x,
            };
            params.at(precision).norm(Some(spec.output.norm), x)
        };
        Ok(flows.into_iter().map(finish).collect())
    }
}
