//! A sampler of your own. Top-a keeps the tokens whose probability is at least `a * best²`.

use ggml_sampler::candidates::{Candidates, HostCandidates, Inputs, Values};
use ggml_sampler::samplers::Traits;
use ggml_sampler::{Batch, Chain, Context, ContextParams, Device, Logits, Result, Row, Sampler};

#[derive(Debug, Clone)]
struct TopA(f32);

impl Sampler for TopA {
    fn name(&self) -> &'static str {
        "top_a"
    }

    fn traits(&self) -> Traits {
        Traits::TRUNCATES | Traits::TOKEN_BLIND
    }

    fn build<'g>(&self, inputs: &mut Inputs<'g>, mut candidates: Candidates<'g>) -> Candidates<'g> {
        let a = *inputs.per_row("a", 0.0);
        let probs = candidates.probs();
        let best = probs.row_max();
        candidates.keep(probs.ge(a * best * best))
    }

    fn write(&self, _: &Row<'_>, values: &mut Values<'_>) {
        values.per_row(self.0);
    }

    fn apply(&self, _: &Row<'_>, candidates: &mut HostCandidates) {
        let probs = candidates.probs();
        candidates.retain(|rank, _| probs[rank] >= f64::from(self.0) * probs[0] * probs[0]);
    }
}

fn main() -> Result<()> {
    let cpu = Device::cpu();
    ggml_sampler::check_sampler(TopA(0.5), &cpu)?;
    println!("The graph form agrees with the host form.");

    let chain = Chain::new().then(TopA(0.5)).temperature(0.8).dist(7);
    let mut ctx = Context::with_forward(Logits::new(&cpu, 4), &chain, ContextParams::default())?;
    ctx.load_logits(&[0.6, 0.25, 0.1, 0.05].map(f32::ln))?;
    let draw = |_| ggml_sampler::decode_sample(&mut ctx, Batch::new().push(0, 0), &chain)?.token(0);
    println!("Only tokens 0 and 1 reach 0.5 · 0.6²: {:?}", (0..16).map(draw).collect::<Result<Vec<_>>>()?);
    Ok(())
}

#[test]
fn both_forms_agree() -> Result<()> {
    main()
}
