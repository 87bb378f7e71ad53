//! Maps between a sequence's history, its text and its positions.
//!
//! The history is what the model's memory holds. Samplers and constraints see the *text*, which leaves out the
//! placeholders of images, and still has the tokens that were discarded from the memory. For most sequences the two
//! are the same, and a token's position is its index.

use std::ops::Range;
use std::sync::Arc;

use crate::engine::Place;
use crate::prompt::{Placeholder, text_of};
use crate::{Error, Prompt, Result, Token};

/// Where a sequence has images and discarded tokens. Its methods take indices and lengths in the history.
#[derive(Clone, Default)]
pub(super) struct Transcript {
    /// The text. It is valid only while there are spans or gaps, since otherwise the history is the text.
    text: Vec<Token>,
    /// The spans of images, in order. The history may so far hold only part of the last one.
    pub spans: Vec<PlacedSpan>,
    /// The places where tokens were discarded, in order.
    pub gaps: Vec<Gap>,
}

/// A span, with the index in the history at which it starts.
#[derive(Clone)]
pub(super) struct PlacedSpan {
    pub start: usize,
    pub placeholder: Arc<Placeholder>,
}

impl PlacedSpan {
    fn end(&self) -> usize {
        self.start + self.placeholder.shape.n_tokens
    }
}

/// A place where `n_tokens` tokens of the text were discarded, just before token `index` of the history.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Gap {
    pub index: usize,
    pub n_tokens: usize,
}

impl Transcript {
    /// Whether the history, the text and the positions all coincide.
    pub(super) fn is_plain(&self) -> bool {
        self.spans.is_empty() && self.gaps.is_empty()
    }

    pub(super) fn text<'a>(&'a self, history: &'a [Token]) -> &'a [Token] {
        if self.is_plain() { history } else { &self.text }
    }

    /// The length of the text of the first `len` tokens of the history.
    pub(super) fn text_len(&self, len: usize) -> usize {
        let n_placeholders: usize =
            self.spans.iter().map(|span| span.end().min(len).saturating_sub(span.start)).sum();
        let n_discarded: usize =
            self.gaps.iter().filter(|gap| gap.index <= len).map(|gap| gap.n_tokens).sum();
        len - n_placeholders + n_discarded
    }

    /// The span that a cut before token `index` would divide.
    fn across(&self, index: usize) -> Option<&PlacedSpan> {
        self.spans.iter().rfind(|span| span.start < index).filter(|span| index < span.end())
    }

    /// The longest history of at most `len` tokens that the memory can be cut back to.
    pub(super) fn cut(&self, len: usize) -> usize {
        self.across(len).filter(|span| !span.placeholder.shape.can_be_cut()).map_or(len, |span| span.start)
    }

    /// The position of token `index`.
    pub(super) fn position(&self, index: usize) -> usize {
        // Under M-RoPE a span takes fewer positions than tokens, and all its tokens have the position of its first.
        let saved = |span: &PlacedSpan| match span.placeholder.shape {
            shape if span.end() <= index => shape.n_tokens - shape.n_positions(),
            shape if shape.n_columns.is_some() => index.saturating_sub(span.start),
            _ => 0,
        };
        index - self.spans.iter().map(saved).sum::<usize>()
    }

    /// One more than the last position of a history of `len` tokens.
    pub(super) fn end(&self, len: usize) -> usize {
        len.checked_sub(1).map_or(0, |last| self.position(last) + 1)
    }

    /// Notes a token that is about to be added to `history`, with its placeholder if it is one.
    pub(super) fn push(
        &mut self,
        history: &[Token],
        token: Token,
        placeholder: Option<&Arc<Placeholder>>,
    ) -> Result<Place> {
        let index = history.len();
        let row = match (self.across(index), placeholder) {
            (Some(span), _) if span.placeholder.token == token => index - span.start,
            (Some(span), _) => {
                let rule = format_args!("an image has {} more tokens to come before it", span.end() - index);
                return Err(Error::invalid("token", token, rule));
            }
            (None, Some(placeholder)) => {
                self.keep_text(history);
                self.spans.push(PlacedSpan { start: index, placeholder: placeholder.clone() });
                0
            }
            (None, None) => {
                self.text.extend((!self.is_plain()).then_some(token));
                0
            }
        };
        Ok(Place { index, position: self.position(index), row })
    }

    pub(super) fn truncate(&mut self, len: usize) {
        self.text.truncate(self.text_len(len));
        self.spans.retain(|span| span.start < len);
        self.gaps.retain(|gap| gap.index <= len);
    }

    /// The transcript of `history` as if nothing had ever been discarded. The history must have no token after its
    /// first gap.
    pub(super) fn without_gaps(self, history: &[Token]) -> Self {
        let text = if self.spans.is_empty() { Vec::new() } else { text_of(history) };
        Self { text, spans: self.spans, gaps: Vec::new() }
    }

    /// Whether discarding `range` would leave part of a span.
    pub(super) fn divides_span(&self, range: &Range<usize>) -> bool {
        self.across(range.start).or(self.across(range.end)).is_some()
    }

    /// The first index from `index` on that is not inside a span.
    pub(super) fn after_span(&self, index: usize) -> usize {
        self.across(index).map_or(index, PlacedSpan::end)
    }

    /// Notes that `range`, which divides no span, is about to be taken out of `history`.
    pub(super) fn discard(&mut self, history: &[Token], range: Range<usize>) {
        self.keep_text(history);
        let moved =
            |index: usize| if index <= range.start { index } else { index.max(range.end) - range.len() };
        self.spans.retain(|span| !range.contains(&span.start));
        self.spans.iter_mut().for_each(|span| span.start = moved(span.start));
        self.gaps.iter_mut().for_each(|gap| gap.index = moved(gap.index));
        let n_tokens = history[range.clone()].iter().filter(|&&token| !Prompt::is_placeholder(token)).count();
        match self.gaps.iter_mut().find(|gap| gap.index == range.start) {
            Some(gap) => gap.n_tokens += n_tokens,
            None => {
                let place = self.gaps.partition_point(|gap| gap.index < range.start);
                self.gaps.insert(place, Gap { index: range.start, n_tokens });
            }
        }
    }

    /// Rebuilds a transcript and its history of `len` tokens from saved parts. `None` if the parts contradict each
    /// other.
    pub(super) fn assemble(
        text: Vec<Token>,
        spans: Vec<PlacedSpan>,
        gaps: Vec<Gap>,
        len: usize,
    ) -> Option<(Self, Vec<Token>)> {
        let (mut history, mut rest) = (Vec::new(), &text[..]);
        let (mut next_spans, mut next_gaps) = (spans.iter().peekable(), gaps.iter().peekable());
        loop {
            while let Some(gap) = next_gaps.next_if(|gap| gap.index == history.len()) {
                rest = rest.get(gap.n_tokens..)?;
            }
            if history.len() == len {
                break;
            }
            match next_spans.next_if(|span| span.start == history.len()) {
                Some(span) => history.resize(span.end().min(len), span.placeholder.token),
                None => history.push(*rest.split_off_first()?),
            }
        }
        let is_whole = rest.is_empty() && next_spans.next().is_none() && next_gaps.next().is_none();
        is_whole.then_some((Self { text, spans, gaps }, history))
    }

    /// Starts to keep the text apart from the history. It must be called before the first span or gap is added.
    fn keep_text(&mut self, history: &[Token]) {
        if self.is_plain() {
            history.clone_into(&mut self.text);
        }
    }
}
