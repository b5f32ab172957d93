//! The kinds of device, and their names.

use std::fmt;

use strum::IntoEnumIterator;

use crate::error::{Error, Result};

/// A way of reaching devices. One GPU may be of several kinds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::EnumIter)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum DeviceKind {
    /// The processor.
    Cpu,
    /// NVIDIA's GPUs, through their driver.
    Cuda,
    /// Any vendor's, through Vulkan.
    Vulkan,
    /// Any vendor's, through Direct3D 12.
    D3d12,
    /// Apple's, through wgpu.
    Metal,
    /// The processor, through candle's own ops.
    Candle,
    /// NVIDIA's GPUs, through candle's own ops. It needs the Cargo feature `candle-cuda`.
    #[strum(to_string = "candle:cuda")]
    CandleCuda,
    /// Apple's, through candle's own ops. It needs the Cargo feature `metal`.
    #[strum(to_string = "candle:metal")]
    CandleMetal,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DeviceId {
    pub kind: DeviceKind,
    pub ordinal: usize,
}

impl DeviceKind {
    pub(super) const fn id(self, ordinal: usize) -> DeviceId {
        DeviceId {
            kind: self,
            ordinal,
        }
    }
}

impl DeviceId {
    pub const CPU: Self = DeviceKind::Cpu.id(0);

    /// A kind's name alone is its first device. An error is blamed on `setting`.
    pub(super) fn parse(setting: &'static str, text: &str) -> Result<Self> {
        for kind in DeviceKind::iter() {
            let Some(rest) = text.strip_prefix(&kind.to_string()) else {
                continue;
            };
            let id = kind.id(rest.trim_start_matches('_').parse().unwrap_or(0));
            if rest.is_empty() || id.to_string() == text {
                return Ok(id);
            }
        }
        let problem = format!(
            "there is no device {text:?}: devices have names such as cpu, cuda0, vulkan0, d3d12_0, \
             metal0, candle, candle:cuda0 and candle:metal0"
        );
        Err(Error::setting(setting, problem))
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, ordinal } = self;
        match kind {
            DeviceKind::Cpu | DeviceKind::Candle => write!(f, "{kind}"),
            DeviceKind::D3d12 => write!(f, "{kind}_{ordinal}"),
            _ => write!(f, "{kind}{ordinal}"),
        }
    }
}
