//! The C ABI: NVIGI's core and its Stable Diffusion plugin, translated to the public Rust API.
//!
//! `include/rushlight.h` states what a host promises about each pointer. Every `unsafe fn` here relies on that,
//! and on nothing else unless it says so.
#![cfg_attr(
    not(all(feature = "cuda", feature = "wgpu", not(target_vendor = "apple"))),
    allow(unused, reason = "the structs of an API that is left out are never read")
)]

mod abi;
mod cards;
mod chain;
mod core;
mod creation;
#[cfg(all(feature = "wgpu", windows))]
mod d3d12;
mod delivery;
mod evaluation;
mod extras;
mod instance;
mod lending;
mod log;
mod plugin;
mod plugins;
mod scheduling;
mod system;
#[cfg(all(feature = "wgpu", not(target_vendor = "apple")))]
mod vulkan;
mod work;

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};

use self::abi::Code;
use crate::Error;

/// A result code, and the line that the log gets for it.
#[derive(Debug)]
struct Failure(Code, String);

type Outcome<T = ()> = Result<T, Failure>;

fn invalid(why: impl Display) -> Failure {
    Failure(Code::InvalidParameter, why.to_string())
}

fn out_of_order(why: impl Display) -> Failure {
    Failure(Code::InvalidState, why.to_string())
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let code = match error {
            Error::OutOfMemory { .. } | Error::DoesNotFit(_) => Code::InsufficientResources,
            Error::Device(_) | Error::NotFinite { .. } => Code::InvalidState,
            Error::OldDriver(_) => Code::DriverOutOfDate,
            Error::Worker(_) => Code::Exception,
            Error::Cancelled => Code::Canceled,
            _ => Code::InvalidParameter,
        };
        Self(code, error.to_string())
    }
}

/// Runs `work` with the library's log sent to the host's, and with a panic turned into a failure.
fn attempt<T>(work: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    catch_unwind(AssertUnwindSafe(|| log::capture(work)))
        .unwrap_or_else(|_| Err(Failure(Code::Exception, "it panicked, which is a bug in rushlight".into())))
}

/// What every function that a host calls is wrapped in.
fn guard(call: &str, work: impl FnOnce() -> Outcome<Code>) -> Code {
    attempt(work).unwrap_or_else(|failure| log::failure(call, failure))
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
