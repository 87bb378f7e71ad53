//! The end of every chain in the device form: the draw, and the nodes that fill the result tables.

use super::rows::{DeviceRows, if_gone};
use super::score::score;
use super::sieve::TAG;
use super::{DeviceNodes, gumbel};
use crate::Ranking;
use crate::graph::{Index, Tensor};
use crate::program::inputs::column;

/// The log-probabilities before adaptive-p's transform, which that sampler learns from. If the candidates were in a
/// window then, `tags` says which token each column was.
#[derive(Clone, Copy)]
pub(super) struct Observed<'g> {
    logprobs: Tensor<'g>,
    tags: Option<Tensor<'g>>,
}

impl<'g> Observed<'g> {
    pub(super) fn new(rows: &mut DeviceRows<'g>) -> Self {
        Self { logprobs: rows.logprobs(), tags: rows.tags() }
    }

    /// The log-probability of one token in each row.
    fn of(self, ids: Tensor<'g>) -> Tensor<'g> {
        match self.tags {
            Some(tags) => ((1.0 - (tags - ids * TAG).abs().step()) * self.logprobs).sum(),
            None => self.logprobs.gather(ids.clamp_to_index(self.logprobs.width())),
        }
    }
}

impl<'g> DeviceNodes<'g> {
    /// Draws, fills the tables, and returns a column of tokens, which is negative for a row with none.
    pub(crate) fn draw(self) -> Tensor<'g> {
        let Self { form, program, raw, input_rows, header, mut rows, shifts, observed, .. } = self;
        let (graph, tables, n_tokens) = (header.graph(), &form.tables, program.n_tokens);
        let mut noise = None;
        let (drawn, id) = rows.draw(|rows| {
            let inputs = shifts.zip(form.noise_table.as_ref());
            noise = inputs
                .map(|(shifts, table)| gumbel::negated_noise(graph, shifts, table, rows.tags(), n_tokens));
            noise
        });
        let token = (id + if_gone(rows.best().copy())).named("token");

        let slots = header.view(column::SLOT..column::SLOT + 1).trusted_index(tables.tokens.shape()[1]);
        if !program.feedback && program.readback == Default::default() {
            graph.store_rows(&tables.tokens, slots, token);
            return token;
        }
        let logprobs = rows.logprobs();
        let feedback = || observed.map_or_else(|| logprobs.gather(drawn), |observed| observed.of(id));
        let mut report = if program.feedback { token.concat(feedback()) } else { token };
        let mut raw = DeviceRows::new(raw, n_tokens);
        if program.readback.score {
            let end = program.header_width();
            report = report.concat(score(&mut raw, header.view(end - 1..end)));
        }
        graph.store_rows(&tables.tokens, slots, report);

        let sections = program.readback.sections().map(|(ranking, n, _)| match ranking {
            Ranking::Raw => {
                let (scores, logprobs) = (raw.settled(), raw.logprobs());
                section(&mut raw, scores, logprobs, id.clamp_to_index(n_tokens), n)
            }
            Ranking::Final | Ranking::Drawn => {
                let scores = match noise.filter(|_| ranking == Ranking::Drawn) {
                    Some(noise) => rows.gaps() - noise,
                    None => rows.settled(),
                };
                section(&mut rows, scores, logprobs, drawn, n)
            }
        });
        if let Some((table, values)) = tables.logprobs.as_ref().zip(sections.reduce(Tensor::concat)) {
            graph.store_rows(table, slots, values);
        }
        if let Some(table) = &tables.distribution {
            let mut probs = logprobs.exp();
            if rows.tags().is_some() {
                let zeros = token.filled(0.0).repeat([n_tokens, token.n_rows()]);
                probs = zeros.scatter_in_place(rows.ids().clamp_to_index(n_tokens), probs);
            }
            graph.store_at(table, input_rows, probs);
        }
        token
    }
}

/// Builds one ranking's section of the table: the drawn token's log-probability, the ids with the `n` best scores in no
/// order, and their log-probabilities. An id is negative where there is no such token.
fn section<'g>(
    rows: &mut DeviceRows<'g>,
    scores: Tensor<'g>,
    logprobs: Tensor<'g>,
    drawn: Index<'g>,
    n: usize,
) -> Tensor<'g> {
    let own = logprobs.gather(drawn);
    if n == 0 {
        return own;
    }
    let top = rows.top(scores, n.min(scores.width()));
    let ids = rows.ids_at(top) + if_gone(rows.settled().gather(top));
    let ids = if n > ids.width() { (ids + 1.0).pad(n) - 1.0 } else { ids };
    own.concat(ids).concat(logprobs.gather(top).pad_with(n, 0.0))
}
