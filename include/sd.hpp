// Every C++ name in NVIDIA's Stable Diffusion guide, for rushlight. It needs C++17.
//
// nvigi.hpp has the structs and helpers; this file adds a wrapper that owns interfaces, slots and polling. One
// Instance, and its operations, belong to one thread at a time. Separate instances may be used at the same time,
// but creating and destroying one call the core, which is not thread safe.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "nvigi.hpp"

namespace nvigi {
namespace d3d12 { using D3D12Config = D3D12Parameters; }
namespace vulkan { using VulkanConfig = VulkanParameters; }
}  // namespace nvigi

namespace nvigi::sd {

using nvigi::d3d12::D3D12Config;
using nvigi::vulkan::VulkanConfig;

enum class Backend { eCPU, eCUDA, eD3D12, eVulkan };

class Error {
public:
    Error(Result code, const std::string& call)
        : code_(code), what_(call + " failed with result " + std::to_string(code >> 24) + " << 24; the log says why") {}
    Result code() const { return code_; }
    const std::string& what() const { return what_; }

private:
    Result code_;
    std::string what_;
};

// A value or an Error, in the manner of C++23's std::expected.
template <class T> class Expected {
public:
    Expected(T value) : held_(std::move(value)) {}
    Expected(Error error) : held_(std::move(error)) {}
    bool has_value() const { return held_.index() == 0; }
    explicit operator bool() const { return has_value(); }
    T& value() & { return std::get<0>(held_); }
    T value() && { return std::move(value()); }
    T& operator*() { return value(); }
    T* operator->() { return &value(); }
    const Error& error() const { return std::get<1>(held_); }

private:
    std::variant<T, Error> held_;
};

// Tightly packed rows of 8-bit RGB or RGBA.
struct Image {
    std::vector<uint8_t> data;
    int width = 0, height = 0, channels = 0;
};

// The first picture, with whatever else the job made.
struct Output : Image {
    std::vector<Image> rest;    // The batch's other pictures.
    Image roughness, metallic;  // A Marigold model's maps, beside the albedo.
};

struct ModelConfig {
    std::string guid, model_path;
    std::string max_vram, backend_spec, params_backend_spec;
    CommonCreationParameters common;
    SDCreationParameters sd;

    ModelConfig& set_resolution(int width, int height) { return sd.width = width, sd.height = height, *this; }
    ModelConfig& set_threads(int threads) { return sd.nThreads = common.numThreads = threads, *this; }
    ModelConfig& set_vram(size_t megabytes) { return common.vramBudgetMB = megabytes, *this; }
    ModelConfig& set_max_vram_spec(std::string_view spec) { return max_vram = spec, *this; }
    ModelConfig& set_backend_spec(std::string_view spec) { return backend_spec = spec, *this; }
    ModelConfig& set_params_backend_spec(std::string_view spec) { return params_backend_spec = spec, *this; }
    ModelConfig& set_flash_attention(bool on) { return sd.flashAttention = on, *this; }
    ModelConfig& set_stream_layers(bool on) { return sd.streamLayers = on, *this; }
    ModelConfig& set_eager_load(bool on) { return sd.eagerLoad = on, *this; }
    ModelConfig& set_mmap(bool on) { return sd.enableMmap = on, *this; }
    ModelConfig& set_vae_tiling(const SDVaeTilingParameters& tiling) { return sd.vaeTiling = tiling, *this; }
};

struct RuntimeConfig {
    std::string negative_prompt;
    SDRuntimeParameters sd;
    RushlightRuntimeParameters extras;

    RuntimeConfig& set_steps(int steps) { return sd.steps = steps, *this; }
    RuntimeConfig& set_cfg_scale(float scale) { return sd.cfgScale = scale, *this; }
    RuntimeConfig& set_seed(int64_t seed) { return sd.seed = seed, *this; }
    RuntimeConfig& set_strength(float strength) { return sd.strength = strength, *this; }
    RuntimeConfig& set_clip_skip(int layer) { return sd.clipSkip = layer, *this; }
    RuntimeConfig& set_sample_method(SDSampleMethod method) { return sd.sampleMethod = method, *this; }
    RuntimeConfig& set_scheduler(SDScheduler scheduler) { return sd.scheduler = scheduler, *this; }
    RuntimeConfig& set_batch_count(int count) { return sd.batchCount = count, *this; }
    RuntimeConfig& set_negative_prompt(std::string_view prompt) { return negative_prompt = prompt, *this; }
    RuntimeConfig& set_literal_prompts(bool on) { return extras.literalPrompts = on, *this; }
};

// An execution context with all that it points to. It points into itself, so keep it on the heap.
struct AsyncContext {
    AsyncContext() = default;
    AsyncContext(const AsyncContext&) = delete;
    AsyncContext& operator=(const AsyncContext&) = delete;

    // `picture` is empty for a picture from text alone.
    void fill(InferenceInstance* instance, Image picture, std::string_view text, const RuntimeConfig& config) {
        prompt = text, negative_prompt = config.negative_prompt, input = std::move(picture);
        buffers[0] = {prompt.size() + 1, prompt.c_str()};
        buffers[1] = {negative_prompt.size() + 1, negative_prompt.c_str()};
        buffers[2] = {input.data.size(), input.data.data()};
        texts[0].utf8Text = buffers[0], texts[1].utf8Text = buffers[1];
        image.bytes = buffers[2], image.w = input.width, image.h = input.height, image.c = input.channels;
        slots = {{kSDDataSlotPrompt, texts[0]}, {kSDDataSlotNegativePrompt, texts[1]}, {kSDDataSlotInputImage, image}};
        inputs = {slots.size(), slots.data()};
        runtime = config.sd, extras = config.extras;
        runtime.chain(extras);
        exec_ctx.instance = instance, exec_ctx.inputs = &inputs, exec_ctx.runtimeParameters = runtime;
    }

    // Copies the pictures of the delivery that is being made.
    void collect() {
        auto copy = [&](const char* key, Image& to) {
            const InferenceDataImage* found{};
            if (!exec_ctx.outputs || !exec_ctx.outputs->findAndValidateSlot(key, &found)) return;
            auto* bytes = static_cast<const uint8_t*>(castTo<CpuData>(found->bytes)->buffer);
            to = {{bytes, bytes + size_t(found->w) * found->h * found->c}, found->w, found->h, found->c};
        };
        if (!output.data.empty()) return copy(kSDDataSlotOutputImage, output.rest.emplace_back());
        copy(kSDDataSlotOutputImage, output);
        copy(kSDDataSlotOutputRoughnessImage, output.roughness);
        copy(kSDDataSlotOutputMetallicImage, output.metallic);
    }

    std::string prompt, negative_prompt;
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
};

// An instance and its plugin's interfaces, which live while an Instance or an AsyncOperation does.
struct Handles {
    ~Handles() {
        if (instance) plugin->destroyInstance(instance);
        if (polled) unload(id, polled);
        if (plugin) unload(id, plugin);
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
        handles_ = std::move(other.handles_), context_ = std::move(other.context_), state_ = other.state_;
        return *this;
    }
    ~AsyncOperation() { cancel(); }

    // Call it once a frame. It gives the result once.
    std::optional<Output> try_get_result() {
        if (!context_ || is_complete() || !take() || state_ != kInferenceExecutionStateDone) return std::nullopt;
        return std::move(context_->output);
    }
    // Whether try_get_result has seen the job end, well or not.
    bool is_complete() const { return state_ != kInferenceExecutionStateDataPending; }
    bool is_failed() const { return is_complete() && state_ != kInferenceExecutionStateDone; }

    void cancel() {
        if (!context_ || is_complete()) return;
        handles_->instance->cancelAsyncEvaluation(&context_->exec_ctx);
        take();
        state_ = kInferenceExecutionStateCancel;
    }

private:
    bool take() {
        InferenceExecutionState state{};
        if (NVIGI_FAILED(handles_->polled->getResults(&context_->exec_ctx, false, &state))) return false;
        context_->collect();
        handles_->polled->releaseResults(&context_->exec_ctx, state_ = state);
        return true;
    }

    std::shared_ptr<Handles> handles_;
    std::unique_ptr<AsyncContext> context_;
    InferenceExecutionState state_ = kInferenceExecutionStateDataPending;
};

class Instance {
public:
    // A config without a device is left out. Call nvigiInit first.
    static Expected<std::unique_ptr<Instance>> create(ModelConfig config, D3D12Config d3d12, VulkanConfig vulkan,
                                                      PFun_nvigiLoadInterface* load, PFun_nvigiUnloadInterface* unload,
                                                      Backend backend = Backend::eCUDA) {
        namespace ggml = nvigi::plugin::sd::ggml;
        const PluginID ids[] = {ggml::cpu::kId, ggml::cuda::kId, ggml::d3d12::kId, ggml::vulkan::kId};
        auto handles = std::make_shared<Handles>();
        handles->id = ids[int(backend)], handles->unload = unload;
        Result result = nvigiGetInterfaceDynamic(handles->id, &handles->plugin, load);
        if (result == kResultOk) result = nvigiGetInterfaceDynamic(handles->id, &handles->polled, load);
        if (NVIGI_FAILED(result)) return Error(result, "nvigiLoadInterface");

        auto text = [](const std::string& held) { return held.empty() ? nullptr : held.c_str(); };
        config.common.modelGUID = text(config.guid), config.common.utf8PathToModels = text(config.model_path);
        config.sd.maxVRAM = text(config.max_vram), config.sd.backend = text(config.backend_spec);
        config.sd.paramsBackend = text(config.params_backend_spec);
        config.sd.chain(config.common);
        if (d3d12.device) config.sd.chain(d3d12);
        if (vulkan.device) config.sd.chain(vulkan);
        result = handles->plugin->createInstance(config.sd, &handles->instance);
        if (NVIGI_FAILED(result)) return Error(result, "createInstance");
        return std::unique_ptr<Instance>(new Instance(std::move(handles)));
    }

    Expected<Output> generate(std::string_view prompt, const RuntimeConfig& config = {}) {
        return generate(Image{}, prompt, config);
    }

    Expected<Output> generate(const Image& input, std::string_view prompt, const RuntimeConfig& config = {}) {
        AsyncContext context;
        context.fill(handles_->instance, input, prompt, config);
        context.exec_ctx.callbackUserData = &context;
        context.exec_ctx.callback = [](const InferenceExecutionContext*, InferenceExecutionState state, void* own) {
            static_cast<AsyncContext*>(own)->collect();
            return state;
        };
        if (NVIGI_FAILED(result, handles_->instance->evaluate(&context.exec_ctx))) return Error(result, "evaluate");
        return std::move(context.output);
    }

    Expected<AsyncOperation> generate_async(std::string_view prompt, const RuntimeConfig& config = {}) {
        return generate_async(Image{}, prompt, config);
    }

    Expected<AsyncOperation> generate_async(const Image& input, std::string_view prompt, const RuntimeConfig& config = {}) {
        auto context = std::make_unique<AsyncContext>();
        context->fill(handles_->instance, input, prompt, config);
        if (NVIGI_FAILED(result, handles_->instance->evaluateAsync(&context->exec_ctx)))
            return Error(result, "evaluateAsync");
        return AsyncOperation(handles_, std::move(context));
    }

private:
    explicit Instance(std::shared_ptr<Handles> handles) : handles_(std::move(handles)) {}
    std::shared_ptr<Handles> handles_;
};

}  // namespace nvigi::sd
