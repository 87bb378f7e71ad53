//! llama.cpp's own view of a model file, through `llama-cpp-2`.

use std::path::Path;
use std::sync::LazyLock;

use llama_cpp_2::context::params::LlamaContextParams;
use llama_cpp_2::llama_backend::LlamaBackend;
use llama_cpp_2::llama_batch::LlamaBatch;
use llama_cpp_2::model::LlamaModel;
use llama_cpp_2::token::LlamaToken;

static BACKEND: LazyLock<LlamaBackend> = LazyLock::new(|| {
    let mut backend = LlamaBackend::init().unwrap();
    backend.void_logs();
    backend
});

pub struct Peer(pub LlamaModel);

impl Peer {
    pub fn load(path: &Path) -> Self {
        Self(LlamaModel::load_from_file(&BACKEND, path, &Default::default()).unwrap())
    }

    /// The tokens of a whole prompt, whose control tokens count.
    pub fn tokenize(&self, text: &str) -> Vec<u32> {
        let tokens = self.0.vocab().tokenize(text.as_bytes(), true, true);
        tokens.iter().map(|token| token.0 as u32).collect()
    }

    /// The logits after `tokens`.
    pub fn logits(&self, tokens: &[u32]) -> Vec<f32> {
        let params = LlamaContextParams::default().with_n_threads(1).with_n_threads_batch(1);
        let mut context = self.0.new_context(&BACKEND, params).unwrap();
        let tokens: Vec<_> = tokens.iter().map(|&token| LlamaToken(token as i32)).collect();
        let mut batch = LlamaBatch::new(tokens.len(), 1);
        batch.add_sequence(&tokens, 0, false).unwrap();
        context.decode(&mut batch).unwrap();
        context.get_logits_ith(tokens.len() as i32 - 1).to_vec()
    }
}
