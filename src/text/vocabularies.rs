//! The tokenizers of CLIP, T5 and Qwen3, from a model's vocabulary or from the built-in one.

use std::io::{self, Read, read_to_string};

use lzma_rust2::LzmaReader;
use serde::Deserialize;
use serde_json::Value;
use tokenizers::models::bpe::{BPE, BpeBuilder, Merges, Vocab};
use tokenizers::models::unigram::Unigram;
use tokenizers::normalizers::replace::{Replace, ReplacePattern};
use tokenizers::normalizers::{self, Lowercase, NFC, NFKC, NormalizerWrapper, Strip};
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{
    DecoderWrapper, PostProcessorWrapper, PreTokenizedString, PreTokenizer, SplitDelimiterBehavior,
    TokenizerImpl,
};

use super::tokenizer::{Encode, SpecialToken, Tokenizer};
use crate::error::{Error, Result};
use crate::weights::Vocabulary;

// `assets/vocabularies/README.md` describes their formats.
static CLIP_MERGES: &[u8] = include_bytes!("../../assets/vocabularies/clip.txt.lzma");
static T5_JSON: &[u8] = include_bytes!("../../assets/vocabularies/t5.json.lzma");
static QWEN_TOKENS: &[u8] = include_bytes!("../../assets/vocabularies/qwen3.bin.lzma");

const CLIP_START: &str = "<|startoftext|>";
const CLIP_END: &str = "<|endoftext|>";
const CLIP_END_OF_WORD: &str = "</w>";
const CLIP_PATTERN: &str = r"'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+";

const T5_END: &str = "</s>";
const T5_UNKNOWN: &str = "<unk>";

/// With their ids in the built-in vocabulary. The first two start and end a chat message, and the
/// third is the padding.
const QWEN_SPECIAL_TOKENS: [(&str, u32); 7] = [
    ("<|im_start|>", 151_644),
    ("<|im_end|>", 151_645),
    ("<|endoftext|>", 151_643),
    ("<think>", 151_667),
    ("</think>", 151_668),
    ("<|vision_start|>", 151_652),
    ("<|vision_end|>", 151_653),
];
const QWEN_PATTERN: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

/// In each constructor, `label` names the file that `vocabulary` came from. Without a `vocabulary`,
/// the built-in one is used.
impl Tokenizer {
    /// CLIP's byte-level BPE (Radford et al. 2021).
    pub fn clip(label: &str, vocabulary: Option<&Vocabulary>) -> Result<Self> {
        build_clip(vocabulary).map_err(|error| vocabulary_error(label, error))
    }

    /// Qwen3's byte-level BPE.
    pub fn qwen(label: &str, vocabulary: Option<&Vocabulary>) -> Result<Self> {
        build_qwen(vocabulary).map_err(|error| vocabulary_error(label, error))
    }

    /// SentencePiece's unigram model (Kudo 2018). T5 has no start token.
    ///
    /// UMT5's own tokenizer leaves a text as it is, and Wan folds wide forms and white space first.
    pub fn t5(label: &str, vocabulary: Option<&Vocabulary>, is_umt5: bool) -> Result<Self> {
        build_t5(vocabulary, is_umt5).map_err(|error| vocabulary_error(label, error))
    }
}

fn vocabulary_error(label: &str, error: tokenizers::Error) -> Error {
    let problem = format!("its tokenizer's vocabulary is damaged: {error}");
    Error::model(label, problem)
}

fn build_clip(vocabulary: Option<&Vocabulary>) -> tokenizers::Result<Tokenizer> {
    let (vocab, merges) = match vocabulary {
        Some(vocabulary) => parse_bpe(vocabulary)?,
        None => builtin_clip_bpe()?,
    };
    let start = *vocab.get(CLIP_START).ok_or("it has no start token")?;
    let end = *vocab.get(CLIP_END).ok_or("it has no end token")?;
    let model = BPE::builder()
        .vocab_and_merges(vocab, merges)
        .end_of_word_suffix(CLIP_END_OF_WORD.into());
    Ok(Tokenizer {
        encode: byte_level_bpe(model, vec![NFC.into(), Lowercase.into()], CLIP_PATTERN)?,
        special_tokens: vec![
            SpecialToken::new(CLIP_START, start),
            SpecialToken::new(CLIP_END, end),
        ],
        start,
        end,
    })
}

fn build_qwen(vocabulary: Option<&Vocabulary>) -> tokenizers::Result<Tokenizer> {
    let (vocab, merges) = match vocabulary {
        Some(vocabulary) => parse_bpe(vocabulary)?,
        None => builtin_qwen_bpe()?,
    };
    let mut special_tokens = Vec::new();
    for (text, default_id) in QWEN_SPECIAL_TOKENS {
        let id = vocab.get(text).copied().unwrap_or(default_id);
        special_tokens.push(SpecialToken::new(text, id));
    }
    let model = BPE::builder().vocab_and_merges(vocab, merges);
    Ok(Tokenizer {
        encode: byte_level_bpe(model, vec![NFC.into()], QWEN_PATTERN)?,
        start: special_tokens[0].id,
        end: special_tokens[1].id,
        special_tokens,
    })
}

fn unpack(asset: &[u8]) -> io::Result<impl Read> {
    LzmaReader::new_mem_limit(asset, u32::MAX, None)
}

fn build_t5(vocabulary: Option<&Vocabulary>, is_umt5: bool) -> tokenizers::Result<Tokenizer> {
    let mut json: Value = match vocabulary {
        Some(Vocabulary::Json(text)) => text.parse()?,
        _ => read_to_string(unpack(T5_JSON)?)?.parse()?,
    };
    let fields = json.as_object_mut().ok_or("it is not a JSON object")?;
    fields.retain(|key, _| ["model", "normalizer", "pre_tokenizer"].contains(&key.as_str()));
    let mut inner: tokenizers::Tokenizer = json.to_string().parse()?;
    if let Some(Vocabulary::Gguf { tokens, scores, .. }) = vocabulary {
        let vocab = tokens.iter().cloned().zip(scores.iter().copied()).collect();
        let unknown = tokens.iter().position(|token| token == T5_UNKNOWN);
        inner.with_model(Unigram::from(vocab, unknown.or(Some(2)), false)?);
    }
    // SentencePiece strips the spaces around a text, but its `tokenizer.json` does not.
    let mut normalizers = Vec::from_iter(inner.get_normalizer().cloned());
    if is_umt5 {
        let spaces = Replace::new(ReplacePattern::Regex(r"\s+".into()), " ")?;
        normalizers.extend([NFKC.into(), spaces.into()]);
    }
    normalizers.push(Strip::new(true, true).into());
    inner.with_normalizer(Some(normalizers::Sequence::new(normalizers)))?;
    let end = inner.token_to_id(T5_END).ok_or("it has no end token")?;
    Ok(Tokenizer {
        encode: Box::new(move |text| inner.encode_fast(text, false)),
        special_tokens: vec![SpecialToken::new(T5_END, end)],
        start: end,
        end,
    })
}

/// Splits a text into words, and spells each byte with one character. The `tokenizers` crate's own
/// `ByteLevel` compiles a regex into a static, which would leak whenever a host unloads the library.
struct ByteLevelWords {
    split: Split,
    alphabet: [char; 256],
}

impl PreTokenizer for ByteLevelWords {
    fn pre_tokenize(&self, text: &mut PreTokenizedString) -> tokenizers::Result<()> {
        self.split.pre_tokenize(text)?;
        text.normalize(|word| {
            let original = word.get().to_owned();
            // Each byte after a character's first adds a character.
            let spell = |(index, byte): (usize, u8)| {
                let is_added = !original.is_char_boundary(index);
                (self.alphabet[usize::from(byte)], isize::from(is_added))
            };
            word.transform(original.bytes().enumerate().map(spell), 0);
            Ok(())
        })
    }
}

/// `pattern` matches the words that BPE is applied to.
fn byte_level_bpe(
    model: BpeBuilder,
    normalizers: Vec<NormalizerWrapper>,
    pattern: &str,
) -> tokenizers::Result<Encode> {
    // The cache is thread-local, and would outlive the engine.
    let mut tokenizer: TokenizerImpl<
        _,
        NormalizerWrapper,
        ByteLevelWords,
        PostProcessorWrapper,
        DecoderWrapper,
    > = TokenizerImpl::new(model.cache_capacity(0).build()?);
    let pattern = SplitPattern::Regex(pattern.into());
    let invert = true; // Keep the matches, and remove the text between them.
    let split = Split::new(pattern, SplitDelimiterBehavior::Removed, invert)?;
    let alphabet = bytes_to_unicode();
    tokenizer.with_normalizer(Some(normalizers::Sequence::new(normalizers)))?;
    tokenizer.with_pre_tokenizer(Some(ByteLevelWords { split, alphabet }));
    Ok(Box::new(move |text| tokenizer.encode_fast(text, false)))
}

/// Parses the lines of a `merges.txt`.
fn parse_merges<'a>(lines: impl Iterator<Item = &'a str>) -> Merges {
    lines
        .filter(|line| !line.starts_with("#version"))
        .filter_map(|line| line.split_once(' '))
        .map(|(left, right)| (left.into(), right.into()))
        .collect()
}

fn number_tokens(tokens: impl IntoIterator<Item = String>) -> Vocab {
    tokens.into_iter().zip(0..).collect()
}

fn parse_bpe(vocabulary: &Vocabulary) -> tokenizers::Result<(Vocab, Merges)> {
    match vocabulary {
        Vocabulary::Files { tokens, merges } => {
            Ok((serde_json::from_str(tokens)?, parse_merges(merges.lines())))
        }
        Vocabulary::Gguf { tokens, merges, .. } => {
            let merges = parse_merges(merges.iter().map(String::as_str));
            Ok((number_tokens(tokens.iter().cloned()), merges))
        }
        Vocabulary::Json(text) => parse_tokenizer_json(text),
    }
}

fn parse_tokenizer_json(text: &str) -> tokenizers::Result<(Vocab, Merges)> {
    let json: Value = text.parse()?;
    let mut vocab = Vocab::deserialize(&json["model"]["vocab"])?;
    for token in elements(&json["added_tokens"]) {
        if let Some(content) = token["content"].as_str()
            && let Some(id) = token["id"].as_u64()
        {
            vocab.insert(content.into(), id as u32);
        }
    }
    // Newer files have each merge as a pair, and older ones as a line.
    let merges = &json["model"]["merges"];
    let merges = match Merges::deserialize(merges) {
        Ok(pairs) => pairs,
        Err(_) => parse_merges(elements(merges).filter_map(Value::as_str)),
    };
    Ok((vocab, merges))
}

/// Empty if `array` is not an array.
fn elements(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}

/// GPT-2's `bytes_to_unicode`: a printable byte is itself, and the others count up from U+0100.
fn bytes_to_unicode() -> [char; 256] {
    let mut substitutes = '\u{100}'..;
    std::array::from_fn(|byte| match byte as u8 {
        byte @ (b'!'..=b'~' | 0xA1..=0xAC | 0xAE..) => char::from(byte),
        _ => substitutes.next().unwrap_or_default(),
    })
}

/// CLIP's vocabulary follows from its merges.
fn builtin_clip_bpe() -> tokenizers::Result<(Vocab, Merges)> {
    let merges = parse_merges(read_to_string(unpack(CLIP_MERGES)?)?.lines());
    let mut alphabet = bytes_to_unicode();
    alphabet.sort_unstable();
    let mut tokens = Vec::new();
    tokens.extend(alphabet.map(String::from));
    tokens.extend(alphabet.map(|c| format!("{c}{CLIP_END_OF_WORD}")));
    tokens.extend(merges.iter().map(|(left, right)| format!("{left}{right}")));
    tokens.push(CLIP_START.into());
    tokens.push(CLIP_END.into());
    Ok((number_tokens(tokens), merges))
}

/// The table ranks whole tokens, so every way of joining two tokens into a third is a merge with
/// the third's rank.
fn builtin_qwen_bpe() -> tokenizers::Result<(Vocab, Merges)> {
    let mut table = Vec::new();
    unpack(QWEN_TOKENS)?.read_to_end(&mut table)?;
    let alphabet = bytes_to_unicode();
    let mut tokens: Vec<String> = Vec::new();
    let mut rest = &table[..];
    while let Some(&len) = rest.split_off_first()
        && let Some(bytes) = rest.split_off(..usize::from(len))
    {
        let token = bytes.iter().map(|&byte| alphabet[usize::from(byte)]);
        tokens.push(token.collect());
    }
    let vocab = number_tokens(tokens.iter().cloned());
    let mut merges = Merges::new();
    for token in &tokens {
        for (index, _) in token.char_indices().skip(1) {
            let (left, right) = token.split_at(index);
            if vocab.contains_key(left) && vocab.contains_key(right) {
                merges.push((left.into(), right.into()));
            }
        }
    }
    Ok((vocab, merges))
}
