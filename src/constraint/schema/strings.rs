//! What a schema demands of a string, and the JSON that spells such strings.
//!
//! Demands hold for the decoded string, so each character of a pattern becomes its spellings.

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
use super::search::Search;
use crate::constraint::grammar::lark_literal;
use crate::dumps::Dumps;

/// A set of strings.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Strings {
    pub length: Count,
    pub patterns: Vec<Rc<Pattern>>,
    /// Patterns that stand for a `format`, which validators are free to ignore.
    pub formats: Vec<Rc<Pattern>>,
    /// The values of `const` and `enum`.
    pub listed: Option<Rc<BTreeSet<String>>>,
    /// The name of an additional property is none of the schema's own, and matches none of its patterns.
    pub other_than: Vec<String>,
    pub unlike: Vec<Rc<Pattern>>,
}

impl Strings {
    pub(super) fn and(mut self, other: &Self) -> Self {
        self.length = self.length.and(other.length);
        self.patterns.extend_from_slice(&other.patterns);
        self.formats.extend_from_slice(&other.formats);
        self.other_than.extend_from_slice(&other.other_than);
        self.unlike.extend_from_slice(&other.unlike);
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
            && !self.other_than.iter().any(|name| name == text)
            && !self.unlike.iter().any(|pattern| pattern.matches(text))
    }

    /// Adds what it took to find out to `work`.
    pub(super) fn is_empty(&self, work: &mut usize) -> Result<bool, TooCostly> {
        if let Some(listed) = &self.listed {
            *work += listed.len() * self.patterns.len();
            return Ok(!listed.iter().any(|text| self.contains(text)));
        }
        if self.length.is_empty() || self.is_plain() && self.length.max.is_none() {
            return Ok(self.length.is_empty());
        }
        Search::run(self.demands(), work, Search::is_empty)
    }

    /// Checks that masks for these strings are cheap enough. Those for a format and a length are known to be.
    pub(super) fn try_out(&self, work: &mut usize) -> Result<(), TooCostly> {
        if self.listed.is_some() || self.patterns.is_empty() && self.unlike.is_empty() {
            return Ok(());
        }
        let demands = self.demands();
        if demands.len() < 2 { Ok(()) } else { Search::run(demands, work, Search::try_out) }
    }

    /// Whether no regular expression is involved.
    fn is_plain(&self) -> bool {
        self.patterns.is_empty() && self.formats.is_empty() && self.unlike.is_empty()
    }

    fn demands(&self) -> Vec<RegexAst> {
        let (patterns, length) = self.simplified();
        let not = |ast| RegexAst::Not(Box::new(ast));
        let mut demands: Vec<_> = patterns.iter().map(|pattern| pattern.ast()).collect();
        demands.extend(length.map(|length| RegexAst::Regex(format!("(?s:.){length}"))));
        demands.extend(self.unlike.iter().map(|pattern| not(pattern.ast())));
        demands.extend(self.other_than.iter().map(|name| not(RegexAst::Literal(name.clone()))));
        demands
    }

    /// The patterns, and the length unless they see to it. One expression is far cheaper than two at once.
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

/// The spellings in a pattern's fixed text, and in its classes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Style {
    text: Ascii,
    classes: Ascii,
}

impl Style {
    const PATTERN: Self = Self { text: Ascii::Plain, classes: Ascii::Escaped };
    const FORMAT: Self = Self { text: Ascii::Plain, classes: Ascii::Plain };
    /// What is ruled out is ruled out in every spelling.
    const EXCLUSION: Self = Self { text: Ascii::Escaped, classes: Ascii::Escaped };
}

/// Writes sets of strings as Lark's terminals.
pub(super) struct Speller {
    quote: Quote,
    classes: HashMap<(Vec<(char, char)>, Ascii), Terminal>,
    patterns: HashMap<(Rc<Pattern>, Style), Terminal>,
}

impl Speller {
    pub(super) fn new(quote: Quote) -> Self {
        Self { quote, classes: HashMap::new(), patterns: HashMap::new() }
    }

    /// JSON for any of `strings`, which must not be empty, quotes included.
    pub(super) fn write(&mut self, lark: &mut Lark, strings: &Strings) -> Terminal {
        if let Some(listed) = &strings.listed {
            return fixed(lark, listed.iter().map(String::as_str).filter(|text| strings.contains(text)));
        }
        let content = self.unlisted(lark, strings);
        let quoted = lark.terminal(format!(r#""\"" {content} "\"""#));

        // llguidance lets all plain tokens through at once only if the exceptions come outside the quotes.
        let names: Vec<_> = strings
            .other_than
            .iter()
            .map(|name| format!(r#"{} "\"""#, self.text(lark, name, Ascii::Escaped)))
            .collect();
        match lark.any_terminal(&names) {
            Some(names) => lark.terminal(format!(r#"{quoted} & ~("\"" {names})"#)),
            None => quoted,
        }
    }

    /// Any of `strings`, which must not be empty, without its quotes.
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
            strings.other_than.iter().map(|name| format!(r#"{} """#, self.text(lark, name, Ascii::Escaped)));
        let names: Vec<_> = names.collect();
        lark.any_terminal(&names).map_or(content, |names| lark.terminal(format!("{content} & ~{names}")))
    }

    /// The content that meets the patterns and the length of `strings`.
    fn unlisted(&mut self, lark: &mut Lark, strings: &Strings) -> Terminal {
        let (patterns, length) = strings.simplified();
        let style = if strings.formats.is_empty() { Style::PATTERN } else { Style::FORMAT };
        let mut demands: Vec<_> =
            patterns.iter().map(|pattern| self.pattern(lark, pattern, style).to_string()).collect();
        if let Some(length) = length {
            let any = self.class(
                lark,
                &ClassUnicode::new([ClassUnicodeRange::new('\0', char::MAX)]),
                Ascii::Escaped,
            );
            demands.push(length.of(any));
        }
        demands.extend(
            strings
                .unlike
                .iter()
                .map(|pattern| format!("~{}", self.pattern(lark, pattern, Style::EXCLUSION))),
        );
        lark.terminal(demands.join(" & "))
    }

    fn pattern(&mut self, lark: &mut Lark, pattern: &Rc<Pattern>, style: Style) -> Terminal {
        let key = (pattern.clone(), style);
        if let Some(&known) = self.patterns.get(&key) {
            return known;
        }
        let terminal = self.hir(lark, pattern.hir(), style);
        self.patterns.insert(key, terminal);
        terminal
    }

    fn hir(&mut self, lark: &mut Lark, hir: &Hir, style: Style) -> Terminal {
        let parts: Vec<_> =
            hir.kind().subs().iter().map(|part| self.hir(lark, part, style).to_string()).collect();
        let body = match hir.kind() {
            HirKind::Class(class) => return self.class(lark, &pattern::characters(class), style.classes),
            HirKind::Empty => "\"\"".to_owned(),
            HirKind::Look(_) => unreachable!("a pattern has no assertions left"),
            HirKind::Literal(literal) => self.text(lark, &String::from_utf8_lossy(&literal.0), style.text),
            HirKind::Repetition(Repetition { min, max, .. }) => {
                Count { min: *min as usize, max: max.map(|max| max as usize) }.of(&parts[0])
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

/// JSON for any of `texts`, as `serde_json` or Python writes it. With no other spellings, most of it is forced.
fn fixed<'a>(lark: &mut Lark, texts: impl IntoIterator<Item = &'a str>) -> Terminal {
    let spellings = texts.into_iter().flat_map(|text| {
        [Value::from(text).to_string(), Dumps::default().write(&text).expect("a string is JSON")]
    });
    let mut literals: Vec<_> = spellings.map(|json| lark_literal(&json)).collect();
    literals.dedup();
    lark.terminal(literals.join(" | "))
}
