//! What an EBS controller tells beyond sysfs.

use std::thread;

use super::Disk;
use crate::sys::nvme::identify_controller;

const AMAZON: u16 = 0x1D0F;

/// Asks for the disk's attach name on a thread of its own, as EBS commands may have no timeout.
pub(super) fn read_attach_name_in_background(disk: &Disk, then: impl FnOnce() + Send + 'static) {
    let disk = disk.clone();
    let ask = move || {
        let page = disk.open().ok().and_then(|device| identify_controller(&device.file).ok());
        if let Some(name) = page.and_then(|page| attach_name(&page)) {
            disk.attach_name.get_or_init(|| name);
            then();
        }
    };
    if let Err(error) = thread::Builder::new().name("identify".into()).spawn(ask) {
        tracing::warn!("cannot start a thread to read an attach name: {error}");
    }
}

/// The name in the vendor area of an identify-controller page, as `/dev/xvdaa`.
fn attach_name(page: &[u8]) -> Option<String> {
    if page.first_chunk() != Some(&AMAZON.to_le_bytes()) {
        return None;
    }
    let field = page.get(3072..3104)?.split(|&byte| byte == 0).next()?;
    let name = str::from_utf8(field).ok()?.trim().trim_start_matches("/dev/");
    let sensible = !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric());
    sensible.then(|| format!("/dev/{name}"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn page(vendor: u16, name: &[u8]) -> Vec<u8> {
        let mut page = vec![0; 4096];
        page[..2].copy_from_slice(&vendor.to_le_bytes());
        page[3072..][..name.len()].copy_from_slice(name);
        page
    }

    #[test]
    fn the_attach_name_is_read_with_or_without_its_folder() {
        assert_eq!(attach_name(&page(AMAZON, b"/dev/xvdaa    ")).unwrap(), "/dev/xvdaa");
        assert_eq!(attach_name(&page(AMAZON, b"sdf")).unwrap(), "/dev/sdf");
        assert_eq!(attach_name(&page(AMAZON, b"      ")), None);
        assert_eq!(attach_name(&page(AMAZON, b"../\x1b[2J")), None);
        assert_eq!(attach_name(&page(0x1B36, b"sdf")), None);
        assert_eq!(attach_name(&AMAZON.to_le_bytes()), None);
    }

    proptest! {
        #![proptest_config(crate::property::seeded())]

        #[test]
        fn any_page_gives_a_plain_name_or_none(
            name in proptest::string::bytes_regex("(/dev/)?[a-z]{0,6}(?s-u:.){0,2} {0,24}").unwrap(),
            len in 3060..3200usize,
        ) {
            if let Some(name) = attach_name(&page(AMAZON, &name)[..len]) {
                let name = name.strip_prefix("/dev/").unwrap();
                prop_assert!(!name.is_empty() && name.bytes().all(|it| it.is_ascii_alphanumeric()));
            }
        }
    }
}
