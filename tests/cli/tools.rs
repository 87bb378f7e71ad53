//! `graph`, `devices`, `convert` and `rpc-server`.

use std::net::{TcpListener, TcpStream};
use std::process::{Child, Stdio};
use std::time::Duration;

use crate::{command, generate, run};

#[test]
fn graph_and_devices_count_the_same_nodes() {
    for flags in
        [&["--n-vocab", "1000"][..], &["--n-vocab", "1000", "--portable", "--constrained", "--rows", "4"]]
    {
        let n_nodes = run(&[&["graph"], flags].concat(), "").ok().out.lines().count();
        let devices = run(&[&["devices"], flags].concat(), "").ok().out;
        let cpu = devices.lines().find(|line| line.starts_with("CPU: ")).unwrap();
        assert!(cpu.ends_with(&format!("runs the chain in {n_nodes} nodes")), "{n_nodes}: {cpu}");
    }
    let dot = run(&["graph", "--format", "dot", "--portable", "--typical", "0.5"], "").ok().out;
    assert!(dot.starts_with("digraph") && dot.contains("typical"), "{dot}");
    run(&["graph", "--n-vocab", "0"], "").fails_with("n_vocab");
}

#[test]
fn a_failed_conversion_leaves_nothing() {
    let directory = tempfile::tempdir().unwrap();
    let (model, output) = (directory.path().to_str().unwrap(), directory.path().join("out.gguf"));
    run(&["convert", model, "-o", output.to_str().unwrap()], "").fails_with("config.json");
    assert_eq!(directory.path().read_dir().unwrap().count(), 0);
    run(&["convert", "no such place"], "").fails_with("neither a directory");
}

#[cfg(unix)]
#[test]
#[allow(unsafe_code)]
fn a_signal_ends_a_conversion_cleanly_unless_it_is_ignored() {
    use std::io::Write;
    use std::os::unix::process::CommandExt;

    let model = tempfile::tempdir().unwrap();
    testkit::safetensors::Checkpoint::new().write(model.path());
    // The conversion waits at this pipe, by which time it has made its hidden folder.
    let pipe = model.path().join("tokenizer_config.json");
    assert!(std::process::Command::new("mkfifo").arg(&pipe).status().unwrap().success());

    for (signal, disposition, status, n_files) in [
        (libc::SIGHUP, libc::SIG_DFL, 129, 0),
        (libc::SIGINT, libc::SIG_DFL, 130, 0),
        (libc::SIGTERM, libc::SIG_DFL, 143, 0),
        (libc::SIGHUP, libc::SIG_IGN, 0, 1),
    ] {
        let output = tempfile::tempdir().unwrap();
        let mut command = command(&["convert", model.path().to_str().unwrap(), "-o", "model.gguf"]);
        // SAFETY: `signal` may be called between a fork and an exec.
        unsafe {
            command.current_dir(output.path()).pre_exec(move || {
                libc::signal(signal, disposition);
                Ok(())
            });
        }
        let child = command.spawn().unwrap();
        let mut settings = std::fs::File::options().write(true).open(&pipe).unwrap();
        // SAFETY: the process is our child, and has not been waited for.
        unsafe { libc::kill(child.id() as i32, signal) };
        settings.write_all(b"{}").unwrap();
        drop(settings);
        assert_eq!(child.wait_with_output().unwrap().status.code(), Some(status));
        assert_eq!(output.path().read_dir().unwrap().count(), n_files, "signal {signal}");
    }
}

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn a_remote_device_gives_the_same_tokens() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (endpoint, port) =
        listener.local_addr().map(|address| (address.to_string(), address.port().to_string())).unwrap();
    let serve = ["rpc-server", "--port", &port, "-t", "1", "-d", "CPU"];
    run(&serve, "").fails_with("cannot listen");
    drop(listener);
    let mut server = Server(command(&serve).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
    while TcpStream::connect(&endpoint).is_err() {
        assert!(server.0.try_wait().unwrap().is_none(), "the server stopped");
        std::thread::sleep(Duration::from_millis(20));
    }

    let devices = run(&["devices", "--rpc", &endpoint, "--n-vocab", "1000"], "").ok().out;
    assert!(devices.starts_with(&format!("RPC0: {endpoint}")) && !devices.contains("does not"), "{devices}");
    let line = r#"{"logits": [0, 1, 2, 0.5], "params": {"seed": 1, "top_k": 3}, "draws": 200}"#;
    let tokens = |flags: &[&str]| run(&[&["sample"], flags].concat(), line).ok().lines()[0]["tokens"].take();
    assert_eq!(tokens(&["--rpc", &endpoint]), tokens(&[]));
    let (remote, local) = (generate::sample("-n 8 --rpc", &[&endpoint]), generate::sample("-n 8", &[]));
    assert_eq!(remote["tokens"], local["tokens"]);
    assert_ne!(
        remote["stats"]["sampling_nodes"], local["stats"]["sampling_nodes"],
        "it samples on the server"
    );
}
