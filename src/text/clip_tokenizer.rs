//! CLIP's byte-pair tokenizer (Radford et al. 2021).

use std::io::read_to_string;

use flate2::read::GzDecoder;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::normalizers::{self, Lowercase, NFC};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{SplitDelimiterBehavior, Tokenizer};

use crate::error::{Error, Result};

/// The merges, one to a line. The tokens and their ids follow from them.
static MERGES: &[u8] = include_bytes!("../../assets/vocabularies/clip.txt.gz");

const START: &str = "<|startoftext|>";
const END: &str = "<|endoftext|>";
const END_OF_WORD: &str = "</w>";
const WORDS: &str = r"'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+";

pub(crate) struct ClipTokenizer {
    inner: Tokenizer,
    pub start: u32,
    pub end: u32,
}

fn pairs(merges: &str) -> Vec<(String, String)> {
    let lines = merges.lines().filter(|line| !line.starts_with("#version"));
    lines.filter_map(|line| line.split_once(' ')).map(|(left, right)| (left.into(), right.into())).collect()
}

impl ClipTokenizer {
    /// The vocabulary that every public CLIP model uses.
    pub fn standard() -> Result<Self> {
        let build = || {
            let merges = pairs(&read_to_string(GzDecoder::new(MERGES))?);
            let mut bytes: Vec<char> = ByteLevel::alphabet().into_iter().collect();
            bytes.sort_unstable();
            let symbols = ["", END_OF_WORD].into_iter().flat_map(|end| bytes.iter().map(move |c| format!("{c}{end}")));
            let tokens = symbols.chain(merges.iter().map(|(left, right)| format!("{left}{right}")));
            Self::new(tokens.chain([START, END].map(String::from)).zip(0..).collect(), merges)
        };
        build().map_err(|error| Error::model("the built-in CLIP vocabulary", error))
    }

    /// From the contents of a folder's `vocab.json` and `merges.txt`.
    pub fn from_files(label: &str, tokens: &[u8], merges: &[u8]) -> Result<Self> {
        let build = || Self::new(serde_json::from_slice(tokens)?, pairs(str::from_utf8(merges)?));
        build().map_err(|error| Error::model(label, format!("its tokenizer's vocabulary is damaged: {error}")))
    }

    fn new(tokens: Vocab, merges: Vec<(String, String)>) -> tokenizers::Result<Self> {
        let (start, end) = tokens.get(START).copied().zip(tokens.get(END).copied()).ok_or("no start and end tokens")?;
        let model = BPE::builder().vocab_and_merges(tokens, merges).end_of_word_suffix(END_OF_WORD.into());
        // The cache is thread-local, and would outlive the engine.
        let mut inner = Tokenizer::new(model.cache_capacity(0).build()?);
        let words = Split::new(SplitPattern::Regex(WORDS.into()), SplitDelimiterBehavior::Removed, true)?;
        inner.with_normalizer(Some(normalizers::Sequence::new(vec![NFC.into(), Lowercase.into()])))?;
        inner.with_pre_tokenizer(Some(Sequence::new(vec![words.into(), ByteLevel::new(false, false, false).into()])));
        Ok(Self { inner, start, end })
    }

    /// Ids for `text`, with nothing added. Unless `literal`, it may spell out the start and end tokens.
    pub fn encode(&self, text: &str, literal: bool) -> Result<Vec<u32>> {
        let plain = |text: &str| match self.inner.encode_fast(text, false) {
            Ok(encoding) => Ok(encoding.get_ids().to_vec()),
            Err(error) => Err(Error::setting("prompt", error)),
        };
        if literal {
            return plain(text);
        }
        let with_ends = |text: &str| Ok(text.split(END).map(plain).collect::<Result<Vec<_>>>()?.join(&self.end));
        Ok(text.to_ascii_lowercase().split(START).map(with_ends).collect::<Result<Vec<_>>>()?.join(&self.start))
    }
}
