//! The flags that constrain the output.

use std::num::NonZeroU64;
use std::path::PathBuf;

use ggml_sampler::chat::{ChatTemplate, Conversation, Turn};
use ggml_sampler::constraint::{Constraint, Grammar, GrammarCache, Reasoning, Triggered, Whitespace};
use ggml_sampler::{Model, TokenizeFlags};

use crate::arguments::set;
use crate::{Error, Result, input, output};

#[derive(clap::Args)]
#[command(next_help_heading = "Constraints")]
#[group(id = "constraint")]
#[command(group = clap::ArgGroup::new("source"))]
#[command(group = clap::ArgGroup::new("constrained").multiple(true))]
#[command(group = clap::ArgGroup::new("schema"))]
#[command(group = clap::ArgGroup::new("reasoning").multiple(true))]
pub struct Flags {
    /// Generate JSON that is valid under this schema
    #[arg(short, long, value_name = "SCHEMA", groups = ["source", "constrained", "schema"])]
    json_schema: Option<String>,
    /// As --json-schema, with the schema in a file
    #[arg(long, visible_alias = "jf", value_name = "FILE", groups = ["source", "constrained", "schema"])]
    json_schema_file: Option<PathBuf>,
    /// The whitespace in the JSON that a schema allows [default: spaced]
    #[arg(long, value_name = "STYLE", requires = "schema")]
    json_whitespace: Option<WhitespaceStyle>,
    /// Skip the parts of a schema that cannot be enforced, and name them on standard error. This also covers the
    /// schemas of tools and of Lark's %json
    #[arg(long, requires = "constrained", conflicts_with_all = ["grammar", "regex", "choice"])]
    pub json_schema_lenient: bool,
    /// A grammar in GBNF
    #[arg(long, value_name = "GBNF", groups = ["source", "constrained"])]
    grammar: Option<String>,
    /// A grammar in GBNF, or in Lark if the name ends in .lark
    #[arg(long, value_name = "FILE", groups = ["source", "constrained"])]
    grammar_file: Option<PathBuf>,
    /// A regular expression that the whole output matches
    #[arg(long, value_name = "PATTERN", groups = ["source", "constrained"], allow_hyphen_values = true)]
    regex: Option<String>,
    /// One of the strings that the output may be; repeat it for the others
    #[arg(long, value_name = "TEXT", groups = ["source", "constrained"], allow_hyphen_values = true)]
    choice: Option<Vec<String>>,
    /// Apply the grammar after each time that this text appears; may be repeated
    #[arg(long, value_name = "TEXT", requires = "source", allow_hyphen_values = true)]
    grammar_trigger: Vec<String>,
    /// Apply the grammar only after the model's reasoning
    #[arg(long, requires = "source", group = "reasoning")]
    grammar_after_reasoning: bool,
    /// Close the model's reasoning after N tokens, and apply any grammar after it; -1 is no limit
    #[arg(long, value_name = "N", group = "reasoning", value_parser = clap::value_parser!(i64).range(-1..))]
    reasoning_budget: Option<i64>,
    /// The text that opens the model's reasoning [default: <think>]
    #[arg(long, value_name = "TEXT", requires = "reasoning")]
    reasoning_start: Option<String>,
    /// The text that closes the model's reasoning [default: </think>]
    #[arg(long, value_name = "TEXT", requires = "reasoning")]
    reasoning_end: Option<String>,
    /// The most work to spend on one token's mask, in units of about 10 ns [default: 400 for each token of the
    /// vocabulary]
    #[arg(long, value_name = "WORK", requires = "constrained")]
    mask_budget: Option<NonZeroU64>,
    /// Sample the text that the grammar forces token by token, instead of adding it all at once
    #[arg(long)]
    pub no_jump_forward: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum WhitespaceStyle {
    Spaced,
    Compact,
    Flexible,
}

/// A grammar, and the flag or file to name in its errors.
pub struct NamedGrammar {
    grammar: Grammar,
    origin: String,
}

impl Flags {
    /// Reads the grammar that a flag gives, or else takes the request's. This needs no model, so a mistake shows before
    /// one is loaded.
    pub fn read_grammar(&self, of_request: Option<Grammar>) -> Result<Option<NamedGrammar>> {
        let whitespace = match self.json_whitespace {
            None | Some(WhitespaceStyle::Spaced) => Whitespace::Spaced,
            Some(WhitespaceStyle::Compact) => Whitespace::Compact,
            Some(WhitespaceStyle::Flexible) => Whitespace::Flexible,
        };
        let lenient = self.json_schema_lenient;
        let of_schema = if lenient { Grammar::json_schema_text_lenient } else { Grammar::json_schema_text };
        let (origin, grammar) = if let Some(schema) = &self.json_schema {
            ("--json-schema".into(), of_schema(schema, whitespace))
        } else if let Some(path) = &self.json_schema_file {
            (path.display().to_string(), of_schema(&input::read(path)?, whitespace))
        } else if let Some(text) = &self.grammar {
            ("--grammar".into(), Grammar::gbnf(text))
        } else if let Some(path) = &self.grammar_file {
            let is_lark = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("lark"));
            let parse = match (is_lark, lenient) {
                (true, true) => Grammar::lark_lenient,
                (true, false) => Grammar::lark,
                (false, true) => return Err(input::at(path)("GBNF has no schema for --json-schema-lenient")),
                (false, false) => Grammar::gbnf,
            };
            (path.display().to_string(), parse(&input::read(path)?))
        } else if let Some(pattern) = &self.regex {
            ("--regex".into(), Grammar::regex(pattern))
        } else if let Some(choices) = &self.choice {
            ("--choice".into(), Grammar::choice(choices))
        } else if let Some(grammar) = of_request {
            ("--request".into(), Ok(grammar))
        } else {
            return Ok(None);
        };
        let grammar = grammar.map_err(|error| Error::Input(format!("{origin}: {error}")))?;
        for relaxed in grammar.relaxations() {
            output::warn(&format!("{origin}: {relaxed}"));
        }
        Ok(Some(NamedGrammar { grammar, origin }))
    }

    /// The constraint for output that does not go through a [`turn`](Self::turn): the grammar, with any triggers, after
    /// any reasoning.
    pub fn constraint(
        &self,
        source: Option<NamedGrammar>,
        model: &Model,
    ) -> Result<Option<Box<dyn Constraint>>> {
        let reasoning = self.reasoning(model)?;
        let Some(NamedGrammar { grammar, origin }) = source else {
            return Ok(reasoning.map(|reasoning| Box::new(reasoning) as _));
        };
        let matcher = self.cache(model)?.checkout(&grammar);
        let matcher = matcher.map_err(|error| Error::Input(format!("{origin}: {error}")))?;
        if self.grammar_trigger.is_empty() {
            return Ok(Some(after(reasoning, matcher)));
        }
        let triggers = self.grammar_trigger.iter().map(String::as_str);
        Ok(Some(after(reasoning, Triggered::new(model.vocabulary(), triggers, matcher)?.repeating())))
    }

    /// Prepares the next turn of `conversation`, with the grammar as its answer's format. The template, and not the
    /// flags, says where reasoning ends and tool calls begin.
    pub fn turn(
        &self,
        source: Option<NamedGrammar>,
        mut conversation: Conversation,
        template: &ChatTemplate,
        model: &Model,
    ) -> Result<Turn> {
        if !self.grammar_trigger.is_empty() || self.reasoning_start.is_some() || self.reasoning_end.is_some()
        {
            return Err(Error::Input(
                "with --request or --reasoning-format the template gives the markers, so leave out --grammar-trigger, \
                 --reasoning-start and --reasoning-end".into(),
            ));
        }
        conversation.answer = source.map(|source| source.grammar);
        if let Some(budget) = self.reasoning_budget {
            conversation.reasoning_budget = budget.try_into().ok();
        }
        let turn = template.turn(&conversation, &self.cache(model)?)?;
        for (tool, relaxed) in turn.relaxations() {
            output::warn(&format!("the tool `{tool}`: {relaxed}"));
        }
        Ok(turn)
    }

    fn cache(&self, model: &Model) -> Result<GrammarCache> {
        Ok(set(GrammarCache::new(model.vocabulary(), 0)?, self.mask_budget, GrammarCache::mask_budget))
    }

    /// The constraint that follows the model's reasoning, if a flag asks for one.
    fn reasoning(&self, model: &Model) -> Result<Option<Reasoning>> {
        let budget = self.reasoning_budget.and_then(|n| usize::try_from(n).ok());
        if self.reasoning_budget.is_none() && !self.grammar_after_reasoning {
            return Ok(None);
        }
        let marker = |given: &Option<String>, default| {
            model.tokenize_with(given.as_deref().unwrap_or(default), TokenizeFlags::PARSE_SPECIAL)
        };
        let (open, close) =
            (marker(&self.reasoning_start, "<think>")?, marker(&self.reasoning_end, "</think>")?);
        Ok(Some(Reasoning::new(model.vocabulary(), &open, &close)?.budget(budget.unwrap_or(usize::MAX))))
    }
}

/// Applies `answer` once the reasoning has ended, or from the start if there is no `reasoning`.
fn after(reasoning: Option<Reasoning>, answer: impl Constraint + 'static) -> Box<dyn Constraint> {
    match reasoning {
        Some(reasoning) => Box::new(reasoning.then(answer)),
        None => Box::new(answer),
    }
}
