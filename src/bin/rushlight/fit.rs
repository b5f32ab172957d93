//! `fit`: where a request would run, and the memory that it would take.

use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::Result;
use indicatif::HumanBytes;
use rushlight::image::RgbImage;
use rushlight::{Fit, ModuleFit};
use serde_json::{Map, Value, json};

use crate::console::Console;
use crate::demo::DemoModel;
use crate::engine_args::EngineArgs;
use crate::request_args::RequestArgs;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct FitArgs {
    /// Plan for another machine, by its devices' free GiB: cuda0=8,cuda1=8,cpu=32
    #[arg(long, value_name = "LIST")]
    devices: Option<String>,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
    /// Nothing is written. It is accepted so that a generating command can be reused as it stands
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    request: RequestArgs,
    #[command(flatten)]
    engine: EngineArgs,
}

pub fn run(args: &FitArgs, console: &Console) -> Result<()> {
    let mut request = args.engine.request(&args.request, Some(""))?;
    let builder = args.engine.builder(DemoModel::Textures, console)?;
    if args.engine.model.has_control_net() && !args.request.has_control_image() {
        // A placeholder, so that the plan includes the ControlNet.
        request = request.control_image(RgbImage::new(1, 1));
    }
    if args.engine.model.has_ip_adapter() && !args.request.has_ip_adapter_image() {
        request = request.ip_adapter_image(RgbImage::new(1, 1));
    }
    let job = match &args.devices {
        Some(devices) => builder.fit_on(devices, request),
        None => builder.fit(request),
    };
    let fit = console.wait(job)?;
    if args.json {
        writeln!(stdout(), "{}", json_report(&fit))?;
    } else {
        print_table(&fit)?;
    }
    Ok(fit.check()?)
}

/// The planned peak of each device, by name.
pub fn peak_bytes(fit: &Fit) -> Map<String, Value> {
    fit.devices
        .iter()
        .map(|device| (device.name.clone(), device.peak_bytes.into()))
        .collect()
}

fn budget_bytes(fit: &Fit) -> Map<String, Value> {
    fit.devices
        .iter()
        .map(|device| (device.name.clone(), device.budget_bytes.into()))
        .collect()
}

fn json_report(fit: &Fit) -> Value {
    let modules: Value = fit.modules.iter().map(module_json).collect();
    json!({
        "fits": fit.fits,
        "args": fit.args,
        "peak_bytes": peak_bytes(fit),
        "tier": fit.tier,
        "alternative": fit.alternative,
        "budget_bytes": budget_bytes(fit),
        "modules": modules,
    })
}

fn module_json(module: &ModuleFit) -> Value {
    json!({
        "module": module.module,
        "device": module.device,
        "params": module.params,
        "streamed": module.streamed,
        "weight_bytes": module.weight_bytes,
        "work_bytes": module.work_bytes,
    })
}

fn print_table(fit: &Fit) -> Result<()> {
    let mut out = stdout();
    print_row(["module", "device", "parameters", "weights", "work"])?;
    for module in &fit.modules {
        let mut params = module.params.clone();
        if module.streamed {
            params.push_str(", streamed");
        }
        let weights = HumanBytes(module.weight_bytes).to_string();
        let work = HumanBytes(module.work_bytes).to_string();
        print_row([&module.module, &module.device, &params, &weights, &work])?;
    }
    writeln!(out)?;
    for device in &fit.devices {
        let peak = HumanBytes(device.peak_bytes);
        let budget = HumanBytes(device.budget_bytes);
        writeln!(out, "{}: at most {peak} of {budget}", device.name)?;
    }
    let args: Vec<String> = fit.args.iter().map(|arg| shell_quote(arg)).collect();
    writeln!(out, "\n{}", args.join(" "))?;
    Ok(())
}

fn print_row([module, device, params, weights, work]: [&str; 5]) -> std::io::Result<()> {
    writeln!(
        stdout(),
        "{module:<11}{device:<9}{params:<19}{weights:>11}{work:>12}"
    )
}

fn shell_quote(arg: &str) -> String {
    if arg.contains('&') {
        format!("\"{arg}\"")
    } else {
        arg.to_owned()
    }
}
