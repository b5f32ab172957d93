//! From a prompt to a seamless material, packed for Unreal.
//!
//! `cargo run --release --example texture`

use rushlight::{Engine, MapFormat, ModelSource, Preset, Request, TextureRequest};

fn main() -> anyhow::Result<()> {
    let engine = Engine::builder(ModelSource::demo()).build()?;
    let request = TextureRequest::new(Request::new("mossy cobblestone")).size(512);
    let material = engine.texture(&request)?;
    for path in material.save("cobblestone", Preset::Unreal, MapFormat::Dds)? {
        println!("wrote {}", path.display());
    }
    Ok(())
}
