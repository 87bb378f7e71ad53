//! A recursive-descent parser from GBNF text to a [`Tree`].

use std::collections::HashMap;
use std::ops::RangeInclusive;

use super::{Node, NodeId, Tree};
use crate::constraint::grammar::line_and_column;
use crate::constraint::{Grammar, GrammarError};

type Result<T> = std::result::Result<T, GrammarError>;

/// The largest count in `{m,n}`.
const MAX_COUNT: u32 = 100_000;

/// Parses a whole grammar, and resolves the references between its rules.
pub(in crate::constraint) fn parse(source: &str) -> Result<Tree> {
    let mut parser = GbnfParser { source, at: 0, nodes: Vec::new(), uses: Vec::new() };
    let mut rules = HashMap::new();
    parser.skip_space(LineBreaks::Skip);
    while parser.peek().is_some() {
        let start = parser.at;
        let (name, body) = parser.rule()?;
        if rules.insert(name, body).is_some() {
            return Err(error_at(source, start, format!("the rule `{name}` is defined twice")));
        }
    }
    let body = |name, offset| {
        rules.get(name).copied().ok_or_else(|| error_at(source, offset, format!("there is no rule `{name}`")))
    };
    for (id, name, offset) in parser.uses {
        parser.nodes[id] = Node::Rule(body(name, offset)?);
    }
    Ok(Tree { nodes: parser.nodes, root: body("root", 0)? })
}

/// A syntax error at the byte `offset` of `source`.
pub(super) fn error_at(source: &str, offset: usize, message: impl Into<String>) -> GrammarError {
    let (line, column) = line_and_column(source, offset);
    GrammarError::Syntax { line, column, message: message.into() }
}

/// Whether a line break counts as space.
#[derive(Clone, Copy, PartialEq)]
enum LineBreaks {
    Skip,
    Stop,
}

struct GbnfParser<'s> {
    source: &'s str,
    /// The byte offset of the next character.
    at: usize,
    nodes: Vec<Node>,
    /// Each reference to a rule: its node, the rule's name, and its offset. They are resolved once all rules are known.
    uses: Vec<(NodeId, &'s str, usize)>,
}

impl<'s> GbnfParser<'s> {
    fn rest(&self) -> &'s str {
        &self.source[self.at..]
    }

    fn peek(&self) -> Option<char> {
        self.rest().chars().next()
    }

    /// Consumes `text` if it comes next, and says whether it did.
    fn eat(&mut self, text: &str) -> bool {
        let found = self.rest().starts_with(text);
        self.at += if found { text.len() } else { 0 };
        found
    }

    fn take_while(&mut self, keep: impl Fn(char) -> bool) -> &'s str {
        let rest = self.rest();
        let len = rest.find(|c| !keep(c)).unwrap_or(rest.len());
        self.at += len;
        &rest[..len]
    }

    fn expected(&self, what: &str) -> GrammarError {
        let found = match self.peek() {
            None => "the end of the grammar".to_owned(),
            Some('\n' | '\r') => "the end of the line".to_owned(),
            Some(c) => format!("{c:?}"),
        };
        error_at(self.source, self.at, format!("expected {what}, found {found}"))
    }

    fn expect(&mut self, text: &str) -> Result<()> {
        if self.eat(text) { Ok(()) } else { Err(self.expected(&format!("`{text}`"))) }
    }

    /// Skips blanks and comments.
    fn skip_space(&mut self, line_breaks: LineBreaks) {
        loop {
            self.take_while(|c| {
                matches!(c, ' ' | '\t') || line_breaks == LineBreaks::Skip && matches!(c, '\n' | '\r')
            });
            if !self.eat("#") {
                return;
            }
            self.take_while(|c| !matches!(c, '\n' | '\r'));
        }
    }

    fn add(&mut self, node: Node) -> NodeId {
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    /// A node of several `items`, or the only item itself.
    fn join(&mut self, items: Vec<NodeId>, node: fn(Vec<NodeId>) -> Node) -> NodeId {
        if let [only] = items[..] { only } else { self.add(node(items)) }
    }

    fn name(&mut self) -> &'s str {
        self.take_while(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '_'))
    }

    /// Reads one rule, and returns its name and its body.
    fn rule(&mut self) -> Result<(&'s str, NodeId)> {
        let name = self.name();
        if name.is_empty() {
            return Err(self.expected("the name of a rule"));
        }
        self.skip_space(LineBreaks::Stop);
        self.expect("::=")?;
        self.skip_space(LineBreaks::Skip);
        let body = self.choice(0)?;
        if !matches!(self.peek(), None | Some('\n' | '\r')) {
            return Err(self.expected("an item or the end of the rule"));
        }
        self.skip_space(LineBreaks::Skip);
        Ok((name, body))
    }

    fn choice(&mut self, depth: usize) -> Result<NodeId> {
        let mut options = vec![self.sequence(depth)?];
        while self.eat("|") {
            self.skip_space(LineBreaks::Skip);
            options.push(self.sequence(depth)?);
        }
        Ok(self.join(options, Node::Choice))
    }

    /// Reads items up to the end of an option. A line break ends it too, except between parentheses.
    fn sequence(&mut self, depth: usize) -> Result<NodeId> {
        let line_breaks = if depth > 0 { LineBreaks::Skip } else { LineBreaks::Stop };
        let mut items = Vec::new();
        while let Some(mut item) = self.item(depth)? {
            self.skip_space(line_breaks);
            let mut nesting = depth;
            while let Some((min, max)) = self.repetition(line_breaks)? {
                nesting = self.deeper(nesting)?;
                item = self.add(Node::Repeat { item, min, max });
                self.skip_space(line_breaks);
            }
            items.push(item);
        }
        Ok(self.join(items, Node::Sequence))
    }

    /// Returns `depth + 1`, or an error if that is over the limit.
    fn deeper(&self, depth: usize) -> Result<usize> {
        if depth < Grammar::MAX_DEPTH {
            return Ok(depth + 1);
        }
        Err(error_at(self.source, self.at, format!("this nests deeper than the limit of {depth} levels")))
    }

    fn item(&mut self, depth: usize) -> Result<Option<NodeId>> {
        let start = self.at;
        let item = if self.eat("\"") {
            self.literal(start)?
        } else if self.eat("[") {
            self.class(start)?
        } else if self.eat(".") {
            self.add(Node::Class(vec!['\0'..=char::MAX]))
        } else if matches!(self.peek(), Some('<' | '!')) {
            self.token()?
        } else if self.eat("(") {
            self.skip_space(LineBreaks::Skip);
            let group = self.choice(self.deeper(depth)?)?;
            if self.peek().is_none() {
                return Err(error_at(self.source, start, "this `(` is never closed"));
            }
            self.expect(")")?;
            group
        } else {
            let name = self.name();
            if name.is_empty() {
                return Ok(None);
            }
            // The 0 is a placeholder, which `parse` replaces.
            let id = self.add(Node::Rule(0));
            self.uses.push((id, name, start));
            id
        };
        Ok(Some(item))
    }

    fn literal(&mut self, start: usize) -> Result<NodeId> {
        let mut chars = Vec::new();
        while !self.eat("\"") {
            let at = self.at;
            let c = char::from_u32(self.code_point(start)?)
                .ok_or_else(|| error_at(self.source, at, "a surrogate is not a character; use \\U"))?;
            chars.push(self.add(Node::Class(vec![c..=c])));
        }
        Ok(self.join(chars, Node::Sequence))
    }

    fn class(&mut self, start: usize) -> Result<NodeId> {
        let negated = self.eat("^");
        let mut ranges = Vec::new();
        while !self.eat("]") {
            let at = self.at;
            let low = self.code_point(start)?;
            let is_range = !self.rest().starts_with("-]") && self.eat("-");
            let high = if is_range { self.code_point(start)? } else { low };
            if high < low {
                return Err(error_at(self.source, at, "this range runs backwards"));
            }
            ranges.push((low, high));
        }
        ranges.sort_unstable();
        let ranges = characters(if negated { complement(&ranges) } else { ranges });
        if ranges.is_empty() {
            return Err(error_at(self.source, start, "no character is in this class"));
        }
        Ok(self.add(Node::Class(ranges)))
    }

    /// One character or escape of the literal or class that began at `start`.
    fn code_point(&mut self, start: usize) -> Result<u32> {
        let (source, at) = (self.source, self.at);
        let mut next = || {
            let unclosed =
                || error_at(source, start, format!("this `{}` is never closed", &source[start..=start]));
            self.peek().inspect(|c| self.at += c.len_utf8()).ok_or_else(unclosed)
        };
        let c = next()?;
        if c != '\\' {
            return Ok(c.into());
        }
        let digits = match next()? {
            'n' => return Ok('\n'.into()),
            'r' => return Ok('\r'.into()),
            't' => return Ok('\t'.into()),
            c @ ('\\' | '"' | '[' | ']' | '-') => return Ok(c.into()),
            'x' => 2,
            'u' => 4,
            'U' => 8,
            c => return Err(error_at(source, at, format!("`\\{}` is not an escape", c.escape_debug()))),
        };
        let hex = self.rest().get(..digits).filter(|hex| hex.bytes().all(|b| b.is_ascii_hexdigit()));
        let value = hex.and_then(|hex| u32::from_str_radix(hex, 16).ok()).filter(|&v| v <= char::MAX.into());
        let value = value.ok_or_else(|| {
            error_at(source, at, format!("expected a code point of {digits} hexadecimal digits"))
        })?;
        self.at += digits;
        Ok(value)
    }

    fn token(&mut self) -> Result<NodeId> {
        let negated = self.eat("!");
        let offset = self.at;
        self.expect("<")?;
        self.take_while(|c| !matches!(c, '>' | '\n' | '\r'));
        self.expect(">")?;
        Ok(self.add(Node::Token { text: self.source[offset..self.at].to_owned(), negated, offset }))
    }

    /// Reads `*`, `+`, `?` or `{m,n}` if one comes next, and returns its least and greatest count.
    fn repetition(&mut self, line_breaks: LineBreaks) -> Result<Option<(u32, Option<u32>)>> {
        let start = self.at;
        for (operator, bounds) in [("*", (0, None)), ("+", (1, None)), ("?", (0, Some(1)))] {
            if self.eat(operator) {
                return Ok(Some(bounds));
            }
        }
        if !self.eat("{") {
            return Ok(None);
        }
        let min = self.count(line_breaks)?.ok_or_else(|| self.expected("a count"))?;
        let max = if self.eat(",") { self.count(line_breaks)? } else { Some(min) };
        self.expect("}")?;
        if max.is_some_and(|max| max < min) {
            return Err(error_at(self.source, start, "the first count is larger than the second"));
        }
        Ok(Some((min, max)))
    }

    fn count(&mut self, line_breaks: LineBreaks) -> Result<Option<u32>> {
        self.skip_space(line_breaks);
        let start = self.at;
        let digits = self.take_while(|c| c.is_ascii_digit());
        self.skip_space(line_breaks);
        match digits.parse() {
            Ok(count) if count <= MAX_COUNT => Ok(Some(count)),
            _ if digits.is_empty() => Ok(None),
            _ => Err(error_at(self.source, start, format!("a count may be at most {MAX_COUNT}"))),
        }
    }
}

/// The code points outside `sorted`, whose ranges may overlap.
fn complement(sorted: &[(u32, u32)]) -> Vec<(u32, u32)> {
    let past_the_end = u32::from(char::MAX) + 1;
    let mut gaps = Vec::new();
    let mut next = 0;
    for &(low, high) in sorted.iter().chain(&[(past_the_end, past_the_end)]) {
        if next < low {
            gaps.push((next, low - 1));
        }
        next = next.max(high + 1);
    }
    gaps
}

/// Converts ranges of code points to ranges of characters, which leaves out the surrogates.
fn characters(ranges: Vec<(u32, u32)>) -> Vec<RangeInclusive<char>> {
    let clip =
        |(low, high)| char::from_u32(low).unwrap_or('\u{e000}')..=char::from_u32(high).unwrap_or('\u{d7ff}');
    ranges.into_iter().map(clip).filter(|range| !range.is_empty()).collect()
}
