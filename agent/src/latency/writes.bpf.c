// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// Reports the sectors of each write to a watched disk, before the write begins.
//
// A completion would not do: that of a split bio has only the last part's sectors, and most come in
// an interrupt, for which the kernel may skip a program.
//
// It also skips a program that is already running on this CPU, as in a task that was preempted. So
// a second program follows each, and reports what the first was skipped for.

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

// What a first program has reported, by the address of the request or bio, for the second to find a
// moment later.
struct {
    int (*type)[BPF_MAP_TYPE_HASH];
    int (*max_entries)[1024];
    u64 *key;
    u32 *value;
} reported SECTION(".maps");

struct event {
    const struct gendisk *disk;
    u32 is_bio;
    u64 address;
    u64 first_sector;
    u32 bytes;
};

static INLINE int report(struct event event, int is_first) {
    const u32 disk = (u32)event.disk->major << 20 | (u32)event.disk->first_minor;
    const struct write write = {event.first_sector, event.bytes >> 9, disk};
    const u32 *wants_bios = bpf_map_lookup_elem(&watched, &write.disk);
    if (!wants_bios || *wants_bios != event.is_bio || !write.sectors) {
        return 0;
    }
    const u64 address = event.address;
    if (is_first ? bpf_map_update_elem(&reported, &address, wants_bios, 0) == 0
                 : bpf_map_delete_elem(&reported, &address) != 0) {
        bpf_ringbuf_output(&writes, &write, sizeof(write), BPF_RB_NO_WAKEUP);
    }
    return 0;
}

// Every operation that changes data has an odd number, a discard and a zeroing included.
static INLINE int changes_data(u32 flags) { return (flags & 1) != 0; }

static INLINE int on_request(const u64 *arguments, int is_first) {
    const struct request *request = (const struct request *)arguments[0];
    const struct gendisk *disk = disk_of(request);
    if (!changes_data(request->cmd_flags) || !disk) {
        return 0;
    }
    const struct event event = {disk, 0, arguments[0], request->__sector, request->__data_len};
    return report(event, is_first);
}

static INLINE int on_bio(const u64 *arguments, int is_first) {
    const struct bio *bio = (const struct bio *)arguments[0];
    if (!changes_data(bio->bi_opf)) {
        return 0;
    }
    const struct event event = {bio->bi_bdev->bd_disk, 1, arguments[0], bio->bi_iter.bi_sector,
                                bio->bi_iter.bi_size};
    return report(event, is_first);
}

SECTION("tp_btf/block_rq_issue")
int report_request(const u64 *arguments) { return on_request(arguments, 1); }

SECTION("tp_btf/block_rq_issue")
int report_skipped(const u64 *arguments) { return on_request(arguments, 0); }

SECTION("tp_btf/block_bio_queue")
int report_bio(const u64 *arguments) { return on_bio(arguments, 1); }

SECTION("tp_btf/block_bio_queue")
int report_skipped_bio(const u64 *arguments) { return on_bio(arguments, 0); }

// The kernel lets only a program under the GPL read its structures.
const char program_license[] SECTION("license") = "GPL";
