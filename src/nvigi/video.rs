//! Video: a host's settings for one, and handing it the frames.

use super::abi::{FrameCallback, RushlightVideo, RushlightVideoParameters, VideoFrame};
use super::delivery::OwnedImage;
use super::error::Result;
use super::slots;
use crate::{Frame, Request, Video};

/// The end image is copied.
pub unsafe fn apply(parameters: &RushlightVideoParameters, request: Request) -> Result<Request> {
    let mut request = request.looping(parameters.looping != 0);
    if parameters.frames > 0 {
        request = request.frames(parameters.frames);
    }
    if parameters.fps > 0 {
        request = request.fps(parameters.fps);
    }
    // SAFETY: the image is the host's.
    if let Some(image) = unsafe { slots::read_image("the end image", parameters.end_image) }? {
        request = request.end_image(image);
    }
    Ok(request)
}

/// The host's frame callback.
pub struct FrameReceiver {
    callback: FrameCallback,
    /// Kept for its user data.
    parameters: RushlightVideoParameters,
}

impl FrameReceiver {
    /// `None` if the host has none.
    pub fn new(parameters: &RushlightVideoParameters) -> Option<Self> {
        Some(Self {
            callback: parameters.frame_callback?,
            parameters: *parameters,
        })
    }

    /// Returns whether the host wants the job to continue.
    pub fn give(&self, frame: &Frame) -> bool {
        let image = OwnedImage::new(frame.image.clone().into());
        let frame = VideoFrame {
            index: frame.index,
            count: frame.count,
            fps: frame.fps,
            image: &*image.abi,
        };
        // SAFETY: the callback is the host's, and the image outlives the call.
        unsafe { (self.callback)(&frame, self.parameters.frame_user_data) != 0 }
    }
}

/// A `RushlightVideo` that owns its frames.
pub struct OwnedVideo {
    pub abi: RushlightVideo,
    _frames: Vec<Frame>,
    _frame_pointers: Vec<*const u8>,
}

impl OwnedVideo {
    pub fn new(video: Video) -> Self {
        let frames = video.frames;
        let frame_pointers: Vec<_> = frames.iter().map(|frame| frame.image.as_ptr()).collect();
        let mut abi = RushlightVideo {
            num_frames: frames.len() as u32,
            frames: frame_pointers.as_ptr(),
            seed: video.settings.seed as i64,
            ..Default::default()
        };
        if let Some(first) = frames.first() {
            abi.width = first.image.width();
            abi.height = first.image.height();
            abi.fps = first.fps;
        }
        Self {
            abi,
            _frames: frames,
            _frame_pointers: frame_pointers,
        }
    }
}
