//! Reading what a host points to: typed, versioned and chained structs, arrays and text.

use std::ffi::CStr;

use super::abi::{Base, Text, Uid};
use super::{Outcome, invalid};

/// The nodes of a chain that are looked at, which also ends a circular one.
const LONGEST_CHAIN: usize = 16;
const LONGEST_ARRAY: usize = 1024;

pub trait Typed: Copy + Default {
    const UID: Uid;

    /// The fields that the struct's version has, and the defaults of the others.
    unsafe fn read(base: *const Base) -> Self;

    fn as_base(&self) -> *const Base {
        std::ptr::from_ref(self).cast()
    }
}

/// Declares `Name(uid, version) { [since] field: Type = default, … }`. A struct that is only read may stop early.
macro_rules! typed {
    ($($name:ident($uid:literal, $version:literal) {
        $($([$since:literal])? $field:ident: $type:ty $(= $default:expr)?,)*
    })*) => {$(
        #[derive(Clone, Copy)]
        #[repr(C)]
        pub struct $name {
            pub base: Base,
            $(pub $field: $type,)*
        }

        // SAFETY: it is plain data, and following any pointer in it is unsafe in its own right.
        unsafe impl Send for $name {}
        // SAFETY: as above.
        unsafe impl Sync for $name {}

        impl Default for $name {
            fn default() -> Self {
                let base = Base { next: std::ptr::null(), kind: Uid::new($uid), version: $version };
                Self { base, $($field: None$(.or(Some($default)))?.unwrap_or_default(),)* }
            }
        }

        impl super::chain::Typed for $name {
            const UID: Uid = Uid::new($uid);

            unsafe fn read(base: *const Base) -> Self {
                let (mut own, theirs) = (Self::default(), base.cast::<Self>());
                // SAFETY: the host's struct reaches at least to the last field of its version.
                unsafe {
                    $(if (*base).version >= 1$(.max($since))? {
                        own.$field = (*theirs).$field;
                    })*
                }
                own
            }
        }
    )*};
}
pub(super) use typed;

/// The struct itself, if it is a `T`.
pub unsafe fn cast<T: Typed>(base: *const Base) -> Option<T> {
    // SAFETY: a struct with this UID is a `T`.
    unsafe { (base.as_ref()?.kind == T::UID).then(|| T::read(base)) }
}

/// The first `T` in a chain.
pub unsafe fn find<T: Typed>(head: *const Base) -> Option<T> {
    // SAFETY: each link is null or points to a struct.
    unsafe {
        std::iter::successors(Some(head), |node| Some(node.as_ref()?.next))
            .take(LONGEST_CHAIN)
            .find_map(|node| cast(node))
    }
}

pub unsafe fn array<'a, T>(name: &str, items: *const T, count: usize) -> Outcome<&'a [T]> {
    match count {
        0 => Ok(&[]),
        _ if items.is_null() => Err(invalid(format!("{name} has a count but no items"))),
        // SAFETY: there are that many.
        1..=LONGEST_ARRAY => Ok(unsafe { std::slice::from_raw_parts(items, count) }),
        _ => Err(invalid(format!("{name} has {count} items, and the limit is {LONGEST_ARRAY}"))),
    }
}

/// `None` if it is null or empty.
pub unsafe fn text<'a>(name: &str, text: Text) -> Outcome<Option<&'a str>> {
    // SAFETY: it ends with a zero byte.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }).filter(|text| !text.is_empty());
    text.map(CStr::to_str).transpose().map_err(|_| invalid(format!("{name} is not UTF-8")))
}
