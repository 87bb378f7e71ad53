//! Speculation beside plain decoding, with adapting on.

use ggml_sampler::constraint::Constraint;
use ggml_sampler::generate::{Draft, Drafter, Generator, ModelDrafter, NgramDrafter, Request, Speculation};
use ggml_sampler::{Chain, Context, Model, Token};
use testkit::{Quant, Size};

use crate::Result;
use crate::race::{Ours, Runner, Score, race};
use crate::workload::*;

/// Shorter than the class and the file that the prompts ask for.
const N_TOKENS: usize = 224;

/// Costs what a draft model does, and is never right: it draws from a flat distribution.
struct Useless(ModelDrafter);

impl Drafter for Useless {
    fn attach(
        &mut self,
        target: &Context,
        speculation: &Speculation,
        n_slots: usize,
    ) -> ggml_sampler::Result<()> {
        self.0.attach(target, speculation, n_slots)
    }

    fn begin(
        &mut self,
        slot: usize,
        prompt: &[Token],
        _: &Chain,
        _: Option<&dyn Constraint>,
    ) -> ggml_sampler::Result<()> {
        self.0.begin(slot, prompt, &Chain::new().temperature(1000.0).dist(u64::MAX), None)
    }

    fn draft(&mut self, drafts: &mut [Draft<'_>]) -> ggml_sampler::Result<()> {
        self.0.draft(drafts)
    }

    fn end(&mut self, slot: usize) {
        self.0.end(slot);
    }
}

pub fn run(quant: Quant) -> Result {
    let (target, draft) = (load(Size::B1_7, quant)?, load(Size::M135, Quant::Q8_0)?);
    let speculation = Speculation::default();
    println!(
        "| Prompt | Temperature | Drafter | Tokens/s | Speed-up | With the prompt | Accepted | Tokens per pass |"
    );
    println!("|---|---|---|---|---|---|---|---|");
    for temperature in [0.0, 0.8] {
        // Fresh generators, so that what adapting costs to learn is counted every time.
        let chain = usual(endless(&target), temperature, 1);
        let model = || drafter(&draft, &chain, speculation);
        let on_code = vec![
            ("none", plain(&target, &chain)?),
            ("135M", speculative(&target, &chain, model()?, speculation)?),
            ("useless", speculative(&target, &chain, Useless(model()?), speculation)?),
        ];
        compare(&format!("code | {temperature}"), &target, CODE, &chain, on_code)?;
        let on_edit = vec![
            ("none", plain(&target, &chain)?),
            ("n-grams", speculative(&target, &chain, NgramDrafter::default(), speculation)?),
        ];
        compare(&format!("edit | {temperature}"), &target, EDIT, &chain, on_edit)?;
    }
    Ok(())
}

/// Prints a row for each generator. The first is the baseline.
fn compare(
    label: &str,
    target: &Model,
    prompt: Prompt,
    chain: &Chain,
    mut ways: Vec<(&str, Generator)>,
) -> Result {
    let prompt = tokenize(target, prompt)?;
    let request = || [Request::new(&prompt[..], chain.clone()).max_tokens(N_TOKENS)];
    let mut scores = vec![Score::default(); ways.len()];
    let (names, generators): (Vec<_>, Vec<_>) =
        ways.iter_mut().map(|(name, generator)| (*name, generator)).unzip();
    let mut runners = generators.into_iter().map(|g| Ours::new(g, request())).collect::<Result<Vec<_>>>()?;
    race(&mut runners.iter_mut().map(|runner| runner as &mut dyn Runner).collect::<Vec<_>>(), &mut scores)?;
    for ((name, runner), score) in names.iter().zip(&runners).zip(&scores) {
        let stats = runner.stats();
        println!(
            "| {label} | {name} | {:.2} | {:.3} | {:.3} | {}/{} | {:.2} |",
            score.rate(),
            score.rate() / scores[0].rate(),
            score.whole_rate() / scores[0].whole_rate(),
            stats.accepted,
            stats.drafted,
            stats.tokens_per_pass(),
        );
    }
    Ok(())
}
