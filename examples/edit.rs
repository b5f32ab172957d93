//! Changing a picture by instruction: `cargo run --release --example edit PICTURE "make it snowy" [MODEL]`.
//!
//! The default model is FLUX.2 Klein 4B, a download of 16 GB.

use anyhow::Context;
use rushlight::{Engine, Request, picture};

fn main() -> anyhow::Result<()> {
    let mut args = std::env::args().skip(1);
    let (path, instruction) = args.next().zip(args.next()).context("usage: edit PICTURE INSTRUCTION [MODEL]")?;
    let request = Request::new(instruction).reference(picture::open(path)?);
    let engine = Engine::builder(args.next().unwrap_or("black-forest-labs/FLUX.2-klein-4B".into())).build()?;
    engine.generate(&request)?.save(0, "output.png")?;
    println!("wrote output.png");
    Ok(())
}
