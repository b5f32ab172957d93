// create_pipeline FILE ENTRY_POINT: has the first Vulkan device compile one of the kernels' SPIR-V
// modules. wgpu cannot do it, as a stand-in Radeon has no semaphores.
#include <stdio.h>
#include <stdlib.h>
#include <vulkan/vulkan.h>

#define CHECK(call)                                \
    if ((call) < VK_SUCCESS) {                     \
        fprintf(stderr, "error: " #call "\n");     \
        exit(1);                                   \
    }

enum { STORAGE_SLOTS = 8, MAX_WORDS = 1 << 20 };

static VkDevice open_device(void) {
    const VkApplicationInfo application = {
        .sType = VK_STRUCTURE_TYPE_APPLICATION_INFO,
        .apiVersion = VK_API_VERSION_1_3,
    };
    const VkInstanceCreateInfo instance_info = {
        .sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
        .pApplicationInfo = &application,
    };
    VkInstance instance;
    CHECK(vkCreateInstance(&instance_info, NULL, &instance));
    uint32_t count = 1;
    VkPhysicalDevice gpu;
    CHECK(vkEnumeratePhysicalDevices(instance, &count, &gpu));

    const float priority = 1;
    const VkDeviceQueueCreateInfo queue = {
        .sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
        .queueCount = 1,
        .pQueuePriorities = &priority,
    };
    const VkDeviceCreateInfo device_info = {
        .sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
        .queueCreateInfoCount = 1,
        .pQueueCreateInfos = &queue,
    };
    VkDevice device;
    CHECK(vkCreateDevice(gpu, &device_info, NULL, &device));
    return device;
}

// As `create_layout` in src/exec/wgpu/device.rs.
static VkDescriptorSetLayout create_set_layout(VkDevice device, uint32_t storage_slots) {
    VkDescriptorSetLayoutBinding bindings[1 + STORAGE_SLOTS];
    for (uint32_t i = 0; i <= storage_slots; i++) {
        bindings[i] = (VkDescriptorSetLayoutBinding){
            .binding = i,
            .descriptorType = i == 0 ? VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER
                                     : VK_DESCRIPTOR_TYPE_STORAGE_BUFFER,
            .descriptorCount = 1,
            .stageFlags = VK_SHADER_STAGE_COMPUTE_BIT,
        };
    }
    const VkDescriptorSetLayoutCreateInfo info = {
        .sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO,
        .bindingCount = 1 + storage_slots,
        .pBindings = bindings,
    };
    VkDescriptorSetLayout layout;
    CHECK(vkCreateDescriptorSetLayout(device, &info, NULL, &layout));
    return layout;
}

int main(int argc, char** argv) {
    FILE* file = argc == 3 ? fopen(argv[1], "rb") : NULL;
    if (!file) {
        fprintf(stderr, "usage: create_pipeline FILE ENTRY_POINT\n");
        return 1;
    }
    static uint32_t words[MAX_WORDS];
    const VkShaderModuleCreateInfo module_info = {
        .sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
        .codeSize = fread(words, 1, sizeof words, file),
        .pCode = words,
    };
    const VkDevice device = open_device();
    const VkDescriptorSetLayout sets[] = {
        create_set_layout(device, STORAGE_SLOTS),
        create_set_layout(device, 0),
    };
    const VkPipelineLayoutCreateInfo layout_info = {
        .sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
        .setLayoutCount = 2,
        .pSetLayouts = sets,
    };
    VkComputePipelineCreateInfo info = {
        .sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
        .stage.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
        .stage.stage = VK_SHADER_STAGE_COMPUTE_BIT,
        .stage.pName = argv[2],
    };
    CHECK(vkCreateShaderModule(device, &module_info, NULL, &info.stage.module));
    CHECK(vkCreatePipelineLayout(device, &layout_info, NULL, &info.layout));
    VkPipeline pipeline;
    CHECK(vkCreateComputePipelines(device, VK_NULL_HANDLE, 1, &info, NULL, &pipeline));
    return 0;
}
