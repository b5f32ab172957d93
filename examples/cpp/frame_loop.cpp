// Generates an image in the background, for 8 ms of each frame, and writes it as a PPM file.
//
//   frame_loop REPOSITORY GUID PROMPT OUTPUT.ppm
#include <chrono>
#include <fstream>
#include <iostream>
#include <thread>

#include "sd.hpp"

using namespace nvigi::sd;
using namespace std::chrono_literals;

int fail(const std::string& message) {
    std::cerr << message << '\n';
    return 1;
}

int save_ppm(const Image& image, const char* path) {
    std::ofstream file(path, std::ios::binary);
    file << "P6\n" << image.width << ' ' << image.height << "\n255\n";
    file.write(reinterpret_cast<const char*>(image.data.data()), image.data.size());
    if (!file.flush()) {
        return fail("cannot write the image");
    }
    return 0;
}

int run(const char* repository, const char* guid, const char* prompt, const char* output_path) {
    ModelConfig model;
    model.model_path = repository;
    model.guid = guid;
    model.set_resolution(256, 256).set_threads(2);
    // This loads and warms up, so a game does it behind a loading screen.
    auto instance =
        Instance::create(model, {}, {}, nvigiLoadInterface, nvigiUnloadInterface, Backend::eCPU);
    if (!instance) {
        return fail(instance.error().what());
    }

    RuntimeConfig runtime;
    runtime.set_steps(8).set_seed(42).set_literal_prompts(true).set_ticked(true);
    auto job = instance.value()->generate_async(prompt, runtime);
    if (!job) {
        return fail(job.error().what());
    }
    for (int frame = 0; !job->is_failed(); frame++) {
        job->tick(8ms);
        if (auto image = job->try_get_result()) {
            std::cout << "\rseed " << image->seed << " arrived in frame " << frame << '\n';
            return save_ppm(*image, output_path);
        }
        std::cout << '\r' << int(100 * job->progress().fraction) << '%' << std::flush;
        std::this_thread::sleep_for(16ms);  // A game renders here.
    }
    return fail(job->error()->what());
}

int main(int argc, char** argv) {
    if (argc != 5) {
        return fail("usage: frame_loop REPOSITORY GUID PROMPT OUTPUT.ppm");
    }
    nvigi::Preferences preferences;
    if (NVIGI_FAILED(nvigiInit(preferences))) {
        return fail(rushlightGetLastError());
    }
    int status = run(argv[1], argv[2], argv[3], argv[4]);
    nvigiShutdown();
    return status;
}
