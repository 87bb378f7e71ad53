//! The flags for loading a model and for its context.

use std::path::PathBuf;

use ggml_sampler::hub::{HubError, ModelSource};
use ggml_sampler::{
    Adapters, CacheType, ContextParams, Device, Form, LoadMode, Model, ModelParams, Projector, Screen,
    SplitMode,
};

use crate::arguments::{one_of, set};
use crate::{Error, Result, adapters, devices, progress, projector, rope};

#[derive(clap::Args)]
#[command(next_help_heading = "Model")]
#[group(id = "loading")]
pub struct Flags {
    /// A GGUF file, or OWNER/REPO[:QUANT] on Hugging Face
    #[arg(short, long, visible_aliases = ["hf", "hf-repo"], default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    pub model: ModelSource,
    /// Use only the Hugging Face cache, and download nothing
    #[arg(long)]
    offline: bool,
    /// The tokens that the context holds; 0 is the model's training length [default: 4096, or what the request needs]
    #[arg(short, long, value_name = "N")]
    ctx_size: Option<usize>,
    /// The most tokens in a batch [default: 2048; for `score`, as many as in one forward pass]
    #[arg(short, long, value_name = "N")]
    pub batch_size: Option<usize>,
    /// The most tokens in one forward pass [default: 512]
    #[arg(long, visible_alias = "ub", value_name = "N")]
    ubatch_size: Option<usize>,
    /// The K cache's type [default: f16]
    #[arg(long, visible_alias = "ctk", value_name = "TYPE", value_parser = one_of(CACHE_TYPES))]
    cache_type_k: Option<CacheType>,
    /// The V cache's type [default: f16]
    #[arg(long, visible_alias = "ctv", value_name = "TYPE", value_parser = one_of(CACHE_TYPES))]
    cache_type_v: Option<CacheType>,
    /// Flash attention [default: auto]
    #[arg(long, visible_alias = "fa", value_name = "MODE", num_args = 0..=1, default_missing_value = "on")]
    #[arg(value_parser = one_of(SWITCHES))]
    flash_attn: Option<std::option::Option<bool>>,
    /// Keep every position in sliding-window layers, so that they can rewind [default]
    #[arg(long, overrides_with = "no_swa_full")]
    swa_full: bool,
    /// Keep only the positions inside the window in sliding-window layers
    #[arg(long)]
    no_swa_full: bool,
    /// Use one KV cache for all sequences [default]
    #[arg(long, visible_alias = "kvu", overrides_with = "no_kv_unified")]
    kv_unified: bool,
    /// Use a separate KV cache for each sequence
    #[arg(long, visible_alias = "no-kvu")]
    no_kv_unified: bool,
    /// Tokens that a recurrent state can rewind [default: 0, or with --draft-mtp a draft's length]
    #[arg(long, value_name = "N")]
    pub n_rs_seq: Option<usize>,
    /// How the model's file is read [default: auto]
    #[arg(long, visible_alias = "lm", value_name = "MODE", value_parser = one_of(LOAD_MODES))]
    load_mode: Option<LoadMode>,
    /// The same as --load-mode none
    #[arg(long, conflicts_with = "load_mode")]
    no_mmap: bool,
    /// Check every weight for invalid numbers
    #[arg(long)]
    check_tensors: bool,
    /// On the CPU, compute only the logits of tokens that can be drawn. `auto` screens where that is faster, and `on`
    /// is an error if the model, the form or the subcommand rules screening out [default: auto]
    #[arg(long, value_name = "MODE", value_parser = one_of(SCREENS))]
    pub screen: Option<Screen>,
    /// Give the same text for a --seed whatever the --parallel, batch size, threads or drafts. This works only on the
    /// CPU, so with a GPU add --device none
    #[arg(long)]
    reproducible: bool,
    /// The layers to offload: a number, or `all` [default: all]
    #[arg(long, visible_aliases = ["ngl", "gpu-layers"], value_name = "N", value_parser = layers)]
    n_gpu_layers: Option<usize>,
    /// How several devices share the model [default: layer]
    #[arg(long, visible_alias = "sm", value_name = "MODE", value_parser = one_of(SPLIT_MODES))]
    split_mode: Option<SplitMode>,
    /// Each device's share of the model, as in 3,1
    #[arg(long, visible_alias = "ts", value_name = "SHARE,…", value_delimiter = ',')]
    tensor_split: Vec<f32>,
    /// The device that --split-mode none uses
    #[arg(long, visible_alias = "mg", value_name = "INDEX", default_value_t = 0)]
    main_gpu: usize,
    /// Put the weights whose names match PATTERN on DEVICE
    #[arg(long, visible_alias = "ot", value_name = "PATTERN=DEVICE", value_delimiter = ',', value_parser = placement)]
    override_tensor: Vec<(String, String)>,
    #[command(flatten)]
    pub devices: devices::Flags,
    #[command(flatten)]
    adapters: adapters::Flags,
    #[command(flatten)]
    projector: projector::Flags,
    #[command(flatten)]
    rope: rope::Flags,
}

/// The target model, with what was loaded beside it.
pub struct Loaded {
    pub model: Model,
    pub adapters: Adapters,
    /// The projector is loaded if the prompt has images, or `--mmproj` names one.
    pub projector: Option<Projector>,
}

/// What a run needs besides the model's usual weights.
#[derive(Clone, Copy)]
pub struct Needs {
    /// The model's own multi-token-prediction layer.
    pub mtp: bool,
    /// A projector, because the prompt has images.
    pub projector: bool,
}

const CACHE_TYPES: &[(&str, CacheType)] = &[
    ("f32", CacheType::F32),
    ("f16", CacheType::F16),
    ("bf16", CacheType::BF16),
    ("q8_0", CacheType::Q8_0),
    ("q5_1", CacheType::Q5_1),
    ("q5_0", CacheType::Q5_0),
    ("q4_1", CacheType::Q4_1),
    ("q4_0", CacheType::Q4_0),
    ("iq4_nl", CacheType::IQ4_NL),
];

const LOAD_MODES: &[(&str, LoadMode)] = &[
    ("auto", LoadMode::Auto),
    ("none", LoadMode::Read),
    ("mmap", LoadMode::Mmap),
    ("mlock", LoadMode::Mlock),
    ("mmap+mlock", LoadMode::MmapMlock),
    ("dio", LoadMode::DirectIo),
];

const SWITCHES: &[(&str, Option<bool>)] = &[
    ("on", Some(true)),
    ("off", Some(false)),
    ("auto", None),
    ("1", Some(true)),
    ("0", Some(false)),
    ("true", Some(true)),
    ("false", Some(false)),
];

const SCREENS: &[(&str, Screen)] = &[("auto", Screen::Auto), ("on", Screen::On), ("off", Screen::Off)];

/// With fewer tokens than this to generate, screening saves less time than its set-up takes.
const MIN_SCREENED_OUTPUT: usize = 64;

/// The model that an error suggests when the chosen one reads no images.
const VISION_MODEL: &str = "HuggingFaceTB/SmolVLM-256M-Instruct";

/// The defaults of `--ctx-size` and `--ubatch-size`.
const DEFAULT_CTX: usize = 4096;
const DEFAULT_UBATCH: usize = 512;

const SPLIT_MODES: &[(&str, SplitMode)] = &[
    ("none", SplitMode::None),
    ("layer", SplitMode::Layer),
    ("row", SplitMode::Row),
    ("tensor", SplitMode::Tensor),
];

/// Parses a number of layers to offload. llama.cpp's three words for all of them give `usize::MAX`.
pub fn layers(text: &str) -> Result<usize, std::num::ParseIntError> {
    if matches!(text, "all" | "auto" | "-1") { Ok(usize::MAX) } else { text.parse() }
}

/// Parses a value of `--override-tensor` into its pattern and the name of its device.
fn placement(text: &str) -> Result<(String, String), &'static str> {
    let (pattern, device) = text.rsplit_once('=').ok_or("expected PATTERN=DEVICE, as in exps=CPU")?;
    Ok((pattern.to_owned(), device.to_owned()))
}

impl Flags {
    /// Loads the target model, with its adapters and any projector.
    pub fn load(&self, devices: Option<&[Device]>, needs: Needs) -> Result<Loaded> {
        let mut params = self
            .model_params(devices, self.n_gpu_layers)
            .load_mtp(needs.mtp)
            .tensor_split(self.tensor_split.iter().copied());
        for (pattern, device) in &self.override_tensor {
            params = params.override_tensor(pattern, Device::by_name(device)?);
        }
        let (path, projector) = self.resolve(needs)?;
        let model = Model::load_with(path, params)?;
        let projector =
            projector.map(|path| self.projector.load(&model, path, self.devices.threads())).transpose()?;
        Ok(Loaded { adapters: self.adapters.load(&model)?, projector, model })
    }

    /// Returns the paths of the target model and of any projector, after downloading them if need be.
    fn resolve(&self, needs: Needs) -> Result<(PathBuf, Option<PathBuf>)> {
        match (&self.model, &self.projector.mmproj) {
            (source, Some(projector)) => {
                Ok((progress::resolve(source, self.offline)?, Some(projector.clone())))
            }
            (source, None) if !needs.projector => {
                self.projector.check_unused()?;
                Ok((progress::resolve(source, self.offline)?, None))
            }
            (ModelSource::Repo(repo), None) => match progress::resolve_with_projector(repo, self.offline) {
                Ok((model, projector)) => Ok((model, Some(projector))),
                Err(error @ ggml_sampler::Error::Hub(HubError::NoProjector { .. })) => {
                    Err(Error::Input(format!("{error}; use --mmproj, or a model such as -m {VISION_MODEL}")))
                }
                Err(error) => Err(error.into()),
            },
            (_, None) => {
                Err(Error::Input("an image needs the model's projector: give its file with --mmproj".into()))
            }
        }
    }

    /// Loads a draft model. `--tensor-split` and `--override-tensor` do not apply to it.
    pub fn load_draft(
        &self,
        source: &ModelSource,
        devices: Option<&[Device]>,
        layers: Option<usize>,
        with_mtp: bool,
    ) -> Result<Model> {
        let params = self.model_params(devices, layers).load_mtp(with_mtp);
        Ok(Model::load_with(progress::resolve(source, self.offline)?, params)?)
    }

    /// The options for loading that the target and the draft model share.
    fn model_params(&self, devices: Option<&[Device]>, layers: Option<usize>) -> ModelParams {
        let params = ModelParams::default()
            .split_mode(self.split_mode.unwrap_or_default())
            .main_gpu(self.main_gpu)
            .load_mode(if self.no_mmap { LoadMode::Read } else { self.load_mode.unwrap_or_default() })
            .check_tensors(self.check_tensors);
        let params = set(params, devices.map(<[Device]>::to_vec), ModelParams::devices);
        set(params, layers, ModelParams::n_gpu_layers)
    }

    /// Whether the chain runs in the device form. It does if a flag asks for that form, and by default over RPC.
    pub fn needs_device_form(&self, model: &Model) -> bool {
        match self.devices.form() {
            Form::Auto => model.devices().iter().any(Device::is_remote),
            form => form == Form::Device,
        }
    }

    /// The screening mode for a run that generates at most `n_tokens`. `auto` is turned off for a short run, unless the
    /// run is constrained: a mask that allows few tokens saves time without any set-up.
    pub fn screen(&self, n_tokens: usize, is_constrained: bool) -> Screen {
        match self.screen.unwrap_or(Screen::Auto) {
            Screen::Auto if n_tokens < MIN_SCREENED_OUTPUT && !is_constrained => Screen::Off,
            screen => screen,
        }
    }

    /// The most tokens in one forward pass, judging by the flags alone.
    pub fn pass_size(&self) -> usize {
        self.ubatch_size.or(self.batch_size.map(|n| n.min(DEFAULT_UBATCH))).unwrap_or(DEFAULT_UBATCH)
    }

    /// How many sequences of `len` tokens fit the context, if they share most of their tokens. A unified cache stores
    /// shared tokens once, and sets no limit here. Separate caches each take an equal part of the context.
    pub fn n_sequences_for(&self, model: &Model, len: usize) -> usize {
        match self.ctx_size {
            _ if self.is_kv_unified() => usize::MAX,
            Some(0) => model.n_ctx_train() / len,
            n_ctx => n_ctx.unwrap_or(DEFAULT_CTX) / len,
        }
    }

    fn is_kv_unified(&self) -> bool {
        self.kv_unified || !self.no_kv_unified
    }

    /// The most tokens in one sequence: the model's training length, after any stretching by the RoPE flags.
    pub fn max_len(&self, model: &Model) -> usize {
        self.rope.stretch(model.n_ctx_train())
    }

    /// The options of a context for `n_samples` sequences, which share a prompt of `n_prompt` tokens and each add up to
    /// `n_output`. Without `-c`, the context grows to fit them, as far as [`max_len`](Self::max_len) allows.
    pub fn context(
        &self,
        model: &Model,
        n_prompt: usize,
        n_output: usize,
        n_samples: usize,
    ) -> ContextParams {
        let (kv_unified, max_len) = (self.is_kv_unified(), self.max_len(model));
        let n_ctx = match self.ctx_size {
            None if kv_unified => {
                n_output.saturating_mul(n_samples).saturating_add(n_prompt).min(max_len).max(DEFAULT_CTX)
            }
            // With separate caches, each sequence has an equal share of the context, and its own copy of the prompt.
            None => (n_output.saturating_add(n_prompt).min(max_len) * n_samples).max(DEFAULT_CTX),
            Some(0) => model.n_ctx_train(),
            Some(n) => n,
        };
        let params =
            self.devices.context().n_ctx(n_ctx).reproducible(self.reproducible).rope(self.rope.rope());
        let params = set(params, self.batch_size, ContextParams::n_batch);
        let params = set(params, self.ubatch_size, ContextParams::n_ubatch);
        let params = set(params, self.cache_type_k, ContextParams::cache_type_k);
        let params = set(params, self.cache_type_v, ContextParams::cache_type_v);
        let params = set(params, self.flash_attn.flatten(), ContextParams::flash_attention);
        let params = set(params, self.n_rs_seq, ContextParams::n_rs_seq);
        params.swa_full(self.swa_full || !self.no_swa_full).kv_unified(kv_unified)
    }
}
