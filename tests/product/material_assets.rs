//! A material as an asset: its names, its stored settings, remaking it, and its variations.

use anyhow::Result;
use rushlight::image::imageops::Triangle;
use rushlight::{Engine, MapFormat, ModelSource, Preset, Request, TextureRequest};

use crate::support::{Sandbox, assert_mentions, assert_success, psnr};

const SMALL: &str = "-W 64 -H 64 --steps 2";

#[track_caller]
fn assert_same_files(sandbox: &Sandbox, a: &str, b: &str) {
    assert_eq!(sandbox.list(a), sandbox.list(b));
    for name in sandbox.list(a) {
        let read = |folder| sandbox.read(&format!("{folder}/{name}"));
        assert!(name.ends_with(".glb") || read(a) == read(b), "{a}/{name}");
    }
}

#[test]
fn materials_of_different_names_share_a_folder() {
    let sandbox = Sandbox::new();
    let texture = |flags: &str| sandbox.run(&format!("texture {SMALL} -o out {flags}"));
    texture("-p (red:1.2)+brick+wall --preset unreal");
    texture("-p lava --preset unreal --name ../Hot.Rock");
    texture("-p sand --name beach --format ktx2");
    texture("-p wet+SAND --preset godot");
    texture("-p water --preset unity --name hot_rock");
    let names = sandbox.list("out");
    let starting = |start: &str| {
        let ends = names.iter().filter_map(|name| name.strip_prefix(start));
        Vec::from_iter(ends).join(" ")
    };
    assert_eq!(
        starting("T_RedBrickWall_"),
        "BC.png H.png N.png ORM.png Preview.png"
    );
    assert_eq!(starting("M_"), "RedBrickWall.glb");
    assert_eq!(starting("T_Hot"), "");
    assert_eq!(
        starting("HotRock_"),
        "BaseMap.png Height.png MaskMap.png Material.glb Normal.png Preview.png"
    );
    assert_eq!(
        starting("wet_sand_"),
        "albedo.png height.png material.glb normal.png orm.png preview.png"
    );
    assert_eq!(starting("beach_a"), "lbedo.ktx2 o.ktx2");
    sandbox.assert_fails("texture --from out", &["several", "M_RedBrickWall.glb"]);
    sandbox.assert_fails("texture -p lava --name ///", &["--name"]);
}

#[test]
fn neither_a_prompt_that_starts_alike_nor_a_copy_of_a_glb_is_replaced() {
    let sandbox = Sandbox::new();
    let texture = |rest: &str| format!("texture {SMALL} --preset godot -o out -p a+b+c+d+e+{rest}");
    sandbox.run(&texture("lava"));
    let glb = sandbox.read("out/a_b_c_d_e_material.glb");
    sandbox.write("out/backup.glb", &glb);
    sandbox.assert_fails(&texture("sand"), &["another prompt"]);
    sandbox.run(&texture("sand --name a_b_c_d_e"));
    assert_ne!(sandbox.read("out/a_b_c_d_e_material.glb"), glb);
    assert_eq!(sandbox.read("out/backup.glb"), glb);
}

#[test]
fn a_material_is_made_again_from_its_settings_whatever_they_are() {
    let sandbox = Sandbox::with(&["esrgan-x2", "taesd"]);
    let choices = [
        "-n moss --cfg-scale 2.5",
        "--literal",
        "--sampling-method euler_a --eta 0.7",
        "--rng cpu",
        "--scheduler karras",
        "--clip-skip 2",
        "--circularx",
        "--hires-scale 1.5 --hires-steps 2",
        "--upscale-model esrgan-x2",
        "--taesd taesd",
        "--type q8_0",
        "--vae-tile-size 6",
        "--preset unreal",
        "--format dds",
        "--name Odd",
        "--demo-materials",
        "--scm-mask 1,0,1",
        "--guidance-interval 0,0.5",
    ];
    let mut rng = fastrand::Rng::with_seed(7);
    for round in 0..6 {
        let is_chosen = |&(index, _): &(usize, _)| index % 6 == round || rng.u8(..4) == 0;
        let chosen = choices.into_iter().enumerate().filter(is_chosen);
        let flags = Vec::from_iter(chosen.map(|(_, flags)| flags)).join(" ");
        sandbox.run(&format!(
            "texture -p -old,+(lava) -s -1 -W 128 -H 64 --steps 3 {flags} -o a{round}"
        ));
        sandbox.run(&format!("texture --from a{round} -o b{round}"));
        assert_same_files(&sandbox, &format!("a{round}"), &format!("b{round}"));
    }
}

#[test]
fn info_shows_the_settings_and_one_command_gives_another_size() {
    let sandbox = Sandbox::new();
    sandbox.run("texture -p grey+cobblestone -s 5 --steps 8 --preset godot -o small");
    for path in ["small", "small/grey_cobblestone_orm.png"] {
        let words = [
            "256x256",
            "prompt: grey cobblestone",
            "seed: 5",
            "cfg-scale: 3",
            "demo",
        ];
        assert_mentions(sandbox.run(&format!("info {path}")).stdout, &words);
    }
    sandbox.run("texture --from small --size 512 -o large");
    sandbox.run("texture --from small -s 6 -o other");
    let albedo = |folder: &str| sandbox.image(&format!("{folder}/grey_cobblestone_albedo.png"));
    assert_eq!(albedo("large").width(), 512);
    let likeness = |folder| psnr(&albedo(folder).resize(256, 256, Triangle), &albedo("small"));
    assert!(likeness("large") > 30.0 && likeness("other") < 20.0);
    sandbox.assert_fails("texture --from .", &["not a material"]);
}

#[test]
fn a_photographs_material_keeps_its_source_and_is_named_after_it() -> Result<()> {
    let sandbox = Sandbox::with(&[]);
    std::fs::rename(sandbox.path("input.png"), sandbox.path("old wall.png"))?;
    sandbox.run("texture -i old+wall.png --preset unity -o first");
    sandbox.assert_fails("texture -i old+wall.png -b 2", &["no variations"]);
    std::fs::remove_file(sandbox.path("old wall.png"))?;
    sandbox.run("texture --from first -o second");
    assert_same_files(&sandbox, "first", "second");
    assert!(sandbox.path("second/OldWall_Source.png").exists());
    Ok(())
}

#[test]
fn the_command_remakes_what_the_library_made_with_a_lora() -> Result<()> {
    let sandbox = Sandbox::with(&["sd1", "lora-sd1"]);
    let engine = Engine::builder(ModelSource::from(sandbox.path("sd1"))).build()?;
    let request = Request::new("moss").size(64, 64).steps(2);
    let request = request.lora(sandbox.path("lora-sd1/style.safetensors"), -0.5);
    let material = engine.texture(&TextureRequest::new(request))?;
    material.save(sandbox.path("first"), Preset::Gltf, MapFormat::Png)?;
    sandbox.run("texture --from first/material.glb -o second");
    assert_same_files(&sandbox, "first", "second");
    Ok(())
}

#[cfg(unix)]
#[test]
fn stored_settings_neither_name_the_home_folder_nor_choose_where_to_write() -> Result<()> {
    let sandbox = Sandbox::with(&["taesd"]);
    let run = |args: &str| sandbox.command(args).env("HOME", sandbox.path("")).output();
    let taesd = sandbox.path("taesd");
    assert_success(run(&format!(
        "texture -p lava {SMALL} --taesd {} -o a",
        taesd.display()
    ))?);
    assert_mentions(sandbox.run("info a").stdout, &["taesd: ~/taesd"]);
    assert_success(run("texture --from a -o b")?);
    assert_same_files(&sandbox, "a", "b");

    let mut glb = sandbox.read("a/material.glb");
    let start = glb
        .windows(8)
        .position(|key| key == br#""prompt""#)
        .unwrap();
    glb[start..start + 8].copy_from_slice(br#""output""#);
    sandbox.write("a/material.glb", glb);
    sandbox.assert_fails("texture --from a", &["\"output\"", "cannot be used"]);
    Ok(())
}

#[test]
fn a_material_from_before_there_were_settings_is_still_replaced_whole() {
    let sandbox = Sandbox::new();
    // The CRC-32 of these nine digits is its standard check value.
    sandbox.write("out/T_Normal.png", "123456789");
    let json = r#"{"extras":{"rushlight":{"files":{"T_Normal.png":3421780262}}}}"#;
    sandbox.write("out/material.glb", format!("glTF{:16}{json}", ""));
    sandbox.assert_fails("texture --from out", &["before"]);
    sandbox.run(&format!("texture -p lava {SMALL} -o out"));
    assert!(!sandbox.path("out/T_Normal.png").exists());
}

#[test]
fn a_batch_gives_each_seeds_material_and_a_contact_sheet() {
    let sandbox = Sandbox::new();
    sandbox.run(&format!(
        "texture -p lava {SMALL} -s 9 -b 3 --preset unreal -o out"
    ));
    sandbox.run(&format!("texture -p lava {SMALL} -s 11 -o alone"));
    assert_eq!(sandbox.list("out"), ["10", "11", "9", "contact-sheet.png"]);
    assert_eq!(
        sandbox.read("out/11/T_Lava11_BC.png"),
        sandbox.read("alone/albedo.png")
    );
    // The third of four cells, under its label.
    let cell = sandbox
        .image("out/contact-sheet.png")
        .crop_imm(8, 574, 512, 512);
    assert!(
        cell == sandbox
            .image("alone/preview.png")
            .resize(512, 512, Triangle)
    );
}

#[test]
fn a_size_past_the_upscalers_scale_runs_it_again() {
    let sandbox = Sandbox::with(&["esrgan-x2"]);
    let flags = format!("texture -p lava {SMALL} --upscale-model esrgan-x2");
    sandbox.run(&format!("{flags} --size 256 -o sized"));
    sandbox.run(&format!("{flags} --upscale-repeats 2 -o repeated"));
    assert_same_files(&sandbox, "sized", "repeated");
}
