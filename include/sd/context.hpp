// From a RuntimeConfig to the C ABI's structs.
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "collector.hpp"
#include "config.hpp"

namespace nvigi::sd {
namespace sd_detail {

inline const char* c_str_or_null(const std::string& text) {
    return text.empty() ? nullptr : text.c_str();
}

// The user data is a JobProgressCallback.
inline bool report_progress(const RushlightProgress* report, void* user_data) noexcept {
    auto& callback = *static_cast<JobProgressCallback*>(user_data);
    JobProgress progress{report->fraction, JobStage(report->stage), report->picture};
    if (!report->preview) {
        return callback(progress, nullptr);
    }
    Image preview = copy_image(*report->preview);
    return callback(progress, &preview);
}

// The user data is a VideoFrameCallback.
inline bool give_frame(const RushlightVideoFrame* frame, void* user_data) noexcept {
    auto& callback = *static_cast<VideoFrameCallback*>(user_data);
    return callback(copy_image(*frame->image), frame->index, frame->count);
}

inline void describe_image(const Image& source, CpuData& bytes, InferenceDataImage& image) {
    bytes = {source.data.size(), source.data.data()};
    image.bytes = bytes;
    image.w = source.width;
    image.h = source.height;
    image.c = source.channels;
}

struct ImageView {
    // `otherwise` stands in for an empty image.
    const InferenceDataImage* of(const Image& source, const InferenceDataImage* otherwise) {
        describe_image(source, bytes, image);
        return source.data.empty() ? otherwise : &image;
    }

    CpuData bytes;
    InferenceDataImage image;
};

}  // namespace sd_detail

// An execution context with all that it points to. It points into itself, so keep it on the heap.
struct AsyncContext {
    AsyncContext() = default;
    AsyncContext(const AsyncContext&) = delete;
    AsyncContext& operator=(const AsyncContext&) = delete;

    // `initial` is empty for text-to-image.
    void fill(InferenceInstance* instance, Image initial, std::string_view text,
              const RuntimeConfig& config) {
        config_ = config;
        fill_inputs(std::move(initial), text);
        runtime = config.sd;
        chain_extras();
        if (config.frame_budget.ticked || config.frame_budget.sliceMicroseconds > 0) {
            runtime.chain(config_.frame_budget);
        }
        if (config_.material) {
            chain_material(*config_.material);
        }
        if (config_.video) {
            chain_video(*config_.video);
        }
        exec_ctx.instance = instance;
        exec_ctx.inputs = &inputs;
        exec_ctx.runtimeParameters = runtime;
    }

    // Copies all of the current delivery into `output`.
    void collect() {
        if (exec_ctx.outputs) {
            sd_detail::Collector collector;
            collector.start(*exec_ctx.outputs, output);
            collector.copy(SIZE_MAX);
        }
    }

    std::string prompt;
    std::string negative_prompt;
    Image input;
    CpuData buffers[3];
    InferenceDataText texts[2];
    InferenceDataImage image;
    std::vector<InferenceDataSlot> slots;
    InferenceDataSlotArray inputs;
    SDRuntimeParameters runtime;
    RushlightRuntimeParameters extras;
    InferenceExecutionContext exec_ctx;
    Output output;

private:
    void fill_inputs(Image initial, std::string_view text) {
        prompt = text;
        buffers[0] = {prompt.size() + 1, prompt.c_str()};
        texts[0].utf8Text = buffers[0];

        negative_prompt = config_.negative_prompt;
        buffers[1] = {negative_prompt.size() + 1, negative_prompt.c_str()};
        texts[1].utf8Text = buffers[1];

        input = std::move(initial);
        sd_detail::describe_image(input, buffers[2], image);

        slots = {{kSDDataSlotPrompt, texts[0]},
                 {kSDDataSlotNegativePrompt, texts[1]},
                 {kSDDataSlotInputImage, image}};
        inputs = {slots.size(), slots.data()};
    }

    // What the host has put in the config's `extras` stays, unless the config replaces it.
    void chain_extras() {
        extras = config_.extras;
        extras.mask = mask_.of(config_.mask, extras.mask);
        extras.controlImage = control_image_.of(config_.control_image, extras.controlImage);
        loras_.clear();
        for (const LoraConfig& lora : config_.loras) {
            loras_.push_back({lora.path.c_str(), lora.strength});
        }
        if (!loras_.empty()) {
            extras.loras = loras_.data();
            extras.numLoras = loras_.size();
        }
        if (config_.on_progress) {
            extras.progressCallback = sd_detail::report_progress;
            extras.progressUserData = &config_.on_progress;
        }
        runtime.chain(extras);
    }

    void chain_material(const MaterialConfig& material) {
        texture_ = {};
        texture_.size = material.size;
        texture_.preset = uint32_t(material.preset);
        texture_.packing = uint32_t(material.packing);
        texture_.circularX = material.circular_x;
        texture_.circularY = material.circular_y;
        texture_.utf8OutputFolder = sd_detail::c_str_or_null(material.folder);
        texture_.utf8Name = sd_detail::c_str_or_null(material.name);
        texture_.format = uint32_t(material.format);
        runtime.chain(texture_);
    }

    void chain_video(VideoConfig& video) {
        video_ = {};
        video_.frames = video.frames;
        video_.fps = video.fps;
        video_.looping = video.looping;
        video_.endImage = end_image_.of(video.end_image, nullptr);
        if (video.on_frame) {
            video_.frameCallback = sd_detail::give_frame;
            video_.frameUserData = &video.on_frame;
        }
        runtime.chain(video_);
    }

    RuntimeConfig config_;
    sd_detail::ImageView mask_;
    sd_detail::ImageView control_image_;
    sd_detail::ImageView end_image_;
    std::vector<RushlightLora> loras_;
    RushlightTextureParameters texture_;
    RushlightVideoParameters video_;
};

}  // namespace nvigi::sd
