//! The flags for speculative decoding.

use ggml_sampler::generate::{Generator, ModelDrafter, NgramDrafter, Speculation};
use ggml_sampler::hub::ModelSource;
use ggml_sampler::{Context, ContextParams, Device, Layout, Model, RopeParams};

use crate::arguments::set;
use crate::{Result, model};

/// The most sequences that a llama.cpp context can have.
const MAX_SEQUENCES: usize = 256;
/// The most outputs that a batch can have.
const MAX_OUTPUTS: usize = 512;

#[derive(clap::Args)]
#[command(next_help_heading = "Speculation")]
#[group(id = "speculation")]
#[command(group = clap::ArgGroup::new("drafter").multiple(true))]
#[command(group = clap::ArgGroup::new("draft_layers").multiple(true))]
pub struct Flags {
    /// A smaller model with the same vocabulary, to draft with; or, with --draft-mtp, a file of prediction layers
    #[arg(long, visible_alias = "md", alias = "spec-draft-model", value_name = "MODEL")]
    #[arg(groups = ["drafter", "draft_layers"])]
    model_draft: Option<ModelSource>,
    /// Draft with the model's own multi-token-prediction layer. If the layer is in a separate file, name that file with
    /// --model-draft
    #[arg(long, groups = ["drafter", "draft_layers"])]
    draft_mtp: bool,
    /// Draft by finding the last few tokens earlier in the prompt or the output, and copying what followed them
    #[arg(long, group = "drafter", conflicts_with = "draft_layers")]
    draft_ngram: bool,
    /// The most tokens in a draft, up to 511 [default: 8]
    #[arg(long, aliases = ["draft-max", "draft-n", "spec-draft-n-max"], value_name = "N", requires = "drafter")]
    draft: Option<usize>,
    /// The most branches in a draft; 1 is a single sequence of tokens [default: 1]
    #[arg(long, value_name = "N", requires = "drafter")]
    draft_branches: Option<usize>,
    /// Verify every draft in full, instead of adapting its length to what is fastest
    #[arg(long, requires = "drafter")]
    draft_fixed: bool,
    /// End a branch at a token whose probability in the draft model is below P [default: 0]
    #[arg(
        long,
        alias = "spec-draft-p-min",
        value_name = "P",
        requires = "draft_layers",
        conflicts_with = "draft_ngram"
    )]
    draft_p_min: Option<f32>,
    /// Start a branch only at a token whose probability in the draft model is at least P [default: 0]
    #[arg(
        long,
        alias = "spec-draft-p-split",
        value_name = "P",
        requires = "draft_layers",
        conflicts_with = "draft_ngram"
    )]
    draft_p_split: Option<f32>,
    /// The draft model's layers to offload [default: all]
    #[arg(long, visible_alias = "ngld", alias = "gpu-layers-draft", value_name = "N", value_parser = model::layers)]
    #[arg(requires = "model_draft", conflicts_with = "draft_ngram")]
    n_gpu_layers_draft: Option<usize>,
    /// The most rows that one pass samples [default: what --parallel and --draft need]
    #[arg(long, value_name = "N", help_heading = "Model")]
    n_sampling_outputs_max: Option<usize>,
}

impl Flags {
    pub fn is_on(&self) -> bool {
        self.draft_ngram || self.draft_mtp || self.model_draft.is_some()
    }

    /// Whether the multi-token-prediction layer is loaded from the target model's own file.
    pub fn uses_own_layer(&self) -> bool {
        self.draft_mtp && self.model_draft.is_none()
    }

    /// How many tokens a recurrent state must be able to rewind. It is a draft's length with `--draft-mtp`, which is
    /// the drafter that recurrent models come with.
    pub fn n_rs_seq(&self) -> Option<usize> {
        self.draft_mtp.then(|| self.draft.unwrap_or(Speculation::default().get_max_tokens()))
    }

    /// Loads the model of `--model-draft`, if there is one.
    pub fn load(&self, flags: &model::Flags, devices: Option<&[Device]>) -> Result<Option<Model>> {
        self.model_draft
            .as_ref()
            .map(|source| flags.load_draft(source, devices, self.n_gpu_layers_draft, self.draft_mtp))
            .transpose()
    }

    /// Makes the target's context and the generator, with the drafter that the flags ask for.
    ///
    /// The generator runs as many of `n_samples` at once as the limits on sequences and outputs allow. A pass gets up
    /// to `n_spare_rows` more output rows, as far as those fit too. `prepare` is called on the target's context before
    /// the generator takes it.
    pub fn generator(
        &self,
        (target, draft): (&Model, Option<&Model>),
        layout: &Layout,
        params: ContextParams,
        n_samples: usize,
        n_spare_rows: usize,
        prepare: impl FnOnce(&mut Context) -> Result<()>,
    ) -> Result<Generator> {
        let speculation = Speculation::default().fixed(self.draft_fixed);
        let speculation =
            set(speculation, if self.is_on() { self.draft } else { Some(0) }, Speculation::max_tokens);
        let speculation = set(speculation, self.draft_branches, Speculation::branches);
        let n_slots = n_samples
            .min(MAX_SEQUENCES / speculation.get_branches().max(1))
            .min(MAX_OUTPUTS / speculation.get_max_tokens().saturating_add(1))
            .max(1);
        let draft = draft.or(self.draft_mtp.then_some(target));
        // Idle threads that spin would take the processors from the draft's context.
        let target_params = speculation.target_params(params.clone(), n_slots).poll(draft.is_none());
        let n_rows = speculation.get_max_tokens().saturating_add(1).saturating_mul(n_slots);
        let n_rows = n_rows.max(n_rows.saturating_add(n_spare_rows).min(MAX_OUTPUTS));
        let target_params =
            target_params.n_sampling_outputs_max(self.n_sampling_outputs_max.unwrap_or(n_rows));
        let mut ctx = Context::new(target, layout, target_params)?;
        prepare(&mut ctx)?;
        Ok(if let Some(draft) = draft {
            // The draft need not be reproducible, since its rounding cannot change the text.
            let params = params.reproducible(false);
            let drafter = if self.draft_mtp {
                ModelDrafter::mtp(draft, &mut ctx, speculation, params)?
            } else {
                let params = speculation.draft_params(params.rope(RopeParams::default()), n_slots);
                ModelDrafter::new(Context::new(draft, speculation.draft_layout(layout), params)?)
            };
            let drafter = set(drafter, self.draft_p_min, ModelDrafter::p_min);
            Generator::speculative(ctx, set(drafter, self.draft_p_split, ModelDrafter::p_split), speculation)?
        } else if self.draft_ngram {
            Generator::speculative(ctx, NgramDrafter::default(), speculation)?
        } else {
            Generator::new(ctx)
        })
    }
}
