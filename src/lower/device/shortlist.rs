//! The device's half of the shortlist form: the nodes that pack each row's best logits.

use super::masks::Masks;
use super::reduce::block_sums;
use super::sieve::SievePath;
use crate::graph::{Buffer, Index, Tensor, View};
use crate::program::{HeadParams, LIMIT, Shortlist, ShortlistRequest, Sieve};
use crate::{Device, Result};

/// The columns of a row's inputs.
mod column {
    pub const MASK: usize = 0;
    /// The reciprocal of the sum's temperature.
    pub const INVERSE_TEMPERATURE: usize = 1;
    /// The first of the ids to gather.
    pub const IDS: usize = 2;
}

/// The device buffers of the nodes that pack a [`Shortlist`].
pub(crate) struct Packer {
    pub shortlist: Shortlist,
    inputs: Buffer,
    masks: Option<Masks>,
    /// Each row's shortlist.
    pub lists: Buffer,
}

impl Packer {
    pub(crate) fn new(device: &Device, shortlist: Shortlist, params: &HeadParams) -> Result<Self> {
        let n_rows = params.n_rows_max;
        Ok(Self {
            shortlist,
            inputs: Buffer::new(device, "inputs", [column::IDS + shortlist.n_gathered, n_rows])?,
            masks: shortlist.has_mask.then(|| Masks::new(device, shortlist.n_tokens, n_rows)).transpose()?,
            lists: Buffer::new(device, "shortlists", [shortlist.width(), n_rows])?,
        })
    }

    pub(crate) fn n_bytes(&self) -> usize {
        self.inputs.n_bytes() + self.masks.as_ref().map_or(0, Masks::n_bytes) + self.lists.n_bytes()
    }

    /// Uploads each row's request. Returns the bytes written.
    pub(crate) fn upload(&self, requests: &[ShortlistRequest]) -> Result<usize> {
        let [width, _] = self.inputs.shape();
        let (mut data, mut masks) = (vec![0.0; width * requests.len()], Vec::new());
        for (request, row) in requests.iter().zip(data.chunks_mut(width)) {
            row[column::MASK] = request.mask().map_or(Masks::NONE, |mask| Masks::add(&mut masks, mask));
            row[column::INVERSE_TEMPERATURE] = request.temperature.recip() as f32;
            row[column::IDS..].iter_mut().zip(&request.gathered).for_each(|(out, &id)| *out = id as f32);
        }
        self.inputs.write(0, &data)?;
        Ok(size_of_val(&data[..]) + self.masks.as_ref().map_or(Ok(0), |table| table.upload(&masks))?)
    }

    /// Adds the nodes. `rows` gives each row of logits its row of inputs and results.
    pub(crate) fn pack<'g>(&self, logits: Tensor<'g>, rows: Option<Index<'g>>) {
        let (graph, shortlist) = (logits.graph(), &self.shortlist);
        let inputs =
            graph.load_rows(&self.inputs, 0, self.inputs.shape(), logits.n_rows(), rows).named("inputs");
        let input = |column: usize| inputs.view(column..column + 1);

        // Keys serve only to order the tokens. A backend either clamps a NaN to a limit, or ignores it when pooling.
        let raw_keys = logits.clamp(-LIMIT, LIMIT).named("keys");
        let keys = self.masks.as_ref().map_or(raw_keys, |masks| masks.apply(raw_keys, input(column::MASK)));
        let sift = |name, keys, sieve: Sieve| {
            graph.scope(name, || {
                let path = SievePath::descend(keys, sieve, |maxima, _| maxima.ranks(0..sieve.keep));
                (path.members(logits), path)
            })
        };
        let raw_list = shortlist.raw_sieve.map(|sieve| sift("raw_sieve", raw_keys, sieve));
        let lists: Vec<_> = [sift("sieve", keys, shortlist.sieve)].into_iter().chain(raw_list).collect();

        let gathered = (shortlist.n_gathered > 0).then(|| {
            let ids = inputs.view(column::IDS..inputs.width()).trusted_index(shortlist.n_tokens);
            logits.gather(ids).named("gathered")
        });
        let sums = graph.scope("sum", || {
            // Both sums are relative to the best key of the last list. The host can find that key in the list itself.
            let (_, path) = &lists[lists.len() - 1];
            let best = View::from(path.top.gather(path.picks[0].columns(0..1)));
            let gaps = |keys: Tensor<'g>| keys.view(0..shortlist.n_covered()) - best;
            let exponents = shortlist.has_sum.then(|| gaps(keys) * input(column::INVERSE_TEMPERATURE));
            let exponents: Vec<_> =
                exponents.into_iter().chain(shortlist.has_raw_sum.then(|| gaps(raw_keys))).collect();
            let by_block =
                exponents.iter().map(|exponents| block_sums(exponents.exp(), shortlist.sieve.span()));
            by_block.reduce(Tensor::concat).map(|sums| block_sums(sums, sums.width() / exponents.len()))
        });

        graph.scope("pack", || {
            let picks = lists.iter().flat_map(|(_, path)| path.picks.iter().copied()).reduce(Index::concat);
            let parts = lists.iter().map(|&(logits, _)| logits).chain(gathered).chain(sums);
            let packed = parts.chain(picks.map(Index::to_tensor)).reduce(Tensor::concat);
            graph.store_at(&self.lists, rows, packed.expect("there is a list"));
        });
    }
}
