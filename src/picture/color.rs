//! Converting a picture with an ICC profile to sRGB.

use std::sync::Arc;

use image::{DynamicImage, ImageBuffer, Pixel, Rgb, RgbImage, Rgba};
use moxcms::{CmsError, ColorProfile, DataColorSpace, Layout, TransformExecutor, TransformOptions};

use super::decoded::{Decoded, Inks, Samples};

impl Decoded {
    /// The samples as they are stored. Inks become the light that each leaves.
    pub fn into_raw(self) -> DynamicImage {
        match self.samples {
            Samples::Light(image) => image,
            Samples::Inks(inks) => {
                let light = |ink: u8| u32::from(255 - ink);
                let pixel = |x, y| {
                    let [cyan, magenta, yellow, black] = inks[(x, y)].0;
                    Rgb([cyan, magenta, yellow]
                        .map(|ink| ((light(ink) * light(black) + 127) / 255) as u8))
                };
                RgbImage::from_fn(inks.width(), inks.height(), pixel).into()
            }
        }
    }

    /// As viewers do, this passes over a profile that is for another number of channels.
    pub fn into_srgb(self) -> Result<DynamicImage, CmsError> {
        let Some(profile) = &self.icc_profile else {
            return Ok(self.into_raw());
        };
        let profile = ColorProfile::new_from_slice(profile)?;
        let converted = match (&self.samples, profile.color_space) {
            (Samples::Inks(inks), DataColorSpace::Cmyk) => Some(convert_inks(inks, &profile)?),
            (Samples::Light(image), DataColorSpace::Rgb) if !is_srgb(&profile)? => {
                Some(convert(image, &profile, Layout::Rgba)?)
            }
            (Samples::Light(image), DataColorSpace::Gray) if !image.color().has_color() => {
                Some(convert(image, &profile, Layout::GrayAlpha)?)
            }
            _ => None,
        };
        Ok(converted.unwrap_or_else(|| self.into_raw()))
    }
}

type Transform<T> = Arc<dyn TransformExecutor<T> + Send + Sync>;

fn options() -> TransformOptions {
    TransformOptions {
        prefer_fixed_point: false,
        ..TransformOptions::default()
    }
}

fn transform_8bit(
    profile: &ColorProfile,
    from: Layout,
    to: Layout,
) -> Result<Transform<u8>, CmsError> {
    profile.create_transform_8bit(from, &ColorProfile::new_srgb(), to, options())
}

/// Whether the profile is one of the many for sRGB, whose pictures must come through exact.
fn is_srgb(profile: &ColorProfile) -> Result<bool, CmsError> {
    let mut probes = Vec::new();
    for level in (0..=255).step_by(15) {
        probes.extend([
            level, level, level, level, 128, 64, 64, level, 128, 128, 64, level,
        ]);
    }
    let mut converted = vec![0; probes.len()];
    transform_8bit(profile, Layout::Rgb, Layout::Rgb)?.transform(&probes, &mut converted)?;
    Ok(probes
        .iter()
        .zip(converted)
        .all(|(probe, converted)| probe.abs_diff(converted) <= 1))
}

fn convert_inks(inks: &Inks, profile: &ColorProfile) -> Result<DynamicImage, CmsError> {
    let mut colors = RgbImage::new(inks.width(), inks.height());
    transform_8bit(profile, Layout::Rgba, Layout::Rgb)?.transform(inks, &mut colors)?;
    Ok(colors.into())
}

/// The result has 8 bits if the image has, and else 16. It has alpha if the image has.
fn convert(
    image: &DynamicImage,
    profile: &ColorProfile,
    layout: Layout,
) -> Result<DynamicImage, CmsError> {
    let color = image.color();
    let is_gray = layout == Layout::GrayAlpha;
    if color.bytes_per_pixel() == color.channel_count() {
        let samples = if is_gray {
            image.to_luma_alpha8().into_raw()
        } else {
            image.to_rgba8().into_raw()
        };
        let converted = run(
            &transform_8bit(profile, layout, Layout::Rgba)?,
            &samples,
            image,
        )?;
        let converted = DynamicImage::ImageRgba8(converted);
        return Ok(if color.has_alpha() {
            converted
        } else {
            converted.into_rgb8().into()
        });
    }
    let samples = if is_gray {
        image.to_luma_alpha16().into_raw()
    } else {
        image.to_rgba16().into_raw()
    };
    let srgb = ColorProfile::new_srgb();
    let transform = profile.create_transform_16bit(layout, &srgb, Layout::Rgba, options())?;
    let converted = DynamicImage::ImageRgba16(run(&transform, &samples, image)?);
    Ok(if color.has_alpha() {
        converted
    } else {
        converted.into_rgb16().into()
    })
}

fn run<T: Copy + Default>(
    transform: &Transform<T>,
    samples: &[T],
    like: &DynamicImage,
) -> Result<ImageBuffer<Rgba<T>, Vec<T>>, CmsError>
where
    Rgba<T>: Pixel<Subpixel = T>,
{
    let mut converted = ImageBuffer::new(like.width(), like.height());
    transform.transform(samples, &mut converted)?;
    Ok(converted)
}
