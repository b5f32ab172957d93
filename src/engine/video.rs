//! Asking an engine for video, and what it gives back.

use std::cell::{OnceCell, RefCell};
use std::sync::Arc;

use image::RgbImage;

use super::core::Core;
use super::handle::Engine;
use super::job::Job;
use super::output::Report;
use crate::error::Result;
use crate::pipeline::{Recorder, Request, Settings};
use crate::progress::Monitor;
use crate::video::{Frame, VideoWriter};

/// One request's video, and how it was made.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Video {
    /// Its frames, unless they were handed over as they came.
    pub frames: Vec<Frame>,
    /// The settings that were used, seed included.
    pub settings: Settings,
    /// Where it ran, and what that took.
    pub report: Report,
}

impl Video {
    /// Writes its frames.
    pub fn save(&self, writer: VideoWriter) -> Result<()> {
        let Some(first) = self.frames.first() else {
            return Err(crate::Error::setting(
                "output",
                "this video's frames were not kept",
            ));
        };
        writer
            .format()
            .check(first.image.dimensions(), first.count, first.fps)?;
        self.frames.iter().try_for_each(writer.into_sink())
    }
}

impl Engine {
    /// Makes a video with Wan or LTX-Video, and waits for it.
    ///
    /// ```no_run
    /// use rushlight::{Engine, Request, VideoFormat, VideoWriter};
    ///
    /// let engine = Engine::builder("Wan-AI/Wan2.1-T2V-1.3B-Diffusers").build()?;
    /// let request = Request::new("a campfire at night").frames(32).looping(true);
    /// engine.video(&request)?.save(VideoWriter::create("fire.webp", VideoFormat::WebP)?)?;
    /// # Ok::<(), rushlight::Error>(())
    /// ```
    pub fn video(&self, request: &Request) -> Result<Video> {
        self.spawn_video(request.clone()).wait()
    }

    /// Queues a request for a video, and returns at once.
    pub fn spawn_video(&self, request: Request) -> Job<Video> {
        self.job(move |core, monitor| {
            let mut frames = Vec::new();
            let keep = |frame| {
                frames.push(frame);
                Ok(())
            };
            let video = core.video(&request, true, keep, monitor)?;
            Ok(Video { frames, ..video })
        })
    }

    /// The same, but each frame goes to `on_frame` as soon as it is decoded, and none is kept. That is
    /// called on the engine's thread, and its error ends the job.
    pub fn stream_video(
        &self,
        request: Request,
        on_frame: impl FnMut(Frame) -> Result<()> + Send + 'static,
    ) -> Job<Video> {
        self.job(move |core, monitor| core.video(&request, false, on_frame, monitor))
    }

    /// The same, with the frames going to a file. A job that fails or is cancelled leaves none.
    pub fn save_video(&self, request: Request, writer: VideoWriter) -> Job<Video> {
        self.job(move |core, monitor| {
            let defaults = &core.models.main.defaults;
            let settings = Settings::checked(&request.before_loras(defaults)?, defaults)?;
            if let Some(video) = &settings.video {
                let scale = defaults.upscale_scale(settings.upscale_repeats);
                let [width, height] = [settings.width, settings.height]
                    .map(|side| side.saturating_mul(scale).min(1 << 20));
                writer
                    .format()
                    .check((width, height), video.frames, video.fps)?;
            }
            let keeps_frames = writer.format().keeps_frames();
            let mut sink = writer.into_sink();
            let files = core.models.files();
            let write = |frame| files.check_unchanged().and_then(|()| sink(&frame));
            core.video(&request, keeps_frames, write, monitor)
        })
    }
}

impl Core {
    fn video(
        &self,
        request: &Request,
        keeps_frames: bool,
        on_frame: impl FnMut(Frame) -> Result<()>,
        monitor: &Arc<Monitor>,
    ) -> Result<Video> {
        let on_frame = RefCell::new(on_frame);
        let pictures = request.picture_fields(monitor)?;
        let record = |settings: &Settings| {
            let recorder = Recorder {
                request,
                settings,
                engine: &self.record,
                pictures: &pictures,
            };
            let parameters = recorder.parameters(0);
            request.warn_if_not_as_original(&parameters);
            parameters.to_string()
        };
        let parameters = OnceCell::new();
        let sink = |index: usize, image: RgbImage, settings: &Settings| {
            let (count, fps) = settings
                .video
                .as_ref()
                .map_or((1, 1), |video| (video.frames, video.fps));
            on_frame.borrow_mut()(Frame {
                image,
                index: index as u32,
                count,
                fps,
                parameters: parameters.get_or_init(|| record(settings)).clone(),
            })
        };
        let runner = self.adapted_runner(request, monitor)?;
        let (settings, report) = self.run(&runner, monitor, |pipeline| {
            pipeline.video(request, keeps_frames, &sink)
        })?;
        Ok(Video {
            frames: Vec::new(),
            settings,
            report,
        })
    }
}
