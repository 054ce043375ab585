# Compiles each folder of a target's sources as one unit, since most of a file's time goes to the
# headers that it shares with its neighbours. So file-local names must differ within a folder.
function(qparity_compile_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${QPARITY_UNITY} UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source)
    cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_VARIABLE folder)
    cmake_path(GET folder PARENT_PATH folder)
    string(MAKE_C_IDENTIFIER ${folder} group)
    # Highway's sources include themselves once for each instruction set.
    file(STRINGS ${source} highway REGEX HWY_TARGET_INCLUDE LIMIT_COUNT 1)
    if(NOT highway)
      set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
    endif()
  endforeach()
endfunction()

# Builds every source under `folder` as qparity_<folder>.
function(qparity_library folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${folder}/*.cc)
  add_library(qparity_${folder} STATIC ${sources})
  qparity_compile_by_folder(qparity_${folder})
  target_include_directories(qparity_${folder} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
  target_compile_features(qparity_${folder} PUBLIC cxx_std_20)
  target_link_libraries(qparity_${folder} ${ARGN})
endfunction()

# Compiles the text files in `folder` into `target`. Those of one ending are joined in the order of
# their names, as `const char <prefix><Ending>[]` in the namespace qparity.
function(qparity_embed target folder prefix)
  file(GLOB files CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${folder}/*.html
       ${PROJECT_SOURCE_DIR}/${folder}/*.css ${PROJECT_SOURCE_DIR}/${folder}/*.js)
  set(source ${PROJECT_BINARY_DIR}/embedded/${prefix}.cc)
  set(script ${PROJECT_SOURCE_DIR}/cmake/embed.cmake)
  add_custom_command(OUTPUT ${source}
    COMMAND ${CMAKE_COMMAND} "-DFILES=${files}" -DPREFIX=${prefix} -DOUTPUT=${source} -P ${script}
    DEPENDS ${files} ${script} VERBATIM)
  target_sources(${target} PRIVATE ${source})
endfunction()
