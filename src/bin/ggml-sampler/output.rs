//! Printing text that a model or a file supplied, without letting it drive the terminal.

use std::io::{self, IsTerminal, Write};

use ggml_sampler::{Ranking, Sample, Token};
use serde::Serialize;

/// `text` with its control characters spelt out, but for line feeds and tabs.
pub fn printable(text: &str) -> String {
    let spell = |c: char| match c {
        '\n' | '\t' => c.to_string(),
        _ if c.is_control() => c.escape_default().to_string(),
        _ => c.to_string(),
    };
    text.chars().map(spell).collect()
}

/// Prints at once: exactly to a file or a pipe, and harmlessly to a terminal.
pub fn text(text: &str) -> io::Result<()> {
    let mut out = io::stdout().lock();
    if out.is_terminal() {
        out.write_all(printable(text).as_bytes())?;
    } else {
        out.write_all(text.as_bytes())?;
    }
    out.flush()
}

/// Prints to standard error, and dimly on a terminal.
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
        // JSON itself lets DEL and the 8-bit controls through, and some readers split lines at the last two.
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
    /// Whichever of the raw and the final ones were read back.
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
