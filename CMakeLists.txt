cmake_minimum_required(VERSION 3.25)
project(systolic LANGUAGES C)

option(SYSTOLIC_C_TESTS "Build the core and its tests, in place of the PyTorch extension" OFF)
set(SYSTOLIC_SANITIZERS "" CACHE STRING "The value of -fsanitize, if any")
# A newer compiler's new warning should stop a developer, but not an installation.
if(NOT SKBUILD)
  set(CMAKE_COMPILE_WARNING_AS_ERROR ON)
endif()

set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_C_STANDARD 17)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
# Without NDEBUG: the core's assertions hold in every build.
set(CMAKE_C_FLAGS_RELEASE -O2)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
# The rows of the op tables name only the fields that they need.
add_compile_options(-Wall -Wextra -Wshadow -Wno-missing-field-initializers)
if(SYSTOLIC_SANITIZERS)
  set(sanitizers -fsanitize=${SYSTOLIC_SANITIZERS} -fno-sanitize-recover=all)
  add_compile_options(${sanitizers} -O1 -g1 -fno-omit-frame-pointer)
  add_link_options(${sanitizers})
elseif(NOT SKBUILD)
  add_compile_options($<$<COMPILE_LANGUAGE:C>:-g>)
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)

function(ask_build_environment question answer)
  execute_process(
    COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/cmake/build_environment.py ${question}
    OUTPUT_VARIABLE output OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${answer} "${output}" PARENT_SCOPE)
endfunction()

ask_build_environment(xla_plugins XLA_PLUGINS_DIR)
set(HOST_PLUGIN_DIR ${XLA_PLUGINS_DIR}/xla_cpu_pjrt)

ask_build_environment(jaxlib JAXLIB_DIR)

# xxHash is used as one header. A system that lacks its package gets the header from the package index.
find_path(XXHASH_INCLUDE_DIR xxhash.h)
if(NOT XXHASH_INCLUDE_DIR)
  ask_build_environment("--download-xxhash;${PROJECT_BINARY_DIR}/xxhash" downloaded)
  set(XXHASH_INCLUDE_DIR ${downloaded} CACHE PATH "The folder of xxhash.h" FORCE)
endif()

set(core_patterns base hlo view lowering ops pjrt cache graph)
list(TRANSFORM core_patterns REPLACE "(.+)" "src/\\1/*.c")
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS ${core_patterns})
add_library(core STATIC ${core_sources})
target_compile_options(core PRIVATE -fno-semantic-interposition)
target_compile_definitions(core PUBLIC _GNU_SOURCE)
target_include_directories(core PUBLIC src)
target_include_directories(core SYSTEM PUBLIC ${HOST_PLUGIN_DIR}/include)
# jaxlib has the header of XLA's foreign calls.
target_include_directories(core SYSTEM PRIVATE ${JAXLIB_DIR}/include ${XXHASH_INCLUDE_DIR})
target_link_libraries(core PUBLIC Threads::Threads ${CMAKE_DL_LIBS} m)

file(GLOB worker_sources CONFIGURE_DEPENDS src/worker/*.c)
add_executable(systolic-check-worker ${worker_sources})
target_link_libraries(systolic-check-worker PRIVATE core)

if(SYSTOLIC_C_TESTS)
  include(cmake/c_tests.cmake)
else()
  include(cmake/extension.cmake)
endif()
