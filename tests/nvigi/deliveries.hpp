// Batches, output buffers, polling and cancelling.
#include "host.hpp"

TEST_CASE(batches) {
    Core core;
    auto* instance = core.create();
    Job batch(instance);
    batch.sd.batchCount = 3;
    Job third(instance);
    third.sd.seed = 3;
    CHECK(batch.generate() == third.generate());
    CHECK(batch.received({PENDING, PENDING, DONE}));
    CHECK(!batch.context.outputs);

    Job stopped(instance);
    stopped.sd.batchCount = 3;
    stopped.respond = [](uint32_t) {
        return INVALID;
    };
    CHECK_OK(stopped.run());
    CHECK(stopped.received({PENDING}));

    // A second instance works at the same time. A job may start as soon as the previous one's last
    // callback has been entered.
    Job other(core.create(), "lava");
    Job background(instance);
    background.sd.batchCount = 3;
    background.respond = [&](uint32_t state) {
        background.ended = state == DONE;
        sleep_ms(20);
        return state;
    };
    CHECK_OK(background.start());
    auto lava = other.generate();
    background.wait();
    CHECK_OK(third.start());
    third.wait();
    CHECK(background.images == batch.images);
    CHECK(other.generate() == lava);
    CHECK_OK(core.sd->destroyInstance(instance));
}

TEST_CASE(output_buffers) {
    Core core;
    auto* instance = core.create();
    auto expected = Job(instance).generate();
    TestImage large(100, 100, 4);
    TestImage unrelated(1, 1, 1);
    NvigiInferenceDataSlot slots[] = {unrelated.slot("note"), large.slot()};
    NvigiInferenceDataSlotArray outputs = {NVIGI_BASE(InferenceDataSlotArray), 2, slots};
    Job job(instance);
    job.context.outputs = &outputs;
    job.respond = [&](uint32_t state) {
        CHECK(job.context.outputs == &outputs);
        return state;
    };
    CHECK(job.generate() == expected);
    CHECK(pixels_of(large.image) == expected);
    CHECK(large.image.w == 64);
    CHECK(large.image.c == 3);
    CHECK(large.data.buffer == large.bytes.data());
    CHECK(large.data.sizeInBytes == 40000);

    TestImage too_small(1, 64 * 64 * 3 - 1, 1);
    slots[1] = too_small.slot();
    auto untouched = too_small.bytes;
    CHECK_ERROR(InsufficientResources, "12288 bytes", job.run());
    CHECK_OK(job.start());
    job.wait();
    CHECK(job.received({DONE, INVALID}));
    CHECK(too_small.bytes == untouched);
    CHECK(too_small.image.w == 1);

    // Where a slot is missing or empty, the plugin's array has the host's slots and its own.
    slots[0] = large.slot("roughness");
    slots[1].data = nullptr;
    TestImage input(64, 64, 3);
    Job maps(core.create(Creation(MATERIALS)));
    maps.set_input(input);
    maps.context.outputs = &outputs;
    maps.respond = [&](uint32_t state) {
        CHECK(maps.context.outputs->count == 3);
        return state;
    };
    CHECK_OK(maps.run());
    CHECK(maps.images.size() == 3);
    CHECK(maps.images.at("roughness")[0] == pixels_of(large.image));
    CHECK(maps.context.outputs == &outputs);
    CHECK(!slots[1].data);
    CHECK_OK(core.sd->destroyInstance(instance));
}

TEST_CASE(polling) {
    Core core;
    auto* instance = core.create();
    Job job(instance);
    uint32_t state;
    auto poll = [&] {
        return core.polled->getResults(&job.context, false, &state);
    };
    auto wait = [&] {
        return core.polled->getResults(&job.context, true, &state);
    };
    CHECK_RESULT(NotReady, wait());

    job.use_polling();
    job.sd.batchCount = 2;
    CHECK_OK(job.start());
    CHECK(job.receive(core) == PENDING);
    while (poll() == NvigiResultNotReady) {
        sleep_ms(1);
    }
    CHECK(state == DONE);

    // A delivery can be polled again, and blocks new jobs until it is released.
    CHECK_OK(poll());
    CHECK(state == DONE);
    CHECK(job.context.outputs);
    Job next(instance);
    CHECK_ERROR(NotReady, "released", next.start());
    CHECK_ERROR(NotReady, "released", next.run());
    CHECK(job.receive(core) == DONE);
    CHECK(!job.context.outputs);
    CHECK_RESULT(NotReady, wait());
    CHECK(next.generate() == job.images.at("image")[0]);

    CHECK_OK(job.start());
    CHECK(job.receive_and_stop(core) == PENDING);
    CHECK_RESULT(NotReady, wait());

    CHECK_OK(job.start());
    std::thread other_thread([&] {
        job.receive(core);
        job.receive(core);
    });
    other_thread.join();
    CHECK(job.received({PENDING, DONE, PENDING, PENDING, DONE}));
}

inline bool continue_until_second_step(const RushlightProgress* progress, void*) {
    bool is_sampling = progress->stage == RushlightStageSampling && progress->total == 1000;
    return !is_sampling || progress->done < 2;
}

TEST_CASE(cancelling) {
    Core core;
    auto* instance = core.create();
    auto expected = Job(instance).generate();
    Job with_callback(instance);
    Job polled(instance);
    CHECK_ERROR(NoImplementation, "no job", with_callback.cancel());
    with_callback.make_endless();
    CHECK_OK(with_callback.start());
    CHECK_ERROR(NotReady, "running", polled.start());
    CHECK_RESULT(Canceled, with_callback.cancel());
    CHECK(with_callback.received({CANCEL}));
    CHECK(!with_callback.context.outputs);

    polled.use_polling();
    polled.make_endless();
    CHECK_OK(polled.start());
    CHECK_RESULT(Canceled, polled.cancel());
    CHECK(polled.receive(core) == CANCEL);

    // With an image polled and not released. The Cancel delivery is then never collected.
    uint32_t state;
    polled.sd.steps = 1;
    CHECK_OK(polled.start());
    CHECK_OK(core.polled->getResults(&polled.context, true, &state));
    CHECK_RESULT(Canceled, polled.cancel());
    CHECK(!polled.context.outputs);
    CHECK(Job(instance).generate() == expected);

    // From the job's own callback.
    Job self_cancelling(instance);
    self_cancelling.sd.batchCount = 5;
    self_cancelling.respond = [&](uint32_t state) {
        if (state == PENDING) {
            CHECK_RESULT(Canceled, self_cancelling.cancel());
        }
        CHECK_RESULT(InvalidState, core.sd->destroyInstance(instance));
        return state;
    };
    CHECK_OK(self_cancelling.start());
    self_cancelling.wait();
    CHECK(self_cancelling.received({PENDING, CANCEL}));

    // From the progress callback.
    Job with_progress(instance);
    with_progress.make_endless();
    with_progress.extras.progressCallback = continue_until_second_step;
    CHECK_RESULT(Canceled, with_progress.run());
    CHECK(with_progress.received({CANCEL}));

    // By destroying the instance.
    CHECK_OK(with_callback.start());
    CHECK_OK(core.sd->destroyInstance(instance));
    CHECK(with_callback.received({CANCEL, CANCEL}));
    polled.context.instance = core.create();
    polled.sd.batchCount = 1;
    CHECK_OK(polled.start());
    CHECK_OK(core.polled->getResults(&polled.context, true, &state));
    CHECK_OK(core.sd->destroyInstance(polled.context.instance));
    CHECK(!polled.context.outputs);
}
