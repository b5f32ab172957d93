//! Prompts against stable-diffusion.cpp's results, and token ids against Hugging Face's.

use super::prompt::{Segment, parse};
use super::*;
use crate::error::Result;
use crate::golden::{self, FINE, assert_close, list, number, numbers, size};
use crate::ops::Array;
use crate::weights::Vocabulary;

fn prompt(text: &str, literal: bool) -> Prompt {
    Prompt { text: text.into(), literal, clip_skip: 1, negative: false, inversions: Vec::new() }
}

fn chunks(tokenizer: &Tokenizer, prompt: &Prompt, pad: u32) -> Result<Vec<Chunk>> {
    ClipChunks { tokenizer, pad, breaks: true, learnt: &[] }.cut(prompt)
}

#[test]
fn weights_are_parsed_as_in_the_reference() {
    for case in list(&golden::load("prompts")["parse"]) {
        let expected: Vec<_> = list(case.get("want").unwrap_or(&case["sdcpp"])).iter().filter(|s| s[0] != "").collect();
        let found = parse(case["text"].as_str().unwrap(), true);
        assert_eq!(found.len(), expected.len(), "{found:?} for {case}");
        for (found, expected) in found.iter().zip(expected) {
            let (text, weight) =
                if let Segment::Text(text, weight) = found { (&**text, *weight) } else { ("BREAK", -1.0) };
            assert!(
                expected[0] == text && (f64::from(weight) - number(&expected[1])).abs() < FINE,
                "{found:?} in {case}"
            );
        }
    }
}

#[test]
fn any_text_parses_and_keeps_its_letters() {
    let pieces = ["(", ")", "[", "]", "\\", ":", "1", ".", "-", ":1.5)", " ", "é", "猫", "a", "BREAK"];
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..5000 {
        let text: String = (0..rng.usize(..20)).map(|_| pieces[rng.usize(..pieces.len())]).collect();
        let spell = |segment| if let Segment::Text(text, _) = segment { text } else { "BREAK".to_owned() };
        let letters = |text: &str| text.chars().filter(|c| c.is_alphabetic()).collect::<String>();
        assert_eq!(letters(&parse(&text, true).into_iter().map(spell).collect::<String>()), letters(&text));
    }
}

#[test]
fn token_ids_are_hugging_faces() -> Result<()> {
    let tokenizer = Tokenizer::clip("", None)?;
    for case in list(&golden::load("prompts")["clip_ids"]) {
        assert_close(&tokenizer.encode(case["text"].as_str().unwrap(), false)?, &case["hf"], 0.0, case);
    }
    Ok(())
}

#[test]
fn long_prompts_are_cut_into_chunks() -> Result<()> {
    let tokenizer = Tokenizer::clip("", None)?;
    for case in list(&golden::load("prompts")["chunks"]) {
        let chunks = chunks(&tokenizer, &prompt(case["text"].as_str().unwrap(), false), size(&case["pad"]) as u32)?;
        assert_close(&chunks.iter().flat_map(|c| c.ids.clone()).collect::<Vec<_>>(), &case["ids"], 0.0, case);
        assert_close(&chunks.iter().flat_map(|c| c.weights.clone()).collect::<Vec<_>>(), &case["weights"], FINE, case);
    }
    Ok(())
}

#[test]
fn a_literal_prompt_has_no_syntax_and_no_special_tokens() -> Result<()> {
    let chunks = chunks(&Tokenizer::clip("", None)?, &prompt("(a:3) BREAK <|endoftext|>", true), 0)?;
    assert_eq!(chunks.len(), 1);
    assert!(chunks[0].weights.iter().all(|&weight| weight == 1.0));
    assert_eq!(chunks[0].ids.iter().filter(|&&id| id == 49407).count(), 1);
    Ok(())
}

#[test]
fn weighting_keeps_the_mean() {
    let floats = |value: &serde_json::Value| numbers(value).into_iter().map(|number| number as f32).collect::<Vec<_>>();
    for case in list(&golden::load("prompts")["apply_weights"]) {
        let weighted = apply_weights(Array::new(&[4, 3], floats(&case["hidden"])), &floats(&case["weights"]));
        assert_close(&weighted.data, &case["out"], FINE, case);
    }
}

#[test]
fn t5_and_qwen3_ids_are_those_of_the_public_tokenizers() -> Result<()> {
    let (golden, t5, qwen) = (golden::load("tokens"), Tokenizer::t5("", None)?, Tokenizer::qwen("", None)?);
    for case in list(&golden["t5"]) {
        let chunk = &t5_chunks(&t5, &prompt(case["text"].as_str().unwrap(), true), 256)?[0];
        assert_close(&chunk.ids.iter().copied().take_while(|&id| id != 0).collect::<Vec<_>>(), &case["ids"], 0.0, case);
    }
    for case in list(&golden["qwen3"]) {
        let text = case["text"].as_str().unwrap();
        assert_close(&qwen.encode(text, false)?, &case["ids"], 0.0, case);
        if let Some((typed, _)) = text.strip_prefix("<|im_start|>user\n").and_then(|rest| rest.split_once("<|im_end|>"))
        {
            let (chunk, real) = chat(&qwen, &prompt(typed, false), 512)?;
            assert_close(&chunk.ids[..real], &case["ids"], 0.0, case);
            assert_eq!(chunk.ids[real..], vec![151_643; 512 - real]);
        }
    }
    Ok(())
}

#[test]
fn a_models_own_vocabulary_wins() -> Result<()> {
    let listed = |tokens: &str, merges: &[&str]| Vocabulary::Listed {
        tokens: tokens.split(' ').map(String::from).collect(),
        merges: merges.iter().map(ToString::to_string).collect(),
        scores: vec![-1.0; 4],
    };
    assert_eq!(Tokenizer::qwen("", Some(&listed("a b ab", &["a b"])))?.encode("aba", false)?, [2, 0]);
    assert_eq!(Tokenizer::t5("", Some(&listed("<pad> </s> <unk> ▁moss", &[])))?.encode("moss", false)?, [3]);
    for merges in [r#"["a b"]"#, r#"[["a", "b"]]"#] {
        let json = format!(
            r#"{{"added_tokens": [{{"id": 3, "content": "<|im_end|>"}}], "model": {{"vocab": {{"a": 0, "b": 1, "ab": 2}}, "merges": {merges}}}}}"#
        );
        assert_eq!(Tokenizer::qwen("", Some(&Vocabulary::Json(json)))?.encode("ab<|im_end|>", false)?, [2, 3]);
    }
    Ok(())
}

#[test]
fn lora_tags_are_taken_out_of_the_text() -> Result<()> {
    let (text, loras) = take_loras("moss<lora:a b:0.5>, <b> <lora:c>")?;
    assert_eq!((&*text, loras), ("moss, <b> ", vec![("a b".into(), 0.5), ("c".into(), 1.0)]));
    assert!(take_loras("<lora:a:0,5>").is_err() && take_loras("<lora:a").is_err());
    Ok(())
}
