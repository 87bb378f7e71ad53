//! A Lark grammar under construction, in which equal definitions are shared and nothing nests.

use std::collections::HashMap;
use std::fmt::{self, Write};

/// A name for a regular language. It is a lexeme where a rule uses it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Terminal(usize);

/// A name for a context-free rule.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Rule(usize);

impl fmt::Display for Terminal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "T{}", self.0)
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "r{}", self.0)
    }
}

/// The text of a grammar so far. Terminals and rules are looked up by their bodies, so that each is defined once.
#[derive(Default)]
pub(crate) struct Lark {
    text: String,
    terminals: HashMap<String, Terminal>,
    rules: HashMap<String, Rule>,
    n_rules: usize,
}

impl Lark {
    /// llguidance numbers its symbols in 16 bits, and this limit leaves room for the symbols that it adds.
    const MAX_RULES: usize = 50_000;
    const MAX_BYTES: usize = 16 << 20;

    /// The terminal with this body, which is defined if it is new.
    pub(crate) fn terminal(&mut self, body: String) -> Terminal {
        let next = Terminal(self.terminals.len());
        *self.terminals.entry(body).or_insert_with_key(|body| {
            let _ = writeln!(self.text, "{next}: {body}");
            next
        })
    }

    /// A terminal that matches any of `options`, or `None` if there are no options.
    pub(crate) fn any_terminal(&mut self, options: &[String]) -> Option<Terminal> {
        (!options.is_empty()).then(|| self.terminal(options.join(" | ")))
    }

    /// A terminal for a regular expression. The caller must have escaped any `/` in it.
    pub(crate) fn regex(&mut self, pattern: &str) -> Terminal {
        self.terminal(format!("/{pattern}/"))
    }

    /// The rule with this body, which is defined if it is new.
    pub(crate) fn rule(&mut self, body: String) -> Rule {
        self.rules.get(&body).copied().unwrap_or_else(|| {
            let rule = self.declare();
            self.define(rule, &body);
            self.rules.insert(body, rule);
            rule
        })
    }

    /// A rule that matches any of `options`, or `None` if there are no options.
    pub(crate) fn any_rule(&mut self, options: &[String]) -> Option<Rule> {
        (!options.is_empty()).then(|| self.rule(options.join(" | ")))
    }

    /// Reserves a name for a rule that is [defined](Self::define) later, so that the rule can refer to itself.
    pub(crate) fn declare(&mut self) -> Rule {
        self.n_rules += 1;
        Rule(self.n_rules)
    }

    /// Writes the definition of a declared rule. `rule` is its name, with any attributes or parameter.
    pub(crate) fn define(&mut self, rule: impl fmt::Display, body: &str) {
        let _ = writeln!(self.text, "{rule}: {body}");
    }

    pub(super) fn n_bytes(&self) -> usize {
        self.text.len()
    }

    pub(crate) fn is_too_large(&self) -> bool {
        self.n_rules > Self::MAX_RULES || self.text.len() > Self::MAX_BYTES
    }

    /// Returns the whole grammar, which starts at `start` and allows `skipped` once between any two lexemes.
    pub(crate) fn finish(self, start: Rule, skipped: Option<Terminal>) -> String {
        let ignore = skipped.map(|skipped| format!("%ignore {skipped}\n")).unwrap_or_default();
        format!("%llguidance {{\"ignore_once\": true}}\n{ignore}start: {start}\n{}", self.text)
    }
}
