//! Where and how a model's weights are loaded.

use std::ffi::{CString, c_void};
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::{fmt, ptr, thread};

use ggml_sys as sys;

use crate::{Device, Error, Result};

/// How a model is shared among several devices: llama.cpp's `--split-mode`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum SplitMode {
    /// One device, [`main_gpu`](ModelParams::main_gpu), holds everything.
    None,
    /// Each device holds some layers, and their cache.
    #[default]
    Layer,
    /// Each weight is split by rows, on backends that can do that.
    Row,
    /// Tensor parallelism. Loading fails with this, because llama.cpp runs no sampler in such a graph.
    Tensor,
}

/// How the file is read: llama.cpp's `--load-mode`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum LoadMode {
    /// Map the file if every device allows it.
    #[default]
    Auto,
    /// Read it into memory.
    Read,
    /// Map it.
    Mmap,
    /// Read it, and keep it from being swapped out.
    Mlock,
    /// Map it, and keep it from being swapped out.
    MmapMlock,
    /// Read it past the page cache, where the system allows that.
    DirectIo,
}

#[derive(Clone)]
struct ProgressCallback(Arc<dyn Fn(f32) -> bool + Send + Sync>);

impl fmt::Debug for ProgressCallback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

/// Options for [`Model::load_with`](super::Model::load_with), named as in llama.cpp.
///
/// By default every layer goes to the local GPUs, if there are any.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct ModelParams {
    devices: Option<Vec<Device>>,
    n_gpu_layers: Option<usize>,
    split_mode: SplitMode,
    main_gpu: usize,
    tensor_split: Vec<f32>,
    overrides: Vec<(String, Device)>,
    load_mode: LoadMode,
    check_tensors: bool,
    pub(super) load_mtp: bool,
    progress: Option<ProgressCallback>,
}

impl ModelParams {
    /// The devices that take layers, in order. A remote device is used only if it is named here.
    ///
    /// The CPU always takes the remaining layers, so the CPU alone, or no device, turns offloading off.
    pub fn devices(self, devices: impl IntoIterator<Item = Device>) -> Self {
        Self { devices: Some(devices.into_iter().collect()), ..self }
    }

    /// How many layers are offloaded from the CPU (`-ngl`). The output layer is offloaded first, and sampling moves
    /// with it.
    pub fn n_gpu_layers(self, n: usize) -> Self {
        Self { n_gpu_layers: Some(n), ..self }
    }

    /// How the layers are shared among the devices.
    pub fn split_mode(self, split_mode: SplitMode) -> Self {
        Self { split_mode, ..self }
    }

    /// The index of the device that [`SplitMode::None`] uses.
    pub fn main_gpu(self, main_gpu: usize) -> Self {
        Self { main_gpu, ..self }
    }

    /// Each device's share of the model, such as `[3.0, 1.0]`. By default shares follow free memory.
    pub fn tensor_split(self, shares: impl IntoIterator<Item = f32>) -> Self {
        Self { tensor_split: shares.into_iter().collect(), ..self }
    }

    /// Puts the weights whose names match the regular expression `pattern` on `device` (`-ot`).
    ///
    /// The first matching pattern wins. `device` is the CPU or one of the model's devices.
    pub fn override_tensor(mut self, pattern: impl Into<String>, device: Device) -> Self {
        self.overrides.push((pattern.into(), device));
        self
    }

    /// Whether the file is mapped, read or locked in memory.
    pub fn load_mode(self, load_mode: LoadMode) -> Self {
        Self { load_mode, ..self }
    }

    /// Whether to read every weight, and fail on one that is not a valid number. Off by default.
    pub fn check_tensors(self, check_tensors: bool) -> Self {
        Self { check_tensors, ..self }
    }

    /// Whether to load the model's multi-token-prediction layers, if it has any. Only
    /// [`ModelDrafter::mtp`](crate::generate::ModelDrafter::mtp) uses them. Off by default.
    pub fn load_mtp(self, load_mtp: bool) -> Self {
        Self { load_mtp, ..self }
    }

    /// Calls `progress` with the fraction loaded, from 0 to 1. If it returns `false`, loading fails.
    pub fn on_progress(self, progress: impl Fn(f32) -> bool + Send + Sync + 'static) -> Self {
        Self { progress: Some(ProgressCallback(Arc::new(progress))), ..self }
    }

    /// The devices that take layers, after checking every option against them.
    pub(super) fn offload_devices(&self) -> Result<Vec<Device>> {
        if self.split_mode == SplitMode::Tensor {
            let rule = "llama.cpp runs no sampler in a tensor-parallel graph; split by layer or row";
            return Err(Error::invalid("split_mode", "tensor", rule));
        }
        let mut devices = self.devices.clone().unwrap_or_else(local_gpus);
        // llama.cpp adds the CPU and its accelerators by itself.
        devices.retain(|device| !device.is_cpu() && device.kind() != sys::GGML_BACKEND_DEVICE_TYPE_ACCEL);
        if let Some(twice) = (0..devices.len()).find(|&index| devices[..index].contains(&devices[index])) {
            return Err(Error::invalid("devices", &devices[twice], "must not be named twice"));
        }
        let n = devices.len();
        // The scheduler also needs one backend for the CPU, and one for an accelerator.
        // SAFETY: no preconditions.
        let max = unsafe { sys::llama_max_devices() } - 2;
        if n > max {
            return Err(Error::invalid("devices", n, format!("must be at most {max}")));
        }
        let shares = &self.tensor_split;
        let total: f32 = shares.iter().sum();
        let positive = shares.iter().all(|&share| share >= 0.0) && total > 0.0 && total.is_finite();
        if !shares.is_empty() && (shares.len() != n || !positive) {
            let rule = format!("must be a share for each of the {n} devices, none negative and not all 0");
            return Err(Error::invalid("tensor_split", format!("{shares:?}"), rule));
        }
        if !shares.is_empty() && self.split_mode == SplitMode::None {
            let rule = "split mode none puts the whole model on main_gpu";
            return Err(Error::invalid("tensor_split", format!("{shares:?}"), rule));
        }
        if self.main_gpu >= n.max(1) {
            return Err(Error::invalid("main_gpu", self.main_gpu, format!("must index the {n} devices")));
        }
        if self.split_mode == SplitMode::None && n > 0 {
            devices = vec![devices.swap_remove(self.main_gpu)];
        }
        match self.overrides.iter().find(|(_, device)| !device.is_cpu() && !devices.contains(device)) {
            Some((_, device)) => Err(Error::invalid(
                "override_tensor",
                device,
                "must be the CPU or one of the model's devices",
            )),
            None => Ok(devices),
        }
    }

    /// Calls `load` with these options in llama.cpp's form. Returns its result, and whether the progress callback
    /// cancelled it.
    pub(super) fn with_raw<T>(
        &self,
        devices: &[Device],
        load: impl FnOnce(sys::llama_model_params) -> T,
    ) -> Result<(T, bool)> {
        let patterns = self.overrides.iter().map(|(pattern, _)| {
            CString::new(pattern.as_str())
                .map_err(|_| Error::invalid("override_tensor", pattern.escape_debug(), "must not hold NUL"))
        });
        let patterns = patterns.collect::<Result<Vec<_>>>()?;
        let overrides = patterns.iter().zip(&self.overrides).map(|(pattern, (_, device))| {
            // SAFETY: the device is valid.
            (pattern.as_ptr(), unsafe { sys::ggml_backend_dev_buffer_type(device.raw()) })
        });
        let overrides: Vec<_> = overrides
            .chain([(ptr::null(), ptr::null_mut())])
            .map(|(pattern, buft)| sys::llama_model_tensor_buft_override { pattern, buft })
            .collect();
        let mut devices: Vec<_> = devices.iter().map(Device::raw).chain([ptr::null_mut()]).collect();
        let mut shares =
            if self.split_mode == SplitMode::None { Vec::new() } else { self.tensor_split.clone() };
        // SAFETY: no preconditions.
        shares.resize(unsafe { sys::llama_max_devices() }, 0.0);
        let mut reporter = ProgressReporter { progress: self.progress.as_ref(), should_continue: Ok(true) };

        let result = load(sys::llama_model_params {
            devices: devices.as_mut_ptr(),
            tensor_buft_overrides: overrides.as_ptr(),
            n_gpu_layers: self.n_gpu_layers.and_then(|n| n.try_into().ok()).unwrap_or(-1),
            split_mode: match self.split_mode {
                SplitMode::Row => sys::LLAMA_SPLIT_MODE_ROW,
                _ => sys::LLAMA_SPLIT_MODE_LAYER,
            },
            load_mode: match self.load_mode {
                LoadMode::Auto => sys::LLAMA_LOAD_MODE_AUTO,
                LoadMode::Read => sys::LLAMA_LOAD_MODE_NONE,
                LoadMode::Mmap => sys::LLAMA_LOAD_MODE_MMAP,
                LoadMode::Mlock => sys::LLAMA_LOAD_MODE_MLOCK,
                LoadMode::MmapMlock => sys::LLAMA_LOAD_MODE_MMAP_MLOCK,
                LoadMode::DirectIo => sys::LLAMA_LOAD_MODE_DIRECT_IO,
            },
            tensor_split: shares.as_ptr(),
            progress_callback: Some(report),
            progress_callback_user_data: (&raw mut reporter).cast(),
            check_tensors: self.check_tensors,
            load_mtp: self.load_mtp,
            // SAFETY: no preconditions.
            ..unsafe { sys::llama_model_default_params() }
        });
        Ok((result, !reporter.should_continue.unwrap_or_else(|panic| panic::resume_unwind(panic))))
    }
}

/// The discrete GPUs, each once even if two backends offer it. If there are none, the first integrated GPU.
fn local_gpus() -> Vec<Device> {
    // Only Metal is asked, since asking would set a Vulkan device up, outside the lock of `Device::start`.
    let is_usable = |device: &Device| {
        let is_virtual_mac = device.name().starts_with("MTL") && !device.runs_argmax();
        if is_virtual_mac {
            tracing::warn!(
                "{device} cannot run the ops that sampling needs, and is used only if it is named"
            );
        }
        !is_virtual_mac
    };
    let all: Vec<_> = Device::local().filter(is_usable).collect();
    let of_kind = |kind| all.iter().filter(move |device| device.kind() == kind).cloned();
    let mut ids = Vec::new();
    let discrete: Vec<_> = of_kind(sys::GGML_BACKEND_DEVICE_TYPE_GPU)
        .filter(|device| {
            let id = device.bus_id().map(str::to_owned);
            let first = id.is_none() || !ids.contains(&id);
            ids.push(id);
            first
        })
        .collect();
    if discrete.is_empty() { of_kind(sys::GGML_BACKEND_DEVICE_TYPE_IGPU).take(1).collect() } else { discrete }
}

/// The data behind the progress callback that llama.cpp is given.
struct ProgressReporter<'a> {
    progress: Option<&'a ProgressCallback>,
    /// The callback's last answer, or its panic, which is resumed once llama.cpp has returned.
    should_continue: thread::Result<bool>,
}

unsafe extern "C-unwind" fn report(fraction: f32, data: *mut c_void) -> bool {
    // SAFETY: `data` is the reporter in `with_raw`, and llama.cpp calls this only while loading.
    let reporter = unsafe { &mut *data.cast::<ProgressReporter<'_>>() };
    if let (Some(ProgressCallback(progress)), Ok(true)) = (reporter.progress, &reporter.should_continue) {
        reporter.should_continue = panic::catch_unwind(AssertUnwindSafe(|| progress(fraction)));
    }
    matches!(reporter.should_continue, Ok(true))
}
