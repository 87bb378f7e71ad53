//! Translates a schema's patterns from the syntax of ECMA-262 into that of the `regex` crate.
//!
//! Syntax that only the `regex` crate has, such as `(?i)` and `[[:alpha:]]`, passes through unchanged, since pydantic
//! and schemars put patterns into schemas that were written for that crate.

/// The members of ECMA-262's `\s`.
const SPACE: &str = r"\t-\r\x20\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff";
/// ECMA-262's `.`, which matches anything but a line break.
const DOT: &str = r"[^\n\r\u2028\u2029]";

pub(super) struct TranslatedPattern {
    pub pattern: String,
    /// False if the translation allows more than the original, because the `regex` crate lacks look-arounds and
    /// back-references, and the lexer lacks word boundaries.
    pub is_exact: bool,
}

/// What is known of a group whose `)` has not been read yet.
#[derive(Clone, Copy, Default)]
struct Group {
    /// If the group is a look-around, its offset in the output. The output is cut back to there when the group closes.
    look_around_start: Option<usize>,
    /// Whether the flag `s` is on.
    dot_matches_all: bool,
}

struct Translator<'a> {
    rest: &'a str,
    out: String,
    is_exact: bool,
    /// The innermost open group, or the pattern as a whole.
    group: Group,
    /// The groups around `group`, outermost first.
    outer: Vec<Group>,
}

pub(super) fn translate(pattern: &str) -> TranslatedPattern {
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
    TranslatedPattern { pattern: translator.out, is_exact: translator.is_exact }
}

impl<'a> Translator<'a> {
    fn next(&mut self) -> Option<char> {
        self.rest.chars().next().inspect(|c| self.rest = &self.rest[c.len_utf8()..])
    }

    fn eat(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    /// Consumes and returns the text up to and including `end`, or all of it if there is no `end`.
    fn take_through(&mut self, end: char) -> &'a str {
        let taken;
        (taken, self.rest) = self.rest.split_at(self.rest.find(end).map_or(self.rest.len(), |at| at + 1));
        taken
    }

    /// Writes `stand_in` in place of a construct that cannot be translated. It must match at least as much.
    fn loosen(&mut self, stand_in: &str) {
        self.is_exact = false;
        self.out += stand_in;
    }

    /// Translates the construct that starts with `c`, outside a class.
    fn item(&mut self, c: char) {
        match c {
            '.' if !self.group.dot_matches_all => self.out += DOT,
            '{' if !self.rest.starts_with(|c: char| c.is_ascii_digit() || c == ',') => self.out += r"\{",
            '[' => self.class(),
            '(' => self.open_group(),
            ')' => {
                let closed = std::mem::replace(&mut self.group, self.outer.pop().unwrap_or_default());
                match closed.look_around_start {
                    Some(start) => {
                        self.out.truncate(start);
                        self.loosen("(?:)");
                    }
                    None => self.out.push(')'),
                }
            }
            '\\' if self.eat("b") || self.eat("B") => self.loosen("(?:)"),
            '\\' if self.rest.starts_with("k<") => {
                self.take_through('>');
                self.loosen("(?s:.*)");
            }
            '\\' if self.rest.starts_with(|c| matches!(c, '1'..='9')) => {
                self.rest = self.rest.trim_start_matches(|c: char| c.is_ascii_digit());
                self.loosen("(?s:.*)");
            }
            // `\Z` is Python's anchor for the end of the text.
            '\\' if self.eat("Z") => self.out += r"\z",
            '\\' => self.escape(),
            _ => self.out.push(c),
        }
    }

    fn open_group(&mut self) {
        let is_look_around = ["?=", "?!", "?<=", "?<!"].into_iter().any(|opening| self.eat(opening));
        let mut inner = Group { look_around_start: is_look_around.then_some(self.out.len()), ..self.group };
        self.out.push('(');
        if let Some(rest) = self.rest.strip_prefix('?') {
            let after = rest.trim_start_matches(['i', 'm', 's', 'x', 'u', 'U', 'R', '-']);
            let flags = &rest[..rest.len() - after.len()];
            if let Some(at) = flags.find('s') {
                inner.dot_matches_all = !flags[..at].contains('-');
            }
            // Flags on their own, as in `(?s)`, apply to the rest of the enclosing group.
            if after.starts_with(')') {
                self.group.dot_matches_all = inner.dot_matches_all;
            }
        }
        self.outer.push(std::mem::replace(&mut self.group, inner));
    }

    /// Translates a character class, after its `[`.
    fn class(&mut self) {
        // In ECMA-262, `[^]` is any character. Other dialects read that `]` as a member, as in `[^]]`. It is taken the
        // first way if a repetition follows, or if no later `]` could close the class.
        if self
            .rest
            .strip_prefix("^]")
            .is_some_and(|after| !after.contains(']') || after.starts_with(['*', '+', '?', '{']))
        {
            self.eat("^]");
            self.out += "(?s:.)";
            return;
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
                    let name = self.take_through(']');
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
                let name = self.take_through('}');
                self.out += &format!(r"\{c}{name}");
            }
            'u' if let Some(pair) = self.surrogate_pair() => self.literal(pair),
            'p' | 'P' | 'x' | 'u' => {
                let n_chars = match c {
                    'u' => 4,
                    'x' => 2,
                    _ => 1,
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

    /// Consumes the rest of an escape such as `\ud83d\ude00`, after its first `\u`, and returns its character.
    fn surrogate_pair(&mut self) -> Option<char> {
        let (high, low) = self.rest.get(..10)?.split_once(r"\u")?;
        let units = [u16::from_str_radix(high, 16).ok()?, u16::from_str_radix(low, 16).ok()?];
        let pair = char::decode_utf16(units).next()?.ok().filter(|c| c.len_utf16() == 2)?;
        self.rest = &self.rest[10..];
        Some(pair)
    }
}
