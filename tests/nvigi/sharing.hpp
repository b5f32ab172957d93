// Placement, frame budgets, scheduling, a host's CUDA context, and whole materials.
#include <set>

#include "host.hpp"

CASE(placing) {
    Core core;
    auto expected = Job(core.create()).picture();
    Creation creation;
    auto& sd = creation.sd;
    sd.maxVRAM = "cuda0=8,vulkan0=6,cpu=1", sd.backend = "vae=cpu", sd.paramsBackend = "*=cpu,clip=disk";
    sd.streamLayers = sd.eagerLoad = true, sd.enableMmap = false;
    auto* instance = core.create(creation);
    CHECK(Job(instance).picture() == expected && logged("--stream-layers"));
    OK(core.set_max_vram(instance, "cpu=0.001"));
    REFUSED(InsufficientResources, "does not fit", Job(instance).run());
    REFUSED(InvalidParameter, "lots", core.set_max_vram(instance, "lots"));
    OK(core.set_max_vram(instance, nullptr));
    CHECK(Job(instance).picture() == expected);

    sd.maxVRAM = "cpu=0.001";
    REFUSED(InsufficientResources, "does not fit", core.sd->createInstance(&sd.base, &instance));
    NvigiRushlightFit fit = NVIGI_NEW_RushlightFit;
    REFUSED(InsufficientResources, "MiB more", core.fit(CPU, &sd.base, &fit));
    CHECK(!fit.fits && fit.devicesUsed[0].peakBytes > fit.devicesUsed[0].budgetBytes);
    sd.backend = "vea=cpu";
    REFUSED(InvalidParameter, "vea", core.sd->createInstance(&sd.base, &instance));

    Creation plain;
    fit.devices = "cuda0=8,cpu=16", fit.mode = RushlightModePictureToPicture;
    OK(core.fit(CUDA, &plain.sd.base, &fit));
    CHECK(fit.fits && fit.numDevices == 2 && fit.backend == std::string("diffusion=cuda0,te=cuda0,vae=cuda0"));
    CHECK(fit.devicesUsed[1].name == std::string("cuda0") && fit.devicesUsed[1].budgetBytes == 7680ull << 20);
    plain.common.vramBudgetMB = 1000;
    OK(core.fit(CUDA, &plain.sd.base, &fit));
    CHECK(fit.devicesUsed[1].budgetBytes == 1000ull << 20);
    REFUSED(InvalidParameter, "null", core.fit(CPU, &plain.sd.base, nullptr));
}

CASE(ticking) {
    Core core;
    auto* instance = core.create();
    auto expected = Job(instance).picture();
    NvigiRushlightFrameParameters frame = NVIGI_NEW(RushlightFrameParameters);
    Job job(instance);
    job.extras.base.next = &frame.base, frame.sliceMicroseconds = 500, frame.frameMicroseconds = 1000;
    CHECK(job.picture() == expected);
    frame.ticked = true;
    REFUSED(InvalidParameter, "evaluateAsync", job.run());
    OK(job.start());
    nap(500);
    CHECK(!job.ended);
    while (!job.ended) {
        OK(core.tick(instance, 1000));
        nap(1);
    }
    CHECK(job.pictures["image"].back() == expected);
    job.cancel();
    OK(job.start());
    GIVES(Canceled, job.cancel());
    REFUSED(InvalidParameter, "null", core.tick(nullptr, 1000));
}

CASE(scheduling) {
    Core core;
    NvigiIHWICommon* common{};
    NvigiUID type = NVIGI_TYPE_IHWICommon;
    uint32_t mode = 9;
    OK(core.load(NVIGI_PLUGIN_HWI_COMMON, &type, 1, (void**)&common, nullptr));
    CHECK(!common->GetGpuInferenceSchedulingMode(&mode) && mode == NvigiBalance);
    OK(common->SetGpuInferenceSchedulingMode(NvigiPrioritizeGraphics));
    REFUSED(InvalidParameter, "3", common->SetGpuInferenceSchedulingMode(3));
    CHECK(!common->GetGpuInferenceSchedulingMode(&mode) && mode == NvigiPrioritizeGraphics);
    OK(core.unload(NVIGI_PLUGIN_HWI_COMMON, common));
    REFUSED(InvalidParameter, "not loaded", core.unload(NVIGI_PLUGIN_HWI_COMMON, common));
}

// On the host's model of two cards, which aborts if anything of the host's is destroyed or anything of ours is left.
CASE(cuda_host) {
    static void* driver = dlopen("libcuda.so", RTLD_NOW);
    static auto call = [](const char* name, auto... arguments) { return ((int (*)(decltype(arguments)...))dlsym(driver, name))(arguments...); };
    static std::set<void*> made;
    static std::map<void*, size_t> reported;
    NvigiCudaParameters cuda = NVIGI_NEW(CudaParameters);
    void* popped{};
    CHECK(!call("cuDevicePrimaryCtxRetain", &cuda.context, 1) && !call("cuCtxPushCurrent_v2", cuda.context));
    CHECK(!call("cuStreamCreateWithPriority", &cuda.stream, 0, 0) && !call("cuCtxPopCurrent_v2", &popped));
    cuda.cudaMallocUserContext = &made, cuda.cudaFreeReportUserContext = &reported;
    cuda.cudaMallocCallback = [](void** out, size_t size, int32_t, bool, bool, void* own) {
        CHECK(own == &made && !call("cuMemAlloc_v2", out, size));
        return made.insert(*out), 0;
    };
    cuda.cudaFreeCallback = [](void* pointer, void*) { CHECK(made.erase(pointer)); return call("cuMemFree_v2", pointer); };
    cuda.cudaMallocReportCallback = [](void* pointer, size_t size, void*) { reported[pointer] = size; };
    cuda.cudaFreeReportCallback = [](void* pointer, size_t size, void* own) { CHECK(own == &reported && reported[pointer] == size && reported.erase(pointer)); };
    NvigiD3D12Parameters graphics = NVIGI_NEW(D3D12Parameters);
    graphics.queue = (ID3D12CommandQueue*)&graphics, cuda.base.next = &graphics.base;
    {
        Core core(CUDA);
        Creation creation;
        creation.common.base.next = &cuda.base;
        auto* instance = core.create(creation);
        CHECK(logged("running on cuda1") && logged("no CUDA-in-Graphics") && made.size() > 100 && made.size() == reported.size());
        OK(core.sd->destroyInstance(instance));
        CHECK(made.empty() && reported.empty());
    }
    CHECK(!call("cuCtxPushCurrent_v2", cuda.context) && !call("cuStreamDestroy_v2", cuda.stream) && !call("cuDevicePrimaryCtxRelease_v2", 1));
}

CASE(texture_and_baked) {
    Core core;
    auto model = [](const char* guid) { return "\"nvigi.plugin.sd.ggml/" + std::string(guid) + "/model.gguf\""; };
    auto card = "{\"model\": {\"diffusion\": " + model(TEXTURES) + ", \"materials_model\": " + model(MATERIALS) + ", \"baked\": \"baked.safetensors\"}}";
    Creation creation(nullptr);
    creation.common.modelCardJSON = card.c_str();
    auto* instance = core.create(creation);
    Job plain(instance), job(instance), lacking(core.create());
    plain.extras.circularX = true;
    write_file("baked.raw", plain.picture());
    REFUSED(InvalidParameter, "was not baked", Job(instance, "lava").run());

    NvigiRushlightTextureParameters texture = NVIGI_NEW_RushlightTextureParameters;
    texture.utf8OutputFolder = "bricks", texture.preset = RushlightPresetUnity;
    job.extras.base.next = lacking.extras.base.next = &texture.base;
    write_file("albedo.raw", job.picture());
    CHECK(job.pictures.count("roughness") && job.pictures.count("metallic"));
    REFUSED(InvalidParameter, "materials_model", lacking.run());
    texture.format = 7;
    REFUSED(InvalidParameter, "RushlightFormat", job.run());
}
