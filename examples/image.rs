//! Questions about an image, which is encoded and decoded only for the first of them.
//!
//! `cargo run --release --example image -- PICTURE [QUESTION...]`

use ggml_sampler::chat::{ChatTemplate, Conversation, Message, Role};
use ggml_sampler::generate::{Generator, Request};
use ggml_sampler::hub::Hub;
use ggml_sampler::{Chain, Context, ContextParams, Image, Model, Projector};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut args = std::env::args().skip(1);
    let image = Image::open(args.next().ok_or("give the path of a picture, and then some questions")?)?;

    let (model, projector) =
        Hub::from_env()?.resolve_with_projector(&"HuggingFaceTB/SmolVLM-256M-Instruct".parse()?, |_| ())?;
    let model = Model::load(model)?;
    let template = ChatTemplate::of(&model)?.projector(&Projector::load(&model, projector)?)?;
    let chain = Chain::new().greedy();
    let mut generator = Generator::new(Context::new(&model, &chain, ContextParams::default())?);

    for question in args.chain(["Describe the picture in one sentence.".to_owned()]) {
        let message = Message::from_parts(Role::User, [image.clone().into(), question.into()]);
        let request = Request::new(template.prompt(&Conversation::new([message]))?, chain.clone());
        let answer = generator.complete(request.max_tokens(200))?.remove(0);
        let stats = answer.finish.stats;
        println!(
            "{:?} [{} of {} prompt tokens were cached]",
            answer.text.trim(),
            stats.cached_tokens,
            stats.prompt_tokens
        );
    }
    Ok(())
}
