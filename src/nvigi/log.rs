//! Sending the library's log to the host's.

use std::ffi::CString;
use std::fs::File;
use std::io::Write;
use std::sync::{Arc, LazyLock, Mutex};

use tracing::span::{Attributes, Id, Record};
use tracing::{Dispatch, Event, Level, Metadata, Subscriber};

use super::Failure;
use super::abi::{Code, LogCallback, Logva};
use super::lock;

pub enum Sink {
    /// The host's preferences, where this library is the core. `level` is a `LogLevel`.
    Host { level: u32, console: bool, file: Option<File>, callback: Option<LogCallback> },
    /// NVIDIA's core, which does its own filtering.
    Core(Logva),
}

static SINK: Mutex<Option<Arc<Sink>>> = Mutex::new(None);

pub fn send_to(sink: Option<Sink>) {
    *lock(&SINK) = sink.map(Arc::new);
}

/// Runs `work` with its events, and those of the jobs that it starts, going to the sink.
pub fn capture<T>(work: impl FnOnce() -> T) -> T {
    static DISPATCH: LazyLock<Dispatch> = LazyLock::new(|| {
        let earlier = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            write(Level::ERROR, &format!("{panic}\n{}", std::backtrace::Backtrace::force_capture()));
            earlier(panic);
        }));
        Dispatch::new(Forward)
    });
    tracing::dispatcher::with_default(&DISPATCH, work)
}

pub fn failure(call: &str, Failure(code, why): Failure) -> Code {
    write(Level::ERROR, &format!("{call}: {why}"));
    code
}

fn write(level: Level, message: &str) {
    let Some(sink) = lock(&SINK).clone() else { return };
    let (kind, name, verbosity) = match level {
        Level::ERROR => (2, "error", 1),
        Level::WARN => (1, "warning", 1),
        Level::INFO => (0, "info", 1),
        _ => (0, "detail", 2),
    };
    let terminated = |line: &str| CString::new(line.replace('\0', " ")).unwrap_or_default();
    for line in message.lines() {
        match &*sink {
            Sink::Host { level, .. } if *level < verbosity => {}
            Sink::Host { console, file, callback, .. } => {
                let line = terminated(&format!("[rushlight][{name}] {line}\n"));
                // A log that cannot be written has nowhere to say so.
                let _ = console.then(|| std::io::stderr().write_all(line.as_bytes()));
                let _ = file.as_ref().map(|mut file| file.write_all(line.as_bytes()));
                // SAFETY: the host's callback takes these, from any thread.
                callback.iter().for_each(|callback| unsafe { callback(kind, line.as_ptr()) });
            }
            // SAFETY: the format takes one string.
            Sink::Core(logva) => unsafe {
                let (place, line) = (c"rushlight".as_ptr(), terminated(line));
                logva(verbosity, 7, place, 0, place, kind as i32, std::ptr::null(), c"%s".as_ptr(), line.as_ptr());
            },
        }
    }
}

struct Forward;

impl Subscriber for Forward {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target().starts_with("rushlight")
    }

    fn event(&self, event: &Event) {
        event.record(&mut |_: &tracing::field::Field, message: &dyn std::fmt::Debug| {
            write(*event.metadata().level(), &format!("{message:?}"))
        });
    }

    fn new_span(&self, _: &Attributes) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_is_an_exception_and_logs_its_backtrace() {
        let file = tempfile::NamedTempFile::new().unwrap();
        send_to(Some(Sink::Host { level: 1, console: false, file: file.reopen().ok(), callback: None }));
        assert_eq!(super::super::guard("a call", || panic!("on purpose")), Code::Exception);
        let log = std::fs::read_to_string(file.path()).unwrap();
        assert!(["on purpose", "nvigi::guard", "a call: it panicked"].iter().all(|part| log.contains(part)), "{log}");
    }
}
