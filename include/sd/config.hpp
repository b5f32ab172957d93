// The options of sd.hpp's instances and jobs. rushlight.h has each one's range.
#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "../nvigi.hpp"
#include "../nvigi_sd.h"
#include "output.hpp"

namespace nvigi::sd {

// Callbacks return false to cancel, and must not throw. `preview` is null, or the image so far.
using JobProgressCallback = std::function<bool(const JobProgress& progress, const Image* preview)>;
using VideoFrameCallback = std::function<bool(Image frame, uint32_t index, uint32_t count)>;

namespace sd_detail {

inline uint32_t microseconds(std::chrono::microseconds duration) {
    return uint32_t(std::clamp<int64_t>(duration.count(), 0, UINT32_MAX));
}

inline RushlightFrameParameters frame_share(std::chrono::microseconds slice,
                                            std::chrono::microseconds frame) {
    RushlightFrameParameters parameters;
    parameters.sliceMicroseconds = microseconds(slice);
    parameters.frameMicroseconds = microseconds(frame);
    return parameters;
}

}  // namespace sd_detail

struct ModelConfig {
    std::string guid;
    std::string model_path;
    std::string max_vram;
    std::string backend_spec;
    std::string params_backend_spec;
    CommonCreationParameters common;
    SDCreationParameters sd;
    std::optional<RushlightFrameParameters> frame_budget;
    JobProgressCallback on_progress;

    ModelConfig& set_resolution(int width, int height) {
        sd.width = width;
        sd.height = height;
        return *this;
    }

    ModelConfig& set_threads(int threads) {
        sd.nThreads = threads;
        common.numThreads = threads;
        return *this;
    }

    ModelConfig& set_vram(size_t megabytes) {
        common.vramBudgetMB = megabytes;
        return *this;
    }

    ModelConfig& set_max_vram_spec(std::string_view spec) {
        max_vram = spec;
        return *this;
    }

    ModelConfig& set_backend_spec(std::string_view spec) {
        backend_spec = spec;
        return *this;
    }

    ModelConfig& set_params_backend_spec(std::string_view spec) {
        params_backend_spec = spec;
        return *this;
    }

    ModelConfig& set_flash_attention(bool enabled) {
        sd.flashAttention = enabled;
        return *this;
    }

    ModelConfig& set_stream_layers(bool enabled) {
        sd.streamLayers = enabled;
        return *this;
    }

    ModelConfig& set_eager_load(bool enabled) {
        sd.eagerLoad = enabled;
        return *this;
    }

    ModelConfig& set_mmap(bool enabled) {
        sd.enableMmap = enabled;
        return *this;
    }

    ModelConfig& set_vae_tiling(const SDVaeTilingParameters& tiling) {
        sd.vaeTiling = tiling;
        return *this;
    }

    // Loading and the warm-up work for one slice in every frame. It does not hold for later jobs.
    ModelConfig& set_frame_budget(std::chrono::microseconds slice,
                                  std::chrono::microseconds frame) {
        frame_budget = sd_detail::frame_share(slice, frame);
        return *this;
    }

    // It is called on the thread that creates the instance.
    ModelConfig& set_progress_callback(JobProgressCallback callback) {
        on_progress = std::move(callback);
        return *this;
    }
};

// Whose file names, channel packing and direction of normals a material follows.
enum class MaterialPreset : uint32_t {
    eGltf = RushlightPresetGltf,
    eUnreal = RushlightPresetUnreal,
    eUnity = RushlightPresetUnity,
    eGodot = RushlightPresetGodot
};

enum class MapPacking : uint32_t {
    eNone = RushlightPackingNone,
    eUncompressed = RushlightPackingUncompressed,
    eCompressed = RushlightPackingCompressed
};

enum class MapFileFormat : uint32_t {
    ePng = RushlightFormatPng,
    eKtx2 = RushlightFormatKtx2,
    eDds = RushlightFormatDds
};

// Makes the job a whole material, from the prompt or from the input image.
struct MaterialConfig {
    uint32_t size = 0;  // Its side, or 0 for the instance's size.
    MaterialPreset preset = MaterialPreset::eGltf;
    MapPacking packing = MapPacking::eNone;  // With any other it has textures with mipmaps.
    bool circular_x = true;
    bool circular_y = true;
    std::string folder;  // Empty, or where its files are written.
    std::string name;    // Of those files. Empty is the prompt.
    MapFileFormat format = MapFileFormat::ePng;
};

// Makes the job a video. An input image is its first frame.
struct VideoConfig {
    // For both, 0 is the model's own.
    uint32_t frames = 0;
    uint32_t fps = 0;
    bool looping = false;
    Image end_image;
    // If it is set, it gets each frame on the progress callback's thread, and none is kept.
    VideoFrameCallback on_frame;
};

struct LoraConfig {
    std::string path;  // Absolute, or relative to the model card's folder.
    float strength = 1;
};

struct RuntimeConfig {
    std::string negative_prompt;
    SDRuntimeParameters sd;
    RushlightRuntimeParameters extras;
    RushlightFrameParameters frame_budget;
    Image mask;
    Image control_image;
    std::vector<LoraConfig> loras;
    std::optional<MaterialConfig> material;
    std::optional<VideoConfig> video;
    JobProgressCallback on_progress;

    RuntimeConfig& set_steps(int steps) {
        sd.steps = steps;
        return *this;
    }

    RuntimeConfig& set_cfg_scale(float scale) {
        sd.cfgScale = scale;
        return *this;
    }

    RuntimeConfig& set_seed(int64_t seed) {
        sd.seed = seed;
        return *this;
    }

    RuntimeConfig& set_strength(float strength) {
        sd.strength = strength;
        return *this;
    }

    RuntimeConfig& set_clip_skip(int layer) {
        sd.clipSkip = layer;
        return *this;
    }

    RuntimeConfig& set_sample_method(SDSampleMethod method) {
        sd.sampleMethod = method;
        return *this;
    }

    RuntimeConfig& set_scheduler(SDScheduler scheduler) {
        sd.scheduler = scheduler;
        return *this;
    }

    RuntimeConfig& set_batch_count(int count) {
        sd.batchCount = count;
        return *this;
    }

    RuntimeConfig& set_negative_prompt(std::string_view prompt) {
        negative_prompt = prompt;
        return *this;
    }

    RuntimeConfig& set_literal_prompts(bool enabled) {
        extras.literalPrompts = enabled;
        return *this;
    }

    RuntimeConfig& set_fast(bool enabled) {
        extras.fast = enabled;
        return *this;
    }

    RuntimeConfig& set_circular(bool x, bool y) {
        extras.circularX = x;
        extras.circularY = y;
        return *this;
    }

    // Varies the seed's image by a strength from 0 to 1. A seed of -1 is a new one.
    RuntimeConfig& set_variation(float strength, int64_t seed = -1) {
        extras.variationStrength = strength;
        extras.variationSeed = seed;
        return *this;
    }

    // The input image is inpainted where this is white.
    RuntimeConfig& set_mask(Image image) {
        mask = std::move(image);
        return *this;
    }

    RuntimeConfig& set_mask_blur(float sigma) {
        extras.maskBlur = sigma;
        return *this;
    }

    RuntimeConfig& set_invert_mask(bool enabled) {
        extras.invertMask = enabled;
        return *this;
    }

    // The model sees only the masked area and this many pixels around it, at the instance's size.
    RuntimeConfig& set_only_masked(uint32_t padding) {
        extras.onlyMasked = true;
        extras.maskPadding = padding;
        return *this;
    }

    RuntimeConfig& set_outpaint(RushlightMargins margins) {
        extras.outpaint = margins;
        return *this;
    }

    RuntimeConfig& set_control_image(Image image) {
        control_image = std::move(image);
        return *this;
    }

    RuntimeConfig& set_control_strength(float strength) {
        extras.controlStrength = strength;
        return *this;
    }

    RuntimeConfig& add_lora(std::string_view path, float strength = 1) {
        loras.push_back({std::string(path), strength});
        return *this;
    }

    RuntimeConfig& set_material(MaterialConfig config) {
        material = std::move(config);
        return *this;
    }

    RuntimeConfig& set_video(VideoConfig config) {
        video = std::move(config);
        return *this;
    }

    // The job works only in the slices that AsyncOperation::tick allows.
    RuntimeConfig& set_ticked(bool enabled) {
        frame_budget.ticked = enabled;
        return *this;
    }

    // The job paces itself instead, to one slice in every frame.
    RuntimeConfig& set_frame_budget(std::chrono::microseconds slice,
                                    std::chrono::microseconds frame) {
        frame_budget = sd_detail::frame_share(slice, frame);
        return *this;
    }

    // It is called on the thread of `generate`, or for a background job on the library's.
    RuntimeConfig& set_progress_callback(JobProgressCallback callback) {
        on_progress = std::move(callback);
        return *this;
    }

    // The progress callback gets them, if the model card has a `taesd`.
    RuntimeConfig& set_previews(bool enabled) {
        extras.previews = enabled;
        return *this;
    }
};

// The requests that Instance::fit plans for.
struct FitConfig {
    uint32_t mode = RushlightModeTextToPicture;
    float cfg_scale = 1;
    // Empty for this machine, or another's free GiB, as in "cuda0=8,cpu=32".
    std::string devices;
    std::optional<uint32_t> video_frames;
};

}  // namespace nvigi::sd
