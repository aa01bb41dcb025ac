gradwire_program_sources(SOURCES command.cpp model.cpp)
