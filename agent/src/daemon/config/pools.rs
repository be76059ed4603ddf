//! The tables `[pool]` and `[pools.NAME]`, whose keys depend on each other.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use blockagent_proto::size::{self, ExactSize};
use serde::de::{Error as _, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::NumberOrText;
use crate::backing::group::{DiskPatterns, OnLoss, Origin};
use crate::backing::{DEFAULT_POOL, PoolType, Reserve};

const DEFAULT_DIR: &str = "/var/lib/blockagent/pool";
/// The name becomes part of a volume group's.
const MAX_NAME_LENGTH: usize = 32;

#[derive(Clone, Debug, PartialEq)]
pub struct Pool {
    pub storage: Storage,
    pub reserve: Reserve,
    pub overcommit: f64,
    pub freeze_seconds: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Storage {
    Folder(PathBuf),
    ImagesOnDisks(Origin),
    LogicalVolumes(Origin),
}

/// A pool's table as it is written.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a pool's table, such as [pools.fast]")]
struct Keys {
    #[serde(rename = "type", deserialize_with = "pool_type")]
    pool_type: PoolType,
    #[serde(deserialize_with = "dir")]
    dir: Option<PathBuf>,
    #[serde(deserialize_with = "disks")]
    disks: Option<DiskPatterns>,
    #[serde(deserialize_with = "volume_group")]
    volume_group: Option<String>,
    #[serde(deserialize_with = "on_loss")]
    on_loss: Option<OnLoss>,
    #[serde(deserialize_with = "reserve")]
    reserve: Option<Reserve>,
    #[serde(deserialize_with = "overcommit")]
    overcommit: Option<f64>,
    #[serde(deserialize_with = "freeze_seconds")]
    freeze_seconds: Option<f64>,
}

impl Default for Pool {
    fn default() -> Self {
        Self::from_keys(Keys::default(), Some(DEFAULT_DIR)).expect("no key is needed")
    }
}

impl Pool {
    /// `None` for a pool in a folder.
    pub fn origin(&self) -> Option<&Origin> {
        match &self.storage {
            Storage::Folder(_) => None,
            Storage::ImagesOnDisks(origin) | Storage::LogicalVolumes(origin) => Some(origin),
        }
    }

    pub fn pool_type(&self) -> PoolType {
        match self.storage {
            Storage::LogicalVolumes(_) => PoolType::Lvm,
            _ => PoolType::Images,
        }
    }

    fn from_keys(keys: Keys, default_dir: Option<&str>) -> Result<Self, &'static str> {
        let (is_lvm, on_loss) = (keys.pool_type == PoolType::Lvm, keys.on_loss.unwrap_or_default());
        if keys.disks.is_none() && on_loss == OnLoss::Recreate {
            return Err("on_loss is only for a pool that has disks. Remove it");
        } else if is_lvm && keys.overcommit.is_some_and(|times| times != 1.0) {
            return Err("a logical volume has all its space, so there is no overcommit. Remove it");
        }
        let storage = match (keys.dir, keys.disks, keys.volume_group) {
            (None, Some(patterns), None) if is_lvm => {
                Storage::LogicalVolumes(Origin::Disks { patterns, on_loss })
            }
            (None, Some(patterns), None) => {
                Storage::ImagesOnDisks(Origin::Disks { patterns, on_loss })
            }
            (None, None, Some(name)) if is_lvm => {
                Storage::LogicalVolumes(Origin::VolumeGroup(name))
            }
            (None, None, Some(_)) => return Err("volume_group needs type = \"lvm\". Add that"),
            (_, None, None) if is_lvm => {
                return Err(
                    "a pool of type lvm has disks or a volume_group, and no dir. Set one of the two",
                );
            }
            (dir, None, None) => {
                let dir = dir.or(default_dir.map(PathBuf::from));
                Storage::Folder(
                    dir.ok_or("the pool has no storage. Set dir, disks or volume_group")?,
                )
            }
            _ => {
                return Err(
                    "only one of dir, disks and volume_group can be set. Remove the others",
                );
            }
        };
        // A logical volume cannot run out of space, so its pool needs no margin.
        let (reserve, overcommit) =
            if is_lvm { (Reserve::Bytes(0), 1.0) } else { (Reserve::Percent(5.0), 10.0) };
        Ok(Self {
            storage,
            reserve: keys.reserve.unwrap_or(reserve),
            overcommit: keys.overcommit.unwrap_or(overcommit),
            freeze_seconds: keys.freeze_seconds.unwrap_or(30.0),
        })
    }
}

/// Writes the keys that apply to it, in forms that are read back to the same settings.
impl Serialize for Pool {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let mut keys = vec![("type", toml::Value::from(self.pool_type().name()))];
        match &self.storage {
            Storage::Folder(dir) => keys.push(("dir", dir.to_string_lossy().as_ref().into())),
            Storage::ImagesOnDisks(origin) | Storage::LogicalVolumes(origin) => match origin {
                Origin::VolumeGroup(name) => keys.push(("volume_group", name.as_str().into())),
                Origin::Disks { patterns, on_loss } => {
                    let on_loss = if *on_loss == OnLoss::Recreate { "recreate" } else { "refuse" };
                    keys.extend([
                        ("disks", patterns.0.clone().into()),
                        ("on_loss", on_loss.into()),
                    ]);
                }
            },
        }
        let reserve = match self.reserve {
            Reserve::Percent(percent) => format!("{percent}%"),
            Reserve::Bytes(bytes) => ExactSize(bytes).to_string(),
        };
        keys.push(("reserve", reserve.into()));
        keys.extend(
            (self.pool_type() == PoolType::Images).then(|| ("overcommit", self.overcommit.into())),
        );
        keys.push(("freeze_seconds", self.freeze_seconds.into()));
        out.collect_map(keys)
    }
}

pub fn default_pool<'de, D: Deserializer<'de>>(value: D) -> Result<Pool, D::Error> {
    Pool::from_keys(Keys::deserialize(value)?, Some(DEFAULT_DIR)).map_err(D::Error::custom)
}

pub fn named_pools<'de, D: Deserializer<'de>>(
    value: D,
) -> Result<BTreeMap<String, Pool>, D::Error> {
    #[derive(Deserialize, PartialEq, Eq, PartialOrd, Ord)]
    struct Name(#[serde(deserialize_with = "name")] String);
    #[derive(Deserialize)]
    struct Named(#[serde(deserialize_with = "named_pool")] Pool);
    let mut pools = BTreeMap::new();
    for (Name(name), Named(pool)) in BTreeMap::deserialize(value)? {
        if pools.insert(name.to_ascii_lowercase(), pool).is_some() {
            let problem =
                format!("two pools are named {name}, as letter case does not count. Rename one");
            return Err(D::Error::custom(problem));
        }
    }
    Ok(pools)
}

/// Fails if two pools would share their storage.
pub fn check_apart(pools: &[(&str, &Pool)]) -> Result<(), String> {
    for (index, (name, pool)) in pools.iter().enumerate() {
        for (other_name, other) in &pools[..index] {
            let shared = match (&pool.storage, &other.storage) {
                (Storage::Folder(a), Storage::Folder(b)) if a == b => "dir",
                (
                    Storage::LogicalVolumes(a @ Origin::VolumeGroup(_)),
                    Storage::LogicalVolumes(b),
                ) if a == b => "volume_group",
                _ => continue,
            };
            return Err(format!(
                "the pools {other_name} and {name} have the same {shared}. Give each its own"
            ));
        }
    }
    Ok(())
}

fn named_pool<'de, D: Deserializer<'de>>(value: D) -> Result<Pool, D::Error> {
    Pool::from_keys(Keys::deserialize(value)?, None).map_err(D::Error::custom)
}

fn name<'de, D: Deserializer<'de>>(value: D) -> Result<String, D::Error> {
    let name = String::deserialize(value)?;
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_');
    let starts_well = name.starts_with(|c: char| c.is_ascii_alphanumeric());
    if name.eq_ignore_ascii_case(DEFAULT_POOL) {
        Err(D::Error::custom("the pool named default is the table [pool]. Write its keys there"))
    } else if starts_well && name.len() <= MAX_NAME_LENGTH && name.chars().all(is_allowed) {
        Ok(name)
    } else {
        Err(D::Error::custom(format!(
            "{name:?} will not do as a pool's name: use up to {MAX_NAME_LENGTH} letters, digits, - and \
             _, and start with a letter or digit"
        )))
    }
}

fn one_of<'de, D: Deserializer<'de>, T: Copy>(
    value: D,
    words: [(&str, T); 2],
) -> Result<T, D::Error> {
    let (text, [(one, _), (other, _)]) = (String::deserialize(value)?, words);
    let found = words.into_iter().find(|(word, _)| word.eq_ignore_ascii_case(text.trim()));
    found
        .map(|(_, it)| it)
        .ok_or_else(|| D::Error::custom(format!("{text:?} is neither {one:?} nor {other:?}")))
}

fn pool_type<'de, D: Deserializer<'de>>(value: D) -> Result<PoolType, D::Error> {
    one_of(value, [PoolType::Images, PoolType::Lvm].map(|it| (it.name(), it)))
}

fn on_loss<'de, D: Deserializer<'de>>(value: D) -> Result<Option<OnLoss>, D::Error> {
    one_of(value, [("refuse", OnLoss::Refuse), ("recreate", OnLoss::Recreate)]).map(Some)
}

fn dir<'de, D: Deserializer<'de>>(value: D) -> Result<Option<PathBuf>, D::Error> {
    super::path(value).map(Some)
}

fn disks<'de, D: Deserializer<'de>>(value: D) -> Result<Option<DiskPatterns>, D::Error> {
    struct OneOrMore;
    impl<'de> Visitor<'de> for OneOrMore {
        type Value = Vec<String>;
        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a list of disks' ids, such as [\"nvme-*\"] or [\"instance-store\"]")
        }
        fn visit_str<E>(self, text: &str) -> Result<Vec<String>, E> {
            Ok(vec![text.into()])
        }
        fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Vec<String>, A::Error> {
            Vec::deserialize(serde::de::value::SeqAccessDeserializer::new(list))
        }
    }
    let check = |text: String| match text.trim() {
        word if word
            .replace(['_', ' '], "-")
            .eq_ignore_ascii_case(DiskPatterns::INSTANCE_STORE) =>
        {
            Ok(DiskPatterns::INSTANCE_STORE.into())
        }
        pattern if can_match_an_id(pattern) => Ok(pattern.to_owned()),
        _ => Err(D::Error::custom(format!(
            "{text:?} matches no disk's id. Write ids as blockctl devices shows them, with * for any \
             text, or \"instance-store\". A name in /dev will not do, since it can change"
        ))),
    };
    let patterns: Vec<_> =
        value.deserialize_any(OneOrMore)?.into_iter().map(check).collect::<Result<_, _>>()?;
    match patterns.is_empty() {
        true => Err(D::Error::custom("the list is empty. Name the disks, or remove the key")),
        false => Ok(Some(DiskPatterns(patterns))),
    }
}

fn can_match_an_id(pattern: &str) -> bool {
    let (start, has_star) = pattern.split_once('*').map_or((pattern, false), |(it, _)| (it, true));
    let fits = |prefix: &&str| start.starts_with(*prefix) || has_star && prefix.starts_with(start);
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.' | '*');
    ["nvme-", "virtio-", "wwid-", "vol-"].iter().any(fits) && pattern.chars().all(is_allowed)
}

fn volume_group<'de, D: Deserializer<'de>>(value: D) -> Result<Option<String>, D::Error> {
    let text = String::deserialize(value)?;
    let name = text.trim().trim_start_matches("/dev/");
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '+' | '_' | '.' | '-');
    match !name.is_empty() && !name.starts_with('-') && name.chars().all(is_allowed) {
        true => Ok(Some(name.into())),
        false => {
            Err(D::Error::custom(format!("{text:?} is no volume group's name. vgs lists them")))
        }
    }
}

fn reserve<'de, D: Deserializer<'de>>(value: D) -> Result<Option<Reserve>, D::Error> {
    let text = value.deserialize_any(NumberOrText)?;
    let reserve = match text.trim().strip_suffix('%').map(|number| number.trim().parse()) {
        Some(Ok(percent)) if (0.0..100.0).contains(&percent) => Ok(Reserve::Percent(percent)),
        Some(_) => Err(D::Error::custom("write a share from 0% to under 100%, or a size")),
        None => size::parse(&text).map(Reserve::Bytes).map_err(|error| {
            D::Error::custom(format!("{error}. For a share of the pool, write one such as \"5%\""))
        }),
    };
    reserve.map(Some)
}

fn overcommit<'de, D: Deserializer<'de>>(value: D) -> Result<Option<f64>, D::Error> {
    number_between(value, 1.0, 1e6).map(Some)
}

fn freeze_seconds<'de, D: Deserializer<'de>>(value: D) -> Result<Option<f64>, D::Error> {
    number_between(value, 0.001, 3600.0).map(Some)
}

fn number_between<'de, D: Deserializer<'de>>(
    value: D,
    least: f64,
    most: f64,
) -> Result<f64, D::Error> {
    let number = value.deserialize_any(NumberOrText)?.trim().parse().ok();
    let number = number.filter(|number| (least..=most).contains(number));
    number.ok_or_else(|| D::Error::custom(format!("write a number from {least} to {most}")))
}

#[cfg(test)]
mod tests {
    use crate::daemon::config::Config;

    #[test]
    fn a_pool_that_cannot_work_is_refused_with_its_line_and_the_fix() {
        let cases = [
            ("[pools.a]", "Set dir, disks or volume_group"),
            ("[pools.a]\ntype = 'lvm'", "disks or a volume_group"),
            ("[pool]\ntype = 'lvm'\ndir = '/a'", "and no dir"),
            ("[pools.a]\ndir = '/a'\ndisks = ['*']", "only one of"),
            ("[pools.a]\nvolume_group = 'vg0'", "needs type"),
            ("[pools.a]\ndir = '/a'\non_loss = 'recreate'", "only for a pool that has disks"),
            ("[pools.a]\ntype = 'lvm'\ndisks = ['*']\novercommit = 2", "no overcommit"),
            ("[pools.Default]\ndir = '/a'", "the table [pool]"),
            ("[pools.'a b']\ndir = '/a'", "letters, digits"),
            ("pools = { a.dir = '/a', A.dir = '/b' }", "letter case"),
            ("pools.type = 'lvm'", "such as [pools.fast]"),
            ("pools.a.type = 'thin'", "neither \"images\" nor \"lvm\""),
            ("pools.a.on_loss = 'wipe'", "\"recreate\""),
            ("pools.a.disks = ['/dev/nvme1n1']", "since it can change"),
            ("pools.a.disks = ['nvme1n1']", "blockctl devices"),
            ("pools.a.disks = ['NVME-*']", "matches no disk"),
            ("pools.a.disks = ['nvme-a, nvme-b']", "matches no disk"),
            ("pools.a.disks = []", "is empty"),
            ("pools.a.volume_group = '--all'", "vgs lists them"),
        ];
        for (text, fix) in cases {
            let message = Config::parse(format!("\n{text}\n").as_bytes()).unwrap_err().to_string();
            assert!(message.contains("line 2") && message.contains(fix), "{message}");
        }
    }

    #[test]
    fn two_pools_cannot_share_a_folder_or_a_volume_group() {
        let lvm = "{ type = 'lvm', volume_group = 'vg0' }";
        for text in
            ["pools.a.dir = '/var/lib/blockagent/pool/'", &format!("pool = {lvm}\npools.a = {lvm}")]
        {
            let message = Config::parse(text.as_bytes()).unwrap_err().to_string();
            assert!(message.contains("the pools default and a have the same"), "{message}");
        }
    }
}
