//! Paths and files as Windows has them. All but the sharing modes are tested on every system.

use crate::support::{Sandbox, assert_success};

const QUICK: &str = "-W 64 -H 64 --steps 2";

#[test]
fn paths_may_be_outside_ascii_and_past_260_characters() {
    let sandbox = Sandbox::with(&["sd1"]);
    let folder = ["Zoë_砂_🧱"; 2].join("/") + &format!("/{}", "x".repeat(90)).repeat(3);
    sandbox.write(&format!("{folder}/list.txt"), "moss\r\nlava\r\n");
    let expected = sandbox.generate(&format!("txt2img -m sd1 -p moss {QUICK}"));
    std::fs::rename(sandbox.path("sd1"), sandbox.path(&format!("{folder}/sd1"))).unwrap();

    // The second run replaces the first's results.
    for _ in 0..2 {
        sandbox.run(&format!(
            "txt2img -m {folder}/sd1 -p moss {QUICK} -o {folder}/é.png"
        ));
        sandbox.run(&format!("texture -p moss {QUICK} -o {folder}/材料"));
    }
    assert_eq!(sandbox.image(&format!("{folder}/é.png")), expected);
    assert!(
        sandbox
            .list(&format!("{folder}/材料"))
            .contains(&"material.glb".into())
    );
    assert_eq!(sandbox.list(&folder), ["list.txt", "sd1", "é.png", "材料"]);

    sandbox.run(&format!(
        "txt2img --list {folder}/list.txt {QUICK} -o {folder}/many"
    ));
    let is_picture = |name: &&String| name.ends_with(".png");
    let names = sandbox.list(&format!("{folder}/many"));
    assert_eq!(names.iter().filter(is_picture).count(), 2);
}

#[test]
fn a_lora_may_be_named_by_its_absolute_path_but_only_within_the_folder() {
    let sandbox = Sandbox::with(&["sd1", "lora-sd1"]);
    let args = format!("txt2img -m sd1 {QUICK} --lora-model-dir");
    let expected = sandbox.generate(&format!("{args} lora-sd1 -p moss<lora:style:0.5>"));
    let with_folder = |folder: &str| {
        let file = sandbox.path("lora-sd1").join("style.safetensors");
        let mut command = sandbox.command(&args);
        command.arg(sandbox.path(folder)).arg("-p");
        command.arg(format!("moss<lora:{}:0.5>", file.display()));
        command.output().unwrap()
    };
    assert_success(with_folder("lora-sd1"));
    assert_eq!(sandbox.image("output.png"), expected);
    let message = crate::support::assert_failure(with_folder("sd1"));
    assert!(message.contains("has no LoRA named"), "{message}");
}

#[test]
fn a_file_that_another_program_is_reading_is_replaced() {
    let sandbox = Sandbox::new();
    let reader = std::fs::File::open(sandbox.write("out.png", "earlier")).unwrap();
    sandbox.run(&format!("txt2img -p moss {QUICK} -o out.png"));
    assert_eq!(sandbox.image("out.png").width(), 64);
    assert_eq!(std::io::read_to_string(reader).unwrap(), "earlier");
    assert_eq!(sandbox.list(""), ["out.png"]);
}

#[cfg(windows)]
mod sharing {
    use std::fs::File;
    use std::os::windows::fs::OpenOptionsExt;
    use std::path::Path;

    use rushlight::{VideoFormat, VideoWriter};

    use crate::support::{Sandbox, assert_mentions, quick};

    /// As most picture viewers open a file.
    fn hold(path: &Path) -> File {
        const FILE_SHARE_READ: u32 = 1;
        let mut options = File::options();
        options.read(true).share_mode(FILE_SHARE_READ);
        options.open(path).unwrap()
    }

    #[test]
    fn a_file_that_another_program_holds_is_refused_before_any_work() {
        let sandbox = Sandbox::new();
        let _viewer = hold(&sandbox.write("out.png", "earlier"));
        sandbox.assert_fails(
            "txt2img -p moss -m absent.ckpt -o out.png",
            &["out.png", "another program has it open"],
        );
        assert_eq!(sandbox.read("out.png"), b"earlier");
    }

    #[test]
    fn a_result_is_kept_if_its_file_is_taken_while_it_is_made() {
        let sandbox = Sandbox::with(&["wan"]);
        let path = sandbox.write("out.gif", "earlier");
        let engine = rushlight::Engine::builder(sandbox.path("wan"))
            .build()
            .unwrap();
        let writer = VideoWriter::create(&path, VideoFormat::of(&path).unwrap()).unwrap();
        let _viewer = hold(&path);
        let job = engine.save_video(quick("moss").frames(5), writer);
        let error = job.wait().err().unwrap();

        let names = sandbox.list("");
        let kept = names
            .iter()
            .find(|name| name.ends_with("-out.gif"))
            .unwrap();
        assert_mentions(error, &["another program has it open", kept]);
        assert_eq!(sandbox.image(kept).width(), 64);
        assert_eq!(sandbox.read("out.gif"), b"earlier");
    }
}
