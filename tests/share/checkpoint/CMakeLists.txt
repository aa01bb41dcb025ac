gradwire_ranks_test(checkpoint
  SOURCES fault_test.cpp folder_test.cpp format_test.cpp ownership_test.cpp resume_test.cpp rig.cpp
  USES gradwire_share)
set_source_files_properties(format_test.cpp PROPERTIES
  COMPILE_DEFINITIONS "GRADWIRE_CHECKPOINT_SAMPLES=\"${CMAKE_CURRENT_SOURCE_DIR}\"")
