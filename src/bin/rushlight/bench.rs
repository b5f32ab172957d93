//! `bench`: timing whole requests.

use std::io::{Write, stdout};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use indicatif::HumanBytes;
use rushlight::{
    DeviceKind, Doctor, Engine, FrameBudget, Report, Request, Settings, Task, UpscaleRequest,
    VideoFormat, VideoWriter, picture,
};
use serde_json::{Map, Value, json};

use crate::console::Console;
use crate::demo::DemoModel;
use crate::engine_args::EngineArgs;
use crate::fit::peak_bytes;
use crate::invocation::Invocation;
use crate::op_table::{op_json, print_op_table, totals_by_kind};
use crate::parsers::named_output;
use crate::request_args::RequestArgs;

const DEFAULT_PROMPT: &str = "a photograph of a lighthouse at dusk";

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct BenchArgs {
    /// How many requests to time, after one to warm up
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..=1000))]
    runs: u32,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
    /// Also list the last run's time, GFLOP/s and GB/s for each operation, and a CPU's peaks
    #[arg(long)]
    profile: bool,
    /// Cut the work into slices of this length, run them back to back, and report how long they
    /// were
    #[arg(long, value_name = "MS", value_parser = parse_milliseconds)]
    frame_budget_ms: Option<f64>,
    /// Save the warm-up's first picture or its video, or its material maps in this folder
    #[arg(short, long, value_name = "FILE", value_parser = named_output("file"))]
    output: Option<PathBuf>,
    #[command(flatten)]
    request: RequestArgs,
    #[command(flatten)]
    engine: EngineArgs,
}

fn parse_milliseconds(text: &str) -> Result<f64, &'static str> {
    match text.parse() {
        Ok(value) if (0.1..=60_000.0).contains(&value) => Ok(value),
        _ => Err("give a number from 0.1 to 60000"),
    }
}

pub fn run(args: &BenchArgs, invocation: &Invocation, console: &Console) -> Result<()> {
    if let Some(output) = &args.output {
        invocation.check_not_input(output)?;
        for map in rushlight::MaterialMaps::paths(output) {
            invocation.check_not_input(&map)?;
        }
    }
    let request = args.engine.request(&args.request, Some(DEFAULT_PROMPT))?;
    let builder = args.engine.builder(DemoModel::Textures, console)?;
    let mut engine = console.wait(builder.profiled(args.profile).spawn())?;
    if let Some(milliseconds) = args.frame_budget_ms {
        let slice = Duration::from_secs_f64(milliseconds / 1e3);
        engine = engine.paced(FrameBudget::share(slice, Duration::ZERO));
    }

    let bench = Bench {
        args,
        engine,
        request,
    };
    let warm_up = bench.time_request(args.output.as_deref(), console)?;
    let mut runs = Vec::new();
    for _ in 0..args.runs {
        runs.push(bench.time_request(None, console)?);
    }
    let mut peaks = Vec::new();
    if args.profile && bench.engine.device().kind == DeviceKind::Cpu {
        peaks = Doctor::cpu_peaks(args.engine.threads())?;
    }
    let results = Results {
        peaks,
        warm_up_seconds: warm_up.seconds,
        runs,
    };
    if args.json {
        writeln!(stdout(), "{}", bench.json_report(&results))?;
        return Ok(());
    }
    bench.print_report(&results)
}

/// One timed request, with the settings that it resolved to.
struct Run {
    seconds: f64,
    report: Report,
    width: u32,
    height: u32,
    steps: u32,
    guidance: f32,
    batch: u32,
}

impl Run {
    fn new(seconds: f64, report: Report, settings: &Settings) -> Self {
        Self {
            seconds,
            report,
            width: settings.width,
            height: settings.height,
            steps: settings.steps,
            guidance: settings.guidance,
            batch: settings.batch,
        }
    }
}

struct Results {
    warm_up_seconds: f64,
    /// The CPU's FLOP/s in each arithmetic, if it was profiled.
    peaks: Vec<(&'static str, f64)>,
    /// Never empty.
    runs: Vec<Run>,
}

impl Results {
    fn last(&self) -> &Run {
        &self.runs[self.runs.len() - 1]
    }

    fn seconds(&self) -> Vec<f64> {
        self.runs.iter().map(|run| run.seconds).collect()
    }

    /// Each stage's name, and its median time in seconds.
    fn stage_medians(&self) -> Vec<(String, f64)> {
        let mut medians = Vec::new();
        for (index, (stage, _)) in self.last().report.stages.iter().enumerate() {
            let mut seconds = Vec::new();
            for run in &self.runs {
                let (_, time) = run.report.stages[index];
                seconds.push(time.as_secs_f64());
            }
            medians.push((stage.to_string(), median(seconds)));
        }
        medians
    }

    /// The length of every slice of every run. Empty without a frame budget.
    fn slice_milliseconds(&self) -> Vec<f64> {
        let slices = self.runs.iter().flat_map(|run| &run.report.slices);
        slices.map(|slice| 1e3 * slice.as_secs_f64()).collect()
    }
}

struct Bench<'a> {
    args: &'a BenchArgs,
    engine: Engine,
    request: Request,
}

impl Bench<'_> {
    /// Times one request, and afterwards saves its result if there is an `output`.
    fn time_request(&self, output: Option<&Path>, console: &Console) -> Result<Run> {
        self.engine.forget_prompts();
        match self.engine.model().task {
            Task::Materials => self.time_materials(output, console),
            Task::Video => self.time_video(output, console),
            Task::Upscaling => self.time_upscaling(output, console),
            _ => self.time_image(output, console),
        }
    }

    fn time_image(&self, output: Option<&Path>, console: &Console) -> Result<Run> {
        let started = Instant::now();
        let result = console.wait(self.engine.spawn(self.request.clone()))?;
        let seconds = started.elapsed().as_secs_f64();
        if let Some(path) = output {
            result.save(0, path)?;
        }
        Ok(Run::new(
            seconds,
            result.report().clone(),
            result.settings(),
        ))
    }

    fn time_video(&self, output: Option<&Path>, console: &Console) -> Result<Run> {
        let request = self.request.clone();
        let started = Instant::now();
        let video = console.wait(match output {
            Some(path) => self
                .engine
                .save_video(request, VideoWriter::create(path, VideoFormat::of(path)?)?),
            None => self.engine.stream_video(request, |_| Ok(())),
        })?;
        Ok(Run::new(
            started.elapsed().as_secs_f64(),
            video.report,
            &video.settings,
        ))
    }

    fn time_upscaling(&self, output: Option<&Path>, console: &Console) -> Result<Run> {
        let args = &self.args.request;
        let image = picture::open(
            args.init_img
                .as_ref()
                .context("an upscaler needs a picture: name one with -i")?,
        )?;
        let (width, height) = (image.width(), image.height());
        let request = UpscaleRequest::new(image)
            .repeats(args.upscale_repeats.unwrap_or(1))
            .circular(args.circular.x(), args.circular.y());
        let started = Instant::now();
        let upscaled = console.wait(self.engine.spawn_upscale(request))?;
        let seconds = started.elapsed().as_secs_f64();
        if let Some(path) = output {
            picture::save(&upscaled.image, path, None)?;
        }
        Ok(Run {
            seconds,
            report: upscaled.report,
            width,
            height,
            steps: 0,
            guidance: 1.0,
            batch: 1,
        })
    }

    fn time_materials(&self, output: Option<&Path>, console: &Console) -> Result<Run> {
        let request = self.args.request.material_args()?.request()?;
        let started = Instant::now();
        let maps = console.wait(self.engine.spawn_materials(request))?;
        let seconds = started.elapsed().as_secs_f64();
        if let Some(folder) = output {
            maps.save(folder)?;
        }
        let (width, height) = maps.processing_size;
        Ok(Run {
            seconds,
            report: maps.report,
            width,
            height,
            steps: maps.steps,
            guidance: 1.0,
            batch: 1,
        })
    }

    fn json_report(&self, results: &Results) -> Value {
        let last = results.last();
        let device = self.engine.device();
        let mut stages = Map::new();
        for (name, seconds) in results.stage_medians() {
            stages.insert(name.replace(' ', "_"), seconds.into());
        }
        let created = last.report.created;
        let mut gpu_peaks = Map::new();
        for (name, bytes) in &last.report.card_peaks {
            gpu_peaks.insert(name.clone(), json!(bytes));
        }
        let mut report = json!({
            "median_s": median(results.seconds()),
            "runs_s": results.seconds(),
            "warm_up_s": results.warm_up_seconds,
            "peak_bytes": peak_process_memory(),
            "stages_s": stages,
            "device": device.name,
            "hardware": device.description,
            "threads": self.args.engine.threads(),
            "model": self.engine.model().name,
            "width": last.width,
            "height": last.height,
            "steps": last.steps,
            "cfg": last.guidance,
            "batch": last.batch,
            "promised_bytes": peak_bytes(&last.report.fit),
            "placement": last.report.fit.args,
            "gpu_peak_bytes": gpu_peaks,
            "created": {
                "graphs": created.graphs,
                "executables": created.executables,
                "buffers": created.buffers,
                "bind_groups": created.bind_groups,
                "pipelines": created.pipelines,
            },
        });
        let slices = results.slice_milliseconds();
        if !slices.is_empty() {
            report["slice_ms_median"] = json!(median(slices.clone()));
            report["slice_ms_p99"] = json!(percentile_99(slices.clone()));
            report["slices"] = json!(slices.len() / results.runs.len());
        }
        if self.args.profile {
            report["profile"] = last.report.ops.iter().map(op_json).collect();
        }
        for (arithmetic, flops) in &results.peaks {
            report["peak_gflops"][arithmetic] = json!(flops / 1e9);
        }
        report
    }

    fn print_report(&self, results: &Results) -> Result<()> {
        let last = results.last();
        let model = &self.engine.model().name;
        let device = self.engine.device();
        let threads = self.args.engine.threads();
        let mut out = stdout();
        writeln!(
            out,
            "{model}: {}x{}, {} steps, CFG scale {}",
            last.width, last.height, last.steps, last.guidance
        )?;
        writeln!(
            out,
            "device: {} ({}), {threads} threads",
            device.name, device.description
        )?;
        writeln!(
            out,
            "median_s: {:.3} (of {} runs; warm-up {:.3})",
            median(results.seconds()),
            results.runs.len(),
            results.warm_up_seconds
        )?;
        for (name, seconds) in results.stage_medians() {
            writeln!(out, "  {name}: {seconds:.3} s")?;
        }
        match peak_process_memory() {
            Some(bytes) => writeln!(out, "peak memory: {}", HumanBytes(bytes))?,
            None => writeln!(out, "peak memory: unknown")?,
        }
        for (name, bytes) in &last.report.card_peaks {
            writeln!(out, "peak on {name}: {}", HumanBytes(*bytes))?;
        }
        let slices = results.slice_milliseconds();
        if !slices.is_empty() {
            let count = slices.len();
            let p99 = percentile_99(slices);
            writeln!(out, "slice_ms_p99: {p99:.2} (of {count} slices)")?;
        }
        for (arithmetic, flops) in &results.peaks {
            writeln!(out, "peak in {arithmetic}: {:.0} GFLOP/s", flops / 1e9)?;
        }
        if self.args.profile {
            print_op_table(&totals_by_kind(&last.report.ops))?;
            print_op_table(&last.report.ops)?;
        }
        Ok(())
    }
}

/// `values` must not be empty.
fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    let lower = values[(values.len() - 1) / 2];
    let upper = values[values.len() / 2];
    (lower + upper) / 2.0
}

/// By the nearest-rank method. `values` must not be empty.
fn percentile_99(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    let rank = (99 * values.len()).div_ceil(100);
    values[rank - 1]
}

/// The most memory that this process has held, mapped weights included. Only Linux reports it.
fn peak_process_memory() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let (_, rest) = status.split_once("VmHWM:")?;
    let kibibytes: u64 = rest.split_whitespace().next()?.parse().ok()?;
    Some(kibibytes * 1024)
}
