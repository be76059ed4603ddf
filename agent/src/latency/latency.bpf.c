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

typedef unsigned int u32;
typedef unsigned long long u64;

#define SECTION(name) __attribute__((section(name), used))
#define INLINE inline __attribute__((always_inline))

// Only the fields that are read. The loader finds where they are in the running kernel.
#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct gendisk {
    int major;
    int first_minor;
    struct request_queue *queue;
    u64 diskseq; // From Linux 5.15.
};

struct request_queue {
    struct gendisk *disk; // From Linux 5.15.
    const void *mq_ops;
};

struct block_device {
    struct gendisk *bd_disk;
};

struct bvec_iter {
    u32 bi_size;
};

struct bio {
    struct block_device *bi_bdev;
    u32 bi_opf;
    unsigned char bi_status;
    struct bvec_iter bi_iter;
};

struct request {
    struct request_queue *q;
    struct gendisk *rq_disk; // Until Linux 5.16.
    struct block_device *part;
    u32 cmd_flags;
    u32 __data_len;
    u64 __sector;
    u64 start_time_ns;
};
#pragma clang attribute pop

#define KERNEL_HAS(field) __builtin_preserve_field_info(field, 2)

enum { REQ_OP_MASK = 0xff, REQ_OP_READ = 0, REQ_OP_WRITE, REQ_OP_FLUSH, REQ_OP_DISCARD };
enum { BPF_MAP_TYPE_HASH = 1, BPF_MAP_TYPE_ARRAY = 2, BPF_F_NO_PREALLOC = 1 };

static void *(*const bpf_map_lookup_elem)(void *map, const void *key) = (void *)1;
static long (*const bpf_map_update_elem)(void *map, const void *key, const void *value,
                                         u64 flags) = (void *)2;
static long (*const bpf_map_delete_elem)(void *map, const void *key) = (void *)3;
static u64 (*const bpf_ktime_get_ns)(void) = (void *)5;

// program.rs has the same numbers and layout, and the loader checks the size.
enum { OPERATIONS = 4, BOUNDS = 22, FIRST_BOUND_NS = 16000, MAX_DISKS = 4096 };

struct operation_stats {
    u64 nanoseconds;
    u64 errors;
    // Each bound is twice the one before. The last bucket has none.
    u64 buckets[BOUNDS + 1];
};

struct traced_disk {
    // The volume's part of the disk.
    u64 first_sector;
    u64 end_sector;
    // By REQ_OP.
    struct operation_stats operations[OPERATIONS];
};

// The loader reads a map's settings from the types of these fields.
struct {
    int (*type)[BPF_MAP_TYPE_HASH];
    int (*map_flags)[BPF_F_NO_PREALLOC];
    int (*max_entries)[MAX_DISKS];
    u64 *key;
    struct traced_disk *value;
} disks SECTION(".maps");

// The first program leaves each request's token here, for the second to find a moment later.
// It goes in two slots, since another request may take one of them meanwhile.
enum { TOKEN_SLOT_BITS = 14 };
struct {
    int (*type)[BPF_MAP_TYPE_ARRAY];
    int (*max_entries)[1 << TOKEN_SLOT_BITS];
    u32 *key;
    u64 *value;
} tokens SECTION(".maps");

struct bio_start {
    u64 nanoseconds;
    u64 operation;
    // The disk's key, since the bio's memory may be reused before anyone sees it complete.
    u64 key;
};

// Nearly every bio under way has a slot here, chosen by its address, which takes no lock.
enum { BIO_SLOT_BITS = 13 };
struct bio_slot {
    // Zero while the slot is free.
    u64 bio;
    struct bio_start start;
    // The bios under way that belong here. All but the slot's own are in `more_bios`.
    u64 users;
};
struct {
    int (*type)[BPF_MAP_TYPE_ARRAY];
    int (*max_entries)[1 << BIO_SLOT_BITS];
    u32 *key;
    struct bio_slot *value;
} bio_slots SECTION(".maps");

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

static INLINE u64 bucket_of(u64 nanoseconds) {
    u64 bucket = 0;
    while (bucket < BOUNDS && nanoseconds > (u64)FIRST_BOUND_NS << bucket) {
        bucket++;
    }
    return bucket;
}

static INLINE u64 *slot_of(u64 token, int nth) {
    const u32 slot = token << (nth * TOKEN_SLOT_BITS) >> (64 - TOKEN_SLOT_BITS);
    return bpf_map_lookup_elem(&tokens, &slot);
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

    const struct gendisk *disk = KERNEL_HAS(request->rq_disk) ? request->rq_disk : request->q->disk;
    if (!disk) {
        return 0;
    }
    const u64 key = key_of(disk);
    const u64 started = request->start_time_ns;
    const u64 token = (((started * mix) + request->__sector) * mix + key) * mix;
    u64 *one = slot_of(token, 0);
    if (!one || (!is_first && *one == token)) {
        return 0;
    }
    struct traced_disk *traced = bpf_map_lookup_elem(&disks, &key);
    const u64 operation = request->cmd_flags & REQ_OP_MASK;
    if (!traced || operation >= OPERATIONS) {
        return 0;
    }

    // A flush has no data, and is for the whole disk.
    if (operation != REQ_OP_FLUSH) {
        // A write that waited for a flush ends once more, with no bytes. So does a bare fsync.
        const int is_last_part = bytes_done != 0 && bytes_done >= request->__data_len;
        // With the queue's iostats off, a request has no `part`, and its stamp may be stale.
        const int is_stamped = request->part != 0;
        const u64 sector = request->__sector;
        if (!is_last_part || !is_stamped || sector < traced->first_sector ||
            sector >= traced->end_sector) {
            return 0;
        }
    }

    u64 *other = slot_of(token, 1);
    if (!other || (!is_first && *other == token)) {
        return 0;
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
    const u32 slot = bio * mix >> (64 - BIO_SLOT_BITS);
    return bpf_map_lookup_elem(&bio_slots, &slot);
}

// The verifier allows no multiplication of a pointer, but takes a negated one for a number.
static INLINE u64 token_of(const struct bio *bio) {
    u64 token = (u64)bio;
    asm volatile("%0 = -%0" : "+r"(token));
    return token;
}

SECTION("tp_btf/block_bio_queue")
int note_bio(const u64 *arguments) {
    const struct bio *bio = (const struct bio *)arguments[0];
    const struct gendisk *disk = bio->bi_bdev->bd_disk;
    // Its requests are timed instead.
    if (disk->queue->mq_ops) {
        return 0;
    }
    struct bio_start start = {.key = key_of(disk), .operation = bio->bi_opf & REQ_OP_MASK};
    const u64 token = token_of(bio);
    struct bio_slot *slot = bio_slot_of(token);
    if (!slot || start.operation >= OPERATIONS || !bpf_map_lookup_elem(&disks, &start.key)) {
        return 0;
    }
    // A flush comes as a write of nothing.
    if (start.operation == REQ_OP_WRITE && bio->bi_iter.bi_size == 0) {
        start.operation = REQ_OP_FLUSH;
    }
    start.nanoseconds = bpf_ktime_get_ns();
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
    const u64 token = token_of(bio);
    struct bio_slot *slot = bio_slot_of(token);
    if (!slot) {
        return 0;
    }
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
    struct traced_disk *traced = bpf_map_lookup_elem(&disks, &start.key);
    if (traced && start.operation < OPERATIONS && start.key == key_of(bio->bi_bdev->bd_disk)) {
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
