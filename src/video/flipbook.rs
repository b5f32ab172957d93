//! A flipbook: all frames in one picture, in rows from the top left, and a table of where each is.

use image::RgbImage;
use serde_json::{Value, json};

use super::frame::Frame;

/// The columns and the rows that make an atlas nearest to a square.
pub(super) fn grid(count: u32, (width, height): (u32, u32)) -> (u32, u32) {
    let cost = |&columns: &u32| {
        let rows = count.div_ceil(columns);
        ((columns * width).max(rows * height), columns * rows)
    };
    let columns = (1..=count).rev().min_by_key(cost).unwrap_or(1);
    (columns, count.div_ceil(columns))
}

pub(super) struct Flipbook {
    pub atlas: RgbImage,
    columns: u32,
    rows: u32,
    frames: Vec<Value>,
}

impl Flipbook {
    pub fn new(first: &Frame) -> Self {
        let (width, height) = first.image.dimensions();
        let (columns, rows) = grid(first.count, (width, height));
        Self {
            atlas: RgbImage::new(columns * width, rows * height),
            columns,
            rows,
            frames: Vec::new(),
        }
    }

    pub fn add(&mut self, frame: &Frame) {
        let (width, height) = frame.image.dimensions();
        let x = frame.index % self.columns * width;
        let y = frame.index / self.columns * height;
        image::imageops::replace(&mut self.atlas, &frame.image, x.into(), y.into());
        let [start, end] = frame.span(1000);
        self.frames.push(json!({
            "filename": frame.index.to_string(),
            "frame": {"x": x, "y": y, "w": width, "h": height},
            "duration": end - start,
        }));
    }

    /// In the "JSON array" layout of sprite sheet tools, which game engines import.
    pub fn table(&self, image_name: &str, fps: u32) -> Value {
        json!({
            "frames": self.frames,
            "meta": {
                "image": image_name,
                "size": {"w": self.atlas.width(), "h": self.atlas.height()},
                "columns": self.columns,
                "rows": self.rows,
                "fps": fps,
            },
        })
    }
}
