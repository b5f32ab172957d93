//! Missing weights and wrong inputs give errors that name the cause, and never a panic.

use anyhow::Result;
use rushlight::candle_core::{DType, Device, Tensor};

use super::fixtures::Network;
use crate::support::{Sandbox, assert_mentions};

/// Leaves out each of a network's tensors in turn, and then gives the last the wrong rank. Names
/// that start with one of `skipped` are left alone.
fn assert_every_tensor_is_required<T>(
    model: &str,
    folder: &str,
    load: fn(&Network) -> Result<T>,
    skipped: &[&str],
) -> Result<()> {
    let sandbox = Sandbox::with(&[model]);
    let mut network = Network::tiny(&sandbox, &format!("{model}/{folder}"))?;
    let mut names = Vec::new();
    for (name, tensor) in &mut network.tensors {
        // Cast once, and not in each of the loads.
        *tensor = tensor.to_dtype(DType::F32)?;
        if !skipped.iter().any(|prefix| name.starts_with(prefix)) {
            names.push(name.clone());
        }
    }
    names.sort();
    load(&network)?;

    for name in &names {
        let tensor = network.tensors.remove(name).unwrap();
        let Err(error) = load(&network) else {
            panic!("{model}/{folder} loads without {name}");
        };
        assert_mentions(error, &[name, "missing"]);
        network.tensors.insert(name.clone(), tensor);
    }

    let last = names.pop().unwrap();
    network.tensors.insert(last.clone(), ones(&[])?);
    assert_mentions(load(&network).err().unwrap(), &[&last, "shape"]);
    Ok(())
}

#[test]
fn a_missing_tensor_of_a_convolutional_network_is_named() -> Result<()> {
    assert_every_tensor_is_required("sd1", "unet", Network::unet, &[])?;
    assert_every_tensor_is_required("sd1", "vae", Network::vae, &[])?;
    assert_every_tensor_is_required("control-sd1", "", Network::control_net, &[])?;
    assert_every_tensor_is_required("taesd", "", Network::taesd, &[])
}

/// These networks count their blocks, and must not take an incomplete block for an absent one.
#[test]
fn a_missing_tensor_of_a_diffusion_transformer_is_named() -> Result<()> {
    assert_every_tensor_is_required("sd3", "transformer", Network::mmdit, &[])?;
    assert_every_tensor_is_required("flux1-dev", "transformer", Network::flux, &[])?;
    assert_every_tensor_is_required("klein", "transformer", Network::flux2, &[])
}

#[test]
fn a_missing_tensor_of_a_text_encoder_is_named() -> Result<()> {
    assert_every_tensor_is_required("sd1", "text_encoder", Network::clip, &[])?;
    assert_every_tensor_is_required("flux1-dev", "text_encoder_2", Network::t5, &[])?;
    // Klein uses 27 layers. Layers 1 to 25 are skipped to save time.
    let mut skipped = vec!["norm.".to_owned(), "layers.27.".to_owned()];
    skipped.extend((1..=25).map(|layer| format!("layers.{layer}.")));
    let skipped: Vec<&str> = skipped.iter().map(String::as_str).collect();
    assert_every_tensor_is_required("klein", "text_encoder", Network::qwen3, &skipped)
}

fn ones(dims: &[usize]) -> Result<Tensor> {
    Ok(Tensor::ones(dims, DType::F32, &Device::Cpu)?)
}

fn ids(dims: &[usize]) -> Result<Tensor> {
    Ok(ones(dims)?.to_dtype(DType::U32)?)
}

#[track_caller]
fn assert_error<T>(result: rushlight::Result<T>, words: &[&str]) {
    match result {
        Ok(_) => panic!("there is no error with {words:?}"),
        Err(error) => assert_mentions(error, words),
    }
}

#[test]
fn text_encoders_reject_wrong_ids() -> Result<()> {
    let sandbox = Sandbox::with(&["flux1-dev", "klein"]);
    let clip = Network::tiny(&sandbox, "flux1-dev/text_encoder")?.clip()?;
    assert_error(clip.forward(&ids(&[77])?), &["rank", "[77]"]);
    assert_error(clip.forward(&ids(&[0, 77])?), &["shape", "[0, 77"]);
    assert_error(
        clip.hidden_states(&ids(&[1, 78])?),
        &["position_embedding", "77"],
    );
    assert_error(clip.forward(&ones(&[1, 5])?), &["dtype"]);
    let past_vocabulary = Tensor::new(&[[846u32]], &Device::Cpu)?;
    assert_error(clip.forward(&past_vocabulary), &["index", "846"]);

    let t5 = Network::tiny(&sandbox, "flux1-dev/text_encoder_2")?.t5()?;
    assert_error(t5.forward(&ids(&[1, 2, 6])?), &["rank", "[1, 2, 6]"]);

    let qwen = Network::tiny(&sandbox, "klein/text_encoder")?.qwen3()?;
    assert_error(qwen.forward(&ids(&[1, 6])?, &ids(&[1, 5])?), &["mismatch"]);
    Ok(())
}

/// An op's error shows images with their channels last.
#[test]
fn autoencoders_reject_wrong_shapes() -> Result<()> {
    let sandbox = Sandbox::with(&["sd1", "taesd"]);
    let vae = Network::tiny(&sandbox, "sd1/vae")?.vae()?;
    assert_error(vae.decode(&ones(&[4, 2, 2])?), &["shape [4, 2, 2]"]);
    assert_error(
        vae.decode(&ones(&[1, 16, 2, 2])?),
        &["shape", "[1, 2, 2, 16]"],
    );
    assert_error(
        vae.encode(&ones(&[1, 4, 8, 8])?),
        &["shape", "[1, 8, 8, 4]"],
    );
    assert_error(vae.encode(&ones(&[1, 3, 1, 8])?), &["shape", "[1, 1, 8,"]);

    let taesd = Network::tiny(&sandbox, "taesd")?.taesd()?;
    assert_error(
        taesd.decode(&ones(&[1, 16, 2, 2])?),
        &["shape", "[1, 2, 2, 16]"],
    );
    assert_error(
        taesd.encode(&ones(&[1, 3, 0, 8])?),
        &["shape", "[1, 0, 8, 3]"],
    );
    Ok(())
}

#[test]
fn the_unet_rejects_wrong_shapes() -> Result<()> {
    let sandbox = Sandbox::with(&["sd1", "sdxl", "control-sd1"]);
    let unet = Network::tiny(&sandbox, "sd1/unet")?.unet()?;
    let latent = ones(&[1, 4, 4, 8])?;
    let context = ones(&[1, 6, 32])?;
    let nine_channels = ones(&[1, 9, 4, 8])?;
    assert_error(
        unet.forward(&nine_channels, 1.0, &context),
        &["shape", "[1, 4, 8, 9]"],
    );
    let odd_height = ones(&[1, 4, 5, 8])?;
    assert_error(
        unet.forward(&odd_height, 1.0, &context),
        &["shape", "[1, 5, 8,"],
    );
    assert_error(
        unet.forward(&latent, 1.0, &ones(&[1, 6, 33])?),
        &["shape", "[1, 6, 33]"],
    );
    assert_error(
        unet.forward(&latent, 1.0, &ones(&[2, 6, 32])?),
        &["shape", "[2, 6, 32]"],
    );

    let control_net = Network::tiny(&sandbox, "control-sd1")?.control_net()?;
    let image = ones(&[1, 3, 32, 64])?;
    let mut residuals = control_net.forward(&latent, 1.0, &context, None, &image, 1.0)?;
    let too_few = unet.forward_with_residuals(&latent, 1.0, &context, None, &residuals[1..]);
    assert_error(too_few, &["5 residuals, not 4"]);
    residuals.reverse();
    let reversed = unet.forward_with_residuals(&latent, 1.0, &context, None, &residuals);
    assert_error(reversed, &["shape mismatch"]);

    let sdxl = Network::tiny(&sandbox, "sdxl/unet")?.unet()?;
    let context = ones(&[1, 6, 80])?;
    assert_error(sdxl.forward(&latent, 1.0, &context), &["vector"]);
    let short_vector = ones(&[1, 48])?;
    let result = sdxl.forward_with(&latent, 1.0, &context, Some(&short_vector));
    assert_error(result, &["shape", "[1, 48]"]);
    Ok(())
}

#[test]
fn a_control_image_must_be_eight_times_the_size_of_the_latent() -> Result<()> {
    let sandbox = Sandbox::with(&["control-sd1"]);
    let control_net = Network::tiny(&sandbox, "control-sd1")?.control_net()?;
    let latent = ones(&[4, 4, 4, 8])?;
    let context = ones(&[4, 6, 32])?;
    let forward = |image: &Tensor| control_net.forward(&latent, 1.0, &context, None, image, 1.0);
    forward(&ones(&[1, 3, 32, 64])?)?;
    forward(&ones(&[4, 3, 32, 64])?)?;
    // All but the first have a number of pixels that divides the right one.
    for dims in [
        [1, 3, 40, 64],
        [1, 3, 16, 32],
        [1, 3, 64, 32],
        [2, 3, 32, 64],
    ] {
        assert_error(
            forward(&ones(&dims)?),
            &["control image", &format!("{dims:?}")],
        );
    }
    Ok(())
}

#[test]
fn diffusion_transformers_reject_wrong_shapes() -> Result<()> {
    let sandbox = Sandbox::with(&["sd3", "flux1-schnell", "klein"]);
    let latent = ones(&[1, 16, 4, 8])?;
    let context = ones(&[1, 6, 96])?;
    let wrong_context = ones(&[1, 6, 95])?;

    let mmdit = Network::tiny(&sandbox, "sd3/transformer")?.mmdit()?;
    let pooled = ones(&[1, 80])?;
    assert_error(
        mmdit.forward(&latent, 1.0, &wrong_context, &pooled),
        &["shape", "[1, 6, 95]"],
    );
    assert_error(
        mmdit.forward(&latent, 1.0, &context, &ones(&[1, 79])?),
        &["shape", "[1, 79]"],
    );
    let too_wide = ones(&[1, 16, 4, 24])?;
    assert_error(
        mmdit.forward(&too_wide, 1.0, &context, &pooled),
        &["width", "176"],
    );

    let flux = Network::tiny(&sandbox, "flux1-schnell/transformer")?.flux()?;
    let pooled = ones(&[1, 32])?;
    let result = flux.forward(&latent, 1.0, &wrong_context, &pooled, None);
    assert_error(result, &["shape", "[1, 6, 95]"]);
    // diffusers' own transformer takes its latent in patches.
    let patches = ones(&[1, 8, 64])?;
    assert_error(
        flux.forward(&patches, 1.0, &context, &pooled, None),
        &["shape [1, 8, 64]"],
    );
    assert_error(
        flux.forward(&latent, 1.0, &context, &pooled, Some(3.5)),
        &["guidance"],
    );

    let flux2 = Network::tiny(&sandbox, "klein/transformer")?.flux2()?;
    let unpatched = ones(&[1, 32, 4, 8])?;
    assert_error(
        flux2.forward(&unpatched, 1.0, &context, &[], None),
        &["shape", "[1, 32, 32]"],
    );
    let latent = ones(&[1, 128, 2, 4])?;
    let result = flux2.forward(&latent, 1.0, &context, &[unpatched], None);
    assert_error(result, &["shape", "[1, 32, 32]"]);
    assert_error(
        flux2.forward(&latent, 1.0, &context, &[], Some(3.5)),
        &["guidance"],
    );
    Ok(())
}
