//! The pictures that a request works from.

use std::sync::Arc;

use image::DynamicImage;

use super::request::Request;
use crate::models::ControlType;

impl Request {
    /// A picture to start from. The result keeps its alpha and, unless a size is set, its size,
    /// rounded up. An editing model takes it as its first [reference](Request::reference), and
    /// starts from it only if a [strength](Request::strength) is set. A video model takes it as the
    /// first frame, at no more than the area of its own size.
    pub fn image(self, image: impl Into<DynamicImage>) -> Self {
        Self {
            image: Some(Arc::new(image.into())),
            ..self
        }
    }

    /// The denoising strength of img2img, from 0, which returns the starting picture, to 1. The
    /// default is 0.75 for most models, and 1 for outpainting.
    pub fn strength(self, strength: f32) -> Self {
        Self {
            strength: Some(strength),
            ..self
        }
    }

    /// Adds a picture for an editing model to work from, up to 16 in all. Unless a size is set, the
    /// result has the first one's.
    pub fn reference(mut self, image: impl Into<DynamicImage>) -> Self {
        self.references.push(Arc::new(image.into()));
        self
    }

    /// How closely InstructPix2Pix keeps to its picture, from 0 to 100. The default is 1.5, or 1,
    /// which saves a third of the work, at a [guidance](Request::guidance) of 1.
    pub fn image_guidance(self, guidance: f32) -> Self {
        Self {
            image_guidance: Some(guidance),
            ..self
        }
    }

    /// The edges, depth or pose to follow, stretched to the result's size. The engine needs a
    /// ControlNet, or FLUX.1 Canny or Depth as its model or as a LoRA.
    pub fn control_image(self, image: impl Into<DynamicImage>) -> Self {
        Self {
            control_image: Some(Arc::new(image.into())),
            ..self
        }
    }

    /// How closely a ControlNet follows the control picture, from 0 to 10. The default is 0.9.
    pub fn control_strength(self, strength: f32) -> Self {
        Self {
            control_strength: Some(strength),
            ..self
        }
    }

    /// What the control picture shows. A union ControlNet has to be told.
    pub fn control_type(self, kind: ControlType) -> Self {
        Self {
            control_type: Some(kind),
            ..self
        }
    }

    /// A picture as a prompt, for the engine's [IP-Adapter](crate::EngineBuilder::ip_adapter). Only
    /// the square in its middle counts.
    pub fn ip_adapter_image(self, image: impl Into<DynamicImage>) -> Self {
        Self {
            ip_adapter_image: Some(Arc::new(image.into())),
            ..self
        }
    }

    /// The weight of that picture beside the prompt, from 0 to 10. The default is 1.
    pub fn ip_adapter_strength(self, strength: f32) -> Self {
        Self {
            ip_adapter_strength: Some(strength),
            ..self
        }
    }

    /// Whether it has pictures that the VAE may have to encode.
    pub(super) fn has_encoded_pictures(&self) -> bool {
        self.image.is_some()
            || self.source.is_some()
            || self.control_image.is_some()
            || !self.references.is_empty()
    }
}
