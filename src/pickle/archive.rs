//! The zip that `torch.save` writes: one pickle, and one uncompressed entry for each storage.

use std::collections::HashMap;
use std::io::{BufReader, Cursor, Read, Seek};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use zip::{CompressionMethod, ZipArchive};

use super::{Pickle, Value};
use crate::fault::{fault, refuse};
use crate::files;

pub struct Archive {
    pub path: PathBuf,
    pub pickle: Pickle,
    /// Where each storage lies in the file.
    storages: HashMap<String, Range<u64>>,
}

/// A tensor as the pickle describes it. Offset and strides count elements of its storage.
pub struct View<'a> {
    /// The storage class or dtype, such as `torch.FloatStorage`.
    pub kind: &'a str,
    pub storage: Range<u64>,
    pub offset: u64,
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
}

impl Archive {
    /// Reads the pickle and the places of the storages, and closes the file.
    pub fn open(path: &Path) -> Result<Self> {
        let file = files::open(path)?;
        let mut magic = [0; 2];
        if file.read_exact_at(&mut magic, 0).is_ok() && magic == [0x80, 2] {
            refuse!(
                Unsupported,
                "{} has the format of PyTorch before 1.6",
                path.display(),
                advice = "load it and torch.save it again"
            );
        }
        // The end record is 22 bytes and has no comment. Looking for it further back would read the whole file.
        let mut end = [0; 4];
        let length = file.metadata()?.len();
        if length < 22 || file.read_exact_at(&mut end, length - 22).is_err() || end != *b"PK\x05\x06" {
            refuse!(
                Incomplete,
                "{} is cut short or is not a torch.save file",
                path.display(),
                advice = "wait for the save to end"
            );
        }
        Self::read(BufReader::new(file), path, 0)
    }

    /// The archive that fills `range` of a file.
    pub fn within(path: &Path, range: Range<u64>) -> Result<Self> {
        let file = files::open(path)?;
        if range.end > file.metadata()?.len() {
            refuse!(Incomplete, "{} is cut short", path.display(), advice = "wait for the save to end");
        }
        Self::read(BufReader::new(Window { file, position: Cursor::new([]), range: range.clone() }), path, range.start)
    }

    fn read(source: impl Read + Seek, path: &Path, base: u64) -> Result<Self> {
        let damaged = |error: &dyn std::fmt::Display| {
            fault!(
                Corrupt,
                "{} is not a readable torch.save file: {error}",
                path.display(),
                advice = "save or copy it again"
            )
        };
        let mut zip = ZipArchive::new(source).map_err(|error| damaged(&error))?;
        let (mut pickle, mut storages) = (None, HashMap::new());
        for index in 0..zip.len() {
            let entry = zip.by_index_raw(index).map_err(|error| damaged(&error))?;
            let name = String::from_utf8_lossy(entry.name_raw()).into_owned();
            if entry.compression() != CompressionMethod::Stored {
                refuse!(
                    Unsupported,
                    "{} has been compressed",
                    path.display(),
                    advice = "use the file as torch.save wrote it"
                );
            }
            let name = name.split_once('/').map_or("", |(_, inner)| inner);
            if let Some(key) = name.strip_prefix("data/") {
                let start = base.saturating_add(entry.data_start().unwrap_or_default());
                storages.insert(key.to_owned(), start..start.saturating_add(entry.compressed_size()));
            } else if name == "data.pkl" || name == "byteorder" {
                let mut bytes = Vec::new();
                entry.take(files::MAX_FILE_BYTES).read_to_end(&mut bytes).map_err(|error| damaged(&error))?;
                if name == "data.pkl" {
                    pickle = Some(Pickle::parse(&bytes, path)?);
                } else if bytes != b"little" {
                    refuse!(
                        Unsupported,
                        "{} is big-endian",
                        path.display(),
                        advice = "save it again on a little-endian machine"
                    );
                }
            }
        }
        Ok(Self { path: path.to_owned(), pickle: pickle.ok_or_else(|| damaged(&"it has no data.pkl"))?, storages })
    }

    /// Where a tensor's values are; none if `value` is not a plain tensor.
    pub fn view<'a>(&self, value: Value<'a>) -> Option<View<'a>> {
        let tensor =
            if value.class()?.starts_with("torch._utils._rebuild_parameter") { value.argument(0)? } else { value };
        // One that has been given attributes is saved as a call of the usual function, with the attributes after it.
        let (function, arguments): (_, Vec<_>) = match tensor.class()? {
            "torch._tensor._rebuild_from_type_v2" if tensor.argument(1)?.class()? == "torch.Tensor" => {
                (tensor.argument(0)?.class()?, tensor.argument(2)?.items().take(7).collect())
            }
            function => (function, (0..7).map_while(|index| tensor.argument(index)).collect()),
        };
        let [storage, offset, shape, strides] = *arguments.first_chunk()?;
        let mut storage = storage.persistent()?.items().skip(1);
        let (class, key) = (storage.next()?.class()?, storage.next()?.str()?);
        let kind = match function {
            "torch._utils._rebuild_tensor_v2" => class,
            "torch._utils._rebuild_tensor_v3" => arguments.get(6)?.class()?,
            _ => return None,
        };
        Some(View {
            kind,
            storage: self.storages.get(key)?.clone(),
            offset: offset.count()?,
            shape: shape.sizes()?,
            strides: strides.sizes()?,
        })
    }

    /// A Python float, or the value of an f32 tensor with no dimensions.
    pub fn scalar(&self, value: Value) -> Option<f64> {
        value.float().or_else(|| {
            let view = self.view(value).filter(|view| view.kind == "torch.FloatStorage" && view.shape.is_empty())?;
            let mut bytes = [0; 4];
            let at = view.storage.start.checked_add(view.offset.checked_mul(4)?)?;
            files::open(&self.path).ok()?.read_exact_at(&mut bytes, at).ok()?;
            Some(f32::from_le_bytes(bytes).into())
        })
    }
}

/// Part of a file, read as if it were a whole one.
struct Window {
    file: std::fs::File,
    range: Range<u64>,
    /// Holds no data; it does the arithmetic of seeking.
    position: Cursor<[u8; 0]>,
}

impl Read for Window {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let at = self.range.start.saturating_add(self.position.position());
        let wanted = buffer.len().min(self.range.end.saturating_sub(at) as usize);
        let count = self.file.read_at(&mut buffer[..wanted], at)?;
        self.position.seek_relative(count as i64)?;
        Ok(count)
    }
}

impl Seek for Window {
    fn seek(&mut self, to: std::io::SeekFrom) -> std::io::Result<u64> {
        if let std::io::SeekFrom::End(offset) = to {
            self.position.set_position(self.range.end - self.range.start);
            return self.position.seek(std::io::SeekFrom::Current(offset));
        }
        self.position.seek(to)
    }
}
