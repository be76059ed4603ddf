//! Bounds the unused memory that glibc's allocator holds on to.

/// Call it before the first thread starts.
pub fn limit() {
    #[cfg(target_env = "gnu")]
    for (setting, value) in [
        // Unless it is fixed, this rises to the largest block ever freed, and the next with it.
        (libc::M_MMAP_THRESHOLD, 1 << 20),
        // Enough that each probe need not fault libblkid's buffers in anew.
        (libc::M_TRIM_THRESHOLD, 3 << 19),
        // Each may keep that much, and the default is eight for every core.
        (libc::M_ARENA_MAX, 2),
    ] {
        // SAFETY: it takes plain numbers, and locks the allocator itself.
        unsafe { libc::mallopt(setting, value) };
    }
}

/// Runs `work`, which needs much memory for a moment, and gives that memory back to the kernel.
pub fn trim_after<T>(work: impl FnOnce() -> T) -> T {
    let result = work();
    #[cfg(target_env = "gnu")]
    // SAFETY: it only releases pages that are free.
    unsafe {
        libc::malloc_trim(0)
    };
    result
}
