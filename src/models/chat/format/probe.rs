//! Renders made-up conversations, and finds the shape in which a template wants them.

use serde_json::{Value, json};

use super::words::{Words, after};
use super::{Atom, CallWriter, Pattern, Unclear};
use crate::generate::ToolCall;
use crate::models::chat::controls::Controls;
use crate::models::chat::habits::{ArgumentsAs, Habits, IdStyle, TextBesideCalls, one_line};
use crate::models::chat::prompt::Renderer;
use crate::models::chat::{Conversation, Message, Role, Tool};
use crate::{Result, Vocabulary};

// Made-up words that occur in no template, and so can be found in a rendering. Each pair is in alphabetical order,
// since some templates sort.
const USER: &str = "Zquser";
const SYSTEM: &str = "Zqsystem";
const RESULT: &str = "Zqresult";
pub(super) const TEXT: &str = "Zqtext";
pub(super) const THOUGHT: &str = "Zqthought";
pub(super) const NAMES: [&str; 2] = ["zqfirst", "zqsecond"];
pub(super) const KEYS: [&str; 2] = ["zqkeya", "zqkeyb"];
pub(super) const VALUES: [&str; 2] = ["Zqvaluea", "Zqvalueb"];
pub(super) const IDS: [&str; 2] = ["Zqidfirst", "Zqidother"];

/// An assistant's message with one call for each of `arguments`, to the tools in [`NAMES`] in order.
pub(super) fn calling(arguments: &[Value]) -> Message {
    let calls =
        arguments.iter().enumerate().map(|(i, object)| ToolCall::new(IDS[i], NAMES[i], one_line(object)));
    Message { tool_calls: calls.collect(), ..Message::assistant("") }
}

/// The simplest arguments: an object with one string.
pub(super) fn one_argument() -> Value {
    json!({KEYS[0]: VALUES[0]})
}

/// A user's message, with the tools that the made-up answers call.
fn question() -> Conversation {
    let property = json!({"type": "string", "description": "A value."});
    let properties = json!({KEYS[0]: property, KEYS[1]: property});
    let parameters = json!({"type": "object", "properties": properties, "required": [KEYS[0]]});
    let tools = NAMES.map(|name| Tool::new(name, "A tool.", parameters.clone())).into();
    Conversation { tools, ..Conversation::new([Message::user(USER)]) }
}

/// Renders made-up answers to one question, to see what a template does with them.
pub(super) struct Probe<'a> {
    renderer: Renderer<'a>,
    pub words: Words<'a>,
    pub vocabulary: &'a Vocabulary,
    /// The habits found so far, which every rendering applies.
    pub habits: Habits,
    pub question: Conversation,
}

impl<'a> Probe<'a> {
    pub(super) fn new(renderer: Renderer<'a>, markers: &'a Controls, vocabulary: &'a Vocabulary) -> Self {
        Self {
            renderer,
            words: Words { markers },
            vocabulary,
            habits: Habits::default(),
            question: question(),
        }
    }

    pub(super) fn source(&self) -> &'a str {
        self.renderer.source
    }

    fn render(&self, conversation: &Conversation, opens_turn: bool) -> Result<String> {
        let mut variables = conversation.variables.clone();
        variables.extend(self.habits.variables(conversation, &conversation.messages, &str::to_owned)?);
        self.renderer.render(variables, Some(opens_turn))
    }

    /// What the template writes after the question's text, when `answers` follow the question.
    fn after_question(&self, answers: &[Message], opens_turn: bool) -> Result<String, Unclear> {
        let mut conversation = self.question.clone();
        conversation.messages.extend_from_slice(answers);
        let text = self.render(&conversation, opens_turn).map_err(|error| match error {
            crate::Error::ChatTemplate { reason } => reason,
            error => error.to_string(),
        })?;
        Ok(after(&text, USER).ok_or("it does not show the user's message")?.to_owned())
    }

    /// The text from the end of the question to where the model starts writing.
    pub(super) fn header(&self) -> Result<String, Unclear> {
        self.after_question(&[], true)
    }

    /// What the model would write after the header, to give `answer`.
    pub(super) fn output(&self, answer: &Message) -> Result<String, Unclear> {
        Ok(self.split_turn(answer)?.1)
    }

    /// Renders `answer`, and splits it into the part that a prompt's header would supply and the part that the model
    /// would write.
    pub(super) fn split_turn(&self, answer: &Message) -> Result<(String, String), Unclear> {
        let (header, mut turn) = (self.header()?, self.after_question(std::slice::from_ref(answer), false)?);
        // A made-up word right after the header would merge with the header's last word, so we also compare the text
        // before the first made-up word.
        let head = &turn[..turn.find("Zq").into_iter().chain(turn.find("zq")).min().unwrap_or(turn.len())];
        let mut start = self.words.common_start(&header, &turn).max(self.words.common_start(&header, head));
        // Some templates add instructions to the header that they leave out of past turns. The two renderings then
        // differ early, so we align them at the header's last tag.
        if let Some(last) = self.words.tags(&header).pop().filter(|last| last.start >= start)
            && let Some(at) = head.get(start..).and_then(|head| head.find(&header[last.clone()]))
        {
            start += at + self.words.common_start(&header[last.start..], &head[start + at..]);
        }
        let output = turn.split_off(start);
        Ok((turn, output))
    }

    /// Whether `word` appears in the output for `answer`.
    pub(super) fn shows(&self, answer: &Message, word: &str) -> bool {
        self.output(answer).is_ok_and(|output| output.contains(word))
    }

    /// `text` as a pattern, with a wildcard for each made-up id and each number in it.
    pub(super) fn pattern(&self, text: &str) -> Pattern {
        let mut pattern = Vec::new();
        for (i, part) in text.replace(IDS[1], IDS[0]).split(IDS[0]).enumerate() {
            pattern.extend((i > 0).then_some(Atom::Id));
            for word in self.words.split(part) {
                match word.bytes().all(|byte| byte.is_ascii_digit()) {
                    true => pattern.push(Atom::Index),
                    false => pattern.extend(self.words.markers.units(word).into_iter().map(Atom::from)),
                }
            }
        }
        pattern
    }

    /// Finds how the template wants roles, tools, calls and results. On an error, the tools are removed from the
    /// question, so that reasoning and text can still be probed.
    pub(super) fn learn_habits(&mut self) -> Result<(), Unclear> {
        let shows_role = |probe: &Self, role| {
            let conversation = Conversation::new([Message::new(role, SYSTEM), Message::user(USER)]);
            probe.render(&conversation, true).is_ok_and(|text| text.contains(SYSTEM))
        };
        self.habits.lacks_system = !shows_role(self, Role::System);
        // A template that prints any role would also print `developer`, although its model has never seen that role. So
        // the source must name it.
        self.habits.knows_developer =
            ["'developer'", "\"developer\""].iter().any(|name| self.source().contains(name));
        self.habits.knows_developer &= shows_role(self, Role::Developer);

        let two = Conversation::new([
            Message::system(SYSTEM),
            Message::new(Role::Developer, TEXT),
            Message::user(USER),
        ]);
        self.habits.has_one_system =
            !self.render(&two, true).is_ok_and(|text| text.contains(SYSTEM) && text.contains(TEXT));

        self.learn_tools().and_then(|()| self.learn_calls()).inspect_err(|_| self.question.tools.clear())
    }

    fn learn_tools(&mut self) -> Result<(), Unclear> {
        // A template that fails on the usual variables gets one more try, with `functions` and `datetime`.
        self.habits.reads_functions = self.header().is_err();
        self.header()?;
        if !self.render(&self.question, true).is_ok_and(|text| text.contains(NAMES[1])) {
            // The example is filled in once the format of calls is known.
            self.habits.example_call = Some(String::new());
        }
        self.habits.needs_reasoning = self.output(&Message::assistant(TEXT)).is_err();
        let fails_on = |probe: &Self, function: Value| {
            let tools = Vec::from_iter(serde_json::from_value(json!({"function": function})));
            probe.render(&Conversation { tools, ..probe.question.clone() }, true).is_err()
        };
        self.habits.needs_complete_tools = fails_on(self, json!({"name": NAMES[0]}));
        let parameters = json!({"type": "object", "properties": {KEYS[0]: {"type": "string"}}});
        self.habits.needs_described_parameters =
            fails_on(self, json!({"name": NAMES[0], "parameters": parameters}));
        Ok(())
    }

    fn learn_calls(&mut self) -> Result<(), Unclear> {
        let call = calling(&[one_argument()]);
        let failure = self.output(&call).err();
        if !self.find_call_habits(&call) {
            let shows_tools = self.habits.example_call.is_none();
            let unclear = || failure.clone().unwrap_or("it shows the tools, but not how to call one".into());
            self.habits.writer = Some(match CallWriter::mentioned_in(self.source()) {
                _ if failure.is_some() && self.source().contains("tool_calls") => return Err(unclear()),
                Some(writer) if shows_tools => writer,
                None if shows_tools => return Err(unclear()),
                _ => CallWriter::Plain,
            });
        }
        let with_text = Message { content: TEXT.into(), ..call.clone() };
        if self.habits.beside_calls == TextBesideCalls::Any && !self.shows(&with_text, VALUES[0]) {
            self.habits.beside_calls = TextBesideCalls::Empty;
        }
        self.habits.has_single_calls = !self.shows(&calling(&[one_argument(), one_argument()]), NAMES[1]);

        let mut with_long_id = call.clone();
        with_long_id.tool_calls[0].id += "_and_more";
        if self.output(&with_long_id).is_err() {
            self.habits.ids = IdStyle::Short;
        }
        let result = Message::tool_result(&call.tool_calls[0], RESULT);
        self.habits.lacks_results = self.habits.writer.is_some() && self.habits.example_call.is_some()
            || !self.after_question(&[call, result], true).is_ok_and(|text| text.contains(RESULT));
        Ok(())
    }

    /// Tries each shape in which `call` can be given, and keeps the first that the template shows. False if there is
    /// none.
    fn find_call_habits(&mut self, call: &Message) -> bool {
        let usual = self.habits.clone();
        // If the arguments come out as a Python dict, the template expects them as JSON text.
        let printed = format!("{{'{}'", KEYS[0]);
        for ids in [IdStyle::Any, IdStyle::Named] {
            for beside_calls in [TextBesideCalls::Any, TextBesideCalls::Null] {
                for arguments in [ArgumentsAs::Object, ArgumentsAs::Text] {
                    self.habits = Habits { ids, beside_calls, arguments, ..usual.clone() };
                    let output = self.output(call).unwrap_or_default();
                    if output.contains(NAMES[0]) && output.contains(VALUES[0]) && !output.contains(&printed) {
                        return true;
                    }
                }
            }
        }
        self.habits = usual;
        false
    }
}
