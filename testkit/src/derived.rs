//! Models made from other models: with another type of weights, other values, more tokens, or in shards.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString};
use std::path::{Path, PathBuf};
use std::{ptr, slice};

use ggml_sampler::sys;

fn c_path(path: &Path) -> CString {
    CString::new(path.to_str().unwrap()).unwrap()
}

/// Has llama.cpp write a copy of a model whose output layer has the type `head`, and whose other matrices are Q8_0.
pub fn quantize(from: &Path, to: &Path, head: sys::ggml_type) {
    quantize_with(from, to, |params| {
        (params.ftype, params.output_tensor_type, params.token_embedding_type) =
            (sys::LLAMA_FTYPE_MOSTLY_Q8_0, head, head);
    });
}

/// Has llama.cpp write a copy of a model in one of its mixes of types.
pub fn quantize_all(from: &Path, to: &Path, mix: sys::llama_ftype) {
    quantize_with(from, to, |params| params.ftype = mix);
}

fn quantize_with(from: &Path, to: &Path, set: impl FnOnce(&mut sys::llama_model_quantize_params)) {
    // SAFETY: the paths are C strings, and the options hold no pointers but llama.cpp's own.
    let status = unsafe {
        let mut params = sys::llama_model_quantize_params {
            allow_requantize: true,
            ..sys::llama_model_quantize_default_params()
        };
        set(&mut params);
        sys::llama_model_quantize(c_path(from).as_ptr(), c_path(to).as_ptr(), &params)
    };
    assert_eq!(status, 0, "llama.cpp could not quantize {}", from.display());
}

/// A model's header and tensors, in memory.
struct Loaded {
    header: *mut sys::gguf_context,
    tensors: *mut sys::ggml_context,
}

impl Loaded {
    fn new(path: &Path) -> Self {
        let mut tensors = ptr::null_mut();
        let params = sys::gguf_init_params { no_alloc: false, ctx: &mut tensors };
        // SAFETY: the path is a C string.
        let header = unsafe { sys::gguf_init_from_file(c_path(path).as_ptr(), params) };
        assert!(!header.is_null(), "{} is not a GGUF file", path.display());
        Self { header, tensors }
    }

    fn tensor(&self, name: &CStr) -> *mut sys::ggml_tensor {
        // SAFETY: the context is live.
        let tensor = unsafe { sys::ggml_get_tensor(self.tensors, name.as_ptr()) };
        assert!(!tensor.is_null(), "there is no tensor {name:?}");
        tensor
    }

    /// Writes the header, and the tensors whose names pass `keep`.
    fn write(&self, path: &Path, keep: impl Fn(&CStr) -> bool) {
        // SAFETY: the indices are in range, and every tensor has its data.
        unsafe {
            let new = sys::gguf_init_empty();
            sys::gguf_set_kv(new, self.header);
            let name = |index| CStr::from_ptr(sys::gguf_get_tensor_name(self.header, index));
            for name in (0..sys::gguf_get_n_tensors(self.header)).map(name).filter(|name| keep(name)) {
                sys::gguf_add_tensor(new, self.tensor(name));
            }
            assert!(sys::gguf_write_to_file(new, c_path(path).as_ptr(), false), "could not write {path:?}");
            sys::gguf_free(new);
        }
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        // SAFETY: both are ours.
        unsafe {
            sys::gguf_free(self.header);
            sys::ggml_free(self.tensors);
        }
    }
}

/// Writes a copy of a model in which `edit` has changed an F32 tensor.
pub fn edit(from: &Path, to: &Path, name: &CStr, edit: impl FnOnce(&mut [f32])) {
    let model = Loaded::new(from);
    let tensor = model.tensor(name);
    // SAFETY: the tensor has this many values of this type.
    unsafe {
        assert_eq!((*tensor).type_, sys::GGML_TYPE_F32);
        edit(slice::from_raw_parts_mut((*tensor).data.cast(), sys::ggml_nelements(tensor) as usize));
    }
    model.write(to, |_| true);
}

/// Writes a model as two shards, of which the second has just the tensor `last`. Returns the first.
pub fn shard(from: &Path, directory: &Path, last: &CStr) -> PathBuf {
    let (model, path) =
        (Loaded::new(from), |index| directory.join(format!("model-0000{}-of-00002.gguf", index + 1)));
    for index in 0..2 {
        // SAFETY: the header is live.
        unsafe {
            let n_tensors = sys::gguf_get_n_tensors(model.header) as i32;
            sys::gguf_set_val_u16(model.header, c"split.no".as_ptr(), index);
            sys::gguf_set_val_u16(model.header, c"split.count".as_ptr(), 2);
            sys::gguf_set_val_i32(model.header, c"split.tensors.count".as_ptr(), n_tensors);
        }
        model.write(&path(index), |name| (name == last) == (index == 1));
    }
    path(0)
}

/// Writes a copy of a Llama model with tied embeddings, widened to `n_vocab` tokens.
///
/// Each new row is that of one of the model's own rare tokens, from the upper half of the ids. It has one block of
/// weights from another such row, so that no two tie.
pub fn widen(from: &Path, to: &Path, n_vocab: usize) {
    const TOKENS: &CStr = c"tokenizer.ggml.tokens";
    const KINDS: &CStr = c"tokenizer.ggml.token_type";
    let model = Loaded::new(from);
    let (old, embeddings) = (model.header, model.tensor(c"token_embd.weight"));
    // SAFETY: the keys are checked to exist, each slice has the size that ggml gives for it, and the new rows live
    // until they are written.
    unsafe {
        let [tokens, kinds] = [TOKENS, KINDS].map(|key| sys::gguf_find_key(old, key.as_ptr()));
        assert!(tokens >= 0 && kinds >= 0);
        let (n_old, [block, row, ..]) = (sys::gguf_get_arr_n(old, tokens), (*embeddings).nb);

        let old_names =
            (0..n_old).map(|id| CStr::from_ptr(sys::gguf_get_arr_str(old, tokens, id)).to_owned());
        let new_names = (n_old..n_vocab).map(|id| CString::new(format!("Ġextra{id}")).unwrap());
        let names: Vec<_> = old_names.chain(new_names).collect();
        let mut names: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
        let mut kinds =
            slice::from_raw_parts(sys::gguf_get_arr_data(old, kinds).cast::<i32>(), n_old).to_vec();
        kinds.resize(n_vocab, sys::LLAMA_TOKEN_TYPE_NORMAL as i32);

        let mut rows = slice::from_raw_parts((*embeddings).data.cast::<u8>(), n_old * row).to_vec();
        let mut state = 0;
        let mut below = |n: usize| (crate::uniform(&mut state) * n as f32) as usize;
        for id in n_old..n_vocab {
            let [most, other] = [(); 2].map(|()| (n_old / 2 + below(n_old / 2)) * row);
            let at = below(row / block) * block;
            rows.extend_from_within(most..most + row);
            rows.copy_within(other + at..other + at + block, id * row + at);
        }
        (*embeddings).ne[1] = n_vocab as i64;
        (*embeddings).nb = [block, row, rows.len(), rows.len()];
        (*embeddings).data = rows.as_mut_ptr().cast();

        sys::gguf_set_val_u32(old, c"llama.vocab_size".as_ptr(), n_vocab as u32);
        sys::gguf_set_arr_str(old, TOKENS.as_ptr(), names.as_mut_ptr(), n_vocab);
        sys::gguf_set_arr_data(old, KINDS.as_ptr(), sys::GGUF_TYPE_INT32, kinds.as_ptr().cast(), n_vocab);
        model.write(to, |_| true);
    }
}
