//! Prompts against stable-diffusion.cpp's results, and token ids against Hugging Face's.

use super::prompt::{Segment, parse};
use super::*;
use crate::error::Result;
use crate::golden::{self, FINE, assert_close, list, number, numbers, size};
use crate::ops::Array;

fn prompt(text: &str, literal: bool) -> Prompt {
    Prompt { text: text.into(), literal, clip_skip: 1, negative: false }
}

#[test]
fn weights_are_parsed_as_in_the_reference() {
    for case in list(&golden::load("prompts")["parse"]) {
        let expected: Vec<_> = list(case.get("want").unwrap_or(&case["sdcpp"])).iter().filter(|s| s[0] != "").collect();
        let found = parse(case["text"].as_str().unwrap());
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
        assert_eq!(letters(&parse(&text).into_iter().map(spell).collect::<String>()), letters(&text));
    }
}

#[test]
fn token_ids_are_hugging_faces() -> Result<()> {
    let tokenizer = ClipTokenizer::standard()?;
    for case in list(&golden::load("prompts")["clip_ids"]) {
        assert_close(&tokenizer.encode(case["text"].as_str().unwrap(), false)?, &case["hf"], 0.0, case);
    }
    Ok(())
}

#[test]
fn long_prompts_are_cut_into_chunks() -> Result<()> {
    let tokenizer = ClipTokenizer::standard()?;
    for case in list(&golden::load("prompts")["chunks"]) {
        let chunks = chunks(&tokenizer, &prompt(case["text"].as_str().unwrap(), false), size(&case["pad"]) as u32)?;
        assert_close(&chunks.iter().flat_map(|c| c.ids.clone()).collect::<Vec<_>>(), &case["ids"], 0.0, case);
        assert_close(&chunks.iter().flat_map(|c| c.weights.clone()).collect::<Vec<_>>(), &case["weights"], FINE, case);
    }
    Ok(())
}

#[test]
fn a_literal_prompt_has_no_syntax_and_no_special_tokens() -> Result<()> {
    let chunks = chunks(&ClipTokenizer::standard()?, &prompt("(a:3) BREAK <|endoftext|>", true), 0)?;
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
