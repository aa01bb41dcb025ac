gradwire_sources(gradwire_program SOURCES command.cpp model.cpp)
