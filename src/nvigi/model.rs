//! An instance's model: loading it, and warming it up.

use std::sync::{Arc, Mutex};

use image::RgbImage;

use super::error::{Result, invalid_parameter};
use super::model_card::ModelCard;
use super::plugins::Plugin;
use super::scheduling::GpuScheduler;
use super::settings::CreationSettings;
use super::shared_device::{self, SharedDevice};
use super::typed::Base;
use crate::{Engine, Error, FrameBudget, MaterialRequest, Mode, Request, Task};

/// A warm engine, with the creation settings that its evaluations need.
pub struct LoadedModel {
    pub engine: Engine,
    pub card: ModelCard,
    pub width: u32,
    pub height: u32,
    /// The host's `backend` string.
    pub backend: String,
    /// The frame budget of the job that is running, or that ran last. `rushlightTick` ticks it.
    pub active_budget: Arc<Mutex<FrameBudget>>,
    pub scheduler: GpuScheduler,
    /// Declared after the engine, which has to be dropped first.
    pub shared_device: Option<SharedDevice>,
}

impl LoadedModel {
    pub unsafe fn load(plugin: &Plugin, chain: *const Base) -> Result<Self> {
        // SAFETY: the chain is the host's.
        let settings = unsafe { CreationSettings::read(plugin.kind, chain) }?;
        let width = settings.width;
        let height = settings.height;
        if settings.card.is_marigold() {
            blank_material_request(width, height).validate()?;
        }

        // SAFETY: as above.
        let (mut builder, shared_device) =
            unsafe { shared_device::attach(plugin.kind, chain, settings.builder(None)) }?;
        if shared_device.is_none() {
            // SAFETY: as above.
            let device = match unsafe { shared_device::d3d12_twin(plugin.kind, chain) } {
                Some((_, twin)) => twin,
                None => plugin.best_device()?,
            };
            builder = settings.builder(Some(&device.name));
        }
        let typical_request = Request::like(Mode::TextToPicture, width, height)
            .guidance(1.0)
            .frames(1);
        let engine = builder.planned_for(typical_request).build()?;
        check_card(&settings.card, &engine)?;
        match warm_up(&engine, width, height) {
            Ok(()) | Err(Error::Blocked(_)) => {}
            Err(error) => tracing::warn!("the warm-up failed: {error}"),
        }

        Ok(Self {
            scheduler: GpuScheduler::new(&engine),
            engine,
            card: settings.card,
            width,
            height,
            backend: settings.backend,
            active_budget: Arc::default(),
            shared_device,
        })
    }

    pub fn task(&self) -> Task {
        self.engine.model().task
    }
}

/// Compares what the card says of the model with what was loaded.
fn check_card(card: &ModelCard, engine: &Engine) -> Result<()> {
    let model = engine.model();
    let family = &model.family;
    if card.is_marigold() != (model.task == Task::Materials) {
        return Err(invalid_parameter(format!(
            "the model is {family}, which the card's mode is wrong for"
        )));
    }
    if card.supports_editing() != (model.task == Task::Editing) {
        tracing::warn!(
            "the card's reference_image_editing is wrong for {family}, and the model decides"
        );
    }
    Ok(())
}

fn blank_material_request(width: u32, height: u32) -> MaterialRequest {
    MaterialRequest::new(RgbImage::new(1, 1))
        .processing_size(width, height)
        .steps(1)
}

/// Runs one step at the instance's size, which loads the weights and compiles the kernels.
fn warm_up(engine: &Engine, width: u32, height: u32) -> crate::Result<()> {
    if engine.model().task == Task::Materials {
        engine.materials(&blank_material_request(width, height))?;
    } else {
        let request = |mode| Request::like(mode, width, height).steps(1).guidance(1.0);
        // Some video models need a picture to start from.
        let mut requests = [Mode::TextToPicture, Mode::PictureToPicture]
            .map(request)
            .into_iter();
        let valid = requests.find(|request| engine.check(request).is_ok());
        engine.generate(&valid.unwrap_or_else(|| request(Mode::TextToPicture)))?;
    }
    Ok(())
}
