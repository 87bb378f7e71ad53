//! One backend's queue of work, which orders uploads and reads with the graphs that it runs.

use std::ptr;
use std::sync::Arc;

use ggml_sys as sys;
use parking_lot::{Mutex, MutexGuard};

use super::memory::Allocation;
use super::{Device, backend_call, rpc};
use crate::{Error, Result};

/// Takes the RPC lock only if `device` is remote, so that a local graph does not hold up other threads' contexts.
pub(super) fn lock_remote(device: &Device) -> Option<rpc::Guard> {
    device.is_remote().then(rpc::lock)
}

/// A ggml backend, with a record of the work that it has not finished.
///
/// Locks are taken in this order: the RPC lock, a buffer's lock on its owner, and then `queue`.
pub(super) struct Stream {
    pub(super) backend: sys::ggml_backend_t,
    device: Device,
    queue: Mutex<Queue>,
}

#[derive(Default)]
pub(super) struct Queue {
    /// Whether a graph may still be running. That is never so on the CPU, whose graphs run synchronously.
    busy: bool,
    /// The source and the destination of each queued upload, kept alive until it has finished.
    uploads: Vec<(Vec<u8>, Arc<Allocation>)>,
}

// SAFETY: a backend may be used from any thread, and `queue` lets in one at a time.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}

impl Stream {
    pub(super) fn new(device: &Device) -> Result<Self> {
        device.start()?;
        let _remote = lock_remote(device);
        // SAFETY: devices live as long as the process.
        let backend = backend_call(|| unsafe { sys::ggml_backend_dev_init(device.raw(), ptr::null()) })?;
        if backend.is_null() {
            return Err(Error::Backend(format!("could not start {}", device.name())));
        }
        Ok(Self { backend, device: device.clone(), queue: Mutex::default() })
    }

    /// Calls `launch`, which starts a graph on this backend.
    pub(super) fn launch<T>(&self, launch: impl FnOnce() -> T) -> Result<T> {
        let mut queue = self.queue.lock();
        queue.busy = !self.device.is_cpu();
        backend_call(launch)
    }

    /// Queues an upload behind running work, or calls `write_now` if there is none. The caller has checked the range.
    pub(super) fn write(
        &self,
        to: &Arc<Allocation>,
        offset: usize,
        bytes: &[u8],
        write_now: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let mut queue = self.queue.lock();
        if !queue.busy {
            return write_now();
        }
        let copy = bytes.to_vec();
        let data = copy.as_ptr();
        queue.uploads.push((copy, to.clone()));
        // SAFETY: the tensor is on this backend's device, and both ends stay alive until `wait`.
        backend_call(|| unsafe {
            sys::ggml_backend_tensor_set_async(self.backend, to.tensor, data.cast(), offset, bytes.len())
        })
    }

    /// Waits for all work. No more starts while the guard lives.
    pub(super) fn wait(&self) -> Result<MutexGuard<'_, Queue>> {
        let mut queue = self.queue.lock();
        if queue.busy {
            // SAFETY: the backend is live, and the lock is held.
            backend_call(|| unsafe { sys::ggml_backend_synchronize(self.backend) })?;
            queue.busy = false;
            queue.uploads.clear();
        }
        Ok(queue)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let _remote = lock_remote(&self.device);
        // If the device cannot finish its work, the backend and the queued uploads may still be in use, so both are
        // leaked.
        if self.wait().is_err() {
            return std::mem::forget(std::mem::take(self.queue.get_mut()));
        }
        // SAFETY: the backend is idle, and its scheduler was freed first.
        unsafe { sys::ggml_backend_free(self.backend) }
    }
}
