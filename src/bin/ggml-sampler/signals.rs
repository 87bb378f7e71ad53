//! Putting off the signals that end a process, so that it can clean up first.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use signal_hook::consts::{SIGINT, SIGTERM};

/// The number of the last signal that arrived, or 0.
pub struct Interruption(Arc<AtomicUsize>);

impl Interruption {
    /// From now on, Ctrl-C, a request to terminate and a closed terminal are only noted.
    pub fn watch() -> io::Result<Self> {
        let last = Arc::default();
        for signal in [SIGINT, SIGTERM].into_iter().chain(hang_up()) {
            signal_hook::flag::register_usize(signal, Arc::clone(&last), signal as usize)?;
        }
        Ok(Self(last))
    }

    /// If a signal has arrived, the status that shells give a process which that signal ends.
    pub fn exit_status(&self) -> Option<i32> {
        let signal = self.0.load(Ordering::Relaxed) as i32;
        (signal > 0).then_some(128 + signal)
    }
}

/// The signal of a closed terminal, unless the process was told to ignore it, as by `nohup`.
#[cfg(unix)]
#[allow(unsafe_code)]
fn hang_up() -> Option<i32> {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only reads the current one.
    let current = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGHUP, std::ptr::null(), &mut action);
        action
    };
    (current.sa_sigaction != libc::SIG_IGN).then_some(libc::SIGHUP)
}

#[cfg(not(unix))]
fn hang_up() -> Option<i32> {
    None
}
