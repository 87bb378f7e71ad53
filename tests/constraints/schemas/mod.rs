//! JSON Schemas: what their grammars allow, and what is refused or relaxed.

mod cases;
mod promise;
mod refusals;

use serde_json::Value;

/// What Python's `json.dumps` writes for `value`.
fn python(value: &Value) -> String {
    let join = |parts: Vec<String>| parts.join(", ");
    match value {
        Value::Array(items) => format!("[{}]", join(items.iter().map(python).collect())),
        Value::Object(members) => {
            let member =
                |(name, value): (&String, _)| format!("{}: {}", python(&name.as_str().into()), python(value));
            format!("{{{}}}", join(members.iter().map(member).collect()))
        }
        Value::Number(number) if number.is_f64() => {
            let float = number.as_f64().unwrap();
            let scientific = format!("{float:e}");
            let (mantissa, exponent) = scientific.split_once('e').unwrap();
            match exponent.parse::<i32>().unwrap() {
                -4..16 if float.fract() == 0.0 => format!("{float}.0"),
                -4..16 => float.to_string(),
                exponent => format!("{mantissa}e{exponent:+03}"),
            }
        }
        _ => {
            let ascii = |unit: u16| {
                if unit < 0x7f { char::from(unit as u8).into() } else { format!("\\u{unit:04x}") }
            };
            value.to_string().encode_utf16().map(ascii).collect()
        }
    }
}
