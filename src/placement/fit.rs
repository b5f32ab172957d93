//! A placement, as users see it.

use crate::error::{Error, Result};

/// Where a request runs, and the memory that it is promised to stay within. See
/// [`Engine::fit`](crate::Engine::fit).
///
/// If nothing fits, it describes the placement that comes closest.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Fit {
    /// Whether every device's peak is within its budget.
    pub fits: bool,
    /// Which of the planner's eight tiers it is from: 1 keeps everything on one GPU, and 8 uses the
    /// CPU.
    pub tier: u8,
    /// Each module on each of its devices.
    pub modules: Vec<ModuleFit>,
    /// The CPU, and each GPU that is used.
    pub devices: Vec<DeviceFit>,
    /// The side of the VAE's tiles in latent pixels, if the planner had to tile it.
    pub vae_tile_size: Option<u32>,
    /// Whether the planner had to decode a video in tiles of time.
    pub temporal_tiling: bool,
    /// The side of the upscaler's tiles in pixels, if the planner had to make them smaller.
    pub upscale_tile_size: Option<u32>,
    /// Whether CFG runs the prompt and the negative prompt in turn, where they could be one batch.
    pub sequential_cfg: bool,
    /// The command-line words that ask for exactly this placement.
    pub args: Vec<String>,
    /// If the user's own placement does not fit and another does, that one's words.
    pub alternative: Option<Vec<String>>,
}

/// One module's share of one device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ModuleFit {
    /// `diffusion`, `te`, `vae`, `controlnet` or `upscaler`.
    pub module: String,
    /// Where it runs.
    pub device: String,
    /// Where its weights are kept: a device, or `disk`.
    pub params: String,
    /// Whether they pass through the device layer by layer.
    pub streamed: bool,
    /// The most of them that the device holds at once.
    pub weight_bytes: u64,
    /// Its activations and workspace. A ControlNet that runs with its UNet shares the UNet's.
    pub work_bytes: u64,
}

/// One device's total.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceFit {
    /// The device.
    pub name: String,
    /// The most that is in use at once. For the CPU that is all of the engine's RAM, with mapped
    /// weights and with any GPU's memory that is RAM.
    pub peak_bytes: u64,
    /// The most that may be.
    pub budget_bytes: u64,
}

impl DeviceFit {
    fn describe_shortfall(&self) -> Option<String> {
        if self.peak_bytes <= self.budget_bytes {
            return None;
        }
        let mib = |bytes: u64| bytes.div_ceil(1 << 20);
        Some(format!(
            "{} MiB of memory on {}, which is {} MiB more than its budget of {} MiB",
            mib(self.peak_bytes),
            self.name,
            mib(self.peak_bytes - self.budget_bytes),
            mib(self.budget_bytes),
        ))
    }
}

impl Fit {
    /// An [`Error::DoesNotFit`] with the shortfall, unless it fits.
    pub fn check(&self) -> Result<()> {
        if self.fits { Ok(()) } else { Err(self.error()) }
    }

    pub(super) fn error(&self) -> Error {
        let shortfalls = self
            .devices
            .iter()
            .filter_map(DeviceFit::describe_shortfall);
        let mut needs = shortfalls.collect::<Vec<_>>().join(", and ");
        if needs.is_empty() {
            needs = "a larger buffer than the GPU allows".into();
        }
        Error::DoesNotFit(match &self.alternative {
            Some(args) => format!(
                "the placement does not fit: it needs {needs}. This one does: {}",
                args.join(" ")
            ),
            None => format!(
                "the request does not fit: at the least it needs {needs}. \
                 Try a smaller picture or video, a quantized model or a larger --max-vram"
            ),
        })
    }
}
