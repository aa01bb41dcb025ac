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

# gradwire_module(NAME [OPENMP] SOURCES ... [CUDA_SOURCES ...] [NO_CUDA_SOURCES ...] [USES targets...])
# Makes the static library gradwire_NAME, also known as gradwire::NAME.
function(gradwire_module name)
  cmake_parse_arguments(arg OPENMP "" "SOURCES;CUDA_SOURCES;NO_CUDA_SOURCES;USES" ${ARGN})
  set(target gradwire_${name})
  add_library(${target} STATIC ${arg_SOURCES})
  add_library(gradwire::${name} ALIAS ${target})
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target} PUBLIC "${PROJECT_SOURCE_DIR}/include" PRIVATE "${PROJECT_SOURCE_DIR}/src")
  target_link_libraries(${target} PUBLIC ${arg_USES})
  gradwire_compile_options(${target})
  if(arg_OPENMP)
    find_package(OpenMP REQUIRED COMPONENTS CXX)
    target_link_libraries(${target} PRIVATE OpenMP::OpenMP_CXX)
    gradwire_share_headers(${target} openmp)
  else()
    gradwire_share_headers(${target} plain)
  endif()
  if(GRADWIRE_HAS_CUDA AND arg_CUDA_SOURCES)
    target_sources(${target} PRIVATE ${arg_CUDA_SOURCES})
    target_link_libraries(${target} PRIVATE CUDA::cudart_static)
  else()
    target_sources(${target} PRIVATE ${arg_NO_CUDA_SOURCES})
  endif()
endfunction()
