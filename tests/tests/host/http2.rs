//! A gRPC client written frame by frame, to send what no library will.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use blockagent_tests::WAIT_TIMEOUT;

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const PING: u8 = 6;
const GOAWAY: u8 = 7;
const WINDOW_UPDATE: u8 = 8;

const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;

pub struct Connection {
    pub socket: UnixStream,
    authority: String,
    /// The stream id of the latest call.
    stream: u32,
}

impl Connection {
    /// Its `:authority` is the socket's percent-encoded path, as kubelet's is. The server may send
    /// no message until [`Self::read_reply`] asks for it.
    pub fn open(path: &Path) -> Self {
        let mut socket = UnixStream::connect(path).unwrap();
        socket.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
        socket.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").unwrap();
        let authority = path.to_str().unwrap().replace('/', "%2F");
        let mut connection = Self { socket, authority, stream: 0 };
        let initial_window_of_zero = [0, 4, 0, 0, 0, 0];
        connection.send(SETTINGS, 0, 0, &initial_window_of_zero);
        connection
    }

    /// Sends a request's headers, and not its message.
    pub fn begin_request(&mut self, method: &str) {
        self.send_headers(method, END_HEADERS);
    }

    /// Sends headers that end the request, but promises more of them.
    pub fn begin_headers(&mut self, method: &str) {
        self.send_headers(method, END_STREAM);
    }

    /// Sends an empty request, and waits for the headers of its reply.
    pub fn start_call(&mut self, method: &str) {
        self.begin_request(method);
        self.send(DATA, END_STREAM, self.stream, &[0; 5]);
        self.read_until(HEADERS);
    }

    /// The bytes of the reply to the latest call, which must be a unary one.
    pub fn read_reply(&mut self) -> String {
        self.send(WINDOW_UPDATE, 0, self.stream, &60_000_u32.to_be_bytes());
        let reply = self.read_until(DATA);
        self.read_until(HEADERS);
        String::from_utf8_lossy(&reply).into()
    }

    /// Returns once the server has read all that was sent.
    pub fn ping(&mut self) {
        self.send(PING, 0, 0, &[0; 8]);
        self.read_until(PING);
    }

    /// The error code with which the server resets the latest call. Panics if it answers instead.
    pub fn read_reset(&mut self) -> u32 {
        loop {
            match self.read_frame() {
                (RST_STREAM, code) => return u32::from_be_bytes(code.try_into().unwrap()),
                (HEADERS | GOAWAY, _) => panic!("the server answered, or closed the connection"),
                _ => {}
            }
        }
    }

    fn send_headers(&mut self, method: &str, flags: u8) {
        let fields = [
            [":method", "POST"],
            [":scheme", "http"],
            [":path", method],
            [":authority", &self.authority],
            ["content-type", "application/grpc"],
            ["te", "trailers"],
        ];
        let text = |text: &str| [&[text.len() as u8], text.as_bytes()].concat();
        let block = fields.map(|[name, value]| [vec![0], text(name), text(value)].concat());
        self.stream = (self.stream + 1) | 1;
        self.send(HEADERS, flags, self.stream, &block.concat());
    }

    fn send(&mut self, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
        let length = u32::try_from(payload.len()).unwrap().to_be_bytes();
        let frame = [&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat();
        self.socket.write_all(&frame).unwrap();
    }

    fn read_until(&mut self, kind: u8) -> Vec<u8> {
        loop {
            let (found, payload) = self.read_frame();
            let is_reset = matches!(found, RST_STREAM | GOAWAY);
            assert!(!is_reset, "{} reset the stream or the connection", self.authority);
            if found == kind {
                return payload;
            }
        }
    }

    /// Returns the next frame's type and payload.
    fn read_frame(&mut self) -> (u8, Vec<u8>) {
        let mut head = [0; 9];
        self.socket.read_exact(&mut head).unwrap();
        let mut payload = vec![0; u16::from_be_bytes([head[1], head[2]]).into()];
        self.socket.read_exact(&mut payload).unwrap();
        (head[3], payload)
    }
}
