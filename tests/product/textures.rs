//! `texture`: whole materials, their files, and lists of prompts.

use anyhow::Result;
use rushlight::image::{ColorType, DynamicImage, Rgb, Rgba, RgbaImage};
use safetensors::SafeTensors;

use crate::support::{Sandbox, SeamScores, assert_failure, assert_mentions, psnr};
use crate::synth;

const SMALL: &str = "--size 64 --steps 2";

fn mean(map: &DynamicImage) -> f64 {
    let sum: f64 = map.to_luma8().iter().copied().map(f64::from).sum();
    sum / f64::from(map.width() * map.height())
}

/// `name` is a PNG's path without the extension.
fn open_map(sandbox: &Sandbox, name: &str) -> DynamicImage {
    sandbox.image(&format!("{name}.png"))
}

#[track_caller]
fn assert_seamless(sandbox: &Sandbox, name: &str) {
    SeamScores::of(&open_map(sandbox, name)).assert_seamless(name);
}

#[test]
fn cobblestone_is_seamless_in_every_map_and_metal_is_more_metallic() {
    let sandbox = Sandbox::new();
    sandbox.run("texture -p grey+cobblestone --steps 8 -o deep/stone");
    sandbox.run("texture -p polished+metal+plates --steps 8 -o deep/metal");
    let stone = |name: &str| open_map(&sandbox, &format!("deep/stone/{name}"));
    let metal = |name: &str| open_map(&sandbox, &format!("deep/metal/{name}"));
    assert_eq!(
        sandbox.list("deep/stone").join(" "),
        "albedo.png ao.png height.png material.glb metallic.png normal.png orm.png preview.png \
         roughness.png"
    );
    for name in "albedo roughness metallic normal height ao orm".split(' ') {
        assert_seamless(&sandbox, &format!("deep/stone/{name}"));
    }
    assert!(mean(&metal("metallic")) > mean(&stone("metallic")) + 50.0);
    assert!(mean(&metal("roughness")) < mean(&stone("roughness")) - 20.0);
    assert_eq!(stone("height").color(), ColorType::L16);
    for Rgb(channels) in stone("normal").to_rgb32f().pixels() {
        let [x, y, z] = channels.map(|channel| 2.0 * channel - 1.0);
        let length = (x * x + y * y + z * z).sqrt();
        assert!((length - 1.0).abs() < 0.01);
        assert!(z > 0.0);
    }
    let orm = stone("orm");
    for (channel, name) in ["ao", "roughness", "metallic"].into_iter().enumerate() {
        let packed = orm.as_bytes().iter().skip(channel).step_by(3);
        assert!(packed.eq(stone(name).as_bytes()), "{name}");
    }
}

#[test]
fn a_photograph_and_a_large_size_tile_too() {
    let sandbox = Sandbox::new();
    sandbox.run("-p green+marble --steps 4 -s 3 -o photo.png");
    sandbox.run("texture -i photo.png -o photo");
    sandbox.run("texture -i photo.png --strength 0.5 --steps 4 --demo-materials -o redrawn");
    sandbox.run("texture -p grey+cobblestone --steps 4 --size 330 --hires -o large");
    let input_scores = SeamScores::of(&sandbox.image("photo.png"));
    assert!(input_scores.x > SeamScores::LIMIT);
    assert!(input_scores.y > SeamScores::LIMIT);
    assert_eq!(sandbox.image("large/orm.png").width(), 330);
    for name in [
        "photo/albedo",
        "photo/normal",
        "redrawn/albedo",
        "redrawn/normal",
        "large/albedo",
        "large/roughness",
        "large/normal",
    ] {
        assert_seamless(&sandbox, name);
    }
}

/// Turns the tiny `sd2` into a Marigold normals model, whose UNet has 8 input channels.
fn convert_to_normals_model(sandbox: &Sandbox) -> Result<()> {
    let weights_path = "sd2/unet/diffusion_pytorch_model.safetensors";
    let bytes = std::fs::read(sandbox.path(weights_path))?;
    let mut entries = Vec::new();
    for (name, tensor) in SafeTensors::deserialize(&bytes)?.tensors() {
        let mut dims = tensor.shape().to_vec();
        if name == "conv_in.weight" {
            dims[1] = 8;
        }
        entries.push(synth::Entry {
            twin: name.clone(),
            name,
            dims,
        });
    }
    sandbox.write(weights_path, synth::safetensors(&entries));

    let config_path = "sd2/unet/config.json";
    let mut config: serde_json::Value =
        serde_json::from_slice(&std::fs::read(sandbox.path(config_path))?)?;
    config["in_channels"] = 8.into();
    sandbox.write(config_path, config.to_string());
    sandbox.write(
        "sd2/model_index.json",
        r#"{"prediction_type": "normals", "default_processing_resolution": 64}"#,
    );
    sandbox.write(
        "sd2/scheduler/scheduler_config.json",
        r#"{"prediction_type": "v_prediction", "timestep_spacing": "trailing"}"#,
    );
    Ok(())
}

#[test]
fn a_normals_or_depth_model_gives_the_relief() -> Result<()> {
    let sandbox = Sandbox::with(&["sd2", "sd1"]);
    convert_to_normals_model(&sandbox)?;
    sandbox.run(&format!("texture -p lava {SMALL} -o estimated"));
    sandbox.run(&format!(
        "texture -p lava {SMALL} -o predicted --normals-model sd2"
    ));
    for flags in ["", "--type f16"] {
        let guid = sandbox
            .run(&format!("card -o models --normals-model sd2 {flags}"))
            .stdout;
        let folder = format!("models/nvigi.plugin.sd.ggml/{}", guid.trim());
        let card: serde_json::Value =
            serde_json::from_slice(&sandbox.read(&format!("{folder}/nvigi.model.config.json")))?;
        let name = card["model"]["normals_model"].as_str().unwrap();
        sandbox.run(&format!(
            "texture -p lava {SMALL} -o carded --normals-model {folder}/{name}"
        ));
        assert!(
            psnr(
                &open_map(&sandbox, "carded/normal"),
                &open_map(&sandbox, "predicted/normal")
            ) > 40.0
        );
    }
    sandbox.assert_fails("texture -p lava --depth-model sd2", &["--depth-model"]);
    sandbox.set_json(
        "sd2/model_index.json",
        serde_json::json!({"prediction_type": "depth"}),
    );
    sandbox.run(&format!(
        "texture -p lava {SMALL} -o depth --depth-model sd2"
    ));
    for (name, is_unchanged) in [
        ("albedo", true),
        ("height", false),
        ("normal", false),
        ("ao", false),
    ] {
        let maps = ["estimated", "predicted", "depth"]
            .map(|folder| open_map(&sandbox, &format!("{folder}/{name}")));
        for index in 0..3 {
            assert_eq!(maps[index] == maps[(index + 1) % 3], is_unchanged, "{name}");
        }
    }
    sandbox.assert_fails(
        "texture -p lava --normals-model sd1",
        &["--normals-model", "sd1"],
    );
    sandbox.assert_fails("-m sd2 -p lava", &["makes no pictures"]);
    Ok(())
}

#[test]
fn presets_set_the_names_the_packing_and_the_normal_convention() {
    let sandbox = Sandbox::new();
    for preset in ["gltf", "unreal", "unity", "godot"] {
        sandbox.run(&format!(
            "texture -p rusty+metal {SMALL} --preset {preset} -o {preset}"
        ));
    }
    let map = |name: &str| open_map(&sandbox, name).into_rgba8();
    let y_up = map("gltf/normal");
    let y_down = map("unreal/T_RustyMetal_N");
    for (&Rgba([x, y, z, _]), flipped) in y_up.pixels().zip(y_down.pixels()) {
        assert_eq!(*flipped, Rgba([x, 255 - y, z, 255]));
    }
    let orm = map("gltf/orm");
    let mask_map = map("unity/RustyMetal_MaskMap");
    for (&Rgba([occlusion, roughness, metallic, _]), mask) in orm.pixels().zip(mask_map.pixels()) {
        assert_eq!(*mask, Rgba([metallic, occlusion, 0, 255 - roughness]));
    }
    assert!(orm == map("unreal/T_RustyMetal_ORM"));
    assert!(y_up == map("godot/rusty_metal_normal"));
    assert!(map("gltf/albedo") == map("unity/RustyMetal_BaseMap"));
}

/// Decodes a square image with an independent decoder. BC5 leaves blue at zero.
fn decode_blocks(blocks: &[u8], size: u32, is_bc5: bool) -> DynamicImage {
    let channels = if is_bc5 { 2 } else { 4 };
    let blocks_per_row = size / 4;
    let mut image = RgbaImage::new(size, size);
    for (block_index, block) in (0..blocks_per_row.pow(2)).zip(blocks.chunks(16)) {
        let mut pixels = [0; 64];
        if is_bc5 {
            bcdec_rs::bc5(block, &mut pixels, 4 * channels, false);
        } else {
            bcdec_rs::bc7(block, &mut pixels, 4 * channels);
        }
        for (pixel_index, pixel) in (0..16).zip(pixels.chunks(channels)) {
            let x = block_index % blocks_per_row * 4 + pixel_index % 4;
            let y = block_index / blocks_per_row * 4 + pixel_index / 4;
            let Rgba(target) = &mut image[(x, y)];
            target[..channels].copy_from_slice(pixel);
        }
    }
    image.into()
}

fn read_u32(bytes: &[u8], offset: usize) -> u32 {
    u32::from_le_bytes(bytes[offset..offset + 4].try_into().unwrap())
}

#[test]
fn compressed_maps_decode_to_the_pngs() -> Result<()> {
    const DDS_MIPMAP_COUNT_OFFSET: usize = 28;
    const DDS_FORMAT_OFFSET: usize = 128;
    const DDS_DATA_OFFSET: usize = 148;
    let sandbox = Sandbox::new();
    for format in ["png", "dds", "ktx2"] {
        sandbox.run(&format!(
            "texture -p red+brick+wall {SMALL} --format {format} -o {format}"
        ));
    }
    // Vulkan's and DXGI's numbers for BC7 in sRGB, BC7 and BC5.
    for (name, vulkan, dxgi) in [("albedo", 146, 99), ("orm", 145, 98), ("normal", 141, 83)] {
        let dds = std::fs::read(sandbox.path(&format!("dds/{name}.dds")))?;
        assert_eq!(read_u32(&dds, DDS_FORMAT_OFFSET), dxgi);
        assert_eq!(read_u32(&dds, DDS_MIPMAP_COUNT_OFFSET), 7);
        let blocks = &dds[DDS_DATA_OFFSET..];

        let ktx2 = std::fs::read(sandbox.path(&format!("ktx2/{name}.ktx2")))?;
        let ktx2 = ktx2::Reader::new(ktx2).unwrap();
        assert_eq!(ktx2.header().format.unwrap().value(), vulkan);
        assert_eq!(ktx2.levels().len(), 7);
        assert!(ktx2.levels().flat_map(|level| level.data).eq(blocks));

        let is_bc5 = name == "normal";
        let mut expected = open_map(&sandbox, &format!("png/{name}")).into_rgb8();
        if is_bc5 {
            for Rgb([_, _, blue]) in expected.pixels_mut() {
                *blue = 0;
            }
        }
        let db = psnr(&decode_blocks(blocks, 64, is_bc5), &expected.into());
        assert!(db > 35.0, "{name}: {db} dB");
    }
    Ok(())
}

#[test]
fn a_list_is_sharded_resumed_and_not_stopped_by_a_failing_line() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "list.txt",
        "\u{FEFF}lava\r\n\r\n../../up/and.out\r\n<lora:absent>\r\nlava\r\n",
    );
    let command = format!("texture --list list.txt {SMALL} -o out");
    sandbox.run(&format!("{command} --shard 2/2"));
    assert_eq!(sandbox.list("out").len(), 2);
    let output = sandbox.command(&command).output().unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout);
    assert_eq!(stdout.matches("skipped").count(), 2);
    assert_mentions(
        assert_failure(output),
        &["1 of 2 lines", "line 4", "absent"],
    );
    let names = sandbox.list("out");
    let [lava, lava_again, other] = &names[..] else {
        panic!("{names:?}");
    };
    assert_eq!(lava.strip_prefix("lava-").map(str::len), Some(16));
    assert_eq!(*lava_again, format!("{lava}-2"));
    assert!(other.starts_with("up-and-out-"), "{other}");
    let first = sandbox.image(&format!("out/{lava}/albedo.png"));
    let repeat = sandbox.image(&format!("out/{lava_again}/albedo.png"));
    assert!(first != repeat);

    sandbox.write("two.txt", "lava\nsand");
    sandbox.run("txt2img --list two.txt -W 64 -H 64 --steps 2 -o pictures");
    sandbox.run("txt2img -p lava -W 64 -H 64 --steps 2");
    let names = sandbox.list("pictures");
    assert_eq!(names.len(), 2);
    assert!(sandbox.image(&format!("pictures/{}", names[0])) == sandbox.image("output.png"));
    sandbox.assert_fails("texture --list two.txt --shard 3/2", &["--shard"]);
    sandbox.assert_fails("texture -p lava -o output.png", &["output.png"]);
}
