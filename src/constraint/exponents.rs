//! Keeps the exponents in generated JSON to two digits.
//!
//! JSON and llguidance allow `1e999`, which no double holds and which `serde_json` refuses. No schema
//! keyword can say that, so a small automaton runs beside the grammar.

use std::sync::OnceLock;

use crate::{Token, Vocabulary};

/// Where valid JSON text has got to.
#[derive(Debug, Clone, Copy, Default)]
pub(super) enum Place {
    #[default]
    Between,
    InString,
    Escape,
    Mantissa,
    Exponent0,
    Exponent1,
    Exponent2,
}

impl Place {
    /// The place after `bytes`, unless they make an exponent too long.
    pub(super) fn after(self, bytes: &[u8]) -> Option<Self> {
        bytes.iter().try_fold(self, |place, byte| match (place, byte) {
            (Self::InString, b'"') => Some(Self::Between),
            (Self::InString, b'\\') => Some(Self::Escape),
            (Self::InString | Self::Escape, _) | (_, b'"') => Some(Self::InString),
            (Self::Mantissa, b'e' | b'E') | (Self::Exponent0, b'+' | b'-') => Some(Self::Exponent0),
            (Self::Exponent0, b'0'..=b'9') => Some(Self::Exponent1),
            (Self::Exponent1, b'0'..=b'9') => Some(Self::Exponent2),
            (Self::Exponent2, b'0'..=b'9') => None,
            (_, b'0'..=b'9') => Some(Self::Mantissa),
            _ => Some(Self::Between),
        })
    }
}

/// The tokens that would make an exponent too long, for each [`Place`] of one vocabulary.
#[derive(Default)]
pub(super) struct Overlong([OnceLock<Vec<Token>>; 7]);

impl Overlong {
    pub(super) fn at(&self, place: Place, vocabulary: &Vocabulary) -> &[Token] {
        self.0[place as usize].get_or_init(|| {
            let overlong =
                vocabulary.iter().filter(|&(token, ..)| place.after(vocabulary.text_bytes(token)).is_none());
            overlong.map(|(token, ..)| token).collect()
        })
    }
}
