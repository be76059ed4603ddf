//! From an open device to a mounted filesystem: gathers the evidence, gets a plan, and runs it.

use super::growth::{self, NOT_GROWN};
use super::{Error, Outcome, Stack, Volume, encrypted, fsck};
use crate::backing::{self, FreeSpace, Properties};
use crate::encryption;
use crate::filesystem::plan::{self, NoPlan, OptionalStep, Plan, StageMode, Step};
use crate::filesystem::{self, Filesystem, FormatOptions, History, UnmountedDevice};
use crate::mount::{self, DetachedMount, MountContext, MountOptions};

/// What a caller asks of a volume's filesystem.
#[derive(Clone, Debug)]
pub struct FilesystemRequest {
    /// `None` accepts whichever supported filesystem is there.
    pub filesystem: Option<Filesystem>,
    pub options: MountOptions,
    pub format: FormatOptions,
}

/// Returns a mount of the top of the stack that is not yet attached to any path.
pub fn mount_filesystem(
    stack: &Stack<'_>,
    properties: Properties,
    want: &FilesystemRequest,
    mode: StageMode,
) -> Result<Outcome<(Filesystem, DetachedMount)>, Error> {
    let plan_and_run = || {
        let (plan, is_short_of_space) = make_plan(stack, properties, want, mode)?;
        let Volume { id, shared, .. } = stack.volume;
        let unmounted = UnmountedDevice {
            tools: &shared.tools,
            id,
            device: stack.top(),
            filesystem: plan.filesystem,
        };
        PlanRunner { stack, unmounted, want, properties, mode, is_short_of_space }.run(plan)
    };
    plan_and_run().map_err(|error| explain_if_out_of_space(stack.volume, error))
}

/// Also returns whether the backing is short of space.
fn make_plan(
    stack: &Stack<'_>,
    properties: Properties,
    want: &FilesystemRequest,
    mode: StageMode,
) -> Result<(Plan, bool), Error> {
    let (Volume { id, backing, shared, .. }, device) = (stack.volume, stack.top());
    let header = stack.is_encrypted().then(|| stack.luks().header()).transpose()?;
    let has_old_header = header.as_ref().is_some_and(|it| !it.is_new());
    let request = plan::Request {
        wanted: want.filesystem,
        created_for: properties.created_for,
        history: backing.history(stack.history_key())?,
        has_old_header,
        mode,
        config_forbids_format: shared.settings.never_format,
        mount_option_forbids_format: want.options.never_format,
        // Its unwritten blocks are noise, which can look like a signature. It is never formatted.
        noise_is_blank: properties.noise_is_blank || has_old_header,
        is_short_of_space: backing.make_room_to_mount(id) == FreeSpace::Short,
    };
    let evidence = match &header {
        Some(header) => encrypted::gather_evidence(stack, header, request.history)?,
        None => backing.gather_evidence(id, device, request.history)?,
    };
    match plan::plan(&evidence, &request) {
        Ok(plan) => Ok((plan, request.is_short_of_space)),
        Err(NoPlan::GrowthInterrupted) => Err(Error::GrowthInterrupted),
        Err(NoPlan::Refused(refusal)) => {
            let (device, refusal) = (device.stable_path.clone(), Box::new(refusal));
            Err(filesystem::Error::Refused { device, refusal }.into())
        }
    }
}

struct PlanRunner<'a> {
    stack: &'a Stack<'a>,
    unmounted: UnmountedDevice<'a>,
    want: &'a FilesystemRequest,
    properties: Properties,
    mode: StageMode,
    is_short_of_space: bool,
}

impl PlanRunner<'_> {
    fn run(&self, plan: Plan) -> Result<Outcome<(Filesystem, DetachedMount)>, Error> {
        // This comes first, so that a bad mount option is found before anything is written. Before
        // Linux 5.17, ext4 reads its options only when it mounts.
        let context = self.mount_context()?;
        let formatted = plan.before_mount.iter().any(|step| matches!(step, Step::Format(_)));
        plan.before_mount.into_iter().try_for_each(|step| self.run_step(step))?;
        let (mut outcome, mut mount) =
            (Outcome { formatted, ..Outcome::default() }, self.mount(context)?);
        for step in plan.after_mount {
            (outcome, mount) = outcome.then(self.run_optional_step(step, mount)?).take_value();
        }
        Ok(outcome.with_value((plan.filesystem, mount)))
    }

    fn run_step(&self, step: Step) -> Result<(), Error> {
        let (volume @ Volume { id, backing, .. }, device) = (self.stack.volume, self.stack.top());
        let repair = || fsck::repair(volume, &self.unmounted, self.is_short_of_space);
        match step {
            Step::Format(proof) => {
                let _udev = self.stack.bottom().lock_against_udev();
                let record_intent = |intent| Ok(backing.record_format_intent(id, device, intent)?);
                let project_quota = self.want.options.has("prjquota");
                let options = FormatOptions { project_quota, ..self.want.format.clone() };
                self.unmounted.format(proof, &options, record_intent)
            }
            Step::EraseMarker => Ok(backing.erase_format_marker(device)?),
            Step::ReplayJournal => self.mount(self.mount_context()?).map(drop),
            Step::RepairIfErrorsRemain { had_errors } => {
                let has_errors = self.unmounted.read_superblock()?.map(|it| it.has_errors);
                if has_errors.unwrap_or(had_errors) { repair() } else { Ok(()) }
            }
            Step::Repair => repair(),
            Step::RepairInterruptedGrowth => {
                let repaired = repair();
                // The growth would do the same damage again once an operator has repaired this.
                if let Err(Error::Filesystem(filesystem::Error::NeedsRepair { .. })) = repaired {
                    growth::record_failure(self.stack, device.node.size())?;
                }
                repaired
            }
            Step::SetUsedFlag => {
                self.stack.clear_format_intent()?;
                Ok(backing.update_history(self.stack.history_key(), &|it| {
                    *it = History {
                        used: true,
                        growth_failed_at_size: it.growth_failed_at_size,
                        ..History::default()
                    }
                })?)
            }
        }
    }

    /// The outcome's value is the mount, which is a new one after an offline growth.
    fn run_optional_step(
        &self,
        step: OptionalStep,
        mount: DetachedMount,
    ) -> Result<Outcome<DetachedMount>, Error> {
        let Volume { id, backing, .. } = self.stack.volume;
        if step == OptionalStep::Reallocate {
            let consequence = "the image is not wholly allocated";
            return Ok(
                Outcome::warn_on_error(consequence, backing.reallocate(id)).with_value(mount)
            );
        }
        let open = mount.open_root(self.stack.top().node.number)?;
        match growth::grow_online(self.stack, self.unmounted.filesystem, &open) {
            Err(Error::Filesystem(filesystem::Error::NotOnline(_)))
                if step == OptionalStep::GrowOnlineOrOffline =>
            {
                drop((open, mount));
                let outcome = growth::grow_offline(self.stack, &self.unmounted)?;
                Ok(outcome.with_value(self.mount(self.mount_context()?)?))
            }
            grown => Ok(Outcome::warn_on_error(NOT_GROWN, grown).with_value(mount)),
        }
    }

    /// Has the kernel accept the mount options, without touching the device.
    fn mount_context(&self) -> Result<MountContext, Error> {
        let (filesystem, options) = (self.unmounted.filesystem, &self.want.options);
        // An encrypted volume's tables must be zeroed, and its zeros punch no holes.
        let is_preallocated = self.properties.is_preallocated && !self.stack.is_encrypted();
        let ours = filesystem.own_mount_options(is_preallocated);
        Ok(MountContext::new(filesystem.name(), ours, options, self.mode.read_only)?)
    }

    fn mount(&self, context: MountContext) -> Result<DetachedMount, Error> {
        // Someone may have begun a repair while a tool ran.
        self.stack.volume.backing.check_no_other_writer(self.stack.volume.id)?;
        context.mount(self.stack.top()).map_err(|mut error| {
            if let mount::Error::Refused { advice: unknown @ None, .. } = &mut error {
                *unknown = self.unmounted.explain_refused_mount(&self.want.options);
            }
            error.into()
        })
    }
}

/// The kernel and the tools see a full pool only as I/O errors, and their advice would mislead.
pub(super) fn explain_if_out_of_space(volume: Volume<'_>, error: Error) -> Error {
    use filesystem::Error::{NeedsRepair, System, ToolFailed};
    let may_be_a_failed_write = matches!(
        error,
        Error::Mount(mount::Error::Refused { .. })
            | Error::Filesystem(ToolFailed { .. } | NeedsRepair { .. } | System(_))
            | Error::Backing(backing::Error::Filesystem(System(_)))
            | Error::Encryption(encryption::Error::System(_))
            | Error::System(_)
    );
    match may_be_a_failed_write.then(|| volume.backing.out_of_space_error(volume.id)).flatten() {
        Some(out_of_space) => {
            tracing::warn!("while the pool is full: {error}");
            out_of_space.into()
        }
        None => error,
    }
}
