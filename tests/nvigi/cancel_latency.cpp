// A benchmark for .ci/full. It makes a 1024x1024 BC7 material at 4 ms a frame, and then cancels
// that job at 50 random moments. No call may block for 25 ms, and no cancelled job may write.
#include <algorithm>
#include <cmath>
#include <ctime>
#include <random>

#include "host.hpp"

using Clock = std::chrono::steady_clock;

constexpr int CANCELS = 50;
constexpr double LIMIT_MS = 25;
constexpr double SLICE_MS = 4;
constexpr double FRAME_MS = 16;
// A job is given whole frames until shortly before its moment, and then this many slices.
constexpr int LAST_SLICES = 8;
constexpr const char* OUTPUT = "materials";
constexpr const char* STAGES[] = {"waiting",   "encoding text", "encoding", "sampling", "decoding",
                                  "upscaling", "making maps",   "saving",   "loading"};

double milliseconds_since(Clock::time_point start) {
    return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

void sleep_for(double milliseconds) {
    std::this_thread::sleep_for(std::chrono::duration<double, std::milli>(milliseconds));
}

// The longest that each function has taken.
std::map<std::string, double> longest_ms;

template <class Call>
NvigiResult timed(const char* name, Call call) {
    auto start = Clock::now();
    NvigiResult result = call();
    longest_ms[name] = std::max(longest_ms[name], milliseconds_since(start));
    return result;
}

// A ticked and polled job that packs and saves a material, in an empty folder.
struct MaterialJob {
    MaterialJob(Core& core, NvigiInferenceInstance* instance) : core(core), job(instance) {
        std::filesystem::remove_all(OUTPUT);
        std::filesystem::create_directory(OUTPUT);
        frame.ticked = true;
        texture.size = 1024;
        texture.packing = RushlightPackingCompressed;
        texture.format = RushlightFormatDds;
        texture.utf8OutputFolder = folder.c_str();
        texture.base.next = &frame.base;
        job.extras.base.next = &texture.base;
        job.sd.steps = 20;
        job.use_polling();
        CHECK_OK(timed("evaluateAsync", [&] { return job.start(); }));
    }

    // Allows a slice, waits, and returns whether the job is still running.
    bool play_frame(double slice_ms, double frame_ms) {
        auto* instance = job.context.instance;
        CHECK_OK(timed("rushlightTick", [&] { return core.tick(instance, slice_ms * 1000); }));
        sleep_for(frame_ms);
        float fraction_before = status.fraction;
        CHECK_OK(timed("rushlightGetStatus", [&] { return core.get_status(instance, &status); }));
        CHECK(status.fraction >= fraction_before);
        return poll() == NvigiResultNotReady;
    }

    NvigiResult poll() {
        return timed("getResults",
                     [&] { return core.polled->getResults(&job.context, false, &state); });
    }

    // Returns the state of the last delivery.
    uint32_t release() {
        CHECK_OK(poll());
        CHECK_OK(timed("releaseResults",
                       [&] { return core.polled->releaseResults(&job.context, state); }));
        CHECK(state == DONE || state == CANCEL);
        CHECK(std::filesystem::is_empty(OUTPUT) == (state == CANCEL));
        return state;
    }

    Core& core;
    Job job;
    std::string folder = std::string(OUTPUT) + "/bricks";
    NvigiRushlightFrameParameters frame = NVIGI_NEW(RushlightFrameParameters);
    NvigiRushlightTextureParameters texture = NVIGI_NEW_RushlightTextureParameters;
    NvigiRushlightStatus status = NVIGI_NEW(RushlightStatus);
    uint32_t state = INVALID;
};

// Returns the milliseconds of work that the job takes when it is given whole frames.
double measure_work(Core& core, NvigiInferenceInstance* instance) {
    MaterialJob material(core, instance);
    double work_ms = 0;
    while (material.play_frame(FRAME_MS, FRAME_MS)) {
        work_ms += FRAME_MS;
    }
    CHECK(material.release() == DONE);
    return work_ms;
}

void play_whole_job(Core& core, NvigiInferenceInstance* instance) {
    auto start = Clock::now();
    MaterialJob material(core, instance);
    std::vector<std::pair<double, float>> fractions;
    std::vector<double> cpu_ms;
    for (bool is_running = true; is_running;) {
        auto cpu_before = std::clock();
        is_running = material.play_frame(SLICE_MS, FRAME_MS);
        cpu_ms.push_back(1000.0 * (std::clock() - cpu_before) / CLOCKS_PER_SEC);
        fractions.emplace_back(milliseconds_since(start), material.status.fraction);
    }
    CHECK(material.release() == DONE);

    double total_ms = fractions.back().first;
    double stray = 0;
    for (auto [elapsed_ms, fraction] : fractions) {
        stray = std::max(stray, std::abs(fraction - elapsed_ms / total_ms));
    }
    std::sort(cpu_ms.begin(), cpu_ms.end());
    std::printf("at %g ms a frame: %zu frames in %.1f s\n", SLICE_MS, cpu_ms.size(),
                total_ms / 1000);
    std::printf("CPU time of all threads in a frame: median %.1f ms, p99 %.1f ms, most %.1f ms\n",
                cpu_ms[cpu_ms.size() / 2], cpu_ms[cpu_ms.size() * 99 / 100], cpu_ms.back());
    std::printf("the fraction strays from the share of the time by at most %.3f\n", stray);
}

// Cancels after about `work_ms` of work, `delay_ms` into a frame. Returns the stage that was
// cancelled, or null if the job had finished.
const char* cancel_at(Core& core, NvigiInferenceInstance* instance, double work_ms,
                      double delay_ms) {
    MaterialJob material(core, instance);
    while (work_ms > 0) {
        double slice_ms = work_ms > LAST_SLICES * SLICE_MS + FRAME_MS ? FRAME_MS : SLICE_MS;
        if (!material.play_frame(slice_ms, FRAME_MS)) {
            break;
        }
        work_ms -= slice_ms;
    }
    material.play_frame(SLICE_MS, delay_ms);
    NvigiResult result = timed("cancelAsyncEvaluation", [&] { return material.job.cancel(); });
    bool is_cancelled = material.release() == CANCEL;
    CHECK(result == (is_cancelled ? NvigiResultCanceled : NvigiResultNoImplementation));
    return is_cancelled ? STAGES[material.status.stage] : nullptr;
}

int main() {
    Core core;
    Creation creation;
    creation.sd.width = 256;
    creation.sd.height = 256;
    creation.common.numThreads = -1;
    auto* instance = core.create(creation);
    double job_ms = measure_work(core, instance);
    std::printf("with whole frames: %.1f s\n", job_ms / 1000);
    play_whole_job(core, instance);

    std::mt19937 random(1);
    std::uniform_real_distribution<double> unit;
    std::map<std::string, int> cancels;
    for (int i = 0; i < CANCELS; i++) {
        // The moments are denser towards both ends of the job, whose phases are short. Half of
        // them fall within a slice.
        double share = (1 - std::cos(std::acos(-1.0) * (i + unit(random)) / CANCELS)) / 2;
        double delay_ms = 2 * SLICE_MS * unit(random);
        const char* stage;
        while (!(stage = cancel_at(core, instance, share * job_ms, delay_ms))) {
            job_ms *= 0.95;
        }
        cancels[stage]++;
    }
    CHECK_OK(core.sd->destroyInstance(instance));

    for (const auto& [stage, count] : cancels) {
        std::printf("cancelled while %s: %d\n", stage.c_str(), count);
    }
    double longest = 0;
    for (const auto& [name, milliseconds] : longest_ms) {
        std::printf("longest %s: %.2f ms\n", name.c_str(), milliseconds);
        longest = std::max(longest, milliseconds);
    }
    std::printf("longest block: %.2f ms\n", longest);
    std::fflush(stdout);
    clear_log();
    CHECK(cancels.count("sampling") && cancels.count("making maps") && cancels.count("saving"));
    CHECK(longest < LIMIT_MS);
}
