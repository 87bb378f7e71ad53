//! How often greedy decoding completes a word that the prompt ends in, and what healing costs.

use std::ops::Range;

use ggml_sampler::generate::{Generator, Request};
use ggml_sampler::{Chain, Context, Layout};
use testkit::{Quant, Size, uniform};

use crate::Result;
use crate::workload::*;

/// Of each kind of text.
const N_LINES: usize = 100;
/// The bytes before a cut that the prompt holds, at least.
const N_BEFORE: usize = 600;

/// The runs of two or more ASCII letters.
fn words(text: &str) -> Vec<Range<usize>> {
    let runs = text.as_bytes().chunk_by(|a, b| a.is_ascii_alphabetic() == b.is_ascii_alphabetic());
    let spans = runs.scan(0, |end, run| Some(std::mem::replace(end, *end + run.len())..*end));
    spans.filter(|span| span.len() > 1 && text.as_bytes()[span.start].is_ascii_alphabetic()).collect()
}

/// Prompts that end inside a word, each with the rest of that word. The lines are evenly spaced, and each place between
/// two letters of a line is as likely as any other.
fn cases(files: &[String]) -> Vec<(&str, &str)> {
    let mut lines = Vec::new();
    for file in files {
        let starts =
            [0].into_iter().chain(file.match_indices('\n').map(|(at, _)| at + 1)).collect::<Vec<_>>();
        for line in starts.windows(2).filter(|line| !words(&file[line[0]..line[1]]).is_empty()) {
            let from = starts.iter().rfind(|&&start| start + N_BEFORE <= line[0]);
            lines.extend(from.map(|&from| (&file[from..line[1]], line[0] - from)));
        }
    }
    let mut state = 1;
    let cut = |i: usize| {
        let (text, line) = lines[i * lines.len() / N_LINES];
        let places = words(&text[line..])
            .into_iter()
            .flat_map(|word| (word.start + 1..word.end).map(move |at| at..word.end));
        let places: Vec<_> = places.collect();
        let rest = &places[(uniform(&mut state) * places.len() as f32) as usize];
        (&text[..line + rest.start], &text[line..][rest.clone()])
    };
    (0..N_LINES).map(cut).collect()
}

pub fn run() -> Result {
    let (model, chain) = (load(Size::M135, Quant::Q8_0)?, Chain::new().greedy());
    let params = params().n_sampling_outputs_max(4);
    let mut generator = Generator::new(Context::new(&model, Layout::from(&chain).healing(), params)?);
    println!(
        "| Text | Lines | Completed | With healing | Further passes, mean | Most |\n|---|--:|--:|--:|--:|--:|"
    );
    for kind in [Corpus::Code, Corpus::Prose] {
        let (files, mut n_right, mut extra) = (corpus(kind)?, [0; 2], Vec::new());
        for (prompt, rest) in cases(&files) {
            for heal in [false, true] {
                let request = Request::new(model.tokenize(prompt)?, chain.clone()).heal(heal).max_tokens(8);
                let done = generator.complete(request)?.remove(0);
                let after = done.text.strip_prefix(rest);
                n_right[usize::from(heal)] += usize::from(
                    after.is_some_and(|after| !after.starts_with(|c: char| c.is_ascii_alphabetic())),
                );
                extra.extend(heal.then(|| done.finish.stats.forward_passes - done.tokens.len()));
            }
        }
        let (mean, most) =
            (extra.iter().sum::<usize>() as f64 / N_LINES as f64, extra.iter().max().unwrap_or(&0));
        println!("| {kind:?} | {N_LINES} | {} | {} | {mean:.1} | {most} |", n_right[0], n_right[1]);
    }
    Ok(())
}
