//! The sizes of a head, and what it costs.

use crate::{Form, Token};

/// The most output rows in a batch. Vulkan's running sum is unsafe beyond it.
pub(crate) const MAX_ROWS: usize = 512;

/// The sizes that a [`Head`](crate::Head) is built for.
#[derive(Debug, Clone)]
#[must_use]
pub struct HeadParams {
    /// The number of logits in a row, including any padding after the tokens.
    pub(crate) width: usize,
    pub(crate) n_tokens: usize,
    pub(crate) n_rows_max: usize,
    pub(crate) n_ctx: usize,
    pub(crate) form: Form,
    pub(crate) allow_cpu_fallback: bool,
    pub(crate) suppressed: Vec<Token>,
    /// The number of steps whose results the tables can hold at once.
    pub(crate) n_steps: usize,
    /// Whether graphs pass indices that map each row of logits to its row of inputs.
    pub(crate) indexed: bool,
    pub(crate) uses_drawn_tokens: bool,
}

impl HeadParams {
    /// Sizes for up to `n_rows_max` rows (at most 512) of `n_logits` logits (at most 2²⁰).
    pub fn new(n_logits: usize, n_rows_max: usize) -> Self {
        Self {
            width: n_logits,
            n_tokens: n_logits,
            n_rows_max,
            n_ctx: usize::MAX,
            form: Form::Auto,
            allow_cpu_fallback: false,
            suppressed: Vec::new(),
            n_steps: 1,
            indexed: false,
            uses_drawn_tokens: true,
        }
    }

    /// Says that only the first `n` logits are tokens. The rest is padding, and is never drawn.
    pub fn n_vocab(self, n: usize) -> Self {
        Self { n_tokens: n, ..self }
    }

    /// Sets the length of the longest history, which bounds the memory that penalties need.
    pub fn n_ctx(self, n_ctx: usize) -> Self {
        Self { n_ctx, ..self }
    }

    /// Sets the form in which the chain is built.
    pub fn form(self, form: Form) -> Self {
        Self { form, ..self }
    }

    /// Whether later nodes may use the drawn tokens. Default: yes. If none does, [`Form::Auto`] may pick
    /// [`Form::Shortlist`].
    pub fn uses_drawn_tokens(self, uses: bool) -> Self {
        Self { uses_drawn_tokens: uses, ..self }
    }

    /// See [`ContextParams::allow_cpu_fallback`](crate::ContextParams::allow_cpu_fallback).
    pub fn allow_cpu_fallback(self, allow: bool) -> Self {
        Self { allow_cpu_fallback: allow, ..self }
    }

    /// Tokens that are banned in every row, before the chain.
    pub fn suppressed(self, tokens: impl IntoIterator<Item = impl std::borrow::Borrow<Token>>) -> Self {
        Self { suppressed: tokens.into_iter().map(|token| *token.borrow()).collect(), ..self }
    }

    /// Prepares for graphs that pass `rows` to [`Subgraph::attach_raw`](crate::Subgraph::attach_raw).
    pub fn indexed(self) -> Self {
        Self { indexed: true, ..self }
    }
}

/// What a layout costs in a step with the most rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cost {
    /// The form that was built, which is never [`Form::Auto`] or [`Form::Portable`].
    pub form: Form,
    /// Nodes in the graph, views included.
    pub n_nodes: usize,
    /// Nodes that are not views. A GPU launches a kernel for each.
    pub n_launches: usize,
    /// Nodes that read or write as many values as there are logits.
    pub n_wide_passes: usize,
    /// Device memory for intermediate tensors, inputs and results, beyond the logits themselves.
    /// The kernel also uses up to three rows of logits on the host for each busy thread. The shortlist
    /// form has one such thread, and a fourth row for the logits that it reads.
    pub device_bytes: usize,
}
