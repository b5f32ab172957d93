//! What a checkpoint's marks, header and JSON say is used, or the checkpoint is refused.

use anyhow::Result;
use rushlight::{Engine, EngineBuilder, Prediction, Sampler, Scheduler, Settings, WeightType};
use serde_json::{Value, json};

use crate::support::{Sandbox, assert_mentions, demo_folder, sample};
use crate::synth::manifest;
use crate::tensor_file::TensorFile;

fn with_demo_parts(sandbox: &Sandbox, unet: &TensorFile) -> EngineBuilder {
    unet.write(sandbox, "unet.safetensors");
    Engine::builder(sandbox.path("unet.safetensors"))
        .vae(demo_folder().join("vae"))
        .clip_l(demo_folder())
        .backend("cpu")
}

fn defaults(builder: EngineBuilder) -> Result<Settings> {
    Ok(builder.inspect().wait()?.defaults)
}

/// The first sigma of a schedule with zero terminal SNR, as AUTOMATIC1111 has it.
const ZERO_SNR_SIGMA: f64 = 4518.76;

#[test]
fn marks_count_under_any_prefix_and_survive_conversion() -> Result<()> {
    let sandbox = Sandbox::new();
    for prefix in ["", "model.", "model.diffusion_model."] {
        let unet = TensorFile::demo_unet()
            .with(&format!("{prefix}v_pred"), &[0], &[])
            .with(&format!("{prefix}ztsnr"), &[0], &[]);
        let builder = with_demo_parts(&sandbox, &unet);
        builder
            .clone()
            .convert(WeightType::F16, sandbox.path("a.gguf"))
            .wait()?;
        let as_part =
            Engine::builder(demo_folder()).diffusion_model(sandbox.path("unet.safetensors"));
        for builder in [builder, Engine::builder(sandbox.path("a.gguf")), as_part] {
            let defaults = defaults(builder)?;
            assert_eq!(defaults.prediction, Prediction::V, "{prefix}");
            assert!(
                (defaults.sigmas[0] - ZERO_SNR_SIGMA).abs() < 0.1,
                "{defaults:?}"
            );
        }
    }

    let cosxl = TensorFile::demo_unet()
        .with("edm_vpred.sigma_max", &[], &[90.0])
        .with("edm_vpred.sigma_min", &[], &[0.25]);
    let sigmas = defaults(with_demo_parts(&sandbox, &cosxl))?.sigmas;
    assert!(
        (sigmas[0] - 90.0).abs() < 1e-9 && (sigmas[19] - 0.25).abs() < 1e-9,
        "{sigmas:?}"
    );

    let in_header = TensorFile::demo_unet().with_header("modelspec.prediction_type", "v");
    assert_eq!(
        defaults(with_demo_parts(&sandbox, &in_header))?.prediction,
        Prediction::V
    );
    Ok(())
}

#[test]
fn edm_marks_give_what_the_folder_of_the_same_model_states() {
    let sandbox = Sandbox::with(&["sdxl-edm"]);
    sandbox.set_json(
        "sdxl-edm/scheduler/scheduler_config.json",
        json!({"sigma_max": 80.0}),
    );
    let args = "-m sdxl-edm -p sand -W 64 -H 64 --steps 3 --backend cpu --sampling-method euler";
    let expected = sandbox.generate(args);

    std::fs::remove_dir_all(sandbox.path("sdxl-edm/scheduler")).unwrap();
    let plain = json!({"latents_mean": null, "latents_std": null, "scaling_factor": 0.13025});
    sandbox.set_json("sdxl-edm/vae/config.json", plain);
    let unet = "sdxl-edm/unet/diffusion_pytorch_model.safetensors";
    TensorFile::read(sandbox.path(unet))
        .with("edm_mean", &[1, 4, 1, 1], &[-0.3, 0.2, 0.1, 0.4])
        .with("edm_std", &[1, 4, 1, 1], &[0.8, 1.2, 0.9, 1.1])
        .write(&sandbox, unet);
    assert_eq!(sandbox.generate(args), expected);
}

#[test]
fn an_unknown_tensor_in_a_network_is_refused_and_strays_outside_it_are_not() -> Result<()> {
    let sandbox = Sandbox::new();
    let unet = TensorFile::demo_unet();
    for name in [
        "model.diffusion_model.class_embedding.weight",
        "model.diffusion_model.conv_in.gate",
        "edm_novel",
    ] {
        let builder = with_demo_parts(&sandbox, &unet.clone().with(name, &[1], &[1.0]));
        assert_mentions(builder.clone().build().unwrap_err(), &[name]);
        let converted = builder
            .convert(WeightType::F16, sandbox.path("a.gguf"))
            .wait();
        assert_mentions(converted.unwrap_err(), &[name]);
    }

    let expected = sample(with_demo_parts(&sandbox, &unet));
    let strays = [
        "model_ema.decay",
        "embedding_manager.string_to_param.x",
        "lora_te_text_model_encoder_layers_0_mlp_fc1.lora_down.weight",
        "global_step",
    ];
    let merge = strays
        .iter()
        .fold(unet, |unet, name| unet.with(name, &[1], &[1.0]));
    assert_eq!(sample(with_demo_parts(&sandbox, &merge)), expected);
    Ok(())
}

#[test]
fn an_unknown_or_unsupported_setting_is_refused_by_name() {
    for (model, file, key, value) in [
        ("sd1", "unet/config.json", "novel_gate", json!(false)),
        (
            "sd1",
            "unet/config.json",
            "class_embed_type",
            json!("timestep"),
        ),
        ("sd1", "vae/config.json", "novel_gate", json!(2)),
        (
            "sd1",
            "scheduler/scheduler_config.json",
            "novel_gate",
            json!(true),
        ),
        (
            "sd1",
            "scheduler/scheduler_config.json",
            "thresholding",
            json!(true),
        ),
        (
            "sd1",
            "scheduler/scheduler_config.json",
            "num_train_timesteps",
            json!(500),
        ),
        (
            "sd3",
            "transformer/config.json",
            "qk_norm",
            json!("layer_norm"),
        ),
        (
            "flux1-dev",
            "scheduler/scheduler_config.json",
            "shift_terminal",
            json!(1.5),
        ),
        (
            "flux1-dev",
            "text_encoder_2/config.json",
            "layer_norm_epsilon",
            json!(0.1),
        ),
        (
            "klein",
            "transformer/config.json",
            "rope_theta",
            json!(10_000),
        ),
    ] {
        let sandbox = Sandbox::with(&[model]);
        sandbox.set_json(&format!("{model}/{file}"), json!({key: value}));
        let inspected = Engine::builder(sandbox.path(model)).inspect().wait();
        assert_mentions(inspected.unwrap_err(), &[key]);
    }
}

#[test]
fn a_folders_scheduler_sets_the_defaults() -> Result<()> {
    let sandbox = Sandbox::with(&["sd1"]);
    let of = |config: &str| {
        sandbox.write("sd1/scheduler/scheduler_config.json", config);
        defaults(Engine::builder(sandbox.path("sd1")))
    };
    let dpm = of(
        r#"{"_class_name": "DPMSolverMultistepScheduler", "use_karras_sigmas": true,
        "lambda_min_clipped": -Infinity, "solver_order": 2}"#,
    )?;
    assert_eq!(
        (dpm.sampler, dpm.scheduler),
        (Sampler::Dpmpp2m, Some(Scheduler::Karras))
    );

    let lcm = of(r#"{"_class_name": "LCMScheduler"}"#)?;
    assert_eq!(
        (lcm.sampler, lcm.steps, lcm.guidance),
        (Sampler::Lcm, 4, 1.0)
    );

    let stock = of(r#"{"_class_name": "PNDMScheduler", "rescale_betas_zero_snr": true}"#)?;
    assert_eq!(
        (stock.sampler, stock.scheduler),
        (Sampler::EulerA, Some(Scheduler::Discrete))
    );
    assert!((stock.sigmas[0] - ZERO_SNR_SIGMA).abs() < 0.1, "{stock:?}");

    let last_alpha_bar = 0.99_f64.powi(1000);
    let sigma_max = ((1.0 - last_alpha_bar) / last_alpha_bar).sqrt();
    let trained = of(&json!({"trained_betas": vec![0.01; 1000]}).to_string())?;
    assert!((trained.sigmas[0] - sigma_max).abs() < 0.01, "{trained:?}");
    Ok(())
}

#[test]
fn turbo_is_told_from_the_configuration_then_the_header_and_last_the_name() {
    let sandbox = Sandbox::with(&["sdxl"]);
    let assert_says = |model: &str, words: &[&str]| {
        let notes = sandbox
            .run(&format!(
                "-m {model} -p x -W 64 -H 64 --cfg-scale 1 --backend cpu"
            ))
            .stderr;
        assert_mentions(notes, words);
    };
    assert_says(
        "sdxl",
        &["SDXL Turbo (by its folder's configuration", "4 steps"],
    );
    sandbox.set_json(
        "sdxl/scheduler/scheduler_config.json",
        json!({"timestep_spacing": "leading"}),
    );
    std::fs::rename(sandbox.path("sdxl"), sandbox.path("sdxl-turbo-rival")).unwrap();
    assert_says(
        "sdxl-turbo-rival",
        &["SDXL (by its folder's configuration", "20 steps"],
    );

    for (name, architecture, said) in [
        (
            "a",
            Some("stable-diffusion-xl-turbo-v1"),
            "SDXL Turbo\n  (by its header)",
        ),
        (
            "sd_xl_turbo",
            Some("stable-diffusion-xl-v1-base"),
            "SDXL\n  (by its header)",
        ),
        ("sd_xl_turbo", None, "SDXL Turbo\n  (by its name alone)"),
        ("turbocharger", None, "SDXL\n  (nothing marks it as Turbo)"),
    ] {
        let header = architecture.map(|name| json!({"modelspec.architecture": name}));
        write_sparse_with_header(&sandbox, name, header);
        assert_mentions(sandbox.run(&format!("info {name}")).stdout, &[said]);
    }
}

fn write_sparse_with_header(sandbox: &Sandbox, name: &str, entries: Option<Value>) {
    let tensors = manifest("sdxl");
    let mut header: Value = serde_json::from_slice(&crate::synth::header(&tensors)[8..]).unwrap();
    header["__metadata__"] = entries.unwrap_or(json!({}));
    let header = header.to_string();
    let path = sandbox.write(
        name,
        [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat(),
    );
    let file = std::fs::File::options().write(true).open(path).unwrap();
    file.set_len((8 + header.len() + crate::synth::data_len(&tensors)) as u64)
        .unwrap();
}

#[test]
fn pruned_single_files_are_read_from_their_shapes() -> Result<()> {
    // BK-SDM's Small UNet, for which its paper gives 482 million parameters.
    let small = [
        "input_blocks.2.",
        "input_blocks.5.",
        "input_blocks.8.",
        "input_blocks.11.",
        "middle_block.",
    ];
    let sandbox = Sandbox::new();
    let mut entries = manifest("sd15");
    entries.retain(|entry| !small.iter().any(|block| entry.name.contains(block)));
    // Each up block loses its middle layer, and its last takes that place. Upsamplers stay.
    entries.retain(|entry| {
        ![1, 4, 7, 10]
            .iter()
            .any(|block| entry.name.contains(&format!("output_blocks.{block}.")))
    });
    for entry in &mut entries {
        for block in [2, 5, 8, 11] {
            if !entry.name.contains(".conv.") {
                entry.name = entry.name.replace(
                    &format!("output_blocks.{block}."),
                    &format!("output_blocks.{}.", block - 1),
                );
            }
        }
    }
    let info = Engine::builder(sandbox.write_sparse("small", &entries))
        .inspect()
        .wait()?;
    assert_eq!(info.parts[0].parameters / 1_000_000, 482);
    Ok(())
}

#[test]
fn a_taesd_in_its_authors_layout_is_the_same_network() {
    let sandbox = Sandbox::with(&["sd1", "taesd"]);
    let original = |prefixes: [Option<&'static str>; 2]| {
        let file = TensorFile::read(sandbox.path("taesd/diffusion_pytorch_model.safetensors"));
        file.renamed(|name| {
            let (half, layer) = name.split_once(".layers.")?;
            let (index, rest) = layer.split_once('.')?;
            let shift = usize::from(half == "decoder");
            Some(format!(
                "{}{}.{rest}",
                prefixes[shift]?,
                index.parse::<usize>().ok()? + shift
            ))
        })
    };
    original([Some("taesd_encoder."), Some("taesd_decoder.")]).write(&sandbox, "both");
    original([None, Some("")]).write(&sandbox, "decoder");
    let args = "-m sd1 -p sand -W 64 -H 128 --steps 2 --backend cpu";
    let run = |flags: &str| sandbox.generate(&format!("{args} {flags}"));
    assert_eq!(run("--taesd decoder"), run("--taesd taesd"));
    assert_eq!(
        run("--taesd both -i input.png"),
        run("--taesd taesd -i input.png")
    );
    // The VAE encodes for a lone decoder.
    assert_ne!(
        run("--taesd decoder -i input.png"),
        run("--taesd taesd -i input.png")
    );
}

#[cfg(unix)]
#[test]
fn a_model_that_is_overwritten_in_use_gives_an_error_or_its_old_weights() -> Result<()> {
    use rushlight::FrameBudget;

    use crate::support::{assert_psnr_above, generate, quick, tick_until_sampled};

    let sandbox = Sandbox::new();
    let unet = TensorFile::demo_unet();
    let path = sandbox.path("unet.safetensors");

    let engine = with_demo_parts(&sandbox, &unet).build()?;
    let expected = generate(&engine, quick("sand"));
    std::fs::rename(sandbox.write("update", "another model"), &path)?;
    assert_eq!(generate(&engine, quick("sand")), expected);

    let unmapped = with_demo_parts(&sandbox, &unet).mmap(false).build()?;
    sandbox.write("unet.safetensors", "");
    assert_psnr_above(
        &generate(&unmapped, quick("sand")),
        &expected,
        60.0,
        "unmapped",
    );

    // Truncated in the middle of a job, whose next read of a weight faults.
    let engine = with_demo_parts(&sandbox, &unet).build()?;
    let budget = FrameBudget::ticked();
    let mut job = engine.paced(budget).spawn(quick("sand").steps(50));
    tick_until_sampled(&mut job, 1);
    sandbox.write("unet.safetensors", "");
    assert_mentions(
        job.wait().unwrap_err(),
        &["unet.safetensors", "overwritten"],
    );
    assert_mentions(
        engine.generate(&quick("sand")).unwrap_err(),
        &["overwritten"],
    );
    Ok(())
}
