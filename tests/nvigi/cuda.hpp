// The CUDA plugin. These cases run on the CUDA driver emulator.
#include <set>

#include "host.hpp"

TEST_CASE(cuda_old_driver) {
    Library library;
    auto preferences = test_preferences();
    NvigiPluginAndSystemInformation* information{};
    CHECK_OK(library.init(&preferences, &information, NVIGI_SDK_VERSION));
    CHECK_RESULT(DriverOutOfDate, information->detectedPlugins[1]->status);
    CHECK_OK(library.shutdown());
}

TEST_CASE(cuda_plugin) {
    Library library;
    auto preferences = test_preferences();
    NvigiPluginAndSystemInformation* information{};
    CHECK_OK(library.init(&preferences, &information, NVIGI_SDK_VERSION));
    CHECK_OK(information->detectedPlugins[1]->status);
    CHECK(information->detectedAdapters[0]->vendor == NvigiVendorId_eNVDA);
    CHECK(information->detectedAdapters[0]->dedicatedMemoryInMB == 8192);
    CHECK_OK(library.shutdown());

    Core core(CUDA);
    Creation creation;
    NvigiCudaParameters cuda = NVIGI_NEW(CudaParameters);
    creation.common.base.next = &cuda.base;
    cuda.device = 7;
    CHECK_ERROR(InvalidState, "cuda7", core.try_create(creation));
    cuda.device = 0;
    auto* instance = core.create(creation);
    CHECK(logged("running on cuda0"));
    CHECK(same_uid(instance->getFeatureId(instance->data), CUDA));
    write_file("cuda.raw", Job(instance).generate());
}

// A host's own use of the driver, and its memory callbacks.
namespace cuda_host {

inline std::set<void*> allocated;
// The size of each allocation that has been reported and not yet freed.
inline std::map<void*, size_t> reported;

template <class... Arguments>
int call(const char* name, Arguments... arguments) {
    static void* driver = open_library("libcuda.so");
    auto function = (int (*)(Arguments...))find_export(driver, name);
    return function(arguments...);
}

inline int32_t allocate(void** out, size_t size, int32_t, bool, bool, void* user_context) {
    CHECK(user_context == &allocated);
    CHECK(call("cuMemAlloc_v2", out, size) == 0);
    allocated.insert(*out);
    return 0;
}

inline int32_t release(void* pointer, void*) {
    CHECK(allocated.erase(pointer) == 1);
    return call("cuMemFree_v2", pointer);
}

inline void report_allocation(void* pointer, size_t size, void*) {
    reported[pointer] = size;
}

inline void report_release(void* pointer, size_t size, void* user_context) {
    CHECK(user_context == &reported);
    CHECK(reported.at(pointer) == size);
    reported.erase(pointer);
}

}  // namespace cuda_host

// The emulator has two GPUs. It aborts if the library destroys anything of the host's, or leaks
// anything of its own.
TEST_CASE(cuda_shared_context) {
    using namespace cuda_host;
    const int gpu = 1;
    NvigiCudaParameters cuda = NVIGI_NEW(CudaParameters);
    void* popped{};
    CHECK(call("cuDevicePrimaryCtxRetain", &cuda.context, gpu) == 0);
    CHECK(call("cuCtxPushCurrent_v2", cuda.context) == 0);
    CHECK(call("cuStreamCreateWithPriority", &cuda.stream, 0, 0) == 0);
    CHECK(call("cuCtxPopCurrent_v2", &popped) == 0);

    cuda.cudaMallocCallback = allocate;
    cuda.cudaMallocUserContext = &allocated;
    cuda.cudaFreeCallback = release;
    cuda.cudaMallocReportCallback = report_allocation;
    cuda.cudaFreeReportCallback = report_release;
    cuda.cudaFreeReportUserContext = &reported;

    // Only Windows has CUDA-in-Graphics, so this queue is never used.
    NvigiD3D12Parameters graphics = NVIGI_NEW(D3D12Parameters);
    graphics.queue = (ID3D12CommandQueue*)&graphics;
    cuda.base.next = &graphics.base;
    {
        Core core(CUDA);
        Creation creation;
        creation.common.base.next = &cuda.base;
        auto* instance = core.create(creation);
        CHECK(logged("running on cuda1"));
        CHECK(logged("no CUDA-in-Graphics"));
        CHECK(!allocated.empty());
        CHECK(allocated.size() == reported.size());
        CHECK_OK(core.sd->destroyInstance(instance));
        CHECK(allocated.empty());
        CHECK(reported.empty());
    }
    CHECK(call("cuCtxPushCurrent_v2", cuda.context) == 0);
    CHECK(call("cuStreamDestroy_v2", cuda.stream) == 0);
    CHECK(call("cuDevicePrimaryCtxRelease_v2", gpu) == 0);
}
