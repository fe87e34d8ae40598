//! Data files as users have them, read as a stream of documents in bounded memory.

mod cells;
mod columnar;
mod delimited;
mod likeness;
mod plain;
mod rows;
mod subset;
mod tables;
mod tokens;

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result};
use parquet::file::reader::{FileReader, SerializedFileReader};
use serde_json::Value;

pub use rows::column;

use crate::fault::{fault, refuse};
use crate::files;
use crate::layout::Stamped;
use crate::record::{Document, Stamp};

/// The longest single row.
const MAX_ROW_BYTES: u64 = 64 << 20;

/// Text that is entered in the middle is read from its next space, or from this far on in a script that has none.
const LONGEST_WORD_BYTES: u64 = 4 << 10;

const UTF16_MARKS: [&[u8]; 2] = [b"\xff\xfe", b"\xfe\xff"];

fn row_is_too_long(row: String) -> anyhow::Error {
    fault!(Unsupported, "{row} is over the limit of 64 MiB", advice = "put each document in a row of its own")
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Text,
    Json,
    Delimited,
    Parquet,
    Arrow,
    Tokens,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Codec {
    None,
    Gzip,
    Zstd,
}

/// One file of a corpus.
pub struct Shard {
    pub path: PathBuf,
    pub bytes: u64,
    kind: Kind,
    codec: Codec,
}

pub struct Corpus {
    pub shards: Vec<Shard>,
    text_field: Option<String>,
    /// A column that stands for `text` in the rows that have it.
    text_alias: Option<String>,
    /// Bytes in one id of a token file without a header.
    id_width: usize,
    /// Bytes read so far from the files. Parquet counts each row as one of average size.
    pub bytes_read: Arc<AtomicU64>,
}

/// Takes each row as it is, and returns whether to go on.
pub type Rows<'a> = &'a mut dyn FnMut(Value) -> Result<bool>;

/// Takes documents, cut to size, until it wants no more.
pub struct Sink<'a> {
    /// The most bytes in a piece of text. A piece of ids has at most a quarter as many.
    pub piece_bytes: usize,
    /// Returns whether to go on.
    pub take: &'a mut dyn FnMut(Document) -> Result<bool>,
}

impl Sink<'_> {
    fn piece_tokens(&self) -> usize {
        self.piece_bytes.div_ceil(4)
    }

    /// Conversations stay whole, and empty documents are dropped.
    pub fn put(&mut self, document: Document) -> Result<bool> {
        let pieces = match document {
            Document::Text(text) if text.trim().is_empty() => Vec::new(),
            Document::Text(text) if text.len() > self.piece_bytes => {
                plain::pieces(&text, self.piece_bytes).map(|piece| Document::Text(piece.into())).collect()
            }
            Document::Tokens(ids) => ids.chunks(self.piece_tokens()).map(|ids| Document::Tokens(ids.into())).collect(),
            whole => vec![whole],
        };
        for piece in pieces {
            if !(self.take)(piece)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

fn recognise(path: &Path) -> (Option<Kind>, Codec) {
    let name = files::name(path).to_lowercase();
    let mut endings = name.rsplit('.').peekable();
    let codec = match endings.next_if(|ending| ["gz", "zst", "zstd"].contains(ending)) {
        Some("gz") => Codec::Gzip,
        Some(_) => Codec::Zstd,
        None => Codec::None,
    };
    let kind = match endings.next() {
        Some("txt" | "text" | "raw" | "md") => Some(Kind::Text),
        Some("jsonl" | "ndjson" | "json") => Some(Kind::Json),
        Some("csv" | "tsv") => Some(Kind::Delimited),
        Some("parquet") => Some(Kind::Parquet),
        Some("arrow") => Some(Kind::Arrow),
        Some("bin") => Some(Kind::Tokens),
        _ => None,
    };
    (kind, codec)
}

/// Whether it is a file with the ending of a data format.
pub fn is_data(path: &Path) -> bool {
    path.is_file() && recognise(path).0.is_some()
}

/// The data files of a folder. Where there are Arrow files, those beside them only describe or cache them.
fn data_in(folder: &Path) -> Result<Vec<PathBuf>> {
    if folder.join("dataset_dict.json").exists() {
        refuse!(Usage, "{} holds several splits", folder.display(), advice = "give the folder of one of them");
    }
    let mut paths = files::children(folder);
    let aside = |path: &Path| {
        [".", "readme", "license", "cache-"].iter().any(|start| files::name(path).to_lowercase().starts_with(start))
    };
    paths.retain(|path| path.is_file() && !aside(path));
    for wanted in [|kind| kind == Some(Kind::Arrow), |kind: Option<Kind>| kind.is_some()] {
        if paths.iter().any(|path| wanted(recognise(path).0)) {
            paths.retain(|path| wanted(recognise(path).0));
            break;
        }
    }
    Ok(paths)
}

impl Corpus {
    /// `path` is a file, a folder or a glob. `vocabulary` tells how wide the ids of a bare token file are.
    pub fn open(path: &Path, text_field: Option<&str>, vocabulary: usize) -> Result<Self> {
        let mut shards = Vec::new();
        for found in files::expand(path)? {
            for path in if found.is_dir() { data_in(&found)? } else { vec![found] } {
                let (kind, codec) = recognise(&path);
                shards.push(Shard {
                    bytes: files::open(&path)?.metadata()?.len(),
                    kind: kind.unwrap_or(Kind::Text),
                    codec,
                    path,
                });
            }
        }
        if shards.is_empty() {
            refuse!(Unreadable, "{} holds no data files", path.display(), advice = "check the path");
        }
        let id_width = if vocabulary > 1 << 16 { 4 } else { 2 };
        Ok(Self {
            shards,
            text_field: text_field.map(str::to_owned),
            text_alias: None,
            id_width,
            bytes_read: Arc::default(),
        })
    }

    pub fn taking_as_text(self, column: Option<&str>) -> Self {
        Self { text_alias: column.filter(|_| self.text_field.is_none()).map(str::to_owned), ..self }
    }

    fn document(&self, mut row: Value) -> Result<Document> {
        if let Some(text) =
            self.text_alias.as_ref().and_then(|alias| row.get_mut(alias)).filter(|text| text.is_string())
        {
            row["text"] = text.take();
        }
        rows::document(row, self.text_field.as_deref())
    }

    pub fn bytes(&self) -> u64 {
        self.shards.iter().map(|shard| shard.bytes).sum()
    }

    /// The share that these bytes make of a corpus that was not read to its end.
    pub fn part_share(&self, bytes: u64) -> f64 {
        (bytes as f64 / self.bytes().max(1) as f64).min(0.99)
    }

    pub fn stamp(&self) -> Stamp {
        Stamped::files(&self.shards.iter().map(|shard| shard.path.clone()).collect::<Vec<_>>()).stamp
    }

    /// The first document, or the start of it.
    pub fn first(&self) -> Result<Option<Document>> {
        let mut first = None;
        self.read(&mut Sink { piece_bytes: 1024, take: &mut |document| Ok(first.replace(document).is_some()) })?;
        Ok(first)
    }

    /// Reads everything in order. Returns whether the sink still wanted more at the end.
    pub fn read(&self, sink: &mut Sink) -> Result<bool> {
        for shard in &self.shards {
            if !self.read_from(shard, 0, sink)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Reads from the first whole document after `offset`, which must be one that [`Shard::entry_point`] gave.
    pub fn read_from(&self, shard: &Shard, offset: u64, sink: &mut Sink) -> Result<bool> {
        let read = match shard.kind {
            Kind::Text => plain::read(self.lines(shard, offset)?, sink),
            Kind::Tokens => tokens::read(|offset| self.stream(shard, offset), offset, self.id_width, sink),
            _ => self.rows_from(shard, offset, &mut |row| sink.put(self.document(row)?)),
        };
        read.with_context(|| match offset {
            0 => shard.path.display().to_string(),
            _ => format!("{}, read from byte {offset}", shard.path.display()),
        })
    }

    /// Reads every row in order. Plain text is one row, or with `lines` one for each line that is not blank.
    pub fn rows(&self, lines: bool, take: Rows) -> Result<()> {
        for shard in &self.shards {
            let mut read = || match shard.kind {
                Kind::Text if lines => tables::each_line(self.lines(shard, 0)?, &mut |_, line| take(line.into())),
                Kind::Text => {
                    let mut whole = Document::Text(String::new());
                    let mut keep = |document| {
                        whole = document;
                        Ok(true)
                    };
                    plain::read(self.lines(shard, 0)?, &mut Sink { piece_bytes: usize::MAX, take: &mut keep })?;
                    take(serde_json::to_value(whole)?["text"].take())
                }
                Kind::Tokens => {
                    refuse!(Usage, "a file of token ids has no rows", advice = "give text, or rows of `input_ids`")
                }
                _ => self.rows_from(shard, 0, take),
            };
            if !read().with_context(|| shard.path.display().to_string())? {
                break;
            }
        }
        Ok(())
    }

    /// The document of each of its [`rows`](Self::rows), whole, and empty ones too.
    pub fn documents(&self, lines: bool, take: &mut dyn FnMut(Document) -> Result<()>) -> Result<()> {
        self.rows(lines, &mut |row| take(self.document(row)?).map(|()| true))
    }

    fn rows_from(&self, shard: &Shard, offset: u64, rows: Rows) -> Result<bool> {
        match shard.kind {
            Kind::Delimited => delimited::open(self.lines(shard, 0)?)?.read(rows),
            Kind::Parquet => self.parquet_rows(shard, offset, rows),
            Kind::Arrow => columnar::read_arrow(self.stream(shard, 0)?, rows),
            _ => tables::read_json(self.lines(shard, offset)?, rows),
        }
    }

    fn parquet_rows(&self, shard: &Shard, offset: u64, rows: Rows) -> Result<bool> {
        // A damaged file is left for its reader to report.
        let reader = SerializedFileReader::new(files::open(&shard.path)?);
        let count = reader.map_or(0, |reader| reader.metadata().file_metadata().num_rows());
        let row_bytes = shard.bytes / count.max(1) as u64;
        columnar::read_parquet(files::open(&shard.path)?, offset, &mut |row| {
            self.bytes_read.fetch_add(row_bytes, Ordering::Relaxed);
            rows(row)
        })
    }

    fn stream(&self, shard: &Shard, offset: u64) -> Result<Box<dyn Read>> {
        let mut file = files::open(&shard.path)?;
        file.seek(SeekFrom::Start(offset))?;
        let file = BufReader::with_capacity(64 << 10, Counted(file, self.bytes_read.clone()));
        Ok(match shard.codec {
            Codec::None => Box::new(file),
            Codec::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(file)),
            Codec::Zstd => Box::new(zstd::Decoder::with_buffer(file)?),
        })
    }

    /// As UTF-8, from the first row or word that starts after `offset`.
    fn lines(&self, shard: &Shard, offset: u64) -> Result<impl BufRead + use<>> {
        let mark = if offset > 0 { shard.utf16_mark()? } else { &[] };
        let start = if mark.is_empty() { offset } else { offset - offset % 2 };
        let mut lines = BufReader::with_capacity(64 << 10, files::decoded(mark.chain(self.stream(shard, start)?)));
        if offset == 0 {
            return Ok(lines);
        }
        if shard.kind == Kind::Text {
            lines.by_ref().take(LONGEST_WORD_BYTES).skip_until(b' ')?;
            while lines.fill_buf()?.first().is_some_and(|byte| !plain::starts_character(byte)) {
                lines.consume(1);
            }
        } else if lines.by_ref().take(MAX_ROW_BYTES).skip_until(b'\n')? as u64 == MAX_ROW_BYTES {
            return Err(row_is_too_long("the line".into()));
        }
        Ok(lines)
    }
}

impl Shard {
    pub fn is_spreadsheet(&self) -> bool {
        self.kind == Kind::Delimited
    }

    /// The byte-order mark that the file opens with, if it is UTF-16.
    fn utf16_mark(&self) -> Result<&'static [u8]> {
        let mut start = Vec::new();
        files::open(&self.path)?.take(2).read_to_end(&mut start)?;
        Ok(UTF16_MARKS.into_iter().find(|mark| *mark == start).unwrap_or_default())
    }

    fn is_array(&self) -> Result<bool> {
        tables::is_array(&mut tables::with_full_buffer(BufReader::new(files::decoded(files::open(&self.path)?)))?)
    }

    /// The place at or before `offset` where reading can start: 0 for a file that can only be read from its start.
    pub fn entry_point(&self, offset: u64) -> Result<u64> {
        Ok(match self.kind {
            _ if self.codec != Codec::None => 0,
            Kind::Json if self.is_array()? => 0,
            Kind::Text | Kind::Json => offset,
            Kind::Tokens => offset - offset % 4,
            Kind::Parquet => columnar::row_group_start(files::open(&self.path)?, offset)
                .with_context(|| self.path.display().to_string())?,
            Kind::Delimited | Kind::Arrow => 0,
        })
    }
}

struct Counted(File, Arc<AtomicU64>);

impl Read for Counted {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.fetch_add(count as u64, Ordering::Relaxed);
        Ok(count)
    }
}
