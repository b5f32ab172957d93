// The four core calls, and the log.
#include "host.hpp"

CASE(core_calls) {
    Library core;
    auto wanted = preferences();
    void *first{}, *second{};
    GIVES(InvalidState, core.shutdown());
    GIVES(InvalidState, core.load(CPU, &INFERENCE, 1, &first, nullptr));
    GIVES(InvalidParameter, core.init(nullptr, nullptr, NVIGI_SDK_VERSION));
    REFUSED(InvalidParameter, "SDK version", core.init(&wanted, nullptr, 0x1234));
    wanted.utf8PathToLogsAndData = "no such folder";
    REFUSED(InvalidParameter, "no such folder", core.init(&wanted, nullptr, NVIGI_SDK_VERSION));
    GIVES(InvalidState, core.shutdown());

    wanted = preferences();
    NvigiPluginAndSystemInformation* information{};
    OK(core.init(&wanted, &information, 0x00090000'0000AB15));
    REFUSED(InvalidState, "already", core.init(&wanted, nullptr, NVIGI_SDK_VERSION));
    CHECK(information->osVersion.major > 0 && information->numDetectedPlugins >= 4);
    int place = 0;
    for (auto [id, name] : {std::pair{CPU, "cpu"}, {CUDA, "cuda"}, {VULKAN, "vulkan"}, {D3D12, "d3d12"}}) {
        auto& plugin = *information->detectedPlugins[place++];
        CHECK(same(plugin.id, id) && plugin.id.crc24 == id.crc24 && plugin.pluginName == "nvigi.plugin.sd.ggml." + std::string(name));
        CHECK(same(plugin.supportedInterfaces[0], INFERENCE) && same(plugin.supportedInterfaces[1], POLLED));
        CHECK(core.load(id, &INFERENCE, 1, &first, nullptr) == plugin.status);
        if (first) OK(core.unload(id, first));
    }
    OK(information->detectedPlugins[0]->status);
    GIVES(NoSupportedHardwareFound, information->detectedPlugins[3]->status);

    NvigiUID unknown = NVIGI_TYPE_CpuData;
    REFUSED(InvalidParameter, "null", core.load(CPU, &INFERENCE, 1, nullptr, nullptr));
    REFUSED(MissingInterface, "interface", core.load(CPU, &unknown, 1, &first, nullptr));
    REFUSED(MissingInterface, "plugin", core.load({unknown, 0}, &INFERENCE, 1, &first, nullptr));
    OK(core.load(CPU, &INFERENCE, 99, &first, nullptr));
    OK(core.load(CPU, &INFERENCE, 0, &second, "ignored"));
    CHECK(first == second && same(((NvigiBaseStructure*)first)->type, INFERENCE));
    REFUSED(MissingInterface, "null", core.unload(CPU, nullptr));
    REFUSED(InvalidParameter, "no such", core.unload(CUDA, first));

    // An instance that is left goes with the last interface, and so does its job.
    long threads = process("Threads:");
    auto* sd = (NvigiInferenceInterface*)first;
    Creation creation;
    NvigiInferenceInstance* instance{};
    OK(core.unload(CPU, first));
    OK(sd->createInstance(&creation.sd.base, &instance));
    Job job(instance);
    OK(job.endless().start());
    OK(core.unload(CPU, first));
    CHECK(job.saw({CANCEL}) && threads_return_to(threads));
    REFUSED(InvalidParameter, "no such", core.unload(CPU, first));
    REFUSED(InvalidState, "not loaded", sd->createInstance(&creation.sd.base, &instance));

    OK(core.load(CPU, &POLLED, 1, &first, nullptr));
    REFUSED(InvalidState, "still loaded", core.shutdown());
    OK(core.init(&wanted, nullptr, NVIGI_SDK_VERSION));
    OK(core.shutdown());
}

CASE(logging) {
    Library core;
    for (uint32_t level = 0; level < 3; level++) {
        auto wanted = preferences();
        std::string folder = "log-é" + std::to_string(level), file;
        std::filesystem::create_directory(folder);
        wanted.logLevel = level, wanted.utf8PathToLogsAndData = folder.c_str(), wanted.showConsole = level == 1;
        forget_log();
        OK(core.init(&wanted, nullptr, NVIGI_SDK_VERSION));
        NvigiInferenceInterface* sd{};
        NvigiInferenceInstance* instance{};
        OK(core.load(CPU, &INFERENCE, 1, (void**)&sd, nullptr));
        Creation creation;
        OK(sd->createInstance(&creation.sd.base, &instance));
        GIVES(InvalidParameter, sd->createInstance(nullptr, nullptr));
        OK(core.unload(CPU, sd));
        OK(core.shutdown());
        // The last two come from the engine's own thread, and the very last shows the warm-up.
        CHECK(log_text.empty() == (level == 0) && logged("[error]") == (level > 0));
        CHECK(logged("running on cpu") == (level > 0) && logged("sampling took") == (level == 2));
        auto path = std::filesystem::directory_iterator(folder)->path();
        std::getline(std::ifstream(path), file, '\0');
        CHECK(path.filename().string().rfind("nvigi_log_20", 0) == 0 && path.extension() == ".txt" && file == log_text);
    }
}

// Run on the stand-in for NVIDIA's driver.
CASE(cuda_plugin) {
    bool old = std::getenv("CUDA_MODEL") == std::string("old-driver");
    Library library;
    auto wanted = preferences();
    NvigiPluginAndSystemInformation* information{};
    OK(library.init(&wanted, &information, NVIGI_SDK_VERSION));
    CHECK(information->detectedPlugins[1]->status == (old ? NvigiResultDriverOutOfDate : NvigiResultOk));
    if (!old) CHECK(information->detectedAdapters[0]->vendor == NvigiVendorId_eNVDA);
    if (!old) CHECK(information->detectedAdapters[0]->dedicatedMemoryInMB == 8192);
    OK(library.shutdown());
    if (old) return;

    Core core(CUDA);
    Creation creation;
    NvigiCudaParameters cuda = NVIGI_NEW(CudaParameters);
    NvigiInferenceInstance* instance{};
    creation.common.base.next = &cuda.base, cuda.device = 7;
    REFUSED(InvalidState, "cuda7", core.sd->createInstance(&creation.sd.base, &instance));
    cuda.device = 0;
    instance = core.create(creation);
    CHECK(logged("running on cuda0") && same(instance->getFeatureId(instance->data), CUDA));
    write_file("cuda.raw", Job(instance).picture());
}
