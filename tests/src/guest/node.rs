//! The packaged programs in the guest.

use super::{Guest, GuestVolume, Platform, WAIT_TIMEOUT};
use crate::{Access, AgentClient, Csi, Metrics, Socket, Source, Status, api};

impl Guest {
    /// Installs the package. Its config is changed only to allow every NVMe and virtio disk.
    pub fn install(&self) {
        let install = match self.machine.platform {
            // rpm's database knows nothing of what dpkg installed.
            Platform::Rpm => "rpm --install --nodeps /lab/blockagent.rpm",
            _ => "dpkg --install /lab/blockagent.deb",
        };
        self.run(format!(
            r#"mkdir -p /var/lib/kubelet/plugins/kubernetes.io/csi /var/lib/kubelet/pods
               {install}
               sed -i 's/^#allow = .*/allow = ["nvme-*", "virtio-*"]/' /etc/blockagent/config.toml
               systemctl restart blockagent; sync"#
        ));
    }

    /// The agent's socket, called as root.
    pub fn api(&self) -> Socket {
        Socket::new(self.forward(blockagent_proto::DEFAULT_SOCKET)).with_deadline(WAIT_TIMEOUT)
    }

    /// A client of the packaged shim for `backend`, which this starts. It does not start at boot.
    pub fn csi(&self, backend: &str) -> Csi {
        let socket = format!("/run/blockagent-csi/{backend}/csi.sock");
        let csi = Csi::new(self.forward(&socket), "/var/lib/kubelet").with_deadline(WAIT_TIMEOUT);
        if csi.probe().is_err() {
            self.run(format!("systemctl start blockagent-csi@{backend}"));
            crate::wait_until("the shim to answer", || csi.probe().is_ok());
        }
        csi
    }

    /// A handle on a disk or a pool volume that exists, through the shim for `backend`.
    pub fn volume(&self, backend: &str, id: &str, access: Access) -> GuestVolume<'_> {
        GuestVolume::new(self, self.csi(backend).volume(id, access))
    }

    /// Creates a pool volume.
    pub fn create(
        &self,
        source: Source,
        name: &str,
        size: u64,
        access: Access,
    ) -> Result<GuestVolume<'_>, Status> {
        Ok(GuestVolume::new(self, self.csi("local").create_from(source, name, size, access)?))
    }

    #[track_caller]
    pub fn devices(&self) -> Vec<api::Device> {
        self.api().agent(api::ListDevicesRequest {}, AgentClient::list_devices).unwrap().devices
    }

    #[track_caller]
    pub fn metrics(&self) -> Metrics {
        Metrics(self.run("busybox wget -qO- http://127.0.0.1:9788/metrics"))
    }

    #[track_caller]
    pub fn agent_pid(&self) -> u32 {
        self.run("systemctl show --value -p MainPID blockagent").parse().unwrap()
    }
}
