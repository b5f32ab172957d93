//! The self-check, autotuning and recovery, with faults planted in the emulator's kernels.
#![cfg(all(feature = "cuda", target_os = "linux", target_arch = "x86_64"))]

use std::path::PathBuf;
use std::process::Output;

use anyhow::Result;
use rushlight::image::DynamicImage;
use rushlight::{Engine, Error, ModelSource};

use crate::cuda::{F16_PSNR, is_on_emulator, launcher, rerun_on_emulator};
use crate::json_report::JsonReport;
use crate::support::{
    F32_PSNR, Sandbox, assert_failure, assert_mentions, assert_psnr_above, assert_success,
    generate, quick,
};

const REQUEST: &str = "-p red+brick+wall -W 64 -H 64 --steps 1 --cfg-scale 1 --autotune 0";
/// Its VAE has GEMMs that are worth tuning.
const TUNED_REQUEST: &str = "-p lava -W 64 -H 64 --steps 1 --cfg-scale 1";

/// A machine with an emulated GPU, and a cache of its own.
struct Machine(Sandbox);

struct Picture {
    image: DynamicImage,
    log: String,
}

impl Picture {
    /// Whether the emulator says that it has run a kernel with this in its name.
    fn ran(&self, kernel: &str) -> bool {
        let mut lines = self.log.lines();
        lines.any(|line| line.starts_with("kernel ") && line.contains(kernel))
    }
}

impl Machine {
    fn new() -> Self {
        Self(Sandbox::new())
    }

    fn try_run(&self, args: &str, quirks: &str) -> Output {
        let mut command = self.0.command(args);
        command.env("RUSHLIGHT_CACHE", self.0.path("cache"));
        launcher::use_emulator(&mut command, &format!("report {quirks}"));
        command.output().unwrap()
    }

    #[track_caller]
    fn generate(&self, args: &str, quirks: &str) -> Picture {
        let log = assert_success(self.try_run(&format!("{args} -v -o out.png"), quirks)).stderr;
        let image = self.0.image("out.png");
        Picture { image, log }
    }

    fn on_cpu(&self) -> DynamicImage {
        self.0.generate(&format!("{REQUEST} --backend cpu"))
    }

    fn exact(&self) -> DynamicImage {
        self.0
            .generate(&format!("{REQUEST} --backend cpu --type f32"))
    }

    fn journal(&self) -> PathBuf {
        let folder = &self.0.list("cache")[0];
        self.0.path(&format!("cache/{folder}/journal.jsonl"))
    }

    fn tuned_lines(&self) -> Vec<String> {
        let journal = std::fs::read_to_string(self.journal()).unwrap();
        let lines = journal.lines().filter(|line| line.contains("tuned"));
        lines.map(String::from).collect()
    }
}

#[test]
fn a_wrong_failing_or_faulting_variant_gives_way_to_a_simpler_one() {
    for (fault, reason) in [
        ("wrong", "is expected"),
        ("failing", "OUT_OF_RESOURCES"),
        ("faulting", "LAUNCH_FAILED"),
    ] {
        let machine = Machine::new();
        let quirks = format!("{fault}=attention_40_f16 {fault}=norm_one_pass");
        let first = machine.generate(REQUEST, &quirks);
        let warning = "attention_40_f16 failed its self-check";
        assert_mentions(&first.log, &[warning, reason, "diffusion=cuda0"]);
        assert_psnr_above(&first.image, &machine.exact(), F16_PSNR, fault);

        let second = machine.generate(REQUEST, &quirks);
        assert_mentions(&second.log, &[warning, reason]);
        assert!(!second.ran("attention_40_f16") && second.ran("attention_64_f16"));
        assert!(second.image == first.image);
    }
}

#[test]
fn only_the_variants_that_a_request_needs_are_checked_and_only_once() {
    let machine = Machine::new();
    let first = machine.generate(REQUEST, "wrong=bf16 wrong=rope wrong=attention_160");
    assert!(!first.log.contains("self-check"), "{}", first.log);
    let journal = || std::fs::read_to_string(machine.journal()).unwrap();
    let before = journal();
    assert!(machine.generate(REQUEST, "").image == first.image);
    assert_eq!(journal(), before);

    // Another driver has verdicts of its own.
    machine.generate(REQUEST, "graphics");
    assert_eq!(machine.0.list("cache").len(), 2);
}

#[test]
fn a_check_that_never_returned_counts_as_failed_until_the_doctor_rechecks() {
    let machine = Machine::new();
    let quirks = "aborting=attention_40_f16";
    assert_eq!(machine.try_run(REQUEST, quirks).status.code(), Some(134));
    for _ in 0..2 {
        let picture = machine.generate(REQUEST, quirks);
        assert_mentions(&picture.log, &["attention_40_f16", "never returned"]);
        assert_psnr_above(&picture.image, &machine.exact(), F16_PSNR, quirks);
    }
    let doctor = |flags: &str| {
        let output = machine.try_run(
            &format!("doctor --quick --json --backend cuda0 {flags}"),
            "sm=86",
        );
        JsonReport::parse(&assert_success(output).stdout)
    };
    assert_mentions(doctor("").get("devices.0.self_check"), &["never returned"]);
    assert_eq!(doctor("--recheck").get("devices.0.self_check"), "passed");
}

#[test]
fn without_a_working_variant_the_next_dtype_is_taken_and_then_the_next_executor() {
    let machine = Machine::new();
    let in_f32 = machine.generate(REQUEST, "wrong=f16");
    assert_mentions(&in_f32.log, &["diffusion=cuda0"]);
    assert_psnr_above(&in_f32.image, &machine.exact(), F32_PSNR, "f32");

    let machine = Machine::new();
    for _ in 0..2 {
        let on_cpu = machine.generate(REQUEST, "wrong=gemm");
        assert_mentions(
            &on_cpu.log,
            &["failed its self-check", "so cpu is used in its place"],
        );
        assert!(on_cpu.image == machine.on_cpu());
    }
    let named = machine.try_run(&format!("{REQUEST} --backend cuda0"), "wrong=gemm");
    assert_eq!(named.status.code(), Some(1));
    let stderr = String::from_utf8(named.stderr).unwrap();
    assert_mentions(stderr, &["error: cuda0", "failed its self-check"]);
}

#[test]
fn a_device_that_is_lost_before_its_check_is_not_blamed_on_a_kernel() {
    let machine = Machine::new();
    let named = machine.try_run(&format!("{REQUEST} --backend cuda0"), "lost");
    assert_mentions(assert_failure(named), &["LAUNCH_FAILED"]);
    assert!(machine.generate(REQUEST, "lost").image == machine.on_cpu());
    assert!(!machine.generate(REQUEST, "").log.contains("self-check"));
}

#[test]
fn a_lost_device_is_recovered_on_the_next_request() -> Result<()> {
    if !is_on_emulator() {
        rerun_on_emulator(
            "self_check::a_lost_device_is_recovered_on_the_next_request",
            "lost-once",
        );
        return Ok(());
    }
    let engine = Engine::builder(ModelSource::demo()).build()?;
    let request = quick("lava").steps(1).guidance(1.0);
    let expected = generate(&engine, request.clone());
    assert!(matches!(engine.generate(&request), Err(Error::Device(_))));
    let output = engine.generate(&request)?;
    assert!(*output.image() == expected);
    assert!(
        output
            .report()
            .fit
            .modules
            .iter()
            .all(|module| module.device == "cuda0")
    );
    Ok(())
}

#[test]
fn tuning_takes_the_fastest_of_the_variants_that_give_the_same_bytes() {
    // Turing has two tiles, and for so few columns the estimate takes the smaller.
    let tuned = |quirks: &str| {
        let machine = Machine::new();
        let untuned = machine.generate(&format!("{TUNED_REQUEST} --autotune 0"), quirks);
        let quirks = format!("{quirks} slow=staged_64");
        let tuned = machine.generate(&format!("{TUNED_REQUEST} --autotune 600"), &quirks);
        assert!(tuned.image == untuned.image, "{quirks}");
        machine.tuned_lines().concat()
    };
    assert_mentions(tuned("sm=75"), &["128x128/"]);
    let same_order = tuned("sm=75 reordered=staged_128");
    assert!(
        same_order.contains("64x64/") && !same_order.contains("128x128/"),
        "{same_order}"
    );
}

#[test]
fn nothing_is_tuned_within_a_frame_budget() {
    let machine = Machine::new();
    let args = format!("bench {TUNED_REQUEST} --runs 1 --autotune 600 --frame-budget-ms 50");
    assert_success(machine.try_run(&args, ""));
    assert_eq!(machine.tuned_lines(), [""; 0]);
}

#[test]
fn a_damaged_or_unwritable_cache_changes_no_picture() -> Result<()> {
    let machine = Machine::new();
    let expected = machine.generate(REQUEST, "").image;
    let mut journal = std::fs::read(machine.journal())?;
    let mut rng = fastrand::Rng::with_seed(0);
    for _ in 0..20 {
        let index = rng.usize(..journal.len());
        journal[index] = rng.u8(..);
    }
    journal.truncate(journal.len() - 5);
    std::fs::write(machine.journal(), journal)?;
    assert!(machine.generate(REQUEST, "").image == expected);

    std::fs::remove_dir_all(machine.0.path("cache"))?;
    machine.0.write("cache", "a file, where a folder is needed");
    assert!(machine.generate(REQUEST, "").image == expected);
    let checked = machine.generate(REQUEST, "wrong=attention_40_f16");
    assert_psnr_above(&checked.image, &expected, F16_PSNR, "no cache");
    Ok(())
}

#[test]
fn cublas_is_used_only_if_it_is_asked_for_and_installed() {
    let machine = Machine::new();
    let args = format!("{REQUEST} --cublas");
    let absent = machine.generate(&args, "");
    assert_mentions(&absent.log, &["cuBLASLt is not installed"]);
    assert!(machine.generate(REQUEST, "cublas").image == absent.image);

    let installed = machine.generate(&args, "cublas");
    assert!(!installed.log.contains("warning"), "{}", installed.log);
    assert!(installed.image != absent.image);
    assert_psnr_above(&installed.image, &machine.exact(), F16_PSNR, "cuBLASLt");
}

#[test]
fn the_faster_of_two_gpus_comes_first_and_takes_the_layers_that_it_can_hold() {
    let machine = Machine::new();
    let quirks = "two-gpus slow-first";
    assert_mentions(machine.generate(REQUEST, quirks).log, &["diffusion=cuda1,"]);

    let weight_bytes = |flags: &str, quirks| {
        let args = format!("fit {REQUEST} --json --backend cuda0&cuda1 {flags}");
        let report = JsonReport::parse(&assert_success(machine.try_run(&args, quirks)).stdout);
        let modules = report.get("modules").as_array().unwrap().iter();
        let rows = modules.filter(|row| row["module"] == "diffusion");
        Vec::from_iter(rows.map(|row| row["weight_bytes"].as_f64().unwrap()))
    };
    let by_speed = weight_bytes("", quirks);
    assert!(by_speed[1] > 5.0 * by_speed[0], "{by_speed:?}");
    let by_memory = weight_bytes("--max-vram cuda0=3,cuda1=1", "two-gpus");
    assert!(
        (2.0..4.5).contains(&(by_memory[0] / by_memory[1])),
        "{by_memory:?}"
    );
}
