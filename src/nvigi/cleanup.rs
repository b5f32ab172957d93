//! Releasing a host's or a driver's resource on drop.

/// Runs a closure when it is dropped.
pub struct Cleanup(Option<Box<dyn FnOnce() + Send + Sync>>);

impl Cleanup {
    pub fn new(release: impl FnOnce() + Send + Sync + 'static) -> Self {
        Self(Some(Box::new(release)))
    }
}

impl Drop for Cleanup {
    fn drop(&mut self) {
        if let Some(release) = self.0.take() {
            release();
        }
    }
}
