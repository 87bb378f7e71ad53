//! Tensors that outlive a graph: constant [`Weights`], and [`Buffer`]s that the host and graphs both change.

use std::fmt;
use std::ptr::{self, NonNull};
use std::sync::{Arc, Weak};

use ggml_sys as sys;
use parking_lot::Mutex;

use super::builder::{new_context, set_name};
use super::stream::{Stream, lock_remote};
use super::{Device, backend_call, rpc};
use crate::{Error, Result};

/// One tensor in a device buffer of its own.
pub(super) struct Allocation {
    context: NonNull<sys::ggml_context>,
    buffer: sys::ggml_backend_buffer_t,
    pub(super) tensor: *mut sys::ggml_tensor,
    pub(super) device: Device,
}

// SAFETY: the ggml structs are never changed after `new`. `Weights` never writes the data, and
// `Buffer` reaches it only under its locks.
unsafe impl Send for Allocation {}
// SAFETY: as above.
unsafe impl Sync for Allocation {}

impl Allocation {
    /// A zeroed `[width, n_rows]` tensor. `width` is a whole number of the type's blocks.
    fn new(device: &Device, name: &str, kind: sys::ggml_type, [width, n_rows]: [usize; 2]) -> Result<Self> {
        if !width.checked_mul(n_rows).is_some_and(|n| (1..1 << 36).contains(&n)) {
            return Err(Error::invalid(
                name,
                format_args!("[{width}, {n_rows}]"),
                "must hold 1 to 2^36 values",
            ));
        }
        device.start()?;
        // ggml writes a name into a leaf that has none, which would race with graphs on other threads that share it.
        let name = if name.is_empty() || name.starts_with('\0') { "unnamed" } else { name };
        let _remote = lock_remote(device);
        // SAFETY: the context has room for exactly the one tensor, whose size was checked.
        let mut allocation = unsafe {
            let context = new_context(sys::ggml_tensor_overhead());
            let tensor = sys::ggml_new_tensor_2d(context, kind, width as i64, n_rows as i64);
            set_name(tensor, "", name);
            let context = NonNull::new(context).expect("ggml_init returns a context");
            Self { context, buffer: ptr::null_mut(), tensor, device: device.clone() }
        };
        // SAFETY: the context and the device are live, and a null buffer is not cleared.
        allocation.buffer = backend_call(|| unsafe {
            let buffer_type = sys::ggml_backend_dev_buffer_type(device.raw());
            let buffer =
                sys::ggml_backend_alloc_ctx_tensors_from_buft(allocation.context.as_ptr(), buffer_type);
            if !buffer.is_null() {
                sys::ggml_backend_buffer_clear(buffer, 0);
            }
            buffer
        })?;
        if allocation.buffer.is_null() {
            return Err(Error::OutOfMemory { device: device.name().to_string(), what: name.to_owned() });
        }
        Ok(allocation)
    }

    pub(super) fn shape(&self) -> [usize; 2] {
        // SAFETY: the tensor lives as long as `self`.
        let ne = unsafe { (*self.tensor).ne };
        [ne[0] as usize, ne[1] as usize]
    }

    pub(super) fn kind(&self) -> sys::ggml_type {
        // SAFETY: the tensor lives as long as `self`.
        unsafe { (*self.tensor).type_ }
    }

    fn n_bytes(&self) -> usize {
        // SAFETY: the tensor lives as long as `self`.
        unsafe { sys::ggml_nbytes(self.tensor) }
    }

    /// Writes `bytes` at the byte `offset`. The caller must have checked the range, and must keep other threads and
    /// running graphs away from the data.
    fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: as the caller promises.
        backend_call(|| unsafe {
            sys::ggml_backend_tensor_set(self.tensor, bytes.as_ptr().cast(), offset, bytes.len())
        })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let _remote = lock_remote(&self.device);
        // SAFETY: every graph that refers to the tensor holds an `Arc` of this allocation.
        unsafe {
            sys::ggml_backend_buffer_free(self.buffer);
            sys::ggml_free(self.context.as_ptr());
        }
        rpc::forget_graphs([&self.device]);
    }
}

/// A matrix on a device that never changes: F32, or what a [`Gguf`](super::Gguf) holds. Cheap to
/// clone, and any number of contexts can share it.
#[derive(Clone)]
pub struct Weights(pub(super) Arc<Allocation>);

impl Weights {
    /// A matrix of rows that are `width` long.
    ///
    /// # Errors
    /// If `values` is not a whole number of rows, or the device has no room.
    pub fn new(device: &Device, name: &str, width: usize, values: &[f32]) -> Result<Self> {
        let n_rows = values.len().checked_div(width).unwrap_or(0);
        Self::from_bytes(device, name, sys::GGML_TYPE_F32, [width, n_rows], bytemuck::cast_slice(values))
    }

    /// A matrix of any of ggml's types. `shape[0]` must be a whole number of the type's blocks.
    pub(super) fn from_bytes(
        device: &Device,
        name: &str,
        kind: sys::ggml_type,
        shape: [usize; 2],
        bytes: &[u8],
    ) -> Result<Self> {
        let allocation = Allocation::new(device, name, kind, shape)?;
        if bytes.len() != allocation.n_bytes() {
            let rule = format_args!("{shape:?} takes {} bytes", allocation.n_bytes());
            return Err(Error::invalid(name, format_args!("{} bytes", bytes.len()), rule));
        }
        let _remote = lock_remote(device);
        allocation.write(0, bytes)?;
        Ok(Self(Arc::new(allocation)))
    }

    /// The length of a row, and the number of rows.
    pub fn shape(&self) -> [usize; 2] {
        self.0.shape()
    }

    pub(crate) fn n_bytes(&self) -> usize {
        self.0.n_bytes()
    }
}

/// An F32 matrix on a device that the host and graphs both read and write: an input, an output or
/// a state. It starts as zeros, and belongs to the first context whose graph uses it.
///
/// Reads and writes take effect in order with that context's steps, queued ones too.
pub struct Buffer {
    pub(super) allocation: Arc<Allocation>,
    /// The stream of the context that the buffer belongs to. It orders the host's reads and writes.
    stream: Mutex<Weak<Stream>>,
}

impl Buffer {
    /// A zeroed matrix of `[width, n_rows]`.
    ///
    /// # Errors
    /// If it is empty, or the device has no room.
    pub fn new(device: &Device, name: &str, shape: [usize; 2]) -> Result<Self> {
        Self::of_type(device, name, sys::GGML_TYPE_F32, shape)
    }

    pub(super) fn of_type(
        device: &Device,
        name: &str,
        kind: sys::ggml_type,
        shape: [usize; 2],
    ) -> Result<Self> {
        Ok(Self {
            allocation: Arc::new(Allocation::new(device, name, kind, shape)?),
            stream: Mutex::default(),
        })
    }

    /// The length of a row, and the number of rows.
    pub fn shape(&self) -> [usize; 2] {
        self.allocation.shape()
    }

    pub(crate) fn n_bytes(&self) -> usize {
        self.allocation.n_bytes()
    }

    /// Overwrites the values from `offset` on.
    ///
    /// # Errors
    /// If the range is out of bounds, or the device fails.
    pub fn write(&self, offset: usize, values: &[f32]) -> Result<()> {
        self.write_bytes(self.byte_offset(offset, values.len())?, bytemuck::cast_slice(values))
    }

    pub(super) fn write_bytes(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        assert!(offset + bytes.len() <= self.n_bytes(), "a write beyond the buffer");
        if bytes.is_empty() {
            return Ok(());
        }
        let _remote = lock_remote(&self.allocation.device);
        let stream = self.stream.lock();
        match stream.upgrade() {
            Some(stream) => {
                stream.write(&self.allocation, offset, bytes, || self.allocation.write(offset, bytes))
            }
            None => self.allocation.write(offset, bytes),
        }
    }

    /// Waits for queued steps, and fills `values` from `offset` on.
    ///
    /// # Errors
    /// If the range is out of bounds, or the device fails.
    pub fn read(&self, offset: usize, values: &mut [f32]) -> Result<()> {
        let offset = self.byte_offset(offset, values.len())?;
        let _remote = lock_remote(&self.allocation.device);
        let owner = self.stream.lock();
        let stream = owner.upgrade();
        let _idle = stream.as_ref().map(|stream| stream.wait()).transpose()?;
        // SAFETY: the range was checked, and the locks keep writers away.
        backend_call(|| unsafe {
            sys::ggml_backend_tensor_get(
                self.allocation.tensor,
                values.as_mut_ptr().cast(),
                offset,
                size_of_val(values),
            );
        })
    }

    /// Makes `stream` the buffer's owner. Returns `false` if another stream that is still alive owns it.
    pub(super) fn bind(&self, stream: &Arc<Stream>) -> bool {
        let mut owner = self.stream.lock();
        if owner.strong_count() == 0 {
            *owner = Arc::downgrade(stream);
        }
        owner.as_ptr() == Arc::as_ptr(stream)
    }

    /// `offset` in bytes, after a check that `len` values from there lie inside the buffer.
    fn byte_offset(&self, offset: usize, len: usize) -> Result<usize> {
        let capacity = self.allocation.n_bytes() / size_of::<f32>();
        if offset.checked_add(len).is_some_and(|end| end <= capacity) {
            return Ok(offset * size_of::<f32>());
        }
        let range = format_args!("{len} values at {offset}");
        Err(Error::invalid("buffer range", range, format_args!("the buffer holds {capacity} values")))
    }
}

impl fmt::Debug for Weights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Weights{:?}", self.shape())
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer{:?}", self.shape())
    }
}
