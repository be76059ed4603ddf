//! `guest-ledger write PATH` runs inside the guest, and writes a [`Ledger`] until its input ends. It
//! pauses now and then, as a raw volume's copy needs, and keeps the number of its last synced write in
//! `/run/synced`. `guest-ledger verify PATH` checks a copy, and prints the number of its last write.

use std::path::Path;
use std::time::Duration;
use std::{env, fs, io, thread};

use blockagent_tests::Ledger;

fn main() -> io::Result<()> {
    match &Vec::from_iter(env::args())[..] {
        [_, verb, path] if verb == "verify" => println!("{}", Ledger::verify(Path::new(path))),
        [_, verb, path] if verb == "write" => write(Ledger::create(Path::new(path)))?,
        _ => return Err(io::Error::other("usage: guest-ledger write|verify PATH")),
    }
    Ok(())
}

fn write(mut ledger: Ledger) -> io::Result<()> {
    let input = thread::spawn(|| io::read_to_string(io::stdin()));
    while !input.is_finished() {
        (0..20).for_each(|_| ledger.write_next());
        ledger.sync();
        fs::write("/run/synced.new", ledger.written.to_string())?;
        fs::rename("/run/synced.new", "/run/synced")?;
        if ledger.written == 20 {
            println!("writing");
        }
        thread::sleep(Duration::from_millis(50));
    }
    Ok(())
}
