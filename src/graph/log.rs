//! ggml's and llama.cpp's log.
//!
//! The log is process-wide and belongs to the host. To give errors their reason, the crate listens
//! in and passes every message on to whoever had the log before.

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, c_char, c_void};
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use ggml_sys as sys;

/// The callback that the listener replaced.
static PREVIOUS: OnceLock<sys::ggml_log_callback> = OnceLock::new();
static TO_TRACING: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The errors logged under `capture_errors`.
    static ERRORS: RefCell<Option<Vec<String>>> = const { RefCell::new(None) };
    /// The line being written, which may come in pieces, and its level.
    static LINE: RefCell<String> = const { RefCell::new(String::new()) };
    static LEVEL: Cell<sys::ggml_log_level> = const { Cell::new(sys::GGML_LOG_LEVEL_INFO) };
}

/// Sends ggml's and llama.cpp's log to `tracing`, with the target `ggml`, instead of standard error.
///
/// Without a subscriber this silences them. Call it at start-up, before other threads use ggml.
pub fn log_to_tracing() {
    TO_TRACING.store(true, Ordering::Relaxed);
    listen();
}

/// Runs `body`, and returns the errors that it logged on this thread, oldest first.
///
/// There are none if the host has since replaced the log's callback.
#[cfg(feature = "llama")]
pub(crate) fn capture_errors<T>(body: impl FnOnce() -> T) -> (T, Vec<String>) {
    static LISTENING: std::sync::Once = std::sync::Once::new();
    LISTENING.call_once(listen);
    let outer = ERRORS.replace(Some(Vec::new()));
    let result = body();
    (result, ERRORS.replace(outer).unwrap_or_default())
}

fn listen() {
    let (mut previous, mut data) = (None, ptr::null_mut());
    // SAFETY: the pointers are writable. The callback's data stays as it was, and is passed on.
    unsafe {
        sys::ggml_log_get(&mut previous, &mut data);
        PREVIOUS.get_or_init(|| previous);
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
    if TO_TRACING.load(Ordering::Relaxed) {
        // A subscriber's panic must not unwind into C.
        let _ = std::panic::catch_unwind(|| trace(level, &message));
    } else if let Some(Some(previous)) = PREVIOUS.get() {
        // SAFETY: these are the arguments that ggml would have given it.
        unsafe { previous(level, text, data) };
    }
}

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
