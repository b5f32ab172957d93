//! No command destroys a file that it was not told to replace, or leaves a stale result.

use anyhow::Result;
use rushlight::{Engine, WeightType};

use crate::support::{Sandbox, assert_mentions, data};

const QUICK: &str = "--steps 1 --cfg-scale 1 --backend cpu";
const SMALL: &str = "--steps 1 --cfg-scale 1 --backend cpu -W 64 -H 64";

#[test]
fn no_output_is_an_input_however_it_is_spelled_or_linked() -> Result<()> {
    let sandbox = Sandbox::with(&["sd1"]);
    sandbox.run("convert -m sd1 --type f16 -o m.gguf");
    sandbox.write("list.txt", "lava");
    std::fs::hard_link(sandbox.path("m.gguf"), sandbox.path("link.gguf"))?;
    let vae = "sd1/vae/diffusion_pytorch_model.safetensors";
    for (args, input) in [
        ("convert -m m.gguf --type q4_0 -o sd1/../m.gguf", "m.gguf"),
        ("convert -m m.gguf --type q4_0 -o link.gguf", "m.gguf"),
        (&format!("convert -m sd1 --type f32 -o {vae}"), vae),
        ("bake -m m.gguf -p x -o ./m.gguf", "m.gguf"),
        (
            "bake -m sd1 -p x -o sd1/model_index.json",
            "sd1/model_index.json",
        ),
        ("bake --list list.txt -o list.txt", "list.txt"),
        ("img2img -p x -i input.png -o ./input.png", "input.png"),
        (
            "img2img -p x -i input.png --mask mask.png -o mask.png",
            "mask.png",
        ),
        ("bench -i input.png -o input.png", "input.png"),
    ] {
        let before = sandbox.read(input);
        sandbox.assert_fails(args, &["would replace the input"]);
        assert!(sandbox.read(input) == before, "{args}");
    }

    let builder = Engine::builder(sandbox.path("m.gguf")).backend("cpu");
    let converted = builder
        .clone()
        .convert(WeightType::Q4_0, sandbox.path("link.gguf"))
        .wait();
    assert_mentions(converted.unwrap_err(), &["would replace the input"]);
    let baked = builder
        .mmap(false)
        .build()?
        .bake(Vec::new(), sandbox.path("m.gguf"))
        .wait();
    assert_mentions(baked.unwrap_err(), &["would replace the input"]);
    Ok(())
}

#[test]
fn a_name_that_the_user_did_not_give_replaces_nothing() {
    let sandbox = Sandbox::with(&[]);
    for name in ["output.png", "a_1.png", "material/notes.txt", "materials"] {
        sandbox.write(name, "mine");
    }
    assert_mentions(
        sandbox.run(&format!("-p lava {SMALL}")).stdout,
        &["wrote output-2.png"],
    );
    sandbox.run(&format!("-p lava {SMALL} -b 2 -o a.png"));
    sandbox.run(&format!("texture -p lava {QUICK} --size 64"));
    sandbox.run("materials -i input.png --steps 1 --backend cpu");
    for name in ["output.png", "a_1.png", "material/notes.txt", "materials"] {
        assert_eq!(sandbox.read(name), b"mine");
    }
    for name in [
        "a_0.png",
        "a_1-2.png",
        "material-2/albedo.png",
        "materials-2/albedo.png",
    ] {
        assert!(sandbox.path(name).is_file(), "{name}");
    }
    assert!(!sandbox.list("").iter().any(|name| name.starts_with('.')));
}

#[test]
fn a_percent_sign_is_a_placeholder_only_where_it_looks_like_one() {
    let sandbox = Sandbox::new();
    for name in [
        "100%dirt.png",
        "old%20door.png",
        "50%.png",
        "a%d.png",
        "50%dark%03dx.png",
    ] {
        sandbox.run(&format!("-p lava {SMALL} -o {name}"));
    }
    let expected = [
        "100%dirt.png",
        "50%.png",
        "50%dark000x.png",
        "a0.png",
        "old%20door.png",
    ];
    assert_eq!(sandbox.list(""), expected);
}

#[test]
fn a_list_skips_only_what_was_made_with_the_same_settings() {
    let sandbox = Sandbox::with(&["sd1", "lora-sd1", "lycoris-tucker"]);
    // "plumless" and "buckeroo" have the same CRC-32.
    let long = "x".repeat(40);
    let lines = format!("# Set one\r#off\r#1 lava<lora:style>\r{long}plumless\r{long}buckeroo");
    sandbox.write("list.txt", lines);
    sandbox.write("albedo.png/mine", "");
    let made = |flags: &str| {
        let args = format!(
            "txt2img -m sd1 --list list.txt {SMALL} --lora-model-dir lora-sd1 -o out {flags}"
        );
        sandbox.run(&args).stdout.matches("wrote").count()
    };
    assert_eq!(made(""), 3);
    assert_eq!(made("-s 42 -t 1 --no-mmap -m ./sd1"), 0);
    assert_eq!(made("-s 2"), 3);
    assert_eq!(made("-H 128"), 3);
    sandbox.write(
        "lora-sd1/style.safetensors",
        sandbox.read("lycoris-tucker/style.safetensors"),
    );
    assert_eq!(made(""), 1);
    sandbox.set_json(
        "sd1/vae/config.json",
        serde_json::json!({"scaling_factor": 3.0}),
    );
    assert_eq!(made(""), 3);
    assert_eq!(sandbox.list("out").len(), 13);
}

#[test]
fn a_material_is_replaced_whole_and_the_users_files_stay() {
    let sandbox = Sandbox::with(&[]);
    let texture = |flags: &str| format!("texture -p lava {QUICK} --size 64 -o out {flags}");
    sandbox.run(&texture("--format dds"));
    sandbox.write("out/albedo.png", "mine");
    let first = sandbox.list("out");
    sandbox.assert_fails(&texture(""), &["albedo.png"]);
    assert_eq!(sandbox.list("out"), first);

    sandbox.run(&texture("--preset unreal"));
    assert_eq!(
        sandbox.list("out").join(" "),
        "M_Lava.glb T_Lava_BC.png T_Lava_H.png T_Lava_N.png T_Lava_ORM.png T_Lava_Preview.png albedo.png"
    );
    assert_eq!(sandbox.read("out/albedo.png"), b"mine");

    std::fs::remove_file(sandbox.path("out/albedo.png")).unwrap();
    let maps = |input: &str| format!("materials -i {input} --steps 1 --backend cpu -o out");
    sandbox.run(&texture(""));
    sandbox.assert_fails(&maps("out/normal.png"), &["would replace the input"]);
    for _ in 0..2 {
        sandbox.run(&maps("input.png"));
        assert_eq!(
            sandbox.list("out"),
            ["albedo.png", "metallic.png", "roughness.png"]
        );
    }
    sandbox.assert_fails(&maps("out/albedo.png"), &["would replace the input"]);

    sandbox.run(&texture("--preset unity"));
    sandbox.write(
        "out/Lava_BaseMap.png",
        std::fs::read(data("demo/lava.png")).unwrap(),
    );
    sandbox.assert_fails(&texture("--preset unity"), &["BaseMap.png", "edited"]);
}

#[test]
fn a_textures_size_does_not_override_its_second_pass_in_silence() {
    let sandbox = Sandbox::new();
    for flag in ["--hires-scale 3", "--hires-width 512"] {
        sandbox.assert_fails(
            &format!("texture -p lava --size 512 {flag}"),
            &["--size", "hires"],
        );
    }
}

#[cfg(unix)]
#[test]
fn a_signal_leaves_no_file_behind() -> Result<()> {
    use std::process::Stdio;

    let sandbox = Sandbox::new();
    sandbox.write_sparse("model", &crate::synth::manifest("sdxl"));
    for (signal, status) in [("TERM", 143), ("INT", 130)] {
        let mut command = sandbox.command("convert -m model --type q4_K -o small.gguf");
        let mut child = command.stderr(Stdio::null()).spawn()?;
        while sandbox.list("").len() < 2 {
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        // `timeout` sends it twice.
        crate::support::send_signal(&child, signal);
        crate::support::send_signal(&child, signal);
        assert_eq!(child.wait()?.code(), Some(status));
        assert_eq!(sandbox.list(""), ["model"]);
    }
    Ok(())
}
