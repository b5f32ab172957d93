// A renderer that shares its Vulkan device and its one queue, under the validation layer.
#include <vulkan/vulkan.h>

#include <set>

#include "host.hpp"

std::atomic<int> validation_messages;
std::atomic<int> allocation_count;
std::atomic<int> lock_count;
std::set<VkDeviceMemory> allocated;
std::mutex queue_mutex;

VkResult allocate_memory(VkDevice device, uint64_t size, uint32_t type, VkDeviceMemory* out) {
    VkMemoryAllocateInfo info{VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO};
    info.allocationSize = size;
    info.memoryTypeIndex = type;
    VkResult result = vkAllocateMemory(device, &info, nullptr, out);
    allocated.insert(*out);
    allocation_count++;
    return result;
}

void free_memory(VkDevice device, VkDeviceMemory memory) {
    CHECK(allocated.erase(memory) == 1);
    vkFreeMemory(device, memory, nullptr);
}

void lock_queue(bool lock, void*) {
    if (lock) {
        lock_count++;
        queue_mutex.lock();
    } else {
        queue_mutex.unlock();
    }
}

VkBool32 on_validation_message(VkDebugUtilsMessageSeverityFlagBitsEXT,
                               VkDebugUtilsMessageTypeFlagsEXT,
                               const VkDebugUtilsMessengerCallbackDataEXT* data, void*) {
    std::fprintf(stderr, "%s\n", data->pMessage);
    validation_messages++;
    return VK_FALSE;
}

#define INSTANCE_FUNCTION(name) ((PFN_##name)vkGetInstanceProcAddr(instance, #name))

class Renderer {
public:
    Renderer() {
        create_instance();
        create_device();
    }

    ~Renderer() {
        vkDestroyDevice(device, nullptr);
        INSTANCE_FUNCTION(vkDestroyDebugUtilsMessengerEXT)(instance, messenger, nullptr);
        vkDestroyInstance(instance, nullptr);
    }

    void render_frame() {
        std::lock_guard guard(queue_mutex);
        CHECK(vkQueueSubmit(queue, 0, nullptr, VK_NULL_HANDLE) == VK_SUCCESS);
        CHECK(vkQueueWaitIdle(queue) == VK_SUCCESS);
    }

    NvigiVulkanParameters parameters() const {
        NvigiVulkanParameters vulkan = NVIGI_NEW(VulkanParameters);
        vulkan.instance = instance;
        vulkan.physicalDevice = physical_device;
        vulkan.device = device;
        vulkan.queue = queue;
        vulkan.allocateMemoryCallback = allocate_memory;
        vulkan.freeMemoryCallback = free_memory;
        return vulkan;
    }

private:
    void create_instance() {
        VkDebugUtilsMessengerCreateInfoEXT messenger_info{};
        messenger_info.sType = VK_STRUCTURE_TYPE_DEBUG_UTILS_MESSENGER_CREATE_INFO_EXT;
        messenger_info.messageSeverity = VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT |
                                         VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT;
        messenger_info.messageType = VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT;
        messenger_info.pfnUserCallback = on_validation_message;

        VkApplicationInfo application{VK_STRUCTURE_TYPE_APPLICATION_INFO};
        application.apiVersion = VK_API_VERSION_1_3;

        const char* layer = "VK_LAYER_KHRONOS_validation";
        const char* extension = VK_EXT_DEBUG_UTILS_EXTENSION_NAME;
        VkInstanceCreateInfo info{VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO};
        info.pNext = &messenger_info;
        info.pApplicationInfo = &application;
        info.enabledLayerCount = 1;
        info.ppEnabledLayerNames = &layer;
        info.enabledExtensionCount = 1;
        info.ppEnabledExtensionNames = &extension;
        CHECK(vkCreateInstance(&info, nullptr, &instance) == VK_SUCCESS);

        auto create_messenger = INSTANCE_FUNCTION(vkCreateDebugUtilsMessengerEXT);
        CHECK(create_messenger(instance, &messenger_info, nullptr, &messenger) == VK_SUCCESS);
    }

    // With every feature that the first physical device reports, as rushlight.h requires.
    void create_device() {
        uint32_t count = 1;
        CHECK(vkEnumeratePhysicalDevices(instance, &count, &physical_device) >= VK_SUCCESS);
        CHECK(count == 1);

        VkPhysicalDeviceVulkan13Features features13{
            VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES};
        VkPhysicalDeviceVulkan12Features features12{
            VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES, &features13};
        VkPhysicalDeviceVulkan11Features features11{
            VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES, &features12};
        VkPhysicalDeviceFeatures2 features{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2,
                                           &features11};
        vkGetPhysicalDeviceFeatures2(physical_device, &features);

        float priority = 1;
        VkDeviceQueueCreateInfo queue_info{VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO};
        queue_info.queueCount = 1;
        queue_info.pQueuePriorities = &priority;

        VkDeviceCreateInfo info{VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO};
        info.pNext = &features;
        info.queueCreateInfoCount = 1;
        info.pQueueCreateInfos = &queue_info;
        CHECK(vkCreateDevice(physical_device, &info, nullptr, &device) == VK_SUCCESS);
        vkGetDeviceQueue(device, 0, 0, &queue);
    }

    VkInstance instance{};
    VkDebugUtilsMessengerEXT messenger{};
    VkPhysicalDevice physical_device{};
    VkDevice device{};
    VkQueue queue{};
};

// `parameters` is chained to the creation parameters, and may be null.
NvigiInferenceInstance* create_with(Core& core, NvigiBaseStructure* parameters) {
    Creation creation;
    creation.common.base.next = parameters;
    return core.create(creation);
}

// Without a lock on the queue, only blocking calls work. Returns the image.
std::string generate_without_queue_lock(Core& core, Renderer& renderer) {
    auto vulkan = renderer.parameters();
    auto* instance = create_with(core, &vulkan.base);
    auto image = Job(instance).generate();
    CHECK_ERROR(InvalidParameter, "lockQueue", Job(instance).start());
    CHECK_OK(core.sd->destroyInstance(instance));
    CHECK(allocation_count > 0);
    CHECK(allocated.empty());
    return image;
}

void check_with_queue_lock(Core& core, Renderer& renderer, const std::string& expected) {
    NvigiRushlightQueueParameters queue = NVIGI_NEW_RushlightQueueParameters;
    queue.lockQueue = lock_queue;
    auto vulkan = renderer.parameters();
    vulkan.base.next = &queue.base;
    auto* instance = create_with(core, &vulkan.base);

    NvigiRushlightFrameParameters frame = NVIGI_NEW(RushlightFrameParameters);
    frame.ticked = true;
    Job job(instance);
    job.extras.base.next = &frame.base;
    CHECK_OK(job.start());
    while (!job.ended) {
        renderer.render_frame();
        CHECK_OK(core.tick(instance, 4000));
        sleep_ms(2);
    }
    CHECK(lock_count > 10);
    CHECK(job.images.at("image").back() == expected);
    CHECK_OK(core.sd->destroyInstance(instance));
}

void check_without_a_device(Core& core, const std::string& expected) {
    NvigiVulkanParameters callbacks = NVIGI_NEW(VulkanParameters);
    callbacks.allocateMemoryCallback = allocate_memory;
    callbacks.freeMemoryCallback = free_memory;
    auto* instance = create_with(core, &callbacks.base);
    CHECK(!allocated.empty());
    CHECK(Job(instance).generate() == expected);
    CHECK_OK(core.sd->destroyInstance(instance));

    instance = create_with(core, nullptr);
    CHECK(allocated.empty());
    CHECK(Job(instance).generate() == expected);
    CHECK_OK(core.sd->destroyInstance(instance));
}

void share_device(Renderer& renderer) {
    Core core(VULKAN);
    auto image = generate_without_queue_lock(core, renderer);
    write_file("vulkan.raw", image);
    check_with_queue_lock(core, renderer, image);
    check_without_a_device(core, image);
}

int main() {
    {
        Renderer renderer;
        share_device(renderer);
        // The device outlives the library's use of it.
        renderer.render_frame();
    }
    CHECK(validation_messages == 0);
}
