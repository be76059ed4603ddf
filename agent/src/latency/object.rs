//! Loads one compiled file of eBPF programs. aya's own loader would parse all the kernel's types.

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use anyhow::{Context, ensure};
use aya::maps::MapData;
use aya_obj::{Map, Object};

use super::kernel_types::KernelTypes;
use crate::sys::bpf::{self, Code};

/// A function's name, and its tracepoint's.
pub type Function = (&'static str, &'static str);

/// Its maps exist, and its functions are ready for the verifier.
pub struct LinkedObject<'a> {
    object: Object,
    maps: HashMap<String, MapData>,
    kernel: &'a KernelTypes,
}

impl<'a> LinkedObject<'a> {
    pub fn new(elf: &[u8], kernel: &'a KernelTypes) -> anyhow::Result<Self> {
        let mut object = Object::parse(elf)?;
        object.relocate_btf(&kernel.structures)?;
        let (definitions, mut maps) = (std::mem::take(&mut object.maps), HashMap::new());
        for (name, map) in &definitions {
            ensure!(map.data().iter().all(|&byte| byte == 0), "{name} does not start as zeros");
            // Without the ids of its types, which the kernel is not given.
            let plain = Map::new_from_params(
                map.map_type(),
                map.key_size(),
                map.value_size(),
                map.max_entries(),
                map.map_flags(),
            );
            maps.insert(name.clone(), MapData::create(plain, name, None)?);
        }
        let sections = object.functions.keys().map(|(section, _)| *section).collect();
        let opened = definitions.iter();
        let opened = opened.map(|(name, map)| (&**name, maps[name].fd().as_fd().as_raw_fd(), map));
        object.relocate_maps(opened, &sections)?;
        Ok(Self { object, maps, kernel })
    }

    /// The result is a program that is not attached yet. Load them all before taking any map.
    pub fn load(&self, (name, tracepoint): Function) -> anyhow::Result<OwnedFd> {
        let program = self.object.programs.get(name).context("it lacks a function")?;
        let no_such = || format!("the kernel has no tracepoint {tracepoint}");
        Ok(bpf::load(&Code {
            name,
            instructions: &self.object.functions[&program.function_key()].instructions,
            license: &program.license,
            tracepoint: *self.kernel.tracepoints.get(tracepoint).with_context(no_such)?,
        })?)
    }

    pub fn take_map(&mut self, name: &str) -> anyhow::Result<MapData> {
        self.maps.remove(name).context("it lacks a map")
    }
}
