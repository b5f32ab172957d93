// Calls each C++ name that NVIDIA's guides use, through sd.hpp.
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "sd.hpp"

#define CHECK(claim) if (!(claim)) std::fprintf(stderr, "line %d: %s\n", __LINE__, #claim), std::exit(1)

namespace ggml = nvigi::plugin::sd::ggml;
const char* GUID = "{00000000-0000-0000-0000-00000000000A}";

void describe(const nvigi::PluginAndSystemInformation* system) {
    CHECK(!NVIGI_FAILED(nvigi::getPluginStatus(system, ggml::cpu::kId)));
    CHECK(nvigi::getPluginStatus(system, nvigi::PluginID{}) == nvigi::kResultItemNotFound);
    nvigi::Version os{9, 9, 9}, driver{};
    nvigi::VendorId vendor{};
    uint32_t architecture = 1;
    nvigi::getPluginRequiredOSVersion(system, ggml::d3d12::kId, os);
    nvigi::getPluginRequiredAdapterDriverVersion(system, ggml::cuda::kId, driver);
    nvigi::getPluginRequiredAdapterVendor(system, ggml::cuda::kId, vendor);
    nvigi::getPluginRequiredAdapterArchitecture(system, ggml::vulkan::kId, architecture);
    CHECK(os.major == 0 && driver.major == 550 && vendor == nvigi::VendorId::eNVDA && architecture == 0);
    CHECK(nvigi::isPluginExportingInterface(system, ggml::cpu::kId, nvigi::IStableDiffusion::s_type) == nvigi::kResultOk);
    CHECK(nvigi::isPluginExportingInterface(system, ggml::cpu::kId, nvigi::CpuData::s_type) == nvigi::kResultMissingInterface);
}

std::vector<uint8_t> with_the_structs() {
    nvigi::IStableDiffusion* plugin{};
    nvigi::IPolledInferenceInterface* polled{};
    if (NVIGI_FAILED(result, nvigiGetInterface(ggml::cpu::kId, &plugin))) std::exit(result >> 24);
    CHECK(nvigiGetInterfaceDynamic(ggml::cpu::kId, &polled, nvigiLoadInterface) == nvigi::kResultOk);
    CHECK(!isOlderStruct(plugin) && plugin->getVersion() == 1);

    nvigi::CommonCreationParameters common{};
    nvigi::SDCreationParameters creation{};
    nvigi::D3D12Parameters d3d12{};
    nvigi::VulkanParameters vulkan{};
    nvigi::CudaParameters cuda{};
    common.utf8PathToModels = "models", common.modelGUID = GUID, creation.width = creation.height = 64;
    d3d12.flags = nvigi::D3D12ParametersFlags::eDisableReBAR, cuda.base.version = 1;
    CHECK(!creation.chain(common) && !common.chain(d3d12) && !creation.chain(&vulkan) && !creation.chain(cuda));
    CHECK(NVIGI_FAILED(d3d12.chain(creation)) && NVIGI_FAILED(creation.chain(common)));
    CHECK(findStruct<nvigi::D3D12Parameters>(creation) == &d3d12 && !nvigi::findStruct<nvigi::CpuData>(creation));
    CHECK(isOlderStruct(&cuda));

    nvigi::CommonCapabilitiesAndRequirements* caps{};
    CHECK(getCapsAndRequirements(plugin, creation, &caps) == nvigi::kResultOk && caps->numSupportedModels == 1);
    const nvigi::ModelFlags flags = caps->modelFlags[0];
    CHECK(flags == (nvigi::kSDModelFlagSupportsTextToImage | nvigi::kSDModelFlagSupportsImageToImage));
    CHECK(caps->supportedBackends == nvigi::InferenceBackendLocations::eCPU);
    nvigi::InferenceInstance* instance{};
    CHECK(plugin->createInstance(creation, &instance) == nvigi::kResultOk && instance->getFeatureId(instance->data) == ggml::cpu::kId);

    auto job = std::make_shared<nvigi::sd::AsyncContext>();
    std::string prompt = "red brick wall";
    nvigi::CpuData bytes(prompt.size() + 1, prompt.c_str());
    nvigi::InferenceDataText text(bytes);
    nvigi::InferenceDataImage none{};
    std::vector<nvigi::InferenceDataSlot> slots = {{nvigi::kSDDataSlotPrompt, text}};
    slots.insert(slots.begin(), {nvigi::kSDDataSlotInputImage, none});
    job->inputs = nvigi::InferenceDataSlotArray{slots.size(), slots.data()};
    job->runtime.seed = 1, job->runtime.sampleMethod = nvigi::SDSampleMethod::eEulerA;
    job->runtime.scheduler = nvigi::SDScheduler::eDiscrete;
    job->exec_ctx.instance = instance, job->exec_ctx.inputs = &job->inputs, job->exec_ctx.runtimeParameters = job->runtime;
    nvigi::InferenceExecutionState state = nvigi::kInferenceExecutionStateInvalid;
    CHECK(!instance->evaluateAsync(&job->exec_ctx) && !polled->getResults(&job->exec_ctx, true, &state));
    const nvigi::InferenceDataImage* image{};
    CHECK(job->exec_ctx.outputs->findAndValidateSlot(nvigi::kSDDataSlotOutputImage, &image));
    auto* pixels = static_cast<const uint8_t*>(nvigi::castTo<nvigi::CpuData>(image->bytes)->buffer);
    std::vector<uint8_t> picture(pixels, pixels + image->w * image->h * image->c);
    CHECK(!polled->releaseResults(&job->exec_ctx, state) && !plugin->destroyInstance(instance));
    CHECK(!nvigiUnloadInterface(ggml::cpu::kId, plugin) && !nvigiUnloadInterface(ggml::cpu::kId, polled));
    return picture;
}

void with_the_wrapper(const std::vector<uint8_t>& expected) {
    using namespace nvigi::sd;
    ModelConfig config{};
    config.model_path = "models";
    config.set_resolution(64, 64).set_threads(2).set_vram(4096).set_flash_attention(true);
    config.set_params_backend_spec("*=cpu").set_stream_layers(true).set_vae_tiling(nvigi::SDVaeTilingParameters{});
    auto create = [&] { return Instance::create(config, D3D12Config{}, VulkanConfig{}, nvigiLoadInterface, nvigiUnloadInterface, Backend::eCPU); };
    CHECK(create().error().code() == nvigi::kResultInvalidParameter && !create().error().what().empty());
    config.guid = GUID;
    auto created = create();
    CHECK(created);
    auto instance = std::move(created.value());

    RuntimeConfig runtime{};
    runtime.set_steps(4).set_cfg_scale(1.0f).set_seed(1);
    runtime.set_sample_method(nvigi::SDSampleMethod::eEulerA).set_scheduler(nvigi::SDScheduler::eDiscrete);
    Image input = instance->generate("red brick wall", runtime).value();
    CHECK(input.data == expected && instance->generate(input, "lava", RuntimeConfig().set_strength(0))->data == expected);
    auto operation = instance->generate_async("red brick wall", runtime.set_batch_count(2)).value();
    std::optional<Output> output;
    while (!operation.is_complete()) output = operation.try_get_result(), std::this_thread::sleep_for(std::chrono::milliseconds(1));
    CHECK(!operation.is_failed() && output->data == expected && output->rest.size() == 1);
    operation = instance->generate_async("lava", runtime.set_steps(1000)).value();
    CHECK(instance->generate("lava").error().code() == nvigi::kResultNotReady);
    operation.cancel();
    CHECK(operation.is_failed() && instance->generate("lava"));
}

int main() {
    nvigi::Preferences preferences{};
    preferences.logLevel = nvigi::LogLevel::eVerbose;
    preferences.logMessageCallback = [](nvigi::LogType, const char* line) { std::fputs(line, stderr); };
    nvigi::PluginAndSystemInformation* system{};
    CHECK(nvigiInit(preferences, &system, nvigi::kSDKVersion) == nvigi::kResultOk);
    describe(system);
    with_the_wrapper(with_the_structs());
    CHECK(nvigiShutdown() == nvigi::kResultOk);
}
