//! What a schema demands of a string, and the Lark for the ways to write such strings.
//!
//! Demands hold for the decoded string, while the grammar sees the escaped one. So each character of a pattern is
//! replaced by all of its *spellings*: the character itself, and its escapes.

use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

use llguidance::derivre::RegexAst;
use regex_syntax::hir::{ClassUnicode, ClassUnicodeRange, Hir, HirKind, Repetition};
use serde_json::Value;

use super::TooCostly;
use super::count::Count;
use super::escapes::{self, Ascii, Quote};
use super::lark::{Lark, Terminal};
use super::pattern::{self, Pattern};
use super::search::StringSearch;
use crate::constraint::grammar::lark_literal;
use crate::dumps::Dumps;

/// The set of strings that meet all of these demands. The default is every string.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Strings {
    /// The length in characters.
    pub length: Count,
    pub patterns: Vec<Rc<Pattern>>,
    /// Patterns that stand for a `format`, which validators are free to ignore.
    pub formats: Vec<Rc<Pattern>>,
    /// The values of `const` and `enum`.
    pub listed: Option<Rc<BTreeSet<String>>>,
    /// Strings that are ruled out. The name of an additional property must not be one that the schema lists.
    pub excluded: Vec<String>,
    /// Patterns that the string must not match, such as the `patternProperties` of other classes of names.
    pub excluded_patterns: Vec<Rc<Pattern>>,
}

impl Strings {
    /// The set that holds only `text`.
    pub(super) fn only(text: &str) -> Self {
        Self { listed: Some(Rc::new(BTreeSet::from([text.to_owned()]))), ..Self::default() }
    }

    /// The intersection of the two sets.
    pub(super) fn and(mut self, other: &Self) -> Self {
        self.length = self.length.and(other.length);
        self.patterns.extend_from_slice(&other.patterns);
        self.formats.extend_from_slice(&other.formats);
        self.excluded.extend_from_slice(&other.excluded);
        self.excluded_patterns.extend_from_slice(&other.excluded_patterns);
        self.listed = match (self.listed, &other.listed) {
            (Some(ours), Some(theirs)) => Some(Rc::new(ours.intersection(theirs).cloned().collect())),
            (ours, theirs) => ours.or(theirs.clone()),
        };
        self
    }

    pub(super) fn contains(&self, text: &str) -> bool {
        self.length.contains(text.chars().count())
            && self.patterns.iter().chain(&self.formats).all(|pattern| pattern.matches(text))
            && self.listed.as_ref().is_none_or(|listed| listed.contains(text))
            && !self.excluded.iter().any(|name| name == text)
            && !self.excluded_patterns.iter().any(|pattern| pattern.matches(text))
    }

    /// Whether no string meets the demands. The cost of finding out is added to `work`.
    pub(super) fn is_empty(&self, work: &mut usize) -> Result<bool, TooCostly> {
        if let Some(listed) = &self.listed {
            *work += listed.len() * self.patterns.len();
            return Ok(!listed.iter().any(|text| self.contains(text)));
        }
        if self.length.is_empty() || self.has_no_patterns() && self.length.max.is_none() {
            return Ok(self.length.is_empty());
        }
        StringSearch::run(self.demands(), work, StringSearch::is_empty)
    }

    /// Checks that masks for these strings are cheap enough. A list, a single expression, and a format with a length
    /// are known to be cheap, and are not tried.
    pub(super) fn check_mask_cost(&self, work: &mut usize) -> Result<(), TooCostly> {
        if self.listed.is_some() || self.patterns.is_empty() && self.excluded_patterns.is_empty() {
            return Ok(());
        }
        let demands = self.demands();
        if demands.len() < 2 {
            Ok(())
        } else {
            StringSearch::run(demands, work, StringSearch::check_mask_cost)
        }
    }

    fn has_no_patterns(&self) -> bool {
        self.patterns.is_empty() && self.formats.is_empty() && self.excluded_patterns.is_empty()
    }

    /// The regular expressions whose intersection is this set, apart from `listed`.
    fn demands(&self) -> Vec<RegexAst> {
        let (patterns, length) = self.simplified();
        let not = |ast| RegexAst::Not(Box::new(ast));
        let mut demands: Vec<_> = patterns.iter().map(|pattern| pattern.ast()).collect();
        demands.extend(length.map(|length| RegexAst::Regex(format!("(?s:.){length}"))));
        demands.extend(self.excluded_patterns.iter().map(|pattern| not(pattern.ast())));
        demands.extend(self.excluded.iter().map(|name| not(RegexAst::Literal(name.clone()))));
        demands
    }

    /// The distinct patterns and formats, and the length if it must still be enforced beside them.
    ///
    /// One expression is far cheaper than an intersection of two, so the length is dropped if a pattern implies it or
    /// can be rewritten to.
    fn simplified(&self) -> (Vec<Rc<Pattern>>, Option<Count>) {
        let mut patterns: Vec<Rc<Pattern>> = Vec::new();
        for pattern in self.patterns.iter().chain(&self.formats) {
            if !patterns.contains(pattern) {
                patterns.push(pattern.clone());
            }
        }
        if patterns.iter().any(|pattern| pattern.length().and(self.length) == pattern.length()) {
            return (patterns, None);
        }
        for pattern in &mut patterns {
            if let Some(fitted) = pattern.fitted(self.length) {
                *pattern = Rc::new(fitted);
                return (patterns, None);
            }
        }
        (patterns, Some(self.length))
    }
}

/// Whether printable ASCII may be escaped in a pattern's fixed text, and in its character classes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct EscapeStyle {
    text: Ascii,
    classes: Ascii,
}

impl EscapeStyle {
    const PATTERN: Self = Self { text: Ascii::Plain, classes: Ascii::Escaped };
    const FORMAT: Self = Self { text: Ascii::Plain, classes: Ascii::Plain };
    /// An excluded pattern must cover every spelling, or an escape would get round it.
    const EXCLUSION: Self = Self { text: Ascii::Escaped, classes: Ascii::Escaped };
}

/// Writes sets of strings as Lark's terminals.
pub(super) struct Speller {
    quote: Quote,
    classes: HashMap<(Vec<(char, char)>, Ascii), Terminal>,
    patterns: HashMap<(Rc<Pattern>, EscapeStyle), Terminal>,
}

impl Speller {
    pub(super) fn new(quote: Quote) -> Self {
        Self { quote, classes: HashMap::new(), patterns: HashMap::new() }
    }

    /// A terminal for any of `strings` as JSON, quotes included. The set must not be empty.
    pub(super) fn write(&mut self, lark: &mut Lark, strings: &Strings) -> Terminal {
        if let Some(listed) = &strings.listed {
            let texts = listed.iter().map(String::as_str).filter(|text| strings.contains(text));
            return listed_json(lark, texts);
        }
        let content = self.unlisted(lark, strings);
        let quoted = lark.terminal(format!(r#""\"" {content} "\"""#));

        // The excluded names are subtracted from the quoted string and not from its content. Only then can llguidance
        // tell that all plain tokens are allowed inside the string, and skip the walk over them.
        let names: Vec<_> = strings
            .excluded
            .iter()
            .map(|name| format!(r#"{} "\"""#, self.text(lark, name, Ascii::Escaped)))
            .collect();
        match lark.any_terminal(&names) {
            Some(names) => lark.terminal(format!(r#"{quoted} & ~("\"" {names})"#)),
            None => quoted,
        }
    }

    /// A terminal for any of `strings` without the quotes. The set must not be empty.
    pub(super) fn content(&mut self, lark: &mut Lark, strings: &Strings) -> Terminal {
        if let Some(listed) = &strings.listed {
            let texts = listed.iter().filter(|text| strings.contains(text));
            let texts: Vec<_> = texts.map(|text| lark_literal(&self.quote.escape(text))).collect();
            return lark.terminal(texts.join(" | "));
        }
        if self.quote == Quote::None && *strings == Strings::default() {
            return lark.any_text();
        }
        let content = self.unlisted(lark, strings);
        let names =
            strings.excluded.iter().map(|name| format!(r#"{} """#, self.text(lark, name, Ascii::Escaped)));
        let names: Vec<_> = names.collect();
        lark.any_terminal(&names).map_or(content, |names| lark.terminal(format!("{content} & ~{names}")))
    }

    /// A terminal for the content that meets the patterns and the length of `strings`. It ignores `listed` and
    /// `excluded`.
    fn unlisted(&mut self, lark: &mut Lark, strings: &Strings) -> Terminal {
        let (patterns, length) = strings.simplified();
        let style = if strings.formats.is_empty() { EscapeStyle::PATTERN } else { EscapeStyle::FORMAT };
        let mut demands: Vec<_> =
            patterns.iter().map(|pattern| self.pattern(lark, pattern, style).to_string()).collect();
        if let Some(length) = length {
            let any = ClassUnicode::new([ClassUnicodeRange::new('\0', char::MAX)]);
            demands.push(length.of(self.class(lark, &any, Ascii::Escaped)));
        }
        for pattern in &strings.excluded_patterns {
            demands.push(format!("~{}", self.pattern(lark, pattern, EscapeStyle::EXCLUSION)));
        }
        lark.terminal(demands.join(" & "))
    }

    fn pattern(&mut self, lark: &mut Lark, pattern: &Rc<Pattern>, style: EscapeStyle) -> Terminal {
        let key = (pattern.clone(), style);
        if let Some(&known) = self.patterns.get(&key) {
            return known;
        }
        let terminal = self.hir(lark, pattern.hir(), style);
        self.patterns.insert(key, terminal);
        terminal
    }

    fn hir(&mut self, lark: &mut Lark, hir: &Hir, style: EscapeStyle) -> Terminal {
        let parts: Vec<_> =
            hir.kind().subs().iter().map(|part| self.hir(lark, part, style).to_string()).collect();
        let body = match hir.kind() {
            HirKind::Class(class) => return self.class(lark, &pattern::characters(class), style.classes),
            HirKind::Empty => "\"\"".to_owned(),
            HirKind::Look(_) => unreachable!("a pattern has no assertions left"),
            HirKind::Literal(literal) => self.text(lark, &String::from_utf8_lossy(&literal.0), style.text),
            HirKind::Repetition(Repetition { min, max, .. }) => {
                Count::from_repetition(*min, *max).of(&parts[0])
            }
            HirKind::Capture(_) | HirKind::Concat(_) => parts.join(" "),
            HirKind::Alternation(_) => parts.join(" | "),
        };
        lark.terminal(body)
    }

    /// The spellings of `text`, as a sequence of terminals.
    fn text(&mut self, lark: &mut Lark, text: &str, ascii: Ascii) -> String {
        let only = |c| ClassUnicode::new([ClassUnicodeRange::new(c, c)]);
        text.chars().map(|c| self.class(lark, &only(c), ascii).to_string()).collect::<Vec<_>>().join(" ")
    }

    fn class(&mut self, lark: &mut Lark, class: &ClassUnicode, ascii: Ascii) -> Terminal {
        let key = class.iter().map(|range| (range.start(), range.end())).collect();
        *self
            .classes
            .entry((key, ascii))
            .or_insert_with(|| lark.regex(&escapes::spellings(class, ascii, self.quote)))
    }
}

/// A terminal for any of `texts` as JSON, written as `serde_json` or Python would. No other spellings are allowed, so
/// that most of the text is forced.
fn listed_json<'a>(lark: &mut Lark, texts: impl IntoIterator<Item = &'a str>) -> Terminal {
    let spellings = texts.into_iter().flat_map(|text| {
        [Value::from(text).to_string(), Dumps::default().write(&text).expect("a string is JSON")]
    });
    let mut literals: Vec<_> = spellings.map(|json| lark_literal(&json)).collect();
    literals.dedup();
    lark.terminal(literals.join(" | "))
}
