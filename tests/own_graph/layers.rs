//! Each layer against its formula, and the arguments that it refuses.

use ggml_sampler::graph::{Graph, KvCache, Rope, RopePairs, Tensor, Weights};
use ggml_sampler::{Device, Error};

use crate::support::{distance, evaluate, named_device, random};

fn weights(device: &Device, width: usize, values: &[f32]) -> Weights {
    Weights::new(device, "weights", width, values).unwrap()
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

#[track_caller]
fn check(
    x: &[f32],
    width: usize,
    expected: &[f32],
    layer: impl for<'g> Fn(Tensor<'g>) -> Tensor<'g> + Send + 'static,
) {
    let x = weights(&named_device(), width, x);
    let values = evaluate(&named_device(), expected.len(), move |graph| layer(graph.constant(&x))).unwrap();
    assert!(distance(&values, expected) < 2e-3, "{values:?}, not {expected:?}");
}

#[test]
fn small_layers_on_the_named_device_or_the_cpu() {
    let matrix = weights(&named_device(), 2, &[1.0, 0.0, 1.0, 1.0, 0.0, -1.0]);
    check(&[1.0, 2.0, 3.0, 4.0], 2, &[1.0, 3.0, -2.0, 3.0, 7.0, -4.0], move |x| x.linear(&matrix));
    check(&[1.0, 7.0, 0.0, 0.0], 2, &[0.2, 1.4, 0.0, 0.0], |x| x.rms_norm(1e-6));
    check(&[1.0, 7.0], 2, &[-0.6, 0.6], |x| x.layer_norm(16.0));
    check(&[-1.0, 0.0, 1.0], 3, &[-0.2689, 0.0, 0.7311], |x| x.silu());
    check(&[-1.0, 0.0, 1.0], 3, &[-0.1588, 0.0, 0.8412], |x| x.gelu());
    check(&[-1.0, 0.0, 1.0], 3, &[-0.2689, 0.0, 2.1932], |x| x.swiglu(x + 2.0));
}

#[test]
fn rope_on_the_named_device_or_the_cpu() {
    let x = random(6 * 2 * 3, 1);
    for (pairs, places) in [(RopePairs::Adjacent, [(0, 1), (2, 3)]), (RopePairs::Halves, [(0, 2), (1, 3)])] {
        let mut expected = x.clone();
        for (head, values) in expected.chunks_mut(6).enumerate() {
            for ((a, b), frequency) in places.into_iter().zip([1.0, 0.1 / 4.0]) {
                let (sin, cos) = (0.5 * (head / 2 * 5) as f32 * frequency).sin_cos();
                (values[a], values[b]) =
                    (values[a] * cos - values[b] * sin, values[a] * sin + values[b] * cos);
            }
        }
        let rope =
            Rope::new(pairs, 4, 100.0).scale(0.5).divisors(Some(weights(&named_device(), 2, &[1.0, 4.0])));
        check(&x, 6, &expected, move |x| {
            x.reshape([6, 2, 3]).rope((x.graph().arange(3) * 5.0).to_index(11), &rope)
        });
    }
}

/// The CPU has one path for a token over a long cache, one for many tokens, and one for the rest.
#[test]
fn attention_on_the_named_device_or_the_cpu() {
    const HEAD: usize = 64;
    let device = named_device();
    for (n_tokens, extent) in [(1, 1), (3, 7), (1, 515), (70, 101)] {
        let (keys, values) = (random(HEAD * 2 * extent, 1), random(HEAD * 2 * extent, 2));
        let queries = random(HEAD * 4 * n_tokens, 3);
        let visible = |i: usize| (i % extent + i / extent) % 3 != 1;
        let mask: Vec<_> =
            (0..extent * n_tokens).map(|i| if visible(i) { 0.0 } else { f32::NEG_INFINITY }).collect();

        let mut expected = vec![0.0; queries.len()];
        for (i, (query, out)) in queries.chunks(HEAD).zip(expected.chunks_mut(HEAD)).enumerate() {
            // Token `t` is stored in cell `extent - 1 - t`.
            let at = |cell: usize| ((extent - 1 - cell) * 2 + i % 4 / 2) * HEAD;
            let score = |cell| (0.5 * dot(query, &keys[at(cell)..]) + mask[i / 4 * extent + cell]).exp();
            let total: f32 = (0..extent).map(score).sum();
            for cell in 0..extent {
                let share = score(cell) / total;
                out.iter_mut().zip(&values[at(cell)..]).for_each(|(out, value)| *out += share * value);
            }
        }

        let cache = KvCache::new(&device, "cache", [HEAD, 2, extent + 5]).unwrap();
        let [keys, values, queries] = [keys, values, queries].map(|values| weights(&device, HEAD, &values));
        let mask = weights(&device, extent, &mask);
        let attended = evaluate(&device, expected.len(), move |graph| {
            let [keys, values] = [&keys, &values].map(|rows| graph.constant(rows).reshape([HEAD, 2, extent]));
            cache.store(((extent - 1) as f32 - graph.arange(extent)).to_index(extent), keys, values);
            let queries = graph.constant(&queries).reshape([HEAD, 4, n_tokens]);
            cache.attend(queries, graph.constant(&mask).to_mask(), 0.5)
        });
        let distance = distance(&attended.unwrap(), &expected);
        assert!(distance < 0.01, "{n_tokens} tokens over {extent} cells: {distance}");
    }
}

#[track_caller]
fn assert_refused(op: &str, build: impl for<'g> Fn(&'g Graph) -> Tensor<'g> + Send + 'static) {
    match evaluate(&Device::cpu(), 4096, build) {
        Err(Error::Graph(text)) => assert!(text.starts_with(op), "{text}"),
        other => panic!("{other:?}"),
    }
}

fn block<const N: usize>(graph: &Graph, shape: [usize; N]) -> Tensor<'_> {
    graph.arange(1).repeat(shape)
}

#[test]
fn bad_arguments_never_reach_ggml() {
    let cpu = Device::cpu();
    let matrix = weights(&cpu, 3, &[0.0; 6]);
    assert_refused("linear", move |graph| graph.arange(2).linear(&matrix));
    assert_refused("swiglu", |graph| block(graph, [2, 2]).swiglu(graph.arange(2)));
    for epsilon in [0.0, -1.0, f32::NAN] {
        assert_refused("rms_norm", move |graph| graph.arange(2).rms_norm(epsilon));
        assert_refused("layer_norm", move |graph| graph.arange(2).layer_norm(epsilon));
    }

    let rope = |n_dims, base| Rope::new(RopePairs::Adjacent, n_dims, base);
    for (rope, n_positions) in [
        (rope(4, 10.0), 2),
        (rope(0, 10.0), 3),
        (rope(3, 10.0), 3),
        (rope(6, 10.0), 3),
        (rope(4, f32::NAN), 3),
        (rope(4, 10.0).scale(0.0), 3),
        (rope(4, 10.0).divisors(Some(weights(&cpu, 1, &[1.0]))), 3),
    ] {
        assert_refused("rope", move |graph| {
            block(graph, [4, 2, 3]).rope(graph.arange(n_positions).to_index(3), &rope)
        });
    }

    assert_refused("rope", move |graph| {
        block(graph, [3, 2, 1]).rope(graph.arange(1).to_index(1), &rope(2, 10.0))
    });
    assert_refused("[1073741824, 1073741824] is not a shape", |graph| {
        let wide = graph.arange(1).repeat([1 << 30]);
        wide.select_rows(wide.to_index(1))
    });
    assert_refused("[1073741824, 2] is not a shape", |graph| {
        (0..61).fold(block(graph, [2, 2]), |x, _| x.concat(x))
    });

    let cache = || KvCache::new(&cpu, "cache", [4, 2, 8]).unwrap();
    for (shape, bound) in [([4, 2, 3], 9), ([4, 2, 2], 8), ([2, 4, 3], 8)] {
        let cache = cache();
        assert_refused("store", move |graph| {
            cache.store(graph.arange(3).to_index(bound), block(graph, [4, 2, 3]), block(graph, shape));
            graph.arange(1)
        });
    }
    for (queries, mask, scale) in [
        ([4, 3, 1], [8, 1], 1.0),
        ([4, 0, 1], [8, 1], 1.0),
        ([2, 2, 1], [8, 1], 1.0),
        ([4, 2, 2], [8, 1], 1.0),
        ([4, 2, 1], [9, 1], 1.0),
        ([4, 2, 1], [8, 1], f32::INFINITY),
    ] {
        let cache = cache();
        assert_refused("attend", move |graph| {
            cache.attend(block(graph, queries), block(graph, mask).to_mask(), scale)
        });
    }
    for shape in [[0, 2, 8], [4, 0, 8], [4, 2, 0], [usize::MAX; 3], [1 << 24; 3]] {
        assert!(matches!(KvCache::new(&cpu, "cache", shape), Err(Error::Invalid { .. })));
    }
}

#[test]
fn every_layer_takes_no_rows() {
    let cpu = Device::cpu();
    let (cache, matrix) = (KvCache::new(&cpu, "cache", [4, 1, 8]).unwrap(), weights(&cpu, 4, &[1.0; 16]));
    let result = evaluate(&cpu, 1, move |graph| {
        let none = block(graph, [1, 0]).to_index(8);
        let x = graph
            .lookup(&matrix, block(graph, [1, 0]).to_index(4))
            .rms_norm(1.0)
            .layer_norm(1.0)
            .linear(&matrix);
        let x =
            x.swiglu(x.silu().gelu()).reshape([4, 1, 0]).rope(none, &Rope::new(RopePairs::Halves, 4, 10.0));
        cache.store(none, x, x);
        cache.attend(x, block(graph, [8, 0]).to_mask(), 1.0)
    });
    assert_eq!(result.unwrap(), [0.0]);
}
