//! `generate`: text from a model.

mod constraint;
mod model;
mod report;
mod speculation;

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use ggml_sampler::chat::Message;
use ggml_sampler::generate::Request;
use ggml_sampler::{Model, SamplingParams, Token, TokenizeFlags};

use self::report::Report;
use crate::arguments::unescape;
use crate::{Error, Result, input, sampling};

/// The widest top-k that is worth narrowing to.
const MAX_NARROW: i64 = 1024;

#[derive(clap::Args)]
pub struct Args {
    /// The prompt [default: standard input]
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// The prompt, from a file
    #[arg(short, long, conflicts_with = "prompt")]
    file: Option<PathBuf>,
    /// A system message before it
    #[arg(
        long,
        visible_alias = "sys",
        value_name = "TEXT",
        allow_hyphen_values = true,
        conflicts_with = "raw"
    )]
    system_prompt: Option<String>,
    /// Continue the prompt as it is, without the chat template
    #[arg(long, visible_alias = "no-cnv")]
    raw: bool,
    /// The most tokens to generate; -1 is until the end or a full context [default: -1]
    #[arg(short, long, visible_aliases = ["predict", "max-tokens"], value_name = "N")]
    #[arg(value_parser = clap::value_parser!(i64).range(-1..))]
    n_predict: Option<i64>,
    /// End the output at this string; may be repeated
    #[arg(
        short = 'r',
        long,
        visible_alias = "reverse-prompt",
        value_name = "TEXT",
        allow_hyphen_values = true
    )]
    stop: Option<Vec<String>>,
    /// Draw N samples, which share the prompt's cache [default: 1]
    #[arg(long, visible_alias = "np", value_name = "N")]
    parallel: Option<usize>,
    /// Leave \n, \r, \t, \\ and escaped quotes as they are in -p, -sys, -r and DRY's breakers
    #[arg(long)]
    no_escape: bool,
    /// Print the names of control tokens
    #[arg(long, visible_alias = "sp")]
    special: bool,
    /// Print one JSON object for each sample
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: model::Flags,
    #[command(flatten)]
    sampling: sampling::Flags,
    #[command(flatten)]
    constraint: constraint::Flags,
    #[command(flatten)]
    speculation: speculation::Flags,
}

pub fn run(mut args: Args) -> Result<()> {
    args.expand_escapes();
    // Whatever can be refused without a model is, before one is downloaded.
    let mut params = args.params()?;
    let grammar = args.constraint.source()?;
    let text = args.text()?;
    let devices = args.model.devices.for_model()?;
    args.model.n_rs_seq = args.model.n_rs_seq.or(args.speculation.n_rs_seq());

    let model = args.model.load(devices.as_deref(), args.speculation.uses_own_layer())?;
    let draft = args.speculation.load(&args.model, devices.as_deref())?;
    let prompt = args.prompt(&model, text)?;
    if args.model.needs_device_form(&model) {
        narrow(&mut params);
    }
    let n_samples = params.n.unwrap_or(1);
    let n_output = params.max_tokens.unwrap_or(1024);
    let screen = args.model.screen(n_output.saturating_mul(n_samples), grammar.is_some());
    let context = args.model.context(&model, prompt.len(), n_output, n_samples).screen(screen);

    let mut chain = params.chain(Some(model.vocabulary()))?;
    let mut request = Request::from_params(prompt, &params, Some(model.vocabulary()))?
        .jump_forward(!args.constraint.no_jump_forward)
        .control_text(args.special);
    if let Some(constraint) = args.constraint.constraint(grammar, &model)? {
        (request, chain) = (request.constraint(constraint), chain.constrained());
    }
    let mut generator = args.speculation.generator(&model, draft.as_ref(), &chain, context, n_samples)?;

    let mut report = Report::new(&params, args.json);
    for event in generator.generate(request)? {
        report.add(event?)?;
    }
    report.close(generator.context(), screen);
    Ok(())
}

/// In the device form, a layout that narrows to top-k at once need not sort the vocabulary, and draws
/// the same tokens. Top-n-sigma has to see all of it first.
fn narrow(params: &mut SamplingParams) {
    if params.max_top_k.is_none() && params.top_n_sigma.is_none_or(|n| n <= 0.0) {
        params.max_top_k = params.top_k.filter(|k| (1..=MAX_NARROW).contains(k)).map(|k| k as usize);
    }
}

impl Args {
    fn expand_escapes(&mut self) {
        if !self.no_escape {
            let lists = self.stop.iter_mut().chain(&mut self.sampling.dry_sequence_breaker).flatten();
            lists
                .chain(&mut self.prompt)
                .chain(&mut self.system_prompt)
                .for_each(|text| *text = unescape(text));
        }
    }

    fn params(&self) -> Result<SamplingParams> {
        let mut params = self.sampling.params(true)?;
        if let Some(n) = self.n_predict {
            params.max_tokens = n.try_into().ok();
        }
        params.stop = self.stop.clone().or(params.stop);
        params.n = self.parallel.or(params.n);
        params.check()?;
        if !self.json && (params.logprobs.is_some() || params.return_pdfs == Some(true)) {
            return Err(Error::Input("logprobs and return_pdfs are printed only with --json".into()));
        }
        Ok(params)
    }

    fn text(&self) -> Result<String> {
        let file = match (&self.prompt, &self.file) {
            (Some(prompt), _) => return Ok(prompt.clone()),
            (None, Some(path)) => input::read(path)?,
            (None, None) if io::stdin().is_terminal() => String::new(),
            (None, None) => input::read("-".as_ref())?,
        };
        if file.is_empty() {
            return Err(Error::Input(
                "there is no prompt: give one with -p, with -f, or on standard input".into(),
            ));
        }
        // As in llama.cpp, the line break that ends a file is not part of the prompt.
        Ok(file.strip_suffix("\r\n").or(file.strip_suffix('\n')).unwrap_or(&file).to_owned())
    }

    fn prompt(&self, model: &Model, text: String) -> Result<Vec<Token>> {
        if self.raw {
            return Ok(model.tokenize_with(&text, TokenizeFlags::ADD_SPECIAL | TokenizeFlags::PARSE_SPECIAL)?);
        }
        if model.chat_template().is_none() {
            return Err(Error::Input(
                "the model has no chat template; use --raw to continue the prompt".into(),
            ));
        }
        let system = self.system_prompt.iter().map(Message::system);
        Ok(model.chat(&system.chain([Message::user(text)]).collect::<Vec<_>>())?)
    }
}
