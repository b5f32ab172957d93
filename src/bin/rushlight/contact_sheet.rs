//! One picture of a batch's materials side by side, each under its seed or variation seed.

use rushlight::Material;
use rushlight::image::imageops::{FilterType, replace, resize};
use rushlight::image::{Rgb, RgbImage};

/// The longer side of a cell, unless there are so many that the sheet would pass its own limit.
const CELL_SIDE: u32 = 512;
const MAX_SHEET_SIDE: u32 = 6144;
const GAP: u32 = 8;
/// The side of one dot of a digit.
const DOT: u32 = 3;
const LABEL_HEIGHT: u32 = 5 * DOT + GAP;
/// Each digit's five rows of three dots, as octal digits.
const DIGITS: [u16; 10] = [
    0o75557, 0o26227, 0o71747, 0o71717, 0o55711, 0o74717, 0o74757, 0o71111, 0o75757, 0o75717,
];

pub struct ContactSheet {
    cell_side: u32,
    cells: Vec<(u64, RgbImage)>,
}

fn columns_for(count: u32) -> u32 {
    f64::from(count).sqrt().ceil() as u32
}

impl ContactSheet {
    pub fn new(count: u32) -> Self {
        Self {
            cell_side: CELL_SIDE.min(MAX_SHEET_SIDE / columns_for(count)),
            cells: Vec::new(),
        }
    }

    pub fn add(&mut self, material: &Material) {
        let preview = material.preview();
        let longer = preview.width().max(preview.height());
        let side = |side: u32| (side * self.cell_side / longer).max(1);
        let (width, height) = (side(preview.width()), side(preview.height()));
        let cell = resize(&preview, width, height, FilterType::Triangle);
        let seed = material.variation_seed.unwrap_or(material.seed);
        self.cells.push((seed, cell));
    }

    /// `None` if nothing was added.
    pub fn image(&self) -> Option<RgbImage> {
        let (_, first) = self.cells.first()?;
        let count = self.cells.len() as u32;
        let columns = columns_for(count);
        let step_x = first.width() + GAP;
        let step_y = first.height() + LABEL_HEIGHT + GAP;
        let height = count.div_ceil(columns) * step_y + GAP;
        let mut sheet = RgbImage::from_pixel(columns * step_x + GAP, height, Rgb([24; 3]));
        for (index, (seed, cell)) in (0..).zip(&self.cells) {
            let left = i64::from(GAP + index % columns * step_x);
            let top = i64::from(GAP + index / columns * step_y);
            replace(&mut sheet, &label(*seed), left, top);
            replace(&mut sheet, cell, left, top + i64::from(LABEL_HEIGHT));
        }
        Some(sheet)
    }
}

fn label(number: u64) -> RgbImage {
    let digits = number.to_string().into_bytes();
    RgbImage::from_fn(4 * DOT * digits.len() as u32, 5 * DOT, |x, y| {
        let dots = DIGITS[usize::from(digits[(x / DOT / 4) as usize] - b'0')];
        let column = x / DOT % 4;
        let is_lit = column < 3 && dots >> (14 - 3 * (y / DOT) - column) & 1 == 1;
        Rgb([if is_lit { 235 } else { 24 }; 3])
    })
}
