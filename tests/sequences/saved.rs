//! Sequences on disk.

use std::path::Path;
use std::process::Command;
use std::{env, fs, thread};

use ggml_sampler::constraint::{Grammar, GrammarCache};
use ggml_sampler::generate::{Generator, Request};
use ggml_sampler::samplers::Penalties;
use ggml_sampler::{
    Adapters, Batch, CacheType, Chain, Context, ContextParams, Device, Error, LoadError, Logits, Model,
    Prompt, RopeParams, Token, decode_sample,
};
use tempfile::{NamedTempFile, TempDir, TempPath};
use testkit::companions::{Lora, Sight, picture};
use testkit::derived;
use testkit::{Arch, Tiny};

use crate::{after, assert_fails, endless, load, params, serve, telling, text};

/// An empty file to save to. It is closed, since Windows cannot replace a file that is open.
fn scratch() -> TempPath {
    NamedTempFile::new().unwrap().into_temp_path()
}

fn draw(ctx: &mut Context, seq: usize, mut token: Token, n: usize) -> Vec<Token> {
    let mut next = |_| {
        token = decode_sample(ctx, Batch::new().push(seq, token), &Chain::new()).unwrap().token(0).unwrap();
        token
    };
    (0..n).map(&mut next).collect()
}

/// A context with an adapter, for a chain that learns as it goes, under a grammar.
struct Job {
    model: Model,
    ctx: Context,
}

impl Job {
    fn chain() -> Chain {
        let penalties = Penalties { frequency: 0.5, count_prompt: false, ..Penalties::default() };
        Chain::new().constrained().penalties(penalties).mirostat_v2(3.0, 0.5, 11)
    }

    fn new(params: ContextParams) -> Self {
        let model = load(&Sight::Tiles.tiny().size(64, 1).path());
        let mut ctx = Context::new(&model, &Self::chain(), params).unwrap();
        ctx.set_adapters(Adapters::none().with(&Lora::new(1, 4).load(&model), 0.5)).unwrap();
        Self { model, ctx }
    }

    fn equip(&mut self, seq: usize) {
        let grammar = Grammar::regex(r"( [a-z]{1,2}){11}[0-9]{4}( [a-z]{1,2}){40}").unwrap();
        let matcher = GrammarCache::new(self.model.vocabulary(), 1).unwrap().checkout(&grammar).unwrap();
        self.ctx.set_chain(seq, Some(Self::chain())).unwrap();
        self.ctx.set_constraint(seq, Some(Box::new(matcher))).unwrap();
    }

    /// Reads an image, generates, discards some of the prompt and the output, and saves. Returns what follows.
    fn start(&mut self, path: &Path) -> Vec<Token> {
        let image = Sight::Tiles.load(&self.model).prompt(&picture(1)).unwrap();
        let prompt = Prompt::from(text(1, 2)).then(image).then(text(2, 3));
        self.equip(0);
        let first = decode_sample(
            &mut self.ctx,
            Batch::new().images(&prompt).prompt(0, prompt.tokens()),
            &Chain::new(),
        );
        let pending = draw(&mut self.ctx, 0, first.unwrap().token(0).unwrap(), 8)[7];
        self.ctx.discard(0, prompt.tokens().len() - 2..prompt.tokens().len() + 3).unwrap();
        self.ctx.save(0, &[pending], path).unwrap();
        draw(&mut self.ctx, 0, pending, 24)
    }

    fn resume(&mut self, seq: usize, path: &Path) -> Vec<Token> {
        let pending = self.ctx.load(seq, path).unwrap();
        self.equip(seq);
        draw(&mut self.ctx, seq, pending[0], 24)
    }
}

#[test]
fn a_new_process_goes_on_with_the_tokens_that_the_sequence_would_have_had() {
    const FILE: &str = "GGML_SAMPLER_TEST_SAVED";
    if let Some(path) = env::var_os(FILE) {
        return println!(
            "{:?}",
            Job::new(params().n_seq_max(3).n_ctx(100).threads(2)).resume(2, path.as_ref())
        );
    }
    let file = scratch();
    let expected = Job::new(params()).start(&file);
    let mut child = Command::new(env::current_exe().unwrap());
    let output = child
        .args(["--exact", thread::current().name().unwrap(), "--nocapture"])
        .env(FILE, &file)
        .output()
        .unwrap();
    assert!(
        String::from_utf8_lossy(&output.stdout).contains(&format!("{expected:?}")),
        "{expected:?}: {output:?}"
    );
}

/// The file is what [`Job::start`] wrote in the first release that had the format. It must never be written again.
#[test]
fn a_file_of_version_1_opens() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/sequences/version-1.seq");
    let expected = [
        1018, 1014, 60, 53, 57, 54, 1014, 985, 968, 291, 109, 290, 973, 273, 981, 977, 271, 285, 1017, 1003,
        986, 277, 275, 970,
    ];
    assert_eq!(Job::new(params()).resume(0, &path), expected);
}

#[test]
fn every_kind_of_memory_comes_back() {
    let file = scratch();
    let texts = Arch::ALL.map(|arch| (Tiny::new(arch), None));
    for (tiny, sight) in texts.into_iter().chain(Sight::ALL.map(|sight| (sight.tiny(), Some(sight)))) {
        let model = load(&tiny.path());
        let image = sight.map(|sight| (sight.load(&model), picture(1)));
        let prompt = || {
            let image = image.iter().map(|(projector, image)| projector.prompt(image).unwrap());
            image.fold(Prompt::from(text(1, 40)), Prompt::then).then(text(2, 3))
        };
        for params in
            [params(), params().kv_unified(false), params().swa_full(false).cache_type_k(CacheType::Q8_0)]
        {
            let context =
                || Context::new(&model, &telling(), params.clone().reproducible(false).n_seq_max(2)).unwrap();
            let (mut first, mut second) = (context(), context());
            first.prefill(0, &prompt()).unwrap();
            first.save(0, &[], &file).unwrap();
            let (expected, len) = (after(&mut first, 0, 7), first.history(0).unwrap().len() - 1);
            drop(first);

            assert!(second.load(1, &file).unwrap().is_empty());
            assert_eq!(second.begin(1, prompt().tokens()).unwrap(), len);
            assert!(crate::distance(&after(&mut second, 1, 7), &expected) < 0.01, "{tiny:?}, {params:?}");
            second.save(0, &[], &file).unwrap();
            second.load(1, &file).unwrap();
            assert!(second.history(1).unwrap().is_empty());
        }
    }
}

#[test]
fn a_file_that_does_not_suit_is_refused_and_changes_nothing() {
    let (directory, tiny) = (TempDir::new().unwrap(), Tiny::new(Arch::Dense));
    let [path, other] = ["saved", "other"].map(|name| directory.path().join(name));
    let model = load(&tiny.path());
    let filled = |model: &Model, params| {
        let mut ctx = Context::new(model, &telling(), params).unwrap();
        ctx.prefill(0, &text(2, 10).into()).unwrap();
        ctx
    };
    let mut saved = filled(&model, params());
    saved.prefill(0, &text(1, 30).into()).unwrap();
    saved.save(0, &[], &path).unwrap();
    let refusal = |ctx: &mut Context, path: &Path| {
        let Err(Error::Load { source, .. }) = ctx.load(0, path) else { panic!("it was not refused") };
        assert_eq!(ctx.history(0).unwrap(), text(2, 9));
        source
    };

    let (mut ctx, bytes) = (filled(&model, params()), fs::read(&path).unwrap());
    let mut refusal_of = |bytes: &[u8]| {
        fs::write(&other, bytes).unwrap();
        refusal(&mut ctx, &other)
    };
    for at in (12..bytes.len()).step_by(97) {
        assert_eq!(refusal_of(&bytes[..at]), LoadError::Damaged);
        assert_eq!(refusal_of(&[&bytes[..at], &[!bytes[at]], &bytes[at + 1..]].concat()), LoadError::Damaged);
    }
    assert_eq!(refusal_of(&[&bytes[..], b"\n"].concat()), LoadError::Damaged);
    assert!(matches!(
        refusal_of(&[&bytes[..8], &[2], &bytes[9..]].concat()),
        LoadError::Newer { version: 2, .. }
    ));
    assert_eq!(refusal_of(b""), LoadError::Format);
    assert_eq!(refusal_of(&ggml_sampler::sys::LLAMA_SESSION_MAGIC.to_le_bytes()), LoadError::LlamaCpp);
    assert_eq!(refusal_of(&ggml_sampler::sys::LLAMA_STATE_SEQ_MAGIC.to_le_bytes()), LoadError::LlamaCpp);
    assert!(after(&mut ctx, 0, 7) == after(&mut filled(&model, params()), 0, 7));

    derived::edit(&tiny.path(), &other, c"blk.1.attn_k.weight", |weights| weights[100] += 0.01);
    let mut adapted = filled(&model, params());
    adapted.set_adapters(&Lora::new(1, 4).load(&model)).unwrap();
    for (mut ctx, what) in [
        (filled(&load(&other), params()), "(model: saved with"),
        (adapted, "adapters: saved with no adapter"),
        (
            filled(&model, params().cache_type_v(CacheType::F32)),
            "cache_type_v: saved with the default, now F32",
        ),
        (filled(&model, params().rope(RopeParams::default().freq_base(99.0))), "rope_freq_base"),
        (filled(&model, params().kv_unified(false).n_seq_max(2)), "separate caches"),
        (filled(&model, params().reproducible(false)), "reproducible"),
        (filled(&model, params().n_ctx(20)), "holds 29 tokens"),
    ] {
        let error = refusal(&mut ctx, &path).to_string();
        assert!(error.contains(what), "{error}");
    }

    // The model is known by its contents.
    fs::copy(tiny.path(), directory.path().join("renamed")).unwrap();
    filled(&load(&directory.path().join("renamed")), params()).load(0, &path).unwrap();
}

#[test]
fn a_hosts_own_model_is_known_by_its_fingerprint() {
    let (file, chain) = (scratch(), Chain::new().mirostat_v2(1.0, 0.9, 3));
    let context = |n_logits| {
        let model = Logits::scripted(&Device::cpu(), n_logits, |_: &[Token], logits: &mut [f32]| {
            (0..).zip(logits).for_each(|(id, logit)| *logit = -0.3 * id as f32);
        });
        let mut ctx = Context::with_forward(model, &chain, ContextParams::default()).unwrap();
        ctx.set_chain(0, Some(chain.clone())).map(|()| ctx).unwrap()
    };
    let (mut first, mut second) = (context(30), context(30));
    let token = draw(&mut first, 0, 0, 10)[9];
    first.save(0, &[], &file).unwrap();
    second.load(0, &file).unwrap();
    second.set_chain(0, Some(chain.clone())).unwrap();
    assert_eq!(draw(&mut second, 0, token, 40), draw(&mut first, 0, token, 40));
    assert_fails(context(31).load(0, &file), "(model: saved with");
}

#[cfg(unix)]
#[test]
fn a_private_file_stays_private() {
    let (file, model) = (scratch(), load(&Tiny::new(Arch::Dense).path()));
    Context::new(&model, &telling(), params()).unwrap().save(0, &[], &file).unwrap();
    assert_eq!(
        std::os::unix::fs::PermissionsExt::mode(&file.metadata().unwrap().permissions()) & 0o777,
        0o600
    );
}

#[test]
fn a_failed_save_leaves_no_file() {
    let (directory, model) = (TempDir::new().unwrap(), load(&Tiny::new(Arch::Dense).path()));
    let mut ctx = Context::new(&model, &telling(), params()).unwrap();
    fs::create_dir(directory.path().join("taken")).unwrap();
    for name in ["taken", "missing/saved"] {
        assert!(matches!(ctx.save(0, &[], directory.path().join(name)), Err(Error::Io { .. })));
    }
    assert_fails(ctx.save(0, &[5000], directory.path().join("saved")), "pending token");
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 1);
}

#[cfg(unix)]
#[test]
fn a_link_is_saved_through_even_before_its_file_exists() {
    let (directory, model) = (TempDir::new().unwrap(), load(&Tiny::new(Arch::Dense).path()));
    let (mut ctx, link) =
        (Context::new(&model, &telling(), params()).unwrap(), directory.path().join("link"));
    std::os::unix::fs::symlink("saved", &link).unwrap();
    for pending in [500, 600] {
        ctx.save(0, &[pending], &link).unwrap();
        assert!(link.is_symlink());
        assert_eq!(ctx.load(0, directory.path().join("saved")).unwrap(), [pending]);
    }
}

#[test]
fn a_generator_keeps_a_conversation_for_the_adapters_that_had_it() {
    let (file, model) = (scratch(), load(&Tiny::new(Arch::Dense).path()));
    let generator = || Generator::new(Context::new(&model, &endless(0), params().n_seq_max(2)).unwrap());
    let adapter = Lora::new(1, 4).load(&model);
    let request = |prompt: Vec<Token>| Request::new(prompt, endless(1)).max_tokens(10).adapters(&adapter);
    let (mut first, mut second) = (generator(), generator());
    assert_fails(first.save(&request(text(1, 30)), &[], &file), "not cached");
    let answer = serve(&mut first, [request(text(1, 30)), request(text(2, 30))]).remove(0).0;
    // Whoever has only the same start gets nothing of this conversation.
    assert_fails(first.save(&request(text(1, 30)), &[], &file), "not cached");
    assert_eq!(first.save(&request(text(1, 30)), &answer, &file).unwrap(), 39);

    second.load(&file).unwrap();
    let next = request([text(1, 30), answer, text(3, 5)].concat());
    let served = serve(&mut second, [next.clone().adapters(Adapters::none()), next.clone()]);
    assert_eq!((served[0].1.cached_tokens, served[1].1.cached_tokens), (0, 39));
    assert_eq!(served[1].0, serve(&mut first, [next])[0].0);
}
