//! Choosing the frozen sample: the pieces with the lowest content hashes, whatever the format or the order of rows.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering;

use anyhow::Result;
use rand::{RngExt, SeedableRng};
use xxhash_rust::xxh3::xxh3_64;

use super::Tokenizer;
use super::corpus::{Corpus, Sink};
use super::words::text_of;
use crate::config::{MAX_SAMPLE_BYTES, SampleSize, Split};
use crate::fault::refuse;
use crate::record::{Document, Sample};

pub const PIECE_BYTES: usize = 8 << 10;

/// A larger corpus is not read whole: it is probed in this many places, for this many times the text wanted.
const WHOLE_READ_BYTES: u64 = 1 << 30;
const PROBES: u64 = 256;
const PROBED_MULTIPLE: u64 = 32;
const PROBE_SEED: u64 = 0x5eed;

pub fn content_hash(document: &Document) -> u64 {
    match document {
        Document::Text(text) => xxh3_64(text.as_bytes()),
        Document::Tokens(ids) => xxh3_64(bytemuck::cast_slice(ids)),
        other => xxh3_64(&serde_json::to_vec(other).expect("plain data serialises")),
    }
}

/// What a piece counts towards the budget: its bytes of text. Special tokens have none, yet take time to score.
fn weight(document: &Document, tokenizer: &Tokenizer) -> Result<u64> {
    let least = if let Document::Tokens(ids) | Document::Labelled(ids, _) = document { ids.len() } else { 1 };
    Ok(text_of(document.clone(), tokenizer)?.len().max(least) as u64)
}

/// The longest run of pieces, in hash order, that fits the budget. It has at least one.
struct Lowest {
    budget: u64,
    bytes: u64,
    /// By hash, then by order of arrival.
    kept: BTreeMap<(u64, u64), (Document, u64)>,
    /// The lowest hash that did not fit.
    ceiling: u64,
    arrivals: u64,
}

impl Lowest {
    fn offer(&mut self, hash: u64, document: Document, tokenizer: &Tokenizer) -> Result<()> {
        self.arrivals += 1;
        if hash >= self.ceiling {
            return Ok(());
        }
        let bytes = weight(&document, tokenizer)?;
        self.kept.insert((hash, self.arrivals), (document, bytes));
        self.bytes += bytes;
        while self.bytes > self.budget && self.kept.len() > 1 {
            let ((hash, _), (_, bytes)) = self.kept.pop_last().expect("more than one is kept");
            (self.bytes, self.ceiling) = (self.bytes - bytes, hash);
        }
        Ok(())
    }
}

/// The most bytes in a split's sample, and in one piece of it.
fn limits(split: &Split) -> (u64, usize) {
    match split.size {
        SampleSize::Bytes(bytes) => (bytes, PIECE_BYTES.min(bytes as usize)),
        SampleSize::All => (u64::MAX, usize::MAX),
    }
}

/// The hashes that [`freeze`] would show for a document if it stood in this split, whose pieces may be shorter.
pub fn hashes_in(split: &Split, document: &Document) -> Vec<u64> {
    let mut hashes = Vec::new();
    let mut take = |piece| {
        hashes.push(content_hash(&piece));
        Ok(true)
    };
    Sink { piece_bytes: limits(split).1, take: &mut take }.put(document.clone()).expect("taking a hash cannot fail");
    hashes
}

/// `see` is shown the hash of every piece that is read, and the bytes read so far.
/// With the sample comes the share of the corpus that was read, if it was only probed.
pub fn freeze(
    split: &Split,
    corpus: &Corpus,
    tokenizer: &Tokenizer,
    see: &mut dyn FnMut(u64, u64),
) -> Result<(Sample, Option<f64>)> {
    let (budget, piece_bytes) = limits(split);
    let source_stamp = corpus.stamp();
    let mut lowest = Lowest { budget, bytes: 0, kept: BTreeMap::new(), ceiling: u64::MAX, arrivals: 0 };
    let mut offer = |document: Document| {
        let hash = content_hash(&document);
        see(hash, corpus.bytes_read.load(Ordering::Relaxed));
        lowest.offer(hash, document, tokenizer)?;
        if lowest.bytes > MAX_SAMPLE_BYTES {
            refuse!(
                Unsupported,
                "there is over 64 MiB of text, the limit for scoring all of it",
                advice = "give --sample-bytes a size"
            );
        }
        Ok(true)
    };
    let probes = if split.size != SampleSize::All && corpus.bytes() > WHOLE_READ_BYTES {
        probes(corpus)?
    } else {
        HashMap::new()
    };
    let mut probed_share = None;
    if probes.len() < 2 {
        corpus.read(&mut Sink { piece_bytes, take: &mut offer })?;
    } else {
        let mut probed_bytes = 0;
        for ((shard, offset), hits) in BTreeMap::from_iter(probes) {
            let wanted = (hits * budget * PROBED_MULTIPLE).div_ceil(PROBES);
            let (mut taken, read_before) = (0, corpus.bytes_read.load(Ordering::Relaxed));
            let mut take = |document: Document| {
                taken += weight(&document, tokenizer)?;
                Ok(offer(document)? && taken < wanted)
            };
            corpus.read_from(&corpus.shards[shard], offset, &mut Sink { piece_bytes, take: &mut take })?;
            // A file is read ahead of what is taken from it, and its text may be compressed.
            probed_bytes += taken.min(corpus.bytes_read.load(Ordering::Relaxed) - read_before);
        }
        probed_share = Some(corpus.part_share(probed_bytes));
    }
    if lowest.kept.is_empty() {
        refuse!(Corrupt, "{} holds no text", split.path.display(), advice = "give a file with at least one document");
    }
    let mut kept = Vec::from_iter(lowest.kept);
    // Hash order makes the sample the same however the rows were shuffled. Whole files keep their own.
    if split.size == SampleSize::All {
        kept.sort_by_key(|((_, arrival), _)| *arrival);
    }
    let documents = kept.into_iter().map(|(_, (document, _))| document).collect();
    Ok((Sample { documents, source_stamp, in_training: None }, probed_share))
}

/// Places to start reading, as shard and offset, each with the number of random bytes that led to it.
fn probes(corpus: &Corpus) -> Result<HashMap<(usize, u64), u64>> {
    let mut random = rand_pcg::Pcg64::seed_from_u64(PROBE_SEED);
    let mut places = HashMap::new();
    for _ in 0..PROBES {
        let mut offset = random.random::<u64>() % corpus.bytes();
        for (index, shard) in corpus.shards.iter().enumerate() {
            if offset < shard.bytes {
                *places.entry((index, shard.entry_point(offset)?)).or_insert(0) += 1;
                break;
            }
            offset -= shard.bytes;
        }
    }
    Ok(places)
}
