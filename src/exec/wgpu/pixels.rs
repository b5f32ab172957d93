//! Between a host's textures and the VAE's values, on the card.

use std::sync::Arc;

use wgpu::{TextureFormat as Format, TextureUsages};

use super::abilities::ALIGNMENT;
use super::dispatch::{self, Dispatch, Operand};
use super::kernels::Kernel;
use super::launches::{Launches, operands, spread};
use super::{Arena, Buffer, Wgpu};
use crate::error::{Error, Result};
use crate::exec::gpu::{Weights, float, float_bytes};
use crate::plan::{Patch, Place, Plan, Surface};

/// A texture's pixels, and for one that is drawn on, their sums.
pub(super) struct Canvas {
    pixels: Buffer,
    sums: Option<Buffer>,
}

fn is_blue_first(texture: &wgpu::Texture) -> bool {
    texture.format().remove_srgb_suffix() == Format::Bgra8Unorm
}

/// A texture that is to be read or drawn on, as `usage` says.
pub(crate) fn surface(texture: &wgpu::Texture, usage: TextureUsages) -> Result<Surface> {
    let faults = [
        (
            texture.format().remove_srgb_suffix() != Format::Rgba8Unorm && !is_blue_first(texture),
            "be 8-bit RGBA or BGRA".into(),
        ),
        (
            texture.dimension() != wgpu::TextureDimension::D2 || texture.sample_count() > 1,
            "be 2D, with one sample".into(),
        ),
        (!texture.usage().contains(usage), format!("have the usage {usage:?}")),
    ];
    match faults.into_iter().find(|fault: &(bool, String)| fault.0) {
        Some((_, demand)) => Err(Error::setting("texture", format!("it must {demand}"))),
        None => Ok(Surface {
            size: [texture.height() as usize, texture.width() as usize],
            handle: Arc::new(texture.clone()),
        }),
    }
}

struct Job<'a> {
    gpu: &'a Wgpu,
    patch: &'a Patch<'a>,
    texture: &'a wgpu::Texture,
    /// Pixels from one line to the next in the buffer.
    pitch: usize,
}

impl<'a> Job<'a> {
    fn new(gpu: &'a Wgpu, patch: &'a Patch) -> Result<Self> {
        let texture = patch.surface.handle.downcast_ref().ok_or_else(Error::no_surface)?;
        Ok(Self { gpu, patch, texture, pitch: patch.surface.size[1].next_multiple_of(ALIGNMENT / 4) })
    }

    /// Where the word that follows the pixels is.
    fn end(&self) -> usize {
        4 * self.pitch * self.patch.surface.size[0]
    }

    fn lines<'b>(&self, buffer: &'b Buffer) -> wgpu::TexelCopyBufferInfo<'b> {
        let layout =
            wgpu::TexelCopyBufferLayout { offset: 0, bytes_per_row: Some(4 * self.pitch as u32), rows_per_image: None };
        wgpu::TexelCopyBufferInfo { buffer: &buffer.raw, layout }
    }

    fn extent(&self) -> wgpu::Extent3d {
        wgpu::Extent3d { depth_or_array_layers: 1, ..self.texture.size() }
    }

    /// Runs a kernel on `tile`, which is bound in `slot`.
    fn run<'b>(
        &self,
        arena: &'b Arena,
        entry: &'static str,
        (slot, tile): (usize, Place),
        mut operands: [Operand<'b>; 8],
    ) -> Result<()>
    where
        'a: 'b,
    {
        let Patch { whole, corner, black, surface, .. } = *self.patch;
        operands[slot] =
            Launches { gpu: self.gpu, arena, weights: &Weights { matrix: None, vectors: [None, None] } }.runs(tile, 3);
        let format = [tile.dims[2], self.pitch, is_blue_first(self.texture).into(), float(black)];
        let sizes = [&whole[..], &corner, &format, &surface.size].concat();
        let dispatch = Dispatch {
            kernel: Kernel::new(entry, arena.precision, 3),
            sizes,
            operands,
            units: tile.rows(),
            groups: spread(1),
            cost: 0.0,
        };
        let launches = dispatch.launches(self.gpu, Some(arena))?;
        dispatch::submit(
            self.gpu,
            &launches.iter().map(|launch| (launch, 0..launch.as_ref().groups)).collect::<Vec<_>>(),
        )
    }
}

pub(super) fn fetch(gpu: &Wgpu, arena: &mut Arena, plan: &Plan, patch: &Patch) -> Result<()> {
    let job = Job::new(gpu, patch)?;
    let kept = arena.canvas.take().filter(|_| !patch.ends[0]);
    let copy = || {
        let pixels = gpu.storage(job.end())?;
        gpu.encode(|encoder| {
            encoder.copy_texture_to_buffer(job.texture.as_image_copy(), job.lines(&pixels), job.extent())
        })?;
        Ok::<_, Error>(Canvas { pixels, sums: None })
    };
    let canvas = kept.map_or_else(copy, Ok)?;
    job.run(arena, "from_pixels", (0, plan.place(plan.inputs[0])), operands([(4, (&canvas.pixels).into())]))?;
    arena.canvas = Some(canvas);
    Ok(())
}

/// The texture changes only once its last tile is done, so a renderer never sees half a picture.
pub(super) fn draw(gpu: &Wgpu, arena: &mut Arena, plan: &Plan, patch: &Patch) -> Result<bool> {
    let (job, tile) = (Job::new(gpu, patch)?, plan.place(plan.outputs[0]));
    let canvas = match (arena.canvas.take(), patch.ends[0]) {
        (Some(canvas), false) => canvas,
        (None, false) => return Err(Error::Interrupted),
        (old, true) => {
            drop(old);
            Canvas {
                pixels: gpu.storage(job.end() + 8)?,
                sums: Some(gpu.storage(12 * patch.whole[0] * patch.whole[1])?),
            }
        }
    };
    job.run(arena, "check_pixels", (1, tile), operands([(0, (&canvas.pixels).into())]))?;
    let mut finite = false;
    gpu.receive(&canvas.pixels, job.end(), 4, |flag| finite = flag == [0; 4])?;
    if !finite {
        return Ok(false);
    }
    let send = |weights: &Vec<f32>| {
        gpu.storage(4 * weights.len()).and_then(|buffer| gpu.send(&buffer, 0, &float_bytes(weights)).map(|()| buffer))
    };
    let (down, across, sums) =
        (send(&patch.weights[0])?, send(&patch.weights[1])?, canvas.sums.as_ref().map(Operand::from));
    job.run(
        arena,
        "to_pixels",
        (1, tile),
        operands([
            (0, (&canvas.pixels).into()),
            (5, (&down).into()),
            (6, (&across).into()),
            (7, sums.unwrap_or_default()),
        ]),
    )?;
    if patch.ends[1] {
        gpu.encode(|encoder| {
            encoder.copy_buffer_to_texture(job.lines(&canvas.pixels), job.texture.as_image_copy(), job.extent())
        })?;
    }
    arena.canvas = Some(canvas);
    gpu.finish().map(|()| true)
}
