//! The flags that only a texture has.

use rushlight::{MapFormat, Preset, Request, TextureRequest};

use crate::circular_args::CircularArgs;
use crate::parsers::enum_parser;

#[derive(clap::Args)]
pub struct TextureOptions {
    /// The longer side of the result. Above the model's own size it takes the upscaler, or without
    /// one a second pass; the demo model's picture is only resized
    #[arg(long, value_name = "PIXELS")]
    size: Option<u32>,
    /// Whose names, packing and direction of normals to follow
    #[arg(
        long,
        value_name = "ENGINE",
        value_parser = enum_parser::<Preset>(),
        default_value = "gltf"
    )]
    pub preset: Preset,
    /// ktx2 and dds are block-compressed, with mipmaps
    #[arg(long, value_parser = enum_parser::<MapFormat>(), default_value = "png")]
    pub format: MapFormat,
    /// Do not make it seamless
    #[arg(long, conflicts_with_all = ["circular", "circularx", "circulary"])]
    pub no_circular: bool,
    /// Leave a photograph's gradient and vignette in
    #[arg(long)]
    keep_lighting: bool,
}

impl TextureOptions {
    pub fn request(&self, picture: Request, circular: CircularArgs) -> TextureRequest {
        // With no flag, a texture tiles both ways.
        let is_default = !circular.x() && !circular.y() && !self.no_circular;
        let request = TextureRequest::new(picture)
            .circular(circular.x() || is_default, circular.y() || is_default)
            .keep_lighting(self.keep_lighting);
        match self.size {
            Some(size) => request.size(size),
            None => request,
        }
    }
}
