// A stand-in for NVIDIA's core, which loads a copy of the library as one plugin.
#include <cstdarg>

#include "host.hpp"
#include "plugin_structs.h"

namespace framework {
inline std::vector<NvigiBaseStructure*> interfaces;

inline void logva(uint32_t level, int32_t, const char* file, int32_t, const char* function, int32_t type, const char*,
                  const char* format, ...) {
    CHECK((level == 1 || level == 2) && file && function);
    char line[2000];
    va_list arguments;
    va_start(arguments, format);
    std::vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    on_log(type, (line + std::string("\n")).c_str());
}

inline NvigiILog log = {{nullptr, NVIGI_UID(0x8FFD0CA2, 0x62A0, 0x4F4A, 0x8840E27E3FF4F75Full), 2}, logva};
inline int hardware_loads, scheduled_streams;
inline struct {
    NvigiBaseStructure base = {nullptr, NVIGI_UID(0x68E08679, 0x28C6, 0x400C, 0xB9E98E8FDBB6426Bull), 2};
    void *get_context{}, *release_context{};
    NvigiResult (*schedule)(void**, size_t) = [](void** streams, size_t count) { return scheduled_streams += count && *streams, 0u; };
} hardware;
inline NvigiIFramework core = {
    {nullptr, NVIGI_UID(0x0F688505, 0x89E4, 0x45FF, 0x84E8D08380592BD0ull), 1},
    [](NvigiPluginID id, void* added, uint32_t) { return interfaces.push_back((NvigiBaseStructure*)added), id.crc24 != 0; },
    [](NvigiPluginID id, const NvigiUID* type, uint32_t, const char*) -> void* {
        if (id.crc24 == 16036855 && same(*type, hardware.base.type)) return hardware_loads++, &hardware;
        return id.crc24 == 1737479 && same(*type, log.base.type) ? &log : nullptr;
    },
    [](NvigiPluginID id, const NvigiUID*) { return id.crc24 == 16036855 && hardware_loads--; }};
}  // namespace framework

CASE(plugin_role) {
    long threads = process("Threads:");
    for (auto [api, id] : {std::pair{"cuda", CUDA}, {"cpu", CPU}, {"cpu", CPU}, {"other", CPU}}) {
        auto path = "./nvigi.plugin.sd.ggml." + std::string(api) + ".so";
        std::filesystem::copy(std::getenv("RUSHLIGHT_LIBRARY"), path, std::filesystem::copy_options::skip_existing);
        // On a thread that ends after the library is closed, which runs any destructors that it left there.
        std::thread([&, id = id] {
            Library library(path.c_str());
            auto function = (void* (*)(const char*))dlsym(library.handle, "nvigiPluginGetFunction");
            CHECK(!function("nvigiInit") && !function(nullptr));
            NvigiPluginInfo* info{};
            OK(((NvigiResult(*)(void*, NvigiPluginInfo**))function("nvigiPluginGetInfo"))(&framework::core, &info));
            CHECK(info->base.version == 2 && same(info->id, id) && info->id.crc24 == id.crc24 && info->pluginAPI.build == 1);
            CHECK(info->requiredVendor == (same(id, CPU) ? NvigiVendorId_eNone : NvigiVendorId_eNVDA));
            for (auto text : {info->description, info->author, info->build}) CHECK(std::strlen(text.data) == text.length);
            CHECK(info->interfaces.size_ == 2 && same(info->interfaces.data_[1].uid, POLLED));
            CHECK(threads_return_to(threads + 1));
            if (!same(id, CPU)) return;

            framework::interfaces.clear();
            OK(((NvigiResult(*)(void*))function("nvigiPluginRegister"))(&framework::core));
            CHECK(same(framework::interfaces.at(0)->type, INFERENCE) && same(framework::interfaces.at(1)->type, POLLED));
            auto* sd = (NvigiInferenceInterface*)framework::interfaces[0];
            Creation creation("100%s");
            NvigiInferenceInstance* instance{};
            REFUSED(InvalidParameter, "100%s", sd->createInstance(&creation.sd.base, &instance));
            creation.common.modelGUID = TEXTURES;
            OK(sd->createInstance(&creation.sd.base, &instance));
            Job job(instance);
            write_file("plugin.raw", job.picture());
            OK(job.endless().start());
            OK(((NvigiResult(*)())function("nvigiPluginDeregister"))());
            CHECK(job.saw({DONE, CANCEL}) && threads_return_to(threads + 1));
        }).join();
    }
}

// On the host's model of a card.
CASE(cuda_plugin_role) {
    std::filesystem::copy(std::getenv("RUSHLIGHT_LIBRARY"), "nvigi.plugin.sd.ggml.cuda.so");
    Library library("./nvigi.plugin.sd.ggml.cuda.so");
    auto function = (void* (*)(const char*))dlsym(library.handle, "nvigiPluginGetFunction");
    OK(((NvigiResult(*)(void*))function("nvigiPluginRegister"))(&framework::core));
    Creation creation;
    NvigiInferenceInstance* instance{};
    OK(((NvigiInferenceInterface*)framework::interfaces[0])->createInstance(&creation.sd.base, &instance));
    Job job(instance);
    job.sd.steps = 1, job.picture();
    CHECK(framework::scheduled_streams == 1 && framework::hardware_loads == 1);
    OK(((NvigiResult(*)())function("nvigiPluginDeregister"))());
    CHECK(framework::hardware_loads == 0);
}
