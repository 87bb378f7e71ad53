//! A plain stream's longest gap between two tokens, beside requests that could hold it up.

use std::time::{Duration, Instant};

use ggml_sampler::constraint::{Grammar, GrammarCache};
use ggml_sampler::generate::{Generator, Request, RequestId};
use ggml_sampler::{Capacities, Context, ContextParams, Model, Order, Result, SamplingParams, Token};
use serde_json::{Value, json};

/// The steps that are watched after the last request has come.
const N_STEPS: usize = 40;
const FORCED: &str = "[AB](0123456789){100}[AB]";

struct Scene<'a> {
    model: &'a Model,
    grammars: &'a GrammarCache,
    generator: Generator,
    stream: RequestId,
    last_token: Instant,
    longest_gap: Duration,
    /// The time to make requests, which a server spends on other threads.
    set_up: Duration,
    notes: Vec<String>,
}

impl Scene<'_> {
    fn request(&self, n_tokens: usize, params: Value) -> Result<Request> {
        let story =
            self.model.tokenize(&format!("{n_tokens}. The keeper climbed the stairs, and lit the lamp."))?;
        let prompt: Vec<Token> = story.into_iter().cycle().take(n_tokens).collect();
        let params = SamplingParams::from_json(&params.to_string())?;
        Request::from_params(prompt, &params, Some(self.model.vocabulary()))
    }

    fn plain(&self, n_tokens: usize) -> Result<Request> {
        self.request(n_tokens, json!({"seed": 1, "top_k": 40, "ignore_eos": true}))
    }

    /// Makes a request off the clock, and submits it on the clock.
    fn submit(&mut self, make: impl FnOnce(&Self) -> Result<Request>) -> Option<RequestId> {
        let start = Instant::now();
        let request = make(self);
        self.set_up += start.elapsed();
        self.last_token += start.elapsed();
        let submitted = request.and_then(|request| self.generator.submit(request));
        submitted.inspect_err(|_| self.notes.push("refused".into())).ok()
    }

    fn constrained(&mut self, grammar: impl FnOnce() -> Result<Grammar>) -> Option<RequestId> {
        self.submit(|scene| Ok(scene.plain(16)?.constraint(scene.grammars.checkout(&grammar()?)?)))
    }

    /// Returns the requests that got a token.
    fn step(&mut self) -> Vec<RequestId> {
        let mut speakers = Vec::new();
        for report in self.generator.step() {
            match report {
                Ok(event) => speakers.push(event.request),
                Err(_) => self.notes.push("fails alone".into()),
            }
        }
        if speakers.contains(&self.stream) {
            let last = std::mem::replace(&mut self.last_token, Instant::now());
            self.longest_gap = self.longest_gap.max(self.last_token - last);
        }
        speakers
    }

    /// Steps until a request has had to give up its cache.
    fn until_preempted(&mut self) {
        self.step();
        while self.generator.n_queued() == 0 {
            self.step();
        }
    }
}

fn schema(scene: &mut Scene<'_>, schema: Value) {
    scene.constrained(|| Grammar::json_schema(&schema));
}

fn stops(scene: &mut Scene<'_>, n_stops: usize, n_samples: usize) {
    scene.submit(|scene| Ok(scene.plain(16)?.stop((0..n_stops).map(|i| format!(" the {i}th"))).n(n_samples)));
}

fn overflow(scene: &mut Scene<'_>) {
    let long = scene.submit(|scene| scene.plain(2040));
    scene.until_preempted();
    long.map(|long| scene.generator.cancel(long));
    let short = scene.submit(|scene| scene.plain(16));
    let wait = (1..).find(|_| short.is_none_or(|short| scene.step().contains(&short)));
    scene.notes.extend(wait.map(|n_steps| format!("the next request gets a token in step {n_steps}")));
}

fn resumption(scene: &mut Scene<'_>) {
    let older = scene.submit(|scene| scene.plain(1100));
    (0..10).for_each(|_| drop(scene.step()));
    scene.constrained(|| Grammar::regex(FORCED));
    scene.until_preempted();
    older.map(|older| scene.generator.cancel(older));
}

fn cancellations(scene: &mut Scene<'_>) {
    let request = scene.plain(16).expect("the parameters are valid");
    let ids: Vec<_> = (0..60_000).filter_map(|_| scene.submit(|_| Ok(request.clone()))).collect();
    scene.step();
    ids.into_iter().for_each(|id| _ = scene.generator.cancel(id));
}

type Case = (&'static str, fn(&mut Scene<'_>));

/// The first is the yardstick.
const CASES: [Case; 15] = [
    ("An ordinary prompt of 1,900 tokens", |scene| _ = scene.submit(|scene| scene.plain(1900))),
    ("Nested text in GBNF", |scene| {
        scene.constrained(|| Grammar::gbnf("root ::= item+\nitem ::= [^()]+ | \"(\" root \")\""));
    }),
    ("A grammar that is ambiguous throughout", |scene| {
        scene.constrained(|| Grammar::lark("start: text\ntext: text text | /[^(]/"));
    }),
    ("A regex of at most 500 words", |scene| _ = scene.constrained(|| Grammar::regex(r"(\w+\s?){1,500}\."))),
    ("A pattern of 100 words, with `maxLength` 5,000", |scene| {
        schema(scene, json!({"type": "string", "maxLength": 5000, "pattern": r"^(?:\S+\s+){0,99}\S+$"}));
    }),
    ("1,000 optional properties", |scene| {
        let properties: Value = (0..1000).map(|i| (format!("p{i}"), json!({"type": "boolean"}))).collect();
        schema(scene, json!({"type": "object", "properties": properties, "minProperties": 1}));
    }),
    ("An enum of 50,000", |scene| {
        let names: Value = (0..50_000).map(|i| format!("name {}", i * 7919 % 100_003)).collect();
        schema(scene, json!({"type": "array", "items": {"enum": names}, "minItems": 10}));
    }),
    ("1,000 forced tokens", |scene| _ = scene.constrained(|| Grammar::regex(FORCED))),
    ("A preempted sample that resumes", resumption),
    ("A prompt that overflows and is cancelled", overflow),
    ("20 DRY breakers", |scene| {
        let breakers: Value = (1..=20).map(|i| format!("speaker{i}:")).collect();
        let params = json!({"seed": 1, "dry_multiplier": 0.8, "dry_sequence_breakers": breakers});
        scene.submit(|scene| scene.request(16, params));
    }),
    ("60,000 requests, queued and cancelled", cancellations),
    ("65,536 stop strings", |scene| stops(scene, 65_536, 1)),
    ("100,000 stop strings", |scene| stops(scene, 100_000, 1)),
    ("10,000 stop strings, with `n` 4,096", |scene| stops(scene, 10_000, 4096)),
];

pub fn run(model: &Model, threads: usize) -> Result<()> {
    println!("\nA plain stream's longest gap\n");
    println!("| Beside | Gap, ms | Of the first | Set-up, ms | Outcome |\n|---|--:|--:|--:|---|");
    let (grammars, layout) =
        (GrammarCache::new(model.vocabulary(), 0)?, Order::LlamaCpp.layout(&Capacities::default()));
    let mut yardstick = None;
    for (name, arrive) in CASES {
        let params = ContextParams::default().n_ctx(2048).n_seq_max(8).threads(threads).poll(false);
        let mut generator = Generator::new(Context::new(model, layout.clone(), params)?);
        let params = SamplingParams::from_json(r#"{"seed": 0, "top_k": 40, "ignore_eos": true}"#)?;
        let stream = generator.submit(Request::from_params(
            model.tokenize(super::PROMPT)?,
            &params,
            Some(model.vocabulary()),
        )?)?;
        generator.step();

        let (longest_gap, set_up, notes) = Default::default();
        let last_token = Instant::now();
        let mut scene =
            Scene { model, grammars: &grammars, generator, stream, last_token, longest_gap, set_up, notes };
        arrive(&mut scene);
        (0..N_STEPS).for_each(|_| drop(scene.step()));
        let [gap, set_up] = [scene.longest_gap, scene.set_up].map(|time| time.as_secs_f64() * 1e3);
        let ratio = gap / *yardstick.get_or_insert(gap);
        println!("| {name} | {gap:.0} | {ratio:.2} | {set_up:.0} | {} |", scene.notes.join(", "));
    }
    Ok(())
}
