//! Random schemas and values, from pools small enough that they often meet.

use serde_json::{Map, Value, json};

const NAMES: [&str; 8] = ["a", "ab", "b", "", "é", "q\"\\/", "\n😀", "x1"];
const TEXTS: [&str; 18] = [
    "", "a", "ab", "abab", "b", "x1", "José", "a/b", "C:\\t", "C:\t", "\"", "😀", "é😀é", "\0\u{7f}", "a b",
    "a\nb", "12", "日本",
];
const PATTERNS: [&str; 24] = [
    "^a(b+)?$",
    "^(a{2})?b?$",
    "^a",
    "b$",
    "ab",
    "^a$",
    "^(a|ab)$",
    "^$|é",
    "^[a-b]+$",
    r"^C:[^\\]+$",
    r"^C:\\t$",
    r#"["\\]"#,
    r#"^[^"]*$"#,
    r"^\w\d?$",
    r"^\S+( \S+)?$",
    r"^(\w+\s?){1,3}$",
    "/",
    r"\n",
    "^[^a-z]{1,2}$",
    "^[é-ü😀-😎]+$",
    "^[^😀]$",
    r"^[\x00-\x1f]",
    "(^a|b)(b$|1)",
    r"^\p{L}{2,4}$",
];
const FORMATS: [&str; 10] =
    ["date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];
const NUMBERS: &str = "[0, 1, -1, 2, 3, 7, 10, 14, 21, 100, -100, 999, 1000, 86400, 0.5, -0.5, 0.25, 0.07, 0.21, 1.5, 2.75, \
    -3.125, 99.99, 0.001, 1e-5, 2.5e-7, -3e-9, 5e-324, 1e-100, 0.9999999999999999, 1.0000000000000002, 1e16, -1.5e22, \
    1e300, 1.7976931348623157e308, 9007199254740991, 9007199254740993, -9223372036854775808, 18446744073709551615]";
const STEPS: &str = "[1, 2, 3, 7, 10, 60, 1000, 0.5, 0.25, 0.07, 1.5, 0.001, 1e-5]";
const TYPES: [&str; 7] = ["null", "boolean", "integer", "number", "string", "array", "object"];

/// SplitMix64.
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, n: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ mixed >> 31) % n as u64) as usize
    }

    pub fn pick<T: Clone>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())].clone()
    }

    fn one_in(&mut self, n: usize) -> bool {
        self.below(n) == 0
    }

    fn number(&mut self, pool: &str) -> Value {
        self.pick(&serde_json::from_str::<Vec<Value>>(pool).unwrap())
    }

    fn some<T, C: FromIterator<T>>(
        &mut self,
        least: usize,
        most: usize,
        mut make: impl FnMut(&mut Self) -> T,
    ) -> C {
        (0..least + self.below(most - least + 1)).map(|_| make(self)).collect()
    }

    pub fn value(&mut self, depth: usize) -> Value {
        match self.below(if depth == 0 { 6 } else { 10 }) {
            0 => self.pick(&[json!(null), json!(true), json!(false)]),
            1..=3 => self.number(NUMBERS),
            4 | 5 => self.pick(&TEXTS).into(),
            6 => Value::Array(self.some(0, 3, |random| random.value(depth - 1))),
            _ => {
                Value::Object(self.some(0, 2, |random| (random.pick(&NAMES).into(), random.value(depth - 1))))
            }
        }
    }

    /// A schema with a definition that its parts may refer to, the definition's own included.
    pub fn document(&mut self) -> Value {
        let mut root = self.keywords(2, false);
        root.insert("$defs".into(), json!({"d": self.keywords(1, false)}));
        root.into()
    }

    fn schema(&mut self, depth: usize, is_nested: bool) -> Value {
        if self.one_in(12) { self.one_in(2).into() } else { self.keywords(depth, is_nested).into() }
    }

    fn keywords(&mut self, depth: usize, is_nested: bool) -> Map<String, Value> {
        let kind = self.pick(&TYPES[if depth == 0 { 0..5 } else { 2..7 }]);
        let kind = if depth > 0 && self.one_in(3) { "object" } else { kind };
        let inner = |random: &mut Self| random.schema(depth.saturating_sub(1), true);
        let beside = |random: &mut Self| random.schema(depth.saturating_sub(1), is_nested);
        let own: &[_] = match kind {
            "integer" | "number" => {
                &["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"]
            }
            "string" => &["minLength", "maxLength", "pattern"],
            "array" => &["items", "prefixItems", "minItems", "maxItems"],
            "object" => &[
                "properties",
                "required",
                "additionalProperties",
                "patternProperties",
                "minProperties",
                "maxProperties",
                "propertyNames",
            ],
            _ => &[],
        };
        let mut keywords: Vec<_> = own.iter().copied().filter(|_| self.below(5) < 2).collect();
        keywords.extend(["const", "enum", "format"].into_iter().filter(|_| self.one_in(20)));
        keywords.extend(["allOf", "anyOf", "oneOf"].into_iter().filter(|_| depth > 0 && self.one_in(8)));
        keywords.extend((is_nested && self.one_in(6)).then_some("$ref"));
        keywords.extend((!self.one_in(5)).then_some("type"));
        let value = |random: &mut Self, keyword| match keyword {
            "type" if random.one_in(5) => json!([
                kind,
                random.pick(&TYPES.map(|other| if other == kind { "null" } else { other })[1..])
            ]),
            "type" => kind.into(),
            "const" => random.value(1),
            "enum" => Value::Array(random.some(1, 6, |random| random.value(1))),
            "allOf" | "anyOf" | "oneOf" => Value::Array(random.some(1, 3, beside)),
            "$ref" => random.pick(&["#", "#/$defs/d"]).into(),
            "multipleOf" => random.number(STEPS),
            "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" => random.number(NUMBERS),
            "pattern" => random.pick(&PATTERNS).into(),
            "format" => random.pick(&FORMATS).into(),
            "items" | "additionalProperties" if random.one_in(3) => false.into(),
            "items" | "additionalProperties" | "propertyNames" => inner(random),
            "prefixItems" => Value::Array(random.some(1, 2, inner)),
            "properties" => {
                Value::Object(random.some(1, 4, |random| (random.pick(&NAMES).into(), inner(random))))
            }
            "patternProperties" => {
                Value::Object(random.some(1, 2, |random| (random.pick(&PATTERNS).into(), inner(random))))
            }
            "required" => {
                json!(random.some::<_, std::collections::BTreeSet<_>>(0, 2, |random| random.pick(&NAMES)))
            }
            _ => (random.below(3) + if keyword.starts_with("max") { random.below(4) } else { 0 }).into(),
        };
        keywords.into_iter().map(|keyword| (keyword.to_owned(), value(self, keyword))).collect()
    }
}
