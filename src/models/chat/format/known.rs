//! Formats that certain families of models are known to write, although their templates do not show them.

use serde_json::Value;

use super::probe::Probe;
use super::{Block, Blocks, BodyPart, CallFormat, Marker};
use crate::models::chat::habits::one_line;

/// A way to write calls into a message's text, for a template that has no place for them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::models::chat) enum CallWriter {
    /// JSON between `<tool_call>` tags. This is the default, since many models know it from Hermes and Qwen.
    Plain,
    /// A JSON list after `<|tool_call|>`, as Granite 3 writes.
    List,
    /// A list of Python calls, as LFM2 writes.
    Python,
}

impl CallWriter {
    /// The style that a template's source points to, by naming its tag or by how it introduces the list of tools.
    pub(super) fn mentioned_in(source: &str) -> Option<Self> {
        let signs =
            [("<tool_call>", Self::Plain), ("<|tool_call|>", Self::List), ("List of tools: ", Self::Python)];
        signs.into_iter().find(|(sign, _)| source.contains(sign)).map(|(_, writer)| writer)
    }

    /// Writes calls. Each is given as its tool's name, its arguments as JSON text, and the same arguments as an object.
    pub(in crate::models::chat) fn write<'a>(
        self,
        calls: impl Iterator<Item = (String, &'a str, &'a Value)>,
    ) -> String {
        let calls = calls.map(|(name, text, object)| {
            if self != Self::Python {
                return format!(r#"{{"name": {}, "arguments": {text}}}"#, one_line(&name.into()));
            }
            let members = object.as_object().into_iter().flatten();
            let members: Vec<_> =
                members.map(|(name, value)| format!("{name}={}", one_line(value))).collect();
            format!("{name}({})", members.join(", "))
        });
        let (open, separator, close) = match self {
            Self::Plain => ("<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"),
            Self::List => ("<|tool_call|>[", ", ", "]"),
            Self::Python => ("<|tool_call_start|>[", ", ", "]<|tool_call_end|>"),
        };
        format!("{open}{}{close}", calls.collect::<Vec<_>>().join(separator))
    }
}

/// Whether `tag` is one that the library itself writes for a template without calls or results.
pub(super) fn writes(tag: &str) -> bool {
    ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"].contains(&tag)
}

/// The markers of reasoning, for a template that mentions them but drops a message's reasoning.
pub(super) fn reasoning(source: &str) -> Option<Block> {
    let blocks = [("<think>\n", "</think>\n\n"), ("[THINK]", "[/THINK]")];
    let blocks = blocks.map(|(open, close)| Block { open: Marker::new(open), close: Marker::new(close) });
    blocks.into_iter().find(|block| source.contains(&block.open.text) || source.contains(&block.close.text))
}

/// Adds the other ways in which a family of models writes its calls.
pub(super) fn add_spellings(probe: &Probe<'_>, calls: &mut CallFormat, blocks: &mut Blocks) {
    let opens_with = |text| calls.openings[0].pattern == probe.pattern(text);
    let mut openings = Vec::new();
    if opens_with("to=functions.") {
        // gpt-oss mostly names the channel first, and may tell the user what it is about to do.
        openings = vec!["<|channel|>commentary to=functions.", "<|channel|>analysis to=functions."];
        if let Some(BodyPart::Between(joints)) = calls.body.get_mut(1) {
            for channel in ["", "<|channel|>commentary", "<|channel|>analysis"] {
                let kinds = ["", " json", " code", " <|constrain|>json", "<|constrain|>json"];
                joints.extend(kinds.map(|kind| probe.pattern(&format!("{channel}{kind}<|message|>"))));
            }
        }
        let (open, close) = ("<|channel|>commentary<|message|>", "<|end|><|start|>assistant");
        blocks.preamble = Some(Block { open: Marker::new(open), close: Marker::new(close) });
    } else if opens_with(r#"{"name": ""#) {
        // Llama 3 may copy the start of the tool's definition, or open with the tag of its built-in tools.
        openings.push(r#"{"type": "function", "name": ""#);
        if probe.words.markers.longest_at("<|python_tag|>").is_some() {
            openings
                .extend([r#"<|python_tag|>{"name": ""#, r#"<|python_tag|>{"type": "function", "name": ""#]);
        }
    }
    calls.openings.extend(openings.into_iter().filter_map(|text| probe.opening(text, false)));
}
