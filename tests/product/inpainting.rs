//! Outpainting, and a mask's blur, inversion and own area.

use anyhow::Result;
use rushlight::image::{
    DynamicImage, GenericImageView, GrayImage, Luma, RgbImage, RgbaImage, imageops,
};
use rushlight::{Margins, Request, picture};

use crate::support::{assert_mentions, data, demo, generate, psnr, quick};

fn bricks(width: u32, height: u32) -> RgbImage {
    let whole = picture::open(data("demo/bricks.png")).unwrap();
    whole.crop_imm(0, 0, width, height).into_rgb8()
}

fn mask((width, height): (u32, u32), is_marked: impl Fn(u32, u32) -> bool) -> GrayImage {
    GrayImage::from_fn(width, height, |x, y| {
        Luma([255 * u8::from(is_marked(x, y))])
    })
}

/// Without a size.
fn grass() -> Request {
    Request::new("green grass").steps(4).seed(1)
}

#[test]
fn an_inverted_mask_is_the_opposite_mask() {
    let engine = demo();
    let request = quick("green grass").image(bricks(64, 64));
    let inverted = request.clone().mask(mask((64, 64), |x, _| x < 40));
    let opposite = request.mask(mask((64, 64), |x, _| x >= 40));
    assert!(generate(&engine, inverted.invert_mask(true)) == generate(&engine, opposite));
}

#[test]
fn a_blurred_mask_is_the_one_that_another_library_blurs() {
    let engine = demo();
    let picture = bricks(64, 64);
    let sharp = mask((64, 64), |x, _| x >= 40);
    let request = quick("green grass").image(picture.clone());
    let blurred = generate(&engine, request.clone().mask(sharp.clone()).mask_blur(3.0));
    let expected = generate(&engine, request.clone().mask(imageops::blur(&sharp, 3.0)));
    let unblurred = generate(&engine, request.mask(sharp));
    assert!(psnr(&blurred, &expected) > psnr(&unblurred, &expected) + 10.0);
    assert!(blurred.crop_imm(0, 0, 28, 64) == DynamicImage::from(picture).crop_imm(0, 0, 28, 64));
}

#[test]
fn outpainting_is_inpainting_on_a_larger_transparent_canvas() -> Result<()> {
    let engine = demo();
    let picture = bricks(50, 41);
    let margins: Margins = "3,0,30,20".parse()?;
    let output = engine.generate(&grass().image(picture.clone()).outpaint(margins))?;
    assert_eq!(output.image().dimensions(), (83, 61));
    assert!(output.parameters(0).contains("Size: 83x61"));
    assert!(!output.image().color().has_alpha());
    assert!(output.image().crop_imm(3, 0, 50, 41).into_rgb8() == picture);

    let mut canvas = RgbaImage::new(83, 61);
    imageops::replace(&mut canvas, &DynamicImage::from(picture).into_rgba8(), 3, 0);
    let around = mask((83, 61), |x, y| canvas[(x, y)][3] == 0);
    let by_hand = generate(&engine, grass().image(canvas).mask(around));
    assert!(output.image().to_rgb8() == by_hand.into_rgb8());
    Ok(())
}

#[test]
fn only_the_masked_area_is_shown_to_the_model() {
    let engine = demo();
    let picture = bricks(200, 150);
    let is_marked = |x, y| (100..148).contains(&x) && (50..98).contains(&y);
    let marks = mask((200, 150), is_marked);
    let request = grass().size(64, 64).image(picture.clone());
    let result = generate(&engine, request.mask(marks.clone()).only_masked(8)).into_rgb8();
    assert_eq!(result.dimensions(), (200, 150));

    // The marks and their padding are a square of the size that is drawn.
    let cut = |image: DynamicImage| image.crop_imm(92, 42, 64, 64);
    let by_hand = grass()
        .image(cut(picture.clone().into()))
        .mask(cut(marks.into()));
    let mut expected = picture.clone();
    imageops::replace(
        &mut expected,
        &generate(&engine, by_hand).into_rgb8(),
        92,
        42,
    );
    assert!(result == expected && result != picture);
}

#[test]
fn mask_options_need_what_they_work_on() {
    let picture = || grass().image(bricks(64, 64));
    for (request, words) in [
        (grass().outpaint([8; 4]), ["outpaint", "picture"]),
        (picture().outpaint([0; 4]), ["outpaint", "0"]),
        (picture().invert_mask(true), ["invert_mask", "mask"]),
        (picture().mask_blur(2.0), ["mask_blur", "mask"]),
        (picture().only_masked(8), ["only_masked", "mask"]),
    ] {
        assert_mentions(request.validate().unwrap_err(), &words);
    }
    assert_mentions("1,2,3".parse::<Margins>().unwrap_err(), &["LEFT,TOP"]);
}
