//! The devices that ggml computes on.

use std::ffi::{CStr, CString, c_char, c_void};
use std::fmt;
use std::sync::{Arc, Once};

use ggml_sys as sys;
use parking_lot::Mutex;

use super::rpc::{self, Lease};
use crate::{Error, Result};

/// A CPU, a GPU, or a device of an RPC server. Cheap to clone.
#[derive(Clone)]
pub struct Device {
    raw: sys::ggml_backend_dev_t,
    /// Keeps a remote device's connection open.
    lease: Option<Arc<Lease>>,
}

// SAFETY: ggml never frees or changes a device, and remote ones are used under `rpc::lock`.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

/// A device's memory, in bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Memory {
    /// What can still be allocated. The CPU reports all of its memory as free.
    pub free: usize,
    /// What the device has.
    pub total: usize,
}

impl Device {
    /// The local CPU.
    ///
    /// # Panics
    /// With the `dynamic-backends` feature, if no CPU backend library is found beside the executable
    /// or where the build left it.
    pub fn cpu() -> Self {
        Self::try_cpu().unwrap_or_else(|error| panic!("{error}"))
    }

    pub(crate) fn try_cpu() -> Result<Self> {
        Self::local().find(Self::is_cpu).ok_or_else(|| {
            Error::Backend(
                "no CPU backend is loaded: put ggml's backend libraries beside the executable".into(),
            )
        })
    }

    /// The local devices, then those of the RPC servers that are connected.
    pub fn all() -> Vec<Self> {
        Self::local().chain(rpc::devices_where(|_| true)).collect()
    }

    /// The device of [`all`](Self::all) with this name, such as `CUDA0`, in any case.
    ///
    /// # Errors
    /// [`Error::Invalid`], which lists the devices, if there is no such device.
    pub fn by_name(name: &str) -> Result<Self> {
        let all = Self::all();
        all.iter().find(|device| device.name().eq_ignore_ascii_case(name)).cloned().ok_or_else(|| {
            let names: Vec<_> = all.iter().map(Self::name).collect();
            Error::invalid("device", name, format!("must be one of {}", names.join(", ")))
        })
    }

    /// Connects to the RPC server at `host:port` and returns its devices.
    ///
    /// A server takes one client at a time. The connection lasts as long as one of these devices, or
    /// a model or context on them, is alive.
    ///
    /// # Errors
    /// [`Error::Invalid`] if `endpoint` is not `host:port`. [`Error::Rpc`] if ggml was built without
    /// RPC, or the server is unreachable, speaks another protocol or does not answer in five seconds.
    pub fn rpc(endpoint: &str) -> Result<Vec<Self>> {
        rpc::connect(endpoint)
    }

    /// ggml's name for the device, such as `CPU`, `Vulkan0` or `RPC0`.
    pub fn name(&self) -> &str {
        // SAFETY: the device is valid, and owns the string.
        unsafe { text(sys::ggml_backend_dev_name(self.raw)) }
    }

    /// The hardware's name, or a remote device's endpoint.
    pub fn description(&self) -> &str {
        // SAFETY: the device is valid, and owns the string.
        unsafe { text(sys::ggml_backend_dev_description(self.raw)) }
    }

    /// Whether this is the local CPU.
    pub fn is_cpu(&self) -> bool {
        self.kind() == sys::GGML_BACKEND_DEVICE_TYPE_CPU
    }

    /// Whether the device belongs to an RPC server.
    pub fn is_remote(&self) -> bool {
        // SAFETY: the device is valid. Its registry, if it has one, owns the string.
        unsafe {
            let registry = sys::ggml_backend_dev_backend_reg(self.raw);
            !registry.is_null() && text(sys::ggml_backend_reg_name(registry)) == "RPC"
        }
    }

    /// The device's free and total memory.
    pub fn memory(&self) -> Memory {
        let _lock = self.is_remote().then(rpc::lock);
        let mut memory = Memory { free: 0, total: 0 };
        // SAFETY: the device is valid, and both pointers are writable.
        let asked = sys::catch(|| unsafe {
            sys::ggml_backend_dev_memory(self.raw, &mut memory.free, &mut memory.total)
        });
        asked.unwrap_or_else(
            |exception| tracing::warn!(device = %self.name(), %exception, "it does not tell its memory"),
        );
        memory
    }

    /// Lets the backend set the device up, once, before its first use. Vulkan does that lazily and
    /// without a lock, so a second thread would be given a device that is half made.
    pub(crate) fn start(&self) -> Result<()> {
        static STARTED: Mutex<Vec<(Device, Option<String>)>> = Mutex::new(Vec::new());
        if self.is_cpu() || self.is_remote() {
            return Ok(());
        }
        let mut started = STARTED.lock();
        let known = started.iter().position(|(device, _)| device == self).unwrap_or_else(|| {
            // SAFETY: the device is valid.
            let result = sys::catch(|| unsafe {
                sys::ggml_backend_dev_buffer_type(self.raw);
                sys::ggml_backend_dev_host_buffer_type(self.raw);
            });
            started.push((self.clone(), result.err().map(|exception| exception.0)));
            started.len() - 1
        });
        let failure = started[known].1.as_ref();
        failure.map_or(Ok(()), |reason| {
            Err(Error::Backend(format!("could not start {}: {reason}", self.name())))
        })
    }

    /// Whether the device can find the largest value of a row. The GPU of a virtual Mac cannot, and runs few of a
    /// model's ops too.
    #[cfg(feature = "llama")]
    pub(crate) fn runs_argmax(&self) -> bool {
        let params =
            sys::ggml_init_params { mem_size: 4096, mem_buffer: std::ptr::null_mut(), no_alloc: true };
        // SAFETY: the context has room for two tensors without data, and is freed after their last use.
        unsafe {
            let context = sys::ggml_init(params);
            let node = sys::ggml_argmax(context, sys::ggml_new_tensor_1d(context, sys::GGML_TYPE_F32, 256));
            let is_supported = sys::catch(|| sys::ggml_backend_dev_supports_op(self.raw, node));
            sys::ggml_free(context);
            is_supported == Ok(true)
        }
    }

    pub(crate) fn kind(&self) -> sys::ggml_backend_dev_type {
        // SAFETY: the device is valid.
        unsafe { sys::ggml_backend_dev_type(self.raw) }
    }

    /// What tells one card from another across backends, if the backend knows.
    #[cfg(feature = "llama")]
    pub(crate) fn bus_id(&self) -> Option<&str> {
        // SAFETY: the device is valid and owns the string, and zeros are valid properties.
        unsafe {
            let mut properties = std::mem::zeroed();
            sys::catch(|| sys::ggml_backend_dev_get_props(self.raw, &mut properties)).ok()?;
            (!properties.device_id.is_null()).then(|| text(properties.device_id))
        }
    }

    pub(crate) fn raw(&self) -> sys::ggml_backend_dev_t {
        self.raw
    }

    /// # Safety
    /// `raw` must be a device of a loaded backend.
    pub(crate) unsafe fn from_raw(raw: sys::ggml_backend_dev_t) -> Self {
        let mut device = Self { raw, lease: None };
        if device.is_remote() {
            device.lease = Lease::new(device.description());
        }
        device
    }

    /// A function that the device's backend offers by name. Loadable backends export no symbols.
    ///
    /// # Safety
    /// `F` must be that function's pointer type.
    pub(crate) unsafe fn function<F: Copy>(&self, name: &CStr) -> Option<F> {
        // SAFETY: the device is valid, and the caller vouches for `F`.
        unsafe { function(sys::ggml_backend_dev_backend_reg(self.raw), name) }
    }

    pub(crate) fn local() -> impl Iterator<Item = Self> {
        load_backends();
        // SAFETY: every index is below the count, and the registry only grows.
        let all = unsafe { (0..sys::ggml_backend_dev_count()).map(|index| sys::ggml_backend_dev_get(index)) };
        all.map(|raw| Self { raw, lease: None }).filter(|device| !device.is_remote())
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        self.raw == other.raw
    }
}

impl Eq for Device {}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.name(), self.description())
    }
}

/// Loads the backend libraries, once, unless the backends are linked in or the host has loaded them.
pub(crate) fn load_backends() {
    static LOADED: Once = Once::new();
    // SAFETY: `Once` keeps this crate's other users of the registry out, and each folder is a C string.
    LOADED.call_once(|| unsafe {
        super::log::listen_once();
        sys::ggml_time_init();
        let no_cpu = || sys::ggml_backend_dev_by_type(sys::GGML_BACKEND_DEVICE_TYPE_CPU).is_null();
        let Some(built) = sys::BACKENDS_DIR else {
            // Only an installed ggml knows where its backends are.
            if no_cpu() {
                sys::ggml_backend_load_all();
            }
            return;
        };
        // ggml's own search includes the working folder, where anyone's library might lie.
        let executable = std::env::current_exe().ok();
        for folder in executable.iter().filter_map(|path| path.parent()?.to_str()).chain([built]) {
            if no_cpu()
                && let Ok(folder) = CString::new(folder)
            {
                sys::ggml_backend_load_all_from_path(folder.as_ptr());
            }
        }
    });
}

/// # Safety
/// `registry` must be null or valid, and `F` must be the pointer type of its function `name`.
pub(super) unsafe fn function<F: Copy>(registry: sys::ggml_backend_reg_t, name: &CStr) -> Option<F> {
    const { assert!(size_of::<F>() == size_of::<*mut c_void>()) };
    if registry.is_null() {
        return None;
    }
    // SAFETY: by the caller's promise.
    unsafe {
        let address = sys::ggml_backend_reg_get_proc_address(registry, name.as_ptr());
        (!address.is_null()).then(|| std::mem::transmute_copy(&address))
    }
}

/// # Safety
/// `raw` must be a C string that lives for `'a`.
unsafe fn text<'a>(raw: *const c_char) -> &'a str {
    // SAFETY: by the caller's promise.
    let bytes = unsafe { CStr::from_ptr(raw) }.to_bytes();
    bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cpu_is_found_by_name() {
        let cpu = Device::by_name("cpu").unwrap();
        assert_eq!(cpu, Device::cpu());
        assert!(cpu.is_cpu() && !cpu.is_remote() && cpu.memory().total > 0 && cpu.runs_argmax());
    }

    #[test]
    fn an_unknown_name_lists_the_devices() {
        let message = Device::by_name("TPU7").unwrap_err().to_string();
        assert!(message.contains("TPU7") && message.contains("CPU"), "{message}");
    }
}
