//! Handles the keywords that cannot be enforced, and limits the work that one schema may take.

use std::collections::HashSet;
use std::fmt;

use super::document::{Document, PartId};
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

/// For a keyword that can usually be enforced, the likely reason why it was not, in parentheses for a message. For any
/// other keyword this is empty.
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

/// What happens to a keyword that cannot be enforced.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Strictness {
    /// The schema is refused.
    Strict,
    /// The keyword is left out, and listed as a [`Relaxation`].
    Lenient,
}

/// The most work that one schema may take. A unit is about the work of visiting one subschema.
const MAX_WORK: usize = 4_000_000;

/// The relaxed keywords of one schema, and the work that it has taken so far.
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

    /// Records that `keyword` of `part` is not enforced. In strict mode that is an error.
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
        let mut holders = parts.iter().filter(|&&part| document.part(part).has_keyword(keyword));
        holders.try_for_each(|&part| self.relax(document, part, keyword))
    }

    /// Counts `work`, and refuses the schema at `part` once the total is over the limit. A short schema can combine its
    /// options in exponentially many ways.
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

/// An error that points to `part`.
pub(super) fn refusal(document: &Document<'_>, part: PartId, message: impl Into<String>) -> GrammarError {
    GrammarError::Schema { pointer: document.pointer(part), message: message.into() }
}
