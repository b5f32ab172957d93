//! `bench`: timing whole requests.

use std::io::{Write, stdout};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::HumanBytes;
use rushlight::{Engine, OpTime, Request, Settings, Stage, Task};
use serde_json::{Map, Value, json};

use crate::args::RequestArgs;
use crate::console::Console;
use crate::engine_args::{Demo, EngineArgs};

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
    /// Save the warm-up's first picture, or its material maps in this folder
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

/// One timed request.
struct Run {
    seconds: f64,
    stages: Vec<(Stage, Duration)>,
    ops: Vec<OpTime>,
    /// Width, height, steps, guidance and batch.
    work: (u32, u32, u32, f32, u32),
}

/// Times one request, and saves its result afterwards if there is somewhere to.
fn time(args: &Args, engine: &Engine, request: &Request, console: &Console, output: Option<&Path>) -> Result<Run> {
    engine.forget_prompts();
    if engine.model().task == Task::Materials {
        let (request, started) = (args.request.for_materials()?.request()?, Instant::now());
        let (maps, seconds) = (console.follow(engine.spawn_materials(request))?, started.elapsed().as_secs_f64());
        output.iter().try_for_each(|folder| maps.save(folder))?;
        let work = (maps.processing_size.0, maps.processing_size.1, maps.steps, 1.0, 1);
        return Ok(Run { seconds, stages: maps.stage_times().into(), ops: maps.op_times().into(), work });
    }
    let started = Instant::now();
    let (made, seconds) = (console.follow(engine.spawn(request.clone()))?, started.elapsed().as_secs_f64());
    output.iter().try_for_each(|path| made.save(0, path))?;
    let Settings { width, height, steps, guidance, batch, .. } = *made.settings();
    Ok(Run {
        seconds,
        stages: made.stage_times().into(),
        ops: made.op_times().into(),
        work: (width, height, steps, guidance, batch),
    })
}

pub fn run(args: &Args, console: &Console) -> Result<()> {
    let request = args.request.request(Some("a photograph of a lighthouse at dusk"))?;
    let engine = args.engine.load(Demo::Textures, args.profile, console)?;
    let warm_up = time(args, &engine, &request, console, args.output.as_deref())?.seconds;
    let runs = (0..args.runs).map(|_| time(args, &engine, &request, console, None)).collect::<Result<Vec<_>>>()?;

    let (last, device) = (&runs[runs.len() - 1], engine.device());
    let (seconds, (width, height, steps, guidance, batch)) =
        (runs.iter().map(|run| run.seconds).collect::<Vec<_>>(), last.work);
    let median_s = median(seconds.iter().copied());
    let stage_median = |i: usize| median(runs.iter().map(|run| run.stages[i].1.as_secs_f64()));
    let stages = last.stages.iter().enumerate().map(|(i, stage)| (stage.0.to_string(), stage_median(i)));
    let mut out = stdout();
    if args.json {
        let mut report = json!({
            "median_s": median_s, "runs_s": seconds, "warm_up_s": warm_up, "peak_bytes": peak_memory(),
            "stages_s": stages.map(|(name, time)| (name.replace(' ', "_"), time.into())).collect::<Map<_, _>>(),
            "device": device.name, "hardware": device.description, "threads": args.engine.threads(),
            "model": engine.model().name, "width": width, "height": height,
            "steps": steps, "cfg": guidance, "batch": batch,
        });
        if args.profile {
            let row = |op: &OpTime| json!({"op": op.name, "calls": op.calls, "seconds": op.time.as_secs_f64(), "gflops": gigaflops(op)});
            report["profile"] = last.ops.iter().map(row).collect::<Value>();
        }
        return Ok(writeln!(out, "{report}")?);
    }
    let (name, threads) = (&engine.model().name, args.engine.threads());
    writeln!(out, "{name}: {}x{}, {} steps, guidance {}", width, height, steps, guidance)?;
    writeln!(out, "device: {} ({}), {threads} threads", device.name, device.description)?;
    writeln!(out, "median_s: {median_s:.3} (of {} runs; warm-up {warm_up:.3})", args.runs)?;
    stages.into_iter().try_for_each(|(name, time)| writeln!(out, "  {name}: {time:.3} s"))?;
    writeln!(out, "peak memory: {}", peak_memory().map_or("unknown".into(), |bytes| HumanBytes(bytes).to_string()))?;
    if args.profile {
        print_profile(&last.ops)?;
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
