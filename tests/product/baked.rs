//! Prompts that are encoded ahead of time.

use std::path::Path;

use crate::support::{Sandbox, data, psnr};

fn remove_text_encoders(model: &Path) {
    for entry in model.read_dir().unwrap() {
        let entry = entry.unwrap();
        if entry
            .file_name()
            .to_string_lossy()
            .starts_with("text_encoder")
        {
            std::fs::remove_dir_all(entry.path()).unwrap();
        }
    }
}

#[test]
fn every_family_gives_the_same_image_without_its_text_encoders() {
    for model in ["sd1", "sd2", "sdxl", "sd3", "flux1-dev", "klein"] {
        let sandbox = Sandbox::with(&[model]);
        sandbox.write("prompts.txt", "\u{FEFF}a (red) fox\r\n\r\nmoss\r\n");
        sandbox.run(&format!(
            "bake -m {model} --list prompts.txt -n cartoon -o baked.safetensors"
        ));
        let args =
            format!("-m {model} -p a+(red)+fox -n cartoon --cfg-scale 2 -W 64 -H 64 --steps 1");
        sandbox.run(&format!("{args} -o encoded.png"));

        remove_text_encoders(&sandbox.path(model));
        sandbox.run(&format!("{args} --baked baked.safetensors"));
        assert!(
            sandbox.image("output.png") == sandbox.image("encoded.png"),
            "{model}"
        );
        sandbox.assert_fails(
            &format!("{args} --baked baked.safetensors -p wolf"),
            &["\"wolf\"", "not baked"],
        );
    }
}

#[test]
fn a_mismatched_unrelated_or_truncated_file_is_an_error() {
    let sandbox = Sandbox::with(&["sd1", "klein"]);
    sandbox.run("bake -p lava -o demo.safetensors");
    for model in ["sd1", "klein"] {
        sandbox.assert_fails(
            &format!("-m {model} -p lava --baked demo.safetensors"),
            &["demo.safetensors", "another text encoder"],
        );
    }
    sandbox.assert_fails(
        "-p lava --baked sd1/vae/diffusion_pytorch_model.safetensors",
        &["not a file of baked prompts"],
    );
    let bytes = std::fs::read(sandbox.path("demo.safetensors")).unwrap();
    sandbox.write("short.safetensors", &bytes[..bytes.len() - 9]);
    sandbox.assert_fails("-p lava --baked short.safetensors", &["truncated"]);
}

/// This file was baked for the demo model in the first version of the format, and must always load.
#[test]
fn a_file_in_format_1_loads() {
    let sandbox = Sandbox::new();
    let args = "-p lava -W 64 -H 64 --steps 2";
    sandbox.run(&format!("{args} -o encoded.png"));
    let baked = data("demo/baked-v1.safetensors");
    sandbox.run(&format!("{args} --baked {}", baked.display()));
    assert!(psnr(&sandbox.image("output.png"), &sandbox.image("encoded.png")) > 50.0);
}
