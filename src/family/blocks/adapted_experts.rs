//! Laying an adapter over experts. Either it or the base may have them stacked while the other has them apart.

use anyhow::Result;

use super::{ExpertPlan, MlpLayout, MlpPlan, Stacking};
use crate::family::builder::Builder;
use crate::family::lora::Stack;
use crate::family::spec::Dense;

impl ExpertPlan {
    /// The two matrices of stacked experts.
    fn stacks(&self) -> [Stack; 2] {
        let layout = if self.mlp.layout == MlpLayout::Separate { MlpLayout::Fused } else { self.mlp.layout };
        let matrices = MlpPlan { layout, ..self.mlp }.matrices();
        let (count, transposed) = (self.count, self.stacking == Stacking::InputsFirst);
        [matrices[0], matrices[1]].map(|(parameter, inputs, outputs)| Stack {
            parameter,
            count,
            inputs,
            outputs,
            transposed,
        })
    }

    /// Makes the base's experts stacked or apart, as the adapter's tensors of their own need them. `at` is their module.
    pub(super) fn arrange_for_adapter(&self, model: &mut Builder, at: &str) -> Result<()> {
        let (at, claims) = (model.at(at), &mut model.claims);
        let Some(lora) = &claims.lora else { return Ok(()) };
        let down = format!("{at}.down_proj");
        if lora.shape_of(&down).is_some() {
            claims.pass_over(&at);
            return Ok(());
        }
        let has_modules = (0..self.count).any(|expert| lora.has_module(&format!("{at}.{expert}")));
        if !has_modules || self.stacking != Stacking::OutputsFirst || claims.shape_of(&down).is_none() {
            return Ok(());
        }
        for Stack { parameter, count, inputs, outputs, .. } in self.stacks() {
            let stack = claims.remove(&format!("{at}.{parameter}"), &[count, outputs, inputs])?;
            let is_fused = parameter == "gate_up_proj" && self.mlp.layout == MlpLayout::Separate;
            let names = if is_fused { &["gate_proj", "up_proj"][..] } else { &[parameter] };
            let rows = outputs / names.len();
            for expert in 0..count {
                for (index, name) in names.iter().enumerate() {
                    let weight = stack.entry(expert).narrow(index * rows..(index + 1) * rows);
                    claims.insert(format!("{at}.{expert}.{name}.weight"), weight);
                }
            }
        }
        Ok(())
    }

    /// Gives each expert its share of an adapter on the stacks. An expert's last matrix is its `down_proj`.
    pub(super) fn adapt(&self, model: &mut Builder, at: &str, experts: &mut [Vec<Dense>]) -> Result<()> {
        let at = model.at(at);
        let Some(lora) = &mut model.claims.lora else { return Ok(()) };
        let [first, down] = lora.stacks(&at, self.stacks())?;
        for (expert, denses) in experts.iter_mut().enumerate() {
            let before_down = denses.len() - 1;
            let (firsts, downs) = denses.split_at_mut(before_down);
            for (stack, denses) in [(&first, firsts), (&down, downs)] {
                let Some(stack) = stack else { continue };
                let adapter = stack.of_expert(expert);
                for (index, dense) in denses.iter_mut().enumerate() {
                    dense.adapter = Some(adapter.rows(index * dense.outputs()..(index + 1) * dense.outputs()));
                }
            }
        }
        Ok(())
    }
}
