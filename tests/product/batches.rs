//! Variations, and batches whose pictures are handed over as they are made.

use std::sync::mpsc::channel;

use anyhow::Result;
use rushlight::{Error, Hires, picture};

use crate::support::{assert_mentions, data, demo, generate, psnr, quick};

#[test]
fn a_variation_moves_from_the_seeds_picture_to_the_variation_seeds() {
    let engine = demo();
    let request = || quick("grey cobblestone");
    let varied = |strength| {
        generate(
            &engine,
            request().variation_seed(9).variation_strength(strength),
        )
    };
    let original = generate(&engine, request());
    assert!(varied(0.0) == original);
    assert!(psnr(&varied(1.0), &generate(&engine, request().seed(9))) > 60.0);
    let distances = [0.05, 0.3, 1.0].map(|strength| -psnr(&varied(strength), &original));
    assert!(
        distances.is_sorted() && distances[0].is_finite(),
        "{distances:?}"
    );
}

#[test]
fn a_batch_of_variations_keeps_the_seed() -> Result<()> {
    let engine = demo();
    let output = engine.generate(&quick("lava").variation_seed(5).batch(2))?;
    assert_eq!((output.seed(1), output.variation_seed(1)), (1, Some(6)));
    assert!(output.images()[1] == generate(&engine, quick("lava").variation_seed(6)));
    Ok(())
}

#[test]
fn a_streamed_batch_has_the_pictures_and_settings_of_a_whole_one() -> Result<()> {
    let engine = demo();
    let bricks = picture::open(data("demo/bricks.png"))?.crop_imm(0, 0, 64, 64);
    for request in [
        quick("sand"),
        quick("sand").variation_seed(3),
        quick("sand").image(bricks.clone()),
        quick("sand").image(bricks).outpaint([0, 0, 16, 0]),
        quick("sand").hires(Hires::default().scale(1.5)),
    ] {
        let request = request.batch(3);
        let whole = engine.generate(&request)?;
        let (sender, receiver) = channel();
        let send = move |index, output| {
            sender.send((index, output)).unwrap();
            Ok(())
        };
        assert!(engine.stream_batch(request, send).wait()?.is_empty());
        let streamed = Vec::from_iter(receiver.try_iter());
        assert_eq!(streamed.len(), 3);
        for (index, output) in streamed {
            assert_eq!(output.parameters(0), whole.parameters(index));
            assert!(*output.image() == whole.images()[index]);
        }
    }
    Ok(())
}

#[test]
fn the_callbacks_error_ends_a_streamed_batch() {
    let fail = |index, _| match index {
        0 => Err(Error::Worker("the disk is full".into())),
        _ => panic!("it went on"),
    };
    let job = demo().stream_batch(quick("sand").batch(1000), fail);
    assert_mentions(job.wait().unwrap_err(), &["the disk is full"]);
}
