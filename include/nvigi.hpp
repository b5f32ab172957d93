// NVIGI's core in C++17, for a host that has none of NVIDIA's headers. Include sd.hpp, which adds
// the Stable Diffusion plugin and its wrapper.
//
// Each struct has the layout of its namesake in rushlight.h, which says what the fields mean, and
// each function pointer's thread safety. Here they start with their defaults. The helpers touch
// only their arguments, so they are thread safe unless they say otherwise.
#pragma once

#include <cstring>

#include "rushlight.h"

// NVIGI_FAILED(call), or NVIGI_FAILED(name, call), which keeps the result for the `if`'s body.
#define NVIGI_FAILED(...) \
    NVIGI_EXPAND(NVIGI_THIRD(__VA_ARGS__, NVIGI_FAILED_2, NVIGI_FAILED_1, )(__VA_ARGS__))
#define NVIGI_FAILED_1(call) ((call) != nvigi::kResultOk)
#define NVIGI_FAILED_2(name, call) nvigi::Result name = (call); name != nvigi::kResultOk
#define NVIGI_THIRD(first, second, third, ...) third
#define NVIGI_EXPAND(text) text

namespace nvigi {

using UID = NvigiUID;
using PluginID = NvigiPluginID;
using Version = NvigiVersion;
using LUID = NvigiLUID;
using BaseStructure = NvigiBaseStructure;
using NVIGIParameter = BaseStructure;
using Result = uint32_t;
using InferenceExecutionState = uint32_t;
using ModelFlags = uint32_t;

constexpr uint64_t kSDKVersion = NVIGI_SDK_VERSION;
constexpr int kMaxNumChainedStructs = 16;

#define NVIGI_RESULT(name) constexpr Result kResult##name = NvigiResult##name;
NVIGI_RESULT(Ok)
NVIGI_RESULT(DriverOutOfDate)
NVIGI_RESULT(OSOutOfDate)
NVIGI_RESULT(NoPluginsFound)
NVIGI_RESULT(InvalidParameter)
NVIGI_RESULT(NoSupportedHardwareFound)
NVIGI_RESULT(MissingInterface)
NVIGI_RESULT(MissingDynamicLibraryDependency)
NVIGI_RESULT(InvalidState)
NVIGI_RESULT(Exception)
NVIGI_RESULT(JSONException)
NVIGI_RESULT(RPCError)
NVIGI_RESULT(InsufficientResources)
NVIGI_RESULT(NotReady)
NVIGI_RESULT(PluginOutOfDate)
NVIGI_RESULT(DuplicatedPluginId)
NVIGI_RESULT(NoImplementation)
NVIGI_RESULT(ItemNotFound)
NVIGI_RESULT(TimedOut)
NVIGI_RESULT(PermissionDenied)
NVIGI_RESULT(AlreadyExists)
NVIGI_RESULT(IOError)
NVIGI_RESULT(NoSpace)
NVIGI_RESULT(ReadOnly)
NVIGI_RESULT(Busy)
NVIGI_RESULT(OutOfRange)
NVIGI_RESULT(WouldBlock)
NVIGI_RESULT(Interrupted)
NVIGI_RESULT(Canceled)
NVIGI_RESULT(ConnectionRefused)
NVIGI_RESULT(NetworkUnreachable)
NVIGI_RESULT(EndOfFile)

constexpr InferenceExecutionState kInferenceExecutionStateInvalid =
    NvigiInferenceExecutionStateInvalid;
constexpr InferenceExecutionState kInferenceExecutionStateDone = NvigiInferenceExecutionStateDone;
constexpr InferenceExecutionState kInferenceExecutionStateCancel =
    NvigiInferenceExecutionStateCancel;
constexpr InferenceExecutionState kInferenceExecutionStateDataPending =
    NvigiInferenceExecutionStateDataPending;
constexpr InferenceExecutionState kInferenceExecutionStateDataPartial =
    NvigiInferenceExecutionStateDataPartial;

constexpr ModelFlags kModelFlagRequiresDownload = NvigiModelFlagRequiresDownload;

namespace plugin::hwi::common {
constexpr PluginID kId = NVIGI_PLUGIN_HWI_COMMON;
}

enum class LogLevel : uint32_t {
    eOff,
    eDefault,
    eVerbose
};
enum class LogType : uint32_t {
    eInfo,
    eWarn,
    eError
};
enum class VendorId : uint32_t {
    eAny,
    eNone,
    eMS = 0x1414,
    eNVDA = 0x10DE,
    eAMD = 0x1002,
    eIntel = 0x8086
};
enum class PreferenceFlags : uint64_t {
    eAllowOTA = 1,
    eDisablePrivilegeDowngrade = 2,
    eDisableCPUTimerResolutionChange = 4
};
enum class SystemFlags : uint64_t {
    eHWSchedulingEnabled = 1,
    eSSE = 2,
    eSSE2 = 4,
    eSSE3 = 8,
    eSSSE3 = 16,
    eSSE4a = 32,
    eSSE41 = 64,
    eSSE42 = 128,
    eAVX = 256,
    eAVX2 = 512,
    eMMX = 1024
};
enum class InferenceBackendLocations : uint32_t {
    eCPU = 1,
    eGPU,
    eCloud = 4
};
enum class InferenceDataAllocator : uint32_t {
    eCPU = 1,
    eCuda,
    eDirectX,
    eVulkan
};
enum class CudaImplementation : uint32_t {
    eTRT,
    eGGML,
    eNative
};
enum class D3D12ParametersFlags : uint64_t {
    eDisableReBAR = 1,
    eComputeQueueSharedWithFrame = 2,
    eEnableComputeAutoTuning = 4
};

#define NVIGI_FLAGS(Flags)                           \
    constexpr Flags operator|(Flags a, Flags b) {    \
        return Flags(uint64_t(a) | uint64_t(b));     \
    }                                                \
    constexpr Flags& operator|=(Flags& a, Flags b) { \
        a = a | b;                                   \
        return a;                                    \
    }                                                \
    constexpr bool operator&(Flags a, Flags b) {     \
        return (uint64_t(a) & uint64_t(b)) != 0;     \
    }
NVIGI_FLAGS(PreferenceFlags)
NVIGI_FLAGS(SystemFlags)
NVIGI_FLAGS(InferenceBackendLocations)
NVIGI_FLAGS(D3D12ParametersFlags)

inline bool sameUID(const UID& a, const UID& b) {
    return std::memcmp(&a, &b, sizeof a) == 0;
}

// Puts `added`, with whatever follows it, right after `head`. It fails if the two chains share a
// struct.
inline Result chainStructs(BaseStructure* head, BaseStructure* added) {
    if (!added) {
        return kResultInvalidParameter;
    }
    BaseStructure* last = nullptr;
    for (auto* node = added; node; node = node->next) {
        for (auto* other = head; other; other = other->next) {
            if (other == node) {
                return kResultInvalidParameter;
            }
        }
        last = node;
    }
    last->next = head->next;
    head->next = added;
    return kResultOk;
}

// The members that every typed struct has.
#define NVIGI_TYPED(name)                                       \
    BaseStructure base = NVIGI_BASE(name);                      \
    static constexpr UID s_type = NVIGI_TYPE_##name;            \
    static constexpr uint32_t s_version = NVIGI_VERSION_##name; \
    operator BaseStructure*() {                                 \
        return &base;                                           \
    }                                                           \
    operator const BaseStructure*() const {                     \
        return &base;                                           \
    }                                                           \
    const UID& getType() const {                                \
        return base.type;                                       \
    }                                                           \
    uint32_t getVersion() const {                               \
        return base.version;                                    \
    }                                                           \
    Result chain(BaseStructure* added) {                        \
        return chainStructs(&base, added);                      \
    }                                                           \
    template <class T>                                          \
    Result chain(T* added) {                                    \
        return chain(added ? &added->base : nullptr);           \
    }

// The struct as a T, or null if it is something else.
template <class T>
const T* castTo(const BaseStructure* base) {
    return base && sameUID(base->type, T::s_type) ? reinterpret_cast<const T*>(base) : nullptr;
}
template <class T>
T* castTo(BaseStructure* base) {
    return const_cast<T*>(castTo<T>(static_cast<const BaseStructure*>(base)));
}

// The first T in a chain, or null.
template <class T>
const T* findStruct(const BaseStructure* chain) {
    for (int i = 0; chain && i < kMaxNumChainedStructs; i++) {
        if (auto* found = castTo<T>(chain)) {
            return found;
        }
        chain = chain->next;
    }
    return nullptr;
}
template <class T>
T* findStruct(BaseStructure* chain) {
    return const_cast<T*>(findStruct<T>(static_cast<const BaseStructure*>(chain)));
}

// Whether it lacks fields that this header has.
template <class T>
bool isOlderStruct(const T* found) {
    return found->getVersion() < T::s_version;
}

struct Preferences {
    NVIGI_TYPED(Preferences)
    bool showConsole{};
    LogLevel logLevel = LogLevel::eDefault;
    const char** utf8PathsToPlugins{};
    uint32_t numPathsToPlugins{};
    const char* utf8PathToLogsAndData{};
    void (*logMessageCallback)(LogType type, const char* message){};
    PreferenceFlags flags{};
    const char* utf8PathToDependencies{};
};

struct AdapterSpec {
    NVIGI_TYPED(AdapterSpec)
    LUID id{};
    VendorId vendor{};
    size_t dedicatedMemoryInMB{};
    Version driverVersion{};
    uint32_t architecture{};
};

struct PluginSpec {
    NVIGI_TYPED(PluginSpec)
    PluginID id{};
    const char* pluginName{};
    Version pluginVersion{};
    Version pluginAPI{};
    Version requiredOSVersion{};
    Version requiredAdapterDriverVersion{};
    VendorId requiredAdapterVendor{};
    uint32_t requiredAdapterArchitecture{};
    Result status{};
    const UID* supportedInterfaces{};
    size_t numSupportedInterfaces{};
};

struct PluginAndSystemInformation {
    NVIGI_TYPED(PluginAndSystemInformation)
    size_t numDetectedPlugins{};
    const PluginSpec** detectedPlugins{};
    size_t numDetectedAdapters{};
    const AdapterSpec** detectedAdapters{};
    Version osVersion{};
    SystemFlags flags{};
};

struct CpuData {
    NVIGI_TYPED(CpuData)
    CpuData() = default;
    CpuData(size_t size, const void* data) : buffer(data), sizeInBytes(size) {}
    const void* buffer{};
    size_t sizeInBytes{};
};

struct InferenceDataText {
    NVIGI_TYPED(InferenceDataText)
    InferenceDataText() = default;
    InferenceDataText(BaseStructure* text) : utf8Text(text) {}
    InferenceDataText(CpuData& text) : utf8Text(text) {}
    BaseStructure* utf8Text{};
};

struct InferenceDataImage {
    NVIGI_TYPED(InferenceDataImage)
    BaseStructure* bytes{};
    int32_t h{};
    int32_t w{};
    int32_t c{};
};

struct InferenceDataSlot {
    NVIGI_TYPED(InferenceDataSlot)
    InferenceDataSlot() = default;
    InferenceDataSlot(const char* name, BaseStructure* contents) : key(name), data(contents) {}
    const char* key{};
    BaseStructure* data{};
};

struct InferenceDataSlotArray {
    NVIGI_TYPED(InferenceDataSlotArray)
    InferenceDataSlotArray() = default;
    InferenceDataSlotArray(size_t length, const InferenceDataSlot* slots)
        : count(length), items(slots) {}
    // Whether there is a slot with this key that holds a T.
    template <class T>
    bool findAndValidateSlot(const char* key, const T** found) const {
        for (size_t i = 0; i < count; i++) {
            if (!items[i].key || std::strcmp(items[i].key, key) != 0) {
                continue;
            }
            *found = castTo<T>(items[i].data);
            if (*found) {
                return true;
            }
        }
        return false;
    }
    size_t count{};
    const InferenceDataSlot* items{};
};

struct InferenceDataDescriptor {
    NVIGI_TYPED(InferenceDataDescriptor)
    const char* key{};
    UID dataType{};
    bool optional{};
    InferenceDataAllocator dataAllocator = InferenceDataAllocator::eCPU;
};

struct InferenceDataDescriptorArray {
    NVIGI_TYPED(InferenceDataDescriptorArray)
    size_t count{};
    const InferenceDataDescriptor* items{};
};

struct CommonCreationParameters {
    NVIGI_TYPED(CommonCreationParameters)
    int32_t numThreads = 1;
    size_t vramBudgetMB = SIZE_MAX;
    const char* modelGUID{};
    const char* utf8PathToModels{};
    const char* utf8PathToAdditionalModels{};
    const char* modelCardJSON{};
};

// A field with the type that rushlight.h gives it.
#define NVIGI_AS_IN_C(name, field) decltype(Nvigi##name::field) field{}

struct CudaParameters {
    NVIGI_TYPED(CudaParameters)
    CudaImplementation impl{};
    int32_t device{};
    CUctx_st* context{};
    CUstream_st* stream{};
    NVIGI_AS_IN_C(CudaParameters, cudaMallocReportCallback);
    void* cudaMallocReportUserContext{};
    NVIGI_AS_IN_C(CudaParameters, cudaFreeReportCallback);
    void* cudaFreeReportUserContext{};
    NVIGI_AS_IN_C(CudaParameters, cudaMallocCallback);
    void* cudaMallocUserContext{};
    NVIGI_AS_IN_C(CudaParameters, cudaFreeCallback);
    void* cudaFreeUserContext{};
};

struct VulkanParameters {
    NVIGI_TYPED(VulkanParameters)
    VkPhysicalDevice_T* physicalDevice{};
    VkDevice_T* device{};
    VkInstance_T* instance{};
    VkQueue_T* queue{};
    VkQueue_T* queueCompute{};
    VkQueue_T* queueTransfer{};
    NVIGI_AS_IN_C(VulkanParameters, allocateMemoryCallback);
    NVIGI_AS_IN_C(VulkanParameters, freeMemoryCallback);
    void* allocateMemoryCallbackUserContext{};
    void* freeMemoryCallbackUserContext{};
};

struct D3D12Parameters {
    NVIGI_TYPED(D3D12Parameters)
    ID3D12Device* device{};
    ID3D12CommandQueue* queue{};
    ID3D12CommandQueue* queueCompute{};
    ID3D12CommandQueue* queueCopy{};
    NVIGI_AS_IN_C(D3D12Parameters, createCommittedResourceCallback);
    NVIGI_AS_IN_C(D3D12Parameters, destroyResourceCallback);
    void* createCommitResourceUserContext{};
    void* destroyResourceUserContext{};
    D3D12ParametersFlags flags{};
};

struct CommonCapabilitiesAndRequirements {
    NVIGI_TYPED(CommonCapabilitiesAndRequirements)
    size_t numSupportedModels{};
    const char** supportedModelGUIDs{};
    const char** supportedModelNames{};
    const size_t* modelMemoryBudgetMB{};
    InferenceBackendLocations supportedBackends{};
    const ModelFlags* modelFlags{};
};

struct SchedulingMode {
    static constexpr uint32_t kPrioritizeCompute = 0;
    static constexpr uint32_t kBalance = 1;
    static constexpr uint32_t kPrioritizeGraphics = 2;
};

struct IHWICommon {
    NVIGI_TYPED(IHWICommon)
    Result (*SetGpuInferenceSchedulingMode)(uint32_t mode){};
    Result (*GetGpuInferenceSchedulingMode)(uint32_t* mode){};
};

struct InferenceInstance;

struct InferenceExecutionContext {
    NVIGI_TYPED(InferenceExecutionContext)
    InferenceInstance* instance{};
    InferenceDataSlotArray* inputs{};
    InferenceExecutionState (*callback)(const InferenceExecutionContext* context,
                                        InferenceExecutionState state, void* userData){};
    BaseStructure* runtimeParameters{};
    void* callbackUserData{};
    InferenceDataSlotArray* outputs{};
};

struct InferenceInstance {
    NVIGI_TYPED(InferenceInstance)
    void* data{};
    PluginID (*getFeatureId)(void* data){};
    const InferenceDataDescriptorArray* (*getInputSignature)(void* data){};
    const InferenceDataDescriptorArray* (*getOutputSignature)(void* data){};
    Result (*evaluate)(InferenceExecutionContext* context){};
    Result (*evaluateAsync)(InferenceExecutionContext* context){};
    Result (*cancelAsyncEvaluation)(InferenceExecutionContext* context){};
};

struct InferenceInterface {
    NVIGI_TYPED(InferenceInterface)
    Result (*createInstance)(const BaseStructure* parameters, InferenceInstance** instance){};
    Result (*destroyInstance)(const InferenceInstance* instance){};
    Result (*getCapsAndRequirements)(BaseStructure** capabilities,
                                     const BaseStructure* parameters){};
};

struct IPolledInferenceInterface {
    NVIGI_TYPED(IPolledInferenceInterface)
    Result (*getResults)(InferenceExecutionContext* context, bool wait,
                         InferenceExecutionState* state){};
    Result (*releaseResults)(InferenceExecutionContext* context, InferenceExecutionState state){};
};

// Not thread safe.
template <class T>
Result getCapsAndRequirements(InferenceInterface* plugin, const BaseStructure* parameters,
                              T** capabilities) {
    if (!plugin || !capabilities) {
        return kResultInvalidParameter;
    }
    BaseStructure* chain{};
    Result result = plugin->getCapsAndRequirements(&chain, parameters);
    *capabilities = findStruct<T>(chain);
    return result;
}

inline const PluginSpec* findPlugin(const PluginAndSystemInformation* information,
                                    PluginID plugin) {
    if (!information) {
        return nullptr;
    }
    for (size_t i = 0; i < information->numDetectedPlugins; i++) {
        const PluginSpec* spec = information->detectedPlugins[i];
        if (sameUID(spec->id.id, plugin.id)) {
            return spec;
        }
    }
    return nullptr;
}

// Ok, ItemNotFound, or why this machine cannot run the plugin.
inline Result getPluginStatus(const PluginAndSystemInformation* information, PluginID plugin) {
    auto* found = findPlugin(information, plugin);
    return found ? found->status : kResultItemNotFound;
}

#define NVIGI_REQUIRED(Type, name)                                                       \
    inline Result getPluginRequired##name(const PluginAndSystemInformation* information, \
                                          PluginID plugin, Type& out) {                  \
        auto* found = findPlugin(information, plugin);                                   \
        if (!found) {                                                                    \
            return kResultItemNotFound;                                                  \
        }                                                                                \
        out = found->required##name;                                                     \
        return kResultOk;                                                                \
    }
NVIGI_REQUIRED(Version, OSVersion)             // getPluginRequiredOSVersion
NVIGI_REQUIRED(Version, AdapterDriverVersion)  // getPluginRequiredAdapterDriverVersion
NVIGI_REQUIRED(VendorId, AdapterVendor)        // getPluginRequiredAdapterVendor
NVIGI_REQUIRED(uint32_t, AdapterArchitecture)  // getPluginRequiredAdapterArchitecture

// `type` is an interface's s_type.
inline Result isPluginExportingInterface(const PluginAndSystemInformation* information,
                                         PluginID plugin, const UID& type) {
    auto* found = findPlugin(information, plugin);
    if (!found) {
        return kResultItemNotFound;
    }
    for (size_t i = 0; i < found->numSupportedInterfaces; i++) {
        if (sameUID(found->supportedInterfaces[i], type)) {
            return kResultOk;
        }
    }
    return kResultMissingInterface;
}

}  // namespace nvigi

// The core guide calls it with no namespace.
using nvigi::findStruct;

inline bool operator==(const NvigiUID& a, const NvigiUID& b) {
    return nvigi::sameUID(a, b);
}
inline bool operator!=(const NvigiUID& a, const NvigiUID& b) {
    return !(a == b);
}
inline bool operator==(const NvigiPluginID& a, const NvigiPluginID& b) {
    return a.id == b.id;
}
inline bool operator!=(const NvigiPluginID& a, const NvigiPluginID& b) {
    return !(a == b);
}

// The core's exports, for a host that looks them up at run time. None of what follows is thread
// safe.
using PFun_nvigiInit = nvigi::Result(const nvigi::Preferences&, nvigi::PluginAndSystemInformation**,
                                     uint64_t);
using PFun_nvigiShutdown = nvigi::Result();
using PFun_nvigiLoadInterface = nvigi::Result(nvigi::PluginID, const nvigi::UID&, uint32_t, void**,
                                              const char*);
using PFun_nvigiUnloadInterface = nvigi::Result(nvigi::PluginID, void*);

inline nvigi::Result nvigiInit(const nvigi::Preferences& preferences,
                               nvigi::PluginAndSystemInformation** information = nullptr,
                               uint64_t sdkVersion = nvigi::kSDKVersion) {
    return nvigiInit(reinterpret_cast<const NvigiPreferences*>(&preferences),
                     reinterpret_cast<NvigiPluginAndSystemInformation**>(information), sdkVersion);
}

inline nvigi::Result nvigiLoadInterface(nvigi::PluginID plugin, const nvigi::UID& type,
                                        uint32_t version, void** loaded,
                                        const char* utf8PathToPlugin) {
    return nvigiLoadInterface(plugin, &type, version, loaded, utf8PathToPlugin);
}

template <class T>
nvigi::Result nvigiGetInterfaceDynamic(nvigi::PluginID plugin, T** loaded,
                                       PFun_nvigiLoadInterface* load,
                                       const char* utf8PathToPlugin = nullptr) {
    return load(plugin, T::s_type, T::s_version, reinterpret_cast<void**>(loaded),
                utf8PathToPlugin);
}

template <class T>
nvigi::Result nvigiGetInterface(nvigi::PluginID plugin, T** loaded,
                                PFun_nvigiLoadInterface* load = nvigiLoadInterface) {
    return nvigiGetInterfaceDynamic(plugin, loaded, load);
}
