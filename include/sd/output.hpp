// What sd.hpp's jobs give. Each struct owns its pixels.
//
// Hosts say `using namespace nvigi::sd`, so no name here is one that a game is likely to have.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "../rushlight.h"

namespace nvigi::sd {

// Tightly packed rows of 8-bit RGB or RGBA, from the top. A material's grey maps have one channel.
struct Image {
    std::vector<uint8_t> data;
    int width = 0;
    int height = 0;
    int channels = 0;
};

enum class MapTextureFormat : uint32_t {
    eRgba8 = RushlightTextureFormatRgba8,
    eR8 = RushlightTextureFormatR8,
    eBc7 = RushlightTextureFormatBc7,
    eBc5 = RushlightTextureFormatBc5,
    eBc4 = RushlightTextureFormatBc4
};

// Every mipmap level down to 1x1, the largest first, with no padding.
struct MapTexture {
    std::vector<uint8_t> data;
    uint32_t mip_levels = 0;
    MapTextureFormat format{};
    bool srgb = false;
};

struct MaterialMaps {
    int width = 0;
    int height = 0;
    Image picture;  // The lit picture that the maps were made from.
    Image albedo;
    Image normal;  // Y is up.
    Image roughness;
    Image metallic;
    Image occlusion;
    std::vector<uint16_t> height_map;
    float height_scale = 0;  // The height map's range, as a fraction of the longer side.
    // In the preset's conventions, and empty without packing. The packed one has occlusion,
    // roughness and metallic, or is Unity's mask map.
    MapTexture albedo_texture;
    MapTexture normal_texture;
    MapTexture packed_texture;
    MapTexture height_texture;
    std::vector<std::string> files;  // What was written, if there was a folder.
};

struct VideoFrames {
    std::vector<Image> frames;
    uint32_t fps = 0;
};

// The first image, with whatever else the job generated. A material's is its albedo, and a video's
// its last frame.
struct Output : Image {
    std::vector<Image> rest;  // The batch's other images.
    // A Marigold model's maps or a material's, as RGB.
    Image roughness;
    Image metallic;
    std::optional<MaterialMaps> material;
    std::optional<VideoFrames> video;  // Unless its frames went to a callback.
    // The first image's. Each later one adds 1 to the seed or, in a variation, to that seed.
    int64_t seed = -1;
    int64_t variation_seed = -1;  // -1 unless it is a variation.
};

enum class JobStage : uint32_t {
    eOther = RushlightStageOther,
    eEncodingText = RushlightStageEncodingText,
    eEncodingImage = RushlightStageEncodingImage,
    eSampling = RushlightStageSampling,
    eDecoding = RushlightStageDecoding,
    eUpscaling = RushlightStageUpscaling,
    eMakingMaps = RushlightStageMakingMaps,
    eSaving = RushlightStageSaving,
    eLoading = RushlightStageLoading
};

struct JobProgress {
    // Of the whole job, for a progress bar. It never falls, and is 1 only on success.
    float fraction = 0;
    JobStage stage = JobStage::eOther;
    uint32_t picture = 0;  // Its index in the batch.
};

}  // namespace nvigi::sd
