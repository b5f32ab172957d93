// What the test hosts need of the system: loading a library, and counting threads and memory.
#pragma once

#include <fstream>
#include <string>

#include "check.hpp"

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
// These follow windows.h.
#include <psapi.h>
#include <tlhelp32.h>
#undef interface

constexpr const char* LIBRARY_EXTENSION = ".dll";
// Rayon's work queues share a garbage collector, which is a static and cannot be freed.
constexpr int BYTES_LEFT_BY_UNLOADING = 14 << 10;

inline void* open_library(const char* path) {
    return LoadLibraryA(path);
}

inline void* find_export(void* library, const char* name) {
    return (void*)GetProcAddress((HMODULE)library, name);
}

// NVIDIA's core fails if a plugin is still in memory afterwards.
inline void close_library(void* library) {
    CHECK(FreeLibrary((HMODULE)library));
    char path[MAX_PATH];
    CHECK(GetModuleFileNameA((HMODULE)library, path, MAX_PATH) == 0);
}

inline long thread_count() {
    HANDLE snapshot = CreateToolhelp32Snapshot(TH32CS_SNAPTHREAD, 0);
    THREADENTRY32 thread = {sizeof thread};
    long count = 0;
    for (bool found = Thread32First(snapshot, &thread); found;
         found = Thread32Next(snapshot, &thread)) {
        count += thread.th32OwnerProcessID == GetCurrentProcessId();
    }
    CloseHandle(snapshot);
    return count;
}

inline long heap_bytes() {
    PROCESS_HEAP_ENTRY entry = {};
    long bytes = 0;
    while (HeapWalk(GetProcessHeap(), &entry)) {
        bytes += entry.wFlags & PROCESS_HEAP_ENTRY_BUSY ? entry.cbData : 0;
    }
    return bytes;
}

inline long resident_bytes() {
    PROCESS_MEMORY_COUNTERS counters;
    CHECK(GetProcessMemoryInfo(GetCurrentProcess(), &counters, sizeof counters));
    return counters.WorkingSetSize;
}

#else
#include <dlfcn.h>
#include <malloc.h>

constexpr const char* LIBRARY_EXTENSION = ".so";
// The library stays mapped for as long as a thread that has called it lives.
constexpr int BYTES_LEFT_BY_UNLOADING = 0;

inline void* open_library(const char* path) {
    return dlopen(path, RTLD_NOW);
}

inline void* find_export(void* library, const char* name) {
    return dlsym(library, name);
}

inline void close_library(void* library) {
    CHECK(dlclose(library) == 0);
}

// A number from /proc/self/status.
inline long process_status(const std::string& key) {
    std::ifstream status("/proc/self/status");
    std::string word;
    while (word != key) {
        CHECK(status >> word);
    }
    long value = 0;
    CHECK(status >> value);
    return value;
}

inline long thread_count() {
    return process_status("Threads:");
}

inline long heap_bytes() {
    auto info = mallinfo2();
    return info.uordblks + info.hblkhd;
}

inline long resident_bytes() {
    malloc_trim(0);
    return process_status("VmRSS:") * 1024;
}
#endif
