//! Jinja as `transformers` sets it up for chat templates.

use jiff::ZonedDateTime;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{Environment, Error, Value};

use super::list;
use super::python::{self, invalid};

const NAME: &str = "chat_template";

/// The most steps that a rendering may take. A template comes with a downloaded model, so it cannot be trusted to end.
const FUEL: u64 = 50_000_000;

pub(super) fn compile(source: &str) -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
    environment.add_function("strftime_now", |format: &str| {
        python::strftime(format, ZonedDateTime::now().datetime())
    });
    environment.add_function("namespace", list::namespace);
    environment.add_filter("tojson", python::tojson);
    environment.add_filter("indent", python::indent);
    environment.add_filter("string", python::str);
    environment.set_formatter(|out, _, value| Ok(out.write_str(&python::str(value))?));
    // MiniJinja iterates over none, and counts neither strings nor mappings as sequences.
    environment
        .add_test("iterable", |value: &Value| !value.is_none() && minijinja::tests::is_iterable(value));
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::String | ValueKind::Map) || minijinja::tests::is_sequence(value)
    });
    // Python's Jinja reads every kind of line end in a template as a line feed.
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    environment.add_template_owned(NAME, without_generation_tags(&source))?;
    Ok(environment)
}

pub(super) fn render(environment: &Environment<'_>, variables: Value) -> Result<String, Error> {
    environment.get_template(NAME)?.render(variables)
}

/// Rewrites `{% generation %}` blocks as `{% if true %}`. In `transformers` that tag marks the assistant's text for
/// training, and renders its body unchanged.
fn without_generation_tags(source: &str) -> String {
    let tags = source.split("{%").enumerate().map(|(index, part)| {
        let tag =
            part.split_once("%}").filter(|_| index > 0).map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        match tag {
            Some("generation") => part.replacen("generation", "if true", 1),
            Some("endgeneration") => part.replacen("endgeneration", "endif", 1),
            _ => part.to_owned(),
        }
    });
    tags.collect::<Vec<_>>().join("{%")
}
