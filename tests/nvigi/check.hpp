// Assertions, and the captured log that they print and search.
#pragma once

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <string>

#include "rushlight.h"

inline std::mutex log_mutex;
inline std::string log_text;
inline std::atomic<int> logged_errors;

[[noreturn]] inline void fail_check(const char* file, int line, const char* condition) {
    std::fprintf(stderr, "%s%s:%d: %s\n", log_text.c_str(), file, line, condition);
    std::_Exit(1);
}

#define CHECK(condition)                                \
    do {                                                \
        if (!(condition)) {                             \
            fail_check(__FILE__, __LINE__, #condition); \
        }                                               \
    } while (0)

// The call returns NvigiResult<code>.
#define CHECK_RESULT(code, ...) CHECK((__VA_ARGS__) == NvigiResult##code)
#define CHECK_OK(...) CHECK_RESULT(Ok, __VA_ARGS__)

// The call returns NvigiResult<code>, and logs an error that contains `text`.
#define CHECK_ERROR(code, text, ...)          \
    do {                                      \
        clear_log();                          \
        int errors_before = logged_errors;    \
        CHECK_RESULT(code, __VA_ARGS__);      \
        CHECK(logged_errors > errors_before); \
        CHECK(logged(text));                  \
    } while (0)

inline void on_log(uint32_t type, const char* line) {
    std::lock_guard guard(log_mutex);
    // Exactly one line, with its newline.
    CHECK(std::strchr(line, '\n') == line + std::strlen(line) - 1);
    log_text += line;
    if (type == NvigiLogType_eError) {
        logged_errors++;
    }
}

inline void clear_log() {
    std::lock_guard guard(log_mutex);
    log_text.clear();
}

inline bool logged(const std::string& text) {
    std::lock_guard guard(log_mutex);
    return log_text.find(text) != std::string::npos;
}
