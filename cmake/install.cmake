# What `cmake --install` gives; see docs/engines.md.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# All the folders as one shared library, so that of our dependencies its users need only Abseil.
add_library(qparity_shared SHARED)
qparity_objects(qparity_shared ${libraries})
target_link_libraries(qparity_shared
  PUBLIC absl::inlined_vector absl::span absl::status absl::statusor absl::strings
  PRIVATE qparity_harness)
target_include_directories(qparity_shared INTERFACE $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(qparity_shared PUBLIC cxx_std_20)
# A user's copy of an inline function may round otherwise, so the library keeps to its own.
target_link_options(qparity_shared PRIVATE LINKER:-Bsymbolic-functions)
# Only the source interface is stable, so each minor version is a library of its own.
set_target_properties(qparity_shared PROPERTIES
  OUTPUT_NAME qparity EXPORT_NAME qparity LINKER_LANGUAGE CXX
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
set_target_properties(qparity PROPERTIES EXPORT_NAME command)
# Once installed, both find their libraries where the build did.
set_target_properties(qparity qparity_shared PROPERTIES
  INSTALL_RPATH_USE_LINK_PATH ON BUILD_WITH_INSTALL_RPATH ON)
install(TARGETS qparity qparity_shared EXPORT qparity)
install(DIRECTORY include/qparity TYPE INCLUDE)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/qparity)
install(EXPORT qparity NAMESPACE qparity:: FILE qparity-targets.cmake DESTINATION ${package_folder})
configure_file(cmake/qparity-config.cmake.in qparity-config.cmake @ONLY)
write_basic_package_version_file(qparity-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/qparity-config.cmake
              ${PROJECT_BINARY_DIR}/qparity-config-version.cmake DESTINATION ${package_folder})

# Under the paths that the manual and `qparity faults` give.
foreach(folder fixtures fixtures/faults)
  install(DIRECTORY ${folder}/scenarios DESTINATION ${CMAKE_INSTALL_DATADIR}/qparity/${folder})
endforeach()
install(DIRECTORY docs DESTINATION ${CMAKE_INSTALL_DOCDIR})
install(DIRECTORY examples/project DESTINATION ${CMAKE_INSTALL_DOCDIR}/examples
        PATTERN build EXCLUDE)
install(DIRECTORY examples DESTINATION ${CMAKE_INSTALL_DOCDIR}
        PATTERN CMakeLists.txt EXCLUDE PATTERN project EXCLUDE)
install(FILES README.md CHANGELOG.md LICENSE DESTINATION ${CMAKE_INSTALL_DOCDIR})
install(FILES LICENSE RENAME copyright DESTINATION ${CMAKE_INSTALL_DOCDIR})
