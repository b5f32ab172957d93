//! Between a host's textures and the VAE's tensors, without leaving the GPU.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable, bytes_of, cast_slice};
use wgpu::{TextureDimension, TextureFormat, TextureUsages};

use super::capabilities::ALIGNMENT;
use super::device::{Buffer, Device};
use super::dispatch::{self, Dispatch, Grid, Launch, slot};
use super::launches::matrix;
use super::shader::EntryPoint;
use crate::error::{Error, Result};
use crate::exec::gpu::{Int, LaunchRange, Memory};
use crate::ops::Size;
use crate::plan::{Surface, SurfaceTile, View};

fn is_bgra(texture: &wgpu::Texture) -> bool {
    texture.format().remove_srgb_suffix() == TextureFormat::Bgra8Unorm
}

/// A texture that is to be read or written, as `usage` says.
pub(crate) fn surface(texture: &wgpu::Texture, usage: TextureUsages) -> Result<Surface> {
    let error = |demand: &str| Err(Error::setting("texture", format!("it must {demand}")));
    if texture.format().remove_srgb_suffix() != TextureFormat::Rgba8Unorm && !is_bgra(texture) {
        return error("be 8-bit RGBA or BGRA");
    }
    if texture.dimension() != TextureDimension::D2 || texture.sample_count() > 1 {
        return error("be 2D, with one sample");
    }
    if !texture.usage().contains(usage) {
        return error(&format!("have the usage {usage:?}"));
    }
    Ok(Surface {
        size: Size::image(texture.height() as usize, texture.width() as usize),
        handle: Arc::new(texture.clone()),
    })
}

/// `OpParams` in `pixels.wgsl`.
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct PixelParams {
    height: Int,
    width: Int,
    texture_height: Int,
    texture_width: Int,
    pitch: Int,
    tile_height: Int,
    tile_width: Int,
    is_bgra: Int,
    black: f32,
}

impl PixelParams {
    fn new(texture: &wgpu::Texture, view: &View, tile: &SurfaceTile) -> Result<Self> {
        let texture_size = tile.surface.size;
        let tile_size = Size::of(&view.dims);
        Ok(Self {
            height: Int::new(tile.image_size.height)?,
            width: Int::new(tile.image_size.width)?,
            texture_height: Int::new(texture_size.height)?,
            texture_width: Int::new(texture_size.width)?,
            pitch: Int::new(texture_size.width.next_multiple_of(ALIGNMENT / 4))?,
            tile_height: Int::new(tile_size.height)?,
            tile_width: Int::new(tile_size.width)?,
            is_bgra: is_bgra(texture).into(),
            black: tile.black,
        })
    }

    /// The size of the texture's copy. A word that flags an overflow follows it.
    fn pixel_bytes(&self) -> usize {
        4 * self.pitch.get() * self.texture_height.get()
    }
}

/// The buffers and launches between one entry point and textures of one size.
pub(in crate::exec) struct Canvas {
    launches: Vec<Launch>,
    params: PixelParams,
    pixels: Buffer,
    tile_data: Buffer,
    /// The blended image as f32, if the texture is written.
    sums: Option<Buffer>,
}

impl Canvas {
    fn new(
        device: &Device,
        memory: &Memory<Buffer>,
        view: &View,
        entry_point: EntryPoint,
        params: PixelParams,
    ) -> Result<Self> {
        let pixels = device.allocate(params.pixel_bytes() + 8)?;
        let tile_words = 2 + params.tile_height.get() + params.tile_width.get();
        let tile_data = device.allocate(4 * tile_words)?;
        let mut sums = None;
        let mut dispatch = Dispatch {
            entry_point,
            dtype: memory.dtype,
            params: bytes_of(&params),
            operands: Default::default(),
            units: view.rows(),
            grid: Grid::Threads(1),
            flops: 0.0,
        };
        let tensor = matrix(memory, view, 3, Range::clone);
        dispatch.operands[slot::TILE] = Some(&tile_data).into();
        if entry_point == EntryPoint::ToPixels {
            sums = Some(device.allocate(12 * params.height.get() * params.width.get())?);
            dispatch.operands[slot::OUT] = Some(&pixels).into();
            dispatch.operands[slot::X] = tensor;
            dispatch.operands[slot::WORKSPACE] = sums.as_ref().into();
        } else {
            dispatch.operands[slot::OUT] = tensor;
            dispatch.operands[slot::PIXELS] = Some(&pixels).into();
        }
        Ok(Self {
            launches: dispatch.launches(device)?,
            params,
            pixels,
            tile_data,
            sums,
        })
    }

    fn texels(&self) -> wgpu::TexelCopyBufferInfo<'_> {
        wgpu::TexelCopyBufferInfo {
            buffer: &self.pixels.raw,
            layout: wgpu::TexelCopyBufferLayout {
                offset: 0,
                bytes_per_row: Some(4 * self.params.pitch.get() as u32),
                rows_per_image: None,
            },
        }
    }

    fn run(&self, device: &Device, tile: &SurfaceTile) -> Result<()> {
        let corner = [Int::new(tile.top)?, Int::new(tile.left)?];
        let data: [&[u8]; 3] = [
            cast_slice(&corner),
            cast_slice(&tile.row_weights),
            cast_slice(&tile.column_weights),
        ];
        device.upload(&self.tile_data, 0, &data.concat())?;
        let launches: Vec<_> = self.launches.iter().map(LaunchRange::whole).collect();
        dispatch::submit(device, &launches)
    }
}

/// One tile on its way between a texture and a tensor.
pub(super) struct Transfer<'a> {
    pub device: &'a Device,
    pub memory: &'a Memory<Buffer>,
    pub view: &'a View,
    pub tile: &'a SurfaceTile<'a>,
}

impl Transfer<'_> {
    fn texture(&self) -> Result<&wgpu::Texture> {
        self.tile
            .surface
            .handle
            .downcast_ref()
            .ok_or_else(Error::no_surface)
    }

    /// The cached canvas if that suits, and otherwise a new one in its place.
    fn canvas<'c>(
        &self,
        cached: &'c mut Option<Canvas>,
        entry_point: EntryPoint,
    ) -> Result<&'c Canvas> {
        let params = PixelParams::new(self.texture()?, self.view, self.tile)?;
        let canvas = match cached.take().filter(|canvas| canvas.params == params) {
            Some(canvas) => canvas,
            None if self.tile.is_first => {
                Canvas::new(self.device, self.memory, self.view, entry_point, params)?
            }
            // The earlier tiles went through a program that has been replaced.
            None => return Err(Error::Restart),
        };
        Ok(cached.insert(canvas))
    }

    pub fn read(&self, cached: &mut Option<Canvas>) -> Result<()> {
        let texture = self.texture()?;
        let canvas = self.canvas(cached, EntryPoint::FromPixels)?;
        if self.tile.is_first {
            self.device.submit(|encoder| {
                encoder.copy_texture_to_buffer(
                    texture.as_image_copy(),
                    canvas.texels(),
                    first_layer(texture),
                );
            })?;
        }
        canvas.run(self.device, self.tile)
    }

    /// The texture changes only once its last tile is done, so a renderer never sees half an image.
    pub fn write(&self, cached: &mut Option<Canvas>) -> Result<()> {
        let texture = self.texture()?;
        let canvas = self.canvas(cached, EntryPoint::ToPixels)?;
        if self.tile.is_first {
            self.device.submit(|encoder| {
                for buffer in canvas.sums.iter().chain([&canvas.pixels]) {
                    encoder.clear_buffer(&buffer.raw, 0, None);
                }
            })?;
        }
        canvas.run(self.device, self.tile)?;
        let mut overflow = [0; 4];
        self.device
            .download(&canvas.pixels, canvas.params.pixel_bytes(), &mut overflow)?;
        if overflow != [0; 4] {
            return Err(Error::NotFinite {
                stage: "VAE decoder",
            });
        }
        if self.tile.is_last {
            self.device.submit(|encoder| {
                encoder.copy_buffer_to_texture(
                    canvas.texels(),
                    texture.as_image_copy(),
                    first_layer(texture),
                );
            })?;
        }
        self.device.wait()
    }
}

fn first_layer(texture: &wgpu::Texture) -> wgpu::Extent3d {
    wgpu::Extent3d {
        depth_or_array_layers: 1,
        ..texture.size()
    }
}
