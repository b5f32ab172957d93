// A block's shared memory: its bounds, and the bank conflicts of its accesses.
#pragma once
#include "fibers.h"

namespace emulator {

constexpr u32 MAX_SHARED_BYTES = 227 << 10;

alignas(1024) static u8 shared_memory[MAX_SHARED_BYTES];
// What the running launch has asked for.
static u32 shared_bytes;

inline u8* shared_at(u32 offset, u32 bytes) {
    if (offset % std::min(bytes, 16u) != 0) {
        fail("an access to shared memory is not aligned");
    }
    if (offset >= shared_bytes || bytes > shared_bytes - offset) {
        fail("an access is outside the block's shared memory");
    }
    return shared_memory + offset;
}

// The passes through shared memory that a kernel's accesses took, and the fewest that they could.
struct BankCounts {
    u64 passes = 0;
    u64 ideal_passes = 0;
};

// Null unless they are being counted.
static BankCounts* bank_counts;

// A warp's accesses in one block, by their place in the code, and then by how often the
// lane has been there. Each has its offset for each lane.
struct WarpAccesses {
    struct Access {
        u32 bytes;
        std::map<int, u32> offsets;
    };
    struct Site {
        int visits[WARP_SIZE] = {};
        std::vector<Access> accesses;
    };
    std::map<const void*, Site> sites;
};

static WarpAccesses warp_accesses[MAX_THREADS / WARP_SIZE];

// It is never inlined, so that its return address tells the places in the code apart.
__attribute__((noinline)) inline void record_access(u32 offset, u32 bytes) {
    auto& site = warp_accesses[threadIdx.x / WARP_SIZE].sites[__builtin_return_address(0)];
    const size_t visit = site.visits[lane()]++;
    site.accesses.resize(std::max(site.accesses.size(), visit + 1));
    site.accesses[visit].bytes = bytes;
    site.accesses[visit].offsets[lane()] = offset;
}

__attribute__((always_inline)) inline void count_access(u32 offset, u32 bytes) {
    if (!bank_counts) return;
    for (u32 done = 0; done < bytes; done += 16) record_access(offset + done, std::min(bytes, 16u));
}

// Lanes are served 128 bytes at a time. Each further word in one of the 32 banks takes a pass more.
inline void count_passes(const WarpAccesses::Access& access) {
    const int lanes_per_phase = std::min(128 / (int)access.bytes, WARP_SIZE);
    std::map<int, std::map<u32, std::map<u32, bool>>> words_by_phase_and_bank;
    for (const auto& [lane, offset] : access.offsets) {
        for (u32 word = offset / 4; word < (offset + access.bytes + 3) / 4; word++) {
            words_by_phase_and_bank[lane / lanes_per_phase][word % 32][word] = true;
        }
    }
    for (const auto& [phase, banks] : words_by_phase_and_bank) {
        size_t most = 0;
        for (const auto& [bank, words] : banks) most = std::max(most, words.size());
        bank_counts->passes += most;
        bank_counts->ideal_passes++;
    }
}

inline void end_block_accesses() {
    for (WarpAccesses& warp : warp_accesses) {
        for (const auto& [address, site] : warp.sites) {
            for (const auto& access : site.accesses) count_passes(access);
        }
        warp.sites.clear();
    }
}

}  // namespace emulator
