//! The tests' end of the serial port: scripts in the guest, and its sockets brought out.

use std::collections::HashMap;
use std::io::{self, BufReader, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use super::WAIT_TIMEOUT;
use super::wire::{self, Frame, Kind};

/// The connection to one boot's relay.
pub(super) struct RelayConnection {
    port: Mutex<UnixStream>,
    jobs: Mutex<HashMap<u32, Sender<Frame>>>,
    next_job: AtomicU32,
}

impl RelayConnection {
    /// Waits for the relay's greeting.
    pub fn new(port: UnixStream) -> io::Result<Arc<Self>> {
        let mut frames = BufReader::new(port.try_clone()?);
        port.set_read_timeout(Some(2 * WAIT_TIMEOUT))?;
        wire::receive(&mut frames)?;
        port.set_read_timeout(None)?;

        let link = Arc::new(Self { port: port.into(), jobs: Mutex::default(), next_job: 1.into() });
        let reader = link.clone();
        thread::spawn(move || {
            while let Ok(frame) = wire::receive(&mut frames) {
                if let Some(job) = reader.jobs().get(&frame.job) {
                    let _ = job.send(frame);
                }
            }
            reader.jobs().clear();
        });
        Ok(link)
    }

    fn jobs(&self) -> MutexGuard<'_, HashMap<u32, Sender<Frame>>> {
        self.jobs.lock().unwrap()
    }

    pub fn start(self: &Arc<Self>, kind: Kind, script: &str) -> Job {
        let id = self.next_job.fetch_add(1, Ordering::Relaxed);
        let (sender, frames) = mpsc::channel();
        self.jobs().insert(id, sender);
        if wire::send(&self.port, id, kind, script.as_bytes()).is_err() {
            self.jobs().remove(&id);
        }
        let (stdout, stderr) = Default::default();
        Job { link: self.clone(), id, script: script.into(), frames, stdout, stderr }
    }
}

/// Joins each connection to `listener` with `address` in the guest that `link` then leads to.
pub(super) fn forward(
    listener: UnixListener,
    link: Arc<Mutex<Arc<RelayConnection>>>,
    address: &str,
) {
    let address = address.to_owned();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let job = link.lock().unwrap().start(Kind::Connect, &address);
            thread::spawn(move || job.join(&client));
        }
    });
}

/// A script that is running in the guest. Dropping it closes its input.
pub struct Job {
    link: Arc<RelayConnection>,
    id: u32,
    script: String,
    frames: Receiver<Frame>,
    stdout: Vec<u8>,
    stderr: Vec<u8>,
}

/// How a script ended.
#[derive(Debug)]
pub struct JobOutput {
    pub status: u8,
    /// Without the final newline.
    pub stdout: String,
    pub stderr: String,
}

impl Job {
    pub fn send(&self, bytes: &[u8]) {
        // If the guest is gone, waiting for the job says so.
        let _ = wire::send(&self.link.port, self.id, Kind::Stdin, bytes);
    }

    /// Waits until the script has printed `text`, and takes its output up to there.
    #[track_caller]
    pub fn expect(&mut self, text: &str) -> String {
        loop {
            if let Some(at) = self.stdout.windows(text.len()).position(|w| w == text.as_bytes()) {
                let rest = self.stdout.split_off(at + text.len());
                return lossy(&std::mem::replace(&mut self.stdout, rest));
            }
            if self.receive().is_some() {
                self.fail(&format!("ended without printing {text:?}"));
            }
        }
    }

    /// Like `expect`, but what has arrived so far does not count.
    #[track_caller]
    pub fn expect_next(&mut self, text: &str) {
        while let Ok(frame) = self.frames.try_recv() {
            if self.take(frame).is_some() {
                self.fail("has ended");
            }
        }
        self.stdout.clear();
        self.expect(text);
    }

    /// Closes the script's input and waits for it to end.
    #[track_caller]
    pub fn wait(mut self) -> JobOutput {
        let status = self.status();
        JobOutput { status, stdout: lossy(&self.stdout), stderr: lossy(&self.stderr) }
    }

    /// Like `wait`, for a script that must succeed. Returns its output.
    #[track_caller]
    pub fn finish(mut self) -> String {
        match self.status() {
            0 => lossy(&self.stdout),
            status => self.fail(&format!("ended with status {status}")),
        }
    }

    #[track_caller]
    fn status(&mut self) -> u8 {
        self.send(&[]);
        loop {
            if let Some(status) = self.receive() {
                return status;
            }
        }
    }

    /// Takes one frame. Returns the status if it was the last.
    #[track_caller]
    fn receive(&mut self) -> Option<u8> {
        match self.frames.recv_timeout(WAIT_TIMEOUT) {
            Ok(frame) => self.take(frame),
            Err(error) => self.fail(&format!("never ended ({error})")),
        }
    }

    fn take(&mut self, frame: Frame) -> Option<u8> {
        match frame.kind {
            Kind::Exit => return Some(frame.bytes[0]),
            Kind::Stdout => self.stdout.extend(frame.bytes),
            _ => self.stderr.extend(frame.bytes),
        }
        None
    }

    #[track_caller]
    fn fail(&self, how: &str) -> ! {
        let (stdout, stderr) = (lossy(&self.stdout), lossy(&self.stderr));
        panic!("in the guest, this {how}:\n{}\nstdout: {stdout}\nstderr: {stderr}", self.script)
    }

    fn join(self, mut client: &UnixStream) {
        let (port, id) = (&self.link.port, self.id);
        thread::scope(|scope| {
            scope.spawn(move || {
                wire::pump(client, port, id, Kind::Stdin);
                wire::send(port, id, Kind::Stdin, &[])
            });
            for frame in self.frames.iter().take_while(|frame| frame.kind != Kind::Exit) {
                if frame.kind == Kind::Stdout && client.write_all(&frame.bytes).is_err() {
                    break;
                }
            }
            let _ = client.shutdown(Shutdown::Both);
        });
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.send(&[]);
        self.link.jobs().remove(&self.id);
    }
}

fn lossy(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end().into()
}
