//! Printing text that a model or a file supplied, without letting it drive the terminal.

use std::io::{self, IsTerminal, Write};

use ggml_sampler::{Ranking, Sample, Token};
use serde::Serialize;

/// Replaces the control characters in `text` with escapes such as `\u{1b}`. Line feeds and tabs are kept.
pub fn printable(text: &str) -> String {
    let spell = |c: char| match c {
        '\n' | '\t' => c.to_string(),
        _ if c.is_control() => c.escape_default().to_string(),
        _ => c.to_string(),
    };
    text.chars().map(spell).collect()
}

/// Prints to standard output, and flushes. A terminal gets the [`printable`] form, and a file or a pipe the exact text.
pub fn text(text: &str) -> io::Result<()> {
    let mut out = io::stdout().lock();
    if out.is_terminal() {
        out.write_all(printable(text).as_bytes())?;
    } else {
        out.write_all(text.as_bytes())?;
    }
    out.flush()
}

/// Prints a side note to standard error. On a terminal it is dimmed.
pub fn aside(text: &str) {
    let (dim, plain) = if io::stderr().is_terminal() { ("\x1b[2m", "\x1b[0m") } else { ("", "") };
    let _ = write!(io::stderr(), "{dim}{}{plain}", printable(text));
}

pub fn warn(message: &str) {
    let _ = writeln!(io::stderr(), "warning: {}", printable(message));
}

/// Prints one line of JSON.
pub fn json(value: &impl Serialize) -> io::Result<()> {
    let mut line = String::new();
    for c in serde_json::to_string(value)?.chars() {
        // serde_json does not escape DEL, the 8-bit control characters, or Unicode's line and paragraph separators.
        // Some readers would split a line at those separators.
        if c.is_control() || matches!(c, '\u{2028}' | '\u{2029}') {
            line += &format!("\\u{:04x}", u32::from(c));
        } else {
            line.push(c);
        }
    }
    line.push('\n');
    text(&line)
}

/// A draw's log-probabilities in JSON.
#[derive(Serialize)]
pub struct Logprobs {
    logprob: Option<f32>,
    top: Vec<(Token, f32)>,
}

impl Logprobs {
    /// Takes the model's raw log-probabilities if they were read back, and otherwise those after the samplers.
    pub fn of(sample: &Sample) -> Self {
        let ranking = if sample.logprob(Ranking::Raw).is_some() { Ranking::Raw } else { Ranking::Final };
        let top = sample.top(ranking).iter().map(|entry| (entry.token, entry.logprob)).collect();
        Self { logprob: sample.logprob(ranking), top }
    }
}

#[test]
fn escape_codes_are_spelt_out() {
    assert_eq!(printable("é\t\x1b[2J\u{9b}1m\r\x07\n"), "é\t\\u{1b}[2J\\u{9b}1m\\r\\u{7}\n");
}
