//! ggml's RPC backend, made safe to connect to and to share.
//!
//! ggml aborts when a connection fails, and waits for ever on a silent server. So we first greet each server over a
//! socket of our own, and hand ggml only those that answer. Its client is not thread-safe either, so one process-wide
//! [`lock`] covers every use of a remote device.

use std::cell::RefCell;
use std::convert::Infallible;
use std::ffi::{CStr, CString, c_char};
use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, SocketAddrV4, TcpListener, TcpStream, ToSocketAddrs};
use std::path::Path;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ggml_sys as sys;
use parking_lot::{Mutex, ReentrantMutex, ReentrantMutexGuard};

use super::builder::new_context;
use super::device::{function, load_backends};
use super::{Device, Threads};
use crate::{Error, Result};

/// The version of the RPC protocol in the ggml that the crate binds.
const PROTOCOL_MAJOR: u8 = 7;
const PROTOCOL_MINOR: u8 = 0;
const COMMAND_HELLO: u8 = 14;
const COMMAND_DEVICE_COUNT: u8 = 15;
/// The size of the transport capabilities in a greeting. Zeros ask for plain TCP.
const CAPABILITIES_SIZE: usize = 24;
const TIMEOUT: Duration = Duration::from_secs(5);

type AddServer = unsafe extern "C-unwind" fn(*const c_char) -> sys::ggml_backend_reg_t;
type StartServer =
    unsafe extern "C-unwind" fn(*const c_char, *const c_char, usize, usize, *mut sys::ggml_backend_dev_t);

type Connections = RefCell<Vec<Connection>>;
/// The open connections. Their mutex is also the RPC [`lock`].
static CONNECTIONS: ReentrantMutex<Connections> = ReentrantMutex::new(RefCell::new(Vec::new()));
/// Lets a process that uses no server skip the lock.
static EVER_CONNECTED: AtomicBool = AtomicBool::new(false);

/// Holds the RPC [`lock`]. It is empty if the process has never connected to a server.
#[must_use]
pub(crate) struct Guard(Option<ReentrantMutexGuard<'static, Connections>>);

/// Takes the RPC lock, which must be held around every use of a remote device. It is process-wide and reentrant.
///
/// The client remembers each device's last graph without a lock, so two threads could make the
/// server run the wrong one.
pub(crate) fn lock() -> Guard {
    Guard(EVER_CONNECTED.load(Ordering::Acquire).then(|| CONNECTIONS.lock()))
}

/// Makes the client send its next graph in full to the servers of `devices`. Call this after freeing a buffer on them,
/// before the lock is released.
///
/// Freeing a buffer makes a server drop its stored graphs. The client does not know that, so it would ask for its last
/// graph to be run again, and abort when the server hangs up.
pub(crate) fn forget_graphs<'a>(devices: impl IntoIterator<Item = &'a Device>) {
    let remote: Vec<_> = devices.into_iter().filter(|device| device.is_remote()).map(Device::raw).collect();
    if !remote.is_empty()
        && let Guard(Some(connections)) = lock()
    {
        let connections = connections.borrow();
        let affected = connections.iter().filter(|it| it.devices().any(|device| remote.contains(&device)));
        affected.flat_map(|connection| &connection.links).for_each(DeviceLink::forget_graph);
    }
}

/// The devices of the connected servers whose endpoints `keep` picks.
pub(super) fn devices_where(keep: impl Fn(&str) -> bool) -> Vec<Device> {
    let Guard(Some(connections)) = lock() else { return Vec::new() };
    let raw: Vec<_> =
        connections.borrow().iter().filter(|it| keep(&it.endpoint)).flat_map(Connection::devices).collect();
    // SAFETY: the devices came from ggml's RPC backend.
    raw.into_iter().map(|raw| unsafe { Device::from_raw(raw) }).collect()
}

/// The devices of the server at `endpoint`, which is connected first if need be.
pub(super) fn connect(endpoint: &str) -> Result<Vec<Device>> {
    let fail = |reason| Error::Rpc { endpoint: endpoint.into(), reason };
    // SAFETY: the type is that in ggml-rpc.h.
    let add_server: AddServer = unsafe { rpc_function(c"ggml_backend_rpc_add_server") }.map_err(fail)?;
    // Servers are identified by address. Under two names one server would get two connections, and it would never serve
    // the second.
    let addresses = resolve(endpoint)?;
    let names: Vec<_> = addresses.iter().map(ToString::to_string).collect();

    // A greeting can take seconds, so it has a lock of its own. The RPC lock would hold up running contexts.
    static CONNECTING: Mutex<()> = Mutex::new(());
    let _connecting = CONNECTING.lock();
    let known = devices_where(|endpoint| names.iter().any(|name| name == endpoint));
    if !known.is_empty() {
        return Ok(known);
    }
    let (address, n_devices) = greet_any(&addresses).map_err(fail)?;
    EVER_CONNECTED.store(true, Ordering::Release);
    let connections = CONNECTIONS.lock();
    let connection = Connection::open(address, n_devices, add_server).map_err(fail)?;
    connections.borrow_mut().push(connection);
    Ok(devices_where(|endpoint| endpoint == address.to_string()))
}

/// Serves `devices` to RPC clients at `address`, one client at a time, until the process ends.
///
/// The protocol has no authentication, and a client can run code on the server: listen on loopback
/// or on a network that you trust. `threads` applies to a CPU device. Large weights are kept in
/// `cache_dir`, which spares sending them again. ggml prints its progress to standard output.
///
/// # Errors
/// [`Error::Invalid`] for port 0, a bad thread count, or a device list that is empty or has a remote
/// device. [`Error::Io`] if `cache_dir` cannot be created. [`Error::Rpc`] if ggml was built without
/// RPC, the address cannot be listened on, or the server stops.
pub fn serve(
    address: SocketAddrV4,
    devices: &[Device],
    threads: usize,
    cache_dir: Option<&Path>,
) -> Result<Infallible> {
    let fail = |reason| Error::Rpc { endpoint: address.to_string(), reason };
    // SAFETY: the type is that in ggml-rpc.h.
    let start: StartServer = unsafe { rpc_function(c"ggml_backend_rpc_start_server") }.map_err(fail)?;
    Threads::check(threads)?;
    if address.port() == 0 {
        return Err(Error::invalid("port", 0, "must be chosen, since ggml does not report the one it gets"));
    }
    if devices.is_empty() || devices.iter().any(Device::is_remote) {
        return Err(Error::invalid("devices", format!("{devices:?}"), "must be one or more local devices"));
    }
    let cache_dir = cache_dir.map(create_cache_dir).transpose()?;
    // ggml would not say why it cannot listen.
    drop(TcpListener::bind(address).map_err(|error| fail(format!("cannot listen: {error}")))?);
    if !address.ip().is_loopback() {
        tracing::warn!("RPC has no authentication: anyone who reaches {address} can run code here");
    }

    let endpoint = c_endpoint(address);
    let cache_dir = cache_dir.as_deref().map_or(ptr::null(), CStr::as_ptr);
    let mut raw: Vec<_> = devices.iter().map(Device::raw).collect();
    // SAFETY: the strings and the `raw.len()` devices outlive the call.
    let stopped =
        sys::catch(|| unsafe { start(endpoint.as_ptr(), cache_dir, threads, raw.len(), raw.as_mut_ptr()) });
    Err(fail(stopped.map_or_else(|exception| exception.0, |()| "ggml stopped serving".into())))
}

fn create_cache_dir(dir: &Path) -> Result<CString> {
    let name = dir.to_str().and_then(|name| CString::new(name).ok());
    let name = name.ok_or_else(|| Error::invalid("cache_dir", dir.display(), "must be UTF-8 without NUL"))?;
    std::fs::create_dir_all(dir).map_err(|source| Error::Io { path: dir.into(), source })?;
    Ok(name)
}

fn c_endpoint(address: SocketAddrV4) -> CString {
    CString::new(address.to_string()).expect("an address has no NUL")
}

/// Looks up a function of the RPC backend. The error says how to build ggml with that backend.
///
/// # Safety
/// `F` must be the pointer type of the RPC backend's function `name`.
unsafe fn rpc_function<F: Copy>(name: &CStr) -> Result<F, String> {
    load_backends();
    // SAFETY: the registry is null or valid, and the caller vouches for `F`.
    unsafe { function(sys::ggml_backend_reg_by_name(c"RPC".as_ptr()), name) }.ok_or_else(|| {
        "this ggml has no RPC backend; run `cargo clean -p llama-cpp-sys-2`, and build with \
         GGML_RPC=ON GGML_RPC_RDMA=OFF in the environment"
            .into()
    })
}

/// The IPv4 addresses of `endpoint`, of which there is at least one. ggml has no IPv6.
fn resolve(endpoint: &str) -> Result<Vec<SocketAddrV4>> {
    let fail = |reason| Error::Rpc { endpoint: endpoint.into(), reason };
    if !endpoint.rsplit_once(':').is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok())
    {
        return Err(Error::invalid("RPC endpoint", endpoint, "must be host:port"));
    }
    let addresses: Vec<_> = endpoint
        .to_socket_addrs()
        .map_err(|error| fail(error.to_string()))?
        .filter_map(|address| if let SocketAddr::V4(address) = address { Some(address) } else { None })
        .collect();
    if addresses.is_empty() {
        return Err(fail("it has no IPv4 address, and ggml speaks only IPv4".into()));
    }
    Ok(addresses)
}

/// The first of `addresses` that has a usable server, and its number of devices.
fn greet_any(addresses: &[SocketAddrV4]) -> Result<(SocketAddrV4, usize), String> {
    let mut reason = String::new();
    for &address in addresses {
        reason = match greet(address) {
            Ok(0) => "it has no devices".into(),
            Ok(n_devices) => return Ok((address, n_devices)),
            Err(error) => match error.kind() {
                ErrorKind::WouldBlock | ErrorKind::TimedOut => {
                    format!("no answer in {TIMEOUT:?}; it is down, or busy with another client")
                }
                ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
                    format!("it hung up; it is not a ggml RPC server of protocol {PROTOCOL_MAJOR}")
                }
                _ => error.to_string(),
            },
        };
    }
    Err(reason)
}

/// Checks the server's protocol version, and returns its number of devices.
fn greet(address: SocketAddrV4) -> io::Result<usize> {
    let mut socket = TcpStream::connect_timeout(&address.into(), TIMEOUT)?;
    socket.set_read_timeout(Some(TIMEOUT))?;
    socket.set_write_timeout(Some(TIMEOUT))?;
    let [major, minor, ..]: [u8; 4 + CAPABILITIES_SIZE] =
        call(&mut socket, COMMAND_HELLO, &[0; CAPABILITIES_SIZE])?;
    if major != PROTOCOL_MAJOR || minor > PROTOCOL_MINOR {
        return Err(io::Error::other(format!(
            "it speaks protocol {major}.{minor}, not {PROTOCOL_MAJOR}.{PROTOCOL_MINOR}"
        )));
    }
    Ok(u32::from_ne_bytes(call(&mut socket, COMMAND_DEVICE_COUNT, &[])?) as usize)
}

/// Sends a command, and reads its response of `N` bytes. Request and response are each preceded by their length.
fn call<const N: usize>(socket: &mut TcpStream, command: u8, request: &[u8]) -> io::Result<[u8; N]> {
    socket.write_all(&[&[command][..], &(request.len() as u64).to_ne_bytes(), request].concat())?;
    let (mut size, mut response) = ([0; 8], [0; N]);
    socket.read_exact(&mut size)?;
    if u64::from_ne_bytes(size) != N as u64 {
        return Err(io::Error::other(format!("it is not a ggml RPC server of protocol {PROTOCOL_MAJOR}")));
    }
    socket.read_exact(&mut response)?;
    Ok(response)
}

/// Keeps the connection to a server open. The connection closes when its last lease is dropped.
pub(super) struct Lease {
    endpoint: String,
}

impl Lease {
    /// A lease on our connection to `endpoint`. `None` if there is none, because the host connected through ggml
    /// itself.
    pub(super) fn new(endpoint: &str) -> Option<Arc<Self>> {
        let connections = CONNECTIONS.lock();
        connections.borrow_mut().iter_mut().find(|connection| connection.endpoint == endpoint)?.n_leases += 1;
        Some(Arc::new(Self { endpoint: endpoint.into() }))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        CONNECTIONS.lock().borrow_mut().retain_mut(|connection| {
            connection.n_leases -= usize::from(connection.endpoint == self.endpoint);
            connection.n_leases > 0
        });
    }
}

/// Our hold on one server, with a link to each of its devices.
struct Connection {
    endpoint: String,
    links: Vec<DeviceLink>,
    n_leases: usize,
}

impl Connection {
    fn open(address: SocketAddrV4, n_devices: usize, add_server: AddServer) -> Result<Self, String> {
        // SAFETY: the server has just answered, so ggml's own greeting will succeed. The indices are
        // below the registry's count.
        let links = unsafe {
            let registry = add_server(c_endpoint(address).as_ptr());
            // ggml keeps an endpoint's first list of devices for the life of the process.
            if registry.is_null() || sys::ggml_backend_reg_dev_count(registry) != n_devices {
                return Err("its number of devices has changed since this process first used it".into());
            }
            (0..n_devices).map(move |index| DeviceLink::new(sys::ggml_backend_reg_dev_get(registry, index)))
        };
        let links = links.collect::<Option<_>>().ok_or("it is out of memory")?;
        Ok(Self { endpoint: address.to_string(), links, n_leases: 0 })
    }

    fn devices(&self) -> impl Iterator<Item = sys::ggml_backend_dev_t> {
        self.links.iter().map(|link| link.device)
    }
}

/// A backend on one remote device, which keeps ggml's socket open. It has a graph of one node, for
/// [`forget_graph`](Self::forget_graph) to run.
struct DeviceLink {
    device: sys::ggml_backend_dev_t,
    backend: sys::ggml_backend_t,
    context: *mut sys::ggml_context,
    buffer: sys::ggml_backend_buffer_t,
    graph: *mut sys::ggml_cgraph,
}

// SAFETY: a link is reached only through the lock, and nothing in it belongs to a thread.
unsafe impl Send for DeviceLink {}

impl DeviceLink {
    /// `None` if the device has no room for the graph's two values.
    ///
    /// # Safety
    /// `device` must be a remote device whose server is listening.
    unsafe fn new(device: sys::ggml_backend_dev_t) -> Option<Self> {
        // SAFETY: the context has room for the two tensors and the graph.
        unsafe {
            let mem_size = 2 * sys::ggml_tensor_overhead() + sys::ggml_graph_overhead_custom(2, false);
            let context = new_context(mem_size);
            let graph = sys::ggml_new_graph_custom(context, 2, false);
            let input = sys::ggml_new_tensor_1d(context, sys::GGML_TYPE_F32, 1);
            sys::ggml_build_forward_expand(graph, sys::ggml_scale(context, input, 0.0));
            let backend = sys::ggml_backend_dev_init(device, ptr::null());
            let buffer = sys::ggml_backend_alloc_ctx_tensors(context, backend);
            Some(Self { device, backend, context, buffer, graph }).filter(|link| !link.buffer.is_null())
        }
    }

    /// Makes the client forget the uid of its last graph on this device, by running a graph that has no uid.
    fn forget_graph(&self) {
        // SAFETY: the graph is allocated on this backend.
        unsafe { sys::ggml_backend_graph_compute(self.backend, self.graph) };
    }
}

impl Drop for DeviceLink {
    fn drop(&mut self) {
        // SAFETY: the link owns all three, and a null buffer is ignored.
        unsafe {
            sys::ggml_backend_buffer_free(self.buffer);
            sys::ggml_backend_free(self.backend);
            sys::ggml_free(self.context);
        }
    }
}
