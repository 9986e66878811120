# The folder systolic/_native: the core, the worker, and the module systolic._C for each version of torch.

enable_language(CXX)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
# PyTorch's inline functions must agree with its libraries, which are built with NDEBUG.
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

set(native systolic/_native)
set(exports LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/exports.map)

# The shims share one copy of the core.
add_custom_command(OUTPUT core.options shim.options DEPENDS core cmake/core_symbols.cmake
  COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DCORE=$<TARGET_FILE:core> -P ${CMAKE_CURRENT_LIST_DIR}/core_symbols.cmake)
add_library(systolic SHARED $<TARGET_OBJECTS:core> core.options)
set_target_properties(systolic PROPERTIES LINK_DEPENDS ${PROJECT_BINARY_DIR}/core.options)
target_include_directories(systolic INTERFACE $<TARGET_PROPERTY:core,INTERFACE_INCLUDE_DIRECTORIES>)
target_include_directories(systolic SYSTEM INTERFACE ${HOST_PLUGIN_DIR}/include)
target_compile_definitions(systolic INTERFACE _GNU_SOURCE)
target_link_libraries(systolic PRIVATE Threads::Threads ${CMAKE_DL_LIBS} m)
target_link_options(systolic PRIVATE ${exports} LINKER:@core.options INTERFACE ${exports} LINKER:@shim.options)
install(TARGETS systolic systolic-check-worker DESTINATION ${native} COMPONENT core)

# find_package(Torch) would demand a CUDA toolkit wherever torch is a CUDA build.
set(SYSTOLIC_TORCH_DOWNLOADS ${PROJECT_BINARY_DIR}/torch CACHE PATH "Where to keep the versions of torch that are downloaded")
if(NOT SYSTOLIC_TORCH_DIRS)
  ask_build_environment("--torch;${SYSTOLIC_TORCH_DOWNLOADS}" found)
  set(SYSTOLIC_TORCH_DIRS "${found}" CACHE STRING "The folders of the torch packages to build a shim for" FORCE)
endif()
# Most of the time goes to PyTorch's headers, which files that are compiled together read once. Several shims keep the
# cores busy without being split.
list(LENGTH SYSTOLIC_TORCH_DIRS shim_count)
if(shim_count EQUAL 1)
  set(CMAKE_UNITY_BUILD_BATCH_SIZE 8)
else()
  set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
endif()

file(GLOB shim_sources CONFIGURE_DEPENDS src/shim/*.cpp)
foreach(torch IN LISTS SYSTOLIC_TORCH_DIRS)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${torch}/version.py)
  file(STRINGS ${torch}/version.py version REGEX "^__version__")
  string(REGEX MATCH "[0-9]+\\.[0-9]+" version "${version}")
  set(shim torch-${version})

  Python_add_library(${shim} MODULE WITH_SOABI ${shim_sources})
  target_include_directories(${shim} SYSTEM PRIVATE
    ${torch}/include ${torch}/include/kineto ${torch}/include/torch/csrc/api/include)
  target_compile_definitions(${shim} PRIVATE USE_KINETO FMT_HEADER_ONLY)
  target_compile_options(${shim} PRIVATE -fno-plt)
  target_link_directories(${shim} PRIVATE ${torch}/lib)
  target_link_libraries(${shim} PRIVATE systolic c10 torch_cpu torch_python)
  # PyTorch's libraries need no path: torch has loaded them by the time that it picks a shim.
  set_target_properties(${shim} PROPERTIES OUTPUT_NAME _C LIBRARY_OUTPUT_DIRECTORY ${shim} UNITY_BUILD ON
                                           INSTALL_RPATH $ORIGIN/.. BUILD_WITH_INSTALL_RPATH ON)
  install(TARGETS ${shim} DESTINATION ${native}/${shim} COMPONENT shims)
endforeach()

# What the tests load in the place of an accelerator's plugin, and of NVIDIA's libraries.
if(NOT SKBUILD)
  file(GLOB strict_sources CONFIGURE_DEPENDS tests/strict_plugin/*.c)
  add_library(strict_plugin MODULE ${strict_sources})
  target_compile_definitions(strict_plugin PRIVATE _GNU_SOURCE)
  target_include_directories(strict_plugin SYSTEM PRIVATE ${HOST_PLUGIN_DIR}/include ${JAXLIB_DIR}/include)
  target_include_directories(strict_plugin PRIVATE src)
  target_link_libraries(strict_plugin PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  set_target_properties(strict_plugin PROPERTIES OUTPUT_NAME tpu-strict C_VISIBILITY_PRESET hidden)
  add_library(fake_nvidia MODULE tests/fake_nvidia.c)
endif()
