//! `bench`: timing whole requests.

use std::io::{Write, stdout};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::HumanBytes;
use rushlight::{Engine, FrameBudget, OpTime, Report, Request, Settings, Task};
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
    /// Cut the work into slices of this length, run them back to back, and report how long they were
    #[arg(long, value_name = "MS", value_parser = milliseconds)]
    frame_budget_ms: Option<f64>,
    /// Save the warm-up's first picture, or its material maps in this folder
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    request: RequestArgs,
    #[command(flatten)]
    engine: EngineArgs,
}

fn milliseconds(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|value| (0.1..=60_000.0).contains(value)).ok_or("give a number from 0.1 to 60000")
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
    report: Report,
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
        return Ok(Run { seconds, report: maps.report, work });
    }
    let started = Instant::now();
    let (made, seconds) = (console.follow(engine.spawn(request.clone()))?, started.elapsed().as_secs_f64());
    output.iter().try_for_each(|path| made.save(0, path))?;
    let Settings { width, height, steps, guidance, batch, .. } = *made.settings();
    Ok(Run { seconds, report: made.report().clone(), work: (width, height, steps, guidance, batch) })
}

pub fn run(args: &Args, console: &Console) -> Result<()> {
    let request = args.request.request(Some("a photograph of a lighthouse at dusk"))?;
    let engine = console.follow(args.engine.builder(Demo::Textures, console)?.profiled(args.profile).spawn())?;
    let slice = args.frame_budget_ms.map(|milliseconds| Duration::from_secs_f64(milliseconds / 1e3));
    let engine = engine.paced(slice.map(|slice| FrameBudget::share(slice, Duration::ZERO)).unwrap_or_default());
    let warm_up = time(args, &engine, &request, console, args.output.as_deref())?.seconds;
    let runs = (0..args.runs).map(|_| time(args, &engine, &request, console, None)).collect::<Result<Vec<_>>>()?;

    let (last, device) = (&runs[runs.len() - 1], engine.device());
    let (seconds, (width, height, steps, guidance, batch)) =
        (runs.iter().map(|run| run.seconds).collect::<Vec<_>>(), last.work);
    let median_s = median(seconds.iter().copied());
    let stage_median = |i: usize| median(runs.iter().map(|run| run.report.stages[i].1.as_secs_f64()));
    let stages = last.report.stages.iter().enumerate().map(|(i, stage)| (stage.0.to_string(), stage_median(i)));
    let mut slices: Vec<f64> =
        runs.iter().flat_map(|run| &run.report.slices).map(|slice| 1e3 * slice.as_secs_f64()).collect();
    slices.sort_by(f64::total_cmp);
    let (slice_p99, mut out) = (slices.get((99 * slices.len()).div_ceil(100).saturating_sub(1)), stdout());
    if args.json {
        let mut report = json!({
            "median_s": median_s, "runs_s": seconds, "warm_up_s": warm_up, "peak_bytes": peak_memory(),
            "stages_s": stages.map(|(name, time)| (name.replace(' ', "_"), time.into())).collect::<Map<_, _>>(),
            "device": device.name, "hardware": device.description, "threads": args.engine.threads(),
            "model": engine.model().name, "width": width, "height": height,
            "steps": steps, "cfg": guidance, "batch": batch,
            "promised_bytes": crate::fit::peak_bytes(&last.report.fit), "placement": last.report.fit.args,
            "card_peak_bytes": last.report.card_peaks.iter().map(|(name, bytes)| (name.clone(), (*bytes).into())).collect::<Map<_, _>>(),
        });
        if let Some(&milliseconds) = slice_p99 {
            report["slice_ms_median"] = median(slices.iter().copied()).into();
            (report["slice_ms_p99"], report["slices"]) = (milliseconds.into(), (slices.len() / runs.len()).into());
        }
        if args.profile {
            let row = |op: &OpTime| json!({"op": op.name, "calls": op.calls, "seconds": op.time.as_secs_f64(), "gflops": gigaflops(op)});
            report["profile"] = last.report.ops.iter().map(row).collect::<Value>();
        }
        return Ok(writeln!(out, "{report}")?);
    }
    let (name, threads) = (&engine.model().name, args.engine.threads());
    writeln!(out, "{name}: {}x{}, {} steps, guidance {}", width, height, steps, guidance)?;
    writeln!(out, "device: {} ({}), {threads} threads", device.name, device.description)?;
    writeln!(out, "median_s: {median_s:.3} (of {} runs; warm-up {warm_up:.3})", args.runs)?;
    stages.into_iter().try_for_each(|(name, time)| writeln!(out, "  {name}: {time:.3} s"))?;
    writeln!(out, "peak memory: {}", peak_memory().map_or("unknown".into(), |bytes| HumanBytes(bytes).to_string()))?;
    last.report
        .card_peaks
        .iter()
        .try_for_each(|(name, bytes)| writeln!(out, "peak on {name}: {}", HumanBytes(*bytes)))?;
    slice_p99
        .iter()
        .try_for_each(|milliseconds| writeln!(out, "slice_ms_p99: {milliseconds:.2} (of {} slices)", slices.len()))?;
    if args.profile {
        print_profile(&last.report.ops)?;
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
