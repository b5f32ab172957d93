//! Pictures that stay on a device of the host's.

use std::any::Any;
use std::sync::Arc;

/// A texture. Only the executor of its device knows the handle's type.
#[derive(Clone, Debug)]
pub(crate) struct Surface {
    /// Height and width.
    pub size: [usize; 2],
    #[cfg_attr(not(feature = "wgpu"), expect(dead_code))]
    pub handle: Arc<dyn Any + Send + Sync>,
}

/// One tile of a surface. Pairs give the row first, in pixels.
#[cfg_attr(not(feature = "wgpu"), expect(dead_code))]
pub(crate) struct Patch<'a> {
    pub surface: &'a Surface,
    /// The size that the surface is stretched to. A tile that passes its edge wraps around.
    pub whole: [usize; 2],
    pub corner: [usize; 2],
    /// The network's value for black. White is 1.
    pub black: f32,
    /// What each line and each column of a written tile counts for.
    pub weights: [Vec<f32>; 2],
    /// Whether it is the picture's first tile, and whether its last.
    pub ends: [bool; 2],
}
