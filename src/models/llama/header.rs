//! Checks on a GGUF header, for faults that llama.cpp would meet only while it computes, or reports
//! with no more than the text of an assertion.

use std::collections::{HashMap, HashSet};
use std::ffi::{CStr, CString};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::ptr::{self, NonNull};

use ggml_sys as sys;

use super::mtp;
use crate::Error;
use crate::files::at;
use crate::graph::log::capture_errors;

pub(super) const HAS_ENCODER: &str = "it has an encoder, and only decoder-only models are supported";

const MAX_LAYERS: u32 = 512;
const MAX_EXPERTS: u32 = 1024;
/// Known by name, so that they are refused before their weights are read.
const WITH_ENCODER: [&CStr; 2] = [c"t5", c"t5encoder"];
const EPSILONS: [&str; 3] =
    ["attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon", "attention.group_norm_epsilon"];
const ROPE_SCALINGS: [&CStr; 4] = [c"none", c"linear", c"yarn", c"longrope"];

/// llama.cpp takes a file with neither of these to hold just the multi-token-prediction layers.
const FIRST_NORMS: [&str; 2] = ["blk.0.attn_norm.weight", "blk.0.hc_attn_norm.weight"];

/// A tensor's lengths, that of a row first.
pub(super) type Shape = [i64; 4];

/// What a model's files hold.
pub(super) struct Contents {
    pub(super) shards: Vec<PathBuf>,
    /// By the tensor's name.
    pub(super) shapes: HashMap<String, Shape>,
    /// Whether there are just multi-token-prediction layers. llama.cpp would follow null pointers to the others.
    pub(super) is_mtp_only: bool,
    /// With LongRoPE, the room for a sequence above which llama.cpp takes the other factors.
    pub(super) short_rope_limit: Option<usize>,
}

/// What the file at `path` holds, or why it must not be given to llama.cpp.
pub(super) fn check(path: &Path) -> Result<Contents, String> {
    let header = Header::read(path)?;
    let Some(architecture) = header.string("general.architecture") else {
        return Err("it names no architecture; for a model in shards, give the first one".into());
    };
    let key = |name| format!("{}.{name}", architecture.to_string_lossy());
    let invalid =
        |name, value: &dyn std::fmt::Debug, rule: &str| Err(format!("{} is {value:?}, {rule}", key(name)));

    if header.string("general.type") == Some(c"adapter") || architecture == c"clip" {
        return Err("it is an adapter or a projector, which goes beside a model".into());
    }
    if WITH_ENCODER.contains(&architecture) {
        return Err(HAS_ENCODER.into());
    }
    if header.flag(&key("attention.causal")) == Some(false) || header.number(&key("pooling_type")) > Some(0) {
        return Err("it is an embedding model, which generates no tokens".into());
    }
    if let Some(n) = header.number(&key("block_count")).filter(|n| !(1..=MAX_LAYERS).contains(n)) {
        return invalid("block_count", &n, &format!("and must be from 1 to {MAX_LAYERS}"));
    }
    let n_experts = header.number(&key("expert_count")).unwrap_or(0);
    if n_experts > MAX_EXPERTS {
        return invalid("expert_count", &n_experts, &format!("and must be at most {MAX_EXPERTS}"));
    }
    let n_used = header.number(&key("expert_used_count"));
    if let Some(n) = n_used.filter(|&n| n > n_experts || (n == 0 && n_experts > 1)) {
        return invalid("expert_used_count", &n, &format!("with {n_experts} experts"));
    }
    if let Some(name) = header.string(&key("rope.scaling.type")).filter(|name| !ROPE_SCALINGS.contains(name))
    {
        return invalid("rope.scaling.type", &name, "which llama.cpp does not know");
    }
    for name in EPSILONS {
        if let Some(epsilon) =
            header.float(&key(name)).filter(|epsilon| !(0.0..f32::INFINITY).contains(epsilon))
        {
            return invalid(name, &epsilon, "and must be finite and not negative");
        }
    }
    let (heads, kv_heads) =
        (header.per_layer(&key("attention.head_count")), header.per_layer(&key("attention.head_count_kv")));
    let mut layers = heads.iter().cycle().zip(kv_heads.iter().cycle()).take(heads.len().max(kv_heads.len()));
    // A layer without attention has 0 of either.
    if let Some((n, n_kv)) = layers.find(|&(&n, &n_kv)| n_kv > 0 && n % n_kv != 0) {
        return invalid("attention.head_count_kv", n_kv, &format!("which {n} heads cannot share"));
    }
    let mut seen = HashSet::new();
    if let Some(token) =
        header.strings("tokenizer.ggml.tokens").find(|&token| !token.is_empty() && !seen.insert(token))
    {
        return Err(format!("its vocabulary has the token {token:?} twice"));
    }

    let shards = shards(path, header.n_shards());
    let others = shards[1..].iter().map(|shard| Header::read(shard)).collect::<Result<Vec<_>, _>>()?;
    let tensors = others.iter().chain([&header]).flat_map(Header::tensors);
    let shapes: HashMap<_, _> = tensors.map(|(name, _, shape)| (name, shape)).collect();
    let has_tensor = |name| shapes.contains_key(name);
    let is_mtp_only = mtp::ARCHITECTURES.contains(&&*architecture.to_string_lossy())
        && header.number(&key("nextn_predict_layers")) > Some(0)
        && !FIRST_NORMS.into_iter().any(has_tensor);
    let short_rope_limit = header
        .number(&key("rope.scaling.original_context_length"))
        .or(header.number(&key("context_length")))
        .filter(|_| has_tensor("rope_factors_long.weight"))
        .map(|limit| limit as usize);
    Ok(Contents { shards, shapes, is_mtp_only, short_rope_limit })
}

/// The files of a model, of which `first` is one. llama.cpp loads shards only if their names end so.
fn shards(first: &Path, count: u16) -> Vec<PathBuf> {
    let ending = |index| format!("-{index:05}-of-{count:05}.gguf");
    match first.to_string_lossy().strip_suffix(&ending(1)) {
        Some(stem) if count > 1 => {
            (1..=count).map(|index| (stem.to_owned() + &ending(index)).into()).collect()
        }
        _ => vec![first.to_owned()],
    }
}

/// Opens a file of weights. `fail` makes the error for something else, such as a directory.
pub(super) fn open(path: &Path, fail: impl Fn(String) -> Error) -> crate::Result<File> {
    if path.metadata().map_err(at(path))?.is_file() {
        File::open(path).map_err(at(path))
    } else {
        Err(fail("it is not a file".into()))
    }
}

pub(super) fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().display().to_string()
}

pub(super) fn c_path(path: &Path) -> CString {
    CString::new(path.as_os_str().as_encoded_bytes()).expect("a path that opens has no NUL")
}

pub(super) struct Header(NonNull<sys::gguf_context>);

impl Header {
    fn read(path: &Path) -> Result<Self, String> {
        let path = c_path(path);
        let params = sys::gguf_init_params { no_alloc: true, ctx: ptr::null_mut() };
        // SAFETY: `path` is a C string.
        let read = || sys::catch(|| unsafe { sys::gguf_init_from_file(path.as_ptr(), params) });
        let (raw, errors) = capture_errors(read);
        let header = NonNull::new(raw.map_err(|exception| exception.0)?).map(Self);
        header.ok_or_else(|| format!("not a whole GGUF file: {}", super::reason(&errors)))
    }

    /// As [`read`](Self::read), and refuses a file that ends before its tensors do.
    pub(super) fn read_whole(path: &Path) -> Result<Self, String> {
        let header = Self::read(path)?;
        let raw = header.0.as_ptr();
        // SAFETY: the header is valid, and each index is in range.
        let needed = unsafe {
            let end = |index| {
                sys::gguf_get_tensor_offset(raw, index).saturating_add(sys::gguf_get_tensor_size(raw, index))
            };
            (0..sys::gguf_get_n_tensors(raw))
                .map(|index| end(index).saturating_add(sys::gguf_get_data_offset(raw)))
                .max()
        };
        let (len, needed) = (path.metadata().map_or(0, |file| file.len()), needed.unwrap_or(0) as u64);
        if len < needed { Err(format!("it is cut short, at {len} of {needed} bytes")) } else { Ok(header) }
    }

    /// The index of `key`, if its value has the type `kind`. ggml aborts on reading another type.
    fn find(&self, key: &str, kind: sys::gguf_type) -> Option<i64> {
        let key = CString::new(key).ok()?;
        // SAFETY: the header is valid, and an index that is not negative is in range.
        unsafe {
            let index = sys::gguf_find_key(self.0.as_ptr(), key.as_ptr());
            (index >= 0 && sys::gguf_get_kv_type(self.0.as_ptr(), index) == kind).then_some(index)
        }
    }

    pub(super) fn has_key(&self, key: &CStr) -> bool {
        // SAFETY: the header is valid.
        unsafe { sys::gguf_find_key(self.0.as_ptr(), key.as_ptr()) >= 0 }
    }

    /// Each tensor's name, type and shape.
    pub(super) fn tensors(&self) -> impl Iterator<Item = (String, sys::ggml_type, Shape)> {
        let raw = self.0.as_ptr();
        // SAFETY: the header is valid, each index is in range, and a tensor has four dimensions.
        unsafe {
            (0..sys::gguf_get_n_tensors(raw)).map(move |index| {
                let name = crate::graph::nodes::text(sys::gguf_get_tensor_name(raw, index));
                (name, sys::gguf_get_tensor_type(raw, index), *sys::gguf_get_tensor_ne(raw, index).cast())
            })
        }
    }

    fn n_shards(&self) -> u16 {
        // SAFETY: the value has this type.
        let read = |index| unsafe { sys::gguf_get_val_u16(self.0.as_ptr(), index) };
        self.find("split.count", sys::GGUF_TYPE_UINT16).map_or(1, read)
    }

    pub(super) fn flag(&self, key: &str) -> Option<bool> {
        let index = self.find(key, sys::GGUF_TYPE_BOOL)?;
        // SAFETY: the value has this type.
        Some(unsafe { sys::gguf_get_val_bool(self.0.as_ptr(), index) })
    }

    fn number(&self, key: &str) -> Option<u32> {
        let index = self.find(key, sys::GGUF_TYPE_UINT32)?;
        // SAFETY: the value has this type.
        Some(unsafe { sys::gguf_get_val_u32(self.0.as_ptr(), index) })
    }

    pub(super) fn float(&self, key: &str) -> Option<f32> {
        let index = self.find(key, sys::GGUF_TYPE_FLOAT32)?;
        // SAFETY: the value has this type.
        Some(unsafe { sys::gguf_get_val_f32(self.0.as_ptr(), index) })
    }

    /// A number for each layer, or one for all.
    fn per_layer(&self, key: &str) -> Vec<u32> {
        let Some(index) = self.find(key, sys::GGUF_TYPE_ARRAY) else {
            return Vec::from_iter(self.number(key));
        };
        let raw = self.0.as_ptr();
        // SAFETY: the value is an array, and its data is read only if it has that many four-byte numbers.
        unsafe {
            let holds_numbers =
                [sys::GGUF_TYPE_UINT32, sys::GGUF_TYPE_INT32].contains(&sys::gguf_get_arr_type(raw, index));
            let len = if holds_numbers { sys::gguf_get_arr_n(raw, index) } else { 0 };
            (0..len)
                .map(|i| sys::gguf_get_arr_data(raw, index).cast::<u32>().add(i).read_unaligned())
                .collect()
        }
    }

    pub(super) fn string(&self, key: &str) -> Option<&CStr> {
        let index = self.find(key, sys::GGUF_TYPE_STRING)?;
        // SAFETY: the value has this type, and the header owns it.
        Some(unsafe { CStr::from_ptr(sys::gguf_get_val_str(self.0.as_ptr(), index)) })
    }

    fn strings(&self, key: &str) -> impl Iterator<Item = &CStr> {
        let raw = self.0.as_ptr();
        // SAFETY: the value is an array of strings, which the header owns, and `i` is below its length.
        self.find(key, sys::GGUF_TYPE_ARRAY).into_iter().flat_map(move |index| unsafe {
            let is_text = sys::gguf_get_arr_type(raw, index) == sys::GGUF_TYPE_STRING;
            let len = if is_text { sys::gguf_get_arr_n(raw, index) } else { 0 };
            (0..len).map(move |i| CStr::from_ptr(sys::gguf_get_arr_str(raw, index, i)))
        })
    }
}

impl Drop for Header {
    fn drop(&mut self) {
        // SAFETY: the header is ours.
        unsafe { sys::gguf_free(self.0.as_ptr()) }
    }
}
