// Many requests, and many rounds of loading, leak nothing. SOAK_REQUESTS sets how many.
#include <random>

#include "host.hpp"

inline void start_and_maybe_cancel(Job& job, std::mt19937& random) {
    CHECK_OK(job.start());
    if (random() % 2) {
        sleep_ms(random() % 15);
        job.cancel();
    }
}

// Runs a job blocking, with a callback, or polled.
inline void run_in_a_random_way(Core& core, Job& job, std::mt19937& random) {
    switch (random() % 3) {
        case 0:
            CHECK_OK(job.run());
            break;
        case 1:
            start_and_maybe_cancel(job, random);
            job.wait();
            // This waits for the last callback to return.
            job.cancel();
            break;
        default:
            job.use_polling();
            start_and_maybe_cancel(job, random);
            while (job.receive(core) == PENDING) {
            }
    }
}

inline void run_random_requests(int count, std::mt19937& random) {
    Core core;
    auto* textures = core.create();
    auto* materials = core.create(Creation(MATERIALS));
    auto expected = Job(textures).generate();
    for (int i = 0; i < count; i++) {
        bool is_materials = random() % 4 == 0;
        int width = 1 + random() % 90;
        int height = 1 + random() % 90;
        int channels = 3 + random() % 2;
        TestImage input(width, height, channels);
        auto prompt = "moss " + std::to_string(random());
        Job job(is_materials ? materials : textures, prompt.c_str());
        job.sd.steps = 1 + random() % 3;
        job.sd.batchCount = 1 + random() % 2;
        if (is_materials || random() % 2) {
            job.set_input(input);
        }
        run_in_a_random_way(core, job, random);
        CHECK(job.states.back() == DONE || job.states.back() == CANCEL);
        clear_log();
    }
    CHECK(Job(textures).generate() == expected);
    CHECK_OK(core.sd->destroyInstance(textures));
    CHECK_OK(core.sd->destroyInstance(materials));
}

TEST_CASE(soak) {
    int requests = std::atoi(std::getenv("SOAK_REQUESTS"));
    CHECK(requests > 0);
    std::mt19937 random(1);
    long threads = thread_count();
    // A warm-up, so that one-time allocations are not counted.
    run_random_requests(requests / 25, random);
    long initial_heap = heap_bytes();
    long initial_resident = resident_bytes();

    run_random_requests(requests, random);
    long growth_in_requests = heap_bytes() - initial_heap;
    const int reloads = requests / 10;
    for (int round = 0; round < reloads; round++) {
        run_random_requests(1, random);
    }
    CHECK(thread_count_returns_to(threads));

    long heap_growth = heap_bytes() - initial_heap;
    long resident_growth = resident_bytes() - initial_resident;
    std::printf("the heap grew by %ld bytes, %ld of them before the reloads\n", heap_growth,
                growth_in_requests);
    std::printf("resident memory grew by %ld bytes\n", resident_growth);
    // Valgrind has its own heap, which it checks exactly and mallinfo2 does not see.
    if (initial_heap != 0) {
        // Leaking one image in each of 1,000 requests would add 12 MB.
        CHECK(growth_in_requests < 1 << 20);
        CHECK(heap_growth < std::max(1 << 20, reloads * BYTES_LEFT_BY_UNLOADING));
        CHECK(resident_growth < 16 << 20);
    }
}
