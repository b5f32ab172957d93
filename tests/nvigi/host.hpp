// What the test hosts share. They know only the C header, and load the library at run time.
#pragma once

#include <chrono>
#include <filesystem>
#include <fstream>
#include <functional>
#include <map>
#include <thread>
#include <vector>

#include "check.hpp"
#include "platform.hpp"
#include "rushlight.h"

constexpr uint32_t DONE = NvigiInferenceExecutionStateDone;
constexpr uint32_t CANCEL = NvigiInferenceExecutionStateCancel;
constexpr uint32_t PENDING = NvigiInferenceExecutionStateDataPending;
constexpr uint32_t INVALID = NvigiInferenceExecutionStateInvalid;

constexpr NvigiPluginID CPU = NVIGI_PLUGIN_SD_GGML_CPU;
constexpr NvigiPluginID CUDA = NVIGI_PLUGIN_SD_GGML_CUDA;
constexpr NvigiPluginID VULKAN = NVIGI_PLUGIN_SD_GGML_VULKAN;
constexpr NvigiPluginID D3D12 = NVIGI_PLUGIN_SD_GGML_D3D12;

constexpr NvigiUID INFERENCE = NVIGI_TYPE_InferenceInterface;
constexpr NvigiUID POLLED = NVIGI_TYPE_IPolledInferenceInterface;

// The models that tests/product/c_hosts.rs puts in the folder `models`.
constexpr const char* TEXTURES = "{00000000-0000-0000-0000-00000000000A}";
constexpr const char* MATERIALS = "{00000000-0000-0000-0000-00000000000B}";

// Compares two UIDs, or the UIDs of two plugin ids.
template <class T>
bool same_uid(const T& a, const T& b) {
    return std::memcmp(&a, &b, sizeof(NvigiUID)) == 0;
}

inline void sleep_ms(int milliseconds) {
    std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds));
}

// A thread that has been joined may be counted for a moment longer.
inline bool thread_count_returns_to(long count) {
    for (int tries = 0; tries < 200 && thread_count() != count; tries++) {
        sleep_ms(10);
    }
    return thread_count() == count;
}

inline void write_file(const std::filesystem::path& path, const std::string& bytes) {
    if (path.has_parent_path()) {
        std::filesystem::create_directories(path.parent_path());
    }
    std::ofstream(path, std::ios::binary) << bytes;
}

inline const char* library_path() {
    return std::getenv("RUSHLIGHT_LIBRARY");
}

// The shared library, and its exports.
struct Library {
    explicit Library(const char* path = library_path()) : handle(open_library(path)) {
        CHECK(handle);
    }
    ~Library() {
        close_library(handle);
    }

    void* handle;
#define EXPORT(name) reinterpret_cast<decltype(&name)>(find_export(handle, #name))
    decltype(&nvigiInit) init = EXPORT(nvigiInit);
    decltype(&nvigiShutdown) shutdown = EXPORT(nvigiShutdown);
    decltype(&nvigiLoadInterface) load = EXPORT(nvigiLoadInterface);
    decltype(&nvigiUnloadInterface) unload = EXPORT(nvigiUnloadInterface);
    decltype(&rushlightTick) tick = EXPORT(rushlightTick);
    decltype(&rushlightSetMaxVRAM) set_max_vram = EXPORT(rushlightSetMaxVRAM);
    decltype(&rushlightFit) fit = EXPORT(rushlightFit);
    decltype(&rushlightGetStatus) get_status = EXPORT(rushlightGetStatus);
    decltype(&rushlightGetLastError) get_last_error = EXPORT(rushlightGetLastError);
#undef EXPORT
};

inline NvigiPreferences test_preferences() {
    NvigiPreferences preferences = NVIGI_NEW_Preferences;
    preferences.logMessageCallback = on_log;
    return preferences;
}

// Creation parameters for 64x64 images. The chain starts at `sd`.
struct Creation {
    explicit Creation(const char* guid = TEXTURES) {
        sd.base.next = &common.base;
        sd.width = 64;
        sd.height = 64;
        common.modelGUID = guid;
        common.utf8PathToModels = "models";
    }
    Creation(const Creation&) = delete;

    NvigiSDCreationParameters sd = NVIGI_NEW_SDCreationParameters;
    NvigiCommonCreationParameters common = NVIGI_NEW_CommonCreationParameters;
};

// An initialized core with one plugin's interfaces.
struct Core : Library {
    explicit Core(NvigiPluginID id = CPU) : id(id) {
        auto preferences = test_preferences();
        CHECK_OK(init(&preferences, nullptr, NVIGI_SDK_VERSION));
        CHECK_OK(load(id, &INFERENCE, 1, (void**)&sd, nullptr));
        CHECK_OK(load(id, &POLLED, 1, (void**)&polled, nullptr));
    }

    ~Core() {
        CHECK_OK(unload(id, polled));
        CHECK_OK(unload(id, sd));
        CHECK_OK(shutdown());
    }

    NvigiInferenceInstance* create(const Creation& creation = Creation()) {
        NvigiInferenceInstance* instance{};
        CHECK_OK(sd->createInstance(&creation.sd.base, &instance));
        return instance;
    }

    // A failure must also clear the output parameter.
    NvigiResult try_create(const Creation& creation) {
        NvigiInferenceInstance placeholder{};
        NvigiInferenceInstance* instance = &placeholder;
        NvigiResult result = sd->createInstance(&creation.sd.base, &instance);
        CHECK(result == NvigiResultOk || !instance);
        return result;
    }

    NvigiRushlightStatus status(const NvigiInferenceInstance* instance) {
        NvigiRushlightStatus status = NVIGI_NEW(RushlightStatus);
        CHECK_OK(get_status(instance, &status));
        return status;
    }

    NvigiPluginID id;
    NvigiInferenceInterface* sd{};
    NvigiIPolledInferenceInterface* polled{};
};

// An image in the host's memory, whose byte i is 7 * i.
struct TestImage {
    TestImage(int w, int h, int c) : bytes(size_t(w) * h * c, 0) {
        for (size_t i = 0; i < bytes.size(); i++) {
            bytes[i] = char(7 * i);
        }
        data.buffer = bytes.data();
        data.sizeInBytes = bytes.size();
        image.bytes = &data.base;
        image.w = w;
        image.h = h;
        image.c = c;
    }
    TestImage(const TestImage&) = delete;

    NvigiInferenceDataSlot slot(const char* key = "image") {
        return {NVIGI_BASE(InferenceDataSlot), key, &image.base};
    }

    std::string bytes;
    NvigiCpuData data = NVIGI_NEW(CpuData);
    NvigiInferenceDataImage image = NVIGI_NEW(InferenceDataImage);
};

inline std::string pixels_of(const NvigiInferenceDataImage& image) {
    auto* data = (const NvigiCpuData*)image.bytes;
    return {(const char*)data->buffer, size_t(image.w) * image.h * image.c};
}

// A string in the host's memory.
struct TestText {
    TestText() {
        text.utf8Text = &data.base;
    }
    TestText(const TestText&) = delete;

    void set(const char* value) {
        data.buffer = value;
        data.sizeInBytes = std::strlen(value) + 1;
    }

    NvigiInferenceDataSlot slot(const char* key) {
        return {NVIGI_BASE(InferenceDataSlot), key, &text.base};
    }

    NvigiCpuData data = NVIGI_NEW(CpuData);
    NvigiInferenceDataText text = NVIGI_NEW(InferenceDataText);
};

// An execution context, and a record of what was delivered to it.
struct Job {
    explicit Job(NvigiInferenceInstance* instance, const char* prompt_text = "red brick wall") {
        prompt.set(prompt_text);
        negative_prompt.set("");
        slots[0] = prompt.slot("text");
        slots[1] = negative_prompt.slot("negative_text");
        sd.steps = 2;
        sd.seed = 1;
        sd.base.next = &extras.base;
        context.instance = instance;
        context.inputs = &inputs;
        context.runtimeParameters = &sd.base;
        context.callback = on_delivery;
        context.callbackUserData = this;
    }
    Job(const Job&) = delete;

    void set_input(TestImage& input) {
        slots[2] = input.slot();
        inputs.count = 3;
    }

    void use_polling() {
        context.callback = nullptr;
    }

    // Makes the job long enough that it ends only when it is cancelled.
    void make_endless() {
        sd.steps = 1000;
        sd.batchCount = 1000;
    }

    NvigiResult run() {
        return context.instance->evaluate(&context);
    }

    NvigiResult start() {
        ended = false;
        return context.instance->evaluateAsync(&context);
    }

    NvigiResult cancel() {
        return context.instance->cancelAsyncEvaluation(&context);
    }

    void wait() {
        while (!ended) {
            sleep_ms(1);
        }
    }

    // Runs the job, and returns its last image.
    std::string generate() {
        CHECK_OK(run());
        return images.at("image").back();
    }

    // Waits for a delivery, records it, and releases it. Returns its state.
    uint32_t receive(Core& core) {
        uint32_t state = wait_for_results(core);
        CHECK_OK(core.polled->releaseResults(&context, state));
        return state;
    }

    // The same, but the response stops the job.
    uint32_t receive_and_stop(Core& core) {
        uint32_t state = wait_for_results(core);
        CHECK_OK(core.polled->releaseResults(&context, CANCEL));
        return state;
    }

    bool received(const std::vector<uint32_t>& expected) const {
        return states == expected;
    }

    // The data of an output slot, during a delivery.
    template <class T>
    const T& output(const std::string& key) const {
        auto* slot = context.outputs->items;
        while (slot->key != key) {
            CHECK(++slot < context.outputs->items + context.outputs->count);
        }
        return *(const T*)slot->data;
    }

    TestText prompt;
    TestText negative_prompt;
    NvigiInferenceDataSlot slots[3];
    NvigiInferenceDataSlotArray inputs = {NVIGI_BASE(InferenceDataSlotArray), 2, slots};
    NvigiSDRuntimeParameters sd = NVIGI_NEW_SDRuntimeParameters;
    NvigiRushlightRuntimeParameters extras = NVIGI_NEW_RushlightRuntimeParameters;
    NvigiInferenceExecutionContext context = NVIGI_NEW(InferenceExecutionContext);

    // What the callback returns for a state.
    std::function<uint32_t(uint32_t)> respond = [](uint32_t state) {
        return state;
    };
    std::atomic<bool> ended{};
    std::vector<uint32_t> states;
    // The pixels that were delivered, by slot key.
    std::map<std::string, std::vector<std::string>> images;

private:
    static uint32_t on_delivery(const NvigiInferenceExecutionContext* context, uint32_t state,
                                void* user_data) {
        auto& job = *(Job*)user_data;
        CHECK(context == &job.context);
        job.record(state);
        uint32_t response = job.respond(state);
        job.ended = state != PENDING || response != state;
        return response;
    }

    uint32_t wait_for_results(Core& core) {
        // No state has this value.
        uint32_t state = 1;
        CHECK_OK(core.polled->getResults(&context, true, &state));
        record(state);
        return state;
    }

    void record(uint32_t state) {
        states.push_back(state);
        if (state != DONE && state != PENDING) {
            return;
        }
        const NvigiUID image_type = NVIGI_TYPE_InferenceDataImage;
        for (size_t i = 0; i < context.outputs->count; i++) {
            auto& slot = context.outputs->items[i];
            if (slot.data && same_uid(slot.data->type, image_type)) {
                images[slot.key].push_back(pixels_of(*(NvigiInferenceDataImage*)slot.data));
            }
        }
    }
};

inline std::map<std::string, void (*)()> test_cases;

// Defines a case that main.cpp runs by name.
#define TEST_CASE(name)                                         \
    static void name();                                         \
    static bool name##_registered = (test_cases[#name] = name); \
    static void name()
