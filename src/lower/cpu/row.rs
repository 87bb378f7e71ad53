//! The logits of the tokens that are still alive, stored so that most steps touch few of them.
//!
//! A row starts as a view of the caller's logits, and copies a block only to change it. Once few
//! tokens are left, it becomes a short row of its own with a list of ids. Either way, positions
//! rise with ids, so ties break by position.

use super::block::{self, Bitmap, Block, DEAD, for_vectors, maximum, padded};
use super::simd::{Isa, Lanes, MAX_LANES, Vector, vectorize};
use crate::program::inputs::allows;
use crate::program::noise::BLOCK;

/// The most tokens that are worth moving into a list.
pub(super) const LIST_MAX: usize = 1024;

#[derive(Clone)]
#[repr(align(64))]
struct Aligned(Block);

/// The buffers of a [`KernelRow`], which are reused from one row to the next.
#[derive(Default)]
pub(super) struct RowStore {
    copies: Vec<Aligned>,
    is_copied: Vec<bool>,
    /// The maximum of each block, followed by a vector of dead values so that loads can run past the end.
    maxima: Vec<f32>,
    /// The id at each position, if the row is a list.
    ids: Vec<u32>,
    /// Scratch space in which [`KernelRow::narrow`] builds the next list.
    next_ids: Vec<u32>,
    next_logits: Vec<f32>,
}

impl RowStore {
    pub(super) fn reserve(&mut self, n_tokens: usize) {
        let n_blocks = n_tokens.div_ceil(BLOCK);
        if self.maxima.len() < n_blocks + MAX_LANES {
            self.copies.resize(n_blocks, Aligned([DEAD; BLOCK]));
            self.is_copied.resize(n_blocks, false);
            self.maxima.resize(n_blocks + MAX_LANES, DEAD);
            self.ids.reserve(LIST_MAX.min(n_tokens));
            self.next_ids.reserve(LIST_MAX.min(n_tokens));
            self.next_logits.reserve(LIST_MAX.min(n_tokens));
        }
    }
}

/// One row's logits, in blocks. A token is alive if its logit is at least [`KernelRow::floor`]. No logit is +inf.
pub(super) struct KernelRow<'a> {
    pub(super) isa: Isa,
    /// The lowest live logit. It is never below `f32::MIN`, so that one comparison also rules out NaN and -inf.
    pub(super) floor: f32,
    source: &'a [Block],
    store: &'a mut RowStore,
    n_blocks: usize,
    is_list: bool,
}

impl<'a> KernelRow<'a> {
    pub(super) fn new(isa: Isa, store: &'a mut RowStore, logits: &'a [f32], maxima: &[f32]) -> Self {
        let n_blocks = logits.len().div_ceil(BLOCK);
        let (source, rest) = logits.as_chunks();
        store.reserve(logits.len());
        store.is_copied.fill(false);
        store.maxima[..n_blocks].copy_from_slice(&maxima[..n_blocks]);
        store.maxima[n_blocks..][..MAX_LANES].fill(DEAD);
        if !rest.is_empty() {
            store.copies[source.len()].0 = padded(rest);
            store.is_copied[source.len()] = true;
        }
        let mut row = Self { isa, floor: f32::MIN, source, store, n_blocks, is_list: false };
        row.saturate();
        row
    }

    /// A row in which only the tokens `ids` are alive. The ids must be in rising order.
    pub(super) fn listed(isa: Isa, store: &'a mut RowStore, ids: &[u32], logits: &[f32]) -> Self {
        store.reserve(ids.len());
        store.ids.clear();
        store.ids.extend_from_slice(ids);
        let mut row = Self { isa, floor: f32::MIN, source: &[], store, n_blocks: 0, is_list: true };
        row.fill_list(logits);
        row.saturate();
        row
    }

    /// Turns +inf into the largest F32.
    fn saturate(&mut self) {
        if self.best() == Some(f32::INFINITY) {
            self.rewrite(f32::INFINITY, |block| block.iter_mut().for_each(|x| *x = x.clamp(DEAD, f32::MAX)));
        }
    }

    /// The largest logit of each block, whether or not it is below the floor.
    #[inline(always)]
    pub(super) fn maxima(&self) -> &[f32] {
        &self.store.maxima[..self.n_blocks]
    }

    /// A vector of [`KernelRow::maxima`], dead beyond their end.
    #[inline(always)]
    pub(super) fn maxima_at<S: Lanes>(&self, s: S, at: usize) -> Vector<S> {
        s.load(&self.store.maxima, at)
    }

    /// The logits of block `b`. They may be stale if the block's maximum is below the floor.
    #[inline(always)]
    pub(super) fn block(&self, b: usize) -> &Block {
        if self.store.is_copied[b] { &self.store.copies[b].0 } else { &self.source[b] }
    }

    /// The first block from `b` on that holds a live logit of at least `floor`.
    #[inline(always)]
    fn next_block<S: Lanes>(&self, s: S, mut b: usize, floor: f32) -> Option<usize> {
        // A predictable branch keeps a dense pass from waiting for the vector search.
        if self.store.maxima[b] >= floor {
            return Some(b);
        }
        while b < self.n_blocks {
            match s.bits(self.maxima_at(s, b).ge(floor)) {
                0 => b += s.lanes(),
                bits => return Some(b + bits.trailing_zeros() as usize),
            }
        }
        None
    }

    /// Iterates over the blocks that hold a live logit of at least `floor`. It is for use inside `vectorize!`.
    #[inline(always)]
    pub(super) fn blocks<S: Lanes>(&self, simd: S, floor: f32) -> Blocks<'_, S> {
        Blocks { row: self, simd, floor: floor.max(self.floor), next: 0 }
    }

    /// The first of [`KernelRow::blocks`] at or after `from`, for loops outside `vectorize!` or that change the row.
    fn find(&self, from: usize, floor: f32) -> Option<usize> {
        vectorize!(self.isa, |s| self.next_block(s, from, floor.max(self.floor)))
    }

    /// The ids by position, if the row is a list.
    pub(super) fn list(&self) -> Option<&[u32]> {
        self.is_list.then_some(&self.store.ids)
    }

    #[inline(always)]
    pub(super) fn id(&self, position: usize) -> u32 {
        if self.is_list { self.store.ids[position] } else { position as u32 }
    }

    /// A live token's position and logit.
    #[inline]
    pub(super) fn get(&self, id: u32) -> Option<(usize, f32)> {
        let position = if self.is_list { self.store.ids.binary_search(&id).ok()? } else { id as usize };
        let b = position / BLOCK;
        let logit = if *self.maxima().get(b)? >= self.floor { self.block(b)[position % BLOCK] } else { DEAD };
        (logit >= self.floor).then_some((position, logit))
    }

    /// The largest live logit.
    pub(super) fn best(&self) -> Option<f32> {
        let best = vectorize!(self.isa, |s| {
            let mut best = s.splat(DEAD);
            for_vectors!(s, at in self.n_blocks, {
                best = self.maxima_at(s, at).max(best);
            });
            best.largest()
        });
        (best >= self.floor).then_some(best)
    }

    /// The lowest id whose logit is at least `floor`.
    pub(super) fn first(&self, floor: f32) -> Option<u32> {
        let b = self.find(0, floor)?;
        Some(self.id(b * BLOCK + block::at_least(self.isa, self.block(b), floor).next()?))
    }

    /// How many live logits are at least `floor`.
    pub(super) fn count(&self, floor: f32) -> usize {
        self.count_until(floor, usize::MAX)
    }

    /// As [`KernelRow::count`], but it may stop once it has passed `limit`.
    pub(super) fn count_until(&self, floor: f32, limit: usize) -> usize {
        let floor = floor.max(self.floor);
        vectorize!(self.isa, |s| {
            let mut count = 0;
            for (_, block) in self.blocks(s, floor) {
                for_vectors!(s, at in BLOCK, {
                    count += s.bits(s.load(block, at).ge(floor)).count_ones() as usize;
                });
                if count > limit {
                    break;
                }
            }
            count
        })
    }

    /// Calls `visit` with each block that holds a live logit of at least `floor`, and its index.
    pub(super) fn each_block(&self, floor: f32, mut visit: impl FnMut(usize, &Block)) {
        let mut from = 0;
        while let Some(b) = self.find(from, floor) {
            visit(b, self.block(b));
            from = b + 1;
        }
    }

    fn block_mut(&mut self, b: usize) -> &mut Block {
        if !std::mem::replace(&mut self.store.is_copied[b], true) {
            self.store.copies[b].0 = self.source[b];
        }
        &mut self.store.copies[b].0
    }

    fn rescan(&mut self, b: usize) {
        let block = self.block(b);
        self.store.maxima[b] = vectorize!(self.isa, |s| maximum(s, block));
    }

    /// Replaces a live logit. The floor must be `f32::MIN`.
    pub(super) fn set(&mut self, position: usize, logit: f32) {
        let b = position / BLOCK;
        let old = std::mem::replace(&mut self.block_mut(b)[position % BLOCK], logit);
        if logit >= self.store.maxima[b] {
            self.store.maxima[b] = logit;
        } else if old == self.store.maxima[b] {
            self.rescan(b);
        }
    }

    /// Changes each block that holds a live logit of at least `floor`.
    fn rewrite(&mut self, floor: f32, mut change: impl FnMut(&mut Block)) {
        let mut from = 0;
        while let Some(b) = self.find(from, floor) {
            change(self.block_mut(b));
            self.rescan(b);
            from = b + 1;
        }
    }

    /// Gives every live token a new logit, and resets the floor. `change` must kill the logits that are below the old
    /// floor.
    pub(super) fn map(&mut self, change: impl FnMut(&mut Block)) {
        let floor = std::mem::replace(&mut self.floor, f32::MIN);
        self.store.maxima[..self.n_blocks].iter_mut().filter(|x| **x < floor).for_each(|x| *x = DEAD);
        self.rewrite(floor, change);
    }

    /// In each block that holds a live logit of at least `floor`, kills what `choose` leaves out.
    pub(super) fn retain(&mut self, floor: f32, mut choose: impl FnMut(usize, &Block) -> Bitmap) {
        let mut from = 0;
        while let Some(b) = self.find(from, floor) {
            let kept = choose(b, self.block(b));
            if kept == Bitmap::NONE {
                self.store.maxima[b] = DEAD;
            } else if kept != Bitmap::ALL {
                let source =
                    (!std::mem::replace(&mut self.store.is_copied[b], true)).then(|| &self.source[b]);
                self.store.maxima[b] = block::filter(self.isa, source, kept, &mut self.store.copies[b].0);
            }
            from = b + 1;
        }
    }

    /// Makes the row a list of what `choose` picks from the blocks that hold a live logit of at
    /// least `floor`.
    pub(super) fn narrow(&mut self, floor: f32, mut choose: impl FnMut(usize, &Block) -> Bitmap) {
        let mut ids = std::mem::take(&mut self.store.next_ids);
        let mut logits = std::mem::take(&mut self.store.next_logits);
        ids.clear();
        logits.clear();
        self.each_block(floor, |b, block| {
            for j in choose(b, block).filter(|&j| block[j] >= self.floor) {
                ids.push(self.id(b * BLOCK + j));
                logits.push(block[j]);
            }
        });
        self.fill_list(&logits);
        self.store.next_ids = std::mem::replace(&mut self.store.ids, ids);
        self.store.next_logits = logits;
    }

    /// Makes the row a list of these logits. The caller must set the matching ids.
    fn fill_list(&mut self, logits: &[f32]) {
        (self.n_blocks, self.is_list, self.floor) = (logits.len().div_ceil(BLOCK), true, f32::MIN);
        for (b, run) in logits.chunks(BLOCK).enumerate() {
            let (head, tail) = self.store.copies[b].0.split_at_mut(run.len());
            head.copy_from_slice(run);
            tail.fill(DEAD);
            self.store.is_copied[b] = true;
            self.rescan(b);
        }
        self.store.maxima[self.n_blocks..][..MAX_LANES].fill(DEAD);
    }

    /// Kills the tokens whose bit in `allowed` is clear.
    pub(super) fn mask(&mut self, allowed: &[u32]) {
        if self.is_list {
            for b in 0..self.n_blocks {
                let ids = self.store.ids[b * BLOCK..].iter().take(BLOCK);
                let kept = Bitmap::from_offsets(
                    ids.enumerate().filter(|(_, id)| allows(allowed, **id)).map(|(j, _)| j),
                );
                if self.store.maxima[b] >= self.floor {
                    self.store.maxima[b] = block::filter(self.isa, None, kept, &mut self.store.copies[b].0);
                }
            }
            return;
        }
        let n_allowed = vectorize!(self.isa, |_| {
            let mut n = 0;
            for word in allowed {
                n += word.count_ones();
            }
            n as usize
        });
        if n_allowed <= LIST_MAX {
            self.narrow(DEAD, |b, _| Bitmap::of_mask(allowed, b));
        } else {
            self.retain(DEAD, |b, _| Bitmap::of_mask(allowed, b));
        }
    }

    /// Writes the row to `out` by token id, after applying `convert` to each live block. Other tokens get the value
    /// `dead`.
    pub(super) fn export(&self, out: &mut [f32], dead: f32, mut convert: impl FnMut(&mut Block)) {
        out.fill(dead);
        self.each_block(DEAD, |b, block| {
            let mut block = *block;
            convert(&mut block);
            if let Some(ids) = self.list() {
                for (&id, value) in ids[b * BLOCK..].iter().zip(block) {
                    out[id as usize] = value;
                }
            } else {
                let n = BLOCK.min(out.len() - b * BLOCK);
                out[b * BLOCK..][..n].copy_from_slice(&block[..n]);
            }
        });
    }
}

/// See [`KernelRow::blocks`].
pub(super) struct Blocks<'r, S> {
    row: &'r KernelRow<'r>,
    simd: S,
    floor: f32,
    next: usize,
}

impl<'r, S: Lanes> Iterator for Blocks<'r, S> {
    type Item = (usize, &'r Block);

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        let b = self.row.next_block(self.simd, self.next, self.floor)?;
        self.next = b + 1;
        Some((b, self.row.block(b)))
    }
}
