//! The `convert` subcommand, which writes a GGUF of a model in a directory or on Hugging Face.

use std::fs;
use std::path::{Path, PathBuf};

use ggml_sampler::convert::{Quant, convert, convert_projector, has_projector};
use ggml_sampler::hub::{HubError, ModelSource, Repo, Stage};

use crate::input::at;
use crate::signals::Interruption;
use crate::{Error, Result, output, progress};

#[derive(clap::Args)]
pub struct Args {
    /// A directory with config.json, tokenizer.json and safetensors, or OWNER/REPO on Hugging Face
    model: String,

    /// The GGUF to write. A projector goes beside it, with mmproj- before its name [default: NAME-TYPE.gguf]
    #[arg(short, long, visible_alias = "outfile", value_name = "FILE")]
    output: Option<PathBuf>,

    /// The type of the weights: F16, Q8_0 or Q4_0
    #[arg(short, long, visible_aliases = ["outtype", "type"], value_name = "TYPE", default_value_t)]
    quant: Quant,
}

/// Where one of the files to write comes from.
enum Origin {
    /// A file in the Hugging Face cache, which only has to be copied.
    Cached(PathBuf),
    /// The language model in the local directory, which has to be converted.
    Model,
    /// The projector in the local directory, which has to be converted.
    Projector,
}

pub fn run(args: &Args) -> Result<()> {
    let directory = Path::new(&args.model);
    let (name, model, projector) = if directory.is_dir() {
        let full = directory.canonicalize().map_err(at(directory))?;
        let name = full.file_name().unwrap_or("model".as_ref()).display().to_string();
        (name, Origin::Model, has_projector(directory)?.then_some(Origin::Projector))
    } else if let Ok(repo) = format!("{}:{}", args.model, args.quant).parse::<Repo>() {
        let name = repo.name().to_owned();
        let (model, projector) = match progress::resolve_with_projector(&repo, false) {
            Ok((model, projector)) => (model, Some(projector)),
            Err(ggml_sampler::Error::Hub(HubError::NoProjector { .. })) => {
                (progress::resolve(&ModelSource::Repo(repo), false)?, None)
            }
            // The hub has just failed, so it is not asked again, but the model alone may be in the cache.
            Err(error @ ggml_sampler::Error::Hub(_)) => {
                let Ok(model) = progress::resolve(&ModelSource::Repo(repo), true) else {
                    return Err(error.into());
                };
                output::warn(&format!("could not look for a projector: {error}"));
                (model, None)
            }
            Err(error) => return Err(error.into()),
        };
        (name, Origin::Cached(model), projector.map(Origin::Cached))
    } else {
        return Err(Error::Input(format!("{} is neither a directory nor OWNER/REPO", args.model)));
    };
    let target = args.output.clone().unwrap_or_else(|| format!("{name}-{}.gguf", args.quant).into());
    let projector_name = match args.output.as_ref().and_then(|output| output.file_name()) {
        Some(file) => format!("mmproj-{}", file.display()),
        None => format!("mmproj-{name}-F16.gguf"),
    };
    let projector = projector.map(|origin| (origin, target.with_file_name(projector_name)));

    let interruption = Interruption::watch().map_err(at(&target))?;
    // Unfinished files go in a scratch directory, which is removed on failure and on a signal.
    let scratch = tempfile::tempdir_in(target.parent().unwrap_or(Path::new("."))).map_err(at(&target))?;
    let mut made = Vec::new();
    // The projector goes first. It is quicker to convert, so an error in it shows early.
    for (origin, target) in projector.into_iter().chain([(model, target)]) {
        let partial = scratch.path().join(format!("{}.gguf", made.len()));
        let bar = progress::bar(Stage::Convert, &name);
        let report = |done, total| {
            bar.set_length(total);
            bar.set_position(done);
            if let Some(status) = interruption.exit_status() {
                bar.finish_and_clear();
                let _ = fs::remove_dir_all(scratch.path());
                std::process::exit(status);
            }
        };
        match origin {
            Origin::Cached(cached) => {
                fs::copy(cached, &partial).map(|size| report(size, size)).map_err(at(&target))?
            }
            Origin::Model => convert(directory, &partial, args.quant, report)?,
            Origin::Projector => convert_projector(directory, &partial, report)?,
        }
        made.push((partial, target));
    }
    for (partial, target) in made.iter().rev() {
        fs::rename(partial, target).map_err(at(target))?;
        output::text(&format!("{}\n", target.display()))?;
    }
    Ok(())
}
