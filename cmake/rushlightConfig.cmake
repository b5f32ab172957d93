# find_package(rushlight CONFIG REQUIRED) defines the target rushlight::rushlight. Point
# rushlight_DIR at this folder. The library is looked for in ../lib and ../target/release, unless
# RUSHLIGHT_LIBRARY_DIR names its folder.
get_filename_component(_rushlight_root "${CMAKE_CURRENT_LIST_DIR}/.." ABSOLUTE)
find_file(RUSHLIGHT_LIBRARY NAMES librushlight.so librushlight.dylib rushlight.dll
  PATHS "${RUSHLIGHT_LIBRARY_DIR}" "${_rushlight_root}/lib" "${_rushlight_root}/target/release"
  NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH)

if(NOT RUSHLIGHT_LIBRARY)
  set(rushlight_FOUND FALSE)
  set(rushlight_NOT_FOUND_MESSAGE
    "The library is not built: run `cargo build --release` in ${_rushlight_root}.")
elseif(NOT TARGET rushlight::rushlight)
  add_library(rushlight::rushlight SHARED IMPORTED)
  set_target_properties(rushlight::rushlight PROPERTIES
    IMPORTED_LOCATION "${RUSHLIGHT_LIBRARY}"
    IMPORTED_IMPLIB "${RUSHLIGHT_LIBRARY}.lib"
    IMPORTED_NO_SONAME TRUE
    INTERFACE_INCLUDE_DIRECTORIES "${_rushlight_root}/include")
endif()
unset(_rushlight_root)
