//! Prompts that are encoded ahead of time.

use crate::support::{Sandbox, data};

#[test]
fn every_family_gives_the_same_bytes_with_no_text_encoder_on_disk() {
    for model in ["sd1", "sd2", "sdxl", "sd3", "flux1-dev", "klein"] {
        let sandbox = Sandbox::with(&[model]);
        sandbox.write("prompts.txt", "\u{FEFF}a (red) fox\r\n\r\nmoss\r\n");
        sandbox.run(&format!("bake -m {model} --list prompts.txt -n cartoon -o baked.safetensors"));
        let line = format!("-m {model} -p a+(red)+fox -n cartoon --cfg-scale 2 -W 64 -H 64 --steps 1");
        sandbox.run(&format!("{line} -o encoded.png"));
        for entry in sandbox
            .path(model)
            .read_dir()
            .unwrap()
            .flatten()
            .filter(|entry| entry.file_name().to_string_lossy().starts_with("text_encoder"))
        {
            std::fs::remove_dir_all(entry.path()).unwrap();
        }
        sandbox.run(&format!("{line} --baked baked.safetensors"));
        assert!(sandbox.picture("output.png") == sandbox.picture("encoded.png"), "{model}");
        sandbox.refuses(&format!("{line} --baked baked.safetensors -p wolf"), &["\"wolf\"", "not baked"]);
    }
}

#[test]
fn a_file_for_another_encoder_or_of_another_kind_is_refused() {
    let sandbox = Sandbox::with(&["sd1", "klein"]);
    sandbox.run("bake -p lava -o demo.safetensors");
    for model in ["sd1", "klein"] {
        sandbox.refuses(
            &format!("-m {model} -p lava --baked demo.safetensors"),
            &["demo.safetensors", "another text encoder"],
        );
    }
    sandbox.refuses("-p lava --baked sd1/vae/diffusion_pytorch_model.safetensors", &["not a file of baked prompts"]);
    let whole = std::fs::read(sandbox.path("demo.safetensors")).unwrap();
    sandbox.write("cut.safetensors", &whole[..whole.len() - 9]);
    sandbox.refuses("-p lava --baked cut.safetensors", &["cut short"]);
}

/// The file was baked for the demo model in version 1 of the format, which every later release has to open.
#[test]
fn version_1_opens() {
    let (sandbox, line) = (Sandbox::new(), "-p lava -W 64 -H 64 --steps 2");
    sandbox.run(&format!("{line} -o encoded.png"));
    sandbox.run(&format!("{line} --baked {}", data("demo/baked-v1.safetensors").display()));
    assert!(crate::support::psnr(&sandbox.picture("output.png"), &sandbox.picture("encoded.png")) > 50.0);
}
