//! Video files: a video's frames, written one by one as they come.

mod flipbook;
mod frame;
mod writer;
mod y4m_stream;

pub use frame::Frame;
pub use writer::{VideoFormat, VideoWriter};
