//! Templates with the features of real ones: each has one family's way of writing a turn.

/// A template that lists its tools, with `assistant` for the inside of the assistant's message `m`.
fn chatml(assistant: &str, header: &str) -> String {
    format!(
        "{{% if tools %}}<|im_start|>system\n{{{{ tools | tojson }}}}<|im_end|>{{% endif %}}\
         {{% for m in messages %}}<|im_start|>{{{{ m.role ~ '\\n' }}}}\
         {{% if m.role == 'assistant' %}}{assistant}{{% elif m.role == 'tool' %}}<result>{{{{ m.content }}}}</result>\
         {{% else %}}{{{{ m.content }}}}{{% endif %}}<|im_end|>{{% endfor %}}\
         {{% if add_generation_prompt %}}<|im_start|>{{{{ 'assistant\\n{header}' }}}}{{% endif %}}"
    )
}

const THINKS: &str =
    r"{% if m.reasoning_content %}{{ '<think>\n' ~ m.reasoning_content ~ '\n</think>\n\n' }}{% endif %}";

/// `body` for each call `c` of the function `f`, with `separator` between them.
fn each_call(open: &str, body: &str, separator: &str, close: &str) -> String {
    format!(
        "{{% if m.tool_calls %}}{open}{{% for c in m.tool_calls %}}{{% set f = c.function %}}{body}\
         {{% if not loop.last %}}{separator}{{% endif %}}{{% endfor %}}{close}{{% endif %}}"
    )
}

/// Reasoning and text, and then calls.
fn after_text(open: &str, body: &str, separator: &str, close: &str) -> String {
    chatml(&format!("{THINKS}{{{{ m.content }}}}{}", each_call(open, body, separator, close)), "")
}

const OBJECT: &str = r#"{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}"#;
const LINE: &str = r"{{ '\n' }}";

/// JSON between tags, as in Qwen.
pub fn json() -> String {
    let open = format!("{{% if m.content %}}{LINE}{{% endif %}}");
    after_text(&open, &format!("<tool_call>{LINE}{OBJECT}{LINE}</tool_call>"), LINE, "")
}

/// The same, after a header that opens the reasoning.
pub fn always_thinking() -> String {
    let calls = each_call("", &format!("<tool_call>{OBJECT}</tool_call>"), "", "");
    chatml(&format!("<think>{{{{ m.reasoning_content }}}}</think>{{{{ m.content }}}}{calls}"), "<think>")
}

/// A list with ids of nine characters and no text beside it, as in Mistral.
pub fn list_with_ids() -> String {
    let body = r#"{% if c.id | length != 9 %}{{ raise_exception('ids have 9 characters') }}{% endif %}
{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}, "id": "{{ c.id }}"}"#;
    let calls = each_call("[CALLS][", body, ", ", "]");
    chatml(&format!("{calls}{{% if not m.tool_calls %}}{{{{ m.content }}}}{{% endif %}}"), "")
}

/// One call with no marker, as in Llama 3.
pub fn unmarked() -> String {
    let one = "{% if m.tool_calls | length > 1 %}{{ raise_exception('one call only') }}{% endif %}";
    let calls = each_call(one, &OBJECT.replace("\"arguments\"", "\"parameters\""), "", "");
    chatml(&format!("{calls}{{% if not m.tool_calls %}}{{{{ m.content }}}}{{% endif %}}"), "")
}

/// Values between tags without quotes, and with Python's words, as in Qwen3-Coder.
pub fn tagged() -> String {
    let body = r"<tool_call>{{ '\n<function=' ~ f.name ~ '>\n' }}{% for k, v in f.arguments | items %}
{{ '<parameter=' ~ k ~ '>\n' }}{{ v | tojson if v is mapping or v is sequence and v is not string else v | string }}
</parameter>
{% endfor %}</function>
</tool_call>";
    after_text("", body, LINE, "")
}

/// Tags that say whether a value is a string, as in DeepSeek V3.2.
pub fn typed_tags() -> String {
    let body = r#"<|invoke|>{{ f.name }}>{% for k, v in f.arguments | items %}<|arg|>{{ k }}" string="{{ v is string }}">
{{- v if v is string else v | tojson }}</<|arg|>>{% endfor %}</invoke>"#;
    after_text(r"{{ '\n\n' }}<|many|>", body, LINE, "</calls>")
}

/// Sorted objects with bare names and strings between tokens, as in Gemma 4.
pub fn quoted_by_tokens() -> String {
    let value = r#"{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ '{' }}
{%- for k, w in v | dictsort %}{{ k }}:{{ value(w) }}{{ '' if loop.last else ',' }}{% endfor %}}
{%- elif v is sequence %}[{% for w in v %}{{ value(w) }}{{ '' if loop.last else ',' }}{% endfor %}]
{%- else %}{{ v | tojson }}{% endif %}{% endmacro %}"#;
    value.to_owned() + &after_text("", "<|call>call:{{ f.name }}{{ value(f.arguments) }}<call|>", "", "")
}

/// Calls as in Python, with strings in single quotes.
pub fn pythonic() -> String {
    let body = r#"{{ f.name }}({% for k, v in f.arguments | items %}{{ k }}={% if v is string %}'
{{- (v | tojson)[1:-1] | replace('\\"', '"') | replace("'", "\\'") }}'{% else %}{{ v | string }}{% endif %}
{{- '' if loop.last else ', ' }}{% endfor %})"#;
    after_text("[", body, ", ", "]")
}

/// Indented JSON with numbered calls, and text between markers, as in Command R.
pub fn indented() -> String {
    let body = "{{ {'id': loop.index0, 'arguments': f.arguments, 'tool': f.name} | tojson(indent=2) }}";
    let text = "{% if m.content %}<|text|>{{ m.content }}<|/text|>{% endif %}";
    chatml(&format!("{text}{}", each_call("<|action|>[", body, ",", "]<|/action|>")), "")
}

/// The name only as part of the id, arguments only as text, and a list that it changes, as in Kimi K2.
pub fn named_ids() -> String {
    let body = "{% set _ = seen.ids.append(c.id) %}<|one|>{{ seen.ids.pop(0) }}<|args|>{{ '' + f.arguments }}<|/one|>";
    "{% set seen = namespace(ids=[]) %}".to_owned() + &after_text("<|many|>", body, "", "<|/many|>")
}

/// Channels, as in gpt-oss.
pub fn channels() -> String {
    "{% if tools %}<|start|>system<|message|>{{ tools | tojson }}<|end|>{% endif %}{% for m in messages %}\
     {% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}\
     {% if m.tool_calls %}{% set f = m.tool_calls[0].function %}<|start|>assistant to=functions.{{ f.name }}\
     <|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>\
     {% elif m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|return|>\
     {% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}\
     {% if add_generation_prompt %}<|start|>assistant{% endif %}"
        .to_owned()
}

/// Text and calls after the name of their recipient, as in functionary.
pub fn by_recipient() -> String {
    let calls = each_call("", r"{{ '>>>' ~ f.name ~ '\n' }}{{ f.arguments | tojson }}", "", "");
    chatml(&format!(r"{{% if m.content %}}{{{{ '>>>all\n' ~ m.content }}}}{{% endif %}}{calls}"), ">>>")
}

/// Markers of several words, which share their tags, as in Kimi K3.
pub fn sections() -> String {
    let section = |name: &str, inside: &str| format!("<|open|>{name}<|sep|>{inside}<|close|>{name}<|sep|>");
    let think = format!(
        "{{% if thinking is not false %}}{}{{% endif %}}",
        section("think", "{{ m.reasoning_content }}")
    );
    let calls = each_call("", &section("call", OBJECT), "", "");
    let header = "<|open|>' ~ ('answer' if thinking is false else 'think') ~ '<|sep|>";
    chatml(&format!("{think}{}{calls}", section("answer", "{{ m.content }}")), header)
}

/// No tools at all.
pub fn plain() -> String {
    testkit::CHATML.to_owned()
}

/// Arguments that cannot be read back.
pub fn lossy() -> String {
    after_text(
        "<call>",
        "{{ f.name }}{% for k, v in f.arguments | items %}<k>{{ k }}<v>{{ v | tojson | upper if v is boolean else v }}</v>{% endfor %}",
        "",
        "</call>",
    )
}

pub fn all() -> Vec<(&'static str, String)> {
    vec![
        ("json", json()),
        ("always_thinking", always_thinking()),
        ("list_with_ids", list_with_ids()),
        ("unmarked", unmarked()),
        ("tagged", tagged()),
        ("typed_tags", typed_tags()),
        ("quoted_by_tokens", quoted_by_tokens()),
        ("pythonic", pythonic()),
        ("indented", indented()),
        ("named_ids", named_ids()),
        ("channels", channels()),
        ("by_recipient", by_recipient()),
        ("sections", sections()),
        ("plain", plain()),
    ]
}
