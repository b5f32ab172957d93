//! Translating the fields to the options of the command line that make the picture again.

use strum::VariantArray;

use super::keys::{ENGINE_KEYS, OTHER_KEYS, PictureRole, REQUEST_KEYS, SWITCHES};
use super::text::Parameters;
use crate::options::Options;
use crate::pipeline::HiresUpscaler;
use crate::sampling::Sampler;

impl Parameters {
    /// The options of the `rushlight` command that make the picture: each one's long name, and its
    /// value unless it is a switch. Paths are as they were given, but with `~` for the home folder.
    pub fn options(&self) -> Vec<(String, Option<String>)> {
        let mut options = Options::default();
        options.set("prompt", &self.prompt);
        options.set_text("negative-prompt", &self.negative_prompt);
        for &(key, option) in ENGINE_KEYS.iter().chain(REQUEST_KEYS) {
            for value in self.all(key) {
                if SWITCHES.contains(&option) {
                    options.switch(option, value.eq_ignore_ascii_case("true"));
                } else {
                    options.add(option, value);
                }
            }
        }
        for role in PictureRole::VARIANTS {
            for path in self.all(&role.path_key()) {
                options.add(role.option(), path);
            }
        }
        self.add_size_to(&mut options);
        self.add_sampling_to(&mut options);
        self.add_mask_to(&mut options);
        self.add_hires_to(&mut options);
        if self.has("Upscaler path") && !self.has("Upscale repeats") {
            options.set("upscale-repeats", 0);
        }
        // Version 1 says only that there were tiles.
        options.switch(
            "vae-tiling",
            self.has("VAE tiling") && !self.has("Model hash"),
        );
        options.pairs()
    }

    /// The options for files that the picture was made from, and whose paths are not recorded.
    pub fn missing_options(&self) -> Vec<&'static str> {
        let mut missing = Vec::new();
        for &role in PictureRole::VARIANTS {
            let count = self.all(&role.hash_key()).len();
            let count = count.max(usize::from(self.implies(role)));
            if self.all(&role.path_key()).len() < count {
                missing.push(role.option());
            }
        }
        if self.has("LoRAs") && !self.has("LoRA path") {
            missing.push("lora");
        }
        missing
    }

    /// The fields that may have shaped the picture, and that [`Parameters::options`] leaves out.
    pub fn unsupported_fields(&self) -> Vec<String> {
        let is_supported = |(key, value): &(String, String)| {
            let mut direct = ENGINE_KEYS.iter().chain(REQUEST_KEYS);
            let mut roles = PictureRole::VARIANTS.iter();
            match key.as_str() {
                "Hires upscaler" => hires_upscaler(value).is_some(),
                key => {
                    OTHER_KEYS.contains(&key)
                        || direct.any(|(own, _)| *own == key)
                        || roles.any(|role| role.hash_key() == key || role.path_key() == key)
                }
            }
        };
        let unsupported = self.fields.iter().filter(|field| !is_supported(field));
        unsupported
            .map(|(key, value)| format!("{key}: {value}"))
            .collect()
    }

    fn has(&self, key: &str) -> bool {
        self.get(key).is_some()
    }

    fn number(&self, key: &str) -> Option<f64> {
        let number: f64 = self.get(key)?.parse().ok()?;
        number.is_finite().then_some(number)
    }

    fn has_hires(&self) -> bool {
        self.has("Hires resize") || self.has("Hires upscale")
    }

    /// AUTOMATIC1111 has one key for the strength of img2img and for that of a second pass.
    fn has_init_strength(&self) -> bool {
        self.has("Denoising strength") && (self.is_ours() || !self.has_hires())
    }

    /// Whether other fields show that there was such a picture.
    fn implies(&self, role: PictureRole) -> bool {
        match role {
            PictureRole::Init => self.has_init_strength(),
            PictureRole::Mask => self.has("Mask blur") && !self.has("Outpaint"),
            PictureRole::Control => self.has("Control strength"),
            PictureRole::IpAdapter => self.has("IP-Adapter strength"),
            PictureRole::Reference | PictureRole::End => false,
        }
    }

    fn add_size_to(&self, options: &mut Options) {
        let size = self.get("Requested size").or(self.get("Size"));
        set_sides(options, ["width", "height"], size);
        match self.get("Tiling") {
            Some("x") => options.switch("circularx", true),
            Some("y") => options.switch("circulary", true),
            tiling => options.switch("circular", tiling == Some("True")),
        }
    }

    fn add_sampling_to(&self, options: &mut Options) {
        if !self.has("Custom Sigmas") {
            options.set_some("steps", self.get("Steps"));
        }
        if self.has_init_strength() {
            options.set_some("strength", self.get("Denoising strength"));
        }
        let rng = self.get("RNG").map(|name| match name {
            "GPU" | "NV" => "cuda",
            "CPU" => "cpu",
            ours => ours,
        });
        options.set_some("rng", rng);
        let eta = self.eta("Eta", "Sampler").or(self.get("Eta DDIM"));
        options.set_some("eta", eta);
        let eta = self.eta("High noise eta", "High noise sampler");
        // Without its own, it would take the other denoiser's.
        let own_eta = self
            .get("High noise eta")
            .filter(|_| options.get("eta").is_some());
        options.set_some("high-noise-eta", eta.or(own_eta));
        if self.has("High noise steps added") {
            options.set_some("high-noise-steps", self.get("High noise steps"));
        }
    }

    /// `None` if it is what the sampler has anyway.
    fn eta(&self, key: &str, sampler_key: &str) -> Option<&str> {
        let eta = self.number(key)?;
        let sampler = self.get(sampler_key).and_then(|name| name.parse().ok());
        let default = sampler.map(|sampler: Sampler| sampler.default_eta().unwrap_or(0.0));
        self.get(key).filter(|_| default != Some(eta))
    }

    fn add_mask_to(&self, options: &mut Options) {
        let is_inverted = self.get("Mask mode") == Some("Inpaint not masked");
        options.switch("invert-mask", is_inverted);
        if self.get("Inpaint area") == Some("Only masked") {
            options.switch("only-masked", true);
            options.set_some("mask-padding", self.get("Masked area padding"));
        }
    }

    fn add_hires_to(&self, options: &mut Options) {
        if !self.has_hires() {
            return;
        }
        options.switch("hires", true);
        let is_scaled = self.is_ours() || !self.has("Hires resize");
        match self.get("Hires upscale").filter(|_| is_scaled) {
            Some(scale) => options.set("hires-scale", scale),
            None => set_sides(
                options,
                ["hires-width", "hires-height"],
                self.get("Hires resize"),
            ),
        }
        let upscaler = self.get("Hires upscaler").and_then(hires_upscaler);
        options.set_some("hires-upscaler", upscaler);
        if self.is_ours() {
            options.set_some("hires-steps", self.get("Hires steps"));
            return;
        }
        let strength = self.number("Denoising strength");
        options.set_some("hires-denoising-strength", strength);
        // AUTOMATIC1111 counts the steps that are run, and we those before the strength skips any.
        let steps = self.number("Hires steps").filter(|&steps| steps > 0.0);
        if let Some(steps) = steps.or(self.number("Steps"))
            && let Some(strength) = strength.filter(|&strength| strength > 0.0)
        {
            options.set("hires-steps", (steps / strength.min(0.999)) as u32);
        }
    }
}

/// From `WIDTHxHEIGHT`, of which a side may be left to the program.
fn set_sides(options: &mut Options, names: [&str; 2], size: Option<&str>) {
    let sides = size.into_iter().flat_map(|size| size.split('x'));
    for (name, side) in names.into_iter().zip(sides) {
        if side != "auto" && side != "0" {
            options.set(name, side);
        }
    }
}

fn hires_upscaler(name: &str) -> Option<HiresUpscaler> {
    match name {
        "Latent" => Some(HiresUpscaler::Latent),
        "Latent (nearest)" => Some(HiresUpscaler::LatentNearest),
        "Lanczos" => Some(HiresUpscaler::Lanczos),
        ours => ours.parse().ok(),
    }
}
