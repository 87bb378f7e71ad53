//! The forms of a program, and the choice among them.

use std::fmt;

use super::{HeadParams, Need, Op, Program};
use crate::{Device, Error, Result};

/// Which nodes a chain is built from. On equal logits, every form draws the same tokens.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Form {
    /// [`Kernel`](Self::Kernel) on the local CPU. [`Device`](Self::Device) over RPC, where the graph
    /// needs the tokens, with a sampler that takes tensors, and for greedy and narrow layouts.
    /// [`Shortlist`](Self::Shortlist) for all other layouts on a local GPU.
    #[default]
    Auto,
    /// Another name for [`Device`](Self::Device).
    Portable,
    /// The whole chain in stock ggml ops, on any device. Only the tokens come back.
    Device,
    /// The graph sends back at most 8,000 bytes of each row, on any device, and the CPU proves the token
    /// from them, or else reads that one row. It needs no `max_top_k`, but no node can use its tokens.
    /// Log-probabilities are within 4·10⁻⁵ of the kernel's.
    Shortlist,
    /// SIMD code, on the local CPU only. The whole chain is one node, unless a sampler takes tensors.
    Kernel,
}

impl Form {
    /// Whether this is the kernel on `device`, whatever the program.
    pub(crate) fn is_kernel_on(self, device: &Device) -> bool {
        self == Self::Kernel || self == Self::Auto && device.is_cpu()
    }

    /// The form to build: `Kernel`, `Device` or `Shortlist`. The rules look only at the layout and the kind
    /// of device, so the choice never depends on a timing.
    pub(crate) fn choose(device: &Device, program: &Program, params: &HeadParams) -> Result<Self> {
        let takes_tensors = program.ops.contains(&Op::Tensors);
        match params.form {
            Self::Kernel if !device.is_cpu() => Err(Error::invalid(
                "form",
                Self::Kernel,
                format_args!("runs on the local CPU, not on {device}"),
            )),
            Self::Shortlist if takes_tensors => {
                let rule = "a sampler in the layout takes tensors, which only the other forms have";
                Err(Error::invalid("form", Self::Shortlist, rule))
            }
            form if form.is_kernel_on(device) => Ok(Self::Kernel),
            Self::Auto => {
                let is_narrow =
                    program.ops.iter().find(|op| op.sorts()).is_some_and(|op| op.window().is_some());
                let is_greedy =
                    !program.has_noise() && program.ops.iter().all(|op| op.need() == Need::Nothing);
                let needs_device = device.is_remote() || params.uses_drawn_tokens || takes_tensors;
                Ok(if needs_device || is_narrow || is_greedy { Self::Device } else { Self::Shortlist })
            }
            Self::Portable => Ok(Self::Device),
            form @ (Self::Device | Self::Shortlist | Self::Kernel) => Ok(form),
        }
    }
}

impl fmt::Display for Form {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Portable | Self::Device => "device",
            Self::Shortlist => "shortlist",
            Self::Kernel => "kernel",
        })
    }
}
