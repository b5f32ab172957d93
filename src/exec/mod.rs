//! Running plans.

#[allow(unsafe_code, reason = "SIMD instructions, and tasks that write disjoint parts of one buffer")]
pub(crate) mod cpu;
mod profile;

pub use profile::OpTime;
pub(crate) use profile::Profile;
