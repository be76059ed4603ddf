//! `guest-racing-writer PATH` runs inside the guest. It overwrites all of PATH with direct I/O, from a
//! buffer that another thread keeps changing, as a database or a virtual machine may.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{env, io, thread};

use rustix::fs::OFlags;

const PAGE: usize = 4096;
const CHUNK: usize = 64 << 10;

fn main() -> io::Result<()> {
    let path = env::args().nth(1).ok_or(io::Error::other("usage: guest-racing-writer PATH"))?;
    let direct = OFlags::DIRECT.bits().cast_signed();
    let mut target = File::options().write(true).custom_flags(direct).open(path)?;
    let size = target.seek(SeekFrom::End(0))?;

    let memory = vec![1u8; CHUNK + PAGE];
    let buffer = &memory[memory.as_ptr().align_offset(PAGE)..][..CHUNK];
    // Only the kernel reads the buffer, and this lets it do the changing too.
    let own_memory = File::options().write(true).open("/proc/self/mem")?;
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            for count in (0u64..).take_while(|_| !is_done.load(Relaxed)) {
                let address = buffer.as_ptr().addr() as u64;
                own_memory
                    .write_all_at(&count.to_le_bytes(), address)
                    .expect("changing the buffer");
            }
        });
        let written = (0..size).step_by(CHUNK).try_for_each(|at| target.write_all_at(buffer, at));
        is_done.store(true, Relaxed);
        written
    })?;
    target.sync_all()
}
