//! A document's tokens, cut into lm_eval's rolling windows.

/// A document ready to score. The first token is context only.
pub struct Encoded {
    pub tokens: Vec<u32>,
    /// Which tokens count; none means all.
    pub mask: Option<Vec<bool>>,
    /// The size of the text that counts.
    pub bytes: u64,
    pub characters: u64,
}

/// One input to the model. Output row `rows[i]` predicts `targets[i]`.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct Window {
    pub input: Vec<u32>,
    pub rows: Vec<usize>,
    pub targets: Vec<u32>,
}

impl Window {
    /// Scores `tokens[from..]`, each given all before it. `from` is at least 1.
    pub fn ending(tokens: &[u32], from: usize) -> Self {
        let last = tokens.len() - 1;
        Self { input: tokens[..last].to_vec(), rows: (from - 1..last).collect(), targets: tokens[from..].to_vec() }
    }

    /// Scores its first `count` targets, at least one, exactly as the whole window does.
    pub fn opening(&self, count: usize) -> Self {
        let (rows, targets) = (self.rows[..count].to_vec(), self.targets[..count].to_vec());
        Self { input: self.input[..=rows[count - 1]].to_vec(), rows, targets }
    }
}

/// Bytes and code points, also of text whose edges cut a character.
pub fn measure(bytes: &[u8]) -> (u64, u64) {
    (bytes.len() as u64, bytes.iter().filter(|&&byte| byte & 0xc0 != 0x80).count() as u64)
}

impl Encoded {
    /// Each token is predicted once, in groups of `context`. A short last group gets as much history as fits.
    pub fn windows(&self, context: usize) -> Vec<Window> {
        let count = self.tokens.len().saturating_sub(1);
        let window = |start: usize| {
            let end = count.min(start + context);
            let first = end.saturating_sub(context);
            let scored: Vec<_> = (start..end).filter(|at| self.mask.as_ref().is_none_or(|mask| mask[at + 1])).collect();
            Some(Window {
                input: self.tokens[first..=*scored.last()?].to_vec(),
                rows: scored.iter().map(|at| at - first).collect(),
                targets: scored.iter().map(|at| self.tokens[at + 1]).collect(),
            })
        };
        (0..count).step_by(context).filter_map(window).collect()
    }
}

/// How many tokens two sequences have in common at their start.
pub fn shared_length(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn windows_are_those_of_lm_eval() {
        // get_rolling_token_windows(range(10), prefix_token=99, max_seq_len=4, context_len=1)
        let encoded = Encoded { tokens: [99].into_iter().chain(0..10).collect(), mask: None, bytes: 0, characters: 0 };
        let found: Vec<_> = encoded.windows(4).into_iter().map(|window| (window.input, window.targets)).collect();
        let expected = [
            (vec![99, 0, 1, 2], vec![0, 1, 2, 3]),
            (vec![3, 4, 5, 6], vec![4, 5, 6, 7]),
            (vec![5, 6, 7, 8], vec![8, 9]),
        ];
        assert_eq!(found, expected);
    }
}
