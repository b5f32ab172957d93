//! Enlarging a picture with an upscaler, tile by tile.

use std::sync::Arc;

use image::{DynamicImage, GenericImageView, Rgb, RgbImage, Rgba};

use super::limits::in_range;
use super::pixels::{dimensions, size_of_image};
use super::settings::Settings;
use super::stages::Pipeline;
use super::upscale_tiles::{Tiles, UpscaleAxis};
use crate::error::{Error, Result};
use crate::models::UpscalerGraphs;
use crate::ops::{Circular, Size};
use crate::picture::MAX_SIDE;
use crate::picture::raster::{Kernel, Raster};
use crate::plan::Session;
use crate::progress::Stage;

/// The side of a tile with its margins, in pixels of the input.
const DEFAULT_TILE_SIZE: u32 = 512;
pub(crate) const MIN_TILE_SIZE: u32 = 96;
pub(super) const MAX_REPEATS: u32 = 8;

/// A picture to enlarge with an engine's [upscaler](crate::EngineBuilder::upscale_model).
#[derive(Clone, Debug)]
#[must_use]
pub struct UpscaleRequest {
    image: Arc<DynamicImage>,
    repeats: u32,
    circular: Circular,
}

impl UpscaleRequest {
    /// The result has 8 bits a channel. Any alpha is kept, and enlarged by a bicubic filter.
    pub fn new(image: impl Into<DynamicImage>) -> Self {
        Self {
            image: Arc::new(image.into()),
            repeats: 1,
            circular: Circular::default(),
        }
    }

    /// How many times to run the upscaler, from 1 to 8. No side of the result may pass 16,384.
    pub fn repeats(self, repeats: u32) -> Self {
        Self { repeats, ..self }
    }

    /// Keeps a picture seamless that tiles along x, along y, or both.
    pub fn circular(self, x: bool, y: bool) -> Self {
        Self {
            circular: Circular { x, y },
            ..self
        }
    }
}

impl<'a> Pipeline<'a> {
    fn upscaler(&self) -> Result<&'a UpscalerGraphs> {
        let missing = || Error::setting("upscale_model", "there is no upscaler loaded");
        self.model.upscaler.as_ref().ok_or_else(missing)
    }

    /// Fails if that is past the limit.
    pub(super) fn upscaled_size(&self, size: Size, repeats: u32) -> Result<Size> {
        if repeats == 0 {
            return Ok(size);
        }
        let scale = self.upscaler()?.network.scale().saturating_pow(repeats);
        let upscaled = size.map_sides(|side| side.saturating_mul(scale));
        if upscaled.longest_side() > MAX_SIDE as usize {
            let Size { width, height, .. } = upscaled;
            let problem =
                format!("it would make {width}x{height}, and a side is limited to {MAX_SIDE}");
            return Err(Error::setting("upscale_repeats", problem));
        }
        Ok(upscaled)
    }

    fn tiles(&self, size: Size, circular: Circular) -> Result<Tiles> {
        let planned = || self.runtime.upscale_tile_size(size.longest_side());
        let tile_size = self
            .upscale_tile_size
            .or_else(planned)
            .unwrap_or(DEFAULT_TILE_SIZE);
        // spandrel pads to 4 for a network that folds pixels, and the padding shows at the edges.
        let folds_pixels = self.upscaler()?.network.size_multiple() > 1;
        let multiple = if folds_pixels { 4 } else { 1 };
        let axis =
            |len, is_circular| UpscaleAxis::new(len, tile_size as usize, multiple, is_circular);
        Ok(Tiles {
            y: axis(size.height, circular.y),
            x: axis(size.width, circular.x),
        })
    }

    fn bind_upscaler(&self, tiles: &Tiles) -> Result<Box<dyn Session + 'a>> {
        let circular = Circular {
            x: tiles.x.wraps_by_padding(),
            y: tiles.y.wraps_by_padding(),
        };
        let graph = self
            .upscaler()?
            .graph(Size::image(tiles.y.tile_len, tiles.x.tile_len), circular)?;
        self.runtime.bind(&graph, Vec::new())
    }

    /// In place of upscaling, on a dry run.
    pub(super) fn plan_upscaling(
        &self,
        size: Size,
        repeats: u32,
        circular: Circular,
    ) -> Result<()> {
        for done in 0..repeats {
            let input = self.upscaled_size(size, done)?;
            let output = self.upscaled_size(size, done + 1)?;
            let bytes = 4 * (input.positions() + output.positions());
            self.runtime.declare_host_bytes(self.held_bytes + bytes);
            let tiles = self.tiles(input, circular)?;
            self.bind_upscaler(&tiles)?
                .declare_runs(0, tiles.count() as f64);
        }
        Ok(())
    }

    /// Runs a request for upscaling alone.
    pub fn upscale_request(&mut self, request: &UpscaleRequest) -> Result<DynamicImage> {
        in_range("upscale_repeats", request.repeats, 1..=MAX_REPEATS)?;
        in_range("image width", request.image.width(), 1..=MAX_SIDE)?;
        in_range("image height", request.image.height(), 1..=MAX_SIDE)?;
        let size = size_of_image(&*request.image);
        self.held_bytes = request.image.as_bytes().len();
        let image = if self.runtime.is_dry_run() {
            DynamicImage::default()
        } else {
            (*request.image).clone()
        };
        Ok(self
            .upscale_all(vec![image], size, request.repeats, request.circular)?
            .swap_remove(0))
    }

    /// Plans the upscaling of a picture of a request's size, whatever the model.
    pub fn plan_upscale_request(&mut self, request: &super::Request) -> Result<()> {
        let settings = Settings::fill(request, self.defaults)?;
        self.plan_upscaling(
            settings.size(),
            settings.upscale_repeats.max(1),
            request.circular,
        )
    }

    /// A request's finished pictures, upscaled as often as it says.
    pub(super) fn upscale_results(
        &mut self,
        images: Vec<DynamicImage>,
        settings: &Settings,
    ) -> Result<Vec<DynamicImage>> {
        let size = match &settings.hires {
            Some(second) => second.size(),
            None => settings.result_size,
        };
        let (x, y) = settings.circular;
        self.upscale_all(images, size, settings.upscale_repeats, Circular { x, y })
    }

    /// `size` stands for that of each of the `images` on a dry run.
    pub(super) fn upscale_all(
        &mut self,
        images: Vec<DynamicImage>,
        size: Size,
        repeats: u32,
        circular: Circular,
    ) -> Result<Vec<DynamicImage>> {
        if repeats == 0 {
            return Ok(images);
        }
        self.held_bytes +=
            4 * images.len().saturating_sub(1) * self.upscaled_size(size, repeats)?.positions();
        if self.runtime.is_dry_run() {
            self.standing_for(images.len(), |this| {
                this.plan_upscaling(size, repeats, circular)
            })?;
            return Ok(images);
        }
        let mut tile_count = 0;
        for done in 0..repeats {
            tile_count += images.len()
                * self
                    .tiles(self.upscaled_size(size, done)?, circular)?
                    .count();
        }
        self.stage(Stage::Upscaling, tile_count, |this| {
            let upscale =
                |image| this.upscale(image, repeats, circular, &|| this.monitor.advance(1));
            images.into_iter().map(upscale).collect()
        })
    }

    /// `advance` follows each tile.
    pub(super) fn upscale(
        &self,
        mut image: DynamicImage,
        repeats: u32,
        circular: Circular,
        advance: &dyn Fn(),
    ) -> Result<DynamicImage> {
        for _ in 0..repeats {
            let colors = loop {
                match self.upscale_colors(&image, circular, advance) {
                    Err(Error::Restart) => {}
                    result => break result?,
                }
            };
            image = with_enlarged_alpha(self.raster(circular), colors, &image)?;
        }
        Ok(image)
    }

    fn upscale_colors(
        &self,
        image: &DynamicImage,
        circular: Circular,
        advance: &dyn Fn(),
    ) -> Result<RgbImage> {
        let size = size_of_image(image);
        let tiles = self.tiles(size, circular)?;
        let scale = self.upscaler()?.network.scale();
        let mut session = self.bind_upscaler(&tiles)?;
        let (width, height) = dimensions(self.upscaled_size(size, 1)?);
        let mut result = RgbImage::new(width, height);
        for (top, rows) in &tiles.y.tiles {
            for (left, columns) in &tiles.x.tiles {
                let tile = session.call(0, &[&tiles.crop(self.monitor, image, *top, *left)?])?;
                let tile = tile.check_finite("upscaler")?;
                let (colors, _) = tile.data.as_chunks::<3>();
                let within =
                    |at: usize, origin: isize| (at as isize - origin * scale as isize) as usize;
                for y in scale * rows.start..scale * rows.end {
                    self.monitor.pace()?;
                    let row = &colors[within(y, *top) * tile.size().width..];
                    for x in scale * columns.start..scale * columns.end {
                        let color = row[within(x, *left)];
                        result[(x as u32, y as u32)] =
                            Rgb(color.map(|value| (255.0 * value).round() as u8));
                    }
                }
                advance();
            }
        }
        Ok(result)
    }
}

fn with_enlarged_alpha(
    raster: Raster,
    colors: RgbImage,
    original: &DynamicImage,
) -> Result<DynamicImage> {
    if !original.color().has_alpha() {
        return Ok(colors.into());
    }
    let size = colors.dimensions();
    let source = |x, y| original.get_pixel(x, y)[3];
    let alpha = raster.filter_gray(Kernel::CatmullRom, original.dimensions(), source, size)?;
    let pixel = |x, y| {
        let Rgb([red, green, blue]) = colors[(x, y)];
        Rgba([red, green, blue, alpha[(x, y)][0]])
    };
    Ok(raster.image(size, pixel)?.into())
}
