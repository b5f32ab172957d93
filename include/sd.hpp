// Every C++ name in NVIDIA's Stable Diffusion guide, for rushlight. It needs C++17.
//
// nvigi.hpp and nvigi_sd.h have the structs and helpers; this file adds a wrapper that owns
// interfaces, slots and polling. One Instance, and its operations, belong to one thread at a time.
// Separate instances may be used at the same time, but creating and destroying one call the core,
// which is not thread safe.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "nvigi.hpp"
#include "nvigi_sd.h"

namespace nvigi {
namespace d3d12 {
using D3D12Config = D3D12Parameters;
}
namespace vulkan {
using VulkanConfig = VulkanParameters;
}
}  // namespace nvigi

namespace nvigi::sd {

using nvigi::d3d12::D3D12Config;
using nvigi::vulkan::VulkanConfig;

enum class Backend {
    eCPU,
    eCUDA,
    eD3D12,
    eVulkan
};

class Error {
public:
    Error(Result code, const std::string& call)
        : code_(code),
          what_(call + " failed with result " + std::to_string(code >> 24) +
                " << 24; the log says why") {}
    Result code() const {
        return code_;
    }
    const std::string& what() const {
        return what_;
    }

private:
    Result code_;
    std::string what_;
};

// A value or an Error, like C++23's std::expected.
template <class T>
class Expected {
public:
    Expected(T value) : content_(std::move(value)) {}
    Expected(Error error) : content_(std::move(error)) {}
    bool has_value() const {
        return content_.index() == 0;
    }
    explicit operator bool() const {
        return has_value();
    }
    T& value() & {
        return std::get<0>(content_);
    }
    T value() && {
        return std::move(value());
    }
    T& operator*() {
        return value();
    }
    T* operator->() {
        return &value();
    }
    const Error& error() const {
        return std::get<1>(content_);
    }

private:
    std::variant<T, Error> content_;
};

// Tightly packed rows of 8-bit RGB or RGBA.
struct Image {
    std::vector<uint8_t> data;
    int width = 0;
    int height = 0;
    int channels = 0;
};

// The first image, with whatever else the job generated.
struct Output : Image {
    std::vector<Image> rest;  // The batch's other images.
    // A Marigold model's maps, beside the albedo.
    Image roughness;
    Image metallic;
};

struct ModelConfig {
    std::string guid;
    std::string model_path;
    std::string max_vram;
    std::string backend_spec;
    std::string params_backend_spec;
    CommonCreationParameters common;
    SDCreationParameters sd;

    ModelConfig& set_resolution(int width, int height) {
        sd.width = width;
        sd.height = height;
        return *this;
    }

    ModelConfig& set_threads(int threads) {
        sd.nThreads = threads;
        common.numThreads = threads;
        return *this;
    }

    ModelConfig& set_vram(size_t megabytes) {
        common.vramBudgetMB = megabytes;
        return *this;
    }

    ModelConfig& set_max_vram_spec(std::string_view spec) {
        max_vram = spec;
        return *this;
    }

    ModelConfig& set_backend_spec(std::string_view spec) {
        backend_spec = spec;
        return *this;
    }

    ModelConfig& set_params_backend_spec(std::string_view spec) {
        params_backend_spec = spec;
        return *this;
    }

    ModelConfig& set_flash_attention(bool enabled) {
        sd.flashAttention = enabled;
        return *this;
    }

    ModelConfig& set_stream_layers(bool enabled) {
        sd.streamLayers = enabled;
        return *this;
    }

    ModelConfig& set_eager_load(bool enabled) {
        sd.eagerLoad = enabled;
        return *this;
    }

    ModelConfig& set_mmap(bool enabled) {
        sd.enableMmap = enabled;
        return *this;
    }

    ModelConfig& set_vae_tiling(const SDVaeTilingParameters& tiling) {
        sd.vaeTiling = tiling;
        return *this;
    }
};

struct RuntimeConfig {
    std::string negative_prompt;
    SDRuntimeParameters sd;
    RushlightRuntimeParameters extras;

    RuntimeConfig& set_steps(int steps) {
        sd.steps = steps;
        return *this;
    }

    RuntimeConfig& set_cfg_scale(float scale) {
        sd.cfgScale = scale;
        return *this;
    }

    RuntimeConfig& set_seed(int64_t seed) {
        sd.seed = seed;
        return *this;
    }

    RuntimeConfig& set_strength(float strength) {
        sd.strength = strength;
        return *this;
    }

    RuntimeConfig& set_clip_skip(int layer) {
        sd.clipSkip = layer;
        return *this;
    }

    RuntimeConfig& set_sample_method(SDSampleMethod method) {
        sd.sampleMethod = method;
        return *this;
    }

    RuntimeConfig& set_scheduler(SDScheduler scheduler) {
        sd.scheduler = scheduler;
        return *this;
    }

    RuntimeConfig& set_batch_count(int count) {
        sd.batchCount = count;
        return *this;
    }

    RuntimeConfig& set_negative_prompt(std::string_view prompt) {
        negative_prompt = prompt;
        return *this;
    }

    RuntimeConfig& set_literal_prompts(bool enabled) {
        extras.literalPrompts = enabled;
        return *this;
    }
};

// An execution context with all that it points to. It points into itself, so keep it on the heap.
struct AsyncContext {
    AsyncContext() = default;
    AsyncContext(const AsyncContext&) = delete;
    AsyncContext& operator=(const AsyncContext&) = delete;

    // `initial` is empty for text-to-image.
    void fill(InferenceInstance* instance, Image initial, std::string_view text,
              const RuntimeConfig& config) {
        prompt = text;
        buffers[0] = {prompt.size() + 1, prompt.c_str()};
        texts[0].utf8Text = buffers[0];

        negative_prompt = config.negative_prompt;
        buffers[1] = {negative_prompt.size() + 1, negative_prompt.c_str()};
        texts[1].utf8Text = buffers[1];

        input = std::move(initial);
        buffers[2] = {input.data.size(), input.data.data()};
        image.bytes = buffers[2];
        image.w = input.width;
        image.h = input.height;
        image.c = input.channels;

        slots = {{kSDDataSlotPrompt, texts[0]},
                 {kSDDataSlotNegativePrompt, texts[1]},
                 {kSDDataSlotInputImage, image}};
        inputs = {slots.size(), slots.data()};
        runtime = config.sd;
        extras = config.extras;
        runtime.chain(extras);
        exec_ctx.instance = instance;
        exec_ctx.inputs = &inputs;
        exec_ctx.runtimeParameters = runtime;
    }

    // Copies the images of the current delivery into `output`.
    void collect() {
        if (!output.data.empty()) {
            copy_output(kSDDataSlotOutputImage, output.rest.emplace_back());
            return;
        }
        copy_output(kSDDataSlotOutputImage, output);
        copy_output(kSDDataSlotOutputRoughnessImage, output.roughness);
        copy_output(kSDDataSlotOutputMetallicImage, output.metallic);
    }

    std::string prompt;
    std::string negative_prompt;
    Image input;
    CpuData buffers[3];
    InferenceDataText texts[2];
    InferenceDataImage image;
    std::vector<InferenceDataSlot> slots;
    InferenceDataSlotArray inputs;
    SDRuntimeParameters runtime;
    RushlightRuntimeParameters extras;
    InferenceExecutionContext exec_ctx;
    Output output;

private:
    void copy_output(const char* key, Image& target) const {
        const InferenceDataImage* found{};
        if (!exec_ctx.outputs || !exec_ctx.outputs->findAndValidateSlot(key, &found)) {
            return;
        }
        auto* bytes = static_cast<const uint8_t*>(castTo<CpuData>(found->bytes)->buffer);
        target.data.assign(bytes, bytes + size_t(found->w) * found->h * found->c);
        target.width = found->w;
        target.height = found->h;
        target.channels = found->c;
    }
};

// An instance and its plugin's interfaces, which live while an Instance or an AsyncOperation does.
struct Handles {
    ~Handles() {
        if (instance) {
            plugin->destroyInstance(instance);
        }
        if (polled) {
            unload(id, polled);
        }
        if (plugin) {
            unload(id, plugin);
        }
    }
    PluginID id{};
    PFun_nvigiUnloadInterface* unload{};
    IStableDiffusion* plugin{};
    IPolledInferenceInterface* polled{};
    InferenceInstance* instance{};
};

// A job in the background. Only cancelling waits, and destroying it cancels.
class AsyncOperation {
public:
    AsyncOperation(std::shared_ptr<Handles> handles, std::unique_ptr<AsyncContext> context)
        : handles_(std::move(handles)), context_(std::move(context)) {}
    AsyncOperation(AsyncOperation&&) = default;
    AsyncOperation& operator=(AsyncOperation&& other) {
        cancel();
        handles_ = std::move(other.handles_);
        context_ = std::move(other.context_);
        state_ = other.state_;
        return *this;
    }
    ~AsyncOperation() {
        cancel();
    }

    // Call it once a frame. It returns the result once.
    std::optional<Output> try_get_result() {
        if (!context_ || is_complete()) {
            return std::nullopt;
        }
        poll();
        if (state_ != kInferenceExecutionStateDone) {
            return std::nullopt;
        }
        return std::move(context_->output);
    }
    // Whether try_get_result has seen the job end, successfully or not.
    bool is_complete() const {
        return state_ != kInferenceExecutionStateDataPending;
    }
    bool is_failed() const {
        return is_complete() && state_ != kInferenceExecutionStateDone;
    }

    void cancel() {
        if (!context_ || is_complete()) {
            return;
        }
        handles_->instance->cancelAsyncEvaluation(&context_->exec_ctx);
        poll();
        state_ = kInferenceExecutionStateCancel;
    }

private:
    // Collects and releases the pending delivery, if there is one.
    void poll() {
        InferenceExecutionState state{};
        if (NVIGI_FAILED(handles_->polled->getResults(&context_->exec_ctx, false, &state))) {
            return;
        }
        context_->collect();
        state_ = state;
        handles_->polled->releaseResults(&context_->exec_ctx, state);
    }

    std::shared_ptr<Handles> handles_;
    std::unique_ptr<AsyncContext> context_;
    InferenceExecutionState state_ = kInferenceExecutionStateDataPending;
};

class Instance {
public:
    // A config without a device is left out. Call nvigiInit first.
    static Expected<std::unique_ptr<Instance>> create(ModelConfig config, D3D12Config d3d12,
                                                      VulkanConfig vulkan,
                                                      PFun_nvigiLoadInterface* load,
                                                      PFun_nvigiUnloadInterface* unload,
                                                      Backend backend = Backend::eCUDA) {
        auto handles = std::make_shared<Handles>();
        handles->id = plugin_id(backend);
        handles->unload = unload;
        Result result = nvigiGetInterfaceDynamic(handles->id, &handles->plugin, load);
        if (result == kResultOk) {
            result = nvigiGetInterfaceDynamic(handles->id, &handles->polled, load);
        }
        if (NVIGI_FAILED(result)) {
            return Error(result, "nvigiLoadInterface");
        }

        config.common.modelGUID = c_str_or_null(config.guid);
        config.common.utf8PathToModels = c_str_or_null(config.model_path);
        config.sd.maxVRAM = c_str_or_null(config.max_vram);
        config.sd.backend = c_str_or_null(config.backend_spec);
        config.sd.paramsBackend = c_str_or_null(config.params_backend_spec);
        config.sd.chain(config.common);
        if (d3d12.device) {
            config.sd.chain(d3d12);
        }
        if (vulkan.device) {
            config.sd.chain(vulkan);
        }
        result = handles->plugin->createInstance(config.sd, &handles->instance);
        if (NVIGI_FAILED(result)) {
            return Error(result, "createInstance");
        }
        return std::unique_ptr<Instance>(new Instance(std::move(handles)));
    }

    Expected<Output> generate(std::string_view prompt, const RuntimeConfig& config = {}) {
        return generate(Image{}, prompt, config);
    }

    Expected<Output> generate(const Image& input, std::string_view prompt,
                              const RuntimeConfig& config = {}) {
        AsyncContext context;
        context.fill(handles_->instance, input, prompt, config);
        context.exec_ctx.callbackUserData = &context;
        context.exec_ctx.callback = [](const InferenceExecutionContext*,
                                       InferenceExecutionState state, void* user_data) {
            static_cast<AsyncContext*>(user_data)->collect();
            return state;
        };
        if (NVIGI_FAILED(result, handles_->instance->evaluate(&context.exec_ctx))) {
            return Error(result, "evaluate");
        }
        return std::move(context.output);
    }

    Expected<AsyncOperation> generate_async(std::string_view prompt,
                                            const RuntimeConfig& config = {}) {
        return generate_async(Image{}, prompt, config);
    }

    Expected<AsyncOperation> generate_async(const Image& input, std::string_view prompt,
                                            const RuntimeConfig& config = {}) {
        auto context = std::make_unique<AsyncContext>();
        context->fill(handles_->instance, input, prompt, config);
        if (NVIGI_FAILED(result, handles_->instance->evaluateAsync(&context->exec_ctx))) {
            return Error(result, "evaluateAsync");
        }
        return AsyncOperation(handles_, std::move(context));
    }

private:
    explicit Instance(std::shared_ptr<Handles> handles) : handles_(std::move(handles)) {}

    static PluginID plugin_id(Backend backend) {
        namespace ggml = nvigi::plugin::sd::ggml;
        // In the order of Backend.
        const PluginID ids[] = {ggml::cpu::kId, ggml::cuda::kId, ggml::d3d12::kId,
                                ggml::vulkan::kId};
        return ids[int(backend)];
    }

    static const char* c_str_or_null(const std::string& text) {
        return text.empty() ? nullptr : text.c_str();
    }

    std::shared_ptr<Handles> handles_;
};

}  // namespace nvigi::sd
