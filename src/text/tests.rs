//! Prompts against stable-diffusion.cpp's results, and token ids against Hugging Face's.

use serde_json::{Value, json};

use super::chunks::{Chunk, ClipChunker, apply_weights, qwen_chat_chunk, t5_chunks};
use super::prompt::{Prompt, Segment, Syntax, parse};
use super::schedule::{ScheduledText, Step};
use super::tags::{EmbeddingReferences, check_syntax, take_loras};
use super::tokenizer::Tokenizer;
use crate::error::Result;
use crate::golden::{self, TIGHT_TOLERANCE, assert_close, integer, list, number, numbers};
use crate::ops::Array;
use crate::weights::Vocabulary;

fn prompt(text: &str) -> Prompt {
    Prompt {
        text: text.into(),
        literal: false,
        clip_skip: 1,
        negative: false,
        inversions: Vec::new(),
        images: Vec::new(),
    }
}

fn literal_prompt(text: &str) -> Prompt {
    Prompt {
        literal: true,
        ..prompt(text)
    }
}

fn text_of(case: &Value) -> &str {
    case["text"].as_str().unwrap()
}

fn clip_chunks(tokenizer: &Tokenizer, prompt: &Prompt, pad: u32) -> Result<Vec<Chunk>> {
    let chunker = ClipChunker {
        tokenizer,
        pad,
        syntax: Syntax::WeightsAndBreak,
        inversions: &[],
    };
    chunker.split(prompt)
}

/// As the golden data writes a segment.
fn text_and_weight(segment: &Segment) -> (&str, f32) {
    match segment {
        Segment::Text { text, weight } => (text, *weight),
        Segment::Break => ("BREAK", -1.0),
    }
}

fn letters(text: &str) -> String {
    text.chars().filter(|c| c.is_alphabetic()).collect()
}

fn floats(value: &Value) -> Vec<f32> {
    numbers(value).iter().map(|&number| number as f32).collect()
}

#[test]
fn weights_are_parsed_as_in_the_reference() {
    for case in list(&golden::load("prompts")["parse"]) {
        // AUTOMATIC1111 allows spaces around a weight, where stable-diffusion.cpp reads text.
        if ["(a: 1.3)", "(a:1.3 )"].contains(&text_of(case)) {
            assert_eq!(parse(text_of(case), true), parse("(a:1.3)", true));
            continue;
        }
        let expected: Vec<_> = list(case.get("want").unwrap_or(&case["sdcpp"]))
            .iter()
            .filter(|segment| segment[0] != "")
            .collect();
        let segments = parse(text_of(case), true);
        assert_eq!(segments.len(), expected.len(), "{segments:?} for {case}");
        for (segment, expected) in segments.iter().zip(expected) {
            let (text, weight) = text_and_weight(segment);
            let error = (f64::from(weight) - number(&expected[1])).abs();
            assert_eq!(expected[0], text, "{case}");
            assert!(error < TIGHT_TOLERANCE, "{segment:?} in {case}");
        }
    }
}

#[test]
fn any_text_parses_and_keeps_its_letters() {
    let pieces = [
        "(", ")", "[", "]", "\\", ":", "1", ".", "-", ":1.5)", " ", "é", "猫", "a", "BREAK",
    ];
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..5000 {
        let text: String = (0..rng.usize(..20))
            .map(|_| pieces[rng.usize(..pieces.len())])
            .collect();
        let mut parsed = String::new();
        for segment in parse(&text, true) {
            let (text, _) = text_and_weight(&segment);
            parsed.push_str(text);
        }
        assert_eq!(letters(&parsed), letters(&text));
    }
}

#[test]
fn clip_ids_are_hugging_faces() -> Result<()> {
    let tokenizer = Tokenizer::clip("", None)?;
    for case in list(&golden::load("prompts")["clip_ids"]) {
        let ids = tokenizer.encode(text_of(case), false)?;
        assert_close(&ids, &case["hf"], 0.0, case);
    }
    Ok(())
}

#[test]
fn long_prompts_are_split_into_chunks() -> Result<()> {
    let tokenizer = Tokenizer::clip("", None)?;
    for case in list(&golden::load("prompts")["chunks"]) {
        let pad = integer(&case["pad"]) as u32;
        let mut ids = Vec::new();
        let mut weights = Vec::new();
        for chunk in clip_chunks(&tokenizer, &prompt(text_of(case)), pad)? {
            ids.extend(chunk.ids);
            weights.extend(chunk.weights);
        }
        assert_close(&ids, &case["ids"], 0.0, case);
        assert_close(&weights, &case["weights"], TIGHT_TOLERANCE, case);
    }
    Ok(())
}

#[test]
fn a_literal_prompt_has_no_syntax_and_no_special_tokens() -> Result<()> {
    let tokenizer = Tokenizer::clip("", None)?;
    let chunks = clip_chunks(&tokenizer, &literal_prompt("(a:3) BREAK <|endoftext|>"), 0)?;
    assert_eq!(chunks.len(), 1);
    assert!(chunks[0].weights.iter().all(|&weight| weight == 1.0));
    assert_eq!(chunks[0].ids.iter().filter(|&&id| id == 49407).count(), 1);
    Ok(())
}

#[test]
fn weighting_keeps_the_mean() {
    for case in list(&golden::load("prompts")["apply_weights"]) {
        let hidden = Array::new(&[4, 3], floats(&case["hidden"]));
        let weighted = apply_weights(hidden, &floats(&case["weights"]));
        assert_close(&weighted.data, &case["out"], TIGHT_TOLERANCE, case);
    }
}

#[test]
fn t5_ids_are_those_of_the_public_tokenizer() -> Result<()> {
    let tokenizer = Tokenizer::t5("", None, false)?;
    for case in list(&golden::load("tokens")["t5"]) {
        let chunks = t5_chunks(&tokenizer, &literal_prompt(text_of(case)), 256)?;
        let ids = chunks[0].ids.iter().copied();
        let unpadded: Vec<_> = ids.take_while(|&id| id != 0).collect();
        assert_close(&unpadded, &case["ids"], 0.0, case);
    }
    Ok(())
}

#[test]
fn qwen3_ids_are_those_of_the_public_tokenizer() -> Result<()> {
    let tokenizer = Tokenizer::qwen("", None)?;
    for case in list(&golden::load("tokens")["qwen3"]) {
        let text = text_of(case);
        assert_close(&tokenizer.encode(text, false)?, &case["ids"], 0.0, case);
        if let Some(rest) = text.strip_prefix("<|im_start|>user\n")
            && let Some((message, _)) = rest.split_once("<|im_end|>")
        {
            let (chunk, unpadded_len) = qwen_chat_chunk(&tokenizer, &prompt(message), 512)?;
            assert_close(&chunk.ids[..unpadded_len], &case["ids"], 0.0, case);
            assert_eq!(chunk.ids[unpadded_len..], vec![151_643; 512 - unpadded_len]);
        }
    }
    Ok(())
}

fn listed_vocabulary(tokens: &str, merges: &[&str]) -> Vocabulary {
    Vocabulary::Gguf {
        tokens: tokens.split(' ').map(String::from).collect(),
        merges: merges.iter().map(ToString::to_string).collect(),
        scores: vec![-1.0; 4],
    }
}

#[test]
fn a_models_vocabulary_replaces_the_builtin_one() -> Result<()> {
    let qwen = Tokenizer::qwen("", Some(&listed_vocabulary("a b ab", &["a b"])))?;
    assert_eq!(qwen.encode("aba", false)?, [2, 0]);
    let t5 = Tokenizer::t5(
        "",
        Some(&listed_vocabulary("<pad> </s> <unk> ▁moss", &[])),
        false,
    )?;
    assert_eq!(t5.encode("moss", false)?, [3]);
    for merges in [json!(["a b"]), json!([["a", "b"]])] {
        let file = json!({
            "added_tokens": [{"id": 3, "content": "<|im_end|>"}],
            "model": {"vocab": {"a": 0, "b": 1, "ab": 2}, "merges": merges},
        });
        let qwen = Tokenizer::qwen("", Some(&Vocabulary::Json(file.to_string())))?;
        assert_eq!(qwen.encode("ab<|im_end|>", false)?, [2, 3]);
    }
    Ok(())
}

#[test]
fn lora_tags_are_removed_from_the_text() -> Result<()> {
    let (text, loras) = take_loras(
        "moss<lora:a b:0.5>, <b> <LyCo:c><Lora:d:0:-1><lora:e:unet=2> <3 <https://x.y>",
    )?;
    assert_eq!(text, "moss, <b>  <3 <https://x.y>");
    let fields = loras
        .iter()
        .map(|tag| (&*tag.name, tag.strength.text, tag.strength.denoiser));
    let expected = [
        ("a b", 0.5, 0.5),
        ("c", 1.0, 1.0),
        ("d", 0.0, -1.0),
        ("e", 1.0, 2.0),
    ];
    assert_eq!(Vec::from_iter(fields), expected);
    let (_, loras) = take_loras(r"<lora:C:\a\b.safetensors:0.5><lora:|high_noise|d:/c>")?;
    let fields = loras.iter().map(|tag| (&*tag.name, tag.strength.text));
    assert_eq!(
        Vec::from_iter(fields),
        [(r"C:\a\b.safetensors", 0.5), ("d:/c", 1.0)]
    );
    for text in [
        "<lora:a:0,5>",
        "<lora:a",
        "<lora:a:1:1:8>",
        "<lora:a:1:lbw=IN>",
        "<hypernet:a:1>",
    ] {
        assert!(take_loras(text).is_err(), "{text}");
    }
    Ok(())
}

#[test]
fn embedding_references_are_cut_down_to_their_names() {
    let references =
        EmbeddingReferences::of("(embedding:a/b.pt:1.2), Embedding:c. word-embedding:d");
    assert_eq!(references.names, ["a/b.pt", "c"]);
    assert_eq!(references.text, "(a/b.pt:1.2), c. word-embedding:d");
}

#[test]
fn syntax_that_is_not_carried_out_is_an_error() {
    for text in [
        "a cat AND a dog",
        "a {red|blue} wall",
        "a __colors/warm__ wall",
    ] {
        assert!(check_syntax(text).is_err(), "{text}");
    }
    assert!(check_syntax("cats and dogs, SAND, {{best}}, a | b, snake__case, ____").is_ok());
}

fn texts(text: &str, count: usize, first_pass_count: Option<usize>) -> Result<Vec<String>> {
    let scheduled = ScheduledText::parse(text)?;
    let step = |index| Step {
        index,
        count,
        first_pass_count,
    };
    Ok((0..count).map(|index| scheduled.at(step(index))).collect())
}

/// The expected texts follow the rules in AUTOMATIC1111's wiki.
#[test]
fn prompts_change_between_steps() -> Result<()> {
    for (text, expected) in [
        ("x [a:b:0.5]", ["x a", "x a", "x b", "x b"]),
        ("[a:b: 1 ]", ["a", "b", "b", "b"]),
        ("[a:b:1.0]", ["a"; 4]),
        ("x[a:3]", ["x", "x", "x", "xa"]),
        ("x[a::.25]", ["xa", "x", "x", "x"]),
        ("[a|b|]", ["a", "b", "", "a"]),
        ("[[a|b]:(c:1.2):3]", ["a", "b", "a", "(c:1.2)"]),
        (r"[a] [b: c] \[d|e\]", [r"[a] [b: c] \[d|e\]"; 4]),
    ] {
        assert_eq!(texts(text, 4, None)?, expected, "{text}");
    }
    assert_eq!(
        texts("[a:b:0.5][c:d:1.5][e:f:5]", 2, Some(4))?,
        ["bce", "bdf"]
    );
    assert!(texts("[a:b:c:0.5]", 4, None).is_err());
    assert!(texts("[a|b:0.5]", 4, None).is_err());
    Ok(())
}

#[test]
fn any_text_is_scheduled_or_refused_and_gains_nothing() {
    let pieces = [
        "(",
        ")",
        "[",
        "[",
        "]",
        "]",
        "\\",
        ":",
        "|",
        "2",
        ".5",
        "é",
        "embedding:",
        "<",
        ">",
    ];
    let mut rng = fastrand::Rng::with_seed(2);
    for _ in 0..20_000 {
        let text: String = (0..rng.usize(..16))
            .map(|_| pieces[rng.usize(..pieces.len())])
            .collect();
        assert!(EmbeddingReferences::of(&text).text.len() <= text.len());
        for step_text in texts(&text, 3, None).unwrap_or_default() {
            let mut original = text.chars();
            assert!(
                step_text.chars().all(|c| original.any(|other| other == c)),
                "{text}"
            );
        }
    }
}

#[test]
fn a_prompt_has_at_most_64_chunks() -> Result<()> {
    let tokenizer = Tokenizer::clip("", None)?;
    assert_eq!(
        clip_chunks(&tokenizer, &prompt(&"a BREAK ".repeat(64)), 0)?.len(),
        64
    );
    let error = clip_chunks(&tokenizer, &prompt(&"a BREAK ".repeat(65)), 0).unwrap_err();
    assert!(error.to_string().contains("64 chunks"), "{error}");
    Ok(())
}
