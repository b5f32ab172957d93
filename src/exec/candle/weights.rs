//! Weights as candle tensors, uploaded once.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use candle_core::{Device, Tensor};

use super::sizing::{weight_dtype, weight_key};
use crate::error::Result;
use crate::exec::executor::{Residency, WeightResidency};
use crate::exec::tracker::{Reservation, Tracker};
use crate::exec::weight_cache::{DeviceWeight, WeightCache, WeightKey};
use crate::plan::DType;
use crate::progress::lock;
use crate::weights::Weight;

pub(super) fn candle_dtype(dtype: DType) -> candle_core::DType {
    match dtype {
        DType::F16 => candle_core::DType::F16,
        DType::Bf16 => candle_core::DType::BF16,
        DType::F32 => candle_core::DType::F32,
    }
}

/// Data from the host, cast before it is sent.
pub(super) fn upload(
    data: Vec<f32>,
    dims: &[usize],
    dtype: DType,
    device: &Device,
) -> Result<Tensor> {
    let tensor = Tensor::from_vec(data, dims, &Device::Cpu)?;
    Ok(tensor.to_dtype(candle_dtype(dtype))?.to_device(device)?)
}

struct Uploaded {
    tensor: Tensor,
    /// The strength at which each of its LoRAs was merged.
    strengths: Vec<f32>,
}

pub(super) struct CandleWeight {
    source: Weight,
    dtype: DType,
    uploaded: Mutex<Option<Uploaded>>,
    _reservation: Reservation,
}

impl DeviceWeight for CandleWeight {
    fn source(&self) -> &Weight {
        &self.source
    }

    fn bytes(&self) -> u64 {
        (self.source.count() * self.dtype.bytes()) as u64
    }
}

impl CandleWeight {
    /// Uploads it the first time, and again if the strength of one of its LoRAs has changed.
    pub fn tensor(
        &self,
        device: &Device,
        adapter_strengths: &[f32],
        residency: WeightResidency,
    ) -> Result<Tensor> {
        let strengths = self.source.lora_strengths(adapter_strengths);
        let mut uploaded = lock(&self.uploaded);
        if let Some(uploaded) = uploaded.as_ref().filter(|u| u.strengths == strengths) {
            return Ok(uploaded.tensor.clone());
        }
        *uploaded = None;
        let values = self.source.merged(adapter_strengths)?;
        if residency.host != Residency::Resident {
            self.source.release();
        }
        let tensor = upload(values, self.source.dims(), self.dtype, device)?;
        Ok(uploaded
            .insert(Uploaded { tensor, strengths })
            .tensor
            .clone())
    }
}

/// A device's weights.
#[derive(Default)]
pub(super) struct WeightStore {
    pub tracker: Tracker,
    resident: WeightCache<CandleWeight>,
}

impl WeightStore {
    /// Makes room for a weight, unless it is resident already.
    pub fn get(
        &self,
        weight: &Weight,
        compute_dtype: DType,
        residency: Residency,
    ) -> Result<Arc<CandleWeight>> {
        let dtype = weight_dtype(weight, compute_dtype);
        let key = weight_key(weight, dtype);
        let is_resident = residency == Residency::Resident;
        self.resident.get_or_load(key, is_resident, || {
            Ok(CandleWeight {
                source: weight.clone(),
                dtype,
                uploaded: Mutex::default(),
                _reservation: self.tracker.reserve(weight.count() * dtype.bytes())?,
            })
        })
    }

    pub fn evict(&self, wanted: &HashSet<WeightKey>, spare: u64) -> bool {
        self.resident.evict(wanted, spare)
    }
}
