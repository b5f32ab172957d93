# cmake -S examples -B target/examples -Drushlight_DIR="$PWD/cmake"
# cmake --build target/examples
cmake_minimum_required(VERSION 3.16)
project(rushlight_examples C CXX)
find_package(rushlight CONFIG REQUIRED)

add_executable(txt2img c/txt2img.c)
target_link_libraries(txt2img rushlight::rushlight)

add_executable(material c/material.c)
target_link_libraries(material rushlight::rushlight)

add_executable(frame_loop cpp/frame_loop.cpp)
target_compile_features(frame_loop PRIVATE cxx_std_17)
target_link_libraries(frame_loop rushlight::rushlight)

# Windows looks for a DLL beside the program.
if(WIN32)
  add_custom_command(TARGET txt2img POST_BUILD COMMAND "${CMAKE_COMMAND}" -E copy_if_different
    "$<TARGET_FILE:rushlight::rushlight>" "$<TARGET_FILE_DIR:txt2img>")
endif()
