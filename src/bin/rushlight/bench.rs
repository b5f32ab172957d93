//! `bench`: timing whole requests.

use std::io::{Write, stdout};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use indicatif::HumanBytes;
use rushlight::{OpTime, Output, picture};
use serde_json::{Map, Value, json};

use crate::args::{EngineArgs, RequestArgs};
use crate::console::Console;
use crate::generate::load;

#[derive(clap::Args)]
#[group(id = "bench")]
#[command(allow_negative_numbers = true)]
pub struct Args {
    /// How many requests to time, after one to warm up
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..=1000))]
    runs: u32,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
    /// Also list the last run's time and GFLOP/s for each operation
    #[arg(long)]
    profile: bool,
    /// Save the last run's first picture
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    request: RequestArgs,
    #[command(flatten)]
    engine: EngineArgs,
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

/// The most memory that this process has held, mapped weights included. Only Linux reports it.
fn peak_memory() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes: u64 = status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse().ok()?;
    Some(kibibytes * 1024)
}

fn gigaflops(op: &OpTime) -> f64 {
    op.flops / op.time.as_secs_f64().max(1e-9) / 1e9
}

pub fn run(args: &Args, console: &Console) -> Result<()> {
    let request = args.request.request(Some("a photograph of a lighthouse at dusk"))?;
    args.output.iter().try_for_each(picture::check_writable)?;
    let engine = load(&args.engine, console)?;
    let time = || -> Result<(f64, Output)> {
        engine.forget_prompts();
        let started = Instant::now();
        let output = console.follow(engine.spawn(request.clone()))?;
        Ok((started.elapsed().as_secs_f64(), output))
    };
    let (warm_up, mut last) = time()?;
    let (mut seconds, mut stage_times) = (Vec::new(), Vec::new());
    for _ in 0..args.runs {
        let (time, output) = time()?;
        seconds.push(time);
        stage_times.push(output.stage_times().to_vec());
        last = output;
    }
    args.output.iter().try_for_each(|path| last.save(0, path))?;

    let (median_s, settings, device) = (median(seconds.iter().copied()), last.settings(), engine.device());
    let stages = last.stage_times().iter().enumerate();
    let stages =
        stages.map(|(i, stage)| (stage.0.to_string(), median(stage_times.iter().map(|run| run[i].1.as_secs_f64()))));
    let mut out = stdout();
    if args.json {
        let mut report = json!({
            "median_s": median_s, "runs_s": seconds, "warm_up_s": warm_up, "peak_bytes": peak_memory(),
            "stages_s": stages.map(|(name, time)| (name.replace(' ', "_"), time.into())).collect::<Map<_, _>>(),
            "device": device.name, "hardware": device.description, "threads": args.engine.threads(),
            "model": engine.model().name, "width": settings.width, "height": settings.height,
            "steps": settings.steps, "cfg": settings.guidance, "batch": settings.batch,
        });
        if args.profile {
            let row = |op: &OpTime| json!({"op": op.name, "calls": op.calls, "seconds": op.time.as_secs_f64(), "gflops": gigaflops(op)});
            report["profile"] = last.op_times().iter().map(row).collect::<Value>();
        }
        return Ok(writeln!(out, "{report}")?);
    }
    let (name, threads) = (&engine.model().name, args.engine.threads());
    writeln!(
        out,
        "{name}: {}x{}, {} steps, guidance {}",
        settings.width, settings.height, settings.steps, settings.guidance
    )?;
    writeln!(out, "device: {} ({}), {threads} threads", device.name, device.description)?;
    writeln!(out, "median_s: {median_s:.3} (of {} runs; warm-up {warm_up:.3})", args.runs)?;
    stages.into_iter().try_for_each(|(name, time)| writeln!(out, "  {name}: {time:.3} s"))?;
    writeln!(out, "peak memory: {}", peak_memory().map_or("unknown".into(), |bytes| HumanBytes(bytes).to_string()))?;
    if args.profile {
        print_profile(last.op_times())?;
    }
    Ok(())
}

/// The totals for each kind of operation, and then each size by itself.
fn print_profile(ops: &[OpTime]) -> Result<()> {
    let mut kinds: Vec<OpTime> = Vec::new();
    for op in ops {
        let kind = op.name.split(' ').next().unwrap_or_default();
        match kinds.iter_mut().find(|total| total.name == kind) {
            Some(total) => {
                (total.calls, total.time, total.flops) =
                    (total.calls + op.calls, total.time + op.time, total.flops + op.flops)
            }
            None => {
                let mut total = op.clone();
                total.name = kind.into();
                kinds.push(total);
            }
        }
    }
    kinds.sort_by_key(|total| std::cmp::Reverse(total.time));
    for table in [&kinds[..], ops] {
        writeln!(stdout(), "\n{:>9} {:>6} {:>8}  op", "seconds", "calls", "GFLOP/s")?;
        for op in table {
            let rate = if op.flops > 0.0 { format!("{:.0}", gigaflops(op)) } else { "-".into() };
            writeln!(stdout(), "{:>9.3} {:>6} {rate:>8}  {}", op.time.as_secs_f64(), op.calls, op.name)?;
        }
    }
    Ok(())
}
