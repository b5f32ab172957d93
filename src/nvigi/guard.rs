//! The wrapper around every call from a host, which logs errors and stops panics at the boundary.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::abi::ResultCode;
use super::error::{AbiError, Result};
use super::{log, status};

/// Runs `body` with the library's log sent to the host's, and with a panic turned into an error.
pub fn catch_panic<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    match catch_unwind(AssertUnwindSafe(|| log::capture(body))) {
        Ok(result) => result,
        Err(_) => Err(AbiError::new(
            ResultCode::Exception,
            "it panicked, which is a bug in rushlight",
        )),
    }
}

/// Runs the body of the ABI function named `function`, and logs and keeps its error if it fails.
pub fn guard(function: &str, body: impl FnOnce() -> Result<ResultCode>) -> ResultCode {
    match catch_panic(body) {
        Ok(code) => code,
        Err(error) => {
            log::error(function, &error);
            status::set_last_error(&error);
            error.code
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::abi::LOG_LEVEL_DEFAULT;
    use super::super::log::{HostSink, Sink};
    use super::*;

    #[test]
    fn a_panic_is_an_exception_and_logs_its_backtrace() {
        let file = tempfile::NamedTempFile::new().unwrap();
        log::set_sink(Sink::Host(HostSink {
            level: LOG_LEVEL_DEFAULT,
            console: false,
            file: file.reopen().ok(),
            callback: None,
        }));
        let code = guard("a call", || panic!("on purpose"));
        assert_eq!(code, ResultCode::Exception);
        let log = std::fs::read_to_string(file.path()).unwrap();
        for expected in ["on purpose", "nvigi::guard", "a call: it panicked"] {
            assert!(log.contains(expected), "{log}");
        }
    }
}
