//! Failures of the hub client.

use super::name::HubName;
use crate::error::Error;

pub(super) type HubResult<T> = Result<T, HubError>;

pub(super) enum HubError {
    /// A network or server failure, which a retry may get past.
    Transient(String),
    /// An answer that a retry would not change.
    Permanent(String),
    /// Cancellation, or a failure to read or write the cache.
    Local(Error),
}

impl From<Error> for HubError {
    fn from(error: Error) -> Self {
        Self::Local(error)
    }
}

impl HubError {
    /// The error for a failure to fetch `file` within `name`, or `name` itself if `file` is empty.
    pub fn into_error(self, name: &HubName, file: &str) -> Error {
        match self {
            Self::Transient(problem) | Self::Permanent(problem) => Error::Download {
                name: name.label(file),
                problem,
            },
            Self::Local(error) => error,
        }
    }
}
