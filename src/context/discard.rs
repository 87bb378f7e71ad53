//! Taking tokens out of the middle of a sequence, to make room for more.

use std::ops::Range;

use super::Context;
use crate::{Error, Result};

impl Context {
    /// Takes `range` out of a sequence's history and the model's memory, and moves the later tokens to close the gap.
    /// This is llama.cpp's context shift. It costs a few decoding steps, and the graph is reserved again.
    ///
    /// The sequence's samplers and its constraint go on as if the tokens were still there, so its noise does not
    /// repeat. The memory of the later tokens still reflects the discarded ones, so [`begin`](Self::begin) reuses
    /// nothing after the gap.
    ///
    /// # Errors
    /// If the range is not within the history, or divides an image. [`Error::Unmovable`] if the model's memory cannot
    /// do this. [`Error::CacheFull`] if other sequences share the later tokens, and a copy of this one might not fit.
    /// [`Error::Interrupted`] if the device fails, which leaves the sequence empty.
    pub fn discard(&mut self, seq: usize, range: Range<usize>) -> Result<()> {
        let history = self.history(seq)?;
        let invalid = |rule: &str| Err(Error::invalid("tokens to discard", format_args!("{range:?}"), rule));
        if history.get(range.clone()).is_none() {
            return invalid(&format!("must lie within the sequence's {} tokens", history.len()));
        } else if range.is_empty() {
            return Ok(());
        } else if self.sequences[seq].transcript.divides_span(&range) {
            return invalid("must hold all of an image's span, or none of it");
        }
        self.engine.check_discard(history.len() - range.end)?;

        // Forked sequences share cells of the cache, and a cell has only one position. So cells that another sequence
        // may share must be copied before they move, and the copy needs room.
        let others = self.histories.iter().enumerate().filter(|&(other, _)| other != seq);
        let is_shared = self.limits.can_branch
            && history
                .get(..=range.end)
                .is_some_and(|start| others.clone().any(|(_, other)| other.starts_with(start)));
        if is_shared && self.histories.iter().map(Vec::len).sum::<usize>() - range.len() > self.limits.n_ctx {
            return Err(Error::CacheFull);
        }

        self.stats.reserves += 1;
        if let Err(error) = self.engine.discard(seq, range.clone(), is_shared) {
            self.clear(seq)?;
            return Err(Error::Interrupted { shortened: vec![seq], source: Box::new(error) });
        }
        self.sequences[seq].transcript.discard(&self.histories[seq], range.clone());
        self.histories[seq].drain(range);
        Ok(())
    }

    /// Discards the older half of the tokens after the first `n_keep`. An end of that range which is inside an image
    /// moves to the image's end. Returns how many tokens were discarded.
    pub(crate) fn discard_half(&mut self, seq: usize, n_keep: usize) -> Result<usize> {
        let (len, transcript) = (self.history(seq)?.len(), &self.sequences[seq].transcript);
        let start = transcript.after_span(n_keep).min(len);
        let end = transcript.after_span(start + (len - start).div_ceil(2)).min(len);
        self.discard(seq, start..end).map(|()| end - start)
    }
}
