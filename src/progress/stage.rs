//! What a job tells its owner of its progress.

/// What a job is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, strum::Display)]
#[non_exhaustive]
pub enum Stage {
    /// Not started: an engine runs one request at a time.
    #[default]
    #[strum(to_string = "waiting")]
    Waiting,
    /// Fetching a file from the hub. Counts that file's bytes.
    #[strum(to_string = "downloading")]
    Downloading,
    /// Reading and checking weights. Counts bytes.
    #[strum(to_string = "loading")]
    Loading,
    /// Running the text encoder. Counts prompts.
    #[strum(to_string = "encoding text")]
    EncodingText,
    /// Encoding an input image into a latent. Counts tiles.
    #[strum(to_string = "encoding picture")]
    EncodingImage,
    /// Denoising. Counts steps, over the whole batch.
    #[strum(to_string = "sampling")]
    Sampling,
    /// Decoding latents into images. Counts tiles, over the whole batch or video.
    #[strum(to_string = "decoding")]
    Decoding,
    /// Writing a converted model. Counts the bytes read.
    #[strum(to_string = "converting")]
    Converting,
    /// Running an upscaler. Counts tiles.
    #[strum(to_string = "upscaling")]
    Upscaling,
    /// Deriving a material's maps, and then packing them if it is asked to. Counts those two.
    #[strum(to_string = "making maps")]
    MakingMaps,
    /// Encoding and writing a material's files. Counts the material.
    #[strum(to_string = "saving")]
    Saving,
}

/// How far a job has come.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Progress {
    /// The current stage, which sets the unit of the counts.
    pub stage: Stage,
    /// Units finished.
    pub done: u64,
    /// Units in the stage.
    pub total: u64,
    /// An estimate of how much of the whole job's time has passed, for a progress bar. It never
    /// falls, stands still between a frame budget's slices, and is 1 only once the job has succeeded.
    pub fraction: f32,
}

/// The fraction is never NaN.
impl Eq for Progress {}
