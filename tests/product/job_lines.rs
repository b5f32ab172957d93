//! `run`: jobs as lines of JSON.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use anyhow::Result;
use rushlight::Request;
use serde_json::{Value, json};

use crate::support::{
    Sandbox, assert_failure, assert_mentions, assert_success, demo, generate, quick,
};

const QUICK: &str = "-W 64 -H 64 --steps 2 --backend cpu";

#[track_caller]
pub fn json_lines(stdout: impl AsRef<[u8]>) -> Vec<Value> {
    let text = str::from_utf8(stdout.as_ref()).unwrap();
    Vec::from_iter(text.lines().map(|line| line.parse().expect(line)))
}

fn write_jobs(sandbox: &Sandbox, jobs: &[Value]) {
    let lines = Vec::from_iter(jobs.iter().map(Value::to_string));
    sandbox.write("jobs.jsonl", lines.join("\n"));
}

#[track_caller]
fn run_jobs(sandbox: &Sandbox, flags: &str, jobs: &[Value]) -> Vec<Value> {
    write_jobs(sandbox, jobs);
    let answers = json_lines(sandbox.run(&format!("run jobs.jsonl {flags}")).stdout);
    assert_eq!(answers.len(), jobs.len());
    answers
}

#[test]
fn a_job_overrides_the_flags_and_makes_the_librarys_picture() {
    let sandbox = Sandbox::new();
    let jobs = [
        json!({"id": ["a", 1], "output": "0.png"}),
        json!({"prompt": "-sand", "seed": u64::MAX, "width": 128, "output": "1.png"}),
        json!({"negative_prompt": null, "circular": false, "cfg-scale": 2.5, "output": "2.png"}),
        json!({"sigmas": [9, 2.5, 0], "circularx": true, "output": "3.png"}),
        json!({"subseed": 5, "subseed_strength": 0.5, "output": "4.png"}),
    ];
    let flags = format!("{QUICK} -p lava -n moss -s 1 --circular");
    let answers = run_jobs(&sandbox, &flags, &jobs);

    let with_flags = |request: Request| request.negative_prompt("moss").circular(true, true);
    let by_sigmas = Request::new("lava")
        .size(64, 64)
        .seed(1)
        .sigmas(vec![9.0, 2.5, 0.0]);
    let requests = [
        with_flags(quick("lava")),
        with_flags(quick("-sand")).seed(u64::MAX).width(128),
        quick("lava").guidance(2.5),
        with_flags(by_sigmas).circular(true, false),
        with_flags(quick("lava"))
            .variation_seed(5)
            .variation_strength(0.5),
    ];
    let engine = demo();
    for (index, (request, answer)) in requests.into_iter().zip(&answers).enumerate() {
        let name = format!("{index}.png");
        assert!(sandbox.image(&name) == generate(&engine, request), "{name}");
        assert_eq!(answer["ok"], true);
        assert_eq!(answer["line"], index + 1);
        assert_eq!(answer["output"], name);
        assert_eq!(answer["load_seconds"].is_f64(), index == 0, "{answer}");
    }
    assert_eq!(answers[0]["id"], json!(["a", 1]));
    assert_eq!(answers[1]["seed"], u64::MAX);
    assert_eq!([&answers[1]["width"], &answers[1]["height"]], [128, 64]);
    assert_eq!(answers[4]["variation_seed"], 5);
}

#[test]
fn jobs_may_differ_in_command_and_model_and_use_earlier_results() {
    let sandbox = Sandbox::with(&["sd1", "lora-sd1", "esrgan-x2"]);
    let lora = "lora-sd1/style.safetensors";
    let jobs = [
        json!({"batch_count": 2, "output": "b%d.png"}),
        json!({"command": "texture", "output": "stone", "seed": 3}),
        json!({"command": "texture", "from": "stone", "output": "again"}),
        json!({"init_img": "b1.png", "strength": 0, "output": "same.png"}),
        json!({"model": "sd1", "lora": [lora, lora], "lora_strength": [0.5, 0.25], "output": "lora.png"}),
        json!({"command": "upscale", "init_img": "b0.png", "model": "esrgan-x2/model.safetensors"}),
    ];
    let answers = run_jobs(&sandbox, &format!("{QUICK} -p lava"), &jobs);
    let loads = answers.iter().map(|answer| answer["load_seconds"].is_f64());
    assert_eq!(
        Vec::from_iter(loads),
        [true, false, false, false, true, true]
    );

    assert_eq!(answers[0]["outputs"][1]["output"], "b1.png");
    assert_eq!(answers[0]["outputs"][1]["seed"], 43);
    assert_eq!(
        answers[1]["files"].as_array().unwrap().len(),
        sandbox.list("stone").len()
    );
    assert!(sandbox.image("again/albedo.png") == sandbox.image("stone/albedo.png"));
    assert!(sandbox.image("same.png") == sandbox.image("b1.png"));
    let loras = format!("--lora {lora} --lora {lora} --lora-strength 0.5 --lora-strength 0.25");
    let expected = sandbox.generate(&format!("txt2img -m sd1 -p lava {QUICK} {loras}"));
    assert!(sandbox.image("lora.png") == expected);
    assert_eq!(sandbox.image("output.png").width(), 128);
    assert_mentions(&answers[5]["warnings"], &["--steps", "upscale"]);
}

#[test]
fn a_failed_job_is_answered_and_the_rest_go_on() {
    let failures = [
        ("lava", "JSON"),
        ("[1]", "JSON"),
        (r#"{"promt": "lava"}"#, "promt"),
        (r#"{"steps": 0}"#, "--steps"),
        (r#"{"steps": "many"}"#, "--steps"),
        (r#"{"steps": true}"#, "steps"),
        (r#"{"literal": 1}"#, "true or false"),
        (r#"{"prompt": ["a", "b"]}"#, "prompt"),
        (r#"{"prompt": null}"#, "a prompt is needed"),
        (r#"{"cfg_scale": 1, "cfg-scale": 2}"#, "twice"),
        (r#"{"command": "run"}"#, "txt2img"),
        (r#"{"list": "jobs"}"#, "list"),
        (r#"{"help": true}"#, "help"),
        (r#"{"output": "-"}"#, "standard output"),
        (r#"{"output": "jobs"}"#, "input"),
        (r#"{"init_img": "-"}"#, "standard input"),
        (r#"{"model": "absent.ckpt"}"#, "absent.ckpt"),
        (r#"{"command": "texture", "from": "absent"}"#, "absent"),
    ];
    let sandbox = Sandbox::new();
    let lines = Vec::from_iter(failures.iter().map(|(line, _)| *line));
    sandbox.write(
        "jobs",
        format!("\u{FEFF}{}\r\n\r\n{{}}", lines.join("\r\n")),
    );
    let output = sandbox
        .command(&format!("run jobs {QUICK} -p lava"))
        .output()
        .unwrap();
    let answers = json_lines(&output.stdout);
    assert_mentions(assert_failure(output), &["18 of 19 jobs"]);
    for ((line, cause), answer) in failures.iter().zip(&answers) {
        assert_eq!(answer["ok"], false, "{line}");
        assert_mentions(&answer["error"], &[cause]);
    }
    assert_eq!(answers[18]["line"], 20);
    assert_eq!(sandbox.list(""), ["jobs", "output.png"]);
}

#[test]
fn a_flag_that_is_wrong_for_every_job_is_reported_once() {
    let sandbox = Sandbox::new();
    write_jobs(&sandbox, &vec![json!({"prompt": "lava"}); 3]);
    for (flags, cause) in [
        ("--steps 0", "--steps"),
        ("-m absent.ckpt", "absent.ckpt"),
        ("--clip-skip 99", "--clip-skip"),
        ("--lora absent.safetensors", "absent.safetensors"),
        ("-i absent.png", "absent.png"),
        ("--command texture --size 0", "--size"),
    ] {
        let output = sandbox
            .command(&format!("run jobs.jsonl {flags}"))
            .output()
            .unwrap();
        assert_eq!(json_lines(&output.stdout).len(), 1, "{flags}");
        assert_eq!(assert_failure(output).matches(cause).count(), 1, "{flags}");
    }
    sandbox.assert_fails("run absent.jsonl", &["absent.jsonl"]);
}

#[test]
fn each_job_has_its_own_warnings() {
    let sandbox = Sandbox::new();
    let idle_eta = json!({"sampling_method": "heun", "eta": 1});
    let jobs = [
        idle_eta.clone(),
        json!({"output": "a.png"}),
        idle_eta,
        json!({"output": "./a.png"}),
    ];
    let answers = run_jobs(&sandbox, &format!("{QUICK} -p lava"), &jobs);
    assert_mentions(&answers[0]["warnings"], &["eta"]);
    assert_eq!(answers[1]["warnings"], json!([]));
    assert_eq!(answers[2]["warnings"], answers[0]["warnings"]);
    assert_mentions(&answers[3]["warnings"], &["a.png", "line 2"]);
}

#[test]
fn a_line_has_a_limit() {
    let sandbox = Sandbox::new();
    write_jobs(&sandbox, &[json!({"prompt": "a".repeat(1 << 20)})]);
    sandbox.assert_fails("run jobs.jsonl", &["line 1", "1 MiB"]);
}

#[test]
fn every_random_line_gets_one_answer() {
    let keys = [
        "seed", "width", "lora", "sigmas", "outpaint", "literal", "command", "id", "", "-",
    ];
    let values = [
        "0",
        "-1",
        "1e99",
        "true",
        "null",
        "\"\"",
        "\"--\"",
        "\"\\u0000\"",
        "[]",
        "[[]]",
        "[1,2]",
        "{}",
    ];
    let mut rng = fastrand::Rng::with_seed(1);
    let mut lines = Vec::new();
    for _ in 0..300 {
        let count = rng.usize(..4);
        let pair = |_| {
            format!(
                "{:?}:{}",
                rng.choice(keys).unwrap(),
                rng.choice(values).unwrap()
            )
        };
        let mut line =
            format!("{{{}}}", Vec::from_iter((0..count).map(pair)).join(",")).into_bytes();
        if rng.u8(..4) == 0 {
            let position = rng.usize(..line.len());
            line[position] = rng.u8(b'!'..);
        }
        lines.push(line);
    }
    let sandbox = Sandbox::new();
    let jobs = std::fs::File::open(sandbox.write("jobs", lines.join(&b'\n'))).unwrap();
    // No line has a prompt, so none is run.
    let output = sandbox.command("run -").stdin(jobs).output().unwrap();
    let answers = json_lines(&output.stdout);
    assert_mentions(assert_failure(output), &["300 of 300 jobs"]);
    let numbers = answers.iter().map(|answer| answer["line"].as_u64());
    assert!(numbers.eq((1..=300).map(Some)));
}

#[test]
fn a_job_is_answered_before_the_next_is_sent() -> Result<()> {
    for is_interrupted in [false, cfg!(unix)] {
        let sandbox = Sandbox::new();
        let mut child = sandbox
            .command(&format!("run - {QUICK}"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        let mut jobs = child.stdin.take().unwrap();
        let mut answers = BufReader::new(child.stdout.take().unwrap()).lines();
        for name in ["output.png", "output-2.png"] {
            writeln!(jobs, r#"{{"prompt": "lava"}}"#)?;
            assert_eq!(json_lines(answers.next().unwrap()?)[0]["output"], name);
            assert!(sandbox.path(name).exists());
        }
        if is_interrupted {
            #[cfg(unix)]
            crate::support::send_signal(&child, "INT");
            assert_eq!(child.wait()?.code(), Some(130));
        } else {
            drop(jobs);
            assert_success(child.wait_with_output()?);
        }
    }
    Ok(())
}
