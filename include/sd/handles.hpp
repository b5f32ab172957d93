// A loaded plugin, which may be rushlight's or NVIDIA's.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "context.hpp"
#include "error.hpp"

namespace nvigi::sd {

// An instance and its plugin's interfaces, which live while an Instance or an AsyncOperation does.
struct Handles {
    Handles() = default;
    Handles(const Handles&) = delete;
    Handles& operator=(const Handles&) = delete;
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

    Result open(PluginID plugin_id, PFun_nvigiLoadInterface* load,
                PFun_nvigiUnloadInterface* unload_interface) {
        id = plugin_id;
        unload = unload_interface;
        if (NVIGI_FAILED(result, nvigiGetInterfaceDynamic(id, &plugin, load))) {
            return result;
        }
        const BaseStructure* next = plugin->base.next;
        if (next && next->type == UID NVIGI_TYPE_IRushlight) {
            rushlight = reinterpret_cast<const NvigiIRushlight*>(next);
        }
        return nvigiGetInterfaceDynamic(id, &polled, load);
    }

    // That of the call which has just failed on this thread.
    Error last_error(Result code, const std::string& call) const {
        bool has_message = rushlight && code != kResultCanceled;
        return Error(code, call, has_message ? rushlight->getLastError() : "");
    }

    const NvigiInferenceInstance* c_instance() const {
        return reinterpret_cast<const NvigiInferenceInstance*>(instance);
    }

    // Of the running job, or else the last. NVIDIA's plugin has none.
    std::optional<NvigiRushlightStatus> status() const {
        NvigiRushlightStatus status{};
        status.base = NVIGI_BASE(RushlightStatus);
        if (!rushlight || NVIGI_FAILED(rushlight->getStatus(c_instance(), &status))) {
            return std::nullopt;
        }
        return status;
    }

    // Notes the seeds in use, if the delivery that is about to be collected is the job's first.
    void record_seeds(AsyncContext& context) const {
        if (!context.output.data.empty()) {
            return;
        }
        auto job = status();
        context.output.seed = job ? job->seed : context.runtime.seed;
        context.output.variation_seed = job ? job->variationSeed : -1;
    }

    PluginID id{};
    PFun_nvigiUnloadInterface* unload{};
    IStableDiffusion* plugin{};
    IPolledInferenceInterface* polled{};
    const NvigiIRushlight* rushlight{};  // Null with NVIDIA's plugin.
    InferenceInstance* instance{};
    bool has_operation = false;  // An AsyncOperation is not complete yet.
    // Those of jobs that would not stop, and may use them until the instance is destroyed.
    std::vector<std::unique_ptr<AsyncContext>> abandoned;
};

}  // namespace nvigi::sd
