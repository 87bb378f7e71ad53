//! Helpers around clap: accepting llama.cpp's spellings of flags, such as `-ngl`, and advising on which flag to use.

use std::ffi::OsString;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::error::ErrorKind;
use clap::{Arg, Command};

pub const HELP: &str =
    "As in llama.cpp, a long flag may have a single dash, or underscores: -ngl 99, --top_k 20.";

/// Flags of llama.cpp that appear in model cards and that `generate` lacks, with advice on what to do instead.
const ADVICE: [(&[&str], &str); 10] = [
    (&["audio", "video"], "only images are supported"),
    (
        &["i", "interactive", "if", "interactive-first", "ins", "instruct", "mli", "multiline-input"],
        "the command answers one turn: leave it out, and give earlier turns with --request",
    ),
    (&["in-prefix", "in-suffix"], "the chat template frames the prompt: leave it out, or use --raw"),
    (&["chat-template", "no-jinja"], "templates are always Jinja: leave it out, or use --chat-template-file"),
    (&["rea", "reasoning"], r#"use --chat-template-kwargs '{"enable_thinking": false}', or true"#),
    (&["reasoning-effort"], r#"use --chat-template-kwargs '{"reasoning_effort": "high"}', or another level"#),
    (&["spec-type"], "use --draft-mtp, --draft-ngram or --model-draft"),
    (&["mlock"], "use --load-mode mmap+mlock"),
    (
        &["cmoe", "cpu-moe", "ncmoe", "n-cpu-moe"],
        "use --override-tensor exps=CPU, with a pattern for the layers",
    ),
    (&["co", "color", "prio", "fit"], "the command has no such setting: leave it out"),
];

/// Tips on flags, each with the phrases in the library's errors that call for it.
const TIPS: [(&[&str], &str); 5] = [
    (
        &["n_ctx", "in a context of", "the cache has no room"],
        "--ctx-size sets how many tokens the context holds. Beyond the length that the model was trained for, it \
         needs --rope-scale too",
    ),
    (&["n_batch"], "n_batch is set by --batch-size"),
    (&["n_ubatch"], "n_ubatch is set by --ubatch-size"),
    (
        &["n_sampling_outputs_max"],
        "in `generate`, --n-sampling-outputs-max follows --parallel and --draft by default",
    ),
    (&["invalid n ("], "n is set by --parallel"),
];

/// Says which flags could fix `error`. The library's messages name its own settings, which a user of the command has
/// never seen.
pub fn tips_for(error: &ggml_sampler::Error) -> impl Iterator<Item = &'static str> {
    let message = error.to_string();
    let applies = move |phrases: &[&str]| phrases.iter().any(|phrase| message.contains(phrase));
    TIPS.into_iter().filter_map(move |(phrases, tip)| applies(phrases).then_some(tip))
}

/// Rewrites llama.cpp's spellings of flags into clap's: `-ngl` becomes `--ngl`, and `--top_k` becomes `--top-k`.
///
/// The values of flags are left alone, and so are flags that the subcommand lacks, which clap will refuse. An unknown
/// flag is an error here only if there is [`advice`] for it.
pub fn with_double_dashes(
    mut cli: Command,
    args: impl Iterator<Item = OsString>,
) -> Result<Vec<OsString>, clap::Error> {
    cli.build();
    let mut command = &cli;
    let mut expects_value = false;
    let rewrite = |arg: OsString| {
        let is_value = std::mem::take(&mut expects_value);
        let Some(text) = arg.to_str().filter(|_| !is_value) else { return Ok(arg) };
        command = command.find_subcommand(text).unwrap_or(command);
        let Some(flag) = text.strip_prefix("--").or(text.strip_prefix('-')) else { return Ok(arg) };
        let (name, attached) = flag.split_at(flag.find('=').unwrap_or(flag.len()));
        let name = name.replace('_', "-");
        let Some(known) = command.get_arguments().find(|known| is_called(known, &name)) else {
            return match advice(command, &name) {
                Some(advice) => {
                    Err(clap::Error::raw(ErrorKind::UnknownArgument, format!("{text}: {advice}\n")))
                }
                None => Ok(arg),
            };
        };
        expects_value =
            attached.is_empty() && known.get_num_args().is_some_and(|values| values.min_values() > 0);
        Ok(if name.len() > 1 { format!("--{name}{attached}").into() } else { arg })
    };
    args.map(rewrite).collect()
}

/// Advice for a user who gave a flag that `command` does not have.
fn advice(command: &Command, flag: &str) -> Option<&'static str> {
    // Only the top level has subcommands, so the flag came before any.
    if let Some(generate) = command.find_subcommand("generate") {
        let belongs_to_generate = generate.get_arguments().any(|known| is_called(known, flag));
        return belongs_to_generate
            .then_some("a subcommand comes first, as in `ggml-sampler generate -p Hello`");
    }
    let known = ADVICE.iter().find(|(names, _)| command.get_name() == "generate" && names.contains(&flag));
    known.map(|&(_, advice)| advice)
}

/// Whether `name` is the long name, an alias or the letter of `arg`.
fn is_called(arg: &Arg, name: &str) -> bool {
    arg.get_long() == Some(name)
        || arg.get_all_aliases().is_some_and(|aliases| aliases.contains(&name))
        || arg.get_short().is_some_and(|short| name.chars().eq([short]))
}

/// Calls a builder's method if its flag was given, and otherwise leaves the library's default.
pub fn set<B, T>(builder: B, value: Option<T>, method: impl FnOnce(B, T) -> B) -> B {
    match value {
        Some(value) => method(builder, value),
        None => builder,
    }
}

/// A parser for clap that accepts the names in `choices`, and gives the value beside each.
pub fn one_of<T: Copy + Send + Sync>(
    choices: &'static [(&'static str, T)],
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(choices.iter().map(|&(name, _)| name))
        .map(|name| choices.iter().find(|choice| choice.0 == name).expect("clap checked the name").1)
}

/// Expands `\n`, `\r`, `\t`, `\\` and escaped quotes, as llama.cpp does. Any other backslash stays.
pub fn unescape(text: &str) -> String {
    let mut characters = text.chars().peekable();
    let next = || {
        let character = characters.next()?;
        Some(match characters.next_if(|&next| character == '\\' && r#"nrt\"'"#.contains(next)) {
            Some('n') => '\n',
            Some('r') => '\r',
            Some('t') => '\t',
            Some(itself) => itself,
            None => character,
        })
    };
    std::iter::from_fn(next).collect()
}

#[test]
fn a_full_cache_has_a_tip() {
    assert!(tips_for(&ggml_sampler::Error::CacheFull).any(|tip| tip.starts_with("--ctx-size")));
}

#[test]
fn known_escapes_are_expanded() {
    assert_eq!(unescape(r#"a\n\\n\"\d\"#), "a\n\\n\"\\d\\");
}

#[test]
fn only_flags_are_rewritten() {
    let rewrite = |line: &str| {
        let args = with_double_dashes(
            <crate::Cli as clap::CommandFactory>::command(),
            line.split(' ').map(Into::into),
        );
        args.unwrap().join(" ".as_ref()).into_string().unwrap()
    };
    assert_eq!(
        rewrite("x -v generate -ngl -1 -p -ngl -np=2 -n5 -vv --top_k=a_b"),
        "x -v generate --ngl -1 -p -ngl --np=2 -n5 -vv --top-k=a_b"
    );
}
