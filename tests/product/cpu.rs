//! The CPU's instruction sets, and their narrow arithmetic on the trained demo model.

use crate::support::{Sandbox, assert_failure, assert_mentions, assert_psnr_above, assert_success};

const REQUEST: &str = "-p mossy+cobblestone -W 128 -H 128 --steps 4 --backend cpu";

/// The error for an unknown one lists them.
fn instruction_sets(sandbox: &Sandbox) -> Vec<String> {
    let output = sandbox
        .command(REQUEST)
        .env("RUSHLIGHT_CPU", "z80")
        .output();
    let message = assert_failure(output.unwrap());
    assert_mentions(&message, &["RUSHLIGHT_CPU", "z80", "portable"]);
    let (_, names) = message.lines().next().unwrap().split_once("only ").unwrap();
    names.split(", ").map(String::from).collect()
}

#[test]
fn every_instruction_set_keeps_40_db_against_f32() {
    let sandbox = Sandbox::new();
    for weight_type in ["f16", "q8_0", "q4_0"] {
        let model = format!("{weight_type}.gguf");
        let demo = crate::support::demo_folder().display().to_string();
        let converted = sandbox
            .command(&format!("convert --type {weight_type} -o {model} -m"))
            .arg(demo)
            .output();
        assert_success(converted.unwrap());
        let args = format!("{REQUEST} -m {model}");
        let expected = sandbox.generate(&format!("{args} --type f32"));
        for set in instruction_sets(&sandbox) {
            let mut command = sandbox.command(&format!("{args} -o narrow.png"));
            assert_success(command.env("RUSHLIGHT_CPU", &set).output().unwrap());
            let label = format!("{weight_type} on {set}");
            assert_psnr_above(&sandbox.image("narrow.png"), &expected, 40.0, &label);
        }
    }
}

#[test]
fn a_profile_gives_the_peak_of_each_arithmetic() {
    let sandbox = Sandbox::new();
    let printed =
        sandbox.run("bench -W 64 -H 64 --steps 1 --runs 1 --backend cpu --profile --json");
    let report: serde_json::Value = serde_json::from_str(&printed.stdout).unwrap();
    assert!(report["peak_gflops"]["f32"].as_f64().unwrap() > 0.0);
}
