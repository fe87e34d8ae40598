//! Writing some of a corpus's rows back, in its own format and with all their columns.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use parquet::column::reader::ColumnReader;
use parquet::data_type::{self, DataType};
use parquet::file::properties::WriterProperties;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::file::writer::{SerializedColumnWriter, SerializedFileWriter};

use super::{Codec, Corpus, Kind, Shard, delimited, recognise, tables};
use crate::fault::refuse;
use crate::files;

/// Asked once for each row, in order.
type Keep<'a> = &'a mut dyn FnMut() -> bool;

impl Corpus {
    /// Where each shard's rows would go: to `out`, or for several shards to their own names in that folder.
    pub fn subset_paths(&self, out: &Path, lines: bool) -> Result<Vec<PathBuf>> {
        if out.exists() {
            refuse!(Usage, "{} exists", out.display(), advice = "give --out a new name");
        }
        if let [only] = &self.shards[..] {
            let (kind, codec) = recognise(out);
            if kind.unwrap_or(Kind::Text) != only.kind || only.kind == Kind::Parquet && codec != Codec::None {
                refuse!(
                    Usage,
                    "rows are written in their own format",
                    advice = "give --out the ending of {}",
                    only.path.display()
                );
            }
            if only.kind == Kind::Text && !lines {
                refuse!(
                    Usage,
                    "{} is one document",
                    only.path.display(),
                    advice = "give --lines to choose among its lines"
                );
            }
            return Ok(vec![out.to_owned()]);
        }
        let paths: Vec<_> =
            self.shards.iter().map(|shard| out.join(shard.path.file_name().unwrap_or_default())).collect();
        if paths.iter().collect::<std::collections::HashSet<_>>().len() < paths.len() {
            refuse!(Usage, "two of the files have the same name", advice = "score each folder by itself");
        }
        Ok(paths)
    }

    /// `keep` has an entry for each of [`Corpus::rows`].
    pub fn write_subset(&self, paths: &[PathBuf], lines: bool, keep: &[bool]) -> Result<()> {
        let mut flags = keep.iter();
        let keep = &mut || flags.next() == Some(&true);
        for (shard, path) in self.shards.iter().zip(paths) {
            std::fs::create_dir_all(files::parent(path))?;
            if shard.kind == Kind::Text && !lines && !keep() {
                continue;
            }
            files::write_with(path, |file| match (shard.kind, recognise(path).1) {
                (Kind::Parquet, _) => copy_parquet(files::open(&shard.path)?, file, keep),
                (_, Codec::None) => self.copy_rows(shard, lines, file, keep),
                (_, Codec::Gzip) => {
                    let mut encoder = flate2::write::GzEncoder::new(file, Default::default());
                    self.copy_rows(shard, lines, &mut encoder, keep)?;
                    Ok(encoder.try_finish()?)
                }
                (_, Codec::Zstd) => {
                    let mut encoder = zstd::Encoder::new(file, 0)?;
                    self.copy_rows(shard, lines, &mut encoder, keep)?;
                    Ok(encoder.do_finish()?)
                }
            })?;
        }
        Ok(())
    }

    fn copy_rows(&self, shard: &Shard, lines: bool, out: &mut dyn Write, keep: Keep) -> Result<()> {
        let (mut source, mut out) = (tables::with_full_buffer(self.lines(shard, 0)?)?, BufWriter::new(out));
        match shard.kind {
            Kind::Text if !lines => _ = std::io::copy(&mut source, &mut out)?,
            Kind::Json if tables::is_array(&mut source)? => {
                let mut separator = "";
                out.write_all(b"[")?;
                tables::read_array(source, &mut |row| {
                    if keep() {
                        write!(out, "{}\n{row}", std::mem::replace(&mut separator, ","))?;
                    }
                    Ok(true)
                })?;
                out.write_all(b"\n]\n")?;
            }
            Kind::Delimited => {
                let mut table = delimited::open(source)?;
                let delimiter = table.delimiter.unwrap_or(b',');
                let mut writer = csv::WriterBuilder::new().delimiter(delimiter).flexible(true).from_writer(&mut out);
                writer.write_record(&table.columns)?;
                while let Some(record) = table.next_record()? {
                    if keep() {
                        writer.write_record(&record.cells)?;
                    }
                }
                writer.flush()?;
            }
            Kind::Arrow => {
                let batches = arrow_ipc::reader::StreamReader::try_new(self.stream(shard, 0)?, None)?;
                let mut writer = arrow_ipc::writer::StreamWriter::try_new(&mut out, &batches.schema())?;
                for batch in batches {
                    let batch = batch?;
                    let kept: Vec<_> = (0..batch.num_rows()).filter(|_| keep()).collect();
                    kept.chunk_by(|a, b| a + 1 == *b)
                        .try_for_each(|run| writer.write(&batch.slice(run[0], run.len())))?;
                }
                writer.finish()?;
            }
            _ => {
                tables::each_line(source, &mut |_, line| Ok(!keep() || writeln!(out, "{line}").map(|()| true)?))?;
            }
        }
        Ok(out.flush()?)
    }
}

fn copy_parquet(source: File, out: &mut File, keep: Keep) -> Result<()> {
    let reader = SerializedFileReader::new(source)?;
    let about = reader.metadata().file_metadata();
    let properties = WriterProperties::builder()
        .set_key_value_metadata(about.key_value_metadata().cloned())
        .set_compression(parquet::basic::Compression::SNAPPY);
    let mut writer = SerializedFileWriter::new(out, about.schema_descr().root_schema_ptr(), properties.build().into())?;
    for index in 0..reader.num_row_groups() {
        let (group, mut copy) = (reader.get_row_group(index)?, writer.next_row_group()?);
        let kept: Vec<_> = (0..group.metadata().num_rows()).map(|_| keep()).collect();
        for column in 0..group.num_columns() {
            let mut to = copy.next_column()?.context("a row group has more columns than its file")?;
            macro_rules! copy {
                ($($variant:ident $type:ident)+) => {
                    match group.get_column_reader(column)? {
                        $(from @ ColumnReader::$variant(_) => copy_column::<data_type::$type>(from, &mut to, &kept),)+
                    }
                };
            }
            copy! {
                BoolColumnReader BoolType
                Int32ColumnReader Int32Type
                Int64ColumnReader Int64Type
                Int96ColumnReader Int96Type
                FloatColumnReader FloatType
                DoubleColumnReader DoubleType
                ByteArrayColumnReader ByteArrayType
                FixedLenByteArrayColumnReader FixedLenByteArrayType
            }?;
            to.close()?;
        }
        copy.close()?;
    }
    Ok(writer.close().map(drop)?)
}

fn copy_column<T: DataType>(from: ColumnReader, to: &mut SerializedColumnWriter, kept: &[bool]) -> Result<()> {
    let mut from = parquet::column::reader::get_typed_column_reader::<T>(from);
    for run in kept.chunk_by(|a, b| a == b) {
        let (mut values, mut definitions, mut repetitions) = (Vec::new(), Vec::new(), Vec::new());
        from.read_records(run.len(), Some(&mut definitions), Some(&mut repetitions), &mut values)?;
        if run[0] {
            let [definitions, repetitions] =
                [&definitions, &repetitions].map(|levels| (!levels.is_empty()).then_some(&levels[..]));
            to.typed::<T>().write_batch(&values, definitions, repetitions)?;
        }
    }
    Ok(())
}
