// Cards, queries, and creating instances.
#include "host.hpp"

CASE(cards) {
    Core core;
    auto guid = [](int n) { return "{00000000-0000-0000-0000-00000000000" + std::to_string(n) + "}"; };
    auto card = [&](const std::string& place, int n, const std::string& text) {
        write_file("shelf/" + place + "/" + guid(n) + "/nvigi.model.config.json", text);
    };
    const std::string plain = "nvigi.plugin.sd.ggml", cuda = plain + ".cuda";
    auto weights = std::filesystem::path("models") / plain / TEXTURES / "model.gguf";
    card(plain, 1, R"({"name": "replaced", "vram": 1, "capabilities": {"reference_image_editing": true}})");
    card("configs/" + plain, 1, "\xEF\xBB\xBF" R"({"name": "é", "vram": 100, "new": [], "model": {"diffusion": "w", "ext": "x"}})");
    std::filesystem::copy(weights, "shelf/" + plain + "/" + guid(1) + "/w");
    card("configs/" + cuda, 2, R"({"vram": 101, "capabilities": {"reference_image_editing": true}, "model": {"diffusion": "w"}})");
    std::filesystem::copy(weights, "shelf/configs/" + cuda + "/" + guid(2) + "/w");
    card(plain, 3, R"({"name": "first", "mode": "marigold_intrinsics", "model": {"marigold_intrinsics": "absent"}})");
    card(cuda, 3, R"({"name": "second"})");
    card(plain, 4, R"({"name": )");
    card(plain, 5, R"({"model": {"diffusion": 5}})");
    write_file("shelf/" + plain + "/stray/nvigi.model.config.json", "{}");

    Creation creation(nullptr);
    auto& common = creation.common;
    common.utf8PathToModels = "shelf";
    NvigiCommonCapabilitiesAndRequirements* caps{};
    auto query = [&] { OK(core.sd->getCapsAndRequirements((NvigiBaseStructure**)&caps, &creation.sd.base)); return caps->numSupportedModels; };
    CHECK(query() == 3 && caps->supportedBackends == NvigiInferenceBackendLocations_eCPU && caps->base.version == 2);
    CHECK(logged("stray is skipped") && logged(guid(4).c_str()) && logged("model.diffusion is not a string"));
    uint32_t pictures = NvigiSDModelFlagSupportsTextToImage | NvigiSDModelFlagSupportsImageToImage;
    const char* names[] = {"é", "unknown", "first"};
    size_t memory[] = {100, 101, 0};
    uint32_t flags[] = {pictures, pictures | NvigiSDModelFlagUsesReferenceImageEditing,
                        NvigiSDModelFlagSupportsMaterialMaps | NvigiModelFlagRequiresDownload};
    for (int i = 0; i < 3; i++) {
        CHECK(caps->supportedModelGUIDs[i] == guid(i + 1) && caps->supportedModelNames[i] == std::string(names[i]));
        CHECK(caps->modelMemoryBudgetMB[i] == memory[i] && caps->modelFlags[i] == flags[i]);
    }
    CHECK((common.vramBudgetMB = 100, query() == 2));
    common.vramBudgetMB = SIZE_MAX;
    NvigiInferenceInstance* instance{};
    const char* refusals[] = {nullptr, nullptr, "download it", "broken", "broken", "no card"};
    for (int n = 1; n <= 6; n++) {
        auto named = guid(n);
        common.modelGUID = named.c_str();
        CHECK(query() == (n <= 3));
        if (n <= 2) instance = core.create(creation);
        else REFUSED(InvalidParameter, refusals[n - 1], core.sd->createInstance(&creation.sd.base, &instance));
        CHECK((instance != nullptr) == (n <= 2));
        OK(core.sd->destroyInstance(instance));
    }
    common.modelGUID = common.utf8PathToModels = nullptr;
    CHECK(query() == 0);
    REFUSED(InvalidParameter, "null", core.sd->getCapsAndRequirements(nullptr, &creation.sd.base));
    REFUSED(InvalidParameter, "CommonCreation", core.sd->getCapsAndRequirements((NvigiBaseStructure**)&caps, nullptr));

    // A card as text, with an absolute path and then a relative one. The struct's first version has no such field.
    for (auto path : {std::filesystem::absolute(weights), weights.lexically_relative("models")}) {
        auto text = R"({"model": {"diffusion": ")" + path.string() + R"("}})";
        common.modelCardJSON = text.c_str(), common.base.version = 2;
        OK(core.sd->destroyInstance(core.create(creation)));
        common.base.version = 1, common.utf8PathToModels = "models";
        REFUSED(InvalidParameter, "no model is named", core.sd->createInstance(&creation.sd.base, &instance));
    }
}

CASE(instances) {
    Core core;
    auto* instance = core.create();
    auto expected = Job(instance).picture();
    CHECK(instance->base.version == 3 && same(instance->getFeatureId(instance->data), CPU));
    auto signature = [](const NvigiInferenceDataDescriptorArray* slots) {
        std::string text;
        NvigiUID image = NVIGI_TYPE_InferenceDataImage;
        for (auto* slot = slots->items; slot < slots->items + slots->count; slot++)
            text += slot->key + std::string(same(slot->dataType, image) ? ":image" : ":text") + (slot->optional ? "? " : " ");
        return text;
    };
    CHECK(signature(instance->getInputSignature(instance->data)) == "text:text negative_text:text? image:image? ");
    CHECK(signature(instance->getOutputSignature(instance->data)) == "image:image ");
    auto* marigold = core.create(Creation(MATERIALS));
    CHECK(signature(marigold->getOutputSignature(marigold->data)) == "image:image roughness:image? metallic:image? ");
    OK(core.sd->destroyInstance(marigold));
    REFUSED(InvalidParameter, "destroyed", core.sd->destroyInstance(marigold));

    auto refused = [&](const char* words, const char* guid, auto change) {
        Creation creation(guid);
        change(creation);
        auto* out = instance;
        REFUSED(InvalidParameter, words, core.sd->createInstance(&creation.sd.base, &out));
        CHECK(!out);
    };
    refused("CommonCreation", TEXTURES, [](auto& c) { c.sd.base.next = nullptr; });
    refused("CommonCreation", TEXTURES, [](auto& c) { c.sd.base.next = &c.sd.base; });
    refused("width", TEXTURES, [](auto& c) { c.sd.width = 0; });
    refused("height", TEXTURES, [](auto& c) { c.sd.height = -64; });
    refused("16384", TEXTURES, [](auto& c) { c.sd.width = INT32_MAX; });
    refused("threads", TEXTURES, [](auto& c) { c.sd.nThreads = 1 << 20; });
    refused("UTF-8", "\xFF", [](auto&) {});
    refused("multiple of 64", MATERIALS, [](auto& c) { c.sd.width = 96; });

    // Any order; unknown, newer and foreign structs; and the 16th node but not the 17th.
    Creation creation;
    std::vector<NvigiBaseStructure> unknown(14, NVIGI_BASE(CpuData));
    NvigiCudaParameters cuda = NVIGI_NEW(CudaParameters);
    for (int i = 0; i < 14; i++) unknown[i].next = i < 13 ? &unknown[i + 1] : &cuda.base;
    cuda.device = 9, cuda.base.next = &creation.common.base, creation.sd.base.next = &unknown[0];
    REFUSED(InvalidParameter, "CommonCreation", core.sd->createInstance(&creation.sd.base, &marigold));
    creation.sd.base.next = nullptr, creation.common.base.next = &creation.sd.base, creation.sd.base.version = 40;
    creation.sd.nThreads = 2, creation.common.numThreads = 3, creation.sd.flashAttention = false;
    OK(core.sd->createInstance(&unknown[1], &instance));
    CHECK(logged("with 3 threads") && Job(instance).picture() == expected);

    // A first-version struct really is shorter, and without SDCreationParameters the pictures are 512 a side.
    creation.common.base.next = nullptr, creation.common.base.version = 1;
    auto* older = (NvigiBaseStructure*)std::memcpy(std::malloc(72), &creation.common, 72);
    OK(core.sd->createInstance(older, &instance));
    std::free(older);
    CHECK(Job(instance).picture().size() == 512 * 512 * 3);
}
