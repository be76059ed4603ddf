//! The two loops of a live copy: for as long as rounds get shorter, and for as long as there is time.

use std::thread;
use std::time::{Duration, Instant};

use crate::backing;
use crate::volume::Error;

/// After a round this short, another would hardly shorten the freeze.
const SHORT_ROUND: Duration = Duration::from_millis(10);
/// The rounds end once this many in a row have not been a tenth shorter than the shortest.
const MAX_ROUNDS_WITHOUT_GAIN: u32 = 3;
/// However slow the machine, there is time for this many tries.
const MIN_TRIES: u32 = 10;
const POLL_INTERVAL: Duration = Duration::from_micros(100);

/// Each round has to do what piled up during the one before, and says whether another may follow.
/// Returns their number.
pub fn until_short(mut round: impl FnMut() -> Result<bool, Error>) -> Result<u32, Error> {
    let (mut shortest, mut rounds, mut last_with_gain) = (Duration::MAX, 0, 0);
    loop {
        let began = Instant::now();
        let (may_repeat, took) = (round()?, began.elapsed());
        rounds += 1;
        if took < shortest / 10 * 9 {
            (shortest, last_with_gain) = (took, rounds);
        }
        if !may_repeat || took < SHORT_ROUND || rounds - last_with_gain == MAX_ROUNDS_WITHOUT_GAIN {
            return Ok(rounds);
        }
    }
}

/// Fails with [`Error::Torn`] if no try gives anything. The first may be long, and does not count.
pub fn within<T>(
    patience: Duration,
    may_continue: &dyn Fn() -> bool,
    mut try_once: impl FnMut() -> Result<Option<T>, Error>,
) -> Result<T, Error> {
    let (mut tries, mut began) = (0, None);
    while may_continue() {
        if let Some(result) = try_once()? {
            return Ok(result);
        }
        tries += 1;
        if began.get_or_insert_with(Instant::now).elapsed() > patience && tries >= MIN_TRIES {
            return Err(Error::Torn);
        }
        if tries > 1 {
            thread::sleep(POLL_INTERVAL);
        }
    }
    Err(backing::Error::CopyStopped.into())
}
