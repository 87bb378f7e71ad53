//! Learns the markers around reasoning and text.

use super::probe::{NAMES, Probe, TEXT, THOUGHT, calling, one_argument};
use super::words::{after, before, between, blanks};
use super::{Block, Blocks, Marker, known};
use crate::models::chat::Message;

impl Marker {
    /// A marker for the trimmed `text`. The trailing whitespace becomes its pad.
    pub(super) fn new(text: &str) -> Self {
        let text = text.trim_start();
        Self { text: text.trim_end().to_owned(), pad: text[text.trim_end().len()..].to_owned() }
    }
}

impl Blocks {
    /// `output` without the empty reasoning that some templates start every turn with.
    pub(super) fn past_reasoning<'a>(&self, output: &'a str) -> &'a str {
        let markers = self.reasoning.iter().flat_map(|block| [&block.open.text, &block.close.text]);
        markers.fold(output, |output, marker| output.trim_start().strip_prefix(marker).unwrap_or(output))
    }
}

/// Learns the markers, and records in the probe's habits how the template takes a message's reasoning.
pub(super) fn learn(probe: &mut Probe<'_>) -> Blocks {
    let output = probe.output(&Message::assistant(TEXT)).unwrap_or_default();
    set_thinking(probe, false);
    let without_reasoning = probe.header().unwrap_or_default();
    set_thinking(probe, true);
    let (shown, header) = (shown_reasoning(probe), probe.header().unwrap_or_default());
    probe.question.variables.clear();
    let ending = &without_reasoning[probe.words.common_start(&header, &without_reasoning)..];
    let looks_open = shown.as_ref().is_some_and(|block| ending.trim_end().ends_with(&block.open.text));
    let text_header = looks_open.then(|| ending.to_owned());
    let header_looks_closed = shown.as_ref().is_some_and(|block| {
        header
            .trim_end()
            .strip_suffix(&block.close.text)
            .is_some_and(|rest| !rest.trim_end().ends_with(&block.open.text))
    });
    let reasoning = shown.or_else(|| {
        let mut block = known::reasoning(probe.source())?;
        let closed = before(&output, TEXT).and_then(|head| after(head, &block.close.text));
        block.close.pad = closed.map_or(block.close.pad, |closed| blanks(closed).to_owned());
        Some(block)
    });
    let mut blocks = Blocks { reasoning, header_looks_closed, text_header, ..Blocks::default() };
    let Some((head, tail)) = blocks.past_reasoning(&output).split_once(TEXT) else { return blocks };

    blocks.text.open = Marker::new(head);
    if blocks.text.open.text.ends_with(char::is_alphanumeric) {
        // A marker that ends in a word could be the start of a tool's name, so it takes in the whitespace after it.
        blocks.text.open.text += &std::mem::take(&mut blocks.text.open.pad);
    }
    (blocks.text.close, blocks.end) = text_ending(probe, tail, !blocks.text.open.text.is_empty());
    blocks
}

fn set_thinking(probe: &mut Probe<'_>, is_on: bool) {
    probe
        .question
        .variables
        .extend(["enable_thinking", "thinking"].map(|name| (name.to_owned(), is_on.into())));
}

/// Finds two markers in `tail`, which is what follows an answer's text: the one that closes the text, and the one that
/// ends the turn. Text has a closing marker only if it `was_opened` by a marker.
fn text_ending(probe: &Probe<'_>, tail: &str, was_opened: bool) -> (Marker, Marker) {
    let tags = probe.words.tags(tail);
    let mut close = 0;
    if let ([first, _, ..], true) = (&tags[..], was_opened) {
        // The closing marker may be longer than its first tag. All of it also appears between text and calls.
        let with_calls =
            probe.output(&Message { content: TEXT.into(), ..calling(&[one_argument()]) }).unwrap_or_default();
        let shared =
            between(&with_calls, TEXT, NAMES[0]).map_or(0, |joint| probe.words.common_start(tail, joint));
        close = probe.before_end_token(&tail[..first.end.max(shared)]).len();
    }
    let end = tags.into_iter().find(|tag| tag.start >= close).map_or("", |tag| &tail[tag]);
    (Marker::new(tail[..close].trim()), Marker::new(end))
}

/// The markers that the template puts around a message's reasoning. Templates read the reasoning from different fields,
/// so this tries each, and keeps the one that works in the habits.
fn shown_reasoning(probe: &mut Probe<'_>) -> Option<Block> {
    // Some templates keep the reasoning only beside calls.
    let answers = [(Message::assistant(TEXT), TEXT), (calling(&[one_argument()]), NAMES[0])];
    let found = ["reasoning_content", "thinking", "reasoning", "tool_plan"].into_iter().find_map(|field| {
        probe.habits.reasoning_field = Some(field);
        answers.iter().find_map(|(answer, word)| reasoning_before(probe, answer, word))
    });
    if found.is_none() {
        probe.habits.reasoning_field = None;
    }
    let all = Message {
        content: TEXT.into(),
        reasoning_content: Some(THOUGHT.into()),
        ..calling(&[one_argument()])
    };
    probe.habits.lacks_text_beside_reasoning = probe.output(&all).is_err();
    found
}

/// The markers around reasoning that is added to `answer`. `word` is the first made-up word in the answer itself.
fn reasoning_before(probe: &Probe<'_>, answer: &Message, word: &str) -> Option<Block> {
    let words = probe.words;
    let thoughtful = Message { reasoning_content: Some(THOUGHT.into()), ..answer.clone() };
    let (shared, output) = probe.split_turn(&thoughtful).ok()?;

    let mut open = Marker::new(before(&output, THOUGHT)?);
    if open.text.is_empty() {
        // The header has opened the reasoning, and may have closed it again.
        let header = probe.header().ok()?;
        let rest = &header[words.common_start(&header, &shared)..];
        let opened = if words.first_tag(rest).is_some() { &shared } else { &header };
        open = Marker::new(&format!("{}{}", &opened[words.tags(opened).pop()?.start..], blanks(&output)));
    }

    // Text that also comes before `word` without any reasoning opens the answer, and is not part of the closing marker.
    let (joint, plain) = (between(&output, THOUGHT, word)?, probe.output(answer).ok()?);
    let tag = words.first_tag(joint)?;
    let end = joint.len() - words.common_end(&joint[tag.end..], before(&plain, word)?);
    let text = joint[..end].trim_end();
    let pad = if word == TEXT { blanks(&joint[text.len()..]) } else { "" };
    Some(Block { open, close: Marker { text: text.trim_start().to_owned(), pad: pad.to_owned() } })
}
