//! Rewrites the usual regular expression for "at most so many words" into one that is cheap to match.
//!
//! In `(\w+\s?){1,500}`, every letter may start a new repetition, so after `n` letters a matcher follows `n` counts at
//! once. `\w+(\s\w+){0,499}\s?` matches the same strings and has one count.

use std::borrow::Cow;
use std::convert::Infallible;
use std::ops::Range;

use regex_syntax::ast::{self, Ast, RepetitionKind, RepetitionRange, Span, Visitor};

/// Rewrites such repetitions in `pattern`, which keeps its meaning. A pattern that does not parse is returned as it is,
/// for its compiler to refuse.
pub(super) fn disambiguate(pattern: &str) -> Cow<'_, str> {
    let parsed = pattern.contains('{').then(|| ast::parse::Parser::new().parse(pattern).ok()).flatten();
    let Some(parsed) = parsed else { return pattern.into() };
    let Ok(rewrites) = ast::visit(&parsed, RewriteFinder { pattern, rewrites: Vec::new() });
    let (mut rewritten, mut done) = (String::new(), 0);
    for (range, replacement) in rewrites {
        // A rewrite that lies inside an earlier one is skipped.
        if range.start >= done {
            rewritten.extend([&pattern[done..range.start], &replacement]);
            done = range.end;
        }
    }
    (rewritten + &pattern[done..]).into()
}

/// Collects the byte ranges to replace in `pattern`, each with its replacement. Outer ones come first.
struct RewriteFinder<'a> {
    pattern: &'a str,
    rewrites: Vec<(Range<usize>, String)>,
}

impl Visitor for RewriteFinder<'_> {
    type Output = Vec<(Range<usize>, String)>;
    type Err = Infallible;

    fn visit_pre(&mut self, ast: &Ast) -> Result<(), Infallible> {
        self.rewrites.extend(self.rewrite(ast).map(|replacement| (range(ast.span()), replacement)));
        Ok(())
    }

    fn finish(self) -> Result<Self::Output, Infallible> {
        Ok(self.rewrites)
    }
}

impl RewriteFinder<'_> {
    /// The replacement for `ast`, if it is a counted repetition of a word and an optional gap, in either order.
    fn rewrite(&self, ast: &Ast) -> Option<String> {
        let (Ast::Group(group), min, Some(max @ 2..)) = repetition(ast)? else { return None };
        let Ast::Concat(body) = &*group.ast else { return None };
        let text = |ast: &Ast| &self.pattern[range(ast.span())];
        // Flags would be lost with the group, and a group's name may occur only once.
        let has_flags = group.flags().is_some_and(|flags| !flags.items.is_empty());
        let [first, second] = &body.asts[..] else { return None };
        if has_flags || ["(?P<", "(?<"].iter().any(|name| text(&group.ast).contains(name)) {
            return None;
        }
        let is_word = |ast| matches!(repetition(ast), Some((_, 0 | 1, None)));
        // For an optional gap, this gives the same gap made mandatory.
        let gap = |ast| match repetition(ast)? {
            (gap, 0, None) => Some(format!("{}+", text(gap))),
            (gap, 0, Some(most @ 1..)) => Some(format!("{}{{1,{most}}}", text(gap))),
            _ => None,
        };
        let (before, word, gap, after) = match (gap(first), gap(second)) {
            (_, Some(gap)) if is_word(first) => ("", text(first), gap, text(second)),
            (Some(gap), _) if is_word(second) => (text(first), text(second), gap, ""),
            _ => return None,
        };
        // All but one of the required repetitions stay as they are.
        let n_fixed = min.saturating_sub(1);
        let fixed =
            if n_fixed > 0 { format!("(?:{}){{{n_fixed}}}", text(&group.ast)) } else { String::new() };
        let optional = if min == 0 { "?" } else { "" };
        Some(format!("(?:{fixed}{before}{word}(?:{gap}{word}){{0,{}}}{after}){optional}", max - n_fixed - 1))
    }
}

fn range(span: &Span) -> Range<usize> {
    span.start.offset..span.end.offset
}

/// If `ast` is a repetition, returns what is repeated, with the least and the greatest count.
fn repetition(ast: &Ast) -> Option<(&Ast, u32, Option<u32>)> {
    let Ast::Repetition(repetition) = ast else { return None };
    let (min, max) = match repetition.op.kind {
        RepetitionKind::ZeroOrOne => (0, Some(1)),
        RepetitionKind::ZeroOrMore => (0, None),
        RepetitionKind::OneOrMore => (1, None),
        RepetitionKind::Range(RepetitionRange::Exactly(n)) => (n, Some(n)),
        RepetitionKind::Range(RepetitionRange::AtLeast(min)) => (min, None),
        RepetitionKind::Range(RepetitionRange::Bounded(min, max)) => (min, Some(max)),
    };
    Some((&repetition.ast, min, max))
}

#[cfg(test)]
mod tests {
    use llguidance::derivre::Regex;

    use super::*;

    #[test]
    fn the_language_stays_the_same() {
        let texts = (0..8).flat_map(|len| (0..3usize.pow(len)).map(move |n| (len, n)));
        let texts: Vec<String> = texts
            .map(|(len, n)| (0..len).map(|i| ['a', ' ', '.'][n / 3usize.pow(i) % 3]).collect())
            .collect();
        for body in ["a+ ?", "a* *", " ?a+", " {0,2}a*", "[a ]+ ?", "(a.)+( a)?"] {
            for count in ["{1,3}", "{0,2}", "{2,3}", "{3}"] {
                let pattern = format!(r"({body}){count}\.?");
                let rewritten = disambiguate(&pattern);
                assert_ne!(rewritten, pattern);
                let [mut before, mut after] =
                    [&*pattern, &rewritten].map(|pattern| Regex::new(pattern).unwrap());
                for text in &texts {
                    assert_eq!(before.is_match(text), after.is_match(text), "{text:?} under {rewritten}");
                }
            }
        }
    }
}
