/* Generates one image through the C ABI, and writes it as a PPM file.
 *
 *   txt2img REPOSITORY GUID PROMPT OUTPUT.ppm
 *
 * `rushlight card -o REPOSITORY` makes a repository with the demo model, and prints its GUID.
 */
#include <stdio.h>
#include <string.h>

#include "rushlight.h"

static void on_log(uint32_t type, const char* line) {
    if (type != NvigiLogType_eInfo) {
        fputs(line, stderr);
    }
}

static NvigiInferenceExecutionState on_result(const NvigiInferenceExecutionContext* context,
                                              NvigiInferenceExecutionState state, void* file) {
    if (state == NvigiInferenceExecutionStateDone) {
        const NvigiInferenceDataImage* image =
            (const NvigiInferenceDataImage*)context->outputs->items[0].data;
        const NvigiCpuData* pixels = (const NvigiCpuData*)image->bytes;
        fprintf(file, "P6\n%d %d\n255\n", image->w, image->h);
        fwrite(pixels->buffer, 1, pixels->sizeInBytes, file);
    }
    return state;
}

static NvigiResult generate(NvigiInferenceInstance* instance, const char* prompt,
                            const char* path) {
    NvigiCpuData bytes = {NVIGI_BASE(CpuData), prompt, strlen(prompt) + 1};
    NvigiInferenceDataText text = {NVIGI_BASE(InferenceDataText), &bytes.base};
    NvigiInferenceDataSlot slot = {NVIGI_BASE(InferenceDataSlot), NVIGI_SD_SLOT_PROMPT, &text.base};
    NvigiInferenceDataSlotArray inputs = {NVIGI_BASE(InferenceDataSlotArray), 1, &slot};
    NvigiSDRuntimeParameters runtime = NVIGI_NEW_SDRuntimeParameters;
    runtime.steps = 8;
    runtime.seed = 42;

    FILE* file = fopen(path, "wb");
    if (!file) {
        perror(path);
        return NvigiResultIOError;
    }
    NvigiInferenceExecutionContext context = NVIGI_NEW(InferenceExecutionContext);
    context.instance = instance;
    context.inputs = &inputs;
    context.runtimeParameters = &runtime.base;
    context.callback = on_result;
    context.callbackUserData = file;
    NvigiResult result = instance->evaluate(&context);
    if (fclose(file) != 0) {
        return NvigiResultIOError;
    }
    return result;
}

static NvigiResult create_instance(NvigiInferenceInterface* plugin, const char* repository,
                                   const char* guid, NvigiInferenceInstance** instance) {
    NvigiCommonCreationParameters common = NVIGI_NEW_CommonCreationParameters;
    common.utf8PathToModels = repository;
    common.modelGUID = guid;
    common.numThreads = -1;
    NvigiSDCreationParameters creation = NVIGI_NEW_SDCreationParameters;
    creation.width = 256;
    creation.height = 256;
    creation.base.next = &common.base;
    return plugin->createInstance(&creation.base, instance);
}

int main(int argc, char** argv) {
    if (argc != 5) {
        fputs("usage: txt2img REPOSITORY GUID PROMPT OUTPUT.ppm\n", stderr);
        return 2;
    }
    const char* repository = argv[1];
    const char* guid = argv[2];
    const char* prompt = argv[3];
    const char* output_path = argv[4];

    NvigiPreferences preferences = NVIGI_NEW_Preferences;
    preferences.logMessageCallback = on_log;
    if (nvigiInit(&preferences, NULL, NVIGI_SDK_VERSION) != NvigiResultOk) {
        return 1;
    }

    const NvigiPluginID cpu = NVIGI_PLUGIN_SD_GGML_CPU;
    const NvigiUID type = NVIGI_TYPE_InferenceInterface;
    NvigiInferenceInterface* plugin = NULL;
    NvigiResult result = nvigiLoadInterface(cpu, &type, 1, (void**)&plugin, NULL);
    if (result == NvigiResultOk) {
        NvigiInferenceInstance* instance = NULL;
        result = create_instance(plugin, repository, guid, &instance);
        if (result == NvigiResultOk) {
            result = generate(instance, prompt, output_path);
        }
        plugin->destroyInstance(instance);
        nvigiUnloadInterface(cpu, plugin);
    }
    nvigiShutdown();
    return result == NvigiResultOk ? 0 : 1;
}
