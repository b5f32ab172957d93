// How sd.hpp's calls fail.
#pragma once

#include <iterator>
#include <string>
#include <utility>
#include <variant>

#include "../nvigi.hpp"

namespace nvigi::sd {

class Error {
public:
    // `message` is empty if the plugin gave none, as NVIDIA's does not.
    Error(Result code, const std::string& call, const std::string& message = {})
        : code_(code), what_(call + ": " + (message.empty() ? describe(code) : message)) {}
    Result code() const {
        return code_;
    }
    const std::string& what() const {
        return what_;
    }
    // Whether the model card's filter has blocked the prompt or the picture.
    bool is_blocked() const {
        return code_ == RushlightResultBlocked;
    }

private:
    static std::string describe(Result code) {
        // In the order of NvigiResult.
        static const char* const names[] = {
            "no error", "the driver is out of date", "the system is out of date",
            "no plugins were found", "a parameter is invalid", "there is no supported hardware",
            "an interface is missing", "a library is missing", "the state is invalid",
            "an exception", "a JSON error", "an RPC error", "insufficient resources", "not ready",
            "the plugin is out of date", "a plugin's id is duplicated", "not implemented",
            "not found", "timed out", "permission denied", "it already exists", "an I/O error",
            "no space", "read-only", "busy", "out of range", "it would block", "interrupted",
            "cancelled", "connection refused", "the network is unreachable", "end of file"};
        size_t index = code >> 24;
        return index < std::size(names) ? names[index] : "result " + std::to_string(code);
    }

    Result code_;
    std::string what_;
};

// A value or an Error, like C++23's std::expected.
template <class T>
class Expected {
public:
    Expected(T value) : content_(std::move(value)) {}
    Expected(Error error) : content_(std::move(error)) {}
    bool has_value() const {
        return content_.index() == 0;
    }
    explicit operator bool() const {
        return has_value();
    }
    T& value() & {
        return std::get<0>(content_);
    }
    T value() && {
        return std::move(value());
    }
    T& operator*() {
        return value();
    }
    T* operator->() {
        return &value();
    }
    const Error& error() const {
        return std::get<1>(content_);
    }

private:
    std::variant<T, Error> content_;
};

}  // namespace nvigi::sd
