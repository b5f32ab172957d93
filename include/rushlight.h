/* rushlight's C ABI: NVIGI's core calls and its Stable Diffusion plugin. docs/c-abi.md is the
 * guide.
 *
 * It needs C99 or C++11, and a 64-bit target. C++ hosts written from NVIDIA's guide include sd.hpp
 * instead.
 *
 * A struct that starts with `base` is typed and versioned: start it with its NVIGI_NEW_ macro (in
 * C++, NVIGI_BASE), and link several through `base.next`, in any order. Only the first 16 of a
 * chain are read. Text is zero-terminated UTF-8. Every failed call logs why, and leaves that
 * message for rushlightGetLastError.
 *
 * The values named NvigiSD or NVIGI_SD, and the plugins' ids, are rushlight's own, as NVIDIA has
 * not published its.
 */
#ifndef RUSHLIGHT_H
#define RUSHLIGHT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifdef _MSC_VER
#define NVIGI_ALIGNED __declspec(align(8))
#else
#define NVIGI_ALIGNED __attribute__((aligned(8)))
#endif

/* ---- Identifiers ---- */

typedef struct NVIGI_ALIGNED NvigiUID {
    uint32_t data1;
    uint16_t data2;
    uint16_t data3;
    uint8_t data4[8];
} NvigiUID;

typedef struct NvigiPluginID {
    NvigiUID id;
    uint32_t crc24;
} NvigiPluginID;

typedef struct NVIGI_ALIGNED NvigiVersion {
    uint32_t major;
    uint32_t minor;
    uint32_t build;
} NvigiVersion;

typedef struct NvigiBaseStructure {
    struct NvigiBaseStructure* next;
    NvigiUID type;
    uint32_t version;
} NvigiBaseStructure;

/* An initializer for the UID whose text is {a-b-c-d}, with the last dash left out. */
#define RUSHLIGHT_UID(a, b, c, d)                           \
    {a, b, c,                                               \
     {d >> 56, d >> 48 & 255, d >> 40 & 255, d >> 32 & 255, \
      d >> 24 & 255, d >> 16 & 255, d >> 8 & 255, d & 255}}

/* Initializers for an NvigiPluginID. */
#define NVIGI_PLUGIN_SD_GGML_CPU \
    {RUSHLIGHT_UID(0x25791679, 0x588A, 0x4B81, 0xAB9C167B408C28EEull), 0xC811B4}
#define NVIGI_PLUGIN_SD_GGML_CUDA \
    {RUSHLIGHT_UID(0xCCCB584E, 0xC6E3, 0x443D, 0xB2DD4FFD220746C9ull), 0xE40A20}
#define NVIGI_PLUGIN_SD_GGML_VULKAN \
    {RUSHLIGHT_UID(0x09A11C3B, 0x918B, 0x4E7A, 0x9EB554E6366BC06Full), 0x0800E7}
#define NVIGI_PLUGIN_SD_GGML_D3D12 \
    {RUSHLIGHT_UID(0x78F2B9CE, 0xF3F9, 0x4B8A, 0xA5626E4A58B08A0Aull), 0x2427DC}
#define NVIGI_PLUGIN_HWI_COMMON \
    {RUSHLIGHT_UID(0x3126C2D9, 0xFC19, 0x4B27, 0xB8DF85BE10450A39ull), 0x19148C}

/* Initializers for each struct's NvigiUID, and the version that this header describes. */
#define NVIGI_TYPE_Preferences \
    RUSHLIGHT_UID(0x1CA10965, 0xBF8E, 0x432B, 0x8DA16716D879FB14ull)
#define NVIGI_TYPE_AdapterSpec \
    RUSHLIGHT_UID(0x14F70C3F, 0x9D6A, 0x41E8, 0xABB29D15F7F83E5Cull)
#define NVIGI_TYPE_PluginSpec \
    RUSHLIGHT_UID(0xF997FBB5, 0x9862, 0x482E, 0x929CADF8974E3645ull)
#define NVIGI_TYPE_PluginAndSystemInformation \
    RUSHLIGHT_UID(0xEAFD9312, 0x13FA, 0x4DBD, 0x9C051B43FD797F74ull)
#define NVIGI_TYPE_CpuData \
    RUSHLIGHT_UID(0xA8197FE3, 0xFC9B, 0x4730, 0xBC85CB9F755C111Cull)
#define NVIGI_TYPE_InferenceDataText \
    RUSHLIGHT_UID(0x15F34B49, 0x63D3, 0x4AE2, 0xAF753DD37772DCB9ull)
#define NVIGI_TYPE_InferenceDataImage \
    RUSHLIGHT_UID(0x05F87A5D, 0x6F13, 0x4DDF, 0xB0113B14CD35ECC9ull)
#define NVIGI_TYPE_InferenceDataSlot \
    RUSHLIGHT_UID(0xA3560575, 0xF9F7, 0x4FBF, 0xA38222D6448C9D52ull)
#define NVIGI_TYPE_InferenceDataSlotArray \
    RUSHLIGHT_UID(0x10FD9ADB, 0x794E, 0x4873, 0xACCDAD8BD2AC00BFull)
#define NVIGI_TYPE_InferenceDataDescriptor \
    RUSHLIGHT_UID(0xA3C2792B, 0x8EA3, 0x4079, 0xB6D8EC2591332C2Eull)
#define NVIGI_TYPE_InferenceDataDescriptorArray \
    RUSHLIGHT_UID(0x30116404, 0x792F, 0x4099, 0xB248FD82B7AC67AEull)
#define NVIGI_TYPE_CommonCreationParameters \
    RUSHLIGHT_UID(0xCC8CAD78, 0x95F0, 0x41B0, 0xAD9C5D6995988B23ull)
#define NVIGI_TYPE_SDCreationParameters \
    RUSHLIGHT_UID(0x00CAAB86, 0xE4BE, 0x48A5, 0x8146427E2D9E8B64ull)
#define NVIGI_TYPE_CudaParameters \
    RUSHLIGHT_UID(0xFAB2BD3F, 0x8A3E, 0x41AB, 0x88DED6CB2B65C554ull)
#define NVIGI_TYPE_VulkanParameters \
    RUSHLIGHT_UID(0xAAA3C04F, 0x96A5, 0x4878, 0x910E3F3FAB4409E6ull)
#define NVIGI_TYPE_D3D12Parameters \
    RUSHLIGHT_UID(0x957FF4D8, 0xBF82, 0x4FE4, 0xB1334C44764F2F77ull)
#define NVIGI_TYPE_CommonCapabilitiesAndRequirements \
    RUSHLIGHT_UID(0x1213844E, 0xE53B, 0x4C46, 0xA303741789060B3Cull)
#define NVIGI_TYPE_SDRuntimeParameters \
    RUSHLIGHT_UID(0x9521794B, 0xB878, 0x4E3D, 0x89F2887D2A123230ull)
#define NVIGI_TYPE_RushlightRuntimeParameters \
    RUSHLIGHT_UID(0x6E1B0C52, 0x7D3A, 0x4F19, 0xA8C452D90B7E31F6ull)
#define NVIGI_TYPE_RushlightFrameParameters \
    RUSHLIGHT_UID(0x3C7F52A1, 0x94BE, 0x4D06, 0x8E2BA15D7C40F983ull)
#define NVIGI_TYPE_RushlightQueueParameters \
    RUSHLIGHT_UID(0xB84D19E7, 0x2A63, 0x4C58, 0x9F0D6E37C1A5B204ull)
#define NVIGI_TYPE_RushlightTextureParameters \
    RUSHLIGHT_UID(0x59E2A8C3, 0xD017, 0x4B7A, 0xB34608F9E21C7D5Eull)
#define NVIGI_TYPE_RushlightMaterial \
    RUSHLIGHT_UID(0x7B5D3E90, 0x41C6, 0x4A2F, 0x9D78E3061AB4C5F2ull)
#define NVIGI_TYPE_RushlightVideoParameters \
    RUSHLIGHT_UID(0x8A41D6F2, 0x35C9, 0x4E70, 0x9B18C2E57A04D3B9ull)
#define NVIGI_TYPE_RushlightFit \
    RUSHLIGHT_UID(0xD1067B4F, 0x8C25, 0x49E3, 0xA7D13B90F46E2C88ull)
#define NVIGI_TYPE_RushlightLoadParameters \
    RUSHLIGHT_UID(0x4F93C1B7, 0x6E08, 0x42DA, 0x91C5D7280B6FA34Eull)
#define NVIGI_TYPE_RushlightVideo \
    RUSHLIGHT_UID(0xC25A7E14, 0xB9D3, 0x4867, 0xA40E5F83D16C92B7ull)
#define NVIGI_TYPE_RushlightStatus \
    RUSHLIGHT_UID(0x1E6D84A9, 0x53F2, 0x4C0B, 0x87B3E94A2C05D861ull)
#define NVIGI_TYPE_IRushlight \
    RUSHLIGHT_UID(0x97B0F36C, 0x0A4E, 0x4D95, 0xBE6271C8F53D4A09ull)
#define NVIGI_TYPE_IHWICommon \
    RUSHLIGHT_UID(0x425CE80B, 0x397A, 0x4FA3, 0xB5BCC6D17EEB5A26ull)
#define NVIGI_TYPE_InferenceExecutionContext \
    RUSHLIGHT_UID(0x75B12C0B, 0x5D88, 0x48B0, 0x8E52D2E8B4684EDAull)
#define NVIGI_TYPE_InferenceInstance \
    RUSHLIGHT_UID(0xAD9DC29C, 0x0A89, 0x4A4E, 0xB900A7183B48336Eull)
#define NVIGI_TYPE_InferenceInterface \
    RUSHLIGHT_UID(0xF0038A35, 0xEEC2, 0x4230, 0x811D58C9498671BCull)
#define NVIGI_TYPE_IPolledInferenceInterface \
    RUSHLIGHT_UID(0x203A2E67, 0x9EA2, 0x47FC, 0xB9327A3965E608D4ull)
enum {
    NVIGI_VERSION_Preferences = 1,
    NVIGI_VERSION_AdapterSpec = 1,
    NVIGI_VERSION_PluginSpec = 2,
    NVIGI_VERSION_PluginAndSystemInformation = 1,
    NVIGI_VERSION_CpuData = 1,
    NVIGI_VERSION_InferenceDataText = 1,
    NVIGI_VERSION_InferenceDataImage = 1,
    NVIGI_VERSION_InferenceDataSlot = 1,
    NVIGI_VERSION_InferenceDataSlotArray = 1,
    NVIGI_VERSION_InferenceDataDescriptor = 1,
    NVIGI_VERSION_InferenceDataDescriptorArray = 1,
    NVIGI_VERSION_CommonCreationParameters = 2,
    NVIGI_VERSION_SDCreationParameters = 1,
    NVIGI_VERSION_CudaParameters = 2,
    NVIGI_VERSION_VulkanParameters = 2,
    NVIGI_VERSION_D3D12Parameters = 3,
    NVIGI_VERSION_CommonCapabilitiesAndRequirements = 2,
    NVIGI_VERSION_SDRuntimeParameters = 1,
    NVIGI_VERSION_RushlightRuntimeParameters = 2,
    NVIGI_VERSION_RushlightFrameParameters = 1,
    NVIGI_VERSION_RushlightQueueParameters = 1,
    NVIGI_VERSION_RushlightTextureParameters = 2,
    NVIGI_VERSION_RushlightMaterial = 2,
    NVIGI_VERSION_RushlightVideoParameters = 1,
    NVIGI_VERSION_RushlightFit = 1,
    NVIGI_VERSION_RushlightLoadParameters = 1,
    NVIGI_VERSION_RushlightVideo = 1,
    NVIGI_VERSION_RushlightStatus = 1,
    NVIGI_VERSION_IRushlight = 1,
    NVIGI_VERSION_IHWICommon = 1,
    NVIGI_VERSION_InferenceExecutionContext = 1,
    NVIGI_VERSION_InferenceInstance = 3,
    NVIGI_VERSION_InferenceInterface = 1,
    NVIGI_VERSION_IPolledInferenceInterface = 1
};

/* An initializer for a struct's `base`, such as NVIGI_BASE(CpuData). */
#define NVIGI_BASE(name) {NULL, NVIGI_TYPE_##name, NVIGI_VERSION_##name}
/* A C initializer for a struct whose defaults are all zero. The others have macros of their own,
 * below. */
#define NVIGI_NEW(name) {.base = NVIGI_BASE(name)}

#define NVIGI_SDK_VERSION 0x000100060001AB15ull

/* ---- Results ---- */

typedef uint32_t NvigiResult;
enum {
    NvigiResultOk,
    NvigiResultDriverOutOfDate = 1 << 24,
    NvigiResultOSOutOfDate = 2 << 24,
    NvigiResultNoPluginsFound = 3 << 24,
    NvigiResultInvalidParameter = 4 << 24,
    NvigiResultNoSupportedHardwareFound = 5 << 24,
    NvigiResultMissingInterface = 6 << 24,
    NvigiResultMissingDynamicLibraryDependency = 7 << 24,
    NvigiResultInvalidState = 8 << 24,
    NvigiResultException = 9 << 24,
    NvigiResultJSONException = 10 << 24,
    NvigiResultRPCError = 11 << 24,
    NvigiResultInsufficientResources = 12 << 24,
    NvigiResultNotReady = 13 << 24,
    NvigiResultPluginOutOfDate = 14 << 24,
    NvigiResultDuplicatedPluginId = 15 << 24,
    NvigiResultNoImplementation = 16 << 24,
    NvigiResultItemNotFound = 17 << 24,
    NvigiResultTimedOut = 18 << 24,
    NvigiResultPermissionDenied = 19 << 24,
    NvigiResultAlreadyExists = 20 << 24,
    NvigiResultIOError = 21 << 24,
    NvigiResultNoSpace = 22 << 24,
    NvigiResultReadOnly = 23 << 24,
    NvigiResultBusy = 24 << 24,
    NvigiResultOutOfRange = 25 << 24,
    NvigiResultWouldBlock = 26 << 24,
    NvigiResultInterrupted = 27 << 24,
    NvigiResultCanceled = 28 << 24,
    NvigiResultConnectionRefused = 29 << 24,
    NvigiResultNetworkUnreachable = 30 << 24,
    NvigiResultEndOfFile = 31 << 24
};
/* The card's filter has blocked the prompt or the picture. */
enum { RushlightResultBlocked = NvigiResultPermissionDenied };

/* ---- The core ---- */

enum {
    NvigiLogLevel_eOff,
    NvigiLogLevel_eDefault,
    NvigiLogLevel_eVerbose
};
enum {
    NvigiLogType_eInfo,
    NvigiLogType_eWarn,
    NvigiLogType_eError
};
enum {
    NvigiVendorId_eAny,
    NvigiVendorId_eNone,
    NvigiVendorId_eAMD = 0x1002,
    NvigiVendorId_eNVDA = 0x10DE,
    NvigiVendorId_eMS = 0x1414,
    NvigiVendorId_eIntel = 0x8086
};

typedef struct NvigiPreferences {
    NvigiBaseStructure base;
    bool showConsole;  /* Also writes the log to standard error. */
    uint32_t logLevel; /* NvigiLogLevel */
    /* The plugins are built in, so these two are not read. */
    const char** utf8PathsToPlugins;
    uint32_t numPathsToPlugins;
    /* Null, or a folder for nvigi_log_<date>_<time>.txt. */
    const char* utf8PathToLogsAndData;
    /* Gets one line with its newline, and an NvigiLogType, from any thread. It must not call the
     * core. */
    void (*logMessageCallback)(uint32_t type, const char* message);
    /* These two are for what only NVIDIA's core does, and are not read. */
    uint64_t flags;
    const char* utf8PathToDependencies;
} NvigiPreferences;
#define NVIGI_NEW_Preferences         \
    {.base = NVIGI_BASE(Preferences), \
     .logLevel = NvigiLogLevel_eDefault}

typedef struct NvigiLUID {
    unsigned long LowPart;
    long HighPart;
} NvigiLUID;

/* What the driver does not report is zero. */
typedef struct NvigiAdapterSpec {
    NvigiBaseStructure base;
    NvigiLUID id;
    uint32_t vendor; /* NvigiVendorId */
    size_t dedicatedMemoryInMB;
    NvigiVersion driverVersion;
    uint32_t architecture;
} NvigiAdapterSpec;

typedef struct NvigiPluginSpec {
    NvigiBaseStructure base;
    NvigiPluginID id;
    const char* pluginName;
    NvigiVersion pluginVersion;
    NvigiVersion pluginAPI;
    NvigiVersion requiredOSVersion;
    NvigiVersion requiredAdapterDriverVersion;
    uint32_t requiredAdapterVendor;
    uint32_t requiredAdapterArchitecture;
    NvigiResult status; /* Ok, or why this machine cannot run it. */
    const NvigiUID* supportedInterfaces;
    size_t numSupportedInterfaces;
} NvigiPluginSpec;

typedef struct NvigiPluginAndSystemInformation {
    NvigiBaseStructure base;
    size_t numDetectedPlugins;
    const NvigiPluginSpec** detectedPlugins;
    size_t numDetectedAdapters;
    const NvigiAdapterSpec** detectedAdapters;
    NvigiVersion osVersion;
    uint64_t flags; /* The CPU's instruction sets, as sd.hpp's SystemFlags. */
} NvigiPluginAndSystemInformation;

/* NVIDIA's nvigi.h declares these four with its own types. */
#ifndef NVIGI_VALIDATE_STRUCT
/* Starts the core. `information` may be null; what it is pointed at lives until shutdown. Not
 * thread safe. */
NvigiResult nvigiInit(const NvigiPreferences* preferences,
                      NvigiPluginAndSystemInformation** information, uint64_t sdkVersion);
/* Destroys what is left and joins every thread. InvalidState if an interface was still loaded. Not
 * thread safe. */
NvigiResult nvigiShutdown(void);
/* Returns a plugin's interface, and increments its reference count. The version and the path are
 * not read. Not thread safe. */
NvigiResult nvigiLoadInterface(NvigiPluginID plugin, const NvigiUID* type, uint32_t version,
                               void** loaded, const char* utf8PathToPlugin);
/* Decrements the reference count. With a plugin's last reference, its remaining instances are
 * destroyed. Not thread safe. */
NvigiResult nvigiUnloadInterface(NvigiPluginID plugin, void* loaded);
#endif

/* ---- Data ---- */

typedef struct NvigiCpuData {
    NvigiBaseStructure base;
    const void* buffer; /* In an output slot it is written to. */
    size_t sizeInBytes;
} NvigiCpuData;

typedef struct NvigiInferenceDataText {
    NvigiBaseStructure base;
    /* A CpuData. The text ends at a zero byte, or with the buffer. */
    NvigiBaseStructure* utf8Text;
} NvigiInferenceDataText;

/* Tightly packed rows of 8-bit RGB or RGBA, from the top. A side may be up to 16,384. */
typedef struct NvigiInferenceDataImage {
    NvigiBaseStructure base;
    NvigiBaseStructure* bytes; /* A CpuData. */
    int32_t h;
    int32_t w;
    int32_t c;
} NvigiInferenceDataImage;

#define NVIGI_SD_SLOT_PROMPT "text"
#define NVIGI_SD_SLOT_NEGATIVE_PROMPT "negative_text"
#define NVIGI_SD_SLOT_INPUT_IMAGE "image"
#define NVIGI_SD_SLOT_OUTPUT_IMAGE "image"
#define NVIGI_SD_SLOT_OUTPUT_ROUGHNESS_IMAGE "roughness"
#define NVIGI_SD_SLOT_OUTPUT_METALLIC_IMAGE "metallic"

typedef struct NvigiInferenceDataSlot {
    NvigiBaseStructure base;
    const char* key;
    NvigiBaseStructure* data;
} NvigiInferenceDataSlot;

/* Up to 1,024 slots. */
typedef struct NvigiInferenceDataSlotArray {
    NvigiBaseStructure base;
    size_t count;
    const NvigiInferenceDataSlot* items;
} NvigiInferenceDataSlotArray;

typedef struct NvigiInferenceDataDescriptor {
    NvigiBaseStructure base;
    const char* key;
    NvigiUID dataType;
    bool optional;
    uint32_t dataAllocator; /* Always 1, the CPU. */
} NvigiInferenceDataDescriptor;

typedef struct NvigiInferenceDataDescriptorArray {
    NvigiBaseStructure base;
    size_t count;
    const NvigiInferenceDataDescriptor* items;
} NvigiInferenceDataDescriptorArray;

/* ---- Creating an instance ---- */

/* Nothing here is kept once createInstance returns, except a device and callbacks. */

typedef struct NvigiCommonCreationParameters {
    NvigiBaseStructure base;
    /* The larger of this and nThreads applies; -1 is one for each core. */
    int32_t numThreads;
    /* For each GPU, unless maxVRAM is set. It also filters getCapsAndRequirements. */
    size_t vramBudgetMB;
    const char* modelGUID;
    const char* utf8PathToModels;
    const char* utf8PathToAdditionalModels; /* Not read. */
    const char* modelCardJSON;              /* A model card as text, used if modelGUID is null. */
} NvigiCommonCreationParameters;
#define NVIGI_NEW_CommonCreationParameters         \
    {.base = NVIGI_BASE(CommonCreationParameters), \
     .numThreads = 1,                              \
     .vramBudgetMB = SIZE_MAX}

typedef struct NvigiSDVaeTilingParameters {
    bool enabled;
    bool temporalTiling; /* Decodes video in tiles of time, with or without `enabled`. */
    /* Both in latent pixels; under 4 stands for 32. */
    int32_t tileSizeX;
    int32_t tileSizeY;
    float targetOverlap; /* Clamped to [0, 0.5]. */
    /* Each, if above 0: up to 1 a fraction of the side, and beyond that a number of tiles. */
    float relativeSizeX;
    float relativeSizeY;
    /* Null, or as in "temporal_tile_frames=4,temporal_tile_overlap=1". Another key is an error. */
    const char* extraTilingArgs;
} NvigiSDVaeTilingParameters;

typedef struct NvigiSDCreationParameters {
    NvigiBaseStructure base;
    /* The size of text-to-image results and of the warm-up; Marigold's processing size. */
    int32_t width;
    int32_t height;
    int32_t nThreads;
    bool flashAttention; /* False makes all arithmetic f32, as unfused attention has it. */
    const char* maxVRAM; /* These six are as the command line's placement flags. */
    const char* backend;
    const char* paramsBackend;
    bool streamLayers;
    bool eagerLoad;
    bool enableMmap;
    NvigiSDVaeTilingParameters vaeTiling;
} NvigiSDCreationParameters;
#define NVIGI_NEW_SDCreationParameters         \
    {.base = NVIGI_BASE(SDCreationParameters), \
     .width = 512,                             \
     .height = 512,                            \
     .nThreads = 1,                            \
     .flashAttention = true,                   \
     .enableMmap = true,                       \
     .vaeTiling = {.tileSizeX = 16, .tileSizeY = 16, .targetOverlap = 0.5f}}

typedef struct NvigiCudaParameters {
    NvigiBaseStructure base;
    uint32_t impl; /* Not read. */
    int32_t device;
    struct CUctx_st* context;
    struct CUstream_st* stream;
    void (*cudaMallocReportCallback)(void* pointer, size_t size, void* userContext);
    void* cudaMallocReportUserContext;
    void (*cudaFreeReportCallback)(void* pointer, size_t size, void* userContext);
    void* cudaFreeReportUserContext;
    int32_t (*cudaMallocCallback)(void** pointer, size_t size, int32_t device, bool managed,
                                  bool hip, void* userContext);
    void* cudaMallocUserContext;
    int32_t (*cudaFreeCallback)(void* pointer, void* userContext);
    void* cudaFreeUserContext;
} NvigiCudaParameters;

#ifdef VULKAN_CORE_H_
typedef VkResult NvigiVkResult;
#else
typedef int32_t NvigiVkResult;
#endif

struct VkDeviceMemory_T;
/* The instance must be for Vulkan 1.3, and the device must have the features of Vulkan 1.0 to 1.3
 * that it reports enabled. Both must outlive the inference instance, which never destroys them.
 *
 * rushlight never submits to a queue while the host may be using it. A queueCompute that differs
 * from `queue` is rushlight's alone for as long as the instance lives. Otherwise `queue` is used
 * only under RushlightQueueParameters::lockQueue, or without that only within createInstance,
 * evaluate and destroyInstance, during which the host must leave it alone; evaluateAsync then
 * fails. queueTransfer is not used.
 */
typedef struct NvigiVulkanParameters {
    NvigiBaseStructure base;
    struct VkPhysicalDevice_T* physicalDevice;
    struct VkDevice_T* device;
    struct VkInstance_T* instance;
    struct VkQueue_T* queue;
    struct VkQueue_T* queueCompute;
    struct VkQueue_T* queueTransfer;
    NvigiVkResult (*allocateMemoryCallback)(struct VkDevice_T* device, uint64_t size,
                                            uint32_t memoryTypeIndex,
                                            struct VkDeviceMemory_T** memory);
    void (*freeMemoryCallback)(struct VkDevice_T* device, struct VkDeviceMemory_T* memory);
    void* allocateMemoryCallbackUserContext;
    void* freeMemoryCallbackUserContext;
} NvigiVulkanParameters;

struct D3D12_CLEAR_VALUE;
struct D3D12_HEAP_PROPERTIES;
struct D3D12_RESOURCE_DESC;
#ifdef __d3d12_h__
typedef D3D12_HEAP_FLAGS NvigiHeapFlags;
typedef D3D12_RESOURCE_STATES NvigiResourceStates;
#else
typedef int32_t NvigiHeapFlags;
typedef int32_t NvigiResourceStates;
#endif

/* The D3D12 plugin makes a queue of its own on the device, and never submits to these. */
typedef struct NvigiD3D12Parameters {
    NvigiBaseStructure base;
    struct ID3D12Device* device;
    struct ID3D12CommandQueue* queue;
    struct ID3D12CommandQueue* queueCompute;
    struct ID3D12CommandQueue* queueCopy;
    struct ID3D12Resource* (*createCommittedResourceCallback)(
        struct ID3D12Device* device, const struct D3D12_HEAP_PROPERTIES* heap,
        NvigiHeapFlags heapFlags, const struct D3D12_RESOURCE_DESC* description,
        NvigiResourceStates initialState, const struct D3D12_CLEAR_VALUE* clearValue,
        void* userContext);
    void (*destroyResourceCallback)(struct ID3D12Resource* resource, void* userContext);
    void* createCommitResourceUserContext;
    void* destroyResourceUserContext;
    uint64_t flags; /* Not read. */
} NvigiD3D12Parameters;

enum {
    NvigiModelFlagRequiresDownload = 1,
    NvigiSDModelFlagSupportsTextToImage = 1 << 24,
    NvigiSDModelFlagSupportsImageToImage = 2 << 24,
    NvigiSDModelFlagSupportsMaterialMaps = 4 << 24,
    NvigiSDModelFlagUsesReferenceImageEditing = 8 << 24
};
enum {
    NvigiInferenceBackendLocations_eCPU = 1,
    NvigiInferenceBackendLocations_eGPU
};

/* Parallel arrays, which the plugin owns until its next query or its unloading. */
typedef struct NvigiCommonCapabilitiesAndRequirements {
    NvigiBaseStructure base;
    size_t numSupportedModels;
    const char** supportedModelGUIDs;
    const char** supportedModelNames;
    const size_t* modelMemoryBudgetMB;
    uint32_t supportedBackends;
    const uint32_t* modelFlags;
} NvigiCommonCapabilitiesAndRequirements;

/* ---- Evaluating ---- */

enum {
    NvigiSDSampleMethod_eDefault = -1,
    NvigiSDSampleMethod_eEuler,
    NvigiSDSampleMethod_eEulerA,
    NvigiSDSampleMethod_eHeun,
    NvigiSDSampleMethod_eDPM2,
    NvigiSDSampleMethod_eDPMPP2S_A,
    NvigiSDSampleMethod_eDPMPP2M,
    NvigiSDSampleMethod_eDPMPP2Mv2,
    NvigiSDSampleMethod_eIPNDM,
    NvigiSDSampleMethod_eIPNDM_V,
    NvigiSDSampleMethod_eLCM,
    NvigiSDSampleMethod_eDDIM_Trailing,
    NvigiSDSampleMethod_eTCD,
    NvigiSDSampleMethod_eRESMultistep,
    NvigiSDSampleMethod_eRES2S,
    NvigiSDSampleMethod_eERSDE,
    NvigiSDSampleMethod_eEulerCFGPP,
    NvigiSDSampleMethod_eEulerACFGPP,
    NvigiSDSampleMethod_eEulerGE
};
enum {
    NvigiSDScheduler_eDefault = -1,
    NvigiSDScheduler_eDiscrete,
    NvigiSDScheduler_eKarras,
    NvigiSDScheduler_eExponential,
    NvigiSDScheduler_eAYS,
    NvigiSDScheduler_eGITS,
    NvigiSDScheduler_eSGMUniform,
    NvigiSDScheduler_eSimple,
    NvigiSDScheduler_eSmoothstep,
    NvigiSDScheduler_eKLOptimal,
    NvigiSDScheduler_eLCM,
    NvigiSDScheduler_eBongTangent,
    NvigiSDScheduler_eLTX2,
    NvigiSDScheduler_eLogitNormal,
    NvigiSDScheduler_eFlux2,
    NvigiSDScheduler_eFlux,
    NvigiSDScheduler_eBeta
};

typedef struct NvigiSDRuntimeParameters {
    NvigiBaseStructure base;
    /* The denoising strength for an input image, 0 to 1. Editing models ignore it. */
    float strength;
    int32_t steps;  /* 1 to 1,000. */
    float cfgScale; /* 0 to 100. At 1 the negative prompt is not run. */
    /* -1 is the Unix time in seconds, or the first later number that this process has not been
     * given yet. RushlightStatus has the seed in use. */
    int64_t seed;
    /* 1 or less is the layer that the model was trained with; 2 is the last but one. */
    int32_t clipSkip;
    int32_t sampleMethod;
    int32_t scheduler;
    int32_t batchCount; /* 1 to 1,000. Image i has the seed plus i. */
} NvigiSDRuntimeParameters;
#define NVIGI_NEW_SDRuntimeParameters         \
    {.base = NVIGI_BASE(SDRuntimeParameters), \
     .strength = 0.6f,                        \
     .steps = 4,                              \
     .cfgScale = 1.0f,                        \
     .seed = -1,                              \
     .clipSkip = 1,                           \
     .sampleMethod = -1,                      \
     .scheduler = -1,                         \
     .batchCount = 1}

typedef uint32_t NvigiInferenceExecutionState;
enum {
    NvigiInferenceExecutionStateInvalid,               /* The job failed. */
    NvigiInferenceExecutionStateDone = 1 << 24,        /* The last image. */
    NvigiInferenceExecutionStateCancel = 2 << 24,      /* The job was cancelled. */
    NvigiInferenceExecutionStateDataPending = 3 << 24, /* An image, with more to come. */
    NvigiInferenceExecutionStateDataPartial = 4 << 24  /* Never sent. */
};
/* The last state of an asynchronous job whose picture the card's filter has blocked. */
enum { RushlightExecutionStateBlocked = 64 << 24 };

enum {
    RushlightStageOther,
    RushlightStageEncodingText,
    RushlightStageEncodingImage,
    RushlightStageSampling,
    RushlightStageDecoding,
    RushlightStageUpscaling,
    RushlightStageMakingMaps,
    RushlightStageSaving,
    RushlightStageLoading
};

typedef struct RushlightProgress {
    uint32_t picture; /* Its index in the batch. */
    uint32_t stage;
    /* Both count prompts, steps, tiles or bytes, within the stage. */
    uint64_t done;
    uint64_t total;
    /* Null, or the image so far, which lives for this call. */
    const NvigiInferenceDataImage* preview;
    /* The estimated share of the whole job's time that has passed, over all of a batch. It never
     * falls, and is 1 only once the job has succeeded. */
    float fraction;
} RushlightProgress;

/* Reports how loading goes. Chain it to the creation parameters. */
typedef struct NvigiRushlightLoadParameters {
    NvigiBaseStructure base;
    /* Called on createInstance's thread, through the loading and the warm-up. Returning false makes
     * createInstance return Canceled. */
    bool (*progressCallback)(const RushlightProgress* progress, void* userData);
    void* progressUserData;
} NvigiRushlightLoadParameters;

typedef struct RushlightLora {
    const char* utf8Path; /* Absolute, or relative to the model card's folder. */
    float strength;
} RushlightLora;

/* In pixels. */
typedef struct RushlightMargins {
    uint32_t left;
    uint32_t top;
    uint32_t right;
    uint32_t bottom;
} RushlightMargins;

/* Options that NVIDIA's guide lacks. Chain it to an execution context's runtimeParameters. */
typedef struct NvigiRushlightRuntimeParameters {
    NvigiBaseStructure base;
    /* The prompts have no syntax. Set it for anything that a player typed. */
    bool literalPrompts;
    bool previews; /* Needs a model card with a `taesd`, and a progressCallback. */
    /* Called on the thread that delivers, when there is a preview, a new stage or count, or half a
     * percent more of the fraction. Returning false cancels the job. */
    bool (*progressCallback)(const RushlightProgress* progress, void* userData);
    void* progressUserData;
    const RushlightLora* loras; /* Up to 1,024. */
    size_t numLoras;
    /* The input image is inpainted where this is white, and blended where it is grey. */
    const NvigiInferenceDataImage* mask;
    /* Needs a model card with a `control_net`. */
    const NvigiInferenceDataImage* controlImage;
    float controlStrength;
    /* Circular padding: the image, or a Marigold model's maps, tile along that axis. */
    bool circularX;
    bool circularY;
    /* Version 2. */
    /* Varies the seed's image, by mixing the noise of variationSeed into its own. The strength is
     * from 0, for no variation, to 1; 0.1 is subtle. A batch of variations keeps the seed, and
     * image i has variationSeed plus i. -1 is as for the seed. */
    int64_t variationSeed;
    float variationStrength;
    /* The standard deviation of a blur of the mask's edge, from 0 to 256 pixels. */
    float maskBlur;
    bool invertMask;
    /* The model sees only the masked area and maskPadding pixels around it, at the instance's size.
     * The result has the input image's. */
    bool onlyMasked;
    uint32_t maskPadding;
    /* Margins to draw around the input image, whose own pixels come back exact. They are drawn
     * afresh at a strength of 1. */
    RushlightMargins outpaint;
    bool fast; /* With eight steps or more, trades some detail for time. */
} NvigiRushlightRuntimeParameters;
#define NVIGI_NEW_RushlightRuntimeParameters         \
    {.base = NVIGI_BASE(RushlightRuntimeParameters), \
     .controlStrength = 0.9f,                        \
     .variationSeed = -1}

/* A frame budget for every phase of one job, which never changes its image. Chain it to
 * runtimeParameters. Chained to the creation parameters it paces the loading and the warm-up, and
 * no later job; there it cannot be `ticked`, as there is no instance to tick yet. */
typedef struct NvigiRushlightFrameParameters {
    NvigiBaseStructure base;
    /* The job works only when rushlightTick is called. It needs evaluateAsync, and the ticking
     * thread must not wait for it. */
    bool ticked;
    /* Otherwise it starts one slice in every frame by itself. A slice of 0 is no budget. */
    uint32_t sliceMicroseconds;
    uint32_t frameMicroseconds;
} NvigiRushlightFrameParameters;

/* What VulkanParameters does not say about its queue. Chain it to the creation parameters. */
typedef struct NvigiRushlightQueueParameters {
    NvigiBaseStructure base;
    /* With -1, a queueCompute is taken to be of the first compute family without graphics, if there
     * is one, and a queue of the first family with both. */
    int32_t queueFamily;
    /* Called with true before each use of the queue and with false after it, on any thread. */
    void (*lockQueue)(bool lock, void* userData);
    void* lockQueueUserData;
} NvigiRushlightQueueParameters;
#define NVIGI_NEW_RushlightQueueParameters         \
    {.base = NVIGI_BASE(RushlightQueueParameters), \
     .queueFamily = -1}

enum {
    RushlightPresetGltf,
    RushlightPresetUnreal,
    RushlightPresetUnity,
    RushlightPresetGodot
};
enum {
    RushlightFormatPng,
    RushlightFormatKtx2,
    RushlightFormatDds
};
enum {
    RushlightPackingNone,
    RushlightPackingUncompressed,
    RushlightPackingCompressed
};

/* Makes the job a whole game material, from the prompt or from the input image. Chain it to
 * runtimeParameters. It delivers the albedo, the roughness and the metallic as images, and every
 * map in RUSHLIGHT_SLOT_MATERIAL. */
typedef struct NvigiRushlightTextureParameters {
    NvigiBaseStructure base;
    /* Null, or where all the maps, a glb and a preview are written, as the job's last phase. A
     * cancelled job writes nothing. */
    const char* utf8OutputFolder;
    uint32_t size; /* The side of a square result, or 0 for the instance's size. */
    uint32_t preset;
    uint32_t format;
    bool circularX;
    bool circularY;
    /* Version 2. */
    const char* utf8Name; /* What the files are named after, or null for the prompt. */
    uint32_t packing;     /* With any but None, the material has its four textures. */
} NvigiRushlightTextureParameters;
#define NVIGI_NEW_RushlightTextureParameters         \
    {.base = NVIGI_BASE(RushlightTextureParameters), \
     .circularX = true,                              \
     .circularY = true}

enum {
    RushlightTextureFormatRgba8,
    RushlightTextureFormatR8,
    RushlightTextureFormatBc7,
    RushlightTextureFormatBc5,
    RushlightTextureFormatBc4
};

/* Every mipmap level down to 1x1, the largest first, with no padding. Each starts with its top
 * row. */
typedef struct RushlightTexture {
    const uint8_t* data;
    size_t sizeInBytes;
    uint32_t mipLevels;
    uint32_t format;
    bool srgb;
} RushlightTexture;

/* The data of the output slot RUSHLIGHT_SLOT_MATERIAL. It lives as long as its delivery. */
#define RUSHLIGHT_SLOT_MATERIAL "material"
typedef struct NvigiRushlightMaterial {
    NvigiBaseStructure base;
    uint32_t width;
    uint32_t height;
    float heightScale; /* The height map's range, as a fraction of the longer side. */
    /* RGB: the lit picture and the albedo in sRGB, and normals with Y up. */
    const uint8_t* picture;
    const uint8_t* albedo;
    const uint8_t* normal;
    /* One channel each. */
    const uint8_t* roughness;
    const uint8_t* metallic;
    const uint8_t* occlusion;
    const uint16_t* heightMap;
    /* In the preset's conventions. The packed one has occlusion, roughness and metallic, or is
     * Unity's mask map. Compressed, they are BC7, BC5, BC7 and BC4. With no packing they are all
     * zero. */
    RushlightTexture albedoTexture;
    RushlightTexture normalTexture;
    RushlightTexture packedTexture;
    RushlightTexture heightTexture;
    /* Version 2. */
    int64_t seed;
    int64_t variationSeed; /* -1 unless it is a variation. */
    /* The paths that were written, if there was an output folder. */
    const char* const* utf8Files;
    size_t numFiles;
} NvigiRushlightMaterial;

typedef struct RushlightVideoFrame {
    uint32_t index; /* From 0. */
    uint32_t count;
    uint32_t fps;
    const NvigiInferenceDataImage* image; /* RGB. It lives for this call. */
} RushlightVideoFrame;

/* Makes the job a video of the instance's size, from a Wan or LTX-Video model, which without it
 * makes one frame. Chain it to runtimeParameters. An input image is the first frame, and the
 * delivered image is the last. */
typedef struct NvigiRushlightVideoParameters {
    NvigiBaseStructure base;
    uint32_t frames; /* Up to 1,024, or 0 for the model's own. */
    uint32_t fps;    /* Up to 120, or 0 for the model's own. */
    bool looping;    /* The last frame leads into the first. */
    const NvigiInferenceDataImage* endImage; /* Null, or the picture to end on. */
    /* Gets each frame as it is decoded, on the thread that delivers. Returning false cancels the
     * job. If it is null, the frames are kept and delivered in RUSHLIGHT_SLOT_VIDEO. */
    bool (*frameCallback)(const RushlightVideoFrame* frame, void* userData);
    void* frameUserData;
} NvigiRushlightVideoParameters;

/* The data of the output slot RUSHLIGHT_SLOT_VIDEO. It lives as long as its delivery. */
#define RUSHLIGHT_SLOT_VIDEO "video"
typedef struct NvigiRushlightVideo {
    NvigiBaseStructure base;
    uint32_t width;
    uint32_t height;
    uint32_t fps;
    uint32_t numFrames;
    const uint8_t* const* frames; /* Each is tightly packed rows of RGB, from the top. */
    int64_t seed;
} NvigiRushlightVideo;

/* It must live, with all that it points to, until its last delivery is over or a cancel or destroy
 * has returned. */
typedef struct NvigiInferenceExecutionContext {
    NvigiBaseStructure base;
    struct NvigiInferenceInstance* instance;
    NvigiInferenceDataSlotArray* inputs;
    /* Gets each delivery. Return `state` to continue, or Cancel to stop. Null to poll. */
    NvigiInferenceExecutionState (*callback)(const struct NvigiInferenceExecutionContext* context,
                                             NvigiInferenceExecutionState state, void* userData);
    NvigiBaseStructure* runtimeParameters;
    void* callbackUserData;
    /* Null, or slots with buffers to copy into. During a delivery it has every output. */
    NvigiInferenceDataSlotArray* outputs;
} NvigiInferenceExecutionContext;

/* Separate instances may be used at the same time. */
typedef struct NvigiInferenceInstance {
    NvigiBaseStructure base;
    void* data;
    /* The plugin's id. Thread safe. */
    NvigiPluginID (*getFeatureId)(void* data);
    /* The input slots. Thread safe. */
    const NvigiInferenceDataDescriptorArray* (*getInputSignature)(void* data);
    /* The output slots. Thread safe. */
    const NvigiInferenceDataDescriptorArray* (*getOutputSignature)(void* data);
    /* Runs a job, calling back on this thread. Not thread safe on one instance. */
    NvigiResult (*evaluate)(NvigiInferenceExecutionContext* context);
    /* Checks a job and starts it. NotReady while another runs or a result is unreleased. Not thread
     * safe on one instance. */
    NvigiResult (*evaluateAsync)(NvigiInferenceExecutionContext* context);
    /* Stops the job and waits for that: Canceled, or NoImplementation if none runs. A material
     * whose files are written has finished: that too is NoImplementation, and it is delivered as
     * Done. Not thread safe on one instance, but a callback may call it, and then it does not wait.
     */
    NvigiResult (*cancelAsyncEvaluation)(NvigiInferenceExecutionContext* context);
} NvigiInferenceInstance;

/* Its `base.next` is an NvigiIRushlight. */
typedef struct NvigiInferenceInterface {
    NvigiBaseStructure base;
    /* Loads a model and warms it up, which takes seconds. Thread safe. */
    NvigiResult (*createInstance)(const NvigiBaseStructure* parameters,
                                  NvigiInferenceInstance** instance);
    /* Cancels any job, and waits. Not thread safe on one instance, and not for a callback to call.
     */
    NvigiResult (*destroyInstance)(const NvigiInferenceInstance* instance);
    /* Lists the repository's models, as a CommonCapabilitiesAndRequirements. Not thread safe. */
    NvigiResult (*getCapsAndRequirements)(NvigiBaseStructure** capabilities,
                                          const NvigiBaseStructure* parameters);
} NvigiInferenceInterface;

typedef struct NvigiIPolledInferenceInterface {
    NvigiBaseStructure base;
    /* Ok and the pending delivery's state, or NotReady. With `wait` it waits while a job runs.
     * Thread safe. */
    NvigiResult (*getResults)(NvigiInferenceExecutionContext* context, bool wait,
                              NvigiInferenceExecutionState* state);
    /* Ends the delivery. Pass its state to continue, or Cancel to stop. Thread safe. */
    NvigiResult (*releaseResults)(NvigiInferenceExecutionContext* context,
                                  NvigiInferenceExecutionState state);
} NvigiIPolledInferenceInterface;

/* ---- Sharing a GPU ---- */

enum {
    NvigiPrioritizeCompute,
    NvigiBalance,
    NvigiPrioritizeGraphics
};

/* From NVIGI_PLUGIN_HWI_COMMON. The mode is the whole process's, and holds from the next
 * evaluation. Thread safe. */
typedef struct NvigiIHWICommon {
    NvigiBaseStructure base;
    NvigiResult (*SetGpuInferenceSchedulingMode)(uint32_t mode);
    NvigiResult (*GetGpuInferenceSchedulingMode)(uint32_t* mode);
} NvigiIHWICommon;

/* ---- What rushlight adds ---- */

enum {
    RushlightJobNone, /* The instance has started none. */
    RushlightJobRunning,
    RushlightJobDone,
    RushlightJobCancelled,
    RushlightJobFailed
};

/* An instance's running job, or else its last. A call that starts a job resets it before it
 * returns, and a job's outcome is here before its last delivery. */
typedef struct NvigiRushlightStatus {
    NvigiBaseStructure base;
    uint32_t state; /* RushlightJob */
    /* These three are as in RushlightProgress. */
    uint32_t picture;
    uint32_t stage;
    float fraction;
    /* Those of the image that is being made or delivered. Passing them back makes it again. */
    int64_t seed;
    int64_t variationSeed; /* -1 unless it is a variation. */
    NvigiResult result;    /* Ok, Canceled, or why the job failed. */
    char message[1024];    /* Empty unless it failed. */
} NvigiRushlightStatus;

/* Fills a struct that was started with NVIGI_NEW(RushlightStatus), and returns at once. Thread
 * safe, and a callback may call it. */
NvigiResult rushlightGetStatus(const NvigiInferenceInstance* instance,
                               NvigiRushlightStatus* status);

/* The message of the calling thread's last failed call, cut to 1,023 bytes, or "". It lasts until
 * another call fails on this thread. A background job's failure is in its RushlightStatus. */
const char* rushlightGetLastError(void);

/* Allows the instance's job one slice of this length, and returns at once. Thread safe. */
NvigiResult rushlightTick(const NvigiInferenceInstance* instance, uint32_t microseconds);

/* Replaces the instance's maxVRAM, and returns at once. A running job keeps to it from its next
 * step. Thread safe. */
NvigiResult rushlightSetMaxVRAM(const NvigiInferenceInstance* instance, const char* maxVRAM);

enum {
    RushlightModeTextToPicture,
    RushlightModePictureToPicture,
    RushlightModeControlled
};

typedef struct RushlightDeviceFit {
    char name[16];
    uint64_t peakBytes;
    uint64_t budgetBytes;
} RushlightDeviceFit;

typedef struct NvigiRushlightFit {
    NvigiBaseStructure base;
    /* Inputs. `devices` is null for this machine, or another's free GiB, as in "cuda0=8,cpu=32". */
    uint32_t mode;
    float cfgScale;
    const char* devices;
    /* Outputs, in the terms of SDCreationParameters. A tile size of 0 is no tiling. */
    bool fits;
    bool streamLayers;
    bool temporalTiling;
    uint32_t vaeTileSize;
    char backend[256];
    char paramsBackend[256];
    uint32_t numDevices;
    RushlightDeviceFit devicesUsed[16];
} NvigiRushlightFit;
#define NVIGI_NEW_RushlightFit         \
    {.base = NVIGI_BASE(RushlightFit), \
     .cfgScale = 1.0f}

/* Plans for the instance that these creation parameters would make, without loading it. If nothing
 * fits it returns InsufficientResources, and describes what comes closest. To plan a video, chain
 * its RushlightVideoParameters to them. Thread safe. */
NvigiResult rushlightFit(NvigiPluginID plugin, const NvigiBaseStructure* parameters,
                         NvigiRushlightFit* fit);

/* The functions above, for a host whose core is NVIDIA's, and which does not link to rushlight. It
 * is the `base.next` of each plugin's InferenceInterface: check its type, then cast it. */
typedef struct NvigiIRushlight {
    NvigiBaseStructure base;
    NvigiResult (*tick)(const NvigiInferenceInstance* instance, uint32_t microseconds);
    NvigiResult (*getStatus)(const NvigiInferenceInstance* instance, NvigiRushlightStatus* status);
    const char* (*getLastError)(void);
    NvigiResult (*setMaxVRAM)(const NvigiInferenceInstance* instance, const char* maxVRAM);
    NvigiResult (*fit)(NvigiPluginID plugin, const NvigiBaseStructure* parameters,
                       NvigiRushlightFit* fit);
} NvigiIRushlight;

#ifdef __cplusplus
}
#endif
#endif
