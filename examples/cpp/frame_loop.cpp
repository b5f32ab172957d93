// Makes a picture in the background while a frame loop goes on, and writes it as a PPM file.
//
//   frame_loop REPOSITORY GUID PROMPT OUTPUT.ppm
#include <chrono>
#include <fstream>
#include <iostream>
#include <thread>

#include "sd.hpp"

using namespace nvigi::sd;

int fail(const std::string& why) {
    std::cerr << why << '\n';
    return 1;
}

int play(char** words) {
    ModelConfig model;
    model.model_path = words[1];
    model.guid = words[2];
    model.set_resolution(256, 256).set_threads(2);
    // This loads and warms up, so a game does it behind a loading screen.
    auto instance = Instance::create(model, {}, {}, nvigiLoadInterface, nvigiUnloadInterface, Backend::eCPU);
    if (!instance) return fail(instance.error().what());

    auto job = instance.value()->generate_async(words[3], RuntimeConfig().set_steps(8).set_seed(42).set_literal_prompts(true));
    if (!job) return fail(job.error().what());
    for (int frame = 0; !job->is_failed(); frame++) {
        if (auto picture = job->try_get_result()) {
            std::cout << "the picture came in frame " << frame << '\n';
            std::ofstream file(words[4], std::ios::binary);
            file << "P6\n" << picture->width << ' ' << picture->height << "\n255\n";
            file.write(reinterpret_cast<const char*>(picture->data.data()), picture->data.size());
            return file.flush() ? 0 : fail("cannot write the picture");
        }
        std::this_thread::sleep_for(std::chrono::milliseconds(16));  // A game draws here.
    }
    return fail("the job failed");
}

int main(int count, char** words) {
    if (count != 5) return fail("usage: frame_loop REPOSITORY GUID PROMPT OUTPUT.ppm");
    nvigi::Preferences preferences;
    preferences.showConsole = true;
    if (NVIGI_FAILED(nvigiInit(preferences))) return 1;
    int status = play(words);
    nvigiShutdown();
    return status;
}
