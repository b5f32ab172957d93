//! Running a causal video VAE a few frames at a time. Each convolution keeps the last frames that it
//! saw, so the result is that of the whole video, in the memory of one chunk.

use super::video_resampling::skip_frames;
use crate::error::{Error, Result};
use crate::ops::{Conv, Epilogue, Ops};

/// The cache during one chunk. Layers take their entries in the order in which they run.
pub(super) struct FeatureCache<T> {
    /// `None` in the first chunk, which is one frame.
    past: Option<std::vec::IntoIter<T>>,
    next: Vec<T>,
}

impl<T: Ops> FeatureCache<T> {
    pub fn first() -> Self {
        Self {
            past: None,
            next: Vec::new(),
        }
    }

    /// For the chunk after the one that gave these [entries](Self::into_entries).
    pub fn after(entries: Vec<T>) -> Self {
        Self {
            past: Some(entries.into_iter()),
            next: Vec::new(),
        }
    }

    pub fn into_entries(self) -> Vec<T> {
        self.next
    }

    pub fn is_first(&self) -> bool {
        self.past.is_none()
    }

    /// In the first chunk, for a layer that does not run in it.
    pub fn keep(&mut self, frames: T) {
        self.next.push(frames);
    }

    /// A convolution whose padding in time is all before, and is taken from the last chunk.
    pub fn conv(&mut self, x: &T, layer: &Conv, epilogue: Epilogue<&T>) -> Result<T> {
        let kept = layer.time.padding_before;
        let Some(past) = &mut self.past else {
            self.next.push(x.pad(1, kept - 1, 0)?);
            return x.conv_with(layer, epilogue);
        };
        let missing = || Error::Shape("the feature cache has too few entries".into());
        let frames = T::concat(&[&past.next().ok_or_else(missing)?, x], 1)?;
        self.next.push(skip_frames(&frames, x.dims()[1])?);
        let mut unpadded = layer.clone();
        unpadded.time.padding_before = 0;
        frames.conv_with(&unpadded, epilogue)
    }
}
