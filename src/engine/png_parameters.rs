//! A picture's settings, as the `parameters` text that AUTOMATIC1111 and its kin put in a PNG.

use std::fmt::Display;

use crate::pipeline::Settings;

#[derive(Default)]
struct Fields(Vec<String>);

impl Fields {
    fn add(&mut self, key: &str, value: impl Display) {
        let mut value = value.to_string();
        // Readers split at commas and colons, except within a JSON string.
        if value.contains([',', ':', '"', '\n']) {
            value = serde_json::json!(value).to_string();
        }
        self.0.push(format!("{key}: {value}"));
    }

    fn add_some(&mut self, key: &str, value: Option<impl Display>) {
        if let Some(value) = value {
            self.add(key, value);
        }
    }

    fn add_list(&mut self, key: &str, values: impl Iterator<Item = String>) {
        let values: Vec<String> = values.collect();
        if !values.is_empty() {
            self.add(key, values.join(","));
        }
    }
}

/// For picture `index` of a batch.
pub(super) fn png_parameters(settings: &Settings, model: &str, index: usize) -> String {
    let mut fields = Fields::default();
    fields.add("Steps", settings.steps);
    fields.add("Sampler", settings.sampler);
    fields.add_some("Schedule type", settings.scheduler);
    fields.add("CFG scale", settings.guidance);
    fields.add("Seed", settings.seed.wrapping_add(index as u64));
    fields.add("Size", format!("{}x{}", settings.width, settings.height));
    fields.add("Model", model);
    fields.add_some("Denoising strength", settings.strength);
    fields.add_some("Clip skip", settings.clip_skip);
    fields.add_some("Guidance", settings.distilled_guidance);
    fields.add_some("Flow shift", settings.flow_shift);
    fields.add_some("Control strength", settings.control_strength);
    fields.add_some("Control type", settings.control_type);
    fields.add_some("Image CFG scale", settings.image_guidance);
    fields.add_some("IP-Adapter strength", settings.ip_adapter_strength);
    let loras = settings
        .loras
        .iter()
        .map(|(name, strength)| format!("{name}:{strength}"));
    fields.add_list("LoRAs", loras);
    fields.add("Eta", settings.eta);
    fields.add("RNG", settings.rng);
    if settings.sampler_rng != settings.rng {
        fields.add("Sampler RNG", settings.sampler_rng);
    }
    if settings.scheduler.is_none() {
        fields.add_list("Custom Sigmas", settings.sigmas.iter().map(f64::to_string));
    }
    if !settings.extra_sample_args.is_empty() {
        fields.add("Extra sample args", &settings.extra_sample_args);
    }
    fields.add("Prediction", settings.prediction);
    if settings.literal {
        fields.add("Literal prompt", true);
    }
    match settings.circular {
        (true, true) => fields.add("Tiling", "True"),
        (true, false) => fields.add("Tiling", "x"),
        (false, true) => fields.add("Tiling", "y"),
        (false, false) => {}
    }
    if let Some(hires) = &settings.hires {
        fields.add("Hires resize", format!("{}x{}", hires.width, hires.height));
        fields.add("Hires steps", hires.steps);
        fields.add_some("Hires strength", hires.strength);
        fields.add_some("Hires upscaler", settings.hires_upscaler);
    }
    if settings.upscale_repeats > 0 {
        fields.add("Upscale repeats", settings.upscale_repeats);
    }
    if let Some(video) = &settings.video {
        fields.add("Frames", video.frames);
        fields.add("FPS", video.fps);
        fields.add_some("Loop", video.looping.then_some(true));
        if let Some(part) = video.high_noise {
            fields.add("High noise steps", part.steps);
            fields.add("High noise sampler", part.sampler);
            fields.add("High noise CFG scale", part.guidance);
            fields.add("High noise eta", part.eta);
        }
    }
    fields.add_some("Step cache", settings.step_cache.as_ref());
    if let Some(span) = &settings.guidance_interval {
        fields.add("Guidance interval", format!("{},{}", span.start, span.end));
    }
    if settings.vae_tiled {
        fields.add("VAE tiling", true);
    }
    fields.add("Version", concat!("rushlight ", env!("CARGO_PKG_VERSION")));

    let mut lines = vec![settings.prompt.clone()];
    if !settings.negative_prompt.is_empty() {
        lines.push(format!("Negative prompt: {}", settings.negative_prompt));
    }
    lines.push(fields.0.join(", "));
    lines.join("\n")
}
