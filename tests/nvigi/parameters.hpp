// What each input and parameter does, and which values are rejected. tests/product/nvigi.rs checks
// the files that are written.
#include <algorithm>

#include "host.hpp"

// Runs a job that `configure` has changed, and writes its pixels to <name>.raw.
inline void save_image(NvigiInferenceInstance* instance, const std::string& name,
                       const std::function<void(Job&)>& configure) {
    Job job(instance);
    configure(job);
    write_file(name + ".raw", job.generate());
}

inline void save_text_to_image(NvigiInferenceInstance* instance) {
    save_image(instance, "defaults", [](Job& job) {
        job.sd = NVIGI_NEW_SDRuntimeParameters;
        job.sd.seed = 1;
    });
    save_image(instance, "guided", [](Job& job) {
        job.negative_prompt.set("lava");
        job.sd.cfgScale = 4;
        job.sd.clipSkip = 2;
        job.sd.seed = -5;
    });
    save_image(instance, "empty", [](Job& job) { job.prompt.set(""); });
    save_image(instance, "unterminated", [](Job& job) { job.prompt.data.sizeInBytes = 9; });
    save_image(instance, "literal", [](Job& job) {
        job.prompt.set("(lava:2) <lora:x>");
        job.extras.literalPrompts = true;
    });
}

inline void save_image_to_image(NvigiInferenceInstance* instance) {
    TestImage rgb(61, 40, 3);
    TestImage rgba(61, 40, 4);
    save_image(instance, "img2img", [&](Job& job) { job.set_input(rgb); });
    save_image(instance, "unchanged", [&](Job& job) {
        job.set_input(rgba);
        job.sd.strength = 0;
    });
    save_image(instance, "masked", [&](Job& job) {
        job.set_input(rgba);
        job.extras.mask = &rgb.image;
    });
    save_image(instance, "empty_input", [&](Job& job) {
        job.set_input(rgb);
        rgb.data.sizeInBytes = 0;
    });
}

inline void save_variations_and_mask_options(NvigiInferenceInstance* instance) {
    auto vary = [](Job& job) {
        job.sd.batchCount = 2;
        job.extras.variationSeed = 5;
        job.extras.variationStrength = 0.3f;
    };
    save_image(instance, "varied", vary);
    save_image(instance, "version_1", [&](Job& job) {
        vary(job);
        job.extras.base.version = 1;
    });
    save_image(instance, "fast", [](Job& job) {
        job.sd.steps = 8;
        job.extras.fast = true;
    });

    TestImage input(61, 40, 3);
    TestImage mask(61, 40, 3);
    std::fill(mask.bytes.begin(), mask.bytes.end(), 0);
    std::fill_n(mask.bytes.begin(), 61 * 10 * 3, char(255));
    save_image(instance, "inverted", [&](Job& job) {
        job.set_input(input);
        job.extras.mask = &mask.image;
        job.extras.maskBlur = 2;
        job.extras.invertMask = true;
    });
    save_image(instance, "only_masked", [&](Job& job) {
        job.set_input(input);
        job.extras.mask = &mask.image;
        job.extras.onlyMasked = true;
        job.extras.maskPadding = 4;
    });
    save_image(instance, "outpainted", [&](Job& job) {
        job.set_input(input);
        job.extras.outpaint = {1, 2, 10, 20};
    });
}

inline void check_options_that_lack_their_subject(NvigiInferenceInstance* instance) {
    Job job(instance);
    auto defaults = job.extras;
    job.extras.maskPadding = 4;
    CHECK_ERROR(InvalidParameter, "needs onlyMasked", job.run());
    job.extras = defaults;
    job.extras.invertMask = true;
    CHECK_ERROR(InvalidParameter, "needs a mask", job.run());
    job.extras = defaults;
    job.extras.outpaint.top = 8;
    CHECK_ERROR(InvalidParameter, "needs a starting picture", job.run());
    job.extras = defaults;
    job.extras.variationStrength = -1;
    CHECK_ERROR(InvalidParameter, "variation", job.run());
}

inline void save_samplers_and_schedulers(NvigiInferenceInstance* instance) {
    for (int sampler = 0; sampler <= NvigiSDSampleMethod_eEulerGE; sampler++) {
        save_image(instance, "sampler" + std::to_string(sampler), [&](Job& job) {
            job.sd.sampleMethod = sampler;
            job.sd.steps = 4;
        });
    }
    for (int scheduler = 0; scheduler <= NvigiSDScheduler_eBeta; scheduler++) {
        Job job(instance);
        job.sd.scheduler = scheduler;
        job.sd.steps = 4;
        if (job.run() == NvigiResultOk) {
            write_file("scheduler" + std::to_string(scheduler) + ".raw", job.images.at("image")[0]);
        } else {
            // These are for flow models.
            CHECK(scheduler >= NvigiSDScheduler_eLTX2 && scheduler <= NvigiSDScheduler_eFlux);
        }
    }
}

inline void check_default_seed_is_the_time(NvigiInferenceInstance* instance) {
    Job defaults(instance);
    defaults.context.runtimeParameters = nullptr;
    auto before = std::time(nullptr);
    auto image = defaults.generate();
    auto after = std::time(nullptr) + 1;
    bool found = false;
    for (auto seed = before; seed <= after; seed++) {
        Job job(instance);
        job.sd.steps = 4;
        job.sd.seed = seed;
        if (job.generate() == image) {
            found = true;
        }
    }
    CHECK(found);
}

TEST_CASE(parameters) {
    Core core;
    auto* instance = core.create();
    save_text_to_image(instance);
    save_image_to_image(instance);
    save_variations_and_mask_options(instance);
    check_options_that_lack_their_subject(instance);
    save_samplers_and_schedulers(instance);
    check_default_seed_is_the_time(instance);

    Creation tiled;
    tiled.sd.width = 250;
    tiled.sd.height = 128;
    tiled.sd.vaeTiling.enabled = true;
    tiled.sd.vaeTiling.temporalTiling = true;
    tiled.sd.vaeTiling.relativeSizeY = 0.5f;
    tiled.sd.vaeTiling.targetOverlap = 7;
    write_file("tiled.raw", Job(core.create(tiled)).generate());

    Job maps(core.create(Creation(MATERIALS)));
    CHECK_ERROR(InvalidParameter, "needs an input image", maps.run());
    TestImage input(61, 40, 4);
    maps.set_input(input);
    maps.sd.sampleMethod = NvigiSDSampleMethod_eHeun;
    write_file("albedo.raw", maps.generate());
    write_file("roughness.raw", maps.images.at("roughness")[0]);
    write_file("metallic.raw", maps.images.at("metallic")[0]);
    maps.extras.variationStrength = 0.1f;
    CHECK_ERROR(InvalidParameter, "no variation", maps.run());
}

inline bool count_previews(const RushlightProgress* progress, void* user_data) {
    int& count = *(int*)user_data;
    if (progress->preview && pixels_of(*progress->preview).size() == 64 * 64 * 3) {
        count++;
    }
    return true;
}

// On tiny models, since the demo has no LoRA, ControlNet or TAESD, and does not edit.
TEST_CASE(adapters) {
    const char* sd1_guid = "{00000000-0000-0000-0000-00000000000C}";
    const char* klein_guid = "{00000000-0000-0000-0000-00000000000D}";
    Core core;
    TestImage input(64, 64, 3);
    auto lora_path = std::filesystem::absolute("lora-sd1/style.safetensors").string();
    RushlightLora lora = {lora_path.c_str(), 0.5f};
    int previews = 0;

    Job job(core.create(Creation(sd1_guid)));
    job.extras.loras = &lora;
    job.extras.numLoras = 1;
    job.extras.controlImage = &input.image;
    job.extras.controlStrength = 0.7f;
    job.extras.previews = true;
    job.extras.progressCallback = count_previews;
    job.extras.progressUserData = &previews;
    write_file("adapted.raw", job.generate());
    CHECK(previews > 0);

    Job edit(core.create(Creation(klein_guid)));
    edit.set_input(input);
    edit.sd.strength = 0;
    write_file("edited.raw", edit.generate());

    // The cards that `rushlight card` wrote agree with their models.
    CHECK(logged("running on cpu"));
    CHECK(!logged("wrong"));
}

// A valid image-to-image job, for a test to break.
struct InputJob : Job {
    explicit InputJob(NvigiInferenceInstance* instance) : Job(instance) {
        set_input(input);
    }
    TestImage input{8, 8, 3};
};

inline void check_rejected(NvigiInferenceInstance* instance, const char* message,
                           const std::function<void(InputJob&)>& corrupt) {
    InputJob job(instance);
    corrupt(job);
    CHECK_ERROR(InvalidParameter, message, instance->evaluate(&job.context));
    CHECK_ERROR(InvalidParameter, message, instance->evaluateAsync(&job.context));
    CHECK(job.received({}));
}

inline void check_invalid_inputs(NvigiInferenceInstance* instance) {
    std::string too_long(1 << 20, 'a');
    check_rejected(instance, "instance", [](auto& job) { job.context.instance = nullptr; });
    check_rejected(instance, "no inputs", [](auto& job) { job.context.inputs = nullptr; });
    check_rejected(instance, "no items", [](auto& job) { job.inputs.items = nullptr; });
    check_rejected(instance, "limit", [](auto& job) { job.inputs.count = SIZE_MAX; });
    check_rejected(instance, "no prompt", [](auto& job) { job.slots[0].key = nullptr; });
    check_rejected(instance, "no prompt",
                   [](auto& job) { job.slots[0].data = &job.input.image.base; });
    check_rejected(instance, "no prompt", [](auto& job) { job.prompt.text.utf8Text = nullptr; });
    check_rejected(instance, "no prompt", [](auto& job) { job.prompt.data.buffer = nullptr; });
    check_rejected(instance, "UTF-8", [](auto& job) { job.prompt.set("\xC3("); });
    check_rejected(instance, "64 KiB",
                   [&](auto& job) { job.negative_prompt.set(too_long.c_str()); });
    check_rejected(instance, "c is 3 or 4", [](auto& job) { job.input.image.c = 1; });
    check_rejected(instance, "a side", [](auto& job) { job.input.image.w = 0; });
    check_rejected(instance, "a side", [](auto& job) {
        job.input.image.w = INT32_MAX;
        job.input.image.h = INT32_MAX;
    });
    check_rejected(instance, "only 191 bytes", [](auto& job) { job.input.data.sizeInBytes--; });
}

inline void check_invalid_parameters(NvigiInferenceInstance* instance) {
    for (int steps : {-1, 0, 1001}) {
        check_rejected(instance, "steps", [&](auto& job) { job.sd.steps = steps; });
    }
    for (int count : {-1, 0, INT32_MAX}) {
        check_rejected(instance, "batch", [&](auto& job) { job.sd.batchCount = count; });
    }
    for (int sampler : {-2, 18}) {
        check_rejected(instance, "SDSampleMethod",
                       [&](auto& job) { job.sd.sampleMethod = sampler; });
    }
    check_rejected(instance, "SDScheduler", [](auto& job) { job.sd.scheduler = 16; });
    check_rejected(instance, "guidance", [](auto& job) { job.sd.cfgScale = std::stof("nan"); });
    check_rejected(instance, "strength", [](auto& job) { job.sd.strength = 2; });
    check_rejected(instance, "TAESD", [](auto& job) { job.extras.previews = true; });
    check_rejected(instance, "ControlNet",
                   [](auto& job) { job.extras.controlImage = &job.input.image; });
    check_rejected(instance, "no items", [](auto& job) { job.extras.numLoras = 1; });
}

TEST_CASE(invalid_evaluations) {
    Core core;
    auto* instance = core.create();
    auto expected = Job(instance).generate();
    check_invalid_inputs(instance);
    check_invalid_parameters(instance);

    Job job(instance);
    job.use_polling();
    CHECK_ERROR(InvalidParameter, "no callback", job.run());
    CHECK_ERROR(InvalidState, "no results", core.polled->releaseResults(&job.context, DONE));
    job.context.instance = nullptr;
    for (auto* context : {&job.context, (NvigiInferenceExecutionContext*)nullptr}) {
        uint32_t state;
        CHECK_ERROR(InvalidParameter, "null", instance->evaluate(context));
        CHECK_ERROR(InvalidParameter, "null", instance->cancelAsyncEvaluation(context));
        CHECK_ERROR(InvalidParameter, "null", core.polled->getResults(context, false, &state));
        CHECK_ERROR(InvalidParameter, "null", core.polled->releaseResults(context, DONE));
    }

    Job circular_chain(instance);
    circular_chain.sd.base.next = &circular_chain.sd.base;
    CHECK(circular_chain.generate() == expected);
}
