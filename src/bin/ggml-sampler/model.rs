//! The flags for loading a model and for its context.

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
    /// Use the Hugging Face cache alone
    #[arg(long)]
    offline: bool,
    /// Tokens that the cache holds; 0 is what the model was trained for [default: 4096, or what the request needs]
    #[arg(short, long, value_name = "N")]
    ctx_size: Option<usize>,
    /// The most tokens in a batch [default: 2048, or for `score` one forward pass]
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
    /// Keep only the window
    #[arg(long)]
    no_swa_full: bool,
    /// One cache for all sequences [default]
    #[arg(long, visible_alias = "kvu", overrides_with = "no_kv_unified")]
    kv_unified: bool,
    /// A cache for each sequence
    #[arg(long, visible_alias = "no-kvu")]
    no_kv_unified: bool,
    /// Tokens that a recurrent state can rewind [default: 0, or with --draft-mtp a draft's length]
    #[arg(long, value_name = "N")]
    pub n_rs_seq: Option<usize>,
    /// How the file is read [default: auto]
    #[arg(long, visible_alias = "lm", value_name = "MODE", value_parser = one_of(LOAD_MODES))]
    load_mode: Option<LoadMode>,
    /// The same as --load-mode none
    #[arg(long, conflicts_with = "load_mode")]
    no_mmap: bool,
    /// Check every weight for invalid numbers
    #[arg(long)]
    check_tensors: bool,
    /// Compute only the logits that can win, on the CPU. `auto` does where that pays, and `on` fails for a model, a
    /// form or a command that rules it out [default: auto]
    #[arg(long, value_name = "MODE", value_parser = one_of(SCREENS))]
    pub screen: Option<Screen>,
    /// Make the text for a --seed the same with any --parallel, batch size, threads or drafts. It needs the CPU alone:
    /// with a GPU, add --device none
    #[arg(long)]
    reproducible: bool,
    /// The layers to offload: a number, or `all` [default: all]
    #[arg(long, visible_aliases = ["ngl", "gpu-layers"], value_name = "N", value_parser = layers)]
    n_gpu_layers: Option<usize>,
    /// How several devices share the model [default: layer]
    #[arg(long, visible_alias = "sm", value_name = "MODE", value_parser = one_of(SPLIT_MODES))]
    split_mode: Option<SplitMode>,
    /// Each device's share, as in 3,1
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
    /// There is one if the prompt has images.
    pub projector: Option<Projector>,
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

/// With fewer tokens to generate, a screen cannot win back its set-up.
const MIN_SCREENED_OUTPUT: usize = 64;

const SEEING_MODEL: &str = "HuggingFaceTB/SmolVLM-256M-Instruct";

const DEFAULT_CTX: usize = 4096;
const DEFAULT_UBATCH: usize = 512;

const SPLIT_MODES: &[(&str, SplitMode)] = &[
    ("none", SplitMode::None),
    ("layer", SplitMode::Layer),
    ("row", SplitMode::Row),
    ("tensor", SplitMode::Tensor),
];

pub fn layers(text: &str) -> Result<usize, std::num::ParseIntError> {
    if matches!(text, "all" | "auto" | "-1") { Ok(usize::MAX) } else { text.parse() }
}

fn placement(text: &str) -> Result<(String, String), &'static str> {
    let (pattern, device) = text.rsplit_once('=').ok_or("expected PATTERN=DEVICE, as in exps=CPU")?;
    Ok((pattern.to_owned(), device.to_owned()))
}

impl Flags {
    /// Loads the target model.
    pub fn load(&self, devices: Option<&[Device]>, with_mtp: bool, has_images: bool) -> Result<Loaded> {
        let mut params = self
            .placed(devices, self.n_gpu_layers)
            .load_mtp(with_mtp)
            .tensor_split(self.tensor_split.iter().copied());
        for (pattern, device) in &self.override_tensor {
            params = params.override_tensor(pattern, Device::by_name(device)?);
        }
        let (path, projector) = match (&self.model, self.projector.mmproj.clone()) {
            (ModelSource::Repo(repo), None) if has_images => {
                match progress::resolve_with_projector(repo, self.offline) {
                    Err(error @ ggml_sampler::Error::Hub(HubError::NoProjector { .. })) => {
                        return Err(Error::Input(format!(
                            "{error}; use --mmproj, or a model such as -m {SEEING_MODEL}"
                        )));
                    }
                    files => files.map(|(model, projector)| (model, Some(projector)))?,
                }
            }
            (_, None) if has_images => {
                return Err(Error::Input(
                    "an image needs the model's projector: give its file with --mmproj".into(),
                ));
            }
            (source, None) => self
                .projector
                .check_unused()
                .and_then(|()| Ok((progress::resolve(source, self.offline)?, None)))?,
            (source, named) => (progress::resolve(source, self.offline)?, named),
        };
        let model = Model::load_with(path, params)?;
        let projector =
            projector.map(|path| self.projector.load(&model, path, self.devices.threads())).transpose()?;
        Ok(Loaded { adapters: self.adapters.load(&model)?, projector, model })
    }

    pub fn load_draft(
        &self,
        source: &ModelSource,
        devices: Option<&[Device]>,
        layers: Option<usize>,
        with_mtp: bool,
    ) -> Result<Model> {
        let params = self.placed(devices, layers).load_mtp(with_mtp);
        Ok(Model::load_with(progress::resolve(source, self.offline)?, params)?)
    }

    fn placed(&self, devices: Option<&[Device]>, layers: Option<usize>) -> ModelParams {
        let params = ModelParams::default()
            .split_mode(self.split_mode.unwrap_or_default())
            .main_gpu(self.main_gpu)
            .load_mode(if self.no_mmap { LoadMode::Read } else { self.load_mode.unwrap_or_default() })
            .check_tensors(self.check_tensors);
        set(
            set(params, devices.map(<[Device]>::to_vec), ModelParams::devices),
            layers,
            ModelParams::n_gpu_layers,
        )
    }

    /// Whether the whole chain has to run in stock ops: if that was asked for, and over RPC.
    pub fn needs_device_form(&self, model: &Model) -> bool {
        match self.devices.form() {
            Form::Auto => model.devices().iter().any(Device::is_remote),
            form => form == Form::Device,
        }
    }

    /// How to screen at most `n_tokens` of output. A constraint's narrow masks gain without any set-up.
    pub fn screen(&self, n_tokens: usize, is_constrained: bool) -> Screen {
        match self.screen.unwrap_or(Screen::Auto) {
            Screen::Auto if n_tokens < MIN_SCREENED_OUTPUT && !is_constrained => Screen::Off,
            screen => screen,
        }
    }

    /// The tokens of one forward pass, as far as the flags tell.
    pub fn pass_size(&self) -> usize {
        self.ubatch_size.or(self.batch_size.map(|n| n.min(DEFAULT_UBATCH))).unwrap_or(DEFAULT_UBATCH)
    }

    /// How many sequences can each hold `len` tokens that are mostly the same. Separate caches divide the context.
    pub fn n_sequences_for(&self, model: &Model, len: usize) -> usize {
        match self.ctx_size {
            _ if self.kv_unified || !self.no_kv_unified => usize::MAX,
            Some(0) => model.n_ctx_train() / len,
            n_ctx => n_ctx.unwrap_or(DEFAULT_CTX) / len,
        }
    }

    /// The longest text that the model was trained or has been stretched for.
    pub fn longest(&self, model: &Model) -> usize {
        self.rope.stretch(model.n_ctx_train())
    }

    /// The context's options. Without `-c` it grows to what the samples need, each up to the [longest](Self::longest).
    pub fn context(
        &self,
        model: &Model,
        n_prompt: usize,
        n_output: usize,
        n_samples: usize,
    ) -> ContextParams {
        let kv_unified = self.kv_unified || !self.no_kv_unified;
        let n_ctx = match self.ctx_size {
            None if kv_unified => n_output
                .saturating_mul(n_samples)
                .saturating_add(n_prompt)
                .min(self.longest(model))
                .max(DEFAULT_CTX),
            // Each sequence then has an equal share, with a prompt of its own.
            None => (n_output.saturating_add(n_prompt).min(self.longest(model)) * n_samples).max(DEFAULT_CTX),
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
