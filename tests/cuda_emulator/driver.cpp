// The emulator: a stand-in for NVIDIA's driver library, for tests. It runs the kernels' own sources
// on the host through device.h, so that the real executor can be tested without a GPU.
//
// Fresh memory is full of NaN, and ends at a guard page. Anything that is still allocated when the
// last context is released aborts the process.
//
// The variable CUDA_EMULATOR holds quirks, which change the emulated machine:
//   old-driver    the driver is for CUDA 11.8
//   graphics      the driver is for CUDA 12.5, and has CUDA-in-Graphics
//   old-gpu       compute capability 7
//   two-gpus      a second GPU
//   small-shared  47 KiB of shared memory for each block
//   small-memory  little more than 512 MiB of memory
//   crowded       it reports more free memory than it grants
//   lost          waiting for a stream fails
//   peak          each GPU's peak allocation is printed when the last context is released
#include "device.h"

#include <sys/mman.h>

#include <functional>
#include <mutex>

#include "../../kernels/cuda/attention.cu"
#include "../../kernels/cuda/elementwise.cu"
#include "../../kernels/cuda/norm.cu"
#include "../../kernels/cuda/repack.cu"
#include "../../kernels/cuda/gemm.cu"

namespace {

// Values of `CUresult`.
enum {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    INVALID_CONTEXT = 201,
    NOT_FOUND = 500,
    LAUNCH_FAILED = 719,
    STREAM_CAPTURE_UNSUPPORTED = 900,
};

// Values of `CUdevice_attribute`.
enum {
    MAX_SHARED_MEMORY_PER_BLOCK = 8,
    MULTIPROCESSOR_COUNT = 16,
    COMPUTE_CAPABILITY_MAJOR = 75,
};

constexpr int LIMIT_SHMEM_SIZE = 7;
constexpr u32 CIG_D3D12_COMMAND_QUEUE = 1;
constexpr u32 MAX_GRID_Y_Z = 65535;
constexpr size_t PAGE_BYTES = 4096;

// A context handle is the address of its GPU.
struct Gpu {
    size_t allocated_bytes;
    size_t peak_bytes;
};

// `CUctxCigParam`.
struct CigParam {
    u32 shared_data_type;
    void* shared_data;
};

// `CUctxCreateParams`.
struct ContextCreateParams {
    void* exec_affinity_params;
    int exec_affinity_count;
    CigParam* cig_params;
};

using Graph = std::vector<std::function<void()>>;

std::mutex driver_mutex;
Gpu gpus[2];
std::map<char*, size_t> allocation_sizes;
size_t live_handles;
size_t live_contexts;
bool has_cig_context;
thread_local std::vector<Gpu*> context_stack;
thread_local Graph* capturing_graph;

bool has_quirk(const char* word) {
    const char* quirks = getenv("CUDA_EMULATOR");
    return quirks && strstr(quirks, word);
}

size_t total_memory() { return has_quirk("small-memory") ? (512 << 20) + (64 << 10) : 8ull << 30; }
size_t allocatable_memory() { return has_quirk("crowded") ? 5 << 20 : total_memory(); }
size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }
Gpu& current_gpu() { return *context_stack.back(); }

void* allocate_guarded(size_t requested_bytes) {
    const size_t bytes = round_up(requested_bytes, 16);
    const size_t usable_bytes = round_up(bytes, PAGE_BYTES);
    void* mapping = mmap(nullptr, usable_bytes + PAGE_BYTES, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char* guard_page = (char*)mapping + usable_bytes;
    mprotect(guard_page, PAGE_BYTES, PROT_NONE);
    char* address = guard_page - bytes;
    memset(address, 0xFF, bytes);

    allocation_sizes[address] = bytes;
    Gpu& gpu = current_gpu();
    gpu.allocated_bytes += bytes;
    gpu.peak_bytes = std::max(gpu.peak_bytes, gpu.allocated_bytes);
    return address;
}

int free_guarded(char* address) {
    const size_t bytes = allocation_sizes.at(address);
    const size_t usable_bytes = round_up(bytes, PAGE_BYTES);
    allocation_sizes.erase(address);
    current_gpu().allocated_bytes -= bytes;
    return munmap(address + bytes - usable_bytes, usable_bytes + PAGE_BYTES);
}

int create_handle(void** out, void* object) {
    *out = object;
    live_handles++;
    return SUCCESS;
}

template <class T> int destroy_handle(T* object) {
    delete object;
    live_handles--;
    return SUCCESS;
}

int release_context() {
    live_contexts--;
    if (live_contexts > 0) {
        return SUCCESS;
    }
    if (!allocation_sizes.empty() || live_handles > 0) {
        emulator::fail("something was left on the GPU");
    }
    if (has_quirk("peak")) {
        fprintf(stderr, "peaks %zu %zu\n", gpus[0].peak_bytes, gpus[1].peak_bytes);
    }
    return SUCCESS;
}

// `cuCtxCreate_v4`, which is found through `cuGetProcAddress_v2`.
int create_cig_context(void** out, ContextCreateParams* params, u32, int) {
    const CigParam* cig = params->cig_params;
    if (!cig || cig->shared_data_type != CIG_D3D12_COMMAND_QUEUE) {
        return INVALID_VALUE;
    }
    *out = &gpus[0];
    context_stack.push_back(&gpus[0]);
    live_contexts++;
    has_cig_context = true;
    return SUCCESS;
}

// `cuCtxGetLimit`, likewise.
int get_context_limit(size_t* value, int limit) {
    *value = 47 << 10;
    return has_cig_context && limit == LIMIT_SHMEM_SIZE ? SUCCESS : INVALID_VALUE;
}

}  // namespace

#define LOCK_DRIVER() std::lock_guard<std::mutex> guard(driver_mutex)

// Starts a call that needs a current context, and cannot be captured in a graph.
#define LOCK_DRIVER_IN_CONTEXT()           \
    LOCK_DRIVER();                         \
    if (context_stack.empty()) {           \
        return INVALID_CONTEXT;            \
    }                                      \
    if (capturing_graph) {                 \
        return STREAM_CAPTURE_UNSUPPORTED; \
    }

extern "C" {

// The driver and its devices.

int cuInit(u32) {
    LOCK_DRIVER();
    return SUCCESS;
}

int cuDriverGetVersion(int* version) {
    LOCK_DRIVER();
    if (has_quirk("old-driver")) {
        *version = 11080;
    } else if (has_quirk("graphics")) {
        *version = 12050;
    } else {
        *version = 12040;
    }
    return SUCCESS;
}

int cuGetProcAddress_v2(const char* name, void** out, int, i64, void*) {
    LOCK_DRIVER();
    if (!has_quirk("graphics")) {
        *out = nullptr;
    } else if (strcmp(name, "cuCtxCreate") == 0) {
        *out = (void*)create_cig_context;
    } else {
        *out = (void*)get_context_limit;
    }
    return SUCCESS;
}

int cuDeviceGetCount(int* count) {
    LOCK_DRIVER();
    *count = has_quirk("two-gpus") ? 2 : 1;
    return SUCCESS;
}

int cuDeviceGet(int* device, int ordinal) {
    LOCK_DRIVER();
    *device = ordinal;
    return SUCCESS;
}

int cuDeviceGetName(char* name, int len, int) {
    LOCK_DRIVER();
    snprintf(name, len, "Emulator");
    return SUCCESS;
}

int cuDeviceGetAttribute(int* value, int attribute, int) {
    LOCK_DRIVER();
    switch (attribute) {
    case COMPUTE_CAPABILITY_MAJOR:
        *value = has_quirk("old-gpu") ? 7 : 8;
        break;
    case MULTIPROCESSOR_COUNT:
        *value = 4;
        break;
    case MAX_SHARED_MEMORY_PER_BLOCK:
        *value = has_quirk("small-shared") ? 47 << 10 : 48 << 10;
        break;
    default:
        *value = 0;
    }
    return SUCCESS;
}

// Contexts.

int cuDevicePrimaryCtxRetain(void** context, int device) {
    LOCK_DRIVER();
    *context = &gpus[device];
    live_contexts++;
    return SUCCESS;
}

int cuDevicePrimaryCtxRelease_v2(int) {
    LOCK_DRIVER();
    return release_context();
}

int cuCtxDestroy_v2(void*) {
    LOCK_DRIVER();
    if (!has_cig_context) {
        emulator::fail("a context of the host's was destroyed");
    }
    has_cig_context = false;
    return release_context();
}

int cuCtxPushCurrent_v2(Gpu* context) {
    LOCK_DRIVER();
    context_stack.push_back(context);
    return SUCCESS;
}

int cuCtxPopCurrent_v2(void** out) {
    LOCK_DRIVER();
    *out = context_stack.back();
    context_stack.pop_back();
    return SUCCESS;
}

int cuCtxGetDevice(int* device) {
    LOCK_DRIVER_IN_CONTEXT();
    *device = &current_gpu() - gpus;
    return SUCCESS;
}

int cuCtxSynchronize() {
    LOCK_DRIVER_IN_CONTEXT();
    return SUCCESS;
}

// Memory.

int cuMemGetInfo_v2(size_t* free, size_t* total) {
    LOCK_DRIVER_IN_CONTEXT();
    *total = total_memory();
    *free = total_memory() - min(current_gpu().allocated_bytes, total_memory());
    return SUCCESS;
}

int cuMemAlloc_v2(void** out, size_t bytes) {
    LOCK_DRIVER_IN_CONTEXT();
    if (bytes == 0) {
        return INVALID_VALUE;
    }
    if (current_gpu().allocated_bytes + bytes > allocatable_memory()) {
        return OUT_OF_MEMORY;
    }
    *out = allocate_guarded(bytes);
    return SUCCESS;
}

int cuMemFree_v2(char* address) {
    LOCK_DRIVER_IN_CONTEXT();
    return free_guarded(address);
}

int cuMemHostAlloc(void** out, size_t bytes, u32) {
    LOCK_DRIVER_IN_CONTEXT();
    return create_handle(out, new char[bytes]);
}

int cuMemFreeHost(char* address) {
    LOCK_DRIVER_IN_CONTEXT();
    delete[] address;
    live_handles--;
    return SUCCESS;
}

int cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, void*) {
    LOCK_DRIVER_IN_CONTEXT();
    memcpy(to, from, bytes);
    return SUCCESS;
}

int cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, void*) {
    LOCK_DRIVER_IN_CONTEXT();
    memcpy(to, from, bytes);
    return SUCCESS;
}

// Streams. Work runs when it is queued, so a stream is only a handle.

int cuCtxGetStreamPriorityRange(int* lowest, int* highest) {
    LOCK_DRIVER_IN_CONTEXT();
    *lowest = 0;
    *highest = -4;
    return SUCCESS;
}

int cuStreamCreateWithPriority(void** out, u32, int priority) {
    LOCK_DRIVER_IN_CONTEXT();
    return create_handle(out, new int(priority));
}

int cuStreamDestroy_v2(int* stream) {
    LOCK_DRIVER_IN_CONTEXT();
    return destroy_handle(stream);
}

int cuStreamSynchronize(void*) {
    LOCK_DRIVER_IN_CONTEXT();
    return has_quirk("lost") ? LAUNCH_FAILED : SUCCESS;
}

// Modules and launches. A module is its PTX, which is only searched for the kernels' names.

int cuModuleLoadData(void** out, const char* ptx) {
    LOCK_DRIVER_IN_CONTEXT();
    return create_handle(out, new std::string(ptx));
}

int cuModuleUnload(std::string* module) {
    LOCK_DRIVER_IN_CONTEXT();
    return destroy_handle(module);
}

int cuModuleGetFunction(void** out, std::string* ptx, const char* name) {
    LOCK_DRIVER_IN_CONTEXT();
    if (ptx->find(std::string(".entry ") + name + "(") == std::string::npos) {
        return NOT_FOUND;
    }
    const bool needs_48_kib = strstr(name, "gemm") && strstr(name, "_128_");
    if (needs_48_kib && (has_quirk("small-shared") || has_cig_context)) {
        return INVALID_VALUE;
    }
    *out = &emulator::kernels.at(name);
    return SUCCESS;
}

int cuLaunchKernel(emulator::Kernel* kernel, u32 x, u32 y, u32 z, u32 threads, u32, u32, u32, void*,
                   void** params, void**) {
    LOCK_DRIVER();
    if (context_stack.empty()) {
        return INVALID_CONTEXT;
    }
    const bool is_valid_grid = x > 0 && y > 0 && z > 0 && y <= MAX_GRID_Y_Z && z <= MAX_GRID_Y_Z;
    if (threads != kernel->threads || !is_valid_grid) {
        return INVALID_VALUE;
    }
    const i64* argument_words = (const i64*)params[0];
    const std::vector<i64> arguments(argument_words, argument_words + kernel->argument_bytes / 8);
    const int first_block = *(const int*)params[1];
    auto launch = [=] {
        emulator::first_block = first_block;
        gridDim = {x, y, z};
        blockDim = {threads, 1, 1};
        for (u32 i = 0; i < x * y * z; i++) {
            blockIdx = {i % x, i / x % y, i / x / y};
            emulator::run_block(*kernel, arguments.data());
        }
    };
    if (capturing_graph) {
        capturing_graph->push_back(launch);
    } else {
        launch();
    }
    return SUCCESS;
}

// Graphs.

int cuStreamBeginCapture_v2(void*, int) {
    LOCK_DRIVER_IN_CONTEXT();
    capturing_graph = new Graph;
    return SUCCESS;
}

int cuStreamEndCapture(void*, void** out) {
    LOCK_DRIVER();
    Graph* graph = capturing_graph;
    capturing_graph = nullptr;
    return create_handle(out, graph);
}

int cuGraphInstantiateWithFlags(void** out, Graph* graph, i64) {
    LOCK_DRIVER_IN_CONTEXT();
    return create_handle(out, new Graph(*graph));
}

int cuGraphDestroy(Graph* graph) {
    LOCK_DRIVER_IN_CONTEXT();
    return destroy_handle(graph);
}

int cuGraphExecDestroy(Graph* graph) {
    LOCK_DRIVER_IN_CONTEXT();
    return destroy_handle(graph);
}

int cuGraphLaunch(Graph* graph, void*) {
    LOCK_DRIVER_IN_CONTEXT();
    for (const auto& launch : *graph) {
        launch();
    }
    return SUCCESS;
}

}  // extern "C"
