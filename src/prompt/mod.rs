//! Prompts: lists of tokens in which placeholders may stand for images.

#[cfg(feature = "images")]
mod image;
mod span;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

#[cfg(feature = "images")]
pub use self::image::Image;
pub(crate) use self::span::{Placeholder, Span, SpanShape};
use crate::{Result, Token};

/// Tokens, with the images that some of them stand for. Cheap to clone.
///
/// A model reads an image as one or more *spans* of embeddings. Here and in a sequence's history, a span is a run of
/// one [placeholder](Self::is_placeholder) id, which no other span has. So prompts that start with the same tokens
/// start with the same images.
///
/// Any list of tokens converts into a prompt. One with an image comes from a `Projector`, or from a chat template.
#[derive(Clone, Default)]
pub struct Prompt {
    pub(crate) tokens: Vec<Token>,
    pub(crate) spans: Vec<Arc<Span>>,
}

impl Prompt {
    /// This prompt, followed by another.
    #[must_use]
    pub fn then(mut self, more: impl Into<Self>) -> Self {
        let more = more.into();
        self.tokens.extend(more.tokens);
        self.spans.extend(more.spans);
        self
    }

    /// The tokens, with one placeholder for each embedding of an image.
    pub fn tokens(&self) -> &[Token] {
        &self.tokens
    }

    /// Whether a token stands for a part of an image. No vocabulary has such an id.
    pub fn is_placeholder(token: Token) -> bool {
        token >= Placeholder::FIRST
    }

    /// Encodes the images now, on this thread. Otherwise each span is encoded by the first batch that needs it, which
    /// holds up that batch's other sequences, but costs nothing where a cache has the span already.
    ///
    /// # Errors
    /// If the projector cannot take an image's size, or its device fails.
    pub fn encode(&self) -> Result<()> {
        self.spans.iter().try_for_each(|span| span.embeddings().map(drop))
    }
}

impl<T: Into<Vec<Token>>> From<T> for Prompt {
    fn from(tokens: T) -> Self {
        Self { tokens: tokens.into(), spans: Vec::new() }
    }
}

impl fmt::Debug for Prompt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Prompt")
            .field("tokens", &self.tokens.len())
            .field("spans", &self.spans.len())
            .finish()
    }
}

/// `tokens` without the placeholders.
pub(crate) fn text_of(tokens: &[Token]) -> Vec<Token> {
    tokens.iter().copied().filter(|&token| !Prompt::is_placeholder(token)).collect()
}

/// The span that `token` stands for.
pub(crate) fn find_span(spans: &[Arc<Span>], token: Token) -> Option<&Span> {
    spans.iter().map(Arc::as_ref).find(|span| span.placeholder.token == token)
}

/// The span that a cut before token `index` would divide, and where it lies.
pub(crate) fn span_across<'a>(
    tokens: &[Token],
    spans: &'a [Arc<Span>],
    index: usize,
) -> Option<(&'a Span, Range<usize>)> {
    let span = find_span(spans, *tokens.get(index)?)?;
    let (token, len) = (tokens[index], span.shape().n_tokens);
    let n_before = tokens[..index].iter().rev().take_while(|&&other| other == token).count() % len;
    (n_before > 0).then(|| (span, index - n_before..index - n_before + len))
}

/// Where a batch that would hold the `wanted` tokens must end, so that it divides no span that has to be decoded whole.
///
/// Such a span is left to the next batch. But if the batch starts with it, the batch grows to hold it, provided that it
/// ends by `limit`.
pub(crate) fn end_of_batch(
    tokens: &[Token],
    spans: &[Arc<Span>],
    wanted: Range<usize>,
    limit: usize,
) -> usize {
    match span_across(tokens, spans, wanted.end).filter(|(span, _)| !span.shape().is_causal) {
        Some((_, place)) if place.start == wanted.start && place.end <= limit => place.end,
        Some((_, place)) => place.start,
        None => wanted.end,
    }
}
