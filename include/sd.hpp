// Every C++ name in NVIDIA's Stable Diffusion guide, and all that rushlight adds. It needs C++17,
// and docs/bindings.md is the guide.
//
// nvigi.hpp and nvigi_sd.h have the structs and helpers; this file and the folder `sd` add a
// wrapper that owns interfaces, slots and polling. One Instance, and its operations, belong to one
// thread at a time. Separate instances may be used at the same time, but creating, planning and
// destroying one call the core, which is not thread safe.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "nvigi.hpp"
#include "nvigi_sd.h"
#include "sd/operation.hpp"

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

class Instance {
public:
    // A config without a device is left out. Call nvigiInit first.
    static Expected<std::unique_ptr<Instance>> create(ModelConfig config, D3D12Config d3d12,
                                                      VulkanConfig vulkan,
                                                      PFun_nvigiLoadInterface* load,
                                                      PFun_nvigiUnloadInterface* unload,
                                                      Backend backend = Backend::eCUDA) {
        auto handles = std::make_shared<Handles>();
        if (NVIGI_FAILED(result, handles->open(plugin_id(backend), load, unload))) {
            return load_error(result, load, unload);
        }
        if (!handles->rushlight && (config.frame_budget || config.on_progress)) {
            return needs_rushlight("createInstance");
        }

        chain_model(config);
        if (d3d12.device) {
            config.sd.chain(d3d12);
        }
        if (vulkan.device) {
            config.sd.chain(vulkan);
        }
        if (config.frame_budget) {
            config.sd.chain(*config.frame_budget);
        }
        RushlightLoadParameters loading;
        if (config.on_progress) {
            loading.progressCallback = sd_detail::report_progress;
            loading.progressUserData = &config.on_progress;
            config.sd.chain(loading);
        }
        if (NVIGI_FAILED(result, handles->plugin->createInstance(config.sd, &handles->instance))) {
            return handles->last_error(result, "createInstance");
        }
        return std::unique_ptr<Instance>(new Instance(std::move(handles)));
    }

    // Plans an instance without loading it. If nothing fits, the plan is what comes closest.
    static Expected<NvigiRushlightFit> fit(ModelConfig config, const FitConfig& query,
                                           PFun_nvigiLoadInterface* load,
                                           PFun_nvigiUnloadInterface* unload,
                                           Backend backend = Backend::eCUDA) {
        // The CPU's plugin can be loaded on any machine, and plans for the others too.
        Handles handles;
        if (NVIGI_FAILED(result, handles.open(plugin_id(Backend::eCPU), load, unload))) {
            return handles.last_error(result, "nvigiLoadInterface");
        }
        if (!handles.rushlight) {
            return needs_rushlight("rushlightFit");
        }

        chain_model(config);
        RushlightVideoParameters video;
        if (query.video_frames) {
            video.frames = *query.video_frames;
            config.sd.chain(video);
        }
        NvigiRushlightFit plan{};
        plan.base = NVIGI_BASE(RushlightFit);
        plan.mode = query.mode;
        plan.cfgScale = query.cfg_scale;
        plan.devices = sd_detail::c_str_or_null(query.devices);
        Result result = handles.rushlight->fit(plugin_id(backend), config.sd, &plan);
        plan.devices = nullptr;
        if (NVIGI_FAILED(result) && plan.numDevices == 0) {
            return handles.last_error(result, "rushlightFit");
        }
        return plan;
    }

    Expected<Output> generate(std::string_view prompt, const RuntimeConfig& config = {}) {
        return generate(Image{}, prompt, config);
    }

    Expected<Output> generate(const Image& input, std::string_view prompt,
                              const RuntimeConfig& config = {}) {
        if (auto error = refusal("evaluate", config)) {
            return *error;
        }
        BlockingJob job{*handles_, {}};
        InferenceExecutionContext& context = job.context.exec_ctx;
        job.context.fill(handles_->instance, input, prompt, config);
        context.callback = BlockingJob::collect;
        context.callbackUserData = &job;
        if (NVIGI_FAILED(result, handles_->instance->evaluate(&context))) {
            return handles_->last_error(result, "evaluate");
        }
        return std::move(job.context.output);
    }

    Expected<AsyncOperation> generate_async(std::string_view prompt,
                                            const RuntimeConfig& config = {}) {
        return generate_async(Image{}, prompt, config);
    }

    Expected<AsyncOperation> generate_async(const Image& input, std::string_view prompt,
                                            const RuntimeConfig& config = {}) {
        if (auto error = refusal("evaluateAsync", config)) {
            return *error;
        }
        auto context = std::make_unique<AsyncContext>();
        context->fill(handles_->instance, input, prompt, config);
        if (NVIGI_FAILED(result, handles_->instance->evaluateAsync(&context->exec_ctx))) {
            return handles_->last_error(result, "evaluateAsync");
        }
        return AsyncOperation(handles_, std::move(context));
    }

    // Replaces the memory budget without waiting. A running job keeps to it from its next step.
    [[nodiscard]] std::optional<Error> set_max_vram(const std::string& spec) {
        const NvigiIRushlight* rushlight = handles_->rushlight;
        if (!rushlight) {
            return needs_rushlight("rushlightSetMaxVRAM");
        }
        if (NVIGI_FAILED(result, rushlight->setMaxVRAM(handles_->c_instance(), spec.c_str()))) {
            return handles_->last_error(result, "rushlightSetMaxVRAM");
        }
        return std::nullopt;
    }

private:
    struct BlockingJob {
        static InferenceExecutionState collect(const InferenceExecutionContext*,
                                               InferenceExecutionState state, void* user_data) {
            auto& job = *static_cast<BlockingJob*>(user_data);
            job.handles.record_seeds(job.context);
            job.context.collect();
            return state;
        }

        const Handles& handles;
        AsyncContext context;
    };

    explicit Instance(std::shared_ptr<Handles> handles) : handles_(std::move(handles)) {}

    static PluginID plugin_id(Backend backend) {
        namespace ggml = nvigi::plugin::sd::ggml;
        // In the order of Backend.
        const PluginID ids[] = {ggml::cpu::kId, ggml::cuda::kId, ggml::d3d12::kId,
                                ggml::vulkan::kId};
        return ids[int(backend)];
    }

    static void chain_model(ModelConfig& config) {
        config.common.modelGUID = sd_detail::c_str_or_null(config.guid);
        config.common.utf8PathToModels = sd_detail::c_str_or_null(config.model_path);
        config.sd.maxVRAM = sd_detail::c_str_or_null(config.max_vram);
        config.sd.backend = sd_detail::c_str_or_null(config.backend_spec);
        config.sd.paramsBackend = sd_detail::c_str_or_null(config.params_backend_spec);
        config.sd.chain(config.common);
    }

    // A plugin that did not load cannot say why, so the CPU's is asked.
    static Error load_error(Result code, PFun_nvigiLoadInterface* load,
                            PFun_nvigiUnloadInterface* unload) {
        Handles cpu;
        cpu.open(plugin_id(Backend::eCPU), load, unload);
        return cpu.last_error(code, "nvigiLoadInterface");
    }

    static Error needs_rushlight(const std::string& call) {
        return Error(kResultNoImplementation, call,
                     "it was given something that only rushlight's plugin can do");
    }

    // Whether NVIDIA's plugin would ignore any of it.
    static bool uses_extensions(const RuntimeConfig& config) {
        const RushlightRuntimeParameters& extras = config.extras;
        const RushlightMargins& margins = extras.outpaint;
        bool outpaints = margins.left || margins.top || margins.right || margins.bottom;
        bool has_mask = extras.mask || !config.mask.data.empty();
        bool has_mask_options = extras.maskBlur != 0 || extras.invertMask || extras.onlyMasked;
        bool has_control = extras.controlImage || !config.control_image.data.empty();
        bool has_loras = extras.numLoras > 0 || !config.loras.empty();
        bool reports = extras.previews || extras.progressCallback || config.on_progress;
        bool is_paced = config.frame_budget.ticked || config.frame_budget.sliceMicroseconds > 0;
        return outpaints || has_mask || has_mask_options || has_control || has_loras || reports ||
               is_paced || config.material || config.video || extras.literalPrompts ||
               extras.circularX || extras.circularY || extras.variationStrength != 0 || extras.fast;
    }

    std::optional<Error> refusal(const std::string& call, const RuntimeConfig& config) const {
        if (handles_->has_operation) {
            return Error(kResultNotReady, call,
                         "an earlier operation is not complete: poll it or cancel it");
        }
        if (!handles_->rushlight && uses_extensions(config)) {
            return needs_rushlight(call);
        }
        return std::nullopt;
    }

    std::shared_ptr<Handles> handles_;
};

}  // namespace nvigi::sd
