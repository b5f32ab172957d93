// The test host, as one translation unit. Its argument names the case to run.
#include "core.hpp"
#include "deliveries.hpp"
#include "parameters.hpp"
#include "plugin_role.hpp"
#include "repository.hpp"
#include "sharing.hpp"
#include "soak.hpp"

int main(int count, char** words) {
    CHECK(count == 2);
    cases.at(words[1])();
}
