//! The decoder: one forward pass on burn, driven by a [`Spec`].

mod attention;
mod batch;
mod cpu;
pub mod device;
pub mod estimate;
mod head;
mod layer;
mod memory;
mod nanochat;
mod occupancy;
mod ops;
mod params;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use anyhow::Result;
use burn::tensor::Tensor;

pub use batch::Batch;
pub use cpu::largest;
pub use head::Prediction;
pub use memory::{Demand, Plan};
pub use ops::Engine;

use crate::family::spec::{Part, TableId};
use crate::family::{Rope, Spec};
use attention::LayerCache;
use layer::Block;
use ops::Angles;
use params::{Params, Table};

pub struct Model {
    pub spec: Spec,
    pub plan: Plan,
    pub engine: Engine,
    /// The first of `spec.parts()`.
    held: Vec<Arc<Params>>,
    tables: Vec<Table>,
}

/// Keys and values of the sequences being generated.
#[derive(Default)]
pub struct Cache(Vec<LayerCache>);

/// A batch, and the rows whose predictions are wanted, in order.
#[derive(Default)]
pub struct Pass {
    pub batch: Batch,
    pub wanted: Vec<usize>,
    /// Tokens to score, each with the index in `wanted` of the row that predicts it.
    pub targets: Vec<(usize, u32)>,
}

/// A pass on its way through the layers.
struct Flow<'a> {
    pass: &'a Pass,
    x: Tensor<2>,
    angles: Vec<(&'a Rope, Option<Angles>)>,
    carried: Option<nanochat::Carried>,
    backout: Option<Tensor<2>>,
}

impl Model {
    /// Reads all that the plan keeps in memory. If that is everything, the files are not touched again.
    pub fn load(spec: Spec, engine: Engine, plan: Plan) -> Result<Self> {
        let held = spec.parts().take(plan.held_parts).map(|part| Params::load(&engine, part).map(Arc::new));
        let held: Vec<_> = held.collect::<Result<_>>()?;
        let head = held.iter().skip(spec.layers.len() + 2).map(|block| block.packed());
        let mut shared = head.collect::<Option<Vec<_>>>().filter(|_| spec.tied);
        let tables = spec.tables.iter().map(|stored| match shared.take() {
            _ if plan.streamed => Ok(Table::OnDisk),
            Some(blocks) => Ok(Table::Shared(blocks)),
            None => stored.read().map(Table::Held),
        });
        Ok(Self { tables: tables.collect::<Result<_>>()?, spec, plan, engine, held })
    }

    fn params(&self, index: usize, part: &Part) -> Result<Arc<Params>> {
        self.held.get(index).map_or_else(|| Params::load(&self.engine, part).map(Arc::new), |held| Ok(held.clone()))
    }

    fn lookup(&self, table: TableId, ids: &[u32]) -> Result<Tensor<2>> {
        let stored = &self.spec.tables[table.0];
        Ok(self.engine.matrix(self.tables[table.0].rows(stored, ids)?, stored.shape[1]))
    }

    fn embed<'a>(&self, params: &Params, pass: &'a Pass) -> Result<Flow<'a>> {
        let (input, batch) = (&self.spec.input, &pass.batch);
        let (mut x, carried) = match &input.nanochat {
            Some(extras) => nanochat::embed(self, extras, params, batch).map(|(x, carried)| (x, Some(carried)))?,
            None => (self.lookup(TableId(0), &batch.tokens)?, None),
        };
        if let Some(scale) = input.scale {
            x = x * scale;
        }
        if let Some(table) = input.positions {
            x = x + self.lookup(table, &batch.positions())?;
        }
        Ok(Flow { pass, x, angles: Vec::new(), carried, backout: None })
    }

    /// The final hidden state of each pass's wanted rows. All passes go through a layer before the next is read.
    fn hidden(&self, passes: &[Pass], mut cache: Option<&mut Cache>, tick: &mut dyn FnMut()) -> Result<Vec<Tensor<2>>> {
        let (spec, engine) = (&self.spec, &self.engine);
        let params = self.params(0, &spec.input.part)?;
        let mut flows = passes.iter().map(|pass| self.embed(&params, pass)).collect::<Result<Vec<_>>>()?;
        let backout = spec.input.nanochat.as_ref().and_then(|extras| extras.backout);
        if let Some(cache) = &mut cache {
            cache.0.resize_with(spec.layers.len(), LayerCache::default);
        }

        for (index, layer) in spec.layers.iter().enumerate() {
            let params = &*self.params(1 + index, &layer.part)?;
            let is_last = index + 1 == spec.layers.len();
            let mut advanced = Vec::with_capacity(flows.len());
            for mut flow in flows {
                let Pass { batch, wanted, .. } = flow.pass;
                let angles = layer.attention.rope.as_ref().and_then(|rope| flow.angles(engine, rope));
                let token_values =
                    layer.nanochat.value_embedding.map(|(table, _)| self.lookup(table, &batch.tokens)).transpose()?;
                if let Some((carried, weights)) = flow.carried.as_ref().zip(layer.nanochat.mix) {
                    flow.x = carried.mix(flow.x, weights);
                }
                let mut unkept = LayerCache::default();
                let layer_cache = cache.as_mut().map_or(&mut unkept, |cache| &mut cache.0[index]);
                let block = Block { engine, spec: layer, params, batch, angles, token_values };
                flow.x = block.forward(flow.x, layer_cache, is_last.then_some(wanted));
                if let Some((_, weight)) = backout.filter(|&(after, _)| after == index) {
                    flow.backout = Some(engine.rows(flow.x.clone(), Some(wanted)) * weight);
                }
                advanced.push(flow);
                tick();
            }
            flows = advanced;
        }
        let params = self.params(1 + spec.layers.len(), &spec.output.part)?;
        let finish = |flow: Flow| {
            params.norm(Some(spec.output.norm), flow.backout.into_iter().fold(flow.x, |x, middle| x - middle))
        };
        Ok(flows.into_iter().map(finish).collect())
    }
}

impl<'a> Flow<'a> {
    /// Layers mostly share their rotary settings, so each table is made once a pass.
    fn angles(&mut self, engine: &Engine, rope: &'a Rope) -> Option<Angles> {
        if let Some((_, angles)) = self.angles.iter().find(|(known, _)| *known == rope) {
            return angles.clone();
        }
        let angles = engine.angles(rope, &self.pass.batch);
        self.angles.push((rope, angles.clone()));
        angles
    }
}
