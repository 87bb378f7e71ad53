//! Which cell of the KV cache holds which token.

use ggml_sampler::{Error, Result, Step};

/// Attention looks at a multiple of this many cells, so that consecutive steps share a graph.
const PADDING: usize = 256;

/// One pool of cells for all sequences. A fork, or a token of several sequences, shares its cells.
pub struct Cells {
    /// For each sequence, the cell of each position.
    sequences: Vec<Vec<usize>>,
    /// For each cell, the number of sequences that hold it.
    users: Vec<usize>,
}

/// Where a step's tokens go, and what they see.
pub struct Placement {
    pub cells: Vec<f32>,
    /// `[extent, n_tokens]`.
    pub mask: Vec<f32>,
    pub extent: usize,
}

impl Cells {
    pub fn new(n_cells: usize, n_seq_max: usize) -> Self {
        Self { sequences: vec![Vec::new(); n_seq_max], users: vec![0; n_cells] }
    }

    /// Gives each token the lowest free cell.
    pub fn place(&mut self, step: &Step<'_>) -> Result<Placement> {
        let free = (0..self.users.len()).filter(|&cell| self.users[cell] == 0);
        let free: Vec<_> = free.take(step.n_tokens()).collect();
        let &last = free.get(step.n_tokens() - 1).ok_or(Error::CacheFull)?;
        let last = self.users.iter().rposition(|&n| n > 0).map_or(last, |used| used.max(last));
        let extent = (last + 1).next_multiple_of(PADDING).min(self.users.len());

        let mut mask = vec![f32::NEG_INFINITY; extent * free.len()];
        for ((token, &cell), row) in step.tokens().zip(&free).zip(mask.chunks_mut(extent)) {
            self.users[cell] = token.seqs.len();
            token.seqs.iter().for_each(|&seq| self.sequences[seq].push(cell));
            // A token sees its sequence as it is now, which is causal in a tree too.
            self.sequences[token.seqs[0]].iter().for_each(|&seen| row[seen] = 0.0);
        }
        Ok(Placement { cells: free.iter().map(|&cell| cell as f32).collect(), mask, extent })
    }

    pub fn truncate(&mut self, seq: usize, len: usize) {
        let len = len.min(self.sequences[seq].len());
        self.sequences[seq].drain(len..).for_each(|cell| self.users[cell] -= 1);
    }

    pub fn fork(&mut self, from: usize, to: usize) {
        self.sequences[to] = self.sequences[from].clone();
        self.sequences[to].iter().for_each(|&cell| self.users[cell] += 1);
    }
}
