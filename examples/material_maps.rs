//! Albedo, roughness and metallic from a picture: `cargo run --release --example material_maps [PICTURE [MODEL]]`.
//!
//! For a photograph, name a real model: `prs-eth/marigold-iid-appearance-v1-1`.

use rushlight::{Engine, MaterialRequest, ModelSource, Request, picture};

fn main() -> anyhow::Result<()> {
    let mut args = std::env::args_os().skip(1);
    let picture = match args.next() {
        Some(path) => picture::open(path)?,
        None => {
            Engine::builder(ModelSource::demo()).build()?.generate(&Request::new("rusty metal plates"))?.image().clone()
        }
    };
    let engine = Engine::builder(args.next().map_or_else(ModelSource::demo_materials, ModelSource::from)).build()?;
    engine.materials(&MaterialRequest::new(picture))?.save("materials")?;
    println!("wrote albedo.png, roughness.png and metallic.png in materials/");
    Ok(())
}
