//! The error of a call from a host.

use std::fmt::Display;

use super::abi::ResultCode;
use crate::Error;

/// The code that the host gets back, and the message that goes to its log.
#[derive(Debug)]
pub struct AbiError {
    pub code: ResultCode,
    pub message: String,
}

pub type Result<T> = std::result::Result<T, AbiError>;

impl AbiError {
    pub fn new(code: ResultCode, message: impl Display) -> Self {
        Self {
            code,
            message: message.to_string(),
        }
    }
}

pub fn invalid_parameter(message: impl Display) -> AbiError {
    AbiError::new(ResultCode::InvalidParameter, message)
}

pub fn invalid_state(message: impl Display) -> AbiError {
    AbiError::new(ResultCode::InvalidState, message)
}

impl From<Error> for AbiError {
    fn from(error: Error) -> Self {
        let code = match error {
            Error::OutOfMemory { .. } | Error::DoesNotFit(_) => ResultCode::InsufficientResources,
            Error::Device(_) | Error::NotFinite { .. } => ResultCode::InvalidState,
            Error::OldDriver(_) => ResultCode::DriverOutOfDate,
            Error::Worker(_) => ResultCode::Exception,
            Error::Blocked(_) => ResultCode::PermissionDenied,
            Error::Cancelled => ResultCode::Canceled,
            _ => ResultCode::InvalidParameter,
        };
        Self::new(code, error)
    }
}
