//! Turning an error into a message.

/// The exit status when the filter has withheld a result.
pub const BLOCKED_STATUS: u8 = 3;

pub fn describe(error: &anyhow::Error) -> String {
    format!("error: {}", message(error))
}

pub fn message(error: &anyhow::Error) -> String {
    if let Some(error) = error.downcast_ref::<clap::Error>() {
        // The usage and the tips come after an empty line.
        let text = error.to_string();
        let lines = text
            .lines()
            .map(str::trim)
            .take_while(|line| !line.is_empty());
        return Vec::from_iter(lines).join(" ").replacen("error: ", "", 1);
    }
    match error.downcast_ref() {
        Some(rushlight::Error::Setting { name, problem, .. }) => {
            format!("{}: {problem}", flag_name(name))
        }
        _ => format!("{error:#}"),
    }
}

pub fn is_blocked(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(rushlight::Error::Blocked(_)))
}

pub fn is_cancelled(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(rushlight::Error::Cancelled))
}

/// The flag for a setting that the library names in an error.
fn flag_name(setting: &str) -> String {
    match setting {
        "width" => "-W/--width".into(),
        "height" => "-H/--height".into(),
        "batch" => "-b/--batch-count".into(),
        "threads" => "-t/--threads".into(),
        "guidance" => "--cfg-scale".into(),
        "distilled_guidance" => "--guidance".into(),
        "image_guidance" => "--img-cfg-scale".into(),
        "references" => "-r/--ref-image".into(),
        "model" => "-m/--model".into(),
        "cache_span" => "--cache-option's start and end".into(),
        "cache_interval" | "cache_threshold" | "cache_warmup" => {
            setting.replace("cache_", "--cache-option's ")
        }
        "RUSHLIGHT_CPU" => setting.into(),
        "lora" => "a LoRA's strength".into(),
        _ => format!("--{}", setting.replace('_', "-")),
    }
}
