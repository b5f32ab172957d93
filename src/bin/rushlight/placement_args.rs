//! The flags that say what runs and is kept where.

use clap::Args;
use rushlight::EngineBuilder;

#[derive(Args)]
#[command(next_help_heading = "Placement")]
pub struct PlacementArgs {
    /// A device as `rushlight devices` names it, or pairs such as vae=cpu,diffusion=cuda0&cuda1 [default: what fits best]
    #[arg(long, value_name = "DEVICES")]
    backend: Option<String>,
    /// Where weights are kept, in the same form: where they run, cpu or disk
    #[arg(long, value_name = "DEVICES")]
    params_backend: Option<String>,
    /// The budget in GiB: 8, or cuda0=8,cpu=1.5. A negative figure is what to leave free
    #[arg(long, value_name = "GIB", allow_hyphen_values = true)]
    max_vram: Option<String>,
    /// Pass the weights that are kept on cpu or disk through the device layer by layer
    #[arg(long)]
    stream_layers: bool,
    /// Bring the weights in while loading, and not when they are first needed
    #[arg(long)]
    eager_load: bool,
    /// Copy the weights into memory, and let go of their files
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
    /// Use Vulkan's cooperative matrices. That kernel has never been run on a card
    #[arg(long)]
    cooperative_matrices: bool,
}

/// The aliases that were given, and then the flag's own pairs, which hold where they differ.
fn joined(aliases: &[(bool, &str)], own: Option<&str>) -> String {
    aliases.iter().filter(|alias| alias.0).map(|alias| alias.1).chain(own).collect::<Vec<_>>().join(",")
}

impl PlacementArgs {
    pub fn apply(&self, builder: EngineBuilder) -> EngineBuilder {
        builder
            .backend(joined(&[(self.vae_on_cpu, "vae=cpu"), (self.clip_on_cpu, "te=cpu")], self.backend.as_deref()))
            .params_backend(joined(&[(self.offload_to_cpu, "cpu")], self.params_backend.as_deref()))
            .max_vram(self.max_vram.as_deref().unwrap_or_default())
            .stream_layers(self.stream_layers)
            .eager_load(self.eager_load)
            .mmap(!self.no_mmap)
            .cooperative_matrices(self.cooperative_matrices)
    }
}
