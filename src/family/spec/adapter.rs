//! A low-rank update to a linear map or a table, and where its two factors lie in the adapter's tensors.

use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use anyhow::Result;

use crate::weights::{Dtype, Stored};

/// LoRA: `scale · (up(down(x)) + bias)` is added to the weight's product.
#[derive(Clone)]
pub struct Adapter {
    /// `[rank, inputs]`
    pub down: Factor,
    /// `[outputs, rank]`
    pub up: Factor,
    pub scale: f32,
    pub bias: Option<Stored>,
    pub magnitudes: Option<Magnitudes>,
}

/// DoRA: the length that each output's weights are given, once the update is added to them.
#[derive(Clone)]
pub struct Magnitudes {
    pub lengths: Stored,
    /// What that multiplies each output by. It outlives a load, so a streamed model works it out once.
    pub gains: Arc<OnceLock<Vec<f32>>>,
}

impl Magnitudes {
    pub fn new(lengths: Stored) -> Self {
        Self { lengths, gains: Arc::default() }
    }
}

impl Adapter {
    pub fn new(down: Factor, up: Factor, scale: f32) -> Self {
        Self { down, up, scale, bias: None, magnitudes: None }
    }

    pub fn elements(&self) -> usize {
        [&self.down, &self.up].map(|factor| factor.shape().iter().product::<usize>()).iter().sum()
    }

    /// The size of the tensor that it shares with other experts, which stays in memory once read.
    pub fn shared_bytes(&self) -> usize {
        let shared = [&self.down, &self.up].into_iter().filter(|factor| factor.recent.is_some());
        shared.map(|factor| factor.source.bytes()).sum()
    }

    /// The same update, for a weight whose inputs and outputs change places.
    pub fn transposed(self) -> Self {
        Self::new(self.up.transposed(), self.down.transposed(), self.scale)
    }

    /// The update to some of the outputs.
    pub fn rows(&self, rows: Range<usize>) -> Self {
        Self {
            down: self.down.clone(),
            up: self.up.rows(rows.clone().into()),
            scale: self.scale,
            bias: self.bias.as_ref().map(|bias| bias.narrow(rows.clone())),
            magnitudes: self.magnitudes.as_ref().map(|all| Magnitudes::new(all.lengths.narrow(rows))),
        }
    }
}

/// Evenly spaced places on an axis.
#[derive(Clone, Copy)]
pub struct Steps {
    pub first: usize,
    pub stride: usize,
    pub count: usize,
}

impl From<Range<usize>> for Steps {
    fn from(range: Range<usize>) -> Self {
        Self { first: range.start, stride: 1, count: range.len() }
    }
}

impl Steps {
    fn at(self, index: usize) -> usize {
        self.first + index * self.stride
    }

    /// Those of these places that `chosen` counts off.
    fn choose(self, chosen: Self) -> Self {
        Self { first: self.at(chosen.first), stride: self.stride * chosen.stride, count: chosen.count }
    }
}

/// A matrix that is some rows and columns of a stored one, or their transpose.
#[derive(Clone)]
pub struct Factor {
    source: Stored,
    /// The rows and the columns of the source.
    places: [Steps; 2],
    transposed: bool,
    recent: Option<Arc<Recent>>,
}

impl Factor {
    pub fn whole(source: Stored) -> Self {
        let places = [0, 1].map(|axis| (0..source.shape[axis]).into());
        Self { source, places, transposed: false, recent: None }
    }

    /// For a source whose columns belong to many experts, so that each has values all over it.
    pub fn shared(source: Stored, recent: Arc<Recent>) -> Self {
        Self { recent: Some(recent), ..Self::whole(source) }
    }

    pub fn transposed(self) -> Self {
        Self { transposed: !self.transposed, ..self }
    }

    pub fn rows(&self, chosen: Steps) -> Self {
        let mut part = self.clone();
        let places = &mut part.places[usize::from(self.transposed)];
        *places = places.choose(chosen);
        part
    }

    pub fn columns(&self, chosen: Steps) -> Self {
        self.clone().transposed().rows(chosen).transposed()
    }

    pub fn shape(&self) -> [usize; 2] {
        let [rows, columns] = self.places.map(|places| places.count);
        if self.transposed { [columns, rows] } else { [rows, columns] }
    }

    pub fn dtype(&self) -> &Dtype {
        &self.source.dtype
    }

    pub fn read_f32(&self) -> Result<Vec<f32>> {
        Ok(self.dtype().widen(&self.read()?))
    }

    /// Row-major, in the stored type.
    pub fn read(&self) -> Result<Vec<u8>> {
        let ([rows, columns], width) = (self.places, self.source.shape[1]);
        let (values, top) = match &self.recent {
            Some(recent) => (recent.read(&self.source)?, rows.first),
            None => (Arc::new(self.source.read_rows(rows.first..rows.at(rows.count - 1) + 1)?), 0),
        };
        let rows = Steps { first: top * width, stride: rows.stride * width, count: rows.count };
        let axes = if self.transposed { [columns, rows] } else { [rows, columns] };
        Ok(if self.dtype().width() == 4 { gather::<4>(&values, axes) } else { gather::<2>(&values, axes) })
    }
}

/// The values of `SIZE` bytes at each sum of an outer and an inner place.
fn gather<const SIZE: usize>(bytes: &[u8], [outer, inner]: [Steps; 2]) -> Vec<u8> {
    let values = bytes.as_chunks::<SIZE>().0;
    let mut gathered = Vec::with_capacity(outer.count * inner.count);
    for row in 0..outer.count {
        gathered.extend((0..inner.count).map(|column| values[outer.at(row) + inner.at(column)]));
    }
    gathered.into_flattened()
}

/// The shared tensor that was last read, which serves all the experts of its layer.
#[derive(Default)]
pub struct Recent(Mutex<Option<(Stored, Arc<Vec<u8>>)>>);

impl Recent {
    fn read(&self, source: &Stored) -> Result<Arc<Vec<u8>>> {
        let mut last = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((stored, values)) = &*last
            && stored == source
        {
            return Ok(values.clone());
        }
        *last = None;
        let values = Arc::new(source.read()?);
        *last = Some((source.clone(), values.clone()));
        Ok(values)
    }
}
