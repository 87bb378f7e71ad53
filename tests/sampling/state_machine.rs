//! Drives a context with valid and invalid calls, beside a plain model of it.

use ggml_sampler::constraint::{Constraint, ConstraintError, MaskState};
use ggml_sampler::samplers::{Penalties, State};
use ggml_sampler::*;
use testkit::compare::Random;

const N_VOCAB: usize = 12;
const N_SEQ: usize = 3;
const N_CTX: usize = 24;

/// Forbids the output token at index i to be congruent to i, for some modulus.
#[derive(Clone)]
struct Avoid {
    modulus: usize,
    taken: usize,
}

fn allowed(modulus: usize, index: usize) -> u32 {
    (0..N_VOCAB).filter(|token| token % modulus != index % modulus).map(|token| 1 << token).sum()
}

impl Constraint for Avoid {
    fn begin(&mut self, _: &[Token]) -> Result<(), ConstraintError> {
        self.taken = 0;
        Ok(())
    }

    fn fill_mask(&mut self, mask: &mut [u32]) -> Result<MaskState, ConstraintError> {
        mask[0] = allowed(self.modulus, self.taken);
        Ok(MaskState::Constrained)
    }

    fn advance(&mut self, token: Token) -> Result<(), ConstraintError> {
        if allowed(self.modulus, self.taken) >> token & 1 == 0 {
            return Err(ConstraintError::Rejected(token));
        }
        self.taken += 1;
        Ok(())
    }

    fn rollback(&mut self, n_tokens: usize) -> Result<(), ConstraintError> {
        self.taken -= n_tokens;
        Ok(())
    }

    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(self.clone())
    }
}

#[derive(Clone, Default)]
struct Expected {
    history: Vec<Token>,
    prompt_len: usize,
    chain: Option<usize>,
    modulus: Option<usize>,
    /// The position, token and new state of each stateful draw.
    draws: Vec<(usize, Token, State)>,
}

impl Expected {
    fn truncate(&mut self, len: usize) {
        self.history.truncate(len);
        self.prompt_len = self.prompt_len.min(len);
        self.draws.retain(|draw| draw.0 <= len);
    }

    /// `None` if the batch must fail, and otherwise the row's token, if it has one.
    fn add(&mut self, token: Token, role: Role, chain: &Chain) -> Option<Option<Token>> {
        (self.history.len() < N_CTX && (token as usize) < N_VOCAB).then_some(())?;
        self.history.push(token);
        if role == Role::Prompt {
            self.prompt_len = self.history.len();
        }
        let output = &self.history[self.prompt_len..];
        if self.modulus.is_some_and(|modulus| {
            output.iter().enumerate().any(|(i, token)| allowed(modulus, i) >> token & 1 == 0)
        }) {
            return (role == Role::Draft).then_some(None);
        }
        let (mask, mut logits) =
            (self.modulus.map(|modulus| [allowed(modulus, output.len())]), [0.0; N_VOCAB]);
        crate::script(&self.history, &mut logits);
        let kept = self
            .draws
            .iter()
            .rfind(|draw| draw.0 >= self.prompt_len && self.history.get(draw.0) == Some(&draw.1));
        let row = Row::new(&self.history)
            .with_prompt_len(self.prompt_len)
            .with_mask(mask.as_ref().map(|mask| &mask[..]));
        let sample = chain.sample_on_host(row.with_state(kept.map(|draw| draw.2)), &logits).unwrap();
        if let Some((token, state)) = sample.token.zip(sample.state) {
            self.draws.retain(|draw| draw.0 < self.history.len());
            self.draws.push((self.history.len(), token, state));
        }
        Some(sample.token)
    }
}

#[test]
fn any_sequence_of_calls_matches_the_model() {
    let penalties = Penalties { frequency: 0.5, last_n: 6, count_prompt: false, ..Penalties::default() };
    let chains = [
        Chain::new().bitmask().top_p(0.8).dist(1),
        Chain::new().bitmask().min_tokens(2, [0, 1]).penalties(penalties).greedy(),
        Chain::new().bitmask().mirostat_v2(1.5, 0.8, 2),
    ];
    let (mut n_rows, mut n_refused) = (0, 0);
    for (seed, form) in [(1, Form::Auto), (2, Form::Auto), (3, Form::Portable), (4, Form::Shortlist)] {
        let params =
            ContextParams::default().n_ctx(N_CTX).n_seq_max(N_SEQ).n_sampling_outputs_max(4).form(form);
        let mut ctx = crate::scripted(Layout::covering(&chains), N_VOCAB, params);
        let (mut random, mut model) = (Random(seed), vec![Expected::default(); N_SEQ]);
        let (mut saved, mut drawn) = (None, [0; N_SEQ + 1]);
        for _ in 0..4000 {
            // One sequence in twenty does not exist.
            let [seq, other] =
                [0; 2].map(|_| if random.below(20) == 0 { N_SEQ } else { random.below(N_SEQ) });
            let (mut next, len) = (model.clone(), random.below(N_CTX));
            next.push(Expected::default());
            let mut valid = seq < N_SEQ;
            let result = match random.below(16) {
                0 => {
                    next[seq].truncate(len);
                    ctx.truncate(seq, len).map(drop)
                }
                1 => {
                    next[seq] = Expected::default();
                    ctx.clear(seq)
                }
                2 => {
                    (next[other], valid) = (next[seq].clone(), valid && other < N_SEQ);
                    ctx.fork(seq, other)
                }
                3 => {
                    next[seq].chain = Some(len % 3);
                    ctx.set_chain(seq, Some(chains[len % 3].clone()))
                }
                4 => {
                    next[seq].modulus = Some(len % 9).filter(|&modulus| modulus > 3);
                    ctx.set_constraint(
                        seq,
                        next[seq].modulus.map(|modulus| Box::new(Avoid { modulus, taken: 5 }) as _),
                    )
                    .map(drop)
                }
                5 => {
                    let kept = len.min(next[seq].history.len());
                    let prompt = [&next[seq].history[..kept], &[99]].concat();
                    next[seq] = Expected {
                        history: prompt[..kept].to_vec(),
                        prompt_len: kept,
                        ..Expected::default()
                    };
                    ctx.begin(seq, &prompt).map(drop)
                }
                6 => match saved.take() {
                    None => {
                        ctx.checkpoint(seq).map(|checkpoint| saved = Some((checkpoint, next[seq].clone())))
                    }
                    Some((checkpoint, expected)) => {
                        next[seq] = expected;
                        ctx.restore(seq, &checkpoint)
                    }
                },
                _ => {
                    let (mut batch, mut tokens, mut counts) = (Batch::new(), Vec::new(), [0; N_SEQ + 1]);
                    let seqs: Vec<_> =
                        (0..[1, 1, 1, 2, 3, 5][random.below(6)]).map(|i| [seq, other][i % 2]).collect();
                    for &seq in &seqs {
                        let token = if random.below(4) == 0 {
                            random.below(N_VOCAB + 1) as Token
                        } else {
                            drawn[seq]
                        };
                        let role = [Role::Prompt, Role::Draft, Role::Output, Role::Output, Role::Output]
                            [random.below(5)];
                        batch.add(token, &[seq], role, true);
                        let chain = &chains[next[seq].chain.unwrap_or(0)];
                        tokens.push(next[seq].add(token, role, chain));
                        counts[seq] += 1;
                        valid &= seq < N_SEQ && !(chain.is_stateful() && counts[seq] > 1);
                    }
                    valid &= seqs.len() <= 4 && tokens.iter().all(Option::is_some);
                    decode_sample(&mut ctx, &batch, &chains[0]).map(|outputs| {
                        for (row, (&seq, expected)) in seqs.iter().zip(tokens).enumerate() {
                            assert_eq!(Some(outputs.token(row).ok()), expected);
                            drawn[seq] = expected.flatten().unwrap_or(0);
                            n_rows += 1;
                        }
                    })
                }
            };
            assert_eq!(result.is_ok(), valid, "{result:?}");
            if valid {
                model = next[..N_SEQ].to_vec();
            }
            n_refused += usize::from(!valid);
            (0..N_SEQ).for_each(|seq| assert_eq!(ctx.history(seq).unwrap(), model[seq].history));
        }
        assert_eq!(ctx.stats().replans, 0);
    }
    assert!(n_rows > 4000 && n_refused > 1000, "{n_rows} rows, {n_refused} refusals");
}
