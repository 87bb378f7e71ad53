//! Tests the bounds against exact products, on weights and hidden states that are made to be hard for them.

use super::sketch::Sketch;
use super::{Queries, SIGMAS};
use crate::error::Unscreened;
use crate::graph::{Threads, Transform};
use crate::lower::cpu::simd::Isa;
use crate::program::noise::Key;

const PLAIN: Transform = Transform { scale: 1.0, cap: None };
/// Enough rows for more than two chunks, with a partial last panel.
const N_ROWS: usize = 2_100;

fn normal(seed: u64, n: usize) -> Vec<f32> {
    let uniform = |at, purpose| Key::new(seed, 0, at, purpose).uniform();
    let value =
        |at| (-2.0 * (1.0 - uniform(at, 0)).ln()).sqrt() * (std::f64::consts::TAU * uniform(at, 1)).cos();
    (0..n).map(|at| value(at) as f32).collect()
}

struct Weights {
    width: usize,
    values: Vec<f32>,
}

impl Weights {
    /// Rows of many lengths around a large mean, with one huge column. Some rows have one non-zero value, and some
    /// none.
    fn hard(width: usize) -> Self {
        let (mut values, mean) = (normal(1, width * N_ROWS), normal(2, width));
        for (id, row) in values.chunks_mut(width).enumerate() {
            row[3] *= 20.0;
            row.iter_mut()
                .zip(&mean)
                .for_each(|(x, mean)| *x = *x * (1 + id % 9) as f32 * 0.01 + 0.05 * mean);
            if id % 10 < 2 {
                row.fill(0.0);
                row[id % width] = (id % 10) as f32;
            }
        }
        Self { width, values }
    }

    fn row(&self, id: usize) -> &[f32] {
        &self.values[id * self.width..][..self.width]
    }

    fn sketch(&self, isa: Isa) -> Result<Sketch, Unscreened> {
        Sketch::with_isa(isa, &mut Threads::new(2, false)?, [self.width, N_ROWS], &|rows, out| {
            out.copy_from_slice(&self.values[rows.start * self.width..rows.end * self.width]);
            Ok(())
        })
    }

    /// Each state's errors, in deviations, after checking that every bound holds.
    fn errors(&self, sketch: &Sketch, transform: Transform, states: &[Vec<f32>]) -> Vec<Vec<f32>> {
        let queries = Queries::new(sketch, transform, &states.concat()).unwrap();
        let mut bounds = vec![vec![0.0; sketch.chunk_tokens(sketch.n_chunks() - 1).end]; states.len()];
        for chunk in 0..sketch.n_chunks() {
            let mut parts: Vec<_> =
                bounds.iter_mut().map(|row| &mut row[sketch.chunk_tokens(chunk)]).collect();
            queries.scan(chunk, &[], &mut parts);
        }
        let error = |index: usize, id: usize| {
            let product: f64 = self.row(id).iter().zip(&states[index]).map(|(&w, &h)| f64::from(w * h)).sum();
            let scaled = product as f32 * transform.scale;
            let (logit, bound) = (transform.cap.map_or(scaled, |cap| cap * scaled.tanh()), bounds[index][id]);
            assert!(logit <= bound, "state {index}, row {id}: {logit} is above {bound}");
            sketch.error(transform, queries.length(index), id as u32, bound, logit)
        };
        (0..states.len()).map(|index| (0..N_ROWS).filter_map(|id| error(index, id)).collect()).collect()
    }
}

fn moment(values: &[f32], power: i32) -> f32 {
    values.iter().map(|x| x.powi(power)).sum::<f32>() / values.len() as f32
}

#[test]
fn no_hidden_state_makes_the_errors_larger_than_stated() {
    for width in [64, 100, 576, 960] {
        let weights = Weights::hard(width);
        let spike =
            |at: usize, height: f32| (0..width).map(|j| if j == at { height } else { 1e-3 }).collect();
        let scaled = |state: &[f32], factor: f32| state.iter().map(|x| x * factor).collect();
        let states: [Vec<f32>; _] = [
            normal(3, width),
            spike(3, 1e4),
            spike(width - 1, -1e4),
            vec![1.0; width],
            weights.row(5).to_vec(),
            weights.row(11).to_vec(),
            scaled(weights.row(77), -1e9),
            scaled(&normal(2, width), 1e-9),
        ];
        for isa in Isa::available() {
            for (index, errors) in
                weights.errors(&weights.sketch(isa).unwrap(), PLAIN, &states).iter().enumerate()
            {
                let (variance, largest) = (moment(errors, 2), errors.iter().fold(0.0, |a, x| x.abs().max(a)));
                assert!(
                    variance < 1.25 && largest < 5.0,
                    "{isa:?}, {width}, state {index}: {variance}, {largest}"
                );
            }
        }
    }
}

/// Loose bounds would be right, but would leave the screen with nothing to save.
#[test]
fn errors_are_normal_and_as_small_as_three_bits_allow() {
    let weights = Weights { width: 576, values: normal(1, 576 * N_ROWS) };
    let sketch = weights.sketch(Isa::widest()).unwrap();
    let states: Vec<_> = (0..16).map(|seed| normal(10 + seed, 576)).collect();
    let errors = weights.errors(&sketch, PLAIN, &states).concat();
    let (mean, variance) = (moment(&errors, 1), moment(&errors, 2));
    assert!(mean.abs() < 0.03 && (0.9..1.0).contains(&variance), "{mean}, {variance}");
    assert!((moment(&errors, 4) / variance.powi(2) - 3.0).abs() < 0.1);
    // A row's values have a deviation of 1.
    let deviation = (0..N_ROWS).map(|id| sketch.deviation(sketch.scale(id))).sum::<f32>() / N_ROWS as f32;
    assert!(deviation < 0.205, "{deviation}");
    assert!(8 * sketch.n_bytes() < 576 * N_ROWS * 31 / 10);
}

#[test]
fn bounds_follow_a_scale_and_a_soft_cap() {
    let weights = Weights::hard(128);
    let sketch = weights.sketch(Isa::widest()).unwrap();
    let states = [1e-3, 1.0, 30.0, 1e6].map(|length| normal(4, 128).iter().map(|x| x * length).collect());
    let plain = weights.errors(&sketch, PLAIN, &states);
    for transform in [Transform { scale: 0.125, cap: None }, Transform { scale: 1.0 / 30.0, cap: Some(30.0) }]
    {
        let errors = weights.errors(&sketch, transform, &states);
        assert!(
            errors[1].len() == N_ROWS && errors[1].iter().zip(&plain[1]).all(|(a, b)| (a - b).abs() < 0.02)
        );
        assert!(errors.concat().iter().all(|error| error.abs() < SIGMAS));
    }
}

#[test]
fn what_cannot_be_bounded_is_declined() {
    let mut weights = Weights::hard(64);
    let sketch = weights.sketch(Isa::widest()).unwrap();
    for value in [0.0, 1e-20, 1e20, f32::INFINITY, f32::NAN] {
        assert!(Queries::new(&sketch, PLAIN, &[value; 64]).is_none(), "{value}");
    }
    // The mean is taken from the first row, but not from row 20.
    for (row, value) in [(0, f32::NAN), (20, f32::NAN), (20, f32::INFINITY), (20, 1e16)] {
        let old = std::mem::replace(&mut weights.values[row * 64], value);
        assert_eq!(weights.sketch(Isa::widest()).err(), Some(Unscreened::Weights), "{value} in row {row}");
        weights.values[row * 64] = old;
    }
}
