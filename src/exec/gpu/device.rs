//! What a GPU API has to provide.

use std::ops::Range;
use std::time::Duration;

use super::kernel::{Gemm, Kernel};
use super::memory::{BufferSlice, Memory};
use super::params::{GemmParams, Int, RepackParams};
use super::target::Target;
use crate::error::{Error, Result};
use crate::exec::tracker::Tracker;
use crate::pace::Scheduling;
use crate::plan::{SurfaceTile, View};
use crate::weights::Encoding;

pub(in crate::exec) const TUNING_LIMIT: Duration = Duration::from_secs(2);

/// Some rows of a weight, as a GEMM reads them.
pub(in crate::exec) struct DeviceMatrix<B> {
    pub data: BufferSlice<B>,
    pub encoding: Encoding,
    /// Which of the whole weight's rows these are.
    pub rows: Range<usize>,
    pub scales: Option<BufferSlice<B>>,
    /// 0, 1, or one for each row.
    pub scale_count: usize,
}

/// The weights that one launch of a kernel reads. Vectors are f32.
pub(in crate::exec) struct KernelWeights<'a, B> {
    pub matrix: Option<&'a DeviceMatrix<B>>,
    pub norm_weight: Option<&'a BufferSlice<B>>,
    pub bias: Option<&'a BufferSlice<B>>,
}

impl<'a, B> KernelWeights<'a, B> {
    /// The piece of a GEMM's weight, and the parameters that compute its columns.
    pub fn gemm(&self, gemm: &Gemm) -> Result<(&'a DeviceMatrix<B>, GemmParams)> {
        let missing = || Error::Shape("a GEMM has no weight".into());
        let matrix = self.matrix.ok_or_else(missing)?;
        let params = GemmParams {
            first_column: Int::new(matrix.rows.start)?,
            columns: Int::new(matrix.rows.len())?,
            encoding: Int::new(matrix.encoding.kernel_id())?,
            scale_count: Int::new(matrix.scale_count)?,
            ..gemm.params
        };
        Ok((matrix, params))
    }
}

/// Turning a stored weight into the
/// [channels-last layout](crate::exec::weight_cache::WeightLayout::ChannelsLast).
pub(in crate::exec) struct Repack<B> {
    pub from: DeviceMatrix<B>,
    pub to: BufferSlice<B>,
    /// Its LoRAs as one: `[rows, rank]`, with the strengths multiplied in, and `[rank, columns]`.
    pub lora_up: Option<BufferSlice<B>>,
    pub lora_down: Option<BufferSlice<B>>,
    pub params: RepackParams,
}

/// What the slicer knows of a launch.
#[derive(Clone, Copy)]
pub(in crate::exec) struct Cost {
    /// The workgroups, or rows of them, that it can be cut into.
    pub groups: usize,
    /// How many of those it takes to fill the GPU. Fewer are no quicker.
    pub wave: usize,
    /// Its FLOPs, or for a memory-bound kernel, [`Cost::FLOPS_PER_ELEMENT`] for each element.
    pub flops: f64,
}

impl Cost {
    pub const FLOPS_PER_ELEMENT: f64 = 50.0;

    /// That of a launch that cannot be cut.
    #[cfg(feature = "cuda")]
    pub fn whole(flops: f64) -> Self {
        Self {
            groups: 1,
            wave: 1,
            flops,
        }
    }
}

/// Some of a launch's groups. Only the first of a submission starts past its launch's first group.
pub(in crate::exec) struct LaunchRange<'a, L> {
    pub launch: &'a L,
    pub groups: Range<usize>,
}

impl<'a, L: AsRef<Cost>> LaunchRange<'a, L> {
    pub fn whole(launch: &'a L) -> Self {
        Self {
            launch,
            groups: 0..launch.as_ref().groups,
        }
    }
}

pub(in crate::exec) trait Gpu: Sized + Send + Sync + 'static {
    type Buffer: Send + Sync;
    /// A kernel with all its arguments, ready to be submitted again and again.
    type Launch: AsRef<Cost> + Send;
    /// Launches that were recorded, to be run with one call.
    type Graph: Send;
    /// What a program keeps in order to read and write the host's textures.
    type Canvas: Default + Send;

    fn target(&self) -> &Target;

    fn tracker(&self) -> &Tracker;

    fn allocate(&self, bytes: usize) -> Result<Self::Buffer>;

    /// Queues a copy. A `prefetch` need not wait for the launches before it.
    fn upload(&self, to: &Self::Buffer, offset: usize, bytes: &[u8], prefetch: bool) -> Result<()>;

    /// Waits for the queued work.
    fn download(&self, from: &Self::Buffer, offset: usize, bytes: &mut [u8]) -> Result<()>;

    fn launches(
        &self,
        kernel: &Kernel,
        out: &View,
        weights: &KernelWeights<Self::Buffer>,
        memory: &Memory<Self::Buffer>,
    ) -> Result<Vec<Self::Launch>>;

    fn repack_launches(&self, repack: &Repack<Self::Buffer>) -> Result<Vec<Self::Launch>>;

    fn submit(&self, launches: &[LaunchRange<Self::Launch>]) -> Result<()>;

    /// Waits for its launches and copies.
    fn wait(&self) -> Result<()>;

    /// How many submissions it keeps in flight, where no frame budget has it wait for each.
    const SUBMISSIONS_IN_FLIGHT: usize = 1;

    /// Waits until it can take another submission.
    fn wait_for_room(&self) -> Result<()> {
        self.wait()
    }

    /// Waits, and fails if the device has been lost.
    fn check_alive(&self) -> Result<()> {
        self.wait()
    }

    /// How long one request may spend on autotuning, unless the user says.
    fn default_tuning_limit(&self) -> Duration {
        TUNING_LIMIT
    }

    /// Waits for the host's own work on a shared queue, so that it is not timed as ours.
    fn wait_for_host(&self) -> Result<()>;

    fn capture(&self, _launches: &[Self::Launch]) -> Result<Option<Self::Graph>> {
        Ok(None)
    }

    fn replay(&self, _graph: &Self::Graph) -> Result<()> {
        Ok(())
    }

    /// Applies a mode, and gives the longest that a submission may then take.
    fn set_scheduling(&self, mode: Scheduling) -> Option<Duration>;

    /// Fills `input` from a texture.
    fn read_surface(
        &self,
        _canvas: &mut Self::Canvas,
        _memory: &Memory<Self::Buffer>,
        _input: &View,
        _tile: &SurfaceTile,
    ) -> Result<()> {
        Err(Error::no_surface())
    }

    /// Blends `output` into a texture, unless it is not finite.
    fn write_surface(
        &self,
        _canvas: &mut Self::Canvas,
        _memory: &Memory<Self::Buffer>,
        _output: &View,
        _tile: &SurfaceTile,
    ) -> Result<()> {
        Err(Error::no_surface())
    }

    #[cfg(feature = "cuda")]
    fn cuda_stream(&self) -> Option<usize> {
        None
    }
}
