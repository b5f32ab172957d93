//! The tokenizers of CLIP, T5 and Qwen3, from a model's own vocabulary or from the built-in one.

use std::io::{Read, read_to_string};

use flate2::read::GzDecoder;
use serde_json::Value;
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::models::unigram::Unigram;
use tokenizers::normalizers::{self, Lowercase, NFC, Strip};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{NormalizerWrapper, SplitDelimiterBehavior};

use super::Tokenizer;
use crate::error::{Error, Result};
use crate::weights::Vocabulary;

/// `assets/vocabularies/README.md` gives their layouts.
static CLIP: &[u8] = include_bytes!("../../assets/vocabularies/clip.txt.gz");
static T5: &[u8] = include_bytes!("../../assets/vocabularies/t5.json.gz");
static QWEN: &[u8] = include_bytes!("../../assets/vocabularies/qwen3.bin.gz");

const CLIP_SPECIALS: [&str; 2] = ["<|startoftext|>", "<|endoftext|>"];
const CLIP_WORDS: &str = r"'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+";
const END_OF_WORD: &str = "</w>";

/// The first two begin and end a turn, and the third pads.
const QWEN_SPECIALS: [(&str, u32); 5] = [
    ("<|im_start|>", 151_644),
    ("<|im_end|>", 151_645),
    ("<|endoftext|>", 151_643),
    ("<think>", 151_667),
    ("</think>", 151_668),
];
const QWEN_WORDS: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

type Built<T> = tokenizers::Result<T>;

fn blaming(label: &str, build: impl FnOnce() -> Built<Tokenizer>) -> Result<Tokenizer> {
    build().map_err(|error| Error::model(label, format!("its tokenizer's vocabulary is damaged: {error}")))
}

impl Tokenizer {
    /// Radford et al. 2021. `label` names the file that `own` came from.
    pub fn clip(label: &str, own: Option<&Vocabulary>) -> Result<Self> {
        blaming(label, || {
            let (tokens, merges) = own.map_or_else(clip_pairs, own_pairs)?;
            let [start, end] =
                CLIP_SPECIALS.map(|name| tokens.get(name).copied().ok_or("it has no start and end tokens"));
            let (start, end) = (start?, end?);
            let model = BPE::builder().vocab_and_merges(tokens, merges).end_of_word_suffix(END_OF_WORD.into());
            let inner = byte_pairs(model, vec![NFC.into(), Lowercase.into()], CLIP_WORDS)?;
            Ok(Self {
                inner,
                specials: CLIP_SPECIALS.map(String::from).into_iter().zip([start, end]).collect(),
                start,
                end,
            })
        })
    }

    pub fn qwen(label: &str, own: Option<&Vocabulary>) -> Result<Self> {
        blaming(label, || {
            let (tokens, merges) = own.map_or_else(qwen_pairs, own_pairs)?;
            let specials =
                QWEN_SPECIALS.map(|(name, usual)| (name.to_owned(), tokens.get(name).copied().unwrap_or(usual)));
            let inner = byte_pairs(BPE::builder().vocab_and_merges(tokens, merges), vec![NFC.into()], QWEN_WORDS)?;
            Ok(Self { inner, start: specials[0].1, end: specials[1].1, specials: specials.into() })
        })
    }

    /// SentencePiece's unigram model (Kudo 2018). T5 has no start token.
    pub fn t5(label: &str, own: Option<&Vocabulary>) -> Result<Self> {
        blaming(label, || {
            let mut json: Value = match own {
                Some(Vocabulary::Json(text)) => text.parse()?,
                _ => read_to_string(GzDecoder::new(T5))?.parse()?,
            };
            let fields = json.as_object_mut().ok_or("it is not a JSON object")?;
            fields.retain(|key, _| ["model", "normalizer", "pre_tokenizer"].contains(&key.as_str()));
            let mut inner: tokenizers::Tokenizer = json.to_string().parse()?;
            if let Some(Vocabulary::Listed { tokens, scores, .. }) = own {
                inner.with_model(Unigram::from(
                    tokens.iter().cloned().zip(scores.iter().copied()).collect(),
                    Some(2),
                    false,
                )?);
            }
            // SentencePiece drops the spaces around a text, and its `tokenizer.json` does not.
            let steps = inner.get_normalizer().cloned().into_iter().chain([Strip::new(true, true).into()]);
            inner.with_normalizer(Some(normalizers::Sequence::new(steps.collect())))?;
            let end = inner.token_to_id("</s>").ok_or("it has no end token")?;
            Ok(Self { inner, specials: vec![("</s>".into(), end)], start: end, end })
        })
    }
}

fn byte_pairs(
    model: tokenizers::models::bpe::BpeBuilder,
    steps: Vec<NormalizerWrapper>,
    words: &str,
) -> Built<tokenizers::Tokenizer> {
    // The cache is thread-local, and would outlive the engine.
    let mut tokenizer = tokenizers::Tokenizer::new(model.cache_capacity(0).build()?);
    let words = Split::new(SplitPattern::Regex(words.into()), SplitDelimiterBehavior::Removed, true)?;
    tokenizer.with_normalizer(Some(normalizers::Sequence::new(steps)))?;
    tokenizer.with_pre_tokenizer(Some(Sequence::new(vec![words.into(), ByteLevel::new(false, false, false).into()])));
    Ok(tokenizer)
}

fn pairs<'a>(lines: impl Iterator<Item = &'a str>) -> Merges {
    let lines = lines.filter(|line| !line.starts_with("#version"));
    lines.filter_map(|line| line.split_once(' ')).map(|(left, right)| (left.into(), right.into())).collect()
}

fn own_pairs(vocabulary: &Vocabulary) -> Built<(Vocab, Merges)> {
    Ok(match vocabulary {
        Vocabulary::Files { tokens, merges } => (serde_json::from_str(tokens)?, pairs(merges.lines())),
        Vocabulary::Listed { tokens, merges, .. } => {
            (tokens.iter().cloned().zip(0..).collect(), pairs(merges.iter().map(String::as_str)))
        }
        Vocabulary::Json(text) => {
            let json: Value = text.parse()?;
            let mut tokens: Vocab = serde_json::from_value(json["model"]["vocab"].clone())?;
            let added = json["added_tokens"].as_array().into_iter().flatten();
            tokens.extend(
                added.filter_map(|token| Some((token["content"].as_str()?.into(), token["id"].as_u64()? as u32))),
            );
            // Newer files have each merge as a list, and older ones as a line.
            let merges = &json["model"]["merges"];
            let lines = || pairs(merges.as_array().into_iter().flatten().filter_map(Value::as_str));
            (tokens, serde_json::from_value(merges.clone()).unwrap_or_else(|_| lines()))
        }
    })
}

/// The character that stands for each byte: itself if it is printable, and otherwise the next from U+0100.
fn byte_symbols() -> [char; 256] {
    let mut spare = '\u{100}'..;
    std::array::from_fn(|byte| match byte as u8 {
        byte @ (b'!'..=b'~' | 0xA1..=0xAC | 0xAE..) => char::from(byte),
        _ => spare.next().unwrap_or_default(),
    })
}

fn clip_pairs() -> Built<(Vocab, Merges)> {
    let (merges, mut bytes) = (pairs(read_to_string(GzDecoder::new(CLIP))?.lines()), byte_symbols());
    bytes.sort_unstable();
    let symbols = ["", END_OF_WORD].into_iter().flat_map(|end| bytes.map(|c| format!("{c}{end}")));
    let tokens = symbols.chain(merges.iter().map(|(left, right)| format!("{left}{right}")));
    Ok((tokens.chain(CLIP_SPECIALS.map(String::from)).zip(0..).collect(), merges))
}

/// The table ranks whole tokens, so every way of joining two tokens into a third is a merge of that one's rank.
fn qwen_pairs() -> Built<(Vocab, Merges)> {
    let (mut table, symbols, mut ranked) = (Vec::new(), byte_symbols(), Vec::<String>::new());
    GzDecoder::new(QWEN).read_to_end(&mut table)?;
    let mut rest = &table[..];
    while let Some(token) = rest.split_off_first().and_then(|&len| rest.split_off(..usize::from(len))) {
        ranked.push(token.iter().map(|&byte| symbols[usize::from(byte)]).collect());
    }
    let tokens: Vocab = ranked.iter().cloned().zip(0..).collect();
    let splits = ranked.iter().flat_map(|token| token.char_indices().skip(1).map(|(at, _)| token.split_at(at)));
    let merges = splits.filter(|(left, right)| tokens.contains_key(*left) && tokens.contains_key(*right));
    let merges = merges.map(|(left, right)| (left.into(), right.into())).collect();
    Ok((tokens, merges))
}
