//! Translating `tokenizer.json`, the special tokens and the chat template into llama.cpp's metadata.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use super::{Config, corrupt, read_json, read_optional_json, read_text, unsupported};
use crate::Result;
use crate::models::gguf::{Header, TokenType};

/// The patterns with which Llama 3 and Qwen 2 split text into words. A tokenizer is recognised by its pattern.
const LLAMA3_SPLIT: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2_SPLIT: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// The parts of `tokenizer.json` that a conversion reads.
#[derive(Deserialize)]
struct Tokenizer {
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    pre_tokenizer: Value,
    #[serde(default)]
    post_processor: Value,
    model: Value,
}

#[derive(Deserialize)]
struct AddedToken {
    id: u32,
    content: String,
    #[serde(default)]
    special: bool,
}

/// The `model` of a tokenizer that uses byte-pair encoding.
#[derive(Deserialize)]
struct Bpe {
    vocab: HashMap<String, u32>,
    merges: Vec<Merge>,
    unk_token: Option<String>,
    #[serde(default)]
    byte_fallback: bool,
    #[serde(default)]
    ignore_merges: bool,
}

/// A merge of two tokens. Older files join the two with a space, and newer ones list them as a pair.
#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Joined(String),
    Pair(String, String),
}

impl Merge {
    fn parts(&self) -> (&str, &str) {
        match self {
            Self::Joined(joined) => joined.split_once(' ').unwrap_or((joined, "")),
            Self::Pair(left, right) => (left, right),
        }
    }
}

/// Adds the tokenizer and the chat template of the model in `dir`.
pub(super) fn describe(dir: &Path, config: &Config, header: &mut Header) -> Result<()> {
    let path = dir.join("tokenizer.json");
    if !path.exists() {
        return Err(unsupported("no tokenizer.json"));
    }
    let tokenizer: Tokenizer = read_json(&path)?;
    if let Some(kind) = tokenizer.model["type"].as_str().filter(|&kind| kind != "BPE") {
        return Err(unsupported(format!("a {kind} tokenizer")));
    }
    let bpe = Bpe::deserialize(&tokenizer.model).map_err(|error| corrupt(&path, error))?;
    let (texts, types) = tokenizer.tokens(&bpe, config.vocab_size.get(), &path)?;

    if bpe.byte_fallback {
        if types.iter().filter(|&&kind| kind == TokenType::Byte).count() != 256 {
            return Err(unsupported("a byte fallback that lacks some bytes"));
        }
        header.set("tokenizer.ggml.model", "llama");
        header.set("tokenizer.ggml.add_space_prefix", tokenizer.adds_space_prefix()?);
        header.set("tokenizer.ggml.scores", scores(&bpe, &texts));
    } else {
        let merges = bpe.merges.iter().map(Merge::parts).map(|(left, right)| format!("{left} {right}"));
        header.set("tokenizer.ggml.model", "gpt2");
        header.set("tokenizer.ggml.pre", tokenizer.splitter(&bpe)?);
        header.set("tokenizer.ggml.merges", merges.collect::<Vec<_>>());
    }

    let settings: Value = read_optional_json(&dir.join("tokenizer_config.json"))?;
    describe_special_tokens(dir, config, &tokenizer, &settings, &texts, header)?;
    header.set("tokenizer.ggml.tokens", texts);
    header.set("tokenizer.ggml.token_type", types);
    if let Some(template) = chat_template(dir, &settings)? {
        header.set("tokenizer.chat_template", template);
    }
    Ok(())
}

impl Tokenizer {
    /// The text and the type of each token id. An id that the tokenizer lacks gets a padding token.
    fn tokens(&self, bpe: &Bpe, n_vocab: u32, path: &Path) -> Result<(Vec<String>, Vec<TokenType>)> {
        let is_byte = |text: &str| {
            let digits = text.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
            bpe.byte_fallback
                && digits.is_some_and(|hex| hex.len() == 2 && u8::from_str_radix(hex, 16).is_ok())
        };
        let learnt = bpe.vocab.iter().map(|(text, &id)| (id, text, TokenType::Normal));
        let added = self.added_tokens.iter().map(|added| {
            let kind = if added.special { TokenType::Control } else { TokenType::UserDefined };
            (added.id, &added.content, kind)
        });

        let mut tokens: Vec<_> = (0..n_vocab).map(|id| (format!("[PAD{id}]"), TokenType::Unused)).collect();
        for (id, text, kind) in learnt.chain(added) {
            let Some(token) = tokens.get_mut(id as usize) else {
                return Err(corrupt(
                    path,
                    format!("{text:?} has id {id}, and the model has {n_vocab} tokens"),
                ));
            };
            *token = match kind {
                _ if is_byte(text) => (text.clone(), TokenType::Byte),
                _ if bpe.unk_token.as_ref() == Some(text) => (text.clone(), TokenType::Unknown),
                // llama.cpp matches user-defined tokens before it replaces the text's spaces with `▁`.
                TokenType::UserDefined if bpe.byte_fallback => (text.replace('▁', " "), kind),
                _ => (text.clone(), kind),
            };
        }
        // llama.cpp aborts on a repeated text, and reads texts as C strings.
        let mut seen = HashSet::new();
        if let Some((text, _)) = tokens.iter().find(|(text, _)| text.contains('\0') || !seen.insert(text)) {
            return Err(corrupt(path, format!("the token {text:?} is repeated or holds a NUL")));
        }
        Ok(tokens.into_iter().unzip())
    }

    /// llama.cpp's name for the way that a byte-level tokenizer splits text into words.
    fn splitter(&self, bpe: &Bpe) -> Result<&'static str> {
        if let Some(step) = steps(&self.normalizer, "normalizers").iter().find(|step| step["type"] != "NFC") {
            return Err(unsupported(format!("the normalizer {step}")));
        }
        let bytes = |step: &Value, splits: bool| {
            step["type"] == "ByteLevel"
                && step["add_prefix_space"] != true
                && step["use_regex"].as_bool().unwrap_or(true) == splits
        };
        let split =
            |step: &Value, regex: &str| step["pattern"]["Regex"] == regex && step["behavior"] == "Isolated";
        match (steps(&self.pre_tokenizer, "pretokenizers"), bpe.ignore_merges) {
            ([only], false) if bytes(only, true) => Ok("gpt-2"),
            ([first, last], false) if first["individual_digits"] == true && bytes(last, true) => Ok("smollm"),
            ([first, last], true) if split(first, LLAMA3_SPLIT) && bytes(last, false) => Ok("llama-bpe"),
            ([first, last], false) if split(first, LLAMA3_SPLIT) && bytes(last, false) => Ok("dbrx"),
            ([first, last], false) if split(first, QWEN2_SPLIT) && bytes(last, false) => Ok("qwen2"),
            _ => Err(unsupported(format!("the pre-tokenizer {}", self.pre_tokenizer))),
        }
    }

    /// Whether a SentencePiece-style tokenizer puts a space before a text.
    fn adds_space_prefix(&self) -> Result<bool> {
        let mut adds = false;
        for step in
            steps(&self.normalizer, "normalizers").iter().chain(steps(&self.pre_tokenizer, "pretokenizers"))
        {
            match step["type"].as_str() {
                Some("Prepend") if step["prepend"] == "▁" => adds = true,
                Some("Replace") if step["pattern"]["String"] == " " && step["content"] == "▁" => {}
                Some("Metaspace") => {
                    adds |= step["prepend_scheme"] != "never" && step["add_prefix_space"] != false
                }
                _ => return Err(unsupported(format!("the tokenizer step {step}"))),
            }
        }
        Ok(adds)
    }

    /// The special tokens that the post-processor puts before and after a text. It is `None` if the post-processor has
    /// no template.
    fn frame(&self) -> Option<(Option<&str>, Option<&str>)> {
        let template =
            steps(&self.post_processor, "processors").iter().find_map(|step| step["single"].as_array())?;
        let (first, last) = (template.first()?, template.last()?);
        Some((first["SpecialToken"]["id"].as_str(), last["SpecialToken"]["id"].as_str()))
    }
}

/// The steps in one stage of the tokenizer. In JSON a stage is null, a single step, or a sequence with its steps under
/// `key`.
fn steps<'a>(stage: &'a Value, key: &str) -> &'a [Value] {
    match stage[key].as_array() {
        Some(steps) => steps,
        None if stage.is_null() => &[],
        None => std::slice::from_ref(stage),
    }
}

/// Turns the order of the merges into a score for each token. llama.cpp merges the pair whose result has the highest
/// score, so a token's score is minus the rank of the earliest merge that makes it.
fn scores(bpe: &Bpe, texts: &[String]) -> Vec<f32> {
    let mut ranks = HashMap::new();
    for (rank, (left, right)) in bpe.merges.iter().map(Merge::parts).enumerate() {
        ranks.entry(format!("{left}{right}")).or_insert(rank);
    }
    texts.iter().map(|text| -(ranks.get(text).copied().unwrap_or(bpe.merges.len()) as f32)).collect()
}

/// Adds the ids of the start, end, unknown, padding and suppressed tokens, and whether a text gets a start or an end
/// token. `settings` is the contents of `tokenizer_config.json`.
fn describe_special_tokens(
    dir: &Path,
    config: &Config,
    tokenizer: &Tokenizer,
    settings: &Value,
    texts: &[String],
    header: &mut Header,
) -> Result<()> {
    let generation: Value = read_optional_json(&dir.join("generation_config.json"))?;
    let id_of = |text: &str| texts.iter().position(|other| other == text).map(|id| id as u32);
    let named = |key: &str| settings[key].as_str().or(settings[key]["content"].as_str()).and_then(id_of);
    let listed = |ids: &Value| -> Vec<u32> {
        let ids = ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice);
        ids.iter()
            .filter_map(Value::as_u64)
            .filter(|&id| id < texts.len() as u64)
            .map(|id| id as u32)
            .collect()
    };

    let mut ends = Vec::from_iter(named("eos_token"));
    for id in [&generation["eos_token_id"], &config.eos_token_id].into_iter().flat_map(listed) {
        if !ends.contains(&id) {
            ends.push(id);
        }
    }
    let Some(&eos) = ends.first() else {
        return Err(corrupt(dir, "no eos_token or eos_token_id names a token of the vocabulary"));
    };
    // A GGUF has three places for end tokens. llama.cpp knows the usual ones by their names too.
    for (role, &id) in ["eos", "eot", "eom"].iter().zip(&ends) {
        header.set(&format!("tokenizer.ggml.{role}_token_id"), id);
    }
    if let Some(rest @ [_, ..]) = ends.get(3..) {
        tracing::warn!("a GGUF holds three end tokens, so {rest:?} may not end generation");
    }

    let frame = tokenizer.frame();
    let (add_bos, add_eos) = match frame {
        Some((before, after)) => (before.is_some(), after.is_some()),
        None => (settings["add_bos_token"] == true, settings["add_eos_token"] == true),
    };
    let bos = frame.and_then(|(before, _)| id_of(before?)).or(named("bos_token"));
    // A model with no start token gets its end token as one. Otherwise llama.cpp would assume some other model's id.
    let bos = bos.or(listed(&config.bos_token_id).first().copied()).unwrap_or(eos);
    header.set("tokenizer.ggml.bos_token_id", bos);
    header.set("tokenizer.ggml.add_bos_token", add_bos);
    header.set("tokenizer.ggml.add_eos_token", add_eos);
    for (key, role) in [("unk_token", "unknown"), ("pad_token", "padding")] {
        if let Some(id) = named(key) {
            header.set(&format!("tokenizer.ggml.{role}_token_id"), id);
        }
    }
    let suppressed: Vec<_> = listed(&generation["suppress_tokens"]).into_iter().map(|id| id as i32).collect();
    if !suppressed.is_empty() {
        header.set("tokenizer.ggml.suppress_tokens", suppressed);
    }
    Ok(())
}

/// The template in `chat_template.jinja`, or else the default one in `tokenizer_config.json`.
fn chat_template(dir: &Path, settings: &Value) -> Result<Option<String>> {
    let path = dir.join("chat_template.jinja");
    if path.exists() {
        return read_text(&path).map(Some);
    }
    let template = match &settings["chat_template"] {
        Value::Array(named) => {
            named.iter().find(|entry| entry["name"] == "default").map(|entry| &entry["template"])
        }
        only => Some(only),
    };
    Ok(template.and_then(Value::as_str).map(str::to_owned))
}
