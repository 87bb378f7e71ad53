//! Draws each draft tree, and stars its accepted path.
//!
//! `cargo run --release --example speculative_tree [TARGET [DRAFT]]`

use ggml_sampler::chat::Message;
use ggml_sampler::generate::{DraftNode, Generator, ModelDrafter, Request, Speculation};
use ggml_sampler::hub::ModelSource;
use ggml_sampler::{Chain, Context, ContextParams, Model, Result, Vocabulary};

fn load(argument: usize, default: &str) -> Result<Model> {
    let name = std::env::args().nth(argument).unwrap_or(default.into());
    Model::load(name.parse::<ModelSource>()?.resolve(|_| ())?)
}

fn draw(nodes: &[DraftNode], parent: Option<usize>, indent: &str, vocabulary: &Vocabulary) {
    let mut children = nodes.iter().enumerate().filter(|(_, node)| node.parent == parent).peekable();
    while let Some((i, node)) = children.next() {
        let (twig, trunk) = if children.peek().is_some() { ("├─", "│  ") } else { ("└─", "   ") };
        let star = if node.accepted { " *" } else { "" };
        println!("{indent}{twig} {:?} {:.2}{star}", vocabulary.text(&[node.token]), node.probability);
        draw(nodes, Some(i), &format!("{indent}{trunk}"), vocabulary);
    }
}

fn main() -> Result<()> {
    let target = load(1, "HuggingFaceTB/SmolLM2-360M-Instruct")?;
    let draft = load(2, "HuggingFaceTB/SmolLM2-135M-Instruct")?;
    let chain = Chain::new().top_k(40).temperature(0.8).dist(42);
    let params = ContextParams::default().n_ctx(1024);

    let speculation = Speculation::default().max_tokens(8).branches(4).fixed(true);
    let draft =
        Context::new(&draft, speculation.draft_layout(&chain), speculation.draft_params(params.clone(), 1))?;
    let ctx = Context::new(&target, &chain, speculation.target_params(params, 1))?;
    let mut generator = Generator::speculative(ctx, ModelDrafter::new(draft), speculation)?;

    let prompt = target.chat(&[Message::user("Why do lighthouses flash?")])?;
    for event in generator.generate(Request::new(prompt, chain).max_tokens(32))? {
        let event = event?;
        draw(&event.draft, None, "", target.vocabulary());
        println!("=> {:?}\n", event.text);
        if let Some(finish) = event.finish {
            println!("{:.2} tokens per target pass", finish.stats.tokens_per_pass());
        }
    }
    Ok(())
}
