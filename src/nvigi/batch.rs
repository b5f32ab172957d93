//! Generating the items of a batch, and reporting their progress to the host.

use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use image::buffer::ConvertBuffer;
use image::{DynamicImage, GrayImage, RgbImage};

use super::abi;
use super::delivery::{Item, OwnedImage};
use super::material::OwnedMaterial;
use super::model::LoadedModel;
use super::request::{BatchRequest, ItemRequest};
use super::sync::lock;
use super::video::FrameReceiver;
use crate::{Engine, Error, FrameBudget, Job, Progress, Request, Result, Stage};

/// How often a running job is checked for progress and for cancellation.
const POLL_INTERVAL: Duration = Duration::from_millis(4);

/// A request, with the engine that runs it.
pub struct Batch {
    pub request: BatchRequest,
    engine: Engine,
    /// See [`LoadedModel::active_budget`].
    active_budget: Arc<Mutex<FrameBudget>>,
}

impl Batch {
    /// Also brings the engine's GPU scheduling mode up to date.
    pub fn new(model: &LoadedModel, request: BatchRequest) -> Self {
        model.scheduler.apply(&model.engine);
        Self {
            engine: model.engine.paced(request.frame_budget.clone()),
            active_budget: model.active_budget.clone(),
            request,
        }
    }

    /// Generates item `index`.
    pub fn generate(&self, index: u32, is_cancelled: &dyn Fn() -> bool) -> Result<Item> {
        let seed = self.request.first_seed.wrapping_add(index.into());
        *lock(&self.active_budget) = self.request.frame_budget.clone();
        let mut whole_material = None;
        let images = match &self.request.item {
            ItemRequest::Image(request) => {
                let job = self.engine.spawn(request.clone().seed(seed));
                let output = self.wait(job, index, is_cancelled, || true)?;
                output.into_images()
            }
            ItemRequest::Materials(request) => {
                let job = self.engine.spawn_materials(request.clone().seed(seed));
                let maps = self.wait(job, index, is_cancelled, || true)?;
                vec![
                    maps.albedo,
                    gray_to_rgb(&maps.roughness),
                    gray_to_rgb(&maps.metallic),
                ]
            }
            ItemRequest::Video(request, receiver) => {
                self.video(request.clone().seed(seed), receiver, is_cancelled)?
            }
            ItemRequest::Texture(request, options) => {
                let request = options.request(request.clone().seed(seed));
                let job = self.engine.spawn_texture(request);
                let material = self.wait(job, index, is_cancelled, || true)?;
                if let Some(folder) = &options.folder {
                    material.save(folder, options.preset, options.format)?;
                }
                let images = vec![
                    material.albedo.clone().into(),
                    gray_to_rgb(&material.roughness),
                    gray_to_rgb(&material.metallic),
                ];
                whole_material = OwnedMaterial::new(material);
                images
            }
        };
        Ok(Item {
            images,
            material: whole_material,
        })
    }

    /// Gives the host each frame on this thread, and returns the last. Decoding waits for the host.
    fn video(
        &self,
        request: Request,
        receiver: &FrameReceiver,
        is_cancelled: &dyn Fn() -> bool,
    ) -> Result<Vec<DynamicImage>> {
        let (sender, frames) = mpsc::sync_channel(1);
        let send = move |frame| sender.send(frame).map_err(|_| Error::Cancelled);
        let mut images = Vec::new();
        let last = &mut images;
        let give_frames = move || {
            frames.try_iter().all(|frame| {
                let should_continue = !is_cancelled() && receiver.give(&frame);
                *last = vec![frame.image.into()];
                should_continue
            })
        };
        self.wait(
            self.engine.stream_video(request, send),
            0,
            is_cancelled,
            give_frames,
        )?;
        Ok(images)
    }

    /// Waits for a job while reporting its progress, and cancels it if the host asks. `poll` returns
    /// whether to continue.
    fn wait<T>(
        &self,
        mut job: Job<T>,
        index: u32,
        is_cancelled: &dyn Fn() -> bool,
        mut poll: impl FnMut() -> bool,
    ) -> Result<T> {
        let mut reported = Progress::default();
        while !is_cancelled() {
            let result = job.wait_timeout(POLL_INTERVAL);
            let progress = job.progress();
            let preview = job.preview();
            if progress != reported || preview.is_some() {
                let should_continue = self.report_progress(index, progress, preview);
                if !should_continue {
                    break;
                }
            }
            if !poll() {
                break;
            }
            if let Some(result) = result {
                return result;
            }
            reported = progress;
        }
        job.cancel();
        // The job may be waiting for it.
        drop(poll);
        job.wait()?;
        Err(Error::Cancelled)
    }

    /// Returns whether the host wants the job to continue.
    fn report_progress(&self, index: u32, progress: Progress, preview: Option<RgbImage>) -> bool {
        let extras = &self.request.extras;
        let Some(callback) = extras.progress_callback else {
            return true;
        };
        let preview = preview.map(|preview| OwnedImage::new(preview.into()));
        let progress = abi::Progress {
            image_index: index,
            stage: stage_number(progress.stage),
            done: progress.done,
            total: progress.total,
            preview: match &preview {
                Some(preview) => &*preview.abi,
                None => std::ptr::null(),
            },
        };
        // SAFETY: the callback is the host's, and the preview outlives the call.
        unsafe { callback(&progress, extras.progress_user_data) != 0 }
    }
}

/// The header's `RushlightStage` value.
fn stage_number(stage: Stage) -> u32 {
    match stage {
        Stage::EncodingText => 1,
        Stage::EncodingImage => 2,
        Stage::Sampling => 3,
        Stage::Decoding => 4,
        Stage::Upscaling => 5,
        Stage::MakingMaps => 6,
        _ => 0,
    }
}

fn gray_to_rgb(map: &GrayImage) -> DynamicImage {
    DynamicImage::ImageRgb8(map.convert())
}
