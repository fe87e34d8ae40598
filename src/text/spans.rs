//! Finding what is wrong with a generation: loops, and passages copied from the training text.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use memchr::memmem::Finder;

use super::Tokenizer;
use super::corpus::{Corpus, Sink};
use super::words::text_of;
use crate::record::{Continuation, GapReason, SearchGap};

/// A loop covers at least this many characters. A unit as long as `LONG_UNIT` need only be said twice; a shorter one, three times.
const MIN_LOOP: usize = 24;
const LONG_UNIT: usize = 20;
const MAX_UNIT: usize = 400;

/// Any copy of `MIN_COPY` bytes holds a whole `ANCHOR` that starts at a multiple of `STRIDE` in the training text.
const MIN_COPY: usize = 50;
const ANCHOR: usize = 16;
const STRIDE: usize = 32;

/// A reply that is shorter than `MIN_COPY` counts if all of it is found, down to this many bytes.
pub const MIN_REPLY: usize = 16;

/// A search ends with the training text, or once it has had both its time and its least bytes.
#[derive(Clone, Copy)]
pub struct Patience {
    pub time: Duration,
    pub least_bytes: usize,
}

/// It ends after this long whatever it has covered.
const LONGEST_SEARCH: Duration = Duration::from_secs(30);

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

/// Marks what stands word for word in the training text. With each continuation comes whether it is a whole reply.
/// `train` is none if it could not be opened.
pub fn mark_copied(
    continuations: Vec<(&mut Continuation, bool)>,
    train: Option<&Corpus>,
    tokenizer: &Tokenizer,
    patience: Patience,
    progress: &mut dyn FnMut(u64, u64),
) {
    let mut search = Search::new(continuations.iter().map(|(one, is_reply)| (one.text.as_str(), *is_reply)));
    let gap = match train {
        Some(train) => search.run(train, tokenizer, patience, progress),
        None => Some(SearchGap { reason: GapReason::Unreadable, searched: 0.0 }),
    };
    let marks = search.marks;
    for ((one, is_reply), marks) in continuations.into_iter().zip(marks) {
        if one.text.len() < MIN_COPY && !(is_reply && short_reply(&one.text).is_some()) {
            one.copied_gap = Some(SearchGap { reason: GapReason::TooShort, searched: 0.0 });
            continue;
        }
        let spans =
            runs(one.text.char_indices().map(|(at, character)| marks[at] && marks[at + character.len_utf8() - 1]));
        one.copied = (gap.is_none() || !spans.is_empty()).then_some(spans);
        one.copied_gap = gap;
    }
}

/// Where the words of a reply lie, after any reasoning, if they are few enough to be looked for whole.
fn short_reply(text: &str) -> Option<Range<usize>> {
    let words = text.rsplit("</think>").next()?.trim();
    let end = text.trim_end().len();
    (MIN_REPLY..MIN_COPY).contains(&words.len()).then(|| end - words.len()..end)
}

struct Search<'a> {
    texts: Vec<&'a [u8]>,
    /// Where each run of `ANCHOR` bytes stands: the index of a text, and a place in it.
    anchors: HashMap<&'a [u8], Vec<(usize, usize)>>,
    /// Those that have not been found yet, each with the index of its text.
    short_replies: Vec<(usize, Range<usize>, Finder<'a>)>,
    /// For each byte of each text, whether it has been found in a copy.
    marks: Vec<Vec<bool>>,
    started: Instant,
}

impl<'a> Search<'a> {
    fn new(texts: impl Iterator<Item = (&'a str, bool)>) -> Self {
        let (anchors, started) = (HashMap::new(), Instant::now());
        let mut search = Self { texts: Vec::new(), anchors, short_replies: Vec::new(), marks: Vec::new(), started };
        for (index, (text, is_reply)) in texts.enumerate() {
            if text.len() >= MIN_COPY {
                for (at, anchor) in text.as_bytes().windows(ANCHOR).enumerate() {
                    search.anchors.entry(anchor).or_default().push((index, at));
                }
            }
            if let Some(words) = short_reply(text).filter(|_| is_reply) {
                search.short_replies.push((index, words.clone(), Finder::new(&text[words])));
            }
            search.texts.push(text.as_bytes());
            search.marks.push(vec![false; text.len()]);
        }
        search
    }

    fn run(
        &mut self,
        train: &Corpus,
        tokenizer: &Tokenizer,
        patience: Patience,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Option<SearchGap> {
        let (total, mut text_bytes, mut file_bytes) = (train.bytes(), 0, 0);
        let mut take = |document| {
            let elapsed = self.started.elapsed();
            let is_late = elapsed > LONGEST_SEARCH || elapsed >= patience.time && text_bytes >= patience.least_bytes;
            if is_late || self.is_done() {
                return Ok(false);
            }
            let source = text_of(document, tokenizer)?;
            text_bytes += source.len().max(1);
            file_bytes = train.bytes_read.load(Ordering::Relaxed);
            progress(file_bytes.min(total), total);
            Ok(self.look_in(&source))
        };
        let reason = match train.read(&mut Sink { piece_bytes: 1 << 20, take: &mut take }) {
            Ok(true) => return None,
            _ if self.is_done() => return None,
            Ok(false) => GapReason::OutOfTime,
            Err(_) => GapReason::Unreadable,
        };
        Some(SearchGap { reason, searched: train.part_share(file_bytes) })
    }

    fn is_done(&self) -> bool {
        self.anchors.is_empty() && self.short_replies.is_empty()
    }

    /// Returns whether it got to the end. A text that loops can match a repetitive source at every place.
    fn look_in(&mut self, source: &[u8]) -> bool {
        for (index, words, _) in self.short_replies.extract_if(.., |(_, _, finder)| finder.find(source).is_some()) {
            self.marks[index][words].fill(true);
        }
        for (from, anchor) in source.windows(ANCHOR).enumerate().step_by(STRIDE) {
            let Some(places) = self.anchors.get(anchor) else { continue };
            for &(index, at) in places {
                let text = self.texts[index];
                let before =
                    text[..at].iter().rev().zip(source[..from].iter().rev()).take_while(|(a, b)| a == b).count();
                let after = text[at..].iter().zip(&source[from..]).take_while(|(a, b)| a == b).count();
                if before + after >= MIN_COPY {
                    self.marks[index][at - before..at + after].fill(true);
                }
            }
            if self.started.elapsed() > LONGEST_SEARCH {
                return false;
            }
        }
        true
    }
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
