//! Progress bars, and fetching a model while they are shown. The bars go to standard error, and only to a terminal.

use std::path::PathBuf;

use ggml_sampler::hub::{Hub, ModelSource, Progress, Repo, Stage};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::{Result, output};

/// A bar for one stage of work on the file `name`. It disappears when it is dropped.
pub fn bar(stage: Stage, name: &str) -> ProgressBar {
    let template = match stage {
        Stage::Download => "downloading {msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}",
        Stage::Convert => "converting {msg} {wide_bar} {percent}% {eta}",
        _ => "waiting for another process that is fetching {msg}",
    };
    styled(template, 0).with_message(output::printable(name))
}

/// A bar for scoring `n_tokens` tokens.
pub fn scoring(n_tokens: usize) -> ProgressBar {
    styled("scoring {wide_bar} {pos}/{len} tokens {eta}", n_tokens as u64)
}

fn styled(template: &str, len: u64) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates are valid");
    ProgressBar::new(len).with_style(style).with_finish(ProgressFinish::AndClear)
}

/// Returns the path of the model's GGUF, after downloading and converting it if need be.
pub fn resolve(source: &ModelSource, offline: bool) -> Result<PathBuf> {
    Ok(match source {
        ModelSource::Repo(_) => hub(offline)?.resolve(source, bars())?,
        _ => source.resolve(bars())?,
    })
}

/// As [`resolve`], but returns the paths of both the model and its projector.
pub fn resolve_with_projector(repo: &Repo, offline: bool) -> ggml_sampler::Result<(PathBuf, PathBuf)> {
    hub(offline)?.resolve_with_projector(repo, bars())
}

/// The hub that the environment describes. `offline` can turn offline mode on, but not off.
fn hub(offline: bool) -> ggml_sampler::Result<Hub> {
    Hub::from_env().map(|hub| if offline { hub.offline(true) } else { hub })
}

/// The bar on the screen, and the work that it stands for.
struct ShownBar {
    stage: Stage,
    file: String,
    bar: ProgressBar,
}

/// A progress callback for the hub, which starts a new bar whenever the stage or the file changes.
fn bars() -> impl FnMut(Progress<'_>) {
    let mut shown: Option<ShownBar> = None;
    move |Progress { stage, file, done, total, .. }| {
        shown.take_if(|shown| shown.stage != stage || shown.file != file);
        let shown =
            shown.get_or_insert_with(|| ShownBar { stage, file: file.to_owned(), bar: bar(stage, file) });
        shown.bar.set_length(total);
        shown.bar.set_position(done);
    }
}
