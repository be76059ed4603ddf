//! StorageClasses with mistakes.

use blockagent_tests::{Access, Code, MIB, Refusal, assert_mentions};

use crate::lab::{self, Driver, Pod, Sidecars};

#[test]
fn a_mistyped_parameter_reaches_the_claim_by_name_and_not_as_a_lack_of_room() {
    let cluster = lab::shared();
    cluster.copy_local_class("mistyped", "prealocate", "true");
    let object = cluster.claim_object("mistyped", Access::EXT4, 32 * MIB);
    let claim = cluster.create_claim(Driver::Local, &object);
    if cluster.sidecars == Sidecars::StandIns {
        claim.play_capacity_publisher();
    }
    let pod = Pod::create(&cluster, claim.pod("true"));
    claim.wait_for_node();

    let words = ["unknown key", "prealocate", "use only preallocate"];
    match cluster.sidecars {
        Sidecars::Real => {
            let events = format!("events --field-selector=involvedObject.name={}", claim.name);
            let event =
                cluster.kubectl.watch_any(&events, |it| it["reason"] == "ProvisioningFailed");
            assert_mentions(event["message"].as_str().unwrap(), &words);
        }
        // The real provisioner makes its Event from this.
        Sidecars::StandIns => claim.play_provisioner().refused(Code::InvalidArgument, &words),
    }
    pod.delete();
    cluster.kubectl.delete(&format!("pvc/{} storageclass/mistyped", claim.name));
}
