//! Wipes memory when it is freed, and bounds how much of it glibc's allocator holds on to.

use std::alloc::{GlobalAlloc, Layout, System};

/// Several times the largest request. Larger blocks hold data from devices, or metrics.
const MAX_WIPED_BYTES: usize = 512 << 10;

/// A passphrase passes through the buffers of the HTTP/2 and gRPC libraries, which wipe nothing.
#[global_allocator]
static ALLOCATOR: WipeOnFree = WipeOnFree;

struct WipeOnFree;

// SAFETY: every block comes from `System`, and goes back to it with the layout that it has.
unsafe impl GlobalAlloc for WipeOnFree {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are those that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as in `alloc`.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the block has this size, and is the caller's until it is freed.
        unsafe {
            if layout.size() <= MAX_WIPED_BYTES {
                libc::explicit_bzero(block.cast(), layout.size());
            }
            System.dealloc(block, layout);
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller vouches for the block, and for the size with this alignment. The
        // copy is no longer than either block.
        unsafe {
            if layout.size() > MAX_WIPED_BYTES {
                return System.realloc(block, layout, size);
            }
            let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, layout.size().min(size));
                self.dealloc(block, layout);
            }
            moved
        }
    }
}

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
