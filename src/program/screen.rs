//! The public option and status of screening, which computes only part of a model's output layer.

use std::fmt;

/// Whether a llama.cpp context on the CPU computes only the logits that can win.
///
/// The context scans a 3-bit copy of the output layer for an upper bound on every logit, and computes only the logits
/// that the bounds cannot rule out. These are bit for bit what the whole layer would give. The bounds are statistical:
/// each fails with a chance of about 10⁻¹², and the drawn token can change only if a bound fails for a token that the
/// draw depends on.
///
/// The copy takes at most 3.5 bits for each weight of the layer. All contexts of a model share it, and it is freed with
/// the model. [`Context::screening`](crate::Context::screening) says whether a screen is in use.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Screen {
    /// Every logit is computed.
    #[default]
    Off,
    /// Screens where that is possible and saves time. The copy is made during decoding, once enough batches could have
    /// used it, and the screen pauses while it costs more than it saves.
    Auto,
    /// Screens every pass of up to 16 outputs whose chains allow it. The copy is made with the context. Making the
    /// context, or [changing its layout](crate::Context::set_layout), fails if the model or the layout rules out a
    /// screen.
    On,
}

impl fmt::Display for Screen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Off => "off",
            Self::Auto => "auto",
            Self::On => "on",
        })
    }
}

/// The status of a screen that is in use. [`Stats`](crate::Stats) counts the rows that it has computed.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Screening {
    /// The size of the 3-bit copy of the output layer.
    pub n_bytes: usize,
    /// The largest absolute error of an estimated logit, in standard deviations, among the logits that were also
    /// computed exactly. A bound allows for 7. If a logit turns out above its bound, that pass computes the whole
    /// layer.
    pub largest_error: f32,
}
