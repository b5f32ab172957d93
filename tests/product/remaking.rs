//! `--from`: making a picture again from its own settings.

use std::process::Command;

use rushlight::picture;

use crate::support::{Sandbox, assert_mentions, assert_success, data};

/// Each picture takes one choice from each of these. `|` separates the arguments.
const CHOICES: &[&[&str]] = &[
    &[
        "-p|red brick wall",
        "-p|(lava:1.3), \"hot\": [a|b]",
        "-p|sand\nNegative prompt: é猫 ",
        "-p||--literal",
    ],
    &["", "", "-n|blurry, grass", "-n|\nSteps: 9"],
    &["-W|64|-H|64", "-W|50|-H|70", "-W|96|-H|64"],
    &["--steps|2", "--steps|9", "--sigmas|8,2.5,0.3,0"],
    &["", "--cfg-scale|1", "--cfg-scale|4.3"],
    &["-s|-1", "-s|18446744073709551615", "-s|7|-b|2"],
    &["", "", "--variation-strength|0.2", "--variation-seed|3"],
    &[
        "",
        "--sampling-method|euler_a",
        "--sampling-method|dpm++2m_sde|--eta|0.4",
        "--sampling-method|heun",
        "--sampling-method|tcd",
        "--sampling-method|lcm",
    ],
    &["", "", "--scheduler|karras"],
    &["", "", "--rng|cpu", "--rng|cpu|--sampler-rng|cuda"],
    &["", "", "--clip-skip|2", "--prediction|v"],
    &["", "", "--circular", "--circularx"],
    &["", "", "--type|f32", "--type|q8_0", "--type|q4_0"],
    &[
        "",
        "",
        "--vae-tile-size|4x4",
        "--vae-relative-tile-size|2x2|--vae-tile-overlap|0.25",
        "--sequential-cfg",
    ],
    &[
        "",
        "",
        "--fast",
        "--guidance-interval|0.1,0.6",
        "--cache-option|interval=2,start=0.1",
    ],
    &[
        "",
        "",
        "",
        "--hires-scale|1.3",
        "--hires-width|100|--hires-steps|3|--hires-upscaler|lanczos",
    ],
    &[
        "",
        "",
        "-i|input.png",
        "-i|rotated.png|--strength|0.45",
        "-i|input.png|--mask|mask.png",
        "-i|input.png|--mask|mask.png|--invert-mask|--mask-blur|2.5",
        "-i|input.png|--mask|mask.png|--only-masked|--mask-padding|4",
        "-i|input.png|--outpaint|5,0,20,9|--mask-blur|1",
    ],
];
const SIZES: usize = 2;
const SECOND_PASSES: usize = 15;

fn random_args(rng: &mut fastrand::Rng) -> Vec<String> {
    let mut chosen = Vec::from_iter(
        CHOICES
            .iter()
            .map(|choices| choices[rng.usize(..choices.len())]),
    );
    if chosen.last().is_some_and(|pictures| !pictures.is_empty()) {
        chosen[SIZES] = [chosen[SIZES], "", "-W|72"][rng.usize(..3)];
    }
    if chosen.iter().any(|choice| choice.contains("--mask")) {
        chosen[SECOND_PASSES] = "";
    }
    let split = |choice: &str| match choice.strip_prefix("-p|(") {
        Some(prompt) => vec!["-p".into(), format!("({prompt}")],
        None => Vec::from_iter(choice.split('|').map(String::from)),
    };
    chosen
        .into_iter()
        .filter(|choice| !choice.is_empty())
        .flat_map(split)
        .collect()
}

/// Runs a command, and checks that its last picture is made again to the byte, without a warning that
/// it may not be.
#[track_caller]
fn assert_remade(sandbox: &Sandbox, command: &mut Command) {
    let _ = std::fs::remove_dir_all(sandbox.path("out"));
    std::fs::create_dir(sandbox.path("out")).unwrap();
    assert_success(command.args(["-o", "out/a.png"]).output().unwrap());
    let last = format!("out/{}", sandbox.list("out").pop().unwrap());
    let printed = sandbox.run(&format!("--from {last} -o again.png"));
    let settings = |name| picture::parameters(sandbox.path(name)).unwrap();
    assert_eq!(settings("again.png"), settings(&last), "{command:?}");
    assert!(
        sandbox.read("again.png") == sandbox.read(&last),
        "{command:?}"
    );
    assert!(
        !printed.stderr.contains("may not be the same"),
        "{}",
        printed.stderr
    );
}

#[test]
fn pictures_with_random_flags_are_made_again_to_the_byte() {
    let count = std::env::var("RUSHLIGHT_REMAKES").map_or(40, |count| count.parse().unwrap());
    let sandbox = Sandbox::with(&[]);
    let mut rng = fastrand::Rng::with_seed(7);
    for _ in 0..count {
        assert_remade(&sandbox, sandbox.command("").args(random_args(&mut rng)));
    }
}

#[test]
fn other_families_are_made_again_to_the_byte() {
    let sandbox = Sandbox::with(&[
        "klein",
        "sd3",
        "flux1-dev",
        "sd1",
        "lora-sd1",
        "control-sd1",
        "compact",
        "wan-a14b",
    ]);
    for args in [
        "-m klein -r input.png -r rotated.png -b 2",
        "-m sd3 -W 64 -H 64 --flow-shift 2.2",
        "-m flux1-dev -i input.png --guidance 2 --type q8_0",
        "-m sd1 -W 64 -H 64 --lora lora-sd1/style.safetensors --lora-strength 0.7",
        "-m sd1 -W 64 -H 64 --control-net control-sd1 --control-image input.png",
        "-W 64 -H 64 --upscale-model compact/model.safetensors --upscale-tile-size 96",
        "-W 64 -H 64 --upscale-model compact/model.safetensors --hires",
        "-m wan-a14b -i input.png --moe-boundary 0.9 --high-noise-cfg-scale 2",
        "-m wan-a14b -i input.png --high-noise-steps 2 --sampling-method euler_a --eta 0.5",
    ] {
        assert_remade(
            &sandbox,
            &mut sandbox.command(&format!("-p wall --steps 3 {args}")),
        );
    }
}

#[test]
fn flags_override_the_settings_and_without_leaves_them_out() {
    let sandbox = Sandbox::with(&[]);
    let base = "-p sand --steps 2 -W 64 -H 64";
    sandbox.run(&format!(
        "{base} -s 3 -i input.png --mask mask.png --mask-blur 2 --circular -o a.png"
    ));
    let changed =
        sandbox.generate("--from a.png -s 4 -p lava --without circular --without init-img");
    assert!(changed == sandbox.generate("-p lava --steps 2 -W 64 -H 64 -s 4"));
    sandbox.assert_fails("--from a.png --without fast", &["fast", "no such setting"]);
    sandbox.assert_fails("--from input.png", &["input.png", "no settings"]);

    std::fs::copy(sandbox.path("rotated.png"), sandbox.path("input.png")).unwrap();
    let printed = sandbox.run("--from a.png -o b.png");
    assert_mentions(printed.stderr, &["may not be the same", "Init image hash"]);
}

#[test]
fn a_picture_of_automatic1111s_gives_its_settings() {
    let sandbox = Sandbox::with(&[]);
    let save = |fields: &str| {
        let text = format!(
            "lava\nNegative prompt: sand\nSteps: 3, CFG scale: 2, Seed: 5, Size: 64x96, {fields}"
        );
        picture::save(
            &sandbox.image("input.png"),
            sandbox.path("a.png"),
            Some(&text),
        )
        .unwrap();
    };
    save("Sampler: DPM++ 2M Karras, Model: dream, Face restoration: GFPGAN, Version: v1.6.0");
    sandbox.assert_fails("--from a.png", &["dream", "-m"]);
    let mut command = sandbox.command("--from a.png -o b.png -m");
    let printed = assert_success(command.arg(crate::support::demo_folder()).output().unwrap());
    assert_mentions(
        printed.stderr,
        &["not supported", "Face restoration: GFPGAN"],
    );
    let mut command = sandbox.command(
        "-p lava -n sand --steps 3 --cfg-scale 2 -s 5 -W 64 -H 96 --scheduler karras -o c.png",
    );
    command.args(["--sampling-method", "dpm++2m", "-m"]);
    assert_success(command.arg(crate::support::demo_folder()).output().unwrap());
    assert!(sandbox.read("b.png") == sandbox.read("c.png"));

    save("Sampler: Restart");
    sandbox.assert_fails("--from a.png", &["a.png", "Restart", "--sampling-method"]);
    sandbox.run("--from a.png --sampling-method euler -o b.png");
    save("Denoising strength: 0.5");
    sandbox.assert_fails("--from a.png", &["--init-img"]);
    sandbox.run("--from a.png -i input.png -o b.png");
}

#[test]
fn a_picture_with_settings_of_version_1_is_made_again() {
    let sandbox = Sandbox::new();
    std::fs::copy(data("demo/settings-1.png"), sandbox.path("old.png")).unwrap();
    let flags = "-p mossy+cobblestone -n sand -W 64 -H 64 --steps 3 -s 8 --sampling-method euler_a --circularx";
    assert!(sandbox.generate("--from old.png") == sandbox.generate(flags));
}
