/* Makes one picture through the C ABI, and writes it as a PPM file.
 *
 *   txt2img REPOSITORY GUID PROMPT OUTPUT.ppm
 *
 * `rushlight card -o REPOSITORY` makes a repository with the demo model, and prints its GUID.
 */
#include <stdio.h>
#include <string.h>

#include "rushlight.h"

static void on_log(uint32_t type, const char* line) {
    if (type != NvigiLogType_eInfo) fputs(line, stderr);
}

static NvigiInferenceExecutionState on_picture(const NvigiInferenceExecutionContext* context,
                                               NvigiInferenceExecutionState state, void* file) {
    if (state == NvigiInferenceExecutionStateDone) {
        const NvigiInferenceDataImage* image = (const NvigiInferenceDataImage*)context->outputs->items[0].data;
        const NvigiCpuData* pixels = (const NvigiCpuData*)image->bytes;
        fprintf(file, "P6\n%d %d\n255\n", image->w, image->h);
        fwrite(pixels->buffer, 1, pixels->sizeInBytes, file);
    }
    return state;
}

static NvigiResult draw(NvigiInferenceInstance* instance, const char* prompt, const char* path) {
    NvigiCpuData bytes = {NVIGI_BASE(CpuData), prompt, strlen(prompt) + 1};
    NvigiInferenceDataText text = {NVIGI_BASE(InferenceDataText), &bytes.base};
    NvigiInferenceDataSlot slot = {NVIGI_BASE(InferenceDataSlot), NVIGI_SD_SLOT_PROMPT, &text.base};
    NvigiInferenceDataSlotArray inputs = {NVIGI_BASE(InferenceDataSlotArray), 1, &slot};
    NvigiSDRuntimeParameters runtime = NVIGI_NEW_SDRuntimeParameters;
    runtime.steps = 8;
    runtime.seed = 42;

    FILE* file = fopen(path, "wb");
    if (!file) return perror(path), NvigiResultIOError;
    NvigiInferenceExecutionContext context = NVIGI_NEW(InferenceExecutionContext);
    context.instance = instance;
    context.inputs = &inputs;
    context.runtimeParameters = &runtime.base;
    context.callback = on_picture;
    context.callbackUserData = file;
    NvigiResult result = instance->evaluate(&context);
    return fclose(file) ? NvigiResultIOError : result;
}

int main(int count, char** words) {
    if (count != 5) return fputs("usage: txt2img REPOSITORY GUID PROMPT OUTPUT.ppm\n", stderr), 2;
    NvigiPreferences preferences = NVIGI_NEW_Preferences;
    preferences.logMessageCallback = on_log;
    if (nvigiInit(&preferences, NULL, NVIGI_SDK_VERSION) != NvigiResultOk) return 1;

    const NvigiPluginID cpu = NVIGI_PLUGIN_SD_GGML_CPU;
    const NvigiUID type = NVIGI_TYPE_InferenceInterface;
    NvigiInferenceInterface* plugin = NULL;
    NvigiResult result = nvigiLoadInterface(cpu, &type, 1, (void**)&plugin, NULL);
    if (result == NvigiResultOk) {
        NvigiCommonCreationParameters common = NVIGI_NEW_CommonCreationParameters;
        common.utf8PathToModels = words[1];
        common.modelGUID = words[2];
        common.numThreads = -1;
        NvigiSDCreationParameters creation = NVIGI_NEW_SDCreationParameters;
        creation.width = creation.height = 256;
        creation.base.next = &common.base;

        NvigiInferenceInstance* instance = NULL;
        result = plugin->createInstance(&creation.base, &instance);
        if (result == NvigiResultOk) result = draw(instance, words[3], words[4]);
        plugin->destroyInstance(instance);
        nvigiUnloadInterface(cpu, plugin);
    }
    nvigiShutdown();
    return result != NvigiResultOk;
}
