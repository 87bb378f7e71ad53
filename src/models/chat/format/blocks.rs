//! Learns the markers around reasoning and text.

use super::probe::{NAMES, Probe, TEXT, THOUGHT, calling, simple};
use super::words::{after, before, between, blanks};
use super::{Block, Blocks, Marker, known};
use crate::models::chat::Message;

impl Marker {
    /// `text` without the whitespace around it.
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

pub(super) fn learn(probe: &mut Probe<'_>) -> Blocks {
    let output = probe.output(&Message::assistant(TEXT)).unwrap_or_default();
    set_thinking(probe, false);
    let without_reasoning = probe.header().unwrap_or_default();
    set_thinking(probe, true);
    let (shown, header) = (shown_reasoning(probe), probe.header().unwrap_or_default());
    probe.question.variables.clear();
    let text_header =
        Some(without_reasoning[probe.words.common_start(&header, &without_reasoning)..].to_owned())
            .filter(|rest| shown.as_ref().is_some_and(|block| rest.trim_end().ends_with(&block.open.text)));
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
        // Without what ends it, the word could be the start of a tool's name.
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

/// What closes text, which only text that was opened has, and what ends the turn. Both are in `tail`.
fn text_ending(probe: &Probe<'_>, tail: &str, was_opened: bool) -> (Marker, Marker) {
    let tags = probe.words.tags(tail);
    let mut close = 0;
    if let ([first, _, ..], true) = (&tags[..], was_opened) {
        // It may be several words, which then come before calls too.
        let with_calls =
            probe.output(&Message { content: TEXT.into(), ..calling(&[simple()]) }).unwrap_or_default();
        let shared =
            between(&with_calls, TEXT, NAMES[0]).map_or(0, |joint| probe.words.common_start(tail, joint));
        close = probe.before_end_token(&tail[..first.end.max(shared)]).len();
    }
    let end = tags.into_iter().find(|tag| tag.start >= close).map_or("", |tag| &tail[tag]);
    (Marker::new(tail[..close].trim()), Marker::new(end))
}

/// The markers that the template puts around a message's reasoning, under whichever name it looks for that.
fn shown_reasoning(probe: &mut Probe<'_>) -> Option<Block> {
    // Some templates keep the reasoning only beside calls.
    let answers = [(Message::assistant(TEXT), TEXT), (calling(&[simple()]), NAMES[0])];
    let found = ["reasoning_content", "thinking", "reasoning", "tool_plan"].into_iter().find_map(|field| {
        probe.habits.reasoning_field = Some(field);
        answers.iter().find_map(|(answer, word)| reasoning_before(probe, answer, word))
    });
    if found.is_none() {
        probe.habits.reasoning_field = None;
    }
    let all =
        Message { content: TEXT.into(), reasoning_content: Some(THOUGHT.into()), ..calling(&[simple()]) };
    probe.habits.lacks_text_beside_reasoning = probe.output(&all).is_err();
    found
}

/// The markers around reasoning in `answer`, whose own first word is `word`.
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

    // What stands there without reasoning too is the answer's own opening.
    let (joint, plain) = (between(&output, THOUGHT, word)?, probe.output(answer).ok()?);
    let tag = words.first_tag(joint)?;
    let end = joint.len() - words.common_end(&joint[tag.end..], before(&plain, word)?);
    let text = joint[..end].trim_end();
    let pad = if word == TEXT { blanks(&joint[text.len()..]) } else { "" };
    Some(Block { open, close: Marker { text: text.trim_start().to_owned(), pad: pad.to_owned() } })
}
