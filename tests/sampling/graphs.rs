//! The structure of the graphs.

use ggml_sampler::graph::DumpFormat;
use ggml_sampler::samplers::TopP;
use ggml_sampler::*;
use testkit::compare::chains;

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
        insta::assert_snapshot!(format!("device_{name}"), dump(&chain, Form::Device, 4));
        if ["greedy", "temperature", "top_p", "everything"].contains(&name) {
            insta::assert_snapshot!(format!("shortlist_{name}"), dump(&chain, Form::Shortlist, 4));
        }
    }
    insta::assert_snapshot!("cpu", on_cpu);
}

#[test]
fn the_reported_count_is_the_count_built_for_any_rows() {
    for ((name, chain), form) in chains()
        .iter()
        .flat_map(|chain| [Form::Kernel, Form::Device, Form::Shortlist].map(|form| (chain, form)))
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
    assert_eq!(dump(&chain(1, 0.1, 0.0, 1), Form::Device, 4), dump(&chain(0, 1.0, 1.0, 2), Form::Device, 4));
    let n_nodes = |p| TopP(p).n_nodes(&Device::cpu(), &params(Form::Device, 4)).unwrap();
    assert_eq!(n_nodes(0.5), n_nodes(1.0));
}

#[test]
fn stock_ops_avoid_what_some_backend_gets_wrong() {
    for (name, chain) in chains() {
        for line in [Form::Device, Form::Shortlist].map(|form| dump(&chain, form, 4)).concat().lines() {
            assert!(!line.contains("SOFT_MAX") && !line.contains("CUSTOM"), "{name}: {line}");
            assert!(!(line.contains("GET_ROWS") && line.contains("[1, 49152")), "{name}: {line}");
        }
    }
}

fn layout_of(name: &str) -> Layout {
    match chains().iter().find(|(own, _)| *own == name) {
        Some((_, chain)) => chain.into(),
        None => Order::LlamaCpp.layout(&Capacities::default()),
    }
}

#[test]
fn launches_and_wide_passes_stay_within_their_budgets() {
    for (name, form, launches, wide_passes) in [
        ("greedy", Form::Device, 34, 8),
        ("default_narrow", Form::Device, 115, 8),
        ("default", Form::Shortlist, 18, 5),
        ("server", Form::Shortlist, 42, 16),
    ] {
        let (layout, mut counts) = (layout_of(name), String::new());
        for (n_vocab, n_rows) in [(151_936, 1), (151_936, 32), (262_144, 1), (262_144, 32)] {
            let params = HeadParams::new(n_vocab, n_rows).n_ctx(4096).form(form);
            // Inside llama.cpp, rows of logits find their inputs by an index.
            for (how, params) in [("in order", params.clone()), ("indexed", params.indexed())] {
                let Cost { n_launches, n_wide_passes, .. } = layout.cost(&Device::cpu(), &params).unwrap();
                counts +=
                    &format!("{n_rows} of {n_vocab}, {how}: {n_launches} launches, {n_wide_passes} wide\n");
                assert!(n_launches <= launches && n_wide_passes <= wide_passes, "{name}: {counts}");
            }
        }
        let params = HeadParams::new(151_936, 32).n_ctx(4096).form(form);
        let nodes = layout.dump(&Device::cpu(), &params, DumpFormat::Text).unwrap();
        insta::assert_snapshot!(format!("budget_{form}_{name}"), counts + &nodes);
    }
}

#[test]
fn narrow_and_greedy_layouts_never_search_or_sum_a_whole_vocabulary() {
    let mut capacities = Capacities::default();
    capacities.max_top_k = Some(64);
    let servers = [Order::LlamaCpp, Order::Vllm, Order::Transformers].map(|order| order.layout(&capacities));
    let greedy = Chain::new().bitmask().greedy().readback(Readback::default().top(Ranking::Raw, 20));
    for layout in
        ["greedy", "default_penalties"].map(layout_of).into_iter().chain(servers).chain([(&greedy).into()])
    {
        let nodes =
            layout.dump(&Device::cpu(), &params(Form::Device, 4).n_ctx(4096), DumpFormat::Text).unwrap();
        let nodes: Vec<_> = nodes.lines().collect();
        let number_after =
            |line: &str, mark| line.split(mark).nth(1)?.split([',', ')']).next()?.parse::<usize>().ok();
        let mut n_searches = 0;
        for line in nodes
            .iter()
            .filter(|line| ["TOP_K", "ARGSORT", "ARGMAX", "SUM_ROWS"].iter().any(|op| line.contains(op)))
        {
            let source = nodes[number_after(line, "(%").unwrap()];
            assert!(number_after(source, ") [").unwrap() <= 1024, "{line} of {source}");
            n_searches += 1;
        }
        assert!(n_searches > 0);
    }
}

/// The table in `docs/forms.md`.
#[test]
fn the_documented_costs_are_current() {
    let (n_vocab, mut table) = (151_936, String::new());
    for name in chains().iter().map(|(name, _)| *name).chain(["server"]) {
        table += &format!("| `{name}` |");
        for form in [Form::Device, Form::Shortlist] {
            let params = HeadParams::new(n_vocab, 8).n_ctx(4096).form(form);
            let cost = layout_of(name).cost(&Device::cpu(), &params).unwrap();
            let rows = cost.device_bytes as f64 / (8 * 4 * n_vocab) as f64;

            let mut ctx = crate::scripted(layout_of(name), n_vocab, ContextParams::default().form(form));
            let chain =
                chains().into_iter().find(|(own, _)| *own == name).map_or(Chain::new().dist(0), |own| own.1);
            decode_sample(&mut ctx, Batch::new().push(0, 1), &chain).unwrap();
            let Stats { bytes_written, bytes_read, whole_rows, .. } = ctx.stats();
            let bytes_read = bytes_read - whole_rows * 4 * n_vocab;
            table += &format!(
                " {} | {} | {bytes_written} | {bytes_read} | {rows:.1} |",
                cost.n_launches, cost.n_wide_passes
            );
        }
        table += "\n";
    }
    assert!(include_str!("../../docs/forms.md").contains(&table), "docs/forms.md should have:\n{table}");
}
