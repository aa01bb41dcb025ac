# Apart from the commands, so that tests and fuzzers can use it in one process.
gradwire_module(message_file
  SOURCES encoder.cpp file.cpp message.cpp
  USES gradwire_host fmt::fmt ZLIB::ZLIB)

gradwire_sources(gradwire_program SOURCES commands.cpp USES gradwire_message_file)
