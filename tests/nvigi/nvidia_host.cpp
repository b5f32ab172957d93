// A host of NVIDIA's own core, compiled against NVIDIA's own headers. tools/check_nvigi_core.sh
// runs it: nvidia_host PLUGINS MODELS GUID OUTPUT.ppm
#include <chrono>
#include <cstring>
#include <fstream>
#include <thread>

#include "nvigi.h"
#include "nvigi_ai.h"
// These follow NVIDIA's.
#include "nvigi_sd.h"
#include "platform.hpp"

using namespace nvigi;

constexpr PluginID CPU = plugin::sd::ggml::cpu::kId;
constexpr int SIDE = 256;
constexpr int ROUNDS = 10;

struct Paths {
    const char* plugins;
    const char* models;
    const char* guid;
};

static std::string pixels_of(const InferenceExecutionContext& context) {
    const InferenceDataImage* image{};
    CHECK(context.outputs->findAndValidateSlot(kSDDataSlotOutputImage, &image));
    CHECK(image->w == SIDE && image->h == SIDE && image->c == 3);
    return {static_cast<const char*>(castTo<CpuData>(image->bytes)->buffer), SIDE * SIDE * 3};
}

struct Evaluation {
    explicit Evaluation(InferenceInstance* instance) {
        runtime.steps = 8;
        runtime.seed = 42;
        context.instance = instance;
        context.inputs = &inputs;
        context.runtimeParameters = runtime;
        context.callbackUserData = this;
    }

    const std::string prompt = "red brick wall";
    CpuData bytes{prompt.size() + 1, prompt.c_str()};
    InferenceDataText text{static_cast<NVIGIParameter*>(bytes)};
    InferenceDataSlot slot{kSDDataSlotPrompt, text};
    InferenceDataSlotArray inputs{1, &slot};
    SDRuntimeParameters runtime;
    InferenceExecutionContext context;
    std::string pixels;
};

static std::string evaluate(InferenceInstance* instance) {
    Evaluation job(instance);
    job.context.callback = [](const InferenceExecutionContext* context,
                              InferenceExecutionState state, void* user_data) {
        static_cast<Evaluation*>(user_data)->pixels = pixels_of(*context);
        return state;
    };
    CHECK_OK(instance->evaluate(&job.context));
    return job.pixels;
}

static std::string poll(InferenceInstance* instance, IPolledInferenceInterface* polled) {
    Evaluation job(instance);
    CHECK_OK(instance->evaluateAsync(&job.context));
    InferenceExecutionState state{};
    while (polled->getResults(&job.context, false, &state) == kResultNotReady) {
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    CHECK(state == kInferenceExecutionStateDone);
    std::string pixels = pixels_of(job.context);
    CHECK_OK(polled->releaseResults(&job.context, state));
    return pixels;
}

static void cancel(InferenceInstance* instance) {
    Evaluation job(instance);
    job.runtime.steps = 1000;
    job.runtime.batchCount = 1000;
    CHECK_OK(instance->evaluateAsync(&job.context));
    CHECK(instance->cancelAsyncEvaluation(&job.context) == kResultCanceled);
}

static void check_enumerated(const PluginAndSystemInformation& information) {
    CHECK(information.numDetectedPlugins == 4);
    int usable = 0;
    for (size_t i = 0; i < information.numDetectedPlugins; i++) {
        const PluginSpec& spec = *information.detectedPlugins[i];
        CHECK(spec.numSupportedInterfaces == 2);
        CHECK(spec.supportedInterfaces[0] == IStableDiffusion::s_type);
        CHECK(spec.status == kResultOk || spec.status == kResultNoSupportedHardwareFound);
        usable += spec.id.id == CPU.id && spec.status == kResultOk;
    }
    CHECK(usable == 1);
}

static std::string load_use_and_unload(const Paths& paths) {
    IStableDiffusion* sd{};
    IPolledInferenceInterface* polled{};
    CHECK_OK(nvigiGetInterface(CPU, &sd));
    CHECK_OK(nvigiGetInterface(CPU, &polled));

    CommonCreationParameters common;
    common.utf8PathToModels = paths.models;
    CommonCapabilitiesAndRequirements* capabilities{};
    CHECK_OK(getCapsAndRequirements(sd, common, &capabilities));
    CHECK(capabilities->numSupportedModels == 1);
    CHECK(std::strcmp(capabilities->supportedModelGUIDs[0], paths.guid) == 0);

    SDCreationParameters creation;
    creation.width = SIDE;
    creation.height = SIDE;
    CHECK_OK(creation.chain(common));
    InferenceInstance* instance{};
    common.modelGUID = "100%s";
    CHECK_ERROR(InvalidParameter, "100%s", sd->createInstance(creation, &instance));
    common.modelGUID = paths.guid;
    CHECK_OK(sd->createInstance(creation, &instance));
    CHECK(instance->getFeatureId(instance->data).id == CPU.id);

    const std::string pixels = evaluate(instance);
    cancel(instance);
    CHECK(poll(instance, polled) == pixels);
    CHECK_OK(sd->destroyInstance(instance));
    CHECK_OK(nvigiUnloadInterface(CPU, polled));
    CHECK_OK(nvigiUnloadInterface(CPU, sd));
    return pixels;
}

int main(int argc, char** argv) {
    CHECK(argc == 5);
    Paths paths = {argv[1], argv[2], argv[3]};
    Preferences preferences;
    preferences.utf8PathsToPlugins = &paths.plugins;
    preferences.numPathsToPlugins = 1;
    preferences.logMessageCallback = [](LogType type, const char* line) {
        on_log(uint32_t(type), line);
    };
    // Only once, since on Linux the core frees memory twice in a second shutdown.
    PluginAndSystemInformation* information{};
    CHECK_OK(nvigiInit(preferences, &information));
    check_enumerated(*information);
    const std::string first = load_use_and_unload(paths);
    for (int round = 1; round < ROUNDS; round++) {
        // A thread that has been joined may be counted for a moment longer.
        std::this_thread::sleep_for(std::chrono::milliseconds(100));
        CHECK(thread_count() == 1);
        CHECK(load_use_and_unload(paths) == first);
    }
    CHECK_OK(nvigiShutdown());
    // Only the planted mistakes.
    CHECK(logged_errors == ROUNDS);
    std::ofstream(argv[4], std::ios::binary) << "P6\n" << SIDE << " " << SIDE << "\n255\n" << first;
}
