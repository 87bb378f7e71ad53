//! Keeping a sequence on disk.

mod file;

use std::path::Path;

use self::file::{Header, SavedDraw, SavedGap, SavedModel, SavedSpan};
use super::sequence::{Sequence, StatefulDraw};
use super::transcript::{Gap, PlacedSpan, Transcript};
use super::{Checkpoint, Context};
use crate::engine::{AdapterNames, Identity, MAX_TOKENS};
use crate::prompt::Placeholder;
use crate::samplers::require_tokens;
use crate::{Error, LoadError, Result, Token};

impl Context {
    /// Writes a sequence to a file: the model's memory, the history, and what stateful samplers have learned. `pending`
    /// are tokens to keep with it, such as the one that was drawn last and is not in the history yet.
    ///
    /// The file appears whole or not at all, in place of any that was there. It holds no chain and no constraint.
    ///
    /// # Errors
    /// [`Error::Io`], and [`Error::Unsupported`] if the model cannot save a sequence.
    pub fn save(&mut self, seq: usize, pending: &[Token], path: impl AsRef<Path>) -> Result<()> {
        require_tokens("pending token", pending.iter().copied(), self.limits.n_vocab)?;
        let Identity { name, fingerprint, settings } = self.engine.identity()?;
        let Checkpoint { memory, history, sequence, .. } = self.checkpoint(seq)?;
        let Sequence { prompt_len, draws, transcript, adapters, .. } = sequence;
        let adapters = if history.is_empty() { &self.adapters.names } else { &adapters };
        let span = |PlacedSpan { start, placeholder }: &PlacedSpan| SavedSpan {
            start: *start,
            digest: placeholder.digest.to_string(),
            shape: placeholder.shape,
        };
        let draw = |StatefulDraw { position, token, sampler, state }| SavedDraw {
            position,
            token,
            sampler: sampler.into_owned(),
            state: state.map(f64::to_bits),
        };
        let header = Header {
            model: SavedModel { name, fingerprint },
            adapters: adapters.0.to_vec(),
            settings,
            n_tokens: history.len(),
            text: transcript.text(&history).to_vec(),
            n_prompt: prompt_len,
            pending: pending.to_vec(),
            spans: transcript.spans.iter().map(span).collect(),
            gaps: transcript
                .gaps
                .iter()
                .map(|&Gap { index, n_tokens }| SavedGap { index, n_tokens })
                .collect(),
            draws: draws.into_iter().map(draw).collect(),
        };
        file::write(path.as_ref(), &header, &memory)
    }

    /// Replaces a sequence with the one that [`save`](Self::save) wrote to a file, and returns its pending tokens.
    ///
    /// For the sequence to go on as it would have, give it the same chain again, and a new constraint of the same
    /// grammar. The constraint catches up with the saved output by itself.
    ///
    /// # Errors
    /// [`Error::Io`]. [`Error::Load`] if the file is damaged or newer, or was saved with another model, other
    /// [adapters](Self::set_adapters) or other settings. [`Error::CacheFull`] if other sequences leave no room, which
    /// leaves this one empty.
    pub fn load(&mut self, seq: usize, path: impl AsRef<Path>) -> Result<Vec<Token>> {
        let (path, wanted) = (path.as_ref(), &self.adapters.names);
        self.check_seq(seq)?;
        let (checkpoint, pending) = self.read_saved(path)?;
        if checkpoint.sequence.adapters != *wanted {
            let source = mismatch("adapters", &checkpoint.sequence.adapters, wanted);
            return Err(Error::Load { path: path.into(), source });
        }
        self.restore(seq, &checkpoint).map(|()| pending)
    }

    /// Reads a saved sequence and its pending tokens. It is checked against the model, but not against the adapters.
    pub(crate) fn read_saved(&self, path: &Path) -> Result<(Checkpoint, Vec<Token>)> {
        let (mut header, memory) = file::read(path)?;
        let refused = |source| Error::Load { path: path.into(), source };
        check_origin(&header, &self.engine.identity()?).map_err(refused)?;
        let (n_tokens, n_ctx) = (header.n_tokens, self.limits.n_ctx);
        if n_tokens > n_ctx {
            return Err(refused(LoadError::TooLong { n_tokens, n_ctx }));
        }
        let is_known =
            header.text.iter().chain(&header.pending).all(|&token| (token as usize) < self.limits.n_vocab);
        let pending = std::mem::take(&mut header.pending);
        let (sequence, history) =
            sequence_of(header).filter(|_| is_known).ok_or_else(|| refused(LoadError::Damaged))?;
        Ok((Checkpoint { context: self.id, memory, history, sequence }, pending))
    }
}

fn mismatch(what: &str, saved: impl ToString, found: impl ToString) -> LoadError {
    LoadError::Mismatch { what: what.to_owned(), saved: saved.to_string(), found: found.to_string() }
}

/// Checks that a file was saved with the same model and settings as `ours`.
fn check_origin(Header { model, settings, .. }: &Header, ours: &Identity) -> Result<(), LoadError> {
    if model.fingerprint != ours.fingerprint {
        let describe = |name, fingerprint| format!("{name} ({fingerprint:.8})");
        return Err(mismatch(
            "model",
            describe(&model.name, &model.fingerprint),
            describe(&ours.name, &ours.fingerprint),
        ));
    }
    for name in settings.keys().chain(ours.settings.keys()) {
        let [saved, found] =
            [settings, &ours.settings].map(|all| all.get(name).map_or("the default", String::as_str));
        if saved != found {
            return Err(mismatch(name, saved, found));
        }
    }
    Ok(())
}

/// Rebuilds a sequence and its history. `None` if the header contradicts itself.
fn sequence_of(header: Header) -> Option<(Sequence, Vec<Token>)> {
    let span = |SavedSpan { start, digest, shape }| {
        let is_sound = (1..MAX_TOKENS).contains(&shape.n_tokens)
            && shape.n_columns.is_none_or(|n| (1..=shape.n_tokens).contains(&n));
        Some(PlacedSpan {
            start,
            placeholder: Placeholder::of(digest.parse().ok().filter(|_| is_sound)?, shape),
        })
    };
    let draw = |SavedDraw { position, token, sampler, state }| StatefulDraw {
        position,
        token,
        sampler: sampler.into(),
        state: state.map(f64::from_bits),
    };
    let spans = header.spans.into_iter().map(span).collect::<Option<_>>()?;
    let gaps = header.gaps.into_iter().map(|SavedGap { index, n_tokens }| Gap { index, n_tokens }).collect();
    let prompt_len = Some(header.n_prompt).filter(|&n| n <= header.text.len())?;
    let (transcript, history) = Transcript::assemble(header.text, spans, gaps, header.n_tokens)?;
    let (draws, adapters) =
        (header.draws.into_iter().map(draw).collect(), AdapterNames(header.adapters.into()));
    Some((Sequence { prompt_len, draws, transcript, adapters, chain: None, constraint: None }, history))
}
