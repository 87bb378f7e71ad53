//! Models made from other models: with another type of weights, or with more tokens.

#![allow(unsafe_code, dead_code)]

use std::ffi::{CStr, CString};
use std::path::Path;
use std::{ptr, slice};

use ggml_sys as sys;

fn c_path(path: &Path) -> CString {
    CString::new(path.to_str().unwrap()).unwrap()
}

/// Has llama.cpp write a copy of a model whose output layer has the type `head`, and whose other matrices are Q8_0.
pub fn quantize(from: &Path, to: &Path, head: sys::ggml_type) {
    // SAFETY: the paths are C strings, and the other options are llama.cpp's own.
    let status = unsafe {
        let params = sys::llama_model_quantize_params {
            ftype: sys::LLAMA_FTYPE_MOSTLY_Q8_0,
            output_tensor_type: head,
            token_embedding_type: head,
            allow_requantize: true,
            ..sys::llama_model_quantize_default_params()
        };
        sys::llama_model_quantize(c_path(from).as_ptr(), c_path(to).as_ptr(), &params)
    };
    assert_eq!(status, 0, "llama.cpp could not quantize {}", from.display());
}

/// Writes a copy of a Llama model with tied embeddings, widened to `n_vocab` tokens.
///
/// Each new row is that of one of the model's own rare tokens, from the upper half of the ids. It has one block of
/// weights from another such row, so that no two tie.
pub fn widen(from: &Path, to: &Path, n_vocab: usize) {
    const TOKENS: &CStr = c"tokenizer.ggml.tokens";
    const KINDS: &CStr = c"tokenizer.ggml.token_type";
    // SAFETY: the keys and the tensor are checked to exist, each slice has the size that ggml gives for it, and all
    // that the new header points to lives until it is written.
    unsafe {
        let mut tensors = ptr::null_mut();
        let params = sys::gguf_init_params { no_alloc: false, ctx: &mut tensors };
        let old = sys::gguf_init_from_file(c_path(from).as_ptr(), params);
        assert!(!old.is_null(), "{} is not a GGUF file", from.display());
        let [tokens, kinds] = [TOKENS, KINDS].map(|key| sys::gguf_find_key(old, key.as_ptr()));
        let embeddings = sys::ggml_get_tensor(tensors, c"token_embd.weight".as_ptr());
        assert!(tokens >= 0 && kinds >= 0 && !embeddings.is_null());
        let (n_old, [block, row, ..]) = (sys::gguf_get_arr_n(old, tokens), (*embeddings).nb);

        let names: Vec<_> = (n_old..n_vocab).map(|id| CString::new(format!("Ġextra{id}")).unwrap()).collect();
        let old_names = (0..n_old).map(|id| sys::gguf_get_arr_str(old, tokens, id));
        let mut names: Vec<_> = old_names.chain(names.iter().map(|name| name.as_ptr())).collect();
        let mut kinds =
            slice::from_raw_parts(sys::gguf_get_arr_data(old, kinds).cast::<i32>(), n_old).to_vec();
        kinds.resize(n_vocab, sys::LLAMA_TOKEN_TYPE_NORMAL as i32);

        let mut rows = slice::from_raw_parts((*embeddings).data.cast::<u8>(), n_old * row).to_vec();
        let mut state = 0;
        let mut below = |n: usize| (crate::common::uniform(&mut state) * n as f32) as usize;
        for id in n_old..n_vocab {
            let [most, other] = [(); 2].map(|()| (n_old / 2 + below(n_old / 2)) * row);
            let at = below(row / block) * block;
            rows.extend_from_within(most..most + row);
            rows.copy_within(other + at..other + at + block, id * row + at);
        }
        (*embeddings).ne[1] = n_vocab as i64;
        (*embeddings).nb = [block, row, rows.len(), rows.len()];
        (*embeddings).data = rows.as_mut_ptr().cast();

        let new = sys::gguf_init_empty();
        sys::gguf_set_kv(new, old);
        sys::gguf_set_val_u32(new, c"llama.vocab_size".as_ptr(), n_vocab as u32);
        sys::gguf_set_arr_str(new, TOKENS.as_ptr(), names.as_mut_ptr(), n_vocab);
        sys::gguf_set_arr_data(new, KINDS.as_ptr(), sys::GGUF_TYPE_INT32, kinds.as_ptr().cast(), n_vocab);
        for index in 0..sys::gguf_get_n_tensors(old) {
            sys::gguf_add_tensor(new, sys::ggml_get_tensor(tensors, sys::gguf_get_tensor_name(old, index)));
        }
        assert!(sys::gguf_write_to_file(new, c_path(to).as_ptr(), false), "could not write {}", to.display());
        [new, old].into_iter().for_each(|header| sys::gguf_free(header));
        sys::ggml_free(tensors);
    }
}
