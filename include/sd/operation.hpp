// A job in the background, as a frame loop drives it.
#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <utility>

#include "handles.hpp"

namespace nvigi::sd {

// Only cancelling waits, and destroying it cancels.
class AsyncOperation {
public:
    // A larger result takes several polls, so that no frame stalls on it.
    static constexpr size_t kMaxBytesPerPoll = 4 << 20;

    AsyncOperation(std::shared_ptr<Handles> handles, std::unique_ptr<AsyncContext> context)
        : handles_(std::move(handles)), context_(std::move(context)) {
        handles_->has_operation = true;
    }
    AsyncOperation(AsyncOperation&&) = default;
    AsyncOperation& operator=(AsyncOperation&& other) {
        cancel();
        handles_ = std::move(other.handles_);
        context_ = std::move(other.context_);
        state_ = std::move(other.state_);
        return *this;
    }
    ~AsyncOperation() {
        cancel();
    }

    // Allows one slice of work of this length, and returns at once. From then on the job works only
    // when it is ticked. NVIDIA's plugin does not wait for ticks.
    void tick(std::chrono::microseconds slice) {
        if (is_running() && handles_->rushlight) {
            handles_->rushlight->tick(handles_->c_instance(), sd_detail::microseconds(slice));
        }
    }

    // NVIDIA's plugin reports none until the result is there.
    JobProgress progress() const {
        auto status = is_running() ? handles_->status() : std::nullopt;
        if (!status) {
            return state_.last_progress;
        }
        return {status->fraction, JobStage(status->stage), status->picture};
    }

    // Call it once a frame. It returns the result once.
    std::optional<Output> try_get_result() {
        if (!is_running()) {
            return std::nullopt;
        }
        poll();
        if (!is_complete() || is_failed()) {
            return std::nullopt;
        }
        return std::move(context_->output);
    }
    // Whether try_get_result has seen the job end, successfully or not, or it was cancelled.
    bool is_complete() const {
        return state_.is_complete;
    }
    bool is_failed() const {
        return state_.error.has_value();
    }
    // Why it failed, if it has. After a cancel the code is kResultCanceled.
    const std::optional<Error>& error() const {
        return state_.error;
    }

    // Drops the job and its result, and says whether that stopped it. If the job had ended first it
    // did not, and a material's files may have been written.
    bool cancel() {
        if (!is_running()) {
            return false;
        }
        InferenceExecutionContext* context = &context_->exec_ctx;
        Result result = handles_->instance->cancelAsyncEvaluation(context);
        if (result == kResultTimedOut) {
            complete(handles_->last_error(result, "cancelAsyncEvaluation"));
            handles_->abandoned.push_back(std::move(context_));
            return false;
        }
        complete(Error(kResultCanceled, "evaluateAsync"));
        InferenceExecutionState delivered{};
        if (!NVIGI_FAILED(handles_->polled->getResults(context, false, &delivered))) {
            handles_->polled->releaseResults(context, delivered);
        }
        return result == kResultCanceled;
    }

private:
    struct State {
        // That of a delivery which is being copied.
        std::optional<InferenceExecutionState> delivered;
        sd_detail::Collector collector;
        bool is_complete = false;
        std::optional<Error> error;
        JobProgress last_progress;
    };

    bool is_running() const {
        return context_ && !is_complete();
    }

    static bool has_image(InferenceExecutionState delivered) {
        return delivered == kInferenceExecutionStateDone ||
               delivered == kInferenceExecutionStateDataPending;
    }

    // Copies a part of the pending delivery, if there is one, and releases it after the last.
    void poll() {
        if (!state_.delivered && !receive()) {
            return;
        }
        if (!state_.collector.copy(kMaxBytesPerPoll)) {
            return;
        }
        InferenceExecutionState delivered = *std::exchange(state_.delivered, std::nullopt);
        handles_->polled->releaseResults(&context_->exec_ctx, delivered);
        if (delivered == kInferenceExecutionStateDone) {
            complete(std::nullopt);
            state_.last_progress.fraction = 1;
        } else if (!has_image(delivered)) {
            complete(failure(delivered));
        }
    }

    bool receive() {
        InferenceExecutionContext& context = context_->exec_ctx;
        InferenceExecutionState delivered{};
        if (NVIGI_FAILED(handles_->polled->getResults(&context, false, &delivered))) {
            return false;
        }
        state_.delivered = delivered;
        if (has_image(delivered) && context.outputs) {
            handles_->record_seeds(*context_);
            state_.collector.start(*context.outputs, context_->output);
        }
        return true;
    }

    Error failure(InferenceExecutionState delivered) const {
        if (delivered == kInferenceExecutionStateCancel) {
            return Error(kResultCanceled, "evaluateAsync");
        }
        if (auto status = handles_->status()) {
            return Error(status->result, "evaluateAsync", status->message);
        }
        return Error(kResultInvalidState, "evaluateAsync", "the job failed, and the log says why");
    }

    void complete(std::optional<Error> error) {
        state_.last_progress = progress();
        state_.error = std::move(error);
        state_.is_complete = true;
        handles_->has_operation = false;
    }

    std::shared_ptr<Handles> handles_;
    std::unique_ptr<AsyncContext> context_;
    State state_;
};

}  // namespace nvigi::sd
