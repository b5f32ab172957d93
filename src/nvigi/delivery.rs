//! Putting results in a host's output slots.

use std::ffi::CStr;

use image::DynamicImage;

use super::abi::{
    Context, CpuData, ExecutionState, InferenceDataImage, InferenceDataSlot,
    InferenceDataSlotArray, OUTPUT_SLOTS, ResultCode, SLOT_MATERIAL, SLOT_VIDEO,
};
use super::error::{AbiError, Result};
use super::material::OwnedMaterial;
use super::slots;
use super::typed::{Base, Typed};
use super::video::OwnedVideo;

/// One result of a batch.
pub struct Item {
    /// In the order of [`OUTPUT_SLOTS`].
    pub images: Vec<DynamicImage>,
    pub attachment: Option<Attachment>,
    /// Whether its files are written, which no cancel takes back.
    pub is_saved: bool,
}

impl Item {
    pub fn new(images: Vec<DynamicImage>) -> Self {
        Self {
            images,
            attachment: None,
            is_saved: false,
        }
    }
}

/// An output that is not an image.
pub enum Attachment {
    Material(Box<OwnedMaterial>),
    Video(Box<OwnedVideo>),
}

impl Attachment {
    fn key_and_data(&self) -> (&'static CStr, *const Base) {
        match self {
            Self::Material(material) => (SLOT_MATERIAL, material.abi.as_base()),
            Self::Video(video) => (SLOT_VIDEO, video.abi.as_base()),
        }
    }
}

/// An `InferenceDataImage` that owns its pixels.
pub struct OwnedImage {
    pub abi: Box<InferenceDataImage>,
    _data: Box<CpuData>,
    _pixels: Vec<u8>,
}

impl OwnedImage {
    pub fn new(image: DynamicImage) -> Self {
        let mut abi = Box::new(InferenceDataImage::default());
        set_dimensions(&mut abi, &image);
        let mut pixels = image.into_bytes();
        let data = Box::new(CpuData {
            buffer: pixels.as_mut_ptr(),
            size_in_bytes: pixels.len(),
            ..Default::default()
        });
        abi.bytes = data.as_base();
        Self {
            abi,
            _data: data,
            _pixels: pixels,
        }
    }
}

fn set_dimensions(target: &mut InferenceDataImage, image: &DynamicImage) {
    target.h = image.height() as i32;
    target.w = image.width() as i32;
    target.c = image.color().channel_count().into();
}

/// A copy into a host's output buffer, which has been checked to be large enough.
struct PendingCopy {
    image: DynamicImage,
    target: *mut InferenceDataImage,
    buffer: *mut u8,
}

impl PendingCopy {
    unsafe fn new(
        key: &CStr,
        image: DynamicImage,
        target: *mut InferenceDataImage,
    ) -> Result<Self> {
        let length = image.as_bytes().len();
        // SAFETY: the target is the host's.
        match unsafe { slots::cpu_data((*target).bytes) } {
            Some(data) if data.size_in_bytes >= length => Ok(Self {
                image,
                target,
                buffer: data.buffer,
            }),
            _ => Err(AbiError::new(
                ResultCode::InsufficientResources,
                format!("the buffer of the output {key:?} is too small: it needs {length} bytes"),
            )),
        }
    }

    unsafe fn write(self) {
        let pixels = self.image.as_bytes();
        // SAFETY: the target is the host's, and `new` checked its buffer's size.
        unsafe {
            self.buffer.copy_from(pixels.as_ptr(), pixels.len());
            set_dimensions(&mut *self.target, &self.image);
        }
    }
}

/// A host's execution context.
#[derive(Clone, Copy)]
pub struct HostContext(*mut Context);

// SAFETY: a host lets its context be used from the thread that delivers.
unsafe impl Send for HostContext {}

impl HostContext {
    /// The context must be valid for as long as this is used.
    pub unsafe fn new(context: *mut Context) -> Self {
        Self(context)
    }

    pub fn has_callback(self) -> bool {
        // SAFETY: see `new`.
        unsafe { (*self.0).callback.is_some() }
    }

    /// Passes a delivery to the host's callback, and returns the host's response.
    pub fn invoke_callback(self, delivery: &mut Delivery) -> ExecutionState {
        delivery.attach(self);
        // SAFETY: see `new`.
        let response = unsafe {
            match (*self.0).callback {
                Some(callback) => callback(self.0, delivery.state, (*self.0).callback_user_data),
                None => delivery.state,
            }
        };
        delivery.detach(self);
        response
    }

    /// Copies images into the buffers that the host has supplied, all or none. The delivery owns
    /// the images that have no such buffer.
    pub fn prepare(self, state: ExecutionState, item: Item) -> Result<Delivery> {
        // SAFETY: see `new`. Each buffer is checked to be long enough before any is written.
        unsafe {
            let host_slots = slots::as_slice("outputs", (*self.0).outputs)?;
            let mut all_slots = host_slots.to_vec();
            let mut add_slot = |key: &'static CStr, data| {
                all_slots.retain(|slot| !(slots::has_key(slot, key) && slot.data.is_null()));
                all_slots.push(InferenceDataSlot {
                    key: key.as_ptr(),
                    data,
                    ..Default::default()
                });
            };
            let mut owned_images = Vec::new();
            let mut copies = Vec::new();
            for (key, image) in OUTPUT_SLOTS.into_iter().zip(item.images) {
                let target = slots::find::<InferenceDataImage>(host_slots, key);
                if !target.is_null() {
                    copies.push(PendingCopy::new(key, image, target.cast_mut().cast())?);
                    continue;
                }
                let image = OwnedImage::new(image);
                add_slot(key, image.abi.as_base());
                owned_images.push(image);
            }
            for copy in copies {
                copy.write();
            }

            if let Some(attachment) = &item.attachment {
                let (key, data) = attachment.key_and_data();
                add_slot(key, data);
            }

            let mut delivery = Delivery::empty(state);
            delivery.is_saved = item.is_saved;
            if !owned_images.is_empty() || item.attachment.is_some() {
                delivery.outputs =
                    Some(OwnedOutputs::new(all_slots, owned_images, item.attachment));
            }
            Ok(delivery)
        }
    }
}

/// An output array with the host's slots and the plugin's own.
struct OwnedOutputs {
    abi: Box<InferenceDataSlotArray>,
    _slots: Vec<InferenceDataSlot>,
    _images: Vec<OwnedImage>,
    _attachment: Option<Attachment>,
}

impl OwnedOutputs {
    fn new(
        slots: Vec<InferenceDataSlot>,
        images: Vec<OwnedImage>,
        attachment: Option<Attachment>,
    ) -> Self {
        let abi = Box::new(InferenceDataSlotArray {
            count: slots.len(),
            items: slots.as_ptr(),
            ..Default::default()
        });
        Self {
            abi,
            _slots: slots,
            _images: images,
            _attachment: attachment,
        }
    }
}

/// The results for one callback or one `getResults`.
pub struct Delivery {
    pub state: ExecutionState,
    /// See [`Item::is_saved`].
    pub is_saved: bool,
    /// `None` if the host's own array holds every output.
    outputs: Option<OwnedOutputs>,
    /// The host's `outputs` pointer, while the context points to this delivery's.
    saved_outputs: Option<*const InferenceDataSlotArray>,
}

// SAFETY: it points into its own allocations, and to what a `HostContext` does.
unsafe impl Send for Delivery {}

impl Delivery {
    pub fn empty(state: ExecutionState) -> Self {
        Self {
            state,
            is_saved: false,
            outputs: None,
            saved_outputs: None,
        }
    }

    /// Points the context at this delivery's outputs, unless it already does.
    pub fn attach(&mut self, context: HostContext) {
        if let Some(outputs) = &self.outputs
            && self.saved_outputs.is_none()
        {
            // SAFETY: see `HostContext::new`.
            unsafe {
                self.saved_outputs = Some((*context.0).outputs);
                (*context.0).outputs = &*outputs.abi;
            }
        }
    }

    /// Restores the host's `outputs` pointer.
    pub fn detach(&mut self, context: HostContext) {
        if let Some(saved) = self.saved_outputs.take() {
            // SAFETY: see `HostContext::new`.
            unsafe { (*context.0).outputs = saved };
        }
    }
}
