//! Python's and NumPy's random choices, which decide the published tasks' rows and shots.

use rand::Rng;
use rand_mt::Mt;
use rand_pcg::Pcg64;

/// Python's `random.Random`.
pub struct Python(Mt);

fn shuffle<T>(items: &mut [T], mut up_to: impl FnMut(usize) -> usize) {
    (1..items.len()).rev().for_each(|last| items.swap(last, up_to(last)));
}

impl Python {
    pub fn new(seed: usize) -> Self {
        Self(Mt::new_with_key([seed as u32]))
    }

    fn below(&mut self, count: usize) -> usize {
        loop {
            let drawn = (self.0.next_u32() >> (count as u32).leading_zeros()) as usize;
            if drawn < count {
                return drawn;
            }
        }
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        shuffle(items, |last| self.below(last + 1));
    }

    /// `sample(range(count), wanted)`
    pub fn sample(&mut self, count: usize, wanted: usize) -> Vec<usize> {
        let table = (0..).map(|power| 4usize.pow(power)).find(|&size| size >= 3 * wanted).filter(|_| wanted > 5);
        if count <= 21 + table.unwrap_or(0) {
            let mut pool: Vec<_> = (0..count).collect();
            return (0..wanted).map(|taken| pool.swap_remove(self.below(count - taken))).collect();
        }
        let mut drawn = Vec::new();
        while drawn.len() < wanted {
            drawn.extend(Some(self.below(count)).filter(|next| !drawn.contains(next)));
        }
        drawn
    }
}

/// The order of NumPy's `default_rng(42).permutation`.
pub fn numpy_shuffle<T>(items: &mut [T]) {
    // What `SeedSequence(42)` makes of its seed.
    let mut random = Pcg64::new(0x9f1e_2e6d_cd54_0ab7_d578_73dc_79fb_94b6, 0x7d28_2a1b_64d4_20b7_3365_7971_4692_d5ff);
    let mut halves = std::iter::repeat_with(|| random.next_u64()).flat_map(|word| [word as u32, (word >> 32) as u32]);
    shuffle(items, |last| {
        let mask = u32::MAX >> (last as u32).leading_zeros();
        halves.by_ref().map(|half| (half & mask) as usize).find(|&drawn| drawn <= last).expect("the stream is endless")
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn choices_are_those_of_python_and_numpy() {
        let mut digits: Vec<_> = (0..10).collect();
        Python::new(1337).shuffle(&mut digits);
        assert_eq!(digits, [0, 3, 7, 2, 1, 6, 4, 5, 8, 9]);
        assert_eq!(Python::new(1234).sample(31, 10), [30, 24, 14, 3, 0, 2, 18, 1, 21, 25]);
        assert_eq!(Python::new(1234).sample(209, 10), [199, 112, 29, 1, 23, 206, 149, 8, 171, 177]);
        let mut rows: Vec<_> = (0..2376).collect();
        numpy_shuffle(&mut rows);
        assert_eq!(rows[..5], [658, 1619, 1811, 47, 1494]);
    }
}
