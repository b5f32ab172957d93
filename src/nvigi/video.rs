//! Video: a host's settings for one, and handing it the frames.

use super::abi::{FrameCallback, RushlightVideoParameters, VideoFrame};
use super::delivery::OwnedImage;
use super::error::{Result, invalid_parameter};
use super::slots;
use crate::{Frame, Request};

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
    pub fn new(parameters: &RushlightVideoParameters) -> Result<Self> {
        let missing = || invalid_parameter("a video needs a frameCallback");
        Ok(Self {
            callback: parameters.frame_callback.ok_or_else(missing)?,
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
