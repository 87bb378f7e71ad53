//! The end of every chain: the draw, and what is read back.

use super::rows::{Rows, is_alive};
use super::{DeviceNodes, gumbel};
use crate::Ranking;
use crate::graph::{Index, Tensor};
use crate::program::inputs::column;

impl<'g> DeviceNodes<'g> {
    /// Draws, fills the tables, and returns a column of tokens, where -1 is a row with none.
    pub(crate) fn draw(self) -> Tensor<'g> {
        let Self { form, program, raw, input_rows, header, mut rows, noise, observed, .. } = self;
        let (graph, tables, n_tokens, row) = (header.graph(), &form.tables, program.n_tokens, &mut rows);
        let noise = noise
            .zip(form.noise_table.as_ref())
            .map(|(noise, table)| gumbel::noise(noise, table, row.window(), n_tokens));
        let drawn = row.scores(noise).argmax_finite();
        let any_alive = is_alive(row.best());
        let token = ids_or_none(row, drawn, any_alive).named("token");

        let slots = header.column(column::SLOT).clamp_to_index(tables.tokens.shape()[1]);
        let has_feedback = tables.tokens.shape()[0] > 1;
        if !has_feedback && program.readback == Default::default() {
            graph.store_rows(&tables.tokens, slots, token);
            return token;
        }
        let logprobs = row.logprobs();
        let report =
            if has_feedback { token.concat(observed.unwrap_or(logprobs).gather(drawn)) } else { token };
        graph.store_rows(&tables.tokens, slots, report);

        let sections = program.readback.sections().map(|(ranking, n, _)| match ranking {
            Ranking::Raw => {
                let mut raw = Rows::new(raw, n_tokens);
                let (scores, logprobs) = (raw.settled(), raw.logprobs());
                section(&mut raw, scores, logprobs, token.clamp_to_index(n_tokens), n)
            }
            Ranking::Final | Ranking::Drawn => {
                let scores = row.scores(noise.filter(|_| ranking == Ranking::Drawn));
                section(row, scores, logprobs, drawn, n)
            }
        });
        if let Some((table, values)) = tables.logprobs.as_ref().zip(sections.reduce(Tensor::concat)) {
            graph.store_rows(table, slots, values);
        }
        if let Some(table) = &tables.distribution {
            let [_, n_rows] = row.shape();
            let probs = logprobs.exp();
            let spread = |ids: Tensor<'g>| {
                let zeros = token.filled(0.0).repeat([n_tokens, n_rows]);
                zeros.scatter_in_place(ids.clamp_to_index(n_tokens), probs)
            };
            let probs = row.window().map_or(probs, spread);
            match input_rows {
                Some(rows) => graph.store_rows(table, rows, probs),
                None => graph.store(table, probs),
            }
        }
        token
    }
}

/// The ids at some columns, or -1 where `valid` is 0.
fn ids_or_none<'g>(row: &Rows<'g>, columns: Index<'g>, valid: Tensor<'g>) -> Tensor<'g> {
    let ids = row.window().map_or_else(|| columns.to_tensor(), |ids| ids.gather(columns));
    (ids + 1.0) * valid - 1.0
}

/// The drawn token's log-probability, then the ids with the `n` best scores in no order, then theirs.
fn section<'g>(
    row: &mut Rows<'g>,
    scores: Tensor<'g>,
    logprobs: Tensor<'g>,
    drawn: Index<'g>,
    n: usize,
) -> Tensor<'g> {
    let own = logprobs.gather(drawn);
    if n == 0 {
        return own;
    }
    let top = row.top(scores, n.min(scores.width()));
    let alive = is_alive(row.settled().gather(top));
    let ids = (ids_or_none(row, top, alive) + 1.0).pad(n) - 1.0;
    own.concat(ids).concat(logprobs.gather(top).pad(n))
}
