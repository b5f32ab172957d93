//! NVIGI's typed structs, each of which starts with a link, a type id and a version.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C, align(8))]
pub struct Uid {
    data1: u32,
    data2: u16,
    data3: u16,
    data4: [u8; 8],
}

impl Uid {
    /// `digits` are the 32 hexadecimal digits of the UID's text.
    pub const fn new(digits: u128) -> Self {
        Self {
            data1: (digits >> 96) as u32,
            data2: (digits >> 80) as u16,
            data3: (digits >> 64) as u16,
            data4: (digits as u64).to_be_bytes(),
        }
    }
}

/// NVIDIA's `BaseStructure`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Base {
    pub next: *const Base,
    pub type_id: Uid,
    pub version: u32,
}

/// A struct that starts with a [`Base`].
pub trait Typed: Copy + Default {
    const UID: Uid;

    /// Copies the fields that the host's version of the struct has. The others get their defaults.
    unsafe fn read(base: *const Base) -> Self;

    fn as_base(&self) -> *const Base {
        std::ptr::from_ref(self).cast()
    }
}

/// Declares [`Typed`] structs as `Name(uid, version) { [since] field: Type = default, … }`.
///
/// `[since]` is the version that added the field. A struct that is only read may leave out its last
/// fields.
macro_rules! typed {
    (@default) => { Default::default() };
    (@default $default:expr) => { $default };
    (@since) => { 1 };
    (@since $since:literal) => { $since };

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
                Self {
                    base: Base {
                        next: std::ptr::null(),
                        type_id: Self::UID,
                        version: $version,
                    },
                    $($field: typed!(@default $($default)?),)*
                }
            }
        }

        impl Typed for $name {
            const UID: Uid = Uid::new($uid);

            unsafe fn read(base: *const Base) -> Self {
                let source = base.cast::<Self>();
                let mut copy = Self::default();
                // SAFETY: the host's struct reaches at least to the last field of its version.
                unsafe {
                    $(if (*base).version >= typed!(@since $($since)?) {
                        copy.$field = (*source).$field;
                    })*
                }
                copy
            }
        }
    )*};
}
pub(super) use typed;
