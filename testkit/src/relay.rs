//! A TCP relay on loopback that counts bytes, and can act as a slow or distant link.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

/// What the relay does to each direction. By default, nothing.
#[derive(Debug, Clone, Copy, Default)]
pub struct Link {
    pub bits_per_second: Option<f64>,
    /// One way, so half of a round trip.
    pub delay: Duration,
}

/// Bytes that have passed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Traffic {
    pub to_server: u64,
    pub to_client: u64,
}

#[derive(Default)]
struct Shared {
    link: Mutex<Link>,
    /// To the server, and to the client.
    counts: [AtomicU64; 2],
    closed: AtomicBool,
}

pub struct Relay {
    address: SocketAddr,
    shared: Arc<Shared>,
}

impl Relay {
    pub fn start(server: SocketAddr) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let relay = Self { address: listener.local_addr().unwrap(), shared: Arc::default() };
        let shared = relay.shared.clone();
        thread::spawn(move || {
            for client in listener.incoming().take_while(|_| !shared.closed.load(SeqCst)) {
                let (client, server) = (client.unwrap(), TcpStream::connect(server).unwrap());
                carry(&client, &server, 0, shared.clone());
                carry(&server, &client, 1, shared.clone());
            }
        });
        relay
    }

    /// Where clients connect.
    pub fn endpoint(&self) -> String {
        self.address.to_string()
    }

    /// Changes the link, also for connections that are open.
    pub fn set_link(&self, link: Link) {
        *self.shared.link.lock().unwrap() = link;
    }

    /// The traffic since this was last called.
    pub fn take_traffic(&self) -> Traffic {
        let [to_server, to_client] = self.shared.counts.each_ref().map(|count| count.swap(0, SeqCst));
        Traffic { to_server, to_client }
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.shared.closed.store(true, SeqCst);
        // Wakes the listener.
        let _ = TcpStream::connect(self.address);
    }
}

/// Carries one direction. Reading goes on while earlier bytes are under way, so delays overlap.
fn carry(from: &TcpStream, to: &TcpStream, direction: usize, shared: Arc<Shared>) {
    let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
    to.set_nodelay(true).unwrap();
    let (sender, under_way) = mpsc::sync_channel::<(Instant, Vec<u8>)>(256);
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        let mut free_at = Instant::now();
        while let Ok(len @ 1..) = from.read(&mut buffer) {
            shared.counts[direction].fetch_add(len as u64, SeqCst);
            let link = *shared.link.lock().unwrap();
            let seconds = link.bits_per_second.map_or(0.0, |rate| 8.0 * len as f64 / rate);
            free_at = free_at.max(Instant::now()) + Duration::from_secs_f64(seconds);
            if sender.send((free_at + link.delay, buffer[..len].to_vec())).is_err() {
                break;
            }
        }
    });
    thread::spawn(move || {
        for (arrival, bytes) in under_way {
            thread::sleep(arrival.saturating_duration_since(Instant::now()));
            if to.write_all(&bytes).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Write);
    });
}
