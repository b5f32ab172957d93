// What the test hosts share. They know only the C header, and load the library at run time.
#pragma once
#include <dlfcn.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "rushlight.h"

inline std::mutex log_lock;
inline std::string log_text;
inline std::atomic<int> logged_errors;

#define CHECK(claim)                                                                              \
    do {                                                                                          \
        if (!(claim)) {                                                                           \
            std::fprintf(stderr, "%s%s:%d: %s\n", log_text.c_str(), __FILE__, __LINE__, #claim); \
            std::_Exit(1);                                                                        \
        }                                                                                         \
    } while (0)
#define GIVES(code, ...) CHECK((__VA_ARGS__) == NvigiResult##code)
#define OK(...) GIVES(Ok, __VA_ARGS__)
// The call gives this code, and logs an error with these words.
#define REFUSED(code, words, ...)                            \
    do {                                                     \
        int before = (forget_log(), logged_errors.load());   \
        GIVES(code, __VA_ARGS__);                            \
        CHECK(logged_errors > before && logged(words));      \
    } while (0)

constexpr uint32_t DONE = NvigiInferenceExecutionStateDone, CANCEL = NvigiInferenceExecutionStateCancel,
                   PENDING = NvigiInferenceExecutionStateDataPending, INVALID = NvigiInferenceExecutionStateInvalid;
constexpr NvigiPluginID CPU = NVIGI_PLUGIN_SD_GGML_CPU, CUDA = NVIGI_PLUGIN_SD_GGML_CUDA,
                        VULKAN = NVIGI_PLUGIN_SD_GGML_VULKAN, D3D12 = NVIGI_PLUGIN_SD_GGML_D3D12;
constexpr NvigiUID INFERENCE = NVIGI_TYPE_InferenceInterface, POLLED = NVIGI_TYPE_IPolledInferenceInterface;
// The models that tests/product/nvigi.rs puts in the folder `models`.
constexpr const char *TEXTURES = "{00000000-0000-0000-0000-00000000000A}", *MATERIALS = "{00000000-0000-0000-0000-00000000000B}";

template <class T> bool same(const T& a, const T& b) { return std::memcmp(&a, &b, sizeof(NvigiUID)) == 0; }

inline void on_log(uint32_t type, const char* line) {
    std::lock_guard guard(log_lock);
    CHECK(std::strchr(line, '\n') == line + std::strlen(line) - 1);
    log_text += line, logged_errors += type == NvigiLogType_eError;
}
inline void forget_log() { std::lock_guard guard(log_lock); log_text.clear(); }
inline bool logged(const char* words) { std::lock_guard guard(log_lock); return log_text.find(words) != std::string::npos; }

inline void nap(int milliseconds) { std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds)); }

// A number from /proc/self/status.
inline long process(const std::string& name) {
    std::ifstream status("/proc/self/status");
    for (std::string word; status >> word && word != name;) {}
    long value = 0;
    return status >> value, value;
}

// A thread that has been joined may be counted for a moment longer.
inline bool threads_return_to(long count) {
    for (int tries = 0; tries < 200 && process("Threads:") != count; tries++) nap(10);
    return process("Threads:") == count;
}

inline void write_file(const std::filesystem::path& path, const std::string& bytes) {
    if (path.has_parent_path()) std::filesystem::create_directories(path.parent_path());
    std::ofstream(path, std::ios::binary) << bytes;
}

struct Library {
    explicit Library(const char* path = std::getenv("RUSHLIGHT_LIBRARY")) : handle(dlopen(path, RTLD_NOW)) { CHECK(handle); }
    ~Library() { dlclose(handle); }
    void* handle;
#define EXPORT(name) reinterpret_cast<decltype(&name)>(dlsym(handle, #name))
    decltype(&nvigiInit) init = EXPORT(nvigiInit);
    decltype(&nvigiShutdown) shutdown = EXPORT(nvigiShutdown);
    decltype(&nvigiLoadInterface) load = EXPORT(nvigiLoadInterface);
    decltype(&nvigiUnloadInterface) unload = EXPORT(nvigiUnloadInterface);
    decltype(&rushlightTick) tick = EXPORT(rushlightTick);
    decltype(&rushlightSetMaxVRAM) set_max_vram = EXPORT(rushlightSetMaxVRAM);
    decltype(&rushlightFit) fit = EXPORT(rushlightFit);
};

inline NvigiPreferences preferences() {
    NvigiPreferences wanted = NVIGI_NEW_Preferences;
    return wanted.logMessageCallback = on_log, wanted;
}

struct Creation {
    explicit Creation(const char* guid = TEXTURES) {
        sd.base.next = &common.base, sd.width = sd.height = 64;
        common.modelGUID = guid, common.utf8PathToModels = "models";
    }
    Creation(const Creation&) = delete;
    NvigiSDCreationParameters sd = NVIGI_NEW_SDCreationParameters;
    NvigiCommonCreationParameters common = NVIGI_NEW_CommonCreationParameters;
};

// An initialised core with one plugin's interfaces.
struct Core : Library {
    explicit Core(NvigiPluginID id = CPU) : id(id) {
        auto wanted = preferences();
        OK(init(&wanted, nullptr, NVIGI_SDK_VERSION));
        OK(load(id, &INFERENCE, 1, (void**)&sd, nullptr));
        OK(load(id, &POLLED, 1, (void**)&polled, nullptr));
    }
    ~Core() {
        OK(unload(id, polled));
        OK(unload(id, sd));
        OK(shutdown());
    }
    NvigiInferenceInstance* create(const Creation& creation = Creation()) {
        NvigiInferenceInstance* instance{};
        OK(sd->createInstance(&creation.sd.base, &instance));
        return instance;
    }
    NvigiPluginID id;
    NvigiInferenceInterface* sd{};
    NvigiIPolledInferenceInterface* polled{};
};

// A picture in the host's memory. Its bytes count up in sevens.
struct Picture {
    Picture(int w, int h, int c) : bytes(size_t(w) * h * c, 0) {
        for (size_t i = 0; i < bytes.size(); i++) bytes[i] = char(7 * i);
        data.buffer = bytes.data(), data.sizeInBytes = bytes.size();
        image.bytes = &data.base, image.w = w, image.h = h, image.c = c;
    }
    Picture(const Picture&) = delete;
    NvigiInferenceDataSlot slot(const char* key = "image") { return {NVIGI_BASE(InferenceDataSlot), key, &image.base}; }
    std::string bytes;
    NvigiCpuData data = NVIGI_NEW(CpuData);
    NvigiInferenceDataImage image = NVIGI_NEW(InferenceDataImage);
};

inline std::string bytes_of(const NvigiInferenceDataImage& image) {
    return {(const char*)((NvigiCpuData*)image.bytes)->buffer, size_t(image.w) * image.h * image.c};
}

// An execution context, and a record of what was delivered to it.
struct Job {
    explicit Job(NvigiInferenceInstance* instance, const char* prompt = "red brick wall") {
        say(0, prompt), say(1, "");
        sd.steps = 2, sd.seed = 1, sd.base.next = &extras.base;
        context.instance = instance, context.inputs = &inputs, context.runtimeParameters = &sd.base;
        context.callbackUserData = this;
        context.callback = [](const NvigiInferenceExecutionContext* context, uint32_t state, void* own) {
            auto& job = *(Job*)own;
            CHECK(context == &job.context);
            job.record(state);
            uint32_t answer = job.answer(state);
            return job.ended = state != PENDING || answer != state, answer;
        };
    }
    Job(const Job&) = delete;

    // The prompt is 0, and the negative prompt 1.
    void say(int which, const char* text) {
        data[which].buffer = text, data[which].sizeInBytes = std::strlen(text) + 1;
        texts[which].utf8Text = &data[which].base;
        slots[which] = {NVIGI_BASE(InferenceDataSlot), which ? "negative_text" : "text", &texts[which].base};
    }
    Job& from(Picture& picture) { return slots[2] = picture.slot(), inputs.count = 3, *this; }
    Job& polled() { return context.callback = nullptr, *this; }
    Job& endless() { return sd.steps = 1000, sd.batchCount = 1000, *this; }
    NvigiResult run() { return context.instance->evaluate(&context); }
    NvigiResult start() { return ended = false, context.instance->evaluateAsync(&context); }
    NvigiResult cancel() { return context.instance->cancelAsyncEvaluation(&context); }
    void wait() { while (!ended) nap(1); }
    std::string picture() { OK(run()); return pictures["image"].back(); }

    // Waits for a parked delivery, records it and answers it.
    uint32_t take(Core& core, bool stop = false) {
        uint32_t state = 1;
        OK(core.polled->getResults(&context, true, &state));
        record(state);
        OK(core.polled->releaseResults(&context, stop ? CANCEL : state));
        return state;
    }

    void record(uint32_t state) {
        states.push_back(state);
        for (size_t i = 0; (state == DONE || state == PENDING) && i < context.outputs->count; i++) {
            auto& slot = context.outputs->items[i];
            if (slot.data) last = *(NvigiInferenceDataImage*)slot.data, pictures[slot.key].push_back(bytes_of(last));
        }
    }
    bool saw(std::vector<uint32_t> expected) { return states == expected; }

    NvigiCpuData data[2] = {NVIGI_NEW(CpuData), NVIGI_NEW(CpuData)};
    NvigiInferenceDataText texts[2] = {NVIGI_NEW(InferenceDataText), NVIGI_NEW(InferenceDataText)};
    NvigiInferenceDataSlot slots[3];
    NvigiInferenceDataSlotArray inputs = {NVIGI_BASE(InferenceDataSlotArray), 2, slots};
    NvigiSDRuntimeParameters sd = NVIGI_NEW_SDRuntimeParameters;
    NvigiRushlightRuntimeParameters extras = NVIGI_NEW_RushlightRuntimeParameters;
    NvigiInferenceExecutionContext context = NVIGI_NEW(InferenceExecutionContext);

    std::function<uint32_t(uint32_t)> answer = [](uint32_t state) { return state; };
    std::atomic<bool> ended{};
    std::vector<uint32_t> states;
    std::map<std::string, std::vector<std::string>> pictures;
    NvigiInferenceDataImage last{};
};

inline std::map<std::string, void (*)()> cases;
#define CASE(name) static void name(); static bool name##_known = (cases[#name] = name); static void name()
