//! The command line in a pipeline: `--json`, `-` as a file, and results as they are made.

use std::fs::File;

use anyhow::Result;
use rushlight::{TextureRequest, picture};
use serde_json::json;

use crate::job_lines::json_lines;
use crate::support::{Sandbox, assert_failure, assert_mentions, demo, generate, quick};

const QUICK: &str = "-p lava -W 64 -H 64 --steps 2 --backend cpu";
const UPSCALER: &str = "--upscale-model esrgan-x2/model.safetensors";

#[test]
fn every_generating_command_describes_its_results_as_json() {
    let sandbox = Sandbox::with(&["esrgan-x2", "ltx-0.9.5"]);
    let results = |args: &str| json_lines(sandbox.run(&format!("{args} --json")).stdout);
    let video = format!("video -m ltx-0.9.5 {QUICK} --video-frames 9 {UPSCALER} -o v.gif");
    for (args, count) in [
        (format!("txt2img {QUICK} -b 2"), 2),
        (format!("img2img {QUICK} -i input.png"), 1),
        (format!("{QUICK} --hires"), 1),
        (format!("upscale {UPSCALER} -i input.png"), 1),
        (format!("texture {QUICK}"), 1),
        ("materials -i input.png -W 64 -H 64 --steps 1".into(), 1),
        (video.clone(), 1),
    ] {
        let results = results(&args);
        assert_eq!(results.len(), count, "{args}");
        for result in results {
            assert_eq!(result["ok"], true);
            assert!(result["seconds"].is_f64());
            let file = result["files"][0].as_str().or(result["output"].as_str());
            let image = sandbox.image(file.unwrap());
            assert_eq!(result["width"], image.width(), "{args}");
            assert_eq!(result["height"], image.height(), "{args}");
        }
    }
    assert_eq!(results(&video)[0]["frames"], 9);

    let random = results(&format!("txt2img {QUICK} -s -1 -o random.png"));
    let request = quick("lava").seed(random[0]["seed"].as_u64().unwrap());
    assert!(sandbox.image("random.png") == generate(&demo(), request));
}

#[test]
fn a_failure_is_a_line_of_json_too() {
    let sandbox = Sandbox::new();
    sandbox.write("words.txt", "lava");
    for (flags, cause, status) in [
        ("--steps 0", "--steps", 1),
        ("--steps many", "--steps", 2),
        ("--filter words.txt", "lava", 3),
        ("-o -", "--json", 1),
    ] {
        let output = sandbox
            .command(&format!("txt2img --json -p lava {flags}"))
            .output()
            .unwrap();
        assert_eq!(output.status.code(), Some(status), "{flags}");
        let [failure] = &json_lines(output.stdout)[..] else {
            panic!("{flags}");
        };
        assert_eq!(failure["ok"], false);
        assert_eq!(failure["blocked"] == true, status == 3);
        assert_mentions(&failure["error"], &[cause]);
    }
}

#[test]
fn a_list_resumes_with_json_and_reports_a_wrong_setting_once() {
    let sandbox = Sandbox::new();
    sandbox.write("list.txt", "lava\nsand\n");
    let list = "txt2img --list list.txt -W 64 -H 64 --steps 2 -o out";
    sandbox.run(&format!("{list} --shard 1/2"));
    let results = json_lines(sandbox.run(&format!("{list} --json")).stdout);
    let summary = results
        .iter()
        .map(|result| json!([result["line"], result["skipped"]]));
    assert_eq!(
        Vec::from_iter(summary),
        [json!([1, true]), json!([2, null])]
    );
    assert_eq!(sandbox.list("out").len(), 2);

    for command in ["txt2img", "texture"] {
        for (flags, cause) in [
            ("--clip-skip 99", "--clip-skip"),
            ("--lora absent.ckpt", "absent.ckpt"),
        ] {
            let args = format!("{command} --list list.txt --json {flags}");
            let output = sandbox.command(&args).output().unwrap();
            assert_eq!(json_lines(&output.stdout).len(), 1, "{args}");
            assert_eq!(assert_failure(output).matches(cause).count(), 1, "{args}");
        }
    }
}

#[test]
fn a_piped_picture_gives_what_a_file_does_but_for_its_path() -> Result<()> {
    let sandbox = Sandbox::with(&["esrgan-x2"]);
    sandbox.run(&format!("txt2img {QUICK} -o made.png"));
    for args in [
        format!("img2img {QUICK} -i FILE --mask FILE"),
        format!("upscale {UPSCALER} -i FILE"),
    ] {
        sandbox.run(&format!("{} -o file.png", args.replace("FILE", "made.png")));
        let mut command = sandbox.command(&format!("{} -o -", args.replace("FILE", "-")));
        let output = command
            .stdin(File::open(sandbox.path("made.png"))?)
            .output()?;
        assert!(output.status.success(), "{args}");
        let settings = picture::parameters(sandbox.path("file.png"))?.unwrap();
        let settings = settings.replace(", Init image path: made.png, Mask path: made.png", "");
        let expected = picture::png_bytes(&sandbox.image("file.png"), Some(&settings))?;
        assert!(output.stdout == expected, "{args}");
    }
    assert!(!sandbox.path("-").exists());
    Ok(())
}

#[test]
fn a_stream_is_refused_where_it_cannot_serve() {
    let sandbox = Sandbox::with(&[]);
    sandbox.write("list.txt", "lava");
    for (args, cause) in [
        ("img2img -p lava -i -", "standard input"),
        ("img2img --list list.txt -i -", "--list"),
        ("txt2img --list list.txt -o -", "--list"),
        ("txt2img -p lava -b 2 -o -", "batch"),
        ("texture -p lava -o -", "folder"),
        ("materials -i input.png -o -", "folder"),
        ("ship -p lava -o -", "folder"),
        ("bake -p lava -o -", "standard output"),
        ("video -m absent -p lava -o - --json", "--json"),
    ] {
        sandbox.assert_fails(args, &[cause]);
    }
    assert_eq!(sandbox.list("").len(), 4);
}

#[cfg(unix)]
#[test]
fn an_interrupted_batch_keeps_the_pictures_that_it_has_made() -> Result<()> {
    use std::io::{BufRead, BufReader};
    use std::process::Stdio;

    let sandbox = Sandbox::new();
    let mut command = sandbox.command(&format!("txt2img {QUICK} -s 1 -b 1000 --json"));
    let mut child = command
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    lines.nth(1).unwrap()?;
    crate::support::send_signal(&child, "INT");
    // All but the last line, which tells of the cancel, are pictures.
    let made = 2 + lines.count() - 1;
    assert_eq!(child.wait()?.code(), Some(130));
    assert_eq!(sandbox.list("").len(), made);
    assert!(made < 1000);
    assert!(sandbox.image("output_1.png") == generate(&demo(), quick("lava").seed(2)));
    Ok(())
}

#[test]
fn a_batch_of_varied_textures_steps_the_variation_seed() -> Result<()> {
    let sandbox = Sandbox::new();
    sandbox.run(&format!(
        "texture {QUICK} -s 1 -b 2 --variation-seed 7 -o out"
    ));
    assert_eq!(sandbox.list("out"), ["1-7", "1-8", "contact-sheet.png"]);
    let expected = demo().texture(&TextureRequest::new(quick("lava").variation_seed(8)))?;
    assert!(sandbox.image("out/1-8/albedo.png").into_rgb8() == expected.albedo);
    Ok(())
}
