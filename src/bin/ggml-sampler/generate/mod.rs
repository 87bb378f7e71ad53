//! The `generate` subcommand, which turns the flags into one request, runs it, and prints its samples.

mod cache;
mod constraint;
mod question;
mod report;
mod speculation;

use ggml_sampler::generate::Request;
use ggml_sampler::{Context, Layout, Model, SamplingParams};

use self::question::Question;
use self::report::Report;
use crate::arguments::{set, unescape};
use crate::model::{Loaded, Needs};
use crate::{Error, Result, model, output, prompt, sampling};

/// The largest top-k for which narrowing the layout is worth it.
const MAX_NARROW: i64 = 1024;
/// Extra output rows in a pass, for the log-probabilities of tokens that a grammar forces.
const N_FORCED_ROWS: usize = 16;
/// Extra output rows in a pass, for weighing the ways to tokenize the end of a healed prompt.
const N_HEALED_ROWS: usize = 3;
/// The length of output to plan for when nothing limits it. It sizes the context, and decides whether to screen.
const ASSUMED_OUTPUT_LEN: usize = 1024;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    question: question::Flags,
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
    /// Leave \n, \r, \t, \\ and escaped quotes as they are in -p, -sys, --suffix, -r and DRY's breakers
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
    /// Use the sampling values that the model's file recommends as defaults, where it has any
    #[arg(long, help_heading = "Sampling")]
    model_sampling: bool,
    #[command(flatten)]
    constraint: constraint::Flags,
    #[command(flatten)]
    speculation: speculation::Flags,
    #[command(flatten)]
    cache: cache::Flags,
}

pub fn run(mut args: Args) -> Result<()> {
    args.expand_escapes();
    // Check all that needs no model first, so that a mistake shows before a model is downloaded.
    let body = args.question.body(args.constraint.json_schema_lenient)?;
    let body_params = body.as_ref().map(|body| body.params.clone());
    let early_params = (!args.model_sampling).then(|| args.params(body_params.as_ref(), None)).transpose()?;
    let grammar =
        args.constraint.read_grammar(body.as_ref().and_then(|body| body.conversation.answer.clone()))?;
    let question = args.question.question(body)?;
    let devices = args.model.devices.for_model()?;
    args.model.n_rs_seq = args.model.n_rs_seq.or(args.speculation.n_rs_seq());

    let has_images = args.question.prompt.has_images()
        || matches!(&question, Question::Chat(chat) if chat.conversation.has_images());
    let needs = Needs { mtp: args.speculation.uses_own_layer(), projector: has_images };
    let loaded = args.model.load(devices.as_deref(), needs)?;
    let model = &loaded.model;
    if args.question.print_prompt {
        return Ok(output::text(&prompt_text(question, &loaded)?)?);
    }
    let draft = args.speculation.load(&args.model, devices.as_deref())?;
    let mut params = match early_params {
        Some(params) => params,
        None => args.params(body_params.as_ref(), Some(model))?,
    };
    if args.model.needs_device_form(model) {
        narrow(&mut params);
    }
    let (request, is_constrained) = args.request(&loaded, question, grammar, &params)?;
    let n_prompt = request.prompt().tokens().len();
    let request = args
        .cache
        .with_shift(request, model)
        .jump_forward(!args.constraint.no_jump_forward)
        .control_text(args.special)
        .heal(args.question.heal);
    if args.question.heal && n_prompt == 1 {
        output::warn(
            "--heal: the prompt is a single token, which the model needs to go on from; \
             put some text before it",
        );
    }
    let chain = params.chain(Some(model.vocabulary()))?;
    let chain = if is_constrained { chain.constrained() } else { chain };
    let layout = if args.question.heal { Layout::from(&chain).healing() } else { Layout::from(&chain) };
    // A token that is not drawn still takes an output row if its log-probability is needed. That goes for the tokens
    // that a grammar forces, and for those that healing weighs.
    let n_spare_rows = match is_constrained && params.logprobs.is_some() && !args.constraint.no_jump_forward {
        true => N_FORCED_ROWS,
        false => N_HEALED_ROWS * usize::from(args.question.heal),
    };

    let n_samples = params.n.unwrap_or(1);
    args.cache.check(n_samples)?;
    let n_output = params.max_tokens.unwrap_or(ASSUMED_OUTPUT_LEN);
    let screen = args.model.screen(n_output.saturating_mul(n_samples), is_constrained);
    let context = args.model.context(model, n_prompt, n_output, n_samples).screen(screen);
    let mut prefill = None;
    let prepare = |ctx: &mut Context| {
        ctx.set_adapters(loaded.adapters.clone())?;
        args.cache.prefill(ctx, request.prompt()).map(|done| prefill = done)
    };
    let mut generator = args.speculation.generator(
        (model, draft.as_ref()),
        &layout,
        context,
        n_samples,
        n_spare_rows,
        prepare,
    )?;

    let mut report = Report::new(&params, args.json);
    for event in generator.generate(request)? {
        let mut event = event?;
        prefill.iter().for_each(|prefill| prefill.count_in(&mut event));
        report.add(event)?;
    }
    report.close(generator.context(), screen);
    args.cache.finish(generator.into_context())
}

/// The prompt as text, for `--print-prompt`.
fn prompt_text(question: Question, loaded: &Loaded) -> Result<String> {
    let model = &loaded.model;
    Ok(match question {
        Question::Raw(parts) => prompt::raw_text(&parts),
        Question::Middle { prefix, suffix } => {
            let tokens = model.infill_prompt(&prefix, &suffix)?;
            let pieces: Vec<_> = tokens.iter().filter_map(|&token| model.vocabulary().bytes(token)).collect();
            String::from_utf8_lossy(&pieces.concat()).into_owned()
        }
        Question::Chat(chat) => chat.template(loaded)?.prompt_text(&chat.conversation)?,
    })
}

/// Sets `max_top_k` to `top_k`, so that the device form need not sort the whole vocabulary. It draws the same tokens.
///
/// This is skipped if a sampler may need the whole vocabulary before top-k: with top-n-sigma, or with the user's own
/// list of samplers.
fn narrow(params: &mut SamplingParams) {
    if params.max_top_k.is_none() && params.samplers.is_none() && params.top_n_sigma.is_none_or(|n| n <= 0.0)
    {
        params.max_top_k = params.top_k.filter(|k| (1..=MAX_NARROW).contains(k)).map(|k| k as usize);
    }
}

impl Args {
    fn expand_escapes(&mut self) {
        if !self.no_escape {
            let lists = self.stop.iter_mut().chain(&mut self.sampling.dry_sequence_breaker).flatten();
            lists
                .chain(self.question.prompt.texts_mut())
                .chain(&mut self.question.suffix)
                .for_each(|text| *text = unescape(text));
        }
    }

    /// The checked sampling parameters, from the flags and the request. `model` is needed for `--model-sampling`.
    fn params(&self, request: Option<&SamplingParams>, model: Option<&Model>) -> Result<SamplingParams> {
        let recommended =
            model.filter(|_| self.model_sampling).map(Model::recommended_sampling).transpose()?;
        let mut params = self.sampling.params_with_model(request, recommended)?;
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

    /// The request for `question`, and whether it is constrained.
    fn request(
        &self,
        loaded: &Loaded,
        question: Question,
        grammar: Option<constraint::NamedGrammar>,
        params: &SamplingParams,
    ) -> Result<(Request, bool)> {
        let model = &loaded.model;
        let prompt = match question {
            Question::Raw(parts) => prompt::raw_prompt(&parts, loaded)?,
            Question::Middle { prefix, suffix } => model.infill_prompt(&prefix, &suffix)?.into(),
            Question::Chat(chat) if self.question.needs_turn() => {
                let template = chat.template(loaded)?;
                let turn = self.constraint.turn(grammar, chat.conversation, &template, model)?;
                if self.special && turn.reader().is_some() {
                    let reason = "--special: reasoning and calls are split off by those tokens; \
                                  see `tokens` under --json";
                    return Err(Error::Input(reason.into()));
                }
                return Ok((turn.request_with(params)?, turn.constraint().is_some()));
            }
            Question::Chat(chat) => chat.template(loaded)?.prompt(&chat.conversation)?,
        };
        let constraint = self.constraint.constraint(grammar, model)?;
        let is_constrained = constraint.is_some();
        let request = Request::from_params(prompt, params, Some(model.vocabulary()))?;
        Ok((set(request, constraint, Request::constraint), is_constrained))
    }
}
