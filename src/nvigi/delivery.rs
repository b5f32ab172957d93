//! Putting pictures where a host looks for them.

use std::ffi::CStr;

use image::DynamicImage;

use super::abi::{
    Base, Code, Context, CpuData, InferenceDataImage, InferenceDataSlot, InferenceDataSlotArray, OUTPUTS, Status, Uid,
};
use super::chain::{self, Typed};
use super::{Failure, Outcome};

/// The slots of an array, which may be null.
pub unsafe fn slots<'a>(name: &str, array: *const InferenceDataSlotArray) -> Outcome<&'a [InferenceDataSlot]> {
    // SAFETY: the array is the host's.
    unsafe { array.as_ref().map_or(Ok(&[]), |array| chain::array(name, array.items, array.count)) }
}

unsafe fn has_key(slot: &InferenceDataSlot, key: &CStr) -> bool {
    // SAFETY: a key ends with a zero byte.
    !slot.key.is_null() && unsafe { CStr::from_ptr(slot.key) } == key
}

/// The data of the first slot with this key and type, or null.
pub unsafe fn slot(slots: &[InferenceDataSlot], key: &CStr, kind: Uid) -> *const Base {
    // SAFETY: the slots are the host's.
    let is_it = |slot: &&InferenceDataSlot| unsafe {
        has_key(slot, key) && slot.data.as_ref().is_some_and(|data| data.kind == kind)
    };
    slots.iter().find(is_it).map_or(std::ptr::null(), |slot| slot.data)
}

/// The height, width and channels.
fn geometry(picture: &DynamicImage) -> (i32, i32, i32) {
    (picture.height() as i32, picture.width() as i32, picture.color().channel_count().into())
}

/// A picture of ours, as a host sees one.
pub struct Shown {
    pub abi: Box<InferenceDataImage>,
    _held: (Box<CpuData>, Vec<u8>),
}

impl Shown {
    pub fn new(picture: DynamicImage) -> Self {
        let ((h, w, c), mut bytes) = (geometry(&picture), picture.into_bytes());
        let data = Box::new(CpuData { buffer: bytes.as_mut_ptr(), size_in_bytes: bytes.len(), ..Default::default() });
        Self {
            abi: Box::new(InferenceDataImage { bytes: data.as_base(), h, w, c, ..Default::default() }),
            _held: (data, bytes),
        }
    }
}

/// A host's execution context.
#[derive(Clone, Copy)]
pub struct Host(*mut Context);

// SAFETY: a host lets its context be used from the thread that delivers.
unsafe impl Send for Host {}

impl Host {
    /// The context must be valid for as long as this is used.
    pub unsafe fn new(context: *mut Context) -> Self {
        Self(context)
    }

    pub fn calls_back(self) -> bool {
        // SAFETY: see `new`.
        unsafe { (*self.0).callback.is_some() }
    }

    /// Gives the host's answer.
    pub fn call_back(self, delivery: &mut Delivery) -> Status {
        delivery.show(self);
        // SAFETY: see `new`.
        let answer = unsafe {
            (*self.0).callback.map(|callback| callback(self.0, delivery.status, (*self.0).callback_user_data))
        };
        delivery.hide(self);
        answer.unwrap_or(delivery.status)
    }

    /// Copies pictures into the buffers that the host has supplied, all or none, and keeps the others.
    pub fn prepare(self, status: Status, pictures: Vec<DynamicImage>) -> Outcome<Delivery> {
        // SAFETY: see `new`. Each buffer is checked to be long enough before any is written.
        unsafe {
            let theirs = slots("outputs", (*self.0).outputs)?;
            let (mut copies, mut own, mut slots) = (Vec::new(), Vec::new(), theirs.to_vec());
            for (key, picture) in OUTPUTS.into_iter().zip(pictures) {
                let image = slot(theirs, key, InferenceDataImage::UID).cast::<InferenceDataImage>().cast_mut();
                if image.is_null() {
                    let shown = Shown::new(picture);
                    slots.retain(|slot| !(has_key(slot, key) && slot.data.is_null()));
                    slots.push(InferenceDataSlot {
                        key: key.as_ptr(),
                        data: shown.abi.as_base(),
                        ..Default::default()
                    });
                    own.push(shown);
                    continue;
                }
                let (data, len) =
                    (chain::cast::<CpuData>((*image).bytes).unwrap_or_default(), picture.as_bytes().len());
                if data.buffer.is_null() || data.size_in_bytes < len {
                    let why = format!("the buffer of the output {key:?} is too small: it needs {len} bytes");
                    return Err(Failure(Code::InsufficientResources, why));
                }
                copies.push((image, data.buffer, picture));
            }
            for (image, buffer, picture) in copies {
                buffer.copy_from(picture.as_bytes().as_ptr(), picture.as_bytes().len());
                ((*image).h, (*image).w, (*image).c) = geometry(&picture);
            }
            let array = InferenceDataSlotArray { count: slots.len(), items: slots.as_ptr(), ..Default::default() };
            Ok(Delivery {
                status,
                array: (!own.is_empty()).then(|| Box::new(array)),
                replaced: None,
                _held: (slots, own),
            })
        }
    }
}

/// One callback's worth of results.
pub struct Delivery {
    pub status: Status,
    /// `None` if the host's own array has it all.
    array: Option<Box<InferenceDataSlotArray>>,
    /// The host's pointer, while the context has ours.
    replaced: Option<*const InferenceDataSlotArray>,
    _held: (Vec<InferenceDataSlot>, Vec<Shown>),
}

// SAFETY: it points into its own allocations, and to what a `Host` does.
unsafe impl Send for Delivery {}

impl Delivery {
    pub fn without_pictures(status: Status) -> Self {
        Self { status, array: None, replaced: None, _held: Default::default() }
    }

    pub fn show(&mut self, host: Host) {
        if let (Some(array), None) = (&self.array, self.replaced) {
            // SAFETY: see `Host::new`.
            self.replaced = Some(unsafe { (&raw mut (*host.0).outputs).replace(&**array) });
        }
    }

    pub fn hide(&mut self, host: Host) {
        // SAFETY: see `Host::new`.
        self.replaced.take().into_iter().for_each(|theirs| unsafe { (*host.0).outputs = theirs });
    }
}
