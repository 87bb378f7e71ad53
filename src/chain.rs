//! [`Chain`]: a list of samplers, with the settings that they share, such as the seed.

use std::borrow::Borrow;

use crate::candidates::{Candidates, HostCandidates, Inputs, Values};
use crate::samplers::*;
use crate::{Device, Error, HeadParams, Readback, Result, Token};

/// Samplers, applied in the order given, and then a draw. Cheap to clone.
///
/// A chain holds its samplers' values, and also describes a [`Layout`](crate::Layout). The methods that build it never
/// fail: it is checked as a whole when it is first used, or by [`check`](Self::check).
///
/// ```
/// use ggml_sampler::{Chain, Row};
///
/// let chain = Chain::new().top_k(2).top_p(0.55).dist(42);
/// let logits = [0.45, 0.3, 0.15, 0.1].map(f32::ln);
/// assert_eq!(chain.sample_on_host(Row::new(&[]), &logits)?.token, Some(0));
/// # Ok::<(), ggml_sampler::Error>(())
/// ```
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Chain {
    pub(crate) stages: Vec<Stage>,
    seed: Option<u64>,
    stream: Option<u32>,
    pub(crate) min_keep: usize,
    readback: Readback,
    /// Whether the values that are read back beside the token may be estimates. The token itself is always exact.
    pub(crate) allows_estimates: bool,
    /// Whether the chain came from [`bare`](Self::bare), and so need not end in a draw.
    is_bare: bool,
    /// The first builder method that was called out of place. [`check`](Self::check) reports it.
    misuse: Option<Misuse>,
}

/// A call of a builder method that had no sampler to apply to.
#[derive(Debug, Clone, Copy)]
struct Misuse {
    method: &'static str,
    argument: usize,
    rule: &'static str,
}

/// What the host form of a chain gives for one row.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct HostSample {
    /// The drawn token, or `None` if the samplers left no candidate.
    pub token: Option<Token>,
    /// The candidates that the token was drawn from.
    pub candidates: HostCandidates,
    /// The state for the next row, if the chain has a stateful sampler.
    pub state: Option<State>,
}

impl Chain {
    /// A chain with no samplers.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds any sampler.
    ///
    /// If `sampler` is itself a chain, its samplers are added one by one. Its seed and stream, if it has them, replace
    /// this chain's. The larger `min_keep` applies, and whatever either chain reads back is read back.
    pub fn then(mut self, sampler: impl Sampler) -> Self {
        let stage = Stage::new(sampler);
        let Some(chain) = stage.get::<Self>() else {
            self.stages.push(stage);
            return self;
        };
        self.stages.extend_from_slice(&chain.stages);
        Self {
            stages: self.stages,
            seed: chain.seed.or(self.seed),
            stream: chain.stream.or(self.stream),
            min_keep: self.min_keep.max(chain.min_keep),
            readback: self.readback.union(chain.readback),
            allows_estimates: self.allows_estimates && chain.allows_estimates,
            is_bare: false,
            misuse: self.misuse.or(chain.misuse),
        }
    }

    /// Adds a [`Bitmask`].
    pub fn bitmask(self) -> Self {
        self.then(Bitmask)
    }

    /// Puts a [`Bitmask`] first, unless there is one.
    pub fn constrained(mut self) -> Self {
        if !self.has_bitmask() {
            self.stages.insert(0, Stage::new(Bitmask));
        }
        self
    }

    /// Adds [`AllowedTokens`].
    pub fn allowed_tokens(self, tokens: impl IntoIterator<Item = Token>) -> Self {
        self.then(AllowedTokens::new(tokens))
    }

    /// Adds a [`LogitBias`].
    pub fn logit_bias(self, biases: impl IntoIterator<Item = (Token, f32)>) -> Self {
        self.then(LogitBias::new(biases))
    }

    /// Adds [`BannedSequences`].
    pub fn banned_sequences(self, sequences: Vec<Vec<Token>>) -> Self {
        self.then(BannedSequences(sequences))
    }

    /// Adds [`MinTokens`].
    pub fn min_tokens(self, n: usize, ends: impl IntoIterator<Item = impl Borrow<Token>>) -> Self {
        self.then(MinTokens::new(n, ends))
    }

    /// Adds [`Penalties`].
    pub fn penalties(self, penalties: Penalties) -> Self {
        self.then(penalties)
    }

    /// Adds [`Dry`].
    pub fn dry(self, dry: Dry) -> Self {
        self.then(dry)
    }

    /// Adds [`TopNSigma`].
    pub fn top_n_sigma(self, n: f32) -> Self {
        self.then(TopNSigma(n))
    }

    /// Adds [`TopK`].
    pub fn top_k(self, k: usize) -> Self {
        self.then(TopK::new(k))
    }

    /// Makes the layout narrow at the chain's first top-k, which must have been added already; see
    /// [`TopK::max`].
    pub fn max_top_k(mut self, max: usize) -> Self {
        match self.stages.iter_mut().find_map(|stage| Some((*stage.get::<TopK>()?, stage))) {
            Some((top_k, stage)) => *stage = Stage::new(top_k.max(max)),
            None => self.note_misuse("max_top_k", max, "needs a top_k before it"),
        }
        self
    }

    /// Gives the sampler that was added last room for larger values than its own, such as more
    /// biases or a longer window.
    pub fn reserve(mut self, capacity: usize) -> Self {
        match self.stages.last_mut() {
            Some(stage) => stage.capacity = stage.capacity.max(capacity),
            None => self.note_misuse("reserve", capacity, "needs a sampler before it"),
        }
        self
    }

    fn note_misuse(&mut self, method: &'static str, argument: usize, rule: &'static str) {
        self.misuse.get_or_insert(Misuse { method, argument, rule });
    }

    /// Adds [`Typical`].
    pub fn typical(self, p: f32) -> Self {
        self.then(Typical(p))
    }

    /// Adds [`TopP`].
    pub fn top_p(self, p: f32) -> Self {
        self.then(TopP(p))
    }

    /// Adds [`MinP`].
    pub fn min_p(self, p: f32) -> Self {
        self.then(MinP(p))
    }

    /// Adds [`Xtc`].
    pub fn xtc(self, probability: f32, threshold: f32) -> Self {
        self.then(Xtc { probability, threshold })
    }

    /// Adds a [`Temperature`].
    pub fn temperature(self, t: f32) -> Self {
        self.then(Temperature(t))
    }

    /// Adds a [`DynamicTemperature`].
    pub fn dynamic_temperature(self, temperature: f32, range: f32, exponent: f32) -> Self {
        self.then(DynamicTemperature { temperature, range, exponent })
    }

    /// Ends the chain with [`Greedy`].
    pub fn greedy(self) -> Self {
        self.then(Greedy)
    }

    /// Ends the chain with [`Dist`].
    pub fn dist(self, seed: u64) -> Self {
        self.then(Dist).seed(seed)
    }

    /// Ends the chain with [`Mirostat`] and a draw.
    pub fn mirostat(self, tau: f32, eta: f32, seed: u64) -> Self {
        self.then(Mirostat { tau, eta }).dist(seed)
    }

    /// Ends the chain with [`MirostatV2`] and a draw.
    pub fn mirostat_v2(self, tau: f32, eta: f32, seed: u64) -> Self {
        self.then(MirostatV2 { tau, eta }).dist(seed)
    }

    /// Ends the chain with [`AdaptiveP`] and a draw.
    pub fn adaptive_p(self, target: f32, decay: f32, seed: u64) -> Self {
        self.then(AdaptiveP { target, decay }).dist(seed)
    }

    /// Sets the seed of the draw, and of XTC's random choice of whether to apply.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Sets the noise stream. Different streams give independent draws for the same seed, as the samples of one request
    /// or the codebooks of one model need.
    pub fn stream(self, stream: u32) -> Self {
        Self { stream: Some(stream), ..self }
    }

    /// Makes top-p, min-p, typical and XTC leave at least `n` tokens.
    pub fn min_keep(self, n: usize) -> Self {
        Self { min_keep: n, ..self }
    }

    /// Sets what comes back besides the token.
    pub fn readback(self, readback: Readback) -> Self {
        Self { readback, ..self }
    }

    /// The seed, which is 0 if none was set.
    pub fn get_seed(&self) -> u64 {
        self.seed.unwrap_or(0)
    }

    /// The noise stream, which is 0 if none was set.
    pub fn get_stream(&self) -> u32 {
        self.stream.unwrap_or(0)
    }

    /// What comes back besides the token.
    pub fn get_readback(&self) -> Readback {
        self.readback
    }

    /// The samplers, in order.
    pub fn samplers(&self) -> impl Iterator<Item = &dyn Sampler> {
        self.stages.iter().map(|stage| &*stage.sampler)
    }

    /// Whether a row depends on earlier probabilities, so that a sequence can have only one output
    /// in a batch.
    pub fn is_stateful(&self) -> bool {
        self.stateful().is_some()
    }

    /// Checks every value, and the order.
    ///
    /// # Errors
    /// If a value is out of range, a mask or bias follows a truncation, or the chain does not end
    /// with exactly one draw.
    pub fn check(&self, n_vocab: usize) -> Result<()> {
        if let Some(Misuse { method, argument, rule }) = self.misuse {
            return Err(Error::invalid(method, argument, rule));
        }
        let mut truncation = None;
        for (i, stage) in self.stages.iter().enumerate() {
            let (name, next) = (stage.sampler.name(), self.stages.get(i + 1));
            stage.sampler.check(n_vocab)?;
            if let Some(truncation) = truncation.filter(|_| stage.has(Traits::MASKS)) {
                let rule = "masks and biases must precede truncation, which could leave them no token";
                return Err(Error::invalid("chain", format_args!("{name} after {truncation}"), rule));
            }
            // Nothing may follow the draw, and only the draw may follow a stateful sampler.
            if let Some(next) = next
                && (stage.has(Traits::DRAWS) || (stage.has(Traits::STATEFUL) && !next.has(Traits::DRAWS)))
            {
                return Err(Error::invalid(
                    "chain",
                    format_args!("a sampler after {name}"),
                    "the draw comes last",
                ));
            }
            truncation = truncation.or(stage.has(Traits::TRUNCATES).then_some(name));
        }
        if !self.is_bare && !self.stages.last().is_some_and(|stage| stage.has(Traits::DRAWS)) {
            return Err(Error::invalid(
                "chain",
                "no draw",
                "must end with greedy, dist, mirostat or adaptive_p",
            ));
        }
        self.readback.check()
    }

    /// Runs the host form on one row of logits.
    ///
    /// # Errors
    /// As [`check`](Self::check).
    pub fn sample_on_host(&self, row: Row<'_>, logits: &[f32]) -> Result<HostSample> {
        self.inspect_on_host(row, logits, |_, _| ())
    }

    /// As [`sample_on_host`](Self::sample_on_host), but calls `show` after each sampler with the candidates that it
    /// left.
    ///
    /// # Errors
    /// As [`check`](Self::check).
    pub fn inspect_on_host(
        &self,
        row: Row<'_>,
        logits: &[f32],
        mut show: impl FnMut(&dyn Sampler, &HostCandidates),
    ) -> Result<HostSample> {
        self.check(logits.len())?;
        let (row, mut candidates) = (self.bind(row, logits.len()), HostCandidates::new(logits));
        // A random draw leaves one token, so the candidates are saved before it. Adaptive-p learns from the drawn
        // token's probability before it reshaped the logits, so they are saved there too.
        let (mut before_dist, mut before_adaptive) = (None, None);
        for stage in &self.stages {
            if stage.has(Traits::RANDOM) {
                before_dist = Some(candidates.clone());
            } else if stage.has(Traits::RESHAPES) {
                before_adaptive = Some(candidates.clone());
            }
            stage.sampler.apply(&row, &mut candidates);
            show(&*stage.sampler, &candidates);
        }
        let token = candidates.first().map(|drawn| drawn.token);
        let candidates = before_dist.unwrap_or(candidates);
        let state = self.stateful().and_then(|sampler| {
            let observed = before_adaptive.as_ref().unwrap_or(&candidates);
            let rank = observed.iter().position(|candidate| Some(candidate.token) == token)?;
            Some(sampler.next_state(row.state(), observed.logprobs()[rank]))
        });
        Ok(HostSample { token, candidates, state })
    }

    /// Fills in the values of `row` that come from the chain, and the size of the vocabulary.
    pub(crate) fn bind<'a>(&self, mut row: Row<'a>, n_vocab: usize) -> Row<'a> {
        (row.seed, row.stream, row.min_keep, row.n_vocab) =
            (self.get_seed(), self.get_stream(), self.min_keep.max(1), n_vocab);
        row
    }

    /// A chain with only the samplers that have any of `traits`. It has no draw of its own, and gives the best token
    /// that they leave. Top-k is kept too, since a narrow layout needs it in every chain.
    pub(crate) fn bare(&self, traits: Traits, readback: Readback) -> Self {
        Self { readback, is_bare: true, ..self.only(|own| own.intersects(traits | Traits::NARROWS)) }
    }

    /// This chain with just the samplers whose traits are `wanted`.
    pub(crate) fn only(&self, wanted: impl Fn(Traits) -> bool) -> Self {
        let stages = self.stages.iter().filter(|stage| wanted(stage.sampler.traits()));
        Self { stages: stages.cloned().collect(), ..*self }
    }

    pub(crate) fn stateful(&self) -> Option<&dyn Sampler> {
        self.samplers().find(|sampler| sampler.traits().contains(Traits::STATEFUL))
    }

    pub(crate) fn has_bitmask(&self) -> bool {
        self.stages.iter().any(|stage| stage.has(Traits::CONSTRAINS))
    }
}

impl Sampler for Chain {
    fn name(&self) -> &'static str {
        "chain"
    }

    fn traits(&self) -> Traits {
        let any = self.samplers().fold(Traits::empty(), |traits, sampler| traits | sampler.traits());
        // These traits describe a single sampler's capacity or position, so a chain does not inherit them.
        let any =
            any - (Traits::PENALISES | Traits::NARROWS | Traits::RESHAPES | Traits::DRAWS | Traits::RANDOM);
        let blind = self.stages.iter().all(|stage| stage.has(Traits::TOKEN_BLIND));
        if blind { any | Traits::TOKEN_BLIND } else { any - Traits::TOKEN_BLIND }
    }

    fn check(&self, n_vocab: usize) -> Result<()> {
        self.samplers().try_for_each(|sampler| sampler.check(n_vocab))
    }

    fn build<'g>(&self, inputs: &mut Inputs<'g>, candidates: Candidates<'g>) -> Candidates<'g> {
        self.stages.iter().fold(candidates, |candidates, stage| stage.build(inputs, candidates))
    }

    fn write(&self, row: &Row<'_>, values: &mut Values<'_>) {
        self.samplers().for_each(|sampler| sampler.write(row, values));
    }

    fn apply(&self, row: &Row<'_>, candidates: &mut HostCandidates) {
        self.samplers().for_each(|sampler| sampler.apply(row, candidates));
    }

    fn n_nodes(&self, device: &Device, params: &HeadParams) -> Result<usize> {
        Ok(Stage::compile(&self.stages, self.readback, self.min_keep > 1, device, params)?.n_nodes)
    }
}
