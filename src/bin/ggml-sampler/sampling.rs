//! The samplers' flags, under llama.cpp's names.

use std::collections::BTreeMap;
use std::path::PathBuf;

use ggml_sampler::{Order, SamplerName, SamplingParams, Token};

use crate::{Error, Result, input};

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling")]
#[group(id = "sampling")]
pub struct Flags {
    /// Sampling parameters in JSON. They replace the defaults below, and flags override them
    #[arg(long, value_name = "FILE")]
    params: Option<PathBuf>,
    /// The samplers' order: llama.cpp, vllm or transformers [default: llama.cpp]
    #[arg(long)]
    order: Option<Order>,
    /// These samplers in this order, as in "top_k;top_p;temperature". It drops the defaults of the others
    #[arg(long, aliases = ["sampler-seq", "sampling-seq"], value_name = "NAME;…")]
    #[arg(value_parser = SamplerName::parse_list)]
    samplers: Option<std::vec::Vec<SamplerName>>,
    /// The seed, or -1 for a random one [default: -1]
    #[arg(short, long)]
    seed: Option<i128>,
    /// Temperature; 0 is greedy [default: 0.8]
    #[arg(long, visible_alias = "temperature", value_name = "T")]
    temp: Option<f32>,
    /// Keep the best K tokens; 0 is off [default: 40]
    #[arg(long, value_name = "K")]
    top_k: Option<i64>,
    /// Keep the best tokens until their probabilities add up to P; 1 is off [default: 0.95]
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Keep the tokens at least P times as likely as the best; 0 is off [default: 0.05]
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// The fewest tokens that top-p, min-p, typical and XTC leave
    #[arg(long, value_name = "N")]
    min_keep: Option<usize>,
    /// Keep the most typical tokens until their probabilities add up to P; 1 is off
    #[arg(long, visible_alias = "typical-p", value_name = "P")]
    typical: Option<f32>,
    /// Keep the logits within N standard deviations of the best
    #[arg(long, visible_alias = "top-nsigma", value_name = "N")]
    top_n_sigma: Option<f32>,
    /// How often XTC removes the top choices
    #[arg(long, value_name = "P")]
    xtc_probability: Option<f32>,
    /// XTC counts a token as a top choice if it has at least this probability [default: 0.1]
    #[arg(long, value_name = "P")]
    xtc_threshold: Option<f32>,
    /// Let the temperature rise or fall by up to X with the entropy
    #[arg(long, value_name = "X")]
    dynatemp_range: Option<f32>,
    /// The exponent on the entropy for --dynatemp-range [default: 1]
    #[arg(long, visible_alias = "dynatemp-exponent", value_name = "X")]
    dynatemp_exp: Option<f32>,
    /// Repetition penalty; 1 is off
    #[arg(long, visible_alias = "repetition-penalty", value_name = "X")]
    repeat_penalty: Option<f32>,
    /// How many of the last tokens the penalties see; -1 is all [default: 64]
    #[arg(long, value_name = "N")]
    repeat_last_n: Option<i64>,
    /// Subtract X from the logit of each token that was seen before
    #[arg(long, value_name = "X")]
    presence_penalty: Option<f32>,
    /// Subtract X from a token's logit for each time that it was seen
    #[arg(long, value_name = "X")]
    frequency_penalty: Option<f32>,
    /// DRY's penalty for extending a repeated sequence
    #[arg(long, value_name = "X")]
    dry_multiplier: Option<f32>,
    /// The factor by which DRY's penalty grows with each further repeated token [default: 1.75]
    #[arg(long, value_name = "X")]
    dry_base: Option<f32>,
    /// The length of repetition from which DRY's penalty applies [default: 2]
    #[arg(long, value_name = "N")]
    dry_allowed_length: Option<usize>,
    /// How many of the last tokens DRY sees; -1 is all [default: 64]
    #[arg(long, value_name = "N")]
    dry_penalty_last_n: Option<i64>,
    /// A string that ends a repetition for DRY, or `none`; may be repeated [default: line feed : " *]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub dry_sequence_breaker: Option<Vec<String>>,
    /// Use Mirostat 1 or 2. This drops the defaults of top-k, top-p and min-p
    #[arg(long, value_name = "VERSION")]
    mirostat: Option<u8>,
    /// Mirostat's target surprise [default: 5]
    #[arg(long, visible_alias = "mirostat-tau", value_name = "TAU")]
    mirostat_ent: Option<f32>,
    /// Mirostat's learning rate [default: 0.1]
    #[arg(long, visible_alias = "mirostat-eta", value_name = "ETA")]
    mirostat_lr: Option<f32>,
    /// Draw with adaptive-p, which favours tokens whose probability is near P
    #[arg(long, value_name = "P")]
    adaptive_target: Option<f32>,
    /// The decay of adaptive-p's average [default: 0.9]
    #[arg(long, value_name = "X")]
    adaptive_decay: Option<f32>,
    /// A bias for one token, as in 15043+1.5 or 15043-inf; may be repeated
    #[arg(short, long, value_name = "ID±BIAS", value_parser = bias)]
    logit_bias: Vec<(Token, f32)>,
    /// Allow only these tokens
    #[arg(long, value_name = "ID,…", value_delimiter = ',')]
    allowed_token_ids: Option<Vec<Token>>,
    /// Never generate this word; may be repeated
    #[arg(long, visible_alias = "bad-words", value_name = "TEXT", allow_hyphen_values = true)]
    bad_word: Option<Vec<String>>,
    /// Ban end tokens for the first N tokens
    #[arg(long, value_name = "N")]
    min_tokens: Option<usize>,
    /// Ban end tokens for the whole output
    #[arg(long)]
    ignore_eos: bool,
    /// Narrow to K candidates early; top-k must be at most K
    #[arg(long, value_name = "K")]
    max_top_k: Option<usize>,
    /// Read back each token's log-probability, and those of the best N
    #[arg(long, value_name = "N")]
    logprobs: Option<usize>,
    /// Take log-probabilities after the samplers, instead of from the model's own logits
    #[arg(long)]
    post_sampling_probs: bool,
    /// Read back each token's whole distribution
    #[arg(long)]
    return_pdfs: bool,
}

/// Parses a value of `--logit-bias`, such as `15043+1.5`.
fn bias(text: &str) -> Result<(Token, f32), &'static str> {
    let parsed = text.find(['+', '-']).and_then(|at| text[..at].parse().ok().zip(text[at..].parse().ok()));
    parsed.ok_or("expected a token id, a sign and a bias, as in 15043+1.5")
}

impl Flags {
    /// The parameters for a subcommand that loads no model, and so has no vocabulary.
    pub fn params_without_model(&self) -> Result<SamplingParams> {
        self.merge(None, None, false)
    }

    /// The parameters for generating with a model, whose file may have `recommended` values.
    pub fn params_with_model(
        &self,
        request: Option<&SamplingParams>,
        recommended: Option<SamplingParams>,
    ) -> Result<SamplingParams> {
        self.merge(request, recommended, true)
    }

    /// Takes each parameter from the first source that has it: the flags, the request, the parameter file, and the
    /// model's `recommended` values. llama.cpp's defaults come last, and only if there is neither a request nor a file.
    fn merge(
        &self,
        request: Option<&SamplingParams>,
        recommended: Option<SamplingParams>,
        has_vocabulary: bool,
    ) -> Result<SamplingParams> {
        let read = |path: &PathBuf| {
            let text = input::read(path)?;
            let is_body = || SamplingParams::from_body(&text).is_ok();
            let hint = || if is_body() { "; `generate --request` reads other programs' fields" } else { "" };
            SamplingParams::from_json(&text).map_err(|error| input::at(path)(format!("{error}{}", hint())))
        };
        let layers = [request.cloned(), self.params.as_ref().map(read).transpose()?];
        let has_defaults = layers.iter().all(Option::is_none);
        let mut params = layers.into_iter().flatten().fold(self.given()?, SamplingParams::or);
        params = params.with_defaults(recommended.unwrap_or_default());
        if has_defaults {
            params = params.clone().with_defaults(defaults(&params, has_vocabulary));
        }
        // `--seed -1` asks for a random seed, even if another source gives one.
        params.seed = params.seed.filter(|_| self.seed != Some(-1));
        Ok(params)
    }

    /// The parameters that were given as flags.
    fn given(&self) -> Result<SamplingParams> {
        let mut params = SamplingParams::default();
        params.order = self.order;
        params.samplers = self.samplers.clone();
        if let Some(seed) = self.seed.filter(|&seed| seed != -1) {
            let out_of_range =
                |_| ggml_sampler::Error::invalid("seed", seed, "must fit 64 unsigned bits, or be -1");
            params.seed = Some(seed.try_into().map_err(out_of_range)?);
        }
        params.temperature = self.temp;
        params.top_k = self.top_k;
        params.top_p = self.top_p;
        params.min_p = self.min_p;
        params.min_keep = self.min_keep;
        params.typical_p = self.typical;
        params.top_n_sigma = self.top_n_sigma;
        params.xtc_probability = self.xtc_probability;
        params.xtc_threshold = self.xtc_threshold;
        params.dynatemp_range = self.dynatemp_range;
        params.dynatemp_exponent = self.dynatemp_exp;
        params.repetition_penalty = self.repeat_penalty;
        params.repeat_last_n = self.repeat_last_n;
        params.presence_penalty = self.presence_penalty;
        params.frequency_penalty = self.frequency_penalty;
        params.dry_multiplier = self.dry_multiplier;
        params.dry_base = self.dry_base;
        params.dry_allowed_length = self.dry_allowed_length;
        params.dry_penalty_last_n = self.dry_penalty_last_n;
        let breakers = |texts: &Vec<String>| texts.iter().filter(|text| *text != "none").cloned().collect();
        params.dry_sequence_breakers = self.dry_sequence_breaker.as_ref().map(breakers);
        params.mirostat = self.mirostat;
        params.mirostat_tau = self.mirostat_ent;
        params.mirostat_eta = self.mirostat_lr;
        params.adaptive_target = self.adaptive_target;
        params.adaptive_decay = self.adaptive_decay;
        for &(token, bias) in &self.logit_bias {
            if params.logit_bias.get_or_insert_with(BTreeMap::new).insert(token, bias).is_some() {
                return Err(Error::Input(format!("--logit-bias: token {token} has two biases")));
            }
        }
        params.allowed_token_ids = self.allowed_token_ids.clone();
        params.bad_words = self.bad_word.clone();
        params.min_tokens = self.min_tokens;
        params.ignore_eos = self.ignore_eos.then_some(true);
        params.max_top_k = self.max_top_k;
        params.logprobs = self.logprobs;
        params.post_sampling_probs = self.post_sampling_probs.then_some(true);
        params.return_pdfs = self.return_pdfs.then_some(true);
        Ok(params)
    }
}

/// llama.cpp's defaults. DRY's breakers are among them only if `flags` turn DRY on, and there is a vocabulary to
/// tokenize them with.
fn defaults(flags: &SamplingParams, has_vocabulary: bool) -> SamplingParams {
    let mut params = SamplingParams::default();
    (params.temperature, params.top_k, params.top_p, params.min_p) =
        (Some(0.8), Some(40), Some(0.95), Some(0.05));
    if flags.dry_multiplier.is_some() && has_vocabulary {
        params.dry_sequence_breakers = Some(["\n", ":", "\"", "*"].map(String::from).into());
    }
    params
}
