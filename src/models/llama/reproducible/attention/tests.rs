//! The rewritten node beside ggml's own, and the mixer beside a sum in double precision.

use std::ptr;

use super::super::Rewriter;
use super::*;
use crate::graph::Executor;
use crate::lower::cpu::simd::Isa;
use crate::program::noise::Key;

/// Values from -1 to 1.
fn random(stream: u32, len: usize) -> Vec<f32> {
    (0..len).map(|at| 2.0 * Key::new(0, stream, at, 0).uniform() as f32 - 1.0).collect()
}

/// A cache of F32 values: the width of a cell, and the values of all cells.
struct Floats(usize, Vec<f32>);

impl Cache for Floats {
    fn width(&self) -> usize {
        self.0
    }

    fn decode(&self, cells: &[usize], rows: slice::ChunksExactMut<'_, f32>) {
        cells
            .iter()
            .zip(rows)
            .for_each(|(cell, row)| row[..self.0].copy_from_slice(&self.1[cell * self.0..][..self.0]));
    }
}

fn mix(
    isa: Isa,
    query: &[f32],
    keys: &Floats,
    values: &Floats,
    cells: impl Iterator<Item = usize>,
) -> Vec<f32> {
    let (mut mixer, mut out) = (Mixer::new(), vec![0.0; values.0]);
    mixer.isa = isa;
    mixer.set_cells(cells.map(|cell| (cell, 0.0)));
    let query = Query { values: query, slope: 1.0, sink: f32::NEG_INFINITY, out: &mut out };
    mixer.mix(Scoring { scale: 1.0, cap: 0.0 }, keys, values, &mut [query]);
    out
}

#[test]
fn a_mix_is_accurate_and_the_same_in_any_order() {
    // Flat attention over values of one sign is the case that could overflow.
    for (n_cells, sharpness) in [(1, 1.0), (33, 4.0), (1_000, 1.0), (20_011, 0.0), (20_011, 2.0)] {
        let query: Vec<_> = random(0, 20).iter().map(|x| x * sharpness).collect();
        let scale = |column: usize| 10f32.powi(column as i32 % 9 - 4);
        let value = |(at, x): (usize, &f32)| (1.5 + x / 2.0) * scale(at % 70);
        let keys = Floats(20, random(1, n_cells * 20));
        let values = Floats(70, random(2, n_cells * 70).iter().enumerate().map(value).collect());
        let weight = |key: &[f32]| key.iter().zip(&query).map(|(k, q)| f64::from(k * q)).sum::<f64>().exp();
        let weights: Vec<_> = keys.1.chunks(20).map(weight).collect();
        // Each term is rounded to a step, which is at most 2⁻²⁰ of any of these values. Such errors add up as a root.
        let tolerance = (2.0 + (n_cells as f64).sqrt()) * 2f64.powi(-20);
        for isa in Isa::available() {
            let out = mix(isa, &query, &keys, &values, 0..n_cells);
            assert_eq!(out, mix(isa, &query, &keys, &values, (0..n_cells).map(|i| (i * 7 + 3) % n_cells)));
            for (column, &out) in out.iter().enumerate() {
                let terms =
                    weights.iter().zip(values.1.chunks(70)).map(|(w, row)| w * f64::from(row[column]));
                let exact = terms.sum::<f64>() / weights.iter().sum::<f64>();
                assert!(
                    (f64::from(out) / exact - 1.0).abs() < tolerance,
                    "{isa:?}, {n_cells} cells: {out} for {exact}"
                );
            }
        }
    }
}

#[test]
fn what_is_not_finite_shows_in_the_mix() {
    for (isa, bad) in Isa::available().flat_map(|isa| [f32::NAN, f32::INFINITY].map(|bad| (isa, bad))) {
        let (good, bad) = (Floats(1, vec![1.0; 3]), Floats(1, vec![1.0, bad, 1.0]));
        assert_eq!(mix(isa, &[1.0], &good, &good, 0..3), [1.0]);
        assert!(!mix(isa, &[1.0], &bad, &good, 0..3)[0].is_finite());
        assert!(!mix(isa, &[1.0], &good, &bad, 0..3)[0].is_finite());
    }
}

#[test]
fn the_node_agrees_with_ggml() {
    use sys::*;
    const N_CELLS: usize = 75;
    let cases = [
        (GGML_TYPE_F16, [64, 64], [0.0, 0.0], false),
        (GGML_TYPE_F16, [100, 36], [8.0, 0.0], true),
        (GGML_TYPE_BF16, [48, 80], [0.0, 1.5], true),
        (GGML_TYPE_Q8_0, [96, 32], [8.0, 1.5], false),
    ];
    let (rewriter, mut executor) = (Rewriter::new(1).unwrap(), Executor::alone().unwrap());
    for (cache_type, [key_width, value_width], [max_bias, cap], has_sinks) in cases {
        // SAFETY: the context has room, each tensor gets as many values as it has, and ggml checks the shapes.
        let [theirs, ours] = unsafe {
            let context = ggml_init(ggml_init_params {
                mem_size: 1 << 22,
                mem_buffer: ptr::null_mut(),
                no_alloc: false,
            });
            let tensor = |element, shape: [usize; 4], values: &dyn Fn(usize) -> Vec<f32>| {
                let tensor = ggml_new_tensor(context, element, 4, shape.map(|n| n as i64).as_ptr());
                let (values, n_rows) = (values(shape.iter().product()), ggml_nrows(tensor));
                ggml_quantize_chunk(
                    element,
                    values.as_ptr(),
                    (*tensor).data,
                    0,
                    n_rows,
                    shape[0] as i64,
                    ptr::null(),
                );
                tensor
            };
            let hide = |x: f32| if x > 0.0 { f32::NEG_INFINITY } else { (4.0 * x).round() };
            let q = tensor(GGML_TYPE_F32, [key_width, 5, 6, 2], &|n| random(0, n));
            let k = tensor(cache_type, [key_width, N_CELLS, 2, 2], &|n| random(1, n));
            let v = tensor(cache_type, [value_width, N_CELLS, 2, 2], &|n| random(2, n));
            let mask =
                tensor(GGML_TYPE_F16, [N_CELLS, 5, 1, 2], &|n| random(3, n).into_iter().map(hide).collect());
            let results = [false, true].map(|is_rewritten| {
                let node = ggml_flash_attn_ext(context, q, k, v, mask, 0.4, max_bias, cap);
                if has_sinks {
                    ggml_flash_attn_ext_add_sinks(
                        node,
                        tensor(GGML_TYPE_F32, [6, 1, 1, 1], &|n| random(4, n)),
                    );
                }
                if is_rewritten {
                    rewriter.rewrite(&[node]).unwrap();
                }
                executor.run([node].into_iter()).unwrap();
                slice::from_raw_parts((*node).data.cast::<f32>(), ggml_nelements(node) as usize).to_vec()
            });
            ggml_free(context);
            results
        };
        rewriter.take_error().unwrap();
        // ggml rounds the queries to the keys' type, and sums F16 values in F16.
        assert!(
            ours != theirs && ours.iter().zip(&theirs).all(|(a, b)| (a - b).abs() < 5e-3),
            "type {cache_type}"
        );
    }
}
