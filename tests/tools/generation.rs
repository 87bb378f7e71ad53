//! Turns through the generator.

use ggml_sampler::chat::{Conversation, Message, ToolChoice};
use ggml_sampler::generate::{Completion, FinishReason, Generator, NgramDrafter, Request, Speculation, Stop};
use ggml_sampler::{Chain, Context, ContextParams, Device, Logits, Model, Token};
use testkit::{self, Quant, Size};

use crate::support::{Bench, Tags, asking, parsed, tools};
use crate::templates;

/// Generates with a model that wants to write `output`, and whose tokens are bytes.
fn scripted(
    bench: &Bench,
    conversation: &Conversation,
    output: &str,
    edit: impl Fn(Request) -> Request,
) -> Completion {
    let turn = bench.turn(conversation);
    let (n_prompt, vocabulary) = (turn.prompt().len(), bench.model.vocabulary());
    let wanted = [bench.bytewise(&bench.tokens(output)), Vec::from_iter(bench.model.eos_token())].concat();
    let script = move |history: &[Token], logits: &mut [f32]| {
        logits.fill(0.0);
        logits[wanted[history.len() - n_prompt] as usize] = 1.0;
    };
    let model =
        Logits::scripted(&Device::cpu(), vocabulary.n_tokens(), script).with_vocabulary(vocabulary.clone());
    let chain = Chain::new().greedy().constrained();
    let mut generator =
        Generator::new(Context::with_forward(model, &chain, ContextParams::default().threads(1)).unwrap());
    generator.complete(edit(turn.request(chain).jump_forward(false))).unwrap().remove(0)
}

const OUTPUT: &str = "<think>\nA. B.\n</think>\n\nC. D\n<tool_call>\n{\"name\": \"search\", \"arguments\": {\"query\": \"E. F\"}}\n</tool_call>";

#[test]
fn the_finish_says_how_the_turn_ended() {
    let bench = Bench::new(&templates::json(), Tags::Control);
    let run = |edit: &dyn Fn(Request) -> Request| {
        let Completion { reasoning, text, tool_calls, finish, .. } =
            scripted(&bench, &asking(tools()), OUTPUT, edit);
        assert_eq!(reasoning, "A. B.");
        (text, tool_calls.len(), finish.reason, finish.stop)
    };
    let end = bench.model.eos_token().map(Stop::Token);
    assert_eq!(run(&|request| request), ("C. D".into(), 1, FinishReason::ToolCalls, end.clone()));
    // Only the answer is searched for stop strings.
    assert_eq!(
        run(&|request| request.stop(["B", "F", "D!"])),
        ("C. D".into(), 1, FinishReason::ToolCalls, end)
    );
    assert_eq!(
        run(&|request| request.stop([". "])),
        ("C".into(), 0, FinishReason::Stop, Some(Stop::Text(". ".into())))
    );
    assert_eq!(run(&|request| request.max_tokens(58)), ("C. D".into(), 0, FinishReason::Length, None));
    let in_call = bench.tokens("F")[0];
    assert_eq!(
        run(&|request| request.stop_tokens([in_call])),
        ("C. D".into(), 0, FinishReason::Stop, Some(Stop::Token(in_call)))
    );
}

#[test]
fn the_text_is_whole_unless_parts_are_asked_for() {
    let bench = Bench::new(&templates::json(), Tags::UserDefined);
    let mut conversation = asking(Vec::new());
    assert_eq!(scripted(&bench, &conversation, OUTPUT, |request| request).text, OUTPUT);
    conversation.separate_reasoning = true;
    let split = scripted(&bench, &conversation, OUTPUT, |request| request);
    assert_eq!((&*split.reasoning, &*split.text), ("A. B.", OUTPUT.split_once("\n\n").unwrap().1));
}

#[test]
fn drafts_change_no_call_and_jumps_use_the_marker_tokens() {
    let mut conversation = asking(tools().split_off(1));
    (conversation.tool_choice, conversation.reasoning_budget) = (ToolChoice::Required, Some(5));
    conversation.parallel_tool_calls = false;
    for (name, source) in templates::all() {
        let bench = Bench::new(&source, Tags::UserDefined);
        let (turn, chain) = (bench.turn(&conversation), Chain::new().temperature(1.2).dist(3).constrained());
        let speculation = Speculation::default().fixed(true);
        let params = speculation.target_params(ContextParams::default().threads(1).reproducible(true), 4);
        let context = || Context::new(&bench.model, &chain, params.clone()).unwrap();
        let generators = [
            Generator::new(context()),
            Generator::speculative(context(), NgramDrafter::default(), speculation).unwrap(),
        ];
        let [plain, drafted] = generators.map(|mut generator| {
            generator.complete(turn.request(chain.clone()).n(4).max_tokens(400)).unwrap()
        });
        for (plain, drafted) in plain.iter().zip(&drafted) {
            assert_eq!((&plain.tokens, &plain.tool_calls), (&drafted.tokens, &drafted.tool_calls), "{name}");
            assert_eq!(
                (plain.finish.reason, parsed(&plain.tool_calls).len()),
                (FinishReason::ToolCalls, 1),
                "{name}"
            );
        }
        assert!(plain.iter().any(|sample| sample.finish.stats.forced > 0), "{name}");
        assert_ne!(plain[0].tool_calls[0].id, plain[1].tool_calls[0].id);
    }
}

#[test]
fn smollm2_calls_a_tool_and_its_next_turn_starts_from_the_cache() {
    let model = Model::load(testkit::smollm2(Size::M135, Quant::Q8_0)).unwrap();
    let bench = Bench::on(model.clone(), model.chat_template().unwrap()).unwrap();
    let chain = Chain::new().greedy().constrained();
    let mut generator =
        Generator::new(Context::new(&model, &chain, ContextParams::default().threads(1)).unwrap());
    let mut conversation = asking(tools());
    conversation.messages = vec![Message::user("Search for cats.")];
    conversation.tool_choice = ToolChoice::Named("search".into());

    let first = generator
        .complete(bench.turn(&conversation).request(chain.clone()).max_tokens(150))
        .unwrap()
        .remove(0);
    let [(name, arguments)] = &parsed(&first.tool_calls)[..] else { panic!("{first:?}") };
    assert!(name == "search" && jsonschema::is_valid(tools()[0].parameters().unwrap(), arguments));

    let written =
        first.tokens.iter().map(|&token| String::from_utf8_lossy(model.vocabulary().bytes(token).unwrap()));
    let so_far = bench.template.prompt_text(&conversation).unwrap() + &written.collect::<String>();
    conversation.messages.extend([Message::from(&first), Message::tool_result(&first.tool_calls[0], "Tom.")]);
    assert!(bench.template.prompt_text(&conversation).unwrap().starts_with(&so_far));

    // The text is the same, so the cache holds up to the first token that the model split otherwise than the tokenizer.
    let turn = bench.turn(&conversation);
    let n_prompt = first.finish.stats.prompt_tokens;
    let n_same = first.tokens.iter().zip(&turn.prompt()[n_prompt..]).take_while(|(a, b)| a == b).count();
    let second = generator.complete(turn.request(chain).max_tokens(1)).unwrap().remove(0);
    assert!(
        n_same > 15 && second.finish.stats.cached_tokens == n_prompt + n_same.min(first.tokens.len() - 1)
    );
}
