// What a host learns of a job or of loading: its state, seeds, progress and error.
#include <algorithm>
#include <set>

#include "host.hpp"

TEST_CASE(job_status) {
    Core core;
    auto* instance = core.create();
    CHECK(core.status(instance).state == RushlightJobNone);

    Job batch(instance);
    batch.sd.seed = 7;
    batch.sd.batchCount = 2;
    batch.respond = [&](uint32_t state) {
        auto status = core.status(instance);
        bool is_last = state == DONE;
        CHECK(status.state == (is_last ? RushlightJobDone : RushlightJobRunning));
        CHECK(status.picture == (is_last ? 1 : 0));
        CHECK(status.seed == (is_last ? 8 : 7));
        CHECK(status.variationSeed == -1);
        CHECK(status.fraction == (is_last ? 1.0f : 0.5f));
        return state;
    };
    CHECK_OK(batch.run());
    CHECK(batch.received({PENDING, DONE}));

    batch.respond = [](uint32_t) {
        return CANCEL;
    };
    CHECK_OK(batch.run());
    CHECK(core.status(instance).state == RushlightJobCancelled);

    // A background job's failure is no call's error.
    CHECK_ERROR(InvalidParameter, "RushlightStatus", core.get_status(instance, nullptr));
    CHECK_OK(core.set_max_vram(instance, "cpu=0.001"));
    Job failing(instance);
    failing.use_polling();
    CHECK_OK(failing.start());
    CHECK(failing.receive(core) == INVALID);
    auto status = core.status(instance);
    CHECK(status.state == RushlightJobFailed);
    CHECK(status.result == NvigiResultInsufficientResources);
    CHECK(std::strstr(status.message, "does not fit"));
    CHECK(status.fraction < 1);
    CHECK(std::strstr(core.get_last_error(), "RushlightStatus"));
    CHECK_OK(core.set_max_vram(instance, nullptr));

    Job endless(instance);
    endless.make_endless();
    CHECK_OK(endless.start());
    status = core.status(instance);
    CHECK(status.state == RushlightJobRunning);
    CHECK(status.result == NvigiResultOk);
    CHECK(status.seed == 1);
    CHECK(!*status.message);
    CHECK_RESULT(Canceled, endless.cancel());
    CHECK(core.status(instance).state == RushlightJobCancelled);
    CHECK(core.status(instance).result == NvigiResultCanceled);
}

TEST_CASE(last_error) {
    Core core;
    CHECK(!*core.get_last_error());
    Job job(core.create());
    job.sd.steps = -3;
    CHECK_RESULT(InvalidParameter, job.run());
    std::thread([&] {
        CHECK(!*core.get_last_error());
        CHECK_RESULT(InvalidParameter, core.tick(nullptr, 1));
    }).join();
    job.sd.steps = 1;
    CHECK_OK(job.run());
    CHECK(core.get_last_error() == std::string("steps cannot be -3"));

    const NvigiUID type = NVIGI_TYPE_IRushlight;
    CHECK(same_uid(core.sd->base.next->type, type));
    auto& functions = *(const NvigiIRushlight*)core.sd->base.next;
    CHECK(functions.tick == core.tick);
    CHECK(functions.getStatus == core.get_status);
    CHECK(functions.getLastError == core.get_last_error);
    CHECK(functions.setMaxVRAM == core.set_max_vram);
    CHECK(functions.fit == core.fit);
}

TEST_CASE(clock_seeds) {
    Core core;
    NvigiInferenceInstance* instances[] = {core.create(), core.create()};
    std::set<int64_t> seeds;
    std::string last_image;
    auto before = std::time(nullptr);
    for (int round = 0; round < 4; round++) {
        Job job(instances[round % 2]);
        job.sd.seed = -1;
        job.sd.batchCount = 3;
        job.respond = [&](uint32_t state) {
            seeds.insert(core.status(job.context.instance).seed);
            return state;
        };
        last_image = job.generate();
    }
    CHECK(seeds.size() == 12);
    CHECK(*seeds.begin() >= before);
    CHECK(*seeds.rbegin() <= std::time(nullptr) + 12);

    Job again(instances[0]);
    again.sd.seed = *seeds.rbegin();
    CHECK(again.generate() == last_image);

    // A batch of variations keeps its seed.
    Job varied(instances[0]);
    varied.sd.batchCount = 2;
    varied.extras.variationStrength = 0.3f;
    last_image = varied.generate();
    auto status = core.status(instances[0]);
    CHECK(status.seed == 1);
    CHECK(status.variationSeed > *seeds.rbegin());
    varied.sd.batchCount = 1;
    varied.extras.variationSeed = status.variationSeed;
    CHECK(varied.generate() == last_image);
}

// Records progress, and stops the work once the fraction reaches `limit`.
struct ProgressLog {
    static bool add(const RushlightProgress* progress, void* user_data) {
        auto& log = *(ProgressLog*)user_data;
        log.fractions.push_back(progress->fraction);
        log.stages.insert(progress->stage);
        return progress->fraction < log.limit;
    }

    bool rises_to_one() const {
        return std::is_sorted(fractions.begin(), fractions.end()) && fractions.size() > 2 &&
               fractions.front() < 1 && fractions.back() == 1;
    }

    float limit = 2;
    std::vector<float> fractions;
    std::set<uint32_t> stages;
};

TEST_CASE(batch_progress) {
    Core core;
    ProgressLog log;
    Job job(core.create());
    job.sd.batchCount = 4;
    job.extras.progressCallback = ProgressLog::add;
    job.extras.progressUserData = &log;
    job.respond = [&](uint32_t state) {
        CHECK(log.fractions.back() == job.states.size() / 4.0f);
        return state;
    };
    CHECK_OK(job.run());
    CHECK(log.rises_to_one());
}

TEST_CASE(paced_loading) {
    Core core;
    auto expected = Job(core.create()).generate();
    ProgressLog log;
    NvigiRushlightFrameParameters frame = NVIGI_NEW(RushlightFrameParameters);
    frame.sliceMicroseconds = 1000;
    frame.frameMicroseconds = 8000;
    NvigiRushlightLoadParameters load = NVIGI_NEW(RushlightLoadParameters);
    load.progressCallback = ProgressLog::add;
    load.progressUserData = &log;
    load.base.next = &frame.base;
    Creation creation;
    creation.sd.eagerLoad = true;
    creation.common.base.next = &load.base;
    CHECK(Job(core.create(creation)).generate() == expected);
    CHECK(log.rises_to_one());
    CHECK(log.stages.count(RushlightStageLoading));

    for (float limit : {0.0f, 0.3f}) {
        log.limit = limit;
        CHECK_RESULT(Canceled, core.try_create(creation));
    }
    frame.ticked = true;
    CHECK_ERROR(InvalidParameter, "no instance to tick", core.try_create(creation));
}
