//! Lookup tables. They stay on the host, and only the rows in use go to the device.

use std::sync::Arc;

use anyhow::Result;
use rayon::prelude::*;

use super::adapter::TableUpdate;
use super::cpu::matmul::Packed;
use crate::family::HEAD_BLOCK_ROWS;
use crate::family::spec::Lookup;
use crate::fault::refuse;
use crate::weights::Stored;

pub struct Table {
    values: Values,
    update: Option<TableUpdate>,
}

enum Values {
    Held(Vec<u8>),
    /// The blocks of a tied output head.
    Shared(Vec<Arc<Packed>>),
    OnDisk,
}

impl Table {
    /// `head` is the loaded head, if that has the same values.
    pub fn load(table: &Lookup, streamed: bool, head: Option<Vec<Arc<Packed>>>) -> Result<Self> {
        let values = match head {
            _ if streamed => Values::OnDisk,
            Some(blocks) => Values::Shared(blocks),
            None => Values::Held(table.rows.read()?),
        };
        let update = table.adapter.as_ref().map(|adapter| TableUpdate::load(adapter, &table.rows));
        Ok(Self { values, update: update.transpose()? })
    }

    pub fn rows(&self, stored: &Stored, ids: &[u32]) -> Result<Vec<f32>> {
        let row_bytes = stored.shape[1] * stored.dtype.width();
        let row = |&id: &u32| {
            let id = id as usize;
            if id >= stored.shape[0] {
                refuse!(
                    Unsupported,
                    "token {id} has no row in one of the model's tables, which has {}",
                    stored.shape[0]
                );
            }
            Ok(match &self.values {
                Values::Held(bytes) => stored.dtype.widen(&bytes[id * row_bytes..][..row_bytes]),
                Values::Shared(blocks) => blocks[id / HEAD_BLOCK_ROWS].row(id % HEAD_BLOCK_ROWS),
                Values::OnDisk => stored.narrow(id..id + 1).read_f32()?,
            })
        };
        let rows = ids.par_iter().with_min_len(8).map(row).collect::<Result<Vec<_>>>()?.concat();
        Ok(match &self.update {
            Some(update) => update.apply(ids, rows),
            None => rows,
        })
    }
}
