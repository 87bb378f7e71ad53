//! Learns what a template writes around and between calls, and checks that they can be read back.

use serde_json::{Value, json};

use super::probe::{IDS, KEYS, NAMES, Probe, TEXT, VALUES, calling, one_argument};
use super::words::{after, blanks};
use super::{Atom, Blocks, BodyPart, CallFormat, Opening, Unclear, arguments, known};
use crate::constraint::schema::Syntax;
use crate::models::chat::Message;
use crate::models::chat::controls::Segment;
use crate::models::chat::turn::read_calls;

/// A made-up word that replaces a call's arguments in a rendering.
const ARGUMENTS: &str = "Zqarguments";
/// A string that every kind of escaping would change.
const AWKWARD: &str = "Zq \"a\" 'b' \\c\n\t<d> & é {[(, )]} z";

/// Learns the format of calls. If the template does not show tools, this also writes the example call in the habits.
pub(super) fn learn(probe: &mut Probe<'_>, blocks: &mut Blocks) -> Result<CallFormat, Unclear> {
    let (syntax, written) =
        arguments::learn(probe).ok_or("its arguments are neither JSON nor between tags")?;
    let mut calls = frame(probe, blocks, syntax, &written).ok_or("its calls are not all written alike")?;
    if calls.openings.is_empty() || calls.body.iter().any(|part| probe.ends_generation(part)) {
        return Err("its calls hold an end token".into());
    }
    check(probe, blocks, &calls)?;
    known::add_spellings(probe, &mut calls, blocks);

    if probe.habits.example_call.is_some() {
        let output = probe.output(&calling(&[one_argument()]))?;
        let example = probe.without_ending(blocks.past_reasoning(&output), blocks).trim().to_owned();
        let names =
            [(NAMES[0], "tool_name"), (KEYS[0], "parameter"), (VALUES[0], "value"), (IDS[0], "a1b2c3d4e")];
        probe.habits.example_call =
            Some(names.iter().fold(example, |text, (from, to)| text.replace(from, to)));
    }
    Ok(calls)
}

/// A rendering of calls, cut at their names and arguments.
struct CutOutput {
    /// The text before, between and after the parts, so there is one more text than there are parts.
    texts: Vec<String>,
    parts: Vec<BodyPart>,
}

impl CutOutput {
    fn new(output: &str, written_arguments: &str) -> Self {
        let output = output.replace(written_arguments, ARGUMENTS).replace(NAMES[1], NAMES[0]);
        let (mut texts, mut parts) = (Vec::new(), Vec::new());
        for (i, around_arguments) in output.split(ARGUMENTS).enumerate() {
            parts.extend((i > 0).then_some(BodyPart::Arguments));
            for (i, text) in around_arguments.split(NAMES[0]).enumerate() {
                parts.extend((i > 0).then_some(BodyPart::Name));
                texts.push(text.to_owned());
            }
        }
        Self { texts, parts }
    }
}

/// Finds the fixed text around calls, from renderings of one call, of a call after text, and of two calls. `written` is
/// how the template writes [`one_argument`].
fn frame(probe: &Probe<'_>, blocks: &Blocks, syntax: Syntax, written: &str) -> Option<CallFormat> {
    let cut =
        |answer: &Message| Some(CutOutput::new(blocks.past_reasoning(&probe.output(answer).ok()?), written));
    let one = cut(&calling(&[one_argument()]))?;
    let n_parts = one.parts.len();
    let count = |kind| one.parts.iter().filter(|&part| *part == kind).count();
    if count(BodyPart::Arguments) != 1 || count(BodyPart::Name) == 0 {
        return None;
    }
    let mut body = Vec::new();
    for (i, part) in one.parts.iter().enumerate() {
        body.extend((i > 0).then(|| BodyPart::Between(vec![probe.pattern(&one.texts[i])])));
        body.push(part.clone());
    }

    let mut openings = Vec::from_iter(probe.opening(&one.texts[0], false));
    let with_text = cut(&Message { content: TEXT.into(), ..calling(&[one_argument()]) });
    if let Some(joint) = with_text.as_ref().and_then(|cut| after(&cut.texts[0], TEXT)) {
        let joint = after(joint, &blocks.text.close.text).unwrap_or(joint);
        openings.extend(probe.opening(joint, true));
    }

    let (mut separators, mut tails) = (Vec::new(), vec![&one.texts[n_parts]]);
    let two = cut(&calling(&[one_argument(), one_argument()]))
        .filter(|two| two.parts == [&one.parts[..]; 2].concat());
    if let Some(two) = two.as_ref().filter(|two| !probe.holds_end_token(&two.texts[n_parts])) {
        separators.push(probe.pattern(&two.texts[n_parts]));
        tails.push(&two.texts[2 * n_parts]);
    }
    // The model may close its calls with or without the trailing whitespace, and with or without the end marker.
    let mut closings = Vec::new();
    for closing in tails.into_iter().map(|tail| probe.without_ending(tail, blocks)) {
        let ended = format!("{closing}{}", probe.before_end_token(&blocks.end.text));
        for closing in [closing.trim_end(), closing, &ended].map(|closing| probe.pattern(closing)) {
            if !closings.contains(&closing) {
                closings.push(closing);
            }
        }
    }
    Some(CallFormat { openings, body, separators, closings, syntax })
}

/// Renders harder calls than those that the format was learned from, and reads them back.
fn check(probe: &Probe<'_>, blocks: &Blocks, calls: &CallFormat) -> Result<(), Unclear> {
    // A template that puts strings between plain quotes may forget to escape them, although its model does escape them.
    // Such a template is tested with a harmless string.
    let output = probe.output(&calling(&[json!({KEYS[0]: AWKWARD})]))?;
    let forgets = ['"', '\''].iter().any(|quote| output.contains(&format!("{quote}{AWKWARD}{quote}")));
    let awkward = if forgets { VALUES[1] } else { AWKWARD };
    let hard = json!({"a": awkward, "b": -1.5, "c": false, "d": [1, "x y", {"e": true}], "f": {}});

    let mut cases = vec![vec![hard.clone()], vec![json!({})]];
    cases.extend((!calls.separators.is_empty()).then(|| vec![one_argument(), hard]));
    for case in cases {
        let output = probe.output(&calling(&case))?;
        let units = probe.words.markers.units(blocks.past_reasoning(&output).trim_start());
        let expected: Vec<(&str, Value)> = NAMES.into_iter().zip(case).collect();
        if !read_calls(calls, &expected, units, probe.vocabulary) {
            return Err(format!("calls that it renders cannot be read back: {output:.300}"));
        }
    }
    Ok(())
}

impl Probe<'_> {
    /// The part of `text` before its first end token.
    pub(super) fn before_end_token<'t>(&self, text: &'t str) -> &'t str {
        let lengths = self.words.markers.split(text).map_while(|piece| match piece {
            Segment::Text(text) => Some(text.len()),
            Segment::Control(token) if self.vocabulary.is_end(token) => None,
            Segment::Control(token) => self.vocabulary.bytes(token).map(<[u8]>::len),
        });
        &text[..lengths.sum()]
    }

    pub(super) fn holds_end_token(&self, text: &str) -> bool {
        self.before_end_token(text) != text
    }

    fn ends_generation(&self, part: &BodyPart) -> bool {
        let is_end = |atom: &Atom| atom.is_end_token(self.vocabulary);
        matches!(part, BodyPart::Between(patterns) if patterns.iter().flatten().any(is_end))
    }

    /// Strips the text that ends every turn from `text`, which is a rendering of calls or the tail of one.
    fn without_ending<'t>(&self, text: &'t str, blocks: &Blocks) -> &'t str {
        let answer = self.output(&Message::assistant(TEXT)).unwrap_or_default();
        let ending = after(&answer, TEXT).unwrap_or_default().trim_start();
        let ending = ending.strip_prefix(&blocks.text.close.text).unwrap_or(ending);
        let text = &text[..text.len() - self.words.common_end(text, ending)];
        let body_end = text.rfind(VALUES[0]).unwrap_or(0);
        let end = text[body_end..].find(&blocks.end.text).filter(|_| !blocks.end.text.is_empty());
        self.before_end_token(&text[..end.map_or(text.len(), |end| body_end + end)])
    }

    /// The opening that `text` spells, or `None` if it holds an end token. `follows_text` says whether the template
    /// wrote it after a message's text.
    pub(super) fn opening(&self, text: &str, follows_text: bool) -> Option<Opening> {
        let (blanks, text) = (blanks(text).to_owned(), text.trim_start());
        let tag = self.words.first_tag(text).filter(|tag| tag.start == 0);
        let tag_len = tag.map_or(0, |tag| self.pattern(&text[tag]).len());
        let pattern = self.pattern(text);
        let opening = Opening { pattern, tag_len, blanks, may_follow_text: follows_text || tag_len > 0 };
        (!self.holds_end_token(text)).then_some(opening)
    }
}
