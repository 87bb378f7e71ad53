//! Checks on a GGUF header, for faults that llama.cpp would meet only while it computes, or reports
//! with no more than the text of an assertion.

use std::collections::{HashMap, HashSet};
use std::ffi::CString;
use std::fmt::Debug;
use std::path::{Path, PathBuf};

use super::mtp;
use crate::graph::{Gguf, Shape};
use crate::{Error, Result};

pub(super) const HAS_ENCODER: &str = "it has an encoder, and only decoder-only models are supported";

const MAX_LAYERS: u32 = 512;
const MAX_EXPERTS: u32 = 1024;
/// The architectures that have an encoder. They are refused by name, before their weights are read.
const WITH_ENCODER: [&str; 2] = ["t5", "t5encoder"];
const EPSILONS: [&str; 3] =
    ["attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon", "attention.group_norm_epsilon"];
const ROPE_SCALINGS: [&str; 4] = ["none", "linear", "yarn", "longrope"];

/// llama.cpp takes a file with neither of these to hold just the multi-token-prediction layers.
const FIRST_NORMS: [&str; 2] = ["blk.0.attn_norm.weight", "blk.0.hc_attn_norm.weight"];

/// What a model's files hold.
pub(super) struct Contents {
    pub(super) shards: Vec<PathBuf>,
    /// Each tensor's shape, by its name.
    pub(super) shapes: HashMap<String, Shape>,
    /// Whether there are just multi-token-prediction layers. llama.cpp would follow null pointers to the others.
    pub(super) is_mtp_only: bool,
    /// LongRoPE has two sets of factors. llama.cpp takes the long ones if a sequence has room for more tokens than this.
    pub(super) short_rope_limit: Option<usize>,
}

impl Contents {
    /// Reads the headers of the model at `path`, and refuses a model that must not be given to llama.cpp.
    pub(super) fn read(path: &Path) -> Result<Self> {
        let header = Gguf::open(path)?;
        let fail = |reason| Error::Model { path: path.into(), reason };
        let architecture = header.lookup::<String>("general.architecture").ok_or_else(|| {
            fail("it names no architecture; for a model in shards, give the first one".into())
        })?;
        check(&header, &architecture).map_err(fail)?;

        let shards = shards(path, header.lookup("split.count").unwrap_or(1));
        // A missing shard makes the model incomplete, so it is not an I/O error of the file that was named.
        let open = |shard: &PathBuf| Gguf::open(shard).map_err(|error| fail(error.to_string()));
        let others = shards[1..].iter().map(open).collect::<Result<Vec<_>>>()?;
        let tensors = others.iter().chain([&header]).flat_map(Gguf::tensors);
        let shapes: HashMap<_, _> = tensors.map(|tensor| (tensor.name, tensor.shape)).collect();

        let number = |name| header.lookup::<usize>(&format!("{architecture}.{name}"));
        let has_tensor = |name| shapes.contains_key(name);
        let is_mtp_only = mtp::ARCHITECTURES.contains(&architecture.as_str())
            && number("nextn_predict_layers") > Some(0)
            && !FIRST_NORMS.into_iter().any(has_tensor);
        let short_rope_limit = number("rope.scaling.original_context_length")
            .or(number("context_length"))
            .filter(|_| has_tensor("rope_factors_long.weight"));
        Ok(Self { shards, shapes, is_mtp_only, short_rope_limit })
    }
}

/// Checks a model's metadata. The error says what is wrong with it.
fn check(header: &Gguf, architecture: &str) -> Result<(), String> {
    let key = |name| format!("{architecture}.{name}");
    let number = |name| header.lookup::<u32>(&key(name));
    let invalid = |name, value: &dyn Debug, rule: &str| Err(format!("{} is {value:?}, {rule}", key(name)));

    if header.lookup::<String>("general.type").is_some_and(|kind| kind == "adapter") || architecture == "clip"
    {
        return Err("it is an adapter or a projector, which goes beside a model".into());
    }
    if WITH_ENCODER.contains(&architecture) {
        return Err(HAS_ENCODER.into());
    }
    if header.lookup(&key("attention.causal")) == Some(false) || number("pooling_type") > Some(0) {
        return Err("it is an embedding model, which generates no tokens".into());
    }
    if let Some(n) = number("block_count").filter(|n| !(1..=MAX_LAYERS).contains(n)) {
        return invalid("block_count", &n, &format!("and must be from 1 to {MAX_LAYERS}"));
    }
    let n_experts = number("expert_count").unwrap_or(0);
    if n_experts > MAX_EXPERTS {
        return invalid("expert_count", &n_experts, &format!("and must be at most {MAX_EXPERTS}"));
    }
    if let Some(n) = number("expert_used_count").filter(|&n| n > n_experts || (n == 0 && n_experts > 1)) {
        return invalid("expert_used_count", &n, &format!("with {n_experts} experts"));
    }
    if let Some(name) = header.lookup::<CString>(&key("rope.scaling.type"))
        && !ROPE_SCALINGS.contains(&&*name.to_string_lossy())
    {
        return invalid("rope.scaling.type", &name, "which llama.cpp does not know");
    }
    for name in EPSILONS {
        if let Some(epsilon) = header.lookup::<f32>(&key(name))
            && !(0.0..f32::INFINITY).contains(&epsilon)
        {
            return invalid(name, &epsilon, "and must be finite and not negative");
        }
    }

    // A count of heads is one number for all layers, or a list. A layer without attention has 0.
    let per_layer = |name| {
        header.lookup::<Vec<i64>>(&key(name)).unwrap_or_else(|| Vec::from_iter(number(name).map(i64::from)))
    };
    let (heads, kv_heads) = (per_layer("attention.head_count"), per_layer("attention.head_count_kv"));
    let mut layers = heads.iter().cycle().zip(kv_heads.iter().cycle()).take(heads.len().max(kv_heads.len()));
    if let Some((n, n_kv)) = layers.find(|&(&n, &n_kv)| n_kv < 0 || n_kv > 0 && n % n_kv != 0) {
        return invalid("attention.head_count_kv", n_kv, &format!("which {n} heads cannot share"));
    }

    let (tokens, mut seen) = (header.lookup::<Vec<CString>>("tokenizer.ggml.tokens"), HashSet::new());
    match tokens.iter().flatten().find(|&token| !token.is_empty() && !seen.insert(token)) {
        Some(token) => Err(format!("its vocabulary has the token {token:?} twice")),
        None => Ok(()),
    }
}

/// All files of the model whose first file is `first`. llama.cpp finds shards by names that end like
/// `-00001-of-00003.gguf`.
fn shards(first: &Path, count: u16) -> Vec<PathBuf> {
    let ending = |index| format!("-{index:05}-of-{count:05}.gguf");
    match first.to_string_lossy().strip_suffix(&ending(1)) {
        Some(stem) if count > 1 => {
            (1..=count).map(|index| (stem.to_owned() + &ending(index)).into()).collect()
        }
        _ => vec![first.to_owned()],
    }
}

/// Opens an adapter or a projector. If it is not a whole GGUF, `fail` makes the error from the reason.
pub(super) fn open_companion(path: &Path, fail: impl Fn(String) -> Error) -> Result<Gguf> {
    Gguf::open_whole(path).map_err(|error| match error {
        Error::Model { reason, .. } => fail(reason),
        other => other,
    })
}

pub(super) fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().display().to_string()
}
