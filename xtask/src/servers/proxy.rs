//! A loopback proxy for HTTP/1.1 that delays requests, drops some, and counts what passes.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;
use std::time::Duration;

const BUFFER_LEN: usize = 256 << 10;
/// Dropped requests take turns: one gets no answer, and the next an answer that ends after this many bytes.
const CUT_AFTER: u64 = 20_000;

/// It serves until the process ends.
pub(super) struct Proxy {
    address: SocketAddr,
    shared: Arc<Shared>,
}

/// What has passed a proxy.
pub(super) struct Traffic {
    pub(super) requests: u64,
    pub(super) dropped: u64,
    pub(super) bytes_down: u64,
}

#[derive(Default)]
struct Shared {
    delay: Duration,
    drop_every: u64,
    requests: AtomicU64,
    dropped: AtomicU64,
    bytes_down: AtomicU64,
}

impl Proxy {
    pub(super) fn start(server: SocketAddr, delay: Duration, drop_every: u64) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let shared = Arc::new(Shared {
            delay,
            drop_every,
            ..Shared::default()
        });
        let proxy = Self {
            address: listener.local_addr()?,
            shared: shared.clone(),
        };
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let shared = shared.clone();
                thread::spawn(move || Connection::relay(client, server, &shared));
            }
        });
        Ok(proxy)
    }

    pub(super) fn endpoint(&self) -> String {
        format!("http://{}", self.address)
    }

    /// The traffic since the last call.
    pub(super) fn take_traffic(&self) -> Traffic {
        let Shared {
            requests,
            dropped,
            bytes_down,
            ..
        } = &*self.shared;
        let [requests, dropped, bytes_down] =
            [requests, dropped, bytes_down].map(|count| count.swap(0, SeqCst));
        Traffic {
            requests,
            dropped,
            bytes_down,
        }
    }
}

struct Connection<'a> {
    client: TcpStream,
    server: TcpStream,
    shared: &'a Shared,
    /// Clients do not pipeline, so the first bytes after an answer begin a request.
    is_answered: AtomicBool,
    /// How much more of the current answer may pass.
    allowance: AtomicU64,
}

impl<'a> Connection<'a> {
    fn relay(client: TcpStream, server: SocketAddr, shared: &'a Shared) -> io::Result<()> {
        let server = TcpStream::connect(server)?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let connection = Self {
            client,
            server,
            shared,
            is_answered: true.into(),
            allowance: 0.into(),
        };
        let close = |_| {
            [&connection.client, &connection.server]
                .map(|stream| stream.shutdown(Shutdown::Both).is_ok())
        };
        thread::scope(|scope| {
            scope.spawn(|| close(connection.pass_requests()));
            close(connection.pass_answers());
        });
        Ok(())
    }

    fn pass_requests(&self) -> io::Result<()> {
        let shared = self.shared;
        let mut buffer = vec![0; BUFFER_LEN];
        while let len @ 1.. = (&self.client).read(&mut buffer)? {
            if self.is_answered.swap(false, SeqCst) {
                let number = shared.requests.fetch_add(1, SeqCst) + 1;
                let is_dropped = number.is_multiple_of(shared.drop_every);
                self.allowance.store(
                    if is_dropped {
                        number / shared.drop_every % 2 * CUT_AFTER
                    } else {
                        u64::MAX
                    },
                    SeqCst,
                );
                thread::sleep(shared.delay);
            }
            (&self.server).write_all(&buffer[..len])?;
        }
        Ok(())
    }

    fn pass_answers(&self) -> io::Result<()> {
        let mut buffer = vec![0; BUFFER_LEN];
        while let len @ 1.. = (&self.server).read(&mut buffer)? {
            let passed = self.allowance.load(SeqCst).min(len as u64);
            self.allowance.fetch_sub(passed, SeqCst);
            self.is_answered.store(true, SeqCst);
            self.shared.bytes_down.fetch_add(passed, SeqCst);
            (&self.client).write_all(&buffer[..passed as usize])?;
            if passed < len as u64 {
                self.shared.dropped.fetch_add(1, SeqCst);
                break;
            }
        }
        Ok(())
    }
}
