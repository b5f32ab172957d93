// Copying a delivery out of the plugin's memory, a part at a time.
#pragma once

#include <algorithm>
#include <deque>
#include <functional>
#include <vector>

#include "../nvigi.hpp"
#include "../nvigi_sd.h"
#include "output.hpp"

namespace nvigi::sd::sd_detail {

// A struct that has no C++ namesake, or null.
template <class T>
const T* find_slot(const InferenceDataSlotArray& slots, const char* key, const UID& type) {
    for (size_t i = 0; i < slots.count; i++) {
        const InferenceDataSlot& slot = slots.items[i];
        if (slot.key && slot.data && std::strcmp(slot.key, key) == 0 && slot.data->type == type) {
            return reinterpret_cast<const T*>(slot.data);
        }
    }
    return nullptr;
}

inline const uint8_t* pixels_of(const NvigiBaseStructure* bytes) {
    return static_cast<const uint8_t*>(castTo<CpuData>(bytes)->buffer);
}

inline Image copy_image(const NvigiInferenceDataImage& image) {
    const uint8_t* pixels = pixels_of(image.bytes);
    size_t size = size_t(image.w) * image.h * image.c;
    return {{pixels, pixels + size}, image.w, image.h, image.c};
}

class Collector {
public:
    // Plans the copies. Until they are done, the delivery must live and `output` must not move.
    void start(const InferenceDataSlotArray& slots, Output& output) {
        if (!output.data.empty()) {
            add_slot(slots, kSDDataSlotOutputImage, output.rest.emplace_back());
            return;
        }
        add_slot(slots, kSDDataSlotOutputImage, output);
        add_slot(slots, kSDDataSlotOutputRoughnessImage, output.roughness);
        add_slot(slots, kSDDataSlotOutputMetallicImage, output.metallic);
        if (auto* material = find_slot<NvigiRushlightMaterial>(slots, RUSHLIGHT_SLOT_MATERIAL,
                                                               NVIGI_TYPE_RushlightMaterial)) {
            add_material(*material, output.material.emplace(MaterialMaps{}));
        }
        if (auto* video = find_slot<NvigiRushlightVideo>(slots, RUSHLIGHT_SLOT_VIDEO,
                                                         NVIGI_TYPE_RushlightVideo)) {
            add_video(*video, output.video.emplace(VideoFrames{}));
        }
    }

    // Copies no more than this, and says whether that was the last of it.
    bool copy(size_t max_bytes) {
        while (!copies_.empty() && copies_.front()(max_bytes)) {
            copies_.pop_front();
        }
        return copies_.empty();
    }

private:
    template <class T>
    void add(const T* source, size_t count, std::vector<T>& target) {
        copies_.push_back([source, count, &target](size_t& allowance) {
            target.reserve(count);
            const T* next = source + target.size();
            size_t part = std::min<size_t>(count - target.size(), allowance / sizeof(T));
            target.insert(target.end(), next, next + part);
            allowance -= part * sizeof(T);
            return target.size() == count;
        });
    }

    void add_image(const uint8_t* pixels, int width, int height, int channels, Image& target) {
        target.width = width;
        target.height = height;
        target.channels = channels;
        add(pixels, size_t(width) * height * channels, target.data);
    }

    void add_slot(const InferenceDataSlotArray& slots, const char* key, Image& target) {
        const InferenceDataImage* image{};
        if (slots.findAndValidateSlot(key, &image)) {
            add_image(pixels_of(image->bytes), image->w, image->h, image->c, target);
        }
    }

    void add_texture(const RushlightTexture& texture, MapTexture& target) {
        target.mip_levels = texture.mipLevels;
        target.format = MapTextureFormat(texture.format);
        target.srgb = texture.srgb;
        add(texture.data, texture.sizeInBytes, target.data);
    }

    void add_material(const NvigiRushlightMaterial& material, MaterialMaps& target) {
        int width = int(material.width);
        int height = int(material.height);
        target.width = width;
        target.height = height;
        target.height_scale = material.heightScale;
        target.files.assign(material.utf8Files, material.utf8Files + material.numFiles);
        add_image(material.picture, width, height, 3, target.picture);
        add_image(material.albedo, width, height, 3, target.albedo);
        add_image(material.normal, width, height, 3, target.normal);
        add_image(material.roughness, width, height, 1, target.roughness);
        add_image(material.metallic, width, height, 1, target.metallic);
        add_image(material.occlusion, width, height, 1, target.occlusion);
        add(material.heightMap, size_t(width) * height, target.height_map);
        add_texture(material.albedoTexture, target.albedo_texture);
        add_texture(material.normalTexture, target.normal_texture);
        add_texture(material.packedTexture, target.packed_texture);
        add_texture(material.heightTexture, target.height_texture);
    }

    void add_video(const NvigiRushlightVideo& video, VideoFrames& target) {
        target.fps = video.fps;
        target.frames.resize(video.numFrames);
        for (uint32_t i = 0; i < video.numFrames; i++) {
            add_image(video.frames[i], int(video.width), int(video.height), 3, target.frames[i]);
        }
    }

    // Each takes what it copies off the allowance, and says whether it has finished.
    std::deque<std::function<bool(size_t&)>> copies_;
};

}  // namespace nvigi::sd::sd_detail
