//! A `pattern` or a `format`, as the set of whole strings that it allows.

use std::cell::{OnceCell, RefCell};
use std::hash::{Hash, Hasher};

use llguidance::derivre::{Regex, RegexAst, RegexBuilder};
use regex_syntax::hir::{
    Capture, Class, ClassUnicode, ClassUnicodeRange, Dot, Hir, HirKind, Look, Repetition,
};

use super::count::Count;
use super::ecma;
use crate::constraint::{optionals, repeats};

/// The longest pattern, in bytes, once its classes are written out.
const MAX_BYTES: usize = 1 << 18;
/// The most Unicode classes in a pattern. Each can take kilobytes to write out.
const MAX_CLASSES: usize = 1000;

/// An expression over characters that has no anchors or other assertions, and matches whole strings.
pub(super) struct Pattern {
    hir: Hir,
    source: String,
    /// False if the pattern had to be loosened, so that it allows more strings than the schema does.
    pub is_exact: bool,
    /// The automaton for [`matches`](Self::matches), which is built on first use.
    automaton: OnceCell<RefCell<Regex>>,
}

impl Pattern {
    /// Reads a schema's pattern as the set of strings that contain a match for it. Returns `None` if it cannot be read
    /// or is too large. Its size is added to `n_bytes`.
    pub(super) fn search(pattern: &str, n_bytes: &mut usize) -> Option<Self> {
        let ecma::TranslatedPattern { pattern, is_exact } = ecma::translate(pattern);
        let n_classes = pattern.matches(r"\p").chain(pattern.matches(r"\P")).count();
        if pattern.len() > MAX_BYTES || n_classes > MAX_CLASSES {
            return None;
        }
        let hir = regex_syntax::parse(&repeats::disambiguate(&pattern)).ok()?;
        let anything = repeat(Hir::dot(Dot::AnyChar), 0, None);
        let pad = |anchored| if anchored { Hir::empty() } else { anything.clone() };
        let mut budget = MAX_BYTES;
        let alternatives = split_by_anchors(&hir, &mut budget)?.into_iter();
        let options = alternatives
            .map(|Anchored { at_start, body, at_end }| Hir::concat(vec![pad(at_start), body, pad(at_end)]));
        let pattern = Self { is_exact, ..Self::new(Hir::alternation(options.collect())) };
        *n_bytes += pattern.n_bytes();
        let mut builder = RegexBuilder::new();
        let compiles = pattern.n_bytes() <= MAX_BYTES && builder.mk(&pattern.ast()).is_ok();
        // The limit is stricter than a whole grammar's, which holds a pattern several times over once it is joined to
        // its quotes.
        (compiles && optionals::n_pairs(builder.exprset()) <= optionals::MAX_PAIRS / 8).then_some(pattern)
    }

    fn new(hir: Hir) -> Self {
        Self { source: hir.to_string(), hir, is_exact: true, automaton: OnceCell::new() }
    }

    /// The size of the pattern's text, with its classes written out.
    pub(super) fn n_bytes(&self) -> usize {
        self.source.len()
    }

    pub(super) fn hir(&self) -> &Hir {
        &self.hir
    }

    pub(super) fn ast(&self) -> RegexAst {
        RegexAst::Regex(self.source.clone())
    }

    pub(super) fn matches(&self, text: &str) -> bool {
        let compile = || RefCell::new(Regex::new(&self.source).expect("it compiled when it was read"));
        self.automaton.get_or_init(compile).borrow_mut().is_match(text)
    }

    /// Bounds on the number of characters in a match.
    pub(super) fn length(&self) -> Count {
        length(&self.hir)
    }

    /// Restricts the pattern to the `allowed` lengths, by changing the counts of a repetition. That is possible only if
    /// a single repetition decides the length, as in `#[a-z]+`.
    pub(super) fn fitted(&self, allowed: Count) -> Option<Self> {
        let mut parts = match self.hir.kind() {
            HirKind::Concat(parts) => parts.clone(),
            _ => vec![self.hir.clone()],
        };
        // The number of characters that a part matches, if that is always the same.
        let width = |hir: &Hir| {
            Some(length(hir)).filter(|length| length.max == Some(length.min)).map(|length| length.min)
        };
        let at = parts.iter().position(|part| width(part).is_none())?;
        let HirKind::Repetition(Repetition { min, max, sub, .. }) = parts.remove(at).into_kind() else {
            return None;
        };
        let fixed = parts.iter().try_fold(0usize, |sum, part| sum.checked_add(width(part)?))?;
        let (left, each) = (allowed.after(fixed)?, width(&sub).filter(|&each| each > 0)?);
        let times = Count { min: left.min.div_ceil(each), max: left.max.map(|max| max / each) };
        let times = times.and(Count::from_repetition(min, max));
        let fitted = if times.is_empty() {
            Hir::fail()
        } else {
            repeat(*sub, times.min as u32, times.max.map(|max| max as u32))
        };
        parts.insert(at, fitted);
        Some(Self::new(Hir::concat(parts)))
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.source == other.source
    }
}

impl Eq for Pattern {}

impl Hash for Pattern {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.source.hash(state);
    }
}

/// The characters of a class. A class of bytes holds only ASCII, since the parser insists on UTF-8.
pub(super) fn characters(class: &Class) -> ClassUnicode {
    match class {
        Class::Unicode(class) => class.clone(),
        Class::Bytes(class) => ClassUnicode::new(
            class.iter().map(|range| ClassUnicodeRange::new(range.start().into(), range.end().into())),
        ),
    }
}

fn repeat(sub: Hir, min: u32, max: Option<u32>) -> Hir {
    // Without a group, `(a+)?` would be printed as `a+?`, which needs an `a`.
    let sub = match sub.kind() {
        HirKind::Repetition(_) => Hir::capture(Capture { index: 1, name: None, sub: Box::new(sub) }),
        _ => sub,
    };
    Hir::repetition(Repetition { min, max, greedy: true, sub: Box::new(sub) })
}

/// Bounds on the number of characters that `hir` matches.
fn length(hir: &Hir) -> Count {
    let lengths = || hir.kind().subs().iter().map(length);
    let both =
        |a: Count, b: Count, min: fn(usize, usize) -> usize, max: fn(usize, usize) -> Option<usize>| Count {
            min: min(a.min, b.min),
            max: a.max.zip(b.max).and_then(|(a, b)| max(a, b)),
        };
    let length = match hir.kind() {
        HirKind::Empty | HirKind::Look(_) => None,
        HirKind::Literal(literal) => {
            Some(Count::exactly(String::from_utf8_lossy(&literal.0).chars().count()))
        }
        HirKind::Class(_) => Some(Count::exactly(1)),
        HirKind::Repetition(Repetition { min, max, sub, .. }) => {
            let times = Count::from_repetition(*min, *max);
            Some(both(length(sub), times, usize::saturating_mul, usize::checked_mul))
        }
        HirKind::Capture(_) | HirKind::Concat(_) => {
            lengths().reduce(|a, b| both(a, b, usize::saturating_add, usize::checked_add))
        }
        HirKind::Alternation(_) => lengths().reduce(|a, b| both(a, b, usize::min, |a, b| Some(a.max(b)))),
    };
    length.unwrap_or(Count::exactly(0))
}

/// An expression without anchors, and whether its match must lie at the start or at the end of the string.
#[derive(Clone)]
struct Anchored {
    at_start: bool,
    body: Hir,
    at_end: bool,
}

impl Anchored {
    fn unanchored(body: Hir) -> Self {
        Self { at_start: false, body, at_end: false }
    }

    /// This expression followed by `next`. Whatever comes before a `^` or after a `$` must match the empty string, and
    /// the result is `None` if it cannot.
    fn then(&self, next: &Self) -> Option<Self> {
        let part = |body: &Hir, must_be_empty: bool| match must_be_empty {
            true => (body.properties().minimum_len() == Some(0)).then(Hir::empty),
            false => Some(body.clone()),
        };
        let body = Hir::concat(vec![part(&self.body, next.at_start)?, part(&next.body, self.at_end)?]);
        Some(Self { at_start: self.at_start || next.at_start, body, at_end: self.at_end || next.at_end })
    }
}

/// Moves the anchors out of `hir`, by splitting it into at most one alternative for each combination of `^` and `$`.
///
/// Returns `None` for any other assertion, an anchor inside a repetition, or a count that Lark cannot state. Each
/// anchor makes copies of the expression, so it is also `None` once their nodes have used up `budget`.
fn split_by_anchors(hir: &Hir, budget: &mut usize) -> Option<Vec<Anchored>> {
    let empty = Anchored::unanchored(Hir::empty());
    let all = match hir.kind() {
        HirKind::Empty | HirKind::Literal(_) | HirKind::Class(_) => vec![Anchored::unanchored(hir.clone())],
        HirKind::Look(Look::Start) => vec![Anchored { at_start: true, ..empty }],
        HirKind::Look(Look::End) => vec![Anchored { at_end: true, ..empty }],
        HirKind::Look(_) => return None,
        HirKind::Capture(capture) => split_by_anchors(&capture.sub, budget)?,
        HirKind::Repetition(Repetition { min, max, sub, .. }) => {
            match split_by_anchors(sub, budget)?.as_slice() {
                _ if max.unwrap_or(*min) as usize > Count::LIMIT => return None,
                [Anchored { at_start: false, body, at_end: false }] => {
                    vec![Anchored::unanchored(repeat(body.clone(), *min, *max))]
                }
                anchored if *max == Some(1) => {
                    anchored.iter().cloned().chain((*min == 0).then_some(empty)).collect()
                }
                _ => return None,
            }
        }
        HirKind::Alternation(options) => split_each(options, budget)?,
        HirKind::Concat(parts) => {
            let is_unanchored = |part: &Hir| part.properties().look_set().is_empty();
            let mut so_far = vec![empty];
            for run in parts.chunk_by(|a, b| is_unanchored(a) && is_unanchored(b)) {
                let mut nexts = split_each(run, budget)?;
                if run.len() > 1 {
                    // No part of a longer run has an anchor, so each gave exactly one alternative.
                    let body = Hir::concat(nexts.into_iter().map(|next| next.body).collect());
                    nexts = vec![Anchored::unanchored(body)];
                }
                so_far = merged(
                    so_far
                        .iter()
                        .flat_map(|first| nexts.iter().filter_map(|next| first.then(next)))
                        .collect(),
                );
                if !is_unanchored(&run[0]) {
                    *budget =
                        budget.checked_sub(so_far.iter().map(|alternative| size(&alternative.body)).sum())?;
                }
            }
            so_far
        }
    };
    Some(merged(all))
}

/// The alternatives of all `hirs`, in order.
fn split_each(hirs: &[Hir], budget: &mut usize) -> Option<Vec<Anchored>> {
    let alternatives = hirs.iter().map(|hir| split_by_anchors(hir, budget));
    Some(alternatives.collect::<Option<Vec<_>>>()?.concat())
}

/// Joins the alternatives that have the same anchors.
fn merged(mut alternatives: Vec<Anchored>) -> Vec<Anchored> {
    alternatives.sort_by_key(|alternative| (alternative.at_start, alternative.at_end));
    let alike = alternatives.chunk_by(|a, b| (a.at_start, a.at_end) == (b.at_start, b.at_end));
    let merge = |alike: &[Anchored]| {
        let body = Hir::alternation(alike.iter().map(|alternative| alternative.body.clone()).collect());
        Anchored { at_start: alike[0].at_start, body, at_end: alike[0].at_end }
    };
    alike.map(merge).collect()
}

/// The number of nodes in `hir`.
fn size(hir: &Hir) -> usize {
    1 + hir.kind().subs().iter().map(size).sum::<usize>()
}
