// What each input and parameter does, and what is refused. tests/product/nvigi.rs checks the files that are written.
#include "host.hpp"

CASE(parameters) {
    Core core;
    auto* instance = core.create();
    Picture rgb(61, 40, 3), rgba(61, 40, 4);
    auto save = [&](const std::string& name, auto change) {
        Job job(instance);
        change(job);
        write_file(name + ".raw", job.picture());
    };
    save("defaults", [](Job& job) { job.sd = NVIGI_NEW_SDRuntimeParameters, job.sd.seed = 1; });
    save("guided", [](Job& job) { job.say(1, "lava"), job.sd.cfgScale = 4, job.sd.clipSkip = 2, job.sd.seed = -5; });
    save("empty", [](Job& job) { job.say(0, ""); });
    save("unterminated", [](Job& job) { job.data[0].sizeInBytes = 9; });
    save("literal", [](Job& job) { job.say(0, "(lava:2) <lora:x>"), job.extras.literalPrompts = true; });
    save("redrawn", [&](Job& job) { job.from(rgb); });
    save("unchanged", [&](Job& job) { job.from(rgba).sd.strength = 0; });
    save("masked", [&](Job& job) { job.from(rgba).extras.mask = &rgb.image; });
    for (int n = 0; n < 18; n++) save("sampler" + std::to_string(n), [&](Job& job) { job.sd.sampleMethod = n, job.sd.steps = 4; });
    for (int n = 0; n < 16; n++) {
        Job job(instance);
        job.sd.scheduler = n, job.sd.steps = 4;
        if (job.run() == NvigiResultOk) write_file("scheduler" + std::to_string(n) + ".raw", job.pictures["image"][0]);
        else CHECK(n >= NvigiSDScheduler_eLTX2 && n <= NvigiSDScheduler_eFlux);
    }
    save("absent", [&](Job& job) { job.from(rgb), rgb.data.sizeInBytes = 0; });

    Job clock(instance);
    clock.context.runtimeParameters = nullptr;
    auto before = std::time(nullptr);
    auto timed = clock.picture();
    bool found = false;
    for (auto seed = before, after = std::time(nullptr) + 1; seed <= after; seed++) {
        Job job(instance);
        job.sd.steps = 4, job.sd.seed = seed, found |= job.picture() == timed;
    }
    CHECK(found);

    Creation tiled;
    tiled.sd.width = 250, tiled.sd.height = 128, tiled.sd.vaeTiling.enabled = tiled.sd.vaeTiling.temporalTiling = true;
    tiled.sd.vaeTiling.relativeSizeY = 0.5f, tiled.sd.vaeTiling.targetOverlap = 7;
    instance = core.create(tiled);
    save("tiled", [](Job&) {});

    Job maps(core.create(Creation(MATERIALS)));
    REFUSED(InvalidParameter, "needs an input image", maps.run());
    maps.from(rgba).sd.sampleMethod = NvigiSDSampleMethod_eHeun;
    write_file("albedo.raw", maps.picture());
    write_file("roughness.raw", maps.pictures["roughness"][0]);
    write_file("metallic.raw", maps.pictures["metallic"][0]);
}

// On tiny models, since the demo has no LoRA, ControlNet or TAESD, and does not edit.
CASE(adapters) {
    Core core;
    Job job(core.create(Creation("{00000000-0000-0000-0000-00000000000C}")));
    Picture picture(64, 64, 3);
    auto path = std::filesystem::absolute("lora-sd1/style.safetensors");
    RushlightLora lora = {path.c_str(), 0.5f};
    job.extras.loras = &lora, job.extras.numLoras = 1, job.extras.controlImage = &picture.image, job.extras.controlStrength = 0.7f;
    int previews = 0;
    job.extras.previews = true, job.extras.progressUserData = &previews;
    job.extras.progressCallback = [](const RushlightProgress* progress, void* count) {
        return *(int*)count += progress->preview && bytes_of(*progress->preview).size() == 64 * 64 * 3, true;
    };
    write_file("adapted.raw", job.picture());
    CHECK(previews > 0);
    Job edit(core.create(Creation("{00000000-0000-0000-0000-00000000000D}")));
    edit.from(picture).sd.strength = 0;
    write_file("edited.raw", edit.picture());
}

CASE(refusals) {
    Core core;
    auto* instance = core.create();
    auto expected = Job(instance).picture();
    auto refused = [&](const char* words, auto change) {
        Job job(instance);
        Picture picture(8, 8, 3);
        change(job.from(picture), picture);
        REFUSED(InvalidParameter, words, instance->evaluate(&job.context));
        REFUSED(InvalidParameter, words, instance->evaluateAsync(&job.context));
        CHECK(job.saw({}));
    };
#define REFUSES(words, ...) refused(words, [&](Job& job, Picture& picture) { (void)job, (void)picture, __VA_ARGS__; })
    std::string endless(1 << 20, 'a');
    REFUSES("instance", job.context.instance = nullptr);
    REFUSES("no inputs", job.context.inputs = nullptr);
    REFUSES("no items", job.inputs.items = nullptr);
    REFUSES("limit", job.inputs.count = SIZE_MAX);
    REFUSES("no prompt", job.slots[0].key = nullptr);
    REFUSES("no prompt", job.slots[0].data = &picture.image.base);
    REFUSES("no prompt", job.texts[0].utf8Text = nullptr);
    REFUSES("no prompt", job.data[0].buffer = nullptr);
    REFUSES("UTF-8", job.say(0, "\xC3("));
    REFUSES("64 KiB", job.say(1, endless.c_str()));
    for (int steps : {-1, 0, 1001}) REFUSES("steps", job.sd.steps = steps);
    for (int count : {-1, 0, INT32_MAX}) REFUSES("batch", job.sd.batchCount = count);
    for (int number : {-2, 18}) REFUSES("SDSampleMethod", job.sd.sampleMethod = number);
    REFUSES("SDScheduler", job.sd.scheduler = 16);
    REFUSES("guidance", job.sd.cfgScale = std::stof("nan"));
    REFUSES("strength", job.sd.strength = 2);
    REFUSES("c is 3 or 4", picture.image.c = 1);
    REFUSES("a side", picture.image.w = 0);
    REFUSES("a side", picture.image.w = picture.image.h = INT32_MAX);
    REFUSES("only 191 bytes", picture.data.sizeInBytes--);
    REFUSES("TAESD", job.extras.previews = true);
    REFUSES("ControlNet", job.extras.controlImage = &picture.image);
    REFUSES("no items", job.extras.numLoras = 1);

    Job job(instance);
    uint32_t state;
    REFUSED(InvalidParameter, "no callback", job.polled().run());
    REFUSED(InvalidState, "no results", core.polled->releaseResults(&job.context, DONE));
    job.context.instance = nullptr;
    for (auto* context : {&job.context, (NvigiInferenceExecutionContext*)nullptr}) {
        REFUSED(InvalidParameter, "null", instance->evaluate(context));
        REFUSED(InvalidParameter, "null", instance->cancelAsyncEvaluation(context));
        REFUSED(InvalidParameter, "null", core.polled->getResults(context, false, &state));
        REFUSED(InvalidParameter, "null", core.polled->releaseResults(context, DONE));
    }
    Job circular(instance);
    circular.sd.base.next = &circular.sd.base;
    CHECK(circular.picture() == expected);
}
