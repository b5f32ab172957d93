// Model cards, capability queries, and creating instances.
#include "host.hpp"

inline const std::string PLUGIN_FOLDER = "nvigi.plugin.sd.ggml";
inline const std::filesystem::path DEMO_WEIGHTS =
    std::filesystem::path("models") / PLUGIN_FOLDER / TEXTURES / "model.gguf";

inline std::string numbered_guid(int number) {
    return "{00000000-0000-0000-0000-00000000000" + std::to_string(number) + "}";
}

inline std::string model_folder(const std::string& parent, int number) {
    return "repository/" + parent + "/" + numbered_guid(number);
}

inline void write_card(const std::string& folder, const std::string& json) {
    write_file(folder + "/nvigi.model.config.json", json);
}

// Models 1 and 2 are complete, 3 lacks its weights, and the cards of 4 and 5 are broken.
inline void write_repository() {
    const std::string cuda_folder = PLUGIN_FOLDER + ".cuda";
    const std::string byte_order_mark = "\xEF\xBB\xBF";

    // A card under configs/ overrides the one beside the weights.
    write_card(model_folder(PLUGIN_FOLDER, 1), R"({"name": "replaced", "vram": 1,
                   "capabilities": {"reference_image_editing": true}})");
    write_card(model_folder("configs/" + PLUGIN_FOLDER, 1),
               byte_order_mark + R"({"name": "é", "vram": 100, "new": [],
                                     "model": {"diffusion": "w", "ext": "x"}})");
    std::filesystem::copy(DEMO_WEIGHTS, model_folder(PLUGIN_FOLDER, 1) + "/w");

    write_card(model_folder("configs/" + cuda_folder, 2),
               R"({"vram": 101, "capabilities": {"reference_image_editing": true},
                   "model": {"diffusion": "w"}})");
    std::filesystem::copy(DEMO_WEIGHTS, model_folder("configs/" + cuda_folder, 2) + "/w");

    write_card(model_folder(PLUGIN_FOLDER, 3), R"({"name": "first", "mode": "marigold_intrinsics",
                   "model": {"marigold_intrinsics": "absent"}})");
    write_card(model_folder(cuda_folder, 3), R"({"name": "second"})");

    write_card(model_folder(PLUGIN_FOLDER, 4), R"({"name": )");
    write_card(model_folder(PLUGIN_FOLDER, 5), R"({"model": {"diffusion": 5}})");
    write_card("repository/" + PLUGIN_FOLDER + "/stray", "{}");
}

inline const NvigiCommonCapabilitiesAndRequirements& list_models(Core& core,
                                                                 const Creation& creation) {
    NvigiBaseStructure* caps{};
    CHECK_OK(core.sd->getCapsAndRequirements(&caps, &creation.sd.base));
    return *(NvigiCommonCapabilitiesAndRequirements*)caps;
}

inline void check_model_list(Core& core) {
    Creation creation(nullptr);
    creation.common.utf8PathToModels = "repository";
    auto& caps = list_models(core, creation);
    CHECK(caps.numSupportedModels == 3);
    CHECK(caps.supportedBackends == NvigiInferenceBackendLocations_eCPU);
    CHECK(caps.base.version == 2);
    CHECK(logged("stray is skipped"));
    CHECK(logged(numbered_guid(4)));
    CHECK(logged("model.diffusion is not a string"));

    struct Expected {
        std::string name;
        size_t vram_mb;
        uint32_t flags;
    };
    const uint32_t image_flags =
        NvigiSDModelFlagSupportsTextToImage | NvigiSDModelFlagSupportsImageToImage;
    const Expected models[] = {
        {"é", 100, image_flags},
        {"unknown", 101, image_flags | NvigiSDModelFlagUsesReferenceImageEditing},
        {"first", 0, NvigiSDModelFlagSupportsMaterialMaps | NvigiModelFlagRequiresDownload},
    };
    for (int i = 0; i < 3; i++) {
        CHECK(caps.supportedModelGUIDs[i] == numbered_guid(i + 1));
        CHECK(caps.supportedModelNames[i] == models[i].name);
        CHECK(caps.modelMemoryBudgetMB[i] == models[i].vram_mb);
        CHECK(caps.modelFlags[i] == models[i].flags);
    }

    creation.common.vramBudgetMB = 100;
    CHECK(list_models(core, creation).numSupportedModels == 2);
    creation.common.vramBudgetMB = SIZE_MAX;
    creation.common.utf8PathToModels = nullptr;
    CHECK(list_models(core, creation).numSupportedModels == 0);

    NvigiBaseStructure* out{};
    CHECK_ERROR(InvalidParameter, "null",
                core.sd->getCapsAndRequirements(nullptr, &creation.sd.base));
    CHECK_ERROR(InvalidParameter, "CommonCreation", core.sd->getCapsAndRequirements(&out, nullptr));
}

// `error` is null if the model loads.
inline void check_model_by_guid(Core& core, int number, size_t listed, const char* error) {
    auto guid = numbered_guid(number);
    Creation creation(guid.c_str());
    creation.common.utf8PathToModels = "repository";
    CHECK(list_models(core, creation).numSupportedModels == listed);
    NvigiInferenceInstance* instance{};
    if (error) {
        CHECK_ERROR(InvalidParameter, error, core.try_create(creation));
    } else {
        instance = core.create(creation);
        CHECK(instance);
    }
    // A null instance is accepted too.
    CHECK_OK(core.sd->destroyInstance(instance));
}

inline void check_card_as_text(Core& core, const char* root, const std::filesystem::path& weights) {
    auto json = R"({"model": {"diffusion": ")" + weights.generic_string() + R"("}})";
    Creation creation(nullptr);
    creation.common.utf8PathToModels = root;
    creation.common.modelCardJSON = json.c_str();
    CHECK_OK(core.sd->destroyInstance(core.create(creation)));

    // The struct's first version has no such field.
    creation.common.base.version = 1;
    creation.common.utf8PathToModels = "models";
    CHECK_ERROR(InvalidParameter, "no model is named", core.try_create(creation));
}

TEST_CASE(model_cards) {
    Core core;
    write_repository();
    check_model_list(core);
    check_model_by_guid(core, 1, 1, nullptr);
    check_model_by_guid(core, 2, 1, nullptr);
    check_model_by_guid(core, 3, 1, "download it");
    check_model_by_guid(core, 4, 0, "broken");
    check_model_by_guid(core, 5, 0, "broken");
    check_model_by_guid(core, 6, 0, "no card");
    check_card_as_text(core, nullptr, std::filesystem::absolute(DEMO_WEIGHTS));
    check_card_as_text(core, "models", DEMO_WEIGHTS.lexically_relative("models"));
}

// Each slot as "key:type ", with a question mark after the type if it is optional.
inline std::string describe(const NvigiInferenceDataDescriptorArray* signature) {
    const NvigiUID image_type = NVIGI_TYPE_InferenceDataImage;
    std::string text;
    for (size_t i = 0; i < signature->count; i++) {
        auto& slot = signature->items[i];
        text += slot.key;
        text += same_uid(slot.dataType, image_type) ? ":image" : ":text";
        text += slot.optional ? "? " : " ";
    }
    return text;
}

inline void check_signatures(Core& core, NvigiInferenceInstance* instance) {
    CHECK(instance->base.version == 3);
    CHECK(same_uid(instance->getFeatureId(instance->data), CPU));
    CHECK(describe(instance->getInputSignature(instance->data)) ==
          "text:text negative_text:text? image:image? ");
    CHECK(describe(instance->getOutputSignature(instance->data)) == "image:image ");

    auto* marigold = core.create(Creation(MATERIALS));
    CHECK(describe(marigold->getOutputSignature(marigold->data)) ==
          "image:image roughness:image? metallic:image? ");
    CHECK_OK(core.sd->destroyInstance(marigold));
    CHECK_ERROR(InvalidParameter, "destroyed", core.sd->destroyInstance(marigold));
}

inline void check_creation_rejected(
    Core& core, const char* message,
    const std::function<void(NvigiSDCreationParameters&)>& corrupt) {
    Creation creation;
    corrupt(creation.sd);
    CHECK_ERROR(InvalidParameter, message, core.try_create(creation));
}

inline void check_invalid_creation(Core& core) {
    check_creation_rejected(core, "CommonCreation", [](auto& sd) { sd.base.next = nullptr; });
    check_creation_rejected(core, "CommonCreation", [](auto& sd) { sd.base.next = &sd.base; });
    check_creation_rejected(core, "width", [](auto& sd) { sd.width = 0; });
    check_creation_rejected(core, "height", [](auto& sd) { sd.height = -64; });
    check_creation_rejected(core, "16384", [](auto& sd) { sd.width = INT32_MAX; });
    check_creation_rejected(core, "threads", [](auto& sd) { sd.nThreads = 1 << 20; });
    CHECK_ERROR(InvalidParameter, "UTF-8", core.try_create(Creation("\xFF")));
    Creation marigold(MATERIALS);
    marigold.sd.width = 96;
    CHECK_ERROR(InvalidParameter, "multiple of 64", core.try_create(marigold));
}

// A chain may be in any order, and hold unknown, newer and other APIs' structs. Its 16th node is
// read, and its 17th is not.
inline void check_long_chains(Core& core, const std::string& expected) {
    Creation creation;
    NvigiCudaParameters cuda = NVIGI_NEW(CudaParameters);
    cuda.device = 9;
    std::vector<NvigiBaseStructure> unknown(14, NVIGI_BASE(CpuData));
    for (size_t i = 0; i + 1 < unknown.size(); i++) {
        unknown[i].next = &unknown[i + 1];
    }
    unknown.back().next = &cuda.base;
    cuda.base.next = &creation.common.base;

    // sd, 14 unknown structs, cuda, common.
    creation.sd.base.next = &unknown[0];
    CHECK_ERROR(InvalidParameter, "CommonCreation", core.try_create(creation));

    // 13 unknown structs, cuda, common, sd.
    creation.common.base.next = &creation.sd.base;
    creation.common.numThreads = 3;
    creation.sd.base.next = nullptr;
    creation.sd.base.version = 40;
    creation.sd.nThreads = 2;
    NvigiInferenceInstance* instance{};
    CHECK_OK(core.sd->createInstance(&unknown[1], &instance));
    CHECK(logged("with 3 threads"));
    CHECK(Job(instance).generate() == expected);
}

// A version 1 struct really is shorter. Without SDCreationParameters, images are 512x512.
inline void check_version_1_struct(Core& core) {
    const size_t version_1_size = 72;
    Creation creation;
    creation.common.base.version = 1;
    creation.common.numThreads = 3;
    auto* older = (NvigiBaseStructure*)std::malloc(version_1_size);
    std::memcpy(older, &creation.common, version_1_size);
    NvigiInferenceInstance* instance{};
    CHECK_OK(core.sd->createInstance(older, &instance));
    std::free(older);
    CHECK(Job(instance).generate().size() == 512 * 512 * 3);
}

// Without flash attention the arithmetic is f32, and the picture is the same but for rounding.
inline void check_without_flash_attention(Core& core, const std::string& expected) {
    Creation creation;
    creation.sd.flashAttention = false;
    auto exact = Job(core.create(creation)).generate();
    CHECK(logged("all arithmetic is f32"));
    CHECK(exact.size() == expected.size());
    double squared_error = 0;
    for (size_t i = 0; i < exact.size(); i++) {
        int error = uint8_t(exact[i]) - uint8_t(expected[i]);
        squared_error += error * error;
    }
    // 40 dB.
    CHECK(squared_error / exact.size() < 255.0 * 255.0 / 1e4);
}

TEST_CASE(instances) {
    Core core;
    auto* instance = core.create();
    auto expected = Job(instance).generate();
    check_signatures(core, instance);
    check_invalid_creation(core);
    check_long_chains(core, expected);
    check_version_1_struct(core);
    check_without_flash_attention(core, expected);
}
