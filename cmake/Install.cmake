# What cmake --install and CPack deliver. The tree can be moved: its parts find each other by relative paths.

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
set(templates "${PROJECT_SOURCE_DIR}/cmake/package")
set(generated "${PROJECT_BINARY_DIR}/package")
set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/gradwire")
set(pkgconfig_folder "${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig")
file(RELATIVE_PATH pkgconfig_to_headers "${pkgconfig_folder}" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")

install(DIRECTORY include/gradwire TYPE INCLUDE)

foreach(library IN LISTS gradwire_libraries)
  get_target_property(component ${library} EXPORT_NAME)
  get_target_property(stem ${library} OUTPUT_NAME)
  # NCCL and MPI often lie outside the loader's path.
  set_target_properties(${library} PROPERTIES INSTALL_RPATH $ORIGIN INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS ${library} EXPORT ${library} INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
  install(EXPORT ${library} NAMESPACE gradwire:: FILE ${component}-targets.cmake DESTINATION "${package_folder}")

  string(REPLACE _ - name ${stem})
  set(requires "")
  set(flags "")
  if(NOT component STREQUAL "gradwire")
    set(requires "gradwire = ${PROJECT_VERSION}")
  endif()
  if(component STREQUAL "mpi")
    set(flags -DGRADWIRE_WITH_MPI)
  endif()
  configure_file("${templates}/gradwire.pc.in" "${generated}/${name}.pc" @ONLY)
  install(FILES "${generated}/${name}.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
endforeach()

configure_file("${templates}/gradwire-config.cmake.in" "${generated}/gradwire-config.cmake" @ONLY)
write_basic_package_version_file("${generated}/gradwire-config-version.cmake" COMPATIBILITY AnyNewerVersion)
install(FILES "${generated}/gradwire-config.cmake" "${generated}/gradwire-config-version.cmake"
  DESTINATION "${package_folder}")

if(GRADWIRE_PROGRAM)
  file(RELATIVE_PATH programs_to_libraries "${CMAKE_INSTALL_FULL_BINDIR}" "${CMAKE_INSTALL_FULL_LIBDIR}")
  set_target_properties(gradwire_program PROPERTIES
    INSTALL_RPATH "$ORIGIN/${programs_to_libraries}" INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS gradwire_program)
endif()

# Each launcher is a link named gradwire-NAME, so that none hides Open MPI's mpirun.
set(launchers "${CMAKE_INSTALL_DATADIR}/gradwire/launch")
file(RELATIVE_PATH programs_to_data "${CMAKE_INSTALL_FULL_BINDIR}" "${CMAKE_INSTALL_FULL_DATADIR}")
install(DIRECTORY launch/parts DESTINATION "${launchers}" USE_SOURCE_PERMISSIONS)
foreach(launcher cluster mpirun slurm)
  install(PROGRAMS launch/${launcher} DESTINATION "${launchers}")
  file(CREATE_LINK "${programs_to_data}/gradwire/launch/${launcher}" "${generated}/gradwire-${launcher}" SYMBOLIC)
  install(FILES "${generated}/gradwire-${launcher}" TYPE BIN)
endforeach()

install(FILES CHANGELOG.md LICENSE README.md TYPE DOC)
install(DIRECTORY docs examples TYPE DOC PATTERN __pycache__ EXCLUDE)

if(PROJECT_IS_TOP_LEVEL)
  # Every installation writes this file. If sudo created it, the user's later cpack would fail.
  if(NOT EXISTS "${PROJECT_BINARY_DIR}/install_manifest.txt")
    file(TOUCH "${PROJECT_BINARY_DIR}/install_manifest.txt")
  endif()

  set(CPACK_GENERATOR DEB TGZ)
  set(CPACK_PACKAGE_FILE_NAME "gradwire-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR}")
  set(CPACK_PACKAGE_CONTACT "The gradwire project")
  set(CPACK_PACKAGE_DESCRIPTION "Libraries, headers, the gradwire program and launchers for mpirun and Slurm.")
  set(CPACK_STRIP_FILES ON)
  set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
  set(CPACK_DEBIAN_PACKAGE_SECTION science)
  set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
  set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
  set(CPACK_DEBIAN_PACKAGE_RECOMMENDS openmpi-bin)
  # dpkg-shlibdeps misses an NCCL that came from no package. The target may have such a copy too, so it is no hard dependency.
  if(GRADWIRE_HAS_NCCL)
    string(APPEND CPACK_DEBIAN_PACKAGE_RECOMMENDS ", libnccl2")
  endif()
  set(CPACK_DEBIAN_PACKAGE_SUGGESTS "dataset-fashion-mnist, iproute2, libopenmpi-dev")
  include(CPack)
endif()
