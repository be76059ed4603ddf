//! The little that the eBPF programs need of the kernel's BTF, its description of its own types.
//!
//! There are over 100,000 of those, and aya takes 25 MiB to parse them all. So it is given only the
//! structures that the programs read. The kernel's `Documentation/bpf/btf.rst` has the format.

use std::collections::HashMap;
use std::fs;

use anyhow::{Context, bail};
use aya::{Btf, Endianness};

const PATH: &str = "/sys/kernel/btf/vmlinux";
/// Those of `kernel.h`. What they hold by value comes with them.
const STRUCTURES: [&str; 6] =
    ["bio", "block_device", "bvec_iter", "gendisk", "request", "request_queue"];
const TRACEPOINT_PREFIX: &str = "btf_trace_block_";
const HEADER_BYTES: u32 = 24;

const POINTER: u32 = 2;
const ARRAY: u32 = 3;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const TYPEDEF: u32 = 8;
const RESTRICT: u32 = 11;
const TYPE_TAG: u32 = 18;

pub struct KernelTypes {
    /// With ids of its own.
    pub structures: Btf,
    /// The kernel's id for the type of each block tracepoint.
    pub tracepoints: HashMap<String, u32>,
}

/// One type: its name, its kind and number of members, its size or target, and then its members.
#[derive(Clone, Copy)]
struct Type<'a>(&'a [[u8; 4]]);

impl KernelTypes {
    pub fn read() -> anyhow::Result<Self> {
        let (excerpt, tracepoints) = select(&fs::read(PATH).context(PATH)?)?;
        Ok(Self { structures: Btf::parse(&excerpt, Endianness::default())?, tracepoints })
    }
}

fn select(btf: &[u8]) -> anyhow::Result<(Vec<u8>, HashMap<String, u32>)> {
    let header = |index: usize| Some(u32::from_ne_bytes(*btf.as_chunks().0.get(index)?) as usize);
    let section = |index| btf.get(header(1)? + header(index)?..)?.get(..header(index + 1)?);
    let (types, names) = section(2).zip(section(4)).context("it is cut short")?;
    let types = split(types.as_chunks().0)?;

    let (mut kept, mut tracepoints) = (Vec::new(), HashMap::new());
    for (id, it) in (1..).zip(&types).filter(|(_, it)| matches!(it.kind(), STRUCT | TYPEDEF)) {
        let name =
            names.get(it.word(0) as usize..).and_then(|it| it.split(|&byte| byte == 0).next());
        let name = String::from_utf8_lossy(name.unwrap_or_default());
        if it.kind() == STRUCT && STRUCTURES.contains(&&*name) {
            kept.push(id);
        } else if name.starts_with(TRACEPOINT_PREFIX) {
            tracepoints.insert(name.trim_start_matches("btf_trace_").to_owned(), id);
        }
    }

    // A type's new id is its place in `kept`, which grows as the types refer to others.
    let (mut excerpt, mut done) = (Vec::new(), 0);
    while let Some(&id) = kept.get(done) {
        let it = *types.get(id as usize - 1).context("it refers to a type that it lacks")?;
        let mut words = it.0.to_vec();
        for index in it.references() {
            let new_id = match it.word(index) {
                target if target == 0 || it.kind() == POINTER => 0,
                target => {
                    1 + kept.iter().position(|&it| it == target).unwrap_or_else(|| {
                        kept.push(target);
                        kept.len() - 1
                    })
                }
            };
            words[index] = (new_id as u32).to_ne_bytes();
        }
        excerpt.extend(words.as_flattened());
        done += 1;
    }
    let (types_len, names_len) = (excerpt.len() as u32, names.len() as u32);
    let places = [HEADER_BYTES, 0, types_len, types_len, names_len].map(u32::to_ne_bytes);
    Ok(([&btf[..4], places.as_flattened(), &excerpt, names].concat(), tracepoints))
}

fn split(mut words: &[[u8; 4]]) -> anyhow::Result<Vec<Type<'_>>> {
    let mut types = Vec::new();
    while words.len() >= 3 {
        let (it, rest) = words.split_at_checked(Type(words).len()?).context("it is cut short")?;
        types.push(Type(it));
        words = rest;
    }
    Ok(types)
}

impl Type<'_> {
    fn word(self, index: usize) -> u32 {
        u32::from_ne_bytes(self.0[index])
    }

    fn kind(self) -> u32 {
        self.word(1) >> 24 & 0x7f
    }

    fn members(self) -> usize {
        self.word(1) as usize & 0xff_ffff
    }

    /// In words.
    fn len(self) -> anyhow::Result<usize> {
        Ok(3 + match self.kind() {
            POINTER | 7..=12 | 16 | TYPE_TAG => 0,
            // An integer, a variable, and a tag of a declaration.
            1 | 14 | 17 => 1,
            ARRAY => 3,
            // An enum, and a function's prototype.
            6 | 13 => 2 * self.members(),
            // The last two are a data section and a 64-bit enum.
            STRUCT | UNION | 15 | 19 => 3 * self.members(),
            kind => bail!("it has a type of the unknown kind {kind}"),
        })
    }

    /// Which of its words are the ids of other types.
    fn references(self) -> Vec<usize> {
        match self.kind() {
            POINTER | TYPEDEF..=RESTRICT | TYPE_TAG => vec![2],
            ARRAY => vec![3, 4],
            STRUCT | UNION => (0..self.members()).map(|member| 4 + 3 * member).collect(),
            _ => Vec::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use aya_obj::btf::BtfKind;

    use super::*;

    #[test]
    fn the_excerpt_has_the_structures_and_the_kernels_own_ids_for_the_tracepoints() {
        let (excerpt, whole) = (KernelTypes::read().unwrap(), Btf::from_sys_fs().unwrap());
        for name in STRUCTURES {
            excerpt.structures.id_by_type_name_kind(name, BtfKind::Struct).unwrap();
        }
        excerpt.structures.id_by_type_name_kind("task_struct", BtfKind::Struct).unwrap_err();
        let id = whole.id_by_type_name_kind("btf_trace_block_rq_complete", BtfKind::Typedef);
        assert_eq!(excerpt.tracepoints["block_rq_complete"], id.unwrap());
    }

    #[test]
    fn a_file_that_is_cut_short_is_an_error() {
        let btf = fs::read(PATH).unwrap();
        for len in [0, 10, 24, btf.len() / 2, btf.len() - 1000] {
            assert_eq!(select(&btf[..len]).unwrap_err().to_string(), "it is cut short");
        }
    }
}
