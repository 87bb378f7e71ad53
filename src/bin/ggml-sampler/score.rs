//! The `score` subcommand, which gives the probability of a text, or of each choice after a prompt.

use ggml_sampler::chat::{Conversation, Part};
use ggml_sampler::generate::{Generator, Scores, Scoring, TokenScore};
use ggml_sampler::{Context, Layout, Model, Prompt, Screen, Token, TokenKind, Vocabulary};
use serde::Serialize;

use crate::arguments::unescape;
use crate::model::{Loaded, Needs};
use crate::prompt::{self, Chat};
use crate::{Error, Result, model, output, progress};

/// The most choices that run at once.
const MAX_SEQUENCES: usize = 64;

pub const HELP: &str = "Without --choice the prompt itself is scored, as raw text.";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    prompt: prompt::Flags,
    /// Score this text as the prompt's continuation, without an end token; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    choice: Vec<String>,
    /// Leave \n, \r, \t, \\ and escaped quotes as they are in -p, -sys and --choice
    #[arg(long)]
    no_escape: bool,
    /// Print one JSON object for the text, or for each choice, with every token's log-probability
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: model::Flags,
    /// The most tokens that one pass scores [default: 256, or 128 with over 131,072 tokens in the vocabulary]
    #[arg(long, value_name = "N", help_heading = "Model")]
    n_sampling_outputs_max: Option<usize>,
}

/// The prompt before it is tokenized, which needs the model.
enum PromptSource {
    /// A `--raw` prompt, in which the names of control tokens are parsed.
    Raw(Vec<Part>),
    /// Plain text, which is itself scored.
    Text(String),
    /// A conversation for the chat template. The choices are scored as the start of the answer.
    Chat(Box<Chat>),
}

/// What `--json` prints for a text. The first token has no log-probability.
#[derive(Serialize)]
struct TextLine<'a> {
    tokens: &'a [Token],
    logprobs: Vec<Option<f32>>,
    perplexity: f64,
}

/// What `--json` prints for each choice.
#[derive(Serialize)]
struct ChoiceLine<'a> {
    text: &'a str,
    tokens: &'a [Token],
    logprobs: Vec<f32>,
    logprob: f64,
}

pub fn run(mut args: Args) -> Result<()> {
    if !args.no_escape {
        args.prompt.texts_mut().chain(&mut args.choice).for_each(|text| *text = unescape(text));
    }
    // A batch defaults to one forward pass, so that the progress bar moves after every pass.
    args.model.batch_size = args.model.batch_size.or(Some(args.model.pass_size().max(1)));
    // Check the flags and read the prompt first, so that a mistake shows before a model is downloaded.
    let source = args.source()?;
    let needs = Needs { mtp: false, projector: args.prompt.has_images() };
    let loaded = args.model.load(args.model.devices.for_model()?.as_deref(), needs)?;
    let prompt = match source {
        PromptSource::Raw(parts) => prompt::raw_prompt(&parts, &loaded)?,
        PromptSource::Text(text) => loaded.model.tokenize(&text)?.into(),
        PromptSource::Chat(chat) => chat.template(&loaded)?.prompt(&chat.conversation)?,
    };
    if args.choice.is_empty() {
        args.score_text(&loaded, prompt.tokens())
    } else {
        args.score_choices(&loaded, prompt)
    }
}

impl Args {
    /// Reads the prompt, after refusing the flags that make no sense for a score.
    fn source(&self) -> Result<PromptSource> {
        let refuse = |reason: &str| Err(Error::Input(reason.into()));
        if self.model.screen == Some(Screen::On) {
            return refuse("--screen on: a score needs every logit");
        } else if self.choice.iter().any(String::is_empty) {
            return refuse("--choice: an empty text has no tokens to score");
        } else if self.choice.is_empty() && self.prompt.is_for_template() {
            return refuse(
                "without --choice the text is scored as it is, with no template or system message",
            );
        } else if self.choice.is_empty() && self.prompt.has_images() {
            return refuse("--image: an image is not scored, so give what follows it with --choice");
        } else if self.prompt.raw {
            return Ok(PromptSource::Raw(self.prompt.with_images(self.prompt.text()?)?));
        } else if !self.choice.is_empty() {
            return Ok(PromptSource::Chat(self.prompt.chat(Conversation::new([]))?.into()));
        }
        Ok(PromptSource::Text(self.prompt.text()?))
    }

    fn score_text(&self, loaded: &Loaded, tokens: &[Token]) -> Result<()> {
        let (first, rest) = tokens.split_at(tokens.len().min(1));
        if rest.is_empty() {
            return Err(Error::Input("the text needs two tokens, since the first has no probability".into()));
        }
        let scores = self.score(loaded, first.into(), &[rest])?.remove(0);
        if self.json {
            let logprobs =
                [None].into_iter().chain(scores.tokens.iter().map(|score| Some(score.logprob))).collect();
            return Ok(output::json(&TextLine { tokens, logprobs, perplexity: scores.perplexity() })?);
        }
        let (perplexity, logprob) = (scores.perplexity(), scores.logprob());
        Ok(output::text(&format!(
            "perplexity {perplexity:.4}, log-probability {logprob:.4}, over {} tokens\n",
            rest.len()
        ))?)
    }

    fn score_choices(&self, loaded: &Loaded, prompt: Prompt) -> Result<()> {
        let model = &loaded.model;
        let choices = self
            .choice
            .iter()
            .map(|text| model.vocabulary().tokenize(text))
            .collect::<Result<Vec<_>, _>>()?;
        let Some(&last) = prompt.tokens().last() else {
            let reason = "the prompt is empty, and the model has no start token for a choice to follow; \
                          use --raw -p with its end token, such as '<|endoftext|>'";
            return Err(Error::Input(reason.into()));
        };
        warn_of_split_token(model.vocabulary(), last, &self.choice);
        let all = self.score(loaded, prompt, &Vec::from_iter(choices.iter().map(Vec::as_slice)))?;
        let best = all.iter().map(Scores::logprob).fold(f64::MIN, f64::max);
        let total: f64 = all.iter().map(|scores| (scores.logprob() - best).exp()).sum();
        if !self.json {
            output::text("   logprob   share  tokens  choice\n")?;
        }
        for ((text, tokens), scores) in self.choice.iter().zip(&choices).zip(&all) {
            let logprob = scores.logprob();
            if self.json {
                let logprobs = scores.tokens.iter().map(|score| score.logprob).collect();
                output::json(&ChoiceLine { text, tokens, logprobs, logprob })?;
            } else {
                let share = 100.0 * (logprob - best).exp() / total;
                output::text(&format!("{logprob:10.4}  {share:5.1}%  {:6}  {text:?}\n", tokens.len()))?;
            }
        }
        Ok(())
    }

    /// Scores each choice after `prompt`, with a progress bar.
    fn score(&self, loaded: &Loaded, prompt: Prompt, choices: &[&[Token]]) -> Result<Vec<Scores>> {
        let (model, n_prompt) = (&loaded.model, prompt.tokens().len());
        let longest = choices.iter().map(|tokens| tokens.len()).max().unwrap_or(0);
        let n_tokens: usize = choices.iter().map(|tokens| tokens.len()).sum();
        let n_seq = self.model.n_sequences_for(model, n_prompt + longest).min(self.model.pass_size());
        let n_seq = n_seq.min(choices.len()).clamp(1, MAX_SEQUENCES);
        let n_rows = self.n_sampling_outputs_max.unwrap_or(default_rows(model).min(n_tokens));
        let params = self
            .model
            .context(model, n_prompt, longest, n_seq)
            .n_seq_max(n_seq)
            .n_sampling_outputs_max(n_rows);
        let ctx = Context::new(model, Layout::default().scoring(0), params)?;
        let (len, n_ctx) = (n_prompt + longest, ctx.limits().n_ctx);
        if len > n_ctx {
            let advice = if len <= self.model.max_len(model) {
                "raise -c"
            } else {
                "that is more than the model was trained for, so split the text, or see --rope-scale"
            };
            return Err(Error::Input(format!(
                "there are {len} tokens, and the context holds {n_ctx}; {advice}"
            )));
        }

        let (mut generator, mut all) = (Generator::new(ctx), vec![Scores::default(); choices.len()]);
        let bar = progress::scoring(n_prompt + n_tokens);
        generator.submit_scoring(
            Scoring::choices(prompt, choices.iter().copied()).adapters(loaded.adapters.clone()),
        )?;
        while !generator.is_idle() {
            for event in generator.step() {
                let event = event.map_err(|failure| failure.error)?;
                all[event.index].tokens.extend(event.samples.iter().flatten().filter_map(TokenScore::of));
            }
            let n_read = generator.context().history(0)?.len().min(n_prompt);
            bar.set_position((n_read + all.iter().map(|scores| scores.tokens.len()).sum::<usize>()) as u64);
        }
        Ok(all)
    }
}

/// The default for the most tokens that one pass scores. More rows are faster, but llama.cpp clears 16 bytes of memory
/// for each logit that a pass can have, so a large vocabulary gets fewer rows.
fn default_rows(model: &Model) -> usize {
    if model.vocabulary().n_tokens() > 1 << 17 { 128 } else { 256 }
}

/// Warns if the tokenizer would merge the start of a choice with the prompt's `last` token. Such a choice is scored as
/// a sequence of tokens that the model has hardly seen, so its score is too low.
fn warn_of_split_token(vocabulary: &Vocabulary, last: Token, choices: &[String]) {
    let Some(end) = vocabulary.bytes(last).filter(|_| vocabulary.kind(last) == Some(TokenKind::Text)) else {
        return;
    };
    let first_token =
        |text: &str| vocabulary.tokenize([end, text.as_bytes()].concat()).ok()?.first().copied();
    if let Some(choice) = choices.iter().find(|choice| first_token(choice) != first_token("")) {
        let end = String::from_utf8_lossy(end);
        output::warn(&format!(
            "the prompt ends with {end:?}, which the tokenizer would join to {choice:?}, \
             so that choice scores too low; move it to the start of the choices"
        ));
    }
}
