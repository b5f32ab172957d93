// Batches, output buffers, polling and cancelling.
#include "host.hpp"

CASE(batches) {
    Core core;
    auto* instance = core.create();
    Job batch(instance), third(instance), stopped(instance), background(instance);
    batch.sd.batchCount = stopped.sd.batchCount = background.sd.batchCount = 3, third.sd.seed = 3;
    CHECK(batch.picture() == third.picture() && batch.saw({PENDING, PENDING, DONE}) && !batch.context.outputs);
    stopped.answer = [](uint32_t) { return INVALID; };
    OK(stopped.run());
    CHECK(stopped.saw({PENDING}));

    // A second instance works at the same time, and a job may start as soon as its forerunner's callback says so.
    Job other(core.create(), "lava");
    background.answer = [&](uint32_t state) { return background.ended = state == DONE, nap(20), state; };
    OK(background.start());
    auto lava = other.picture();
    background.wait();
    OK(third.start());
    third.wait();
    CHECK(background.pictures == batch.pictures && other.picture() == lava);
    OK(core.sd->destroyInstance(instance));
}

CASE(output_buffers) {
    Core core;
    auto* instance = core.create();
    auto expected = Job(instance).picture();
    Picture roomy(100, 100, 4), small(1, 64 * 64 * 3 - 1, 1), input(64, 64, 3), note(1, 1, 1);
    NvigiInferenceDataSlot slots[] = {note.slot("note"), roomy.slot()};
    NvigiInferenceDataSlotArray outputs = {NVIGI_BASE(InferenceDataSlotArray), 2, slots};
    Job job(instance);
    job.context.outputs = &outputs;
    job.answer = [&](uint32_t state) { CHECK(job.context.outputs == &outputs); return state; };
    CHECK(job.picture() == expected && bytes_of(roomy.image) == expected && roomy.image.w == 64 && roomy.image.c == 3);
    CHECK(roomy.data.buffer == roomy.bytes.data() && roomy.data.sizeInBytes == 40000);

    slots[1] = small.slot();
    auto untouched = small.bytes;
    REFUSED(InsufficientResources, "12288 bytes", job.run());
    OK(job.start());
    job.wait();
    CHECK(job.saw({DONE, INVALID}) && small.bytes == untouched && small.image.w == 1);

    // Where a slot is missing or empty, the plugin's array has the host's slots and its own.
    Job maps(core.create(Creation(MATERIALS)));
    slots[0] = roomy.slot("roughness"), slots[1].data = nullptr;
    maps.from(input).context.outputs = &outputs;
    maps.answer = [&](uint32_t state) { CHECK(maps.context.outputs->count == 3); return state; };
    OK(maps.run());
    CHECK(maps.pictures.size() == 3 && maps.pictures["roughness"][0] == bytes_of(roomy.image));
    CHECK(maps.context.outputs == &outputs && !slots[1].data);
    OK(core.sd->destroyInstance(instance));
}

CASE(polling) {
    Core core;
    auto* instance = core.create();
    Job job(instance), next(instance);
    uint32_t state;
    auto poll = [&](bool wait) { return core.polled->getResults(&job.context, wait, &state); };
    GIVES(NotReady, poll(true));
    job.polled().sd.batchCount = 2;
    OK(job.start());
    CHECK(job.take(core) == PENDING);
    while (poll(false) == NvigiResultNotReady) nap(1);
    CHECK(state == DONE && poll(false) == NvigiResultOk && state == DONE && job.context.outputs);
    REFUSED(NotReady, "released", next.start());
    REFUSED(NotReady, "released", next.run());
    CHECK(job.take(core) == DONE && !job.context.outputs);
    GIVES(NotReady, poll(true));
    CHECK(next.picture() == job.pictures["image"][0]);

    OK(job.start());
    CHECK(job.take(core, true) == PENDING && poll(true) == NvigiResultNotReady);
    OK(job.start());
    std::thread([&] { job.take(core), job.take(core); }).join();
    CHECK(job.saw({PENDING, DONE, PENDING, PENDING, DONE}));
}

CASE(cancelling) {
    Core core;
    auto* instance = core.create();
    auto expected = Job(instance).picture();
    Job called(instance), polled(instance), inner(instance), watched(instance);
    REFUSED(NoImplementation, "no job", called.cancel());
    OK(called.endless().start());
    REFUSED(NotReady, "running", polled.start());
    GIVES(Canceled, called.cancel());
    CHECK(called.saw({CANCEL}) && !called.context.outputs);

    OK(polled.polled().endless().start());
    GIVES(Canceled, polled.cancel());
    CHECK(polled.take(core) == CANCEL);
    // With a picture parked and seen, and then with the Cancel left uncollected.
    uint32_t state;
    polled.sd.steps = 1;
    OK(polled.start());
    OK(core.polled->getResults(&polled.context, true, &state));
    GIVES(Canceled, polled.cancel());
    CHECK(!polled.context.outputs && Job(instance).picture() == expected);

    inner.sd.batchCount = 5;
    inner.answer = [&](uint32_t state) {
        if (state == PENDING) GIVES(Canceled, inner.cancel());
        GIVES(InvalidState, core.sd->destroyInstance(instance));
        return state;
    };
    OK(inner.start());
    inner.wait();
    CHECK(inner.saw({PENDING, CANCEL}));

    watched.endless().extras.progressCallback = [](const RushlightProgress* progress, void*) {
        return progress->stage != RushlightStageSampling || progress->total != 1000 || progress->done < 2;
    };
    GIVES(Canceled, watched.run());
    CHECK(watched.saw({CANCEL}));

    OK(called.start());
    OK(core.sd->destroyInstance(instance));
    CHECK(called.saw({CANCEL, CANCEL}));
    polled.context.instance = core.create(), polled.sd.batchCount = 1;
    OK(polled.start());
    OK(core.polled->getResults(&polled.context, true, &state));
    OK(core.sd->destroyInstance(polled.context.instance));
    CHECK(!polled.context.outputs);
}
