//! An agent with two tools, which list the files in a folder and read one. Each turn decodes only its new tokens.
//!
//! `cargo run --release --example agent [FOLDER QUESTION [MODEL]]`

use std::error::Error;
use std::fs;
use std::path::Path;

use ggml_sampler::chat::{ChatTemplate, Conversation, Message, Tool, ToolCall, ToolChoice};
use ggml_sampler::constraint::GrammarCache;
use ggml_sampler::generate::Generator;
use ggml_sampler::hub::ModelSource;
use ggml_sampler::{Chain, Context, ContextParams, Model};
use serde_json::{Value, json};

const QUESTION: &str =
    "List the files, and then read the one with the settings of rustfmt. What is the maximum width?";
const MAX_TURNS: usize = 6;
const MAX_CHARACTERS: usize = 2000;

fn main() -> Result<(), Box<dyn Error>> {
    let argument = |index, default: &str| std::env::args().nth(index).unwrap_or(default.into());
    let (folder, question) = (argument(1, env!("CARGO_MANIFEST_DIR")), argument(2, QUESTION));
    let source: ModelSource = argument(3, "HuggingFaceTB/SmolLM2-1.7B-Instruct").parse()?;
    let model = Model::load(source.resolve(|_| ())?)?;
    let (template, grammars) = (ChatTemplate::of(&model)?, GrammarCache::new(model.vocabulary(), 1)?);
    let chain = Chain::new().greedy().constrained();
    let mut generator = Generator::new(Context::new(&model, &chain, ContextParams::default())?);

    let by_name = json!({"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]});
    let mut conversation = Conversation::new([Message::user(question)]);
    conversation.parallel_tool_calls = false;
    conversation.tools = vec![
        Tool::new("list_files", "Lists the names of the files.", json!({"type": "object", "properties": {}})),
        Tool::new("read_file", "Reads one of the listed files.", by_name),
    ];

    for _ in 0..MAX_TURNS {
        let request = template.turn(&conversation, &grammars)?.request(chain.clone()).max_tokens(256);
        let answer = generator.complete(request)?.remove(0);
        let stats = &answer.finish.stats;
        eprintln!(
            "[{} of {} prompt tokens were cached; {} were generated]",
            stats.cached_tokens, stats.prompt_tokens, stats.output_tokens
        );
        // `escape_debug` keeps what the model writes from driving the terminal.
        if answer.tool_calls.is_empty() {
            println!("{}", answer.text.escape_debug());
            return Ok(());
        }
        // A small model may repeat a call for ever. It then has to answer from what it has.
        let earlier = || conversation.messages.iter().flat_map(|message| &message.tool_calls);
        if earlier().any(|call| {
            (&call.name, &call.arguments) == (&answer.tool_calls[0].name, &answer.tool_calls[0].arguments)
        }) {
            conversation.tool_choice = ToolChoice::None;
            continue;
        }
        conversation.messages.push(Message::from(&answer));
        for call in &answer.tool_calls {
            // A failure goes back to the model, which may try something else.
            let result = run(call, folder.as_ref()).unwrap_or_else(|error| format!("Error: {error}"));
            println!("{} {} -> {result:?}", call.name, call.arguments.replace(char::is_control, ""));
            conversation.messages.push(Message::tool_result(call, result));
        }
    }
    Err(format!("no answer after {MAX_TURNS} turns").into())
}

/// Runs a call. It names one of the tools, and its arguments are valid.
fn run(call: &ToolCall, folder: &Path) -> Result<String, Box<dyn Error>> {
    let files =
        fs::read_dir(folder)?.flatten().filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_file()));
    let mut names: Vec<_> = files.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.retain(|name| !name.starts_with('.'));
    names.sort();
    if call.name == "list_files" {
        return Ok(names.join("\n"));
    }
    // Only a listed name is opened, so the model cannot leave the folder.
    let arguments: Value = serde_json::from_str(&call.arguments)?;
    let name = names
        .iter()
        .find(|&name| arguments["name"] == **name)
        .ok_or("there is no such file; list the files")?;
    Ok(fs::read_to_string(folder.join(name))?.chars().take(MAX_CHARACTERS).collect())
}
