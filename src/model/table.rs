//! Lookup tables. They stay on the host, and only the rows in use go to the device.

use std::sync::Arc;

use anyhow::Result;
use rayon::prelude::*;

use super::cpu::matmul::Packed;
use crate::family::HEAD_BLOCK_ROWS;
use crate::fault::refuse;
use crate::weights::Stored;

pub enum Table {
    Held(Vec<u8>),
    /// The blocks of a tied output head.
    Shared(Vec<Arc<Packed>>),
    OnDisk,
}

impl Table {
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
            Ok(match self {
                Self::Held(bytes) => stored.dtype.widen(&bytes[id * row_bytes..][..row_bytes]),
                Self::Shared(blocks) => blocks[id / HEAD_BLOCK_ROWS].row(id % HEAD_BLOCK_ROWS),
                Self::OnDisk => stored.narrow(id..id + 1).read_f32()?,
            })
        };
        Ok(ids.par_iter().with_min_len(8).map(row).collect::<Result<Vec<_>>>()?.concat())
    }
}
