//! The flags that choose where modules run and where their weights are kept.

use std::time::Duration;

use clap::{ArgAction, Args};
use rushlight::EngineBuilder;

#[derive(Args)]
#[command(next_help_heading = "Placement")]
pub struct PlacementArgs {
    /// A device as `rushlight devices` names it, such as cpu, cuda0, vulkan0, candle, candle:cuda
    /// or candle:metal, or pairs such as vae=cpu,diffusion=cuda0&cuda1 [default: what fits best]
    #[arg(long, value_name = "DEVICES")]
    backend: Option<String>,
    /// Where weights are kept, in the same form: where they run, cpu or disk
    #[arg(long, value_name = "DEVICES")]
    params_backend: Option<String>,
    /// The budget in GiB: 8, or cuda0=8,cpu=1.5. A negative value is what to leave free
    #[arg(long, value_name = "GIB", allow_hyphen_values = true)]
    max_vram: Option<String>,
    /// Pass the weights that are kept on cpu or disk through the device layer by layer
    #[arg(long)]
    stream_layers: bool,
    /// Run CFG's prompt and negative prompt in turn, and not as one batch, which takes less memory
    /// [default: if memory is short]
    #[arg(long)]
    sequential_cfg: bool,
    /// Load the weights up front, and not when they are first needed
    #[arg(long)]
    eager_load: bool,
    /// Copy the weights into memory, and close their files
    #[arg(long)]
    no_mmap: bool,
    /// The same as --params-backend cpu
    #[arg(long)]
    offload_to_cpu: bool,
    /// The same as --backend vae=cpu
    #[arg(long)]
    vae_on_cpu: bool,
    /// The same as --backend te=cpu
    #[arg(long)]
    clip_on_cpu: bool,
    /// With =false, do without cooperative matrices even on a GPU that has them
    #[arg(
        long,
        value_name = "BOOL",
        action = ArgAction::Set,
        num_args = 0..=1,
        require_equals = true,
        default_value_t = true,
        default_missing_value = "true"
    )]
    cooperative_matrices: bool,
    /// Run linear layers on a CUDA GPU through NVIDIA's cuBLASLt, if that is installed
    #[arg(long)]
    cublas: bool,
    /// How long one request may spend on timing a GPU's kernels for new shapes [default: 2]
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    autotune: Option<Duration>,
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text
        .parse()
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.ok_or("give a number of seconds, or 0 for none")
}

impl PlacementArgs {
    pub fn apply(&self, mut builder: EngineBuilder) -> EngineBuilder {
        if let Some(limit) = self.autotune {
            builder = builder.autotune(limit);
        }
        builder
            .backend(self.backend_spec())
            .params_backend(self.params_backend_spec())
            .max_vram(self.max_vram.as_deref().unwrap_or_default())
            .stream_layers(self.stream_layers)
            .sequential_cfg(self.sequential_cfg)
            .eager_load(self.eager_load)
            .mmap(!self.no_mmap)
            .cooperative_matrices(self.cooperative_matrices)
            .cublas(self.cublas)
    }

    /// `--backend` comes last, so that it overrides its aliases.
    fn backend_spec(&self) -> String {
        let mut entries = Vec::new();
        if self.vae_on_cpu {
            entries.push("vae=cpu");
        }
        if self.clip_on_cpu {
            entries.push("te=cpu");
        }
        entries.extend(self.backend.as_deref());
        entries.join(",")
    }

    /// `--params-backend` comes last, so that it overrides its alias.
    fn params_backend_spec(&self) -> String {
        let mut entries = Vec::new();
        if self.offload_to_cpu {
            entries.push("cpu");
        }
        entries.extend(self.params_backend.as_deref());
        entries.join(",")
    }
}
