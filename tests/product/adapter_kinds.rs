//! Every kind of adapter, against the images that PEFT, LyCORIS and diffusers generate with it
//! (`tools/fixtures/tiny_adapters.py`).

use anyhow::Result;
use rushlight::{Engine, WeightType};
use serde_json::{Map, Value, json};

use crate::families::{CFG, FOX, assert_matches_diffusers};
use crate::support::{Sandbox, assert_mentions, assert_psnr_above, generate, psnr, quick};
use crate::tensor_file::TensorFile;

#[track_caller]
fn assert_adapts(model: &str, adapter: &str, tag: &str, flags: &str) {
    let flags = format!("{flags} --lora-model-dir {adapter} -p {FOX}<lora:{tag}>");
    assert_matches_diffusers(adapter, &[model, adapter], &flags);
}

#[test]
fn peft_rslora_with_patterns_and_biases() {
    assert_adapts("sd1", "peft-rslora", "adapter_model", CFG);
}

#[test]
fn peft_dora_loha_and_lokr() {
    for adapter in ["peft-dora", "peft-loha", "peft-lokr"] {
        assert_adapts("sd1", adapter, "adapter_model", CFG);
    }
}

#[test]
fn lycoris_tucker_and_lokr() {
    for adapter in ["lycoris-tucker", "lycoris-lokr"] {
        assert_adapts("sd1", adapter, "style:0.3", CFG);
    }
}

#[test]
fn differences_at_a_strength_for_each_half() {
    assert_adapts("sd1", "adapter-diff", "style:0.1:0.3", CFG);
}

#[test]
fn a_dora_over_the_inputs_of_a_fused_layer() {
    assert_adapts("flux1-dev", "adapter-fused-dora", "style", "");
}

#[test]
fn a_flux_control_lora() {
    assert_adapts(
        "flux1-dev",
        "adapter-flux-control",
        "style",
        "--control-image input.png",
    );
    let sandbox = Sandbox::with(&["flux1-dev", "adapter-flux-control"]);
    let args = "-m flux1-dev -W 64 -H 64 --lora-model-dir adapter-flux-control -p <lora:style>";
    sandbox.assert_fails(args, &["--control-image"]);
}

#[test]
fn a_control_lora_as_a_control_net() {
    let flags = format!(
        "{CFG} --control-net control-lora --control-image input.png --control-strength 0.7"
    );
    assert_matches_diffusers("control-lora", &["sdxl", "control-lora"], &flags);
}

#[test]
fn peft_settings_count_the_same_in_a_header_as_in_a_folder() -> Result<()> {
    let sandbox = Sandbox::with(&["sd1", "peft-rslora"]);
    let settings: Map<String, Value> =
        serde_json::from_slice(&sandbox.read("peft-rslora/adapter_config.json"))?;
    let mut settings: Map<_, _> = settings
        .into_iter()
        .map(|(key, value)| (format!("unet.{key}"), value))
        .collect();
    let file = TensorFile::read(sandbox.path("peft-rslora/adapter_model.safetensors"))
        .renamed(|name| Some(name.replace("base_model.model.", "unet.")));
    let engine = Engine::builder(sandbox.path("sd1"))
        .backend("cpu")
        .build()?;
    let with_header = |settings: &Map<_, _>| {
        let file = file
            .clone()
            .with_header("lora_adapter_metadata", &json!(settings).to_string());
        file.write(&sandbox, "style.safetensors");
        engine.generate(&quick("sand").lora(sandbox.path("style.safetensors"), 1.0))
    };
    let from_folder = generate(
        &engine,
        quick("sand").lora(sandbox.path("peft-rslora"), 1.0),
    );
    assert_eq!(with_header(&settings)?.image(), &from_folder);

    settings.insert("unet.use_next_years_method".into(), true.into());
    assert_mentions(
        with_header(&settings).unwrap_err(),
        &["use_next_years_method"],
    );
    Ok(())
}

#[test]
fn a_merged_adapter_follows_its_strength_and_counts_towards_the_memory() -> Result<()> {
    let sandbox = Sandbox::with(&["sd1", "lycoris-lokr"]);
    let builder = Engine::builder(sandbox.path("sd1")).backend("cpu");
    let engine = builder.clone().build()?;
    let at = |strength| quick("sand").lora(sandbox.path("lycoris-lokr"), strength);
    let plain = generate(&engine, quick("sand"));
    let weak = generate(&engine, at(0.1));
    assert_ne!(generate(&engine, at(0.3)), weak);
    assert_eq!(generate(&engine, at(0.0)), plain);
    assert_eq!(generate(&engine, at(0.1)), weak);
    assert_eq!(
        generate(&builder.clone().threads(3).build()?, at(0.1)),
        weak
    );

    // A merged copy takes its original's place, but cannot be left in the file.
    let from_disk = builder.clone().params_backend("disk").build()?;
    let promise = |request| {
        let fit = from_disk.fit(request).wait();
        fit.map(|fit| fit.devices[0].peak_bytes)
    };
    assert!(promise(at(0.2))? > promise(quick("sand"))?);

    // The change survives beside quantized weights.
    let quantized = builder.weight_type(WeightType::Q8_0).build()?;
    let expected = generate(&engine, at(0.3));
    assert!(psnr(&plain, &expected) < 30.0);
    assert_psnr_above(&generate(&quantized, at(0.3)), &expected, 35.0, "q8_0");
    Ok(())
}

#[test]
fn every_tensor_of_an_adapter_is_used_or_named() -> Result<()> {
    let sandbox = Sandbox::with(&["sd1", "lora-sd1"]);
    let engine = Engine::builder(sandbox.path("sd1"))
        .backend("cpu")
        .build()?;
    let lora = TensorFile::read(sandbox.path("lora-sd1/style.safetensors"));
    let run = |file: TensorFile| {
        file.write(&sandbox, "a.safetensors");
        engine.generate(&quick("sand").lora(sandbox.path("a.safetensors"), 0.5))
    };
    let with_module = |name: &str| {
        let file = lora
            .clone()
            .with(&format!("{name}.lora_down.weight"), &[1, 2], &[1.0; 2]);
        file.with(&format!("{name}.lora_up.weight"), &[2, 1], &[1.0; 2])
    };
    for name in [
        "lora_unet_conv_in.oft_blocks",
        "lora_unet_conv_in.lora_up.weight",
        "lora_unet_conv_in.dora_scale",
    ] {
        assert_mentions(
            run(lora.clone().with(name, &[1], &[1.0])).unwrap_err(),
            &[name],
        );
    }
    let absent = "lora_unet_down_blocks_7_resnets_0_conv1";
    assert_mentions(run(with_module(absent)).unwrap_err(), &[absent]);

    // The model runs without a second CLIP, and without its first one's projection.
    let expected = run(lora.clone())?;
    for name in [
        "lora_te2_text_model_encoder_layers_0_mlp_fc1",
        "lora_te1_text_projection",
    ] {
        assert_eq!(run(with_module(name))?.image(), expected.image());
    }
    Ok(())
}

#[test]
fn a_lora_may_bundle_a_textual_inversion() {
    let sandbox = Sandbox::with(&["sd1", "lora-sd1", "inversion"]);
    let mut lora = TensorFile::read(sandbox.path("lora-sd1/style.safetensors"));
    let inversion = TensorFile::read(sandbox.path("inversion/my-word.safetensors"));
    lora.tensors.insert(
        "bundle_emb.my-word.string_to_param.*".into(),
        inversion.tensors["emb_params"].clone(),
    );
    lora.write(&sandbox, "bundle/style.safetensors");
    let args = "-m sd1 -W 64 -H 64 --steps 2 --backend cpu -p my-word<lora:style>";
    assert_eq!(
        sandbox.generate(&format!("{args} --lora-model-dir bundle")),
        sandbox.generate(&format!(
            "{args} --lora-model-dir lora-sd1 --embd-dir inversion"
        ))
    );
}

#[test]
fn baked_prompts_refuse_a_lora_that_changes_their_encoder() {
    let sandbox = Sandbox::with(&["sd1", "lora-sd1"]);
    sandbox.run("bake -m sd1 -p sand --backend cpu -o baked.safetensors");
    let args = "-m sd1 -W 64 -H 64 --steps 2 --backend cpu --lora-model-dir lora-sd1";
    let baked = format!("{args} --baked baked.safetensors");
    sandbox.assert_fails(
        &format!("{baked} -p sand<lora:style:0.5>"),
        &["text encoder", "baked"],
    );
    assert_eq!(
        sandbox.generate(&format!("{baked} -p sand<lora:style:0:0.5>")),
        sandbox.generate(&format!("{args} -p sand<lora:style:0:0.5>"))
    );
}
