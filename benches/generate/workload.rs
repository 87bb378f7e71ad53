//! Models, chains and prompts.

use std::path::Path;

use ggml_sampler::generate::{Drafter, Generator, ModelDrafter, Speculation};
use ggml_sampler::{Chain, Context, ContextParams, Model, Token, TokenizeFlags};
use testkit::derived;
use testkit::{Quant, Size, smollm2};

use crate::Result;

pub const N_CTX: usize = 1024;

pub fn threads() -> usize {
    std::thread::available_parallelism().map_or(1, |n| n.get().min(8))
}

/// Polling is off, because contenders take turns on the same processors.
pub fn params() -> ContextParams {
    ContextParams::default().n_ctx(N_CTX).threads(threads()).poll(false)
}

pub fn load(size: Size, quant: Quant) -> Result<Model> {
    Ok(Model::load(smollm2(size, quant))?)
}

/// SmolLM2-135M in Q8_0 with more tokens. The file is kept in the target directory.
pub fn widened(n_vocab: usize) -> Result<Model> {
    let file = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("SmolLM2-135M-{n_vocab}.gguf"));
    if !file.exists() {
        let partial = file.with_extension("partial");
        derived::widen(&smollm2(Size::M135, Quant::Q8_0), &partial, n_vocab);
        std::fs::rename(partial, &file)?;
    }
    Ok(Model::load(file)?)
}

/// A chain that both we and llama.cpp have. The random ones have a temperature of 0.8.
#[derive(Clone, Copy, PartialEq)]
pub enum Sampling {
    Default,
    Greedy,
    Temperature,
}

impl Sampling {
    pub const ALL: [Self; 3] = [Self::Default, Self::Greedy, Self::Temperature];

    pub fn name(self) -> &'static str {
        match self {
            Self::Default => "default",
            Self::Greedy => "greedy",
            Self::Temperature => "temperature",
        }
    }

    pub fn after(self, first: Chain, seed: u64) -> Chain {
        match self {
            Self::Default => usual(first, 0.8, seed),
            Self::Greedy => first.greedy(),
            Self::Temperature => first.temperature(0.8).dist(seed),
        }
    }
}

/// llama.cpp's default samplers, after `first`.
pub fn usual(first: Chain, temperature: f32, seed: u64) -> Chain {
    first.top_k(40).top_p(0.95).min_p(0.05).temperature(temperature).dist(seed)
}

/// A chain that bans the end tokens.
pub fn endless(model: &Model) -> Chain {
    Chain::new().min_tokens(usize::MAX, model.vocabulary().end_tokens().to_vec())
}

pub fn plain(model: &Model, chain: &Chain) -> Result<Generator> {
    Ok(Generator::new(Context::new(model, chain, params())?))
}

pub fn speculative(
    model: &Model,
    chain: &Chain,
    drafter: impl Drafter + 'static,
    speculation: Speculation,
) -> Result<Generator> {
    let ctx = Context::new(model, chain, speculation.target_params(params(), 1))?;
    Ok(Generator::speculative(ctx, drafter, speculation)?)
}

pub fn drafter(model: &Model, chain: &Chain, speculation: Speculation) -> Result<ModelDrafter> {
    let params = speculation.draft_params(params(), 1);
    Ok(ModelDrafter::new(Context::new(model, speculation.draft_layout(chain), params)?))
}

/// Texts of the project itself.
#[derive(Debug, Clone, Copy)]
pub enum Corpus {
    /// Its manual.
    Prose,
    /// Its examples and scripts: Rust, Python and shell.
    Code,
}

/// The files of a corpus, by name.
pub fn corpus(kind: Corpus) -> Result<Vec<String>> {
    let directories = match kind {
        Corpus::Prose => &["docs"][..],
        Corpus::Code => &["examples", "scripts"],
    };
    let mut paths = Vec::new();
    for directory in directories {
        for entry in Path::new(env!("CARGO_MANIFEST_DIR")).join(directory).read_dir()? {
            paths.push(entry?.path());
        }
    }
    paths.retain(|path| path.extension().is_some_and(|extension| extension != "svg"));
    paths.sort();
    Ok(paths.iter().map(std::fs::read_to_string).collect::<Result<_, _>>()?)
}

/// A user's message, and the start of the answer.
pub type Prompt = (&'static str, &'static str);

pub fn tokenize(model: &Model, (user, answer): Prompt) -> Result<Vec<Token>> {
    let text = format!("<|im_start|>user\n{user}<|im_end|>\n<|im_start|>assistant\n{answer}");
    Ok(model.tokenize_with(&text, TokenizeFlags::PARSE_SPECIAL)?)
}

/// Texts to go on from: prose, code and JSON.
pub const OPENINGS: [&str; 3] = ["The lighthouse keeper had", "def binary_search(", "{\"name\": \""];

pub const CODE: Prompt =
    ("Write a Python class for a binary search tree, with insert and search.", "```python\n");

pub const PROSE: Prompt = ("Write a long story about a lighthouse keeper.", "");

pub const EDIT: Prompt = (
    r#"Rename `total` to `amount` in this file, and print the whole file.

```python
import csv

def read_orders(path):
    with open(path, newline="") as handle:
        return [row for row in csv.DictReader(handle) if row["status"] != "cancelled"]

def revenue(orders, tax_rate=0.2):
    total = 0.0
    for order in orders:
        total += float(order["price"]) * int(order["quantity"])
    return round(total * (1 + tax_rate), 2)

def best_customers(orders, limit=5):
    spent = {}
    for order in orders:
        total = spent.get(order["customer"], 0.0)
        spent[order["customer"]] = total + float(order["price"])
    return sorted(spent, key=spent.get, reverse=True)[:limit]

def report(path):
    orders = read_orders(path)
    total = revenue(orders)
    print(f"{len(orders)} orders brought in {total:.2f}")
    for rank, name in enumerate(best_customers(orders), start=1):
        print(f"{rank}. {name}")
```"#,
    "```python\n",
);

pub const MIXED: [Prompt; 5] = [
    CODE,
    PROSE,
    ("Explain in detail why the sky is blue.", ""),
    ("Give me a recipe for lentil soup.", ""),
    ("A train covers 180 km in 2.5 hours. How long does it take for 450 km? Work step by step.", ""),
];
