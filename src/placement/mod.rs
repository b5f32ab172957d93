//! The devices, and what runs and is kept on which.

mod choice;
mod devices;
mod fit;
mod machine;
mod measure;
mod router;
mod spec;
mod tiers;

pub use self::devices::{DeviceInfo, DeviceKind, devices};
pub use self::fit::{DeviceFit, Fit, ModuleFit};
pub(crate) use self::machine::{Machine, Options};
pub(crate) use self::router::{Base, Router};
pub(crate) use self::spec::{Params, Wishes};
