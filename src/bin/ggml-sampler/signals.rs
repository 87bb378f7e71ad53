//! Deferring the signals that end a process, so that it can remove its unfinished files first.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use signal_hook::consts::{SIGINT, SIGTERM};

/// Ctrl-C, a request to terminate, and a closed terminal.
const SIGNALS: &[i32] = &[
    SIGINT,
    SIGTERM,
    #[cfg(unix)]
    libc::SIGHUP,
];

/// Holds the number of the last signal that arrived, or 0 if none has.
pub struct Interruption(Arc<AtomicUsize>);

impl Interruption {
    /// Installs handlers for Ctrl-C, `SIGTERM` and a closed terminal. These signals then no longer end the process, so
    /// the caller must poll [`exit_status`](Self::exit_status).
    pub fn watch() -> io::Result<Self> {
        let last = Arc::default();
        for &signal in SIGNALS.iter().filter(|&&signal| !is_ignored(signal)) {
            signal_hook::flag::register_usize(signal, Arc::clone(&last), signal as usize)?;
        }
        Ok(Self(last))
    }

    /// The status to exit with, if a signal has arrived. It is the one that a shell reports for a process killed by
    /// that signal.
    pub fn exit_status(&self) -> Option<i32> {
        let signal = self.0.load(Ordering::Relaxed) as i32;
        (signal > 0).then_some(128 + signal)
    }
}

/// Whether the process was started with the signal ignored, as under `nohup`. A handler would undo that.
#[cfg(unix)]
#[allow(unsafe_code)]
fn is_ignored(signal: i32) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only reads the current one.
    let current = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        action
    };
    current.sa_sigaction == libc::SIG_IGN
}

#[cfg(not(unix))]
fn is_ignored(_signal: i32) -> bool {
    false
}
