//! The bar that follows a whole job.

use anyhow::Result;
use indicatif::{HumanBytes, MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use rushlight::{Progress, Stage};

const LENGTH: u64 = 1000;
const TEMPLATE: &str = "{prefix:>16} {wide_bar} {percent:>3}% {msg:21} {elapsed:>3}";

/// It is cleared when it is dropped.
pub struct JobBar(ProgressBar);

impl JobBar {
    pub fn new(bars: &MultiProgress) -> Result<Self> {
        let bar = ProgressBar::new(LENGTH)
            .with_style(ProgressStyle::with_template(TEMPLATE)?)
            .with_finish(ProgressFinish::AndClear);
        Ok(Self(bars.add(bar)))
    }

    pub fn show(&self, progress: Progress) {
        let Progress { done, total, .. } = progress;
        self.0.set_prefix(progress.stage.to_string());
        self.0
            .set_position((progress.fraction * LENGTH as f32) as u64);
        self.0.set_message(match progress.stage {
            Stage::Downloading | Stage::Loading | Stage::Converting => {
                format!("{}/{}", HumanBytes(done), HumanBytes(total))
            }
            _ => format!("{done}/{total}"),
        });
    }
}
