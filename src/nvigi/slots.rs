//! Reading a host's data slots: prompts and images.

use std::ffi::CStr;

use image::{DynamicImage, RgbImage, RgbaImage};

use super::abi::{
    CpuData, InferenceDataImage, InferenceDataSlot, InferenceDataSlotArray, InferenceDataText,
};
use super::chain;
use super::error::{Result, invalid_parameter};
use super::typed::{Base, Typed};
use crate::Request;
use crate::picture::MAX_SIDE;

/// The slots of an array, which may be null.
pub unsafe fn as_slice<'a>(
    name: &str,
    array: *const InferenceDataSlotArray,
) -> Result<&'a [InferenceDataSlot]> {
    // SAFETY: the array is the host's.
    unsafe {
        match array.as_ref() {
            Some(array) => chain::array(name, array.items, array.count),
            None => Ok(&[]),
        }
    }
}

pub unsafe fn has_key(slot: &InferenceDataSlot, key: &CStr) -> bool {
    // SAFETY: a key ends with a zero byte.
    !slot.key.is_null() && unsafe { CStr::from_ptr(slot.key) } == key
}

/// The data of the first slot that has this key and holds a `T`, or null.
pub unsafe fn find<T: Typed>(slots: &[InferenceDataSlot], key: &CStr) -> *const Base {
    for slot in slots {
        // SAFETY: the slots are the host's.
        unsafe {
            if has_key(slot, key)
                && slot
                    .data
                    .as_ref()
                    .is_some_and(|data| data.type_id == T::UID)
            {
                return slot.data;
            }
        }
    }
    std::ptr::null()
}

/// `None` unless `data` is a `CpuData` with a buffer.
pub unsafe fn cpu_data(data: *const Base) -> Option<CpuData> {
    // SAFETY: the struct is the host's.
    let data = unsafe { chain::cast::<CpuData>(data) }?;
    (!data.buffer.is_null()).then_some(data)
}

/// Copies the text in the slot `key`.
pub unsafe fn read_text(slots: &[InferenceDataSlot], key: &CStr) -> Result<Option<String>> {
    // SAFETY: the slots are the host's.
    let data = unsafe {
        let text = chain::cast::<InferenceDataText>(find::<InferenceDataText>(slots, key));
        text.and_then(|text| cpu_data(text.utf8_text))
    };
    let Some(data) = data else {
        return Ok(None);
    };

    let mut bytes = Vec::new();
    for offset in 0..data.size_in_bytes {
        // SAFETY: the text is read up to its zero byte, and never past its buffer.
        let byte = unsafe { *data.buffer.add(offset) };
        if byte == 0 {
            break;
        }
        if bytes.len() == Request::MAX_PROMPT_BYTES {
            return Err(invalid_parameter(format!(
                "the text in {key:?} is longer than the limit of 64 KiB"
            )));
        }
        bytes.push(byte);
    }
    match String::from_utf8(bytes) {
        Ok(text) => Ok(Some(text)),
        Err(_) => Err(invalid_parameter(format!(
            "the text in {key:?} is not UTF-8"
        ))),
    }
}

/// Copies an `InferenceDataImage`. `None` if it is null or has no bytes.
pub unsafe fn read_image(name: &str, image: *const Base) -> Result<Option<DynamicImage>> {
    // SAFETY: the struct is the host's.
    let Some(image) = (unsafe { chain::cast::<InferenceDataImage>(image) }) else {
        return Ok(None);
    };
    // SAFETY: as above.
    let data = match unsafe { cpu_data(image.bytes) } {
        Some(data) if data.size_in_bytes > 0 => data,
        _ => return Ok(None),
    };

    let InferenceDataImage { w, h, c, .. } = image;
    let valid_sides = 1..=MAX_SIDE as i32;
    if !valid_sides.contains(&w) || !valid_sides.contains(&h) || !matches!(c, 3 | 4) {
        return Err(invalid_parameter(format!(
            "{name} is {w}x{h}x{c}: a side is from 1 to {MAX_SIDE}, and c is 3 or 4"
        )));
    }
    let length = w as usize * h as usize * c as usize;
    if data.size_in_bytes < length {
        return Err(invalid_parameter(format!(
            "{name} is {w}x{h}x{c}, but its buffer has only {} bytes",
            data.size_in_bytes
        )));
    }

    // SAFETY: the buffer is at least that long.
    let bytes = unsafe { std::slice::from_raw_parts(data.buffer, length) }.to_vec();
    if c == 3 {
        Ok(RgbImage::from_raw(w as u32, h as u32, bytes).map(Into::into))
    } else {
        Ok(RgbaImage::from_raw(w as u32, h as u32, bytes).map(Into::into))
    }
}
