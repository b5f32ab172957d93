//! Editing an image by instruction.
//!
//! `cargo run --release --example edit IMAGE "make it snowy" [MODEL]`
//!
//! The default model is FLUX.2 Klein 4B, a download of 16 GB.

use anyhow::Context;
use rushlight::{Engine, Request, picture};

const USAGE: &str = "usage: edit IMAGE INSTRUCTION [MODEL]";
const DEFAULT_MODEL: &str = "black-forest-labs/FLUX.2-klein-4B";

fn main() -> anyhow::Result<()> {
    let mut args = std::env::args().skip(1);
    let path = args.next().context(USAGE)?;
    let instruction = args.next().context(USAGE)?;
    let model = args.next().unwrap_or(DEFAULT_MODEL.into());

    let request = Request::new(instruction).reference(picture::open(path)?);
    let engine = Engine::builder(model).build()?;
    engine.generate(&request)?.save(0, "output.png")?;
    println!("wrote output.png");
    Ok(())
}
