// The test host, as one translation unit. Its argument names the case to run.
#include "core.hpp"
#include "cuda.hpp"
#include "deliveries.hpp"
#include "extensions.hpp"
#include "materials.hpp"
#include "parameters.hpp"
#include "plugin_role.hpp"
#include "repository.hpp"
#include "soak.hpp"
#include "status.hpp"

int main(int argc, char** argv) {
    CHECK(argc == 2);
    test_cases.at(argv[1])();
}
