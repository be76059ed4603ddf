//! A way to the API server on which connections can go silent, as behind a failing load balancer.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::{fs, thread};

use serde_json::Value;

pub struct Proxy {
    pub kubeconfig: PathBuf,
    stalls: Arc<AtomicUsize>,
}

impl Proxy {
    pub fn start(direct: &Path) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut config: Value = serde_json::from_slice(&fs::read(direct).unwrap()).unwrap();
        let url = &mut config["clusters"][0]["cluster"]["server"];
        let server = url.as_str().unwrap().replace("https://", "");
        *url = format!("https://{}", listener.local_addr().unwrap()).into();
        let proxy = Self { kubeconfig: direct.with_extension("proxy"), stalls: Arc::default() };
        fs::write(&proxy.kubeconfig, config.to_string()).unwrap();

        let stalls = proxy.stalls.clone();
        thread::spawn(move || {
            for client in listener.incoming().map(Result::unwrap) {
                let server = TcpStream::connect(&server).unwrap();
                relay(client.try_clone().unwrap(), server.try_clone().unwrap(), stalls.clone());
                relay(server, client, stalls.clone());
            }
        });
        proxy
    }

    /// They stay open, and carry nothing more. New ones work.
    pub fn stall_open_connections(&self) {
        self.stalls.fetch_add(1, SeqCst);
    }
}

fn relay(mut from: TcpStream, mut to: TcpStream, stalls: Arc<AtomicUsize>) {
    let before = stalls.load(SeqCst);
    thread::spawn(move || {
        let mut buffer = [0; 16 << 10];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            if stalls.load(SeqCst) == before && to.write_all(&buffer[..length]).is_err() {
                return;
            }
        }
    });
}
