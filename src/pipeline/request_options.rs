//! A request for a picture as the options of the command line that give it.

use super::request::Request;
use super::settings::Settings;
use crate::options::Options;
use crate::sampling::Rng;

impl Request {
    /// What it sets, but for its pictures, its batch, its variation and its upscaling.
    pub(super) fn options(&self) -> Options {
        let mut options = Options::default();
        options.set("prompt", &self.prompt);
        options.set_text("negative-prompt", &self.negative_prompt);
        options.switch("literal", self.literal);
        options.set_some("width", self.width);
        options.set_some("height", self.height);
        options.set_some("steps", self.steps);
        options.set_some("cfg-scale", self.guidance);
        options.set_some("seed", self.seed);
        options.set_some("vae-seed", self.vae_seed);
        options.set_some("strength", self.strength);
        options.set_some("sampling-method", self.sampler);
        options.set_some("scheduler", self.scheduler);
        let sigmas = self.sigmas.iter().flatten().map(f64::to_string);
        options.set_text("sigmas", &Vec::from_iter(sigmas).join(","));
        options.set_some("eta", self.eta);
        options.set_text("extra-sample-args", &self.extra_sample_args);
        options.set_some("rng", Some(self.rng).filter(|rng| *rng != Rng::default()));
        options.set_some("sampler-rng", self.sampler_rng);
        options.set_some("clip-skip", self.clip_skip);
        options.set_some("guidance", self.distilled_guidance);
        options.set_some("flow-shift", self.flow_shift);
        options.set_some("control-strength", self.control_strength);
        options.set_some("control-type", self.control_type);
        options.set_some("img-cfg-scale", self.image_guidance);
        options.set_some("ip-adapter-strength", self.ip_adapter_strength);
        for (source, strength) in &self.loras {
            options.add("lora", source.stored_path().unwrap_or_default());
            options.add("lora-strength", strength.denoiser);
        }
        let (x, y) = (self.circular.x, self.circular.y);
        options.switch("circular", x && y);
        options.switch("circularx", x && !y);
        options.switch("circulary", y && !x);
        if let Some(hires) = &self.hires {
            hires.add_to(&mut options);
        }
        options.switch("fast", self.fast);
        options.set_some("cache-option", self.step_cache.as_ref());
        if let Some(span) = &self.guidance_interval {
            options.set("guidance-interval", format!("{},{}", span.start, span.end));
        }
        options
    }
}

impl Settings {
    /// What the fit planner chose that changes the pixels.
    pub(super) fn planned_options(&self) -> Options {
        let strategy = self.strategy;
        let mut options = Options::default();
        let tile_size = strategy.vae_tile_size.map(|side| format!("{side}x{side}"));
        options.set_some("vae-tile-size", tile_size);
        options.set_some("upscale-tile-size", strategy.upscale_tile_size);
        options.switch("temporal-tiling", strategy.temporal_tiling);
        options.switch("sequential-cfg", strategy.sequential_cfg);
        options
    }

    /// The seeds, the planner's choices, and the defaults of the model that a reader would look for.
    pub(crate) fn main_options(&self) -> Options {
        let mut options = Options::default();
        options.set("seed", self.seed);
        if let Some(seed) = self.variation_seed {
            options.set("variation-seed", seed);
            options.set("variation-strength", self.variation_strength);
        }
        options.extend(&self.planned_options());
        if self.strength != Some(0.0) {
            options.set_some("steps", self.scheduler.map(|_| self.steps));
            options.set_some("scheduler", self.scheduler);
            options.set("sampling-method", self.sampler);
            options.set("cfg-scale", self.guidance);
        }
        options
    }
}
