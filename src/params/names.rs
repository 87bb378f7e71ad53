//! The names of the samplers that a request can list in an order of its own.

use std::fmt;
use std::str::FromStr;

use serde::{Serialize, Serializer};

use crate::{Error, Result};

/// A sampler in [`SamplingParams::samplers`](super::SamplingParams::samplers). It parses from llama.cpp's names.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SamplerName {
    /// `penalties`: repetition, presence and frequency.
    Penalties,
    /// `dry`.
    Dry,
    /// `top_n_sigma`.
    TopNSigma,
    /// `top_k`.
    TopK,
    /// `typ_p`.
    Typical,
    /// `top_p`.
    TopP,
    /// `min_p`.
    MinP,
    /// `xtc`.
    Xtc,
    /// `temperature`, which may be dynamic.
    Temperature,
    /// `adaptive_p`. It draws the token, so it comes last wherever it is listed.
    AdaptiveP,
}

impl SamplerName {
    pub(super) const ALL: [Self; 10] = {
        use SamplerName::*;
        [Penalties, Dry, TopNSigma, TopK, Typical, TopP, MinP, Xtc, Temperature, AdaptiveP]
    };

    /// The sampler's letter in llama.cpp, and its names there, with the usual name first.
    fn spellings(self) -> (char, &'static [&'static str]) {
        match self {
            Self::Penalties => ('e', &["penalties"]),
            Self::Dry => ('d', &["dry"]),
            Self::TopNSigma => ('s', &["top_n_sigma"]),
            Self::TopK => ('k', &["top_k"]),
            Self::Typical => ('y', &["typ_p", "typ", "typical", "typical_p"]),
            Self::TopP => ('p', &["top_p", "nucleus"]),
            Self::MinP => ('m', &["min_p"]),
            Self::Xtc => ('x', &["xtc"]),
            Self::Temperature => ('t', &["temperature", "temp"]),
            Self::AdaptiveP => ('a', &["adaptive_p"]),
        }
    }

    /// The fields of [`SamplingParams`](super::SamplingParams) that configure the sampler.
    pub(super) fn fields(self) -> &'static [&'static str] {
        match self {
            Self::Penalties => {
                &["repetition_penalty", "presence_penalty", "frequency_penalty", "repeat_last_n"]
            }
            Self::Dry => &[
                "dry_multiplier",
                "dry_base",
                "dry_allowed_length",
                "dry_penalty_last_n",
                "dry_sequence_breakers",
            ],
            Self::TopNSigma => &["top_n_sigma"],
            Self::TopK => &["top_k"],
            Self::Typical => &["typical_p"],
            Self::TopP => &["top_p"],
            Self::MinP => &["min_p"],
            Self::Xtc => &["xtc_probability", "xtc_threshold"],
            Self::Temperature => &["temperature", "dynatemp_range", "dynatemp_exponent"],
            Self::AdaptiveP => &["adaptive_target", "adaptive_decay"],
        }
    }

    /// Reads names with `;` or `,` between them, as in `top_k;temperature`, or llama.cpp's letters, as in `kt`.
    ///
    /// # Errors
    /// [`Error::Invalid`] for a name that is not known.
    pub fn parse_list(text: &str) -> Result<Vec<Self>> {
        let names = text.split([';', ',']).map(str::trim).filter(|name| !name.is_empty());
        names.map(str::parse).collect::<Result<_>>().or_else(|error| {
            let by_letter = |letter| Self::ALL.into_iter().find(|name| name.spellings().0 == letter);
            text.chars().map(by_letter).collect::<Option<_>>().ok_or(error)
        })
    }
}

impl FromStr for SamplerName {
    type Err = Error;

    /// Case, `-` and `_` make no difference.
    fn from_str(text: &str) -> Result<Self> {
        let matches_text =
            |name: &&str| name.replace('_', "").eq_ignore_ascii_case(&text.replace(['_', '-'], ""));
        Self::ALL.into_iter().find(|name| name.spellings().1.iter().any(matches_text)).ok_or_else(|| {
            let known = Self::ALL.map(|name| name.to_string()).join(", ");
            Error::invalid("samplers", text, format_args!("the samplers are {known}"))
        })
    }
}

impl fmt::Display for SamplerName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.spellings().1[0])
    }
}

impl Serialize for SamplerName {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
