find_package(ZLIB REQUIRED)

# Apart from the commands, so that tests and fuzzers can use it in one process.
gradwire_module(message_file
  SOURCES encoder.cpp file.cpp message.cpp
  USES gradwire::encode gradwire::nd4j fmt::fmt ZLIB::ZLIB)

gradwire_program_sources(SOURCES commands.cpp USES gradwire::message_file)
