//! A template on a tiny model, and outputs run through a turn's constraint and reader.

use ggml_sampler::chat::{ChatTemplate, Conversation, Message, Tool, ToolCall, Turn};
use ggml_sampler::constraint::{Constraint, GrammarCache};
use ggml_sampler::generate::{FinishReason, TurnDelta};
use ggml_sampler::{Model, Result, Token, TokenKind, TokenizeFlags};
use serde_json::{Value, json};
use testkit::{Arch, Tiny};

/// What a template's tags are in the vocabulary.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tags {
    Text,
    Control,
    /// Tokens of their own that are also text.
    UserDefined,
}

impl Tags {
    pub const ALL: [Self; 3] = [Self::Text, Self::Control, Self::UserDefined];
}

/// Tokens that run across the ends of markers and values.
const STRADDLERS: [&str; 12] =
    [">\n", "\n<", "\"}", "}}\n", "\":", " \"", "\",", "><", ">{", "\n\n", "}]", "😀"];

/// The words of `source` that look like `<|tag|>`, `<tag>` or `[TAG]`.
fn tags_in(source: &str) -> Vec<String> {
    let mut tags = Vec::new();
    for (start, open) in source.match_indices(['<', '[']) {
        let fits = |c: char| match open {
            "<" => c.is_alphanumeric() || "_/|｜▁:\"".contains(c),
            _ => c.is_ascii_uppercase() || "_/".contains(c),
        };
        let inside = source[start + 1..].split(|c| !fits(c)).next().unwrap();
        let tag = format!("{open}{inside}{}", if open == "<" { '>' } else { ']' });
        if inside.len() > 2 && source[start..].starts_with(&tag) && !tags.contains(&tag) {
            tags.push(tag);
        }
    }
    tags.retain(|tag| !["<|im_start|>", "<|im_end|>", "<|endoftext|>"].contains(&tag.as_str()));
    tags
}

pub struct Bench {
    pub model: Model,
    pub template: ChatTemplate,
    pub grammars: GrammarCache,
}

/// A turn's parts, joined.
#[derive(Debug, Clone, PartialEq)]
pub struct Parts {
    pub reasoning: String,
    pub text: String,
    pub calls: Vec<(String, Value)>,
}

impl Parts {
    pub fn join(deltas: Vec<TurnDelta>) -> Self {
        let (reasoning, text) = deltas.iter().map(|delta| (&*delta.reasoning, &*delta.text)).collect();
        Self {
            reasoning,
            text,
            calls: parsed(&ToolCall::join(deltas.into_iter().flat_map(|delta| delta.tool_calls))),
        }
    }
}

pub fn parsed(calls: &[ToolCall]) -> Vec<(String, Value)> {
    calls
        .iter()
        .map(|call| (call.name.clone(), serde_json::from_str(&call.arguments).expect(&call.arguments)))
        .collect()
}

impl Bench {
    pub fn new(source: &str, tags: Tags) -> Self {
        Self::try_new(source, tags).unwrap()
    }

    pub fn try_new(source: &str, tags: Tags) -> Result<Self> {
        // gpt-oss has a token that its template does not write.
        let names = tags_in(&format!("{source}<|constrain|>"));
        let tiny = Tiny::new(Arch::Dense).size(64, 1).n_vocab(512).user_defined(&STRADDLERS);
        let tiny = match tags {
            Tags::Text => tiny,
            Tags::Control => tiny.controls(&names),
            Tags::UserDefined => tiny.user_defined(&names),
        };
        Self::on(Model::load(tiny.path())?, source)
    }

    pub fn on(model: Model, source: &str) -> Result<Self> {
        Ok(Self {
            template: ChatTemplate::new(&model, source)?,
            grammars: GrammarCache::new(model.vocabulary(), 4)?,
            model,
        })
    }

    pub fn turn(&self, conversation: &Conversation) -> Turn {
        self.template.turn(conversation, &self.grammars).unwrap()
    }

    /// The tokens of `output`, with its tags as tokens.
    pub fn tokens(&self, output: &str) -> Vec<Token> {
        self.model.tokenize_with(output, TokenizeFlags::PARSE_SPECIAL).unwrap()
    }

    /// The same text, with a token for each byte outside the tags.
    pub fn bytewise(&self, tokens: &[Token]) -> Vec<Token> {
        let vocabulary = self.model.vocabulary();
        let split = |&token: &Token| match vocabulary.bytes(token).unwrap() {
            _ if vocabulary.kind(token) != Some(TokenKind::Text) => vec![token],
            [b'<' | b'[', _, _, _, ..] => vec![token],
            bytes => bytes.iter().flat_map(|&byte| vocabulary.tokenize([byte]).unwrap()).collect(),
        };
        tokens.iter().flat_map(split).collect()
    }

    pub fn allowed(&self, constraint: &mut dyn Constraint) -> Vec<Token> {
        let n_tokens = self.model.vocabulary().n_tokens();
        let mut mask = vec![0; n_tokens.div_ceil(32)];
        constraint.fill_mask(&mut mask).unwrap();
        (0..n_tokens as Token).filter(|token| mask[*token as usize / 32] >> (token % 32) & 1 == 1).collect()
    }

    /// Reads as many of `tokens` as the masks allow. Returns the parts if the turn may end there, and that number.
    pub fn follow(&self, turn: &Turn, tokens: &[Token]) -> (Option<Parts>, usize) {
        let (mut constraint, mut reader) = (turn.constraint().unwrap(), turn.reader().unwrap());
        let mut deltas = Vec::new();
        for &token in tokens {
            if self.model.vocabulary().is_end(token) || !self.allowed(&mut constraint).contains(&token) {
                break;
            }
            constraint.advance(token).unwrap();
            deltas.push(reader.push(token));
        }
        let (n_taken, may_end) =
            (deltas.len(), self.allowed(&mut constraint).contains(&self.model.eos_token().unwrap()));
        deltas.push(reader.finish(FinishReason::Stop));
        (may_end.then(|| Parts::join(deltas)), n_taken)
    }

    /// The parts of `output` if it is a whole turn, however it is split.
    pub fn read(&self, turn: &Turn, output: &str) -> Option<Parts> {
        let tokens = self.tokens(output);
        let [whole, split] = [self.bytewise(&tokens), tokens].map(|tokens| {
            let (parts, n_taken) = self.follow(turn, &tokens);
            parts.filter(|_| n_taken == tokens.len())
        });
        assert_eq!(whole, split, "{output:?}");
        whole
    }
}

/// Tools with every kind of argument. One's name starts another's.
pub fn tools() -> Vec<Tool> {
    let field = |mut schema: Value| {
        schema["description"] = "A field.".into();
        schema
    };
    let search = json!({
        "type": "object",
        "properties": {
            "query": field(json!({"type": "string"})),
            "limit": field(json!({"type": "integer", "minimum": 1, "maximum": 50})),
            "exact": field(json!({"type": "boolean"})),
            "weight": field(json!({"type": "number"})),
            "tags": field(json!({"type": "array", "items": {"type": "string"}})),
            "filter": field(json!({"type": "object", "additionalProperties": true})),
        },
        "required": ["query"],
    });
    let order = json!({
        "type": "object",
        "properties": {
            "unit": field(json!({"type": "string", "enum": ["kg", "kg net", "7"]})),
            "code": field(json!({"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"})),
            "note": field(json!({"type": "string", "minLength": 2, "maxLength": 5})),
        },
        "required": ["unit", "code"],
    });
    let nothing = json!({"type": "object", "properties": {}});
    vec![
        Tool::new("search", "Searches.", search),
        Tool::new("search_all", "Lists.", nothing),
        Tool::new("order", "Orders.", order),
    ]
}

pub fn asking(tools: Vec<Tool>) -> Conversation {
    let mut conversation = Conversation::new([Message::user("Help me.")]);
    conversation.tools = tools;
    conversation
}

pub fn calling(calls: &[(String, Value)]) -> Message {
    let mut message = Message::assistant("");
    let call = |(i, (name, arguments)): (usize, &(String, Value))| {
        ToolCall::new(format!("callid00{i}"), name, arguments.to_string())
    };
    message.tool_calls = calls.iter().enumerate().map(call).collect();
    message
}
