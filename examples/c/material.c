/* Makes a block-compressed material in memory, from a frame loop that gives it 4 ms a frame.
 *
 *   material REPOSITORY GUID PROMPT [SIZE]
 *
 * `rushlight card -o REPOSITORY` makes a repository with the demo model, and prints its GUID. The
 * size is 1024 unless given.
 */
#define _POSIX_C_SOURCE 199309L
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef _WIN32
#include <windows.h>
#else
#include <time.h>
#endif

#include "rushlight.h"

enum { SLICE_MICROSECONDS = 4000, FRAME_MILLISECONDS = 16 };

/* Stands for the game's own work. */
static void draw_frame(float progress) {
    fprintf(stderr, "\r%3d%%", (int)(100 * progress));
#ifdef _WIN32
    Sleep(FRAME_MILLISECONDS);
#else
    struct timespec frame = {0, FRAME_MILLISECONDS * 1000000L};
    nanosleep(&frame, NULL);
#endif
}

/* A game would copy texture->data to its GPU here. */
static void upload(const char* name, const RushlightTexture* texture) {
    static const char* const formats[] = {"RGBA8", "R8", "BC7", "BC5", "BC4"};
    printf("%s: %s, %" PRIu32 " mip levels, %zu bytes\n", name, formats[texture->format],
           texture->mipLevels, texture->sizeInBytes);
}

static void upload_material(const NvigiInferenceDataSlotArray* outputs) {
    for (size_t i = 0; i < outputs->count; i++) {
        if (strcmp(outputs->items[i].key, RUSHLIGHT_SLOT_MATERIAL) == 0) {
            const NvigiRushlightMaterial* material =
                (const NvigiRushlightMaterial*)outputs->items[i].data;
            printf("%" PRIu32 "x%" PRIu32 ", seed %" PRId64 "\n", material->width, material->height,
                   material->seed);
            upload("albedo", &material->albedoTexture);
            upload("normal", &material->normalTexture);
            upload("packed", &material->packedTexture);
            upload("height", &material->heightTexture);
        }
    }
}

/* Prints why a call has failed. */
static bool succeeded(NvigiResult result) {
    if (result != NvigiResultOk) {
        fprintf(stderr, "%s\n", rushlightGetLastError());
    }
    return result == NvigiResultOk;
}

/* No call in this loop waits for the job. */
static bool run_frames(NvigiIPolledInferenceInterface* polled,
                       NvigiInferenceExecutionContext* context) {
    NvigiRushlightStatus status = NVIGI_NEW(RushlightStatus);
    NvigiInferenceExecutionState state = NvigiInferenceExecutionStateInvalid;
    while (polled->getResults(context, false, &state) == NvigiResultNotReady) {
        rushlightTick(context->instance, SLICE_MICROSECONDS);
        rushlightGetStatus(context->instance, &status);
        draw_frame(status.fraction);
    }
    fputs("\r    \r", stderr);

    if (state == NvigiInferenceExecutionStateDone) {
        upload_material(context->outputs);
    } else {
        rushlightGetStatus(context->instance, &status);
        fprintf(stderr, "%s\n", status.message);
    }
    polled->releaseResults(context, state);
    return state == NvigiInferenceExecutionStateDone;
}

static bool make_material(NvigiInferenceInstance* instance, NvigiIPolledInferenceInterface* polled,
                          const char* prompt, uint32_t size) {
    NvigiCpuData bytes = {NVIGI_BASE(CpuData), prompt, strlen(prompt) + 1};
    NvigiInferenceDataText text = {NVIGI_BASE(InferenceDataText), &bytes.base};
    NvigiInferenceDataSlot slot = {NVIGI_BASE(InferenceDataSlot), NVIGI_SD_SLOT_PROMPT, &text.base};
    NvigiInferenceDataSlotArray inputs = {NVIGI_BASE(InferenceDataSlotArray), 1, &slot};

    NvigiRushlightFrameParameters frame = NVIGI_NEW(RushlightFrameParameters);
    frame.ticked = true;
    NvigiRushlightTextureParameters texture = NVIGI_NEW_RushlightTextureParameters;
    texture.size = size;
    texture.packing = RushlightPackingCompressed;
    texture.base.next = &frame.base;
    NvigiSDRuntimeParameters runtime = NVIGI_NEW_SDRuntimeParameters;
    runtime.steps = 8;
    runtime.base.next = &texture.base;

    NvigiInferenceExecutionContext context = NVIGI_NEW(InferenceExecutionContext);
    context.instance = instance;
    context.inputs = &inputs;
    context.runtimeParameters = &runtime.base;
    return succeeded(instance->evaluateAsync(&context)) && run_frames(polled, &context);
}

static NvigiResult create_instance(NvigiInferenceInterface* plugin, const char* repository,
                                   const char* guid, NvigiInferenceInstance** instance) {
    NvigiSDCreationParameters creation = NVIGI_NEW_SDCreationParameters;
    creation.width = 256;
    creation.height = 256;
    NvigiCommonCreationParameters common = NVIGI_NEW_CommonCreationParameters;
    common.numThreads = -1;
    common.utf8PathToModels = repository;
    common.modelGUID = guid;
    common.base.next = &creation.base;
    return plugin->createInstance(&common.base, instance);
}

int main(int argc, char** argv) {
    const int size = argc == 5 ? atoi(argv[4]) : 1024;
    if (argc < 4 || argc > 5 || size <= 0) {
        fputs("usage: material REPOSITORY GUID PROMPT [SIZE]\n", stderr);
        return 2;
    }
    NvigiPreferences preferences = NVIGI_NEW_Preferences;
    if (!succeeded(nvigiInit(&preferences, NULL, NVIGI_SDK_VERSION))) {
        return 1;
    }

    const NvigiPluginID cpu = NVIGI_PLUGIN_SD_GGML_CPU;
    const NvigiUID plugin_type = NVIGI_TYPE_InferenceInterface;
    const NvigiUID polled_type = NVIGI_TYPE_IPolledInferenceInterface;
    NvigiInferenceInterface* plugin = NULL;
    NvigiIPolledInferenceInterface* polled = NULL;
    NvigiInferenceInstance* instance = NULL;
    bool is_made = succeeded(nvigiLoadInterface(cpu, &plugin_type, 1, (void**)&plugin, NULL)) &&
                   succeeded(nvigiLoadInterface(cpu, &polled_type, 1, (void**)&polled, NULL)) &&
                   succeeded(create_instance(plugin, argv[1], argv[2], &instance)) &&
                   make_material(instance, polled, argv[3], (uint32_t)size);
    if (polled) {
        nvigiUnloadInterface(cpu, polled);
    }
    if (plugin) {
        plugin->destroyInstance(instance);
        nvigiUnloadInterface(cpu, plugin);
    }
    nvigiShutdown();
    return is_made ? 0 : 1;
}
