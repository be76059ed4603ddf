//! Runs inside the guest, and runs the scripts that the tests send over its serial port.

#[path = "../guest/wire.rs"]
mod wire;

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use wire::Kind;

fn main() -> io::Result<()> {
    let port = loop {
        match File::options().read(true).write(true).open("/dev/virtio-ports/relay") {
            Ok(port) => break port,
            Err(_) => thread::sleep(Duration::from_millis(100)),
        }
    };
    let mut frames = BufReader::new(port.try_clone()?);
    let port = &*Box::leak(Box::new(Mutex::new(port)));
    wire::send(port, 0, Kind::Exit, &[0])?;

    let mut inputs = HashMap::new();
    loop {
        let frame = wire::receive(&mut frames)?;
        if matches!(frame.kind, Kind::Start | Kind::Connect) {
            let (sender, input) = mpsc::channel();
            inputs.insert(frame.job, sender);
            let text = String::from_utf8_lossy(&frame.bytes).into_owned();
            let serve = if frame.kind == Kind::Start { run } else { connect };
            thread::spawn(move || {
                let status = serve(&text, input, port, frame.job).unwrap_or(127);
                wire::send(port, frame.job, Kind::Exit, &[status])
            });
        } else if frame.bytes.is_empty() {
            inputs.remove(&frame.job);
        } else if let Some(input) = inputs.get(&frame.job) {
            // The script may have ended.
            let _ = input.send(frame.bytes);
        }
    }
}

fn run(script: &str, input: Receiver<Vec<u8>>, port: &Mutex<File>, job: u32) -> Option<u8> {
    let mut shell = Command::new("sh");
    shell.args(["-ec", script]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = shell.spawn().ok()?;
    let (mut stdin, stdout, stderr) =
        (child.stdin.take()?, child.stdout.take()?, child.stderr.take()?);
    thread::spawn(move || input.iter().try_for_each(|bytes| stdin.write_all(&bytes)));
    thread::scope(|scope| {
        scope.spawn(|| wire::pump(stderr, port, job, Kind::Stderr));
        wire::pump(stdout, port, job, Kind::Stdout);
    });
    Some(child.wait().ok()?.code().map_or(u8::MAX, |code| code as u8))
}

fn connect(address: &str, input: Receiver<Vec<u8>>, port: &Mutex<File>, job: u32) -> Option<u8> {
    let socket = match address.starts_with('/') {
        true => UnixStream::connect(address).ok()?,
        // Reading, writing and shutting down are the same calls for both kinds.
        false => OwnedFd::from(TcpStream::connect(address).ok()?).into(),
    };
    let mut writer = socket.try_clone().ok()?;
    thread::spawn(move || {
        let _ = input.iter().try_for_each(|bytes| writer.write_all(&bytes));
        writer.shutdown(Shutdown::Write)
    });
    wire::pump(socket, port, job, Kind::Stdout);
    Some(0)
}
