//! Weights on the card. Each is uploaded when a plan first needs it, and stays until the engine is dropped.

use std::collections::HashMap;
use std::sync::Arc;

use candle_core::quantized::GgmlDType;

use super::driver::{Buffer, Stream};
use super::kernels::{PREPARE, Params, Precision};
use crate::error::Result;
use crate::weights::{Encoding, Weight, WeightId};

/// A matrix or a convolution's kernel, as the products read it.
pub(super) struct Matrix {
    pub data: Buffer,
    /// The stored encoding's number and the scales, with the step between rows' scales, if it is expanded in the kernel.
    pub packed: Option<(usize, Option<Buffer>, usize)>,
}

#[derive(Default)]
pub(super) struct Weights {
    /// With the weight, so that its id stays its own. Vectors are always f32, and packed matrices serve every precision.
    resident: HashMap<(WeightId, Option<Precision>), (Weight, Arc<Matrix>)>,
}

/// As `Encoding` in `encodings.cuh`.
fn encoding_number(encoding: Encoding) -> usize {
    use GgmlDType::*;
    let floats = [Encoding::F64, Encoding::F32, Encoding::F16, Encoding::Bf16, Encoding::F8E4M3, Encoding::F8E5M2];
    let blocks = [Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2K, Q3K, Q4K, Q5K, Q6K].map(Encoding::Blocks);
    floats.iter().chain(&blocks).take_while(|&&known| known != encoding).count()
}

pub(super) fn float_bytes(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

fn send(stream: &Stream, bytes: &[u8]) -> Result<Buffer> {
    stream.allocate(bytes.len()).and_then(|buffer| stream.upload(buffer.address, bytes).map(|()| buffer))
}

fn send_floats(stream: &Stream, values: &[f32]) -> Result<Option<Buffer>> {
    (!values.is_empty()).then(|| send(stream, &float_bytes(values))).transpose()
}

pub(super) fn address(buffer: &Option<Buffer>) -> u64 {
    buffer.as_ref().map_or(0, |buffer| buffer.address)
}

impl Weights {
    /// Frees those that no model can ask for again, such as an earlier request's LoRAs.
    pub fn sweep(&mut self) {
        self.resident.retain(|_, (weight, _)| !weight.is_orphan());
    }

    /// A vector, as f32, or a matrix for a plan of this precision.
    pub fn get(&mut self, stream: &Stream, weight: &Weight, precision: Precision) -> Result<Arc<Matrix>> {
        let (stored, is_vector) = (weight.stored()?, weight.dims().len() == 1);
        // A LoRA is merged, so a quantized weight that has one is expanded here.
        let packed = weight.dims().len() == 2
            && stored.columns % 8 == 0
            && stored.encoding.bytes(256) < 512
            && stored.deltas.is_empty();
        let key = (weight.id(), (!is_vector && !packed).then_some(precision));
        if let Some((_, matrix)) = self.resident.get(&key) {
            return Ok(matrix.clone());
        }
        let matrix = Arc::new(if is_vector {
            Matrix { data: send(stream, &float_bytes(&weight.to_vec()?))?, packed: None }
        } else if packed {
            let scales = (send_floats(stream, stored.scales)?, usize::from(stored.scales.len() > 1));
            Matrix {
                data: send(stream, stored.data)?,
                packed: Some((encoding_number(stored.encoding), scales.0, scales.1)),
            }
        } else {
            Matrix { data: prepared(stream, weight, precision)?, packed: None }
        });
        weight.release();
        self.resident.insert(key, (weight.clone(), matrix.clone()));
        Ok(matrix)
    }
}

/// See `prepare.cu`.
fn prepared(stream: &Stream, weight: &Weight, precision: Precision) -> Result<Buffer> {
    let (stored, rows, channels) = (weight.stored()?, weight.dims()[0], weight.dims()[1]);
    let (raw, taps) = (send(stream, stored.data)?, stored.columns / channels);
    let is_plain = taps == 1 && channels % 8 == 0 && stored.scales.is_empty() && stored.deltas.is_empty();
    if is_plain && stored.encoding.to_string() == precision.to_string() {
        return Ok(raw);
    }
    // Several LoRAs are one of their ranks together.
    let of_row = |row: usize| stored.deltas.iter().flat_map(move |delta| &delta.up[row * delta.rank..][..delta.rank]);
    let up: Vec<f32> = (0..rows).flat_map(of_row).copied().collect();
    let down: Vec<f32> = stored.deltas.iter().flat_map(|delta| &*delta.down).copied().collect();
    let [scales, up_buffer, down] = [stored.scales, &up, &down].map(|values| send_floats(stream, values));
    let (buffers, count) = ([scales?, up_buffer?, down?], rows * taps * channels.next_multiple_of(8));
    let out = stream.allocate(count * precision.bytes())?;
    let params = Params::default().wide(&[out.address, raw.address]).wide(&buffers.each_ref().map(address));
    let sizes =
        [rows, channels, taps, encoding_number(stored.encoding), usize::from(stored.scales.len() > 1), up.len() / rows];
    stream.launch(&[params.narrow(&sizes).spread(PREPARE, "prepare", precision, count, 1)])?;
    // The sources are freed on return.
    stream.wait().map(|()| out)
}
