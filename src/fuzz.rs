//! libFuzzer's entry point, which `.ci/fuzz` builds. `RUSHLIGHT_FUZZ` names the parser.
#![allow(unsafe_code, reason = "libFuzzer's C interface")]

use std::sync::LazyLock;

use image::DynamicImage;

use crate::nvigi::ModelCard;
use crate::picture;
use crate::text::{
    ClipChunker, EmbeddingReferences, Prompt, ScheduledText, Step, Syntax, Tokenizer, check_syntax,
    take_loras,
};
use crate::weights::{Bytes, read_file};

#[unsafe(export_name = "LLVMFuzzerTestOneInput")]
unsafe extern "C" fn test_one_input(data: *const u8, len: usize) -> i32 {
    static PARSER: LazyLock<String> = LazyLock::new(|| std::env::var("RUSHLIGHT_FUZZ").unwrap());
    // SAFETY: libFuzzer passes that many bytes, and never null.
    let data = unsafe { std::slice::from_raw_parts(data, len) };
    match PARSER.as_str() {
        "gguf" => gguf(data),
        "prompts" => prompt(&String::from_utf8_lossy(data)),
        "cards" => card(&String::from_utf8_lossy(data)),
        "settings" => png_settings(data),
        other => panic!("there is no parser {other}"),
    }
    0
}

/// Every tensor of a file that is accepted can be read whole.
fn gguf(data: &[u8]) {
    let Ok(file) = read_file("fuzz.gguf", &Bytes::from_buffer(data.to_vec())) else {
        return;
    };
    for weight in file.tensors.values() {
        if weight.byte_len() > 0 {
            assert_eq!(weight.to_vec().unwrap().len(), weight.count());
        }
    }
}

/// A step's text only ever loses characters, and each of its tokens has a weight.
fn prompt(text: &str) {
    static TOKENIZER: LazyLock<Tokenizer> = LazyLock::new(|| Tokenizer::clip("", None).unwrap());
    let _ = check_syntax(text);
    let Ok((text, _)) = take_loras(text) else {
        return;
    };
    let text = EmbeddingReferences::of(&text).text;
    let Ok(scheduled) = ScheduledText::parse(&text) else {
        return;
    };
    let step_text = scheduled.at(Step {
        index: text.len() % 3,
        count: 3,
        first_pass_count: text.len().is_multiple_of(2).then_some(2),
    });
    let mut original = text.chars();
    assert!(step_text.chars().all(|c| original.any(|other| other == c)));
    let chunker = ClipChunker {
        tokenizer: &TOKENIZER,
        pad: 0,
        syntax: Syntax::WeightsAndBreak,
        inversions: &[],
    };
    let prompt = Prompt {
        text: step_text,
        literal: false,
        clip_skip: 1,
        negative: false,
        inversions: Vec::new(),
        images: Vec::new(),
    };
    for chunk in chunker.split(&prompt).unwrap_or_default() {
        assert_eq!(chunk.ids.len(), chunk.weights.len());
    }
}

fn card(text: &str) {
    if let Ok(card) = ModelCard::parse(text, vec!["/no/such/folder".into()]) {
        card.flags();
        let _ = card.builder();
    }
}

/// The input is read as a PNG, and is also written as settings, which must come back.
fn png_settings(data: &[u8]) {
    let _ = picture::read_parameters(std::io::Cursor::new(with_checksums(data.to_vec())));

    let text = String::from_utf8_lossy(data).replace('\0', " ");
    if let Ok(parameters) = text.parse::<crate::Parameters>() {
        assert!(!parameters.options().is_empty());
    }
    let mut png = Vec::new();
    picture::encode_png(&DynamicImage::new_rgb8(1, 1), Some(&text), &mut png).unwrap();
    let found = picture::read_parameters(std::io::Cursor::new(png)).unwrap();
    assert_eq!(found, Some(text));
}

/// Mends each chunk's CRC, which would otherwise stop nearly every mutation.
fn with_checksums(mut png: Vec<u8>) -> Vec<u8> {
    let mut start = 8;
    while let Some(len) = png.get(start..).and_then(<[u8]>::first_chunk) {
        let end = start + 8 + u32::from_be_bytes(*len) as usize;
        if end + 4 > png.len() {
            break;
        }
        let mut crc = flate2::Crc::new();
        crc.update(&png[start + 4..end]);
        png[end..end + 4].copy_from_slice(&crc.sum().to_be_bytes());
        start = end + 4;
    }
    png
}
