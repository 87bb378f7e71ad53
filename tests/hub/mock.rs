//! A hub on loopback that serves one repository, `owner/repo`.

use std::collections::{BTreeMap, VecDeque};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::{Value, json};

const PAGE_LEN: usize = 3;

/// What goes wrong with one request for a file.
#[derive(Clone, Copy)]
pub enum Fault {
    /// The connection closes after this many bytes.
    Cut(usize),
    /// The connection goes silent after this many bytes, until the client leaves.
    Hang(usize),
    FlipByte,
    IgnoreRange,
    Status(u16),
    /// Status 429, for longer than a client should wait.
    RateLimit,
}

#[derive(Default)]
pub struct State {
    pub files: BTreeMap<String, Vec<u8>>,
    pub revision: u8,
    pub token: Option<String>,
    pub down: bool,
    /// Whether the files are listed, with their checksums hidden, to a client that may not fetch them.
    pub gated: bool,
    /// The header of each of the next replies, which refuse with status 429.
    pub rate_limits: VecDeque<&'static str>,
    pub faults: VecDeque<Fault>,
    pub n_requests: usize,
    /// Each file that was asked for, and from which byte.
    pub downloads: Vec<(String, usize)>,
}

pub struct Mock {
    pub url: String,
    state: Arc<Mutex<State>>,
}

impl Mock {
    pub fn new(files: BTreeMap<String, Vec<u8>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::new(Mutex::new(State { files, ..State::default() }));
        let shared = state.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let state = shared.clone();
                std::thread::spawn(move || serve(stream, &state));
            }
        });
        Self { url, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn downloaded(&self) -> Vec<String> {
        self.state().downloads.iter().map(|(name, _)| name.clone()).collect()
    }
}

fn serve(mut stream: TcpStream, state: &Mutex<State>) -> std::io::Result<()> {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let Some(target) = head.first().and_then(|line| line.split(' ').nth(1)) else { return Ok(()) };
    let header = |prefix: &str| head.iter().find_map(|line| line.strip_prefix(prefix));
    let offset = header("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap());

    let Reply { status, header, body, fault } =
        state.lock().unwrap().reply(target, header("authorization: Bearer "), offset);
    write!(
        stream,
        "HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {}\r\n{header}\r\n",
        body.len()
    )?;
    match fault {
        Some(Fault::Cut(len)) => stream.write_all(&body[..len]),
        Some(Fault::Hang(len)) => {
            stream.write_all(&body[..len]).and_then(|()| stream.peek(&mut [0]).map(drop))
        }
        _ => stream.write_all(&body),
    }
}

#[derive(Default)]
struct Reply {
    status: u16,
    header: String,
    body: Vec<u8>,
    fault: Option<Fault>,
}

impl State {
    fn reply(&mut self, target: &str, token: Option<&str>, offset: usize) -> Reply {
        self.n_requests += 1;
        let status = |status| Reply { status, ..Reply::default() };
        let json = |value: Value| Reply { body: value.to_string().into_bytes(), ..status(200) };
        let commit = format!("{:040x}", self.revision);
        let has_access = self.token.as_deref() == token;
        if self.down {
            status(503)
        } else if let Some(header) = self.rate_limits.pop_front() {
            Reply { header: format!("{header}\r\n"), ..status(429) }
        } else if !(has_access || self.gated && target.starts_with("/api/")) {
            status(if token.is_some() { 403 } else { 401 })
        } else if target == "/api/models/owner/repo/revision/main" {
            json(json!({"sha": commit}))
        } else if let Some(query) = target.strip_prefix(&format!("/api/models/owner/repo/tree/{commit}?")) {
            let start = query.split_once("cursor=").map_or(0, |(_, cursor)| cursor.parse().unwrap());
            let end = start + PAGE_LEN;
            let page =
                self.files.iter().take(end).skip(start).map(|(path, bytes)| entry(path, bytes, has_access));
            let mut reply =
                json(page.chain([json!({"type": "directory", "path": "d", "oid": commit})]).collect());
            if end < self.files.len() {
                reply.header = format!("link: <tree?recursive=true&cursor={end}>; rel=\"next\"\r\n");
            }
            reply
        } else if let Some(name) = target.strip_prefix(&format!("/owner/repo/resolve/{commit}/")) {
            Reply { header: format!("location: /storage/{name}\r\n"), ..status(302) }
        } else if let Some(name) = target.strip_prefix("/storage/") {
            let name = name.replace("%20", " ");
            let (mut body, fault) = (self.files[&name].clone(), self.faults.pop_front());
            self.downloads.push((name, offset));
            match fault {
                Some(Fault::Status(code)) => return status(code),
                Some(Fault::RateLimit) => {
                    return Reply { header: "retry-after: 4000\r\n".into(), ..status(429) };
                }
                Some(Fault::IgnoreRange) => return Reply { body, ..status(200) },
                Some(Fault::FlipByte) => body[offset] ^= 1,
                _ => {}
            }
            Reply { body: body.split_off(offset), fault, ..status(if offset > 0 { 206 } else { 200 }) }
        } else {
            status(404)
        }
    }
}

fn entry(path: &str, bytes: &[u8], has_access: bool) -> Value {
    let hex = |algorithm, bytes: &[u8]| -> String {
        digest(algorithm, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
    };
    let git_object = [format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat();
    let mut entry = json!({"type": "file", "path": path, "size": bytes.len(), "oid": hex(&SHA1_FOR_LEGACY_USE_ONLY, &git_object)});
    if path.ends_with(".gguf") || path.ends_with(".safetensors") {
        entry["lfs"] = json!({"oid": if has_access { hex(&SHA256, bytes) } else { "*".repeat(64) }});
    }
    entry
}
