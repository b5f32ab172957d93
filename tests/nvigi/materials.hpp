// A whole material: its maps in memory, and what a cancel does to its files.
#include <algorithm>

#include "host.hpp"

// A job for a material.
struct TextureJob : Job {
    explicit TextureJob(NvigiInferenceInstance* instance) : Job(instance) {
        extras.base.next = &texture.base;
    }

    // During a delivery.
    const NvigiRushlightMaterial& material() const {
        return output<NvigiRushlightMaterial>(RUSHLIGHT_SLOT_MATERIAL);
    }

    NvigiRushlightTextureParameters texture = NVIGI_NEW_RushlightTextureParameters;
};

// tests/product/nvigi.rs checks the files.
TEST_CASE(material_in_memory) {
    Core core;
    TextureJob job(core.create());
    job.extras.variationSeed = 5;
    job.extras.variationStrength = 0.2f;
    job.respond = [&](uint32_t state) {
        auto& material = job.material();
        CHECK(material.seed == 1);
        CHECK(material.variationSeed == 5);
        CHECK(material.numFiles == 0);
        CHECK(!material.albedoTexture.data);
        size_t pixels = size_t(material.width) * material.height;
        auto save = [&](const std::string& name, const void* map, size_t bytes_per_pixel) {
            write_file(name + ".raw", {(const char*)map, pixels * bytes_per_pixel});
        };
        save("picture", material.picture, 3);
        save("albedo", material.albedo, 3);
        save("normal", material.normal, 3);
        save("roughness", material.roughness, 1);
        save("metallic", material.metallic, 1);
        save("occlusion", material.occlusion, 1);
        save("height", material.heightMap, 2);
        return state;
    };
    CHECK_OK(job.run());
}

TEST_CASE(cancelling_a_material) {
    Core core;
    auto* instance = core.create();
    NvigiRushlightFrameParameters frame = NVIGI_NEW(RushlightFrameParameters);
    frame.ticked = true;
    TextureJob job(instance);
    job.texture.size = 256;
    job.texture.utf8OutputFolder = "materials/bricks";
    job.texture.base.next = &frame.base;
    job.use_polling();
    std::filesystem::create_directory("materials");
    for (uint32_t stage : {RushlightStageMakingMaps, RushlightStageSaving}) {
        CHECK_OK(job.start());
        while (core.status(instance).stage != stage) {
            CHECK(core.status(instance).state == RushlightJobRunning);
            CHECK_OK(core.tick(instance, 1000));
            sleep_ms(2);
        }
        CHECK_RESULT(Canceled, job.cancel());
        CHECK(job.receive(core) == CANCEL);
        CHECK(std::filesystem::is_empty("materials"));
    }
}

// Holds the job between its saving and its delivery, until the host's cancel is under way.
inline bool pause_when_finished(const RushlightProgress* progress, void* user_data) {
    if (progress->fraction == 1) {
        *(std::atomic<bool>*)user_data = true;
        sleep_ms(200);
    }
    return true;
}

TEST_CASE(a_saved_material_outruns_a_cancel) {
    Core core;
    auto* instance = core.create();
    std::atomic<bool> is_saved{};
    TextureJob job(instance);
    job.texture.utf8OutputFolder = "bricks";
    job.extras.progressCallback = pause_when_finished;
    job.extras.progressUserData = &is_saved;
    job.respond = [&](uint32_t state) {
        std::vector<std::filesystem::path> found(std::filesystem::directory_iterator("bricks"), {});
        auto& material = job.material();
        CHECK(std::is_permutation(found.begin(), found.end(), material.utf8Files,
                                  material.utf8Files + material.numFiles));
        return state;
    };
    CHECK_OK(job.start());
    while (!is_saved) {
        sleep_ms(1);
    }
    CHECK_RESULT(NoImplementation, job.cancel());
    CHECK(job.received({DONE}));
    CHECK(core.status(instance).state == RushlightJobDone);

    Job next(instance);
    next.make_endless();
    CHECK_OK(next.start());
    CHECK_RESULT(Canceled, next.cancel());
}
