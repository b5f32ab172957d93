//! `fit`: where a request would run, and the memory that it would take.

use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::Result;
use indicatif::HumanBytes;
use rushlight::Fit;
use rushlight::image::RgbImage;
use serde_json::{Map, Value, json};

use crate::args::RequestArgs;
use crate::console::Console;
use crate::engine_args::{Demo, EngineArgs};

#[derive(clap::Args)]
#[group(id = "fit")]
#[command(allow_negative_numbers = true)]
pub struct Args {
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

pub fn peak_bytes(fit: &Fit) -> Map<String, Value> {
    fit.devices.iter().map(|device| (device.name.clone(), device.peak_bytes.into())).collect()
}

fn report(fit: &Fit) -> Value {
    let module = |row: &rushlight::ModuleFit| json!({"module": row.module, "device": row.device, "params": row.params, "streamed": row.streamed, "weight_bytes": row.weight_bytes, "work_bytes": row.work_bytes});
    json!({
        "fits": fit.fits, "args": fit.args, "peak_bytes": peak_bytes(fit), "tier": fit.tier, "alternative": fit.alternative,
        "budget_bytes": fit.devices.iter().map(|device| (device.name.clone(), device.budget_bytes.into())).collect::<Map<_, _>>(),
        "modules": fit.modules.iter().map(module).collect::<Value>(),
    })
}

fn table(fit: &Fit) -> Result<()> {
    let (mut out, size) = (stdout(), |bytes| HumanBytes(bytes).to_string());
    writeln!(out, "{:<11}{:<9}{:<19}{:>11}{:>12}", "module", "device", "parameters", "weights", "work")?;
    for row in &fit.modules {
        let params = format!("{}{}", row.params, if row.streamed { ", streamed" } else { "" });
        writeln!(
            out,
            "{:<11}{:<9}{params:<19}{:>11}{:>12}",
            row.module,
            row.device,
            size(row.weight_bytes),
            size(row.work_bytes)
        )?;
    }
    writeln!(out)?;
    fit.devices.iter().try_for_each(|device| {
        writeln!(out, "{}: at most {} of {}", device.name, size(device.peak_bytes), size(device.budget_bytes))
    })?;
    let quoted = fit.args.iter().map(|word| if word.contains('&') { format!("\"{word}\"") } else { word.clone() });
    Ok(writeln!(out, "\n{}", quoted.collect::<Vec<_>>().join(" "))?)
}

pub fn run(args: &Args, console: &Console) -> Result<()> {
    let (mut request, builder) = (args.request.request(Some(""))?, args.engine.builder(Demo::Textures, console)?);
    if args.engine.has_control_net() && !args.request.has_control_image() {
        request = request.control_image(RgbImage::new(1, 1));
    }
    let fit = console.follow(match &args.devices {
        Some(devices) => builder.fit_on(devices, request),
        None => builder.fit(request),
    })?;
    if args.json {
        writeln!(stdout(), "{}", report(&fit))?;
    } else {
        table(&fit)?;
    }
    Ok(fit.check()?)
}
