//! A given token's log-probability and rank, in stock ops. Both forms that run on a GPU use these nodes.

use super::reduce;
use super::rows::{DeviceRows, if_gone, is_alive};
use crate::graph::{Buffer, Index, Tensor, View};
use crate::program::inputs::Staging;
use crate::program::{HeadParams, SCORE_WIDTH};
use crate::{Device, Result};

/// Builds each row's score, of [`SCORE_WIDTH`] values. `raw` is the model's logits, and `tokens` is a column of ids.
pub(super) fn score<'g>(raw: &mut DeviceRows<'g>, tokens: View<'g>) -> Tensor<'g> {
    let logits = raw.settled();
    logits.graph().scope("score", || {
        let own = logits.gather(tokens.trusted_index(logits.width()));
        let logprob = raw.gaps_of(own) - reduce::sum(raw.gaps().exp()).ln() + if_gone(own);
        let rank = reduce::sum((logits - own).step()) + is_alive(raw.best().copy());
        logprob.concat(rank)
    })
}

/// The buffers for scoring in the shortlist form, which has neither headers nor a token table on the device.
pub(crate) struct Scorer {
    n_tokens: usize,
    tokens: Buffer,
    pub scores: Buffer,
}

impl Scorer {
    pub(crate) fn new(device: &Device, params: &HeadParams) -> Result<Self> {
        Ok(Self {
            n_tokens: params.n_tokens,
            tokens: Buffer::new(device, "scored", [1, params.n_rows_max])?,
            scores: Buffer::new(device, "scores", [SCORE_WIDTH, params.n_rows_max])?,
        })
    }

    pub(crate) fn n_bytes(&self) -> usize {
        self.tokens.n_bytes() + self.scores.n_bytes()
    }

    /// Uploads each row's token to score. Returns the bytes written.
    pub(crate) fn upload(&self, staging: &Staging) -> Result<usize> {
        let tokens: Vec<_> = staging.rows().map(|row| row.scored().unwrap_or(0) as f32).collect();
        self.tokens.write(0, &tokens)?;
        Ok(size_of_val(&tokens[..]))
    }

    /// Adds the nodes. `rows` gives each row of logits its row of inputs and results.
    pub(crate) fn attach<'g>(&self, logits: Tensor<'g>, rows: Option<Index<'g>>) {
        let graph = logits.graph();
        let tokens = graph.load_rows(&self.tokens, 0, self.tokens.shape(), logits.n_rows(), rows);
        graph.store_at(&self.scores, rows, score(&mut DeviceRows::new(logits, self.n_tokens), tokens.into()));
    }
}
