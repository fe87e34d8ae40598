//! Finding what is wrong with a generation: loops, and passages copied from the training text.

use std::collections::HashMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::Tokenizer;
use super::corpus::{Corpus, Sink};
use super::words::text_of;

/// A loop covers at least this many characters. A unit as long as `LONG_UNIT` need only be said twice; a shorter one, three times.
const MIN_LOOP: usize = 24;
const LONG_UNIT: usize = 20;
const MAX_UNIT: usize = 400;

/// Any copy of `MIN_COPY` bytes holds a whole `ANCHOR` that starts at a multiple of `STRIDE` in the training text.
const MIN_COPY: usize = 50;
const ANCHOR: usize = 16;
const STRIDE: usize = 32;

/// How much of the training text is searched, and for how long at most.
pub const SEARCHED_BYTES: usize = 64 << 20;
const SEARCH_TIME: Duration = Duration::from_secs(30);

/// The runs of `true`.
fn runs(marks: impl IntoIterator<Item = bool>) -> Vec<Range<usize>> {
    let mut runs: Vec<Range<usize>> = Vec::new();
    for (at, _) in marks.into_iter().enumerate().filter(|(_, marked)| *marked) {
        match runs.last_mut() {
            Some(run) if run.end == at => run.end += 1,
            _ => runs.push(at..at + 1),
        }
    }
    runs
}

/// The characters that repeat what came just before them, in a loop. The first time round is not marked.
pub fn repeated(text: &str) -> Vec<Range<usize>> {
    let characters: Vec<_> = text.chars().collect();
    let mut marks = vec![false; characters.len()];
    for unit in 1..=MAX_UNIT.min(characters.len() / 2) {
        let echoes = runs(characters.iter().zip(&characters[unit..]).map(|(a, b)| a == b));
        let needed = if unit >= LONG_UNIT { unit } else { (2 * unit).max(MIN_LOOP - unit) };
        for echo in echoes.into_iter().filter(|echo| echo.len() >= needed) {
            marks[echo.start + unit..echo.end + unit].fill(true);
        }
    }
    runs(marks)
}

/// For each text, the characters that stand word for word in the corpus; none if time ran out.
pub fn copied(texts: &[&str], corpus: &Corpus, tokenizer: &Tokenizer) -> Result<Option<Vec<Vec<Range<usize>>>>> {
    let mut anchors: HashMap<&[u8], Vec<(usize, usize)>> = HashMap::new();
    for (index, text) in texts.iter().enumerate().filter(|(_, text)| text.len() >= MIN_COPY) {
        for (at, anchor) in text.as_bytes().windows(ANCHOR).enumerate() {
            anchors.entry(anchor).or_default().push((index, at));
        }
    }
    let mut marks: Vec<Vec<bool>> = texts.iter().map(|text| vec![false; text.len()]).collect();
    let (deadline, mut searched, mut late) = (Instant::now() + SEARCH_TIME, 0, false);
    let mut search = |document| {
        let source = text_of(document, tokenizer)?;
        for (from, anchor) in source.windows(ANCHOR).enumerate().step_by(STRIDE) {
            let Some(places) = anchors.get(anchor) else { continue };
            for &(index, at) in places {
                let text = texts[index].as_bytes();
                let before =
                    text[..at].iter().rev().zip(source[..from].iter().rev()).take_while(|(a, b)| a == b).count();
                let after = text[at..].iter().zip(&source[from..]).take_while(|(a, b)| a == b).count();
                if before + after >= MIN_COPY {
                    marks[index][at - before..at + after].fill(true);
                }
            }
            late = Instant::now() > deadline;
            if late {
                return Ok(false);
            }
        }
        searched += source.len().max(1);
        Ok(searched < SEARCHED_BYTES && !anchors.is_empty())
    };
    corpus.read(&mut Sink { piece_bytes: 1 << 20, take: &mut search })?;
    let spans = texts.iter().zip(marks).map(|(text, marks)| {
        runs(text.char_indices().map(|(at, character)| marks[at] && marks[at + character.len_utf8() - 1]))
    });
    Ok((!late).then(|| spans.collect()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loop_is_marked_from_its_second_time_round() {
        assert_eq!(repeated("Né: the cat, the cat, the cat, the cat!"), vec![Range { start: 12, end: 38 }]);
        assert!(repeated("It was very, very cold by the river, and very dark.").is_empty());
    }
}
