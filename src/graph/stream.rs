//! One backend's queue of work, which orders uploads and reads with the graphs that it runs.

use std::ptr;
use std::sync::Arc;

use ggml_sys as sys;
use parking_lot::{Mutex, MutexGuard};

use super::memory::Allocation;
use super::{Device, backend_call, rpc};
use crate::{Error, Result};

/// The RPC lock, if `device` needs it. A local graph must not hold up other threads' contexts.
pub(super) fn lock_remote(device: &Device) -> Option<rpc::Guard> {
    device.is_remote().then(rpc::lock)
}

/// Locks are taken in the order: RPC, a buffer's owner, the queue.
pub(super) struct Stream {
    pub(super) backend: sys::ggml_backend_t,
    device: Device,
    queue: Mutex<Queue>,
}

#[derive(Default)]
pub(super) struct Queue {
    busy: bool,
    /// What queued uploads read from and write to.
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

    /// Queues an upload of a checked range behind running work, or calls `now` if there is none.
    pub(super) fn write(
        &self,
        to: &Arc<Allocation>,
        offset: usize,
        bytes: &[u8],
        now: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let mut queue = self.queue.lock();
        if !queue.busy {
            return now();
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
        // A device that cannot finish its work is leaked, with what that work refers to.
        if self.wait().is_err() {
            return std::mem::forget(std::mem::take(self.queue.get_mut()));
        }
        // SAFETY: the backend is idle, and its scheduler was freed first.
        unsafe { sys::ggml_backend_free(self.backend) }
    }
}
