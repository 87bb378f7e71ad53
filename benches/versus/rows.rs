//! Logits recorded from a real model, and widened to other vocabularies.

use crate::cases::Shape;

/// How many rows are recorded. Every batch size divides it.
pub const N_ROWS: usize = 32;

pub struct Recording {
    /// The generated text, which every sequence starts with as its history.
    pub tokens: Vec<u32>,
    pub rows: Vec<Vec<f32>>,
}

impl Recording {
    /// Every row at a width of `vocab`, back to back.
    pub fn widened(&self, vocab: usize, shape: Shape) -> Vec<f32> {
        let mut random = Random(1);
        self.rows.iter().flat_map(|row| reshape(widen(row, vocab, &mut random), shape, &mut random)).collect()
    }
}

/// Adds tokens drawn from the row's own tail, which is all but its best 1%.
fn widen(row: &[f32], vocab: usize, random: &mut Random) -> Vec<f32> {
    let mut tail = row.to_vec();
    tail.sort_by(f32::total_cmp);
    tail.truncate(row.len() * 99 / 100);
    let extra = std::iter::repeat_with(|| {
        // Interpolating avoids the ties that copies would add.
        let rank = random.uniform() * (tail.len() - 1) as f64;
        let (low, high) = (tail[rank as usize], tail[rank as usize + 1]);
        low + (high - low) * rank.fract() as f32
    });
    row.iter().copied().chain(extra).take(vocab).collect()
}

fn reshape(mut row: Vec<f32>, shape: Shape, random: &mut Random) -> Vec<f32> {
    match shape {
        Shape::Recorded => {}
        Shape::Flat => row.iter_mut().for_each(|logit| *logit /= 2.0),
        Shape::Sorted => row.sort_by(f32::total_cmp),
        Shape::Masked => {
            row.iter_mut().filter(|_| random.uniform() >= 0.01).for_each(|logit| *logit = f32::NEG_INFINITY)
        }
    }
    row
}

struct Random(u64);

impl Random {
    fn uniform(&mut self) -> f64 {
        self.0 = self.0.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
        (self.0 >> 11) as f64 / (1u64 << 53) as f64
    }
}
