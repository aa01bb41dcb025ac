# The shared libraries that users link. They export what include/ declares, and nothing else.

# gradwire_library(NAME MODULES ... [USES targets...]): gradwire::NAME, made of these modules' objects.
function(gradwire_library name)
  cmake_parse_arguments(arg "" "" "MODULES;USES" ${ARGN})
  string(REPLACE gradwire_gradwire gradwire stem gradwire_${name})
  set(target lib${stem})
  list(TRANSFORM arg_MODULES PREPEND gradwire_)
  list(TRANSFORM arg_MODULES REPLACE ".+" "$<TARGET_OBJECTS:\\0>" OUTPUT_VARIABLE objects)
  add_library(${target} SHARED ${objects})
  add_library(gradwire::${name} ALIAS ${target})
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME ${stem} EXPORT_NAME ${name} LINKER_LANGUAGE CXX LINK_DEPENDS "${gradwire_exports}"
    VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
  target_include_directories(${target} INTERFACE "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
  # A parent project in C alone knows no features of C++.
  target_compile_features(${target} INTERFACE "$<$<BOOL:$<CXX_COMPILER_ID>>:cxx_std_20>")
  # A component takes public functions from libgradwire.so, which comes first. From the modules behind it, it gets
  # its own copy of the internal helpers. So these share no state, and no source file with a public function.
  target_link_libraries(${target} PUBLIC ${arg_USES} PRIVATE ${arg_MODULES})
  if(arg_USES)
    # Or the linker drops it, if only those helpers call it.
    target_link_options(${target} PRIVATE LINKER:--no-as-needed "$<TARGET_LINKER_FILE:libgradwire>")
  endif()
  target_link_options(${target} PRIVATE "LINKER:--version-script=${gradwire_exports}" LINKER:--as-needed)
  if(NOT GRADWIRE_SANITIZE)
    target_link_options(${target} PRIVATE LINKER:--no-undefined)
  endif()
  set(gradwire_libraries ${gradwire_libraries} ${target} PARENT_SCOPE)
endfunction()

if(SKBUILD)
  set(gradwire_exports "${PROJECT_SOURCE_DIR}/cmake/exports/c.map")
  set(toolkit "")  # The C interface has no use for the array toolkit.
else()
  set(gradwire_exports "${PROJECT_SOURCE_DIR}/cmake/exports/all.map")
  set(toolkit arrays)
endif()

gradwire_library(gradwire MODULES capi commands units share shaping packing comm nd4j encode ${toolkit} memory core)
gradwire_library(nccl MODULES nccl USES libgradwire)
if(GRADWIRE_HAS_MPI)
  gradwire_library(mpi MODULES mpi USES libgradwire MPI::MPI_CXX)
  target_compile_definitions(libgradwire_mpi INTERFACE GRADWIRE_WITH_MPI)
  target_link_options(libgradwire_mpi PRIVATE LINKER:-z,nodelete)  # MPI_Finalize calls into it.
endif()
if(GRADWIRE_HAS_LINALG)
  gradwire_library(linalg MODULES linalg USES libgradwire)
endif()
