//! `guest-tunnel ADDRESS SOCKET` runs inside the guest, which has no network, and lets it call a
//! server outside. It joins each connection to ADDRESS with one that the tests have made to SOCKET.

use std::net::{Shutdown, TcpListener};
use std::os::unix::net::UnixListener;
use std::{env, io, thread};

fn main() -> io::Result<()> {
    let [_, address, socket] = &env::args().collect::<Vec<_>>()[..] else {
        return Err(io::Error::other("usage: guest-tunnel ADDRESS SOCKET"));
    };
    let (callers, servers) = (TcpListener::bind(address)?, UnixListener::bind(socket)?);
    loop {
        let ((caller, _), (server, _)) = (callers.accept()?, servers.accept()?);
        caller.set_nodelay(true)?;
        let (mut from_caller, mut to_server) = (caller.try_clone()?, server.try_clone()?);
        thread::spawn(move || {
            let _ = io::copy(&mut from_caller, &mut to_server);
            to_server.shutdown(Shutdown::Write)
        });
        thread::spawn(move || {
            let _ = io::copy(&mut &server, &mut &caller);
            caller.shutdown(Shutdown::Both)
        });
    }
}
