// What sd.hpp adds to NVIDIA's wrapper. `wrapper CASE` runs one case, which writes its pixels to
// files for tests/product/bindings.rs to compare.
#include <fstream>
#include <map>
#include <thread>

#include "check.hpp"
#include "sd.hpp"

using namespace nvigi::sd;
using namespace std::chrono_literals;

const char* PROMPT = "red brick wall";

ModelConfig model(char last_digit = 'A') {
    ModelConfig config;
    config.model_path = "models";
    config.guid = std::string("{00000000-0000-0000-0000-00000000000") + last_digit + "}";
    return config.set_resolution(64, 64).set_threads(2);
}

auto create(const ModelConfig& config, PFun_nvigiLoadInterface* load = nvigiLoadInterface,
            PFun_nvigiUnloadInterface* unload = nvigiUnloadInterface) {
    return Instance::create(config, {}, {}, load, unload, Backend::eCPU);
}

RuntimeConfig quick() {
    return RuntimeConfig().set_steps(2).set_seed(1);
}

bool mentions(const Error& error, const char* text) {
    return error.what().find(text) != std::string::npos;
}

template <class T>
void save(const std::string& name, const std::vector<T>& data) {
    std::ofstream file(name + ".raw", std::ios::binary);
    file.write(reinterpret_cast<const char*>(data.data()), data.size() * sizeof(T));
    CHECK(file.flush());
}

// Polls to the end, and checks on the way that the fraction never falls.
std::optional<Output> finish(AsyncOperation& job) {
    std::optional<Output> output;
    float fraction = 0;
    while (!job.is_complete()) {
        std::this_thread::sleep_for(1ms);
        output = job.try_get_result();
        CHECK(job.progress().fraction >= fraction);
        fraction = job.progress().fraction;
    }
    CHECK((fraction == 1) == output.has_value());
    return output;
}

void wait_unpolled(const AsyncOperation& job) {
    while (job.progress().fraction < 1) {
        std::this_thread::sleep_for(1ms);
    }
}

// White in its top left quarter.
Image corner_mask() {
    Image mask{std::vector<uint8_t>(64 * 64 * 3), 64, 64, 3};
    for (int row = 0; row < 32; row++) {
        std::fill_n(mask.data.begin() + row * 64 * 3, 32 * 3, 255);
    }
    return mask;
}

void options() {
    auto instance = create(model()).value();
    Image input = instance->generate(PROMPT, quick()).value();
    auto inpaint = [&](const char* name, const RuntimeConfig& config) {
        save(name, instance->generate(input, "lava", config).value().data);
    };
    inpaint("masked", quick().set_mask(corner_mask()).set_mask_blur(2).set_invert_mask(true));
    inpaint("only_masked", quick().set_mask(corner_mask()).set_only_masked(4));
    inpaint("outpainted", quick().set_outpaint({8, 0, 16, 24}));
    auto circular = quick().set_steps(8).set_fast(true).set_circular(true, false);
    circular.set_sample_method(nvigi::SDSampleMethod::eDPMPP2M);
    circular.set_scheduler(nvigi::SDScheduler::eKarras);
    save("circular", instance->generate(PROMPT, circular)->data);

    auto variations = quick().set_variation(0.3f, 7).set_batch_count(2);
    auto job = instance->generate_async(PROMPT, variations).value();
    Output varied = finish(job).value();
    CHECK(varied.seed == 1 && varied.variation_seed == 7);
    save("second_variation", varied.rest.at(0).data);

    Output first = instance->generate(PROMPT, quick().set_seed(-1)).value();
    Output second = instance->generate(PROMPT, quick().set_seed(-1)).value();
    CHECK(first.seed != second.seed && first.variation_seed == -1);
    CHECK(instance->generate(PROMPT, quick().set_seed(first.seed))->data == first.data);
}

void adapters() {
    int previews = 0;
    RuntimeConfig config = quick().add_lora("../../../lora-sd1/style.safetensors", 0.5f);
    config.set_control_image(corner_mask()).set_control_strength(0.7f);
    config.set_previews(true).set_progress_callback([&](const JobProgress&, const Image* preview) {
        previews += preview && !preview->data.empty();
        return true;
    });
    save("adapted", create(model('C')).value()->generate(PROMPT, config).value().data);
    CHECK(previews > 0);
}

void material() {
    auto instance = create(model()).value();
    MaterialConfig config;
    MaterialMaps plain = *instance->generate(PROMPT, quick().set_material(config))->material;
    CHECK(plain.albedo.data.size() == 64 * 64 * 3 && plain.occlusion.channels == 1);
    CHECK(plain.albedo_texture.data.empty() && plain.files.empty());

    config.preset = MaterialPreset::eUnreal;
    config.packing = MapPacking::eCompressed;
    config.folder = "bricks";
    config.name = "Wall";
    config.format = MapFileFormat::eDds;
    auto job = instance->generate_async(PROMPT, quick().set_material(config)).value();
    MaterialMaps maps = finish(job).value().material.value();
    CHECK(maps.albedo_texture.format == MapTextureFormat::eBc7 && maps.albedo_texture.srgb);
    CHECK(maps.normal_texture.format == MapTextureFormat::eBc5);
    CHECK(maps.normal_texture.mip_levels == 7);
    std::ofstream files("files.txt");
    for (const std::string& file : maps.files) {
        files << file << '\n';
    }
    save("picture", maps.picture.data);
    save("albedo", maps.albedo.data);
    save("normal", maps.normal.data);
    save("roughness", maps.roughness.data);
    save("metallic", maps.metallic.data);
    save("occlusion", maps.occlusion.data);
    save("height", maps.height_map);
    save("albedo_texture", maps.albedo_texture.data);
    save("normal_texture", maps.normal_texture.data);
    save("packed_texture", maps.packed_texture.data);
    save("height_texture", maps.height_texture.data);
}

void large_results() {
    // At no strength the input comes back, so a large result costs little.
    Image input{std::vector<uint8_t>(2048 * 1536 * 3), 2048, 1536, 3};
    for (size_t i = 0; i < input.data.size(); i++) {
        input.data[i] = uint8_t(i % 251);
    }
    auto instance = create(model()).value();
    auto job = instance->generate_async(input, PROMPT, quick().set_strength(0)).value();
    wait_unpolled(job);
    // It is 9 MiB.
    CHECK(!job.try_get_result() && !job.try_get_result() && !job.is_complete());
    AsyncOperation moved = std::move(job);
    CHECK(finish(moved).value().data == input.data);

    job = instance->generate_async(input, PROMPT, quick().set_strength(0)).value();
    wait_unpolled(job);
    std::this_thread::sleep_for(50ms);
    CHECK(!job.try_get_result());
    job.cancel();
    CHECK(job.is_failed() && instance->generate(PROMPT, quick()));
}

void video() {
    auto instance = create(model('C')).value();
    VideoConfig config;
    config.frames = 9;
    config.fps = 12;
    auto job = instance->generate_async(corner_mask(), PROMPT, quick().set_video(config)).value();
    Output output = finish(job).value();
    CHECK(output.video->fps == 12 && output.video->frames.back().data == output.data);
    std::vector<uint8_t> all;
    for (const Image& frame : output.video->frames) {
        all.insert(all.end(), frame.data.begin(), frame.data.end());
    }
    save("video", all);

    uint32_t streamed = 0;
    config.on_frame = [&](Image frame, uint32_t index, uint32_t count) {
        CHECK(index == streamed++ && count == 9 && frame.data == output.video->frames[index].data);
        return true;
    };
    CHECK(!instance->generate(corner_mask(), PROMPT, quick().set_video(config))->video);
    CHECK(streamed == 9);

    config.end_image = corner_mask();
    CHECK(mentions(instance->generate(PROMPT, quick().set_video(config)).error(), "to end on"));
}

void ticks_and_cancels() {
    auto instance = create(model()).value();
    Output expected = instance->generate(PROMPT, quick()).value();
    auto job = instance->generate_async(PROMPT, quick().set_ticked(true)).value();
    std::this_thread::sleep_for(500ms);
    CHECK(!job.try_get_result() && job.progress().fraction < 1);
    while (job.progress().fraction < 1) {
        job.tick(2ms);
        std::this_thread::sleep_for(2ms);
    }
    CHECK(finish(job)->data == expected.data);
    CHECK(!job.cancel() && !job.is_failed());
    CHECK(instance->generate(PROMPT, quick().set_frame_budget(2ms, 4ms))->data == expected.data);

    auto running = instance->generate_async(PROMPT, quick().set_steps(1000)).value();
    CHECK(job.progress().fraction == 1);
    CHECK(running.cancel());
    CHECK(running.error()->code() == nvigi::kResultCanceled && running.progress().fraction < 1);

    auto refuse = [](const JobProgress&, const Image*) { return false; };
    RuntimeConfig endless = quick().set_steps(1000).set_progress_callback(refuse);
    auto refused = instance->generate(PROMPT, endless);
    CHECK(refused.error().code() == nvigi::kResultCanceled);
    auto unloaded = create(model().set_progress_callback(refuse));
    CHECK(unloaded.error().code() == nvigi::kResultCanceled);

    // A material that has been written is past stopping.
    MaterialConfig saved;
    saved.folder = "bricks";
    job = instance->generate_async(PROMPT, quick().set_material(saved)).value();
    wait_unpolled(job);
    CHECK(!job.cancel() && std::ifstream("bricks/albedo.png"));

    float loaded = 0;
    ModelConfig paced = model().set_frame_budget(4ms, 5ms);
    CHECK(create(paced.set_progress_callback([&](const JobProgress& progress, const Image*) {
        loaded = progress.fraction;
        return true;
    })));
    CHECK(loaded > 0);
}

// The card C has a filter that blocks "lava" and every picture.
void errors() {
    CHECK(mentions(create(model('F')).error(), "00000000000F"));
    auto d3d12 = Instance::create(model(), {}, {}, nvigiLoadInterface, nvigiUnloadInterface,
                                  Backend::eD3D12);
    CHECK(mentions(d3d12.error(), "d3d12: this system does not have it"));

    auto instance = create(model('C')).value();
    CHECK(mentions(instance->generate(PROMPT, quick().set_steps(5000)).error(), "steps"));
    CHECK(mentions(instance->generate_async(PROMPT, quick().set_mask_blur(2)).error(), "mask"));
    CHECK(instance->generate("hot lava", quick()).error().is_blocked());
    auto job = instance->generate_async(PROMPT, quick()).value();
    CHECK(!finish(job) && job.error()->is_blocked() && mentions(*job.error(), "NSFW"));

    CHECK(mentions(instance->set_max_vram("cpu=lots").value(), "lots"));
    CHECK(!instance->set_max_vram("cpu=4"));
}

void planning() {
    auto plan = [](const char* devices) {
        FitConfig query;
        query.devices = devices;
        return Instance::fit(model(), query, nvigiLoadInterface, nvigiUnloadInterface,
                             Backend::eCPU);
    };
    CHECK(plan("cpu=8")->fits && plan("cpu=8")->devicesUsed[0].peakBytes > 0);
    CHECK(!plan("cpu=0.001")->fits);
    CHECK(mentions(plan("cpu=lots").error(), "lots"));
}

// These two give the plugin as NVIDIA's would be: with nothing chained to its interface.
nvigi::InferenceInterface plain_interface;
void* real_interface;

nvigi::Result load_plain(nvigi::PluginID id, const nvigi::UID& type, uint32_t version,
                         void** loaded, const char* path) {
    nvigi::Result result = nvigiLoadInterface(id, type, version, loaded, path);
    if (result == nvigi::kResultOk && type == nvigi::InferenceInterface::s_type) {
        real_interface = std::exchange(*loaded, &plain_interface);
        plain_interface = *static_cast<nvigi::InferenceInterface*>(real_interface);
        plain_interface.base.next = nullptr;
    }
    return result;
}

nvigi::Result unload_plain(nvigi::PluginID id, void* loaded) {
    return nvigiUnloadInterface(id, loaded == &plain_interface ? real_interface : loaded);
}

void without_extensions() {
    Output expected = create(model()).value()->generate(PROMPT, quick()).value();
    auto instance = create(model(), load_plain, unload_plain).value();
    auto job = instance->generate_async(PROMPT, quick()).value();
    job.tick(1ms);
    Output output = finish(job).value();
    CHECK(output.data == expected.data && output.seed == 1);
    CHECK(instance->generate_async(PROMPT, quick().set_steps(1000))->cancel());

    auto invalid = instance->generate(PROMPT, quick().set_steps(5000));
    CHECK(invalid.error().what() == "evaluate: a parameter is invalid");
    auto unsupported = instance->generate(PROMPT, quick().set_material({}));
    CHECK(unsupported.error().code() == nvigi::kResultNoImplementation);
    CHECK(instance->set_max_vram("1")->code() == nvigi::kResultNoImplementation);
}

int main(int argc, char** argv) {
    const std::map<std::string, void (*)()> cases = {
        {"options", options},
        {"adapters", adapters},
        {"material", material},
        {"large_results", large_results},
        {"video", video},
        {"ticks_and_cancels", ticks_and_cancels},
        {"errors", errors},
        {"planning", planning},
        {"without_extensions", without_extensions},
    };
    CHECK(argc == 2);
    nvigi::Preferences preferences;
    preferences.showConsole = true;
    CHECK_OK(nvigiInit(preferences));
    cases.at(argv[1])();
    CHECK_OK(nvigiShutdown());
}
