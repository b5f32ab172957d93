//! Albedo, roughness and metallic maps from an image.
//!
//! `cargo run --release --example material_maps [IMAGE [MODEL]]`
//!
//! For a photograph, name a real model: `prs-eth/marigold-iid-appearance-v1-1`.

use rushlight::{Engine, MaterialRequest, ModelSource, Request, picture};

fn main() -> anyhow::Result<()> {
    let mut args = std::env::args_os().skip(1);
    let image = match args.next() {
        Some(path) => picture::open(path)?,
        None => {
            let engine = Engine::builder(ModelSource::demo()).build()?;
            let output = engine.generate(&Request::new("rusty metal plates"))?;
            output.image().clone()
        }
    };
    let model = match args.next() {
        Some(path) => ModelSource::from(path),
        None => ModelSource::demo_materials(),
    };

    let engine = Engine::builder(model).build()?;
    let maps = engine.materials(&MaterialRequest::new(image))?;
    maps.save("materials")?;
    println!("wrote albedo.png, roughness.png and metallic.png in materials/");
    Ok(())
}
