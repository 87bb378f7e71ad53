//! Writes the Lark grammar of a whole turn, with one rule for each stage of its [`Script`].

use std::collections::HashMap;

use serde_json::json;

use super::script::{Content, Exit, NAMED_PARTS, Script, StageId, Target, TurnStage};
use crate::constraint::schema::{
    self, ArgumentKinds, Dialect, Lark, Rule, Strictness, Terminal, Unit, as_text, leading_text,
};
use crate::constraint::{Grammar, Relaxation};
use crate::models::chat::format::{Atom, BodyPart, CallFormat, Pattern, TurnFormat};
use crate::models::chat::habits::{IdStyle, SHORT_ID_LEN};
use crate::models::chat::{Conversation, Tool, ToolChoice};
use crate::{Error, Result, TokenKind, Vocabulary};

pub(super) struct TurnGrammar {
    pub grammar: Grammar,
    /// The kinds of value that the arguments may have, for each tool that may be called.
    pub kinds: Vec<ArgumentKinds>,
    pub relaxations: Vec<(String, Relaxation)>,
}

pub(super) fn write(
    format: &TurnFormat,
    calls: Option<&CallFormat>,
    script: &Script,
    conversation: &Conversation,
    vocabulary: &Vocabulary,
) -> Result<TurnGrammar> {
    let mut writer = GrammarWriter {
        format,
        vocabulary,
        lark: Lark::default(),
        stages: HashMap::new(),
        todo: Vec::new(),
        calls: HashMap::new(),
    };
    let (mut kinds, mut relaxations) = (Vec::new(), Vec::new());
    if let Some(calls) = calls {
        let strictness = if conversation.lenient_schemas { Strictness::Lenient } else { Strictness::Strict };
        let mut tools = Vec::new();
        for tool in conversation.callable() {
            let arguments = writer.arguments(tool, calls, strictness)?;
            tools.push((tool.name(), arguments.rule));
            kinds.push(arguments.kinds);
            relaxations
                .extend(arguments.relaxations.into_iter().map(|relaxed| (tool.name().to_owned(), relaxed)));
        }
        let is_parallel =
            conversation.parallel_tool_calls && !matches!(conversation.tool_choice, ToolChoice::Named(_));
        writer.calls(calls, &tools, is_parallel);
    }
    let start = writer.stage(script.first);
    while let Some((id, rule)) = writer.todo.pop() {
        let stage = script.stage(id);
        let options = match stage.content {
            Content::Nothing => writer.empty(stage),
            Content::Free => writer.free(stage),
            Content::Answer => writer.answer(stage),
        };
        if options.is_empty() {
            return Err(Error::ToolFormat {
                reason: "a marker that the turn needs holds an end token".into(),
            });
        }
        writer.lark.define(rule, &options.join(" | "));
    }
    let answer = conversation.answer.clone().filter(|_| !conversation.must_call());
    Ok(TurnGrammar { grammar: Grammar::turn(writer.lark.finish(start, None), answer), kinds, relaxations })
}

struct GrammarWriter<'a> {
    format: &'a TurnFormat,
    vocabulary: &'a Vocabulary,
    lark: Lark,
    stages: HashMap<StageId, Rule>,
    /// The stages whose rule has been declared, but not yet defined.
    todo: Vec<(StageId, Rule)>,
    /// The rule for the rest of the turn after the marker that opens calls. The key is the index of the tool that the
    /// marker names, or `None` if it names none.
    calls: HashMap<Option<usize>, Rule>,
}

impl GrammarWriter<'_> {
    fn arguments(
        &mut self,
        tool: &Tool,
        calls: &CallFormat,
        strictness: Strictness,
    ) -> Result<schema::Arguments> {
        let none = json!({"type": "object", "properties": {}});
        let dialect = Dialect { syntax: &calls.syntax, vocabulary: self.vocabulary };
        schema::translate_arguments(tool.parameters().unwrap_or(&none), dialect, strictness, &mut self.lark)
            .map_err(|source| Error::ToolSchema { tool: tool.name().to_owned(), source })
    }

    /// Fills `self.calls`. Each of `tools` is a tool's name and the rule for its arguments.
    fn calls(&mut self, calls: &CallFormat, tools: &[(&str, Rule)], is_parallel: bool) {
        let bodies: Vec<_> = tools.iter().map(|&tool| self.body(&calls.body, tool)).collect();
        let Some(call) = self.lark.any_rule(&bodies) else { return };
        let closing = self.any_of(&calls.closings);
        let tail = match is_parallel && !calls.separators.is_empty() {
            true => format!("({} {call})* {closing}", self.any_of(&calls.separators)),
            false => closing.to_string(),
        };
        let tail = self.lark.rule(tail);
        self.calls.insert(None, self.lark.rule(format!("{call} {tail}")));
        for (i, &tool) in tools.iter().enumerate() {
            let rest = self.body(&calls.body[NAMED_PARTS..], tool);
            self.calls.insert(Some(i), self.lark.rule(format!("{rest} {tail}")));
        }
    }

    fn body(&mut self, parts: &[BodyPart], (name, arguments): (&str, Rule)) -> String {
        let rules = parts.iter().map(|part| match part {
            BodyPart::Name => self.lark.literal(&name.bytes().map(Unit::Byte).collect::<Vec<_>>()),
            BodyPart::Arguments => arguments,
            BodyPart::Between(patterns) => self.any_of(patterns),
        });
        rules.map(|rule| rule.to_string()).collect::<Vec<_>>().join(" ")
    }

    fn any_of(&mut self, patterns: &[Pattern]) -> Rule {
        let options: Vec<_> = patterns.iter().map(|pattern| self.pattern(pattern)).collect();
        self.lark.rule(options.join(" | "))
    }

    fn pattern(&mut self, pattern: &[Atom]) -> String {
        let mut symbols = Vec::new();
        for run in pattern.split_inclusive(|atom| atom.unit().is_none()) {
            let units: Vec<_> = run.iter().map_while(|atom| atom.unit()).collect();
            symbols.push(self.lark.literal(&units).to_string());
            let place = run.get(units.len()).map(|atom| match (atom, self.format.habits.ids) {
                (Atom::Index, _) => "[0-9]{1,4}".to_owned(),
                (_, IdStyle::Short) => format!("[A-Za-z0-9]{{{SHORT_ID_LEN}}}"),
                _ => "[A-Za-z0-9_-]{1,40}".to_owned(),
            });
            symbols.extend(place.map(|place| self.lark.regex(&place).to_string()));
        }
        if symbols.is_empty() { self.lark.literal(&[]).to_string() } else { symbols.join(" ") }
    }

    /// The rule for a stage. On first use it is declared, and queued to be defined.
    fn stage(&mut self, id: StageId) -> Rule {
        *self.stages.entry(id).or_insert_with(|| {
            let rule = self.lark.declare();
            self.todo.push((id, rule));
            rule
        })
    }

    /// The symbols for an exit's marker after its first `n_taken` atoms, and for the rest of the turn. `None` if the
    /// grammar must not offer this exit.
    fn rest_of(&mut self, exit: &Exit, n_taken: usize) -> Option<String> {
        let is_end = |atom: &Atom| atom.is_end_token(self.vocabulary);
        let next = match exit.to {
            Target::Banned => return None,
            // End tokens need no rule: the matcher allows them wherever the grammar may end.
            _ if exit.marker.iter().any(is_end) => return None,
            Target::Stage(id) => self.stage(id),
            Target::Call => self.calls[&None],
            Target::CallOf { tool, .. } => self.calls[&Some(tool)],
            Target::End => self.lark.literal(&[]),
        };
        Some(format!("{} {next}", self.pattern(&exit.marker[n_taken..])))
    }

    /// The alternatives of a stage that holds nothing but whitespace.
    fn empty(&mut self, stage: &TurnStage) -> Vec<String> {
        let mut options = Vec::from_iter(stage.may_end.then(|| self.lark.literal(&[]).to_string()));
        for exit in &stage.exits {
            let n_blanks = exit.blanks.len() + stage.pad.len();
            let blank = self.lark.rule(r#"" " | "\n""#.to_owned());
            let blanks = if n_blanks > 0 { format!("{blank}{{0,{n_blanks}}} ") } else { String::new() };
            options.extend(self.rest_of(exit, 0).map(|rest| blanks + &rest));
        }
        options
    }

    /// The alternatives of a stage that holds the answer under its own grammar.
    fn answer(&mut self, stage: &TurnStage) -> Vec<String> {
        // The marker that closes text is allowed only if it is one control token. That adds no text, so the reader need
        // not tell it from the answer.
        let close = self.format.markers.units(&self.format.blocks.text.close.text);
        let is_control = |token| self.vocabulary.kind(token) == Some(TokenKind::Control);
        let is_hidden = matches!(close[..], [Unit::Token(token)] if is_control(token));
        let answer =
            format!("@{} {}?", Grammar::ANSWER, self.lark.literal(if is_hidden { &close } else { &[] }));
        let pad = self.lark.literal(&self.format.markers.units(&stage.pad));
        let options = stage.exits.iter().filter_map(|exit| self.rest_of(exit, 0)).chain([answer]);
        options.map(|option| format!("{pad} {option}")).collect()
    }

    /// The alternatives of a stage of free text. The text is one lexeme, which ends at the first complete trigger.
    fn free(&mut self, stage: &TurnStage) -> Vec<String> {
        let (any, more, blanks) =
            (self.lark.any_text(), self.lark.regex("(?s:.+)"), self.lark.regex(r"[ \t\r\n]*"));
        let lead = |exit: &Exit| if exit.may_follow_text { any } else { blanks };

        // `triggered` matches text that ends in a trigger. An allowed trigger that ends in a token is left out: where
        // the grammar allows a token as itself, the token is never taken as text. Leaving it out makes the masks of
        // free text very cheap.
        let mut triggered = Vec::new();
        for exit in &stage.exits {
            let trigger = exit.trigger();
            if exit.to == Target::Banned || leading_text(&trigger).1.is_empty() {
                let text = as_text(&trigger, self.vocabulary).map(|text| self.lark.text(&text));
                triggered.extend(text.map(|text| format!("{} {text}", lead(exit))));
            }
        }
        let triggered = self.lark.any_terminal(&triggered);
        // Restricts `text` to strings in which no trigger is followed by `after`.
        let untriggered = |lark: &mut Lark, text: String, after: Terminal| {
            lark.terminal(
                triggered.map_or(text.clone(), |triggered| format!("({text}) & ~({triggered} {after})")),
            )
        };

        let mut options = Vec::from_iter(
            stage.may_end.then(|| untriggered(&mut self.lark, any.to_string(), any).to_string()),
        );
        for exit in &stage.exits {
            let trigger = exit.trigger();
            let (text, token) = leading_text(&trigger);
            let Some(rest) = self.rest_of(exit, text.len()) else { continue };
            let text = format!("{} {}", lead(exit), self.lark.text(&text));
            let lexeme = untriggered(&mut self.lark, text, if token.is_empty() { more } else { any });
            options.push(format!("{lexeme} {rest}"));
        }
        options
    }
}
