//! Choosing which of a repository's files make up the model that was asked for.

use std::path::Path;

use super::{HubError, Repo};
use crate::Result;
use crate::models::convert::{INDEX, Quant, SINGLE};

/// The order of preference when no quantisation is named. The first two are llama.cpp's.
const PREFERRED: [&str; 3] = ["Q4_K_M", "Q8_0", "Q4_0"];

/// llama.cpp treats a GGUF with one of these in its name as a drafter for the repository's model, and not as the model.
const DRAFTERS: [&str; 4] = ["mtp-", "eagle3-", "dflash-", "dspark-"];

/// How to get the model.
pub(super) enum Choice {
    /// Download these shards of a GGUF, which are in order.
    Gguf(Vec<String>),
    /// Download the safetensors, and convert them to this type.
    Convert(Quant),
}

/// A model in one GGUF file or several.
struct GgufModel<'a> {
    /// The path, without the shard's number and the extension.
    stem: &'a str,
    shards: Vec<String>,
}

/// Chooses among the repository's `files`. A GGUF of the wanted quantisation is preferred to a conversion.
pub(super) fn choose(repo: &Repo, files: &[&str]) -> Result<Choice> {
    let mut models: Vec<_> = files.iter().filter_map(|path| GgufModel::starting_at(path, files)).collect();
    let has_safetensors = files.contains(&SINGLE) || files.contains(&INDEX);
    // Drafters are skipped, unless the repository holds nothing else: then it was probably named as a draft model.
    if has_safetensors || !models.iter().all(GgufModel::is_drafter) {
        models.retain(|model| !model.is_drafter());
    }
    // The shortest name is the closest match: `m-Q4_0` before `m-imatrix-Q4_0`.
    models.sort_by_key(|model| (model.stem.len(), model.stem));
    let find = |quant: &str| models.iter().find(|model| model.has_quant(quant));
    let model = match repo.quant() {
        Some(quant) => find(quant),
        None => PREFERRED.into_iter().find_map(find).or(models.first()),
    };
    if let Some(model) = model {
        return Ok(Choice::Gguf(model.shards.clone()));
    }

    match repo.quant().map_or(Ok(Quant::default()), str::parse) {
        Ok(quant) if has_safetensors => Ok(Choice::Convert(quant)),
        _ => {
            let mut available: Vec<_> = models.iter().map(|model| model.shards[0].clone()).collect();
            if has_safetensors {
                available.extend([Quant::F16, Quant::Q8_0, Quant::Q4_0].map(|quant| quant.to_string()));
            }
            Err(HubError::NoSuchModel { model: repo.to_string(), available }.into())
        }
    }
}

/// The projector that goes with the GGUF `model`: the one whose path has the fewest words that the model's lacks. Among
/// those, F16 is preferred, since every backend runs it well.
pub(super) fn projector<'a>(model: &str, files: &[&'a str]) -> Option<&'a str> {
    const TYPES: [&str; 4] = ["F16", "BF16", "F32", "Q8_0"];
    let words =
        |path: &str| path.to_ascii_uppercase().split(['-', '.', '/']).map(str::to_owned).collect::<Vec<_>>();
    let model_words = words(model);
    let rank = |path: &&str| {
        let words = words(path);
        let is_foreign = |word: &&String| !TYPES.contains(&word.as_str()) && !model_words.contains(word);
        let type_rank = TYPES.iter().position(|kind| words.iter().any(|word| word == kind));
        (words.iter().filter(is_foreign).count(), type_rank.unwrap_or(TYPES.len()))
    };
    files.iter().copied().filter(|path| path.strip_suffix(".gguf").is_some_and(is_projector)).min_by_key(rank)
}

pub(super) fn is_drafter(path: &Path) -> bool {
    path.file_name().is_some_and(|name| DRAFTERS.iter().any(|mark| name.to_string_lossy().contains(mark)))
}

fn is_projector(path: &str) -> bool {
    path.rsplit('/').next().is_some_and(|name| name.to_ascii_lowercase().contains("mmproj"))
}

impl<'a> GgufModel<'a> {
    /// The model whose only or first file is `path`, provided that all its shards are among `files`.
    fn starting_at(path: &'a str, files: &[&str]) -> Option<Self> {
        let stem = path.strip_suffix(".gguf")?;
        let name = stem.rsplit('/').next()?.to_ascii_lowercase();
        // Projectors for images and audio, and importance matrices, are GGUFs but not models.
        if is_projector(stem) || name.starts_with("imatrix") || name.ends_with("imatrix") {
            return None;
        }
        let Some((stem, number, count)) = split_shard(stem) else {
            return Some(Self { stem, shards: vec![path.to_owned()] });
        };
        if number != 1 || count == 0 {
            return None;
        }
        let shards = (1..=count).map(|number| format!("{stem}-{number:05}-of-{count:05}.gguf"));
        let shards = shards.map(|shard| files.contains(&shard.as_str()).then_some(shard));
        Some(Self { stem, shards: shards.collect::<Option<_>>()? })
    }

    fn is_drafter(&self) -> bool {
        is_drafter(self.stem.as_ref())
    }

    /// Whether `quant` is a whole word of the path. So `F16` does not match `BF16`, and `Q4_K` does not match `Q4_K_M`.
    fn has_quant(&self, quant: &str) -> bool {
        let stem = self.stem.to_ascii_uppercase();
        stem.match_indices(quant).any(|(start, _)| {
            let (before, after) = (&stem[..start], &stem[start + quant.len()..]);
            (before.is_empty() || before.ends_with(['-', '.', '/', '_']))
                && (after.is_empty() || after.starts_with(['-', '.', '/']))
        })
    }
}

/// Splits a stem such as `NAME-00002-of-00003` into the name, the shard's number and the count of shards.
fn split_shard(stem: &str) -> Option<(&str, u32, u32)> {
    let (rest, count) = stem.rsplit_once("-of-")?;
    let (name, number) = rest.rsplit_once('-')?;
    (number.len() == 5 && count.len() == 5).then_some((name, number.parse().ok()?, count.parse().ok()?))
}
