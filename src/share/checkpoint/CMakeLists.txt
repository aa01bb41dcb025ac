target_sources(gradwire_share PRIVATE
  crc32.cpp fetch.cpp flat_state.cpp folder.cpp folder_lock.cpp format.cpp index.cpp load.cpp save.cpp saved_files.cpp)
