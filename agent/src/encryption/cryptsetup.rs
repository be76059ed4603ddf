//! Runs cryptsetup. It gets the passphrase through a pipe, and its memory from a budget.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;

use blockagent_proto::LUKS_HEADER_BYTES;

use super::header::{self, NEW_SUBSYSTEM, SUBSYSTEM};
use super::{Error, Found, Header, Passphrase};
use crate::crash;
use crate::device::{BlockDevice, crypt};
use crate::filesystem::DirectFile;
use crate::id::VolumeId;
use crate::sys::{self, Failure, IoContext};
use crate::tool::{self, Budget, Exit, Share, Tool, Tools};

pub const CRYPTSETUP: Tool =
    Tool { name: "cryptsetup", package: "cryptsetup", version_arguments: &["--version"] };

/// For argon2id. cryptsetup's default is up to 1 GiB, and seconds, for each volume.
const DERIVATION_BYTES: u64 = 32 << 20;
/// What cryptsetup itself takes.
const PROGRAM_BYTES: u64 = 8 << 20;
/// For all that run at once. Another driver's keyslot that needs more is opened alone.
static MEMORY: Budget = Budget::new(128 << 20);

const WRONG_PASSPHRASE: i32 = 2;

/// A device that has a LUKS header, or is about to get one.
pub struct LuksDevice<'a> {
    pub tools: &'a Tools,
    pub id: &'a VolumeId,
    pub device: &'a BlockDevice,
}

impl LuksDevice<'_> {
    /// What the device has of a header. Only reads.
    pub fn find_header(&self) -> Result<Found, Failure> {
        self.read(header::find)
    }

    /// The header that it starts with. Reads one block of a device that has none.
    pub fn first_header(&self) -> Result<Option<Header>, Failure> {
        Ok(match self.read(header::read)? {
            Found::Header(header) => Some(header),
            _ => None,
        })
    }

    pub fn header(&self) -> Result<Header, Error> {
        let damaged = |how| Error::DamagedHeader { device: self.device.stable_path.clone(), how };
        match self.find_header()? {
            Found::Header(header) => Ok(header),
            Found::Damaged(how) => Err(damaged(how)),
            Found::Marker(_) | Found::Nothing => Err(damaged("it has gone")),
        }
    }

    /// Makes the volume's dm-crypt device.
    pub fn open(&self, header: &Header, passphrase: &Passphrase) -> Result<(), Error> {
        if header.has_integrity {
            return Err(Error::HasIntegrity(self.device.stable_path.clone()));
        }
        let _memory = take_memory(header.derivation_bytes)?;
        // With the key in the kernel's keyring, growth would need the passphrase again.
        let options = "--type luks --allow-discards --disable-keyring --disable-external-tokens";
        let (name, file) = (crypt::name(self.id), &self.device.file);
        let exit = self.run("open", options, file, Some(&name), Some(passphrase))?;
        if exit.code == WRONG_PASSPHRASE {
            let (device, ends_in_newline) =
                (self.device.stable_path.clone(), passphrase.ends_in_newline());
            return Err(Error::WrongPassphrase { device, ends_in_newline });
        }
        self.check("open", exit)?;
        crash::point("luks.opened");
        Ok(())
    }

    /// Returns once the header durably has no format intent.
    pub fn clear_format_intent(&self) -> Result<(), Error> {
        if self.header()?.is_new() {
            let (options, file) = (format!("--subsystem {SUBSYSTEM}"), &self.device.file);
            self.check("config", self.run("config", &options, file, None, None)?)?;
            self.device.flush()?;
            crash::point("luks.intent_cleared");
        }
        Ok(())
    }

    /// Covers a [`Self::format`], and the file in memory that it fills.
    pub(super) fn take_memory_to_format() -> Result<Share<'static>, Error> {
        take_memory(DERIVATION_BYTES + LUKS_HEADER_BYTES)
    }

    /// Writes a header for the device to `file`. All that decides its layout is spelt out.
    pub(super) fn format(&self, file: &File, passphrase: &Passphrase) -> Result<(), Error> {
        let options = format!(
            "--type luks2 --cipher aes-xts-plain64 --key-size 512 --hash sha256 --pbkdf argon2id \
             --pbkdf-memory {} --pbkdf-force-iterations 4 --pbkdf-parallel 1 --force-password \
             --luks2-metadata-size 16384 --offset {} --sector-size {} --subsystem {NEW_SUBSYSTEM}",
            DERIVATION_BYTES >> 10,
            LUKS_HEADER_BYTES / 512,
            self.device.node.sector_size(),
        );
        self.check("luksFormat", self.run("luksFormat", &options, file, None, Some(passphrase))?)
    }

    fn read(&self, read: fn(&DirectFile) -> io::Result<Found>) -> Result<Found, Failure> {
        let found = DirectFile::reader(&self.device.file).and_then(|direct| read(&direct));
        found.doing(format_args!("read the start of {}", self.device.node))
    }

    fn run(
        &self,
        action: &str,
        options: &str,
        file: &File,
        name: Option<&str>,
        passphrase: Option<&Passphrase>,
    ) -> Result<Exit, Error> {
        let program = self.tools.programs.usable(CRYPTSETUP).map_err(tool::Error::from)?;
        let pipe = passphrase.map(pipe_with).transpose().doing("pass the passphrase on")?;
        let (file, pipe) = (file.as_fd(), pipe.as_ref().map(AsFd::as_fd));
        let path = |fd| sys::fd_path(fd).display().to_string();

        let fixed = [action, "--batch-mode"].into_iter().chain(options.split_whitespace());
        let mut args: Vec<_> = fixed.map(str::to_owned).collect();
        args.extend(pipe.map(|pipe| format!("--key-file={}", path(pipe))));
        args.extend([path(file)].into_iter().chain(name.map(str::to_owned)));
        let inherited = Vec::from_iter([file].into_iter().chain(pipe));
        let Exit { code, output } = self.tools.run(self.id, &program, &args, &inherited)?;
        let shown = self.device.stable_path.to_string_lossy();
        Ok(Exit { code, output: output.replace(&path(file), &shown) })
    }

    fn check(&self, action: &'static str, exit: Exit) -> Result<(), Error> {
        match exit.code {
            0 => Ok(()),
            _ => Err(Error::ToolFailed { action, device: self.device.stable_path.clone(), exit }),
        }
    }
}

fn take_memory(bytes: u64) -> Result<Share<'static>, Error> {
    MEMORY.take(bytes + PROGRAM_BYTES).ok_or(Error::Busy)
}

/// Any pipe has room for the longest passphrase, so nobody need be reading yet.
fn pipe_with(passphrase: &Passphrase) -> io::Result<io::PipeReader> {
    let (reader, mut writer) = io::pipe()?;
    writer.write_all(&passphrase.0).map(|()| reader)
}
