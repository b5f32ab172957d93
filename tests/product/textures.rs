//! `texture`: whole materials, their files, and lists of them.

use rushlight::image::{ColorType, DynamicImage, RgbaImage};

use crate::support::{Sandbox, assert_mentions, failed, psnr, seams};
use crate::synth;

const SMALL: &str = "--size 64 --steps 2";

fn mean(map: &DynamicImage) -> f64 {
    map.to_luma8().iter().map(|&level| f64::from(level)).sum::<f64>() / f64::from(map.width() * map.height())
}

fn names(sandbox: &Sandbox, folder: &str) -> Vec<String> {
    let mut names: Vec<String> = sandbox
        .path(folder)
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

#[test]
fn cobblestone_is_seamless_in_every_map_and_metal_is_more_metallic() {
    let sandbox = Sandbox::new();
    sandbox.run("texture -p grey+cobblestone --steps 8 -o deep/stone");
    sandbox.run("texture -p polished+metal+plates --steps 8 -o deep/metal");
    let map = |material: &str, name: &str| sandbox.picture(&format!("deep/{material}/{name}.png"));
    assert_eq!(
        names(&sandbox, "deep/stone").join(" "),
        "albedo.png ao.png height.png material.glb metallic.png normal.png orm.png preview.png roughness.png"
    );
    for name in ["albedo", "roughness", "metallic", "normal", "height", "ao", "orm"] {
        assert!(seams(&map("stone", name)).iter().all(|&seam| seam < 1.1), "{name}: {:?}", seams(&map("stone", name)));
    }
    assert!(mean(&map("metal", "metallic")) > mean(&map("stone", "metallic")) + 50.0);
    assert!(mean(&map("metal", "roughness")) < mean(&map("stone", "roughness")) - 20.0);
    assert_eq!(map("stone", "height").color(), ColorType::L16);
    let length = |pixel: &rushlight::image::Rgb<f32>| {
        pixel.0.iter().map(|level| (2.0 * level - 1.0).powi(2)).sum::<f32>().sqrt()
    };
    assert!(
        map("stone", "normal").to_rgb32f().pixels().all(|pixel| (length(pixel) - 1.0).abs() < 0.01 && pixel[2] > 0.5)
    );
    for (channel, name) in ["ao", "roughness", "metallic"].into_iter().enumerate() {
        assert!(map("stone", "orm").as_bytes().iter().skip(channel).step_by(3).eq(map("stone", name).as_bytes()));
    }
}

#[test]
fn a_photograph_and_a_large_size_tile_too() {
    let sandbox = Sandbox::new();
    sandbox.run("card -o . --materials --guid 00000000-0000-0000-0000-000000000001");
    sandbox.run("-p green+marble --steps 4 -s 3 -o photo.png");
    sandbox.refuses("texture -i photo.png", &["--materials-model", "prs-eth/marigold-iid-appearance-v1-1"]);
    sandbox.run("texture -i photo.png --steps 4 -o photo --materials-model nvigi.plugin.sd.ggml/{00000000-0000-0000-0000-000000000001}/model.gguf");
    sandbox.run("texture -p green+marble --steps 4 --size 330 -o large");
    assert!(
        seams(&sandbox.picture("photo.png")).iter().all(|&seam| seam > 1.1)
            && sandbox.picture("large/orm.png").width() == 330
    );
    for name in ["photo/albedo", "photo/normal", "large/albedo", "large/roughness", "large/normal"] {
        let found = seams(&sandbox.picture(&format!("{name}.png")));
        assert!(found.iter().all(|&seam| seam < 1.1), "{name}: {found:?}");
    }
}

#[test]
fn a_normals_model_gives_the_normals() {
    let sandbox = Sandbox::with(&["sd2", "sd1"]);
    let path = "sd2/unet/diffusion_pytorch_model.safetensors";
    let bytes = std::fs::read(sandbox.path(path)).unwrap();
    let widen = |(name, tensor): (String, safetensors::tensor::TensorView)| {
        let mut dims = tensor.shape().to_vec();
        dims.iter_mut().skip(1).take(usize::from(name == "conv_in.weight")).for_each(|channels| *channels = 8);
        synth::Entry { twin: name.clone(), name, dims }
    };
    sandbox.write(
        path,
        synth::safetensors(
            &safetensors::SafeTensors::deserialize(&bytes)
                .unwrap()
                .tensors()
                .into_iter()
                .map(widen)
                .collect::<Vec<_>>(),
        ),
    );
    let mut config: serde_json::Value =
        serde_json::from_slice(&std::fs::read(sandbox.path("sd2/unet/config.json")).unwrap()).unwrap();
    config["in_channels"] = 8.into();
    sandbox.write("sd2/unet/config.json", config.to_string());
    sandbox.write("sd2/model_index.json", r#"{"prediction_type": "normals", "default_processing_resolution": 64}"#);
    sandbox.write(
        "sd2/scheduler/scheduler_config.json",
        r#"{"prediction_type": "v_prediction", "timestep_spacing": "trailing"}"#,
    );

    sandbox.run(&format!("texture -p lava {SMALL} -o estimated"));
    sandbox.run(&format!("texture -p lava {SMALL} -o predicted --normals-model sd2"));
    let same =
        |name| sandbox.picture(&format!("estimated/{name}.png")) == sandbox.picture(&format!("predicted/{name}.png"));
    assert!(same("albedo") && same("height") && !same("normal"));
    sandbox.refuses("texture -p lava --normals-model sd1", &["--normals-model", "sd1"]);
    sandbox.refuses("-m sd2 -p lava", &["makes no pictures"]);
}

#[test]
fn presets_set_the_names_the_packing_and_the_direction() {
    let sandbox = Sandbox::new();
    for preset in ["gltf", "unreal", "unity", "godot"] {
        sandbox.run(&format!("texture -p rusty+metal+plates {SMALL} --preset {preset} -o {preset}"));
    }
    let map = |name: &str| sandbox.picture(&format!("{name}.png")).into_rgba8();
    let pairs = |a: &str, b: &str| map(a).pixels().zip(map(b).pixels()).map(|(a, b)| (a.0, b.0)).collect::<Vec<_>>();
    assert!(pairs("gltf/normal", "unreal/T_Normal").iter().all(|(up, down)| *down == [up[0], 255 - up[1], up[2], 255]));
    assert!(pairs("gltf/orm", "unity/MaskMap").iter().all(|(orm, mask)| *mask == [orm[2], orm[0], 0, 255 - orm[1]]));
    assert!(
        map("gltf/orm") == map("unreal/T_ORM")
            && map("gltf/normal") == map("godot/normal")
            && map("gltf/albedo") == map("unity/BaseMap")
    );
}

/// With another author's decoder.
fn decoded(blocks: &[u8], side: u32, two_channels: bool) -> DynamicImage {
    let mut picture = RgbaImage::new(side, side);
    for (index, block) in (0..(side / 4).pow(2)).zip(blocks.chunks(16)) {
        let (mut pixels, size) = ([0; 64], if two_channels { 2 } else { 4 });
        if two_channels {
            bcdec_rs::bc5(block, &mut pixels, 8, false)
        } else {
            bcdec_rs::bc7(block, &mut pixels, 16)
        }
        for (i, pixel) in (0..16).zip(pixels.chunks(size)) {
            picture[(index % (side / 4) * 4 + i % 4, index / (side / 4) * 4 + i / 4)].0[..size].copy_from_slice(pixel);
        }
    }
    picture.into()
}

#[test]
fn compressed_maps_decode_to_the_plain_ones() {
    let sandbox = Sandbox::new();
    for format in ["png", "dds", "ktx2"] {
        sandbox.run(&format!("texture -p red+brick+wall {SMALL} --format {format} -o out"));
    }
    // Vulkan's and DXGI's numbers for BC7 in sRGB, BC7 and BC5.
    for (name, vulkan, dxgi) in [("albedo", 146, 99), ("orm", 145, 98), ("normal", 141, 83)] {
        let [ktx2, dds] =
            ["ktx2", "dds"].map(|format| std::fs::read(sandbox.path(&format!("out/{name}.{format}"))).unwrap());
        let (ktx2, word) =
            (ktx2::Reader::new(ktx2).unwrap(), |at: usize| u32::from_le_bytes(dds[at..at + 4].try_into().unwrap()));
        assert_eq!(
            (ktx2.header().format.unwrap().value(), ktx2.levels().len(), word(128), word(28)),
            (vulkan, 7, dxgi, 7)
        );
        assert!(ktx2.levels().flat_map(|level| level.data).eq(&dds[148..]));
        let mut plain = sandbox.picture(&format!("out/{name}.png")).into_rgb8();
        plain.pixels_mut().filter(|_| name == "normal").for_each(|pixel| pixel[2] = 0);
        let agreement = psnr(&decoded(&dds[148..], 64, name == "normal"), &plain.into());
        assert!(agreement > 35.0, "{name}: {agreement} dB");
    }
}

#[test]
fn a_list_is_shared_out_resumed_and_not_stopped_by_a_line() {
    let sandbox = Sandbox::new();
    sandbox.write("list.txt", "\u{FEFF}lava\r\n\r\n../../up/and.out\r\n<lora:absent>\r\nlava\r\n");
    let line = format!("texture --list list.txt {SMALL} -o out");
    sandbox.run(&format!("{line} --shard 2/2"));
    assert_eq!(names(&sandbox, "out").len(), 2);
    let output = sandbox.command(&line).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout).matches("skipped").count(), 2);
    assert_mentions(failed(output), &["1 of 2 lines", "line 4", "absent"]);
    // The checksums are zlib's CRC-32.
    assert_eq!(names(&sandbox, "out"), ["lava-5a71b90e", "lava-5a71b90e-2", "up-and-out-3de27177"]);
    assert!(sandbox.picture("out/lava-5a71b90e/albedo.png") != sandbox.picture("out/lava-5a71b90e-2/albedo.png"));

    sandbox.write("two.txt", "lava\nsand");
    sandbox.run("txt2img --list two.txt -W 64 -H 64 --steps 2 -o pictures");
    sandbox.run("txt2img -p lava -W 64 -H 64 --steps 2");
    assert!(
        sandbox.picture("pictures/lava-5a71b90e.png") == sandbox.picture("output.png")
            && names(&sandbox, "pictures").len() == 2
    );
    sandbox.refuses("texture --list two.txt --shard 3/2", &["--shard"]);
    sandbox.refuses("texture -p lava -o output.png", &["output.png"]);
}
