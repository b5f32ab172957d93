//! An instance's model: loading it, and warming it up.

use std::cell::Cell;
use std::sync::{Arc, Mutex};

use image::RgbImage;

use super::abi::{RushlightFrameParameters, RushlightLoadParameters};
use super::chain;
use super::error::{Result, invalid_parameter};
use super::model_card::ModelCard;
use super::plugins::Plugin;
use super::request::frame_budget;
use super::scheduling::GpuScheduler;
use super::settings::CreationSettings;
use super::shared_device::{self, SharedDevice};
use super::status::JobStatus;
use super::typed::Base;
use super::watcher::Watcher;
use crate::{Engine, EngineBuilder, Error, FrameBudget, MaterialRequest, Mode, Request, Task};

/// The fraction at which the warm-up begins. It takes longer, since it reads any mapped weights.
const LOADED_FRACTION: f64 = 0.25;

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
        // SAFETY: as above.
        let frame = unsafe { chain::find(chain) }.unwrap_or_default();
        // SAFETY: as above.
        let load = unsafe { chain::find(chain) }.unwrap_or_default();
        let engine = warm_engine(
            builder.planned_for(typical_request),
            &settings,
            &frame,
            &load,
        )?;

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

/// Loads and warms up within the host's frame budget, and reports the progress of both.
fn warm_engine(
    builder: EngineBuilder,
    settings: &CreationSettings,
    frame: &RushlightFrameParameters,
    load: &RushlightLoadParameters,
) -> Result<Engine> {
    if frame.ticked != 0 {
        return Err(invalid_parameter(
            "there is no instance to tick while it loads: give a slice and a frame instead",
        ));
    }
    let budget = frame_budget(frame);
    let mut watcher = Watcher {
        callback: load.progress_callback,
        user_data: load.progress_user_data,
        status: &JobStatus::default(),
        is_cancelled: &|| false,
        is_refused: &Cell::new(false),
        image_index: 0,
        span: 0.0..LOADED_FRACTION,
    };
    let engine = watcher.wait(builder.paced(budget.clone()).spawn())?;
    check_card(&settings.card, &engine)?;

    watcher.span = LOADED_FRACTION..1.0;
    let warmed = warm_up(
        &engine.paced(budget),
        settings.width,
        settings.height,
        &watcher,
    );
    watcher.check()?;
    if let Err(error) = warmed {
        if !matches!(error, Error::Blocked(_)) {
            tracing::warn!("the warm-up failed: {error}");
        }
        watcher.skip();
        watcher.check()?;
    }
    Ok(engine)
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
fn warm_up(engine: &Engine, width: u32, height: u32, watcher: &Watcher) -> crate::Result<()> {
    if engine.model().task == Task::Materials {
        watcher.wait(engine.spawn_materials(blank_material_request(width, height)))?;
    } else {
        let request = |mode| Request::like(mode, width, height).steps(1).guidance(1.0);
        // Some video models need a picture to start from.
        let mut requests = [Mode::TextToPicture, Mode::PictureToPicture]
            .map(request)
            .into_iter();
        let valid = requests.find(|request| engine.check(request).is_ok());
        watcher.wait(engine.spawn(valid.unwrap_or_else(|| request(Mode::TextToPicture))))?;
    }
    Ok(())
}
