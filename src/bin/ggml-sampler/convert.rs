//! `convert`: safetensors to GGUF.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ggml_sampler::convert::{Quant, convert};
use ggml_sampler::hub::{ModelSource, Stage};
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::input::at;
use crate::{Error, Result, output, progress};

#[derive(clap::Args)]
pub struct Args {
    /// A directory with config.json, tokenizer.json and safetensors, or OWNER/REPO on Hugging Face
    model: String,

    /// The GGUF to write [default: NAME-TYPE.gguf]
    #[arg(short, long, visible_alias = "outfile", value_name = "FILE")]
    output: Option<PathBuf>,

    /// The type of the weights: F16, Q8_0 or Q4_0
    #[arg(short, long, visible_aliases = ["outtype", "type"], value_name = "TYPE", default_value_t)]
    quant: Quant,
}

pub fn run(args: &Args) -> Result<()> {
    let directory = Path::new(&args.model);
    let (name, fetched) = if directory.is_dir() {
        let full = directory.canonicalize().map_err(at(directory))?;
        (full.file_name().unwrap_or("model".as_ref()).display().to_string(), None)
    } else if let Ok(source @ ModelSource::Repo(_)) = format!("{}:{}", args.model, args.quant).parse() {
        (
            args.model.rsplit('/').next().unwrap_or_default().to_owned(),
            Some(progress::resolve(&source, false)?),
        )
    } else {
        return Err(Error::Input(format!("{} is neither a directory nor OWNER/REPO", args.model)));
    };
    let target = args.output.clone().unwrap_or_else(|| format!("{name}-{}.gguf", args.quant).into());

    // Everything unfinished lies in one directory, which is removed on failure and on Ctrl-C.
    let interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, interrupted.clone()).map_err(at(&target))?;
    }
    let scratch = tempfile::tempdir_in(target.parent().unwrap_or(Path::new("."))).map_err(at(&target))?;
    let partial = scratch.path().join("model.gguf");
    let bar = progress::bar(Stage::Convert, &name);
    let report = |done, total| {
        bar.set_length(total);
        bar.set_position(done);
        if interrupted.load(Ordering::Relaxed) {
            bar.finish_and_clear();
            let _ = fs::remove_dir_all(scratch.path());
            std::process::exit(130);
        }
    };
    match fetched {
        Some(cached) => fs::copy(cached, &partial).map(|size| report(size, size)).map_err(at(&target))?,
        None => convert(directory, &partial, args.quant, report)?,
    }
    fs::rename(&partial, &target).map_err(at(&target))?;
    drop(bar);
    Ok(output::text(&format!("{}\n", target.display()))?)
}
