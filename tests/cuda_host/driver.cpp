// A stand-in for NVIDIA's driver library, for tests. It runs the kernels' own sources on the model in device.h, so
// the real executor can be tested where there is no card.
//
// Fresh memory is full of NaN, and ends at a page that cannot be touched. Whatever is still allocated when the
// context is released aborts the process. CUDA_MODEL holds words that change the machine: old-driver, old-card,
// small-shared, small-memory, lost, two-cards, graphics (a driver with CUDA-in-Graphics), crowded (it reports more
// free memory than it grants). The most that each card held is printed if CUDA_MODEL has the word peak.
#include "device.h"

#include <sys/mman.h>

#include <functional>
#include <mutex>

#include "../../kernels/cuda/attention.cu"
#include "../../kernels/cuda/elementwise.cu"
#include "../../kernels/cuda/norm.cu"
#include "../../kernels/cuda/prepare.cu"
#include "../../kernels/cuda/product.cu"

namespace {
enum { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_CONTEXT = 201, NOT_FOUND = 500, LAUNCH_FAILED = 719, NOT_WHILE_CAPTURING = 900 };
using Graph = std::vector<std::function<void()>>;

std::mutex lock;
std::map<char*, size_t> allocations;
// A context is the address of its card's figures.
struct Card { size_t allocated, peak; } cards[2];
size_t handles, contexts;
bool in_graphics;
thread_local std::vector<Card*> current;
thread_local Graph* capture;

bool has(const char* word) { return getenv("CUDA_MODEL") && strstr(getenv("CUDA_MODEL"), word); }
size_t capacity() { return has("small-memory") ? 520 << 20 : 8ull << 30; }
size_t granted() { return has("crowded") ? 22 << 20 : capacity(); }
size_t pages(size_t bytes) { return (bytes + 4095) / 4096 * 4096; }

int allocate(void** out, size_t bytes) {
    bytes = (bytes + 15) / 16 * 16;
    char* start = (char*)mmap(nullptr, pages(bytes) + 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(start + pages(bytes), 4096, PROT_NONE);
    *out = memset(start + pages(bytes) - bytes, 0xFF, bytes);
    allocations[(char*)*out] = bytes, current.back()->allocated += bytes;
    current.back()->peak = std::max(current.back()->peak, current.back()->allocated);
    return SUCCESS;
}

int release(void* address) {
    const size_t bytes = allocations.at((char*)address);
    allocations.erase((char*)address), current.back()->allocated -= bytes;
    return munmap((char*)address + bytes - pages(bytes), pages(bytes) + 4096);
}

template <class Handle> int make(void** out, Handle* handle) { return *out = handle, handles++, SUCCESS; }
template <class Handle> int destroy(Handle* handle) { return delete handle, handles--, SUCCESS; }

void leave() {
    if (--contexts) return;
    if (!allocations.empty() || handles) host::fail("something was left on the card");
    if (has("peak")) fprintf(stderr, "peaks %zu %zu\n", cards[0].peak, cards[1].peak);
}

struct Shared { u32 kind; void* data; };
struct Wanted { void* affinity; int count; Shared* shared; };
int create_context(void** out, Wanted* wanted, u32, int) {
    if (!wanted->shared || wanted->shared->kind != 1) return INVALID_VALUE;
    return *out = cards, current.push_back(cards), contexts++, in_graphics = true, SUCCESS;
}
int get_limit(size_t* value, int limit) { return *value = 47 << 10, in_graphics && limit == 7 ? SUCCESS : INVALID_VALUE; }
}  // namespace

#define CALL(signature, ...) extern "C" int signature { std::lock_guard<std::mutex> guard(lock); __VA_ARGS__; return SUCCESS; }
// One that needs a current context, and cannot be recorded in a graph.
#define DIRECT(signature, ...) CALL(signature, if (current.empty()) return INVALID_CONTEXT; if (capture) return NOT_WHILE_CAPTURING; __VA_ARGS__)

CALL(cuInit(u32))
CALL(cuDriverGetVersion(int* version), *version = has("old-driver") ? 11080 : has("graphics") ? 12050 : 12040)
CALL(cuDeviceGetCount(int* count), *count = 1 + has("two-cards"))
CALL(cuDeviceGet(int* device, int ordinal), *device = ordinal)
CALL(cuDeviceGetName(char* name, int len, int), snprintf(name, len, "Host model"))
CALL(cuDeviceGetAttribute(int* value, int attribute, int),
     *value = attribute == 75 ? (has("old-card") ? 7 : 8) : attribute == 16 ? 4 : attribute == 8 ? (has("small-shared") ? 47 : 48) << 10 : 0)
CALL(cuGetProcAddress_v2(const char* name, void** out, int, i64, void*),
     *out = !has("graphics") ? nullptr : strcmp(name, "cuCtxCreate") ? (void*)get_limit : (void*)create_context)
CALL(cuDevicePrimaryCtxRetain(void** context, int card), *context = cards + card, contexts++)
CALL(cuDevicePrimaryCtxRelease_v2(int), leave())
CALL(cuCtxDestroy_v2(void*), if (!in_graphics) host::fail("a context of the host's was destroyed"); in_graphics = false, leave())
CALL(cuCtxPushCurrent_v2(Card* context), current.push_back(context))
CALL(cuCtxPopCurrent_v2(void** out), *out = current.back(), current.pop_back())
DIRECT(cuCtxGetDevice(int* card), *card = current.back() - cards)
DIRECT(cuMemGetInfo_v2(size_t* free, size_t* total), *total = capacity(), *free = capacity() - min(current.back()->allocated, capacity()))
DIRECT(cuMemAlloc_v2(void** out, size_t bytes),
       return !bytes ? INVALID_VALUE : current.back()->allocated + bytes > granted() ? OUT_OF_MEMORY : allocate(out, bytes))
DIRECT(cuMemFree_v2(void* address), return release(address))
DIRECT(cuMemHostAlloc(void** out, size_t bytes, u32), return make(out, new char[bytes]))
DIRECT(cuMemFreeHost(char* address), delete[] address, handles--)
DIRECT(cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, void*), memcpy(to, from, bytes))
DIRECT(cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, void*), memcpy(to, from, bytes))
DIRECT(cuCtxGetStreamPriorityRange(int* lowest, int* highest), *lowest = 0, *highest = -4)
DIRECT(cuStreamCreateWithPriority(void** out, u32, int priority), return make(out, new int(priority)))
DIRECT(cuCtxSynchronize())
DIRECT(cuStreamDestroy_v2(int* stream), return destroy(stream))
DIRECT(cuStreamSynchronize(void*), if (has("lost")) return LAUNCH_FAILED)
DIRECT(cuModuleLoadData(void** out, const char* ptx), return make(out, new std::string(ptx)))
DIRECT(cuModuleUnload(std::string* module), return destroy(module))
DIRECT(cuModuleGetFunction(void** out, std::string* ptx, const char* name),
       if (ptx->find(std::string(".entry ") + name + "(") == std::string::npos) return NOT_FOUND;
       if ((has("small-shared") || in_graphics) && strstr(name, "product") && strstr(name, "_128_")) return INVALID_VALUE;
       *out = &host::kernels.at(name))
DIRECT(cuStreamBeginCapture_v2(void*, int), capture = new Graph)
CALL(cuStreamEndCapture(void*, void** out), make(out, capture), capture = nullptr)
DIRECT(cuGraphInstantiateWithFlags(void** out, Graph* graph, i64), return make(out, new Graph(*graph)))
DIRECT(cuGraphDestroy(Graph* graph), return destroy(graph))
DIRECT(cuGraphExecDestroy(Graph* graph), return destroy(graph))
DIRECT(cuGraphLaunch(Graph* graph, void*), for (auto& launch : *graph) launch())

extern "C" int cuLaunchKernel(host::Kernel* kernel, u32 x, u32 y, u32 z, u32 threads, u32, u32, u32, void*, void** params, void**) {
    std::lock_guard<std::mutex> guard(lock);
    if (current.empty()) return INVALID_CONTEXT;
    if (threads != kernel->threads || !x || !y || !z || y > 65535 || z > 65535) return INVALID_VALUE;
    auto launch = [=, arguments = std::vector<i64>((i64*)params[0], (i64*)params[0] + kernel->params / 8)] {
        gridDim = {x, y, z}, blockDim = {threads, 1, 1};
        for (u32 i = 0; i < x * y * z; i++) blockIdx = {i % x, i / x % y, i / x / y}, host::run_block(*kernel, arguments.data());
    };
    capture ? capture->push_back(launch) : launch();
    return SUCCESS;
}
