//! The types that the file formats share.

use std::collections::BTreeMap;

use crate::weights::encoding::Encoding;
use crate::weights::mapping::SourceFiles;
use crate::weights::tensor_map::TensorMap;
use crate::weights::vocabulary::Vocabulary;

/// The key of the metadata entry, a JSON string, that rushlight adds to the files it writes.
pub(crate) const METADATA_KEY: &str = "rushlight";

pub(super) const TRUNCATED: &str =
    "the file is truncated, or declares sizes beyond its end: download it again";

/// The error says what is wrong with a file. The caller adds the file's name.
pub(super) type ParseResult<T> = Result<T, String>;

/// A parsed weight file.
#[derive(Default)]
pub(crate) struct WeightFile {
    pub tensors: TensorMap,
    pub vocabulary: Option<Vocabulary>,
    /// The header's entries that are text.
    pub header: BTreeMap<String, String>,
    pub files: SourceFiles,
}

/// A tensor's entry in a header that is being written.
pub(crate) struct TensorSpec {
    pub name: String,
    pub dims: Vec<usize>,
    pub encoding: Encoding,
}

impl TensorSpec {
    pub fn byte_len(&self) -> usize {
        self.encoding.byte_len(self.dims.iter().product())
    }
}

/// The number of elements in a shape, or `None` if its size in bytes could overflow.
///
/// The check counts a zero dimension as one, so no partial product of an accepted shape overflows.
pub(super) fn checked_element_count(dims: &[usize]) -> Option<usize> {
    let mut max_bytes = size_of::<f64>();
    for &dim in dims {
        max_bytes = max_bytes.checked_mul(dim.max(1))?;
    }
    Some(dims.iter().product())
}
