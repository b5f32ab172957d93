//! GGUF files, versions 2 and 3, with llama.cpp's and ComfyUI's conventions.
//!
//! candle's reader refuses tensors of five axes and trusts the header's sizes, so the header is read here.

use std::collections::HashMap;

use serde_json::Value;

use super::blocks::KINDS;
use super::convert::NOTES;
use super::file::Contents;
use super::{Bytes, CUT_SHORT, Encoding, Parsed, Vocabulary, Weight, checked_count};

pub(super) const MAGIC: &[u8] = b"GGUF";
/// Of each tensor's data, unless the file says otherwise.
pub(super) const ALIGNMENT: usize = 32;

const FLOATS: [(Encoding, u32); 4] =
    [(Encoding::F32, 0), (Encoding::F16, 1), (Encoding::F64, 28), (Encoding::Bf16, 30)];
const STRING: u32 = 8;
const ARRAY: u32 = 9;
/// A vocabulary's lists together come to about a million entries.
const MOST_VALUES: usize = 1 << 23;

fn encodings() -> impl Iterator<Item = (Encoding, u32)> {
    FLOATS.into_iter().chain(KINDS.map(|(kind, number)| (Encoding::Blocks(kind), number)))
}

fn damaged(what: &str) -> String {
    format!("the GGUF header is damaged: it has {what}")
}

struct Reader<'a> {
    rest: &'a [u8],
    values: usize,
}

impl Reader<'_> {
    fn fixed<const N: usize>(&mut self) -> Parsed<[u8; N]> {
        let (value, rest) = self.rest.split_first_chunk().ok_or(CUT_SHORT)?;
        self.rest = rest;
        Ok(*value)
    }

    fn word(&mut self) -> Parsed<u32> {
        self.fixed().map(u32::from_le_bytes)
    }

    fn size(&mut self) -> Parsed<usize> {
        Ok(u64::from_le_bytes(self.fixed()?).try_into().map_err(|_| CUT_SHORT)?)
    }

    fn count(&mut self) -> Parsed<usize> {
        let count = self.size()?;
        self.values = self.values.saturating_add(count);
        if self.values <= MOST_VALUES { Ok(count) } else { Err(damaged("an absurd count")) }
    }

    fn text(&mut self) -> Parsed<String> {
        let len = Some(self.size()?).filter(|&len| len < 1 << 27).ok_or_else(|| damaged("an absurd length"))?;
        Ok(String::from_utf8_lossy(self.rest.split_off(..len).ok_or(CUT_SHORT)?).into_owned())
    }

    fn value(&mut self, kind: u32, depth: u32) -> Parsed<Value> {
        Ok(match kind {
            0 | 1 | 7 => u8::from_le_bytes(self.fixed()?).into(),
            2 | 3 => u16::from_le_bytes(self.fixed()?).into(),
            4 | 5 => self.word()?.into(),
            6 => f32::from_le_bytes(self.fixed()?).into(),
            10 | 11 => u64::from_le_bytes(self.fixed()?).into(),
            12 => f64::from_le_bytes(self.fixed()?).into(),
            STRING => self.text()?.into(),
            ARRAY if depth < 4 => {
                let kind = self.word()?;
                (0..self.count()?).map(|_| self.value(kind, depth + 1)).collect::<Parsed<_>>()?
            }
            _ => return Err(damaged("a value of no known type")),
        })
    }

    /// A tensor's name, its lengths from the outermost in, its type, and its data's offset.
    fn tensor(&mut self) -> Parsed<(String, Vec<usize>, u32, usize)> {
        let (name, rank) =
            (self.text()?, Some(self.word()?).filter(|&rank| rank <= 8).ok_or_else(|| damaged("an absurd rank"))?);
        let mut dims = (0..rank).map(|_| self.size()).collect::<Parsed<Vec<_>>>()?;
        dims.reverse();
        Ok((name, dims, self.word()?, self.size()?))
    }
}

pub(super) fn read(bytes: &Bytes) -> Parsed<Contents> {
    let mut reader = Reader { rest: &bytes[MAGIC.len()..], values: 0 };
    match reader.word()? {
        2 | 3 => {}
        version => return Err(format!("GGUF version {version} is not supported")),
    }
    let (tensor_count, mut metadata) = (reader.count()?, HashMap::new());
    for _ in 0..reader.count()? {
        let (key, kind) = (reader.text()?, reader.word()?);
        metadata.insert(key, reader.value(kind, 0)?);
    }
    let listed = (0..tensor_count).map(|_| reader.tensor()).collect::<Parsed<Vec<_>>>()?;
    let alignment = metadata.get("general.alignment").map_or(Some(ALIGNMENT as u64), Value::as_u64);
    let alignment =
        alignment.filter(|n| n.is_power_of_two() && *n <= 1 << 30).ok_or_else(|| damaged("a bad alignment"))?;
    let start = (bytes.len() - reader.rest.len()).next_multiple_of(alignment as usize);

    let mut contents = Contents { notes: take(&mut metadata, NOTES), ..Contents::default() };
    for (name, stored, kind, offset) in listed {
        // ComfyUI reshapes tensors so that they can be quantized, and notes what they were.
        let dims: Vec<usize> = take(&mut metadata, &format!("comfy.gguf.orig_shape.{name}")).unwrap_or(stored.clone());
        let count = checked_count(&stored).filter(|&stored| Some(stored) == checked_count(&dims));
        let count = count.ok_or_else(|| damaged(&format!("an absurd shape for {name}")))?;
        let weight = match encodings().find(|known| known.1 == kind) {
            Some((encoding, _)) if count.is_multiple_of(encoding.block()) => {
                let data = bytes.slice(start.saturating_add(offset), encoding.bytes(count)).ok_or(CUT_SHORT)?;
                Weight::new(&name, &dims, encoding, data)
            }
            Some(_) => return Err(damaged(&format!("a part of a block in {name}"))),
            None => Weight::of_other_type(&name, &dims, format!("GGML type {kind}")),
        };
        contents.tensors.insert(name, weight);
    }
    contents.vocabulary = take(&mut metadata, "tokenizer.ggml.tokens").map(|tokens| Vocabulary::Listed {
        tokens,
        merges: take(&mut metadata, "tokenizer.ggml.merges").unwrap_or_default(),
        scores: take(&mut metadata, "tokenizer.ggml.scores").unwrap_or_default(),
    });
    Ok(contents)
}

fn take<T: serde::de::DeserializeOwned>(metadata: &mut HashMap<String, Value>, key: &str) -> Option<T> {
    serde_json::from_value(metadata.remove(key)?).ok()
}

/// The start of a file, after which each tensor's data follows in turn, padded to [`ALIGNMENT`].
pub(super) fn header(tensors: &[(&str, &[usize], Encoding)], metadata: &[(&str, &str)]) -> Vec<u8> {
    let size = |size: usize| (size as u64).to_le_bytes();
    let text = |text: &str| [&size(text.len()), text.as_bytes()].concat();
    let mut header = [MAGIC, &3u32.to_le_bytes(), &size(tensors.len()), &size(metadata.len())].concat();
    for (key, value) in metadata {
        header.extend([text(key), STRING.to_le_bytes().into(), text(value)].concat());
    }
    let mut offset = 0;
    for &(name, dims, encoding) in tensors {
        header.extend(text(name).into_iter().chain((dims.len() as u32).to_le_bytes()));
        header.extend(dims.iter().rev().flat_map(|&length| size(length)));
        header.extend(encodings().filter(|known| known.0 == encoding).flat_map(|known| known.1.to_le_bytes()));
        header.extend(size(offset));
        offset += encoding.bytes(dims.iter().product()).next_multiple_of(ALIGNMENT);
    }
    header.resize(header.len().next_multiple_of(ALIGNMENT), 0);
    header
}
