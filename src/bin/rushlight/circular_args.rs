//! The flags for circular padding, which makes an image tile.

use clap::Args;

#[derive(Args, Clone, Copy, Default, PartialEq)]
pub struct CircularArgs {
    /// Seamless both ways
    #[arg(long)]
    circular: bool,
    /// Seamless from left to right
    #[arg(long)]
    circularx: bool,
    /// Seamless from top to bottom
    #[arg(long)]
    circulary: bool,
}

impl CircularArgs {
    pub fn x(self) -> bool {
        self.circular || self.circularx
    }

    pub fn y(self) -> bool {
        self.circular || self.circulary
    }
}
