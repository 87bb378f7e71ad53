//! An RPC server for the CPU, in a child process on loopback. The child is this same program.

use std::io::{BufRead, BufReader, Read};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, SocketAddrV4, TcpListener, TcpStream};
use std::process::{self, Child, Command, Stdio};
use std::time::Duration;
use std::{env, io, thread};

use ggml_sampler::{Device, graph};

/// Set in the child, to its number of threads and of devices.
const CHILD: &str = "GGML_SAMPLER_TEST_SERVER";

/// Declare it before anything that uses it: ggml aborts when its server goes away.
pub struct Server {
    child: Child,
    pub address: SocketAddr,
}

impl Server {
    pub fn start() -> Self {
        Self::start_with(1, 1)
    }

    /// A server that offers the CPU `n_devices` times.
    pub fn start_with(threads: usize, n_devices: usize) -> Self {
        let mut child = Command::new(env::current_exe().unwrap())
            .args(["--exact", "server_child", "--ignored", "--nocapture"])
            .env(CHILD, format!("{threads} {n_devices}"))
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut log = BufReader::new(child.stderr.take().unwrap());
        let mut line = String::new();
        log.read_line(&mut line).unwrap();
        let address = line.trim().parse().unwrap_or_else(|_| panic!("the server said {line:?}"));
        thread::spawn(move || io::copy(&mut log, &mut io::stderr()));

        let mut server = Self { child, address };
        // `serve` first binds the port only to try it, and that listener resets what has connected. The real
        // one accepts a client that says nothing, and closes in good order. Wine can make a reset look like such a
        // close, so it takes two visits in a row to be sure.
        let visit = || {
            let mut stream = TcpStream::connect(address)?;
            stream.shutdown(Shutdown::Write)?;
            stream.read(&mut [0])
        };
        while visit().and_then(|_| visit()).is_err() {
            assert_eq!(server.child.try_wait().unwrap(), None, "the server did not start");
            thread::sleep(Duration::from_millis(5));
        }
        server
    }

    pub fn endpoint(&self) -> String {
        self.address.to_string()
    }

    pub fn devices(&self) -> Vec<Device> {
        Device::rpc(&self.endpoint()).unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Never returns in a server's child process. A benchmark calls it first, and a test program calls it from an ignored
/// test named `server_child`.
pub fn serve_if_child() {
    let Ok(sizes) = env::var(CHILD) else { return };
    let (threads, n_devices) = sizes.split_once(' ').unwrap();
    // The pipe closes even if the parent aborts.
    thread::spawn(|| {
        let _ = io::stdin().read(&mut [0]);
        process::exit(0);
    });
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap().port();
    let address = SocketAddrV4::new(Ipv4Addr::LOCALHOST, port);
    eprintln!("{address}");
    let devices = vec![Device::cpu(); n_devices.parse().unwrap()];
    let Err(error) = graph::serve(address, &devices, threads.parse().unwrap(), None);
    panic!("{error}");
}
