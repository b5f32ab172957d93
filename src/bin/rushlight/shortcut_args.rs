//! The flags that trade a picture's exactness for time, stable-diffusion.cpp's among them.

use std::ops::Range;
use std::str::FromStr;

use anyhow::{Context, Result, bail};
use clap::{Args, ValueEnum};
use rushlight::{Request, StepCache};
use tracing::warn;

/// Options of stable-diffusion.cpp's methods that have no counterpart in ours.
const FOREIGN_OPTIONS: [&str; 10] = [
    "decay", "relative", "reset", "Fn", "Bn", "w", "m", "lam", "window", "flex",
];

#[derive(Args, Clone, Default, PartialEq)]
pub struct ShortcutArgs {
    /// Cache steps, and skip CFG in the last ones. It changes the picture
    #[arg(long, help_heading = "Less work")]
    fast: bool,
    /// Use CFG only in this share of the steps, such as 0,0.7
    #[arg(long, value_name = "START,END", value_parser = parse_span, help_heading = "Less work")]
    guidance_interval: Option<Range<f32>>,
    /// Cache steps. Every mode gives a UNet DeepCache, and a transformer first-block caching
    #[arg(long, value_name = "MODE", help_heading = "Less work")]
    cache_mode: Option<CacheMode>,
    /// Its settings, as key=value,key=value: interval, threshold, start, end, warmup, full
    #[arg(long, value_name = "PAIRS", help_heading = "Less work")]
    cache_option: Option<String>,
    /// A 1 for each step that has to run in full, and a 0 for each that may be cached
    #[arg(
        long,
        value_name = "LIST",
        value_delimiter = ',',
        help_heading = "Less work"
    )]
    #[arg(value_parser = clap::value_parser!(u8).range(0..=1))]
    scm_mask: Vec<u8>,
    /// Static caches every step that the mask allows
    #[arg(
        long,
        value_name = "POLICY",
        requires = "scm_mask",
        help_heading = "Less work"
    )]
    scm_policy: Option<MaskPolicy>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum CacheMode {
    Auto,
    Ucache,
    Easycache,
    Dbcache,
    Taylorseer,
    CacheDit,
    Spectrum,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum MaskPolicy {
    Dynamic,
    Static,
}

fn parse_span(text: &str) -> Result<Range<f32>> {
    let (start, end) = text
        .split_once(',')
        .context("give two numbers, as in 0,0.7")?;
    Ok(start.trim().parse()?..end.trim().parse()?)
}

fn number<T: FromStr>(key: &str, text: &str) -> Result<T> {
    let problem = || format!("--cache-option: {key} cannot be {text:?}");
    text.trim().parse().ok().with_context(problem)
}

impl ShortcutArgs {
    pub fn apply(&self, mut request: Request) -> Result<Request> {
        if let Some(interval) = self.guidance_interval.clone() {
            request = request.guidance_interval(interval);
        }
        if self.cache_mode.is_some() || self.cache_option.is_some() || !self.scm_mask.is_empty() {
            request = request.step_cache(self.step_cache()?);
        }
        Ok(request.fast(self.fast))
    }

    fn step_cache(&self) -> Result<StepCache> {
        let mut cache = StepCache::default();
        if !self.scm_mask.is_empty() {
            let full_steps = (0..self.scm_mask.len()).filter(|&step| self.scm_mask[step] == 1);
            cache = cache.start(0.0).end(1.0).full_steps(full_steps);
        }
        if self.scm_policy == Some(MaskPolicy::Static) {
            cache = cache.interval(1000).threshold(100.0);
        }
        let mut options = Vec::new();
        let pairs = self.cache_option.iter().flat_map(|pairs| pairs.split(','));
        for pair in pairs.filter(|pair| !pair.trim().is_empty()) {
            let problem = || format!("--cache-option: {pair:?} is not key=value");
            options.push(pair.trim().split_once('=').with_context(problem)?);
        }
        // A threshold implies an interval, which a stated one then replaces.
        options.sort_by_key(|(key, _)| *key != "threshold");
        for (key, value) in options {
            cache = self.with_option(cache, key, value)?;
        }
        Ok(cache)
    }

    fn with_option(&self, cache: StepCache, key: &str, value: &str) -> Result<StepCache> {
        Ok(match key {
            "interval" => cache.interval(number(key, value)?),
            "threshold" => self.with_threshold(cache, number(key, value)?),
            "start" => cache.start(number(key, value)?),
            "end" | "stop" => cache.end(number(key, value)?),
            "warmup" => cache.warmup(number(key, value)?),
            "full" => {
                let steps = value.split('+').map(|step| number(key, step));
                cache.full_steps(steps.collect::<Result<Vec<usize>>>()?)
            }
            _ if FOREIGN_OPTIONS.contains(&key) => {
                warn!("the cache option {key} has no effect on DeepCache or first-block caching");
                cache
            }
            _ => bail!(
                "--cache-option: {key:?} is not one of interval, threshold, start, end, warmup, full"
            ),
        })
    }

    /// Each mode has its own scale, on which its default stands for ours.
    fn with_threshold(&self, cache: StepCache, threshold: f32) -> StepCache {
        let ours = match self.cache_mode {
            Some(CacheMode::Ucache) => 0.08 * threshold,
            Some(CacheMode::Easycache) => 0.4 * threshold,
            _ => threshold,
        };
        let interval = 1.0 + (2.0 * ours / 0.08).round().min(999.0);
        cache.threshold(ours).interval(interval as u32)
    }
}
