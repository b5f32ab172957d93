/* The structs that pass between a core and its plugins, as far as the mock core needs them. */
#pragma once
#include "rushlight.h"

typedef struct NvigiString {
    char* data;
    size_t length;
} NvigiString;

typedef struct NvigiInterfaceInfo {
    NvigiBaseStructure base;
    NvigiUID uid;
    uint32_t version;
} NvigiInterfaceInfo;

typedef struct NvigiInterfaceInfoVector {
    NvigiInterfaceInfo* data_;
    size_t size_;
    size_t capacity;
} NvigiInterfaceInfoVector;

typedef struct NvigiPluginInfo {
    NvigiBaseStructure base;
    NvigiPluginID id;
    NvigiVersion pluginVersion;
    NvigiVersion pluginAPI;
    NvigiVersion minOS;
    NvigiVersion minDriver;
    uint32_t minGPUArch;
    uint32_t requiredVendor;
    NvigiString description;
    NvigiString author;
    NvigiString build;
    NvigiInterfaceInfoVector interfaces;
    uint64_t minSystemFlags;
} NvigiPluginInfo;

struct NvigiIFramework {
    NvigiBaseStructure base;
    bool (*addInterface)(NvigiPluginID, void*, uint32_t);
    void* (*getInterface)(NvigiPluginID, const NvigiUID*, uint32_t, const char*);
    bool (*releaseInterface)(NvigiPluginID, const NvigiUID*);
};

struct NvigiILog {
    NvigiBaseStructure base;
    void (*logva)(uint32_t, int32_t, const char*, int32_t, const char*, int32_t, const char*,
                  const char*, ...);
};
