//! What a result records of its request, so that it can be made again.

use std::path::Path;
use std::sync::Arc;

use image::DynamicImage;
use strum::VariantArray;

use super::pixels::dimensions;
use super::request::Request;
use super::settings::Settings;
use crate::error::Result;
use crate::options::{Options, stored_path};
use crate::parameters::{ENGINE_KEYS, Parameters, PictureRole, VERSION_PREFIX};
use crate::progress::Monitor;

/// What a result records of its engine.
pub(crate) struct EngineRecord {
    pub model: String,
    pub model_hash: String,
    pub device: String,
    pub options: Options,
}

impl Request {
    /// Records in the result's [settings](Parameters) which file one of the request's pictures is
    /// from, with `~` for the home folder.
    pub fn picture_path(mut self, role: PictureRole, path: impl AsRef<Path>) -> Self {
        self.picture_paths.push((role, stored_path(path.as_ref())));
        self
    }

    /// Says that the request is to make the picture with these settings again. Its job then logs a
    /// warning if the model's weights, the device or an input picture is not that one's.
    pub fn remake_of(mut self, original: Parameters) -> Self {
        self.original = Some(Arc::new(original));
        self
    }

    fn pictures(&self, role: PictureRole) -> &[Arc<DynamicImage>] {
        match role {
            PictureRole::Init => self.image.as_slice(),
            PictureRole::Mask => self.mask.as_slice(),
            PictureRole::Reference => &self.references,
            PictureRole::Control => self.control_image.as_slice(),
            PictureRole::IpAdapter => self.ip_adapter_image.as_slice(),
            PictureRole::End => self.end_image.as_slice(),
        }
    }

    /// The hash and the path of each picture, under their keys.
    pub(crate) fn picture_fields(&self, monitor: &Monitor) -> Result<Vec<(String, String)>> {
        let mut fields = Vec::new();
        for &role in PictureRole::VARIANTS {
            for picture in self.pictures(role) {
                let hash = monitor.checksum(picture.as_bytes())?;
                fields.push((role.hash_key(), format!("{hash:08x}")));
            }
        }
        let paths = self.picture_paths.iter();
        fields.extend(paths.map(|(role, path)| (role.path_key(), path.clone())));
        Ok(fields)
    }

    pub(crate) fn warn_if_not_as_original(&self, parameters: &Parameters) {
        if let Some(original) = &self.original {
            original.warn_of_differences(parameters);
        }
    }
}

/// What writes the settings of a request's results.
pub(crate) struct Recorder<'a> {
    /// As its caller made it.
    pub request: &'a Request,
    pub settings: &'a Settings,
    pub engine: &'a EngineRecord,
    /// See [`Request::picture_fields`].
    pub pictures: &'a [(String, String)],
}

fn size_text((width, height): (u32, u32)) -> String {
    format!("{width}x{height}")
}

impl Recorder<'_> {
    /// Those of picture `index` of the batch.
    pub fn parameters(&self, index: usize) -> Parameters {
        let settings = self.settings;
        let (seed, variation_seed) = settings.seeds_of(index);
        let mut fields = Parameters::default();
        fields.prompt.clone_from(&settings.prompt);
        fields.negative_prompt.clone_from(&settings.negative_prompt);
        fields.add("Steps", settings.steps);
        fields.add("Sampler", settings.sampler);
        let second_scheduler = settings.hires.as_ref().and_then(|hires| hires.scheduler);
        fields.add_some("Schedule type", settings.scheduler.or(second_scheduler));
        fields.add("CFG scale", settings.guidance);
        fields.add("Seed", seed);
        fields.add("Size", size_text(dimensions(settings.result_size)));
        fields.add("Model", &self.engine.model);
        if let Some(variation_seed) = variation_seed {
            fields.add("Variation seed", variation_seed);
            fields.add("Variation seed strength", settings.variation_strength);
        }
        self.add_conditioning(&mut fields);
        self.add_sampling(&mut fields);
        self.add_hires(&mut fields);
        self.add_video(&mut fields);
        self.add_shortcuts(&mut fields);
        self.add_pictures(&mut fields, seed);
        self.add_engine(&mut fields);
        let version = env!("CARGO_PKG_VERSION");
        fields.add("Version", format!("{VERSION_PREFIX}{version}"));
        fields
    }

    fn add_conditioning(&self, fields: &mut Parameters) {
        let settings = self.settings;
        fields.add_some("Denoising strength", settings.strength);
        fields.add_some("Clip skip", settings.clip_skip);
        fields.add_some("Guidance", settings.distilled_guidance);
        // A model's own shift may have more digits than an f32 holds.
        fields.add_some(
            "Flow shift",
            self.request.flow_shift.and(settings.flow_shift),
        );
        fields.add_some("Control strength", settings.control_strength);
        fields.add_some("Control type", settings.control_type);
        fields.add_some("Image CFG scale", settings.image_guidance);
        fields.add_some("IP-Adapter strength", settings.ip_adapter_strength);
        let loras = settings.loras.iter();
        let loras = loras.map(|(name, strength)| format!("{name}:{strength}"));
        fields.add_text("LoRAs", &Vec::from_iter(loras).join(","));
        for (source, strength) in &self.request.loras {
            fields.add_some("LoRA path", source.stored_path());
            fields.add("LoRA strength", strength.denoiser);
        }
    }

    fn add_sampling(&self, fields: &mut Parameters) {
        let settings = self.settings;
        fields.add("Eta", settings.eta);
        fields.add("RNG", settings.rng);
        if settings.sampler_rng != settings.rng {
            fields.add("Sampler RNG", settings.sampler_rng);
        }
        let sigmas = self.request.sigmas.iter().flatten().map(f64::to_string);
        fields.add_text("Custom Sigmas", &Vec::from_iter(sigmas).join(","));
        fields.add_text("Extra sample args", &settings.extra_sample_args);
        fields.add("Prediction", settings.prediction);
        fields.add_switch("Literal prompt", settings.literal);
        match settings.circular {
            (true, true) => fields.add("Tiling", "True"),
            (true, false) => fields.add("Tiling", "x"),
            (false, true) => fields.add("Tiling", "y"),
            (false, false) => {}
        }
    }

    fn add_hires(&self, fields: &mut Parameters) {
        let settings = self.settings;
        if let Some(hires) = &settings.hires {
            fields.add("Hires resize", size_text((hires.width, hires.height)));
            fields.add_some("Hires steps", hires.scheduler.map(|_| hires.steps));
            fields.add_some("Hires strength", hires.strength);
            fields.add_some("Hires upscaler", settings.hires_upscaler);
            let scale = self.request.hires.and_then(|hires| hires.scale_in_use());
            fields.add_some("Hires upscale", scale);
        }
        if settings.upscale_repeats > 0 {
            fields.add("Upscale repeats", settings.upscale_repeats);
        }
    }

    fn add_video(&self, fields: &mut Parameters) {
        let Some(video) = &self.settings.video else {
            return;
        };
        fields.add("Frames", video.frames);
        fields.add("FPS", video.fps);
        fields.add_switch("Loop", video.looping);
        if let Some(part) = video.high_noise {
            let asked = self.request.high_noise;
            fields.add("High noise steps", part.steps);
            fields.add("High noise sampler", part.sampler);
            fields.add("High noise CFG scale", part.guidance);
            fields.add("High noise eta", part.eta);
            fields.add_switch("High noise steps added", asked.steps.is_some());
            fields.add_some("MoE boundary", asked.boundary);
        }
    }

    fn add_shortcuts(&self, fields: &mut Parameters) {
        let Self {
            request, settings, ..
        } = self;
        // What `fast` comes to depends on a pass's steps.
        let (cache, interval) = if request.fast && settings.hires.is_some() {
            fields.add("Fast", true);
            (&request.step_cache, &request.guidance_interval)
        } else {
            (&settings.step_cache, &settings.guidance_interval)
        };
        fields.add_some("Step cache", cache.as_ref());
        if let Some(span) = interval {
            fields.add("Guidance interval", format!("{},{}", span.start, span.end));
        }
    }

    fn add_pictures(&self, fields: &mut Parameters, seed: u64) {
        let Self {
            request, settings, ..
        } = self;
        for (key, value) in self.pictures {
            fields.add(key, value);
        }
        // Pictures are cropped to the size that is asked for, and stretched to any other.
        let (width, height) = dimensions(settings.result_size);
        let asked = [request.width, request.height];
        if !self.pictures.is_empty() && asked != [Some(width), Some(height)] {
            let side = |side: Option<u32>| side.map_or("auto".into(), |side| side.to_string());
            fields.add("Requested size", asked.map(side).join("x"));
        }
        if request.has_encoded_pictures() && settings.vae_seed != seed {
            fields.add("VAE seed", settings.vae_seed);
        }
        let mask = request.mask_options;
        fields.add_some("Mask blur", (mask.blur > 0.0).then_some(mask.blur));
        fields.add_some(
            "Mask mode",
            mask.is_inverted.then_some("Inpaint not masked"),
        );
        if let Some(padding) = mask.only_masked {
            fields.add("Inpaint area", "Only masked");
            fields.add("Masked area padding", padding);
        }
        fields.add_some("Outpaint", mask.margins);
    }

    fn add_engine(&self, fields: &mut Parameters) {
        fields.add_switch("VAE tiling", self.settings.vae_tiled);
        let mut options = self.settings.planned_options();
        options.extend(&self.engine.options);
        let options = options.pairs();
        for (key, option) in ENGINE_KEYS {
            if let Some((_, value)) = options.iter().find(|(name, _)| name == option) {
                fields.add(key, value.as_deref().unwrap_or("true"));
            }
        }
        fields.add("Model hash", &self.engine.model_hash);
        fields.add("Device", &self.engine.device);
    }
}
