//! PyTorch files (`.ckpt`, `.pt`, `.bin`): a pickle that describes tensors, and the storages that
//! hold their data.

use std::collections::HashMap;
use std::io::Cursor;

use zip::result::ZipError;
use zip::{CompressionMethod, ZipArchive};

use super::common::{ParseResult, TRUNCATED, WeightFile, checked_element_count};
use super::pickle::{Object, ObjectId, Pickle};
use crate::weights::bytes::Bytes;
use crate::weights::encoding::Encoding;
use crate::weights::weight::Weight;

pub(super) const ZIP_MAGIC: &[u8] = b"PK\x03\x04";
/// The pickled magic number that files started with before PyTorch 1.6.
pub(super) const LEGACY_MAGIC: &[u8] = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

/// The keys under which checkpoints and textual inversions nest their tensors.
const NESTED_DICT_KEYS: [&str; 4] = ["state_dict", "string_to_param", "params_ema", "params"];
/// The keys of dictionaries whose tensors are named after them, as in an IP-Adapter.
const PREFIX_DICT_KEYS: [&str; 2] = ["image_proj", "ip_adapter"];
const MAX_NAME_BYTES: usize = 1024;
const MAX_RANK: usize = 8;

/// The data of each storage, by its key.
type Storages = HashMap<String, Bytes>;

pub(super) fn read_zip(bytes: &Bytes) -> ParseResult<WeightFile> {
    let mut archive = ZipArchive::new(Cursor::new(&**bytes)).map_err(zip_error)?;
    let mut pickle_data = None;
    let mut storages = Storages::new();
    for index in 0..archive.len() {
        let entry = archive.by_index_raw(index).map_err(zip_error)?;
        let path = String::from_utf8_lossy(entry.name_raw());
        let segments: Vec<&str> = path.split('/').collect();
        let storage_key = match segments[..] {
            [.., "data.pkl"] => None,
            [.., "data", key] if !key.is_empty() => Some(key),
            _ => continue,
        };
        if entry.compression() != CompressionMethod::Stored {
            return Err(
                "the checkpoint's entries are compressed, which PyTorch never does: \
                        save it again"
                    .into(),
            );
        }
        let start = entry.data_start().ok_or(TRUNCATED)?;
        let data = bytes
            .slice(start as usize, entry.size() as usize)
            .ok_or(TRUNCATED)?;
        if let Some(key) = storage_key {
            storages.insert(key.to_owned(), data);
        } else {
            pickle_data = Some(data);
        }
    }
    let pickle_data = pickle_data.ok_or("this is a zip archive, not a model: unpack it first")?;
    let pickle = Pickle::read(&mut &*pickle_data)?;
    read_state_dict(&pickle, &storages, bytes.len())
}

fn zip_error(error: ZipError) -> String {
    format!("the checkpoint is truncated or corrupt ({error}): download it again")
}

/// The layout is three pickles of preamble, the saved object, the list of storage keys, and then
/// each storage preceded by its element count.
pub(super) fn read_legacy(bytes: &Bytes) -> ParseResult<WeightFile> {
    let mut input = &**bytes;
    for _ in 0..3 {
        Pickle::read(&mut input)?;
    }
    let pickle = Pickle::read(&mut input)?;
    let keys = Pickle::read(&mut input)?;

    let mut storage_classes = HashMap::new();
    for id in 0..pickle.objects.len() {
        if let Some(storage) = StorageRef::parse(&pickle, id) {
            storage_classes.insert(storage.key, storage.class);
        }
    }
    let mut storages = Storages::new();
    for &id in keys.as_items(keys.root).unwrap_or_default() {
        let Some(key) = keys.as_str(id) else {
            continue;
        };
        let class = storage_classes
            .get(key)
            .ok_or("the checkpoint has a storage that nothing describes")?;
        let (count, rest) = input.split_first_chunk().ok_or(TRUNCATED)?;
        let len = (u64::from_le_bytes(*count) as usize).saturating_mul(element_size(class));
        let data = bytes
            .slice(bytes.len() - rest.len(), len)
            .ok_or(TRUNCATED)?;
        storages.insert(key.to_owned(), data);
        input = &rest[len..];
    }
    read_state_dict(&pickle, &storages, bytes.len())
}

fn encoding_of(storage_class: &str) -> Option<Encoding> {
    match storage_class {
        "DoubleStorage" => Some(Encoding::F64),
        "FloatStorage" => Some(Encoding::F32),
        "HalfStorage" => Some(Encoding::F16),
        "BFloat16Storage" => Some(Encoding::Bf16),
        _ => None,
    }
}

fn element_size(storage_class: &str) -> usize {
    match storage_class {
        "LongStorage" => 8,
        "IntStorage" => 4,
        "ShortStorage" => 2,
        _ => encoding_of(storage_class).map_or(1, |encoding| encoding.byte_len(1)),
    }
}

/// A pickle's reference to a storage.
struct StorageRef<'a> {
    key: &'a str,
    /// The Python class, such as `FloatStorage`.
    class: &'a str,
}

impl<'a> StorageRef<'a> {
    fn parse(pickle: &Pickle<'a>, id: ObjectId) -> Option<Self> {
        let Object::Persistent(persistent_id) = pickle.objects[id] else {
            return None;
        };
        let &[_, class, key, ..] = pickle.as_items(persistent_id)? else {
            return None;
        };
        Some(Self {
            key: pickle.as_str(key)?,
            class: pickle.as_str(class)?,
        })
    }
}

/// A tensor as a strided view of a storage. The offset and strides count elements.
struct TensorView<'a> {
    storage: StorageRef<'a>,
    offset: usize,
    dims: Vec<usize>,
    strides: Vec<usize>,
}

impl<'a> TensorView<'a> {
    /// Parses a tensor or an `nn.Parameter`.
    fn parse(pickle: &Pickle<'a>, id: ObjectId) -> Option<Self> {
        let tensor = match call_arguments(pickle, id, "_rebuild_parameter") {
            Some(&[tensor, ..]) => tensor,
            _ => id,
        };
        let arguments = call_arguments(pickle, tensor, "_rebuild_tensor")?;
        let &[storage, offset, dims, strides, ..] = arguments else {
            return None;
        };
        let dims = parse_sizes(pickle, dims)?;
        let strides = parse_sizes(pickle, strides)?;
        if dims.len() != strides.len() {
            return None;
        }
        Some(Self {
            storage: StorageRef::parse(pickle, storage)?,
            offset: pickle.as_usize(offset)?,
            dims,
            strides,
        })
    }

    /// The length and stride of each axis longer than one, innermost first.
    fn axes(&self) -> impl Iterator<Item = (usize, usize)> {
        let axes = self.dims.iter().copied().zip(self.strides.iter().copied());
        axes.rev().filter(|&(length, _)| length > 1)
    }

    fn is_contiguous(&self) -> bool {
        let mut expected_stride = 1;
        for (length, stride) in self.axes() {
            if stride != expected_stride {
                return false;
            }
            expected_stride *= length;
        }
        true
    }

    /// The elements in row-major order. Other layouts, such as channels-last, are copied, and the
    /// copy is deducted from `copy_budget`. Returns `None` if the view exceeds its storage or the
    /// budget.
    fn to_contiguous(
        &self,
        storage: &Bytes,
        element_size: usize,
        copy_budget: &mut usize,
    ) -> Option<Bytes> {
        let count = checked_element_count(&self.dims)?;
        let len = count * element_size;
        if len == 0 || self.is_contiguous() {
            return storage.slice(self.offset.checked_mul(element_size)?, len);
        }
        *copy_budget = copy_budget.checked_sub(len)?;
        let mut copy = Vec::with_capacity(len);
        for mut index in 0..count {
            let mut offset = self.offset;
            for (length, stride) in self.axes() {
                offset = offset.checked_add((index % length).checked_mul(stride)?)?;
                index /= length;
            }
            let start = offset.checked_mul(element_size)?;
            copy.extend_from_slice(storage.get(start..)?.get(..element_size)?);
        }
        Some(Bytes::from_buffer(copy))
    }
}

/// The arguments of `id`, if it is a call to a function whose name starts with `prefix`.
fn call_arguments<'p>(pickle: &'p Pickle, id: ObjectId, prefix: &str) -> Option<&'p [ObjectId]> {
    let Object::Call {
        function,
        arguments,
    } = pickle.objects[id]
    else {
        return None;
    };
    if !pickle.as_str(function)?.starts_with(prefix) {
        return None;
    }
    pickle.as_items(arguments)
}

/// Parses a tuple of dimensions or strides.
fn parse_sizes(pickle: &Pickle, id: ObjectId) -> Option<Vec<usize>> {
    let items = pickle.as_items(id)?;
    if items.len() > MAX_RANK {
        return None;
    }
    items.iter().map(|&item| pickle.as_usize(item)).collect()
}

/// The entries of a dictionary that have string keys.
fn dict_entries<'a>(pickle: &Pickle<'a>, id: ObjectId) -> Vec<(&'a str, ObjectId)> {
    let (pairs, _) = pickle.as_items(id).unwrap_or_default().as_chunks();
    let mut entries = Vec::new();
    for &[key, value] in pairs {
        if let Some(key) = pickle.as_str(key)
            && key.len() < MAX_NAME_BYTES
        {
            entries.push((key, value));
        }
    }
    entries
}

/// Collects the tensors of the root dictionary, or of one nested under [`NESTED_DICT_KEYS`].
/// Copies of non-contiguous tensors may total `copy_budget` bytes.
fn read_state_dict(
    pickle: &Pickle,
    storages: &Storages,
    mut copy_budget: usize,
) -> ParseResult<WeightFile> {
    let mut entries = dict_entries(pickle, pickle.root);
    let entry = |name: &&str| entries.iter().find(|(key, _)| key == name);
    if let Some(&(_, nested)) = NESTED_DICT_KEYS.iter().find_map(entry) {
        entries = dict_entries(pickle, nested);
    }
    let mut named: Vec<_> = entries.iter().map(|&(key, id)| ("", key, id)).collect();
    for prefix in PREFIX_DICT_KEYS {
        if let Some(&(_, nested)) = entries.iter().find(|(key, _)| *key == prefix) {
            let nested = dict_entries(pickle, nested).into_iter();
            named.extend(nested.map(|(key, id)| (prefix, key, id)));
        }
    }
    let mut file = WeightFile::default();
    for (prefix, key, id) in named {
        let separator = if prefix.is_empty() { "" } else { "." };
        let name = &format!("{prefix}{separator}{key}");
        let Some(view) = TensorView::parse(pickle, id) else {
            continue;
        };
        let weight = match encoding_of(view.storage.class) {
            Some(encoding) => {
                let data = storages
                    .get(view.storage.key)
                    .and_then(|data| {
                        view.to_contiguous(data, encoding.byte_len(1), &mut copy_budget)
                    })
                    .ok_or_else(|| format!("the tensor {name} declares sizes beyond its data"))?;
                Weight::new(name, &view.dims, encoding, data)
            }
            None => Weight::unsupported(name, &[], view.storage.class.to_owned()),
        };
        file.tensors.insert(name.to_owned(), weight);
    }
    Ok(file)
}
