//! The candle executor: any graph on any `candle::Device`, through candle's own ops.

mod device;
mod program;
mod sizing;
mod weights;

pub(crate) use device::CandleDevice;
pub(crate) use sizing::CandleSizing;
