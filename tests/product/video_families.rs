//! Each video family at a tiny size, frame by frame against what diffusers generates
//! (`tools/fixtures/tiny_scaled.py`).

use rushlight::image::{DynamicImage, RgbImage};

use crate::families::{CFG, FOX, RESIZED_PSNR, backends, expected, fox_request};
use crate::support::{F32_PSNR, Sandbox, assert_psnr_above};
use crate::tensor_file::TensorFile;

const FRAMES: u32 = 9;
/// The fixtures keep every third pixel of every third row.
const STRIDE: u32 = 3;
const FROM_INPUT: &str = "-i input.png";

/// Runs `video` with `flags`, and compares each frame with those of diffusers' video `name`.
#[track_caller]
fn assert_frames_match(sandbox: &Sandbox, name: &str, flags: &str, min_psnr: f64) {
    let args = format!(
        "video {} {CFG} --video-frames {FRAMES} {flags} -o %d.png",
        fox_request()
    );
    let notes = sandbox.run(&args).stderr;
    assert!(!notes.contains("warning"), "{args}: {notes}");
    let strip = expected(name);
    let (width, height) = (strip.width() / FRAMES, strip.height());
    for index in 0..FRAMES {
        let frame = sandbox.image(&format!("{index}.png")).into_rgb8();
        let kept = RgbImage::from_fn(width, height, |x, y| frame[(STRIDE * x, STRIDE * y)]);
        let expected = strip.crop_imm(index * width, 0, width, height);
        assert_psnr_above(
            &DynamicImage::from(kept),
            &expected,
            min_psnr,
            &format!("frame {index} of {args}"),
        );
    }
    assert!(!sandbox.path(&format!("{FRAMES}.png")).exists());
}

/// The same for the folder `name`, on each executor.
#[track_caller]
fn assert_folder_matches(name: &str, flags: &str, f32_psnr: f64) -> Sandbox {
    let sandbox = Sandbox::with(&[name]);
    for (backend, min_psnr) in backends(f32_psnr) {
        assert_frames_match(
            &sandbox,
            name,
            &format!("-m {name} {flags} --backend {backend}"),
            min_psnr,
        );
    }
    sandbox
}

/// Writes the networks of the Wan `model` as Wan's own files, and returns the flags for them.
fn wan_files(sandbox: &Sandbox, model: &str, denoiser: &str) -> String {
    for part in [denoiser, "vae", "text_encoder"] {
        sandbox.original(model, part).write(sandbox, part);
    }
    format!(
        "--diffusion-model {denoiser} --vae vae --t5xxl text_encoder \
         --tokenizer {model}/tokenizer/tokenizer.json --scheduler simple --flow-shift 3"
    )
}

#[test]
fn wan_from_text() {
    let sandbox = assert_folder_matches("wan", "", F32_PSNR);
    let files = wan_files(&sandbox, "wan", "transformer");
    assert_frames_match(&sandbox, "wan", &format!("{files} --type f32"), F32_PSNR);
}

#[test]
fn wan_from_a_picture() {
    assert_folder_matches("wan-i2v", FROM_INPUT, RESIZED_PSNR);
}

#[test]
fn wan_between_two_pictures() {
    let pictures = format!("{FROM_INPUT} --end-img mask.png");
    let sandbox = assert_folder_matches("wan-flf2v", &pictures, RESIZED_PSNR);
    let files = wan_files(&sandbox, "wan-flf2v", "transformer");
    let flags = format!("{files} --clip_vision wan-flf2v/image_encoder {pictures} --type f32");
    assert_frames_match(&sandbox, "wan-flf2v", &flags, RESIZED_PSNR);
}

#[test]
fn wan_with_two_denoisers() {
    let flags = format!("{FROM_INPUT} --high-noise-cfg-scale 2");
    let sandbox = assert_folder_matches("wan-a14b", &flags, F32_PSNR);
    // Its sigmas are 1, 0.9, 0.75 and 0.5, and its boundary is 0.8.
    sandbox
        .original("wan-a14b", "transformer")
        .write(&sandbox, "high");
    let files = wan_files(&sandbox, "wan-a14b", "transformer_2");
    for split in ["--moe-boundary 0.8", "--high-noise-steps 2 --steps 2"] {
        let flags = format!("{files} --high-noise-diffusion-model high {flags} {split} --type f32");
        assert_frames_match(&sandbox, "wan-a14b", &flags, F32_PSNR);
    }
}

#[test]
fn wan_ti2v_with_its_own_vae() {
    let sandbox = assert_folder_matches("wan-ti2v", FROM_INPUT, F32_PSNR);
    // The folder's statistics are made up, so its config goes with the file.
    let vae = sandbox.original("wan-ti2v", "vae");
    vae.write(&sandbox, "wan-ti2v/vae/diffusion_pytorch_model.safetensors");
    let flags = format!("-m wan-ti2v {FROM_INPUT} --type f32");
    assert_frames_match(&sandbox, "wan-ti2v", &flags, F32_PSNR);
}

#[test]
fn wan_with_a_lora_that_also_changes_norms_biases_and_modulations() {
    let sandbox = Sandbox::with(&["wan", "lora-wan"]);
    let flags = format!("-m wan --lora-model-dir lora-wan -p {FOX}<lora:style:0.8> --type f32");
    assert_frames_match(&sandbox, "wan-lora", &flags, F32_PSNR);
    let for_high_noise = flags.replace("<lora:", "<lora:|high_noise|");
    sandbox.assert_fails(
        &format!("video {for_high_noise}"),
        &["no high-noise denoiser"],
    );
}

#[test]
fn ltx_video_in_each_generation() {
    for (name, flags) in [
        ("ltx-0.9", ""),
        ("ltx-0.9.1", FROM_INPUT),
        ("ltx-0.9.5", FROM_INPUT),
    ] {
        let sandbox = assert_folder_matches(name, flags, F32_PSNR);
        let mut file = TensorFile::default();
        for part in ["transformer", "vae"] {
            file.tensors.extend(sandbox.original(name, part).tensors);
        }
        file.write(&sandbox, "ltx.safetensors");
        // A single file runs as only the latest of diffusers' pipelines does.
        let model = match name {
            "ltx-0.9.5" => {
                format!("ltx.safetensors --t5xxl {name}/text_encoder --sigmas 1,0.75,0.5,0.25,0")
            }
            _ => format!("{name} --diffusion-model ltx.safetensors --vae ltx.safetensors"),
        };
        assert_frames_match(
            &sandbox,
            name,
            &format!("-m {model} {flags} --type f32"),
            F32_PSNR,
        );
    }
}

#[test]
fn a_converted_model_keeps_its_five_dimensional_kernels_and_every_part() {
    for (name, flags) in [
        ("wan-a14b", "-i input.png --high-noise-cfg-scale 2"),
        ("wan-ti2v", FROM_INPUT),
        ("ltx-0.9.1", FROM_INPUT),
    ] {
        let sandbox = Sandbox::with(&[name]);
        for file in ["model.gguf", "model.safetensors"] {
            sandbox.run(&format!("convert -m {name} --type f32 -o {file}"));
            assert_frames_match(
                &sandbox,
                name,
                &format!("-m {file} {flags} --type f32"),
                F32_PSNR,
            );
        }
    }
}
