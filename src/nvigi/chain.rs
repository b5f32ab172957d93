//! Reading what a host passes in: chained structs, arrays, strings and numbers.

use std::ffi::CStr;

use super::abi::CStrPtr;
use super::error::{Result, invalid_parameter};
use super::typed::{Base, Typed};

/// How many nodes of a chain are read. The limit also ends a circular chain.
const MAX_CHAIN_LENGTH: usize = 16;
const MAX_ARRAY_LENGTH: usize = 1024;

/// A copy of the struct, if it is a `T`.
pub unsafe fn cast<T: Typed>(base: *const Base) -> Option<T> {
    // SAFETY: the pointer is null or valid, and a struct with this UID is a `T`.
    unsafe {
        let type_id = base.as_ref()?.type_id;
        (type_id == T::UID).then(|| T::read(base))
    }
}

/// A copy of the first `T` in a chain.
pub unsafe fn find<T: Typed>(head: *const Base) -> Option<T> {
    let mut node = head;
    for _ in 0..MAX_CHAIN_LENGTH {
        // SAFETY: each link is null or points to a struct.
        unsafe {
            if let Some(found) = cast(node) {
                return Some(found);
            }
            node = node.as_ref()?.next;
        }
    }
    None
}

pub unsafe fn array<'a, T>(name: &str, items: *const T, count: usize) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    if items.is_null() {
        return Err(invalid_parameter(format!(
            "{name} has a count but no items"
        )));
    }
    if count > MAX_ARRAY_LENGTH {
        return Err(invalid_parameter(format!(
            "{name} has {count} items, and the limit is {MAX_ARRAY_LENGTH}"
        )));
    }
    // SAFETY: the host's array has `count` items.
    Ok(unsafe { std::slice::from_raw_parts(items, count) })
}

/// `None` if the string is null or empty.
pub unsafe fn string<'a>(name: &str, pointer: CStrPtr) -> Result<Option<&'a str>> {
    if pointer.is_null() {
        return Ok(None);
    }
    // SAFETY: it ends with a zero byte.
    match unsafe { CStr::from_ptr(pointer) }.to_str() {
        Ok("") => Ok(None),
        Ok(text) => Ok(Some(text)),
        Err(_) => Err(invalid_parameter(format!("{name} is not UTF-8"))),
    }
}

/// An output parameter, which must be null or writable.
pub unsafe fn out_parameter<'a, T>(pointer: *mut T) -> Result<&'a mut T> {
    // SAFETY: it is null or writable.
    unsafe { pointer.as_mut() }.ok_or_else(|| invalid_parameter("the out pointer is null"))
}

/// Rejects a negative number. The library checks its other limits.
pub fn non_negative(name: &str, value: i32) -> Result<u32> {
    u32::try_from(value).map_err(|_| invalid_parameter(format!("{name} cannot be {value}")))
}
