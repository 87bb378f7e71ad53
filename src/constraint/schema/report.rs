//! What becomes of a keyword that cannot be enforced: an error, or an entry in a list.

use std::collections::HashSet;
use std::fmt;

use super::document::{Document, Meaning, Part, PartId};
use super::formats::Format;
use crate::constraint::GrammarError;

/// A keyword that a lenient grammar does not enforce, or not in full. Validate the output against it.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Relaxation {
    /// The keyword.
    pub keyword: String,
    /// The JSON pointer of the schema that holds it.
    pub pointer: String,
}

impl fmt::Display for Relaxation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { keyword, pointer } = self;
        write!(f, "the schema keyword `{keyword}` at #{pointer} is not enforced{}", cause(keyword))
    }
}

/// Why a keyword that is enforced elsewhere may not be, in parentheses.
pub(in crate::constraint) fn cause(keyword: &str) -> String {
    let cause = match keyword {
        "oneOf" => "a value may match several of its options",
        "format" => &format!("the known formats are {}", Format::names()),
        "pattern" | "patternProperties" => {
            "it has a look-around, a word boundary, a back-reference or a mistake, or is too intricate"
        }
        "minLength" | "maxLength" => "it is too large, or too costly together with the pattern",
        "multipleOf" => "it has too many digits, or leaves too many remainders",
        "minProperties" => "a name that the schema does not list could come twice",
        "$ref" => "it names another document",
        _ => return String::new(),
    };
    format!(" ({cause})")
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Strictness {
    Strict,
    Lenient,
}

/// The effort that one schema may take, in units of about one subschema.
const MAX_WORK: usize = 4_000_000;

pub(super) struct Report {
    strictness: Strictness,
    pub relaxations: Vec<Relaxation>,
    seen: HashSet<(PartId, String)>,
    work: usize,
}

impl Report {
    pub(super) fn new(strictness: Strictness) -> Self {
        Self { strictness, relaxations: Vec::new(), seen: HashSet::new(), work: 0 }
    }

    /// Asks for leave to relax a keyword of `part`.
    pub(super) fn relax(
        &mut self,
        document: &Document<'_>,
        part: PartId,
        keyword: &str,
    ) -> Result<(), GrammarError> {
        if !self.seen.insert((part, keyword.to_owned())) {
            return Ok(());
        }
        let (keyword, pointer) = (keyword.to_owned(), document.pointer(part));
        if self.strictness == Strictness::Strict {
            return Err(GrammarError::Keyword { keyword, pointer });
        }
        self.spend(document, part, pointer.len() / 8)?;
        self.relaxations.push(Relaxation { keyword, pointer });
        Ok(())
    }

    /// As [`relax`](Self::relax), for each of `parts` that has the keyword.
    pub(super) fn relax_all(
        &mut self,
        document: &Document<'_>,
        parts: &[PartId],
        keyword: &str,
    ) -> Result<(), GrammarError> {
        let has_it = |part: &Part<'_>| part.meaning == Meaning::Schema && part.value.get(keyword).is_some();
        let mut holders = parts.iter().filter(|&&part| has_it(document.part(part)));
        holders.try_for_each(|&part| self.relax(document, part, keyword))
    }

    /// Counts effort, since a short schema can combine its options in countless ways.
    pub(super) fn spend(
        &mut self,
        document: &Document<'_>,
        part: PartId,
        work: usize,
    ) -> Result<(), GrammarError> {
        self.work += work;
        if self.work <= MAX_WORK {
            return Ok(());
        }
        Err(refusal(document, part, "the schema is too complex: its parts combine in too many ways"))
    }
}

pub(super) fn refusal(document: &Document<'_>, part: PartId, message: impl Into<String>) -> GrammarError {
    GrammarError::Schema { pointer: document.pointer(part), message: message.into() }
}
