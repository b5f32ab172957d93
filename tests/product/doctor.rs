//! `doctor`.

use crate::support::{Sandbox, assert_mentions};

#[test]
fn the_cpu_is_checked_and_a_workload_is_timed_op_by_op() {
    let sandbox = Sandbox::new();
    let text = sandbox.run("doctor --quick --backend candle").stdout;
    assert_mentions(text, &["candle: ", "self-check: passed"]);
    sandbox.assert_fails("doctor --backend tpu0", &["tpu0", "cpu"]);
    sandbox.assert_fails("doctor --workload sd16", &["sd16", "klein"]);

    let report = sandbox.json("doctor --backend cpu --workload sd15");
    assert_eq!(report.get("devices.0.self_check"), "passed");
    let number = |path: &str| {
        report
            .get(&format!("devices.0.timings.0.{path}"))
            .as_f64()
            .unwrap()
    };
    // PyTorch's FLOP counter gives 0.80 TFLOP for each half of CFG.
    let teraflops = number("gflops") * number("step_s") / 1e3;
    assert!((1.55..1.65).contains(&teraflops), "{teraflops}");
    assert!(number("ops.0.seconds") > 0.0 && number("ops.0.gb_per_s") > 0.0);
}

#[cfg(all(feature = "cuda", target_os = "linux", target_arch = "x86_64"))]
#[test]
fn every_generation_of_nvidia_gpu_passes_and_gets_its_own_variants() {
    use crate::json_report::JsonReport;

    for (capability, variant) in [
        (75, "gemm_staged_128x128_f16"),
        (89, "gemm_fp8_bf16"),
        (90, "gemm_wgmma_128x256_f16"),
    ] {
        let args = "doctor --quick --json --backend cuda0";
        let printed = crate::cuda::run(&Sandbox::new(), args, &format!("sm={capability}"));
        let report = JsonReport::parse(&printed.stdout);
        assert_eq!(report.get("devices.0.self_check"), "passed");
        assert_eq!(
            report.get(&format!("devices.0.variants.{variant}")),
            "passed"
        );
        let chosen = report.get("devices.0.workloads.sd15.variants").to_string();
        assert_eq!(chosen.contains("wgmma"), capability == 90, "{chosen}");
        let attention = match capability {
            90 => "attention_wgmma_40_f16",
            _ => "attention_40_f16",
        };
        assert_mentions(chosen, &[attention, "group_norm_one_pass_f16"]);
    }
}
