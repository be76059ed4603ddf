//! `wipe` and `forget`, which both show what is there and ask before they act.

use std::io::{self, IsTerminal, Write};

use blockagent_proto::{Client, v1};
use serde_json::json;

use super::Session;
use crate::cli::Repair;
use crate::error::{Error, Result};
use crate::find;
use crate::show::{self, words};

#[derive(Clone, Copy)]
pub enum Kind {
    Wipe,
    Forget,
}

impl Session {
    pub(super) async fn repair(&self, kind: Kind, args: &Repair) -> Result {
        let volume = match kind {
            Kind::Wipe => find::volume(&self.agent, &args.volume).await?,
            Kind::Forget => find::volume_or_absent_disk(&self.agent, &args.volume).await?,
        };
        let partition = args.partition.unwrap_or(0);
        let name = match partition {
            0 => words::label(&volume).to_owned(),
            number => format!("partition {number} of {}", words::label(&volume)),
        };
        let (verb, done, question) = match kind {
            Kind::Wipe => ("wipe", "Wiped", format!("Wipe {name}? Its data will be lost.")),
            Kind::Forget => (
                "forget",
                "Forgot",
                format!("Forget {name}? If it reads as empty, its next mount will format it."),
            ),
        };

        let (_, found) = self.send_repair(kind, &volume, partition, true).await?;
        let mut text = vec![match found.is_empty() {
            true => format!("Found nothing to {verb} for {name}."),
            false => format!("Found for {name}:"),
        }];
        text.extend(found.iter().map(|phrase| format!("  {phrase}")));
        if args.dry_run || found.is_empty() {
            return self.report(&json!({"id": volume.id, "changed": false, "found": found}), &text);
        }
        if !args.yes {
            text.drain(..).for_each(|line| show::note(&line));
            confirm(&question)?;
        }
        let (changed, found) = self.send_repair(kind, &volume, partition, false).await?;
        text.push(format!("{done} {name}."));
        self.report(&json!({"id": volume.id, "changed": changed, "found": found}), &text)
    }

    /// Whether it changed anything, and what it found.
    async fn send_repair(
        &self,
        kind: Kind,
        volume: &v1::Volume,
        partition: u32,
        dry_run: bool,
    ) -> Result<(bool, Vec<String>)> {
        let volume = find::reference(volume);
        Ok(match kind {
            Kind::Wipe => {
                let request = v1::WipeVolumeRequest { volume, partition, dry_run };
                let reply = self.agent.call(request, Client::wipe_volume).await?;
                (reply.changed, reply.found)
            }
            Kind::Forget => {
                let request = v1::ForgetVolumeRequest { volume, partition, dry_run };
                let reply = self.agent.call(request, Client::forget_volume).await?;
                (reply.changed, reply.found)
            }
        })
    }
}

fn confirm(question: &str) -> Result {
    // Piped input may be a script's own data, so only a person or --yes can agree.
    if !io::stdin().is_terminal() {
        let problem = "nothing was changed: there is no terminal to ask on; add --yes to go ahead";
        return Err(Error::Refused(problem.to_owned()));
    }
    write!(io::stderr(), "{} [y/N] ", show::escape(question))?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(Error::Refused("nothing was changed".to_owned())),
    }
}
