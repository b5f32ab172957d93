use super::Parameters;

fn args(text: &str) -> String {
    let options = text.parse::<Parameters>().unwrap().options().into_iter();
    let arg = |(name, value): (String, Option<String>)| match value {
        Some(value) => format!("--{name}={value}"),
        None => format!("--{name}"),
    };
    Vec::from_iter(options.map(arg)).join(" ")
}

fn random_text(rng: &mut fastrand::Rng) -> String {
    const PIECES: [&str; 16] = [
        "a",
        "é猫",
        " ",
        ",",
        ":",
        "\"",
        "\\",
        "\n",
        "\r\n",
        "\0",
        "\t",
        "x",
        "1",
        "Negative prompt: ",
        "\nSteps: 1, ",
        "Hires upscale: 2",
    ];
    (0..rng.usize(..6))
        .map(|_| PIECES[rng.usize(..PIECES.len())])
        .collect()
}

#[test]
fn any_prompts_and_values_are_read_back_as_they_were_written() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..20_000 {
        let mut written = Parameters {
            prompt: random_text(&mut rng),
            negative_prompt: random_text(&mut rng),
            ..Parameters::default()
        };
        for key in ["Steps", "Model", "Mask path", "Size"] {
            written.add(key, random_text(&mut rng));
        }
        written.add("Version", "rushlight 0.1.0");
        // A PNG cannot hold a zero byte.
        let text = written.to_string().replace('\0', " ");
        assert_eq!(text.parse::<Parameters>().unwrap(), written, "{text:?}");
    }
}

#[test]
fn any_text_is_translated_or_refused() {
    let mut rng = fastrand::Rng::with_seed(2);
    for _ in 0..20_000 {
        let text = String::from_iter((0..4).map(|_| random_text(&mut rng)));
        match text.parse::<Parameters>() {
            Ok(parameters) => assert!(
                parameters
                    .options()
                    .iter()
                    .any(|(name, _)| name == "prompt")
            ),
            Err(_) => assert!(!text.contains("\nSteps: ")),
        }
    }
}

#[test]
fn a_second_pass_of_automatic1111_has_its_strength_and_runs_its_steps() {
    let text = "a cat\r\nNegative prompt: dog \r\nSteps: 20, Sampler: DPM++ 2M, Schedule type: Karras, \
                CFG scale: 7, Seed: 1, Size: 512x768, Model hash: 6ce0161689, Model: v1-5, \
                Denoising strength: 0.5, RNG: NV, Hires upscale: 1.5, Hires steps: 10, \
                Hires upscaler: Latent (nearest), Lora hashes: \"a: 1, b: 2\", ENSD: 31337, \
                Version: v1.10.1\nTemplate: a cat";
    assert_eq!(
        args(text),
        "--cfg-scale=7 --height=768 --hires --hires-denoising-strength=0.5 --hires-scale=1.5 \
         --hires-steps=20 --hires-upscaler=latent-nearest --negative-prompt=dog --prompt=a cat \
         --rng=cuda --sampling-method=DPM++ 2M --scheduler=Karras --seed=1 --steps=20 --width=512"
    );
    let parameters: Parameters = text.parse().unwrap();
    assert_eq!(parameters.unsupported_fields(), ["ENSD: 31337"]);
    assert!(parameters.missing_options().is_empty());
}

#[test]
fn inpainting_by_automatic1111_needs_its_pictures() {
    let text = "Steps: 8, Seed: 3, Denoising strength: 0.75, Mask blur: 4, \
                Mask mode: Inpaint not masked, Inpaint area: Only masked, Masked area padding: 16";
    assert_eq!(
        args(text),
        "--invert-mask --mask-blur=4 --mask-padding=16 --only-masked --prompt= --seed=3 --steps=8 \
         --strength=0.75"
    );
    let parameters: Parameters = text.parse().unwrap();
    assert_eq!(parameters.missing_options(), ["init-img", "mask"]);
}
