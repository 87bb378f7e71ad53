//! Keeps a `llama-cpp-2` model and context, and replaces only their sampler.
//!
//! `cargo run --release --example with_llama_cpp_2 [MODEL] [PROMPT]`
//!
//! The logits still pass through the host here. `Context::new` on a `Model` is what spares that.

use std::error::Error;
use std::io::{self, Write};

use ggml_sampler::hub::ModelSource;
use ggml_sampler::{Batch, Chain, Context, ContextParams, Device, Logits, Token, decode_sample};
use llama_cpp_2::context::params::LlamaContextParams;
use llama_cpp_2::llama_backend::LlamaBackend;
use llama_cpp_2::llama_batch::LlamaBatch;
use llama_cpp_2::model::LlamaModel;
use llama_cpp_2::token::LlamaToken;

const MAX_TOKENS: usize = 64;

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let source: ModelSource =
        arguments.next().as_deref().unwrap_or("HuggingFaceTB/SmolLM2-135M-Instruct").parse()?;
    let text = arguments.next().unwrap_or_else(|| "The lighthouse keeper".into());

    // What the program had before.
    let mut backend = LlamaBackend::init()?;
    backend.void_logs();
    let model = LlamaModel::load_from_file(&backend, source.resolve(|_| ())?, &Default::default())?;
    let vocab = model.vocab();
    let prompt = vocab.tokenize(text.as_bytes(), true, false);
    let n_ctx = prompt.len() + MAX_TOKENS;
    let threads = std::thread::available_parallelism()?.get() as i32;
    let params =
        LlamaContextParams::default().with_n_ctx(Some((n_ctx as u32).try_into()?)).with_n_batch(n_ctx as u32);
    let mut llama =
        model.new_context(&backend, params.with_n_threads(threads).with_n_threads_batch(threads))?;
    let mut llama_batch = LlamaBatch::new(prompt.len(), 1);
    llama_batch.add_sequence(&prompt, 0, false)?;

    // What takes the place of its `LlamaSampler`. This context sees the same tokens as llama.cpp's,
    // which is where penalties and noise come from, so there is no `accept` to call.
    let chain = Chain::new().top_k(40).top_p(0.95).temperature(0.8).dist(42);
    let logits = Logits::new(&Device::cpu(), model.n_vocab() as usize);
    let mut sampler =
        Context::with_forward(logits, &chain, ContextParams::default().n_ctx(n_ctx).n_batch(n_ctx))?;
    let mut batch = Batch::new();
    batch.prompt(0, &prompt.iter().map(|token| token.0 as Token).collect::<Vec<_>>());

    let mut out = io::stdout().lock();
    write!(out, "{text}")?;
    for position in prompt.len()..n_ctx {
        llama.decode(&mut llama_batch)?;
        sampler.load_logits(llama.get_logits_ith(llama_batch.n_tokens() - 1))?;
        let token = decode_sample(&mut sampler, &batch, &chain)?.token(0)?;

        let llama_token = LlamaToken(token as i32);
        if vocab.is_eog(llama_token) {
            break;
        }
        out.write_all(&vocab.token_to_piece(llama_token, false, None))?;
        out.flush()?;
        llama_batch.clear();
        llama_batch.add(llama_token, position as i32, &[0], true)?;
        batch.clear().push(0, token);
    }
    Ok(writeln!(out)?)
}
