//! Opening candle's devices, and asking them for their memory.

use std::sync::Arc;

use candle_core::Device;

use super::program::CandleExecutor;
use super::sizing::CandleSizing;
use super::weights::WeightStore;
use crate::error::{Error, Result};
use crate::exec::executor::Executor;
use crate::exec::footprint::Sizing;
use crate::exec::hardware::{DeviceProperties, ExecutorOptions, Hardware, MemoryInfo};

pub(crate) struct CandleDevice(pub Device);

impl CandleDevice {
    /// The GPUs of candle's CUDA back end, or why there are none.
    pub fn cuda() -> Result<Vec<Result<Self>>> {
        #[cfg(feature = "candle-cuda")]
        {
            let count = candle_core::cuda::cudarc::driver::CudaContext::device_count();
            let count = count.map_err(|error| Error::Device(error.to_string()))?;
            let open = |ordinal| Ok(Self(Device::new_cuda(ordinal)?));
            Ok((0..count as usize).map(open).collect())
        }
        #[cfg(not(feature = "candle-cuda"))]
        Err(missing_feature("candle-cuda"))
    }

    /// The first GPU of candle's Metal back end, or why there is none.
    pub fn metal() -> Result<Vec<Result<Self>>> {
        if !candle_core::utils::metal_is_available() {
            return Err(missing_feature("metal"));
        }
        Ok(vec![Ok(Self(Device::new_metal(0)?))])
    }

    /// Starts it with other dtypes or chunks than its own.
    pub(in crate::exec) fn start_with(
        &self,
        sizing: CandleSizing,
        profiled: bool,
    ) -> Arc<dyn Executor> {
        Arc::new(CandleExecutor {
            device: self.0.clone(),
            sizing,
            profiled,
            weights: WeightStore::default(),
        })
    }

    #[cfg(feature = "candle-cuda")]
    fn cuda_properties(device: &candle_core::CudaDevice) -> Result<DeviceProperties> {
        use candle_core::cuda::cudarc::driver::{DriverError, result};
        let error = |error: DriverError| Error::Device(error.to_string());
        let stream = device.cuda_stream();
        stream.context().bind_to_thread().map_err(error)?;
        let (free, total) = result::mem_get_info().map_err(error)?;
        Ok(DeviceProperties {
            name: stream.context().name().map_err(error)?,
            vendor: 0x10de,
            memory: MemoryInfo {
                free: free as u64,
                total: total as u64,
                is_guess: false,
            },
            ..DeviceProperties::default()
        })
    }

    /// Without candle's CUDA types at hand, the free memory cannot be read.
    #[cfg(not(feature = "candle-cuda"))]
    fn cuda_properties(_: &candle_core::CudaDevice) -> Result<DeviceProperties> {
        Err(missing_feature("candle-cuda"))
    }
}

fn missing_feature(feature: &str) -> Error {
    Error::Device(format!("this build lacks the Cargo feature {feature}"))
}

impl Hardware for CandleDevice {
    fn properties(&self) -> Result<DeviceProperties> {
        let name = match &self.0 {
            Device::Cuda(device) => return Self::cuda_properties(device),
            Device::Cpu => "candle's own ops, on the CPU",
            Device::Metal(_) => "candle's own ops, on Metal",
        };
        Ok(DeviceProperties {
            name: name.into(),
            software: self.0.is_cpu(),
            shares_memory: true,
            memory: MemoryInfo::ram(),
            ..DeviceProperties::default()
        })
    }

    fn sizing(&self, options: &ExecutorOptions) -> Arc<dyn Sizing> {
        Arc::new(CandleSizing::new(!self.0.is_cpu(), options))
    }

    fn start(&self, options: &ExecutorOptions) -> Result<Arc<dyn Executor>> {
        let sizing = CandleSizing::new(!self.0.is_cpu(), options);
        Ok(self.start_with(sizing, options.profiled))
    }
}
