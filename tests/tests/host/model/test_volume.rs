//! A real volume, paired with the model that it is checked against.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use blockagent_tests::csi::node_client::NodeClient;
use blockagent_tests::*;

use super::{Backing, Contents, Model, Phase, Pod, Step, data_of};

pub struct TestVolume<'a> {
    pub node: &'a Node,
    pub model: Model,
    pub volume: Volume,
    pub disk: Option<Disk>,
    name: String,
}

impl<'a> TestVolume<'a> {
    pub const TEAR_DOWN: [Step; 3] =
        [Step::Unpublish(Pod::Writer), Step::Unpublish(Pod::Reader), Step::Unstage];

    /// A node whose agent behaves as the model expects, whatever the machine allows.
    pub fn node(pool: Pool) -> NodeBuilder {
        Node::builder().pool(pool, 8 * GIB).without_capability("sys_resource")
    }

    pub fn new(node: &'a Node, name: &str, backing: Backing, access: Access) -> Self {
        let model = Model::new(backing, access);
        let disk = (backing == Backing::Disk).then(|| node.disk(name, model.size(0)));
        let volume = match disk {
            Some(_) => node.disks().volume(name, access),
            None => node.local().volume(&Node::id_of("pool", name), access),
        };
        Self { node, model, volume, disk, name: name.into() }
    }

    /// Takes the step as kubelet would, and checks its answer and all that it left.
    #[track_caller]
    pub fn run_step(&mut self, step: Step) {
        self.prepare(step);
        let result = retry(|| self.call(step, WAIT_TIMEOUT));
        self.check_outcome(step, &result);
    }

    /// Does the cloud provider's part of a step, which is to grow the disk.
    pub fn prepare(&mut self, step: Step) {
        if let (Step::Grow(growths), Some(disk)) = (step, &self.disk) {
            self.model.contents.growths = self.model.contents.growths.max(growths);
            disk.grow(self.model.size(self.model.contents.growths));
        }
    }

    /// One call, unchecked.
    pub fn call(&self, step: Step, deadline: Duration) -> Result<(), Status> {
        let (volume, agent) =
            (self.volume.with_deadline(deadline), self.node.api.with_deadline(deadline));
        let reference = Some(api::VolumeRef { id: volume.id.clone(), ..Default::default() });
        let create = |source, name: &str, size| {
            volume.csi.create_from(source, name, size, volume.access).map(drop)
        };
        let result = match step {
            Step::Create if self.model.backing == Backing::Preallocated => {
                create(Source::Preallocated, &self.name, self.model.size(0))
            }
            Step::Create => create(Source::Empty, &self.name, self.model.size(0)),
            Step::Delete => volume.delete(),
            // Kubelet makes the staging folder, and blockctl leaves that to the agent.
            Step::Stage if self.disk.is_some() => {
                fs::create_dir_all(volume.staging.parent().unwrap()).unwrap();
                let request = volume.stage_request();
                volume.csi.socket.node(request, NodeClient::node_stage_volume).map(drop)
            }
            Step::Stage => volume.stage(),
            Step::Unstage => volume.unstage(),
            Step::Publish(pod) => {
                fs::create_dir_all(volume.staging.parent().unwrap()).unwrap();
                self.pod(pod).with_deadline(deadline).publish()
            }
            Step::Unpublish(pod) => self.pod(pod).with_deadline(deadline).unpublish(),
            Step::Write(seed) => {
                volume.write(&data_of(seed));
                Ok(())
            }
            Step::Grow(growths) | Step::GrowOffline(growths) => {
                let size =
                    api::SizeRange { required_bytes: self.model.size(growths), limit_bytes: 0 };
                let request = api::ExpandVolumeRequest {
                    volume: reference,
                    size: Some(size),
                    offline_only: matches!(step, Step::GrowOffline(_)),
                    ..Default::default()
                };
                agent.agent(request, AgentClient::expand_volume).map(drop)
            }
            Step::Snapshot => volume.snapshot(&self.name).map(drop),
            Step::DeleteSnapshot => volume.csi.delete_snapshot(&self.snapshot_id()),
            Step::Restore => create(Source::Snapshot(&self.snapshot_id()), &self.copy_name(), 0),
            Step::Clone => create(Source::Volume(&volume.id), &self.copy_name(), 0),
            Step::Wipe => {
                let request = api::WipeVolumeRequest { volume: reference, ..Default::default() };
                agent.agent(request, AgentClient::wipe_volume).map(drop)
            }
            Step::Forget => {
                let request = api::ForgetVolumeRequest { volume: reference, ..Default::default() };
                agent.agent(request, AgentClient::forget_volume).map(drop)
            }
        };
        // tonic's name for a connection that broke.
        result.map_err(|status| match status.code() {
            Code::Unknown => Status::unavailable(status.message()),
            _ => status,
        })
    }

    /// Checks a step's final answer, and all that it left.
    #[track_caller]
    pub fn check_outcome(&mut self, step: Step, result: &Result<(), Status>) {
        let context = format!("{step:?} on {} {:?} gave {result:?}", self.name, self.model);
        assert_eq!(Self::code(result), self.model.apply(step), "{context}");
        assert_eq!(self.observed_state(), self.model.expected_state(), "{context}");
        if matches!(step, Step::Snapshot | Step::Clone) && !self.mounts_nothing() {
            assert!(!kernel::is_frozen(&self.volume.staging), "{context}");
        }
        if matches!(step, Step::Restore | Step::Clone) {
            assert_eq!(self.check_copy(step), result.is_ok(), "{context}");
        }
    }

    /// Continues with whichever of the models matches the volume's observed state.
    #[track_caller]
    pub fn adopt_matching_model(&mut self, models: &[Model]) {
        let observed = self.observed_state();
        let Some(&model) = models.iter().find(|model| model.expected_state() == observed) else {
            panic!("{}: {observed:#?} is none of {models:#?}", self.name)
        };
        self.model = model;
    }

    /// If the step has made a copy, checks its data and deletes it. Returns whether it had.
    pub fn check_copy(&self, step: Step) -> bool {
        let mut copy = Self::new(self.node, &self.copy_name(), Backing::Sparse, self.model.access);
        let exists = copy.image().exists();
        if exists {
            let contents: Contents = match step {
                Step::Restore => self.model.snapshot.unwrap(),
                _ => self.model.contents,
            };
            copy.model = Model { phase: Phase::New, contents, ..copy.model };
            copy.finish();
        }
        exists
    }

    /// Checks the data of the volume and of its snapshot, and removes both.
    pub fn finish(mut self) {
        if self.model.phase != Phase::Absent {
            self.run_step(Step::Stage);
            if self.model.access == Access::Block {
                self.run_step(Step::Publish(Pod::Writer));
            }
            for pod in [Pod::Writer, Pod::Reader] {
                if self.model.published[pod as usize] {
                    self.run_step(Step::Unpublish(pod));
                }
            }
            self.run_step(Step::Unstage);
            self.check_image();
        }
        if self.model.snapshot.is_some() {
            self.run_step(Step::Restore);
            self.run_step(Step::DeleteSnapshot);
        }
        if self.disk.is_none() {
            return self.run_step(Step::Delete);
        }
        assert!(!self.volume.staging.exists(), "the agent made the staging folder, and left it");
        self.node.unlink(&self.name);
        self.disk.unwrap().remove();
    }

    pub fn code(result: &Result<(), Status>) -> Code {
        result.as_ref().map_or_else(Status::code, |()| Code::Ok)
    }

    pub(super) fn pod(&self, pod: Pod) -> Volume {
        match pod {
            Pod::Writer => self.volume.clone(),
            Pod::Reader => self.volume.for_pod("reader").read_only(),
        }
    }

    pub(super) fn image(&self) -> PathBuf {
        self.disk.as_ref().map_or(self.node.image(&self.volume.id), |disk| disk.image.clone())
    }

    pub(super) fn snapshot_id(&self) -> String {
        Node::id_of("snap", &self.name)
    }

    fn mounts_nothing(&self) -> bool {
        self.model.phase != Phase::Staged || self.model.access == Access::Block
    }

    fn check_image(&self) {
        let image = self.image();
        if self.model.backing == Backing::Preallocated {
            assert!(data::allocated(&image) >= data::size(&image), "{image:?} has holes");
        }
        if let Access::Filesystem(filesystem) = self.model.access {
            crate::formatting::assert_sound(filesystem, &image);
        }
    }

    fn copy_name(&self) -> String {
        format!("copy of {}", self.name)
    }
}
