//! Models by name, against a mock of the hub.

mod mock;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};

use ggml_sampler::convert::ConvertError;
use ggml_sampler::hub::{Hub, HubError, ModelSource, Stage};
use ggml_sampler::{Error, Result};
use mock::{Fault, Mock};
use tempfile::TempDir;
use testkit::safetensors::Checkpoint;

struct Setup {
    mock: Mock,
    home: TempDir,
    hub: Hub,
}

impl Setup {
    fn new(files: impl IntoIterator<Item = (String, Vec<u8>)>) -> Self {
        let (mock, home) = (Mock::new(files.into_iter().collect()), TempDir::new().unwrap());
        let hub = Hub::new(home.path().join("hub")).endpoint(&mock.url);
        Self { mock, home, hub }
    }

    fn ggufs(names: &[&str]) -> Self {
        Self::new(names.iter().map(|&name| (name.to_owned(), contents(name))))
    }

    fn resolve(&self, name: &str) -> Result<PathBuf> {
        resolve(&self.hub, name)
    }

    /// The names of the cache's files that end in `suffix`.
    fn cached(&self, suffix: &str) -> Vec<String> {
        let (mut names, mut dirs) = (Vec::new(), vec![self.home.path().to_owned()]);
        while let Some(dir) = dirs.pop() {
            for path in fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()) {
                if path.is_dir() { dirs.push(path) } else { names.push(file_name(&path).to_owned()) }
            }
        }
        names.retain(|name| name.ends_with(suffix));
        names
    }

    /// Another process that resolves `name` through the environment.
    fn process(&self, name: &str) -> Command {
        self.as_child(Command::new(std::env::current_exe().unwrap()), name)
    }

    /// The same, after the shell command `prelude`.
    #[cfg(unix)]
    fn process_after(&self, prelude: &str, name: &str) -> Command {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("{prelude} exec \"$0\" \"$@\"")]).arg(std::env::current_exe().unwrap());
        self.as_child(shell, name)
    }

    fn as_child(&self, mut command: Command, name: &str) -> Command {
        command.args(["--ignored", "--exact", "child", "--nocapture"]).stdout(Stdio::piped()).env_clear();
        // Windows opens no socket without this.
        command.envs(std::env::var_os("SYSTEMROOT").map(|root| ("SYSTEMROOT", root)));
        command.env("HF_HOME", self.home.path()).env("HF_ENDPOINT", &self.mock.url).env("MODEL", name);
        command
    }
}

#[test]
#[ignore = "other tests run this in a process of its own"]
fn child() {
    let Ok(name) = std::env::var("MODEL") else { return };
    match name.parse::<ModelSource>().unwrap().resolve(|progress| println!("{progress:?}")) {
        Ok(path) => println!("resolved {}", path.display()),
        Err(error) => println!("failed: {error}"),
    }
}

fn stdout(command: &mut Command) -> String {
    String::from_utf8(command.output().unwrap().stdout).unwrap()
}

fn resolve(hub: &Hub, name: &str) -> Result<PathBuf> {
    hub.resolve(&name.parse()?, |_| ())
}

fn contents(name: &str) -> Vec<u8> {
    name.bytes().cycle().take(600_000).collect()
}

fn file_name(path: &Path) -> &str {
    path.file_name().unwrap().to_str().unwrap()
}

#[test]
fn names_and_paths_are_told_apart() {
    let parse = |text: &str| text.parse::<ModelSource>().unwrap();
    let ModelSource::Repo(repo) = parse("Owner/Re.po-1:q4_k_m") else { panic!("not a repository") };
    assert_eq!((repo.owner(), repo.name(), repo.quant()), ("Owner", "Re.po-1", Some("Q4_K_M")));
    for path in ["model", "models/m.gguf", "./a/b", "../b", "/a/b", "a/b/c", "a/..", "a/b:../c", "src/lib.rs"]
    {
        assert_eq!(parse(path), ModelSource::Path(path.into()));
    }
    assert!(matches!(parse("missing.gguf").resolve(|_| ()), Err(Error::Io { .. })));
    assert!(matches!(parse("src").resolve(|_| ()), Err(Error::Invalid { .. })));
    assert_eq!(parse("src/lib.rs").resolve(|_| ()).unwrap(), Path::new("src/lib.rs"));
}

#[test]
fn the_quantisation_picks_the_file_and_projectors_are_skipped() {
    let setup = Setup::ggufs(&[
        "mmproj-F16.gguf",
        "m-BF16.gguf",
        "my model.f16.gguf",
        "m-IQ4_NL.gguf",
        "m-Q4_K_M.gguf",
        "m-Q8_0.gguf",
    ]);
    for (name, file) in [
        ("owner/repo", "m-Q4_K_M.gguf"),
        ("owner/repo:q8_0", "m-Q8_0.gguf"),
        ("owner/repo:F16", "my model.f16.gguf"),
    ] {
        assert!(fs::read(setup.resolve(name).unwrap()).unwrap() == contents(file), "{name}");
    }
    assert_eq!(setup.mock.downloaded().len(), 3);
    for absent in ["owner/repo:Q4_K", "owner/repo:Q4_NL"] {
        let Err(Error::Hub(HubError::NoSuchModel { available, .. })) = setup.resolve(absent) else {
            panic!("{absent}")
        };
        assert_eq!(available.len(), 5);
    }
}

#[test]
fn all_shards_are_fetched_side_by_side() {
    let shards = ["Q8_0/m-00001-of-00003.gguf", "Q8_0/m-00002-of-00003.gguf", "Q8_0/m-00003-of-00003.gguf"];
    let setup = Setup::ggufs(&[&shards[..], &["m-Q4_K_M-00001-of-00002.gguf"]].concat());
    let first = setup.resolve("owner/repo").unwrap();
    assert!(first.ends_with(shards[0]));
    let last = first.with_file_name("m-00003-of-00003.gguf");
    assert!(fs::read(&last).unwrap() == contents(shards[2]));

    fs::remove_file(last.canonicalize().unwrap()).unwrap();
    setup.resolve("owner/repo").unwrap();
    assert_eq!(setup.mock.downloaded(), [shards[0], shards[1], shards[2], shards[2]]);
}

#[test]
fn a_resolved_model_needs_no_request_until_it_is_refreshed() {
    let setup = Setup::ggufs(&["m.gguf"]);
    let old = setup.resolve("owner/repo").unwrap();
    let n_requests = setup.mock.state().n_requests;
    setup.mock.state().revision = 1;
    setup.mock.state().files.insert("m.gguf".into(), b"new".to_vec());
    assert_eq!(setup.resolve("owner/repo").unwrap(), old);
    assert_eq!(setup.mock.state().n_requests, n_requests);

    let new = resolve(&setup.hub.clone().refresh(true), "owner/repo").unwrap();
    assert_eq!(fs::read(&new).unwrap(), b"new");
    assert_eq!(setup.resolve("owner/repo").unwrap(), new);
}

#[test]
fn cached_safetensors_convert_without_the_hub() {
    let setup = Setup::new(Checkpoint { n_shards: 3, ..Checkpoint::new() }.files());
    let offline = setup.hub.clone().offline(true);
    assert!(matches!(resolve(&offline, "owner/repo"), Err(Error::Hub(HubError::Offline { .. }))));
    assert_eq!(setup.mock.state().n_requests, 0);

    assert_eq!(file_name(&setup.resolve("owner/repo").unwrap()), "repo-Q8_0.gguf");
    setup.mock.state().down = true;
    assert_eq!(file_name(&resolve(&offline, "owner/repo:F16").unwrap()), "repo-F16.gguf");
    assert_eq!(file_name(&setup.resolve("owner/repo:Q4_0").unwrap()), "repo-Q4_0.gguf");
    assert!(matches!(setup.resolve("owner/repo:Q6_K"), Err(Error::Hub(HubError::Network { .. }))));
}

#[test]
fn another_architecture_is_refused_before_its_weights_are_fetched() {
    let mut checkpoint = Checkpoint::new();
    checkpoint.config["architectures"][0] = "Gemma3ForCausalLM".into();
    let setup = Setup::new(checkpoint.files());
    assert!(matches!(setup.resolve("owner/repo"), Err(Error::Convert(ConvertError::Unsupported { .. }))));
    assert_eq!(setup.mock.downloaded(), ["config.json"]);
}

#[test]
fn a_gated_repository_needs_its_token() {
    let setup = Setup::ggufs(&["m.gguf"]);
    assert!(matches!(setup.resolve("owner/typo"), Err(Error::Hub(HubError::Refused { status: 404, .. }))));
    setup.mock.state().token = Some("hf_mock".into());
    assert!(setup.resolve("owner/repo").unwrap_err().to_string().contains("HF_TOKEN"));
    assert!(!format!("{:?}", setup.hub.clone().token("hf_mock")).contains("hf_mock"));

    let elsewhere = setup.home.path().join("elsewhere");
    let output =
        stdout(setup.process("owner/repo").env("HF_TOKEN", "hf_mock").env("HF_HUB_CACHE", &elsewhere));
    let snapshots = elsewhere.join("models--owner--repo").join("snapshots");
    assert!(output.contains(&format!("resolved {}", snapshots.display())), "{output}");
    assert!(stdout(setup.process("owner/repo").env("HF_HUB_OFFLINE", "1")).contains("not in the cache"));
}

#[test]
fn a_gated_repository_that_lists_its_files_is_refused_and_not_empty() {
    for setup in [Setup::ggufs(&["m.gguf"]), Setup::new(Checkpoint::new().files())] {
        setup.mock.state().gated = true;
        setup.mock.state().token = Some("hf_mock".into());
        let status = |hub: &Hub| match resolve(hub, "owner/repo") {
            Err(Error::Hub(HubError::Refused { status, .. })) => status,
            other => panic!("{other:?}"),
        };
        assert_eq!([status(&setup.hub), status(&setup.hub.clone().token("hf_other"))], [401, 403]);
        resolve(&setup.hub.clone().token("hf_mock"), "owner/repo").unwrap();
    }
}

#[test]
fn a_rate_limit_is_waited_out_unless_it_is_too_long() {
    let setup = Setup::ggufs(&["m.gguf"]);
    for header in ["retry-after: 4000", r#"ratelimit: "api";r=0;t=4000"#] {
        setup.mock.state().rate_limits = [header].into();
        assert!(setup.resolve("owner/repo").unwrap_err().to_string().contains("try again in 4000 s"));
    }
    setup.mock.state().rate_limits = ["retry-after: 0"; 5].into();
    assert!(matches!(setup.resolve("owner/repo"), Err(Error::Hub(HubError::Network { .. }))));

    setup.mock.state().faults = [Fault::RateLimit].into();
    assert!(setup.resolve("owner/repo").is_err(), "a download asked again at once");

    setup.mock.state().rate_limits = ["retry-after: 1", "retry-after: 0"].into();
    let start = std::time::Instant::now();
    assert!(fs::read(setup.resolve("owner/repo").unwrap()).unwrap() == contents("m.gguf"));
    assert!(start.elapsed().as_secs() >= 1);
}

#[test]
fn a_drafter_beside_a_model_is_not_taken_for_it() {
    let drafters = ["mtp-m-Q4_K_M.gguf", "eagle3-m-Q4_K_M.gguf", "dflash-m-Q8_0.gguf", "m-dspark-Q8_0.gguf"];
    let setup = Setup::ggufs(&[&drafters[..], &["a-model-with-MTP-Q8_0.gguf"]].concat());
    assert_eq!(file_name(&setup.resolve("owner/repo").unwrap()), "a-model-with-MTP-Q8_0.gguf");
    assert!(matches!(setup.resolve("owner/repo:Q4_K_M"), Err(Error::Hub(HubError::NoSuchModel { .. }))));

    let setup = Setup::ggufs(&drafters[..1]);
    assert_eq!(file_name(&setup.resolve("owner/repo").unwrap()), drafters[0]);
    assert_eq!(file_name(&resolve(&setup.hub.clone().offline(true), "owner/repo").unwrap()), drafters[0]);
    setup.mock.state().files.insert("m-F16.gguf".into(), contents("m"));
    assert_eq!(file_name(&setup.resolve("owner/repo").unwrap()), "m-F16.gguf");
}

#[test]
fn a_tilde_and_variables_in_the_cache_s_path_are_expanded() {
    let setup = Setup::ggufs(&["m.gguf"]);
    let mut process = setup.process("owner/repo");
    process.envs([("HOME", setup.home.path()), ("USERPROFILE", setup.home.path())]);
    let output =
        stdout(process.env("HF_HOME", "~/$FOLDER").env("FOLDER", "cache").current_dir(setup.home.path()));
    assert!(setup.home.path().join("cache/hub/models--owner--repo").is_dir(), "{output}");
}

#[test]
fn a_broken_connection_is_resumed() {
    let setup = Setup::ggufs(&["m.gguf"]);
    setup.mock.state().faults =
        [Fault::Cut(1000), Fault::Status(500), Fault::Cut(500), Fault::IgnoreRange].into();
    let mut last = (0, 0);
    let path =
        setup.hub.resolve(&"owner/repo".parse().unwrap(), |progress| last = (progress.done, progress.total));
    assert!(fs::read(path.unwrap()).unwrap() == contents("m.gguf"));
    assert_eq!(last, (600_000, 600_000));
    let offsets: Vec<_> = setup.mock.state().downloads.iter().map(|&(_, offset)| offset).collect();
    assert_eq!(offsets, [0, 1000, 1000, 1500]);
}

#[test]
fn a_failing_hub_or_a_bad_checksum_leaves_no_model() {
    let setup = Setup::ggufs(&["m.gguf"]);
    setup.mock.state().faults = [Fault::Status(500); 3].into();
    assert!(matches!(setup.resolve("owner/repo"), Err(Error::Hub(HubError::Network { .. }))));
    setup.mock.state().faults = [Fault::FlipByte].into();
    assert!(matches!(setup.resolve("owner/repo"), Err(Error::Hub(HubError::BadData { .. }))));
    assert!(setup.cached(".gguf").is_empty() && setup.cached(".incomplete").is_empty());
    assert!(fs::read(setup.resolve("owner/repo").unwrap()).unwrap() == contents("m.gguf"));
}

#[test]
fn a_listed_path_cannot_leave_the_snapshot() {
    let setup = Setup::ggufs(&["../m.gguf"]);
    assert!(matches!(setup.resolve("owner/repo"), Err(Error::Hub(HubError::NoSuchModel { .. }))));
}

#[test]
fn threads_download_and_convert_once() {
    let setup = Setup::new(Checkpoint::new().files());
    let conversions = AtomicUsize::new(0);
    let work = || {
        setup.hub.resolve(&"owner/repo".parse().unwrap(), |progress| {
            if progress.stage == Stage::Convert && progress.done == progress.total {
                conversions.fetch_add(1, Ordering::Relaxed);
            }
        })
    };
    let paths = std::thread::scope(|scope| {
        [(); 6].map(|()| scope.spawn(work)).map(|job| job.join().unwrap().unwrap())
    });
    assert!(paths.iter().all(|path| *path == paths[0]));
    assert_eq!(conversions.into_inner(), 1);
    assert_eq!(setup.mock.downloaded().len(), Checkpoint::new().files().len());
}

#[test]
fn a_waiting_process_takes_over_from_one_that_is_killed() {
    use std::io::{BufRead, BufReader};

    let setup = Setup::ggufs(&["m.gguf"]);
    setup.mock.state().faults = [Fault::Hang(4000)].into();
    let mut first = setup.process("owner/repo").spawn().unwrap();
    let mut lines = BufReader::new(first.stdout.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().contains("done: 4000,")));

    let path = setup.hub.resolve(&"owner/repo".parse().unwrap(), |progress| {
        if progress.stage == Stage::Wait {
            first.kill().unwrap();
        }
    });
    first.wait().unwrap();
    assert!(fs::read(path.unwrap()).unwrap() == contents("m.gguf"));
    assert_eq!(setup.mock.state().downloads[1..], [("m.gguf".to_owned(), 4000)]);
}

/// A limit on the size of files fails a write part-way, as a full disk does. Unless its signal is
/// ignored, it kills the process there.
#[cfg(unix)]
#[test]
fn a_full_disk_or_a_killed_conversion_leaves_no_broken_entry() {
    const FULL: &str = "trap '' XFSZ; ulimit -f 64;";
    const FATAL: &str = "ulimit -c 0; ulimit -f 64;";
    let setup = Setup::new(Checkpoint::new().files());

    assert!(stdout(&mut setup.process_after(FULL, "owner/repo")).contains("File too large"));
    assert!(setup.cached(".safetensors").is_empty() && setup.cached(".incomplete").is_empty());

    setup.resolve("owner/repo").unwrap();
    assert!(stdout(&mut setup.process_after(FULL, "owner/repo:F16")).contains("F16.gguf: File too large"));
    assert!(setup.cached("F16.gguf").is_empty() && setup.cached(".incomplete").is_empty());

    assert!(!setup.process_after(FATAL, "owner/repo:F16").output().unwrap().status.success());
    assert_eq!((setup.cached("F16.gguf").len(), setup.cached(".incomplete").len()), (0, 1));
    setup.resolve("owner/repo:F16").unwrap();
    assert_eq!((setup.cached("F16.gguf").len(), setup.cached(".incomplete").len()), (1, 0));
}

#[test]
fn a_projector_is_fetched_only_when_it_is_wanted() {
    let both = |hub: &Hub, name: &str| hub.resolve_with_projector(&name.parse().unwrap(), |_| ());
    let names =
        |(model, projector): (PathBuf, PathBuf)| [model, projector].map(|path| file_name(&path).to_owned());
    let projectors =
        ["mmproj-m-2B-f16.gguf", "mmproj-m-4B-BF16.gguf", "mmproj-m-4B-Q8_0.gguf", "mmproj-m-4B-f16.gguf"];
    let setup = Setup::ggufs(&[&projectors[..], &["m-4B-Q8_0.gguf"]].concat());
    setup.resolve("owner/repo").unwrap();
    assert_eq!(setup.cached(".gguf"), ["m-4B-Q8_0.gguf"]);
    for hub in [setup.hub.clone(), setup.hub.clone().offline(true)] {
        assert_eq!(names(both(&hub, "owner/repo").unwrap()), ["m-4B-Q8_0.gguf", "mmproj-m-4B-f16.gguf"]);
    }

    // The checkpoint that a conversion has left is enough for the projector's.
    let setup = Setup::new(Checkpoint::new().with_vision().files());
    setup.resolve("owner/repo").unwrap();
    assert_eq!(
        names(both(&setup.hub.clone().offline(true), "owner/repo:F16").unwrap()),
        ["repo-F16.gguf", "mmproj-repo-F16.gguf"]
    );

    for setup in [Setup::ggufs(&["m-Q8_0.gguf"]), Setup::new(Checkpoint::new().files())] {
        assert!(matches!(both(&setup.hub, "owner/repo"), Err(Error::Hub(HubError::NoProjector { .. }))));
        assert!(setup.cached(".gguf").is_empty() && setup.cached(".safetensors").is_empty());
    }
    let setup = Setup::new(Checkpoint::new().files());
    setup.resolve("owner/repo").unwrap();
    assert!(matches!(
        both(&setup.hub.offline(true), "owner/repo"),
        Err(Error::Hub(HubError::NoProjector { .. }))
    ));
}
