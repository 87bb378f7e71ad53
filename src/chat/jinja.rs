//! Jinja as `transformers` sets it up for chat templates.

use std::io;
use std::time::SystemTime;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Kwargs;
use minijinja::{Environment, Error, ErrorKind, Value};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};

const NAME: &str = "chat_template";

/// A template comes with a downloaded model, so the steps that it may take are bounded.
const FUEL: u64 = 50_000_000;

pub(super) fn compile(source: &str) -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
    environment.add_function("strftime_now", |format: &str| {
        strftime(format, SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs())
    });
    environment.add_filter("tojson", tojson);
    environment.add_template_owned(NAME, without_generation_tags(source))?;
    Ok(environment)
}

pub(super) fn render(environment: &Environment<'_>, variables: Value) -> Result<String, Error> {
    environment.get_template(NAME)?.render(variables)
}

fn invalid(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

/// `{% generation %}` marks the assistant's text for training, and renders its body unchanged.
fn without_generation_tags(source: &str) -> String {
    let tags = source.split("{%").enumerate().map(|(index, part)| {
        let tag =
            part.split_once("%}").filter(|_| index > 0).map(|(tag, _)| tag.trim_matches(['-', '+', ' ']));
        match tag {
            Some("generation") => part.replacen("generation", "if true", 1),
            Some("endgeneration") => part.replacen("endgeneration", "endif", 1),
            _ => part.to_owned(),
        }
    });
    tags.collect::<Vec<_>>().join("{%")
}

/// Python's `json.dumps`. Jinja's own filter escapes `<`, `>`, `&` and `'` for HTML.
fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent: Option<u8> = options.get("indent")?;
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        return Err(invalid("tojson does not support ensure_ascii=true"));
    }
    options.assert_all_used()?;
    let mut json = Vec::new();
    let written = match indent.map(|width| vec![b' '; width.into()]) {
        Some(indent) => {
            value.serialize(&mut Serializer::with_formatter(&mut json, PrettyFormatter::with_indent(&indent)))
        }
        None => value.serialize(&mut Serializer::with_formatter(&mut json, Spaced)),
    };
    written.map_err(invalid)?;
    String::from_utf8(json).map_err(invalid)
}

/// One line, with a space after each comma and colon.
struct Spaced;

impl Formatter for Spaced {
    fn begin_array_value<W: io::Write + ?Sized>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        out.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: io::Write + ?Sized>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(out, first)
    }

    fn begin_object_value<W: io::Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(b": ")
    }
}

/// Formats a Unix time in UTC, with the directives that templates use to state the date.
fn strftime(format: &str, seconds: u64) -> Result<String, Error> {
    const MONTHS: &str =
        "January February March April May June July August September October November December";
    const WEEKDAYS: &str = "Thursday Friday Saturday Sunday Monday Tuesday Wednesday";

    let days = seconds / 86_400;
    let (mut year, mut month, mut day) = (1970u64, 1, days + 1);
    loop {
        let leap = year.is_multiple_of(4) && (!year.is_multiple_of(100) || year.is_multiple_of(400));
        let len = [31, 28 + u64::from(leap), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31][month - 1];
        if day <= len {
            break;
        }
        (year, month, day) = (year + u64::from(month == 12), month % 12 + 1, day - len);
    }
    let month_name = MONTHS.split(' ').nth(month - 1).unwrap_or_default();
    let weekday = WEEKDAYS.split(' ').nth((days % 7) as usize).unwrap_or_default();

    let (mut text, mut chars) = (String::new(), format.chars());
    while let Some(c) = chars.next() {
        if c != '%' {
            text.push(c);
            continue;
        }
        text += &match chars.next() {
            Some('Y') => year.to_string(),
            Some('m') => format!("{month:02}"),
            Some('d') => format!("{day:02}"),
            Some('B') => month_name.to_owned(),
            Some('b') => month_name[..3].to_owned(),
            Some('A') => weekday.to_owned(),
            Some('a') => weekday[..3].to_owned(),
            Some('H') => format!("{:02}", seconds / 3600 % 24),
            Some('M') => format!("{:02}", seconds / 60 % 60),
            Some('S') => format!("{:02}", seconds % 60),
            Some('%') => "%".to_owned(),
            _ => return Err(invalid(format!("strftime_now does not support the format {format:?}"))),
        };
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dates_follow_the_calendar() {
        assert_eq!(strftime("%a %d %b %Y", 0).unwrap(), "Thu 01 Jan 1970");
        assert_eq!(
            strftime("%A, %B %d, %Y %H:%M:%S", 1_709_210_096).unwrap(),
            "Thursday, February 29, 2024 12:34:56"
        );
        assert_eq!(strftime("%Y-%m-%d", 1_735_689_599).unwrap(), "2024-12-31");
        assert!(strftime("%j", 0).is_err());
    }
}
