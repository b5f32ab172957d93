// A renderer that shares its Vulkan device and its one queue, under the validation layer.
#include <vulkan/vulkan.h>

#include <set>

#include "host.hpp"

std::atomic<int> complaints, allocations, locks;
std::set<VkDeviceMemory> allocated;
std::mutex queue_lock;

VkResult allocate(VkDevice device, uint64_t size, uint32_t type, VkDeviceMemory* out) {
    VkMemoryAllocateInfo info{VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, nullptr, size, type};
    VkResult result = vkAllocateMemory(device, &info, nullptr, out);
    return allocated.insert(*out), allocations++, result;
}

void release(VkDevice device, VkDeviceMemory memory) {
    CHECK(allocated.erase(memory));
    vkFreeMemory(device, memory, nullptr);
}

int main() {
    const char *layer = "VK_LAYER_KHRONOS_validation", *extension = VK_EXT_DEBUG_UTILS_EXTENSION_NAME;
    VkDebugUtilsMessengerCreateInfoEXT listener{VK_STRUCTURE_TYPE_DEBUG_UTILS_MESSENGER_CREATE_INFO_EXT};
    listener.messageSeverity = VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT | VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT;
    listener.messageType = VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT;
    listener.pfnUserCallback = [](auto, auto, const VkDebugUtilsMessengerCallbackDataEXT* data, void*) -> VkBool32 {
        return std::fprintf(stderr, "%s\n", data->pMessage), complaints++, VK_FALSE;
    };
    VkApplicationInfo application{VK_STRUCTURE_TYPE_APPLICATION_INFO};
    application.apiVersion = VK_API_VERSION_1_3;
    VkInstanceCreateInfo wanted{VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO, &listener, 0, &application, 1, &layer, 1, &extension};
    NvigiVulkanParameters vulkan = NVIGI_NEW(VulkanParameters);
    CHECK(!vkCreateInstance(&wanted, nullptr, &vulkan.instance));
    VkDebugUtilsMessengerEXT messenger;
#define FUNCTION(name) ((PFN_##name)vkGetInstanceProcAddr(vulkan.instance, #name))
    CHECK(!FUNCTION(vkCreateDebugUtilsMessengerEXT)(vulkan.instance, &listener, nullptr, &messenger));
    uint32_t one = 1;
    CHECK(vkEnumeratePhysicalDevices(vulkan.instance, &one, &vulkan.physicalDevice) >= 0);

    VkPhysicalDeviceVulkan13Features third{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES};
    VkPhysicalDeviceVulkan12Features second{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES, &third};
    VkPhysicalDeviceVulkan11Features first{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES, &second};
    VkPhysicalDeviceFeatures2 features{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, &first};
    vkGetPhysicalDeviceFeatures2(vulkan.physicalDevice, &features);
    float priority = 1;
    VkDeviceQueueCreateInfo queues{VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO, nullptr, 0, 0, 1, &priority};
    VkDeviceCreateInfo device{VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO, &features, 0, 1, &queues};
    CHECK(!vkCreateDevice(vulkan.physicalDevice, &device, nullptr, &vulkan.device));
    vkGetDeviceQueue(vulkan.device, 0, 0, &vulkan.queue);
    vulkan.allocateMemoryCallback = allocate, vulkan.freeMemoryCallback = release;
    auto frame = [&] {
        std::lock_guard guard(queue_lock);
        CHECK(!vkQueueSubmit(vulkan.queue, 0, nullptr, VK_NULL_HANDLE) && !vkQueueWaitIdle(vulkan.queue));
    };
    {
        Core core(VULKAN);
        Creation creation;
        creation.common.base.next = &vulkan.base;
        auto* instance = core.create(creation);
        auto expected = Job(instance).picture();
        write_file("vulkan.raw", expected);
        REFUSED(InvalidParameter, "lockQueue", Job(instance).start());
        OK(core.sd->destroyInstance(instance));
        CHECK(allocations > 0 && allocated.empty());

        NvigiRushlightQueueParameters queue = NVIGI_NEW_RushlightQueueParameters;
        queue.lockQueue = [](bool lock, void*) { locks += lock, lock ? queue_lock.lock() : queue_lock.unlock(); };
        vulkan.base.next = &queue.base;
        Job job(instance = core.create(creation));
        NvigiRushlightFrameParameters budget = NVIGI_NEW(RushlightFrameParameters);
        budget.ticked = true, job.extras.base.next = &budget.base;
        OK(job.start());
        while (!job.ended) frame(), core.tick(instance, 4000), nap(2);
        CHECK(locks > 10 && job.pictures["image"].back() == expected);
        OK(core.sd->destroyInstance(instance));

        // Callbacks without a device, and then neither.
        NvigiVulkanParameters callbacks = NVIGI_NEW(VulkanParameters);
        callbacks.allocateMemoryCallback = allocate, callbacks.freeMemoryCallback = release;
        for (auto* next : {&callbacks.base, (NvigiBaseStructure*)nullptr}) {
            creation.common.base.next = next, instance = core.create(creation);
            CHECK(allocated.empty() == !next && Job(instance).picture() == expected);
            OK(core.sd->destroyInstance(instance));
        }
    }
    frame();
    vkDestroyDevice(vulkan.device, nullptr);
    FUNCTION(vkDestroyDebugUtilsMessengerEXT)(vulkan.instance, messenger, nullptr);
    vkDestroyInstance(vulkan.instance, nullptr);
    CHECK(complaints == 0);
}
