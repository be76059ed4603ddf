// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// What the eBPF programs use of the kernel.

#pragma once

typedef unsigned int u32;
typedef unsigned long long u64;

#define SECTION(name) __attribute__((section(name), used))
#define INLINE inline __attribute__((always_inline))

// Only the fields that are read. The loader finds where they are in the running kernel.
// kernel_types.rs lists these structures too.
#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct gendisk {
    int major;
    int first_minor;
    u64 diskseq; // From Linux 5.15.
};

struct request_queue {
    struct gendisk *disk; // From Linux 5.15.
};

struct block_device {
    struct gendisk *bd_disk;
};

struct bvec_iter {
    u64 bi_sector;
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
enum { BPF_MAP_TYPE_HASH = 1, BPF_MAP_TYPE_ARRAY = 2, BPF_MAP_TYPE_RINGBUF = 27 };
enum { BPF_F_NO_PREALLOC = 1, BPF_RB_NO_WAKEUP = 1 };

static void *(*const bpf_map_lookup_elem)(void *map, const void *key) = (void *)1;
static long (*const bpf_map_update_elem)(void *map, const void *key, const void *value,
                                         u64 flags) = (void *)2;
static long (*const bpf_map_delete_elem)(void *map, const void *key) = (void *)3;
static u64 (*const bpf_ktime_get_ns)(void) = (void *)5;
static long (*const bpf_ringbuf_output)(void *ring, const void *data, u64 size,
                                        u64 flags) = (void *)130;

static INLINE const struct gendisk *disk_of(const struct request *request) {
    return KERNEL_HAS(request->rq_disk) ? request->rq_disk : request->q->disk;
}
