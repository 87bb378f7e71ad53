//! ggml's and llama.cpp's log.
//!
//! The log is process-wide. Unless the host has given ggml a callback of its own, it goes to `tracing`, so a program
//! without a subscriber is quiet. The crate listens in either way, since errors get their reason from the log.

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, c_char, c_void};
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Once, OnceLock};

use ggml_sys as sys;

/// The callback that the host had set before the crate began to listen.
static HOST_CALLBACK: OnceLock<sys::ggml_log_callback> = OnceLock::new();
static TO_TRACING: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The errors logged under `capture_errors`.
    static ERRORS: RefCell<Option<Vec<String>>> = const { RefCell::new(None) };
    /// The line being written, which may come in pieces, and its level.
    static LINE: RefCell<String> = const { RefCell::new(String::new()) };
    static LEVEL: Cell<sys::ggml_log_level> = const { Cell::new(sys::GGML_LOG_LEVEL_INFO) };
}

/// Sends ggml's and llama.cpp's log to `tracing`, with the target `ggml`, even if the host has set a log callback.
///
/// Without such a callback the log goes there anyway. Call this at start-up, before other threads use ggml.
pub fn log_to_tracing() {
    TO_TRACING.store(true, Ordering::Relaxed);
    listen();
}

/// Runs `body`, and returns the errors that it logged on this thread, oldest first.
///
/// There are none if the host has since replaced the log's callback.
pub(crate) fn capture_errors<T>(body: impl FnOnce() -> T) -> (T, Vec<String>) {
    listen_once();
    let outer = ERRORS.replace(Some(Vec::new()));
    let result = body();
    (result, ERRORS.replace(outer).unwrap_or_default())
}

/// Why a call failed, from the errors that it logged.
pub(crate) fn reason(errors: &[String]) -> String {
    // Each line starts with a function's name, and the later ones only repeat that it failed.
    let Some(line) = errors.first() else { return "it failed, and ggml's log has the reason".into() };
    line.split_once(": ")
        .filter(|(name, _)| !name.contains(' '))
        .map_or(line.as_str(), |(_, text)| text.trim_start_matches("error: "))
        .into()
}

/// Begins to listen. This comes before the first call into ggml, since backends log as they start.
pub(super) fn listen_once() {
    static LISTENING: Once = Once::new();
    LISTENING.call_once(listen);
}

fn listen() {
    let (mut current, mut default, mut data) = (None, None, ptr::null_mut());
    // SAFETY: the pointers are writable. The callback's data stays as it was, and is passed on.
    unsafe {
        sys::ggml_log_get(&mut current, &mut data);
        HOST_CALLBACK.get_or_init(|| {
            // Setting no callback restores ggml's default one, which no public header names.
            sys::ggml_log_set(None, data);
            sys::ggml_log_get(&mut default, &mut data);
            current.filter(|&current| default.is_none_or(|default| !ptr::fn_addr_eq(current, default)))
        });
        sys::ggml_log_set(Some(on_message), data);
        #[cfg(feature = "llama")]
        sys::llama_log_set(Some(on_message), data);
        #[cfg(feature = "images")]
        sys::mtmd_log_set(Some(on_message), data);
    }
}

unsafe extern "C-unwind" fn on_message(level: sys::ggml_log_level, text: *const c_char, data: *mut c_void) {
    // SAFETY: ggml passes a C string.
    let message = unsafe { CStr::from_ptr(text) }.to_string_lossy();
    if level == sys::GGML_LOG_LEVEL_ERROR {
        // The thread's locals are gone if ggml logs from a destructor at exit.
        let _ =
            ERRORS.try_with(|errors| errors.borrow_mut().as_mut().map(|all| all.push(message.trim().into())));
    }
    match HOST_CALLBACK.get() {
        // SAFETY: these are the arguments that ggml would have given it.
        Some(Some(callback)) if !TO_TRACING.load(Ordering::Relaxed) => unsafe { callback(level, text, data) },
        // A subscriber's panic must not unwind into C.
        _ => drop(std::panic::catch_unwind(|| trace(level, &message))),
    }
}

/// Gathers the pieces of a line, and makes an event of each whole line.
fn trace(level: sys::ggml_log_level, piece: &str) {
    if level != sys::GGML_LOG_LEVEL_CONT {
        LEVEL.set(level);
    }
    let whole = LINE.try_with(|line| {
        line.borrow_mut().push_str(piece);
        piece.ends_with('\n').then(|| line.take())
    });
    let whole = whole.ok().flatten().unwrap_or_default();
    for line in whole.lines().filter(|line| !line.trim().is_empty()) {
        match LEVEL.get() {
            sys::GGML_LOG_LEVEL_ERROR => tracing::error!(target: "ggml", "{line}"),
            sys::GGML_LOG_LEVEL_WARN => tracing::warn!(target: "ggml", "{line}"),
            sys::GGML_LOG_LEVEL_DEBUG => tracing::debug!(target: "ggml", "{line}"),
            _ => tracing::info!(target: "ggml", "{line}"),
        }
    }
}
