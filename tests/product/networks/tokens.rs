//! Token ids for the tiny models, without the engine's tokenizer.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Error, Result};
use lzma_rust2::LzmaReader;
use rushlight::candle_core::{Device, Tensor};
use serde_json::Value;
use tokenizers::models::bpe::BPE;
use tokenizers::{Model, Tokenizer};

use crate::support::{data, demo_folder};

const CLIP_START: u32 = 844;
pub const CLIP_END: u32 = 845;
pub const QWEN_PAD: u32 = 151_643;

pub struct Prompt {
    text: &'static str,
    /// The text in lowercase, with spaces where CLIP's pre-tokenizer splits it.
    clip_words: &'static str,
}

/// The prompts of `tools/fixtures/tiny.py`.
pub const FOX: Prompt = Prompt {
    text: "A red fox asleep in 2 feet of snow, hunter's photograph",
    clip_words: "a red fox asleep in 2 feet of snow , hunter 's photograph",
};
pub const NEGATIVE: Prompt = Prompt {
    text: "cartoon",
    clip_words: "cartoon",
};

/// `[1, len]`.
pub fn padded(mut ids: Vec<u32>, len: usize, pad: u32) -> Result<Tensor> {
    assert!(ids.len() <= len);
    ids.resize(len, pad);
    Ok(Tensor::from_vec(ids, (1, len), &Device::Cpu)?)
}

impl Prompt {
    /// In the demo model's vocabulary, from the start token to the end token.
    pub fn clip_ids(&self) -> Result<Vec<u32>> {
        let vocab = demo_folder().join("tokenizer/vocab.json");
        let merges = demo_folder().join("tokenizer/merges.txt");
        let bpe = BPE::from_file(&vocab.to_string_lossy(), &merges.to_string_lossy())
            .end_of_word_suffix("</w>".into())
            .build()
            .map_err(Error::msg)?;
        let mut ids = vec![CLIP_START];
        for word in self.clip_words.split(' ') {
            let tokens = bpe.tokenize(word).map_err(Error::msg)?;
            ids.extend(tokens.iter().map(|token| token.id));
        }
        ids.push(CLIP_END);
        Ok(ids)
    }

    /// With the end token.
    pub fn t5_ids(&self) -> Result<Vec<u32>> {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("assets/vocabularies/t5.json.lzma");
        let mut json = Vec::new();
        LzmaReader::new_mem_limit(File::open(path)?, u32::MAX, None)?.read_to_end(&mut json)?;
        let tokenizer = Tokenizer::from_bytes(json).map_err(Error::msg)?;
        let encoding = tokenizer.encode(self.text, true).map_err(Error::msg)?;
        Ok(encoding.get_ids().to_vec())
    }

    /// In Qwen's chat template, as recorded from transformers.
    pub fn qwen_chat_ids(&self) -> Result<Vec<u32>> {
        let recorded: Value = std::fs::read_to_string(data("sampling/tokens.json"))?.parse()?;
        let prefix = format!("<|im_start|>user\n{}", self.text);
        for case in recorded["qwen3"].as_array().unwrap() {
            if case["text"].as_str().unwrap().starts_with(&prefix) {
                return Ok(serde_json::from_value(case["ids"].clone())?);
            }
        }
        anyhow::bail!("no ids are recorded for {:?}", self.text)
    }
}
