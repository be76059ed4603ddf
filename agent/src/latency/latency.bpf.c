// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// Counts each completed block request of a traced disk into that disk's histograms.
//
// The kernel stamps a request when it makes it, so one tracepoint is enough. Nothing is kept for
// each request: there is no table to overflow, and a requeue needs no handling.
//
// The kernel skips a program that is already running on this CPU, as when a completion interrupts
// another. So a second program follows the first, and counts what that one was skipped for.
//
// A logical volume has no requests, only bios, which carry no stamp. So the time at which each is
// queued is kept until it completes.
//
// These programs run for all the node's I/O. Their cost is in helper calls and in reads of the
// kernel's structures, each of which the kernel wraps in checks. The usual paths have few of both.

#include "kernel.h"

// disk_table.rs has the same numbers and layout, and the loader checks the size.
enum { OPERATIONS = 4, BOUNDS = 22, FIRST_BOUND_NS = 16000, DISK_SLOTS = 256, MAX_DISKS = 4096 };

struct operation_stats {
    u64 nanoseconds;
    u64 errors;
    // Each bound is twice the one before. The last bucket has none.
    u64 buckets[BOUNDS + 1];
};

struct traced_disk {
    // Zero while the slot is free.
    u64 key;
    // Whether its bios are timed, and not its requests.
    u64 times_bios;
    // The volume's part of the disk.
    u64 first_sector;
    u64 end_sector;
    // By REQ_OP.
    struct operation_stats operations[OPERATIONS];
};

// A traced disk is in the slot that its key chooses, unless another was there first.
// The loader reads a map's settings from the types of these fields.
struct {
    int (*type)[BPF_MAP_TYPE_ARRAY];
    int (*max_entries)[DISK_SLOTS];
    u32 *key;
    struct traced_disk *value;
} disk_slots SECTION(".maps");

// For each slot, how many of its disks are in `more_disks`.
struct {
    int (*type)[BPF_MAP_TYPE_ARRAY];
    int (*max_entries)[DISK_SLOTS];
    u32 *key;
    u32 *value;
} displaced SECTION(".maps");

struct {
    int (*type)[BPF_MAP_TYPE_HASH];
    int (*map_flags)[BPF_F_NO_PREALLOC];
    int (*max_entries)[MAX_DISKS];
    u64 *key;
    struct traced_disk *value;
} more_disks SECTION(".maps");

// The first program leaves each request's token here, for the second to find a moment later.
// It goes in two slots, since another request may take one of them meanwhile.
enum { TOKEN_SLOT_BITS = 14 };
static u64 tokens[1 << TOKEN_SLOT_BITS];

struct bio_start {
    u64 nanoseconds;
    u64 operation;
    u64 key;
    // The bio's memory may be reused, for another device, before anyone sees it complete.
    u64 device;
};

// Nearly every bio under way has a slot here, chosen by its address, which takes no lock.
enum { BIO_SLOT_BITS = 13 };
static struct bio_slot {
    // Zero while the slot is free.
    u64 bio;
    struct bio_start start;
    // The bios under way that belong here. All but the slot's own are in `more_bios`.
    u64 users;
} bio_slots[1 << BIO_SLOT_BITS];

struct {
    int (*type)[BPF_MAP_TYPE_HASH];
    int (*map_flags)[BPF_F_NO_PREALLOC];
    int (*max_entries)[1 << 16];
    u64 *key;
    struct bio_start *value;
} more_bios SECTION(".maps");

static const u64 mix = 0x9E3779B97F4A7C15;

// The sequence number, which unlike the device number is never reused.
static INLINE u64 key_of(const struct gendisk *disk) {
    if (KERNEL_HAS(disk->diskseq)) {
        return disk->diskseq;
    }
    return (u64)disk->major << 32 | (u32)disk->first_minor;
}

static INLINE struct traced_disk *find_disk(u64 key) {
    const u32 slot = key % DISK_SLOTS;
    struct traced_disk *traced = bpf_map_lookup_elem(&disk_slots, &slot);
    if (!traced || traced->key == key) {
        return traced;
    }
    const u32 *others = bpf_map_lookup_elem(&displaced, &slot);
    const u64 wanted = key;
    return others && *others ? bpf_map_lookup_elem(&more_disks, &wanted) : 0;
}

// The verifier allows no multiplication of a pointer, but takes the distance between two for a
// number. The compiler must not rearrange that subtraction.
static INLINE u64 number_of(const void *pointer) {
    u64 number = (u64)pointer;
    asm volatile("%0 -= %1" : "+r"(number) : "r"(tokens));
    return number;
}

// A binary search with no branches. It finds how many bounds are below the time.
static INLINE u64 bucket_of(u64 nanoseconds) {
    u64 bucket = 0;
#pragma unroll
    for (int bit = 4; bit >= 0; bit--) {
        const u64 bound = (u64)FIRST_BOUND_NS << ((1 << bit) - 1) << bucket;
        bucket |= (bound - nanoseconds) >> 63 << bit;
    }
    return bucket < BOUNDS ? bucket : BOUNDS;
}

static INLINE u64 *token_slot_of(u64 request, int nth) {
    return &tokens[request * mix << (nth * TOKEN_SLOT_BITS) >> (64 - TOKEN_SLOT_BITS)];
}

static INLINE void add(u64 started, struct operation_stats *stats, int failed) {
    const u64 now = bpf_ktime_get_ns();
    // This clock is read without a lock, and can be a little behind the stamp's.
    const u64 took = now > started ? now - started : 0;
    __sync_fetch_and_add(&stats->buckets[bucket_of(took)], 1);
    __sync_fetch_and_add(&stats->nanoseconds, took);
    if (failed) {
        __sync_fetch_and_add(&stats->errors, 1);
    }
}

static INLINE int count(const u64 *arguments, const int is_first) {
    const struct request *request = (const struct request *)arguments[0];
    const int failed = (u32)arguments[1] != 0;
    const u32 bytes_done = (u32)arguments[2];

    const u64 address = number_of(request);
    const u64 started = request->start_time_ns;
    const u64 sector = request->__sector;
    const u64 token = (((started * mix) + sector) * mix) + address;
    u64 *one = token_slot_of(address, 0);
    u64 *other = token_slot_of(address, 1);
    if (!is_first && (*one == token || *other == token)) {
        return 0;
    }

    const struct gendisk *disk = disk_of(request);
    struct traced_disk *traced = disk ? find_disk(key_of(disk)) : 0;
    if (!traced) {
        return 0;
    }
    const u64 operation = request->cmd_flags & REQ_OP_MASK;
    if (operation >= OPERATIONS) {
        return 0;
    }

    // A flush has no data, and is for the whole disk.
    if (operation != REQ_OP_FLUSH) {
        // A write that waited for a flush ends once more, with no bytes. So does a bare fsync.
        const int is_last_part = bytes_done != 0 && bytes_done >= request->__data_len;
        // With the queue's iostats off, a request has no `part`, and its stamp may be stale.
        const int is_stamped = request->part != 0;
        if (!is_last_part || !is_stamped || sector < traced->first_sector ||
            sector >= traced->end_sector) {
            return 0;
        }
    }

    *one = token;
    *other = token;
    add(started, &traced->operations[operation], failed);
    return 0;
}

SECTION("tp_btf/block_rq_complete")
int count_request(const u64 *arguments) { return count(arguments, 1); }

SECTION("tp_btf/block_rq_complete")
int count_skipped(const u64 *arguments) { return count(arguments, 0); }

static INLINE struct bio_slot *bio_slot_of(u64 bio) {
    return &bio_slots[bio * mix >> (64 - BIO_SLOT_BITS)];
}

SECTION("tp_btf/block_bio_queue")
int note_bio(const u64 *arguments) {
    const struct bio *bio = (const struct bio *)arguments[0];
    const struct block_device *device = bio->bi_bdev;
    const u64 key = key_of(device->bd_disk);
    const struct traced_disk *traced = find_disk(key);
    if (!traced || !traced->times_bios) {
        return 0;
    }
    struct bio_start start = {
        .operation = bio->bi_opf & REQ_OP_MASK, .key = key, .device = number_of(device)};
    if (start.operation >= OPERATIONS) {
        return 0;
    }
    // A flush comes as a write of nothing.
    if (start.operation == REQ_OP_WRITE && bio->bi_iter.bi_size == 0) {
        start.operation = REQ_OP_FLUSH;
    }
    start.nanoseconds = bpf_ktime_get_ns();
    const u64 token = number_of(bio);
    struct bio_slot *slot = bio_slot_of(token);
    if (slot->bio == token) {
        slot->start = start;
        return 0;
    }
    // A compare-and-swap would need Linux 5.18 on arm64.
    __sync_fetch_and_add(&slot->users, 1);
    if (*(volatile u64 *)&slot->users == 1) {
        slot->start = start;
        slot->bio = token;
    } else if (bpf_map_update_elem(&more_bios, &token, &start, 0) != 0) {
        __sync_fetch_and_add(&slot->users, -1ULL);
    }
    return 0;
}

// Takes the bio's start out of the tables, so a second run finds nothing to count.
static INLINE int count_completed_bio(const u64 *arguments) {
    const struct bio *bio = (const struct bio *)arguments[1];
    const u64 token = number_of(bio);
    struct bio_slot *slot = bio_slot_of(token);
    struct bio_start start;
    if (slot->bio == token) {
        start = slot->start;
        slot->bio = 0;
    } else {
        const struct bio_start *found = slot->users ? bpf_map_lookup_elem(&more_bios, &token) : 0;
        if (!found) {
            return 0;
        }
        start = *found;
        bpf_map_delete_elem(&more_bios, &token);
    }
    __sync_fetch_and_add(&slot->users, -1ULL);
    struct traced_disk *traced = find_disk(start.key);
    if (traced && start.operation < OPERATIONS && start.device == number_of(bio->bi_bdev)) {
        add(start.nanoseconds, &traced->operations[start.operation], bio->bi_status != 0);
    }
    return 0;
}

SECTION("tp_btf/block_bio_complete")
int count_bio(const u64 *arguments) { return count_completed_bio(arguments); }

SECTION("tp_btf/block_bio_complete")
int count_skipped_bio(const u64 *arguments) { return count_completed_bio(arguments); }

// The kernel lets only a program under the GPL read its structures.
const char program_license[] SECTION("license") = "GPL";
