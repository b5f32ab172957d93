//! Images that stay on the host's GPU.

use std::any::Any;
use std::sync::Arc;

use crate::ops::Size;

/// A texture. Only the executor of its device knows the handle's type.
#[derive(Clone, Debug)]
pub(crate) struct Surface {
    pub size: Size,
    #[cfg_attr(not(feature = "wgpu"), expect(dead_code))]
    pub handle: Arc<dyn Any + Send + Sync>,
}

/// One VAE tile of a surface. Sizes and positions are in pixels.
#[cfg_attr(not(feature = "wgpu"), expect(dead_code))]
pub(crate) struct SurfaceTile<'a> {
    pub surface: &'a Surface,
    /// What the surface is stretched to. A tile that passes an edge continues at the far side.
    pub image_size: Size,
    pub top: usize,
    pub left: usize,
    /// The network's value for black. White is 1.
    pub black: f32,
    /// The blend weight of each row, and of each column, of a decoded tile.
    pub row_weights: Vec<f32>,
    pub column_weights: Vec<f32>,
    pub is_first: bool,
    pub is_last: bool,
}

impl Surface {
    /// The most that its GPU allocates in order to read it or, if `is_written`, to blend tiles of
    /// this size into it.
    pub fn buffer_bytes(&self, tile_size: Size, is_written: bool) -> usize {
        let copy = 4 * self.size.height * self.size.width.next_multiple_of(64);
        let sums = if is_written {
            12 * self.size.positions()
        } else {
            0
        };
        copy + sums + 4 * (tile_size.height + tile_size.width) + 16
    }
}
