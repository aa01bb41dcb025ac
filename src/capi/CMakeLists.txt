set(exports "${CMAKE_CURRENT_SOURCE_DIR}/exports.map")

add_library(gradwire_capi SHARED codec.cpp sharer.cpp status.cpp transport.cpp)
add_library(gradwire::capi ALIAS gradwire_capi)
set_target_properties(gradwire_capi PROPERTIES
  OUTPUT_NAME gradwire
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}
  LINK_DEPENDS "${exports}")
target_include_directories(gradwire_capi PUBLIC "${PROJECT_SOURCE_DIR}/include" PRIVATE "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(gradwire_capi PRIVATE gradwire::share)
target_link_options(gradwire_capi PRIVATE "LINKER:--version-script=${exports}" LINKER:--no-undefined)
gradwire_compile_options(gradwire_capi)
gradwire_share_headers(gradwire_capi plain)
