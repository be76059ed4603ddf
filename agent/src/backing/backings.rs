//! The node's backings, and which of them a volume belongs to.
//!
//! An id does not say which pool has the volume. The pools are asked, and one that is unavailable
//! keeps the others from saying that there is no such volume.

use std::sync::Arc;

use blockagent_proto::DEFAULT_POOL;
use tokio::sync::watch;

use super::disk::Disks;
use super::named_pool::Answer;
use super::{Error, NamedPool};
use crate::id::{Kind, VolumeId};

pub struct Backings {
    pub disks: Arc<Disks>,
    /// The default pool is the first.
    pub pools: Vec<Arc<NamedPool>>,
}

impl Backings {
    /// `name` may have any letter case, and is empty for the default pool.
    pub fn pool_named(&self, name: &str) -> Result<&Arc<NamedPool>, Error> {
        let name = if name.is_empty() { DEFAULT_POOL } else { name };
        self.pools.iter().find(|pool| pool.name.eq_ignore_ascii_case(name)).ok_or_else(|| {
            let known = Vec::from_iter(self.pools.iter().map(|pool| pool.name.as_str())).join(", ");
            Error::NoSuchPool { name: name.into(), known }
        })
    }

    /// The pools that are known to have this volume or snapshot. Never hangs.
    pub fn pools_with<'a>(&'a self, id: &VolumeId) -> Vec<&'a NamedPool> {
        let mut pools: Vec<_> =
            self.pools.iter().map(|it| &**it).filter(|it| it.knows(id)).collect();
        // Where it is comes before where it was.
        pools.sort_by_key(|pool| !pool.storage.exists(id));
        pools
    }

    /// The pool that is known to have this volume or snapshot, or else the default one. `None` for a
    /// disk. `staged_from` is the pool that its stage used. Never hangs.
    pub fn pool_of(&self, id: &VolumeId, staged_from: Option<&str>) -> Option<&NamedPool> {
        (id.kind() != Kind::Disk)
            .then(|| self.known_pool(id, staged_from).unwrap_or(&self.pools[0]))
    }

    /// As [`Self::pool_of`], but reads the pools for an id that none is known to have. If none has
    /// it, the answer is one that is unavailable, if any is.
    pub fn search_pool_of(&self, id: &VolumeId, staged_from: Option<&str>) -> Option<&NamedPool> {
        if self.pools.len() == 1
            || id.kind() == Kind::Disk
            || self.known_pool(id, staged_from).is_some()
        {
            return self.pool_of(id, staged_from);
        }
        let mut unavailable = Vec::new();
        for pool in self.pools.iter().map(|it| &**it) {
            match pool.ask_for(id) {
                Answer::Yes => return Some(pool),
                Answer::CannotSay => unavailable.push(pool),
                Answer::No => {}
            }
        }
        let has_attached_it =
            |pool: &&&NamedPool| matches!(pool.storage.find_attached(id, None), Ok(Some(_)));
        let attached = unavailable.iter().filter(|_| unavailable.len() > 1).find(has_attached_it);
        let present = || self.pools.iter().map(|it| &**it).find(|it| it.storage.may_have_volumes());
        attached.or(unavailable.first()).copied().or_else(present).or(Some(&self.pools[0]))
    }

    /// Fails if two pools have the id, as they may when one's disks come from another node.
    pub fn check_in_one_pool(&self, id: &VolumeId) -> Result<(), Error> {
        let mut pools = self.pools.iter().filter(|pool| pool.storage.exists(id));
        match (pools.next(), pools.next()) {
            (Some(one), Some(other)) => {
                Err(Error::InTwoPools(one.name.clone(), other.name.clone()))
            }
            _ => Ok(()),
        }
    }

    /// Signals whenever a block device appears, changes or goes.
    pub fn device_changes(&self) -> watch::Receiver<()> {
        self.disks.inventory.changes()
    }

    /// Runs `work` for all pools at once, so that a slow one delays no other. The results are in order.
    pub async fn for_each_pool<T: Send + 'static, F: Future<Output = T> + Send + 'static>(
        &self,
        work: impl Fn(Arc<NamedPool>) -> F,
    ) -> Vec<T> {
        let tasks: Vec<_> =
            self.pools.iter().map(|pool| tokio::spawn(work(Arc::clone(pool)))).collect();
        let mut results = Vec::new();
        for task in tasks {
            results.extend(task.await);
        }
        results
    }

    /// For each pool that may have volumes, why it is unavailable, if it is.
    pub async fn check_pools(&self) -> Vec<Result<(), Error>> {
        let check = async |pool: Arc<NamedPool>| {
            let result = Arc::clone(&pool).read(|_| Ok(())).await;
            pool.storage.may_have_volumes().then_some(result)
        };
        self.for_each_pool(check).await.into_iter().flatten().collect()
    }

    /// Fails unless every pool that could have the volume is present, and so can say whether it exists.
    pub async fn check_present(&self, id: &VolumeId) -> Result<(), Error> {
        match self.pools.iter().find(|pool| pool.knows(id)) {
            _ if id.kind() == Kind::Disk => Ok(()),
            Some(pool) => Arc::clone(pool).read(|_| Ok(())).await,
            None => self.check_pools().await.into_iter().collect(),
        }
    }

    fn known_pool(&self, id: &VolumeId, staged_from: Option<&str>) -> Option<&NamedPool> {
        let staged = staged_from.and_then(|name| self.pool_named(name).ok());
        staged.map(|it| &**it).or_else(|| self.pools_with(id).first().copied())
    }
}
