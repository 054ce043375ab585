find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NB_DOMAIN qparity NB_SUPPRESS_WARNINGS
  native/arrays.cc native/calls.cc native/debugger.cc native/formats.cc native/module.cc
  native/quantizer_audit.cc)
target_link_libraries(_native PRIVATE qparity_compare)
# The frameworks bring their own Abseil, oneDNN and HDF5, so none of our symbols may be seen.
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL LINKER:--as-needed)
# A RUNPATH would hide conda's newer C++ library, which its PyTorch needs, behind the system's.
target_link_options(_native PRIVATE LINKER:--disable-new-dtags)

# With this folder on PYTHONPATH, the package runs from the checkout.
set(package ${CMAKE_CURRENT_BINARY_DIR}/qparity)
set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
file(MAKE_DIRECTORY ${package}/bin)
file(CREATE_LINK ${PROJECT_BINARY_DIR}/qparity ${package}/bin/qparity SYMBOLIC)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/qparity qparity/*.py)
foreach(source IN LISTS sources)
  cmake_path(GET source PARENT_PATH folder)
  file(MAKE_DIRECTORY ${package}/${folder})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/qparity/${source} ${package}/${source} SYMBOLIC)
endforeach()

install(TARGETS _native LIBRARY DESTINATION qparity COMPONENT python EXCLUDE_FROM_ALL)
install(PROGRAMS $<TARGET_FILE:qparity> DESTINATION qparity/bin COMPONENT python EXCLUDE_FROM_ALL)
