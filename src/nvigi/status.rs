//! What a host can ask about an instance's job, and about its own last failed call.

use std::cell::Cell;
use std::sync::Mutex;

use super::abi::{self, CStrPtr, CharArray, Message, ResultCode, RushlightStatus};
use super::error::AbiError;
use super::seeds::Seeds;
use super::sync::lock;

thread_local! {
    /// An array, since a destructor would keep the library from being unloaded.
    static LAST_ERROR: Cell<Message> = const { Cell::new(CharArray::EMPTY) };
}

pub fn set_last_error(error: &AbiError) {
    LAST_ERROR.set(CharArray::truncated(&error.message));
}

pub fn last_error() -> CStrPtr {
    LAST_ERROR.with(|message| message.as_ptr().cast_const().cast())
}

/// The status of an instance's running job, or else of its last.
#[derive(Default)]
pub struct JobStatus(Mutex<RushlightStatus>);

impl JobStatus {
    pub fn get(&self) -> RushlightStatus {
        *lock(&self.0)
    }

    pub fn begin(&self, seeds: Seeds) {
        *lock(&self.0) = RushlightStatus {
            state: abi::JOB_RUNNING,
            seed: seeds.seed as i64,
            variation_seed: abi::optional_seed(seeds.variation),
            ..Default::default()
        };
    }

    pub fn begin_item(&self, index: u32, seeds: Seeds) {
        let mut status = lock(&self.0);
        status.image_index = index;
        status.seed = seeds.seed as i64;
        status.variation_seed = abi::optional_seed(seeds.variation);
    }

    pub fn set_progress(&self, progress: &abi::Progress) {
        let mut status = lock(&self.0);
        status.stage = progress.stage;
        // Until its results are ready for the host, the job may still fail.
        status.fraction = progress.fraction.min(1f32.next_down());
    }

    pub fn succeed(&self) {
        let mut status = lock(&self.0);
        status.state = abi::JOB_DONE;
        status.fraction = 1.0;
    }

    pub fn cancel(&self) {
        let mut status = lock(&self.0);
        status.state = abi::JOB_CANCELLED;
        status.result = ResultCode::Canceled as u32;
    }

    pub fn fail(&self, error: &AbiError) {
        let mut status = lock(&self.0);
        status.state = abi::JOB_FAILED;
        status.result = error.code as u32;
        status.message = CharArray::truncated(&error.message);
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::super::error::invalid_parameter;
    use super::*;

    #[test]
    fn a_long_message_is_cut_between_characters() {
        set_last_error(&invalid_parameter("é".repeat(600)));
        // SAFETY: it ends with a zero byte, and nothing fails on this thread meanwhile.
        let message = unsafe { CStr::from_ptr(last_error()) };
        assert_eq!(message.to_str().unwrap(), "é".repeat(511));
    }
}
