//! Translates a schema's patterns, which are ECMA-262's, into the syntax of the `regex` crate.
//!
//! What only that crate has, such as `(?i)` and `[[:alpha:]]`, passes through, since pydantic and
//! schemars hand on patterns that were written for it.

const SPACE: &str = r"\t-\r\x20\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff";
const DOT: &str = r"[^\n\r\u2028\u2029]";

pub(super) struct Translation {
    pub pattern: String,
    /// False if it allows more than the original, for want of look-around, word boundaries or back-references.
    pub is_exact: bool,
}

#[derive(Clone, Copy, Default)]
struct Group {
    /// Where the translation of a look-around began.
    looks_from: Option<usize>,
    dot_matches_all: bool,
}

struct Translator<'a> {
    rest: &'a str,
    out: String,
    is_exact: bool,
    group: Group,
    outer: Vec<Group>,
}

pub(super) fn translate(pattern: &str) -> Translation {
    let mut translator = Translator {
        rest: pattern,
        out: String::new(),
        is_exact: true,
        group: Group::default(),
        outer: Vec::new(),
    };
    while let Some(c) = translator.next() {
        translator.item(c);
    }
    Translation { pattern: translator.out, is_exact: translator.is_exact }
}

impl<'a> Translator<'a> {
    fn next(&mut self) -> Option<char> {
        self.rest.chars().next().inspect(|c| self.rest = &self.rest[c.len_utf8()..])
    }

    fn eat(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    /// Takes all up to and including `end`.
    fn through(&mut self, end: char) -> &'a str {
        let taken;
        (taken, self.rest) = self.rest.split_at(self.rest.find(end).map_or(self.rest.len(), |at| at + 1));
        taken
    }

    fn loosen(&mut self, stand_in: &str) {
        self.is_exact = false;
        self.out += stand_in;
    }

    fn item(&mut self, c: char) {
        match c {
            '.' if !self.group.dot_matches_all => self.out += DOT,
            '{' if !self.rest.starts_with(|c: char| c.is_ascii_digit() || c == ',') => self.out += r"\{",
            '[' => self.class(),
            '(' => self.open(),
            ')' => {
                let closed = std::mem::replace(&mut self.group, self.outer.pop().unwrap_or_default());
                match closed.looks_from {
                    Some(start) => {
                        self.out.truncate(start);
                        self.loosen("(?:)");
                    }
                    None => self.out.push(')'),
                }
            }
            '\\' if self.eat("b") || self.eat("B") => self.loosen("(?:)"),
            '\\' if self.rest.starts_with("k<") => {
                self.through('>');
                self.loosen("(?s:.*)");
            }
            '\\' if self.rest.starts_with(|c| matches!(c, '1'..='9')) => {
                self.rest = self.rest.trim_start_matches(|c: char| c.is_ascii_digit());
                self.loosen("(?s:.*)");
            }
            // Python's name for the end of the text.
            '\\' if self.eat("Z") => self.out += r"\z",
            '\\' => self.escape(),
            _ => self.out.push(c),
        }
    }

    fn open(&mut self) {
        let looks = ["?=", "?!", "?<=", "?<!"].into_iter().any(|opening| self.eat(opening));
        let mut inner = Group { looks_from: looks.then_some(self.out.len()), ..self.group };
        self.out.push('(');
        if let Some(rest) = self.rest.strip_prefix('?') {
            let after = rest.trim_start_matches(['i', 'm', 's', 'x', 'u', 'U', 'R', '-']);
            let flags = &rest[..rest.len() - after.len()];
            if let Some(at) = flags.find('s') {
                inner.dot_matches_all = !flags[..at].contains('-');
            }
            if after.starts_with(')') {
                self.group.dot_matches_all = inner.dot_matches_all;
            }
        }
        self.outer.push(std::mem::replace(&mut self.group, inner));
    }

    fn class(&mut self) {
        // `[^]` is any character in ECMA-262. Elsewhere, as in `[^]]`, that bracket is a member.
        if self
            .rest
            .strip_prefix("^]")
            .is_some_and(|after| !after.contains(']') || after.starts_with(['*', '+', '?', '{']))
        {
            self.eat("^]");
            return self.out += "(?s:.)";
        }
        let opening = if self.eat("^") { "[^" } else { "[" };
        self.out += opening;
        let starts_set = |text: &str| {
            text.starts_with("[:")
                || text
                    .strip_prefix('\\')
                    .is_some_and(|rest| rest.starts_with(['d', 'D', 'w', 'W', 's', 'S', 'p', 'P']))
        };
        let (mut is_first, mut in_range) = (true, false);
        while is_first || !self.eat("]") {
            let is_set = starts_set(self.rest);
            match self.next() {
                None => return,
                Some('[') if is_set && self.rest.contains(":]") => {
                    let name = self.through(']');
                    self.out.extend(["[", name]);
                }
                Some('\\') if self.eat("b") => self.out += r"\x08",
                Some('\\') => self.escape(),
                Some(c) => self.literal(c),
            }
            // A dash is a member unless it lies between two characters, the first of which ends no range.
            let ends = |after: &str| !after.starts_with(']') && !starts_set(after);
            in_range = !in_range && !is_set && self.rest.strip_prefix('-').is_some_and(ends) && self.eat("-");
            self.out.extend(in_range.then_some('-'));
            is_first = false;
        }
        self.out.push(']');
    }

    fn literal(&mut self, c: char) {
        self.out += &format!(r"\x{{{:x}}}", u32::from(c));
    }

    /// Translates what follows a backslash, the same way inside a class and outside.
    fn escape(&mut self) {
        let Some(c) = self.next() else { return self.out.push('\\') };
        let not = if c.is_ascii_uppercase() { "^" } else { "" };
        match c {
            'd' | 'D' => self.out += &format!("[{not}0-9]"),
            'w' | 'W' => self.out += &format!("[{not}0-9A-Za-z_]"),
            's' | 'S' => self.out += &format!("[{not}{SPACE}]"),
            'p' | 'P' | 'x' | 'u' if self.rest.starts_with('{') => {
                let name = self.through('}');
                self.out += &format!(r"\{c}{name}");
            }
            'u' if let Some(pair) = self.surrogate_pair() => self.literal(pair),
            'p' | 'P' | 'x' | 'u' => {
                let n_chars = if c == 'u' {
                    4
                } else if c == 'x' {
                    2
                } else {
                    1
                };
                let operand: String = (0..n_chars).filter_map(|_| self.next()).collect();
                self.out += &format!(r"\{c}{operand}");
            }
            '0' if !self.rest.starts_with(|c: char| c.is_ascii_digit()) => self.literal('\0'),
            'c' if self.rest.starts_with(|c: char| c.is_ascii_alphabetic()) => {
                let letter = self.next().unwrap_or_default();
                self.literal((letter as u8 % 32).into());
            }
            _ if c.is_ascii_alphanumeric() => self.out.extend(['\\', c]),
            _ => self.literal(c),
        }
    }

    /// Takes the rest of an escape such as `\ud83d\ude00`.
    fn surrogate_pair(&mut self) -> Option<char> {
        let (high, low) = self.rest.get(..10)?.split_once(r"\u")?;
        let units = [u16::from_str_radix(high, 16).ok()?, u16::from_str_radix(low, 16).ok()?];
        let pair = char::decode_utf16(units).next()?.ok().filter(|c| c.len_utf16() == 2)?;
        self.rest = &self.rest[10..];
        Some(pair)
    }
}
