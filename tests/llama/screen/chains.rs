//! Chains, masks, sequences and drafts under a screen.

use std::sync::{Arc, Mutex};

use ggml_sampler::constraint::Constraint;
use ggml_sampler::generate::{Draft, Drafter, Event, Generator, ModelDrafter, Request, Speculation};
use ggml_sampler::samplers::{Dry, Penalties};
use ggml_sampler::{Batch, Chain, Context, Ranking, Readback, Screen, Stats, Token, decode_sample};
use testkit::uniform;

use super::{N_VOCAB, Pair, params, tiny, usual};
use crate::load;

fn penalties(repetition: f32, presence: f32) -> Chain {
    Chain::new().penalties(Penalties { repetition, presence, ..Penalties::default() })
}

/// A mask that allows about this share of the tokens.
fn mask(state: &mut u64, share: f32) -> Vec<u32> {
    let word = |_| (0..32).fold(0, |word, bit| word | u32::from(uniform(state) < share) << bit);
    (0..N_VOCAB.div_ceil(32)).map(word).collect()
}

#[test]
fn chains_that_bounds_can_serve() {
    let (model, new) = (load(&tiny().path()), Chain::new);
    let drawn = Readback::default().top(Ranking::Final, 2).top(Ranking::Drawn, 3);
    let chains = [
        new().greedy(),
        usual(new()),
        usual(new()).min_keep(3),
        new().temperature(0.8).dist(1),
        new().temperature(0.25).temperature(6.0).dist(1),
        new().temperature(0.5).top_p(0.9).dist(1),
        new().min_p(0.1).temperature(3.0).dist(1),
        new().top_k(30).dynamic_temperature(5.0, 0.0, 1.0).dist(1),
        new().temperature(0.8).min_p(0.05).top_k(40).top_p(0.9).dist(1),
        new().top_k(200).top_p(0.8).dist(1),
        new().top_p(0.9).min_p(0.05).temperature(0.0).dist(1).readback(drawn),
        new().temperature(0.0).dist(1),
        new().temperature(1e-30).dist(1),
        usual(penalties(1.3, 0.5)),
        penalties(0.5, -6.0).temperature(0.8).dist(1),
        new().temperature(0.5).logit_bias([(9, 20.0), (19_999, 25.0), (5, -3.0)]).temperature(2.0).dist(1),
        new().logit_bias((0..N_VOCAB as Token).step_by(2).map(|id| (id, f32::NEG_INFINITY))).greedy(),
        usual(new().dry(Dry { multiplier: 0.8, ..Dry::default() })),
        new().top_k(5).readback(drawn).dist(1),
        new().top_k(5).readback(Readback::default().distribution()).dist(1),
        new().top_k(10).typical(0.7).top_p(0.9).xtc(0.5, 0.1).dynamic_temperature(1.0, 0.5, 1.0).dist(1),
        new().top_k(10).mirostat_v2(3.0, 0.1, 1),
        new().top_k(10).adaptive_p(0.3, 0.9, 1),
    ];
    for chain in chains {
        let mut pair = Pair::new(&model, chain, Screen::On);
        let stats = pair.run(150);
        assert!(pair.share() < 0.5, "{:?}: {stats:?}", pair.chain);
    }
}

#[test]
fn a_row_that_needs_the_whole_distribution_takes_the_real_head_at_once() {
    let (model, new) = (load(&tiny().path()), Chain::new);
    let chains = [
        usual(new()).readback(Readback::default().top(Ranking::Raw, 0)),
        new().temperature(0.8).dist(1).readback(Readback::default().top(Ranking::Final, 0)),
        new().dist(1).readback(Readback::default().distribution()),
        usual(new().top_n_sigma(1.0)),
        new().typical(0.9).dist(1),
        new().min_p(0.05).dist(1).readback(Readback::default().top(Ranking::Final, 1)),
        new().min_p(0.05).xtc(1.0, 0.1).dist(1),
        new().top_k(500).typical(0.9).dist(1),
        new().mirostat(5.0, 0.1, 1),
        new().mirostat_v2(5.0, 0.1, 1),
    ];
    for chain in chains {
        let mut pair = Pair::new(&model, chain, Screen::On);
        assert_eq!((pair.run(5).whole_rows, pair.share()), (5, 1.0), "{:?}", pair.chain);
    }
}

#[test]
fn a_mask_that_allows_few_tokens_computes_just_those() {
    let (model, state) = (load(&tiny().path()), &mut 0);
    let everything = Readback::default().top(Ranking::Final, 4).distribution();
    let whole = penalties(0.7, 0.0).bitmask().typical(0.9).top_p(0.95).dist(1).readback(everything);
    // It takes no copy, so a screen that is left to itself does it from the first token.
    for chain in [usual(Chain::new().bitmask()), whole] {
        let (mut pair, mut n_allowed) = (Pair::new(&model, chain, Screen::Auto), 0);
        for (step, share) in [0.0, 1e-4, 1e-3, 0.025].into_iter().cycle().take(24).enumerate() {
            let (mask, n_outputs) = (mask(state, share), 1 + step % 3);
            pair.step(n_outputs, Some(&mask));
            n_allowed += n_outputs * mask.iter().map(|word| word.count_ones() as usize).sum::<usize>();
        }
        assert_eq!(pair.screened.stats().head_rows, n_allowed);
    }
}

#[test]
fn wide_masks_with_biases_on_tokens_that_they_rule_out() {
    let (model, state) = (load(&tiny().path()), &mut 0);
    let raised = Chain::new().logit_bias((0..50).map(|id| (id, 8.0)));
    for chain in [usual(Chain::new().bitmask()), raised.bitmask().temperature(0.7).dist(1)] {
        let mut pair = Pair::new(&model, chain, Screen::On);
        for (step, share) in [0.05, 0.5, 0.99].into_iter().cycle().take(90).enumerate() {
            pair.step(1 + step % 2, Some(&mask(state, share)));
        }
        assert!(pair.share() < 0.5, "{:?}: {:?}", pair.chain, pair.screened.stats());
    }
}

/// Each output must get its own hidden state, chain and mask, however llama.cpp orders and splits the batch.
#[test]
fn sequences_with_their_own_chains_in_batches_of_any_shape() {
    let (model, state) = (load(&tiny().path()), &mut 0);
    let layout = usual(penalties(1.2, 0.0).bitmask());
    for (kv_unified, threads) in [(true, 1), (false, 1), (true, 2)] {
        let mut contexts = [Screen::On, Screen::Off].map(|screen| {
            let params = params(screen)
                .n_ctx(4096)
                .n_seq_max(5)
                .n_ubatch(24)
                .kv_unified(kv_unified)
                .threads(threads)
                .poll(false);
            let mut ctx = Context::new(&model, &layout, params).unwrap();
            ctx.set_chain(1, Some(Chain::new().bitmask().temperature(0.0).dist(0))).unwrap();
            ctx.set_chain(3, Some(Chain::new().bitmask().temperature(0.7).dist(3))).unwrap();
            ctx
        });
        let mut n_outputs = 0;
        // ggml's threads spin for each other, which is slow beside other tests.
        for _ in 0..if threads == 1 { 80 } else { 20 } {
            let (mut batch, first) = (Batch::new(), (uniform(state) * 5.0) as usize);
            for seq in (0..1 + (uniform(state) * 5.0) as usize).map(|index| (first + 3 * index) % 5) {
                let token = (uniform(state) * N_VOCAB as f32) as Token;
                match (uniform(state) * 8.0) as usize {
                    0 => batch.prefill(seq, &[token; 20]),
                    1 => batch.prompt(seq, &[token; 9]),
                    2 => batch.push(seq, token).mask(&mask(state, 0.001)).draft(&[seq], 4),
                    _ => batch.push(seq, token),
                };
            }
            let [screened, plain] =
                contexts.each_mut().map(|ctx| decode_sample(ctx, &batch, &layout).unwrap());
            assert_eq!(screened, plain);
            n_outputs += plain.len();
        }
        let n_whole = contexts[0].stats().whole_rows;
        assert!(n_whole < n_outputs / 5, "{n_whole} of {n_outputs}");
    }
}

/// A draft model that tells what its context has done.
struct Watched(ModelDrafter, Arc<Mutex<Stats>>);

impl Drafter for Watched {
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
        chain: &Chain,
        constraint: Option<&dyn Constraint>,
    ) -> ggml_sampler::Result<()> {
        self.0.begin(slot, prompt, chain, constraint)
    }

    fn draft(&mut self, drafts: &mut [Draft<'_>]) -> ggml_sampler::Result<()> {
        self.0.draft(drafts).inspect(|()| *self.1.lock().unwrap() = self.0.context().stats())
    }
}

#[test]
fn a_draft_model_screens_its_own_head_unless_that_could_change_a_fixed_draft() {
    let model = load(&tiny().path());
    let chains =
        [Chain::new().greedy(), Chain::new().top_k(4).dist(5), Chain::new().temperature(0.7).dist(5)];
    for (chain, branches) in chains.iter().flat_map(|chain| [(chain, 1), (chain, 2)]) {
        let speculation = Speculation::default().max_tokens(3).branches(branches).fixed(true);
        let [screened, plain] = [Screen::On, Screen::Off].map(|screen| {
            let target = Context::new(&model, chain, speculation.target_params(params(screen), 1)).unwrap();
            let draft = speculation.draft_params(params(screen), 1);
            let draft =
                ModelDrafter::new(Context::new(&model, speculation.draft_layout(chain), draft).unwrap());
            let of_draft = Arc::<Mutex<Stats>>::default();
            let mut generator =
                Generator::speculative(target, Watched(draft, of_draft.clone()), speculation).unwrap();
            let events = generator.generate(Request::new([5, 6, 7], chain.clone()).max_tokens(40)).unwrap();
            let mut events: Vec<_> = events.map(Result::unwrap).collect();
            let stats = events.last_mut().unwrap().finish.take().unwrap().stats;
            let nodes =
                |event: &Event| event.draft.iter().map(|node| (node.token, node.parent)).collect::<Vec<_>>();
            let steps: Vec<_> = events.iter().map(|event| (event.tokens.clone(), nodes(event))).collect();
            (steps, stats, of_draft.lock().unwrap().head_rows)
        });
        assert_eq!(screened.0, plain.0);
        assert_eq!(plain.1.head_rows, (plain.1.forward_passes + plain.1.drafted) * N_VOCAB);
        assert!(screened.1.accepted > 10 && screened.1.head_rows < plain.1.head_rows / 4, "{:?}", screened.1);
        assert!(if branches == 1 { screened.2 < plain.2 / 4 } else { screened.2 == plain.2 }, "{chain:?}");
    }
}

#[test]
fn a_real_model_needs_few_of_its_rows() {
    use testkit::{Quant, Size, smollm2};
    let path = smollm2(Size::M135, Quant::Q8_0);
    let model = load(&path);
    for chain in [usual(Chain::new()), Chain::new().greedy(), Chain::new().temperature(0.8).dist(1)] {
        let mut pair = Pair::new(&model, chain, Screen::On);
        for token in model.tokenize("The lighthouse keeper had not seen a ship for").unwrap() {
            pair.next = token;
            pair.run(1);
        }
        pair.run(30);
        let screening = pair.screened.screening().unwrap();
        assert!(pair.share() < 0.1 && screening.largest_error < 6.0, "{}, {screening:?}", pair.share());
        assert!(screening.n_bytes * 8 <= 576 * 49_152 * 31 / 10);
    }
}
