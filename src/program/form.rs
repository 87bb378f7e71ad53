//! The three forms in which a program can run, and the rules that choose one.

use std::fmt;

use super::{HeadParams, Need, Op, Program};
use crate::{Device, Error, Result};

/// How a chain is built into the graph. On equal logits, every form draws the same tokens.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Form {
    /// Picks a form from the device and the layout. On the local CPU that is [`Kernel`](Self::Kernel).
    ///
    /// Elsewhere it is [`Device`](Self::Device) if the device is reached over RPC, later nodes may use the drawn
    /// tokens, a sampler takes tensors, the layout is greedy, or its first sampler that sorts is a bounded top-k. All
    /// other layouts get [`Shortlist`](Self::Shortlist).
    #[default]
    Auto,
    /// Another name for [`Device`](Self::Device).
    Portable,
    /// The whole chain in stock ggml ops, on any device. Only the tokens come back.
    Device,
    /// The graph sends back at most 8,000 bytes of each row, on any device. The CPU draws from them if they are enough
    /// to prove which token wins, and otherwise reads that row's logits. This form needs no `max_top_k`, but later
    /// nodes cannot use its tokens. Log-probabilities are within 4·10⁻⁵ of the kernel's.
    Shortlist,
    /// SIMD code, on the local CPU only. The whole chain is one node, unless a sampler takes tensors.
    Kernel,
}

impl Form {
    /// Whether this choice resolves to [`Kernel`](Self::Kernel) on `device`, which does not depend on the program.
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
