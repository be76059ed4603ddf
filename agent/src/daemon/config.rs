//! The config file. Each value is checked as it is read, so that an error names its line.

mod effective;
mod hints;
mod pools;

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;
use std::{fmt, fs};

use anyhow::{Context, anyhow};
use blockagent_proto::{DEFAULT_SOCKET, size};
use serde::de::value::MapAccessDeserializer;
use serde::de::{Error as _, IgnoredAny, MapAccess, SeqAccess, Unexpected, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

pub use self::pools::{Pool, Storage};
use crate::backing::DEFAULT_POOL;
use crate::filesystem;
use crate::mount::MountOptions;

pub const DEFAULT_FILE: &str = "/etc/blockagent/config.toml";

#[derive(Default)]
pub struct Loaded {
    pub config: Config,
    /// `None` if there is no file, and every setting is the default.
    pub file: Option<PathBuf>,
    /// How the values that may be mistakes were read.
    pub hints: Vec<String>,
}

#[derive(Debug, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    #[serde(deserialize_with = "socket")]
    pub socket: PathBuf,
    #[serde(deserialize_with = "path")]
    pub state_dir: PathBuf,
    #[serde(deserialize_with = "path")]
    pub runtime_dir: PathBuf,
    #[serde(deserialize_with = "mount_roots")]
    pub mount_roots: Vec<PathBuf>,
    pub allowed_uids: Vec<u32>,
    pub devices: Devices,
    #[serde(deserialize_with = "pools::default_pool")]
    pub pool: Pool,
    #[serde(deserialize_with = "pools::named_pools", skip_serializing_if = "BTreeMap::is_empty")]
    pub pools: BTreeMap<String, Pool>,
    pub trim: Trim,
    pub filesystem: Filesystem,
    pub tools: Tools,
    pub metrics: Metrics,
}

#[derive(Debug, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Devices {
    #[serde(deserialize_with = "path")]
    pub link_dir: PathBuf,
    pub allow: Vec<String>,
}

#[derive(Debug, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Trim {
    /// `None` if the agent never trims by itself.
    #[serde(deserialize_with = "interval", serialize_with = "effective::interval")]
    pub interval: Option<Duration>,
}

#[derive(Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Filesystem {
    #[serde(
        rename = "format",
        deserialize_with = "never_format",
        serialize_with = "effective::never_format"
    )]
    pub never_format: bool,
    #[serde(
        deserialize_with = "options_by_filesystem",
        serialize_with = "effective::options_by_filesystem"
    )]
    pub extra_mount_options: HashMap<filesystem::Filesystem, Vec<String>>,
}

#[derive(Debug, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tools {
    #[serde(deserialize_with = "memory_limit", serialize_with = "effective::size")]
    pub memory_limit: u64,
}

#[derive(Debug, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Metrics {
    #[serde(deserialize_with = "address", serialize_with = "effective::address")]
    pub listen: Option<SocketAddr>,
    pub trace_latency: bool,
}

impl Default for Config {
    fn default() -> Self {
        let roots = ["/var/lib/kubelet/plugins/kubernetes.io/csi", "/var/lib/kubelet/pods"];
        Self {
            socket: DEFAULT_SOCKET.into(),
            state_dir: "/var/lib/blockagent".into(),
            runtime_dir: "/run/blockagent".into(),
            mount_roots: roots.map(PathBuf::from).into(),
            allowed_uids: Vec::new(),
            devices: Devices::default(),
            pool: Pool::default(),
            pools: BTreeMap::new(),
            trim: Trim::default(),
            filesystem: Filesystem::default(),
            tools: Tools::default(),
            metrics: Metrics::default(),
        }
    }
}

impl Default for Devices {
    fn default() -> Self {
        Self { link_dir: "/etc/blockagent/devices".into(), allow: Vec::new() }
    }
}

impl Default for Trim {
    fn default() -> Self {
        Self { interval: Some(Duration::from_secs(24 * 3600)) }
    }
}

impl Default for Tools {
    fn default() -> Self {
        Self { memory_limit: 1 << 30 }
    }
}

impl Default for Metrics {
    fn default() -> Self {
        Self { listen: Some(([127, 0, 0, 1], 9788).into()), trace_latency: true }
    }
}

impl Config {
    /// With no file named, the default one is read if it exists.
    pub fn load(file: Option<&Path>) -> anyhow::Result<Loaded> {
        let default = Path::new(DEFAULT_FILE);
        let is_absent =
            |path| matches!(crate::sys::if_exists(fs::symlink_metadata(path)), Ok(None));
        if file.is_none() && is_absent(default) {
            return Ok(Loaded::default());
        }
        let file = file.unwrap_or(default);
        let shown = file.display();
        let bytes = fs::read(file).with_context(|| format!("cannot read the config {shown}"))?;
        let config =
            Self::parse(&bytes).with_context(|| format!("cannot use the config {shown}"))?;
        let hints = hints::find(&toml::from_slice(&bytes)?);
        Ok(Loaded { config, file: Some(std::path::absolute(file)?), hints })
    }

    /// Records of live mounts, in a folder that pods which mount the socket's cannot enter.
    pub fn private_dir(&self) -> PathBuf {
        self.runtime_dir.join("private")
    }

    /// With their names. The default pool comes first.
    pub fn all_pools(&self) -> impl Iterator<Item = (&str, &Pool)> {
        let named = self.pools.iter().map(|(name, pool)| (name.as_str(), pool));
        [(DEFAULT_POOL, &self.pool)].into_iter().chain(named)
    }

    fn parse(bytes: &[u8]) -> anyhow::Result<Self> {
        let text = str::from_utf8(bytes).context("save it as UTF-8")?;
        let config: Self = toml::from_str(text).map_err(|error: toml::de::Error| {
            let hint = error.span().and_then(|span| pasting_hint(text, span.start));
            anyhow!("{error}{}", hint.unwrap_or_default())
        })?;
        pools::check_apart(&Vec::from_iter(config.all_pools())).map_err(anyhow::Error::msg)?;
        Ok(config)
    }
}

/// For a line that looks right, but picked up something on its way through a web page or an editor.
fn pasting_hint(text: &str, at: usize) -> Option<&'static str> {
    let start = text.get(..at)?.rfind('\n').map_or(0, |newline| newline + 1);
    let line = text[start..].lines().next()?;
    let is_odd_space = |c: char| c == '\u{200b}' || c.is_whitespace() && !c.is_ascii();
    let hints = [
        (line.contains('\r'), "Lines end with a bare carriage return. Save with LF or CRLF"),
        (line.starts_with("```"), "This is a Markdown fence. Remove it, and the closing one"),
        (line.contains(is_odd_space), "The line has a non-breaking or invisible space. Retype it"),
        (line.contains(['“', '”', '‘', '’']), "The line has curly quotes. Use straight ones"),
    ];
    hints.into_iter().find_map(|(applies, hint)| applies.then_some(hint))
}

fn checked_path(text: &str) -> Result<PathBuf, String> {
    let path = Path::new(text);
    let plain = !text.contains('\0') && !path.components().any(|part| part == Component::ParentDir);
    if path.is_absolute() && plain && path.parent().is_some() {
        Ok(path.components().collect())
    } else {
        Err(format!(
            "{text:?} will not do: write an absolute path without `..`, other than / itself"
        ))
    }
}

fn path<'de, D: Deserializer<'de>>(value: D) -> Result<PathBuf, D::Error> {
    checked_path(&String::deserialize(value)?).map_err(D::Error::custom)
}

fn socket<'de, D: Deserializer<'de>>(value: D) -> Result<PathBuf, D::Error> {
    let path = path(value)?;
    match path.as_os_str().len() {
        ..=107 => Ok(path),
        _ => Err(D::Error::custom("a socket's path may have 107 bytes at most. Shorten it")),
    }
}

fn mount_roots<'de, D: Deserializer<'de>>(value: D) -> Result<Vec<PathBuf>, D::Error> {
    let roots = Vec::<String>::deserialize(value)?;
    roots.iter().map(|root| checked_path(root).map_err(D::Error::custom)).collect()
}

fn options_by_filesystem<'de, D: Deserializer<'de>>(
    value: D,
) -> Result<HashMap<filesystem::Filesystem, Vec<String>>, D::Error> {
    #[derive(Deserialize)]
    struct List(#[serde(deserialize_with = "mount_options")] Vec<String>);
    struct Table;
    impl<'de> Visitor<'de> for Table {
        type Value = HashMap<filesystem::Filesystem, List>;
        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a list for each filesystem, such as extra_mount_options.ext4 = [\"dax\"]")
        }
        fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Self::Value, A::Error> {
            HashMap::deserialize(MapAccessDeserializer::new(table))
        }
        /// `[]` means none.
        fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
            match list.next_element::<IgnoredAny>()? {
                None => Ok(HashMap::new()),
                Some(_) => Err(A::Error::invalid_type(Unexpected::Seq, &self)),
            }
        }
    }
    let lists = value.deserialize_any(Table)?.into_iter();
    Ok(lists.map(|(name, List(list))| (name, list)).filter(|(_, list)| !list.is_empty()).collect())
}

fn mount_options<'de, D: Deserializer<'de>>(value: D) -> Result<Vec<String>, D::Error> {
    let options = Vec::<String>::deserialize(value)?;
    let check = |option: &String| MountOptions::check_list_entry(option).map_err(D::Error::custom);
    options.iter().try_for_each(check)?;
    Ok(options.iter().flat_map(|entry| entry.split(',')).map(|it| it.trim().to_owned()).collect())
}

fn never_format<'de, D: Deserializer<'de>>(value: D) -> Result<bool, D::Error> {
    match String::deserialize(value)?.trim().to_lowercase().as_str() {
        "if-empty" => Ok(false),
        "never" => Ok(true),
        other => Err(D::Error::custom(format!("{other:?} is neither \"if-empty\" nor \"never\""))),
    }
}

fn address<'de, D: Deserializer<'de>>(value: D) -> Result<Option<SocketAddr>, D::Error> {
    let text = String::deserialize(value)?;
    let address = match text.trim().to_lowercase().split_once(':') {
        None if text.trim().is_empty() => return Ok(None),
        Some(("localhost", port)) => format!("127.0.0.1:{port}"),
        _ => text.trim().to_owned(),
    };
    let fix = "write an IP address and a port, such as \"127.0.0.1:9788\", or \"\" for none";
    let parsed = address.parse().ok();
    parsed.map(Some).ok_or_else(|| D::Error::custom(format!("{text:?} is not an address; {fix}")))
}

fn memory_limit<'de, D: Deserializer<'de>>(value: D) -> Result<u64, D::Error> {
    match size::parse(&value.deserialize_any(NumberOrText)?).map_err(D::Error::custom)? {
        bytes @ ..0x10_0000 => Err(D::Error::custom(format!(
            "this is {bytes} bytes, and no tool runs in under 1 MiB; write a size such as \"1G\""
        ))),
        bytes => Ok(bytes),
    }
}

fn interval<'de, D: Deserializer<'de>>(value: D) -> Result<Option<Duration>, D::Error> {
    let text = value.deserialize_any(NumberOrText)?.trim().to_lowercase();
    let allowed = Duration::from_secs(1)..=Duration::from_secs(366 * 24 * 3600);
    match humantime::parse_duration(&text) {
        _ if text == "off" => Ok(None),
        Ok(interval) if allowed.contains(&interval) => Ok(Some(interval)),
        _ => Err(D::Error::custom(
            "write a time from a second to a year with its unit, such as \"30m\", \"12h\" or \"7d\", or write \"off\"",
        )),
    }
}

/// People write `10`, `10.0` and `"10"` alike.
struct NumberOrText;

impl Visitor<'_> for NumberOrText {
    type Value = String;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a number, or text in quotes")
    }

    fn visit_i64<E>(self, number: i64) -> Result<String, E> {
        Ok(number.to_string())
    }

    fn visit_f64<E>(self, number: f64) -> Result<String, E> {
        Ok(number.to_string())
    }

    fn visit_str<E>(self, text: &str) -> Result<String, E> {
        Ok(text.to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backing::Reserve;

    #[test]
    fn the_packaged_config_shows_the_real_defaults() {
        let packaged = include_str!("../../../systemd/config.toml");
        let uncomment = |line: &str| {
            line.strip_prefix('#').filter(|rest| !rest.starts_with(' ')).unwrap_or(line).to_owned()
        };
        let shown = packaged.lines().map(uncomment).collect::<Vec<_>>().join("\n");
        assert_eq!(
            Config::parse(shown.as_bytes()).unwrap(),
            Config::parse(packaged.as_bytes()).unwrap()
        );
    }

    #[test]
    fn a_config_is_read_as_people_type_it() {
        let text = "\u{feff}[pool]\r\nreserve = '10g'\r\novercommit = 2\r\n[filesystem]\r\nformat = 'Never'\r\n";
        let config = Config::parse(text.as_bytes()).unwrap();
        assert_eq!((config.pool.reserve, config.pool.overcommit), (Reserve::Bytes(10 << 30), 2.0));
        assert!(config.filesystem.never_format);
        let none = Config::parse(b"filesystem.extra_mount_options = []").unwrap();
        assert_eq!(none, Config::default());
        for (text, seconds) in [("1H 30m", Some(5400)), ("7 days", Some(604_800)), (" Off", None)] {
            let config = Config::parse(format!("trim.interval = '{text}'").as_bytes()).unwrap();
            assert_eq!(config.trim.interval, seconds.map(Duration::from_secs), "{text}");
        }
    }

    #[test]
    fn an_error_names_the_line_and_the_fix() {
        let cases = [
            ("sokcet = '/a'", "expected one of `socket`"),
            ("state_dir = 'var'", "absolute path"),
            ("mount_roots = ['/']", "other than / itself"),
            ("pool.reserve = '120%'", "under 100%"),
            ("pool.reserve = 0.05", "\"5%\""),
            ("tools.memory_limit = 512", "512 bytes"),
            ("pool.overcommit = nan", "from 1 to"),
            ("trim.interval = 24", "with its unit"),
            ("trim.interval = '0s'", "\"off\""),
            ("metrics.listen = ':9788'", "127.0.0.1:9788"),
            ("filesystem.extra_mount_options.xfs = ['logdev=']", "never allowed"),
            ("filesystem.extra_mount_options = ['dax']", "a list for each filesystem"),
        ];
        for (line, fix) in cases {
            let message = Config::parse(format!("\n{line}\n").as_bytes()).unwrap_err().to_string();
            assert!(message.contains("line 2") && message.contains(fix), "{message}");
        }
    }
}
