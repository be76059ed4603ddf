// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// Reports the sectors of each write to a watched disk, before the write begins.
//
// A completion would not do: that of a split bio has only the last part's sectors, and most come in
// an interrupt, for which the kernel may skip a program.

#include "kernel.h"

// writes.rs has the same layout.
struct write {
    u64 first_sector;
    u32 sectors;
    u32 disk;
};

// By device number.
struct {
    int (*type)[BPF_MAP_TYPE_HASH];
    int (*map_flags)[BPF_F_NO_PREALLOC];
    int (*max_entries)[4096];
    u32 *key;
    // Whether its bios are reported, and not its requests.
    u32 *value;
} watched SECTION(".maps");

// A write that does not fit is dropped, which the reader finds out from the disk's own counters.
struct {
    int (*type)[BPF_MAP_TYPE_RINGBUF];
    int (*max_entries)[1 << 20];
} writes SECTION(".maps");

static INLINE int report(const struct gendisk *disk, u32 is_bio, struct write write) {
    write.disk = (u32)disk->major << 20 | (u32)disk->first_minor;
    const u32 *wants_bios = bpf_map_lookup_elem(&watched, &write.disk);
    if (wants_bios && *wants_bios == is_bio && write.sectors) {
        bpf_ringbuf_output(&writes, &write, sizeof(write), BPF_RB_NO_WAKEUP);
    }
    return 0;
}

// Every operation that changes data has an odd number, a discard and a zeroing included.
static INLINE int changes_data(u32 flags) { return (flags & 1) != 0; }

SECTION("tp_btf/block_rq_issue")
int report_request(const u64 *arguments) {
    const struct request *request = (const struct request *)arguments[0];
    const struct gendisk *disk = disk_of(request);
    if (!changes_data(request->cmd_flags) || !disk) {
        return 0;
    }
    return report(disk, 0, (struct write){request->__sector, request->__data_len >> 9, 0});
}

SECTION("tp_btf/block_bio_queue")
int report_bio(const u64 *arguments) {
    const struct bio *bio = (const struct bio *)arguments[0];
    if (!changes_data(bio->bi_opf)) {
        return 0;
    }
    const struct write write = {bio->bi_iter.bi_sector, bio->bi_iter.bi_size >> 9, 0};
    return report(bio->bi_bdev->bd_disk, 1, write);
}

// The kernel lets only a program under the GPL read its structures.
const char program_license[] SECTION("license") = "GPL";
