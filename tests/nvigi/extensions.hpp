// Placement, frame budgets, scheduling, baked prompts, whole materials and video.
#include "host.hpp"

inline void check_fit_on_another_machine(Core& core, NvigiRushlightFit& fit) {
    Creation creation;
    fit.devices = "cuda0=8,cpu=16";
    fit.mode = RushlightModePictureToPicture;
    CHECK_OK(core.fit(CUDA, &creation.sd.base, &fit));
    CHECK(fit.fits);
    CHECK(fit.numDevices == 2);
    CHECK(fit.backend == std::string("diffusion=cuda0,te=cuda0,vae=cuda0"));
    CHECK(fit.devicesUsed[1].name == std::string("cuda0"));
    CHECK(fit.devicesUsed[1].budgetBytes == 7680ull << 20);

    creation.common.vramBudgetMB = 1000;
    CHECK_OK(core.fit(CUDA, &creation.sd.base, &fit));
    CHECK(fit.devicesUsed[1].budgetBytes == 1000ull << 20);
    CHECK_ERROR(InvalidParameter, "null", core.fit(CPU, &creation.sd.base, nullptr));
}

TEST_CASE(placement) {
    Core core;
    auto expected = Job(core.create()).generate();
    Creation creation;
    creation.sd.maxVRAM = "cuda0=8,vulkan0=6,cpu=1";
    creation.sd.backend = "vae=cpu";
    creation.sd.paramsBackend = "*=cpu,clip=disk";
    creation.sd.streamLayers = true;
    creation.sd.eagerLoad = true;
    creation.sd.enableMmap = false;
    auto* instance = core.create(creation);
    CHECK(Job(instance).generate() == expected);
    CHECK(logged("--stream-layers"));

    CHECK_OK(core.set_max_vram(instance, "cpu=0.001"));
    CHECK_ERROR(InsufficientResources, "does not fit", Job(instance).run());
    CHECK_ERROR(InvalidParameter, "lots", core.set_max_vram(instance, "lots"));
    CHECK_OK(core.set_max_vram(instance, nullptr));
    CHECK(Job(instance).generate() == expected);

    creation.sd.maxVRAM = "cpu=0.001";
    CHECK_ERROR(InsufficientResources, "does not fit", core.try_create(creation));
    NvigiRushlightFit fit = NVIGI_NEW_RushlightFit;
    CHECK_ERROR(InsufficientResources, "MiB more", core.fit(CPU, &creation.sd.base, &fit));
    CHECK(!fit.fits);
    CHECK(fit.devicesUsed[0].peakBytes > fit.devicesUsed[0].budgetBytes);
    creation.sd.backend = "vea=cpu";
    CHECK_ERROR(InvalidParameter, "vea", core.try_create(creation));

    check_fit_on_another_machine(core, fit);
}

TEST_CASE(frame_budgets) {
    Core core;
    auto* instance = core.create();
    auto expected = Job(instance).generate();
    NvigiRushlightFrameParameters frame = NVIGI_NEW(RushlightFrameParameters);
    frame.sliceMicroseconds = 500;
    frame.frameMicroseconds = 1000;
    Job job(instance);
    job.extras.base.next = &frame.base;
    CHECK(job.generate() == expected);

    frame.ticked = true;
    CHECK_ERROR(InvalidParameter, "evaluateAsync", job.run());
    CHECK_OK(job.start());
    sleep_ms(500);
    CHECK(!job.ended);
    while (!job.ended) {
        CHECK_OK(core.tick(instance, 1000));
        sleep_ms(1);
    }
    CHECK(job.received({DONE, DONE}));
    CHECK(job.images.at("image").back() == expected);

    // This waits for the last callback to return.
    job.cancel();
    CHECK_OK(job.start());
    CHECK_RESULT(Canceled, job.cancel());
    CHECK_ERROR(InvalidParameter, "null", core.tick(nullptr, 1000));
}

TEST_CASE(scheduling_modes) {
    Core core;
    const NvigiPluginID plugin = NVIGI_PLUGIN_HWI_COMMON;
    const NvigiUID type = NVIGI_TYPE_IHWICommon;
    NvigiIHWICommon* common{};
    CHECK_OK(core.load(plugin, &type, 1, (void**)&common, nullptr));
    uint32_t mode = 9;
    CHECK_OK(common->GetGpuInferenceSchedulingMode(&mode));
    CHECK(mode == NvigiBalance);
    CHECK_OK(common->SetGpuInferenceSchedulingMode(NvigiPrioritizeGraphics));
    CHECK_ERROR(InvalidParameter, "3", common->SetGpuInferenceSchedulingMode(3));
    CHECK_OK(common->GetGpuInferenceSchedulingMode(&mode));
    CHECK(mode == NvigiPrioritizeGraphics);
    CHECK_OK(core.unload(plugin, common));
    CHECK_ERROR(InvalidParameter, "not loaded", core.unload(plugin, common));
}

// The path of a model's weights in the repository, as a JSON string.
inline std::string weights_json(const std::string& guid) {
    return "\"nvigi.plugin.sd.ggml/" + guid + "/model.gguf\"";
}

TEST_CASE(texture_and_baked) {
    Core core;
    std::string card = R"({"model": {"diffusion": )" + weights_json(TEXTURES);
    card += R"(, "materials_model": )" + weights_json(MATERIALS);
    card += R"(, "baked": "baked.safetensors"}})";
    Creation creation(nullptr);
    creation.common.modelCardJSON = card.c_str();
    auto* instance = core.create(creation);

    Job baked(instance);
    baked.extras.circularX = true;
    write_file("baked.raw", baked.generate());
    CHECK_ERROR(InvalidParameter, "was not baked", Job(instance, "lava").run());

    NvigiRushlightTextureParameters texture = NVIGI_NEW_RushlightTextureParameters;
    texture.utf8OutputFolder = "bricks";
    texture.preset = RushlightPresetUnity;
    Job job(instance);
    job.extras.base.next = &texture.base;
    write_file("albedo.raw", job.generate());
    CHECK(job.images.count("roughness"));
    CHECK(job.images.count("metallic"));

    Job without_materials_model(core.create());
    without_materials_model.extras.base.next = &texture.base;
    texture.utf8Name = "plain";
    CHECK_OK(without_materials_model.run());
    CHECK(without_materials_model.images.count("metallic"));
    texture.format = 7;
    CHECK_ERROR(InvalidParameter, "RushlightFormat", job.run());
}

TEST_CASE(filter_and_packed_material) {
    Core core;
    auto* instance = core.create(Creation("{00000000-0000-0000-0000-0000000000F1}"));
    CHECK(Job(instance, "lava").start() == RushlightResultBlocked);
    CHECK_ERROR(InvalidParameter, "was not baked", Job(instance, "sand").run());

    NvigiRushlightTextureParameters texture = NVIGI_NEW_RushlightTextureParameters;
    texture.preset = RushlightPresetUnreal;
    texture.packing = RushlightPackingCompressed;
    Job job(instance);
    job.extras.base.next = &texture.base;
    job.respond = [&](uint32_t state) {
        auto& material = job.output<NvigiRushlightMaterial>(RUSHLIGHT_SLOT_MATERIAL);
        auto& normal = material.normalTexture;
        CHECK(material.albedoTexture.srgb && !normal.srgb);
        CHECK(normal.format == RushlightTextureFormatBc5);
        CHECK(material.heightTexture.format == RushlightTextureFormatBc4);
        write_file("normal.bc5", {(const char*)normal.data, normal.sizeInBytes});
        size_t pixels = size_t(material.width) * material.height;
        write_file("occlusion.raw", {(const char*)material.occlusion, pixels});
        return state;
    };
    CHECK_OK(job.run());

    // This card's classifier blocks every picture.
    Job blocked(core.create(Creation("{00000000-0000-0000-0000-0000000000F2}")));
    CHECK(blocked.run() == RushlightResultBlocked);
    CHECK_OK(blocked.start());
    blocked.wait();
    CHECK(blocked.received({RushlightExecutionStateBlocked}));
}

// Collects a video's frames, and stops the job after `limit` of them.
struct Frames {
    static bool add(const RushlightVideoFrame* frame, void* user_data) {
        auto& frames = *(Frames*)user_data;
        CHECK(frame->index == frames.count);
        CHECK(frame->count == 65);
        CHECK(frame->fps == 12);
        frames.last = pixels_of(*frame->image);
        frames.pixels += frames.last;
        return ++frames.count < frames.limit;
    }

    uint32_t count = 0;
    uint32_t limit = 1000;
    std::string last;
    std::string pixels;
};

TEST_CASE(video) {
    Core core;
    Creation creation("{00000000-0000-0000-0000-00000000000C}");
    creation.sd.vaeTiling.extraTilingArgs = "temporal_tile_size=3";
    CHECK_ERROR(InvalidParameter, "temporal_tile_size", core.try_create(creation));
    creation.sd.vaeTiling.temporalTiling = true;
    creation.sd.vaeTiling.extraTilingArgs = "temporal_tile_frames=3,temporal_tile_overlap=1";
    auto* instance = core.create(creation);
    write_file("frame.raw", Job(instance).generate());

    Frames frames;
    NvigiRushlightVideoParameters video = NVIGI_NEW(RushlightVideoParameters);
    video.frames = 65;
    video.fps = 12;
    video.frameUserData = &frames;
    TestImage first(61, 40, 3);
    Job job(instance);
    job.set_input(first);
    job.extras.base.next = &video.base;
    std::string kept_pixels;
    auto default_response = job.respond;
    job.respond = [&](uint32_t state) {
        auto& kept = job.output<NvigiRushlightVideo>(RUSHLIGHT_SLOT_VIDEO);
        CHECK(kept.fps == 12);
        CHECK(kept.seed == 1);
        for (uint32_t i = 0; i < kept.numFrames; i++) {
            kept_pixels.append((const char*)kept.frames[i], size_t(kept.width) * kept.height * 3);
        }
        return state;
    };
    std::string last_kept = job.generate();

    job.respond = default_response;
    video.frameCallback = Frames::add;
    std::string delivered = job.generate();
    CHECK(delivered == frames.last);
    CHECK(last_kept == frames.last);
    CHECK(kept_pixels == frames.pixels);
    write_file("video.raw", frames.pixels);

    frames.count = 0;
    frames.limit = 2;
    CHECK_RESULT(Canceled, job.run());
    CHECK(frames.count == 2);

    NvigiRushlightFit fit = NVIGI_NEW_RushlightFit;
    CHECK_OK(core.fit(CPU, &creation.sd.base, &fit));
    uint64_t one_frame = fit.devicesUsed[0].peakBytes;
    creation.common.base.next = &video.base;
    CHECK_OK(core.fit(CPU, &creation.sd.base, &fit));
    CHECK(fit.devicesUsed[0].peakBytes > one_frame);

    Job of_picture_model(core.create());
    of_picture_model.extras.base.next = &video.base;
    CHECK_ERROR(InvalidParameter, "Wan or LTX-Video", of_picture_model.run());
    video.frames = 1025;
    CHECK_ERROR(InvalidParameter, "1024", job.run());
}
