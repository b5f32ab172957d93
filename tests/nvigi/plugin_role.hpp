// A mock of NVIDIA's core, which loads a copy of the library as one plugin.
#include <cstdarg>

#include "host.hpp"
#include "plugin_structs.h"

namespace mock_core {

// The crc24 fields of two plugin ids.
constexpr uint32_t CORE_CRC = 1737479;
constexpr uint32_t HWI_CUDA_CRC = 16036855;

constexpr NvigiUID LOG_TYPE = RUSHLIGHT_UID(0x8FFD0CA2, 0x62A0, 0x4F4A, 0x8840E27E3FF4F75Full);
constexpr NvigiUID HWI_CUDA_TYPE = RUSHLIGHT_UID(0x68E08679, 0x28C6, 0x400C, 0xB9E98E8FDBB6426Bull);
constexpr NvigiUID FRAMEWORK_TYPE =
    RUSHLIGHT_UID(0x0F688505, 0x89E4, 0x45FF, 0x84E8D08380592BD0ull);

// What the plugin has registered.
inline std::vector<NvigiBaseStructure*> interfaces;
inline int hwi_cuda_references;
inline int scheduling_calls;

inline void logva(uint32_t level, int32_t, const char* file, int32_t, const char* function,
                  int32_t type, const char*, const char* format, ...) {
    CHECK(level == NvigiLogLevel_eDefault || level == NvigiLogLevel_eVerbose);
    CHECK(file && function);
    char line[2000];
    va_list arguments;
    va_start(arguments, format);
    std::vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    on_log(type, (line + std::string("\n")).c_str());
}

inline NvigiILog log = {{nullptr, LOG_TYPE, 2}, logva};

inline NvigiResult apply_scheduling_mode(void** streams, size_t count) {
    if (count > 0 && streams[0]) {
        scheduling_calls++;
    }
    return NvigiResultOk;
}

struct HwiCuda {
    NvigiBaseStructure base = {nullptr, HWI_CUDA_TYPE, 2};
    void* get_context{};
    void* release_context{};
    NvigiResult (*apply_mode)(void**, size_t) = apply_scheduling_mode;
};

inline HwiCuda hwi_cuda;

inline bool add_interface(NvigiPluginID plugin, void* interface, uint32_t) {
    interfaces.push_back((NvigiBaseStructure*)interface);
    return plugin.crc24 != 0;
}

inline void* get_interface(NvigiPluginID plugin, const NvigiUID* type, uint32_t, const char*) {
    if (plugin.crc24 == HWI_CUDA_CRC && same_uid(*type, HWI_CUDA_TYPE)) {
        hwi_cuda_references++;
        return &hwi_cuda;
    }
    if (plugin.crc24 == CORE_CRC && same_uid(*type, LOG_TYPE)) {
        return &log;
    }
    return nullptr;
}

inline bool release_interface(NvigiPluginID plugin, const NvigiUID*) {
    if (plugin.crc24 != HWI_CUDA_CRC) {
        return false;
    }
    hwi_cuda_references--;
    return true;
}

inline NvigiIFramework framework = {
    {nullptr, FRAMEWORK_TYPE, 1}, add_interface, get_interface, release_interface};

}  // namespace mock_core

// Copies the library to the file name of the plugin for `api`, and returns that path.
inline std::string copy_as_plugin(const std::string& api) {
    std::string path = "./nvigi.plugin.sd.ggml." + api + LIBRARY_EXTENSION;
    if (!std::filesystem::exists(path)) {
        std::filesystem::copy(library_path(), path);
    }
    return path;
}

// A plugin's library, as NVIDIA's core calls it.
struct PluginLibrary : Library {
    explicit PluginLibrary(const std::string& api) : Library(copy_as_plugin(api).c_str()) {}

    void* get_function(const char* name) {
        auto function = (void* (*)(const char*))find_export(handle, "nvigiPluginGetFunction");
        return function(name);
    }

    const NvigiPluginInfo& get_info() {
        using GetInfo = NvigiResult (*)(void*, NvigiPluginInfo**);
        auto function = (GetInfo)get_function("nvigiPluginGetInfo");
        NvigiPluginInfo* info{};
        CHECK_OK(function(&mock_core::framework, &info));
        return *info;
    }

    NvigiInferenceInterface* register_plugin() {
        auto function = (NvigiResult (*)(void*))get_function("nvigiPluginRegister");
        mock_core::interfaces.clear();
        CHECK_OK(function(&mock_core::framework));
        CHECK(same_uid(mock_core::interfaces.at(0)->type, INFERENCE));
        CHECK(same_uid(mock_core::interfaces.at(1)->type, POLLED));
        return (NvigiInferenceInterface*)mock_core::interfaces[0];
    }

    void deregister_plugin() {
        auto function = (NvigiResult (*)())get_function("nvigiPluginDeregister");
        CHECK_OK(function());
    }
};

inline void check_plugin_info(const NvigiPluginInfo& info, NvigiPluginID id) {
    CHECK(info.base.version == 2);
    CHECK(same_uid(info.id, id));
    CHECK(info.id.crc24 == id.crc24);
    CHECK(info.pluginAPI.build == 1);
    CHECK(info.requiredVendor == (same_uid(id, CPU) ? NvigiVendorId_eNone : NvigiVendorId_eNVDA));
    for (auto text : {info.description, info.author, info.build}) {
        CHECK(std::strlen(text.data) == text.length);
    }
    CHECK(info.interfaces.size_ == 2);
    CHECK(same_uid(info.interfaces.data_[1].uid, POLLED));
}

// `threads` is how many the process has while the plugin is idle.
inline void check_plugin(const std::string& api, NvigiPluginID id, long threads) {
    PluginLibrary library(api);
    CHECK(!library.get_function("nvigiInit"));
    CHECK(!library.get_function(nullptr));
    check_plugin_info(library.get_info(), id);
    CHECK(thread_count_returns_to(threads));
    if (!same_uid(id, CPU)) {
        return;
    }

    auto* sd = library.register_plugin();
    // A message must not be taken for a format string.
    Creation creation("100%s");
    NvigiInferenceInstance* instance{};
    CHECK_ERROR(InvalidParameter, "100%s", sd->createInstance(&creation.sd.base, &instance));
    creation.common.modelGUID = TEXTURES;
    CHECK_OK(sd->createInstance(&creation.sd.base, &instance));
    Job job(instance);
    write_file("plugin.raw", job.generate());

    job.make_endless();
    CHECK_OK(job.start());
    library.deregister_plugin();
    CHECK(job.received({DONE, CANCEL}));
    CHECK(thread_count_returns_to(threads));
}

TEST_CASE(plugin_role) {
    long threads = thread_count();
    const std::pair<std::string, NvigiPluginID> plugins[] = {
        {"cuda", CUDA}, {"cpu", CPU}, {"cpu", CPU}, {"other", CPU}};
    for (const auto& [api, id] : plugins) {
        // The thread ends after the library is closed, which runs any thread-local destructors that
        // the library left.
        std::thread thread(check_plugin, api, id, threads + 1);
        thread.join();
    }
}

// On the CUDA driver emulator.
TEST_CASE(cuda_plugin_role) {
    PluginLibrary library("cuda");
    auto* sd = library.register_plugin();
    Creation creation;
    NvigiInferenceInstance* instance{};
    CHECK_OK(sd->createInstance(&creation.sd.base, &instance));
    Job job(instance);
    job.sd.steps = 1;
    job.generate();
    CHECK(mock_core::scheduling_calls == 1);
    CHECK(mock_core::hwi_cuda_references == 1);
    library.deregister_plugin();
    CHECK(mock_core::hwi_cuda_references == 0);
}
