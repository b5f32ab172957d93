//! Generating the items of a batch.

use std::cell::Cell;
use std::sync::{Arc, Mutex, mpsc};

use image::{DynamicImage, GrayImage, ImageBuffer, Pixel, RgbImage};

use super::delivery::{Attachment, Item};
use super::material::OwnedMaterial;
use super::model::LoadedModel;
use super::request::{BatchRequest, ItemRequest};
use super::status::JobStatus;
use super::sync::lock;
use super::video::{FrameReceiver, OwnedVideo};
use super::watcher::Watcher;
use crate::{Engine, Error, FrameBudget, Request, Result, TextureRequest};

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

    /// Makes this the batch that the host's ticks and questions reach.
    pub fn begin(&self, status: &JobStatus) {
        *lock(&self.active_budget) = self.request.frame_budget.clone();
        status.begin(self.request.first_seeds);
    }

    /// Generates item `index`.
    pub fn generate(
        &self,
        index: u32,
        status: &JobStatus,
        is_cancelled: &dyn Fn() -> bool,
    ) -> Result<Item> {
        let seeds = self.request.first_seeds.nth(index);
        status.begin_item(index, seeds);
        let count = f64::from(self.request.count);
        let watcher = Watcher {
            callback: self.request.extras.progress_callback,
            user_data: self.request.extras.progress_user_data,
            status,
            is_cancelled,
            is_refused: &Cell::new(false),
            image_index: index,
            span: f64::from(index) / count..f64::from(index + 1) / count,
        };
        let item = match &self.request.item {
            ItemRequest::Image(request) => {
                let output = watcher.wait(self.engine.spawn(seeds.apply(request)))?;
                Item::new(output.into_images())
            }
            ItemRequest::Materials(request) => {
                let job = self
                    .engine
                    .spawn_materials(request.clone().seed(seeds.seed));
                let maps = watcher.wait(job)?;
                let check = || watcher.check();
                Item::new(vec![
                    maps.albedo,
                    gray_to_rgb(&maps.roughness, &check)?,
                    gray_to_rgb(&maps.metallic, &check)?,
                ])
            }
            ItemRequest::Video(request, Some(receiver)) => {
                self.streamed_video(seeds.apply(request), receiver, &watcher)?
            }
            ItemRequest::Video(request, None) => self.kept_video(seeds.apply(request), &watcher)?,
            ItemRequest::Texture(request, options) => {
                self.texture(options.request(seeds.apply(request)), &watcher)?
            }
        };
        if !item.is_saved {
            watcher.check()?;
        }
        Ok(item)
    }

    fn texture(&self, request: TextureRequest, watcher: &Watcher) -> Result<Item> {
        let material = watcher.wait(self.engine.spawn_texture(request))?;
        let is_saved = !material.files.is_empty();
        let check = || if is_saved { Ok(()) } else { watcher.check() };
        Ok(Item {
            images: vec![
                copy_rgb(&material.albedo, &check)?,
                gray_to_rgb(&material.roughness, &check)?,
                gray_to_rgb(&material.metallic, &check)?,
            ],
            attachment: Some(Attachment::Material(Box::new(OwnedMaterial::new(material)))),
            is_saved,
        })
    }

    /// Gives the host each frame on this thread, and keeps the last. Decoding waits for the host.
    fn streamed_video(
        &self,
        request: Request,
        receiver: &FrameReceiver,
        watcher: &Watcher,
    ) -> Result<Item> {
        let (sender, frames) = mpsc::sync_channel(1);
        let send = move |frame| sender.send(frame).map_err(|_| Error::Cancelled);
        let mut images = Vec::new();
        let last = &mut images;
        let give_frames = move || {
            frames.try_iter().all(|frame| {
                let should_continue = watcher.check().is_ok() && receiver.give(&frame);
                *last = vec![frame.image.into()];
                should_continue
            })
        };
        watcher.wait_polling(self.engine.stream_video(request, send), give_frames)?;
        Ok(Item::new(images))
    }

    fn kept_video(&self, request: Request, watcher: &Watcher) -> Result<Item> {
        let video = watcher.wait(self.engine.spawn_video(request))?;
        let last = video.frames.last();
        let last = last.map(|frame| copy_rgb(&frame.image, &|| watcher.check()));
        Ok(Item {
            images: last.transpose()?.into_iter().collect(),
            attachment: Some(Attachment::Video(Box::new(OwnedVideo::new(video)))),
            is_saved: false,
        })
    }
}

type Check<'a> = &'a dyn Fn() -> Result<()>;

fn copy_rgb(image: &RgbImage, check: Check) -> Result<DynamicImage> {
    convert_rows(image, check, <[u8]>::copy_from_slice)
}

fn gray_to_rgb(map: &GrayImage, check: Check) -> Result<DynamicImage> {
    convert_rows(map, check, |target, source| {
        for (pixel, &level) in target.as_chunks_mut().0.iter_mut().zip(source) {
            *pixel = [level; 3];
        }
    })
}

/// Fills an RGB image row by row, so that a cancel need not wait for all of a large one.
fn convert_rows<P: Pixel<Subpixel = u8>>(
    image: &ImageBuffer<P, Vec<u8>>,
    check: Check,
    convert: impl Fn(&mut [u8], &[u8]),
) -> Result<DynamicImage> {
    let width = image.width() as usize;
    let mut rgb = RgbImage::new(image.width(), image.height());
    let rows = image.chunks(width * usize::from(P::CHANNEL_COUNT));
    for (target, source) in rgb.chunks_mut(width * 3).zip(rows) {
        check()?;
        convert(target, source);
    }
    Ok(rgb.into())
}
