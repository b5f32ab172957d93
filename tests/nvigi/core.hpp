// The four core calls, and the log.
#include "host.hpp"

inline void check_calls_before_init(Library& core) {
    auto preferences = test_preferences();
    void* interface{};
    CHECK_RESULT(InvalidState, core.shutdown());
    CHECK_RESULT(InvalidState, core.load(CPU, &INFERENCE, 1, &interface, nullptr));
    CHECK_RESULT(InvalidParameter, core.init(nullptr, nullptr, NVIGI_SDK_VERSION));
    CHECK_ERROR(InvalidParameter, "SDK version", core.init(&preferences, nullptr, 0x1234));
    preferences.utf8PathToLogsAndData = "no such folder";
    CHECK_ERROR(InvalidParameter, "no such folder",
                core.init(&preferences, nullptr, NVIGI_SDK_VERSION));
    CHECK_RESULT(InvalidState, core.shutdown());
}

inline void check_plugin_spec(Library& core, const NvigiPluginSpec& spec, NvigiPluginID id,
                              const std::string& api) {
    CHECK(same_uid(spec.id, id));
    CHECK(spec.id.crc24 == id.crc24);
    CHECK(spec.pluginName == "nvigi.plugin.sd.ggml." + api);
    CHECK(same_uid(spec.supportedInterfaces[0], INFERENCE));
    CHECK(same_uid(spec.supportedInterfaces[1], POLLED));
    void* interface{};
    CHECK(core.load(id, &INFERENCE, 1, &interface, nullptr) == spec.status);
    if (interface) {
        CHECK_OK(core.unload(id, interface));
    }
}

inline void check_system_information(Library& core,
                                     const NvigiPluginAndSystemInformation& information) {
    CHECK(information.osVersion.major > 0);
    CHECK(information.numDetectedPlugins >= 4);
    auto** plugins = information.detectedPlugins;
    check_plugin_spec(core, *plugins[0], CPU, "cpu");
    check_plugin_spec(core, *plugins[1], CUDA, "cuda");
    check_plugin_spec(core, *plugins[2], VULKAN, "vulkan");
    check_plugin_spec(core, *plugins[3], D3D12, "d3d12");
    CHECK_OK(plugins[0]->status);
    CHECK_RESULT(NoSupportedHardwareFound, plugins[3]->status);
}

inline void check_loading_and_unloading(Library& core) {
    NvigiUID unknown = NVIGI_TYPE_CpuData;
    void* first{};
    void* second{};
    CHECK_ERROR(InvalidParameter, "null", core.load(CPU, &INFERENCE, 1, nullptr, nullptr));
    CHECK_ERROR(MissingInterface, "interface", core.load(CPU, &unknown, 1, &first, nullptr));
    CHECK_ERROR(MissingInterface, "plugin",
                core.load({unknown, 0}, &INFERENCE, 1, &first, nullptr));
    CHECK_OK(core.load(CPU, &INFERENCE, 99, &first, nullptr));
    CHECK_OK(core.load(CPU, &INFERENCE, 0, &second, "ignored"));
    CHECK(first == second);
    auto* sd = (NvigiInferenceInterface*)first;
    CHECK(same_uid(sd->base.type, INFERENCE));
    CHECK_ERROR(MissingInterface, "null", core.unload(CPU, nullptr));
    CHECK_ERROR(InvalidParameter, "no such", core.unload(CUDA, sd));

    // The last unload destroys a remaining instance, and cancels its job.
    long threads = thread_count();
    Creation creation;
    NvigiInferenceInstance* instance{};
    CHECK_OK(core.unload(CPU, sd));
    CHECK_OK(sd->createInstance(&creation.sd.base, &instance));
    Job job(instance);
    job.make_endless();
    CHECK_OK(job.start());
    CHECK_OK(core.unload(CPU, sd));
    CHECK(job.received({CANCEL}));
    CHECK(thread_count_returns_to(threads));
    CHECK_ERROR(InvalidParameter, "no such", core.unload(CPU, sd));
    CHECK_ERROR(InvalidState, "not loaded", sd->createInstance(&creation.sd.base, &instance));
}

TEST_CASE(core_calls) {
    Library core;
    check_calls_before_init(core);

    auto preferences = test_preferences();
    NvigiPluginAndSystemInformation* information{};
    const uint64_t future_sdk_version = 0x00090000'0000AB15;
    CHECK_OK(core.init(&preferences, &information, future_sdk_version));
    CHECK_ERROR(InvalidState, "already", core.init(&preferences, nullptr, NVIGI_SDK_VERSION));
    check_system_information(core, *information);
    check_loading_and_unloading(core);

    void* polled{};
    CHECK_OK(core.load(CPU, &POLLED, 1, &polled, nullptr));
    CHECK_ERROR(InvalidState, "still loaded", core.shutdown());
    CHECK_OK(core.init(&preferences, nullptr, NVIGI_SDK_VERSION));
    CHECK_OK(core.shutdown());
}

inline void check_log_level(Library& core, uint32_t level) {
    std::string folder = "log-é" + std::to_string(level);
    std::filesystem::create_directory(std::filesystem::u8path(folder));
    auto preferences = test_preferences();
    preferences.logLevel = level;
    preferences.utf8PathToLogsAndData = folder.c_str();
    preferences.showConsole = level == NvigiLogLevel_eDefault;

    clear_log();
    CHECK_OK(core.init(&preferences, nullptr, NVIGI_SDK_VERSION));
    NvigiInferenceInterface* sd{};
    CHECK_OK(core.load(CPU, &INFERENCE, 1, (void**)&sd, nullptr));
    Creation creation;
    NvigiInferenceInstance* instance{};
    CHECK_OK(sd->createInstance(&creation.sd.base, &instance));
    CHECK_RESULT(InvalidParameter, sd->createInstance(nullptr, nullptr));
    CHECK_OK(core.unload(CPU, sd));
    CHECK_OK(core.shutdown());

    bool enabled = level != NvigiLogLevel_eOff;
    CHECK(log_text.empty() == !enabled);
    CHECK(logged("[error]") == enabled);
    // These two come from the engine's own thread, and the second shows the warm-up.
    CHECK(logged("running on cpu") == enabled);
    CHECK(logged("sampling took") == (level == NvigiLogLevel_eVerbose));

    auto path = std::filesystem::directory_iterator(std::filesystem::u8path(folder))->path();
    CHECK(path.filename().string().rfind("nvigi_log_20", 0) == 0);
    CHECK(path.extension() == ".txt");
    std::string file_text;
    std::getline(std::ifstream(path), file_text, '\0');
    CHECK(file_text == log_text);
}

TEST_CASE(logging) {
    Library core;
    check_log_level(core, NvigiLogLevel_eOff);
    check_log_level(core, NvigiLogLevel_eDefault);
    check_log_level(core, NvigiLogLevel_eVerbose);
}
