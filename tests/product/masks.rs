//! Masks as people make them: feathered, erased, and over a transparent canvas.

use anyhow::Result;
use rushlight::image::{DynamicImage, GrayImage, Luma, Rgba, RgbaImage};
use rushlight::{Engine, picture};

use crate::support::{assert_mentions, data, demo, quick};

const SIDE: u32 = 64;
/// The masks mark the columns from here on.
const EDGE: u32 = 40;

fn bricks() -> RgbaImage {
    let whole = picture::open(data("demo/bricks.png")).unwrap();
    whole.crop_imm(0, 0, SIDE, SIDE).into_rgba8()
}

fn gray_mask(level: impl Fn(u32) -> u8) -> GrayImage {
    GrayImage::from_fn(SIDE, SIDE, |x, _| Luma([level(x)]))
}

fn hard_mask() -> GrayImage {
    gray_mask(|x| if x >= EDGE { 255 } else { 0 })
}

/// Has `marked` from [`EDGE`] on, and `unmarked` before.
fn halves(unmarked: &RgbaImage, marked: [u8; 4]) -> RgbaImage {
    RgbaImage::from_fn(SIDE, SIDE, |x, y| {
        if x >= EDGE {
            Rgba(marked)
        } else {
            unmarked[(x, y)]
        }
    })
}

fn inpaint(engine: &Engine, image: &RgbaImage, mask: impl Into<DynamicImage>) -> Result<RgbaImage> {
    let output = engine.generate(&quick("green grass").image(image.clone()).mask(mask))?;
    Ok(output.image().to_rgba8())
}

#[test]
fn a_hole_and_paint_on_nothing_mark_what_white_on_black_does() -> Result<()> {
    let engine = demo();
    let bricks = bricks();
    let expected = inpaint(&engine, &bricks, hard_mask())?;
    let sheet = |color| RgbaImage::from_pixel(SIDE, SIDE, Rgba(color));
    for (name, mask) in [
        ("erased copy", halves(&bricks, [0; 4])),
        ("erased black", halves(&sheet([0, 0, 0, 255]), [0; 4])),
        ("white paint", halves(&sheet([255, 255, 255, 0]), [255; 4])),
        ("red paint", halves(&sheet([0; 4]), [255, 0, 0, 255])),
    ] {
        assert_eq!(inpaint(&engine, &bricks, mask)?, expected, "{name}");
    }
    let other = RgbaImage::from_fn(SIDE, SIDE, |x, y| Rgba([0, 4 * y as u8, 4 * x as u8, 255]));
    assert_mentions(
        inpaint(&engine, &bricks, halves(&other, [0; 4])).unwrap_err(),
        &["alpha"],
    );
    Ok(())
}

#[test]
fn a_feathered_mask_blends_by_its_levels() -> Result<()> {
    let engine = demo();
    let bricks = bricks();
    let level = |x: u32| (x + 1).saturating_sub(EDGE).saturating_mul(15).min(255) as u8;
    let drawn = inpaint(&engine, &bricks, hard_mask())?;
    for (x, y, pixel) in inpaint(&engine, &bricks, gray_mask(level))?.enumerate_pixels() {
        for channel in 0..3 {
            let old = f32::from(bricks[(x, y)][channel]);
            let new = f32::from(drawn[(x, y)][channel]);
            let expected = old + (new - old) * f32::from(level(x)) / 255.0;
            assert!(
                (f32::from(pixel[channel]) - expected).abs() <= 0.501,
                "{x}, {y}"
            );
        }
    }
    Ok(())
}

#[test]
fn what_is_drawn_on_a_transparent_canvas_is_opaque_whatever_was_hidden_there() -> Result<()> {
    let engine = demo();
    let canvas = halves(&bricks(), [0; 4]);
    let drawn = inpaint(&engine, &canvas, hard_mask())?;
    for (x, y, pixel) in drawn.enumerate_pixels() {
        assert_eq!(pixel[3], 255);
        assert!(x >= EDGE || *pixel == canvas[(x, y)]);
    }
    assert_eq!(
        inpaint(&engine, &halves(&bricks(), [255, 0, 255, 0]), hard_mask())?,
        drawn
    );
    assert_eq!(inpaint(&engine, &canvas, canvas.clone())?, drawn);
    Ok(())
}
