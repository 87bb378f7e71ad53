//! Spans: runs of embeddings that a model reads in place of tokens, and the ids that stand for them.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock, Weak};

use blake3::Hash;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{Result, Token};

/// The placeholders that are in use anywhere in the process.
static IN_USE: Mutex<BTreeMap<Token, Registration>> = Mutex::new(BTreeMap::new());

/// A placeholder that is in use.
///
/// The digest and the shape are copied here so that they can be compared without upgrading `placeholder`. The upgraded
/// `Arc` might be the last, and dropping it while [`IN_USE`] is locked would deadlock.
struct Registration {
    digest: Hash,
    shape: SpanShape,
    placeholder: Weak<Placeholder>,
}

/// How a span lies in a sequence. The names of these fields are part of the format of saved sequences.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct SpanShape {
    pub n_tokens: usize,
    /// With M-RoPE the embeddings form a grid this wide, and all have the same position in time.
    pub n_columns: Option<usize>,
    /// Whether each embedding attends only to earlier ones. If not, the whole span must be decoded in one pass.
    pub is_causal: bool,
}

impl SpanShape {
    /// How far the span moves the position of what follows it.
    pub(crate) fn n_positions(self) -> usize {
        self.n_columns.map_or(self.n_tokens, |n_columns| n_columns.max(self.n_tokens.div_ceil(n_columns)))
    }

    /// Whether a cache can be truncated in the middle of the span.
    pub(crate) fn can_be_cut(self) -> bool {
        self.is_causal && self.n_columns.is_none()
    }
}

/// The id that stands for a span's embeddings. No other span gets the id while a prompt or a sequence holds this value.
pub(crate) struct Placeholder {
    pub token: Token,
    /// A hash of everything that determines the embeddings.
    pub digest: Hash,
    pub shape: SpanShape,
}

impl Placeholder {
    /// The lowest id of a placeholder. Every vocabulary's ids are below it.
    pub(crate) const FIRST: Token = 1 << 31;

    /// The placeholder that is in use for this digest and shape, or else a new one. Its id comes from the digest, or is
    /// the next free id after that.
    pub(crate) fn of(digest: Hash, shape: SpanShape) -> Arc<Self> {
        let mut token =
            Token::from_le_bytes(*digest.as_bytes().first_chunk().expect("a digest has 32 bytes"));
        let mut in_use = IN_USE.lock();
        loop {
            token |= Self::FIRST;
            let Some(other) = in_use.get(&token) else {
                let placeholder = Arc::new(Self { token, digest, shape });
                in_use
                    .insert(token, Registration { digest, shape, placeholder: Arc::downgrade(&placeholder) });
                return placeholder;
            };
            if (other.digest, other.shape) == (digest, shape)
                && let Some(placeholder) = other.placeholder.upgrade()
            {
                return placeholder;
            }
            token = token.wrapping_add(1);
        }
    }
}

impl Drop for Placeholder {
    fn drop(&mut self) {
        IN_USE.lock().remove(&self.token);
    }
}

type Encode = Box<dyn FnMut() -> Result<Vec<f32>> + Send>;

/// A span, whose embeddings are computed when they are first needed.
#[cfg_attr(not(feature = "images"), allow(dead_code))]
pub(crate) struct Span {
    pub placeholder: Arc<Placeholder>,
    /// The loaded model that the embeddings are for.
    pub model_id: u64,
    /// Computes the embeddings. It holds the image, so it is dropped once it has succeeded.
    encode: Mutex<Option<Encode>>,
    embeddings: OnceLock<Vec<f32>>,
}

// A panic during encoding leaves the span unchanged.
impl std::panic::UnwindSafe for Span {}
impl std::panic::RefUnwindSafe for Span {}

impl std::fmt::Debug for Span {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Span").field(&self.placeholder.token).field(&self.shape()).finish()
    }
}

impl Span {
    #[cfg(feature = "images")]
    pub(crate) fn new(placeholder: Arc<Placeholder>, model_id: u64, encode: Encode) -> Self {
        Self { placeholder, model_id, encode: Mutex::new(Some(encode)), embeddings: OnceLock::new() }
    }

    pub(crate) fn shape(&self) -> SpanShape {
        self.placeholder.shape
    }

    #[cfg(feature = "images")]
    pub(crate) fn is_encoded(&self) -> bool {
        self.embeddings.get().is_some()
    }

    /// The embeddings, one row for each token. The first call computes them.
    pub(crate) fn embeddings(&self) -> Result<&[f32]> {
        let mut encode = self.encode.lock();
        let encoded = encode.as_mut().map(|encode| encode()).transpose()?;
        *encode = None;
        Ok(self.embeddings.get_or_init(|| encoded.expect("the first call has encoded them")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn digests_that_start_alike_get_different_ids() {
        let shape = SpanShape { n_tokens: 1, n_columns: None, is_causal: true };
        let digest = |last| Hash::from_bytes(std::array::from_fn(|i| if i < 31 { 0xff } else { last }));
        let [first, second, again] = [0, 1, 1].map(|last| Placeholder::of(digest(last), shape));
        assert_eq!(
            [first.token, second.token, again.token],
            [Token::MAX, Placeholder::FIRST, Placeholder::FIRST]
        );
        drop(first);
        assert_eq!(Placeholder::of(digest(2), shape).token, Token::MAX);
    }
}
