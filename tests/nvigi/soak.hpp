// Many requests, and many rounds of loading, leave nothing behind. SOAK_REQUESTS sets how many.
#include <malloc.h>

#include <random>

#include "host.hpp"

inline void mixed_requests(int count, std::mt19937& random) {
    Core core;
    NvigiInferenceInstance* instances[] = {core.create(), core.create(Creation(MATERIALS))};
    auto expected = Job(instances[0]).picture();
    for (int i = 0; i < count; i++) {
        bool maps = random() % 4 == 0;
        Picture input(1 + random() % 90, 1 + random() % 90, 3 + random() % 2);
        auto prompt = "moss " + std::to_string(random());
        Job job(instances[maps], prompt.c_str());
        job.sd.steps = 1 + random() % 3, job.sd.batchCount = 1 + random() % 2;
        if (maps || random() % 2) job.from(input);
        int way = random() % 3;
        if (way == 0) {
            OK(job.run());
        } else {
            OK((way == 1 ? job : job.polled()).start());
            if (random() % 2) nap(random() % 15), job.cancel();
            if (way == 1) job.wait(), job.cancel();
            while (way == 2 && job.take(core) == PENDING) {}
        }
        CHECK(job.states.back() == DONE || job.states.back() == CANCEL);
        forget_log();
    }
    CHECK(Job(instances[0]).picture() == expected);
    for (auto* instance : instances) OK(core.sd->destroyInstance(instance));
}

CASE(soak) {
    int requests = std::atoi(std::getenv("SOAK_REQUESTS"));
    std::mt19937 random(1);
    auto heap = [] { return (long)(mallinfo2().uordblks + mallinfo2().hblkhd); };
    auto resident = [] { return malloc_trim(0), process("VmRSS:") * 1024; };
    long threads = process("Threads:");
    mixed_requests(requests / 25, random);
    long first_heap = heap(), first_resident = resident();
    mixed_requests(requests, random);
    for (int round = 0; round < requests / 10; round++) mixed_requests(1, random);
    std::printf("the heap grew by %ld bytes, and resident memory by %ld\n", heap() - first_heap, resident() - first_resident);
    CHECK(threads_return_to(threads));
    // One picture left behind by each request would be 12 MB. Valgrind has its own heap, and checks it exactly.
    CHECK(first_heap == 0 || (heap() - first_heap < 1 << 20 && resident() - first_resident < 16 << 20));
}
