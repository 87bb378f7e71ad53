//! Progress bars on standard error, which show only on a terminal.

use std::path::PathBuf;

use ggml_sampler::hub::{Hub, ModelSource, Progress, Repo, Stage};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::{Result, output};

/// A bar that disappears when it is dropped.
pub fn bar(stage: Stage, name: &str) -> ProgressBar {
    let template = match stage {
        Stage::Download => "downloading {msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}",
        Stage::Convert => "converting {msg} {wide_bar} {percent}% {eta}",
        _ => "waiting for another process that is fetching {msg}",
    };
    styled(template, 0).with_message(output::printable(name))
}

/// Likewise, for so many tokens.
pub fn scoring(n_tokens: usize) -> ProgressBar {
    styled("scoring {wide_bar} {pos}/{len} tokens {eta}", n_tokens as u64)
}

fn styled(template: &str, len: u64) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates are valid");
    ProgressBar::new(len).with_style(style).with_finish(ProgressFinish::AndClear)
}

/// The model's GGUF, fetched and converted if need be.
pub fn resolve(source: &ModelSource, offline: bool) -> Result<PathBuf> {
    Ok(match source {
        ModelSource::Repo(_) => hub(offline)?.resolve(source, bars())?,
        _ => source.resolve(bars())?,
    })
}

/// Likewise, with its projector.
pub fn resolve_with_projector(repo: &Repo, offline: bool) -> ggml_sampler::Result<(PathBuf, PathBuf)> {
    hub(offline)?.resolve_with_projector(repo, bars())
}

fn hub(offline: bool) -> ggml_sampler::Result<Hub> {
    Hub::from_env().map(|hub| if offline { hub.offline(true) } else { hub })
}

/// Shows a bar for each piece of work in turn.
fn bars() -> impl FnMut(Progress<'_>) {
    let mut shown: Option<(Stage, String, ProgressBar)> = None;
    move |progress| {
        shown.take_if(|(stage, file, _)| (*stage, file.as_str()) != (progress.stage, progress.file));
        let start = || (progress.stage, progress.file.to_owned(), bar(progress.stage, progress.file));
        let (.., bar) = shown.get_or_insert_with(start);
        bar.set_length(progress.total);
        bar.set_position(progress.done);
    }
}
