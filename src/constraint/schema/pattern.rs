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
    /// False if it allows more than the schema's does.
    pub is_exact: bool,
    automaton: OnceCell<RefCell<Regex>>,
}

impl Pattern {
    /// The strings in which `pattern` finds a match. `None` if it cannot be read. Adds its size to `n_bytes`.
    pub(super) fn search(pattern: &str, n_bytes: &mut usize) -> Option<Self> {
        let ecma::Translation { pattern, is_exact } = ecma::translate(pattern);
        let n_classes = pattern.matches(r"\p").chain(pattern.matches(r"\P")).count();
        if pattern.len() > MAX_BYTES || n_classes > MAX_CLASSES {
            return None;
        }
        let hir = regex_syntax::parse(&repeats::disambiguate(&pattern)).ok()?;
        let anything = repeat(Hir::dot(Dot::AnyChar), 0, None);
        let pad = |anchored| if anchored { Hir::empty() } else { anything.clone() };
        let mut budget = MAX_BYTES;
        let readings = readings(&hir, &mut budget)?.into_iter();
        let options =
            readings.map(|Reading { start, body, end }| Hir::concat(vec![pad(start), body, pad(end)]));
        let pattern = Self { is_exact, ..Self::new(Hir::alternation(options.collect())) };
        *n_bytes += pattern.n_bytes();
        let mut builder = RegexBuilder::new();
        let compiles = pattern.n_bytes() <= MAX_BYTES && builder.mk(&pattern.ast()).is_ok();
        // The grammar holds a pattern several times over, as it is joined to its quotes.
        (compiles && optionals::n_pairs(builder.exprset()) <= optionals::MAX_PAIRS / 8).then_some(pattern)
    }

    fn new(hir: Hir) -> Self {
        Self { source: hir.to_string(), hir, is_exact: true, automaton: OnceCell::new() }
    }

    /// Its size, with its classes written out.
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

    /// Bounds on the characters in a match.
    pub(super) fn length(&self) -> Count {
        length(&self.hir)
    }

    /// The matches of an allowed length, if one repetition decides the length, as in `#[a-z]+`.
    pub(super) fn fitted(&self, allowed: Count) -> Option<Self> {
        let mut parts = match self.hir.kind() {
            HirKind::Concat(parts) => parts.clone(),
            _ => vec![self.hir.clone()],
        };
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
        let times = times.and(Count { min: min as usize, max: max.map(|max| max as usize) });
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

/// The characters of a class. One of bytes holds only ASCII, since the parser insists on UTF-8.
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
            let times = Count { min: *min as usize, max: max.map(|max| max as usize) };
            Some(both(length(sub), times, usize::saturating_mul, usize::checked_mul))
        }
        HirKind::Capture(_) | HirKind::Concat(_) => {
            lengths().reduce(|a, b| both(a, b, usize::saturating_add, usize::checked_add))
        }
        HirKind::Alternation(_) => lengths().reduce(|a, b| both(a, b, usize::min, |a, b| Some(a.max(b)))),
    };
    length.unwrap_or(Count::exactly(0))
}

/// One way for an expression to match: as `body`, and at the start or the end of the string if it must.
#[derive(Clone)]
struct Reading {
    start: bool,
    body: Hir,
    end: bool,
}

impl Reading {
    fn free(body: Hir) -> Self {
        Self { start: false, body, end: false }
    }

    /// This and then `next`. Whatever comes before a `^` or after a `$` must match nothing.
    fn then(&self, next: &Self) -> Option<Self> {
        let part = |body: &Hir, must_be_empty: bool| match must_be_empty {
            true => (body.properties().minimum_len() == Some(0)).then(Hir::empty),
            false => Some(body.clone()),
        };
        let body = Hir::concat(vec![part(&self.body, next.start)?, part(&next.body, self.end)?]);
        Some(Self { start: self.start || next.start, body, end: self.end || next.end })
    }
}

/// At most one reading for each pair of anchors. `None` for other assertions, anchors that repeat, counts
/// that Lark cannot state, and anchors so many that the copies they make use up `budget`.
fn readings(hir: &Hir, budget: &mut usize) -> Option<Vec<Reading>> {
    let empty = Reading::free(Hir::empty());
    let all = match hir.kind() {
        HirKind::Empty | HirKind::Literal(_) | HirKind::Class(_) => vec![Reading::free(hir.clone())],
        HirKind::Look(Look::Start) => vec![Reading { start: true, ..empty }],
        HirKind::Look(Look::End) => vec![Reading { end: true, ..empty }],
        HirKind::Look(_) => return None,
        HirKind::Capture(capture) => readings(&capture.sub, budget)?,
        HirKind::Repetition(Repetition { min, max, sub, .. }) => match readings(sub, budget)?.as_slice() {
            _ if max.unwrap_or(*min) as usize > Count::LIMIT => return None,
            [Reading { start: false, body, end: false }] => {
                vec![Reading::free(repeat(body.clone(), *min, *max))]
            }
            anchored if *max == Some(1) => {
                anchored.iter().cloned().chain((*min == 0).then_some(empty)).collect()
            }
            _ => return None,
        },
        HirKind::Alternation(options) => {
            options.iter().map(|option| readings(option, budget)).collect::<Option<Vec<_>>>()?.concat()
        }
        HirKind::Concat(parts) => {
            let is_free = |part: &Hir| part.properties().look_set().is_empty();
            let mut so_far = vec![empty];
            for run in parts.chunk_by(|a, b| is_free(a) && is_free(b)) {
                let mut nexts =
                    run.iter().map(|part| readings(part, budget)).collect::<Option<Vec<_>>>()?.concat();
                if run.len() > 1 {
                    nexts =
                        vec![Reading::free(Hir::concat(nexts.into_iter().map(|next| next.body).collect()))];
                }
                so_far = merged(
                    so_far
                        .iter()
                        .flat_map(|first| nexts.iter().filter_map(|next| first.then(next)))
                        .collect(),
                );
                if !is_free(&run[0]) {
                    *budget = budget.checked_sub(so_far.iter().map(|reading| size(&reading.body)).sum())?;
                }
            }
            so_far
        }
    };
    Some(merged(all))
}

fn merged(mut readings: Vec<Reading>) -> Vec<Reading> {
    readings.sort_by_key(|reading| (reading.start, reading.end));
    let alike = readings.chunk_by(|a, b| (a.start, a.end) == (b.start, b.end));
    let merge = |alike: &[Reading]| {
        let body = Hir::alternation(alike.iter().map(|reading| reading.body.clone()).collect());
        Reading { start: alike[0].start, body, end: alike[0].end }
    };
    alike.map(merge).collect()
}

fn size(hir: &Hir) -> usize {
    1 + hir.kind().subs().iter().map(size).sum::<usize>()
}
