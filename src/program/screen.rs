//! Whether a context screens its output layer.

use std::fmt;

/// Whether a llama.cpp context on the CPU computes only the logits that can win.
///
/// It scans a 3-bit copy of the output layer for a bound on every logit, and computes exactly those that the
/// bounds cannot rule out. They have the bits that the whole layer would give them. The bounds are statistical:
/// each fails with a chance of about 10⁻¹², and a token can change only if the bound of one that mattered does.
///
/// The copy takes at most 3.5 bits for each weight of the layer. All contexts of a model share it, and it is freed
/// with the model. [`Context::screening`](crate::Context::screening) tells how it goes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Screen {
    /// Every logit is computed.
    #[default]
    Off,
    /// Where it can be used and pays. The copy is made in the middle of decoding, once enough batches have wanted
    /// it, and the screen pauses while it costs more than it saves.
    Auto,
    /// In every pass of up to 16 outputs whose chains allow it. The copy is made with the context. Making the
    /// context, or [changing its layout](crate::Context::set_layout), fails if that rules out a screen.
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

/// A screen that is in use. [`Stats`](crate::Stats) counts the rows that it has computed.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Screening {
    /// The size of the copy.
    pub n_bytes: usize,
    /// The largest error of an estimate either way, among all logits that were then computed, in standard
    /// deviations. A bound allows for 7, and a pass in which a logit is seen above its bound takes the whole layer.
    pub largest_error: f32,
}
