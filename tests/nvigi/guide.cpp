// Calls each C++ name that NVIDIA's guides use, through sd.hpp.
#include <chrono>
#include <thread>

#include "check.hpp"
#include "sd.hpp"

namespace ggml = nvigi::plugin::sd::ggml;
using Pixels = std::vector<uint8_t>;

const char* GUID = "{00000000-0000-0000-0000-00000000000A}";

void check_system_queries(const nvigi::PluginAndSystemInformation* system) {
    CHECK(!NVIGI_FAILED(nvigi::getPluginStatus(system, ggml::cpu::kId)));
    CHECK(nvigi::getPluginStatus(system, nvigi::PluginID{}) == nvigi::kResultItemNotFound);

    nvigi::Version os{9, 9, 9};
    nvigi::getPluginRequiredOSVersion(system, ggml::d3d12::kId, os);
    CHECK(os.major == 0);
    nvigi::Version driver{};
    nvigi::getPluginRequiredAdapterDriverVersion(system, ggml::cuda::kId, driver);
    CHECK(driver.major == 550);
    nvigi::VendorId vendor{};
    nvigi::getPluginRequiredAdapterVendor(system, ggml::cuda::kId, vendor);
    CHECK(vendor == nvigi::VendorId::eNVDA);
    uint32_t architecture = 1;
    nvigi::getPluginRequiredAdapterArchitecture(system, ggml::vulkan::kId, architecture);
    CHECK(architecture == 0);

    CHECK(nvigi::isPluginExportingInterface(system, ggml::cpu::kId,
                                            nvigi::IStableDiffusion::s_type) == nvigi::kResultOk);
    CHECK(nvigi::isPluginExportingInterface(system, ggml::cpu::kId, nvigi::CpuData::s_type) ==
          nvigi::kResultMissingInterface);
}

nvigi::InferenceInstance* create_with_structs(nvigi::IStableDiffusion* plugin) {
    nvigi::CommonCreationParameters common{};
    common.utf8PathToModels = "models";
    common.modelGUID = GUID;
    nvigi::SDCreationParameters creation{};
    creation.width = 64;
    creation.height = 64;
    nvigi::D3D12Parameters d3d12{};
    d3d12.flags = nvigi::D3D12ParametersFlags::eDisableReBAR;
    nvigi::VulkanParameters vulkan{};
    nvigi::CudaParameters cuda{};
    cuda.base.version = 1;
    CHECK(isOlderStruct(&cuda));

    CHECK_OK(creation.chain(common));
    CHECK_OK(common.chain(d3d12));
    CHECK_OK(creation.chain(&vulkan));
    CHECK_OK(creation.chain(cuda));
    // Each of these would make a cycle.
    CHECK(NVIGI_FAILED(d3d12.chain(creation)));
    CHECK(NVIGI_FAILED(creation.chain(common)));
    CHECK(findStruct<nvigi::D3D12Parameters>(creation) == &d3d12);
    CHECK(!nvigi::findStruct<nvigi::CpuData>(creation));

    nvigi::CommonCapabilitiesAndRequirements* caps{};
    CHECK_OK(getCapsAndRequirements(plugin, creation, &caps));
    CHECK(caps->numSupportedModels == 1);
    const nvigi::ModelFlags flags = caps->modelFlags[0];
    CHECK(flags ==
          (nvigi::kSDModelFlagSupportsTextToImage | nvigi::kSDModelFlagSupportsImageToImage));
    CHECK(caps->supportedBackends == nvigi::InferenceBackendLocations::eCPU);

    nvigi::InferenceInstance* instance{};
    CHECK_OK(plugin->createInstance(creation, &instance));
    CHECK(instance->getFeatureId(instance->data) == ggml::cpu::kId);
    return instance;
}

Pixels evaluate_with_structs(nvigi::InferenceInstance* instance,
                             nvigi::IPolledInferenceInterface* polled) {
    std::string prompt = "red brick wall";
    nvigi::CpuData bytes(prompt.size() + 1, prompt.c_str());
    nvigi::InferenceDataText text(bytes);
    nvigi::InferenceDataImage empty_image{};
    std::vector<nvigi::InferenceDataSlot> slots = {{nvigi::kSDDataSlotPrompt, text}};
    slots.insert(slots.begin(), {nvigi::kSDDataSlotInputImage, empty_image});

    auto job = std::make_shared<nvigi::sd::AsyncContext>();
    job->inputs = nvigi::InferenceDataSlotArray{slots.size(), slots.data()};
    job->runtime.seed = 1;
    job->runtime.sampleMethod = nvigi::SDSampleMethod::eEulerA;
    job->runtime.scheduler = nvigi::SDScheduler::eDiscrete;
    job->exec_ctx.instance = instance;
    job->exec_ctx.inputs = &job->inputs;
    job->exec_ctx.runtimeParameters = job->runtime;

    nvigi::InferenceExecutionState state = nvigi::kInferenceExecutionStateInvalid;
    CHECK_OK(instance->evaluateAsync(&job->exec_ctx));
    CHECK_OK(polled->getResults(&job->exec_ctx, true, &state));
    const nvigi::InferenceDataImage* image{};
    CHECK(job->exec_ctx.outputs->findAndValidateSlot(nvigi::kSDDataSlotOutputImage, &image));
    auto* start = static_cast<const uint8_t*>(nvigi::castTo<nvigi::CpuData>(image->bytes)->buffer);
    Pixels pixels(start, start + image->w * image->h * image->c);
    CHECK_OK(polled->releaseResults(&job->exec_ctx, state));
    return pixels;
}

Pixels generate_with_structs() {
    nvigi::IStableDiffusion* plugin{};
    nvigi::IPolledInferenceInterface* polled{};
    if (NVIGI_FAILED(result, nvigiGetInterface(ggml::cpu::kId, &plugin))) {
        std::exit(result >> 24);
    }
    CHECK_OK(nvigiGetInterfaceDynamic(ggml::cpu::kId, &polled, nvigiLoadInterface));
    CHECK(!isOlderStruct(plugin));
    CHECK(plugin->getVersion() == 1);

    auto* instance = create_with_structs(plugin);
    Pixels pixels = evaluate_with_structs(instance, polled);
    CHECK(pixels.size() == 64 * 64 * 3);
    CHECK_OK(plugin->destroyInstance(instance));
    CHECK_OK(nvigiUnloadInterface(ggml::cpu::kId, plugin));
    CHECK_OK(nvigiUnloadInterface(ggml::cpu::kId, polled));
    return pixels;
}

auto create_with_wrapper(const nvigi::sd::ModelConfig& config) {
    using namespace nvigi::sd;
    return Instance::create(config, D3D12Config{}, VulkanConfig{}, nvigiLoadInterface,
                            nvigiUnloadInterface, Backend::eCPU);
}

void check_wrapper(const Pixels& expected) {
    using namespace nvigi::sd;
    ModelConfig config{};
    config.model_path = "models";
    config.set_resolution(64, 64).set_threads(2).set_vram(4096).set_flash_attention(true);
    config.set_params_backend_spec("*=cpu").set_stream_layers(true);
    config.set_vae_tiling(nvigi::SDVaeTilingParameters{});
    auto without_guid = create_with_wrapper(config);
    CHECK(without_guid.error().code() == nvigi::kResultInvalidParameter);
    CHECK(!without_guid.error().what().empty());
    config.guid = GUID;
    auto created = create_with_wrapper(config);
    CHECK(created);
    auto instance = std::move(created.value());

    RuntimeConfig runtime{};
    runtime.set_steps(4).set_cfg_scale(1.0f).set_seed(1);
    runtime.set_sample_method(nvigi::SDSampleMethod::eEulerA);
    runtime.set_scheduler(nvigi::SDScheduler::eDiscrete);
    Image input = instance->generate("red brick wall", runtime).value();
    CHECK(input.data == expected);
    CHECK(instance->generate(input, "lava", RuntimeConfig().set_strength(0))->data == expected);

    auto operation = instance->generate_async("red brick wall", runtime.set_batch_count(2)).value();
    std::optional<Output> output;
    while (!operation.is_complete()) {
        output = operation.try_get_result();
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    CHECK(!operation.is_failed());
    CHECK(output->data == expected);
    CHECK(output->rest.size() == 1);

    operation = instance->generate_async("lava", runtime.set_steps(1000)).value();
    CHECK(instance->generate("lava").error().code() == nvigi::kResultNotReady);
    operation.cancel();
    CHECK(operation.is_failed());
    CHECK(instance->generate("lava"));
}

void print_log(nvigi::LogType, const char* line) {
    std::fputs(line, stderr);
}

int main() {
    nvigi::Preferences preferences{};
    preferences.logLevel = nvigi::LogLevel::eVerbose;
    preferences.logMessageCallback = print_log;
    nvigi::PluginAndSystemInformation* system{};
    CHECK_OK(nvigiInit(preferences, &system, nvigi::kSDKVersion));
    check_system_queries(system);
    check_wrapper(generate_with_structs());
    CHECK_OK(nvigiShutdown());
}
