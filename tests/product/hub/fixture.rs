//! The demo model on a local hub, and a user who downloads it.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use rushlight::image::DynamicImage;
use rushlight::{Engine, WeightType};

use super::server::{Fault, Files, HubServer, etag};
use crate::support::{Sandbox, assert_failure, assert_mentions, assert_success, demo_folder};

const GENERATE: &str = "txt2img -p sand -W 64 -H 64 --steps 2 -s 1";
pub const FIRST_COMMIT: &str = "1111111111111111111111111111111111111111";
pub const SECOND_COMMIT: &str = "2222222222222222222222222222222222222222";

pub const MODEL: &str = "-m studio/textures";
/// Loads only the VAE from the hub, which takes one weight file.
pub const VAE_ONLY: &str = "--vae studio/textures/vae";
pub const VAE_CONFIG: &str = "vae/config.json";
pub const VAE_WEIGHTS: &str = "vae/diffusion_pytorch_model.safetensors";
pub const PIPELINE_FILES: [&str; 9] = [
    "scheduler/scheduler_config.json",
    "text_encoder/config.json",
    "text_encoder/model.safetensors",
    "tokenizer/merges.txt",
    "tokenizer/vocab.json",
    "unet/config.json",
    "unet/diffusion_pytorch_model.safetensors",
    VAE_CONFIG,
    VAE_WEIGHTS,
];
/// Where the tests interrupt a download.
pub const PARTIAL_BYTES: usize = 10_000;

/// The demo model, and files that no load needs.
pub fn first_files() -> Files {
    let mut files = Files::new();
    for name in PIPELINE_FILES {
        files.insert(name.into(), fs::read(demo_folder().join(name)).unwrap());
    }
    for name in [
        "README.md",
        "safety_checker/model.safetensors",
        "unet/diffusion_pytorch_model.bin",
        "vae/another_vae.safetensors",
    ] {
        files.insert(name.into(), name.into());
    }
    files
}

/// The same with another VAE: its output is brighter, and its weight file has another hash.
pub fn second_files() -> Files {
    let mut files = first_files();
    let weights = files.get_mut(VAE_WEIGHTS).unwrap();
    let (header_len, header) = safetensors::SafeTensors::read_metadata(weights).unwrap();
    let (start, _) = header.info("decoder.conv_out.bias").unwrap().data_offsets;
    weights[8 + header_len + start..][..2].copy_from_slice(&half::f16::ONE.to_le_bytes());
    files
}

/// A hub whose `main` is at [`FIRST_COMMIT`], and a user whose cache is empty.
pub struct Fixture {
    pub hub: HubServer,
    pub sandbox: Sandbox,
    /// The image that the first commit's files give when they are read from a local folder.
    pub first_image: DynamicImage,
}

impl Fixture {
    pub fn new() -> Self {
        static FIRST_IMAGE: LazyLock<DynamicImage> = LazyLock::new(|| local_image(&first_files()));
        let hub = HubServer::start();
        hub.push("main", FIRST_COMMIT, first_files());
        let sandbox = Sandbox::new();
        Self {
            hub,
            sandbox,
            first_image: FIRST_IMAGE.clone(),
        }
    }

    pub fn configure(&self, command: &mut Command) {
        command
            .env("HF_ENDPOINT", self.hub.endpoint())
            .env("HF_HOME", self.sandbox.path("hf"))
            .env("NO_PROXY", "127.0.0.1")
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        for name in [
            "HF_HUB_CACHE",
            "HF_HUB_DOWNLOAD_TIMEOUT",
            "HF_HUB_ETAG_TIMEOUT",
            "HF_HUB_OFFLINE",
            "HF_TOKEN",
            "HF_TOKEN_PATH",
        ] {
            command.env_remove(name);
        }
    }

    pub fn command(&self, args: &str) -> Command {
        let mut command = self.sandbox.command(&format!("{GENERATE} {args}"));
        self.configure(&mut command);
        command
    }

    pub fn offline(&self, args: &str) -> Command {
        let mut command = self.command(args);
        command.env("HF_HUB_OFFLINE", "1");
        command
    }

    /// Asserts that the command generates `expected`. Returns its standard error.
    #[track_caller]
    pub fn assert_generates(&self, command: &mut Command, expected: &DynamicImage) -> String {
        let stderr = assert_success(command.output().unwrap()).stderr;
        assert!(self.sandbox.image("output.png") == *expected);
        fs::remove_file(self.sandbox.path("output.png")).unwrap();
        stderr
    }

    /// Asserts that the command generates the first commit's image. Returns its standard error.
    #[track_caller]
    pub fn assert_works(&self, command: &mut Command) -> String {
        self.assert_generates(command, &self.first_image)
    }

    /// A path in the repository's folder of the cache.
    pub fn cached(&self, path: &str) -> PathBuf {
        self.sandbox.path(&cache_path(path))
    }

    /// The files that were transferred since the last call, sorted.
    pub fn take_transfers(&self) -> Vec<String> {
        let mut files: Vec<_> = self
            .hub
            .state()
            .transfers
            .drain(..)
            .map(|transfer| transfer.file)
            .collect();
        files.sort();
        files
    }

    /// The offset of each transfer of the VAE's weights.
    pub fn vae_offsets(&self) -> Vec<usize> {
        let state = self.hub.state();
        let transfers = state
            .transfers
            .iter()
            .filter(|transfer| transfer.file == VAE_WEIGHTS);
        transfers.map(|transfer| transfer.offset).collect()
    }

    /// Starts a command, and waits until it has stalled in the weight file whose blob is `blob`.
    pub fn spawn_stalled(&self, args: &str, blob: &str) -> Child {
        self.hub
            .state()
            .faults
            .push_back(Fault::StallAfter(PARTIAL_BYTES));
        let child = self.command(args).spawn().unwrap();
        let incomplete = self.cached(&format!("{blob}.incomplete"));
        wait_until(|| {
            fs::metadata(&incomplete).is_ok_and(|file| file.len() == PARTIAL_BYTES as u64)
        });
        child
    }

    /// Takes the lock of the VAE's weights, where `huggingface_hub` takes it.
    pub fn lock_vae(&self) -> File {
        let etag = etag(VAE_WEIGHTS, &first_files()[VAE_WEIGHTS]);
        let path = format!("hf/hub/.locks/models--studio--textures/{etag}.lock");
        let file = File::open(self.sandbox.write(&path, "")).unwrap();
        file.lock().unwrap();
        file
    }

    pub fn vae_metadata_requests(&self) -> usize {
        let state = self.hub.state();
        let requests = state.requests.iter();
        requests
            .filter(|request| request.method == "HEAD" && request.path.ends_with(VAE_WEIGHTS))
            .count()
    }

    #[track_caller]
    pub fn assert_vae_is_not_cached(&self) {
        assert!(!self.cached(&vae_blob()).exists());
        let link = self.cached(&format!("snapshots/{FIRST_COMMIT}/{VAE_WEIGHTS}"));
        assert!(link.symlink_metadata().is_err());
    }
}

pub fn cache_path(path: &str) -> String {
    format!("hf/hub/models--studio--textures/{path}")
}

pub fn blob(files: &Files, name: &str) -> String {
    format!("blobs/{}", etag(name, &files[name]))
}

pub fn vae_blob() -> String {
    blob(&first_files(), VAE_WEIGHTS)
}

/// The demo model, converted to one file.
pub fn single_file_model(extension: &str) -> Vec<u8> {
    let sandbox = Sandbox::new();
    let path = sandbox.path(&format!("demo.{extension}"));
    let job = Engine::builder(demo_folder()).convert(WeightType::F16, &path);
    job.wait().unwrap();
    fs::read(path).unwrap()
}

/// The image that `files` give without the hub.
pub fn local_image(files: &Files) -> DynamicImage {
    let sandbox = Sandbox::new();
    for (name, contents) in files {
        sandbox.write(&format!("model/{name}"), contents);
    }
    sandbox.run(&format!("{GENERATE} -m model"));
    sandbox.image("output.png")
}

#[track_caller]
pub fn assert_fails(command: &mut Command, words: &[&str]) {
    assert_mentions(assert_failure(command.output().unwrap()), words);
}

#[track_caller]
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < Duration::from_secs(60), "timed out");
        std::thread::sleep(Duration::from_millis(10));
    }
}
