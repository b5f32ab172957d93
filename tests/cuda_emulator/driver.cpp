// The emulator: a stand-in for NVIDIA's driver library, for tests. It runs the kernels' own sources
// on the host through device.h, so that the real executor can be tested without a GPU.
//
// Fresh memory is full of NaN, and ends at a guard page. Anything that is still allocated when the
// last context is released aborts the process.
//
// The variable CUDA_EMULATOR holds quirks, which change the emulated machine:
//   old-driver      the driver is for CUDA 11.8
//   graphics        the driver is for CUDA 12.5, and has CUDA-in-Graphics
//   sm=N            the compute capability, 86 by default
//   processors=N    the multiprocessors, 4 by default
//   two-gpus        a second GPU
//   slow-first      the first is of another make, and ten times slower
//   small-shared    47 KiB of shared memory for each block
//   small-memory    little more than 512 MiB of memory
//   crowded=N       it grants only N MiB, whatever it reports
//   lost            waiting for a stream always fails
//   lost-once       the first graph that is launched twice loses the context
//   peak            each GPU's peak allocation is printed when the last context is released
//   report          so are each kernel's launches, threads, shared memory and bank conflicts
//
// These plant a fault in each kernel whose name has TEXT in it:
//   wrong=TEXT      its last block does not run
//   reordered=TEXT  it is right, but sums in another order
//   slow=TEXT       it is ten times slower
//   failing=TEXT    it cannot be launched
//   faulting=TEXT   it loses the context
//   aborting=TEXT   it kills the process
#include "hopper.h"

#include <sys/mman.h>

#include <chrono>
#include <mutex>
#include <sstream>
#include <thread>

#include "../../kernels/cuda/kernels.cu"

namespace {

// Values of `CUresult`.
enum {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    INVALID_CONTEXT = 201,
    INVALID_PTX = 218,
    NOT_FOUND = 500,
    LAUNCH_OUT_OF_RESOURCES = 701,
    LAUNCH_FAILED = 719,
    STREAM_CAPTURE_UNSUPPORTED = 900,
};

// Values of `CUdevice_attribute`.
enum {
    MULTIPROCESSOR_COUNT = 16,
    COMPUTE_CAPABILITY_MAJOR = 75,
    COMPUTE_CAPABILITY_MINOR = 76,
    MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97,
};

constexpr int LIMIT_SHMEM_SIZE = 7;
constexpr u32 CIG_D3D12_COMMAND_QUEUE = 1;
constexpr u32 MAX_GRID_Y_Z = 65535;
constexpr size_t PAGE_BYTES = 4096;
constexpr size_t GPU_PAGE_BYTES = 2 << 20;
constexpr u32 DEFAULT_SHARED_BYTES = 48 << 10;

// A context handle is the address of its GPU.
struct Gpu {
    // As the driver does, it rounds each allocation past 1 MiB up to whole pages, and packs the
    // smaller ones into pages that they share.
    size_t large_bytes;
    size_t small_bytes;
    size_t peak_bytes;
    int retained;
    // A fault stays until the context is destroyed.
    bool is_lost;
};

struct KernelReport {
    size_t launches;
    u32 threads;
    u32 shared_bytes;
    emulator::BankCounts banks;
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

// `CUlaunchConfig`. Its one attribute allows a dependent launch.
struct LaunchConfig {
    Dim3 grid, block;
    u32 shared_bytes;
    void* stream;
    const void* attributes;
    u32 attribute_count;
};

struct Graph {
    std::vector<std::function<void()>> launches;
    int runs = 0;
};

std::mutex driver_mutex;
Gpu gpus[2];
std::map<char*, size_t> allocation_sizes;
size_t live_handles;
size_t live_contexts;
bool has_cig_context;
thread_local std::vector<Gpu*> context_stack;
thread_local Graph* capturing_graph;
thread_local void* capturing_stream;
std::map<void*, bool> own_streams;
std::map<const emulator::Kernel*, u32> shared_limits;
std::map<std::string, KernelReport> reports;
bool has_been_lost;

// What follows each quirk that starts with `prefix`.
std::vector<std::string> quirks_after(const std::string& prefix) {
    const char* quirks = getenv("CUDA_EMULATOR");
    std::istringstream words(quirks ? quirks : "");
    std::vector<std::string> found;
    for (std::string word; words >> word;) {
        if (word.rfind(prefix, 0) == 0) found.push_back(word.substr(prefix.size()));
    }
    return found;
}

bool has_quirk(const char* word) {
    const auto rests = quirks_after(word);
    return std::find(rests.begin(), rests.end(), "") != rests.end();
}

size_t quirk_number(const char* prefix, size_t otherwise) {
    const auto numbers = quirks_after(prefix);
    return numbers.empty() ? otherwise : std::stoul(numbers[0]);
}

bool is_planted(const char* fault, const emulator::Kernel* kernel) {
    const auto texts = quirks_after(fault);
    const auto is_in_name = [&](const std::string& text) {
        return strstr(kernel->name, text.c_str());
    };
    return std::any_of(texts.begin(), texts.end(), is_in_name);
}

size_t total_memory() { return has_quirk("small-memory") ? (512 << 20) + (64 << 10) : 8ull << 30; }
size_t allocatable_memory() { return quirk_number("crowded=", total_memory() >> 20) << 20; }
size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }
Gpu& current_gpu() { return *context_stack.back(); }
int compute_capability() { return quirk_number("sm=", 86); }

u32 max_shared_bytes() {
    if (has_quirk("small-shared")) return 47 << 10;
    const std::map<int, u32> kibibytes = {{75, 64}, {80, 163}, {90, 227}};
    return (kibibytes.count(compute_capability()) ? kibibytes.at(compute_capability()) : 99) << 10;
}

size_t allocated_bytes(const Gpu& gpu) {
    return gpu.large_bytes + round_up(gpu.small_bytes, GPU_PAGE_BYTES);
}

// `sign` is 1 for an allocation, and -1 when it is freed.
void count_allocation(Gpu& gpu, size_t bytes, int sign) {
    if (bytes > GPU_PAGE_BYTES / 2) {
        gpu.large_bytes += sign * round_up(bytes, GPU_PAGE_BYTES);
    } else {
        gpu.small_bytes += sign * round_up(bytes, 512);
    }
}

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
    count_allocation(gpu, bytes, 1);
    gpu.peak_bytes = std::max(gpu.peak_bytes, allocated_bytes(gpu));
    return address;
}

int free_guarded(char* address) {
    const size_t bytes = allocation_sizes.at(address);
    const size_t usable_bytes = round_up(bytes, PAGE_BYTES);
    allocation_sizes.erase(address);
    count_allocation(current_gpu(), bytes, -1);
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
    for (const auto& [name, report] : reports) {
        fprintf(stderr, "kernel %s %zu %u %u %llu %llu\n", name.c_str(), report.launches,
                report.threads, report.shared_bytes, report.banks.passes,
                report.banks.ideal_passes);
    }
    reports.clear();
    return SUCCESS;
}

// Work runs when it is queued, unless its stream is being captured.
int enqueue(void* stream, std::function<void()> work) {
    if (context_stack.empty()) {
        return INVALID_CONTEXT;
    }
    if (capturing_graph && stream == capturing_stream) {
        capturing_graph->launches.push_back(work);
    } else if (!current_gpu().is_lost) {
        work();
    }
    return current_gpu().is_lost ? LAUNCH_FAILED : SUCCESS;
}

struct Launch {
    const emulator::Kernel* kernel;
    Dim3 grid;
    u32 shared_bytes;
    std::vector<i64> arguments;
    int first_block, end_block;

    void operator()() const {
        if (is_planted("aborting=", kernel)) {
            _Exit(134);
        }
        if (is_planted("faulting=", kernel)) {
            current_gpu().is_lost = true;
            return;
        }
        const auto started = std::chrono::steady_clock::now();
        run_blocks();
        if (is_planted("slow=", kernel) || (has_quirk("slow-first") && &current_gpu() == gpus)) {
            std::this_thread::sleep_for(9 * (std::chrono::steady_clock::now() - started));
        }
    }

    void run_blocks() const {
        emulator::first_block = first_block;
        emulator::end_block = end_block;
        emulator::shared_bytes = shared_bytes;
        emulator::reverses_sums = is_planted("reordered=", kernel);
        gridDim = grid;
        blockDim = {kernel->threads, 1, 1};
        KernelReport* report = has_quirk("report") ? &reports[kernel->name] : nullptr;
        if (report && report->launches++ == 0) {
            report->threads = kernel->threads;
            report->shared_bytes = shared_bytes;
        }
        const u32 blocks = grid.x * grid.y * grid.z - is_planted("wrong=", kernel);
        for (u32 i = 0; i < blocks; i++) {
            blockIdx = {i % grid.x, i / grid.x % grid.y, i / grid.x / grid.y};
            // Counting is slow, and one block stands for all.
            const bool counts = report && report->launches == 1 && i == 0;
            emulator::bank_counts = counts ? &report->banks : nullptr;
            memset(emulator::shared_memory, 0xFF, shared_bytes);
            emulator::mbarriers.clear();
            emulator::run_block(*kernel, arguments.data());
            emulator::end_block_accesses();
        }
    }
};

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

int cuDeviceGetName(char* name, int len, int device) {
    LOCK_DRIVER();
    snprintf(name, len, has_quirk("slow-first") && device == 0 ? "Slow emulator" : "Emulator");
    return SUCCESS;
}

int cuDeviceGetAttribute(int* value, int attribute, int) {
    LOCK_DRIVER();
    switch (attribute) {
    case COMPUTE_CAPABILITY_MAJOR:
        *value = compute_capability() / 10;
        break;
    case COMPUTE_CAPABILITY_MINOR:
        *value = compute_capability() % 10;
        break;
    case MULTIPROCESSOR_COUNT:
        *value = quirk_number("processors=", 4);
        break;
    case MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
        *value = max_shared_bytes();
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
    gpus[device].retained++;
    live_contexts++;
    return SUCCESS;
}

int cuDevicePrimaryCtxRelease_v2(int device) {
    LOCK_DRIVER();
    if (--gpus[device].retained == 0) {
        gpus[device].is_lost = false;
    }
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
    *free = total_memory() - min(allocated_bytes(current_gpu()), total_memory());
    return current_gpu().is_lost ? LAUNCH_FAILED : SUCCESS;
}

int cuMemAlloc_v2(void** out, size_t bytes) {
    LOCK_DRIVER_IN_CONTEXT();
    if (bytes == 0) {
        return INVALID_VALUE;
    }
    if (allocated_bytes(current_gpu()) + bytes > allocatable_memory()) {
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
    create_handle(out, new int(priority));
    own_streams[*out] = true;
    return SUCCESS;
}

int cuStreamDestroy_v2(int* stream) {
    LOCK_DRIVER_IN_CONTEXT();
    own_streams.erase(stream);
    return destroy_handle(stream);
}

int cuStreamSynchronize(void*) {
    LOCK_DRIVER_IN_CONTEXT();
    return has_quirk("lost") || current_gpu().is_lost ? LAUNCH_FAILED : SUCCESS;
}

// Modules and launches. A module is its PTX, which is only searched for its target and its
// kernels' names.

int cuModuleLoadData(void** out, const char* ptx) {
    LOCK_DRIVER_IN_CONTEXT();
    char* suffix;
    const int target = strtol(strstr(ptx, ".target sm_") + strlen(".target sm_"), &suffix, 10);
    if (*suffix == 'a' ? compute_capability() != target : compute_capability() < target) {
        return INVALID_PTX;
    }
    // Without its wait, a dependent launch would race.
    const bool waits = strstr(ptx, "griddepcontrol.wait");
    if (waits ? target < 90 : compute_capability() >= 90) {
        return INVALID_PTX;
    }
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
    *out = &emulator::kernels.at(name);
    shared_limits.emplace(&emulator::kernels.at(name), DEFAULT_SHARED_BYTES);
    return SUCCESS;
}

// The one attribute that is set is the limit of a launch's shared memory.
int cuFuncSetAttribute(const emulator::Kernel* kernel, int, int bytes) {
    LOCK_DRIVER_IN_CONTEXT();
    shared_limits[kernel] = bytes;
    const u32 limit = has_cig_context ? 47 << 10 : max_shared_bytes();
    return (u32)bytes <= limit ? SUCCESS : INVALID_VALUE;
}

int cuLaunchKernelEx(const LaunchConfig* config, const emulator::Kernel* kernel, void** params,
                     void**) {
    LOCK_DRIVER();
    const auto [x, y, z] = config->grid;
    const u32 threads = config->block.x;
    const u32 shared_bytes = config->shared_bytes;
    if (config->attribute_count > 0 && compute_capability() < 90) {
        return INVALID_VALUE;
    }
    const bool is_valid_grid = x > 0 && y > 0 && z > 0 && y <= MAX_GRID_Y_Z && z <= MAX_GRID_Y_Z;
    if (threads != kernel->threads || !is_valid_grid || shared_bytes > shared_limits.at(kernel)) {
        return INVALID_VALUE;
    }
    if (is_planted("failing=", kernel)) {
        return LAUNCH_OUT_OF_RESOURCES;
    }
    const i64* words = (const i64*)params[0];
    const std::vector<i64> arguments(words, words + kernel->argument_bytes / 8);
    const int first_block = *(const int*)params[1];
    const int end_block = *(const int*)params[2];
    return enqueue(config->stream,
                   Launch{kernel, config->grid, shared_bytes, arguments, first_block, end_block});
}

// Graphs.

// The legacy stream cannot be captured, and a host's must not be.
int cuStreamBeginCapture_v2(void* stream, int) {
    LOCK_DRIVER_IN_CONTEXT();
    if (!own_streams.count(stream)) {
        return STREAM_CAPTURE_UNSUPPORTED;
    }
    capturing_stream = stream;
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

int cuGraphLaunch(Graph* graph, void* stream) {
    LOCK_DRIVER_IN_CONTEXT();
    if (graph->runs++ > 0 && has_quirk("lost-once") && !has_been_lost) {
        current_gpu().is_lost = has_been_lost = true;
    }
    for (const auto& launch : graph->launches) {
        enqueue(stream, launch);
    }
    return SUCCESS;
}

}  // extern "C"

#include "cublas.h"
#include "tensor_maps.h"
