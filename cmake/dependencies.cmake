# A conda compiler goes with the libraries of its environment, whatever else the system has.
cmake_path(SET compiler_prefix NORMALIZE ${CMAKE_CXX_COMPILER}/../..)
if(IS_DIRECTORY ${compiler_prefix}/conda-meta)
  list(APPEND CMAKE_PREFIX_PATH ${compiler_prefix})
else()
  # Any other must not mix the system's libraries with those beside conda's PyTorch.
  cmake_path(CONVERT "$ENV{PATH}" TO_CMAKE_PATH_LIST folders)
  foreach(folder IN LISTS folders)
    if(IS_DIRECTORY ${folder}/../conda-meta)
      set(CMAKE_FIND_USE_SYSTEM_ENVIRONMENT_PATH OFF)
    endif()
  endforeach()
endif()

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(absl REQUIRED)
find_package(hwy REQUIRED)
find_package(HDF5 REQUIRED COMPONENTS C)
find_package(ZLIB REQUIRED)
find_package(CLI11 REQUIRED)
find_package(pugixml REQUIRED)
find_package(nlohmann_json REQUIRED)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)
pkg_check_modules(libedit REQUIRED IMPORTED_TARGET libedit)
pkg_check_modules(libzip REQUIRED IMPORTED_TARGET libzip)
pkg_check_modules(utf8proc REQUIRED IMPORTED_TARGET libutf8proc)

# From its headers, since its built library would write 0.1 as 0.10000000000000001.
find_path(TOML_INCLUDE_DIR toml++/toml.h REQUIRED)
add_library(qparity_toml INTERFACE IMPORTED)
target_include_directories(qparity_toml INTERFACE ${TOML_INCLUDE_DIR})
target_compile_definitions(qparity_toml INTERFACE TOML_FLOAT_CHARCONV=1)

# Debian's CMake package for oneDNN demands OpenCL, which its CPU engine does not need.
find_path(ONEDNN_INCLUDE_DIR oneapi/dnnl/dnnl.hpp REQUIRED)
find_library(ONEDNN_LIBRARY dnnl REQUIRED)
add_library(qparity_onednn INTERFACE IMPORTED)
target_include_directories(qparity_onednn INTERFACE ${ONEDNN_INCLUDE_DIR})
target_link_libraries(qparity_onednn INTERFACE ${ONEDNN_LIBRARY})

# Of ONNX only the messages are used.
find_path(ONNX_INCLUDE_DIR onnx/onnx_pb.h REQUIRED)
find_library(ONNX_PROTO_LIBRARY onnx_proto REQUIRED)
# From version 22 on, protobuf has a CMake package, which names the parts of Abseil that it needs.
find_package(Protobuf CONFIG QUIET)
if(Protobuf_FOUND)
  set(PROTOBUF_LIBRARY protobuf::libprotobuf)
else()
  find_library(PROTOBUF_LIBRARY protobuf REQUIRED)
endif()
add_library(qparity_onnx INTERFACE IMPORTED)
target_include_directories(qparity_onnx INTERFACE ${ONNX_INCLUDE_DIR})
target_link_libraries(qparity_onnx INTERFACE ${ONNX_PROTO_LIBRARY} ${PROTOBUF_LIBRARY})

unset(CMAKE_FIND_USE_SYSTEM_ENVIRONMENT_PATH)
