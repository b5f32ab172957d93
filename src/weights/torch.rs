//! PyTorch's files (`.ckpt`, `.pt`, `.bin`): a pickle that describes tensors, and the storages that they view.

use std::collections::HashMap;
use std::io::Cursor;

use zip::{CompressionMethod, ZipArchive};

use super::pickle::{Id, Object, Pickle};
use super::{Bytes, CUT_SHORT, Encoding, Parsed, Tensors, Weight, checked_count};

/// The pickled number that files began with before PyTorch 1.6.
pub(super) const LEGACY_MAGIC: &[u8] = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

pub(super) fn read_zip(bytes: &Bytes) -> Parsed<Tensors> {
    let damaged = |error| format!("the checkpoint is cut short or damaged ({error}): download it again");
    let mut archive = ZipArchive::new(Cursor::new(&**bytes)).map_err(damaged)?;
    let (mut pickle, mut storages) = (None, HashMap::new());
    for index in 0..archive.len() {
        let entry = archive.by_index_raw(index).map_err(damaged)?;
        let name = String::from_utf8_lossy(entry.name_raw());
        let data = || {
            if entry.compression() != CompressionMethod::Stored {
                return Err("the checkpoint's entries are compressed, which PyTorch never does: save it again");
            }
            entry.data_start().and_then(|start| bytes.slice(start as usize, entry.size() as usize)).ok_or(CUT_SHORT)
        };
        match name.rsplit('/').collect::<Vec<_>>()[..] {
            ["data.pkl", ..] => pickle = Some(data()?),
            [key, "data", ..] if !key.is_empty() => drop(storages.insert(key.to_owned(), data()?)),
            _ => {}
        }
    }
    let pickle = pickle.ok_or("this is a zip archive, not a model: unpack it first")?;
    tensors(&Pickle::read(&mut &*pickle)?, &storages, bytes.len())
}

/// Three pickles of preamble, the object, its storages' keys, and then each storage after its length.
pub(super) fn read_legacy(bytes: &Bytes) -> Parsed<Tensors> {
    let mut rest = &**bytes;
    for _ in 0..3 {
        Pickle::read(&mut rest)?;
    }
    let (pickle, keys) = (Pickle::read(&mut rest)?, Pickle::read(&mut rest)?);
    let described = (0..pickle.objects.len()).filter_map(|id| storage(&pickle, id));
    let types: HashMap<&str, &str> = described.collect();
    let mut storages = HashMap::new();
    for key in keys.items(keys.root).unwrap_or_default().iter().filter_map(|&id| keys.text(id)) {
        let size = element_size(types.get(key).ok_or("the checkpoint has a storage that nothing describes")?);
        let count = u64::from_le_bytes(*rest.first_chunk().ok_or(CUT_SHORT)?) as usize;
        let data = bytes.slice(bytes.len() - rest.len() + 8, count.saturating_mul(size)).ok_or(CUT_SHORT)?;
        rest = &rest[8 + data.len()..];
        storages.insert(key.to_owned(), data);
    }
    tensors(&pickle, &storages, bytes.len())
}

fn encoding(storage_type: &str) -> Option<Encoding> {
    match storage_type {
        "DoubleStorage" => Some(Encoding::F64),
        "FloatStorage" => Some(Encoding::F32),
        "HalfStorage" => Some(Encoding::F16),
        "BFloat16Storage" => Some(Encoding::Bf16),
        _ => None,
    }
}

fn element_size(storage_type: &str) -> usize {
    match storage_type {
        "LongStorage" => 8,
        "IntStorage" => 4,
        "ShortStorage" => 2,
        _ => encoding(storage_type).map_or(1, |encoding| encoding.bytes(1)),
    }
}

/// A storage's key and type.
fn storage<'a>(pickle: &Pickle<'a>, id: Id) -> Option<(&'a str, &'a str)> {
    let Object::Persistent(id) = pickle.objects[id] else { return None };
    let &[_, kind, key, ..] = pickle.items(id)? else { return None };
    Some((pickle.text(key)?, pickle.text(kind)?))
}

/// A tensor as a view of a storage, in elements.
struct View<'a> {
    storage: (&'a str, &'a str),
    offset: usize,
    dims: Vec<usize>,
    strides: Vec<usize>,
}

fn view<'a>(pickle: &Pickle<'a>, id: Id) -> Option<View<'a>> {
    let call = |id: Id, name: &str| match pickle.objects[id] {
        Object::Call { function, arguments } if pickle.text(function)?.starts_with(name) => pickle.items(arguments),
        _ => None,
    };
    let id = call(id, "_rebuild_parameter").and_then(|arguments| arguments.first().copied()).unwrap_or(id);
    let &[data, offset, dims, strides, ..] = call(id, "_rebuild_tensor")? else { return None };
    let sizes = |id| pickle.items(id).filter(|items| items.len() <= 8)?.iter().map(|&id| pickle.size(id)).collect();
    let (dims, strides): (Vec<_>, Vec<_>) = Option::zip(sizes(dims), sizes(strides))?;
    (dims.len() == strides.len()).then_some(View {
        storage: storage(pickle, data)?,
        offset: pickle.size(offset)?,
        dims,
        strides,
    })
}

/// The tensors of the top dictionary, or of the one inside it where checkpoints and textual inversions
/// keep theirs. Copies may total `budget` bytes.
fn tensors(pickle: &Pickle, storages: &HashMap<String, Bytes>, mut budget: usize) -> Parsed<Tensors> {
    let entries = |id| {
        let pairs = pickle.items(id).unwrap_or_default().as_chunks().0.iter();
        pairs.filter_map(|&[key, value]| Some((pickle.text(key).filter(|name| name.len() < 1024)?, value)))
    };
    let root = entries(pickle.root)
        .find(|entry| ["state_dict", "string_to_param"].contains(&entry.0))
        .map_or(pickle.root, |entry| entry.1);
    let mut tensors = Tensors::new();
    for (name, view) in entries(root).filter_map(|(name, id)| Some((name, view(pickle, id)?))) {
        let (key, kind) = view.storage;
        let weight = match encoding(kind) {
            Some(encoding) => {
                let data = storages.get(key).and_then(|data| contiguous(data, &view, encoding.bytes(1), &mut budget));
                let data = data.ok_or_else(|| format!("the tensor {name} declares sizes beyond its data"))?;
                Weight::new(name, &view.dims, encoding, data)
            }
            None => Weight::of_other_type(name, &[], kind.to_owned()),
        };
        tensors.insert(name.to_owned(), weight);
    }
    Ok(tensors)
}

/// A view's elements in row-major order: in place if they lie so, and otherwise (channels-last, say) copied.
fn contiguous(data: &Bytes, view: &View, size: usize, budget: &mut usize) -> Option<Bytes> {
    let len = checked_count(&view.dims)? * size;
    let axes = || view.dims.iter().copied().zip(view.strides.iter().copied()).rev().filter(|axis| axis.0 > 1);
    if len == 0 || axes().try_fold(1, |run, (length, stride)| (stride == run).then(|| run * length)).is_some() {
        return data.slice(view.offset.checked_mul(size)?, len);
    }
    *budget = budget.checked_sub(len)?;
    let mut copy = Vec::with_capacity(len);
    for mut index in 0..len / size {
        let mut place = view.offset;
        for (length, stride) in axes() {
            place = place.checked_add((index % length).checked_mul(stride)?)?;
            index /= length;
        }
        copy.extend_from_slice(data.get(place.checked_mul(size)?..)?.get(..size)?);
    }
    Some(Bytes::held(copy))
}
