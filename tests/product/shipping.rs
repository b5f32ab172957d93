//! `ship` and `convert --baked`: a quantized model without its text encoders.

use anyhow::Result;
use serde_json::{Value, json};

use crate::support::{Sandbox, small_sd15};
use crate::synth;
use crate::tensor_file::TensorFile;

const QUICK: &str = "-p a+red+fox -W 64 -H 64 --steps 2";
const GUID: &str = "{00000000-0000-0000-0000-000000000001}";

/// The path of a shipped file.
fn shipped(name: &str) -> String {
    format!("models/nvigi.plugin.sd.ggml/{GUID}/{name}")
}

fn with_single_file() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("sd.safetensors", synth::safetensors(&small_sd15("sd15")));
    sandbox.write("prompts.txt", "a red fox\nmoss\n");
    sandbox
}

#[test]
fn converting_with_baked_prompts_strips_a_single_files_encoder() {
    let sandbox = with_single_file();
    sandbox.run("bake -m sd.safetensors --list prompts.txt -o baked.safetensors");
    let convert = "convert -m sd.safetensors --type f32";
    sandbox.run(&format!("{convert} -o whole.safetensors"));
    sandbox.run(&format!(
        "{convert} --baked baked.safetensors -o stripped.safetensors"
    ));

    let names = |file| Vec::from_iter(TensorFile::read(sandbox.path(file)).tensors.into_keys());
    let whole = names("whole.safetensors").into_iter();
    let (encoder, rest): (Vec<_>, Vec<_>) =
        whole.partition(|name| name.starts_with("cond_stage_model."));
    assert!(!encoder.is_empty());
    assert_eq!(names("stripped.safetensors"), rest);

    let stripped = format!("-m stripped.safetensors --baked baked.safetensors {QUICK}");
    assert!(sandbox.generate(&stripped) == sandbox.generate(&format!("-m sd.safetensors {QUICK}")));
}

#[test]
fn a_shipped_model_is_the_quantized_one_with_prompts_baked_before_quantizing() -> Result<()> {
    for model in ["sd.safetensors", "sdxl", "klein"] {
        let sandbox = match model {
            "sd.safetensors" => with_single_file(),
            _ => Sandbox::with(&[model]),
        };
        let prompts = "-p a+red+fox -n cartoon";
        let printed = sandbox.run(&format!(
            "ship -m {model} {prompts} -o models --guid {GUID}"
        ));
        assert_eq!(printed.stdout.trim(), GUID);
        let card: Value =
            serde_json::from_slice(&sandbox.read(&shipped("nvigi.model.config.json")))?;
        assert_eq!(
            card["model"],
            json!({"diffusion": "model.gguf", "baked": "baked.safetensors"})
        );
        assert_eq!(sandbox.list(&shipped("")).len(), 3);

        sandbox.run(&format!("bake -m {model} {prompts} -o baked.safetensors"));
        sandbox.run(&format!("convert -m {model} --type q8_0 -o whole.gguf"));
        let request = format!("{QUICK} -n cartoon --cfg-scale 2");
        let expected = sandbox.generate(&format!(
            "-m whole.gguf --baked baked.safetensors {request}"
        ));
        let packed = format!("-m {} {request}", shipped("model.gguf"));
        let actual = sandbox.generate(&format!(
            "{packed} --baked {}",
            shipped("baked.safetensors")
        ));
        assert!(actual == expected, "{model}");
        sandbox.assert_fails(&packed, &["lacks"]);
    }
    Ok(())
}

#[test]
fn a_failed_shipment_leaves_nothing() {
    let sandbox = with_single_file();
    let ship = "ship -m sd.safetensors -o models";
    sandbox.assert_fails(ship, &["--list"]);
    sandbox.assert_fails(
        &format!("{ship} --list prompts.txt --filter absent.txt"),
        &["absent.txt"],
    );
    // This is found only by baking, when the folder has been begun.
    sandbox.assert_fails(
        &format!("{ship} --list prompts.txt --clip-skip 99"),
        &["--clip-skip"],
    );
    assert_eq!(sandbox.list(""), ["prompts.txt", "sd.safetensors"]);

    let twice = format!("{ship} --list prompts.txt --guid {GUID}");
    sandbox.run(&twice);
    sandbox.assert_fails(&twice, &["already there"]);
}

#[cfg(all(feature = "nvigi", target_os = "linux"))]
#[test]
fn a_c_host_generates_from_a_shipped_repository() {
    use crate::c_hosts::{compile, host_command};
    use crate::support::assert_success;

    let sandbox = Sandbox::new();
    sandbox.run(&format!("ship -p lava -o models --guid {GUID}"));
    let program = compile("examples/c/txt2img.c", &["-lrushlight"]);
    let mut host = host_command(&sandbox, &program);
    assert_success(
        host.args(["models", GUID, "lava", "lava.ppm"])
            .output()
            .unwrap(),
    );

    let files = format!(
        "-m {} --baked {}",
        shipped("model.gguf"),
        shipped("baked.safetensors")
    );
    let image = sandbox.generate(&format!(
        "{files} -p lava --steps 8 --cfg-scale 1 --backend cpu"
    ));
    assert!(sandbox.read("lava.ppm") == [b"P6\n256 256\n255\n", image.as_bytes()].concat());
}
