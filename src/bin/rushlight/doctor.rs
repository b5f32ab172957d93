//! `doctor`: checking and timing every device, for a bug report.

use std::io::{Write, stdout};

use anyhow::Result;
use indicatif::HumanBytes;
use rushlight::{DeviceCheck, DeviceInfo, DeviceKind, Doctor, Timing, Workload};
use serde_json::{Map, Value, json};

use crate::console::Console;
use crate::errors;
use crate::info::describe_device;
use crate::op_table::{op_json, print_op_table, totals_by_kind};
use crate::parsers::enum_parser;

const BENCHMARKS: [Workload; 4] = [
    Workload::Sd15,
    Workload::Vae,
    Workload::Marigold,
    Workload::Klein,
];
/// A benchmark is left out if the ones before it say that a step would take longer.
const MAX_STEP_SECONDS: f64 = 30.0;
/// How many of a workload's slowest ops are printed.
const SLOWEST_OPS: usize = 10;

#[derive(clap::Args)]
pub struct DoctorArgs {
    /// Check the kernels, and time nothing
    #[arg(long)]
    quick: bool,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
    /// One device, which is then timed whatever it is [default: check all, and time the GPUs, or
    /// without any the CPU]
    #[arg(long, value_name = "DEVICE")]
    backend: Option<String>,
    /// The workloads to time [default: sd15, vae, marigold and klein, as far as each step takes
    /// under 30 s]
    #[arg(
        long,
        value_name = "NAMES",
        value_delimiter = ',',
        value_parser = enum_parser::<Workload>(),
        conflicts_with = "quick"
    )]
    workload: Vec<Workload>,
    /// Forget the cached verdicts and timings first, and so run a kernel again that has crashed
    #[arg(long)]
    recheck: bool,
}

struct DeviceReport {
    device: DeviceInfo,
    check: Result<DeviceCheck, String>,
    timings: Vec<TimingReport>,
}

struct TimingReport {
    workload: Workload,
    has_cublas: bool,
    flops: f64,
    /// Or why it was not timed.
    timing: Result<Timing, String>,
}

pub fn run(args: &DoctorArgs, console: &Console) -> Result<()> {
    let mut devices = Vec::new();
    let mut unavailable = Vec::new();
    for device in rushlight::devices() {
        match device {
            Ok(device) => devices.push(device),
            Err(error) => unavailable.push(error.to_string()),
        }
    }
    if let Some(name) = &args.backend {
        let known = Vec::from_iter(devices.iter().map(|device| device.name.clone())).join(", ");
        devices.retain(|device| device.name.eq_ignore_ascii_case(name));
        anyhow::ensure!(
            !devices.is_empty(),
            "--backend: there is no device \"{name}\"; this machine has {known}"
        );
    }
    let is_gpu = |device: &DeviceInfo| device.kind != DeviceKind::Cpu && !device.software;
    let has_gpu = devices.iter().any(is_gpu);
    let version = env!("CARGO_PKG_VERSION");
    let system = format!("{} {}", std::env::consts::OS, std::env::consts::ARCH);
    if !args.json {
        writeln!(stdout(), "rushlight {version} on {system}")?;
        for line in &unavailable {
            writeln!(stdout(), "{line}")?;
        }
    }
    let mut reports = Vec::new();
    for device in devices {
        let is_first_choice = is_gpu(&device) || (!has_gpu && device.kind == DeviceKind::Cpu);
        let is_timed = !args.quick && (is_first_choice || args.backend.is_some());
        let report = examine(args, device, is_timed, console)?;
        if args.json {
            reports.push(device_json(&report));
        } else {
            print_device(&report)?;
        }
    }
    if args.json {
        let report = json!({
            "version": version,
            "system": system,
            "devices": reports,
            "unavailable": unavailable,
        });
        writeln!(stdout(), "{report}")?;
    }
    Ok(())
}

/// A failure is a finding, but a cancel ends the command.
fn finding<T>(result: Result<T>) -> Result<Result<T, String>> {
    match result {
        Err(error) if errors::is_cancelled(&error) => Err(error),
        other => Ok(other.map_err(|error| error.to_string())),
    }
}

fn examine(
    args: &DoctorArgs,
    device: DeviceInfo,
    is_timed: bool,
    console: &Console,
) -> Result<DeviceReport> {
    let doctor = Doctor::new(&device.name);
    let mut job = if args.recheck {
        doctor.recheck()
    } else {
        doctor.check()
    };
    let mut check = finding(console.wait(job))?;
    let mut timings = Vec::new();
    if is_timed && check.is_ok() {
        timings = time_workloads(args, &device, console)?;
        // The autotuner may have chosen other variants.
        job = doctor.check();
        check = finding(console.wait(job))?;
    }
    Ok(DeviceReport {
        device,
        check,
        timings,
    })
}

fn time_workloads(
    args: &DoctorArgs,
    device: &DeviceInfo,
    console: &Console,
) -> Result<Vec<TimingReport>> {
    let is_default = args.workload.is_empty();
    let workloads = if is_default {
        &BENCHMARKS[..]
    } else {
        &args.workload
    };
    let finds_cublas = device.kind == DeviceKind::Cuda && Doctor::finds_cublas();
    let mut reports = Vec::new();
    let mut speed = f64::INFINITY;
    for &workload in workloads {
        let flops = Doctor::flops(workload)?;
        for has_cublas in [false].into_iter().chain(finds_cublas.then_some(true)) {
            let expected = flops / speed;
            let timing = if is_default && expected > MAX_STEP_SECONDS {
                Err(format!(
                    "a step would take about {expected:.0} s: name it with --workload"
                ))
            } else {
                let doctor = Doctor::new(&device.name).cublas(has_cublas);
                finding(console.wait(doctor.time(workload)))?
            };
            if let Ok(timing) = &timing {
                speed = flops / timing.step.as_secs_f64();
            }
            reports.push(TimingReport {
                workload,
                has_cublas,
                flops,
                timing,
            });
        }
    }
    Ok(reports)
}

/// "passed", or the reason.
fn verdict(failure: Option<&String>) -> &str {
    failure.map_or("passed", String::as_str)
}

impl DeviceReport {
    fn self_check(&self) -> &str {
        match &self.check {
            Ok(check) => verdict(check.failure.as_ref()),
            Err(reason) => reason,
        }
    }
}

fn device_json(report: &DeviceReport) -> Value {
    let mut variants = Map::new();
    let mut workloads = Map::new();
    if let Ok(check) = &report.check {
        for kernel in &check.kernels {
            variants.insert(
                kernel.kernel.clone(),
                verdict(kernel.failure.as_ref()).into(),
            );
        }
        for (workload, cost) in &check.costs {
            let cost =
                json!({"launches": cost.launches, "bytes": cost.bytes, "variants": cost.kernels});
            workloads.insert(workload.to_string(), cost);
        }
    }
    let device = &report.device;
    json!({
        "name": device.name,
        "hardware": device.description,
        "driver": device.driver,
        "total_bytes": device.total_memory,
        "free_bytes": device.free_memory,
        "self_check": report.self_check(),
        "variants": variants,
        "workloads": workloads,
        "timings": Vec::from_iter(report.timings.iter().map(timing_json)),
    })
}

fn timing_json(report: &TimingReport) -> Value {
    let mut json = json!({"workload": report.workload.to_string(), "cublas": report.has_cublas});
    match &report.timing {
        Ok(timing) => {
            let seconds = timing.step.as_secs_f64();
            json["step_s"] = seconds.into();
            json["gflops"] = (report.flops / seconds / 1e9).into();
            json["placement"] = json!(timing.placement);
            json["ops"] = timing.ops.iter().map(op_json).collect();
        }
        Err(reason) => json["not_timed"] = reason.as_str().into(),
    }
    json
}

fn print_device(report: &DeviceReport) -> Result<()> {
    let mut out = stdout();
    writeln!(out, "\n{}", describe_device(&report.device))?;
    if !report.device.driver.is_empty() {
        writeln!(out, "  driver: {}", report.device.driver)?;
    }
    writeln!(out, "  self-check: {}", report.self_check())?;
    if let Ok(check) = &report.check {
        let failures = check
            .kernels
            .iter()
            .filter_map(|kernel| kernel.failure.as_ref());
        for failure in failures.skip(1) {
            writeln!(out, "  self-check: {failure}")?;
        }
        for (workload, cost) in &check.costs {
            let bytes = HumanBytes(cost.bytes);
            let kernels = Vec::from_iter(cost.kernels.keys().map(String::as_str)).join(" ");
            writeln!(
                out,
                "  {workload}: {} launches and {bytes} a step, on {kernels}",
                cost.launches
            )?;
        }
    }
    report.timings.iter().try_for_each(print_timing)
}

fn print_timing(report: &TimingReport) -> Result<()> {
    let with = if report.has_cublas {
        " with cuBLASLt"
    } else {
        ""
    };
    let name = format!("{}{with}", report.workload);
    let timing = match &report.timing {
        Ok(timing) => timing,
        Err(reason) => return Ok(writeln!(stdout(), "\n{name} was not timed: {reason}")?),
    };
    let seconds = timing.step.as_secs_f64();
    let gflops = report.flops / seconds / 1e9;
    let placement = timing.placement.join(" ");
    writeln!(
        stdout(),
        "\n{name}: {seconds:.4} s a step, {gflops:.0} GFLOP/s ({placement})"
    )?;
    print_op_table(&totals_by_kind(&timing.ops))?;
    print_op_table(&timing.ops[..timing.ops.len().min(SLOWEST_OPS)])
}
