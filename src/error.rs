//! The crate's one error type, and the more specific reasons that its variants carry.

use std::any::Any;
use std::fmt::Display;
use std::path::PathBuf;

use crate::Token;

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Unless a variant says otherwise, the call changed nothing.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A parameter or an argument breaks a rule.
    #[error("invalid {name} ({value}): {rule}")]
    Invalid {
        /// The parameter or argument.
        name: String,
        /// Its value.
        value: String,
        /// The rule that it breaks.
        rule: String,
    },

    /// The context's layout does not cover a chain.
    #[error("the layout does not cover the chain: {0}")]
    Layout(String),

    /// The cache has no room for the batch. Free some, or send fewer tokens, and try again.
    #[error("the cache has no room for the batch")]
    CacheFull,

    /// A sequence has several outputs in one batch, and its sampler learns from each draw.
    #[error(
        "sequence {seq} has several outputs in one batch, but {sampler} must see each draw before the next"
    )]
    SeveralOutputs {
        /// The sampler.
        sampler: &'static str,
        /// The sequence.
        seq: usize,
    },

    /// A row has no token.
    #[error(transparent)]
    Row(#[from] RowError),

    /// A batch failed midway, and the model's memory could not rewind to just before it.
    #[error(
        "{source}; sequences {shortened:?} lost tokens, and must be decoded again from what their history holds"
    )]
    Interrupted {
        /// The sequences that are shorter than before the call.
        shortened: Vec<usize>,
        /// The error that stopped the batch.
        source: Box<Error>,
    },

    /// The model or its memory cannot do what was asked.
    #[error("{0}")]
    Unsupported(&'static str),

    /// [`Screen::On`](crate::Screen::On) was asked for where it cannot be used.
    #[error("the output layer cannot be screened: {0}")]
    Unscreened(Unscreened),

    /// A [reproducible](crate::ContextParams::reproducible) context was asked for on a model that cannot have one.
    #[error("the logits cannot be made reproducible: {0}")]
    Irreproducible(Irreproducible),

    /// A device cannot run a node, and falling back to the CPU was not allowed.
    #[error(
        "{device} cannot run {op} in `{scope}`; allow_cpu_fallback lets the CPU do it, which may copy logits"
    )]
    UnsupportedOp {
        /// The device.
        device: String,
        /// The operator and its shape.
        op: String,
        /// The sampler, or other scope, that added the node.
        scope: String,
    },

    /// A device has too little memory for an allocation.
    #[error("{device} has no room for {what}")]
    OutOfMemory {
        /// The device.
        device: String,
        /// What was being allocated.
        what: String,
    },

    /// A sampler or a model panicked while it built its nodes, for instance over a wrong shape.
    #[error("could not build the graph: {0}")]
    Graph(String),

    /// [`check_sampler`](crate::check_sampler) found that a sampler's graph and its host form give different results.
    #[error("the graph and the host disagree: {0}")]
    Mismatch(String),

    /// A file could not be read or written.
    #[error("{}: {source}", path.display())]
    Io {
        /// The file.
        path: PathBuf,
        /// The system's reason.
        source: std::io::Error,
    },

    /// ggml, llama.cpp or a device failed, for example by running out of memory.
    #[error("{0}")]
    Backend(String),

    /// An RPC server could not be reached or started.
    #[error("RPC server {endpoint}: {reason}")]
    Rpc {
        /// The server's `host:port`.
        endpoint: String,
        /// What went wrong.
        reason: String,
    },

    /// A model file could not be loaded, or holds a kind of model that generates no tokens.
    #[error("{}: {reason}", path.display())]
    Model {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },

    /// A LoRA adapter could not be loaded, or is for another model.
    #[error("the adapter {}: {reason}", path.display())]
    #[non_exhaustive]
    Adapter {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },

    /// A projector could not be loaded, or is for another model.
    #[cfg(feature = "images")]
    #[error("the projector {}: {reason}", path.display())]
    #[non_exhaustive]
    Projector {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },

    /// An image is damaged, or over a limit.
    #[cfg(feature = "images")]
    #[error("{}{source}", path.as_ref().map(|path| format!("{}: ", path.display())).unwrap_or_default())]
    #[non_exhaustive]
    Image {
        /// The file, if it came from one.
        path: Option<PathBuf>,
        /// What is wrong with it.
        source: ImageError,
    },

    /// A saved sequence could not be loaded.
    #[error("{}: {source}", path.display())]
    #[non_exhaustive]
    Load {
        /// The file.
        path: PathBuf,
        /// Why the file could not be loaded.
        source: LoadError,
    },

    /// Tokens were to be [discarded](crate::Context::discard), and the model's memory cannot move the later ones.
    #[error("tokens cannot be discarded from the middle of a sequence: {0}")]
    Unmovable(&'static str),

    /// A model has no chat template, or its template failed or refused a conversation.
    #[cfg(feature = "chat")]
    #[error("chat template: {reason}")]
    ChatTemplate {
        /// What went wrong, and where in the template.
        reason: String,
    },

    /// A conversation has tools or calls, and the template writes calls in a way that is not understood.
    #[cfg(feature = "chat")]
    #[error("the chat template's tool calls are not understood: {reason}")]
    #[non_exhaustive]
    ToolFormat {
        /// What was not understood.
        reason: String,
    },

    /// The schema of a tool's arguments is malformed, or cannot be enforced.
    #[cfg(feature = "chat")]
    #[error("the parameters of the tool `{tool}`: {source}")]
    #[non_exhaustive]
    ToolSchema {
        /// The tool's name.
        tool: String,
        /// What is wrong with the schema.
        source: crate::constraint::GrammarError,
    },

    /// Safetensors could not be converted to GGUF.
    #[cfg(feature = "convert")]
    #[error(transparent)]
    Convert(#[from] crate::models::convert::ConvertError),

    /// A model could not be fetched by name.
    #[cfg(feature = "hub")]
    #[error(transparent)]
    Hub(#[from] crate::models::hub::HubError),

    /// Sampling parameters or a request body are malformed JSON, or have a field that is unknown or of the wrong type.
    #[error("invalid {}: {reason}", field.as_deref().unwrap_or("parameters"))]
    #[non_exhaustive]
    Params {
        /// The field, if the mistake lies in one.
        field: Option<String>,
        /// What is wrong, and at which line and column.
        reason: String,
    },

    /// A constraint refused a token or could not go on.
    #[error(transparent)]
    Constraint(#[from] ConstraintError),

    /// A grammar is malformed, too large, or asks for something that cannot be enforced.
    #[cfg(feature = "grammar")]
    #[error(transparent)]
    Grammar(#[from] crate::constraint::GrammarError),
}

impl Error {
    /// Makes an [`Error::Invalid`]. It is public so that samplers and engines in other crates can report bad values
    /// too.
    pub fn invalid(name: impl Display, value: impl Display, rule: impl Display) -> Self {
        Self::Invalid { name: name.to_string(), value: value.to_string(), rule: rule.to_string() }
    }
}

/// The message of a caught panic.
pub(crate) fn panic_message(payload: &(dyn Any + Send)) -> String {
    let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref().copied());
    text.unwrap_or("a panic without a message").to_owned()
}

/// Returns `value` if it is from 1 to `max`, and otherwise an error that calls it `name`.
pub(crate) fn within(name: &str, value: usize, max: usize) -> Result<usize> {
    if (1..=max).contains(&value) {
        Ok(value)
    } else {
        Err(Error::invalid(name, value, format_args!("must be from 1 to {max}")))
    }
}

/// The limits on a list of strings in a request: their number, and their total length.
#[derive(Clone, Copy)]
pub(crate) struct TextLimit {
    pub n_strings: usize,
    pub n_bytes: usize,
}

impl TextLimit {
    /// The limits for stop strings and bad words.
    pub(crate) const WORDS: Self = Self { n_strings: 1 << 16, n_bytes: 1 << 20 };

    /// Refuses a list that is over the limits, or that holds an empty string.
    pub(crate) fn check(self, name: &str, strings: &[impl AsRef<str>]) -> Result<()> {
        let Self { n_strings, n_bytes } = self;
        let lens = || strings.iter().map(|string| string.as_ref().len());
        if strings.len() > n_strings || lens().sum::<usize>() > n_bytes {
            let rule = format_args!("the limit is {n_strings} strings, of {n_bytes} bytes in all");
            return Err(Error::invalid(name, "a long list", rule));
        }
        if lens().any(|len| len == 0) {
            return Err(Error::invalid(name, "\"\"", "a string must not be empty"));
        }
        Ok(())
    }
}

/// Why one row has no token. The batch's other rows are unaffected, and this row's input token stays decoded.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RowError {
    /// Every token is masked or banned, or has a logit of NaN or -inf.
    #[error("no token is left to draw: each is masked or banned, or its logit is NaN or -inf")]
    NoCandidates,
    /// The constraint refused a draft token that the row follows, or its mask went over its budget.
    #[error(transparent)]
    Constraint(ConstraintError),
}

/// Why a [`Constraint`](crate::constraint::Constraint) refused a call. Its state is as it was before the call.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ConstraintError {
    /// The token is not in the mask.
    #[error("the constraint does not allow token {0} here")]
    Rejected(Token),
    /// The constraint has already accepted an end token.
    #[error("the constraint has ended, and nothing may follow its end token")]
    Terminated,
    /// More tokens were to be rolled back than were taken.
    #[error("cannot roll back {asked} tokens: the constraint has taken {taken}")]
    Rollback {
        /// Tokens to roll back.
        asked: usize,
        /// Tokens taken so far.
        taken: usize,
    },
    /// The engine behind the constraint failed, for instance on one of its limits.
    #[error("the constraint failed: {0}")]
    Engine(String),
    /// A mask needed more than this budget of work. In a batch, only its row fails.
    #[error(
        "the grammar needs more than its budget of work ({0}) for one mask; make it less ambiguous, or raise \
         the budget (--mask-budget, GrammarCache::mask_budget)"
    )]
    OverBudget(u64),
}

/// Why a context computes every logit, instead of screening them with a small copy of the output layer. See
/// [`Screen`](crate::Screen).
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Unscreened {
    /// The context was not asked to screen.
    #[error("screening is off")]
    Off,
    /// Under [`Screen::Auto`](crate::Screen::Auto), too few batches so far could have used the copy to make it worth
    /// building.
    #[error("too few batches have been decoded to pay for the set-up")]
    NotYet,
    /// Under [`Screen::Auto`](crate::Screen::Auto), the copy would save too little.
    #[error("the copy would save too little of what a step reads")]
    NoGain,
    /// The context is not llama.cpp's.
    #[error("only a llama.cpp context can be screened")]
    Engine,
    /// The model was loaded with a device other than the CPU, and llama.cpp may run the output layer there.
    #[error("the model was loaded with a device other than the CPU")]
    Device,
    /// The chain is not in [`Form::Kernel`](crate::Form::Kernel).
    #[error("another form was forced on the chain, and a screen needs the one that `auto` gives a CPU")]
    Form,
    /// A sampler works on tensors, which need every logit.
    #[error("a sampler in the layout takes tensors")]
    Tensors,
    /// Something other than an adapter, a scale or a soft cap stands between the weights and the logits.
    #[error("its logits go through {0}, and only adapters, a scale and a soft cap can be followed")]
    Operation(String),
    /// The output layer's weights have a type, or a layout in memory, that is not supported.
    #[error("its weights are stored as {0}")]
    Storage(String),
    /// The hidden states have so few values that a copy would take over 3.5 bits a weight.
    #[error("its rows of {0} weights are too short")]
    Narrow(usize),
    /// A weight is not finite, or is beyond 10¹⁵.
    #[error("its weights are not finite, or are huge")]
    Weights,
    /// On this machine, ggml rounds a logit differently when it is computed apart from the whole layer.
    #[error("logits that are computed apart would not have the bits of the whole layer's")]
    Inexact,
    /// The model's file has changed or gone. The copy must be made from that file when ggml has repacked the weights in
    /// memory.
    #[error("the model's file no longer holds the weights that were loaded")]
    Replaced,
    /// The copy could not be made, for instance because the model's file could not be read.
    #[error("{0}")]
    SetUp(String),
}

impl From<Error> for Unscreened {
    fn from(error: Error) -> Self {
        Self::SetUp(error.to_string())
    }
}

/// Why a model's logits cannot be made [reproducible](crate::ContextParams::reproducible).
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Irreproducible {
    /// The model was loaded with a device other than the CPU, and llama.cpp may run any work there.
    #[error("the model was loaded with a device other than the CPU")]
    Device,
    /// The model is recurrent or hybrid.
    #[error("the model has a recurrent state")]
    Recurrent,
    /// The model's graph has an operation that is not known to round every token alike.
    #[error("the model uses {0}, whose rounding may depend on the batch")]
    Operation(String),
    /// The model's weights have a layout in memory that is not supported.
    #[error("the model's weights are stored as {0}")]
    Storage(String),
    /// The model's graph differs between batches in more than its number of tokens.
    #[error("the model's graph takes another shape in another batch")]
    Shape,
}

impl From<Irreproducible> for Error {
    fn from(reason: Irreproducible) -> Self {
        Self::Irreproducible(reason)
    }
}

/// What is wrong with an [`Image`](crate::Image).
#[cfg(feature = "images")]
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ImageError {
    /// The image has no bytes.
    #[error("the image is empty")]
    Empty,
    /// The data is in a format that is not supported, or is no image at all.
    #[error("the image is not a PNG, JPEG, WebP, GIF or BMP file")]
    Format,
    /// The image is cut short or malformed.
    #[error("the image is damaged: {0}")]
    Damaged(String),
    /// The image's file is larger than [`MAX_BYTES`](crate::Image::MAX_BYTES).
    #[error("the image's file is over the limit of 256 MiB")]
    FileSize,
    /// The image has no pixels, or is over [`MAX_PIXELS`](crate::Image::MAX_PIXELS) or
    /// [`MAX_ASPECT`](crate::Image::MAX_ASPECT).
    #[error(
        "the image is {width} by {height} pixels; it may have 1 to 67,108,864 of them, \
         and one side may be 200 times the other"
    )]
    #[non_exhaustive]
    Size {
        /// Its width.
        width: u32,
        /// Its height.
        height: u32,
    },
    /// The text that should hold the image is not Base64. It may be a URL or a path, and those are never fetched.
    #[error(
        "an image must be given in standard Base64, as in `data:image/png;base64,…`; \
         nothing is fetched from a URL or a path"
    )]
    Url,
    /// The projector cannot prepare the image.
    #[error("the projector cannot take the image: {0}")]
    Refused(String),
}

/// Why a saved sequence is not [loaded](crate::Context::load).
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LoadError {
    /// The file is not a saved sequence.
    #[error("it is not a saved sequence")]
    Format,
    /// The file is one of llama.cpp's session files.
    #[error("it is llama.cpp's session file, which does not name its model and cannot be read")]
    LlamaCpp,
    /// The file was written by a later release of this crate.
    #[error("it is in version {version} of the format, which needs a later release")]
    #[non_exhaustive]
    Newer {
        /// The file's version.
        version: u32,
    },
    /// The file is cut short, or its checksum is wrong.
    #[error("the saved sequence is damaged or incomplete")]
    Damaged,
    /// The file was saved with another model, other adapters, or a setting that changes what the model's memory holds.
    #[error("it does not suit this context ({what}: saved with {saved}, now {found})")]
    #[non_exhaustive]
    Mismatch {
        /// What differs: the model, the adapters, or a setting.
        what: String,
        /// Its value in the file.
        saved: String,
        /// Its value in this context.
        found: String,
    },
    /// The saved sequence is longer than the context allows.
    #[error("it holds {n_tokens} tokens, and a sequence of this context has room for {n_ctx}")]
    #[non_exhaustive]
    TooLong {
        /// The saved history's length.
        n_tokens: usize,
        /// The most tokens that a sequence of this context can hold.
        n_ctx: usize,
    },
}
