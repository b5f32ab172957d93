//! Prompts, names and text files as users paste and save them.

use anyhow::Result;
use rushlight::image::RgbImage;
use rushlight::{Engine, Sampler, Scheduler, picture, read_text};

use crate::support::{Sandbox, assert_mentions, demo, generate, psnr, quick};

const QUICK: &str = "-W 64 -H 64 --steps 2 --backend cpu";

#[test]
fn adapters_are_found_by_bare_name_in_any_case_unless_that_is_ambiguous() {
    let sandbox = Sandbox::with(&["sd1", "lora-sd1", "inversion"]);
    let lora = sandbox.read("lora-sd1/style.safetensors");
    sandbox.write("loras/sd/walls/Old Stone v1.5.safetensors", &lora);
    sandbox.write(
        "words/bad/Gritty.safetensors",
        sandbox.read("inversion/my-word.safetensors"),
    );
    let expected = sandbox.generate(&format!(
        "-m sd1 {QUICK} --lora-model-dir lora-sd1 --embd-dir inversion -p my-word<lora:style:0.5>"
    ));
    let args = format!("-m sd1 {QUICK} --lora-model-dir loras --embd-dir words");
    for prompt in [
        "gritty<lora:Old+Stone+v1.5:0.5>",
        "embedding:Gritty<LYCO:old+stone+V1.5:0.5:0.5>",
        r"embedding:bad/Gritty.safetensors<Lora:sd\walls\Old+Stone+v1.5.safetensors:0.5>",
    ] {
        assert_eq!(
            sandbox.generate(&format!("{args} -p {prompt}")),
            expected,
            "{prompt}"
        );
    }
    sandbox.assert_fails(
        &format!("{args} -p x -n embedding:absent"),
        &["absent", "words"],
    );
    sandbox.write("loras/floors/Old Stone v1.5.safetensors", &lora);
    sandbox.assert_fails(
        &format!("{args} -p <lora:Old+Stone+v1.5>"),
        &["floors/", "sd/walls/"],
    );
}

#[test]
fn a_prompt_changes_between_steps() {
    let engine = demo();
    let draw = |prompt: &str, negative: &str| {
        generate(&engine, quick(prompt).negative_prompt(negative).steps(4))
    };
    let lava = draw("lava", "");
    assert_eq!(draw("[lava:water:1.0]", ""), lava);
    assert_eq!(draw("[water:lava:0]", ""), lava);
    let switched = draw("[lava:water:0.25]", "");
    assert!(switched != lava && switched != draw("water", ""));
    assert_eq!(draw("[lava|water|water|water]", ""), switched);
    assert_eq!(
        draw("lava", "[red|blue|blue|blue]"),
        draw("lava", "[red:blue:1]")
    );
    assert_ne!(draw("lava", "[red:blue:1]"), draw("lava", "red"));

    // Each picture of a batch starts the schedule again, also where the prompt's length changes.
    let request = quick(&format!("[lava:{}:1]", "water ".repeat(80)));
    let batch = engine.generate(&request.clone().batch(2)).unwrap();
    assert_eq!(batch.images()[1], generate(&engine, request.seed(2)));
}

#[test]
fn a_prompt_that_changes_can_be_baked() {
    let sandbox = Sandbox::new();
    sandbox.run("bake -p [lava:water:0.5] --backend cpu -o baked.safetensors");
    let args = format!("{QUICK} -p [lava:water:0.5]");
    assert_eq!(
        sandbox.generate(&format!("{args} --baked baked.safetensors")),
        sandbox.generate(&args)
    );
}

#[test]
fn syntax_that_is_not_carried_out_is_an_error_unless_it_is_literal() {
    let engine = demo();
    for (prompt, named) in [
        ("lava AND water", "AND"),
        ("{lava|water}", "{a|b}"),
        ("lava <hypernet:hot:1>", "hypernet"),
        (&"a BREAK ".repeat(8192), "64 chunks"),
    ] {
        assert_mentions(engine.generate(&quick(prompt)).unwrap_err(), &[named]);
    }
    assert!(
        engine
            .generate(&quick("lava AND {a|b} <hypernet:hot:1>").literal(true))
            .is_ok()
    );
}

#[test]
fn brackets_are_prose_to_t5_and_qwen3() -> Result<()> {
    let prompt = r#"{"sign": ["SALT AND (sea) air", "[a|b] at 16:9)"]}"#;
    for model in ["flux1-schnell", "klein"] {
        let sandbox = Sandbox::with(&[model]);
        let engine = Engine::builder(sandbox.path(model))
            .backend("cpu")
            .build()?;
        let image = generate(&engine, quick(prompt));
        assert_eq!(image, generate(&engine, quick(prompt).literal(true)));
        assert!(
            psnr(
                &image,
                &generate(&engine, quick(&prompt.replace(['(', ')'], "")))
            ) < 100.0
        );
    }
    Ok(())
}

#[test]
fn samplers_and_schedulers_parse_as_other_programs_spell_them() {
    for (name, sampler, scheduler) in [
        ("Euler a", Sampler::EulerA, None),
        ("k_euler_a", Sampler::EulerA, None),
        ("dpmpp_2m", Sampler::Dpmpp2m, None),
        ("dpmpp_2s_ancestral", Sampler::Dpmpp2sA, None),
        ("euler_ancestral_cfg_pp", Sampler::EulerACfgPp, None),
        ("DDIM", Sampler::DdimTrailing, None),
        (
            "DPM++ 2S a Karras",
            Sampler::Dpmpp2sA,
            Some(Scheduler::Karras),
        ),
        (
            "DPM++ 2M SDE Exponential",
            Sampler::Dpmpp2mSde,
            Some(Scheduler::Exponential),
        ),
        (
            "Euler SGM Uniform",
            Sampler::Euler,
            Some(Scheduler::SgmUniform),
        ),
        (
            "dpmpp_2m_normal",
            Sampler::Dpmpp2m,
            Some(Scheduler::Discrete),
        ),
    ] {
        assert_eq!(
            Sampler::parse_with_scheduler(name),
            Some((sampler, scheduler)),
            "{name}"
        );
    }
    for name in ["DPM++ SDE Karras", "DPM2 a", "DPM++ 3M SDE", "UniPC", ""] {
        assert_eq!(Sampler::parse_with_scheduler(name), None, "{name}");
    }

    let sandbox = Sandbox::new();
    let args = format!("{QUICK} -p lava --sampling-method");
    assert_eq!(
        sandbox.generate(&format!("{args} LMS+Karras --scheduler Automatic")),
        sandbox.generate(&format!("{args} lms --scheduler karras"))
    );
    sandbox.assert_fails(
        &format!("{args} LMS+Karras --scheduler beta"),
        &["karras", "beta"],
    );
}

#[test]
fn text_is_read_in_any_marked_encoding_and_with_any_line_ends() -> Result<()> {
    let sandbox = Sandbox::new();
    let read = |bytes: Vec<u8>| read_text(sandbox.write("a.txt", bytes), 1024);
    let utf16 =
        |text: &str, order: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(order).collect();
    for bytes in [
        "é\r\n猫\r".into(),
        "\u{FEFF}é\n\u{FEFF}猫\n".into(),
        utf16("\u{FEFF}é\r猫\r\n", u16::to_le_bytes),
        utf16("\u{FEFF}é\n猫\n", u16::to_be_bytes),
    ] {
        assert_eq!(read(bytes)?, "é\n猫\n");
    }
    assert_mentions(
        read(utf16("lava", u16::to_le_bytes)).unwrap_err(),
        &["UTF-16"],
    );
    assert_mentions(read(b"caf\xE9".into()).unwrap_err(), &["UTF-8"]);
    assert_mentions(
        read("a\nb\u{FEFF}c".into()).unwrap_err(),
        &["line 2", "byte-order mark"],
    );

    sandbox.write("prompt.txt", utf16("\u{FEFF}lava\r\n", u16::to_le_bytes));
    assert_eq!(
        sandbox.generate(&format!("{QUICK} --prompt-file prompt.txt")),
        sandbox.generate(&format!("{QUICK} -p lava"))
    );
    Ok(())
}

#[test]
fn escape_codes_from_a_file_never_reach_the_terminal() -> Result<()> {
    let sandbox = Sandbox::new();
    picture::save(
        &RgbImage::new(1, 1).into(),
        sandbox.path("a.png"),
        Some("a\x1b[2J\u{9b}b\nc"),
    )?;
    assert_eq!(sandbox.run("info a.png").stdout, "a\\u{1b}[2J\\u{9b}b\nc\n");
    Ok(())
}
