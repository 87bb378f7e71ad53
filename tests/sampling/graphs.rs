//! The structure of the graphs.

use ggml_sampler::graph::DumpFormat;
use ggml_sampler::samplers::TopP;
use ggml_sampler::*;

use crate::compare::chains;

fn params(form: Form, n_rows: usize) -> HeadParams {
    HeadParams::new(49_152, n_rows).form(form)
}

fn dump(chain: &Chain, form: Form, n_rows: usize) -> String {
    Layout::from(chain).dump(&Device::cpu(), &params(form, n_rows), DumpFormat::Text).unwrap()
}

#[test]
fn snapshots() {
    let mut on_cpu = String::new();
    for (name, chain) in chains() {
        on_cpu += &format!("{name}:\n{}\n", dump(&chain, Form::Auto, 4));
        insta::assert_snapshot!(format!("portable_{name}"), dump(&chain, Form::Portable, 4));
    }
    insta::assert_snapshot!("cpu", on_cpu);
}

#[test]
fn the_reported_count_is_the_count_built_for_any_rows() {
    for ((name, chain), form) in
        chains().iter().flat_map(|chain| [(chain, Form::Auto), (chain, Form::Portable)])
    {
        let reported = Layout::from(chain).n_nodes(&Device::cpu(), &params(form, 16)).unwrap();
        for n_rows in [1, 16] {
            assert_eq!(dump(chain, form, n_rows).lines().count(), reported, "{name}");
        }
        // A graph with any other nodes would be planned anew.
        let mut ctx = crate::scripted(chain, 49_152, ContextParams::default().form(form).n_seq_max(3));
        for n_outputs in [0, 1, 3] {
            let mut batch = Batch::new();
            (0..n_outputs).fold(batch.prefill(0, &[1]), |batch, seq| batch.push(seq, 1));
            assert_eq!(decode_sample(&mut ctx, &batch, chain).unwrap().len(), n_outputs);
        }
        assert_eq!((ctx.stats().replans, ctx.n_nodes()), (0, reported), "{name}");
        assert_eq!(
            ctx.dump(DumpFormat::Text).unwrap().lines().count(),
            reported + 1,
            "{name}, and a view of the logits"
        );
    }
}

#[test]
fn values_do_not_change_the_graph() {
    let chain = |k, p, t, seed| Chain::new().top_k(k).top_p(p).temperature(t).dist(seed);
    assert_eq!(
        dump(&chain(1, 0.1, 0.0, 1), Form::Portable, 4),
        dump(&chain(0, 1.0, 1.0, 2), Form::Portable, 4)
    );
    let n_nodes = |p| TopP(p).n_nodes(&Device::cpu(), &params(Form::Portable, 4)).unwrap();
    assert_eq!(n_nodes(0.5), n_nodes(1.0));
}

#[test]
fn portable_forms_avoid_what_some_backend_gets_wrong() {
    for (name, chain) in chains() {
        for line in dump(&chain, Form::Portable, 4).lines() {
            assert!(!line.contains("SOFT_MAX") && !line.contains("CUSTOM"), "{name}: {line}");
            assert!(!(line.contains("GET_ROWS") && line.contains("[1, 49152")), "{name}: {line}");
        }
    }
}

/// The table in `docs/backends.md`.
#[test]
fn the_documented_costs_are_current() {
    let (n_vocab, mut table) = (151_936, String::new());
    for (name, chain) in chains() {
        let cost = Layout::from(&chain)
            .cost(&Device::cpu(), &HeadParams::new(n_vocab, 8).form(Form::Portable))
            .unwrap();
        let mut ctx = crate::scripted(&chain, n_vocab, ContextParams::default().form(Form::Portable));
        decode_sample(&mut ctx, Batch::new().push(0, 1), &chain).unwrap();
        let Stats { bytes_written, bytes_read, .. } = ctx.stats();
        let rows = cost.device_bytes as f64 / (8 * 4 * n_vocab) as f64;
        table += &format!(
            "| `{name}` | {} | {} | {bytes_written} | {bytes_read} | {rows:.1} |\n",
            cost.n_nodes, cost.n_wide_passes
        );
    }
    assert!(
        include_str!("../../docs/backends.md").contains(&table),
        "docs/backends.md should have:\n{table}"
    );
}
