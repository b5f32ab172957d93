//! What results record of an engine: its weights, its device, and the options that shape them.

use super::builder::EngineBuilder;
use crate::options::{Options, stored_path};
use crate::pipeline::EngineRecord;
use crate::placement::DeviceInfo;
use crate::weights::{Checkpoint, Part};

impl EngineBuilder {
    /// `checkpoint` has been read.
    pub(super) fn record(&self, checkpoint: &Checkpoint, device: &DeviceInfo) -> EngineRecord {
        let mut crc = flate2::Crc::new();
        for (&part, component) in &checkpoint.parts {
            if self.shapes_results(part) {
                crc.update(&component.checksum.to_le_bytes());
            }
        }
        EngineRecord {
            model: self.model.name(),
            model_hash: format!("{:08x}", crc.sum()),
            device: device.name.clone(),
            options: self.stored_options(),
        }
    }

    fn shapes_results(&self, part: Part) -> bool {
        part != Part::Taesd || !self.pipeline.taesd_preview_only
    }

    fn stored_options(&self) -> Options {
        let mut options = Options::default();
        options.set_some("model", self.model.stored_path());
        for (part, source) in self
            .parts
            .iter()
            .filter(|(part, _)| self.shapes_results(*part))
        {
            options.set_some(part.flag().trim_start_matches('-'), source.stored_path());
        }
        for (name, source) in [
            ("tokenizer", &self.tokenizer),
            ("baked", &self.baked),
            ("normals-model", &self.normals),
            ("depth-model", &self.depth),
        ] {
            options.set_some(
                name,
                source.as_ref().and_then(|source| source.stored_path()),
            );
        }
        if let Some(source) = &self.materials {
            let path = source.stored_path();
            options.switch("demo-materials", path.is_none());
            options.set_some("materials-model", path);
        }
        let pipeline = &self.pipeline;
        for (name, folder) in [
            ("lora-model-dir", &pipeline.loras),
            ("embd-dir", &pipeline.inversions),
        ] {
            options.set_some(name, folder.as_ref().map(|folder| stored_path(&folder.0)));
        }
        options.set_some("prediction", self.prediction);
        options.set_some("type", self.weight_type);
        options.set_some("upscale-tile-size", pipeline.upscale_tile_size);
        if let Some(tiling) = &pipeline.tiling {
            tiling.add_to(&mut options);
        }
        options.set_some("extra-tiling-args", pipeline.temporal_tiling);
        options.switch("sequential-cfg", self.placement.sequential_cfg);
        options
    }
}
