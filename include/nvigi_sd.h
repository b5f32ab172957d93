// The Stable Diffusion plugin in C++17. rushlight.h says what each field means.
//
// A host that is built on NVIDIA's SDK includes nvigi.h and nvigi_ai.h first, and then this file in
// place of NVIDIA's nvigi_sd.h. For any other host it brings in nvigi.hpp.
#pragma once

#ifdef NVIGI_VALIDATE_STRUCT
#include "rushlight.h"
#define NVIGI_TYPED(name) NVIGI_UID((UID NVIGI_TYPE_##name), NVIGI_VERSION_##name)
#else
#include "nvigi.hpp"
#endif

namespace nvigi {

constexpr ModelFlags kSDModelFlagSupportsTextToImage = NvigiSDModelFlagSupportsTextToImage;
constexpr ModelFlags kSDModelFlagSupportsImageToImage = NvigiSDModelFlagSupportsImageToImage;
constexpr ModelFlags kSDModelFlagSupportsMaterialMaps = NvigiSDModelFlagSupportsMaterialMaps;
constexpr ModelFlags kSDModelFlagUsesReferenceImageEditing =
    NvigiSDModelFlagUsesReferenceImageEditing;

constexpr const char* kSDDataSlotPrompt = NVIGI_SD_SLOT_PROMPT;
constexpr const char* kSDDataSlotNegativePrompt = NVIGI_SD_SLOT_NEGATIVE_PROMPT;
constexpr const char* kSDDataSlotInputImage = NVIGI_SD_SLOT_INPUT_IMAGE;
constexpr const char* kSDDataSlotOutputImage = NVIGI_SD_SLOT_OUTPUT_IMAGE;
constexpr const char* kSDDataSlotOutputRoughnessImage = NVIGI_SD_SLOT_OUTPUT_ROUGHNESS_IMAGE;
constexpr const char* kSDDataSlotOutputMetallicImage = NVIGI_SD_SLOT_OUTPUT_METALLIC_IMAGE;

namespace plugin::sd::ggml::cpu {
constexpr PluginID kId = NVIGI_PLUGIN_SD_GGML_CPU;
}
namespace plugin::sd::ggml::cuda {
constexpr PluginID kId = NVIGI_PLUGIN_SD_GGML_CUDA;
}
namespace plugin::sd::ggml::vulkan {
constexpr PluginID kId = NVIGI_PLUGIN_SD_GGML_VULKAN;
}
namespace plugin::sd::ggml::d3d12 {
constexpr PluginID kId = NVIGI_PLUGIN_SD_GGML_D3D12;
}

using IStableDiffusion = InferenceInterface;

enum class SDSampleMethod : int32_t {
    eDefault = -1,
    eEuler,
    eEulerA,
    eHeun,
    eDPM2,
    eDPMPP2S_A,
    eDPMPP2M,
    eDPMPP2Mv2,
    eIPNDM,
    eIPNDM_V,
    eLCM,
    eDDIM_Trailing,
    eTCD,
    eRESMultistep,
    eRES2S,
    eERSDE,
    eEulerCFGPP,
    eEulerACFGPP,
    eEulerGE
};
enum class SDScheduler : int32_t {
    eDefault = -1,
    eDiscrete,
    eKarras,
    eExponential,
    eAYS,
    eGITS,
    eSGMUniform,
    eSimple,
    eSmoothstep,
    eKLOptimal,
    eLCM,
    eBongTangent,
    eLTX2,
    eLogitNormal,
    eFlux2,
    eFlux,
    eBeta
};

struct SDVaeTilingParameters {
    bool enabled{};
    bool temporalTiling{};
    int32_t tileSizeX = 16;
    int32_t tileSizeY = 16;
    float targetOverlap = 0.5f;
    float relativeSizeX{};
    float relativeSizeY{};
    const char* extraTilingArgs{};
};

struct SDCreationParameters {
    NVIGI_TYPED(SDCreationParameters)
    int32_t width = 512;
    int32_t height = 512;
    int32_t nThreads = 1;
    bool flashAttention = true;
    const char* maxVRAM{};
    const char* backend{};
    const char* paramsBackend{};
    bool streamLayers{};
    bool eagerLoad{};
    bool enableMmap = true;
    SDVaeTilingParameters vaeTiling;
};

struct SDRuntimeParameters {
    NVIGI_TYPED(SDRuntimeParameters)
    float strength = 0.6f;
    int32_t steps = 4;
    float cfgScale = 1.0f;
    int64_t seed = -1;
    int32_t clipSkip = 1;
    SDSampleMethod sampleMethod = SDSampleMethod::eDefault;
    SDScheduler scheduler = SDScheduler::eDefault;
    int32_t batchCount = 1;
};

struct RushlightRuntimeParameters {
    NVIGI_TYPED(RushlightRuntimeParameters)
    bool literalPrompts{};
    bool previews{};
    decltype(NvigiRushlightRuntimeParameters::progressCallback) progressCallback{};
    void* progressUserData{};
    const RushlightLora* loras{};
    size_t numLoras{};
    const InferenceDataImage* mask{};
    const InferenceDataImage* controlImage{};
    float controlStrength = 0.9f;
    bool circularX{};
    bool circularY{};
    int64_t variationSeed = -1;
    float variationStrength{};
    float maskBlur{};
    bool invertMask{};
    bool onlyMasked{};
    uint32_t maskPadding{};
    RushlightMargins outpaint{};
    bool fast{};
};

struct RushlightLoadParameters {
    NVIGI_TYPED(RushlightLoadParameters)
    decltype(NvigiRushlightLoadParameters::progressCallback) progressCallback{};
    void* progressUserData{};
};

struct RushlightFrameParameters {
    NVIGI_TYPED(RushlightFrameParameters)
    bool ticked{};
    uint32_t sliceMicroseconds{};
    uint32_t frameMicroseconds{};
};

struct RushlightQueueParameters {
    NVIGI_TYPED(RushlightQueueParameters)
    int32_t queueFamily = -1;
    decltype(NvigiRushlightQueueParameters::lockQueue) lockQueue{};
    void* lockQueueUserData{};
};

struct RushlightTextureParameters {
    NVIGI_TYPED(RushlightTextureParameters)
    const char* utf8OutputFolder{};
    uint32_t size{};
    uint32_t preset{};
    uint32_t format{};
    bool circularX = true;
    bool circularY = true;
    const char* utf8Name{};
    uint32_t packing{};
};

struct RushlightVideoParameters {
    NVIGI_TYPED(RushlightVideoParameters)
    uint32_t frames{};
    uint32_t fps{};
    bool looping{};
    const InferenceDataImage* endImage{};
    decltype(NvigiRushlightVideoParameters::frameCallback) frameCallback{};
    void* frameUserData{};
};

}  // namespace nvigi
