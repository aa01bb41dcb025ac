# How a module of src/ becomes a target.

# Flags for every target of the project. Contraction is off because CPU and GPU must write the same bits:
# each fused operation is written out.
function(gradwire_compile_options target)
  set(host_flags -Wall -Wextra -Wshadow -Wno-missing-field-initializers -ffp-contract=off)
  if(GRADWIRE_WERROR)
    list(APPEND host_flags -Werror)
  endif()
  if(GRADWIRE_SANITIZE)
    target_compile_options(${target} PRIVATE
      "$<$<COMPILE_LANGUAGE:C,CXX>:-fsanitize=${GRADWIRE_SANITIZE};-fno-sanitize-recover=all>")
    target_link_options(${target} PUBLIC "-fsanitize=${GRADWIRE_SANITIZE}")
  endif()
  # A parent project without a build type would get codecs that are many times slower.
  list(APPEND host_flags $<$<CONFIG:>:-O3>)
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:C,CXX>:${host_flags}>"
    "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--expt-relaxed-constexpr;-lineinfo;-Xcompiler=-ffp-contract=off>")
endfunction()

# For code whose speed does not matter, which then compiles in about two thirds of the time.
function(gradwire_optimize_lightly target)
  target_compile_options(${target} PRIVATE "$<$<AND:$<CONFIG:Release>,$<COMPILE_LANGUAGE:CXX>>:-O1>")
endfunction()

# gradwire_precompile(TARGET NAME): the target's C++ files get cmake/precompiled/NAME.hpp.
function(gradwire_precompile target name)
  target_precompile_headers(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:${PROJECT_SOURCE_DIR}/cmake/precompiled/${name}.hpp>")
endfunction()

# gradwire_share_headers(TARGET KIND): the standard headers, precompiled by the first target of that kind. A
# precompiled header serves only files with its flags; a file with its own needs SKIP_PRECOMPILE_HEADERS.
function(gradwire_share_headers target kind)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-pthread>")
  get_property(first GLOBAL PROPERTY gradwire_headers_${kind})
  if(first)
    target_precompile_headers(${target} REUSE_FROM ${first})
  else()
    gradwire_precompile(${target} standard)
    set_property(GLOBAL PROPERTY gradwire_headers_${kind} ${target})
  endif()
endfunction()

# gradwire_sources(TARGET [SOURCES ...] [CUDA_SOURCES ...] [NO_CUDA_SOURCES ...] [USES targets...])
# Only CUDA_SOURCES see the toolkit's headers, so all others compile alike with and without CUDA.
function(gradwire_sources target)
  cmake_parse_arguments(arg "" "" "SOURCES;CUDA_SOURCES;NO_CUDA_SOURCES;USES" ${ARGN})
  target_sources(${target} PRIVATE ${arg_SOURCES})
  target_link_libraries(${target} PUBLIC ${arg_USES})
  if(GRADWIRE_HAS_CUDA AND arg_CUDA_SOURCES)
    target_sources(${target} PRIVATE ${arg_CUDA_SOURCES})
    target_link_libraries(${target} PRIVATE $<LINK_ONLY:CUDA::cudart_static>)
    list(FILTER arg_CUDA_SOURCES EXCLUDE REGEX "\\.cu$")
    list(TRANSFORM CUDAToolkit_INCLUDE_DIRS PREPEND -isystem OUTPUT_VARIABLE headers)
    set_property(SOURCE ${arg_CUDA_SOURCES} TARGET_DIRECTORY ${target} APPEND PROPERTY COMPILE_OPTIONS ${headers})
  else()
    target_sources(${target} PRIVATE ${arg_NO_CUDA_SOURCES})
  endif()
endfunction()

# gradwire_module(NAME [OPENMP] ...), with the arguments of gradwire_sources.
# Makes the static library gradwire_NAME. It is for this project alone; users get those of Libraries.cmake.
function(gradwire_module name)
  cmake_parse_arguments(arg OPENMP "" "" ${ARGN})
  set(target gradwire_${name})
  add_library(${target} STATIC)
  gradwire_sources(${target} ${arg_UNPARSED_ARGUMENTS})
  target_include_directories(${target} PUBLIC "${PROJECT_SOURCE_DIR}/include" PRIVATE "${PROJECT_SOURCE_DIR}/src")
  gradwire_compile_options(${target})
  if(arg_OPENMP)
    find_package(OpenMP REQUIRED COMPONENTS CXX)
    target_link_libraries(${target} PRIVATE OpenMP::OpenMP_CXX)
    gradwire_share_headers(${target} openmp)
  else()
    gradwire_share_headers(${target} plain)
  endif()
endfunction()
