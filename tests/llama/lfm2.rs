//! A tiny LFM2, the simplest hybrid model whose state llama.cpp can rewind. Its header can be edited.

use std::io::BufWriter;

use ggml_sampler::gguf::{Header, TensorType, TokenType};
use tempfile::{NamedTempFile, TempPath};
use testkit::uniform;

const N_EMBD: usize = 64;

/// A SentencePiece vocabulary: three control tokens, the bytes, a few words and a user-defined token.
pub fn tokens() -> (Vec<String>, Vec<TokenType>) {
    let control = [("<unk>", TokenType::Unknown), ("<s>", TokenType::Control), ("</s>", TokenType::Control)];
    let words = ["▁", "a", "b", "▁a", "▁b", "ab", "▁ab"].map(|word| (word, TokenType::Normal));
    let owned = |(text, kind): (&str, _)| (text.to_owned(), kind);
    let bytes = (0..=255u8).map(|byte| (format!("<0x{byte:02X}>"), TokenType::Byte));
    let rest = words.into_iter().chain([("<think>", TokenType::UserDefined)]).map(owned);
    control.into_iter().map(owned).chain(bytes).chain(rest).unzip()
}

/// A convolution layer and an attention layer with four heads of 16, after `edit` has had its turn.
pub fn write(edit: impl FnOnce(&mut Header)) -> TempPath {
    let (texts, types) = tokens();
    let n_vocab = texts.len();
    let mut header = Header::default();
    header.set("general.architecture", "lfm2");
    for (key, value) in [
        ("context_length", 4096),
        ("embedding_length", N_EMBD),
        ("block_count", 2),
        ("feed_forward_length", N_EMBD),
        ("attention.head_count", 4),
        ("shortconv.l_cache", 3),
    ] {
        header.set(&format!("lfm2.{key}"), value as u32);
    }
    header.set("lfm2.attention.head_count_kv", vec![0u32, 4]);
    header.set("lfm2.attention.layer_norm_rms_epsilon", 1e-5f32);
    header.set("tokenizer.ggml.model", "llama");
    header.set("tokenizer.ggml.tokens", texts);
    header.set("tokenizer.ggml.token_type", types);
    edit(&mut header);

    let mut tensors =
        vec![("token_embd".to_owned(), vec![N_EMBD, n_vocab]), ("token_embd_norm".into(), vec![N_EMBD])];
    let mut add = |layer: usize, names: &[&str], shape: &[usize]| {
        tensors.extend(names.iter().map(|name| (format!("blk.{layer}.{name}"), shape.to_vec())));
    };
    for layer in 0..2 {
        add(layer, &["attn_norm", "ffn_norm"], &[N_EMBD]);
        add(layer, &["ffn_gate", "ffn_up", "ffn_down"], &[N_EMBD, N_EMBD]);
    }
    add(0, &["shortconv.conv"], &[3, N_EMBD]);
    add(0, &["shortconv.in_proj"], &[N_EMBD, 3 * N_EMBD]);
    add(0, &["shortconv.out_proj"], &[N_EMBD, N_EMBD]);
    add(1, &["attn_q", "attn_k", "attn_v", "attn_output"], &[N_EMBD, N_EMBD]);
    add(1, &["attn_q_norm", "attn_k_norm"], &[N_EMBD / 4]);
    for (name, shape) in &tensors {
        header.tensor(&format!("{name}.weight"), shape, TensorType::F32);
    }

    let (file, path) = NamedTempFile::new().unwrap().into_parts();
    let mut writer = header.write(BufWriter::new(file)).unwrap();
    let mut state = 1;
    for (_, shape) in &tensors {
        let width = if shape.len() == 1 { 4.0 } else { 4.0 / (shape[0] as f32).sqrt() };
        let values: Vec<f32> =
            (0..shape.iter().product()).map(|_| (uniform(&mut state) - 0.5) * width).collect();
        writer.append(bytemuck::cast_slice(&values)).unwrap();
    }
    writer.finish().unwrap();
    path
}
