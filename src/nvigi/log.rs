//! Forwarding the library's log to the host's.

use std::backtrace::Backtrace;
use std::fmt::Debug;
use std::fs::File;
use std::io::Write;
use std::sync::{Arc, LazyLock, Mutex};

use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Dispatch, Event, Level, Metadata, Subscriber};

use super::abi::{self, LogCallback, Logva, c_string};
use super::error::AbiError;
use super::sync::lock;

/// Where log lines go.
pub enum Sink {
    /// This library is the core, and follows the host's preferences.
    Host(HostSink),
    /// This library is a plugin under NVIDIA's core, which does its own filtering.
    Core(Logva),
}

pub struct HostSink {
    /// A `LogLevel`.
    pub level: u32,
    pub console: bool,
    pub file: Option<File>,
    pub callback: Option<LogCallback>,
}

static SINK: Mutex<Option<Arc<Sink>>> = Mutex::new(None);

pub fn set_sink(sink: Sink) {
    *lock(&SINK) = Some(Arc::new(sink));
}

pub fn clear_sink() {
    *lock(&SINK) = None;
}

/// Runs `body` with its events, and those of the jobs that it starts, going to the sink.
pub fn capture<T>(body: impl FnOnce() -> T) -> T {
    static DISPATCH: LazyLock<Dispatch> = LazyLock::new(|| {
        install_panic_hook();
        Dispatch::new(SinkSubscriber)
    });
    tracing::dispatcher::with_default(&DISPATCH, body)
}

/// Logs the error of the ABI function named `function`.
pub fn error(function: &str, error: &AbiError) {
    write(Level::ERROR, &format!("{function}: {}", error.message));
}

fn install_panic_hook() {
    let previous_hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        let backtrace = Backtrace::force_capture();
        write(Level::ERROR, &format!("{panic}\n{backtrace}"));
        previous_hook(panic);
    }));
}

fn write(level: Level, message: &str) {
    let Some(sink) = lock(&SINK).clone() else {
        return;
    };
    for line in message.lines() {
        match &*sink {
            Sink::Host(host) => write_to_host(host, level, line),
            Sink::Core(logva) => write_to_core(*logva, level, line),
        }
    }
}

fn write_to_host(host: &HostSink, level: Level, line: &str) {
    if host.level < required_log_level(level) {
        return;
    }
    let label = match level {
        Level::ERROR => "error",
        Level::WARN => "warning",
        Level::INFO => "info",
        _ => "detail",
    };
    let line = c_string(&format!("[rushlight][{label}] {line}\n"));
    // There is nowhere to report a failed write to the log.
    if host.console {
        let _ = std::io::stderr().write_all(line.as_bytes());
    }
    if let Some(mut file) = host.file.as_ref() {
        let _ = file.write_all(line.as_bytes());
    }
    if let Some(callback) = host.callback {
        // SAFETY: the host's callback takes these arguments, from any thread.
        unsafe { callback(log_type(level), line.as_ptr()) };
    }
}

fn write_to_core(logva: Logva, level: Level, line: &str) {
    const CONSOLE_COLOR: i32 = 7;
    // It stands for both the file and the function.
    let origin = c"rushlight".as_ptr();
    let line = c_string(line);
    // SAFETY: the format takes one string.
    unsafe {
        logva(
            required_log_level(level),
            CONSOLE_COLOR,
            origin,
            0,
            origin,
            log_type(level) as i32,
            std::ptr::null(),
            c"%s".as_ptr(),
            line.as_ptr(),
        );
    }
}

/// The lowest `LogLevel` that shows an event.
fn required_log_level(level: Level) -> u32 {
    match level {
        Level::ERROR | Level::WARN | Level::INFO => abi::LOG_LEVEL_DEFAULT,
        _ => abi::LOG_LEVEL_VERBOSE,
    }
}

fn log_type(level: Level) -> u32 {
    match level {
        Level::ERROR => abi::LOG_TYPE_ERROR,
        Level::WARN => abi::LOG_TYPE_WARN,
        _ => abi::LOG_TYPE_INFO,
    }
}

/// Writes this crate's events to the sink, and ignores spans.
struct SinkSubscriber;

impl Subscriber for SinkSubscriber {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target().starts_with("rushlight")
    }

    fn event(&self, event: &Event) {
        let level = *event.metadata().level();
        event.record(&mut |_: &Field, message: &dyn Debug| write(level, &format!("{message:?}")));
    }

    fn new_span(&self, _: &Attributes) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
