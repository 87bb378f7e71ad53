//! Translates llama.cpp's GBNF into llguidance's Lark.
//!
//! GBNF has no lexer: its rules go down to single characters. llguidance owes its speed to a lexer, but that lexer is
//! greedy and never backtracks. So after `parser` has read the grammar and `repeats` has simplified it, `lexemes`
//! decides which parts can be left to the lexer without changing the language.

mod lexemes;
mod parser;
mod repeats;

use std::collections::HashSet;
use std::fmt::Write;
use std::ops::RangeInclusive;

use lexemes::LexemePlan;
pub(super) use parser::parse;

use super::GrammarError;
use super::grammar::lark_literal;
use crate::{Token, Vocabulary};

/// An index into [`Tree::nodes`].
type NodeId = usize;

/// One expression of a grammar.
#[derive(Debug)]
enum Node {
    /// One character from these ranges, which are sorted and not empty.
    Class(Vec<RangeInclusive<char>>),
    /// One token, written as `<name>` or `<[id]>` at the byte `offset` of the source. If `negated`, any other token.
    Token {
        text: String,
        negated: bool,
        offset: usize,
    },
    /// A reference to a rule, by the node of that rule's body.
    Rule(NodeId),
    Sequence(Vec<NodeId>),
    Choice(Vec<NodeId>),
    Repeat {
        item: NodeId,
        min: u32,
        max: Option<u32>,
    },
}

impl Node {
    fn children(&self) -> &[NodeId] {
        match self {
            Self::Class(_) | Self::Token { .. } => &[],
            Self::Rule(child) | Self::Repeat { item: child, .. } => std::slice::from_ref(child),
            Self::Sequence(children) | Self::Choice(children) => children,
        }
    }

    /// The character that this node matches, if it is a class of exactly one.
    fn as_char(&self) -> Option<char> {
        match self {
            Self::Class(ranges) if ranges.len() == 1 && ranges[0].start() == ranges[0].end() => {
                Some(*ranges[0].start())
            }
            _ => None,
        }
    }
}

/// A parsed grammar.
#[derive(Debug)]
pub(super) struct Tree {
    nodes: Vec<Node>,
    root: NodeId,
}

/// How much of a GBNF grammar is left to the lexer.
#[derive(Clone, Copy)]
pub(super) enum LexemeSize {
    /// Lexemes are as large as they can be without changing the language.
    Largest,
    /// Each character is a lexeme. That is slow, but always correct.
    Characters,
}

/// Translates `source`. This fails on a syntax error, and on a token that `vocabulary` does not have.
pub(super) fn to_lark(
    source: &str,
    vocabulary: &Vocabulary,
    lexeme_size: LexemeSize,
) -> Result<String, GrammarError> {
    let mut tree = parse(source)?;
    let plan = match lexeme_size {
        LexemeSize::Largest => LexemePlan::new(&mut tree),
        LexemeSize::Characters => LexemePlan::characters(&tree),
    };
    let mut writer =
        LarkWriter { source, vocabulary, tree: &tree, plan, named: HashSet::new(), todo: Vec::new() };
    let mut lark = format!("start: {}\n", writer.name(tree.root, false));
    while let Some((id, in_lexeme)) = writer.todo.pop() {
        let (name, body) = (writer.name(id, in_lexeme), writer.body(id, in_lexeme)?);
        let _ = writeln!(lark, "{name}: {body}");
    }
    Ok(lark)
}

/// Writes one Lark definition per node, so that nothing nests.
struct LarkWriter<'a> {
    source: &'a str,
    vocabulary: &'a Vocabulary,
    tree: &'a Tree,
    plan: LexemePlan,
    /// The nodes that have a name, each with whether it names a terminal. A node may be both a terminal and a rule.
    named: HashSet<(NodeId, bool)>,
    /// The entries of `named` whose definitions are not written yet.
    todo: Vec<(NodeId, bool)>,
}

impl LarkWriter<'_> {
    /// Returns the name of a node, and queues its definition on first use. A lexeme and everything inside it is a
    /// terminal, which Lark tells from a rule by its upper case.
    fn name(&mut self, id: NodeId, in_lexeme: bool) -> String {
        let terminal = in_lexeme || self.plan.is_lexeme(id);
        if self.named.insert((id, terminal)) {
            self.todo.push((id, terminal));
        }
        format!("{}{id}", if terminal { 'T' } else { 'r' })
    }

    /// The right-hand side of a node's definition.
    fn body(&mut self, id: NodeId, in_lexeme: bool) -> Result<String, GrammarError> {
        let nodes = &self.tree.nodes;
        let mut join = |ids: &[NodeId], separator| {
            ids.iter().map(|&id| self.name(id, in_lexeme)).collect::<Vec<_>>().join(separator)
        };
        Ok(match &nodes[id] {
            Node::Class(ranges) => {
                let range = |r: &RangeInclusive<char>| {
                    format!("\\x{{{:x}}}-\\x{{{:x}}}", u32::from(*r.start()), u32::from(*r.end()))
                };
                format!("/[{}]/", ranges.iter().map(range).collect::<String>())
            }
            Node::Token { text, negated, offset } => self.token(text, *negated, *offset)?,
            Node::Rule(body) => join(&[*body], ""),
            Node::Sequence(items) => {
                match items.iter().map(|&id| nodes[id].as_char()).collect::<Option<String>>() {
                    Some(text) if in_lexeme || text.is_empty() => lark_literal(&text),
                    _ => join(items, " "),
                }
            }
            Node::Choice(options) => join(options, " | "),
            Node::Repeat { max: Some(0), .. } => lark_literal(""),
            Node::Repeat { item, min, max: Some(max) } => format!("{}{{{min},{max}}}", join(&[*item], "")),
            Node::Repeat { item, min, max: None } => format!("{}{{{min},}}", join(&[*item], "")),
        })
    }

    fn token(&self, text: &str, negated: bool, offset: usize) -> Result<String, GrammarError> {
        let token = match text.strip_prefix("<[").and_then(|rest| rest.strip_suffix("]>")) {
            Some(id) => id.parse::<Token>().ok().filter(|&id| self.vocabulary.kind(id).is_some()),
            None => self.vocabulary.iter().find(|(_, bytes, _)| *bytes == text.as_bytes()).map(|(id, ..)| id),
        };
        let token = token.ok_or_else(|| {
            parser::error_at(self.source, offset, format!("the vocabulary has no token {text}"))
        })?;
        if !negated {
            return Ok(format!("<[{token}]>"));
        }
        // As in llama.cpp, "any other token" does not let the output end early.
        let ends: String = self.vocabulary.end_tokens().iter().map(|end| format!(",{end}")).collect();
        Ok(format!("<[^{token}{ends}]>"))
    }
}
