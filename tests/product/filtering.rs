//! The filter: word lists, classifiers, and what is withheld.

use anyhow::Result;
use rushlight::image::imageops::replace;
use rushlight::image::{DynamicImage, Rgb, RgbImage};
use rushlight::{Blocked, Engine, EngineBuilder, Error, Filter, ModelSource, Request, WeightType};
use serde_json::{Value, json};

use crate::support::{Sandbox, assert_mentions, data, quick};
use crate::tensor_file::TensorFile;

/// What transformers and diffusers make of `demo/lava.png`.
fn expected(classifier: &str) -> Value {
    let text = std::fs::read(data("tiny/classifiers.json")).unwrap();
    serde_json::from_slice::<Value>(&text).unwrap()[classifier].take()
}

fn lava() -> DynamicImage {
    rushlight::picture::open(data("demo/lava.png")).unwrap()
}

fn filtered(filter: impl Into<Filter>) -> EngineBuilder {
    Engine::builder(ModelSource::demo())
        .backend("cpu")
        .weight_type(WeightType::F32)
        .filter(filter)
}

/// The label and score that `image` is blocked with. A strength of 0 gives it back unchanged.
fn verdict(filter: Filter, image: DynamicImage) -> Option<(String, f32)> {
    let engine = filtered(filter).build().unwrap();
    match engine.generate(&Request::new("").image(image).strength(0.0)) {
        Ok(_) => None,
        Err(Error::Blocked(Blocked::Picture { label, score, .. })) => Some((label, score)),
        Err(error) => panic!("{error}"),
    }
}

#[test]
fn a_vit_gives_the_probabilities_of_transformers() {
    let sandbox = Sandbox::with(&["vit"]);
    let probability = |label: &str| expected("vit")[label].as_f64().unwrap() as f32;
    let vit = || Filter::new().classifier(sandbox.path("vit"));
    let (label, score) = verdict(vit(), lava()).unwrap();
    assert_eq!(label, "NSFW");
    // Pillow rounds to 8 bits between its two passes of resampling.
    assert!((score - probability("NSFW") - probability("gore")).abs() < 0.003);
    let gore = probability("gore");
    assert!(verdict(vit().labels(["Gore"]).threshold(gore - 0.003), lava()).is_some());
    assert!(verdict(vit().labels(["Gore"]).threshold(gore + 0.003), lava()).is_none());
}

#[test]
fn the_safety_checker_has_the_thresholds_of_diffusers_and_sees_all_of_a_wide_picture() {
    let sandbox = Sandbox::with(&["safety-checker"]);
    let file = "safety-checker/model.safetensors";
    // The published file has CLIP's names under one more prefix.
    let nest = |name: &str| Some(name.replace("vision_model.", "vision_model.vision_model."));
    TensorFile::read(sandbox.path(file))
        .renamed(nest)
        .write(&sandbox, file);
    // One concept of each kind has its threshold this far under the picture's cosine.
    let verdict_with = |concept: f32, special_care: f32, image| {
        let mut tensors = TensorFile::read(sandbox.path(file));
        for (name, excess) in [
            ("concept_embeds", concept),
            ("special_care_embeds", special_care),
        ] {
            let cosines: Vec<f32> =
                serde_json::from_value(expected("safety-checker")[name].take()).unwrap();
            let mut thresholds = vec![1.0; cosines.len()];
            thresholds[1] = cosines[1] - excess;
            tensors = tensors.with(&format!("{name}_weights"), &[cosines.len()], &thresholds);
        }
        tensors.write(&sandbox, file);
        verdict(Filter::from(sandbox.path("safety-checker")), image)
    };
    assert!(verdict_with(0.004, -0.1, lava()).is_some());
    assert!(verdict_with(-0.004, -0.1, lava()).is_none());
    assert!(verdict_with(-0.004, 0.004, lava()).is_some());
    assert!(verdict_with(-0.014, 0.004, lava()).is_none());

    let plain = [[255; 3], [0, 0, 255], [0, 255, 0], [255, 0, 0]]
        .map(|color| RgbImage::from_pixel(768, 256, Rgb(color)));
    let passes = |image: &RgbImage| verdict_with(0.004, -0.1, image.clone().into()).is_none();
    let mut wide = plain.into_iter().find(passes).unwrap();
    replace(&mut wide, &lava().into_rgb8(), 512, 0);
    assert!(verdict_with(0.004, -0.1, wide.into()).is_some());
}

#[test]
fn no_syntax_hides_a_listed_word_and_a_negative_prompt_may_have_one() -> Result<()> {
    let engine = filtered(Filter::new().words(["lava"])).build()?;
    let is_blocked = |request: Request| match engine.generate(&request.steps(2)) {
        Err(Error::Blocked(Blocked::Prompt { word, .. })) => word == "lava",
        result => result.map(|_| false).unwrap(),
    };
    for prompt in ["(Lava:1.3)", "(la:1.2)va", "[sand:lava:0.5]", "l[a|e]va"] {
        assert!(is_blocked(quick(prompt)), "{prompt}");
    }
    assert!(!is_blocked(quick("lavatory")));
    assert!(!is_blocked(
        quick("sand").negative_prompt("lava").guidance(3.0)
    ));
    assert!(is_blocked(
        quick("sand").negative_prompt("lava").guidance(0.0)
    ));
    assert!(matches!(
        engine.check(&quick("lava")),
        Err(Error::Blocked(_))
    ));
    Ok(())
}

/// Writes a filter that blocks every picture, or next to none.
fn write_filter(sandbox: &Sandbox, name: &str, threshold: f32) {
    let json = json!({"classifier": "vit", "word_list": "words.txt", "threshold": threshold});
    sandbox.write(name, json.to_string());
    sandbox.write("words.txt", "\u{FEFF}# Not for children\r\nmolten rock\r\n");
}

#[test]
fn previews_and_frames_are_withheld_too() -> Result<()> {
    let sandbox = Sandbox::with(&["vit", "taesd", "ltx-0.9.5"]);
    write_filter(&sandbox, "all.json", 1e-9);
    write_filter(&sandbox, "none.json", 1.0);
    for (name, is_blocked) in [("all.json", true), ("none.json", false)] {
        let builder = filtered(sandbox.path(name)).taesd(sandbox.path("taesd"));
        let mut job = builder.build()?.spawn(quick("sand").previews(true));
        let result = job
            .wait_timeout(std::time::Duration::from_secs(600))
            .unwrap();
        assert_eq!(matches!(result, Err(Error::Blocked(_))), is_blocked);
        assert_eq!(job.preview().is_none(), is_blocked);
    }
    let video = "video -m ltx-0.9.5 -p fox -W 64 -H 64 --video-frames 9 --steps 1 -o fox.gif";
    let output = sandbox
        .command(&format!("{video} --filter all.json"))
        .output()?;
    assert_eq!(output.status.code(), Some(3));
    assert!(!sandbox.path("fox.gif").exists());
    sandbox.run(&format!("{video} --filter none.json"));
    Ok(())
}

#[test]
fn a_batch_keeps_the_pictures_that_pass_under_their_own_numbers() -> Result<()> {
    let sandbox = Sandbox::with(&["vit"]);
    write_filter(&sandbox, "filter.json", 1e-9);
    let engine = filtered(sandbox.path("filter.json")).build()?;
    let score = |seed| match engine
        .generate(&quick("lava").size(64, 64).steps(2).guidance(1.0).seed(seed))
    {
        Err(Error::Blocked(Blocked::Picture { score, .. })) => score,
        other => panic!("{other:?}"),
    };
    let first = (0..)
        .find(|&seed| score(seed) > score(seed + 1) + 0.002)
        .unwrap();
    write_filter(&sandbox, "filter.json", score(first) - 0.001);

    let flags = "-p lava -W 64 -H 64 --steps 2 --cfg-scale 1 --type f32 --backend cpu";
    let batch = format!("{flags} -s {first} -b 2 --filter filter.json -o out/%d.png");
    std::fs::create_dir(sandbox.path("out"))?;
    let output = sandbox.command(&batch).output()?;
    assert_eq!(output.status.code(), Some(3));
    assert_mentions(
        String::from_utf8(output.stderr)?,
        &[&format!("seed {first}")],
    );
    assert_eq!(sandbox.list("out"), ["1.png"]);
    sandbox.run(&format!("{flags} -s {} -o alone.png", first + 1));
    assert_eq!(sandbox.read("out/1.png"), sandbox.read("alone.png"));
    Ok(())
}

#[test]
fn a_filter_that_cannot_work_is_refused_and_a_blocked_material_is_not_written() {
    let sandbox = Sandbox::with(&["vit", "sd1", "safety-checker"]);
    write_filter(&sandbox, "filter.json", 0.5);
    let blocked = sandbox
        .command("texture -p Molten-Rock --filter words.txt")
        .output();
    assert_eq!(blocked.unwrap().status.code(), Some(3));
    assert!(!sandbox.path("material").exists());
    sandbox.write("empty.txt", "# Nothing\n");
    sandbox.assert_fails("-p sand --filter empty.txt", &["block nothing"]);
    sandbox.assert_fails("-p sand --filter sd1", &["sd1", "neither"]);
    sandbox.assert_fails("-p sand --filter vit/model.safetensors", &["config.json"]);
    sandbox.assert_fails("-p sand -m vit", &["only classifies"]);
    for (json, word) in [
        (json!({"classifer": "vit"}), "classifer"),
        (json!({"classifier": "vit", "labels": ["cats"]}), "cats"),
        (json!({"classifier": "vit", "threshold": 2}), "threshold"),
        (
            json!({"classifier": "safety-checker", "threshold": 0.5}),
            "of its own",
        ),
        (json!({"classifier": "absent", "words": ["a"]}), "absent"),
    ] {
        sandbox.write("bad.json", json.to_string());
        sandbox.assert_fails("-p sand --filter bad.json", &[word]);
    }
}

#[cfg(feature = "wgpu")]
#[test]
#[ignore = "needs a Vulkan adapter"]
fn a_hosts_texture_is_not_touched_by_a_blocked_picture() -> Result<()> {
    let sandbox = Sandbox::with(&["vit", "taesd"]);
    let renderer = crate::renderer::Renderer::new();
    for (threshold, is_blocked) in [(1e-9, true), (1.0, false)] {
        write_filter(&sandbox, "filter.json", threshold);
        let builder = renderer.builder().taesd(sandbox.path("taesd"));
        let engine = builder.filter(sandbox.path("filter.json")).build()?;
        let texture = renderer.texture(64, 64, rushlight::wgpu::TextureFormat::Rgba8Unorm);
        let request = Request::new("lava").steps(1).guidance(1.0).previews(true);
        let result = engine.spawn_into(request, &texture).wait();
        assert_eq!(matches!(result, Err(Error::Blocked(_))), is_blocked);
        let is_untouched = renderer
            .read(&texture)
            .as_bytes()
            .iter()
            .all(|&byte| byte == 0);
        assert_eq!(is_untouched, is_blocked);
    }
    Ok(())
}
